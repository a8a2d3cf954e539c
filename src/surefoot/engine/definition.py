"""A decorated function as the runtime knows it: its name, options, parameters and annotations."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from surefoot.core import budgets, codec, failures, hints, json_schema, models, previews, reloads, shapes
from surefoot.core.arguments import ArgumentCodec, Arguments, Kind, fingerprint
from surefoot.core.errors import Invalid, NotApplied
from surefoot.core.failures import ExceptionTypes, Failure
from surefoot.core.limits import Duration, check_id, optional_seconds, seconds, storable_text, whole_number
from surefoot.core.moves import Policy
from surefoot.core.parameters import Parameters
from surefoot.core.repeats import MODEL_REQUEST
from surefoot.core.schedules import STREAM_PREFIX, Declared, Schedule
from surefoot.core.status import Status
from surefoot.core.updates import Update
from surefoot.core.values import Values
from surefoot.engine.limit import LimitOption, Limits

ExceptionOption = type[BaseException] | Collection[type[BaseException]]

RetryIf = Callable[[Exception], bool | Duration | None]

_MUTATION_CHECKS = 3
_PREVIEW_LENGTH = 2000
_STALL_ACTIONS = ("wait", "retry", "cancel")


def policy_from(
    retries: int,
    backoff: Duration,
    deadline: Duration | None,
    timeout: Duration | None,
    grace: Duration,
    on_stall: str,
    dedupe_window: Duration | None = None,
    heal: bool = False,
) -> Policy:
    if not isinstance(heal, bool):
        raise Invalid(f"heal must be True or False, but it is {heal!r}.")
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
        heal=heal,
    )


class Definition:
    def __init__(
        self,
        registry: dict[str, "Definition"],
        values: Values,
        kind: Kind,
        fn: Callable[..., Any],
        *,
        name: str | None,
        ignore: Collection[str],
        isolate: bool = False,
        budget: object = None,
        max_repeats: int | None = None,
        raises: ExceptionOption,
        policy: Policy = Policy(),  # noqa: B008
        not_applied: ExceptionOption = (),
        declined: ExceptionOption = (),
        retry_if: RetryIf | None = None,
        make_id: Callable[..., str] | None = None,
        run_timeout: Duration | None = None,
        match: str = "arguments",
        limit: LimitOption = None,
        undo: bool = False,
    ) -> None:
        self.binding_kind: object = type(fn) if isinstance(fn, staticmethod | classmethod) else None
        fn = getattr(fn, "__func__") if self.binding_kind else fn  # noqa: B009
        _check_function(kind, fn)
        self.registry = registry
        self.values = values
        self.kind = kind
        if not isinstance(isolate, bool):
            raise Invalid(f"isolate= takes True or False, but it is {isolate!r}.")
        self._isolates = isolate
        if not isinstance(undo, bool):
            raise Invalid(f"undo= takes True or False, but it is {undo!r}. Declare each reversal with @effect.undo.")
        self.is_undone_on_failure = undo
        self.undo: Definition | None = None  # the effect that reverses this one
        self.budget = budgets.checked_budget(budget)
        self.max_repeats = None if max_repeats is None else whole_number(max_repeats, "max_repeats", least=2)
        self._decorated = fn
        self._attributes: dict[str, Any] = {}
        self.name = check_id(getattr(fn, "__qualname__", None) if name is None else name, f"name of the {kind} (name=)")
        self.is_async = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
        self.parameters = Parameters(self.name, fn, (ignore,) if isinstance(ignore, str) else ignore, values.codecs)
        self._arguments = ArgumentCodec(kind, self.parameters, self.hint, values)
        if retry_if is not None and (
            isinstance(retry_if, type) or inspect.iscoroutinefunction(retry_if) or not callable(retry_if)
        ):
            raise Invalid(
                f"retry_if= takes a plain function of the error, such as `lambda error: isinstance(error, OSError)`, "
                f"but {self.name} has {retry_if!r}."
            )
        self.retry_if = retry_if
        if match not in ("arguments", "name"):
            raise Invalid(f"match must be 'arguments' or 'name', but {self.name} has {match!r}.")
        self.policy = replace(policy, jitters=retry_if is not None, by_name=match == "name")
        self.run_timeout = optional_seconds(run_timeout, f"The timeout of {self.name}")
        self.declined: tuple[type[BaseException], ...] = _exception_types(declined, "declined")
        self.not_applied: tuple[type[BaseException], ...] = (
            NotApplied,
            *_exception_types(not_applied, "not_applied"),
            *self.declined,
        )
        self.listed: ExceptionTypes = (*_exception_types(raises, "raises"), *self.not_applied)
        self.lookup: Callable[..., Any] | None = None
        self.found_none = object()  # a lookup's answer for a receipt of None, which itself would be no answer
        self.lookup_origin: reloads.Origin | None = None
        if make_id is not None and not callable(make_id):
            raise Invalid(f"id= must be a function of the arguments of {self.name}, but it is {make_id!r}.")
        if make_id is not None:
            self.parameters.check_takes_some(make_id)
        self.make_id = make_id
        self.limits = None if limit is None or limit in ([], ()) else Limits(limit, self.parameters)
        self.schedules: list[Declared] = []
        self.alerts: tuple[str, ...] = ()  # the kinds that it handles
        self.checks_for_changes = _MUTATION_CHECKS  # only a function's first few calls are looked at
        self.is_built_in = str(getattr(fn, "__module__", "")).startswith("surefoot.")
        self._result = f"the result of {self.name}"
        self._hints: dict[str, Any] = {}
        self._locals = _defining_locals(fn)
        values.hints.add_scope(self._locals)
        self.origin = reloads.origin(fn)
        earlier = registry.setdefault(self.name, self)
        if earlier is not self and not self.origin.replaces(earlier.origin):
            raise Invalid(f"This app already has a function named {self.name!r}. Give one of them another name=.")
        registry[self.name] = self

    @property
    def fn(self) -> Callable[..., Any]:
        """The body to call. Read it for each attempt: a test may have patched the decorated function's `fn`."""
        return self._attributes.get("fn", self._decorated)  # type: ignore[no-any-return]

    @fn.setter
    def fn(self, fn: Callable[..., Any]) -> None:
        self._attributes["fn"] = fn

    @property
    def is_isolated(self) -> bool:
        """A subprocess would not see a test's patch, and would run the real body."""
        return self._isolates and self.fn is self._decorated

    def follow(self, attributes: dict[str, Any]) -> None:
        """From now on, take `fn` from the decorated function's attributes."""
        self._attributes = attributes

    @functools.cached_property
    def returns(self) -> Any:
        return self.hint("return")

    @functools.cached_property
    def result_kinds(self) -> list[str]:
        return shapes.json_kinds(self.returns)

    @functools.cached_property
    def result_schema(self) -> Raw:
        return json_schema.of_type(self.returns)

    def add_schedule(self, schedule: Schedule, tenant: str) -> None:
        self._take_only(datetime.now(UTC), "To be scheduled", "the tick's time")
        earlier = sum(each.tenant == tenant for each in self.schedules)
        stream = f"{STREAM_PREFIX}{self.name}{f'/{earlier + 1}' if earlier else ''}"
        self.schedules.append(Declared(schedule, tenant, check_id(stream, "name of the schedule's stream")))

    def add_alerts(self, kinds: tuple[str, ...]) -> None:
        sample = Update(cursor=0, kind="", time=0.0, run_id="", tenant="", workflow="", status=Status.FAILED)
        self._take_only(sample, "To handle alerts", "the alert")
        self.alerts = tuple(dict.fromkeys((*self.alerts, *kinds)))

    def _take_only(self, sample: object, purpose: str, what: str) -> None:
        """Raises `Invalid` unless a worker can start it with one such argument."""
        try:
            [name] = named = self.parameters.bind((sample,), {})
            if self.parameters.unstored(named):
                raise Invalid("it is not stored")
            if self.hint(name) is Any:  # or it would come back as plain data
                self._hints[name] = type(sample)
            self.values.encode_as(sample, self.hint(name), what, sys.maxsize)
        except Invalid as error:
            kind = "surefoot.Update" if isinstance(sample, Update) else type(sample).__name__
            raise Invalid(f"{purpose}, {self.name} must take one argument, {what}, as a {kind}. {error}") from None

    def check_undo(self, fn: Callable[..., Any]) -> None:
        """Raises `Invalid` unless `fn` could be given this effect's receipt and its stored arguments."""
        _check_function("effect", fn)
        own, named = self.parameters, self.parameters.signature.parameters
        secrets = [name for name in named if "Secret" in str(named[name].annotation) and self._is_secret(name)]
        if unstored := [*own.ignored, *secrets]:
            raise Invalid(
                f"{self.name} can have no undo, since its argument {min(unstored)!r} is stored nowhere. "
                "Have the function find that value itself."
            )
        if self.undo is not None and not reloads.origin(fn).replaces(self.undo.origin):
            raise Invalid(f"{self.name} has an undo already: {self.undo.name}.")
        fixed = [name for name, each in named.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        args, kwargs = own.spread(dict.fromkeys(fixed))
        try:
            hints.signature(fn).bind(None, *args, **kwargs)
        except TypeError as error:
            raise Invalid(
                f"The undo of {self.name} must take its receipt, and then its arguments ({', '.join(named)}): {error}."
            ) from None

    def _is_secret(self, name: str) -> bool:
        kinds = (self.hint(name), *typing.get_args(self.hint(name)))
        return any(isinstance(kind, type) and models.is_secret_type(kind) for kind in kinds)

    def set_undo(self, undo: "Definition | None") -> None:
        self.undo = undo

    def run_listed(self) -> ExceptionTypes:
        """The exception types that a run keeps. Those of any step may pass through a workflow."""
        return [kind for definition in list(self.registry.values()) for kind in definition.listed]

    def hint(self, name: str) -> Any:
        """An annotation, resolved at first use, when classes defined further down the module exist."""
        if name not in self._hints:
            signature = hints.signature(self._decorated)
            written = signature.return_annotation if name == "return" else signature.parameters[name].annotation
            self._hints[name] = Any if written is signature.empty else self._resolve(name, written)
        return self._hints[name]

    def _resolve(self, name: str, written: Any) -> Any:
        holder = types.SimpleNamespace(__annotations__={name: written})
        namespace = getattr(inspect.unwrap(self._decorated), "__globals__", {})
        own = {each.__name__: each for each in getattr(self._decorated, "__type_params__", ())}
        try:
            return typing.get_type_hints(holder, namespace, self._locals | own, include_extras=True)[name]
        except Exception as error:
            raise Invalid(
                f"The annotation {written!r} of {self.name} cannot be resolved ({error}), and stored values are "
                "decoded by it. Import the type at run time, not only under TYPE_CHECKING."
            ) from None

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], limit: int) -> Arguments:
        """Bind and fix one call's arguments. Raises `Invalid` if they cannot be stored."""
        _ = self.returns  # if it cannot be resolved, nothing is run
        if self.kind == "effect":
            self.check_storable()
        return Arguments(self._arguments, self.parameters.bind(args, kwargs), limit)

    def revive_arguments(self, stored: bytes) -> Arguments:
        """For a worker, which has no caller's arguments. Raises `Invalid`."""
        return Arguments(self._arguments, self._arguments.revive(bytes(stored)), sys.maxsize, bytes(stored))

    def warn_if_changed(self, arguments: Arguments) -> None:
        """Call when a body has ended, while any `checks_for_changes` are left."""
        self.checks_for_changes = max(self.checks_for_changes - 1, 0)
        if arguments.has_changed():
            message = f"An argument of {self.name} changed during the call. Its caller will not see that, since "
            self.values.warn_once((self.name, "changed"), message + "the call was given a copy: return it.")

    def repeats_as(self, arguments: Arguments) -> str | None:
        """What `max_repeats` compares of a call, if not its fingerprint.

        An integration's steps are identified by their place. One that calls a tool says what the model `asked` of it.
        """
        if self.kind == "step" and self.is_built_in:
            return fingerprint(asked.encode()) if (asked := arguments.unstored.get("asked")) else MODEL_REQUEST
        return MODEL_REQUEST if self.policy.by_name else None

    def check_storable(self) -> None:
        """Raises `Invalid` if no result of the annotated type could be stored."""
        self.values.check_storable(self.returns, self._result)

    def encode_result(self, value: object, limit: int) -> bytes:
        if value is None:
            return codec.NULL
        if self.returns is Any and self.is_built_in:  # a user could do nothing about a warning
            return self.values.write(value, self._result, limit, codec.Form.PLAIN)
        return self.values.encode_as(value, self.returns, self._result, limit)

    def decode_result(self, raw: bytes | Raw) -> Any:
        return self.values.decode_result(raw, self.returns)

    def preview_result(self, value: object) -> bytes:
        """What is stored in place of a result that could not be."""
        return codec.encode(storable_text(previews.text(value, _PREVIEW_LENGTH), _PREVIEW_LENGTH), "a preview")

    def capture(self, error: BaseException) -> Failure:
        return failures.capture(error, self.run_listed(), self.values)

    def revive_failure(self, failure: Failure, *, of_run: bool = False) -> Exception:
        return failures.revive(failure, self.run_listed() if of_run else self.listed, self.values)

    def id_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        assert self.make_id is not None
        id: str = self.parameters.call_with_some(self.make_id, self.parameters.bind(args, kwargs))
        return id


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
