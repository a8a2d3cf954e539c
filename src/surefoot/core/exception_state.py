"""What an exception holds: its arguments and attributes, and the names of those that could not be kept.

The stored form is `[arguments, attributes]`, and then, if there is more to say, an object with `parts` (of HTTP
clients), `shared` (the arguments that are such parts), `lost` (names) and `notes` (from `add_note`).
"""

import contextlib
import enum
import sys
import types
import typing
from typing import Any

import msgspec

from surefoot.core import codec, hints, http_parts, notes
from surefoot.core.codec import Encoded, Form
from surefoot.core.errors import Invalid
from surefoot.core.values import Values

_MAX_BYTES = 64 * 1024
_LOST = "__surefoot_lost__"  # on a rebuilt exception
# Attributes of built-in exceptions that are neither in `args` nor in `vars`.
_BUILT_IN_FIELDS = {OSError: ("errno", "strerror", "filename", "filename2"), ImportError: ("name", "path")}


def capture(error: BaseException, values: Values, *, is_listed: bool) -> msgspec.Raw:
    """Responses are kept only for an exception that will be rebuilt, as they are large."""

    def encoded(value: object, limit: int = _MAX_BYTES) -> Encoded | None:
        try:
            return Encoded(values.encode_whole(value, "an exception", limit, Form.NAMED))
        except Exception:
            return None

    arguments = None if isinstance(error, BaseExceptionGroup) else list(error.args)
    if isinstance(error, OSError) and error.filename is not None:
        arguments = [error.errno, error.strerror, error.filename]
    kept, parts, lost = {}, {}, list(vars(error).get(_LOST, ()))
    for name, value in _attributes(error).items():
        with contextlib.suppress(Exception):
            if is_listed and (part := http_parts.describe(value)):
                parts[name] = encoded(part, 8 * http_parts.MAX_BODY_BYTES)
        if not parts.get(name):
            parts.pop(name, None)
            kept[name] = None if type(value) is NotKept else encoded(value)
    held = {id(vars(error).get(name)): name for name in parts}
    shared = [[index, held[id(each)]] for index, each in enumerate(arguments or ()) if id(each) in held]
    stored_arguments = encoded(arguments and [None if id(each) in held else each for each in arguments])
    room = _MAX_BYTES if not is_listed else 4 * _MAX_BYTES
    for name, data in sorted(kept.items(), key=lambda pair: len(pair[1] or b"")):
        room -= len(data or b"")
        if data is None or room < 0:
            lost.append(name)
    attributes = {name: data for name, data in kept.items() if name not in lost}
    added = [note for note in getattr(error, "__notes__", ()) if isinstance(note, str)]
    more = {"parts": parts, "shared": shared, "lost": sorted(set(lost)), "notes": added and encoded(added)}
    more = {name: item for name, item in more.items() if item}
    state = [stored_arguments, attributes, *([more] if more else [])]
    return msgspec.Raw(codec.encode(state, "an exception", sys.maxsize))


def _attributes(error: BaseException) -> dict[str, Any]:
    held = {name: value for name, value in vars(error).items() if name[:2] != "__"}
    for name in _fields(type(error)):
        if getattr(error, name, None) is not None or (hasattr(error, name) and name not in _built_in(type(error))):
            held[name] = getattr(error, name)
    return held


def _built_in(kind: type) -> list[str]:
    return [name for base, names in _BUILT_IN_FIELDS.items() if issubclass(kind, base) for name in names]


def _fields(kind: type) -> list[str]:
    """The attributes that live outside `vars`."""
    own = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    slots = [name for each in own for name, item in each.items() if isinstance(item, types.MemberDescriptorType)]
    return _built_in(kind) + slots


class State:
    """A stored state, read for an exception of the class `kind`."""

    def __init__(self, raw: msgspec.Raw, kind: type[BaseException], values: Values) -> None:
        self._kind, self._values = kind, values
        data = bytes(raw)
        stored = notes.split(codec.decode(data, noted=codec.has_notes(data)))[0] if data else [None, {}]
        self._more = notes.strip(stored[2]) if len(stored) > 2 else {}
        self._attributes = notes.split(stored[1])[0]
        self._parts: dict[str, Any] = {}
        for name, part in self._more.get("parts", {}).items():
            with contextlib.suppress(Exception):  # it is then reported as lost
                self._parts[name] = http_parts.rebuild(*part)
        self.arguments: Any = stored[0] and [self._value(each) for each in notes.split(stored[0])[0]]
        for index, name in self._more.get("shared", ()) if self.arguments else ():
            self.arguments[index] = self._parts.get(name)

    def _value(self, node: Any) -> Any:
        if type(node) is not notes.Noted:
            return node
        with contextlib.suppress(Invalid):
            return self._values.by_name(node, ())
        try:
            return self._values.by_name(node, self._classes())
        except Invalid as error:
            name = self._kind.__qualname__
            message = f"Part of a {name} comes back as plain data: {error}. Annotate it, in {name} or its __init__."
            self._values.warn_once((self._kind, str(error)), message)
            return notes.strip(node)

    def _classes(self) -> set[type]:
        """Those that the exception's annotations name, and the records and enums that its package has loaded."""
        written: list[Any] = []
        for holder in (self._kind, self._kind.__init__):
            with contextlib.suppress(Exception):
                written += typing.get_type_hints(holder).values()
        package = self._kind.__module__.partition(".")[0]
        modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
        nearby = [each for module in modules for each in list(getattr(module, "__dict__", {}).values())]
        classes = [each for each in nearby if issubclass(type(each), type)]
        own = {each for each in classes if hints.has_fields(each) or issubclass(each, enum.Enum)}
        return own | {kind for hint in written for kind in self._values.hints.reach(hint).classes}

    def restore(self, error: BaseException) -> None:
        attributes = {name: self._value(node) for name, node in self._attributes.items()} | self._parts
        lost = [*self._more.get("lost", ()), *self._more.get("parts", {}).keys() - self._parts.keys()]
        fields = _fields(self._kind)
        for name, value in attributes.items():
            if name in fields:
                object.__setattr__(error, name, value)
            else:
                vars(error)[name] = value
        if "notes" in self._more:
            vars(error)["__notes__"] = self._more["notes"]
        if lost:
            _mark_lost(error, lost)


def _not_kept(kind: type, name: str) -> AttributeError:
    return AttributeError(
        f"This {kind.__qualname__} was rebuilt from Surefoot's log, and its {name!r} was not stored, being too large "
        "or not data. Read it inside the step, or teach the app its type with app.codec."
    )


class NotKept:
    """Stands in for a lost attribute that the class would otherwise answer for, with a default or otherwise."""

    def __init__(self, kind: type, name: str) -> None:
        self._of = (kind, name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name[:1] == "_" else _not_kept(*self._of)

    def __call__(self, *args: object) -> Any:
        raise _not_kept(*self._of)

    __getitem__ = __iter__ = __bool__ = __call__

    def __repr__(self) -> str:
        return f"<{self._of[1]}, which Surefoot did not store>"


def _explain(error: BaseException, name: str) -> Any:
    if name in vars(error).get(_LOST, ()):
        raise _not_kept(type(error), name)
    return object.__getattribute__(error, name)


def _mark_lost(error: BaseException, lost: list[str]) -> None:
    """Make reading a lost attribute say why it fails.

    That takes a `__getattr__` on the class, since a subclass would break `type(error) is`. For other instances it
    changes nothing.
    """
    kind: Any = type(error)
    vars(error)[_LOST] = lost
    if not hasattr(kind, "__getattr__"):
        with contextlib.suppress(TypeError):  # a built-in class
            kind.__getattr__ = _explain
    is_explained = getattr(kind, "__getattr__", None) is _explain
    for name in lost:
        if not is_explained or hasattr(kind, name):
            vars(error)[name] = NotKept(kind, name)
    if "file" in lost and kind.__module__ == "urllib.error":  # which passes on `read` and the like to that
        vars(error)["file"] = NotKept(kind, "body")
