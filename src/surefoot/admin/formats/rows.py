"""A row of a user's file, and which of its columns hold the fields that a command wants."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    label: str = ""

    def fault(self, what: object) -> Invalid:
        return fault_at(self.label, self.line, str(what))


def fault_at(label: str, line: int, what: str) -> Invalid:
    return Invalid(f"{label}, line {line}: {what}", line=line)


def listed(names: Iterable[str]) -> str:
    return shorten(", ".join(repr(name) for name in names if name), 400) or "none"


class Schema(NamedTuple):
    """The fields that a command wants from each row. Their CSV cells stay text, unless they are named here."""

    spellings: Mapping[str, Collection[str]]  # each field's usual column names, as `normalized` leaves them
    required: str  # its column marks the header of a CSV file
    values: Collection[str] = ()  # read as JSON, a number or a boolean where they are one
    dates: Collection[str] = ()


class Columns:
    """A schema with the user's `--map FIELD=COLUMN` choices. `FIELD=` says that no column holds the field."""

    def __init__(self, schema: Schema, choices: Iterable[str] = ()) -> None:
        self.schema = schema
        self.mapped: dict[str, str] = {}
        for choice in choices:
            field, equals, column = (part.strip() for part in choice.partition("="))
            if not equals or field not in schema.spellings or (field == schema.required and not column):
                fields = ", ".join(schema.spellings)
                raise Invalid(f"--map takes FIELD=COLUMN, where FIELD is one of {fields}, but it got {choice!r}.")
            if field in self.mapped or (column and normalized(column) in map(normalized, self.mapped.values())):
                raise Invalid(f"--map {choice} repeats a field or a column of an earlier --map. Name each once.")
            self.mapped[field] = column
        usual = {name: field for field, names in schema.spellings.items() if field not in self.mapped for name in names}
        self._fields = usual | {normalized(column): field for field, column in self.mapped.items() if column}

    def field_of(self, column: str) -> str | None:
        return self._fields.get(normalized(column))

    def check_mapped(self, found: Collection[str], label: str) -> None:
        """A misspelled --map would otherwise leave its field at the default."""
        for field, column in self.mapped.items():
            if column and field not in map(self.field_of, found):
                raise Invalid(f"{label} has no column {column!r} for --map {field}. Its columns are {listed(found)}.")


@functools.lru_cache(maxsize=1024)
def normalized(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
