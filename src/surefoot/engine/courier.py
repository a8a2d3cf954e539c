"""Carries work from other threads onto an event loop, and finds the moments when a workflow on it is at rest.

A result is delivered only once the workflow has done all that the previous one set off. Otherwise two results that
were far apart live would arrive together on replay, and `asyncio.wait` or a race could come out differently.
"""

import asyncio
import contextvars
import weakref
from collections import deque
from collections.abc import Callable

from surefoot.engine import loops
from surefoot.engine.context import SCOPE, Scope
from surefoot.engine.system import Task, run_guarded

_MOST_TURNS = 200  # a task that spins on sleep(0) never rests
_TURNS_WHEN_BLIND = 24  # on a loop that does not show what is ready to run


class Courier:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._context = contextvars.Context()
        self._posted: deque[Task] = deque()
        self._arrivals: deque[tuple[Scope, Callable[[], bool]]] = deque()
        self._resting: dict[Scope, tuple[Callable[[], bool], int]] = {}
        self._is_scheduled = False

    def post(self, task: Task) -> None:
        self._posted.append(task)
        self._schedule()

    def when_at_rest(self, scope: Scope, task: Callable[[], bool]) -> None:
        """Run `task` once nothing of the scope's is ready to run, and again so for as long as it returns True."""
        self._arrivals.append((scope, task))
        self._schedule()

    def has_timers(self, scope: Scope) -> bool:
        """Whether the workflow may be in an `asyncio.sleep` or a timeout, which a suspension would lose."""
        timers = loops.timers(self._loop())
        return timers is None or any(context.get(SCOPE) is scope for context in timers)

    def _schedule(self) -> None:
        if self._is_scheduled or (loop := self._loop()) is None:
            return
        self._is_scheduled = True
        try:
            if asyncio._get_running_loop() is loop:
                loop.call_soon(self._run, context=self._context)
            else:
                loop.call_soon_threadsafe(self._run, context=self._context)
        except RuntimeError:  # the loop has closed; the supervisor lets its runs go
            _couriers.pop(loop, None)

    def _run(self) -> None:
        self._is_scheduled = False
        for _ in range(len(self._posted)):
            run_guarded(self._posted.popleft())
        while self._arrivals:
            scope, task = self._arrivals.popleft()
            self._resting.setdefault(scope, (task, 0))
        if not self._resting:
            return
        ready = loops.ready(self._loop())
        busy = {context.get(SCOPE) for context in ready} if ready else ()
        resting, self._resting = self._resting, {}
        for scope, (task, turns) in resting.items():
            if turns < (_TURNS_WHEN_BLIND if ready is None else _MOST_TURNS if scope in busy else 0):
                self._resting[scope] = (task, turns + 1)
            elif task():
                self._resting[scope] = (task, 0)
        if self._resting:
            self._schedule()


_couriers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Courier] = weakref.WeakKeyDictionary()


def courier_for(loop: asyncio.AbstractEventLoop) -> Courier:
    if (courier := _couriers.get(loop)) is None:
        for reference in _couriers.keyrefs():  # what a courier never delivered would keep its closed loop alive
            if (other := reference()) is not None and other.is_closed():
                _couriers.pop(other, None)
        courier = _couriers.setdefault(loop, Courier(loop))
    return courier
