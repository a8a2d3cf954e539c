"""A decorated function as the runtime knows it: its name, options, parameters and annotations."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection
from typing import Any, Literal

from surefoot.core import shapes
from surefoot.core.arguments import Parameters
from surefoot.core.errors import Invalid, NotApplied
from surefoot.core.failures import ExceptionTypes
from surefoot.core.limits import Duration, check_id, optional_seconds, seconds, whole_number
from surefoot.core.moves import Policy

Kind = Literal["workflow", "step", "effect"]
ExceptionOption = type[BaseException] | Collection[type[BaseException]]

_STALL_ACTIONS = ("wait", "retry", "cancel")


def policy_from(
    retries: int,
    backoff: Duration,
    deadline: Duration | None,
    timeout: Duration | None,
    grace: Duration,
    on_stall: str,
    dedupe_window: Duration | None = None,
) -> Policy:
    if on_stall not in _STALL_ACTIONS:
        raise Invalid(f"on_stall must be one of {', '.join(map(repr, _STALL_ACTIONS))}, but it is {on_stall!r}.")
    return Policy(
        whole_number(retries, "retries"),
        seconds(backoff, "backoff", zero=True),
        optional_seconds(deadline, "deadline"),
        optional_seconds(timeout, "timeout"),
        seconds(grace, "grace", zero=True),
        on_stall,
        optional_seconds(dedupe_window, "dedupe_window"),
    )


class Definition:
    def __init__(
        self,
        registry: dict[str, "Definition"],
        kind: Kind,
        fn: Callable[..., Any],
        *,
        name: str | None,
        ignore: Collection[str],
        raises: ExceptionOption,
        policy: Policy = Policy(),  # noqa: B008
        not_applied: ExceptionOption = (),
        make_id: Callable[..., str] | None = None,
    ) -> None:
        self.binding_kind: object = type(fn) if isinstance(fn, staticmethod | classmethod) else None
        fn = getattr(fn, "__func__") if self.binding_kind else fn  # noqa: B009
        _check_function(kind, fn)
        self.registry = registry
        self.kind = kind
        self.fn = fn
        self.name = check_id(getattr(fn, "__qualname__", None) if name is None else name, f"name of the {kind} (name=)")
        self.is_async = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
        self.parameters = Parameters(self.name, fn, (ignore,) if isinstance(ignore, str) else ignore)
        self.policy = policy
        self.not_applied: tuple[type[BaseException], ...] = (NotApplied, *_exception_types(not_applied, "not_applied"))
        self.listed: ExceptionTypes = (*_exception_types(raises, "raises"), *self.not_applied)
        self.lookup: Callable[..., Any] | None = None
        if make_id is not None and not callable(make_id):
            raise Invalid(f"id= must be a function of the arguments of {self.name}, but it is {make_id!r}.")
        if make_id is not None:
            self.parameters.check_takes_some(make_id)
        self.make_id = make_id
        self.mutation_checks = 0
        self._hints: dict[str, Any] = {}
        self._locals = _defining_locals(fn)
        if registry.setdefault(self.name, self) is not self:
            raise Invalid(f"This app already has a function named {self.name!r}. Give one of them another name=.")

    @functools.cached_property
    def returns(self) -> Any:
        return self.hint("return")

    @functools.cached_property
    def result_kinds(self) -> list[str]:
        return shapes.json_kinds(self.returns)

    def run_listed(self) -> ExceptionTypes:
        """The exception types that a run keeps. Those of any step may pass through a workflow."""
        return [kind for definition in list(self.registry.values()) for kind in definition.listed]

    def hint(self, name: str) -> Any:
        """An annotation, resolved at first use, when classes defined further down the module exist."""
        if name not in self._hints:
            signature = self.parameters.signature
            written = signature.return_annotation if name == "return" else signature.parameters[name].annotation
            self._hints[name] = Any if written is signature.empty else self._resolve(name, written)
        return self._hints[name]

    def _resolve(self, name: str, written: Any) -> Any:
        holder = types.SimpleNamespace(__annotations__={name: written})
        namespace = getattr(inspect.unwrap(self.fn), "__globals__", {})
        own = {each.__name__: each for each in getattr(self.fn, "__type_params__", ())}
        try:
            return typing.get_type_hints(holder, namespace, self._locals | own, include_extras=True)[name]
        except Exception as error:
            raise Invalid(
                f"The annotation {written!r} of {self.name} cannot be resolved ({error}), and stored values are "
                "decoded by it. Import the type at run time, not only under TYPE_CHECKING."
            ) from None

    def check_readable(self, named: dict[str, Any], stored: bytes) -> None:
        """Refuse, before anything is stored, a call that could not be read back."""
        _ = self.returns
        if self.kind == "workflow":
            try:
                revived = self.parameters.revive(stored, self.hint)
                for name in named.keys() & revived.keys():
                    shapes.check_faithful(named[name], revived[name], f"argument {name!r}")
            except Invalid as error:
                raise Invalid(f"Cannot start {self.name}: {error}") from None

    def id_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        assert self.make_id is not None
        named = self.parameters.with_defaults(self.parameters.bind(args, kwargs))
        wanted = inspect.signature(self.make_id).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        return self.make_id(**{name: value for name, value in named.items() if takes_all or name in wanted})


def _check_function(kind: str, fn: object) -> None:
    if not callable(fn):
        raise Invalid(f"@app.{kind} decorates a function, but got {fn!r}. Options are keywords, such as name=.")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise Invalid(f"{fn!r} is a generator, which has no one result to record. Return it, and use emit().")


def _exception_types(option: ExceptionOption, what: str) -> tuple[type[BaseException], ...]:
    kinds = tuple(option) if isinstance(option, tuple | list | set | frozenset) else (option,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise Invalid(f"{what}= takes exception classes, but got {option!r}.")
    return kinds


def _defining_locals(fn: Callable[..., Any]) -> dict[str, Any]:
    """Classes local to the function that defines `fn`. A string annotation may name them."""
    if "<locals>" not in getattr(fn, "__qualname__", ""):
        return {}
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("surefoot.api", "surefoot.engine")):
        frame = frame.f_back
    is_type = (type, types.GenericAlias, types.UnionType, types.ModuleType)
    return {name: value for name, value in frame.f_locals.items() if isinstance(value, is_type)}
