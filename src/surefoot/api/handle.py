"""A run, from outside. Each operation is one flow, offered as a blocking method and under `.aio`.

In workflow code `watch` is refused, the others are recorded, and one that writes commits together with its record.
"""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Generic, Literal, TypeVar

from msgspec import Raw

from surefoot.api import describe, operator
from surefoot.api.place import Place
from surefoot.api.watch import Follower
from surefoot.core import codec, commands, json_schema, report, undo, verdicts
from surefoot.core.errors import Conflict, Invalid, NotFound
from surefoot.core.events import ABSENT, RunRef
from surefoot.core.limits import Duration, check_id, optional_seconds, storable_text, whole_number
from surefoot.core.report import Pending
from surefoot.core.run import Call, Run
from surefoot.core.status import ENDED, STUCK, Status, status_of
from surefoot.core.updates import Update
from surefoot.core.values import Values
from surefoot.engine.children import Join
from surefoot.engine.context import SCOPE, workflow_calls
from surefoot.engine.engine import Engine
from surefoot.engine.flow import awaitable, block, blocking, drive
from surefoot.engine.history import History, run_key
from surefoot.engine.store_call import StoreCall
from surefoot.engine.system import log
from surefoot.engine.transaction import Draft, Transaction
from surefoot.store.contract import Reader

R = TypeVar("R", covariant=True)
T = TypeVar("T")
Updates = Literal["milestones", "final", "all"]

_NO_RESULT: Any = object()
_OWNER_CHECK_SECONDS = 0.25


class _Run:
    def __init__(self, place: Place, id: str, workflow: str | None = None) -> None:
        self.id = id
        self.tenant = place.tenant
        self._place = place
        self._key = place.key("run", id)
        self._workflow = workflow

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} in tenant {self.tenant!r}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Run) and self._identity() == other._identity()

    def _identity(self) -> object:
        return self._place.app, self._place.address, self._key

    def __hash__(self) -> int:
        return hash(self._key)

    async def _see(self, name: str, view: Callable[[Reader], T], returns: Any) -> T:
        engine = self._place.engine
        if workflow := workflow_calls():
            call = StoreCall(engine, workflow.run, f"surefoot.{name}", self.id, lambda each: view(each.writer), returns)
            return await workflow.make(call)  # type: ignore[no-any-return]
        return await engine.read(view)

    async def _act(
        self, name: str, arguments: object, job: Callable[[Transaction, Draft], T], starts: RunRef | None = None
    ) -> T:
        """In workflow code the job's result is recorded, so it must be plain data."""
        engine, key = self._place.engine, self._key

        def work(transaction: Transaction, known: History | None = None) -> T:
            return job(transaction, transaction.existing(key, known))

        if workflow := workflow_calls():
            call = StoreCall(engine, workflow.run, f"surefoot.{name}", [self.id, arguments], work, starts=starts)
            return await workflow.make(call)  # type: ignore[no-any-return]
        known = await engine.read(lambda reader: engine.db.load(reader, key))  # the slow part, outside the lock
        return await engine.transact(lambda transaction: work(transaction, known), key)

    def _follow(self, after: int, updates: Updates) -> Follower:
        if workflow_calls():
            raise Invalid("Workflow code cannot watch a run, since a replay would see other updates. Watch in a step.")
        return Follower(self._place.engine, self._key, after, updates)

    def _types(self, workflow: str | None) -> tuple[Any, Any, Values]:
        definition = self._place.app._registry.get(workflow or "")
        values = self._place.app._values
        return (definition.returns, definition.run_listed(), values) if definition else (Any, (), values)


async def _status(self: _Run) -> Status:
    """The status now. The run's history is verified, and damage shows as `blocked`."""
    engine = self._place.engine
    return await self._see(
        "status", lambda reader: Status(describe.look_cached(reader, engine, self._key).summary.status), Status
    )


async def _describe(self: _Run) -> dict[str, Any]:
    """Everything about the run as JSON-ready data: what `surefoot show --json` prints."""
    return await self._see(
        "describe", lambda reader: describe.look(reader, self._place.engine, self._key).describe(), Any
    )


async def _pending(self: _Run) -> list[Pending]:
    """The waits that want a signal and the effects that want a person, with those of children it is stuck on."""

    def gather(reader: Reader) -> list[Pending]:
        found, keys = [], [self._key]
        for key in keys:
            run = describe.look_cached(reader, self._place.engine, key).verified()
            found += report.pending(run)
            keys += [child for child in map(run_key, run.stuck_on) if child not in keys]
        return found

    return await self._see("pending", gather, list[Pending])


async def _result(self: _Run, timeout: Duration | None) -> Any:
    engine, limit = self._place.engine, optional_seconds(timeout, "timeout", zero=True)
    if workflow := workflow_calls():
        if limit is not None:
            raise Invalid("In workflow code, result() takes no timeout. Race it with surefoot.aio.sleep instead.")
        return await workflow.make(Join(engine, self._key, workflow.run, self._place.app._registry, self._workflow))
    until = None if limit is None else engine.system.monotonic() + limit
    history = History(self._key)
    while True:
        run = await engine.read(lambda reader: _as_it_stands(reader, engine, history))
        left = _OWNER_CHECK_SECONDS if until is None else until - engine.system.monotonic()
        status = status_of(run)
        if status in ENDED or (status in STUCK and (left <= 0 or not _may_settle_itself(run))):
            return verdicts.result_of(run, *self._types(run.start.workflow), self._place.store_option)
        if left <= 0:
            raise TimeoutError(f"Run {self.id!r} is still {status} after {limit:g} s. It goes on; ask again later.")
        await engine.watcher.changed(self._key, history.link.revision, min(left, _OWNER_CHECK_SECONDS))


def _as_it_stands(reader: Reader, engine: Engine, history: History) -> Run:
    run = history.load(reader).run
    if run.effects_in_flight() and engine.db.owner_lost(history, reader):
        return describe.look(reader, engine, history.key).run or run
    return run


def _may_settle_itself(run: Run) -> bool:
    """A crash left it unknown, and the next owner has the provider's contract or a lookup to go by."""
    intents = [call.intent for call in run.unknown_calls()]
    is_untried = bool(intents) and not run.parked and not run.blocked and run.start.portable
    return is_untried and all(intent and (intent.window or intent.has_lookup) for intent in intents)


def _actor(by: str | None) -> str:
    workflow = workflow_calls()
    return f"run {workflow.run.key.name!r}" if workflow and by is None else operator.actor(by)


async def _signal(self: _Run, name: str, value: object = None, *, by: str | None = None, id: str | None = None) -> None:
    """Answer a wait, given its name or its id, or an approval, given its id.

    A signal that comes early is kept, and each is consumed once. One whose `id` the run has seen is dropped.
    """
    check_id(name, "name of the signal")
    known_as, who = None if id is None else check_id(id, "id of the signal"), _actor(by)
    limit = self._place.engine.settings.max_value_bytes
    stored = Raw(self._place.app._values.encode(value, f"the signal {name!r}", limit))
    arguments = [name, value] if id is None else [name, value, id]
    await self._act(
        "signal", arguments, functools.partial(operator.signal, name=name, value=stored, by=who, id=known_as)
    )


async def _cancel(self: _Run, *, by: str | None = None) -> None:
    """Cancel the run and its children, for good. Effects in flight may still finish."""
    who = _actor(by)
    await self._act("cancel", None, functools.partial(operator.cancel, by=who))


async def _retry(self: _Run, *, by: str | None = None) -> None:
    """Queue a failed run to go on from its failed call, or a blocked one to be replayed again.

    An undo that was cancelled, or that left effects applied, goes on to reverse what it can of the rest.
    """
    is_futile = await self._act("retry", None, functools.partial(operator.retry, by=_actor(by)))
    if is_futile:
        log.warning("%s", commands.about_futile_retry(RunRef(self.tenant, self.id)))


async def _rewind(self: _Run, call: int, *, by: str | None = None) -> None:
    """Take a failed, blocked or waiting run back to before this call, and queue it.

    Steps run again and approvals are asked again. Effects and writes that were applied keep their receipts.
    """
    number = whole_number(call, "call", least=1)
    await self._act("rewind", number, functools.partial(operator.rewind, call=number, by=_actor(by)))


async def _undo(self: _Run, *, by: str | None = None) -> "Handle[dict[str, Any]]":
    """Have an ended run's applied effects reversed, latest first, by a run of its own. Returns that run.

    Its result lists what was `undone`, and what was `left` applied and why.
    """
    scope, linked = SCOPE.get(), undo.run_ref(RunRef(self.tenant, self.id))
    asker = scope.run.run.ref if scope and scope.run else None
    await self._act("undo", None, functools.partial(operator.undo, by=_actor(by), asker=asker), starts=linked)
    return Handle(self._place, linked.id)


async def _recheck(self: _Run, *, by: str | None = None) -> None:
    """Have an unknown effect tried once more now: by its key while that counts, or else by its lookup."""
    await self._act("recheck", None, functools.partial(operator.recheck, by=_actor(by)))


async def _resolve(
    self: _Run,
    outcome: Literal["applied", "not_applied", "fail"],
    *,
    call: int | None = None,
    result: object = _NO_RESULT,
    note: str = "",
    attempt: int | None = None,
    by: str | None = None,
) -> None:
    """Settle an unknown effect. With `attempt`, refuse if it has been sent again since that one."""
    limit, who, word = self._place.engine.settings.max_value_bytes, _actor(by), str(outcome).replace("-", "_")
    value = ABSENT if result is _NO_RESULT else Raw(self._place.app._values.encode(result, "the result", limit))
    text = storable_text(str(note or ""), 4000)
    for name, number in (("call", call), ("attempt", attempt)):
        if number is not None:
            whole_number(number, name)

    misfits: list[str] = []

    def check(effect: Call, value: Raw) -> None:
        name = effect.site.name
        if name not in self._place.app._registry:
            misfits[:] = _misfits(effect, value)
        try:
            self._place.app._values.decode_result(value, self._types(name)[0])
        except Invalid as error:
            raise Invalid(f"That cannot be the result of {name}: {error}.") from None

    def job(transaction: Transaction, draft: Draft) -> None:
        operator.resolve(transaction, draft, word, who, call=call, attempt=attempt, value=value, note=text, check=check)

    await self._act("resolve", [word, call, attempt], job)
    for warning in misfits:
        log.warning("%s", warning)


def _misfits(effect: Call, value: Raw) -> Iterator[str]:
    """Without the code, only a warning: a type's own validators may accept more than its recorded schema."""
    schema = json_schema.recorded(effect.intent.schema, effect.intent.expects) if effect.intent else {}
    if (plain := codec.decode(value)) is not None and not json_schema.fits(plain, schema):
        yield (
            f"The result of {effect.site.name} is {json_schema.in_words(schema)}. Unless its type accepts this one, "
            "the run will be blocked; then resolve it again with a result that fits."
        )


class AsyncHandle(_Run, Generic[R]):
    """A handle's methods in awaitable form."""

    status = awaitable(_status)
    describe = awaitable(_describe)
    pending = awaitable(_pending)
    signal = awaitable(_signal)
    cancel = awaitable(_cancel)
    retry = awaitable(_retry)
    rewind = awaitable(_rewind)
    undo = awaitable(_undo)
    recheck = awaitable(_recheck)
    resolve = awaitable(_resolve)

    def result(self, timeout: Duration | None = None) -> Coroutine[Any, Any, R]:
        return drive(_result(self, timeout))

    def watch(self, after: int = 0, updates: Updates = "milestones") -> AsyncIterator[Update]:
        return aiter(self._follow(after, updates))


class Handle(_Run, Generic[R]):
    """A run. It keeps the store and the tenant in which it was made."""

    status = blocking(_status)
    describe = blocking(_describe)
    pending = blocking(_pending)
    signal = blocking(_signal)
    cancel = blocking(_cancel)
    retry = blocking(_retry)
    rewind = blocking(_rewind)
    undo = blocking(_undo)
    recheck = blocking(_recheck)
    resolve = blocking(_resolve)

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the run's result, or raise what `.run` would. Waiting does not itself run the workflow."""
        return block(_result(self, timeout))  # type: ignore[no-any-return]

    def watch(self, after: int = 0, updates: Updates = "milestones") -> Iterator[Update]:
        """Updates past the cursor `after`, as they happen, until the run ends."""
        return iter(self._follow(after, updates))

    @property
    def aio(self) -> AsyncHandle[R]:
        return AsyncHandle(self._place, self.id, self._workflow)


async def get(place: Place, id: str, workflow: str | None = None) -> Handle[Any]:
    key, engine = place.key("run", id), place.engine
    if workflow_calls():  # whether it exists yet is not part of the history; the handle's methods are
        return Handle(place, id, workflow)

    def find(reader: Reader) -> str | None:
        head = reader.heads([key]).get(key)
        if head is None or head.deleted:
            History(key).load(reader)  # raises, saying why
        return head.summary.workflow if head and head.summary else None

    if not await engine.has_store():
        raise NotFound(f"There is no run {id!r}: nothing has been stored yet. Check the store's address.")
    found = await engine.read(find)
    if workflow is not None and found not in (None, workflow):
        raise Conflict(
            f"Run {id!r} is a run of {found}, not of {workflow}. Use app.get.", expected=workflow, found=found
        )
    return Handle(place, id, found)
