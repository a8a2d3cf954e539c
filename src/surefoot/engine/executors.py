"""Runs a function of the program's: on the caller's thread, on a daemon thread or in a task.

The run can walk away from each. A task is then cancelled. A thread cannot be, so it is left to run, and counted.
"""

import asyncio
import inspect
import os
import threading
from collections import Counter
from collections.abc import Callable
from contextvars import Context
from typing import Any

from surefoot.core.chain import Key
from surefoot.engine.context import SCOPE, Scope
from surefoot.engine.loop_queue import queue_for, running_loop
from surefoot.engine.system import System, log

MAX_ABANDONED_THREADS = 1000
MAX_ABANDONING_RUNS = 100  # counted apart, so that cancelling one wide run does not stop the process


class Threads:
    """Starts the threads of one engine's bodies, and counts those that were abandoned."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.are_exhausted = False
        self._lock = threading.Lock()
        self._abandoned: dict[Body, Key] = {}
        self._by_run: Counter[Key] = Counter()

    @property
    def abandoned(self) -> int:
        return len(self._abandoned)

    def _count(self) -> None:
        self.are_exhausted = len(self._abandoned) >= MAX_ABANDONED_THREADS or len(self._by_run) >= MAX_ABANDONING_RUNS

    def abandon(self, body: "Body", key: Key, name: str) -> None:
        with self._lock:
            if body.is_over:
                return
            self._abandoned[body] = key
            self._by_run[key] += 1
            self._count()
        message = "Abandoned the thread of %s in run %r; %d such threads are still running."
        log.warning(message, name, key.name, self.abandoned)

    def returned(self, body: "Body") -> None:
        with self._lock:
            if (key := self._abandoned.pop(body, None)) is not None:
                self._by_run -= Counter([key])
                self._count()


class Body:
    """One run of a function. With a `loop`, `_call` returns a coroutine to run there."""

    has_entered = is_over = False
    _task: asyncio.Task[None] | None = None

    def __init__(
        self, threads: Threads, context: Context, scope: Scope, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self._threads = threads
        self._context = context.copy()
        self._context.run(SCOPE.set, scope)
        self._pid = _pid
        self.scope = scope
        self.loop = loop

    def _call(self) -> Any:
        raise NotImplementedError

    def _ended(self, value: Any, error: BaseException | None) -> None:
        """Called once, on the body's own thread or loop, even after `abandon`."""
        raise NotImplementedError

    def start(self) -> None:
        """Raises if no thread can be started."""
        if self.loop is None:
            self._threads.system.spawn(self.run)
        elif running_loop() is self.loop:
            self._create_task()
        else:
            queue_for(self.loop).post(self._create_task)

    def run(self) -> None:
        """On this thread."""
        self.has_entered = True
        try:
            value = self._context.run(self._call)
        except BaseException as error:
            self._end(None, error)
        else:
            self._end(value, None)

    @property
    def has_lost_its_loop(self) -> bool:
        return self.loop is not None and self.loop.is_closed() and not self.is_over

    def abandon(self, key: Key, name: str) -> None:
        if self.scope.is_abandoned or self.is_over:
            return
        self.scope.abandon()
        if self.loop is None:
            self._leave_thread(key, name)
        else:
            queue_for(self.loop).post(self._cancel)

    def _leave_thread(self, key: Key, name: str) -> None:
        self._threads.abandon(self, key, name)

    def _create_task(self) -> None:
        assert self.loop is not None
        if self.scope.is_abandoned:
            self._end(None, asyncio.CancelledError())
        else:
            self._task = self.loop.create_task(self._await(), context=self._context)

    async def _await(self) -> None:
        self.has_entered = True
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
        if self._pid != _pid:  # the body forked, and this is the child, which has no run to go back to
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))
        if self.is_over:
            return
        self.is_over = True
        if self.scope.is_abandoned:
            self._threads.returned(self)
        self._task = None
        self._ended(value, error)


class Function(Body):
    def __init__(
        self,
        threads: Threads,
        context: Context,
        scope: Scope,
        loop: asyncio.AbstractEventLoop | None,
        call: Callable[[], Any],
        on_end: Callable[[Any, BaseException | None], None],
    ) -> None:
        super().__init__(threads, context, scope, loop)
        self._function, self._on_end = call, on_end

    def _call(self) -> Any:
        return self._function()

    def _ended(self, value: Any, error: BaseException | None) -> None:
        on_end = self._on_end
        del self._on_end, self._function, self._context  # they lead back here, and cycles are slow to collect
        on_end(value, error)


def unstarted_coroutine(value: object) -> bool:
    """Close a coroutine that a plain `def` handed back. None of it has run."""
    if inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == inspect.CORO_CREATED:
        value.close()
        return True
    return False


_pid = os.getpid()


def _after_fork() -> None:
    global _pid
    _pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
