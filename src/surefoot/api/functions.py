"""Builds what a decorator returns: a real function, so that frameworks can inspect it, with methods attached."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from surefoot.api.place import Home
from surefoot.core import reloads, undo
from surefoot.core.errors import Invalid
from surefoot.core.limits import Duration, seconds
from surefoot.engine import isolation
from surefoot.engine.definition import Definition
from surefoot.engine.flow import awaitable, block, blocking, drive


def decorate(app: Home, definition: Definition) -> Any:
    if definition.is_isolated:
        isolation.declare(definition)
    if definition.binding_kind is staticmethod:
        return staticmethod(_function(app, definition, ()))
    return _Method(app, definition) if definition.parameters.is_method else _function(app, definition, ())


def _function(app: Home, definition: Definition, owner: tuple[Any, ...]) -> Any:
    """`owner` holds the instance of a bound method. The engine loads with the first call, not with the definition."""
    is_recorded = definition.kind != "workflow" and definition.make_id is None

    def call(*args: Any, **kwargs: Any) -> Any:
        from surefoot.api import entry

        if is_recorded and (workflow := entry.recorder(definition)):
            return workflow.blocking(entry.work(workflow.run, definition, args, kwargs))
        return block(entry.unrecorded(app._place(), definition, args, kwargs))

    async def call_awaited(*args: Any, **kwargs: Any) -> Any:
        from surefoot.api import entry

        if is_recorded and (workflow := entry.recorder(definition)):
            return await workflow.awaited(entry.work(workflow.run, definition, args, kwargs))
        return await drive(entry.unrecorded(app._place(), definition, args, kwargs))

    async def aio(*args: Any, **kwargs: Any) -> Any:
        return await call_awaited(*owner, *args, **kwargs)

    async def run(id: str, /, *args: Any, **kwargs: Any) -> Any:
        from surefoot.api import entry

        return await entry.run(app._place(), definition, id, (*owner, *args), kwargs)

    async def start(id: str, /, *args: Any, **kwargs: Any) -> Any:
        from surefoot.api import entry

        return await entry.start(app._place(), definition, id, (*owner, *args), kwargs)

    async def get(id: str, /) -> Any:
        from surefoot.api import handle

        return await handle.get(app._place(), id, definition.name)

    function: Any = functools.wraps(definition.fn)(call_awaited if definition.is_async else call)
    function.__dict__ = _Attributes(definition, vars(function))
    function.fn = types.MethodType(definition.fn, *owner) if owner else definition.fn
    if not owner:
        definition.follow(vars(function))
    function.aio = aio
    methods = {"workflow": {"run": run, "start": start, "get": get}, "effect": {"once": run, "get": get}, "step": {}}
    for name, flow in methods[definition.kind].items():
        flow.__name__, flow.__qualname__ = name, f"{definition.name}.{name}"  # Python's own TypeError quotes it
        setattr(aio, name, awaitable(flow))
        setattr(function, name, awaitable(flow) if definition.is_async and name != "get" else blocking(flow))
    if definition.kind == "effect":
        function.lookup = functools.partial(_lookup, definition)
        function.undo = functools.partial(_undo, app, definition)
    return types.MethodType(function, *owner) if owner else function


def definition_of(function: object) -> Definition | None:
    attributes = getattr(function, "__dict__", None)
    return attributes._definition if isinstance(attributes, _Attributes) else None


class _Attributes(dict[str, Any]):
    """A decorated function's `__dict__`. `functools.wraps` copies it to a wrapper, such as a permission check.

    `wrapper.once` would then pass that check by in silence, so the wrapper is given versions that warn.
    """

    def __init__(self, definition: Definition, attributes: dict[str, Any]) -> None:
        super().__init__(attributes)
        self._definition = definition

    def __iter__(self) -> Iterator[str]:  # without this, `dict.update` would not call `__getitem__`
        return super().__iter__()

    def __getitem__(self, name: str) -> Any:
        found, reader = super().__getitem__(name), sys._getframe(1)
        if name in ("once", "run", "start", "aio") and reader.f_code is functools.update_wrapper.__code__:
            return _with_warning(self._definition, name, found)
        return found


def _with_warning(definition: Definition, name: str, method: Any) -> Any:
    def warn() -> None:
        message = (
            f"{definition.name}.{name} SKIPS the decorator that is stacked above @app.{definition.kind}, and so does a "
            f"worker. If that decorator checks or changes anything, put it below @app.{definition.kind}."
        )
        definition.values.warn_once((definition.name, name), message)

    def call(*args: Any, **kwargs: Any) -> Any:
        warn()
        return method(*args, **kwargs)

    async def call_awaited(*args: Any, **kwargs: Any) -> Any:
        warn()
        return await method(*args, **kwargs)

    warning = functools.wraps(method)(call_awaited if inspect.iscoroutinefunction(method) else call)
    for inner in vars(method).keys() & {"once", "run", "start"}:
        setattr(warning, inner, _with_warning(definition, f"{name}.{inner}", getattr(method, inner)))
    return warning


def _lookup(definition: Definition, fn: Callable[..., Any] | None = None, /, *, settle: Duration = 60) -> Any:
    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        origin, earlier = reloads.origin(fn), definition.lookup_origin
        if not callable(fn) or (earlier is not None and not origin.replaces(earlier)):
            raise Invalid(f"{definition.name}.lookup decorates one function, once. Its option is a keyword: settle=.")
        definition.lookup, definition.policy = fn, replace(definition.policy, settle=waited)
        definition.lookup_origin = origin
        return fn

    waited = seconds(settle, "settle", zero=True)
    return register if fn is None else register(fn)


def _undo(app: Home, definition: Definition, fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    def register(fn: Callable[..., Any]) -> Any:
        declared = definition_of(fn)  # as by `transaction`
        definition.check_undo(declared.fn if declared else fn)
        if declared is not None:
            _check_declared_undo(definition, declared, options)
        reversal = fn if declared else app.effect(**options)(fn)
        made = definition_of(reversal)
        assert made is not None
        for name in (definition.name, made.name):  # an undo runs both under ids of its own
            if (other := undo.original_name(name)) in app._registry:
                raise Invalid(f"The name {name!r} is kept for the runs that undo {other}. Choose another name=.")
        definition.set_undo(made)
        return reversal

    if refused := options.keys() & {"id", "ignore"}:
        raise Invalid(
            f"The undo of {definition.name} takes no {min(refused)}=: its id and arguments are the original's."
        )
    return register if fn is None else register(fn)


def _check_declared_undo(original: Definition, reversal: Definition, options: dict[str, Any]) -> None:
    if (
        reversal.kind != "effect"
        or reversal.registry is not original.registry
        or reversal.make_id
        or reversal.parameters.ignored
    ):
        raise Invalid(
            f"The undo of {original.name} must be a plain function, or an effect of the same app "
            f"without id= or ignore=, but {reversal.name} is neither."
        )
    if options:
        raise Invalid(f"{reversal.name} is an effect already, so give {min(options)}= to its own decorator.")


class _Method(staticmethod):  # type: ignore[type-arg]
    """Binds `.run`, `.once` and the rest to the instance, as Python does for the call itself.

    Its base class only keeps Pydantic from taking it for a field.
    """

    def __init__(self, app: Home, definition: Definition) -> None:
        self._bind = functools.partial(_function, app, definition)
        self._unbound = self._bind(())
        self._binds_class = definition.binding_kind is classmethod
        super().__init__(self._unbound)
        vars(self).update(vars(self._unbound))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._binds_class:
            return self._bind((owner,))
        return self._unbound if instance is None else self._bind((instance,))
