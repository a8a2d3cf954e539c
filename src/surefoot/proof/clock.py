"""A clock that moves only when a test moves it, under the production runtime with its real threads and store."""

import asyncio
import contextvars
import heapq
import itertools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

from surefoot.core.limits import Duration, seconds
from surefoot.engine.flow import block, drive, first
from surefoot.engine.loop_hooks import Hooks
from surefoot.engine.system import Awaited, System, Task, Timer, run_guarded
from surefoot.store import open_store
from surefoot.store.contract import Store

_EXACT_SPAN = 120.0  # a longer advance takes `_COARSE_STEPS` steps, so that a day does not cost a day's polls
_COARSE_STEPS = 200
_APPROACH = 0.75  # of the time left before an expected tick, which is the most that one step may take
_POLLED_WITHIN = 0.25  # seconds, for a worker to act at an expected time and then name the next
_TURNS_WHEN_UNHOOKED = 24
_STUCK_SECONDS = 5.0  # real time after which a thread is taken to be blocked on something of its own


class VirtualClock(System):
    """Deadlines, leases, sleeps and waits follow this clock. Tools wait on it with `sleep` or `aio.sleep`."""

    is_virtual = True

    def __init__(self) -> None:
        super().__init__()
        self._start = 1_800_000_000.0
        self._elapsed = 0.0
        self._due: list[tuple[float, bool, int, float, Timer]] = []
        self._expected: list[float] = []
        self._order = itertools.count()
        self._state = threading.Condition()
        self._busy: set[object] = set()
        self._activity = 0
        self._mine = threading.local()
        self._loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        self.aio = _Awaitable(self)

    def now(self) -> float:
        """Seconds since the epoch."""
        return self._start + self._elapsed

    def monotonic(self) -> float:
        """Seconds since the clock was made."""
        return self._elapsed

    def sleep(self, duration: Duration) -> None:
        block(first(timeout=seconds(duration, "The time to sleep", zero=True), clock=self), self)

    def shift(self, offset: float) -> None:
        """Set the wall clock forward or back, as an administrator might. No time passes."""
        self._start += offset

    def advance(self, duration: Duration = 0) -> None:
        """Let time pass. Returns once everything that fell due has run, and the runtime is at rest again."""
        span = seconds(duration, "The time to advance", zero=True)
        end, step = self._elapsed + span, span / _COARSE_STEPS if span > _EXACT_SPAN else 0.0
        began = self._elapsed
        while True:
            self._come_to_rest()
            with self._state:
                while self._due and self._due[0][4].task is None:
                    heapq.heappop(self._due)
                if not self._due or self._due[0][0] > round(end, 6):
                    self._elapsed = max(self._elapsed, end)
                    return
                _, _, _, when, timer = heapq.heappop(self._due)
                if when > self._elapsed:
                    stride = min(step, self._elapsed - began)  # it grows, so that early timers stay nearly exact
                    self._elapsed = max(when, min(self._elapsed + min(stride, self._longest_stride()), end))
            if task := timer.task:
                run_guarded(task)

    def _longest_stride(self) -> float:
        """Part of the way to what is expected next, so that what is due before it can finish first."""
        while self._expected and self._expected[0] + _POLLED_WITHIN < self._elapsed:
            heapq.heappop(self._expected)
        return (self._expected[0] - self._elapsed) * _APPROACH if self._expected else math.inf

    # The system

    def open_store(self, address: str, *, create: bool) -> Store:
        return open_store(address, create=create, clock=self.now)

    def uses_loop(self, loop: Any) -> None:
        self._loops.add(loop)

    def expect(self, delay: float) -> None:
        with self._state:
            heapq.heappush(self._expected, self._elapsed + max(delay, 0.0))

    def start_timers(self) -> None:
        """They run in `advance`."""

    def at(self, when: float, task: Task, *, last: bool = False) -> Timer:
        timer = Timer(task)
        with self._state:
            heapq.heappush(self._due, (round(when, 6), last, next(self._order), when, timer))
        return timer

    def every(self, interval: float, task: Callable[[], bool]) -> None:
        def poll() -> None:
            if task():
                self.later(interval, poll)

        self.later(interval, poll)

    def spawn(self, task: Task) -> None:
        token = object()
        self._mark(token, busy=True)

        def run() -> None:
            self._mine.token = token
            try:
                task()
            finally:
                self._mine.token = None
                self._mark(token, busy=False)

        super().spawn(run)

    def wait(self, promise: Awaited) -> None:
        token = getattr(self._mine, "token", None)
        if token is None:
            super().wait(promise)
            return
        settled = threading.Event()

        def wake() -> None:
            with self._state:
                self._mark(token, busy=True)
                settled.set()

        promise.then(wake)
        with self._state:
            self._mark(token, busy=settled.is_set())
        settled.wait()

    def _mark(self, token: object, *, busy: bool) -> None:
        with self._state:
            (self._busy.add if busy else self._busy.discard)(token)
            self._activity += 1
            self._state.notify_all()

    def _come_to_rest(self) -> None:
        while True:
            with self._state:
                while self._busy:
                    if not self._state.wait(_STUCK_SECONDS):
                        self._busy.clear()
                seen = self._activity
            if all(map(_is_idle, list(self._loops))) and seen == self._activity:
                return


def _is_idle(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether nobody scheduled anything on the loop in a whole turn. One that cannot be hooked just gets many."""
    answered, had_work = threading.Event(), []

    def look() -> None:
        hooks = Hooks.acquire(loop)
        loop.call_soon(look_again, hooks, hooks.scheduled + 1 if hooks else _TURNS_WHEN_UNHOOKED)

    def look_again(hooks: Hooks | None, count: int) -> None:
        if hooks is None and count:
            loop.call_soon(look_again, None, count - 1)
            return
        if hooks is not None:
            had_work.extend([True] * (hooks.scheduled != count))
            hooks.release()
        answered.set()

    if not loop.is_running():
        return True
    try:
        loop.call_soon_threadsafe(look, context=contextvars.Context())
    except RuntimeError:  # it has just closed
        return True
    return not (answered.wait(_STUCK_SECONDS) and had_work)


class _Awaitable:
    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock

    async def sleep(self, duration: Duration) -> None:
        await drive(first(timeout=seconds(duration, "The time to sleep", zero=True), clock=self._clock))

    async def advance(self, duration: Duration = 0) -> None:
        self._clock.uses_loop(asyncio.get_running_loop())
        await asyncio.to_thread(self._clock.advance, duration)
