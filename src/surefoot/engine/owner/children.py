"""Runs that wait on other runs: child runs, and `result()` called from workflow code."""

import asyncio
import contextvars
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from surefoot.core import commands, events, failures, verdicts
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Conflict, NotFound
from surefoot.core.events import CallKind, Event, RunRef
from surefoot.core.failures import ExceptionTypes
from surefoot.core.replay import Ticket
from surefoot.core.run import Run
from surefoot.core.status import STUCK, Status, status_of
from surefoot.core.values import Values
from surefoot.engine.engine import Engine
from surefoot.engine.history import History
from surefoot.engine.owner import suspension
from surefoot.engine.owner.halts import Halt
from surefoot.engine.owner.invocation import Invocation
from surefoot.engine.owner.obtain import obtain
from surefoot.engine.owner.request import Binding, Request
from surefoot.store.contract import Writer

if TYPE_CHECKING:
    from surefoot.engine.owner.execution import Execution

_OTHER_STORE_POLL = 0.25


def create(writer: Writer, history: History, binding: Binding, parent: RunRef | None = None) -> None:
    """Queue a run under the history's id, unless the same call already has."""
    history.lock(writer).refuse_if_pruned()
    if history.exists:
        binding.check(history.run)
    else:
        history.record(binding.started(history.engine.store.id, history.key, parent))
        history.save(writer)


async def await_run(execution: "Execution", engine: Engine, other: Run) -> bool:
    """Record that the run waits on `other`, which will nudge it. False if `other` has moved on already."""
    status = status_of(other)
    saw = status.value if status in STUCK else Status.WAITING.value
    is_awaited = False

    def register(writer: Writer) -> list[Event]:
        nonlocal is_awaited
        is_awaited = True
        if engine.store.id == execution.engine.store.id:
            history = execution.history.other(other.ref).lock_existing(writer)
            is_awaited = not commands.is_news(status_of(history.run), saw)
            if is_awaited:
                history.record(events.Watched(by=execution.history.ref, saw=saw))
                history.save(writer)
        return [events.Awaiting(child=other.ref, saw=saw)] if is_awaited else []

    return await execution.journal.write(joint=register) and is_awaited


def halt_for(status: Status) -> Halt:
    return Halt.PARKED if status is Status.UNKNOWN else Halt.BLOCKED


class Join(Invocation):
    """Waits for another run, and records its outcome as this call's."""

    kind: CallKind = "child"

    def __init__(self, engine: Engine, key: Key, returns: Any, listed: ExceptionTypes, values: Values) -> None:
        self.values = values
        self.name = "surefoot.result"
        self.returns = returns
        self.listed = listed
        self._engine = engine
        self._key = key
        self._ref = RunRef(key.tenant, key.name)
        self.identify(key.name, engine.settings.max_value_bytes)

    async def perform(self, execution: "Execution", ticket: Ticket) -> None:
        await self._engine.open(create=True)
        try:
            while await execution.clear_to_start(ticket):
                call = execution.history.run.calls.get(ticket.number)
                if call is None or call.child is None:
                    called = events.Called(ticket.number, ticket.site, child=self._ref)
                    await execution.journal.write(called, joint=lambda writer: self._open(writer, execution, ticket))
                elif other := await self._advance(execution):
                    await self._take_in(execution, ticket, other)
        except (Conflict, NotFound) as error:
            await execution.journal.write(_failed(ticket, error))
        except Blocked as damage:
            execution.block(str(damage))

    def _is_local(self, execution: "Execution") -> bool:
        return self._engine.store.id == execution.engine.store.id

    def _open(self, writer: Writer, execution: "Execution", ticket: Ticket) -> list[Event]:
        return []

    async def _advance(self, execution: "Execution") -> Run | None:
        return (await self._engine.read(History(self._engine, self._key).load)).run

    async def _take_in(self, execution: "Execution", ticket: Ticket, other: Run) -> None:
        status = status_of(other)
        if other.end is not None and other.end.failure is None:
            await execution.journal.write(events.Returned(ticket.number, value=other.end.value))
        elif other.end is not None and other.end.failure is not None:
            await execution.journal.write(events.Failed(ticket.number, failure=other.end.failure))
        elif status is Status.CANCELLED:
            await execution.journal.write(_failed(ticket, verdicts.why_no_result(other)))
        elif status in STUCK:
            if await await_run(execution, self._engine, other):
                execution.halt(halt_for(status))
        elif not self._is_local(execution):
            await self._engine.watcher.changed(self._key, other.revision, _OTHER_STORE_POLL)
        elif await await_run(execution, self._engine, other):
            await self._until_nudged(execution, ticket)

    async def _until_nudged(self, execution: "Execution", ticket: Ticket) -> None:
        while True:
            changed = execution.changed()
            if self._ref not in execution.history.run.awaiting or not execution.wants(ticket):
                return
            await suspension.rest(execution, changed, None)


class ChildRun(Join):
    """`.run` or `.once` in workflow code: creates the other run, and drives it in this process."""

    def __init__(self, engine: Engine, key: Key, binding: Binding) -> None:
        definition = binding.definition
        super().__init__(engine, key, definition.returns, definition.run_listed(), definition.values)
        self.name = definition.name
        self._binding = binding
        self._context = contextvars.copy_context()
        self._loop: asyncio.AbstractEventLoop | None = None

    def fingerprint_under(self, rules: int) -> str:
        self.identify([self._key.name, self._binding.arguments.fingerprint(rules)], 2**62)
        self.preview = f"{self._key.name!r}, {self._binding.preview}"
        return self.fingerprint

    def decode(self, value: Raw) -> Any:
        return self._binding.definition.decode_result(value)

    def revive(self, failure: failures.Failure) -> Exception:
        return self._binding.definition.revive_failure(failure, of_run=True)

    def place(self, loop: asyncio.AbstractEventLoop | None, may_inline: bool) -> None:
        self._loop = loop if self._binding.definition.is_async else None

    def _open(self, writer: Writer, execution: "Execution", ticket: Ticket) -> list[Event]:
        """The child is created with the parent's record of it, so that a cancel cannot miss it."""
        if not self._is_local(execution):
            return []
        history = execution.history.other(self._ref)
        try:
            create(writer, history, self._binding, execution.history.ref)
        except (Conflict, Blocked):
            return []  # driving the child meets it again, and reports it
        # A call that was on record before this commit has been reopened by a retry.
        is_retried = execution.history.run.calls[ticket.number].revision < execution.history.run.revision
        if commands.is_retried_by_calling_again(history.run) or (
            is_retried and status_of(history.run) is Status.FAILED
        ):
            history.record(events.Retried(by=f"run {execution.key.name!r}"))
            history.save(writer)
        return []

    async def _advance(self, execution: "Execution") -> Run | None:
        request = Request(self._engine, self._key, self._binding.definition, self._binding, self._context)
        request.loop = self._loop
        request.inherit(execution.request)
        request.must_exist = self._is_local(execution)
        # A worker could not wake a child whose arguments only its parent can supply.
        request.is_resident = (
            execution.request.is_resident or bool(self._binding.unstored) or not self._is_local(execution)
        )
        with execution.mutex:
            if execution.halted:
                return None
            execution.children[request] = None
        try:
            other = await obtain(request)
        finally:
            with execution.mutex:
                del execution.children[request]
        if other is None and not execution.halted:
            execution.interrupt(None)
        return other


def _failed(ticket: Ticket, error: Exception) -> Event:
    return events.Failed(ticket.number, ticket.site, failure=failures.capture(error.with_traceback(None)))
