"""The difference between two mappings of plain data, so that a change costs only what it changes.

A patch has up to four parts: `set` (keys and their new values), `unset` (keys), `extend` (items added to the end of a
list) and `within` (patches of nested mappings).
"""

import marshal
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

from surefoot.core.chain import Inconsistent

T = TypeVar("T")
Value = dict[Any, Any]
Patch = dict[str, Any]

_DEEPEST = 16
_NO_SHARING = 2  # the marshal format without back-references. Its bytes never leave this process.
_PARTS = {"set": dict, "unset": list, "extend": dict, "within": dict}


def copy(plain: T) -> T:
    return marshal.loads(marshal.dumps(plain, _NO_SHARING))  # type: ignore[arg-type, no-any-return]


def is_same(one: Any, other: Any) -> bool:
    """Stricter than `==`, to which 1, 1.0 and True are all alike."""
    if type(one) is type(other) is list and len(one) == len(other) and all(map(operator.is_, one, other)):
        return True
    return one is other or marshal.dumps(one, _NO_SHARING) == marshal.dumps(other, _NO_SHARING)


def between(old: Value, new: Value, depth: int = 0) -> Patch:
    return merging(old, new, [key for key in old if key not in new], depth)


def merging(old: Value, changes: Value, remove: Iterable[Any] = (), depth: int = 0) -> Patch:
    """The patch that gives these keys these values, and removes others."""
    parts: Patch = {
        "set": {},
        "unset": [key for key in dict.fromkeys(remove) if key in old],
        "extend": {},
        "within": {},
    }
    for key, after in changes.items():
        before = old.get(key)
        if key in old and before is after:
            continue
        if type(before) is type(after) is list and before and is_same(before, after[: len(before)]):
            if len(after) > len(before):
                parts["extend"][key] = after[len(before) :]
        elif type(before) is type(after) is dict and depth < _DEEPEST and _can_patch(before, after):
            if inner := between(before, after, depth + 1):
                parts["within"][key] = inner
        elif key not in old or not is_same(before, after):
            parts["set"][key] = after
    return {name: part for name, part in parts.items() if part}


def _can_patch(before: Value, after: Value) -> bool:
    """A patch keeps the order of old keys and puts new ones last, and it names keys as strings."""
    kept = [key for key in before if key in after]
    return bool(kept) and list(after)[: len(kept)] == kept and all(type(key) is str for key in (*before, *after))


class Draft:
    """A mapping under change. It copies what it touches, once, so the mapping that it began from stays as it was."""

    __slots__ = ("_own", "value")

    def __init__(self, start: Value) -> None:
        self.value = dict(start)
        self._own: set[int] = set()

    def apply(self, patch: Patch) -> None:
        """All of it or, raising `Inconsistent`, none."""
        _check(self.value, patch)
        self._apply(self.value, patch)

    def _apply(self, value: Value, patch: Patch) -> None:
        for key, items in patch.get("extend", {}).items():
            self.own(value, key).extend(items)
        for key, inner in patch.get("within", {}).items():
            self._apply(self.own(value, key), inner)
        for key in patch.get("unset", ()):
            value.pop(key, None)
        value.update(patch.get("set", ()))

    def own(self, parent: Value, key: Any) -> Any:
        """The list or mapping under `key`, safe to change in place."""
        child = parent[key]
        if id(child) not in self._own:
            child = parent[key] = child.copy()
            self._own.add(id(child))
        return child


def _check(value: Value, patch: Any) -> None:
    if type(patch) is not dict or any(type(part) is not _PARTS.get(name) for name, part in patch.items()):
        raise Inconsistent("its patch is malformed")
    for key in patch.get("unset", ()):
        if type(key) is not str or key not in value:
            raise Inconsistent(f"it removes {key!r}, which is not there")
    for key, items in patch.get("extend", {}).items():
        if not type(value.get(key)) is type(items) is list:
            raise Inconsistent(f"it extends {key!r}, which is not a list")
    for key, inner in patch.get("within", {}).items():
        if type(value.get(key)) is not dict:
            raise Inconsistent(f"it changes part of {key!r}, which is not a mapping")
        _check(value[key], inner)
