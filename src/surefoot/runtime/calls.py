"""The calls that a workflow makes: answered from the log or started, and their results handed over in order."""

import asyncio
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import Raw

from surefoot.core import codec, events, failures, moves, replay
from surefoot.core.errors import Invalid
from surefoot.core.events import Event, Site
from surefoot.core.replay import Replay, Ticket
from surefoot.core.run import Call
from surefoot.runtime.courier import Courier, courier_for
from surefoot.runtime.flow import Either, Flow, Promise, block, launch
from surefoot.runtime.halts import Unwind
from surefoot.runtime.invocation import Invocation
from surefoot.runtime.replay_timer import ReplayTimer
from surefoot.runtime.scope import Scope

if TYPE_CHECKING:
    from surefoot.runtime.execution import Execution

_MOST_REFUSALS = 1000


class Calls:
    def __init__(self, execution: "Execution", scope: Scope, owns_thread: bool) -> None:
        self.execution = execution
        self.scope = scope
        self.replay = Replay(execution.ledger.run)
        self.courier: Courier | None = None
        self.causes: dict[int, tuple[BaseException, int]] = {}  # exceptions handed to the workflow, by identity
        self.activity = 0
        self.is_blocking = False  # the workflow's thread is waiting in a call, so none of its tasks can run
        self._owns_thread = owns_thread
        self._held_back: list[Event] = []  # nothing is written until the history is matched
        self._last_note: Promise[bool] | None = None
        self.timer = ReplayTimer(execution, self.replay, scope, lambda: self._mismatch(self._last_new))
        self._last_new: Site | str = "no further call"
        self._refusals = 0
        self._is_unwinding = False

    def make(self, invocation: Invocation) -> Either[Any]:
        """The call, for a flow to await."""
        return Either(lambda: self.blocking(invocation), lambda: self.awaited(invocation))

    def blocking(self, invocation: Invocation) -> Any:
        execution = self.execution
        invocation.place(None, self._owns_thread)
        with execution.mutex:
            ticket, call = self._match(invocation)
            is_clear = call is None and self._is_clear()
            is_misplaced = not (is_clear or execution.halted or self._fits_here(ticket, call))
        if is_clear and (opening := invocation.opening(execution, ticket)):
            execution.flows[ticket.number] = ticket
            block(self._guard(opening, ticket), execution.engine.seam)
            call = execution.ledger.run.calls.get(ticket.number)
            is_done = call is not None and call.outcome is not None and execution.is_synced(ticket.number)
        else:
            if is_misplaced:
                self._mismatch(ticket.site)
            self._after_match()
            is_done = call is not None and call.outcome is not None and call.awaited and not ticket.nth
        if not (is_done or execution.halted):
            self.is_blocking = True
            block(self._perform_here(invocation, ticket), execution.engine.seam)
            self.is_blocking = False
        with execution.mutex:
            call = execution.ledger.run.calls.get(ticket.number)
            self.replay.take(ticket)
        if self.courier is not None:
            self.deliver_soon()
        return self._hand_over(invocation, call) if not execution.halted else self._refuse_blocking()

    def _is_clear(self) -> bool:
        """Whether a new call can start at once. Hold the mutex."""
        execution = self.execution
        is_synced = not self._held_back and (self._last_note is None or self._last_note.done)
        is_live = execution.matched.done and not (execution.halted or execution.returned)
        return is_synced and is_live and moves.may_start(execution.ledger.run)

    async def _perform_here(self, invocation: Invocation, ticket: Ticket) -> None:
        execution = self.execution
        while ticket.number in execution.flows:  # an earlier await of it was cancelled, and it is running on
            changed = execution.changed()
            if ticket.number in execution.flows:
                await changed
        execution.flows[ticket.number] = ticket
        await self._guard(self._perform(invocation, ticket), ticket)
        if not execution.halted and not execution.is_synced(ticket.number):
            await execution.journal.write()

    async def awaited(self, invocation: Invocation) -> Any:
        execution, loop = self.execution, asyncio.get_running_loop()
        if self.courier is None and self._owns_thread:  # a `def` workflow has started a loop of its own
            self.timer.start(courier_for(loop))
        self.courier = courier_for(loop)
        invocation.place(loop, False)
        with execution.mutex:
            ticket, call = self._match(invocation)
            future = ticket.waiter = loop.create_future()
            self.replay.waiting[ticket.number] = ticket
            is_needed = not execution.halted and ticket.number not in execution.flows and _needs_flow(ticket, call)
            if is_needed:
                execution.flows[ticket.number] = ticket
            opening = invocation.opening(execution, ticket) if is_needed and not call and self._is_clear() else None
        if self._is_unwinding:
            await self._refuse_awaited()
        self._after_match()
        if is_needed:
            launch(self._guard(opening or self._perform(invocation, ticket), ticket, invocation if opening else None))
        if call is not None:
            self.deliver_soon()
        try:
            await future
        except asyncio.CancelledError as error:
            self.causes[id(error)] = (error, ticket.number)  # a timeout that ends the run leads back to it
            self._detach(ticket)
            raise
        with execution.mutex:
            call = execution.ledger.run.calls[ticket.number]
        try:
            return self._hand_over(invocation, call)
        except Unwind:
            raise asyncio.CancelledError from None

    def note(self, name: str, label: str, fresh: Callable[[], Any], replayed: Any = None) -> Any:
        """A recorded value that takes no waiting. `replayed` is the answer if history passed here without one."""
        execution = self.execution
        with execution.mutex:
            ticket = self.replay.match("note", name, label, label)
            call = execution.ledger.run.calls.get(ticket.number)
            is_early = call is None and bool(self.replay.unmatched)
        if call is not None and call.outcome is not None:
            self.timer.advance()
            self._after_match()
            self.deliver_soon()
            return codec.decode(call.outcome.value)
        if is_early and replayed is not None:
            return replayed
        if is_early and self._owns_thread and self.courier is None:
            self._mismatch(ticket.site)
            self._refuse_blocking()
        value = fresh()
        with execution.mutex:
            self._held_back.append(events.Noted(ticket.number, ticket.site, value=Raw(codec.encode(value, name))))
        self._after_match()
        return value

    # Matching

    def _match(self, invocation: Invocation) -> tuple[Ticket, Call | None]:
        self.activity += 1
        ticket = self.replay.match(invocation.kind, invocation.name, invocation.fingerprint, invocation.preview)
        call = self.execution.ledger.run.calls.get(ticket.number)
        if call is None:
            self._last_new = ticket.site
        else:
            self.timer.advance()
        detaches = call.detaches if call else 0
        if ticket.nth > detaches or (call is not None and ticket.nth == detaches and not call.awaited):
            self._held_back.append(events.Attached(ticket.number))
        return ticket, call

    def _fits_here(self, ticket: Ticket, call: Call | None) -> bool:
        """A blocking call cannot wait for the rest of the history to be matched, or for its turn."""
        if call is not None and ticket.nth < call.detaches:
            return False
        if call is None or call.outcome is None or not call.awaited:
            return not self.replay.unmatched
        if self.courier is not None or not self._owns_thread:
            return True
        turn = self.replay.next_turn(self.execution.ledger.run, self.execution.journal.synced_turns)
        return turn is not None and turn.call == ticket.number

    def _after_match(self) -> None:
        execution = self.execution
        if self.replay.unmatched or execution.halted:
            return
        if self._held_back:
            with execution.mutex:
                held, self._held_back = self._held_back, []
                self._last_note = execution.journal.write(*held)
            self._last_note.begin()
        if not execution.matched.done:
            execution.matched.settle()
            execution.review()

    def _mismatch(self, found: Site | str) -> None:
        execution = self.execution
        with execution.mutex:
            recorded = self.replay.expected(execution.ledger.run, execution.journal.synced_turns)
        execution.block(replay.mismatch(recorded, found))

    def check_complete(self, ending: Event | None) -> None:
        """The workflow has returned or raised."""
        if self.replay.unmatched:
            failure = getattr(ending, "failure", None)
            found = f"the workflow raising {failure}" if failure else "the workflow's end"
            self.execution.block(replay.mismatch(next(iter(self.replay.unmatched.values())), found))

    # Performing

    async def _perform(self, invocation: Invocation, ticket: Ticket) -> None:
        await self.execution.matched
        if self._last_note is not None:  # a step may act on a noted value, so that is synced first
            await self._last_note
        await invocation.perform(self.execution, ticket)

    async def _guard(self, flow: Flow[None], ticket: Ticket, rest: Invocation | None = None) -> None:
        """If the flow is only an opening, and leaves the call without an outcome, `rest` carries it on."""
        execution = self.execution
        try:
            await flow
            if rest is not None and getattr(execution.ledger.run.calls.get(ticket.number), "outcome", None) is None:
                await rest.perform(execution, ticket)
        except Exception as error:
            execution.fail(error)
        except GeneratorExit:
            raise
        except BaseException as error:  # from a child run's code
            execution.interrupt(error)
        finally:
            execution.end_flow(ticket.number)

    def _detach(self, ticket: Ticket) -> None:
        """The workflow cancelled an await. That is part of its history, unless the whole run is stopping."""
        execution = self.execution
        if execution.request.is_shutting_down():
            execution.interrupt(None)
        if execution.halted or execution.returned:
            return
        with execution.mutex:
            self.activity += 1
            call, turn = execution.ledger.run.calls.get(ticket.number), None
            if call is None or ticket.nth >= call.detaches:
                turn = self.replay.place_cancel(execution.ledger.run, execution.journal.synced_turns)
                self._held_back.append(events.Detached(ticket.number, ticket.site, turn))
            self.replay.cancel(ticket)
        self._after_match()
        if turn is not None and self._last_note is not None:
            self._last_note.then(self._cancel_synced)
        execution.drop_steps(ticket.number)
        self.timer.advance()
        self.deliver_soon()

    def _cancel_synced(self) -> None:
        with self.execution.mutex:
            self.replay.cancel_synced()
        self.deliver_soon()

    # Handing over

    def deliver_soon(self) -> None:
        if self.courier is not None and self.replay.waiting:
            self.courier.when_at_rest(self.scope, self._deliver)

    def _deliver(self) -> bool:
        execution = self.execution
        with execution.mutex:
            run, synced = execution.ledger.run, execution.journal.synced_turns
            ticket = None if execution.halted else self.replay.due(run, synced)
            if ticket is None or ticket.waiter.done():
                return False
            self.activity += 1
            self.replay.take(ticket)
            has_more = self.replay.due(run, synced) is not None
        ticket.waiter.set_result(None)
        self.timer.advance()
        execution.consider_suspending()
        return has_more

    def is_at_rest(self) -> bool:
        """Whether only a commit can move the workflow on. Call on its loop."""
        execution = self.execution
        with execution.mutex:
            has_turn = self.replay.next_turn(execution.ledger.run, execution.journal.synced_turns) is not None
        return not has_turn and not (self.courier and self.courier.has_timers(self.scope))

    def _hand_over(self, invocation: Invocation, call: Call | None) -> Any:
        if call is None or call.outcome is None:
            self._refuse_blocking()
        if call.outcome.failure is not None:
            error = failures.revive(call.outcome.failure, invocation.listed)
            self.causes[id(error)] = (error, call.number)
            raise error
        try:
            return invocation.decode(call.outcome.value)
        except Invalid as error:
            subject = f"{call.site.kind} {call.site.name} (call {call.number})"
            self.execution.block(f"the stored result of {subject} cannot be read: {error}", call.number)
            raise Unwind from None

    # After a halt

    def unwind(self) -> None:
        self._is_unwinding = True
        self.timer.stop()
        if self.courier is not None and self.replay.waiting:
            self.courier.post(lambda: [ticket.waiter.cancel() for ticket in list(self.replay.waiting.values())])

    def _refuse_blocking(self) -> NoReturn:
        self._refusals += 1
        if self._refusals > _MOST_REFUSALS and self._owns_thread:
            threading.Event().wait()  # it swallows every refusal: better a parked thread than a spinning one
        raise Unwind

    async def _refuse_awaited(self) -> NoReturn:
        self._refusals += 1
        await (asyncio.Event().wait() if self._refusals > _MOST_REFUSALS else asyncio.sleep(0))
        raise asyncio.CancelledError


def _needs_flow(ticket: Ticket, call: Call | None) -> bool:
    return call is None or (call.outcome is None and (call.outlives_await or ticket.nth >= call.detaches))
