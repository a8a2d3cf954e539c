"""Hands outcomes to a workflow, one at a time in the order of the log, and refuses it once the run has halted."""

import asyncio
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from surefoot.core.errors import Invalid
from surefoot.core.replay import Replay, Ticket
from surefoot.engine.context import Scope
from surefoot.engine.courier import Courier
from surefoot.engine.owner import suspension
from surefoot.engine.owner.halts import Unwind
from surefoot.engine.owner.invocation import Invocation
from surefoot.engine.owner.replay_timer import ReplayTimer

if TYPE_CHECKING:
    from surefoot.engine.owner.execution import Execution

_MOST_REFUSALS = 1000


class Handover:
    def __init__(
        self, execution: "Execution", replay: Replay, scope: Scope, owns_thread: bool, on_stuck: Callable[[], None]
    ) -> None:
        self._execution = execution
        self._replay = replay
        self._scope = scope
        self._owns_thread = owns_thread
        self._refusals = 0
        self.timer = ReplayTimer(execution, replay, scope, on_stuck)
        self.courier: Courier | None = None  # set by the first await
        self.causes: dict[int, tuple[BaseException, int]] = {}  # exceptions handed to the workflow, by identity
        self.activity = 0  # rises whenever the workflow does or is given anything
        self.is_unwinding = False

    def deliver_soon(self) -> None:
        if self.courier is not None and self._replay.waiting:
            self.courier.when_at_rest(self._scope, self._deliver)

    def _deliver(self) -> bool:
        execution, replay = self._execution, self._replay
        with execution.mutex:
            run, synced = execution.history.run, execution.journal.synced_turns
            ticket = None if execution.halted else replay.due(run, synced)
            if ticket is None or ticket.waiter.done():
                return False
            self.activity += 1
            replay.take(ticket)
            has_more = bool(replay.waiting) and replay.due(run, synced) is not None
        ticket.waiter.set_result(None)
        self.timer.advance()
        if execution.resting:
            suspension.consider(execution)
        return has_more

    def is_at_rest(self) -> bool:
        """Whether only a commit can move the workflow on. Call on its loop."""
        execution = self._execution
        with execution.mutex:
            has_turn = self._replay.next_turn(execution.history.run, execution.journal.synced_turns) is not None
        return not has_turn and not (self.courier and self.courier.has_timers(self._scope))

    def result(self, invocation: Invocation, ticket: Ticket) -> Any:
        """Returns or raises the call's outcome. Raises `Unwind` if it has none that the workflow can be given."""
        execution = self._execution
        with execution.mutex:
            call = execution.history.run.calls.get(ticket.number)
        if call is None or call.outcome is None:
            self.refuse_blocking()
        if call.outcome.failure is not None:
            error = invocation.revive(call.outcome.failure)
            self.blame(error, ticket)
            raise error
        try:
            return invocation.decode(call.outcome.value)
        except Invalid as error:
            subject = f"{call.site.kind} {call.site.name} (call {call.number})"
            execution.block(f"the stored result of {subject} cannot be read: {error}", call.number)
            raise Unwind from None

    def blame(self, error: BaseException, ticket: Ticket) -> None:
        """Should the error end the run, a retry goes on from this call."""
        self.causes[id(error)] = (error, ticket.number)

    # After a halt

    def unwind(self) -> None:
        self.is_unwinding = True
        self.timer.stop()
        if self.courier is not None and self._replay.waiting:
            self.courier.post(lambda: [ticket.waiter.cancel() for ticket in list(self._replay.waiting.values())])

    def refuse_blocking(self) -> NoReturn:
        self._refusals += 1
        if self._refusals > _MOST_REFUSALS and self._owns_thread:
            threading.Event().wait()  # it swallows every refusal: better a parked thread than a spinning one
        raise Unwind

    async def refuse_awaited(self) -> NoReturn:
        self._refusals += 1
        await (asyncio.Event().wait() if self._refusals > _MOST_REFUSALS else asyncio.sleep(0))
        raise asyncio.CancelledError
