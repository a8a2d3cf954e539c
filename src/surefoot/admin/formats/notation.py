"""Gives a file's numbers and dates their values, and settles those that can be read in two ways.

`1,250` and `01/02/2030` each have two readings. An option decides, or else the rest of the file does: a `2,5` in the
same column shows that its comma is the decimal mark, and a `14/02/2030` that its days come first. Other columns count
only where the cell's own column does not tell. What is still open then is refused.
"""

import itertools
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from surefoot.admin.formats import dates, numbers
from surefoot.admin.formats.rows import Columns, Row
from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten

_CHOICES = {"decimal": tuple(numbers.DECIMAL_MARKS), "dates": dates.ORDERS}


@dataclass(frozen=True)
class Notation:
    """What the user says of a file, with `--decimal`, `--dates` and `--encoding`."""

    decimal: str | None = None
    dates: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for option, choices in _CHOICES.items():
            if (given := getattr(self, option)) not in (None, *choices):
                raise Invalid(f"--{option} must be one of {', '.join(choices)}, but it is {given!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise Invalid(f"--encoding takes a name such as cp1252, but it is {self.encoding!r}.") from None


class _Undecided(Exception):
    """A cell cannot be read until the whole file has been seen."""


class RowValues:
    """For one file. `delimiter` is None for JSON, whose values need no reading but for their dates."""

    def __init__(self, columns: Columns, notation: Notation, delimiter: str | None) -> None:
        self._columns = columns
        self._notation = notation
        self._delimiter = delimiter
        self._fitting: dict[str, dict[str, set[str]]] = {option: {} for option in _CHOICES}  # by option and column
        self._currencies: dict[str, str] = {}
        self._has_seen_all = False

    def of(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            if (read := self._read(row)) is None:
                yield from self._after_looking_ahead(itertools.chain([row], rows))
                return
            yield read

    def _after_looking_ahead(self, rows: Iterator[Row]) -> Iterator[Row]:
        with tempfile.TemporaryFile("w+") as spool:  # the input may be a pipe, and larger than memory
            for row in rows:
                self._read(row)
                try:
                    spool.write(json.dumps(row) + "\n")
                except RecursionError:
                    raise row.fault("It is nested too deeply.") from None
            self._has_seen_all = True
            spool.seek(0)
            for line in spool:
                read = self._read(Row(*json.loads(line)))
                assert read is not None
                yield read

    def _read(self, row: Row) -> Row | None:
        """None if a cell is undecided. The row's other cells still count as evidence."""
        fields = {}
        for column, cell in row.fields.items():
            try:
                fields[column] = self._value(column, cell) if isinstance(cell, str) else cell
            except _Undecided:
                continue
            except ValueError as error:
                raise row.fault(f"In the column {column!r}, {shorten(repr(cell), 60)} {error}.") from None
        return Row(row.line, fields, row.label) if len(fields) == len(row.fields) else None

    def _value(self, column: str, cell: str) -> Any:
        field, schema = self._columns.field_of(column), self._columns.schema
        if field in schema.dates:
            days = dates.readings(cell)
            return self._choose("dates", column, cell, days) if days else cell
        if self._delimiter is None or (field is not None and field not in schema.values):
            return cell
        if field is not None and cell[0] in '{["':
            try:
                return msgspec.json.decode(cell)
            except (msgspec.DecodeError, RecursionError) as error:
                raise ValueError(f"is not valid JSON: {error}") from None
        if not (amounts := numbers.readings(cell)):
            return {"true": True, "false": False}.get(cell.lower(), cell)
        if (symbol := numbers.currency_of(cell)) and symbol != (first := self._currencies.setdefault(column, symbol)):
            raise ValueError(f"is in another currency than the {first} above it. Give the currency a column of its own")
        return self._choose("decimal", column, cell, amounts)

    def _choose(self, option: str, column: str, cell: str, readings: Mapping[str, Any]) -> Any:
        if given := getattr(self._notation, option):
            if given not in readings:
                raise ValueError(f"does not fit --{option} {given}. Mend it, or leave the option out")
            return readings[given]
        fitting = self._fitting[option]
        own = fitting.setdefault(column, set(readings))
        own.intersection_update(readings)
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if not self._has_seen_all:
            raise _Undecided
        by_file = set.intersection(*fitting.values())
        for choices in (own, self._plausible(cell, by_file) if option == "decimal" and own else by_file):
            if len(values := {readings[choice] for choice in choices}) == 1:
                return values.pop()
        ways = " or ".join(f"--{option} {choice} for {value}" for choice, value in readings.items())
        if not own:
            raise ValueError(f"is ambiguous, and the column mixes notations. Write it in one, or pass {ways}")
        raise ValueError(f"is ambiguous, and nothing else in the file decides. Pass {ways}")

    def _plausible(self, cell: str, by_file: set[str]) -> set[str]:
        """The decimal marks for `1.250` or `1,250`, given those that fit the whole file.

        Points go with commas between cells, and decimal commas with semicolons. Another column may hold a stray `1,2`
        or `1.2`, so it cannot turn the usual decimal mark into one of thousands.
        """
        if "," in cell:
            return by_file - {"point"} if self._delimiter == ";" and len(by_file) == 1 else by_file
        if by_file == {"comma"}:
            return set() if self._delimiter == "," else by_file
        return by_file if self._delimiter == ";" else {"point"}
