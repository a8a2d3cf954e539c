"""Calls that wait for another run: a child run, or `result()` in workflow code.

The two exchange messages through their histories. The parent records that it is `awaiting` the child, and the child
that it is `watched`. Whoever then ends the child, or finds it stuck, appends a nudge to the parent in the same commit.
"""

import contextvars
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw

from surefoot.core import commands, events, failures, undo, verdicts
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Conflict, NotFound
from surefoot.core.events import Event, RunRef
from surefoot.core.failures import Failure
from surefoot.core.messages import Append, Perform, Performed, StopRun, Ticket
from surefoot.core.ownership import blocking
from surefoot.core.phases import Stop
from surefoot.core.run import JOIN, Call
from surefoot.core.status import STUCK, Status, status_of
from surefoot.engine import claims, stale_results
from surefoot.engine.context import RunContext
from surefoot.engine.definition import Definition
from surefoot.engine.engine import Engine
from surefoot.engine.executors import Threads
from surefoot.engine.history import History
from surefoot.engine.invocation import Invocation, failed
from surefoot.engine.request import Binding, Request
from surefoot.engine.transaction import Draft, Transaction

_OTHER_STORE_POLL = 0.25


def watch(transaction: Transaction, parent: Draft, child: History, is_local: bool) -> Sequence[Event]:
    """Record that the parent waits on the child as it was seen, unless the child has moved on since."""
    status = status_of(child.run)
    saw = status.value if status in STUCK else Status.WAITING.value
    if is_local:
        draft = transaction.existing(child.key, child)
        if commands.is_news(status_of(draft.run), saw):
            return [events.Nudged(child=child.ref)] if child.ref in parent.run.awaiting else []
        watched = events.Watched(by=parent.run.ref, saw=saw, portable=parent.run.start.portable)
        if draft.run.watchers.get(watched.by) != watched:
            draft.record(watched)
    return [] if parent.run.awaiting.get(child.ref) == saw else [events.Awaiting(child=child.ref, saw=saw)]


class Join(Invocation):
    """Waits for another run, and records its outcome as this call's."""

    kind = "child"
    name = JOIN
    child: RunRef
    is_undone = False  # it has raised the failure of a run that undoes itself

    def __init__(
        self, engine: Engine, key: Key, run: RunContext, registry: Mapping[str, Definition], workflow: str | None
    ) -> None:
        self.child = RunRef(key.tenant, key.name)
        self.values = run.request.definition.values
        self._engine = engine
        self._key = key
        self._registry = registry
        self._workflow = workflow
        self._rules = run.rules
        self._identify(run)

    def _identify(self, run: RunContext) -> None:
        self.identify(self._key.name, run)

    def _definition(self, call: Call) -> Definition | None:
        return self._registry.get(self._workflow or (call.child_workflow if self._rules >= 2 else ""))

    def decode(self, value: Raw, call: Call) -> Any:
        definition = self._definition(call)
        return definition.decode_result(value) if definition else super().decode(value, call)

    def revive(self, failure: Failure, call: Call) -> Exception:
        definition, self.is_undone = self._definition(call), call.is_undone
        return definition.revive_failure(failure, of_run=True) if definition else super().revive(failure, call)

    async def perform(self, task: Perform, run: RunContext, threads: Threads) -> Performed:
        ticket = task.ticket
        await self._engine.open(create=True)
        is_local = self._engine.store.id == run.store_id
        try:
            if task.call is None or task.call.child is None:
                return Performed(ticket, await self._open(task, is_local))
            child = await self._look(task, run, is_local)
        except (Conflict, NotFound) as error:
            return Performed(ticket, Append([failed(ticket, error)]))
        except Blocked as damage:
            return Performed(ticket, stop=blocking(str(damage)))
        if not isinstance(child, History):
            return Performed(ticket, stop=child)
        if outcome := _outcome(ticket, child):
            is_shared = is_local and undo.is_new_user(child.run, run.run.ref)
            take = functools.partial(_take_shared, ticket=ticket, child=child)
            return Performed(ticket, Append(job=take) if is_shared else Append([outcome]))
        if not is_local and status_of(child.run) not in STUCK:  # nothing there can nudge this run
            await self._engine.watcher.changed(self._key, child.link.revision, _OTHER_STORE_POLL)
            return Performed(ticket)
        return Performed(ticket, Append(job=functools.partial(watch, child=child, is_local=is_local)))

    async def _open(self, task: Perform, is_local: bool) -> Append:
        heads = {} if self._workflow else await self._engine.read(lambda reader: reader.heads([self._key]))
        workflow = next((head.summary.workflow for head in heads.values() if head.summary), "")
        return Append([events.Called(task.ticket.number, task.ticket.site, child=self.child, workflow=workflow)])

    async def _look(self, task: Perform, run: RunContext, is_local: bool) -> History | StopRun | None:
        return await self._engine.read(lambda reader: self._engine.db.load(reader, self._key))


def _outcome(ticket: Ticket, child: History) -> Event | None:
    run, end = child.run, child.run.end
    if end is not None and end.failure is None:
        try:
            commands.refuse_if_undone(run)
        except Conflict as conflict:
            return failed(ticket, conflict)
        return events.Returned(ticket.number, value=end.value)
    if end is None and status_of(run) is not Status.CANCELLED:
        return None
    failure = (end and end.failure) or failures.capture(verdicts.why_no_result(run))
    return events.Failed(ticket.number, failure=failure, is_undone=undo.has_own_undo(run))


def share(transaction: Transaction, child: History, user: RunRef) -> History:
    """Record that a run other than its creator has the child's outcome. Returns the child as it then is."""
    draft = transaction.existing(child.key, child)
    if undo.is_new_user(draft.run, user):
        draft.record(events.Shared(run=user))
    return draft.history


def _take_shared(transaction: Transaction, parent: Draft, ticket: Ticket, child: History) -> Sequence[Event]:
    outcome = _outcome(ticket, share(transaction, child, parent.run.ref))
    return [outcome] if outcome else []


def reach(transaction: Transaction, own: Draft, key: Key, binding: Binding, call: int) -> Sequence[Event]:
    """A run is about to be called. Only the same call claims the receipts that a rewind left in it."""
    ref = RunRef(key.tenant, key.name)
    try:
        if ref in own.run.unclaimed:
            binding.check(child := transaction.existing(key).run)
            commands.refuse_if_undone(child)
    except (Blocked, Conflict, NotFound):
        return []
    return [events.Reached(child=ref, call=call)]


class Finish(Join):
    """Waits for a run of an undo, or for one that it has cancelled, and runs it here if nobody else does."""

    def __init__(self, engine: Engine, key: Key, run: RunContext, definition: Definition | None) -> None:
        self._runs = definition
        self._context = contextvars.copy_context()
        self._request: Request | None = None
        super().__init__(engine, key, run, {}, None)

    async def _look(self, task: Perform, run: RunContext, is_local: bool) -> History | StopRun | None:
        parent, definition = run.request, self._runs
        if definition is None or not parent.is_resident or (definition.is_async and self.loop is None):
            return await super()._look(task, run, is_local)
        request = Request(self._key, definition, None, self._context, self.loop, sentinel=parent.sentinel)
        self._request = request
        return await claims.advance(self._engine, request) or StopRun(Stop.DRAINED)

    def follow(self, reason: Stop, gives_up: bool) -> None:
        if self._request is not None:
            self._request.follow(reason, gives_up)


def _retry_if_due(transaction: Transaction, child: Draft, parent: Draft, is_called_again: bool) -> None:
    retried = events.Retried(by=f"run {parent.run.ref.id!r}")
    if commands.is_resumed_by(child.run, parent.run):
        child.record(retried)
    if (is_called_again and status_of(child.run) is Status.FAILED) or commands.is_retried_by_calling_again(child.run):
        stale_results.check_going_on(transaction.writer, child.run, retried)
        child.record(retried)


class ChildRun(Join):
    """`.run` or `.once` in workflow code: creates the other run, and as a rule runs it in this process."""

    def __init__(self, engine: Engine, key: Key, run: RunContext, binding: Binding) -> None:
        self.name = binding.definition.name
        self._binding = binding
        self._context = contextvars.copy_context()
        self._request: Request | None = None
        self._stops: list[tuple[Stop, bool]] = []
        super().__init__(engine, key, run, binding.definition.registry, self.name)

    def _identify(self, run: RunContext) -> None:
        arguments = self._binding.arguments
        self.identify([self._key.name, self._binding.fingerprint(run.rules)], run)
        self.preview = f"{self._key.name!r}, {arguments.preview}"
        if run.start.max_repeats:  # under a new id it is still the same call
            self.repeats_as = arguments.fingerprint(run.rules)

    def _definition(self, call: Call) -> Definition:
        return self._binding.definition

    async def _open(self, task: Perform, is_local: bool) -> Append:
        """The child is created with the parent's record of it, so that a cancel cannot miss it."""
        called = events.Called(task.ticket.number, task.ticket.site, child=self.child)
        return Append([called], job=functools.partial(self._create, task=task) if is_local else None)

    def _create(self, transaction: Transaction, parent: Draft, task: Perform) -> Sequence[Event]:
        try:
            child = claims.create(transaction, self._key, self._binding, self._engine.store.id, parent.run.ref)
            _retry_if_due(transaction, child, parent, is_called_again=task.call is not None)
        except Blocked:  # running the child meets it again, and reports it
            return []
        except Conflict as conflict:
            return [failed(task.ticket, conflict)]
        transaction.leave_to_caller(self._key)
        return [events.Reached(child=self.child, call=task.ticket.number)] * (self.child in parent.run.unclaimed)

    async def _look(self, task: Perform, run: RunContext, is_local: bool) -> History | StopRun | None:
        parent, definition = run.request, self._binding.definition
        # A worker could not wake a child whose arguments only its parent can supply.
        is_resident = parent.is_resident or bool(self._binding.arguments.unstored) or not is_local
        workers_can = not is_resident and parent.pool is not None and parent.pool.knows(definition)
        if workers_can and task.is_awaited:
            return None
        needs_slot = workers_can and definition.kind == "workflow" and not definition.is_async
        if needs_slot and not parent.lend_slot(self):
            return await self._leave_to_workers(task, run)
        request = self._request = Request(
            self._key,
            definition,
            self._binding,
            self._context,
            self.loop,
            is_resident=is_resident,
            must_exist=is_local,
            callers=(*parent.callers, parent.key),
            sentinel=parent.sentinel,
            pool=parent.pool if workers_can else None,
        )
        for stop in self._stops:
            request.follow(*stop)
        try:
            return await claims.advance(self._engine, request) or StopRun(Stop.DRAINED)
        finally:
            parent.return_slot(self)

    async def _leave_to_workers(self, task: Perform, run: RunContext) -> History:
        try:
            child = await self._engine.read(lambda reader: self._engine.db.load(reader, self._key))
        except NotFound as missing:
            raise (Conflict(str(missing)) if missing.pruned else claims.missing_child(self._key)) from None
        self._binding.check(child.run)
        self._engine.watcher.notify_due()
        return child

    def follow(self, reason: Stop, gives_up: bool) -> None:
        self._stops.append((reason, gives_up))
        if self._request is not None:
            self._request.follow(reason, gives_up)
