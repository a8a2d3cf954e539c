"""Runs a function of the user's, as a task or on a daemon thread, so that the run can walk away from it."""

import asyncio
import inspect
import os
from collections.abc import Callable
from contextvars import Context
from typing import Any

from surefoot.engine.context import SCOPE, Scope
from surefoot.engine.courier import courier_for
from surefoot.engine.engine import Engine

OnEnd = Callable[[Any, BaseException | None], None]


class Body:
    """`on_end` gets the value and the exception, on the body's own thread or loop, even after `abandon`."""

    __slots__ = ("_call", "_context", "_engine", "_is_over", "_loop", "_on_end", "_stray", "_task", "is_abandoned")

    def __init__(
        self,
        engine: Engine,
        call: Callable[[], Any],
        context: Context,
        scope: Scope,
        loop: asyncio.AbstractEventLoop | None,
        on_end: OnEnd,
    ) -> None:
        """With a `loop`, `call` returns a coroutine to run there."""
        self._engine = engine
        self._call = call
        self._context = context.copy()
        self._context.run(SCOPE.set, scope)
        self._loop = loop
        self._on_end = on_end
        self._task: asyncio.Task[None] | None = None
        self._is_over = False
        self._stray: list[bool] | None = None  # popped once, by whichever thread comes first
        self.is_abandoned = False

    def start(self, inline: bool = False) -> None:
        if self._loop is None:
            if inline:
                self._run()
            else:
                self._engine.system.spawn(self._run)
        elif asyncio._get_running_loop() is self._loop:
            self._create_task()
        else:
            courier_for(self._loop).post(self._create_task)

    @property
    def has_lost_its_loop(self) -> bool:
        return self._loop is not None and self._loop.is_closed() and not self._is_over

    def abandon(self, what: str) -> None:
        """Cancel a coroutine. A thread cannot be stopped, so it is left to run, and counted."""
        if self.is_abandoned or self._is_over:
            return
        self.is_abandoned = True
        if self._loop is not None:
            courier_for(self._loop).post(self._cancel)
            return
        self._engine.supervisor.thread_abandoned(what)
        self._stray = [True]
        if self._is_over:
            self._uncount()

    def _uncount(self) -> None:
        assert self._stray is not None
        try:
            self._stray.pop()
        except IndexError:
            return
        self._engine.supervisor.thread_returned()

    def _run(self) -> None:
        try:
            value = self._context.run(self._call)
        except BaseException as error:
            self._end(None, error)
        else:
            self._end(value, None)

    def _create_task(self) -> None:
        assert self._loop is not None
        if self.is_abandoned:
            self._end(None, asyncio.CancelledError())
        else:
            self._task = self._loop.create_task(self._await(), context=self._context)

    async def _await(self) -> None:
        try:
            value = await self._call()
        except GeneratorExit:  # collected along with a closed loop
            raise
        except BaseException as error:
            self._end(None, error)
        else:
            self._end(value, None)

    def _cancel(self) -> None:
        if self._task is not None and self._task.cancel():
            # A task that is cancelled before its first step never enters `_await`.
            self._task.add_done_callback(lambda task: self._end(None, asyncio.CancelledError()))

    def _end(self, value: Any, error: BaseException | None) -> None:
        if self._engine.is_inherited:  # the body forked, and this is the child, which has no run to go back to
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))
        if self._is_over:
            return
        self._is_over = True
        if self._stray:
            self._uncount()
        on_end = self._on_end
        del self._on_end, self._call, self._context  # they lead back here, and cycles are slow to collect
        self._task = None
        on_end(value, error)


def unstarted_coroutine(value: object) -> bool:
    """Close a coroutine that a plain `def` handed back. None of it has run."""
    if inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == inspect.CORO_CREATED:
        value.close()
        return True
    return False
