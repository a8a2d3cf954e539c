"""Values to JSON bytes and back, without pickle.

What JSON cannot hold exactly becomes a one-key object: `$bytes`, `$float` (NaN, infinities), `$int` (beyond 64 bits),
`$str` (lone surrogates) and `$map` (keys that are not plain strings, or that start with `$` and so could pass for a
tag). Classes are stored as their fields, and some forms add `notes`. `shapes` and `rebuild` make objects of them again.
"""

import base64
import contextlib
import dataclasses
import enum
import functools
import math
import re
from collections import deque
from collections.abc import Callable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from surefoot.core import models, notes, records, sdk, standard
from surefoot.core.errors import Invalid
from surefoot.core.limits import MAX_DEPTH, MAX_VALUE_BYTES, shorten
from surefoot.core.notes import VALUE, WITH, Noted

NULL = b"null"
DOLLAR = ord("$")  # data without one has no tags or notes, and is its plain JSON
ABSENT = msgspec.Raw()  # no value. A struct omits a field only if it holds this very object
_dump = msgspec.json.Encoder().encode
_dump_sorted = msgspec.json.Encoder(order="sorted").encode
_load = msgspec.json.Decoder().decode
_WITH = f'"{WITH}"'.encode()
_NOTES_KEY = rb'"\$with"(?<!\\"\$with")\s*:'  # as a key, and not as the end of one
_WORTH_REMEMBERING = 256  # bytes
_MAX_DEFAULT_BYTES = 1024 * 1024
_CONTAINERS = frozenset((dict, list))
# Lists that share their items can stand for billions. So the quick check stops at about the largest value that can be
# stored, counting a usual number of bytes for each item, and leaves the rest to a `_Walk`, which sees each part once.
_ROOM_TO_LOOK, _ROOM_FOR_AN_ITEM = MAX_VALUE_BYTES, 8
_EXACT = (str, int, bool, type(None))  # equal values of one of these are stored alike


class Form(enum.Enum):
    PLAIN = enum.auto()  # the data alone
    NOTED = enum.auto()  # with notes where the data alone would lose something
    NAMED = enum.auto()  # and with the class of everything that is not plain data
    CANONICAL_1 = enum.auto()  # for fingerprints under rules 1: the order of a dict's keys makes no difference
    CANONICAL_2 = enum.auto()  # and under rules 2: nor does a field at its default


class Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


Codecs = Mapping[type, Codec]
NO_CODECS: Codecs = {}


class Encoded(bytes):
    """A part of a value that is in its stored form already."""


def codec_for(kind: Any, codecs: Codecs) -> Codec | None:
    return next((codecs[base] for base in getattr(kind, "__mro__", ()) if base in codecs), None) if codecs else None


class _Refused(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[str] = []


def encode(value: object, what: str, limit: int = MAX_VALUE_BYTES, *, canonical: bool = False) -> bytes:
    """The plain stored form of a value. In the `canonical` form the order of a dict's keys makes no difference."""
    return write(value, what, limit, Form.CANONICAL_1 if canonical else Form.PLAIN)[0]


def write(value: object, what: str, limit: int, form: Form, codecs: Codecs = NO_CODECS) -> tuple[bytes, set[type]]:
    """The value in that form, and the classes in it that are not plain data."""
    classes: set[type] = set()
    is_canonical = form is Form.CANONICAL_2 or form is Form.CANONICAL_1
    if data := encode_if_json(value, limit, is_canonical):
        return data, classes
    try:
        tree = _Walk(limit, form, codecs, classes).plain(value, 0)
    except _Refused as refused:
        place = f" at {shorten(''.join(reversed(refused.path)), 80)}" if refused.path else ""
        raise Invalid(f"Cannot store {what}{place}: {refused.reason}.") from None
    except RecursionError:
        raise Invalid(f"Cannot store {what}: {_TOO_DEEP}.") from None
    data = _dump_sorted(tree) if is_canonical else _dump(tree)
    if len(data) > limit:
        raise Invalid(f"Cannot store {what}: {_too_large(limit)}.")
    return data, classes


def encode_if_json(value: Any, limit: int, canonical: bool = False) -> bytes | None:
    """The short way for the commonest values, which come back as they are and have one form under all rules."""
    is_ascii = type(value) is str and len(value) <= limit and value.isascii()
    try:
        if not is_ascii and _room_after(value if type(value) in _CONTAINERS else (value,), _ROOM_TO_LOOK) < 0:
            return None
    except RecursionError:
        return None
    data = _dump_sorted(value) if canonical else _dump(value)
    return data if len(data) <= limit else None


def encode_if_flat(named: dict[str, Any], limit: int, canonical: bool = False) -> bytes | None:
    """The same, if none of the values can be changed either."""
    return encode_if_json(named, limit, canonical) if _CONTAINERS.isdisjoint(map(type, named.values())) else None


def _room_after(value: Any, room: int, depth: int = 0) -> int:
    """Negative unless JSON holds this dict or list exactly, as it does most conversations. Quicker than a `_Walk`."""
    room -= _ROOM_FOR_AN_ITEM * len(value)
    if room < 0 or depth >= MAX_DEPTH:
        return -1
    if type(value) is dict:
        for key in value:
            if type(key) is not str or not (key.isidentifier() or (key.isascii() and "$" not in key)):
                return -1
        value = value.values()
    for item in value:
        kind = type(item)
        if kind is str:
            room -= len(item)
            if not (item.isascii() or (room >= 0 and _is_utf8(item))):
                return -1
        elif kind is dict or kind is list:
            if (room := _room_after(item, room, depth + 1)) < 0:
                return -1
        elif kind is int:
            if item.bit_length() > 63:
                return -1
        elif not (item is None or kind is bool or (kind is float and math.isfinite(item))):
            return -1
    return room


def decode(data: bytes | msgspec.Raw, *, for_models: bool = False, noted: bool = False) -> Any:
    """Stored bytes as plain data: None, bool, int, float, str, bytes, list and dict.

    `for_models` leaves out the fields that a Pydantic model had not set. With `noted`, data that has notes is wrapped
    in `Noted`, and so is each container around it.
    """
    data = bytes(data)
    try:
        tree = _load(data)
        if DOLLAR not in data or b'"$' not in data:
            return tree
        return _untag_noted(tree, for_models) if noted else _untag(tree, for_models)
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError, msgspec.DecodeError) as error:
        raise Invalid(f"the stored value is malformed ({shorten(str(error), 100)})") from None


def refuse_if_rounded(typed: bytes | msgspec.Raw) -> None:
    """For JSON that a person typed, where a number with more digits than a float has may be meant for a `Decimal`."""

    def check(text: str) -> None:
        if Decimal(text) not in (Decimal(repr(number := float(text))), Decimal(f"{number:.17g}")):
            rounded.append(f"The number {shorten(text, 60)} would become {number!r}. Round it, or put it in quotes.")

    rounded: list[str] = []
    msgspec.json.Decoder(float_hook=check).decode(typed)
    if rounded:
        raise Invalid(rounded[0])


def has_notes(data: bytes) -> bool:
    return DOLLAR in data and re.search(_NOTES_KEY, data) is not None


def with_notes(data: bytes) -> bytes:
    """Mark a value as one that has notes, so that it is read as written even if it needs none."""
    return data if has_notes(data) else _dump({VALUE: msgspec.Raw(data), WITH: {}})


def without_notes(data: bytes | msgspec.Raw) -> bytes:
    """A stored value as people and other programs are shown it."""
    data = bytes(data)
    return _dump(_drop_notes(_load(data))) if _WITH in data else data


def preview(data: bytes | msgspec.Raw, length: int = 200) -> str:
    """The start of a stored value, for people to read."""
    if type(data) is bytes and len(data) <= length and DOLLAR not in data:  # short, and has no notes
        return data.decode()
    start = bytes(memoryview(data)[: length * 4])
    if _WITH in start or b'{"$value":' in start:
        start = without_notes(data)[: length * 4]
    return shorten(start.decode("utf-8", "ignore"), length)


_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it"


def _too_large(limit: int) -> str:
    return f"it is over the limit of {limit:,} bytes. Store a reference to it, or raise App(max_value_bytes=)"


class _Walk:
    """One pass over a value. It counts bytes as it goes, so that a huge value is refused early."""

    __slots__ = ("canonical", "classes", "codecs", "form", "in_sdk", "limit", "owner", "room", "seen")

    def __init__(self, limit: int, form: Form, codecs: Codecs, classes: set[type], owner: object = None) -> None:
        """With an `owner`, the value is a private attribute of that record."""
        self.limit = self.room = limit
        self.form, self.codecs, self.classes, self.owner = form, codecs, classes, owner
        self.canonical = form is Form.CANONICAL_2 or form is Form.CANONICAL_1
        self.in_sdk = False  # inside a client's model, which the client rebuilds whole
        # A large part that occurs again is not walked again: a list of lists that share their items grows
        # exponentially. Each entry holds its value, so that the id is not reused.
        self.seen: dict[tuple[int, int, bool], tuple[Any, int, object]] = {}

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
        room, was_in_sdk = self.room, self.in_sdk
        if self.seen and (seen := self.seen.get((id(value), depth, was_in_sdk))):
            self.room -= seen[1]
            if self.room < 0:
                raise _Refused(_too_large(self.limit))
            return seen[0]
        if kind is dict or kind is list:
            if depth >= MAX_DEPTH:
                raise _Refused(_TOO_DEEP)
            tree: Any = self._mapping(value, depth + 1) if kind is dict else self._sequence(value, depth + 1)
        elif kind is Encoded:
            return msgspec.Raw(bytes(value))
        else:
            self.classes.add(kind)
            simpler, unset, noted = self._simplify(value)
            tree = self.plain(simpler, depth)
            self.in_sdk = was_in_sdk
            if isinstance(value, Set) and not codec_for(kind, self.codecs):
                tree = sorted(tree, key=_dump_sorted)
            if unset and "$map" not in tree:
                tree = tree | {models.UNSET: unset}
            if noted:
                tree = _add_notes(tree, noted)
        if room - self.room > _WORTH_REMEMBERING:
            self.seen[id(value), depth, was_in_sdk] = (tree, room - self.room, value)
        return tree

    def _simplify(self, value: Any) -> tuple[Any, list[str], dict[str, Any]]:
        """One step from a rich value towards plain data, with a model's unset fields and the notes."""
        if value is self.owner:
            raise _Refused(_TOO_DEEP)
        kind, unset = type(value), list[str]()
        takes_notes = not self.in_sdk and self.form in (Form.NOTED, Form.NAMED)
        noted: dict[str, Any] = {"class": notes.class_name(kind)} if takes_notes and self.form is Form.NAMED else {}
        if codec := codec_for(kind, self.codecs):
            try:
                return codec.encode(value), unset, noted
            except Exception as error:
                raise _Refused(f"the codec of {kind.__qualname__} raised {shorten(repr(error))}") from None
        if not models.is_model(value):
            simpler = _simpler(value)
            if self.form is Form.CANONICAL_2:
                simpler = self._without_defaults(value, simpler)
        elif self.form not in (Form.PLAIN, Form.CANONICAL_1) and sdk.is_model(kind):
            self.in_sdk = True
            if self.canonical:
                return sdk.received(value), unset, noted
            simpler, unset = models.fields_of(value)[0], models.not_given(value)
            noted |= {"class": notes.class_name(kind)} if takes_notes else {}
        else:
            simpler, unset = models.fields_of(value)
            if self.canonical and not models.is_root(value):  # so that a new field with a default breaks no run
                if self.form is Form.CANONICAL_2:
                    unset += [name for name in models.not_given(value) if self._is_default(kind, name, simpler)]
                return {name: item for name, item in simpler.items() if name not in unset}, [], noted
            if takes_notes and (others := [name for name in models.not_given(value) if name not in unset]):
                noted |= {"unset": others}
        if takes_notes:
            noted |= self._private(value) if records.is_record(value) else notes.of(value)
        return simpler, unset, noted

    def _private(self, record: Any) -> dict[str, Any]:
        kept = {}
        for name, item in records.private(record).items() if self.owner is None else ():
            walk = _Walk(self.room, Form.NAMED, self.codecs, self.classes, record)
            try:
                kept[name] = walk.plain(item, 0)
            except _Refused:
                continue  # a client or a lock, perhaps. `changes` reports it if it is missed
            self.room = walk.room
        return {"private": kept} if kept else {}

    def _without_defaults(self, value: Any, simpler: Any) -> Any:
        kind: Any = type(value)
        if isinstance(value, enum.Enum) or not (records.is_record(value) or hasattr(kind, "_field_defaults")):
            return simpler
        if type(simpler) is dict:
            return {name: item for name, item in simpler.items() if not self._is_default(kind, name, simpler)}
        if type(simpler) is not list:
            return simpler
        for name in reversed(kind._fields if isinstance(value, tuple) else kind.__struct_encode_fields__):
            if not self._is_default(kind, name, {name: simpler[-1]}):
                break
            simpler.pop()
        return simpler

    def _is_default(self, kind: type, name: str, fields: dict[str, Any]) -> bool:
        known = _defaults(kind)
        if name not in known or name not in fields:
            return False
        if fields[name] is known[name]:
            return True
        if type(fields[name]) in _EXACT and type(known[name]) in _EXACT:
            return type(fields[name]) is type(known[name]) and fields[name] == known[name]
        if known[name] is records.Empty:
            return canonical_or_none(fields[name], self.form, self.codecs, 2) in (b"[]", b"{}")
        default = canonical_or_none(known[name], self.form, self.codecs)
        return default is not None and canonical_or_none(fields[name], self.form, self.codecs, len(default)) == default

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
        if any(_is_object(key.get(VALUE, key)) for key, _ in pairs if type(key) is dict):
            raise _Refused("a key of the mapping is an object. Use strings, numbers or tuples as keys")
        return {"$map": sorted(pairs, key=lambda pair: _dump_sorted(pair[0])) if self.canonical else pairs}


_defaults = functools.lru_cache(maxsize=1024)(records.defaults)


def canonical_or_none(value: object, form: Form, codecs: Codecs, limit: int = _MAX_DEFAULT_BYTES) -> bytes | None:
    try:
        return write(value, "a default", limit, form, codecs)[0]
    except Invalid:
        return None


def _is_object(tree: Any) -> bool:
    return type(tree) is dict and not _tag(tree)


def _add_notes(tree: Any, noted: dict[str, Any]) -> dict[str, Any]:
    return tree | {WITH: noted} if _is_object(tree) and WITH not in tree else {VALUE: tree, WITH: noted}


def _simpler(value: Any) -> Any:
    if isinstance(value, Set):
        return list(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        with contextlib.suppress(TypeError):  # a subclass
            return msgspec.to_builtins(value)
    if isinstance(value, str):
        return str.__str__(value)
    for plain, kinds in _PLAIN_KINDS:
        if isinstance(value, kinds):
            return plain(value)
    if standard.is_path(type(value)) or standard.is_ip_address(type(value)):
        return str(value)
    if isinstance(value, msgspec.Struct):
        return _struct_fields(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if models.is_url(value):
        return str(value)
    name = type(value).__qualname__
    if models.is_secret_type(type(value)):
        raise _Refused(f"a {name} is not data. Pass it as an argument of its own, which is then stored nowhere")
    raise _Refused(
        f"a {name} is not data. Use plain values, dataclasses, Pydantic models or msgspec structs, or teach the app "
        f"the type with app.codec({name}, encode=, decode=). Keep an argument such as a client out with ignore="
    )


_PLAIN_KINDS: tuple[tuple[Callable[[Any], Any], Any], ...] = (
    (list, (tuple, list, deque)),
    (dict, Mapping),
    (bytes, (bytes, bytearray, memoryview)),
    (int, int),
    (float, float),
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


_TAGS: dict[str, Callable[[Any], Any]] = {
    "$bytes": base64.b64decode,
    "$float": float,
    "$int": lambda text: int(text, 16),
    "$str": lambda text: base64.b64decode(text).decode(*_SURROGATES),
    "$map": lambda pairs: {notes.hashable(_untag(key)): _untag(item) for key, item in pairs},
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
    if tree.pop(WITH, None) is not None and VALUE in tree:
        return _untag(tree[VALUE], for_models)
    unset = tree.pop(models.UNSET, ())
    return {key: _untag(item, for_models) for key, item in tree.items() if not (for_models and key in unset)}


def _untag_noted(tree: Any, for_models: bool) -> Any:
    if type(tree) is list:
        items = [_untag_noted(item, for_models) for item in tree]
        return Noted(items, {}) if any(type(item) is Noted for item in items) else items
    if type(tree) is not dict:
        return tree
    noted = None
    if (tag := _tag(tree)) == "$map":
        pairs = ((_untag_noted(key, False), _untag_noted(item, for_models)) for key, item in tree[tag])
        fields = {notes.hashable(key): item for key, item in pairs}
    elif tag:
        return _TAGS[tag](tree[tag])
    else:
        if WITH in tree:
            noted = {name: _untag_noted(item, False) for name, item in dict(tree.pop(WITH)).items()}
            if VALUE in tree:
                value, inner = notes.split(_untag_noted(tree[VALUE], for_models))
                # An enum's or a root model's value may have notes of its own.
                return Noted(value, noted | {"inner": inner} if inner else noted)
        unset = tree.pop(models.UNSET, ())
        if unset and not for_models:
            noted = (noted or {}) | {"defaults": unset}
        fields = {
            key: _untag_noted(item, for_models) for key, item in tree.items() if not (for_models and key in unset)
        }
    if noted is None and not any(type(key) is Noted or type(item) is Noted for key, item in fields.items()):
        return fields
    return Noted(fields, noted or {})


def _drop_notes(tree: Any) -> Any:
    if type(tree) is list:
        return [_drop_notes(item) for item in tree]
    if type(tree) is not dict:
        return tree
    if WITH in tree and VALUE in tree:
        return _drop_notes(tree[VALUE])
    return {key: _drop_notes(item) for key, item in tree.items() if key != WITH}
