"""Builds what a decorator returns: a real function, so that frameworks can inspect it, with methods attached."""

import functools
import types
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from surefoot.api import entry, handle
from surefoot.core.errors import Invalid
from surefoot.core.limits import Duration, seconds
from surefoot.engine.context import workflow_calls
from surefoot.engine.definition import Definition
from surefoot.engine.flow import awaitable, block, blocking, drive
from surefoot.engine.owner.work import Work

if TYPE_CHECKING:
    from surefoot.api.app import App


def decorate(app: "App", definition: Definition) -> Any:
    if definition.binding_kind is staticmethod:
        return staticmethod(_function(app, definition, ()))
    return _Method(app, definition) if definition.parameters.is_method else _function(app, definition, ())


def _function(app: "App", definition: Definition, owner: tuple[Any, ...]) -> Any:
    """`owner` holds the instance of a bound method."""
    is_recorded = definition.kind != "workflow" and definition.make_id is None

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_recorded and (calls := workflow_calls()):
            return calls.blocking(Work(definition, definition.arguments(args, kwargs, calls.execution.max_value_bytes)))
        return block(entry.unrecorded(app._place(), definition, args, kwargs))

    async def call_awaited(*args: Any, **kwargs: Any) -> Any:
        if is_recorded and (calls := workflow_calls()):
            return await calls.awaited(
                Work(definition, definition.arguments(args, kwargs, calls.execution.max_value_bytes))
            )
        return await drive(entry.unrecorded(app._place(), definition, args, kwargs))

    async def aio(*args: Any, **kwargs: Any) -> Any:
        return await call_awaited(*owner, *args, **kwargs)

    async def run(id: str, /, *args: Any, **kwargs: Any) -> Any:
        return await entry.run(app._place(), definition, id, (*owner, *args), kwargs)

    async def start(id: str, /, *args: Any, **kwargs: Any) -> Any:
        return await entry.start(app._place(), definition, id, (*owner, *args), kwargs)

    async def get(id: str, /) -> Any:
        return await handle.get(app._place(), id, definition.name)

    function: Any = functools.wraps(definition.fn)(call_awaited if definition.is_async else call)
    function.fn = types.MethodType(definition.fn, *owner) if owner else definition.fn
    function.aio = aio
    methods = {"workflow": {"run": run, "start": start, "get": get}, "effect": {"once": run, "get": get}, "step": {}}
    for name, flow in methods[definition.kind].items():
        setattr(aio, name, awaitable(flow))
        setattr(function, name, awaitable(flow) if definition.is_async and name != "get" else blocking(flow))
    if definition.kind == "effect":
        function.lookup = functools.partial(_lookup, definition)
    return types.MethodType(function, *owner) if owner else function


def _lookup(definition: Definition, fn: Callable[..., Any] | None = None, /, *, settle: Duration = 60) -> Any:
    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(fn) or definition.lookup is not None:
            raise Invalid(f"{definition.name}.lookup decorates one function, once. Its option is a keyword: settle=.")
        definition.lookup, definition.policy = fn, replace(definition.policy, settle=waited)
        return fn

    waited = seconds(settle, "settle", zero=True)
    return register if fn is None else register(fn)


class _Method(staticmethod):  # type: ignore[type-arg]
    """Binds `.run`, `.once` and the rest to the instance, as Python does for the call itself.

    Its base class only keeps Pydantic from taking it for a field.
    """

    def __init__(self, app: "App", definition: Definition) -> None:
        self._bind = functools.partial(_function, app, definition)
        self._unbound = self._bind(())
        self._binds_class = definition.binding_kind is classmethod
        super().__init__(self._unbound)
        vars(self).update(vars(self._unbound))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._binds_class:
            return self._bind((owner,))
        return self._unbound if instance is None else self._bind((instance,))
