"""What changed between two values of a state, for people to read: in `surefoot state --diff` and in the desk."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from surefoot.core import patch, words
from surefoot.core.limits import shorten
from surefoot.core.report import stored_form

_CONTEXT = 30


class Change(NamedTuple):
    """Each side is a stored value, or None where there is none."""

    path: tuple[str | int, ...]
    before: bytes | None
    after: bytes | None

    @property
    def place(self) -> str:
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)[1:]

    def excerpts(self, length: int) -> tuple[str | None, str | None]:
        """Both sides as text. Long ones are cut to where they begin to differ, so that they never look alike."""
        before, after = (None if side is None else words.value(side, None) for side in (self.before, self.after))
        start = 0
        if before and after and max(len(before), len(after)) > length:
            start = max(sum(takewhile(bool, map(eq, before, after))) - _CONTEXT, 0)
        before, after = (side and "…" * bool(start) + shorten(side[start:], length) for side in (before, after))
        return before, after


def between(old: patch.Value, new: patch.Value) -> Iterator[Change]:
    return _changes(old, patch.between(old, new), ())


def _changes(old: patch.Value, changed: patch.Patch, path: Sequence[str]) -> Iterator[Change]:
    for key in changed.get("unset", ()):
        yield Change((*path, key), stored_form(old[key]), None)
    for key, value in changed.get("set", {}).items():
        yield Change((*path, key), stored_form(old[key]) if key in old else None, stored_form(value))
    for key, items in changed.get("extend", {}).items():
        for index, item in enumerate(items, len(old[key])):
            yield Change((*path, key, index), None, stored_form(item))
    for key, inner in changed.get("within", {}).items():
        yield from _changes(old[key], inner, (*path, key))
