"""Pydantic models to fields and back, for programs that use Pydantic. Surefoot itself never imports it.

A model's own `model_dump` is made for its API: aliases, exclusions and base classes drop or rename what it holds.
"""

import functools
import inspect
import sys
import typing
from typing import Any

UNSET = "$unset"  # beside a model's fields: those that were left at their defaults


def is_model(value: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(value, pydantic.BaseModel)


def is_url(value: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(value, pydantic.AnyUrl)


def is_secret_type(kind: type) -> bool:
    """`SecretStr`, `SecretBytes` and `Secret`."""
    return "pydantic" in sys.modules and any(
        base.__module__ == "pydantic.types" and "Secret" in base.__name__ for base in kind.__mro__
    )


def is_model_type(kind: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def origin(kind: type) -> type:
    """`Page` of `Page[int]`, which Pydantic makes a class of its own."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def is_root(model: Any) -> bool:
    return bool(getattr(model, "__pydantic_root_model__", False))


def not_given(model: Any) -> list[str]:
    """The fields that `exclude_unset` leaves out."""
    return [name for name in type(model).model_fields if name not in model.model_fields_set]


def fields_of(model: Any) -> tuple[Any, list[str]]:
    """What it holds, and the fields to leave out when rebuilding it, so that `exclude_unset` works as before."""
    if is_root(model):
        return model.root, []
    declared, held = type(model).model_fields, vars(model)
    unset = [
        name
        for name, field in declared.items()
        if name not in model.model_fields_set
        and held.get(name, declared) is field.default
        and typing.get_origin(field.annotation) is not typing.Literal  # it may tell a union's members apart
    ]
    return {name: held[name] for name in declared if name in held} | (model.model_extra or {}), unset


def validate(annotation: Any, plain: Any) -> Any:
    """Raises `TypeError` if Pydantic is not loaded, or does not know the annotation."""
    pydantic = sys.modules.get("pydantic")
    if pydantic is None:
        raise TypeError(f"cannot rebuild a {annotation}")
    check = getattr(annotation, "model_validate", None) or pydantic.TypeAdapter(annotation).validate_python
    return check(plain, strict=False, **_by_name(pydantic))


@functools.cache
def _by_name(pydantic: Any) -> dict[str, bool]:
    is_supported = "by_name" in inspect.signature(pydantic.BaseModel.model_validate).parameters  # from 2.11
    return {"by_name": True} if is_supported else {}
