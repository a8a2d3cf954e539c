"""Matches a provider's export of keys and receipts to unknown effects. A row that is in doubt is reported, not used."""

import contextlib
import io
import re
from collections.abc import Collection, Iterable
from datetime import date, datetime
from typing import Any

import msgspec
from msgspec import Raw

from surefoot.admin.event_files import read_rows
from surefoot.admin.formats.notation import Notation
from surefoot.admin.formats.rows import Columns, Row, Schema, listed, normalized
from surefoot.api.bulk import Item, Outcome, Plan, Skipped
from surefoot.core import codec, json_schema, report, words
from surefoot.core.errors import Invalid
from surefoot.core.events import ABSENT
from surefoot.core.limits import shorten

RECEIPTS = Schema(
    {
        "key": ("key", "idempotencykey", "effectkey"),
        "result": ("result", "receipt"),
        "outcome": ("outcome", "state", "success"),
    },
    required="key",
)
_APPLIED = {
    "applied",
    "succeeded",
    "success",
    "successful",
    "paid",
    "completed",
    "sent",
    "delivered",
    "ok",
    "true",
    "200",
    "201",
}
# These may mean that nothing happened or that something did and was reversed, so they decide nothing by themselves.
_UNSUCCESSFUL = {"failed", "fail", "declined", "rejected", "canceled", "cancelled", "error", "false"}
_ISO_FORMATS = {"date-time": datetime, "date": date}


class _Doubt(Exception):
    """Says why a row cannot be used."""


class _TextColumns(Columns):
    """Leaves every cell as text but those of the `typed` columns, so that an id such as 12345 stays what it is."""

    def __init__(self, choices: Iterable[str], typed: Collection[str] = ()) -> None:
        super().__init__(RECEIPTS._replace(values=("typed",)), choices)
        self._typed = typed

    def field_of(self, column: str) -> str | None:
        if column in self._typed:
            return "typed"
        is_a_status = "outcome" not in self.mapped and normalized(column).endswith(("status", "statuscode"))
        return super().field_of(column) or ("outcome" if is_a_status else "other")

    def check_mapped(self, found: Collection[str], label: str) -> None:
        if not self._typed:  # the first reading has checked
            super().check_mapped(found, label)


def match(
    content: bytes, label: str, choices: list[str], notation: Notation, unknown: Plan, stated: Outcome | None
) -> Plan:
    """The items of `unknown` that the file settles. `stated` is the outcome that the person gave for every row."""
    columns, items = _TextColumns(choices), {item.key or "": item for item in unknown.items}
    plan = Plan([], list(unknown.skipped))
    everything = list(read_rows(io.BytesIO(content), label, columns, notation))
    has_outcomes = any(_column(row, columns, "outcome") for row in everything)
    rows = _one_row_a_key(everything, columns, items, plan.skipped)
    sources = {key: _sources(row, columns, items[key].schema) for key, row in rows.items()}

    # Only the effects' types tell which cells are numbers, so the file is read again for those.
    typed = {
        column
        for key, found in sources.items()
        for column, schema in found.values()
        if not _is_text(schema, rows[key].fields[column]) and columns.field_of(column) != "key"
    }
    again = read_rows(io.BytesIO(content), label, _TextColumns(choices, typed), notation) if typed else ()
    read = rows | {key: row for row in again if (key := _key(row, columns)) in rows}

    for key, row in rows.items():
        try:
            outcome = _outcome(row, columns, stated) if has_outcomes else stated or "applied"
            result = _result(row, read[key], sources[key], items[key]) if outcome == "applied" else ABSENT
            plan.items.append(msgspec.structs.replace(items[key], outcome=outcome, result=result))
        except _Doubt as doubt:
            plan.skipped.append(Skipped(f"line {row.line}", str(doubt)))
    return plan


def _one_row_a_key(rows: list[Row], columns: Columns, keys: Collection[str], skipped: list[Skipped]) -> dict[str, Row]:
    found: dict[str, list[Row]] = {}
    for row in rows:
        if (key := _key(row, columns)) in keys:
            found.setdefault(key, []).append(row)
        else:
            reason = f"No unknown effect has the key {shorten(key, 80)!r}." if key else "It has no key."
            skipped.append(Skipped(f"line {row.line}", reason))
    if rows and not any(_key(row, columns) for row in rows):
        raise rows[0].fault(f"No row has a key. This one has {listed(rows[0].fields)}. Pass --map key=COLUMN.")
    for key, same in list(found.items()):
        if any(row.fields != same[0].fields for row in same):
            lines = words.listed([str(row.line) for row in found.pop(key)], 5)
            skipped.append(Skipped(f"lines {lines}", f"They differ, and share the key {key}. Was it applied twice?"))
    return {key: same[0] for key, same in found.items()}


def _column(row: Row, columns: Columns, field: str) -> str | None:
    names = [name for name in row.fields if columns.field_of(name) == field]
    if names[1:]:
        raise row.fault(f"Each of {listed(names)} could be the {field}. Pass --map {field}=COLUMN.")
    return next(iter(names), None)


def _key(row: Row, columns: Columns) -> str:
    return str(row.fields.get(_column(row, columns, "key") or "") or "").strip().lower()


def _outcome(row: Row, columns: Columns, stated: Outcome | None) -> Outcome:
    column = _column(row, columns, "outcome")
    if column is None:
        raise _Doubt("Other rows have a status, and it has none. Write applied or not_applied there.")
    said = re.sub(r"[\s-]", "_", str(row.fields[column]).strip().lower())
    meant: Outcome | None = "applied" if said in _APPLIED else "not_applied" if said == "not_applied" else None
    if meant is not None and stated in (None, meant):
        return meant
    if said in _UNSUCCESSFUL and stated is not None and stated != "applied":
        return stated
    raise _Doubt(
        f"Its {column} is {shorten(repr(row.fields[column]), 60)}, which does not say "
        f"{(stated or 'applied').replace('_', ' ')}. Write applied or not_applied there, "
        "or pass --map outcome= if that column is no outcome."
    )


def _without_null(schema: json_schema.Schema) -> json_schema.Schema:
    others = [each for each in schema.get("anyOf", ()) if each.get("type") != "null"]
    return others[0] if len(others) == 1 else schema


def _sources(row: Row, columns: Columns, whole: json_schema.Schema) -> dict[str | None, tuple[str, json_schema.Schema]]:
    """The column and the type of each field of the result. The name None stands for the whole result."""
    schema, column = _without_null(whole), _column(row, columns, "result")
    cell = row.fields.get(column or "")
    is_an_object = isinstance(cell, dict) or str(cell).startswith("{")
    if column and (is_an_object or "properties" not in schema):
        return {None: (column, schema)}
    if "properties" in schema:
        named = {normalized(name): name for name in row.fields}
        fields = schema["properties"].items()
        return {
            name: (named[normalized(name)], _without_null(each)) for name, each in fields if normalized(name) in named
        }
    return {name: (name, {"anyOf": [{}]}) for name in row.fields} if schema.get("type") == "object" else {}


def _is_text(schema: json_schema.Schema, cell: Any) -> bool:
    if not schema.keys() & {"type", "enum", "anyOf"}:
        return not str(cell).startswith(("{", "["))
    return schema.get("format") != "decimal" and json_schema.fits(str(cell), schema) and schema.get("anyOf") != [{}]


def _result(text: Row, typed: Row, sources: dict[str | None, tuple[str, json_schema.Schema]], item: Item) -> Raw:
    wanted = json_schema.in_words(item.schema)
    if not sources:
        if item.needs_result or item.has_receipt:
            raise _Doubt(f"Its effect returns {wanted}, and it has none. Name a column with --map result=COLUMN.")
        return ABSENT
    fields = {name: _value(text.fields[at], typed.fields[at], schema) for name, (at, schema) in sources.items()}
    value = fields.get(None, fields)
    try:
        stored = report.stored_form(value)
    except Invalid as error:
        raise _Doubt(str(error)) from None
    if not json_schema.fits(value, item.schema):
        raise _Doubt(f"Its effect returns {wanted}, but it gives {codec.preview(stored, 100)}.")
    return Raw(stored)


def _value(cell: Any, typed: Any, schema: json_schema.Schema) -> Any:
    if isinstance(cell, str) and (kind := _ISO_FORMATS.get(schema.get("format", ""))):
        try:
            msgspec.convert(cell, kind)
        except msgspec.ValidationError:
            raise _Doubt(f"{shorten(cell, 60)!r} is not an ISO 8601 {schema['format']}. Write it as one.") from None
    if schema.get("format") == "decimal" and type(typed) in (int, float):
        with contextlib.suppress(ValueError):
            if float(cell) == typed:
                return str(cell)  # with all its digits
        return str(typed)
    if schema.get("type") == "integer" and isinstance(typed, float) and typed.is_integer() and abs(typed) < 2**53:
        return int(typed)
    return cell if _is_text(schema, cell) else typed
