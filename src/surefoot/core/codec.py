"""Values to JSON bytes and back, without pickle and without type names in the bytes.

What JSON cannot hold exactly becomes a one-key object: `$bytes`, `$float` (NaN, infinities), `$int` (beyond 64 bits),
`$str` (lone surrogates) and `$map` (keys that are not plain strings, or that start with `$` and so could pass for a
tag). Classes are stored as their fields; `shapes` rebuilds them from an annotation.
"""

import base64
import dataclasses
import enum
import math
from collections import deque
from collections.abc import Callable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

from surefoot.core import models
from surefoot.core.errors import Invalid
from surefoot.core.limits import MAX_DEPTH, MAX_VALUE_BYTES, shorten

NULL = b"null"
ABSENT = msgspec.Raw()  # no value. A struct omits a field only if it holds this very object
_dump = msgspec.json.Encoder().encode
_dump_sorted = msgspec.json.Encoder(order="sorted").encode
_load = msgspec.json.Decoder().decode


class _Refused(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str] = []


def encode(value: object, what: str, limit: int = MAX_VALUE_BYTES, *, canonical: bool = False) -> bytes:
    """The stored form of a value. In the `canonical` form the order of a dict's keys makes no difference."""
    try:
        tree = value if _is_flat_json(value, limit) else _Walk(limit, canonical).plain(value, 0)
    except _Refused as refused:
        place = f" at {shorten(''.join(reversed(refused.path)), 80)}" if refused.path else ""
        raise Invalid(f"Cannot store {what}{place}: {refused.reason}.") from None
    except RecursionError:
        raise Invalid(f"Cannot store {what}: {_TOO_DEEP}.") from None
    data = _dump_sorted(tree) if canonical else _dump(tree)
    if len(data) > limit:
        raise Invalid(f"Cannot store {what}: {_too_large(limit)}.")
    return data


def _is_flat_json(value: Any, limit: int) -> bool:
    """The commonest values need no walk: a short text or a small number, or a few of them under plain names."""
    if type(value) is not dict:
        return type(value) is str and len(value) < limit and value.isascii()
    if len(value) > 100:
        return False
    for key, item in value.items():
        if type(item) is str:
            if len(item) > 4096 or not item.isascii():
                return False
        elif type(item) is not int or item.bit_length() > 63:
            return False
        if type(key) is not str or not key.isidentifier():
            return False
    return True


def decode(data: bytes | msgspec.Raw, *, for_models: bool = False) -> Any:
    """Stored bytes as plain data: None, bool, int, float, str, bytes, list and dict.

    `for_models` leaves out the fields that a Pydantic model had not set.
    """
    data = bytes(data)
    try:
        tree = _load(data)
        return _untag(tree, for_models) if b'"$' in data else tree
    except (ValueError, TypeError, RecursionError, OverflowError, msgspec.DecodeError) as error:
        raise Invalid(f"the stored value is malformed ({shorten(str(error), 100)})") from None


def preview(data: bytes | msgspec.Raw, length: int = 200) -> str:
    """The start of a stored value, for people to read."""
    if type(data) is bytes and len(data) <= length:
        return data.decode()
    return shorten(bytes(memoryview(data)[: length * 4]).decode("utf-8", "ignore"), length)


_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it"


def _too_large(limit: int) -> str:
    return f"it is over the limit of {limit:,} bytes. Store a reference to it, or raise App(max_value_bytes=)"


class _Walk:
    """One pass over a value. It counts bytes as it goes, so that a huge value is refused early."""

    __slots__ = ("canonical", "limit", "room")

    def __init__(self, limit: int, canonical: bool) -> None:
        self.limit = self.room = limit
        self.canonical = canonical

    def plain(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self.room -= len(value) if kind is str or kind is bytes else 1
        if self.room < 0:
            raise _Refused(_too_large(self.limit))
        if kind is str:
            return value if value.isascii() or _is_utf8(value) else {"$str": _base64(value.encode(*_SURROGATES))}
        if kind is int:
            return value if -(2**63) <= value < 2**63 else {"$int": hex(value)}
        if value is None or kind is bool:
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if kind is bytes:
            return {"$bytes": _base64(value)}
        if kind is not dict and kind is not list:
            if isinstance(value, Set):
                return sorted(self.plain(list(value), depth), key=_dump_sorted)
            return self._model(value, depth) if models.is_model(value) else self.plain(_simpler(value), depth)
        if depth >= MAX_DEPTH:
            raise _Refused(_TOO_DEEP)
        return self._mapping(value, depth + 1) if kind is dict else self._sequence(value, depth + 1)

    def _model(self, model: Any, depth: int) -> Any:
        fields, unset = models.fields_of(model)
        if self.canonical:  # so that a new field with a default breaks no stored run
            return self.plain({name: fields[name] for name in fields if name not in unset} if unset else fields, depth)
        tree = self.plain(fields, depth)
        return tree | {models.UNSET: unset} if unset and "$map" not in tree else tree

    def _sequence(self, values: list[Any], depth: int) -> list[Any]:
        items: list[Any] = []
        try:
            for value in values:
                items.append(self.plain(value, depth))
        except _Refused as refused:
            refused.path.append(f"[{len(items)}]")
            raise
        return items

    def _mapping(self, values: dict[Any, Any], depth: int) -> dict[str, Any]:
        items = {}
        has_plain_keys = True
        try:
            for key, value in values.items():
                items[key] = self.plain(value, depth)
                if type(key) is not str or key[:1] == "$" or not (key.isascii() or _is_utf8(key)):
                    has_plain_keys = False
        except _Refused as refused:
            refused.path.append(f"[{key!r}]")
            raise
        if has_plain_keys:
            return items
        pairs = [[self.plain(key, depth), item] for key, item in items.items()]
        if any(isinstance(key, dict) and not _tag(key) for key, _ in pairs):
            raise _Refused("a key of the mapping is an object. Use strings, numbers or tuples as keys")
        return {"$map": sorted(pairs, key=lambda pair: _dump_sorted(pair[0])) if self.canonical else pairs}


def _simpler(value: Any) -> Any:
    """One step from a rich value towards plain data."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return msgspec.to_builtins(value)
    if isinstance(value, str):
        return str.__str__(value)
    for plain, kinds in _PLAIN_KINDS:
        if isinstance(value, kinds):
            return plain(value)
    if isinstance(value, msgspec.Struct):
        return _struct_fields(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if models.is_url(value):
        return str(value)
    raise _Refused(
        f"a {type(value).__qualname__} is not data. Use plain values, dataclasses, Pydantic models or msgspec "
        "structs; keep an argument such as a client out of the log with ignore="
    )


_PLAIN_KINDS: tuple[tuple[Callable[[Any], Any], Any], ...] = (
    (list, (tuple, list, deque)),
    (dict, Mapping),
    (bytes, (bytes, bytearray, memoryview)),
    (int, int),
    (float, float),
    (str, (PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)),
)


def _struct_fields(value: msgspec.Struct) -> Any:
    config = value.__struct_config__
    fields: dict[str, Any] = {} if config.tag_field is None else {config.tag_field: config.tag}
    fields.update(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    if config.array_like:
        return list(fields.values())
    return {name: item for name, item in fields.items() if item is not msgspec.UNSET}


_SURROGATES = ("utf-8", "surrogatepass")


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


_TAGS: dict[str, Callable[[Any], Any]] = {
    "$bytes": base64.b64decode,
    "$float": float,
    "$int": lambda text: int(text, 16),
    "$str": lambda text: base64.b64decode(text).decode(*_SURROGATES),
    "$map": lambda pairs: {_hashable(_untag(key)): _untag(item) for key, item in pairs},
}


def _tag(tree: dict[str, Any]) -> str | None:
    return next((key for key in tree if key in _TAGS), None) if len(tree) == 1 else None


def _untag(tree: Any, for_models: bool = False) -> Any:
    if type(tree) is list:
        return [_untag(item, for_models) for item in tree]
    if type(tree) is not dict:
        return tree
    if tag := _tag(tree):
        return _TAGS[tag](tree[tag])
    unset = tree.pop(models.UNSET, ())
    return {key: _untag(item, for_models) for key, item in tree.items() if not (for_models and key in unset)}
