"""Imports events from elsewhere, which carry no hashes: appends the new ones, and skips those that are stored."""

import itertools
from typing import Any

import msgspec
from msgspec import Raw

from surefoot.admin.staging import Foreign, blocked
from surefoot.api.streams import recovery
from surefoot.core import chain, streams
from surefoot.core.chain import Envelope, Key, Link, Record, Validator
from surefoot.core.errors import Blocked, Conflict
from surefoot.core.limits import MAX_ID_LENGTH
from surefoot.engine.transaction import new_stamp
from surefoot.store.contract import PAGE_BYTES, Append, Writer
from surefoot.store.paging import PAGE, records


class _Stream:
    """A stream that takes events from elsewhere."""

    def __init__(self, writer: Writer, key: Key) -> None:
        self.head = recovery.lock_if_there(writer, key)
        streams.check_kind(self.head, "stream")
        self.stored = self.head.link if self.head else chain.origin(key)
        self.validator = Validator(key, lambda revision, envelope: None, self.stored, self._hash_at)
        self.rows = 0
        self.records: list[Record] = []
        self.ids: list[str | None] = []
        self._writer = writer
        self._sequences: dict[str, str] | None = None

    def check_order(self, attributes: dict[str, Any]) -> None:
        """A CloudEvent's `sequence` orders the events of its source, and says nothing about other sources."""
        if self._sequences is None:
            stored = (
                chain.decode_envelope(body).attributes for _, body, _ in records(self._writer, self.validator.key)
            )
            self._sequences = dict(_position(each) for each in stored if each and "sequence" in each)
        source, sequence = _position(attributes)
        last = self._sequences.get(source, "")
        width = max(len(last), len(sequence)) if (last + sequence).isdecimal() else 0  # some producers do not pad
        if last and sequence.zfill(width) < last.zfill(width):
            raise Blocked(
                f"Sequence {sequence!r} of the source {source!r} comes after {last!r} in {self.validator.key}. "
                "Sort each source's events by their sequence, and import earlier files first."
            )
        self._sequences[source] = sequence

    def record_at(self, revision: int) -> Record | None:
        if revision > self.stored.revision:
            return next(itertools.islice(self.records, revision - self.stored.revision - 1, None), None)
        found = self._writer.events(self.validator.key, revision - 1, 1)
        return found[0] if found and found[0][0] == revision else None

    def _hash_at(self, revision: int) -> bytes | None:
        if self.head is not None and self.head.floor is not None and revision == self.head.floor.revision:
            return self.head.floor.hash
        record = self.record_at(revision)
        return record and record[2]


class ForeignStreams:
    """An event is known by its id or its revision. With neither, its place among its stream's rows is its revision."""

    def __init__(self, writer: Writer, label: str, now: float) -> None:
        self._writer = writer
        self._label = label
        self._now = now
        self.streams = self.applied = self.skipped = self.undated = 0
        self._streams: dict[Key, _Stream] = {}
        self._waiting: dict[Key, _Stream] = {}
        self._waiting_ids: dict[tuple[Key, str], Record] = {}
        self._count = self._bytes = 0

    def take(self, event: Foreign) -> None:
        key = event.key
        stream = self._streams.get(key) or self._streams.setdefault(key, _Stream(self._writer, key))
        stream.rows += 1
        time = self._now if event.time is None else event.time
        attributes = msgspec.json.decode(event.attributes)
        if attributes and event.id is not None:
            event = msgspec.structs.replace(event, id=self._id_for(key, event.id, attributes.get("source")))
        envelope = Envelope(event.type, time, new_stamp(), Raw(event.data), event.id, event.version, attributes)
        record = self._record_for(stream, event, envelope)
        try:
            stream.validator.feed([record])
        except Blocked as damage:
            is_placed = event.revision is None and event.id is None
            remedy = _GIVE_IDS if is_placed else "Revisions must run 1, 2, 3… and agree with those that are stored."
            raise blocked(self._label, event.line, key, damage, stream.rows - 1, remedy) from None
        if stream.validator.skipped:
            stream.validator.skipped.clear()
            self.skipped += 1
            return
        if attributes and "sequence" in attributes:
            try:
                stream.check_order(attributes)
            except Blocked as disorder:
                raise Blocked(f"{self._label}, line {event.line}: {disorder}", line=event.line) from None
        self.undated += event.time is None
        self._stage(stream, event, record)

    def _id_for(self, key: Key, id: str, source: object) -> str:
        """A CloudEvent is known by its source and id together. It keeps the bare id unless another source has it."""
        holder = self._with_id(key, id)
        attributes = holder and chain.decode_envelope(holder[1]).attributes
        if not attributes or attributes.get("source") == source:
            return id
        qualified = f"{source} {id}"
        if len(qualified) > MAX_ID_LENGTH or "\0" in qualified:
            qualified = chain.checksum(qualified.encode()).hex()
        return qualified

    def _with_id(self, key: Key, id: str) -> Record | None:
        return self._waiting_ids.get((key, id)) or self._writer.event_by_id(key, id)

    def _record_for(self, stream: _Stream, event: Foreign, envelope: Envelope) -> Record:
        """The stored record if the event repeats it, and otherwise a new one, for the validator to judge."""
        position, key = stream.validator.position, event.key
        if event.id is not None:
            earlier = self._with_id(key, event.id)
            if earlier and not (_repeats(earlier, envelope) and event.revision in (None, earlier[0])):
                raise streams.id_reused(key, event.id, earlier[0])
            if earlier:
                return earlier
        placed = event.revision or (stream.rows if event.id is None else None)
        if stream.head and stream.head.floor and (placed or 0) <= stream.head.floor.revision:
            raise Conflict(
                f"The events of {key.name!r} up to revision {stream.head.floor.revision} were pruned, and this may be "
                "one of them. Give it its revision if it is a later one, and otherwise leave it out."
            )
        revision = placed or position.revision + 1
        earlier = stream.record_at(revision) if revision <= position.revision else None
        if earlier and _repeats(earlier, envelope, event.time):
            return earlier
        return chain.seal(Link(revision - 1, position.hash), [envelope])[0]

    def _stage(self, stream: _Stream, event: Foreign, record: Record) -> None:
        stream.records.append(record)
        stream.ids.append(event.id)
        self._waiting[event.key] = stream
        if event.id is not None:
            self._waiting_ids[event.key, event.id] = record
        self._count, self._bytes = self._count + 1, self._bytes + len(record[1])
        if self._count >= PAGE or self._bytes >= PAGE_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._writer.append(
                [Append(key, "stream", each.stored, each.records, each.ids) for key, each in self._waiting.items()]
            )
        for each in self._waiting.values():
            each.stored, each.records, each.ids = each.validator.position, [], []
        self.applied += self._count
        self._waiting, self._waiting_ids, self._count, self._bytes = {}, {}, 0, 0

    def finish(self) -> None:
        """Append what is waiting, and drop the streams' cached heads, which an exported stream may go on to change."""
        self._flush()
        self.streams += len(self._streams)
        self._streams = {}


_GIVE_IDS = "Events without ids or revisions are taken as the stream from its start. Give each an id to append them."


def _position(attributes: dict[str, Any]) -> tuple[str, str]:
    return str(attributes.get("source")), str(attributes["sequence"])


def _repeats(record: Record, envelope: Envelope, time: float | None = None) -> bool:
    """`time` is given where only its place marks the event as a repeat: another day's file may begin alike."""
    try:
        stored = streams.event_of(record[0], chain.decode_envelope(record[1]))
    except (ValueError, chain.Inconsistent):
        return False
    is_same_event = envelope.id in (None, stored.id) and time in (None, stored._time)
    return is_same_event and streams.is_repeat(stored, streams.event_of(0, envelope))
