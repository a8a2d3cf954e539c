"""Rebuilds rich values from plain data. The type comes from the program's annotations, never from the store.

Unfinished runs hold fingerprints of what this returned, so for data that it can read, its answer must never change.
New behaviour goes in `rebuild`.
"""

import collections
import enum
import sys
import types
import typing
from collections import abc
from typing import Any

import msgspec

from surefoot.core import codec, models, standard
from surefoot.core.errors import Invalid
from surefoot.core.hints import PLAIN
from surefoot.core.limits import shorten

_SEQUENCES = {list: list, abc.Sequence: list, abc.Iterable: list, abc.Collection: list, set: set, frozenset: frozenset}
_MODEL_FREE = (*PLAIN, Any, object, tuple)
AMBIGUOUS = "more than one member of the union fits. Tell them apart with a Literal field"
_JSON_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def may_hold_models(annotation: Any) -> bool:
    if annotation in _MODEL_FREE:
        return False
    parts = typing.get_args(annotation)
    return not parts or any(map(may_hold_models, parts))


def shape(plain: Any, annotation: Any) -> Any:
    if annotation is Any or type(plain) is annotation:
        return plain
    try:
        return convert(plain, annotation)
    except Exception as error:  # validators and __post_init__ are the user's code, and may raise anything
        raise misfit(annotation, error) from None


def misfit(annotation: Any, error: Exception) -> Invalid:
    return Invalid(f"the value does not fit {shorten(type_name(annotation))}: {shorten(str(error), 400)}")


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


def convert(plain: Any, annotation: Any) -> Any:
    """Raises whatever the conversion or the program's validators do."""
    if getattr(annotation, "__module__", "") == "pydantic.types":  # nothing is an instance of AwareDatetime
        return models.validate(annotation, plain)
    try:
        return msgspec.convert(plain, annotation, builtin_types=(bytes, bytearray), dec_hook=_custom)
    except TypeError:
        return _convert_parts(plain, annotation)


def _convert_parts(plain: Any, annotation: Any) -> Any:
    """Handle annotations that msgspec refuses whole, such as a union of two dataclasses."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if type(annotation).__name__ == "TypeAliasType":
        return convert(plain, annotation.__value__)
    if isinstance(annotation, enum.EnumType):
        return annotation(tuple(plain) if isinstance(plain, list) else plain)
    if origin is typing.Annotated:
        return convert(plain, parts[0])
    if _is_union(annotation):
        return _only_fitting_member(plain, parts)
    if origin in _SEQUENCES and isinstance(plain, list):
        return _SEQUENCES[origin](convert(item, parts[0]) for item in plain)
    if origin is tuple and isinstance(plain, list):
        kinds = [parts[0]] * len(plain) if parts[-1] is ... else parts
        return tuple(convert(item, kind) for item, kind in zip(plain, kinds, strict=True))
    if origin in (dict, abc.Mapping) and isinstance(plain, dict):
        return {convert(key, parts[0]): convert(item, parts[1]) for key, item in plain.items()}
    if hasattr(annotation, "__dataclass_fields__") and isinstance(plain, dict):
        hints = typing.get_type_hints(annotation)
        return annotation(**{name: convert(item, hints[name]) for name, item in plain.items() if name in hints})
    if typing.is_typeddict(annotation) and isinstance(plain, dict):
        hints = typing.get_type_hints(annotation)
        return {name: convert(item, hints.get(name, Any)) for name, item in plain.items()}
    return models.validate(annotation, plain)


def _only_fitting_member(plain: Any, members: tuple[Any, ...]) -> Any:
    if type(plain) in members and not isinstance(plain, dict):
        return plain
    fits, problems = [], []
    for member in members:
        try:
            fits.append(convert(plain, member))
        except (ValueError, TypeError, msgspec.ValidationError) as error:
            problems.append(str(error))
    if len(fits) > 1:
        stored = codec.encode(plain, "a value", sys.maxsize, canonical=True)
        exact = [fit for fit in fits if codec.encode(fit, "a value", sys.maxsize, canonical=True) == stored]
        if len({type(fit) for fit in exact}) != 1:
            raise ValueError(AMBIGUOUS)
        return exact[0]
    if not fits:
        raise ValueError("; ".join(problems))
    return fits[0]


def _custom(kind: Any, plain: Any) -> Any:
    """For classes that msgspec does not know. It refuses whatever comes back that is not an instance."""
    base, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if hasattr(kind, "model_validate"):
        return models.validate(kind, plain)
    if base is collections.deque:
        return base(convert(plain, list[parts[0]] if parts else list))  # type: ignore[valid-type]
    if base in (collections.OrderedDict, collections.Counter):
        return base(convert(plain, dict[parts[0], (*parts, int)[1]] if parts else dict))  # type: ignore[valid-type, misc]
    if not isinstance(base, type) or base is object:
        return plain
    if isinstance(plain, str) and (standard.is_path(base) or base.__module__ == "ipaddress"):
        return base(plain)
    return models.validate(kind, plain) if base.__module__.startswith("pydantic") else plain
