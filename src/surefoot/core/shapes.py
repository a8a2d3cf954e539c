"""Rebuilds rich values from plain data. The type always comes from the program's annotations, never from the store."""

import sys
import types
import typing
from collections import abc
from pathlib import PurePath
from typing import Any

import msgspec

from surefoot.core import codec
from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten

_SEQUENCES = {list: list, abc.Sequence: list, abc.Iterable: list, abc.Collection: list, set: set, frozenset: frozenset}
_JSON_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def revive(data: bytes | msgspec.Raw, annotation: Any) -> Any:
    """Decode stored bytes as `annotation`, or raise `Invalid` naming the type and the field."""
    return shape(codec.decode(data), annotation)


def revive_result(data: bytes | msgspec.Raw, annotation: Any) -> Any:
    """As `revive`, but None fits any annotation: a person may settle an effect without knowing its result."""
    plain = codec.decode(data)
    return None if plain is None else shape(plain, annotation)


def shape(plain: Any, annotation: Any) -> Any:
    if annotation is Any or type(plain) is annotation:
        return plain
    try:
        return _convert(plain, annotation)
    except Exception as error:  # validators and __post_init__ are the user's code, and may raise anything
        raise Invalid(f"the value does not fit {type_name(annotation)}: {shorten(str(error), 400)}") from None


def type_name(annotation: Any) -> str:
    return annotation.__qualname__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")


def json_kinds(annotation: Any) -> list[str]:
    """The kinds of JSON value that could fit, so that a process without the code can refuse the rest. Empty: any."""
    if _is_union(annotation):
        members = [json_kinds(member) for member in typing.get_args(annotation)]
        return sorted({kind for kinds in members for kind in kinds}) if all(members) else []
    base = typing.get_origin(annotation) or annotation
    if base is float:
        return ["integer", "number"]
    if base is dict:
        return ["object"]
    return [_JSON_KINDS[base]] if isinstance(base, type) and base in _JSON_KINDS else []


def check_kind(data: bytes | msgspec.Raw, kinds: list[str], what: str) -> None:
    found = _JSON_KINDS.get(type(codec.decode(data)), "object")
    if kinds and found not in kinds:
        raise Invalid(f"{what} must be a JSON {' or '.join(kinds)}, but {codec.preview(data, 60)} is a JSON {found}.")


def _is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, types.UnionType)


def _convert(plain: Any, annotation: Any) -> Any:
    try:
        return msgspec.convert(plain, annotation, builtin_types=(bytes, bytearray), dec_hook=_custom)
    except TypeError:
        return _convert_parts(plain, annotation)


def _convert_parts(plain: Any, annotation: Any) -> Any:
    """Handle annotations that msgspec refuses whole, such as a union of two dataclasses."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _convert(plain, parts[0])
    if _is_union(annotation):
        return _only_fitting_member(plain, parts)
    if origin in _SEQUENCES and isinstance(plain, list):
        return _SEQUENCES[origin](_convert(item, parts[0]) for item in plain)
    if origin is tuple and isinstance(plain, list):
        kinds = [parts[0]] * len(plain) if parts[-1] is ... else parts
        return tuple(_convert(item, kind) for item, kind in zip(plain, kinds, strict=True))
    if origin in (dict, abc.Mapping) and isinstance(plain, dict):
        return {_convert(key, parts[0]): _convert(item, parts[1]) for key, item in plain.items()}
    if hasattr(annotation, "__dataclass_fields__") and isinstance(plain, dict):
        hints = typing.get_type_hints(annotation)
        return annotation(**{name: _convert(item, hints[name]) for name, item in plain.items() if name in hints})
    raise ValueError(f"expected {type_name(annotation)}, found {type(plain).__name__}")


def _only_fitting_member(plain: Any, members: tuple[Any, ...]) -> Any:
    if type(plain) in members and not isinstance(plain, dict):
        return plain
    fits, problems = [], []
    for member in members:
        try:
            fits.append(_convert(plain, member))
        except (ValueError, TypeError, msgspec.ValidationError) as error:
            problems.append(str(error))
    if len(fits) > 1:
        stored = codec.encode(plain, "a value", sys.maxsize, canonical=True)
        exact = [fit for fit in fits if codec.encode(fit, "a value", sys.maxsize, canonical=True) == stored]
        if len({type(fit) for fit in exact}) != 1:
            raise ValueError("more than one member of the union fits. Tell them apart with a Literal field")
        return exact[0]
    if not fits:
        raise ValueError("; ".join(problems))
    return fits[0]


def _custom(kind: Any, plain: Any) -> Any:
    if hasattr(kind, "model_validate"):
        return kind.model_validate(plain, strict=False)
    if isinstance(kind, type) and issubclass(kind, PurePath) and isinstance(plain, str):
        return kind(plain)
    return plain
