"""Rows of text from CSV as spreadsheets save it: with any of four delimiters, and perhaps a title above the header."""

import csv
from collections.abc import Iterable, Iterator

from surefoot.admin.formats.rows import Columns, Row, fault_at, listed

_DELIMITERS = ",;\t|"


def find_header(start: list[tuple[int, str]], label: str, columns: Columns) -> tuple[int, str]:
    """The index in `start` of the first line that has the required column, and its delimiter."""
    required = columns.schema.required
    splits = [
        (index, delimiter, [cell.strip().strip('"') for cell in text.split(delimiter) if cell.strip()])
        for index, (_, text) in enumerate(start)
        for delimiter in _DELIMITERS
    ]
    for index, delimiter, names in sorted(splits, key=lambda split: len(split[2]) < 2):  # a title may be that one word
        if required in map(columns.field_of, names):
            columns.check_mapped(names, label)
            return index, delimiter
    index, _, names = max(splits, key=lambda split: len(split[2]))
    columns.check_mapped(names, label)
    raise fault_at(
        label,
        start[index][0],
        f"It has no column named {required}. Its columns are {listed(names)}. Name them with --map FIELD=COLUMN, "
        f"where FIELD is one of {', '.join(columns.schema.spellings)}; or add a header if it has none.",
    )


def csv_rows(lines: Iterable[str], first: int, delimiter: str, label: str) -> Iterator[Row]:
    """`lines` begin with the header, which is line `first`. Names are put in lower case, and empty cells left out."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = first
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


def _header(cells: list[str], label: str, line: int) -> list[str]:
    names = [cell.lower() for cell in cells]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise fault_at(label, line, f"Two columns are named {repeated[0]!r}. Rename one.")
    return names


def _cells(header: list[str], cells: list[str], delimiter: str, label: str, line: int) -> dict[str, str]:
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        counts = f"It has {len(cells)} cells and the header has {len(header)}"
        raise fault_at(label, line, f"{counts}. Give each column a cell, and quote any that holds {delimiter!r}.")
    for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        if cell and not name:
            raise fault_at(label, line, f"Column {number} has a value but no name. Name it in the header, or drop it.")
    return {name: cell for name, cell in zip(header, cells, strict=False) if cell}
