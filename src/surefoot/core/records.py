"""Dataclasses, msgspec structs, Pydantic models and named tuples: what they hold, and what their defaults are."""

import dataclasses
import functools
import re
import types
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from surefoot.core import models

_ONE_LITERAL = re.compile(r"(\w+\.)?Literal\[[^,]*\]")


class Empty:
    """The default of a field whose factory must not be called, since it may count, or read the clock."""


def is_record(value: object) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, msgspec.Struct) or models.is_model(value)


def fields(record: Any) -> dict[str, Any]:
    """Its values, by attribute name."""
    if isinstance(record, msgspec.Struct):
        return msgspec.structs.asdict(record)
    if models.is_model(record):
        return {"root": record.root} if models.is_root(record) else models.fields_of(record)[0]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def private(record: Any) -> dict[str, Any]:
    """Its attributes that are not fields. A cached property is left out, as it can be computed again."""
    kind, held = type(record), getattr(record, "__dict__", {})
    if models.is_model(record):
        declared, found = kind.model_fields, dict(record.__pydantic_private__ or ())
    else:
        declared, found = getattr(kind, "__dataclass_fields__", ()), {}
    for name, item in held.items():
        if name not in declared and name[:2] != "__":
            is_cached = isinstance(getattr(kind, name, None), functools.cached_property)
            found |= {} if is_cached else {name: item}
    return found


def assign(record: Any, name: str, value: object) -> None:
    """Set a field or a private attribute, past validators and `frozen`."""
    if isinstance(record, msgspec.Struct) and name in record.__struct_fields__:
        msgspec.structs.force_setattr(record, name, value)
    elif isinstance(record, msgspec.Struct):
        vars(record)[name] = value
    elif not models.is_model(record):
        object.__setattr__(record, name, value)
    elif name in record.__private_attributes__:
        record.__pydantic_private__[name] = value
    elif name in (record.model_extra or ()) and name not in type(record).model_fields:
        record.model_extra[name] = value
    else:
        vars(record)[name] = value


def defaults(kind: Any) -> dict[str, Any]:
    """The default of each field that has one, by its stored name. A tag has none: it tells classes apart."""
    found: dict[str, tuple[Any, Any]]
    if issubclass(kind, tuple):
        return dict(kind._field_defaults)
    if issubclass(kind, msgspec.Struct):
        pairs = zip(reversed(kind.__struct_encode_fields__), reversed(kind.__struct_defaults__), strict=False)
        found = {name: (each, getattr(each, "factory", None)) for name, each in pairs if each is not msgspec.NODEFAULT}
    elif models.is_model_type(kind):
        found = {
            name: (field.default, field.default_factory)
            for name, field in kind.model_fields.items()
            if not field.is_required() and not _is_tag(field.annotation)
        }
    else:
        found = {
            field.name: (field.default, None if field.default_factory is dataclasses.MISSING else field.default_factory)
            for field in dataclasses.fields(kind)
            if not field.default is field.default_factory is dataclasses.MISSING and not _is_tag(field.type)
        }
    return {name: default if factory is None else _made_by(factory) for name, (default, factory) in found.items()}


def _is_tag(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return bool(_ONE_LITERAL.fullmatch(annotation))
    return typing.get_origin(annotation) is typing.Literal and len(typing.get_args(annotation)) == 1


def _made_by(factory: Callable[..., Any]) -> Any:
    if isinstance(factory, types.FunctionType):
        code = factory.__code__
        is_constant = not (code.co_names or code.co_freevars or code.co_argcount)  # such as `lambda: ["en"]`
    else:
        is_constant = isinstance(factory, type) and factory.__module__ in ("builtins", "collections", "decimal")
    return factory() if is_constant else Empty
