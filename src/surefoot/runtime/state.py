"""A shared state. Each operation is one flow, offered as a blocking method and under `.aio`."""

import inspect
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from surefoot.core import checkpoint, codec, patch, state, streams
from surefoot.core.arguments import fingerprint
from surefoot.core.chain import Record
from surefoot.core.errors import Conflict, Invalid
from surefoot.core.limits import shorten, whole_number
from surefoot.core.listing import Head
from surefoot.core.patch import Value
from surefoot.core.state import Change, Position
from surefoot.core.streams import ANY, Expect, Snapshot
from surefoot.runtime import named, recorded, recovery
from surefoot.runtime.engine import new_stamp
from surefoot.runtime.flow import awaitable, blocking
from surefoot.runtime.named import Named, Target
from surefoot.runtime.recorded import Job, Stale
from surefoot.runtime.scope import workflow_calls
from surefoot.store.contract import Append, Reader, Writer

Outcome = tuple[int, Any]  # the revision, and the total if it was an `add`
Decide = Callable[[Value], Change]

_FREE_TRIES = 2
_MOST_HOLDS = 3
_HOLD_SECONDS = 0.25
_LONGEST_PAUSE = 0.25


class _State(Named):
    def __init__(self, target: Target, checkpoint_every: int) -> None:
        super().__init__(target)
        self._every = checkpoint_every


class _Access:
    """One call's use of a state."""

    def __init__(self, handle: _State, verb: str, id: str | None = None) -> None:
        self.target, self.every = handle._target, handle._every
        self.place, self.key = self.target.locate()
        self.engine = self.place.engine
        self.verb = verb
        self.id = named.optional_id(id)
        self.request = ""

    def plain(self, value: object) -> Any:
        """The value as it will be read back."""
        return codec.decode(
            codec.encode(value, f"the value for {self.key.name!r}", self.engine.settings.max_value_bytes)
        )

    def changes(self, changes: object, what: str) -> Value:
        plain = self.plain(changes)
        if type(plain) is not dict or not all(type(key) is str for key in plain):
            raise Invalid(
                f"{what} must be a mapping of string keys to new values, but it is {shorten(repr(changes), 60)}."
            )
        return plain

    def position(self, reader: Reader, head: Head | None, at: int | None = None) -> Position:
        streams.check_kind(head, "state")
        if head is None:
            streams.check_reached(self.key, at or 0, 0)
            return state.empty(self.key)
        found = recovery.state_at(reader, head, at, self.target.recall(self.place))
        if at is None:
            self.target.latest = (self.place, found)
        return found

    async def look(self, at: int | None = None) -> Position:
        if not await self.engine.has_store():
            streams.check_reached(self.key, at or 0, 0)
            return state.empty(self.key)
        return await self.engine.read(lambda reader: self.position(reader, recovery.find(reader, self.key), at))

    def begin_write(self, request: object) -> None:
        if self.id is None:
            recorded.refuse_in_body(f"{self.verb} on {self.key.name!r}")
        else:
            self.request = fingerprint(codec.encode([self.verb, request], "the change", 2**62, canonical=True))

    async def write(self, request: object, expected: int | None, decide: Decide) -> Outcome:
        self.begin_write(request)
        if self.id is None and not workflow_calls() and (outcome := await self._append_blindly(expected, decide)):
            return outcome

        async def prepare() -> Job[Outcome]:
            if self.target.recall(self.place) is None:
                await self.look()
            return lambda writer: self.commit(writer, expected, lambda head, position: decide(position.value))

        return await self.record([request, expected], prepare)

    async def record(self, arguments: object, prepare: recorded.Prepare[Outcome]) -> Outcome:
        described = [self.key.name, arguments, self.id]
        return await recorded.write(self.engine, f"state.{self.verb}", described, prepare, self.key)

    async def _append_blindly(self, expected: int | None, decide: Decide) -> Outcome | None:
        """The fast path: a bare append on the last position seen. Only a locked head may refuse a write."""
        known: Position | None = self.target.recall(self.place)
        if known is None or self.target.is_contended or not self.engine.is_open:
            return None
        if expected not in (None, known.link.revision):
            return None
        if checkpoint.is_due(known.link.revision, known.link.revision + 1, self.every):
            return None
        try:
            change = decide(known.value)
        except (Conflict, Invalid):
            return None
        append, after = self._sealed(known, change)
        if not await self.engine.submit(append):
            return None
        self.target.latest = (self.place, after)
        return after.link.revision, change.data.get("value")

    def _sealed(self, position: Position, change: Change) -> tuple[Append, Position]:
        envelope = change.envelope(self.engine.seam.now(), new_stamp(), self.id, self.request)
        record, after = state.advance(self.key, position, envelope)
        return Append(self.key, "state", position.link, [record], [self.id]), after

    def repeated(self, reader: Reader) -> Outcome | None:
        record: Record | None = reader.event_by_id(self.key, self.id) if self.id else None
        if self.id is None or record is None:
            return None
        [event] = recovery.events(reader, recovery.require(reader, self.key, "state"), record[0] - 1, 1)
        if event.data.get("request") != self.request:
            raise streams.id_reused(self.key, self.id, event.revision)
        return event.revision, event.data.get("value")

    def commit(
        self, writer: Writer, expected: int | None, decide: Callable[[Head | None, Position], Change]
    ) -> Outcome:
        head = writer.lock(self.key)
        if outcome := self.repeated(writer):
            return outcome
        known, position = self.target.recall(self.place), self.position(writer, head)
        self.target.is_contended = known is not None and known.link != position.link
        streams.check_expected(self.key, expected, position.link.revision)
        change = decide(head, position)
        append, after = self._sealed(position, change)
        writer.append([append])
        if checkpoint.is_due(position.link.revision, after.link.revision, self.every):
            recovery.save_checkpoint(writer, self.key, state.checkpoint_of(self.key, after), head and head.floor)
        self.target.latest = (self.place, after)
        return after.link.revision, change.data.get("value")


class _Update:
    """Calls the function outside the write lock, and again when another writer got in first.

    A busy writer could win every time. So after a few tries a quick function is called with the lock held: on a
    thread of its own and only briefly, in case it turns slow or uses the store.
    """

    def __init__(self, access: _Access, fn: Callable[[Any], object], retries: int) -> None:
        self._access = access
        self._fn = recorded.detached(fn)
        self._retries = retries
        self._tries = 0
        self._holds_left = _MOST_HOLDS
        self._quickest = math.inf

    async def prepare(self) -> Job[Outcome]:
        access, engine = self._access, self._access.engine
        if self._tries >= _FREE_TRIES and self._holds_left and self._quickest < _HOLD_SECONDS / 5:
            self._holds_left -= 1
            return lambda writer: access.commit(writer, None, lambda head, position: self._while_held(position))
        self._tries += 1
        if self._tries > _FREE_TRIES:
            await engine.pause(min(0.005 * self._tries, _LONGEST_PAUSE) * new_stamp() / 2**48)
        if access.id and (outcome := await engine.read(access.repeated)):
            return lambda writer: outcome
        seen = await access.look()
        change = await engine.offload(lambda: self._change(seen))

        def decide(head: Head | None, position: Position) -> Change:
            if position.link != seen.link:
                raise self._lost(seen, position)
            return change

        return lambda writer: access.commit(writer, None, decide)

    def _change(self, seen: Position) -> Change:
        started = time.monotonic()
        changes = self._access.changes(self._fn(patch.copy(seen.value)), "What the update function returns")
        self._quickest = min(self._quickest, time.monotonic() - started)
        return state.setting(seen.value, changes)

    def _while_held(self, position: Position) -> Change:
        made: list[Change] = []

        def run() -> None:
            try:
                made.append(self._change(position))
            except Exception:
                self._holds_left = 0  # the next try raises it where the caller can see

        thread = threading.Thread(target=run, name="surefoot-update", daemon=True)
        thread.start()
        thread.join(_HOLD_SECONDS)
        if not made:
            raise Stale
        return made[0]

    def _lost(self, seen: Position, found: Position) -> Exception:
        if self._tries <= self._retries:
            return Stale()
        return Conflict(
            f"The update of {self._access.key.name!r} lost to other writers {self._tries} times: it last read revision "
            f"{seen.link.revision} and found {found.link.revision}. Nothing was written. Raise retries=, or use add "
            "or push, which never conflict.",
            expected=seen.link.revision,
            found=found.link.revision,
        )


def _check_key(key: object) -> str:
    if not isinstance(key, str):
        raise Invalid(f"A key of a state must be a string, but it is {shorten(repr(key), 60)}.")
    return str.__str__(key)


async def _read(self: _State, at: int | None = None) -> Snapshot[dict[str, Any]]:
    """The value and its revision: the latest, or as it was `at` a revision. Never written, it is `{}` at 0."""
    access, at = _Access(self, "read"), named.optional_count(at, "at")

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
    access = _Access(self, "set", id)
    plain = access.changes(changes, "The first argument of set")
    gone = sorted(map(_check_key, [remove] if isinstance(remove, str) else remove))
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
    access = _Access(self, "update", id)
    access.begin_write(None)
    return (await access.record(None, _Update(access, fn, whole_number(retries, "retries")).prepare))[0]


async def _add(self: _State, key: str, delta: float = 1, *, id: str | None = None) -> Any:
    """Add to a number, which starts at 0, atomically. Returns the new total."""
    access, key = _Access(self, "add", id), _check_key(key)
    if not state.is_number(delta):
        raise Invalid(f"add takes an int or a finite float, but got {shorten(repr(delta), 60)}. Count money in cents.")
    return (await access.write([key, delta], None, lambda value: state.adding(value, key, delta)))[1]


async def _push(self: _State, key: str, item: object, *, id: str | None = None) -> int:
    """Append to a list, which starts empty, atomically. Returns the new revision."""
    access, key = _Access(self, "push", id), _check_key(key)
    [plain] = access.plain({key: [item]})[key]
    return (await access.write([key, plain], None, lambda value: state.pushing(value, key, plain)))[0]


async def _compensate(self: _State, *, expect: Expect = ANY, id: str | None = None) -> int:
    """Append the inverse of the last change, and return the new revision. It undoes no effect."""
    access, expected = _Access(self, "compensate", id), streams.parse_expect(expect)
    access.begin_write(None)

    def job(writer: Writer) -> Outcome:
        head = writer.lock(access.key)
        streams.check_kind(head, "state")
        if outcome := access.repeated(writer):
            return outcome
        change = recovery.compensation(writer, access.key, head)
        return access.commit(writer, expected, lambda head, position: change)

    async def prepare() -> Job[Outcome]:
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
