"""Rows from CSV as spreadsheets save it. A cell that could be read in two ways is refused, never guessed at."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from surefoot.admin.formats.plain_events import Row, fault_at, field_named
from surefoot.core.limits import shorten

_NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.[0-9]+)?")
_LOCAL_NUMBER = re.compile(
    r"[-+−(]?[$€£¥]? ?(\d{1,3}([.,'’ \xa0\u202f]\d{3})+|\d+|(?=[.,]\d))([.,．]\d+)?(E[+-]\d+)?( ?[$€£¥])?[-)]?"
)
_SCIENTIFIC = re.compile(r"-?[0-9](?:\.[0-9]+)?[eE]([+-][0-9]{1,3})")
_CODE = re.compile(r"[0-9]+|\+[0-9][0-9 ]{6,}|[0-9]+(\.[0-9]+){3}")  # such as 007, a phone number or an address
_GROUPED_BY_POINTS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")


def csv_rows(start: list[tuple[int, str]], rest: Iterator[tuple[int, str]], label: str) -> Iterator[Row]:
    """`start` holds the first numbered lines, among them the header. Names are put in lower case."""
    index, delimiter = _find_header(start, label)
    csv.field_size_limit(2**31 - 1)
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
        raise fault_at(label, line, f"Its quoting is broken: {error}.") from None


def _find_header(start: list[tuple[int, str]], label: str) -> tuple[int, str]:
    """The first line with a type column. Lines above it are a title."""
    for index, (_, text) in enumerate(start):
        for delimiter in ",;\t|":
            cells = [cell.strip().strip('"') for cell in text.split(delimiter)]
            if len(list(filter(None, cells))) > 1 and any(field_named(cell) == "type" for cell in cells):
                return index, delimiter
    for index, (_, text) in enumerate(start):
        if text.strip().strip('"').lower() == "type":
            return index, ","
    raise fault_at(label, start[0][0], "It is neither JSON nor a CSV header with a column named type. Add a header.")


def _header(cells: list[str], label: str, line: int) -> list[str]:
    names = [cell.lower() for cell in cells]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise fault_at(label, line, f"Two columns are named {repeated[0]!r}. Rename one.")
    return names


def _cells(header: list[str], cells: list[str], delimiter: str, label: str, line: int) -> dict[str, Any]:
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        counts = f"It has {len(cells)} cells and the header has {len(header)}"
        raise fault_at(label, line, f"{counts}. Give each column a cell, and quote any that holds {delimiter!r}.")
    fields = {}
    for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        if cell and not name:
            raise fault_at(label, line, f"Column {number} has a value but no name. Name it in the header, or drop it.")
        try:
            if cell:
                fields[name] = cell if field_named(name) not in (None, "data") else _value(name, cell, delimiter)
        except ValueError as error:
            raise fault_at(label, line, f"In the column {name!r}, {shorten(repr(cell), 60)} {error}.") from None
    return fields


def _value(name: str, cell: str, delimiter: str) -> Any:
    """Plain numbers, true and false are typed. Other text stays text, unless it could be a number written otherwise."""
    if field_named(name) == "data" and cell[0] in '{["':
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
    if scientific := _SCIENTIFIC.fullmatch(cell):
        if int(scientific[1]) > 10:
            raise ValueError("may be a long number that a spreadsheet has rounded. Write all its digits")
        return float(cell)
    if _LOCAL_NUMBER.fullmatch(cell) and not _CODE.fullmatch(cell):
        raise ValueError("is a number in a local style. Write it like -1234.5, or put it in a JSON data column")
    return {"true": True, "false": False}.get(cell.lower(), cell)
