"""Carries a step or an effect to its outcome, by making the moves that `core.moves` chooses."""

import asyncio
import contextvars
import inspect
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from surefoot.core import events, failures, moves
from surefoot.core.arguments import Arguments
from surefoot.core.errors import Invalid, NotApplied
from surefoot.core.events import CallKind, Event
from surefoot.core.limits import storable_text
from surefoot.core.moves import Move
from surefoot.core.replay import Ticket
from surefoot.core.run import Call
from surefoot.engine.context import Scope
from surefoot.engine.flow import Promise, first
from surefoot.engine.owner.attempt import Attempt
from surefoot.engine.owner.body import Body
from surefoot.engine.owner.halts import Halt
from surefoot.engine.owner.invocation import Invocation

if TYPE_CHECKING:
    from surefoot.engine.definition import Definition
    from surefoot.engine.owner.execution import Execution


class Work(Invocation):
    def __init__(self, definition: "Definition", arguments: Arguments) -> None:
        self.definition = definition
        self.arguments = arguments
        self.kind: CallKind = "effect" if definition.kind == "effect" else "step"
        self.name = definition.name
        self.returns = definition.returns
        self.context = contextvars.copy_context()
        self.loop: asyncio.AbstractEventLoop | None = None  # where a coroutine body runs
        self.is_inline = False
        self.preview = arguments.preview

    def fingerprint_under(self, rules: int) -> str:
        return self.arguments.fingerprint(rules)

    def decode(self, value: Raw) -> Any:
        return self.definition.decode_result(value)

    def revive(self, failure: failures.Failure) -> Exception:
        return self.definition.revive_failure(failure)

    def _prepare(self, execution: "Execution", call: Call | None) -> bool:
        """Give the next attempt or lookup its arguments, or block the run."""
        run, recorded = execution.history.run, None
        try:
            if self.kind == "effect":
                self.definition.check_storable()
                recorded = bytes(run.arguments_of(call) if call else run.start.arguments if run.start.once else b"")
            self.args, self.kwargs = self.arguments.for_attempt(recorded or None)
        except Invalid as error:
            execution.block(str(error))
            return False
        return True

    def place(self, loop: asyncio.AbstractEventLoop | None, may_inline: bool) -> None:
        self.loop = loop if self.definition.is_async else None
        # A body that only a cancel can interrupt runs on the workflow's own thread, which is then abandoned with it.
        self.is_inline = may_inline and not self.definition.is_async and not self.definition.policy.gives_up

    async def perform(self, execution: "Execution", ticket: Ticket) -> None:
        system, number = execution.engine.system, ticket.number
        while True:
            with execution.mutex:
                run = execution.history.run
                call = run.calls.get(number)
                move = moves.next_move(run, call, self.definition.policy, system.now())
                if move is Move.DONE or not execution.wants(ticket, move):
                    return
                is_due = type(move) is Move and (move is not Move.START or moves.may_start(run))
                changed = None if is_due else execution.changed()
            if changed is not None:
                if move is Move.START:
                    execution.hold()
                pause = None if isinstance(move, Move) else max(move - system.now(), 0.001)
                await first(changed, timeout=pause, clock=system)
            elif (call is None or move in (Move.START, Move.RESEND, Move.ASK)) and not self._prepare(execution, call):
                return
            elif call is None:
                await Attempt(execution, self, ticket, 1, True).run()
            elif move is Move.START or move is Move.RESEND:
                may_retry = all(each.gave_up != "stall" for each in call.attempts[call.round_start :])
                await Attempt(execution, self, ticket, len(call.attempts) + 1, may_retry).run()
            elif move is Move.PARK:
                execution.park()
                return
            elif move is Move.BLOCK:
                execution.halt(Halt.BLOCKED)
                return
            else:
                await execution.journal.write(await self._conclusion(execution, ticket, call, move))

    async def _conclusion(self, execution: "Execution", ticket: Ticket, call: Call, move: object) -> Event:
        if move is Move.ASK:
            return await self._ask(execution, ticket, len(call.attempts))
        if move is Move.CLEAR:
            return events.Settled(call.number, attempt=len(call.attempts), outcome="not_applied")
        assert call.attempts[-1].failure is not None
        return events.Failed(call.number, failure=call.attempts[-1].failure)

    async def _ask(self, execution: "Execution", ticket: Ticket, attempt: int) -> Event:
        asked_at = execution.engine.system.now()
        try:
            value = await self._look_up(execution, Scope(execution.key.tenant, ticket.site, execution, attempt))
            if value is None:
                return events.Asked(ticket.number, at=asked_at)
            result = None if self.returns is type(None) else value  # there, any answer just means "applied"
            stored = self.definition.encode_result(result, execution.max_value_bytes)
        except NotApplied:
            return events.Asked(ticket.number, at=asked_at, not_applied=True)
        except Exception as error:
            return events.Asked(ticket.number, at=asked_at, error=storable_text(str(failures.capture(error)), 1000))
        return events.Settled(ticket.number, attempt=attempt, outcome="applied", value=Raw(stored))

    async def _look_up(self, execution: "Execution", scope: Scope) -> Any:
        lookup, policy = self.definition.lookup, self.definition.policy
        assert lookup is not None
        is_async = inspect.iscoroutinefunction(lookup)

        def call() -> Any:
            answer = lookup(*self.args, **self.kwargs)
            return asyncio.run(answer) if is_async and self.loop is None else answer

        def on_end(value: Any, error: BaseException | None) -> None:
            answered.settle(
                value, error if error is None or isinstance(error, Exception) else RuntimeError(repr(error))
            )

        answered: Promise[Any] = Promise()
        body = Body(execution.engine, call, self.context, scope, self.loop if is_async else None, on_end)
        body.start()
        patience = policy.timeout or policy.deadline or moves.Policy().deadline
        await first(answered, execution.interrupted, timeout=patience, clock=execution.engine.system)
        if not answered.done:
            body.abandon(f"the lookup of {self.name}")
            raise TimeoutError("The lookup did not answer in time.")
        return answered.result()
