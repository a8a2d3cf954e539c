"""Reads annotations: their parts, the fields of the classes they name, and whether their values can be stored."""

import collections
import contextlib
import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections import abc
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from surefoot.core import models, sdk, standard
from surefoot.core.codec import Codecs, codec_for

PLAIN = (str, int, float, bool, bytes, dict, list, type(None))
SCALARS = (str, int, float, bytes)
SEQUENCES: dict[Any, type] = {
    **{kind: kind for kind in (list, tuple, set, frozenset, collections.deque)},
    **dict.fromkeys((abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
}
MAPPINGS: dict[Any, type] = {
    **{kind: kind for kind in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)},
    **dict.fromkeys((abc.Mapping, abc.MutableMapping), dict),
}
_QUALIFIERS = ("Annotated", "Required", "NotRequired", "ReadOnly", "Final")
_MAX_CACHED = 4096


def signature(fn: Callable[..., Any]) -> inspect.Signature:
    """From Python 3.14, reading a signature evaluates its annotations, which may name what does not exist yet."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(fn)


def unwrap(annotation: Any) -> Any:
    """The type beneath aliases and qualifiers."""
    while type(annotation) is not type:
        origin = typing.get_origin(annotation)
        if (getattr(origin, "_name", None) or getattr(origin, "__name__", None)) in _QUALIFIERS:
            annotation = typing.get_args(annotation)[0]
        elif type(origin).__name__ == "TypeAliasType":
            annotation = _substitute(origin.__value__, origin.__type_params__, typing.get_args(annotation))
        elif type(annotation).__name__ == "TypeAliasType":
            annotation = annotation.__value__
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        elif isinstance(annotation, typing.TypeVar):
            annotation = annotation.__bound__ or Any
        elif annotation is None:
            return type(None)
        else:
            return Any if isinstance(annotation, str | typing.ForwardRef) else annotation
    return Any if annotation is object else annotation


def class_of(annotation: Any) -> Any:
    annotation = unwrap(annotation)
    return typing.get_origin(annotation) or annotation


def members(annotation: Any) -> list[Any]:
    """Of a union, with the unions in it spread. Anything else is its own one member."""
    if class_of(annotation) not in (typing.Union, types.UnionType):
        return [annotation]
    return [member for part in typing.get_args(unwrap(annotation)) for member in members(part)]


def is_typed_dict(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, dict) and hasattr(kind, "__required_keys__")


def has_fields(kind: Any) -> bool:
    if not isinstance(kind, type) or issubclass(kind, enum.Enum):
        return False
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct) or models.is_model_type(kind)
    return is_record or is_named_tuple or is_typed_dict(kind)


def family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield from family(child)


def _substitute(annotation: Any, variables: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
    given = dict(zip(variables, arguments, strict=False))
    if isinstance(annotation, typing.TypeVar):
        return given.get(annotation, annotation)
    wanted = () if isinstance(annotation, type) else getattr(annotation, "__parameters__", ())
    return annotation[tuple(given.get(each, each) for each in wanted)] if wanted and given else annotation


class Reach(msgspec.Struct):
    """What an annotation leads to, through its parts and its classes' fields."""

    classes: set[type] = set()
    has_any: bool = False
    has_codec: bool = False
    needs_parts: bool = False  # `shapes` cannot rebuild it whole
    has_dict_union: bool = False  # `shapes` would have to guess among several TypedDicts
    unstorable: str = ""  # why no value of it can be stored
    doubtful: str = ""  # why some values cannot


class Hints:
    """An app's knowledge of annotations, which depends on its codecs."""

    def __init__(self, codecs: Codecs) -> None:
        self.codecs = codecs
        self._scopes: dict[type, dict[str, Any]] = {}
        self._needs_scope: set[type] = set()
        # By id, since an annotation need not be hashable. Each entry holds its annotation.
        self._reaches: dict[int, tuple[Any, Reach]] = {}
        self._fields: dict[int, tuple[Any, dict[str, Any]]] = {}

    def forget(self) -> None:
        self._reaches, self._fields = {}, {}

    def add_scope(self, names: dict[str, Any]) -> None:
        """A function's local names, which the string annotations of its local classes may use."""
        for kind in names.values():
            if has_fields(kind) and "<locals>" in kind.__qualname__:
                self._scopes[kind] = names

    def fields(self, annotation: Any) -> dict[str, Any]:
        """The annotation of each field of a class. Raises `NameError` if one cannot be resolved."""
        if (cached := self._fields.get(id(annotation))) is None:
            kind = class_of(annotation)
            if models.is_model_type(kind):
                found = {name: field.annotation for name, field in kind.model_fields.items()}
            else:
                variables, arguments = getattr(kind, "__parameters__", ()), typing.get_args(unwrap(annotation))
                written = self.declared(kind).items()
                found = {name: _substitute(hint, variables, arguments) for name, hint in written if _is_field(hint)}
            cached = self._fields[id(annotation)] = (annotation, found)
        return cached[1]

    def declared(self, kind: type) -> dict[str, Any]:
        try:
            return typing.get_type_hints(kind, include_extras=True)
        except NameError:
            self._needs_scope.add(kind)
            names = {kind.__name__: kind} | self._scopes.get(kind, {})
            return typing.get_type_hints(kind, localns=names, include_extras=True)

    def reach(self, annotation: Any) -> Reach:
        if (cached := self._reaches.get(id(annotation))) is None:
            if len(self._reaches) > _MAX_CACHED:
                self.forget()
            reach = Reach()
            reach.unstorable = self._visit(annotation, reach, {}, False)
            cached = self._reaches[id(annotation)] = (annotation, reach)
        return cached[1]

    def _visit(self, annotation: Any, reach: Reach, seen: dict[str, str], in_model: bool) -> str:
        """Fills in `reach`, and returns why the annotation cannot be stored, if so."""
        if type(class_of(annotation)) is not type or has_fields(class_of(annotation)):  # it may lead back to itself
            parts = typing.get_args(annotation)
            key = f"{id(typing.get_origin(annotation) or annotation)} {parts} {list(map(id, parts))}"
            if key not in seen:
                seen[key] = ""
                seen[key] = self._visit_once(annotation, reach, seen, in_model)
            return seen[key]
        return self._visit_once(annotation, reach, seen, in_model)

    def _visit_once(self, annotation: Any, reach: Reach, seen: dict[str, str], in_model: bool) -> str:
        kind, parts = class_of(annotation), typing.get_args(unwrap(annotation))
        if len(choices := members(annotation)) > 1:
            reach.has_dict_union |= sum(is_typed_dict(class_of(each)) for each in choices) > 1
            problems = [
                self._visit(each, reach, seen, in_model) for each in choices if class_of(each) is not type(None)
            ]
            reach.doubtful = reach.doubtful or max(problems)
            return problems[0] if all(problems) else ""
        if kind is Any or not isinstance(kind, type):
            reach.has_any |= kind is not typing.Literal
            reach.classes.update(type(each) for each in parts if kind is typing.Literal)
            return ""
        reach.classes.add(kind)
        if codec_for(kind, self.codecs):
            reach.has_codec = reach.needs_parts = True
            return ""
        if sdk.is_model(kind) or sdk.is_request_type(kind):
            reach.needs_parts = True
            reach.has_dict_union |= is_typed_dict(kind)
            return ""
        if has_fields(kind):
            return self._visit_fields(annotation, reach, seen, in_model or models.is_model_type(kind))
        if kind in SEQUENCES or kind in MAPPINGS:
            reach.has_any |= not parts
            reach.needs_parts |= kind is collections.defaultdict
            return max((self._visit(part, reach, seen, in_model) for part in parts if part is not ...), default="")
        reach.needs_parts |= is_scalar_subclass(kind)
        return "" if _is_storable(kind, in_model) else _not_data(kind)

    def _visit_fields(self, annotation: Any, reach: Reach, seen: dict[str, str], in_model: bool) -> str:
        kind = class_of(annotation)
        try:
            fields = self.fields(annotation)
            reach.needs_parts |= is_typed_dict(kind) or kind in self._needs_scope
        except Exception as error:
            return (
                f"the annotations of {kind.__qualname__} cannot be resolved ({error}). Import the type at run time, "
                f"or use app.codec({kind.__qualname__}, encode=, decode=)"
            )
        unstorable = ""
        for name, hint in fields.items():
            doubtful = reach.doubtful
            if problem := self._visit(hint, reach, seen, in_model):
                problem = f"in {kind.__qualname__}.{name}, {problem}"
                reach.doubtful = doubtful or problem
                unstorable = unstorable or ("" if _is_optional(kind, name) else problem)
        return unstorable


def _is_field(hint: Any) -> bool:
    is_marker = hint is dataclasses.KW_ONLY or isinstance(hint, dataclasses.InitVar)
    return not is_marker and (typing.get_origin(hint) or hint) is not typing.ClassVar


def _is_optional(kind: Any, name: str) -> bool:
    """Whether the field may hold something else than its type: a default, or what a validator makes."""
    field = getattr(kind, "__dataclass_fields__", {}).get(name)
    if field is not None:
        return not field.default is field.default_factory is dataclasses.MISSING
    if models.is_model_type(kind):
        field, hooks = kind.model_fields[name], kind.__pydantic_decorators__
        return not field.is_required() or bool(field.metadata or hooks.field_validators or hooks.model_validators)
    if issubclass(kind, msgspec.Struct):
        defaults = dict(zip(reversed(kind.__struct_fields__), reversed(kind.__struct_defaults__), strict=False))
        return defaults.get(name, msgspec.NODEFAULT) is not msgspec.NODEFAULT
    return (
        name not in kind.__required_keys__ if is_typed_dict(kind) else name in getattr(kind, "_field_defaults", [name])
    )


def is_scalar_subclass(kind: Any) -> bool:
    is_subclass = isinstance(kind, type) and issubclass(kind, SCALARS) and kind not in PLAIN
    return is_subclass and not issubclass(kind, enum.Enum) and not hasattr(kind, "__get_pydantic_core_schema__")


def _is_storable(kind: type, in_model: bool) -> bool:
    if models.is_secret_type(kind):
        return False
    if kind in (*PLAIN, standard.named(kind.__name__), msgspec.UnsetType):
        return True
    if issubclass(kind, (*SCALARS, enum.Enum)) or standard.is_path(kind):
        return True
    if kind.__module__.startswith("pydantic") or hasattr(kind, "model_validate"):
        return True
    if in_model and hasattr(kind, "__get_pydantic_core_schema__"):
        return True
    with contextlib.suppress(TypeError):  # a protocol may refuse the question
        return any(issubclass(plain, kind) for plain in PLAIN)  # such as `numbers.Real`
    return False


def _not_data(kind: type) -> str:
    name = kind.__qualname__
    return f"a {name} is not data. Return plain values, or teach the app the type: app.codec({name}, encode=, decode=)"
