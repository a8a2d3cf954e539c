"""Reads files of events as people save them: JSON Lines, a JSON array or CSV. A fault names its line."""

import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import IO, Any, NamedTuple

import msgspec

from surefoot.core.errors import Invalid
from surefoot.core.limits import check_id, check_tenant, shorten

_SPELLINGS = {
    "stream": ("stream", "streamid", "streamname", "aggregateid"),
    "type": ("type", "eventtype", "event"),
    "data": ("data", "payload"),
    "id": ("id", "eventid"),
    "revision": ("revision", "sequence", "seq"),
    "version": ("version", "schemaversion"),
    "time": ("time", "timestamp"),
    "tenant": ("tenant", "tenantid"),
}
_FIELDS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\3\4": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"SQLite format": "a database",
}
_MOST_TITLE_LINES = 30
_LONGEST_LINE = 512 * 1024 * 1024
_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.[0-9]+)?")
_LOCAL_NUMBER = re.compile(
    r"[-+−(]?[$€£¥]? ?(\d{1,3}([.,'’\xa0\u202f]\d{3})+|\d+)([.,．]\d+)?(E[+-]\d+)?( ?[$€£¥])?[-)]?"
)
_GROUPED_BY_POINTS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    label: str = ""

    def fault(self, what: object) -> Invalid:
        return _fault(self.label, self.line, str(what))


class PlainEvent(NamedTuple):
    stream: str | None
    type: str
    data: Any
    id: str | None
    revision: int | None
    version: int | None
    time: float | None
    tenant: str | None


def _fault(label: str, line: int, what: str) -> Invalid:
    return Invalid(f"{label}, line {line}: {what}", line=line)


def _field_named(name: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\s_-]", "", name).lower())


def read_rows(file: IO[bytes], label: str) -> Iterator[Row]:
    """A CSV row has its column names in lower case, and no empty cells."""
    lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines(file, label))
    first = next(lines, None)
    if first is None:
        raise Invalid(f"{label} is empty. Give JSON Lines or CSV events, or an export.")
    start = [first, *itertools.islice(lines, _MOST_TITLE_LINES)]
    content = next((text.lstrip() for _, text in start if not _is_remark(text)), "")
    is_json = content.startswith("{") or re.match(r"\[\s*([{\]]|$)", content)
    yield from (_json_rows if is_json else _csv_rows)(start, lines, label)


def _is_remark(text: str) -> bool:
    return not text.strip() or text.lstrip().startswith(("#", "//", "```"))


def _lines(file: IO[bytes], label: str) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        raw: Any = io.BufferedReader(file)
        if raw.peek(2).startswith(b"\x1f\x8b"):
            raw = io.BufferedReader(gzip.GzipFile(fileobj=raw))
        text = io.TextIOWrapper(raw, _encoding(raw.peek(16), label), "surrogateescape", newline="")
        while line := text.readline(_LONGEST_LINE):
            number += 1
            if "\0" in line:
                raise _fault(label, number, "It holds a NUL character. Remove it, or save the file as UTF-8 text.")
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise UnicodeError
            yield number, line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError:
        raise _fault(label, max(number, 1), "It is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise _fault(label, number + 1, f"It cannot be read: {error}.") from None


def _encoding(start: bytes, label: str) -> str:
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise Invalid(f"{label} is {kind}. Save the events as CSV or JSON Lines.")
    unmarked = "utf-16-be" if start[:1] == b"\0" else "utf-16-le" if start[1:2] == b"\0" else "utf-8"
    return next((encoding for mark, encoding in _MARKS if start.startswith(mark)), unmarked)


# JSON


def _json_rows(start: list[tuple[int, str]], rest: Iterator[tuple[int, str]], label: str) -> Iterator[Row]:
    lines = itertools.chain(start, rest)
    for number, text in lines:
        if _is_remark(text):
            continue
        if text.lstrip().startswith("[") or text.strip() == "{":
            yield from _spread_rows(number, text + "".join(more for _, more in lines), label)
            return
        try:
            found = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _fault(label, number, f"It is not one whole JSON object: {error}.") from None
        yield _json_row(number, found, label)


def _spread_rows(first: int, text: str, label: str) -> Iterator[Row]:
    """An array, or objects that span lines. These are read whole."""
    decode, gap = json.JSONDecoder(parse_constant=_refuse_constant).raw_decode, re.compile(r"[\s,]*")
    text = text.strip()
    is_array = text.startswith("[")
    at, counted, line = int(is_array), 0, first
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if is_array and at == len(text) - 1 and text[at] == "]":
            return
        try:
            found, at = decode(text, at)
        except (ValueError, RecursionError) as error:
            where = first + error.lineno - 1 if isinstance(error, json.JSONDecodeError) else line
            raise _fault(label, where, f"It is not valid JSON: {getattr(error, 'msg', error)}.") from None
        yield _json_row(line, found, label)
    if is_array:
        raise _fault(label, line, "The array is not closed, so the file may be cut short.")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _json_row(line: int, found: object, label: str) -> Row:
    if not isinstance(found, dict):
        raise _fault(label, line, f"An event must be a JSON object, but this is {shorten(repr(found), 60)}.")
    return Row(line, found, label)


# CSV


def _csv_rows(start: list[tuple[int, str]], rest: Iterator[tuple[int, str]], label: str) -> Iterator[Row]:
    index, delimiter = _find_header(start, label)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    texts = (text for _, text in itertools.chain(start[index:], rest))
    reader = csv.reader(texts, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = first = start[index][0]
    header: list[str] = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not header:
                header = _header(cells, label, line)
            elif any(cells) and cells != ["```"] and [cell.lower() for cell in cells] != header:
                yield Row(line, _cells(header, cells, delimiter, label, line), label)
            line = first + reader.line_num
    except csv.Error as error:
        raise _fault(label, line, f"Its quoting is broken: {error}.") from None


def _find_header(start: list[tuple[int, str]], label: str) -> tuple[int, str]:
    """The first line with a type column. Lines above it are a title."""
    for index, (_, text) in enumerate(start):
        for delimiter in ",;\t|":
            cells = [cell.strip().strip('"') for cell in text.split(delimiter)]
            if len(list(filter(None, cells))) > 1 and any(_field_named(cell) == "type" for cell in cells):
                return index, delimiter
    for index, (_, text) in enumerate(start):
        if text.strip().strip('"').lower() == "type":
            return index, ","
    raise _fault(label, start[0][0], "It is neither JSON nor a CSV header with a column named type. Add a header.")


def _header(cells: list[str], label: str, line: int) -> list[str]:
    names = [cell.lower() for cell in cells]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise _fault(label, line, f"Two columns are named {repeated[0]!r}. Rename one.")
    return names


def _cells(header: list[str], cells: list[str], delimiter: str, label: str, line: int) -> dict[str, Any]:
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        counts = f"It has {len(cells)} cells and the header has {len(header)}"
        raise _fault(label, line, f"{counts}. Give each column a cell, and quote any that holds {delimiter!r}.")
    fields = {}
    for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        if cell and not name:
            raise _fault(label, line, f"Column {number} has a value but no name. Name it in the header, or remove it.")
        try:
            if cell:
                fields[name] = cell if _field_named(name) not in (None, "data") else _value(name, cell, delimiter)
        except ValueError as error:
            raise _fault(label, line, f"In the column {name!r}, {shorten(repr(cell), 60)} {error}.") from None
    return fields


def _value(name: str, cell: str, delimiter: str) -> Any:
    """Plain numbers, true and false are typed. Other text stays text, unless it could be a number written otherwise."""
    if _field_named(name) == "data" and cell[0] in '{["':
        try:
            return msgspec.json.decode(cell)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}") from None
    if delimiter == ";" and _GROUPED_BY_POINTS.fullmatch(cell):
        raise ValueError(
            "may be a fraction or thousands. Write it without grouping, or with another number of decimals"
        )
    if _NUMBER.fullmatch(cell) and len(cell) < 100 and not cell.startswith("+"):
        return float(cell) if "." in cell else int(cell)
    is_code = re.fullmatch(r"\+?[0-9]+|[0-9]+(\.[0-9]+){3}", cell)  # such as 007, a phone number or an address
    if _LOCAL_NUMBER.fullmatch(cell) and not is_code:
        raise ValueError("is a number in a local style. Write it like -1234.5, or put it in a JSON data column")
    return {"true": True, "false": False}.get(cell.lower(), cell)


# Events


def plain_event(row: Row) -> PlainEvent:
    """An event from elsewhere. Fields that are not an event's own become its data."""
    try:
        own, extra = _split(row.fields.items())
        return PlainEvent(
            _text(own, "stream"),
            _text(own, "type") or _no_type(),
            _data(own, extra),
            _text(own, "id"),
            _count(own, "revision"),
            _count(own, "version"),
            _instant(own.get("time")),
            check_tenant(_text(own, "tenant")) if "tenant" in own else None,
        )
    except Invalid as error:
        raise row.fault(error) from None


def _split(fields: Iterable[tuple[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    own: dict[str, Any] = {}
    extra: dict[str, Any] = {}
    for name, value in fields:
        meant = _field_named(name)
        if meant in own:
            raise Invalid(f"Both {name!r} and another field could be the event's {meant}. Rename one.")
        if meant is None:
            extra[name] = value
        elif value is not None or meant == "data":
            own[meant] = value
    if "specversion" in extra:  # a CloudEvent: the rest are attributes, not data
        if "data_base64" in extra:
            raise Invalid("Its data is binary. Give it as JSON, under data.")
        stream = extra.get("subject") or extra.get("source")
        return ({"stream": stream} if stream else {}) | own, {}
    return own, extra


def _no_type() -> str:
    raise Invalid("The event has no type. Give each event a field named type.")


def _data(own: dict[str, Any], extra: dict[str, Any]) -> Any:
    data = own.get("data", {})
    if not extra:
        return data
    if not isinstance(data, dict) or data.keys() & extra.keys():
        raise Invalid(f"The field {min(extra)!r} cannot be merged into the event's data. Move it there, or remove it.")
    return data | extra


def _text(own: dict[str, Any], name: str) -> str | None:
    value = own.get(name)
    return None if value is None else check_id(str(value) if type(value) is int else value, f"event's {name}")


def _count(own: dict[str, Any], name: str) -> int | None:
    if name not in own:
        return None
    digits = re.fullmatch(r"0*([1-9][0-9]{0,8})(\.0+)?", str(own[name]))
    if digits is None:
        raise Invalid(f"The {name} must be a whole number from 1 up, but it is {shorten(repr(own[name]), 60)}.")
    return int(digits[1])


def _instant(value: object) -> float | None:
    if value is None:
        return None
    text = str(value)
    try:
        if re.fullmatch(r"[0-9]{9,10}(\.[0-9]+)?|[0-9]{12,13}", text):
            return float(text) / (1000 if float(text) > 1e11 else 1)
        moment = datetime.fromisoformat(re.sub(r"\s*(UTC|GMT|z)$", "Z", text))
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        raise Invalid(
            f"The time {shorten(repr(value), 60)} is unclear. Write it like 2030-01-31T09:00:00Z, or as Unix seconds."
        ) from None
