"""Reads a file of events as rows: JSON Lines, a JSON array or CSV. A fault names its line."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

import msgspec

from surefoot.admin.formats.csv_rows import csv_rows
from surefoot.admin.formats.plain_events import Row, fault_at
from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten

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


def read_rows(file: IO[bytes], label: str) -> Iterator[Row]:
    lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines(file, label))
    first = next(lines, None)
    if first is None:
        raise Invalid(f"{label} is empty. Give JSON Lines or CSV events, or an export.")
    start = [first, *itertools.islice(lines, _MOST_TITLE_LINES)]
    content = next((text.lstrip() for _, text in start if not _is_remark(text)), "")
    is_json = content.startswith("{") or re.match(r"\[\s*([{\]]|$)", content)
    yield from (_json_rows if is_json else csv_rows)(start, lines, label)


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
                raise fault_at(label, number, "It holds a NUL character. Remove it, or save the file as UTF-8 text.")
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise UnicodeError
            yield number, line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError:
        raise fault_at(label, max(number, 1), "It is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise fault_at(label, number + 1, f"It cannot be read: {error}.") from None


def _encoding(start: bytes, label: str) -> str:
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise Invalid(f"{label} is {kind}. Save the events as CSV or JSON Lines.")
    unmarked = "utf-16-be" if start[:1] == b"\0" else "utf-16-le" if start[1:2] == b"\0" else "utf-8"
    return next((encoding for mark, encoding in _MARKS if start.startswith(mark)), unmarked)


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
        raise fault_at(label, line, f"An event must be a JSON object, but this is {shorten(repr(found), 60)}.")
    return Row(line, found, label)
