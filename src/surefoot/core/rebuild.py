"""Rebuilds a value part by part, for what `shapes` cannot do whole: notes, codecs, clients' models and undeclared keys.

`by_annotation` follows an annotation, and leaves each part that needs none of those to `shapes`. `by_name` needs no
annotation: it reads the named form, in which all that is not plain data has its class noted.
"""

import contextlib
import dataclasses
import enum
import sys
import typing
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from surefoot.core import codec, hints, models, notes, records, sdk, shapes, standard
from surefoot.core.codec import Form
from surefoot.core.hints import Hints
from surefoot.core.notes import Noted

Part = Callable[[Any, Any], Any]  # builds a node, given its field's name or its index
Find = Callable[[str], Any]


class UnknownClass(ValueError):
    pass


def finder(classes: Iterable[type]) -> Find:
    """Looks a noted name up among the standard classes, these, their subclasses, and their clients' models."""
    classes = [kind for kind in classes if kind not in hints.PLAIN]
    clients = [kind for kind in classes if sdk.is_model(kind) or sdk.is_request_type(kind)]
    own = {notes.class_name(kind): kind for kind in classes}

    def find(name: str) -> Any:
        if found := own.get(name) or standard.named(name):
            return found
        if found := next(filter(None, (sdk.find_model(name, kind) for kind in clients)), None):
            return found
        relatives = (each for kind in classes if kind not in clients for each in hints.family(kind))
        return next((kind for kind in relatives if notes.class_name(kind) == name), None)

    return find


class Rebuilder:
    def __init__(self, known: Hints) -> None:
        self._hints = known

    def by_name(self, node: Any, find: Find, *, or_plain: bool = False) -> Any:
        """Raises `UnknownClass` for a class that `find` does not have, unless its plain data will do."""
        if type(node) is not Noted:
            return node
        value, noted = node.value, node.notes
        kind = find(noted["class"]) if "class" in noted else type(value)
        if kind is None:
            if or_plain:
                return notes.strip(node, given_only=True)
            raise UnknownClass(f"it held a {noted['class']}, and no annotation names that class")
        if kind in (hints.PLAIN) and kind not in (dict, list):
            return value
        return self._assemble(node, kind, lambda item, _: self.by_name(item, find, or_plain=or_plain), False)

    def by_annotation(self, node: Any, annotation: Any) -> Any:
        node = notes.unmarked(node)
        if type(node) is not Noted and not self._hints.reach(annotation).needs_parts:
            try:
                return shapes.convert(node, annotation)
            except Exception as error:  # it gives up on some unions whose members can be tried one by one
                if type(error).__name__ == "ValidationError":
                    raise
        kind = hints.class_of(annotation)
        if kind is Any:
            return notes.strip(node)
        if len(choices := hints.members(annotation)) > 1:
            return self._member(node, annotation, choices)
        if codec.codec_for(kind, self._hints.codecs):
            return self._assemble(node, kind, lambda item, _: self.by_name(item, finder(()), or_plain=True), True)
        if sdk.is_request_type(kind):
            return self._request(node, annotation)
        if sdk.is_model(kind):
            noted_kind = _noted_model(node, kind)
            if noted_kind is None and not sdk.resembles(kind, notes.split(node)[0]):
                return shapes.convert(notes.strip(node), annotation)
            return self._assemble(node, noted_kind or kind, _as_is, True)
        if kind in hints.SEQUENCES or kind in hints.MAPPINGS or hints.has_fields(kind):
            _check_length(notes.split(node)[0], annotation)
            return self._assemble(node, kind, self._parts(node, annotation), True)
        if hints.is_scalar_subclass(kind):
            return self._assemble(node, kind, _as_is, True)
        return notes.apply(shapes.convert(notes.strip(node), annotation), notes.split(node)[1])

    def _parts(self, node: Any, annotation: Any) -> Part:
        kind, arguments = hints.class_of(annotation), typing.get_args(hints.unwrap(annotation))
        fields = self._hints.fields(annotation) if hints.has_fields(kind) else {}
        if kind is tuple and arguments and arguments[-1] is not ...:
            if len(notes.split(node)[0]) != len(arguments):
                raise ValueError(f"expected {len(arguments)} items")
            fields = dict(enumerate(arguments))  # type: ignore[arg-type]

        def part(item: Any, name: Any) -> Any:
            if fields or hints.has_fields(kind):
                hint = fields.get(name, Any)
            else:
                hint = (*arguments, Any, Any)[kind in hints.MAPPINGS and name is not _KEY]
            try:
                if not models.is_model_type(kind):
                    return self.by_annotation(item, hint)
                if type(item) is Noted or self._hints.reach(hint).needs_parts:
                    with contextlib.suppress(Exception):  # the model's own validators may know better
                        return self.by_annotation(item, hint)
                return notes.strip(item)
            except Exception as error:
                raise ValueError(f"{error}, in {'a key' if name is _KEY else repr(name)}") from None

        return part

    def _request(self, node: Any, annotation: Any) -> Any:
        """A client does not check its requests, and its server takes more than it declares."""
        _expect(notes.split(node)[0], dict)
        return self.by_name(node, finder(self._hints.reach(annotation).classes), or_plain=True)

    def _member(self, node: Any, annotation: Any, choices: list[Any]) -> Any:
        value, noted = notes.split(node)
        kinds = [hints.class_of(each) for each in choices]
        if "class" in noted:
            named = [each for each, kind in zip(choices, kinds, strict=True) if _is_noted_as(node, kind)]
            choices = named or choices
        elif type(value) in kinds and not isinstance(value, dict | list):
            return value
        if "class" in noted and all(map(sdk.is_model, kinds)):  # a client builds a union's member its own way
            built = sdk.construct(annotation, notes.strip(node, given_only=True))
            if notes.class_name(type(built)) == noted["class"]:
                return self._with_private(built, noted)
        if len(choices) == 1:
            return self.by_annotation(node, choices[0])
        if len(choices) == len(kinds) and isinstance(value, dict) and any(map(sdk.is_request_type, kinds)):
            return self._request(node, annotation)
        fits, problems = [], []
        for choice in choices:
            if not sdk.is_model(hints.class_of(choice)):
                try:
                    fits.append(self.by_annotation(node, choice))
                except Exception as error:
                    problems.append(str(error))
        if fits:
            return fits[0] if len(fits) == 1 else self._closest(node, fits)
        if any(sdk.is_model(kind) and sdk.resembles(kind, value) for kind in kinds):
            return sdk.construct(annotation, notes.strip(node, given_only=True))
        raise ValueError("; ".join(problems) or "it fits no member of the union")

    def _closest(self, node: Any, fits: list[Any]) -> Any:
        """The fit that would be stored as the node was."""
        stored = [codec.write(fit, "a value", sys.maxsize, Form.NAMED, self._hints.codecs)[0] for fit in fits]
        for fit, data in zip(fits, stored, strict=True):
            if codec.decode(data, for_models=True, noted=True) == node:
                return fit
        plain = notes.strip(node)
        exact = [fit for fit, data in zip(fits, stored, strict=True) if codec.decode(data, for_models=True) == plain]
        if len({type(fit) for fit in exact}) != 1:
            raise ValueError(shapes.AMBIGUOUS)
        return exact[0]

    def _assemble(self, node: Any, kind: Any, part: Part, validate: bool) -> Any:
        """An instance of `kind`. Without `validate`, it holds just what was stored, whatever its validators say."""
        value, noted = notes.split(node)
        inner = Noted(value, noted.get("inner", {})) if type(node) is Noted else node
        if registered := codec.codec_for(kind, self._hints.codecs):
            built = registered.decode(part(inner, None))
            if not isinstance(built, kind) and kind in self._hints.codecs:
                raise ValueError(f"the codec of {kind.__qualname__} decoded a {type(built).__qualname__}")
            return built
        if issubclass(kind, enum.Enum):
            return kind(part(inner, None))
        if kind in hints.SEQUENCES:
            items = [part(item, index) for index, item in enumerate(_expect(value, list | tuple))]
            return notes.apply(hints.SEQUENCES[kind](items), noted)
        if kind in hints.MAPPINGS or hints.is_typed_dict(kind):
            if missing := set(getattr(kind, "__required_keys__", ())) - _expect(value, dict).keys():
                missing -= {name for name, hint in self._hints.fields(kind).items() if "NotRequired[" in str(hint)}
                if missing:
                    raise ValueError(f"the key {min(missing)!r} is missing")
            built = hints.MAPPINGS.get(kind, dict)()
            for key, item in value.items():
                built[notes.hashable(part(key, _KEY))] = part(item, key)
            return notes.apply(built, noted)
        if hints.is_scalar_subclass(kind):
            return kind(shapes.convert(value, next(each for each in hints.SCALARS if issubclass(kind, each))))
        if not hints.has_fields(kind):
            return notes.apply(shapes.convert(notes.strip(node), kind), noted)
        if issubclass(kind, tuple):
            names = (*kind._fields, None)
            return kind(*(part(item, name) for item, name in zip(_expect(value, list | tuple), names, strict=False)))
        if sdk.is_model(kind):
            built = sdk.construct(kind, notes.strip(node, given_only=True))
        elif models.is_model_type(kind):
            built = _model(kind, inner, noted, part, validate)
        elif issubclass(kind, msgspec.Struct):
            built = _struct(kind, value, part)
        else:
            built = _dataclass(kind, _expect(value, dict), part, validate)
        return self._with_private(built, noted)

    def _with_private(self, record: Any, noted: dict[str, Any]) -> Any:
        for name, node in notes.split(noted.get("private", {}))[0].items():
            if name[:2] == "__" or name in records.fields(record):
                continue
            classes = set(self._hints.codecs)
            if type(node) is Noted:
                with contextlib.suppress(NameError):
                    classes |= self._hints.reach(self._hints.declared(type(record)).get(name, Any)).classes
            with contextlib.suppress(UnknownClass, AttributeError, TypeError):  # `changes` reported it when stored
                records.assign(record, name, self.by_name(node, finder(classes)))
        return record


_KEY = object()


def _as_is(item: Any, name: Any) -> Any:
    return item


def _expect(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"expected {'an object' if kind is dict else 'an array'}, got a {type(value).__name__}")
    return value


def _check_length(value: Any, annotation: Any) -> None:
    for bound in getattr(annotation, "__metadata__", ()):
        least, most = getattr(bound, "min_length", None), getattr(bound, "max_length", None)
        if (least is not None and len(value) < least) or (most is not None and len(value) > most):
            raise ValueError(f"its length, {len(value)}, is out of bounds")


def _noted_model(node: Any, kind: Any) -> Any:
    """The client's model that the node was, if that is `kind` or a subclass of it."""
    name = notes.split(node)[1].get("class", "")
    if name == notes.class_name(kind):
        return kind
    found = sdk.find_model(name, kind)
    return found if found and issubclass(found, kind) else None


def _is_noted_as(node: Noted, kind: Any) -> bool:
    if sdk.is_model(kind):
        return _noted_model(node, kind) is not None
    return isinstance(kind, type) and notes.class_name(kind) == node.notes["class"]


def _model(kind: Any, node: Any, noted: dict[str, Any], part: Part, validate: bool) -> Any:
    if models.is_root(kind):
        root = part(node, "root")
        built = models.validate(kind, root) if validate else kind.model_construct(root)
    else:
        fields = {name: part(item, name) for name, item in _expect(notes.split(node)[0], dict).items()}
        if validate:
            built = models.validate(kind, fields)
        else:
            _check_required(fields, (name for name, field in kind.model_fields.items() if field.is_required()))
            built = kind.model_construct(**fields)
    built.model_fields_set.difference_update(noted.get("unset", ()), noted.get("defaults", ()))
    return built


def _struct(kind: Any, value: Any, part: Part) -> Any:
    config, names = kind.__struct_config__, kind.__struct_encode_fields__
    if config.array_like:
        tag = [config.tag_field] if config.tag_field else []
        value = dict(zip([*tag, *names], _expect(value, list | tuple), strict=False))
    if config.tag_field and notes.strip(_expect(value, dict).get(config.tag_field, config.tag)) != config.tag:
        raise ValueError(f"its {config.tag_field} is not {config.tag!r}")
    if config.forbid_unknown_fields and (unknown := _expect(value, dict).keys() - {config.tag_field, *names}):
        raise ValueError(f"it has the unknown field {min(unknown)!r}")
    pairs = zip(kind.__struct_fields__, names, strict=True)
    return kind(**{name: part(value[stored], name) for name, stored in pairs if stored in _expect(value, dict)})


def _dataclass(kind: Any, value: dict[str, Any], part: Part, validate: bool) -> Any:
    """As msgspec builds one: the fields are set, and `__post_init__` runs, but `__init__` does not."""
    declared, missing = dataclasses.fields(kind), dataclasses.MISSING
    fields = {field.name: part(value[field.name], field.name) for field in declared if field.name in value}
    _check_required(fields, (each.name for each in declared if each.init and each.default is each.default_factory))
    built = kind.__new__(kind)
    for field in declared:
        if field.name in fields or field.default is not missing:
            records.assign(built, field.name, fields.get(field.name, field.default))
        elif field.default_factory is not missing:
            records.assign(built, field.name, field.default_factory())
    if hasattr(built, "__post_init__"):
        built.__post_init__()
        for name, item in () if validate else fields.items():
            records.assign(built, name, item)
    return built


def _check_required(fields: dict[str, Any], required: Iterable[str]) -> None:
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f"the field {missing[0]!r} is missing")
