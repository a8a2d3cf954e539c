"""One spell of ownership of a run: from the claim until it finishes, halts or is lost."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from surefoot.core import events, moves
from surefoot.core.errors import Error, StoreError
from surefoot.core.events import Event
from surefoot.core.limits import storable_text
from surefoot.core.moves import Move
from surefoot.core.replay import Ticket
from surefoot.core.run import outlives_await
from surefoot.engine.flow import Promise
from surefoot.engine.history import History
from surefoot.engine.owner import suspension
from surefoot.engine.owner.feed import Feed
from surefoot.engine.owner.halts import Halt
from surefoot.engine.owner.journal import Journal
from surefoot.engine.owner.lease import Lease
from surefoot.engine.owner.supervisor import MAX_ABANDONED_THREADS

if TYPE_CHECKING:
    from surefoot.engine.owner.attempt import Attempt
    from surefoot.engine.owner.calls import Calls
    from surefoot.engine.owner.request import Request


class Execution:
    """The state that a run's flows share. `conductor` starts the workflow and closes the run."""

    def __init__(self, request: "Request", history: History, claimed_at: float, opening: Sequence[Event] = ()) -> None:
        self.request = request
        self.engine = request.engine
        self.history = history
        self.key = history.key
        self.mutex = history.mutex
        self.fence = history.run.fence
        self.max_value_bytes = self.engine.settings.max_value_bytes
        self.journal = Journal(history, self.fence, self.review, opening)
        self.lease = Lease(self.engine, self.journal, (self.key, self.fence), claimed_at)
        self.feed = Feed(self)
        self.calls: Calls | None = None
        self.live: dict[Attempt, None] = {}
        self.flows: dict[int, Ticket | None] = {}  # what must end before the run does, by call
        self.resting = 0  # how many of those only wait
        self.children: dict[Request, None] = {}
        self.halted: Halt | None = None
        self.returned = False  # the workflow function has ended
        self.has_lost_thread = False
        self.error: BaseException | None = None  # for the caller; never recorded
        self.blocked: events.Blocked | None = None
        self.matched: Promise[None] = Promise()
        self.stopping: Promise[None] = Promise()
        self.interrupted: Promise[None] = Promise()
        self.done: Promise[None] = Promise()
        self._changed: Promise[None] | None = None
        self._is_ours = True

    # What flows wait for

    def changed(self) -> Promise[None]:
        """Settled at the next commit, halt or end of a flow. Take it before looking at the state."""
        with self.mutex:
            if self._changed is None:
                self._changed = Promise()
            return self._changed

    def wake(self) -> None:
        with self.mutex:
            changed, self._changed = self._changed, None
        if changed is not None:
            changed.settle()

    def wants(self, ticket: Ticket, move: Move | float = Move.START) -> bool:
        """Whether a call's flow should make this move, given that the run or the await may have stopped."""
        if self.halted is None:
            return not (ticket.cancelled or self.returned) or outlives_await(ticket.site.kind)
        if self.halted in (Halt.PARKED, Halt.CANCELLED) and not self.interrupted.done:
            call = self.history.run.calls.get(ticket.number)
            is_settling = call is not None and call.is_unknown and not self.replay_is_unmatched()
            return is_settling and (self.halted is Halt.PARKED or isinstance(move, Move))
        return False

    def replay_is_unmatched(self) -> bool:
        return self.calls is not None and bool(self.calls.replay.unmatched)

    async def clear_to_start(self, ticket: Ticket) -> bool:
        """Wait until nothing in the run is unknown. False if the call has its outcome, or is no longer wanted."""
        while True:
            with self.mutex:
                call = self.history.run.calls.get(ticket.number)
                if (call is not None and call.outcome is not None) or not self.wants(ticket):
                    return False
                if moves.may_start(self.history.run):
                    return True
                changed = self.changed()
            self.hold()
            await changed

    def hold(self) -> None:
        """A call must wait for an unknown effect. If it blocks the loop that settling needs, park and replay."""
        if self.calls is not None and self.calls.is_blocking and self.calls.handover.courier is not None:
            self.halt(Halt.PARKED if self.history.run.cancelled_at is None else Halt.CANCELLED)

    def is_synced(self, number: int) -> bool:
        """Whether the call's outcome, which someone else may have supplied, is known to be on disk."""
        with self.mutex:
            unsynced = self.history.run.turns[self.journal.synced_turns :]
        return not unsynced or all(turn.call != number for turn in unsynced)

    def end_flow(self, number: int) -> None:
        self.flows.pop(number, None)
        if self._changed is not None or self.stopping.done:
            self.wake()
        if self.resting:
            suspension.consider(self)

    # Attempts

    def admit(self, attempt: "Attempt") -> bool:
        if attempt.work.loop is None and self.engine.supervisor.abandoned_threads >= MAX_ABANDONED_THREADS:
            message = (
                f"{MAX_ABANDONED_THREADS} abandoned threads are still running in this process, so run "
                f"{self.key.name!r} was not continued. Restart the process, and give blocking calls their own timeouts."
            )
            self.halt(Halt.DRAINED, Error(message))
        with self.mutex:
            run = self.history.run
            if run.cancelled_at is not None or self.halted not in (None, Halt.PARKED):
                return False
            if attempt.is_effect:
                call, policy = run.calls[attempt.ticket.number], attempt.work.definition.policy
                is_wanted = moves.may_send(run, call, policy, self.engine.system.now())
            else:
                is_wanted = self.wants(attempt.ticket)
            if is_wanted:
                self.live[attempt] = None
            return is_wanted

    def retire(self, attempt: "Attempt") -> None:
        """The attempt has ended. Hold the mutex."""
        if attempt in self.live:
            if self.feed.is_dirty or attempt.vitals.announced:
                self.feed.publish()
            del self.live[attempt]

    def attempts(self) -> list["Attempt"]:
        with self.mutex:
            return list(self.live)

    def drop_steps(self, number: int | None = None, but: "Attempt | None" = None) -> None:
        for attempt in self.attempts():
            if not attempt.is_effect and number in (None, attempt.ticket.number) and attempt is not but:
                attempt.give_up("interrupt")
        self.wake()

    def lose_thread(self, number: int) -> None:
        """The workflow's thread is stuck in a body that was given up, so the call's flow will not end by itself."""
        self.has_lost_thread = True
        self.end_flow(number)

    def tend(self) -> None:
        if self.live:
            for attempt in self.attempts():
                attempt.glance()
        self.feed.flush()
        loop = self.request.loop
        if loop is not None and loop.is_closed() and not self.interrupted.done:
            self.interrupt(None)

    # Halting

    def review(self) -> None:
        """React to what the last commit wrote or found."""
        run = self.history.run
        if self.journal.broken is not None:
            self.fail(self.journal.broken)
        elif run.end is not None and run.fence == self.fence:
            self.halt(Halt.FINISHED)
        elif not moves.holds(run, self.fence):
            was_ours, self._is_ours = self._is_ours, False
            if was_ours and (run.fence, run.released) != (self.fence, self.halted):  # we did not release it
                self.halted = Halt.LOST
                self.interrupt(None)
        elif run.cancelled_at is not None:
            self._cancel()
        if self.calls is not None:
            self.calls.handover.deliver_soon()
        if self._changed is not None:
            self.wake()

    def _cancel(self) -> None:
        with self.mutex:
            may_settle = self.replay_is_unmatched() and self.history.run.unknown_calls()
        if not may_settle:  # otherwise replay as far as the effect, so that its lookup can be asked
            self.halt(Halt.CANCELLED)
        for attempt in self.attempts():
            if attempt.vitals.cancelled is None:
                attempt.vitals.cancelled = self.engine.system.monotonic()
                attempt.tend()

    def halt(self, why: Halt, error: BaseException | None = None) -> None:
        with self.mutex:
            if self.halted is None:
                self.halted, self.error = why, error
            children = list(self.children)
        for child in children:
            child.follow(why)
        self.matched.settle()
        self.stopping.settle()
        self.wake()

    def park(self) -> None:
        self.halt(Halt.PARKED)
        if self.live:  # others should not have to wait for those to learn of it
            self.journal.write(events.Parked()).begin()

    def block(self, reason: str, call: int | None = None) -> None:
        with self.mutex:
            if self.halted is None:
                self.blocked = events.Blocked(reason=storable_text(reason, 2000), call=call)
        self.halt(Halt.BLOCKED)

    def fail(self, error: BaseException) -> None:
        """Surefoot itself cannot go on. That is never the outcome of a call or of the run."""
        self.halt(Halt.DRAINED if isinstance(error, StoreError) and error.transient else Halt.CRASHED, error)

    def is_interruption(self, error: BaseException) -> bool:
        """Whether an exception from the program's code means "stop", rather than "this failed"."""
        if isinstance(error, asyncio.CancelledError):
            return self.request.is_shutting_down()
        return not isinstance(error, Exception)

    def interrupt(self, error: BaseException | None, but: "Attempt | None" = None) -> None:
        """Stop now and leave the run resumable. Effects in flight still finish."""
        is_ctrl_c = isinstance(error, KeyboardInterrupt) and self.request.has_caller
        is_crash = not (error is None or is_ctrl_c or isinstance(error, asyncio.CancelledError))
        self.halt(Halt.CRASHED if is_crash else Halt.INTERRUPTED, error)
        self.interrupted.settle()
        self.drop_steps(but=but)

    def report_outage(self, error: StoreError) -> None:
        """Tell a waiting caller. What is in flight is still recorded if the store comes back."""
        if self.request.has_caller:
            self.halt(Halt.DRAINED, error)
            self.done.settle(None, error)
