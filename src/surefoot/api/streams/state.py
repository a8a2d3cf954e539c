"""A shared state. Each operation is one flow, offered as a blocking method and under `.aio`."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from surefoot.api.streams import named, recorded, recovery
from surefoot.api.streams.named import Named, Target
from surefoot.api.streams.recorded import Job
from surefoot.api.streams.snapshot import Snapshot
from surefoot.api.streams.state_access import Access, Written
from surefoot.api.streams.state_update import Updater
from surefoot.core import patch, state, streams
from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten, whole_number
from surefoot.core.patch import Value
from surefoot.core.streams import ANY, Expect
from surefoot.engine.context import workflow_calls
from surefoot.engine.flow import awaitable, blocking
from surefoot.store.contract import Writer


class _State(Named):
    def __init__(self, target: Target, checkpoint_every: int) -> None:
        super().__init__(target)
        self._every = checkpoint_every

    def _access(self, verb: str, id: str | None = None) -> Access:
        return Access(self._target, self._every, verb, id)


def _check_key(key: object) -> str:
    if not isinstance(key, str):
        raise Invalid(f"A key of a state must be a string, but it is {shorten(repr(key), 60)}.")
    return str.__str__(key)


async def _read(self: _State, at: int | None = None) -> Snapshot[dict[str, Any]]:
    """The value and its revision: the latest, or as it was `at` a revision. Never written, it is `{}` at 0."""
    access, at = self._access("read"), named.optional_count(at, "at")

    async def look() -> Snapshot[Value]:
        position = await access.look(at)
        return Snapshot(position.value, position.link.revision)

    if calls := workflow_calls():
        return await calls.make(recorded.ValueRead(calls, access.engine, "state.read", (self.name,), at, look))  # type: ignore[no-any-return]
    shared = await look()
    return Snapshot(patch.copy(shared.value), shared.revision)


async def _set(
    self: _State, changes: Mapping[str, Any], *, expect: Expect, remove: Collection[str] = (), id: str | None = None
) -> int:
    """Merge these keys and `remove` others, if the state is still at revision `expect`. Returns the new revision."""
    access = self._access("set", id)
    plain = access.changes(changes, "The first argument of set")
    gone = sorted(map(_check_key, remove if isinstance(remove, Iterable) and not isinstance(remove, str) else [remove]))
    if both := plain.keys() & gone:
        raise Invalid(f"The key {min(both)!r} is both set and removed. Choose one.")
    expected = streams.parse_expect(expect)
    return (await access.write([plain, gone], expected, lambda value: state.setting(value, plain, gone)))[0]


async def _update(
    self: _State, fn: Callable[[dict[str, Any]], Mapping[str, Any]], *, retries: int = 50, id: str | None = None
) -> int:
    """Merge what `fn` returns for the latest value, and return the new revision. `fn` may be called more than once."""
    if not callable(fn) or inspect.iscoroutinefunction(fn):
        raise Invalid("update takes a plain function from the value to the keys that change. It cannot be async.")
    access = self._access("update", id)
    access.begin_write(None)
    return (await access.record(None, Updater(access, fn, whole_number(retries, "retries")).prepare))[0]


async def _add(self: _State, key: str, delta: float = 1, *, id: str | None = None) -> Any:
    """Add to a number, which starts at 0, atomically. Returns the new total."""
    access, key = self._access("add", id), _check_key(key)
    if not state.is_number(delta):
        raise Invalid(f"add takes an int or a finite float, but got {shorten(repr(delta), 60)}. Count money in cents.")
    return (await access.write([key, delta], None, lambda value: state.adding(value, key, delta)))[1]


async def _push(self: _State, key: str, item: object, *, id: str | None = None) -> int:
    """Append to a list, which starts empty, atomically. Returns the new revision."""
    access, key = self._access("push", id), _check_key(key)
    [plain] = access.plain({key: [item]})[key]
    return (await access.write([key, plain], None, lambda value: state.pushing(value, key, plain)))[0]


async def _compensate(self: _State, *, expect: Expect = ANY, id: str | None = None) -> int:
    """Append the inverse of the last change, and return the new revision. It undoes no effect."""
    access, expected = self._access("compensate", id), streams.parse_expect(expect)
    access.begin_write(None)

    def job(writer: Writer) -> Written:
        head = writer.lock(access.key)
        streams.check_kind(head, "state")
        if outcome := access.repeated(writer):
            return outcome
        change = recovery.compensation(writer, access.key, head)
        return access.commit(writer, expected, lambda head, position: change)

    async def prepare() -> Job[Written]:
        return job

    return (await access.record(expected, prepare))[0]


class AsyncState(_State):
    """A state's methods in awaitable form."""

    read = awaitable(_read)
    set = awaitable(_set)
    update = awaitable(_update)
    add = awaitable(_add)
    push = awaitable(_push)
    compensate = awaitable(_compensate)
    events = awaitable(named.events)
    delete = awaitable(named.delete)


class State(_State):
    """A mapping that several writers share, kept as the history of its changes."""

    read = blocking(_read)
    set = blocking(_set)
    update = blocking(_update)
    add = blocking(_add)
    push = blocking(_push)
    compensate = blocking(_compensate)
    events = blocking(named.events)
    delete = blocking(named.delete)

    @property
    def aio(self) -> AsyncState:
        return AsyncState(self._target, self._every)
