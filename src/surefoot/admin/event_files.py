"""Reads a user's file as rows: JSON Lines, a JSON array or CSV. A fault names its line.

The rows are of events unless `columns` has another schema.
"""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from surefoot.admin.formats.csv_rows import csv_rows, find_header
from surefoot.admin.formats.notation import Notation, RowValues
from surefoot.admin.formats.plain_events import USUAL_COLUMNS
from surefoot.admin.formats.rows import Columns, Row, fault_at
from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten

_MOST_TITLE_LINES = 30
_LONGEST_LINE = 512 * 1024 * 1024
_UNSTATED = Notation()


def read_rows(
    file: IO[bytes], label: str, columns: Columns = USUAL_COLUMNS, notation: Notation = _UNSTATED
) -> Iterator[Row]:
    lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines(file, label, notation.encoding))
    start = list(itertools.islice(lines, 1 + _MOST_TITLE_LINES))
    if not start:
        raise Invalid(f"{label} is empty. Give a file of JSON Lines or CSV.")
    content = next((text.lstrip() for _, text in start if not _is_remark(text)), "")
    if content.startswith("{") or re.match(r"\[\s*([{\]]|$)", content):
        delimiter, rows = None, _json_rows(itertools.chain(start, lines), label)
        rows = _with_mapped_keys(rows, columns, label) if columns.mapped else rows
    else:
        index, delimiter = find_header(start, label, columns)
        texts = (text for _, text in itertools.chain(start[index:], lines))
        rows = csv_rows(texts, start[index][0], delimiter, label)
    yield from RowValues(columns, notation, delimiter).of(rows)


def _is_remark(text: str) -> bool:
    return not text.strip() or text.lstrip().startswith(("#", "//", "```"))


def _lines(file: IO[bytes], label: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        raw: Any = io.BufferedReader(file)
        if raw.peek(2).startswith(b"\x1f\x8b"):
            raw = io.BufferedReader(gzip.GzipFile(fileobj=raw))
        # Undecodable bytes are let through, to be found with their line.
        text = io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek(4)), "surrogateescape", newline="")
        while line := text.readline(_LONGEST_LINE):
            number += 1
            if "\0" in line:
                raise fault_at(label, number, "It holds a NUL, as a workbook or an archive does. Save it as CSV text.")
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise UnicodeError
            yield number, line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError:
        remedy = "Save the file as UTF-8 CSV, or name its encoding: Excel's plain CSV is often --encoding cp1252."
        raise fault_at(label, max(number, 1), f"It is not {encoding or 'UTF-8 or UTF-16'} text. {remedy}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise fault_at(label, number + 1, f"It cannot be read: {error}.") from None


def _with_mapped_keys(rows: Iterator[Row], columns: Columns, label: str) -> Iterator[Row]:
    """JSON has no header, so a key is known to be missing only at the end."""
    found: dict[str, None] = {}
    for row in rows:
        found |= dict.fromkeys(row.fields)
        yield row
    if found:
        columns.check_mapped(found, label)


def _json_rows(lines: Iterator[tuple[int, str]], label: str) -> Iterator[Row]:
    for number, text in lines:
        if _is_remark(text):
            continue
        if text.lstrip().startswith("[") or text.strip() == "{":
            yield from _spread_rows(number, text + "".join(more for _, more in lines), label)
            return
        try:
            found = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise fault_at(label, number, f"It is not one whole JSON object: {error}.") from None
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
            raise fault_at(label, where, f"It is not valid JSON: {getattr(error, 'msg', error)}.") from None
        yield _json_row(line, found, label)
    if is_array:
        raise fault_at(label, line, "The array is not closed, so the file may be cut short.")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _json_row(line: int, found: object, label: str) -> Row:
    if not isinstance(found, dict):
        raise fault_at(label, line, f"A row must be a JSON object, but this is {shorten(repr(found), 60)}.")
    return Row(line, found, label)
