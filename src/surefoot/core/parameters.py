"""A function's parameters: binds a call's arguments to their names, so that their spelling makes no difference."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from surefoot.core import codec, hints, models
from surefoot.core.codec import Codecs, Form
from surefoot.core.errors import Invalid

Named = dict[str, Any]
Spread = tuple[tuple[Any, ...], dict[str, Any]]

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


class Parameters:
    def __init__(self, name: str, fn: Callable[..., Any], ignore: Collection[str], codecs: Codecs) -> None:
        self.name = name
        self.signature = hints.signature(fn)
        parameters = self.signature.parameters
        self._names = tuple(parameters)
        self._is_simple = all(each.kind is _Parameter.POSITIONAL_OR_KEYWORD for each in parameters.values())
        self._extra = next((each.name for each in parameters.values() if each.kind is _Parameter.VAR_KEYWORD), None)
        self.rest = next((each.name for each in parameters.values() if each.kind is _Parameter.VAR_POSITIONAL), None)
        if not self._extra and (unknown := set(ignore) - set(parameters)):
            raise Invalid(f"{name} has no parameter {min(unknown)!r} to ignore. It has: {', '.join(parameters)}.")
        is_in_class = getattr(fn, "__qualname__", "").rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")
        self.is_method = self._names[:1] == ("self",) or (self._names[:1] == ("cls",) and is_in_class)
        self.ignored = frozenset((*ignore, *self._names[: self.is_method]))
        self.defaults = {each.name: each.default for each in parameters.values() if each.default is not each.empty}
        self.defaults |= {self.rest: ()} if self.rest else {}
        self._codecs = {Form.CANONICAL_1: codec.NO_CODECS, Form.CANONICAL_2: codecs}
        self._canonical_defaults = {
            form: {name: codec.canonical_or_none(value, form, known) for name, value in self.defaults.items()}
            for form, known in self._codecs.items()
        }

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
        """The given arguments by name, with `**kwargs` spread among them."""
        if self._is_simple and not kwargs and len(args) == len(self._names):
            return dict(zip(self._names, args))  # noqa: B905  (the keyword would double its cost)
        try:
            named = dict(self.signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise Invalid(f"Wrong arguments for {self.name}{self.signature}: {error}.") from None
        extra = named.pop(self._extra, {}) if self._extra else {}
        if clash := extra.keys() & self._names:
            raise Invalid(f"{self.name} cannot take the keyword {min(clash)!r}, which names a parameter. Rename one.")
        return named | extra

    def spread(self, named: Named) -> Spread:
        """The inverse of `bind`."""
        if self._is_simple and tuple(named) == self._names:
            return tuple(named.values()), {}
        named = self.with_defaults(named)
        if missing := [each.name for each in self.signature.parameters.values() if _lacks(each, named)]:
            raise Invalid(f"{self.name} needs the argument {missing[0]!r}, which the run does not have")
        arguments = {name: named.pop(name) for name in self._names if name in named}
        bound = inspect.BoundArguments(self.signature, arguments | ({self._extra: named} if self._extra else {}))
        return bound.args, bound.kwargs

    def taker_of(self, name: str) -> str:
        """The parameter that takes this argument: its namesake, or `**kwargs`."""
        if taker := name if name in self._names else self._extra:
            return taker
        raise Invalid(f"{self.name} no longer has the parameter {name!r}")

    def check_takes_some(self, function: Callable[..., object], what: str = "id= function") -> None:
        wanted = hints.signature(function).parameters.values()
        unknown = [
            each.name for each in wanted if each.default is each.empty and _lacks(each, self.signature.parameters)
        ]
        if unknown and not self._extra:
            raise Invalid(f"The {what} takes {unknown[0]!r}, but {self.name} has only: {', '.join(self._names)}.")

    def call_with_some(self, function: Callable[..., Any], named: Named) -> Any:
        """Pass it those of the arguments that it takes, by name."""
        wanted = hints.signature(function).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        return function(
            **{name: value for name, value in self.with_defaults(named).items() if takes_all or name in wanted}
        )

    def with_defaults(self, named: Named) -> Named:
        return named | {name: value for name, value in self.defaults.items() if name not in named}

    def unstored(self, named: Named) -> Named:
        """The ignored and secret arguments. Another process could not supply them."""
        return {
            name: value
            for name, value in named.items()
            if name in self.ignored or (type(value) not in hints.PLAIN and models.is_secret_type(type(value)))
        }

    def identifying(self, named: Named, form: Form) -> Named:
        """An argument at its default is left out, so that a new parameter breaks no stored run."""
        if not self.defaults:
            return named
        return {name: value for name, value in named.items() if not self.equals_default(name, value, form)}

    def to_store(self, named: Named, but: Collection[str] = ()) -> Named:
        """The arguments as given, and each default that is data."""
        if not self.defaults:
            return named
        return {
            name: value
            for name, value in self.with_defaults(named).items()
            if name not in self.ignored
            and name not in but
            and (not self.is_default(name, value) or self._is_data(name))
        }

    def is_default(self, name: str, value: object) -> bool:
        return name in self.defaults and value is self.defaults[name]

    def equals_default(self, name: str, value: object, form: Form) -> bool:
        if self.is_default(name, value):
            return True
        default = self._canonical_defaults[form].get(name)
        return default is not None and codec.canonical_or_none(value, form, self._codecs[form], len(default)) == default

    def _is_data(self, name: str) -> bool:
        # A codec may be added after the function is defined.
        canonical = self._canonical_defaults[Form.CANONICAL_1][name]
        return bool(canonical or codec.codec_for(type(self.defaults[name]), self._codecs[Form.CANONICAL_2]))


def _lacks(parameter: inspect.Parameter, named: Collection[str]) -> bool:
    return parameter.kind not in _VARIADIC and parameter.name not in named
