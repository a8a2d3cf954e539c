"""A stream of the user's own events. Each operation is one flow, offered as a blocking method and under `.aio`."""

from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import Raw

from surefoot.api.place import Place
from surefoot.api.streams import named, projection, recorded, recovery
from surefoot.api.streams.named import Named, Target
from surefoot.api.streams.projection import Projection
from surefoot.api.streams.recorded import Job
from surefoot.api.streams.snapshot import Snapshot
from surefoot.core import chain, codec, streams
from surefoot.core.chain import Envelope, Key, Link
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Invalid
from surefoot.core.streams import ANY, Expect
from surefoot.engine.context import workflow_calls
from surefoot.engine.engine import Engine
from surefoot.engine.flow import awaitable, block, blocking, drive
from surefoot.engine.transaction import new_stamp
from surefoot.store.contract import Append, Reader, Writer

T = TypeVar("T")


@dataclass(slots=True)
class Entry:
    """An event that is ready for `app.append`."""

    _target: Target = field(repr=False)
    _place: Place = field(repr=False)
    _key: Key
    _type: str
    _version: int
    _data: bytes = field(repr=False)
    _id: str | None
    _expected: int | None

    def _envelope(self, time: float, stamp: int) -> Envelope:
        return Envelope(self._type, time, stamp, Raw(self._data), self._id, self._version)


def _entry(
    target: Target, type: object, data: object, id: str | None, expect: Expect | None, version: int | None
) -> Entry:
    place, key = target.locate()
    encoded = place.app._schemas.encode(type, data, version, place.app._settings.max_value_bytes)
    expected = streams.parse_expect(ANY if expect is None else expect)
    return Entry(target, place, key, *encoded, named.optional_id(id), expected)


class _Tail:
    """What one commit adds to one stream."""

    def __init__(self, writer: Writer, key: Key) -> None:
        self.key = key
        self.head = writer.lock(key)
        streams.check_kind(self.head, "stream")
        self.after = self.head.link if self.head else chain.origin(key)
        self.envelopes: list[Envelope] = []
        self._writer = writer
        self._new_ids: dict[str, int] = {}

    def add(self, envelope: Envelope, expected: int | None) -> int:
        if envelope.id is not None and (earlier := self._with_id(envelope.id)):
            if not streams.is_repeat(earlier, streams.event_of(0, envelope)):
                raise streams.id_reused(self.key, envelope.id, earlier.revision)
            return earlier.revision
        revision = self.after.revision + len(self.envelopes)
        streams.check_expected(self.key, expected, revision)
        if envelope.id is not None:
            self._new_ids[envelope.id] = len(self.envelopes)
        self.envelopes.append(envelope)
        return revision + 1

    def _with_id(self, id: str) -> streams.Event | None:
        if (index := self._new_ids.get(id)) is not None:
            return streams.event_of(self.after.revision + index + 1, self.envelopes[index])
        if self.head is None or (record := self._writer.event_by_id(self.key, id)) is None:
            return None
        return recovery.events(self._writer, self.head, record[0] - 1, 1)[0]


def _commit(writer: Writer, engine: Engine, entries: Sequence[Entry]) -> list[int]:
    tails = {key: _Tail(writer, key) for key in sorted({entry._key for entry in entries})}
    time, stamp = engine.system.now(), new_stamp()
    revisions = [tails[entry._key].add(entry._envelope(time, stamp), entry._expected) for entry in entries]
    appends = {
        key: Append(key, "stream", tail.after, chain.seal(tail.after, tail.envelopes), [e.id for e in tail.envelopes])
        for key, tail in tails.items()
        if tail.envelopes
    }
    if appends:
        writer.append(list(appends.values()))
    for entry in entries:
        if append := appends.get(entry._key):
            entry._target.latest = (entry._place, chain.link_of(append.records[-1]))
    return revisions


async def append_all(entries: Sequence[Entry]) -> list[int]:
    if not all(isinstance(entry, Entry) for entry in entries):
        raise Invalid("app.append takes entries, each made by stream.entry(type, data). Unpack a list of them with *.")
    if not entries:
        return []
    if len({entry._place.address for entry in entries}) > 1:
        raise Invalid("These entries are for different stores, so they cannot commit as one. Append them apart.")
    if unguarded := next((entry for entry in entries if entry._id is None), None):
        recorded.refuse_in_body(f"append to {unguarded._key.name!r}")
    engine = entries[0]._place.engine

    async def prepare() -> Job[list[int]]:
        return lambda writer: _commit(writer, engine, entries)

    described = workflow_calls() and [
        [entry._key.name, entry._type, codec.decode(entry._data), entry._id, entry._expected] for entry in entries
    ]
    return await recorded.write(engine, "stream.append", described, prepare, min(entry._key for entry in entries))


async def _append(
    self: Named,
    type: object,
    data: object = None,
    *,
    id: str | None = None,
    expect: Expect | None = None,
    version: int | None = None,
) -> int:
    """Store one event and return its revision. The same `id` and content again stores nothing."""
    entry = _entry(self._target, type, data, id, expect, version)
    target, place = self._target, entry._place
    known: Link | None = target.recall(place)
    if known and id is None and entry._expected in (None, known.revision) and not workflow_calls():
        recorded.refuse_in_body(f"append to {self.name!r}")
        if (engine := place.engine).is_open:  # the fast path: a bare append on the last head seen
            records = chain.seal(known, [entry._envelope(engine.system.now(), new_stamp())])
            if await engine.submit(Append(entry._key, "stream", known, records)):
                target.latest = (place, chain.link_of(records[0]))
                return records[0][0]
    return (await append_all([entry]))[0]


async def _project(self: Named, fold: Projection[T], at: int | None) -> Snapshot[T]:
    if not isinstance(fold, Projection):
        raise Invalid(f"project takes a function decorated with @app.projection(initial=...), but got {fold!r}.")
    (place, key), at = self._target.locate(), named.optional_count(at, "at")
    engine = place.engine

    @recorded.detached
    def read(reader: Reader) -> tuple[Snapshot[T], Checkpoint | None] | Exception:
        try:
            return projection.fold(reader, place, key, fold, at)
        except (TimeoutError, UnicodeError) as error:  # the projection's own, which the store would take for its fault
            return error

    async def look() -> Snapshot[T]:
        if not await engine.has_store():
            raise recovery.missing(key)
        outcome = await engine.read(read)
        if isinstance(outcome, Exception):
            raise outcome
        found, due = outcome
        if due is not None:
            await projection.keep(place, key, due)
        return found

    async def look_plain() -> Snapshot[Any]:
        found = await look()
        return Snapshot(fold._to_plain(found.value), found.revision)

    if calls := workflow_calls():
        call = recorded.ValueRead(
            calls, engine, "stream.project", (key.name, fold.name), at, look_plain, fold._from_plain
        )
        return await calls.make(call)  # type: ignore[no-any-return]
    return await look()


class AsyncStream(Named):
    """A stream's methods in awaitable form."""

    append = awaitable(_append)
    events = awaitable(named.events)
    delete = awaitable(named.delete)

    def project(self, projection: Projection[T], at: int | None = None) -> Coroutine[Any, Any, Snapshot[T]]:
        return drive(_project(self, projection, at))


class Stream(Named):
    """An append-only list of events, with revisions 1, 2, 3…"""

    append = blocking(_append)
    events = blocking(named.events)
    delete = blocking(named.delete)

    def entry(
        self,
        type: object,
        data: object = None,
        *,
        id: str | None = None,
        expect: Expect | None = None,
        version: int | None = None,
    ) -> Entry:
        """As `append`, but it stores nothing until it is given to `app.append`."""
        return _entry(self._target, type, data, id, expect, version)

    def project(self, projection: Projection[T], at: int | None = None) -> Snapshot[T]:
        """Fold the events, up to revision `at`. Raises `NotFound` if the tenant has no such stream."""
        return block(_project(self, projection, at))

    @property
    def aio(self) -> AsyncStream:
        return AsyncStream(self._target)
