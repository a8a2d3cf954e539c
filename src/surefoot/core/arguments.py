"""Binds a call's arguments to their names, so that their spelling makes no difference, and fingerprints them."""

import copy
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any

from surefoot.core import codec, models, shapes
from surefoot.core.chain import checksum
from surefoot.core.errors import Invalid

PREVIEW_LENGTH = 120
_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


def fingerprint(canonical: bytes) -> str:
    return checksum(canonical).hex()


class Parameters:
    def __init__(self, name: str, fn: Callable[..., Any], ignore: Collection[str]) -> None:
        self.name = name
        self.signature = inspect.signature(fn)
        parameters = self.signature.parameters
        self._names = tuple(parameters)
        self._is_simple = all(each.kind is _Parameter.POSITIONAL_OR_KEYWORD for each in parameters.values())
        self._extra = next((each.name for each in parameters.values() if each.kind is _Parameter.VAR_KEYWORD), None)
        if not self._extra and (unknown := set(ignore) - set(parameters)):
            raise Invalid(f"{name} has no parameter {min(unknown)!r} to ignore. It has: {', '.join(parameters)}.")
        is_in_class = getattr(fn, "__qualname__", "").rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")
        self.is_method = self._names[:1] == ("self",) or (self._names[:1] == ("cls",) and is_in_class)
        self.ignored = frozenset((*ignore, *self._names[: self.is_method]))
        self._defaults = {each.name: each.default for each in parameters.values() if each.default is not each.empty}
        self._defaults |= {each.name: () for each in parameters.values() if each.kind is _Parameter.VAR_POSITIONAL}
        self._stored_defaults = {name: _canonical_or_none(value) for name, value in self._defaults.items()}
        self._what = f"the arguments of {name}"

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The given arguments by name, with `**kwargs` spread among them."""
        if self._is_simple and not kwargs and len(args) == len(self._names):
            return dict(zip(self._names, args, strict=False))
        try:
            named = dict(self.signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise Invalid(f"Wrong arguments for {self.name}{self.signature}: {error}.") from None
        extra = named.pop(self._extra, {}) if self._extra else {}
        if clash := extra.keys() & self._names:
            raise Invalid(f"{self.name} cannot take the keyword {min(clash)!r}, which names a parameter. Rename one.")
        return named | extra

    def check_takes_some(self, make_id: Callable[..., str]) -> None:
        wanted = inspect.signature(make_id).parameters.values()
        unknown = [
            each.name for each in wanted if each.default is each.empty and _lacks(each, self.signature.parameters)
        ]
        if unknown and not self._extra:
            raise Invalid(f"The id= function takes {unknown[0]!r}, but {self.name} has only: {', '.join(self._names)}.")

    def with_defaults(self, named: dict[str, Any]) -> dict[str, Any]:
        return named | {name: value for name, value in self._defaults.items() if name not in named}

    def canonical(self, named: dict[str, Any], limit: int) -> bytes:
        """What identifies a call. An argument at its default is left out, so a new parameter breaks no stored run."""
        if self.ignored or self._defaults:
            named = {name: value for name, value in named.items() if not self._is_left_out(name, value)}
        return codec.encode(named, self._what, limit, canonical=True)

    def whole(self, named: dict[str, Any], limit: int) -> bytes:
        """The arguments as given, and each default that is data."""
        stored = {
            name: value
            for name, value in self.with_defaults(named).items()
            if name not in self.ignored and (self._stored_defaults.get(name) or not self._is_default(name, value))
        }
        return codec.encode(stored, self._what, limit)

    def unstored(self, named: dict[str, Any]) -> dict[str, Any]:
        """The ignored arguments that were given. Another process could not supply them."""
        return {name: value for name, value in named.items() if name in self.ignored}

    def revive(self, stored: bytes, hints: Callable[[str], Any]) -> dict[str, Any]:
        named: dict[str, Any] = codec.decode(stored)
        lean = codec.decode(stored, for_models=True) if models.UNSET.encode() in stored else named
        for name, plain in named.items():
            parameter = self.signature.parameters.get(name) or self.signature.parameters.get(self._extra or "")
            if parameter is None:
                raise Invalid(f"{self.name} no longer has the parameter {name!r}")
            try:
                hint = hints(parameter.name)
                data = lean[name] if shapes.may_hold_models(hint) else plain
                if name in self._defaults and self._is_left_out(name, plain):
                    named[name] = copy.deepcopy(self._defaults[name])  # a run may change it
                elif parameter.kind is _Parameter.VAR_POSITIONAL:
                    named[name] = [shapes.shape(item, hint) for item in data]
                elif plain is not None:
                    named[name] = shapes.shape(data, hint)
            except Invalid as error:
                raise Invalid(f"argument {name!r} of {self.name}: {error}") from None
        return named

    def spread(self, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `bind`."""
        if self._is_simple and tuple(named) == self._names:
            return tuple(named.values()), {}
        named = self.with_defaults(named)
        if missing := [each.name for each in self.signature.parameters.values() if _lacks(each, named)]:
            raise Invalid(f"{self.name} needs the argument {missing[0]!r}, which the run does not have")
        arguments = {name: named.pop(name) for name in self._names if name in named}
        bound = inspect.BoundArguments(self.signature, arguments | ({self._extra: named} if self._extra else {}))
        return bound.args, bound.kwargs

    def _is_default(self, name: str, value: object) -> bool:
        return name in self._defaults and value is self._defaults[name]

    def _is_left_out(self, name: str, value: object) -> bool:
        if name in self.ignored or self._is_default(name, value):
            return True
        default = self._stored_defaults.get(name)
        return default is not None and _canonical_or_none(value, len(default)) == default


class Arguments:
    """One call's arguments, fixed at the moment of the call."""

    def __init__(
        self, parameters: Parameters, hints: Callable[[str], Any], named: dict[str, Any], limit: int, kind: str
    ) -> None:
        self._parameters, self._hints, self._named, self._kind = parameters, hints, named, kind
        canonical = parameters.canonical(named, limit)
        self._fingerprint = fingerprint(canonical)
        self.preview = codec.preview(canonical, PREVIEW_LENGTH)
        self.stored = b"" if kind == "step" else parameters.whole(named, limit)
        self.unstored = parameters.unstored(named)

    def fingerprint(self, rules: int) -> str:
        return self._fingerprint

    def for_attempt(self, recorded: bytes | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What one attempt, lookup or workflow start receives. `recorded` is from the first intent or the start."""
        if recorded is None or self._kind != "workflow":
            return self._parameters.spread(self._named)
        return self._parameters.spread(self._parameters.revive(recorded, self._hints) | self.unstored)

    def has_changed(self) -> bool:
        """Whether a body changed what `for_attempt` gave it."""
        try:
            return fingerprint(self._parameters.canonical(self._named, sys.maxsize)) != self._fingerprint
        except Invalid:
            return True


def _lacks(parameter: inspect.Parameter, named: Collection[str]) -> bool:
    return parameter.kind not in _VARIADIC and parameter.name not in named


def _canonical_or_none(value: object, limit: int = 1024 * 1024) -> bytes | None:
    try:
        return codec.encode(value, "a default", limit, canonical=True)
    except Invalid:
        return None
