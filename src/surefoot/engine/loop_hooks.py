"""Shadows five public methods of an event loop, so that Surefoot sees what workflow code schedules on it.

The hooks are attributes of the loop object, and are removed when its last workflow leaves. They act only on calls made
in a workflow's context. Any other code pays for one look at a context variable, and gets the loop's own behaviour.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

from surefoot.engine.context import SCOPE

_NAMES = ("call_soon", "call_later", "call_at", "time", "run_in_executor")


class Hooks:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.scheduled = 0  # callbacks, by anyone
        self.real_call_soon = loop.call_soon
        self.real_call_later = loop.call_later
        self.real_time = loop.time
        self._real_call_at = loop.call_at
        self.real_run_in_executor = loop.run_in_executor
        self._loop = loop
        self._users = 0
        self._shadowed = {name: vars(loop).get(name) for name in _NAMES}  # by a tracer, perhaps
        for name in _NAMES:
            setattr(loop, name, getattr(self, name))

    @classmethod
    def acquire(cls, loop: asyncio.AbstractEventLoop) -> "Hooks | None":
        """None for a loop that takes no attributes. Call on the loop's thread."""
        hooks = getattr(loop.call_soon, "__self__", None)
        try:
            hooks = hooks if isinstance(hooks, cls) else cls(loop)
        except (AttributeError, TypeError):
            return None
        hooks._users += 1
        return hooks

    def release(self) -> None:
        self._users -= 1
        attributes = vars(self._loop)
        if self._users or any(getattr(attributes.get(name), "__self__", None) is not self for name in _NAMES):
            return  # whoever hooked the loop after us still calls these
        for name, shadowed in self._shadowed.items():
            if shadowed is None:
                delattr(self._loop, name)
            else:
                setattr(self._loop, name, shadowed)

    def _host(self, context: Context | None) -> Any:
        scope = SCOPE.get() if context is None else context.get(SCOPE)
        host = None if scope is None or scope.workflow is None else scope.workflow.host
        return host if host is not None and host.hooks is self else None

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Context | None = None) -> asyncio.Handle:
        self.scheduled += 1
        scope = SCOPE.get() if context is None else context.get(SCOPE)
        if scope is not None and scope.workflow is not None and (host := scope.workflow.host) and host.hooks is self:
            return host.call_soon(callback, args, context)  # type: ignore[no-any-return]
        return self.real_call_soon(callback, *args, context=context)

    def call_later(
        self, delay: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> Any:
        if (host := self._host(context)) and host.has_timers:
            return host.call_later(delay, callback, args, context)
        return self.real_call_later(delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None) -> Any:
        if (host := self._host(context)) and host.has_timers:
            return host.call_later(when - host.time(), callback, args, context, when)
        return self._real_call_at(when, callback, *args, context=context)

    def time(self) -> float:
        host = SCOPE.get() and self._host(None)
        return host.time() if host and host.has_timers else self.real_time()

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
        if (host := self._host(None)) and host.has_timers:
            return host.start_job(executor, func, args)  # type: ignore[no-any-return]
        return self.real_run_in_executor(executor, func, *args)
