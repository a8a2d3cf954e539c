"""The second half of an import: one transaction that adds what the store lacks, and refuses what contradicts it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Raw

from surefoot.core import chain, streams
from surefoot.core.chain import Envelope, Key, Link, Record, Validator
from surefoot.core.cloudevents import KeptHead
from surefoot.core.errors import Blocked, Conflict
from surefoot.core.listing import Head
from surefoot.runtime import audit, recovery
from surefoot.runtime.audit import Progress
from surefoot.runtime.delivery import Begin, Delivery, End, Foreign, Item, Page, blocked
from surefoot.runtime.engine import new_stamp
from surefoot.store.contract import Append, Writer
from surefoot.store.history import PAGE
from surefoot.store.sql import PAGE_BYTES


@dataclass
class Imported:
    streams: int = 0
    applied: int = 0
    skipped: int = 0  # already stored, or delivered twice
    restored: int = 0  # damaged streams that were replaced


def store(writer: Writer, delivery: Delivery, now: float, progress: Progress) -> Imported:
    """If it raises, the transaction must be rolled back."""
    done = Imported(skipped=delivery.duplicates)
    foreign = _ForeignStreams(writer, delivery.label, now, done)
    items = delivery.items()
    for item in items:
        assert isinstance(item, Begin | Foreign)
        try:
            if isinstance(item, Foreign):
                foreign.take(item)
                progress(1)
            else:
                foreign.forget()
                _merge(writer, item.head, items, done, progress)
        except Conflict as conflict:
            raise Conflict(f"{delivery.label}, line {item.line}: {conflict}", line=item.line) from None
    foreign.forget()
    return done


def _lock_if_there(writer: Writer, key: Key) -> Head | None:
    """A new stream needs no lock, since creating it twice fails; and a database has only so many locks."""
    return recovery.find(writer, key) and writer.lock(key)


def _merge(writer: Writer, kept: KeptHead, items: Iterator[Item], done: Imported, progress: Progress) -> None:
    key, start = kept.key, kept.floor or chain.origin(kept.key)
    head = _lock_if_there(writer, key)
    if head is not None and _must_restore(writer, head, kept):
        writer.delete(key, tombstone=False)
        head, done.restored = None, done.restored + 1
    if head is None and kept.floor is not None:
        writer.truncate(key, kept.kind, kept.floor)
    link = start if head is None else head.link
    if head is not None:
        _check_ends(writer, head, kept)
    for item in items:
        if isinstance(item, End):
            break
        assert isinstance(item, Page)
        known = min(max(link.revision - item.records[0][0] + 1, 0), len(item.records))
        if known and item.records[known - 1][0] == link.revision and chain.link_of(item.records[known - 1]) != link:
            raise _diverged(key, link.revision)
        if new := item.records[known:]:
            writer.append([Append(key, kept.kind, link, new, item.ids[known:])])
            link = chain.link_of(new[-1])
        done.applied, done.skipped = done.applied + len(new), done.skipped + known
        progress(len(item.records))
    assert isinstance(item, End)
    done.streams += 1
    if head is None or head.link != link:
        _derive(writer, kept, item, head)


def _derive(writer: Writer, kept: KeptHead, end: End, before: Head | None) -> None:
    if kept.tombstone:
        writer.delete(kept.key, tombstone=True)
    if end.summary is not None:
        audit.store_listing(writer, kept.key, end.summary)
    for each in end.checkpoints:
        if before is None or each.link.revision > before.link.revision:
            writer.save_checkpoint(kept.key, each)


def _must_restore(writer: Writer, head: Head, kept: KeptHead) -> bool:
    """A damaged history is replaced only by the very same one."""
    damage = audit.examine(writer, head).damage
    if damage and (head.link != kept.link or head.kind != kept.kind):
        raise Conflict(
            f"The stored {head.key} is damaged ({damage}), and the file's ends at revision {kept.link.revision}, not "
            f"at the stored head, revision {head.link.revision}. Import into an empty store."
        )
    return bool(damage)


def _check_ends(writer: Writer, head: Head, kept: KeptHead) -> None:
    """One history must continue the other. Equal hashes at one revision vouch for all before it."""
    streams.check_kind(head, kept.kind)
    at = head.link.revision
    if at >= kept.link.revision:
        if audit.against(writer, head.key, kept.link)[1]:
            raise _diverged(head.key, kept.link.revision)
    elif head.deleted or (kept.floor is not None and at < kept.floor.revision):
        raise Conflict(
            f"The stored {head.key} ends at revision {at}, and the events between it and the file's were pruned. "
            "Import into an empty store."
        )
    elif kept.floor is not None and at == kept.floor.revision and head.link != kept.floor:
        raise _diverged(head.key, at)


def _diverged(key: Key, revision: int) -> Conflict:
    return Conflict(
        f"The store has another history for {key}: they differ at revision {revision} or before. "
        "Import into an empty store, or under another --tenant."
    )


class _Foreign:
    """A stream that takes events from elsewhere."""

    def __init__(self, writer: Writer, key: Key) -> None:
        self.head = _lock_if_there(writer, key)
        streams.check_kind(self.head, "stream")
        self.stored = self.head.link if self.head else chain.origin(key)
        self.validator = Validator(key, lambda revision, envelope: None, self.stored, self._hash_at)
        self.rows = 0
        self.records: list[Record] = []
        self.ids: list[str | None] = []
        self._writer = writer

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


class _ForeignStreams:
    """An event is known by its id or its revision. With neither, its place among its stream's rows is its revision."""

    def __init__(self, writer: Writer, label: str, now: float, done: Imported) -> None:
        self._writer = writer
        self._label = label
        self._now = now
        self._done = done
        self._streams: dict[Key, _Foreign] = {}
        self._waiting: dict[Key, _Foreign] = {}
        self._waiting_ids: dict[tuple[Key, str], Record] = {}
        self._count = self._bytes = 0

    def take(self, event: Foreign) -> None:
        key = event.key
        stream = self._streams.get(key) or self._streams.setdefault(key, _Foreign(self._writer, key))
        stream.rows += 1
        time = self._now if event.time is None else event.time
        envelope = Envelope(event.type, time, new_stamp(), Raw(event.data), event.id, event.version)
        record = self._record_for(stream, event, envelope)
        try:
            stream.validator.feed([record])
        except Blocked as damage:
            is_placed = event.revision is None and event.id is None
            remedy = _GIVE_IDS if is_placed else "Revisions must run 1, 2, 3… and agree with those that are stored."
            raise blocked(self._label, event.line, key, damage, stream.rows - 1, remedy) from None
        if stream.validator.skipped:
            stream.validator.skipped.clear()
            self._done.skipped += 1
        else:
            self._stage(stream, event, record)

    def _record_for(self, stream: _Foreign, event: Foreign, envelope: Envelope) -> Record:
        """The stored record if the event repeats it, and otherwise a new one, for the validator to judge."""
        position, key = stream.validator.position, event.key
        earlier = None
        if event.id is not None:
            earlier = self._waiting_ids.get((key, event.id)) or self._writer.event_by_id(key, event.id)
            if earlier and not (_repeats(earlier, envelope) and event.revision in (None, earlier[0])):
                raise streams.id_reused(key, event.id, earlier[0])
        revision = event.revision or (stream.rows if event.id is None else position.revision + 1)
        if stream.head and not earlier and revision <= recovery.floor_of(stream.head).revision:
            raise Conflict(f"Revision {revision} of {key.name!r} was pruned, so this event cannot be compared with it.")
        if not earlier and revision <= position.revision:
            earlier = stream.record_at(revision)
        if earlier and _repeats(earlier, envelope):
            return earlier
        return chain.seal(Link(revision - 1, position.hash), [envelope])[0]

    def _stage(self, stream: _Foreign, event: Foreign, record: Record) -> None:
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
        self._done.applied += self._count
        self._waiting, self._waiting_ids, self._count, self._bytes = {}, {}, 0, 0

    def forget(self) -> None:
        self._flush()
        self._done.streams += len(self._streams)
        self._streams = {}


_GIVE_IDS = "Events without ids or revisions are taken as the stream from its start. Give each an id to append them."


def _repeats(record: Record, envelope: Envelope) -> bool:
    try:
        stored = streams.event_of(record[0], chain.decode_envelope(record[1]))
    except (ValueError, chain.Inconsistent):
        return False
    return envelope.id in (None, stored.id) and streams.is_repeat(stored, streams.event_of(0, envelope))
