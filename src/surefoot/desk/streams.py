"""States and streams: the list, any revision with its difference, verification, and compensation."""

import contextlib
from collections.abc import Callable
from itertools import islice, takewhile
from typing import Annotated, cast

import msgspec

from surefoot.admin import audit
from surefoot.api.app import App
from surefoot.api.streams import recovery
from surefoot.core import checkpoint, differences, patch, report, streams, words
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Error
from surefoot.core.limits import MAX_ID_LENGTH, check_id, shorten, storable_text
from surefoot.core.listing import Head
from surefoot.core.patch import Value
from surefoot.core.report import stored_form
from surefoot.core.streams import Event
from surefoot.desk.listing import tenants
from surefoot.desk.runs import plain_record
from surefoot.desk.source import Ask, Count, Json, PageSize, Source
from surefoot.store import paging
from surefoot.store.contract import Query, Reader

_REVISIONS_SHOWN = 20
_CHANGES_SHOWN = 2000
_SIDE_LENGTH = 300
_CHECKPOINTS_SEARCHED = 32
_WHOLE_VALUE_BYTES = 100_000


class StreamsAsk(Ask):
    search: str = ""
    page: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None = None
    limit: PageSize = 50


class StreamRequest(Ask, kw_only=True):
    name: str


class StreamAsk(StreamRequest, kw_only=True):
    at: Count | None = None


class Comparison(StreamAsk, kw_only=True):
    base_name: str
    base_tenant: str
    base_at: Count


class Compensate(StreamRequest, kw_only=True):
    expect: Count  # so that a click undoes the change that was on screen, and no later one


def listed(reader: Reader, source: Source, ask: StreamsAsk) -> Json:
    search = check_id(ask.search.strip(), "search text") if ask.search.strip() else None
    query = Query(source.tenant_filter(ask), "stream", contains=search, before=ask.page, limit=ask.limit + 1)
    heads = reader.search(query)
    return {
        "streams": [_about(head) | {"revision": head.link.revision} for head in heads[: ask.limit]],
        "next": heads[ask.limit - 1].serial if len(heads) > ask.limit else None,
        "tenants": tenants(source, reader.counts()),
    }


def _about(head: Head) -> Json:
    floor = head.floor and head.floor.revision
    return {"name": head.key.name, "tenant": head.key.tenant, "kind": head.kind, "pruned_to": floor}


def _head(reader: Reader, source: Source, ask: StreamRequest) -> Head:
    return recovery.require(reader, source.client(ask).place.key("stream", ask.name))


def at_revision(reader: Reader, source: Source, ask: StreamAsk) -> Json:
    return _at_revision(reader, source, ask, _difference)


def for_page(reader: Reader, source: Source, ask: StreamAsk) -> Json:
    """As `at_revision`, with the difference as `surefoot state --diff` gives it."""
    return _at_revision(reader, source, ask, _changes)


def _at_revision(reader: Reader, source: Source, ask: StreamAsk, compare: Callable[[Value, Value], object]) -> Json:
    """`blocked` says that this revision cannot be read. `damage` may also lie before it, behind a checkpoint."""
    head = _head(reader, source, ask)
    end, floor = head.link.revision, recovery.floor_of(head).revision
    at = end if ask.at is None else ask.at
    streams.check_reached(head.key, at, end)
    if at < floor:
        raise streams.pruned(head.key, at, floor)
    after = max(at - _REVISIONS_SHOWN, floor)
    events, damage = _readable_events(reader, head, after, at)
    shown = _about(head) | {"first": floor, "head": end, "at": at, "blocked": damage, "damage": damage}
    recent = takewhile(lambda each: each.link.revision > after, recovery.checkpoints(reader, head.key, None, at))
    marked = {each.link.revision for each in recent if checkpoint.is_whole(head.key, each)}
    shown["revisions"] = [each | {"checkpoint": each["revision"] in marked} for each in _told(head, events)]
    shown["unreadable"] = sorted(set(range(after + 1, at + 1)) - {each.revision for each in events})
    if head.kind == "state":
        return shown | _state(reader, head, at, compare) | {"cannot_compensate": _why_no_compensation(reader, head)}
    last = events[-1] if events and events[-1].revision == at else None
    event = last and _revision(last) | {"data": report.shown(stored_form(last.data), _WHOLE_VALUE_BYTES)}
    return shown | {"event": event, "projections": _projections(reader, head.key, at)}


def _readable_events(reader: Reader, head: Head, after: int, upto: int) -> tuple[list[Event], str | None]:
    """Those that verify against the link before them, on either side of any damage, and the first damage found."""
    with contextlib.suppress(Blocked):
        return recovery.events(reader, head, after, upto - after), None
    found, first = [], None
    for revision in range(after, upto):
        try:
            found += recovery.events(reader, head, revision, 1)
        except Blocked as damage:
            first = first or str(damage)
    return found, first


def _sound_part(reader: Reader, head: Head, after: int, damage: Blocked) -> list[Event]:
    try:
        return recovery.events(reader, head, after, max((damage.revision or 0) - 1 - after, 0))
    except Blocked:
        return []


def _revision(event: Event) -> Json:
    about = {"revision": event.revision, "type": event.type, "time": event._time, "id": event.id}
    return about | {"detail": words.value(stored_form(event.data))}


def _change(event: Event) -> Json:
    """A state's event, with its detail in words."""
    data = event.data
    try:
        if event.type == "state.add":
            detail = f"{data['key']} {data['delta']:+}"
        elif event.type == "state.push":
            detail = f"{data['key']}: {words.value(stored_form(data['item']))}"
        elif event.type == "state.compensate":
            detail = f"undoes {data['undoes']}"
        else:
            detail = ", ".join(key for part in data["patch"].values() for key in part) or "no change"
    except (KeyError, TypeError, ValueError, AttributeError):  # the fold, not this, judges a malformed change
        return _revision(event)
    return _revision(event) | {"type": event.type.removeprefix("state."), "detail": storable_text(detail, 200)}


def _told(head: Head, events: list[Event]) -> list[Json]:
    return list(map(_change if head.kind == "state" else _revision, events))


def _state(reader: Reader, head: Head, at: int, compare: Callable[[Value, Value], object]) -> Json:
    """A state is blocked only if recovery would be: damage behind a sound checkpoint is for verification to report."""
    try:
        position = recovery.state_at(reader, head, at)
    except Blocked as damage:
        return {"blocked": str(damage), "value": None, "difference": None}
    try:
        difference = compare(recovery.state_at(reader, head, at - 1).value if at else {}, position.value)
    except Error:
        difference = None
    return {
        "blocked": None,
        "value": report.shown(stored_form(position.value), _WHOLE_VALUE_BYTES),
        "difference": difference,
    }


def _changes(before: Value, after: Value) -> Json:
    found = differences.between(before, after)
    rows = [(storable_text(each.place, 1000), *each.excerpts(_SIDE_LENGTH)) for each in islice(found, _CHANGES_SHOWN)]
    return {"rows": rows, "more": sum(1 for _ in found)}


def compared(reader: Reader, source: Source, ask: Comparison) -> Json:
    def value(side: StreamAsk) -> Value:
        head = recovery.require(reader, source.client(side).place.key("stream", side.name), "state")
        return recovery.state_at(reader, head, side.at).value

    return _changes(value(StreamAsk(name=ask.base_name, tenant=ask.base_tenant, at=ask.base_at)), value(ask))


def _difference(before: Value, after: Value) -> list[Json]:
    """By top-level key, as the JSON API gives it."""
    changed = (
        key
        for key in before | after
        if key not in before or key not in after or not patch.is_same(before[key], after[key])
    )
    changes = []
    for key in changed:
        sides = {name: value[key] for name, value in (("before", before), ("after", after)) if key in value}
        change: Json = {"key": storable_text(key, 1000)}
        if all(type(sides.get(name)) is list for name in ("before", "after")):  # a long list changes at its end
            same = sum(takewhile(bool, map(patch.is_same, before[key], after[key])))
            sides, change["from_item"] = {name: items[same:] for name, items in sides.items()}, same
        changes.append(change | {name: report.shown(stored_form(value)) for name, value in sides.items()})
    return changes


def _why_no_compensation(reader: Reader, head: Head) -> str | None:
    try:
        recovery.compensation(reader, head.key, head)
    except Error as refusal:
        return str(refusal)
    return None


def _projections(reader: Reader, key: Key, at: int) -> list[Json]:
    """Without the user's code, a projection is known only by its checkpoints."""
    latest: dict[str, Json] = {}
    for each in islice(recovery.checkpoints(reader, key, None, at), _CHECKPOINTS_SEARCHED):
        if each.projection not in latest and checkpoint.is_whole(key, each):
            about = {"name": each.projection, "version": each.version, "revision": each.link.revision}
            latest[each.projection] = about | {"value": report.shown(each.value, _WHOLE_VALUE_BYTES)}
    return list(latest.values())


def verification(reader: Reader, source: Source, ask: StreamRequest) -> Json:
    head = _head(reader, source, ask)
    verdict = audit.examine(reader, head)
    found = {"damage": verdict.damage or None, "notes": [*verdict.notes, *verdict.repairs]}
    return {"revision": head.link.revision, "events": verdict.events} | found


def whole_history(reader: Reader, source: Source, ask: StreamRequest) -> Json:
    """Every step and event, for an export."""
    head = _head(reader, source, ask)
    floor = recovery.floor_of(head).revision
    try:
        events = recovery.events(reader, head, floor)
    except Blocked as damage:
        events = _sound_part(reader, head, floor, damage)
    final = at_revision(reader, source, StreamAsk(name=ask.name, tenant=ask.tenant))
    if head.kind == "state" and not final["blocked"]:
        final["value"] = msgspec.Raw(stored_form(recovery.state_at(reader, head).value))
    return {
        "steps": _told(head, events),
        "events": list(map(plain_record, paging.records(reader, head.key, floor))),
        "final": final,
        "error": verification(reader, source, ask)["damage"],
    }


async def compensate(source: Source, ask: Compensate, by: str) -> None:
    """A state's changes have no author, so the person is named in the change's id."""
    place, id = source.client(ask).place, shorten(f"undo of revision {ask.expect} by {by}", MAX_ID_LENGTH)
    app = cast(App, place.app)
    with app.using(tenant=place.tenant, store=place.address):
        await app.state(ask.name).aio.compensate(expect=ask.expect, id=id)
