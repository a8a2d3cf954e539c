"""The calls that a workflow makes: each is matched with the history, and performed if that has no outcome for it."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from surefoot.core import codec, events, replay
from surefoot.core.events import Event, Site
from surefoot.core.replay import Replay, Ticket
from surefoot.core.run import Call
from surefoot.engine.context import Scope
from surefoot.engine.courier import courier_for
from surefoot.engine.flow import Either, Promise, block, launch
from surefoot.engine.owner.halts import Unwind
from surefoot.engine.owner.handover import Handover
from surefoot.engine.owner.invocation import Invocation

if TYPE_CHECKING:
    from surefoot.engine.owner.execution import Execution


class Calls:
    def __init__(self, execution: "Execution", scope: Scope, owns_thread: bool) -> None:
        self.execution = execution
        self.replay = Replay(execution.history.run)
        self.handover = Handover(execution, self.replay, scope, owns_thread, self._mismatch)
        self.is_blocking = False  # the workflow's thread is waiting in a call, so none of its tasks can run
        self._owns_thread = owns_thread
        self._held_back: list[Event] = []  # nothing is written until the history is matched
        self._last_note: Promise[bool] | None = None
        self._last_new: Site | str = "no further call"

    def make(self, invocation: Invocation) -> Either[Any]:
        """The call, for a flow to await."""
        return Either(lambda: self.blocking(invocation), lambda: self.awaited(invocation))

    def blocking(self, invocation: Invocation) -> Any:
        execution, handover = self.execution, self.handover
        invocation.place(None, self._owns_thread)
        with execution.mutex:
            ticket, call = self._match(invocation)
            is_misplaced = not (execution.halted or self._fits_here(ticket, call))
        if is_misplaced:
            self._mismatch(ticket.site)
        self._after_match()
        is_replayed = call is not None and call.outcome is not None and call.awaited and not ticket.nth
        if not (is_replayed or execution.halted):
            self.is_blocking = True
            block(self._perform_here(invocation, ticket), execution.engine.system)
            self.is_blocking = False
        with execution.mutex:
            self.replay.take(ticket)
        if handover.courier is not None:
            handover.deliver_soon()
        return handover.refuse_blocking() if execution.halted else handover.result(invocation, ticket)

    async def awaited(self, invocation: Invocation) -> Any:
        execution, handover, loop = self.execution, self.handover, asyncio.get_running_loop()
        if handover.courier is None and self._owns_thread:  # a `def` workflow has started a loop of its own
            handover.timer.start(courier_for(loop))
        handover.courier = courier_for(loop)
        invocation.place(loop, False)
        with execution.mutex:
            ticket, call = self._match(invocation)
            future = ticket.waiter = loop.create_future()
            self.replay.waiting[ticket.number] = ticket
            is_needed = not execution.halted and ticket.number not in execution.flows and _needs_flow(ticket, call)
            if is_needed:
                execution.flows[ticket.number] = ticket
        if handover.is_unwinding:
            await handover.refuse_awaited()
        self._after_match()
        if is_needed:
            launch(self._perform(invocation, ticket))
        if call is not None:
            handover.deliver_soon()
        try:
            await future
        except asyncio.CancelledError as error:
            handover.blame(error, ticket)
            self._detach(ticket)
            raise
        try:
            return handover.result(invocation, ticket)
        except Unwind:
            raise asyncio.CancelledError from None

    def note(self, name: str, label: str, fresh: Callable[[], Any], replayed: Any = None) -> Any:
        """A recorded value that takes no waiting. `replayed` is the answer if history passed here without one."""
        execution = self.execution
        with execution.mutex:
            ticket = self.replay.match("note", name, label, label)
            call = execution.history.run.calls.get(ticket.number)
            is_early = call is None and bool(self.replay.unmatched)
        if call is not None and call.outcome is not None:
            self.handover.timer.advance()
            self._after_match()
            self.handover.deliver_soon()
            return codec.decode(call.outcome.value)
        if is_early and replayed is not None:
            return replayed
        if is_early and self._owns_thread and self.handover.courier is None:
            self._mismatch(ticket.site)
            self.handover.refuse_blocking()
        value = fresh()
        with execution.mutex:
            self._held_back.append(events.Noted(ticket.number, ticket.site, value=Raw(codec.encode(value, name))))
        self._after_match()
        return value

    # Matching

    def _match(self, invocation: Invocation) -> tuple[Ticket, Call | None]:
        self.handover.activity += 1
        fingerprint = invocation.fingerprint_under(self.execution.history.run.start.rules)
        ticket = self.replay.match(invocation.kind, invocation.name, fingerprint, invocation.preview)
        call = self.execution.history.run.calls.get(ticket.number)
        if call is None:
            self._last_new = ticket.site
        else:
            self.handover.timer.advance()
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
        if self.handover.courier is not None or not self._owns_thread:
            return True
        turn = self.replay.next_turn(self.execution.history.run, self.execution.journal.synced_turns)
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

    def _mismatch(self, found: Site | None = None) -> None:
        execution = self.execution
        with execution.mutex:
            recorded = self.replay.expected(execution.history.run, execution.journal.synced_turns)
        execution.block(replay.mismatch(recorded, found or self._last_new))

    def check_complete(self, ending: Event | None) -> None:
        """The workflow has returned or raised."""
        if self.replay.unmatched:
            failure = getattr(ending, "failure", None)
            found = f"the workflow raising {failure}" if failure else "the workflow's end"
            self.execution.block(replay.mismatch(next(iter(self.replay.unmatched.values())), found))

    # Performing

    async def _perform_here(self, invocation: Invocation, ticket: Ticket) -> None:
        execution = self.execution
        while ticket.number in execution.flows:  # an earlier await of it was cancelled, and it is running on
            changed = execution.changed()
            if ticket.number in execution.flows:
                await changed
        execution.flows[ticket.number] = ticket
        await self._perform(invocation, ticket)
        if not execution.halted and not execution.is_synced(ticket.number):
            await execution.journal.write()

    async def _perform(self, invocation: Invocation, ticket: Ticket) -> None:
        execution = self.execution
        try:
            if not execution.matched.done:
                await execution.matched
            if self._last_note is not None:  # a step may act on a noted value, so that is synced first
                await self._last_note
            await invocation.perform(execution, ticket)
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
            self.handover.activity += 1
            call, turn = execution.history.run.calls.get(ticket.number), None
            if call is None or ticket.nth >= call.detaches:
                turn = self.replay.place_cancel(execution.history.run, execution.journal.synced_turns)
                self._held_back.append(events.Detached(ticket.number, ticket.site, turn))
            self.replay.cancel(ticket)
        self._after_match()
        if turn is not None and self._last_note is not None:
            self._last_note.then(self._cancel_synced)
        execution.drop_steps(ticket.number)
        self.handover.timer.advance()
        self.handover.deliver_soon()

    def _cancel_synced(self) -> None:
        with self.execution.mutex:
            self.replay.cancel_synced()
        self.handover.deliver_soon()


def _needs_flow(ticket: Ticket, call: Call | None) -> bool:
    return call is None or (call.outcome is None and (call.outlives_await or ticket.nth >= call.detaches))
