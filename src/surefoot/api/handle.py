"""A run, from outside. Each operation is one flow, offered as a blocking method and under `.aio`.

In workflow code `watch` is refused, the others are recorded, and one that writes commits together with its record.
"""

import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Generic, Literal, TypeVar

from msgspec import Raw

from surefoot.api import describe, operator
from surefoot.api.place import Place
from surefoot.api.watch import Follower
from surefoot.core import codec, report, verdicts
from surefoot.core.errors import Blocked, Conflict, Invalid, NotFound
from surefoot.core.events import ABSENT, RunRef
from surefoot.core.limits import Duration, check_id, optional_seconds, storable_text, whole_number
from surefoot.core.report import Pending
from surefoot.core.run import Run
from surefoot.core.status import ENDED, STUCK, Status, status_of
from surefoot.core.updates import Update
from surefoot.core.values import Values
from surefoot.engine.context import workflow_calls
from surefoot.engine.flow import awaitable, block, blocking, drive
from surefoot.engine.history import History, run_key
from surefoot.engine.owner.children import Join
from surefoot.engine.owner.invocation import Transaction
from surefoot.store.contract import Reader, Writer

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
        return isinstance(other, _Run) and (self._place, self.id) == (other._place, other.id)

    def __hash__(self) -> int:
        return hash(self._key)

    async def _see(self, name: str, view: Callable[[Reader, describe.RunView], T], returns: Any) -> T:
        engine = self._place.engine

        def read(reader: Reader) -> T:
            return view(reader, describe.look(reader, engine, self._key))

        if calls := workflow_calls():
            return await calls.make(Transaction(engine, f"surefoot.{name}", self.id, read, returns))  # type: ignore[no-any-return]
        return await engine.read(read)

    async def _act(self, name: str, arguments: object, job: Callable[[Writer, History], object]) -> None:
        engine = self._place.engine
        if calls := workflow_calls():
            own, ref = calls.execution.history, RunRef(self.tenant, self.id)
            work = lambda writer: job(writer, own.other(ref)) and None  # noqa: E731
            await calls.make(Transaction(engine, f"surefoot.{name}", [self.id, arguments], work))
            return
        history = await engine.read(History(engine, self._key).load)  # the slow part, outside the write lock
        await engine.commit(lambda writer: job(writer, history))
        history.committed()

    def _follow(self, after: int, updates: Updates) -> Follower:
        if workflow_calls():
            raise Invalid("Workflow code cannot watch a run, since a replay would see other updates. Watch in a step.")
        return Follower(self._place.engine, self._key, after, updates)

    def _types(self, workflow: str | None) -> tuple[Any, Any, Values]:
        definition = self._place.app._registry.get(workflow or "")
        values = self._place.app._values
        return (definition.returns, definition.run_listed(), values) if definition else (Any, (), values)


async def _status(self: _Run) -> Status:
    """The status now. The run's whole history is verified, and damage shows as `blocked`."""
    return await self._see("status", lambda reader, seen: Status(seen.summary.status), Status)


async def _describe(self: _Run) -> dict[str, Any]:
    """Everything about the run as JSON-ready data: what `surefoot show --json` prints."""
    return await self._see("describe", lambda reader, seen: seen.describe(), Any)


async def _pending(self: _Run) -> list[Pending]:
    """The waits that want a signal and the effects that want a person, with those of children it is stuck on."""

    def gather(reader: Reader, seen: describe.RunView) -> list[Pending]:
        if seen.run is None:
            raise Blocked(seen.summary.reason)
        children = [run_key(child) for child, saw in seen.run.awaiting.items() if saw in STUCK]
        theirs = [each for key in children for each in gather(reader, describe.look(reader, self._place.engine, key))]
        return report.pending(seen.run) + theirs

    return await self._see("pending", gather, list[Pending])


async def _result(self: _Run, timeout: Duration | None) -> Any:
    engine, limit = self._place.engine, optional_seconds(timeout, "timeout", zero=True)
    if calls := workflow_calls():
        if limit is not None:
            raise Invalid("In workflow code, result() takes no timeout. Race it with surefoot.aio.sleep instead.")
        return await calls.make(Join(engine, self._key, *self._types(self._workflow)))
    until = None if limit is None else engine.system.monotonic() + limit
    history = History(engine, self._key)
    while True:
        run = await engine.read(lambda reader: _as_it_stands(reader, history))
        left = _OWNER_CHECK_SECONDS if until is None else until - engine.system.monotonic()
        status = status_of(run)
        if status in ENDED or (status in STUCK and (left <= 0 or not _may_settle_itself(run))):
            return verdicts.result_of(run, *self._types(run.start.workflow), self._place.store_option)
        if left <= 0:
            raise TimeoutError(f"Run {self.id!r} is still {status} after {limit:g} s. It goes on; ask again later.")
        await engine.watcher.changed(self._key, history.link.revision, min(left, _OWNER_CHECK_SECONDS))


def _as_it_stands(reader: Reader, history: History) -> Run:
    run = history.load(reader).run
    if run.effects_in_flight() and history.owner_lost(reader):
        return describe.look(reader, history.engine, history.key).run or run
    return run


def _may_settle_itself(run: Run) -> bool:
    """A crash left it unknown, and the next owner has the provider's contract or a lookup to go by."""
    intents = [call.intent for call in run.unknown_calls()]
    is_untried = bool(intents) and not run.parked and not run.blocked and run.start.portable
    return is_untried and all(intent and (intent.window or intent.has_lookup) for intent in intents)


def _actor(by: str | None) -> str:
    if by is not None:
        return check_id(by, "name in by=")
    calls = workflow_calls()
    return f"run {calls.execution.key.name!r}" if calls else operator.whoami()


async def _signal(self: _Run, name: str, value: object = None, *, by: str | None = None) -> None:
    """Answer a wait, given its name or its id. A signal that comes early is kept, and each is consumed once."""
    check_id(name, "name of the signal")
    values, calls, what = self._place.app._values, workflow_calls(), f"the signal {name!r}"
    stored, who = Raw(values.encode(value, what, self._place.engine.settings.max_value_bytes)), _actor(by)
    rules = calls and calls.execution.history.run.start.rules
    identity = rules and [name, codec.Encoded(values.encode(value, what, sys.maxsize, canonical=True, rules=rules))]
    await self._act("signal", identity, lambda writer, run: operator.signal(writer, run, name, stored, who))


async def _cancel(self: _Run, *, by: str | None = None) -> None:
    """Cancel the run and its children, for good. Effects in flight may still finish."""
    who = _actor(by)
    await self._act("cancel", None, lambda writer, history: operator.cancel(writer, history, who))


async def _retry(self: _Run, *, by: str | None = None) -> None:
    """Queue a failed run to go on from its failed call, or a blocked one to be replayed again."""
    who = _actor(by)
    await self._act("retry", None, lambda writer, history: operator.retry(writer, history, who))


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

    def check(name: str, value: Raw) -> None:
        try:
            self._place.app._values.decode_result(value, self._types(name)[0])
        except Invalid as error:
            raise Invalid(f"That cannot be the result of {name}: {error}.") from None

    def job(writer: Writer, history: History) -> object:
        return operator.resolve(
            writer, history, word, who, call=call, attempt=attempt, value=value, note=text, check=check
        )

    await self._act("resolve", [word, call, attempt], job)


class AsyncHandle(_Run, Generic[R]):
    """A handle's methods in awaitable form."""

    status = awaitable(_status)
    describe = awaitable(_describe)
    pending = awaitable(_pending)
    signal = awaitable(_signal)
    cancel = awaitable(_cancel)
    retry = awaitable(_retry)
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
            History(engine, key).load(reader)  # raises, saying why
        return head.summary.workflow if head and head.summary else None

    if not await engine.has_store():
        raise NotFound(f"There is no run {id!r}: nothing has been stored yet. Check the store's address.")
    found = await engine.read(find)
    if workflow is not None and found not in (None, workflow):
        raise Conflict(
            f"Run {id!r} is a run of {found}, not of {workflow}. Use app.get.", expected=workflow, found=found
        )
    return Handle(place, id, found)
