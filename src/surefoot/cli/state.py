"""`surefoot streams` and `surefoot state`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import typer
from rich.cells import cell_len

from surefoot.api.streams import recovery
from surefoot.cli import words
from surefoot.cli.common import (
    JsonOption,
    StoreOption,
    TenantOption,
    console,
    open_client,
    plain,
    print_json,
    printable,
)
from surefoot.core import differences, report
from surefoot.core.errors import Invalid
from surefoot.core.limits import check_id
from surefoot.core.listing import Head
from surefoot.core.streams import Event, check_reached
from surefoot.store import paging
from surefoot.store.contract import Query, Reader

_WIDEST_NAME = 60
_EVENTS_SHOWN = 20


def streams(
    prefix: Annotated[str | None, typer.Option(help="Only names that start with this.")] = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    as_json: JsonOption = False,
) -> None:
    """List the tenant's states and streams."""
    query = Query(tenant, "stream", prefix=prefix and check_id(prefix, "prefix"))

    def read(reader: Reader) -> tuple[list[Head], bool]:
        heads = sorted(paging.all_heads(reader.search, query), key=lambda head: head.key.name)
        return heads, not heads and not prefix and bool(reader.search(Query(space="stream", limit=1)))

    heads, has_others = open_client(store, tenant).read(read)
    if as_json:
        print_json([_listed(head) for head in heads])
    elif heads:
        _print_table(heads)
    else:
        which = f" that start with {prefix!r}" if prefix else ""
        hint = " Another tenant has some; check --tenant." if has_others else ""
        console().print(plain(f"Tenant {tenant!r} has no states or streams{which}.{hint}"))


def _listed(head: Head) -> dict[str, Any]:
    named = {"name": head.key.name, "tenant": head.key.tenant, "kind": head.kind, "revision": head.link.revision}
    floor = recovery.floor_of(head).revision
    return named | {"hash": head.link.hash.hex(), "events": head.link.revision - floor, "pruned_to": floor}


def _print_table(heads: list[Head]) -> None:
    rows = [("NAME", "KIND", "EVENTS", "HEAD")]
    for each in map(_listed, heads):
        rows.append(
            (printable(each["name"]), each["kind"], f"{each['events']:,}", f"{each['revision']}:{each['hash']}")
        )
    width = min(max(cell_len(row[0]) for row in rows), _WIDEST_NAME)
    lines = (
        f"{name}{' ' * (width - cell_len(name))}  {kind:6}  {count:>9}  {head}" for name, kind, count, head in rows
    )
    console().out("\n".join(lines))


def state(
    name: Annotated[str, typer.Argument(help="The state or stream.")],
    at: Annotated[int | None, typer.Option(min=0, metavar="N", help="As it was at this revision.")] = None,
    diff: Annotated[tuple[int, int] | None, typer.Option(metavar="A B", help="What changed from A to B.")] = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    as_json: JsonOption = False,
) -> None:
    """Show a state's value. For a stream, whose value only your projection knows, show its last events."""
    if diff is not None and (at is not None or min(diff) < 0):
        raise Invalid("--diff takes two revisions, 0 or more, and does not go with --at.")
    client = open_client(store, tenant)
    key = client.place.key("stream", name)

    def read(reader: Reader) -> tuple[Head, dict[str, Any]]:
        head = recovery.require(reader, key)
        return head, (_state_view if head.kind == "state" else _stream_view)(reader, head, at, diff)

    head, view = client.read(read)
    if as_json:
        view |= {"changes": list(map(_change, view["changes"]))} if "changes" in view else {}
        print_json({"name": name, "tenant": tenant, "kind": head.kind, "head": head.link.revision} | view)
        return
    span = (
        f"from revision {diff[0]} to {diff[1]}" if diff else f"at revision {view['revision']} of {head.link.revision}"
    )
    out = console()
    out.print(plain(f"{head.kind} {name!r} {span}", "dim"))
    out.out("\n".join(map(printable, _lines(view))))


def _state_view(reader: Reader, head: Head, at: int | None, diff: tuple[int, int] | None) -> dict[str, Any]:
    if diff is None:
        position = recovery.state_at(reader, head, at)
        return {"revision": position.link.revision, "value": _as_stored(position.value)}
    old, new = (recovery.state_at(reader, head, revision).value for revision in diff)
    return {"from": diff[0], "to": diff[1], "changes": list(differences.between(old, new))}


def _change(change: differences.Change) -> dict[str, Any]:
    sides = {"before": change.before, "after": change.after}
    return {"path": change.path} | {name: msgspec.json.decode(side) for name, side in sides.items() if side}


def _stream_view(reader: Reader, head: Head, at: int | None, diff: tuple[int, int] | None) -> dict[str, Any]:
    end = max(diff) if diff else head.link.revision if at is None else at
    check_reached(head.key, end, head.link.revision)
    floor = recovery.floor_of(head).revision
    after = min(diff) if diff else max(end - _EVENTS_SHOWN, floor if end >= floor else 0, 0)
    events = [_event(each) for each in recovery.events(reader, head, after, end - after)]
    return ({"from": diff[0], "to": diff[1]} if diff else {"revision": end}) | {"events": events}


def _event(event: Event) -> dict[str, Any]:
    about = {"revision": event.revision, "type": event.type, "id": event.id, "version": event.version}
    return about | {"time": event._time, "data": _as_stored(event.data)}


def _as_stored(value: object) -> Any:
    return msgspec.json.decode(report.stored_form(value))


def _lines(view: dict[str, Any]) -> Iterator[str]:
    if "value" in view:
        yield from json.dumps(view["value"], indent=2, ensure_ascii=False).split("\n")
    for change in view.get("changes", ()):
        for sign, side in (("-", change.before), ("+", change.after)):
            if side is not None:
                yield f"{sign} {change.place}: {words.value(side, None)}"
    for event in view.get("events", ()):
        data = json.dumps(event["data"], ensure_ascii=False)
        yield f"{event['revision']:>6}  {words.moment(event['time'])}  {event['type']}  {data}"
    if view.get("changes") == []:
        yield "No change."
