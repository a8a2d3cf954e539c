"""Reading states and streams from a store: from the best checkpoint, through every later event, to the head."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from surefoot.core import chain, checkpoint, state, streams
from surefoot.core.chain import Envelope, Key, Link, Validator
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Blocked, NotFound, not_found
from surefoot.core.listing import Head
from surefoot.core.state import Change, Position
from surefoot.core.streams import Event
from surefoot.store import paging
from surefoot.store.contract import PAGE_BYTES, Reader, Writer

T = TypeVar("T")

_FEW = 8
_NEAR = 200  # up to this many events are read rather than look for a checkpoint


def find(reader: Reader, key: Key, kind: str | None = None) -> Head | None:
    head = reader.heads([key]).get(key)
    if kind is not None:
        streams.check_kind(head, kind)
    return head


def require(reader: Reader, key: Key, kind: str | None = None) -> Head:
    head = find(reader, key, kind)
    if head is None:
        raise missing(key)
    return head


def lock_if_there(writer: Writer, key: Key) -> Head | None:
    """A new stream needs no lock, since creating it twice fails; and a database has only so many locks."""
    return find(writer, key) and writer.lock(key)


def missing(key: Key) -> NotFound:
    return not_found("stream", key.name, key.tenant, "streams")


def floor_of(head: Head) -> Link:
    return head.floor or chain.origin(head.key)


def link_at(reader: Reader, head: Head, revision: int) -> Link | None:
    """The stored link, unverified. None if that event is gone."""
    for known in (head.link, floor_of(head)):
        if revision == known.revision:
            return known
    found = reader.events(head.key, revision - 1, 1)
    return chain.link_of(found[0]) if found and found[0][0] == revision else None


def checkpoints(reader: Reader, key: Key, projection: str | None, upto: int | None = None) -> Iterator[Checkpoint]:
    """Newest first, a few at a time, since each may be large. None stands for every projection."""
    limit = 1 if projection is not None else _FEW
    while page := reader.checkpoints(key, projection, upto, limit):
        lowest = page[-1].link.revision
        if projection is not None or len(page) < limit:
            yield from page
            upto = lowest - 1
        elif page[0].link.revision == lowest:  # projections may share a revision, so a page must reach past it
            limit *= 2
        else:
            yield from (each for each in page if each.link.revision > lowest)
            upto = lowest
            # No index spans the projections, so each page sorts all that is left: take as few pages as memory allows.
            limit = max(_FEW, min(2 * limit, PAGE_BYTES // max(len(each.value) + 100 for each in page)))


def _check_readable(head: Head, at: int) -> None:
    streams.check_reached(head.key, at, head.link.revision)
    if 0 < at < (floor := floor_of(head).revision):
        raise streams.pruned(head.key, at, floor)


def start_from(
    reader: Reader, head: Head, projection: str, version: int, decode: Callable[[bytes], T], at: int
) -> tuple[Link, T] | None:
    """The best checkpoint from which to reach revision `at`. None: start from nothing."""
    key, floor = head.key, floor_of(head).revision
    _check_readable(head, at)

    def is_in_history(link: Link) -> bool:
        return link.revision >= floor and link_at(reader, head, link.revision) in (link, None)

    found = checkpoint.choose(key, version, checkpoints(reader, key, projection, at), decode, is_in_history)
    if found is None and floor and at:
        owner = f"version {version} of the projection {projection}" if projection else "it"
        raise Blocked(
            f"Revision {at} of {key.name!r} cannot be rebuilt: its events up to revision {floor} were pruned, and "
            f"{owner} has no sound checkpoint from there on. Import an earlier export into another store.",
            revision=floor,
        )
    return found


def replay(reader: Reader, head: Head, validator: Validator, at: int) -> None:
    validator.feed(paging.records(reader, head.key, validator.position.revision, at))
    if at == head.link.revision or validator.position.revision < at:
        validator.finish(head.link)


def state_at(reader: Reader, head: Head, at: int | None = None, known: Position | None = None) -> Position:
    """`known` is an earlier answer. Its hash shows whether it is of this history, so it can do no harm."""
    at = head.link.revision if at is None else at
    _check_readable(head, at)
    if known is not None and known.link == head.link and at == known.link.revision:
        return known
    if known is not None and 0 < at - known.link.revision <= _NEAR:
        with contextlib.suppress(Blocked):
            return _fold(reader, head, known, at)
    found = start_from(reader, head, state.PROJECTION, state.VERSION, state.decode_checkpoint, at)
    return _fold(reader, head, Position(*found) if found else None, at)


def _fold(reader: Reader, head: Head, start: Position | None, at: int) -> Position:
    fold = state.Fold(head.key, start)
    replay(reader, head, fold.validator, at)
    return fold.position


def compensation(reader: Reader, key: Key, head: Head | None) -> Change:
    """The inverse of the last change, or the error that says why there is none."""
    if head is None:
        return state.compensating(key, state.empty(key), None, 0)
    at, previous = head.link.revision, None
    try:
        if at > floor_of(head).revision:
            previous = state_at(reader, head, at - 1)
        latest = _fold(reader, head, previous, at) if previous else state_at(reader, head)
    except Blocked as damage:
        reached = Position(Link((damage.revision or 1) - 1, b""), {})
        return state.compensating(key, reached, None, at, str(damage))
    return state.compensating(key, latest, previous, at)


def events(
    reader: Reader,
    head: Head,
    after: int = 0,
    limit: int | None = None,
    last: int | None = None,
    make: Callable[[int, Envelope], Any] = streams.event_of,
) -> list[Event]:
    """Verified events as they were stored: at most `limit` of those past `after` that are among the `last`."""
    end, floor = head.link.revision, floor_of(head).revision
    after = after if last is None else max(after, end - last)
    if after >= end or limit == 0:
        return []
    if after < floor:
        raise streams.pruned(head.key, after + 1, floor)
    found: list[Event] = []
    start = link_at(reader, head, after) or floor_of(head)  # from the floor, the validator names the gap
    validator = Validator(head.key, lambda revision, envelope: found.append(make(revision, envelope)), start)
    replay(reader, head, validator, end if limit is None else min(end, after + limit))
    return found


def save_checkpoint(writer: Writer, key: Key, new: Checkpoint | None, floor: Link | None) -> None:
    if new is None:
        return
    nearest = writer.checkpoints(key, new.projection, new.link.revision, 1) if floor and new.projection else []
    if nearest and nearest[0].version > new.version:
        return  # old code must not displace what may be all that the new version can start from
    earlier = writer.checkpoints(key, new.projection, new.link.revision - 1, 2)
    if needless := checkpoint.superseded(earlier, floor):
        writer.drop_checkpoints(key, new.projection, needless)
    writer.save_checkpoint(key, new)
