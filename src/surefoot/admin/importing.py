"""The second half of an import: one transaction that adds what the store lacks, and refuses what contradicts it."""

from collections.abc import Iterator
from dataclasses import dataclass

from surefoot.admin import audit
from surefoot.admin.audit import Progress
from surefoot.admin.foreign import ForeignStreams
from surefoot.admin.formats.cloudevents import HeadLine
from surefoot.admin.staging import Begin, End, Foreign, Item, Page, StagedImport
from surefoot.api.streams import recovery
from surefoot.core import chain, streams
from surefoot.core.chain import Key
from surefoot.core.errors import Conflict
from surefoot.core.listing import Head
from surefoot.store.contract import Append, Writer


@dataclass
class Imported:
    streams: int = 0
    applied: int = 0
    skipped: int = 0  # already stored, or delivered twice
    restored: int = 0  # damaged streams that were replaced
    undated: int = 0  # applied events that had no time, and were given the present


def store(writer: Writer, staged: StagedImport, now: float, progress: Progress) -> Imported:
    done = Imported(skipped=staged.duplicates)
    foreign = ForeignStreams(writer, staged.label, now)
    items = staged.items()
    for item in items:
        assert isinstance(item, Begin | Foreign)
        try:
            if isinstance(item, Foreign):
                foreign.take(item)
                progress(1)
            else:
                foreign.finish()
                _merge(writer, item.head, items, done, progress)
        except Conflict as conflict:
            raise Conflict(f"{staged.label}, line {item.line}: {conflict}", line=item.line) from None
    foreign.finish()
    done.streams += foreign.streams
    done.applied += foreign.applied
    done.skipped += foreign.skipped
    done.undated = foreign.undated
    return done


def _merge(writer: Writer, kept: HeadLine, items: Iterator[Item], done: Imported, progress: Progress) -> None:
    key, start = kept.key, kept.floor or chain.origin(kept.key)
    head = recovery.lock_if_there(writer, key)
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


def _derive(writer: Writer, kept: HeadLine, end: End, before: Head | None) -> None:
    if kept.tombstone:
        writer.delete(kept.key, tombstone=True)
    if end.summary is not None:
        audit.store_listing(writer, kept.key, end.summary)
    if end.permit_rows or (before is not None and kept.key.space == "run"):
        audit.store_permits(writer, kept.key, end.permit_rows)
    for each in end.checkpoints:
        if before is None or each.link.revision > before.link.revision:
            writer.save_checkpoint(kept.key, each)


def _must_restore(writer: Writer, head: Head, kept: HeadLine) -> bool:
    """A damaged history is replaced only by the very same one."""
    damage = audit.check_history(writer, head).damage
    if damage and (head.link != kept.link or head.kind != kept.kind):
        raise Conflict(
            f"The stored {head.key} is damaged ({damage}), and the file's ends at revision {kept.link.revision}, not "
            f"at the stored head, revision {head.link.revision}. Import into an empty store."
        )
    return bool(damage)


def _check_ends(writer: Writer, head: Head, kept: HeadLine) -> None:
    """One history must continue the other. Equal hashes at one revision mean equal events up to it."""
    streams.check_kind(head, kept.kind)
    at = head.link.revision
    if at >= kept.link.revision:
        if audit.compare_head(writer, head.key, kept.link)[1]:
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
