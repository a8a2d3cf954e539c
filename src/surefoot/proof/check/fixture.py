"""A fixture: events, how they fold, and what is expected of them. A mistake in one names its key or line."""

import difflib
import re
import tomllib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from surefoot.admin.event_files import read_rows
from surefoot.admin.formats.notation import Notation
from surefoot.admin.formats.plain_events import EVENTS, PlainEvent, plain_event
from surefoot.admin.formats.rows import Columns, Row
from surefoot.core.errors import Invalid
from surefoot.core.limits import check_id, check_tenant
from surefoot.proof.check.projection import Fold, Projection
from surefoot.proof.check.values import plain

Version = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]

_READ_EXAMPLES = {
    "map": 'map.type = "kind"',
    "decimal": 'decimal = "comma"',
    "dates": 'dates = "dmy"',
    "encoding": 'encoding = "cp1252"',
}


class Expect(msgspec.Struct, forbid_unknown_fields=True):
    latest: Any
    count: Annotated[int, msgspec.Meta(ge=0)] | None = None
    at: dict[str, Any] = {}
    duplicates: list[str] = []
    rejected: list[str] = []


class Read(msgspec.Struct, forbid_unknown_fields=True):
    """The options of `surefoot import`. They are in the fixture so that it alone repeats a check."""

    map: dict[str, str] = {}
    decimal: str | None = None
    dates: str | None = None
    encoding: str | None = None


class Delivery(msgspec.Struct):
    id: str
    type: str
    data: Any
    revision: int | None  # None takes the next


class Fixture(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    tenant: str
    stream: str
    ordering: Literal["revision", "time", "file"]
    schema_version: Version
    events: str | list[dict[str, Any]]
    projection: Projection
    expect: Expect
    other_tenant: str = "another-tenant"
    gaps: Literal["rejected", "accepted"] = "rejected"
    read: Read = msgspec.field(default_factory=Read)


class Loaded(msgspec.Struct):
    fixture: Fixture
    deliveries: list[Delivery]
    folder: str  # where the fixture's own modules are looked for


def inventory() -> str:
    return (resources.files("surefoot.proof.check") / "inventory.toml").read_text("utf-8")


def load(path: Path) -> Loaded:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Invalid(f"Cannot read {path}: {error.strerror}. `surefoot check --init` writes a fixture.") from None
    return parse(content, path)


def parse(content: bytes, path: Path) -> Loaded:
    try:
        fixture = _settings(content)
        fold = Fold(fixture.projection, str(path.parent))
    except Invalid as error:
        raise Invalid(f"{path}: {error}") from None
    try:
        deliveries = _deliveries(fixture, fold, path)
    except Invalid as error:
        raise Invalid(_with_keys_for_flags(str(error))) from None
    if not deliveries:
        raise Invalid(f"{path}: `events` is empty. Give at least one event.")
    for key, ids in (("duplicates", fixture.expect.duplicates), ("rejected", fixture.expect.rejected)):
        if unknown := sorted(set(ids) - {each.id for each in deliveries}):
            raise Invalid(f"{path}: `expect.{key}` names {unknown[0]!r}, which is the id of no event.")
    return Loaded(fixture, deliveries, str(path.parent.resolve()))


def _settings(content: bytes) -> Fixture:
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        fixture = msgspec.convert(plain(tomllib.loads(text)), Fixture)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise Invalid(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    except msgspec.ValidationError as error:
        raise Invalid(_explained(str(error))) from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"it is not a TOML fixture: {error}. `surefoot check --init` writes one.") from None
    check_tenant(fixture.tenant)
    check_id(fixture.stream, "`stream`")
    if check_tenant(fixture.other_tenant) == fixture.tenant:
        raise Invalid("`other_tenant` must differ from `tenant`.")
    for position in fixture.expect.at:
        if not re.fullmatch("0|[1-9][0-9]{0,8}", position):
            raise Invalid(f"each key of `expect.at` must be a revision, such as 2, but one is {position!r}.")
    return fixture


def _explained(fault: str) -> str:
    fault = fault.replace("`$.", "`").replace("Object missing", "it lacks the").replace("Object ", "it ")
    if "`ordering`" in fault and "enum" in fault:
        return f'{fault}. Use "revision", "time" or "file".'
    if "`gaps`" in fault and "unknown field" not in fault:
        return f'{fault}. Use "rejected" or "accepted".'
    keys = [key for kind in (Fixture, Projection, Expect, Read) for key in kind.__struct_fields__]
    unknown = re.search("unknown field `(.*?)`", fault)
    close = difflib.get_close_matches(unknown[1], keys, 1) if unknown else []
    if unknown and close == [unknown[1]]:
        return f"{fault}. That key belongs under another [heading], or above the first."
    return f"{fault}. Did you mean `{close[0]}`?" if close else f"{fault}. See `surefoot check --init` for an example."


def _with_keys_for_flags(fault: str) -> str:
    """The reader of event files names the flags of `surefoot import`, which this command does not have."""
    flag = re.search(f"--({'|'.join(_READ_EXAMPLES)})", fault)
    return f"{fault} In a fixture, {flag[0]} is a key under [read], as in: {_READ_EXAMPLES[flag[1]]}" if flag else fault


class _InlineRow(Row):
    def fault(self, what: object) -> Invalid:
        return Invalid(f"{self.label}, event {self.line} of `events`: {what}")


def _rows(fixture: Fixture, path: Path, columns: Columns) -> Iterator[Row]:
    notation = Notation(fixture.read.decimal, fixture.read.dates, fixture.read.encoding)
    if not isinstance(fixture.events, str):
        yield from (_InlineRow(number, fields, str(path)) for number, fields in enumerate(fixture.events, 1))
        return
    source = path.parent / fixture.events
    try:
        file = source.open("rb")
    except (OSError, ValueError) as error:
        raise Invalid(f"{path}: `events` names {source}, which cannot be read ({error}).") from None
    with file:
        yield from read_rows(file, str(source), columns, notation)


def _deliveries(fixture: Fixture, fold: Fold, path: Path) -> list[Delivery]:
    columns = Columns(EVENTS, (f"{field}={column}" for field, column in fixture.read.map.items()))
    ordered = []
    for number, row in enumerate(_rows(fixture, path, columns), 1):
        event = plain_event(row, columns)
        try:
            data = plain(event.data)
            _check_belongs(event, fixture)
            fold.check(event.type, data)
        except Invalid as error:
            raise row.fault(error) from None
        place = {"revision": event.revision, "time": event.time, "file": number}[fixture.ordering]
        if place is None:
            raise row.fault(f'It has no {fixture.ordering}. Give it one, or set ordering = "file".')
        ordered.append((place, number, Delivery(event.id or f"event {number}", event.type, data, event.revision)))
    return [delivery for _, _, delivery in sorted(ordered)]


def _check_belongs(event: PlainEvent, fixture: Fixture) -> None:
    for key, found in (("tenant", event.tenant), ("stream", event.stream), ("schema_version", event.version)):
        if found not in (None, stated := getattr(fixture, key)):
            raise Invalid(f"Its {key} is {found!r}, but the fixture's is {stated!r}. Remove it, or mend the fixture.")
