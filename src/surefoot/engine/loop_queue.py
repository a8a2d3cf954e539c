"""Carries work from other threads onto an event loop, with one wake-up for all that arrives together."""

import asyncio
import contextvars
import weakref
from collections import deque

from surefoot.engine.system import Task, run_guarded


class LoopQueue:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._context = contextvars.Context()
        self._posted: deque[Task] = deque()
        self._is_scheduled = False

    def post(self, task: Task) -> None:
        """Run a task in a later turn of the loop. If the loop has closed, the engine's tick lets its runs go."""
        self._posted.append(task)
        if self._is_scheduled or (loop := self._loop()) is None:
            return
        try:
            self._is_scheduled = True
            schedule = loop.call_soon if running_loop() is loop else loop.call_soon_threadsafe
            schedule(self._run, context=self._context)
        except RuntimeError:
            forget(loop)
        except BaseException:
            self._is_scheduled = False
            raise

    def _run(self) -> None:
        self._is_scheduled = False
        try:
            for _ in range(len(self._posted)):
                run_guarded(self._posted.popleft())
        except BaseException:  # Ctrl-C: the loop may be run again, and the rest must not be lost
            self.post(lambda: None)
            raise


_queues: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, LoopQueue] = weakref.WeakKeyDictionary()


def queue_for(loop: asyncio.AbstractEventLoop) -> LoopQueue:
    if (queue := _queues.get(loop)) is None:
        for reference in _queues.keyrefs():
            if (other := reference()) is not None and other.is_closed():
                forget(other)
        queue = _queues.setdefault(loop, LoopQueue(loop))
    return queue


def forget(loop: asyncio.AbstractEventLoop) -> None:
    """What was posted to a closed loop would keep it alive."""
    _queues.pop(loop, None)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
