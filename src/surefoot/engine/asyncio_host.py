"""A workflow's tasks on an event loop: tells the machine when they are idle, and of their timers and thread jobs."""

import asyncio
import contextvars
import functools
import threading
from collections.abc import Callable
from concurrent import futures  # not its thread pool, which cannot be imported once the main thread has ended
from contextvars import Context
from typing import Any

from surefoot.core import messages as m
from surefoot.core.timers import THREAD_JOB
from surefoot.engine.context import RunContext
from surefoot.engine.loop_hooks import Hooks
from surefoot.engine.loop_queue import queue_for, running_loop
from surefoot.engine.mailbox import next_on_this_thread
from surefoot.engine.system import System, log

_MOST_TURNS = 200  # a task that spins on sleep(0) is never idle
_TURNS_WHEN_UNHOOKED = 24
_STANDSTILL_SECONDS = 1.0
_this_thread = threading.local()


def current_job() -> object:
    """The workflow's thread job that this thread is running, if any."""
    return getattr(_this_thread, "job", None)


class AsyncioHost:
    """Make it on the loop's thread. `carry_out`, `deliver` and `close` may come from any."""

    def __init__(self, loop: asyncio.AbstractEventLoop, run: RunContext, system: System, takes_timers: bool) -> None:
        self.loop = loop
        self.hooks = Hooks.acquire(loop)
        self.has_timers = takes_timers and self.hooks is not None
        self._post = run.post
        self._is_virtual = system.is_virtual
        self._queue = queue_for(loop)
        self._clock = None
        if self.hooks is not None and takes_timers and run.rules >= 2:
            self._clock = _Clock(self.hooks.real_time, system.now(), run.run.began)
        self._timers: dict[_Timer | _Job, None] = {}
        self._ready = 0  # callbacks of the workflow's that have yet to run
        self._activity = 0
        if self.hooks is None:
            _warn_unhooked(type(loop).__qualname__)

    def carry_out(self, command: m.Command) -> None:
        if type(command) is m.AskIdle:
            # Not before the mailbox is free, or the answer could be left to this thread, and cross over again.
            next_on_this_thread(self.idle_soon)
        elif type(command) is m.FireTimer:
            self._on_loop(self._fire, command.handle, command.time)
        elif type(command) is m.CancelJob:
            self._on_loop(self._call_off, command.handle)
        elif type(command) is m.ReleaseTimers:
            self._queue.post(self._release_timers)

    def _on_loop(self, task: Callable[..., object], *args: Any) -> None:
        if running_loop() is self.loop:
            task(*args)
        else:
            self._queue.post(functools.partial(task, *args))

    def close(self) -> None:
        self._queue.post(self._close)

    def _close(self) -> None:
        self._release_timers()
        hooks, self.hooks = self.hooks, None
        if hooks is not None:
            hooks.release()

    # Idleness

    def call_soon(self, callback: Callable[..., object], args: tuple[Any, ...], context: Context | None) -> Any:
        assert self.hooks is not None
        self._ready += 1
        self._activity += 1
        return self.hooks.real_call_soon(self._run, callback, args, context=context)

    def _run(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._ready -= 1
        self._activity += 1
        callback(*args)

    def idle_soon(self) -> None:
        self._queue.post(self._check_idle)

    def _check_idle(self, turns: int = 0, activity: int = -1, still: int = 0) -> None:
        still = still + 1 if activity == self._activity else 0
        if still == 2:  # whatever is counted as ready was cancelled
            self._ready = 0
        if turns < (_TURNS_WHEN_UNHOOKED if self.hooks is None else _MOST_TURNS if self._ready > 0 else 0):
            self._queue.post(functools.partial(self._check_idle, turns + 1, self._activity, still))
        else:
            self._post(m.Idle())

    # Results

    def deliver(self, future: "asyncio.Future[Any]", answer: m.Deliver | m.Refuse) -> None:
        self._on_loop(self._deliver, future, answer)

    def _deliver(self, future: "asyncio.Future[Any]", answer: m.Deliver | m.Refuse) -> None:
        if type(answer) is not m.Deliver:
            future.cancel()
        elif not future.done():
            self.advance(answer.time)
            future.set_result((answer.outcome, answer.call))  # with its ticket, which has the future, it is a cycle

    def advance(self, time: float | None) -> None:
        if self._clock is not None and time is not None:
            self._clock.advance(time)

    # Timers and thread jobs

    def time(self) -> float:
        assert self.hooks is not None
        return self.hooks.real_time() if self._clock is None else self._clock.time()

    def call_later(
        self,
        delay: float,
        callback: Callable[..., object],
        args: tuple[Any, ...],
        context: Context | None,
        when: float | None = None,
    ) -> "_Timer":
        when = self.time() + delay if when is None else when
        timer = _Timer(when, callback, args, context or contextvars.copy_context(), self._cancel)
        self._timers[timer] = None
        self._post(m.TimerSet(timer, getattr(callback, "__name__", "callback")[:40], max(delay, 0.0)))
        if self._is_virtual:  # a test need not advance its clock for a short sleep
            Context().run(self.loop.call_later, delay, self._elapse, timer)
        return timer

    def _elapse(self, timer: "_Timer") -> None:
        if timer in self._timers:
            self._post(m.TimerElapsed(timer))

    def start_job(self, executor: Any, func: Callable[..., Any], args: tuple[Any, ...]) -> "asyncio.Future[Any]":
        """The workflow gets a future of ours, which learns of the job's end only in its turn."""
        assert self.hooks is not None
        job = _Job(self.loop.create_future())
        self._timers[job] = None
        self._post(m.TimerSet(job, THREAD_JOB, None))  # ahead of any call that its thread makes
        job.start(self.hooks, executor, func, args)
        job.inner.add_done_callback(lambda _: self._post(m.JobEnded(job)))
        job.outer.add_done_callback(lambda _: self._drop(job))
        return job.outer

    def _call_off(self, job: "_Job") -> None:
        if job.call_off():
            self._post(m.JobCalledOff(job))

    def _drop(self, job: "_Job") -> None:
        """Unless the job has ended, the workflow cancelled its await. If the machine knows the job, it decides."""
        if job in self._timers:
            self._cancel(job)
        else:
            job.inner.cancel()

    def _cancel(self, timer: "_Timer | _Job") -> None:
        if self._timers.pop(timer, False) is None:
            self._post(m.TimerCancelled(timer))

    def _fire(self, timer: "_Timer | _Job", time: float) -> None:
        if self._timers.pop(timer, False) is not None:
            return
        self.advance(time)
        if isinstance(timer, _Job):
            timer.finish()
            return
        if self._clock is not None:
            self._clock.reach(timer.when())
        self.call_soon(timer.run, (), timer.get_context())

    def _release_timers(self) -> None:
        """Clean-up code and tasks that outlive the run still need their timers."""
        if not self.has_timers:
            return
        now, timers = self.time(), self._timers
        self.has_timers, self._timers = False, {}
        for timer in timers:
            if isinstance(timer, _Job):
                timer.inner.add_done_callback(timer.finish)
            else:
                timer.hand_to(self.loop, max(timer.when() - now, 0))


class _Clock:
    """`loop.time()` for workflow code. It stands at the recorded time of the last turn, so a replay sees the same.

    It does start to run if no turn comes for a second, or a loop that waits on nothing but the clock would never end.
    """

    def __init__(self, real_time: Callable[[], float], now: float, began: float) -> None:
        self._real_time = real_time
        self._set_at = real_time()
        self._offset = self._set_at - now  # so that it can be compared with the loop's own
        self._time = began + self._offset

    def time(self) -> float:
        return self._time + max(self._real_time() - self._set_at - _STANDSTILL_SECONDS, 0.0)

    def advance(self, recorded: float) -> None:
        self.reach(recorded + self._offset)

    def reach(self, time: float) -> None:
        self._time, self._set_at = max(self.time(), time), self._real_time()


class _Timer:
    """Stands in for `asyncio.TimerHandle`."""

    __slots__ = ("__weakref__", "_args", "_callback", "_context", "_on_cancel", "_real", "_when")

    def __init__(
        self, when: float, callback: Any, args: tuple[Any, ...], context: Context, on_cancel: Callable[[Any], None]
    ) -> None:
        self._when = when
        self._callback = callback
        self._args = args
        self._context = context
        self._on_cancel = on_cancel
        self._real: asyncio.Handle | None = None

    def when(self) -> float:
        return self._when

    def get_context(self) -> Context:
        return self._context

    def cancelled(self) -> bool:
        return self._callback is None

    def cancel(self) -> None:
        self._callback, self._args = None, ()
        self._on_cancel(self)
        if self._real is not None:
            self._real.cancel()

    def run(self) -> None:
        if self._callback is not None:
            self._callback(*self._args)

    def hand_to(self, loop: asyncio.AbstractEventLoop, delay: float) -> None:
        self._real = loop.call_later(delay, self.run, context=self._context)


class _Job:
    """A function in an executor. `inner` is the executor's future, and `outer` the one that the workflow awaits."""

    def __init__(self, outer: "asyncio.Future[Any]") -> None:
        self.outer = outer
        self._is_ours = False  # it runs through `_run`
        self._decided = threading.Lock()  # taken by whichever comes first: its start, or `call_off`

    def start(self, hooks: Hooks, executor: Any, func: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if executor is None or type(executor) is futures.ThreadPoolExecutor:  # any other may pickle the function
            func, self._is_ours = functools.partial(self._run, func), True
        try:
            self.inner = hooks.real_run_in_executor(executor, func, *args)
        except Exception as error:  # such as a pool that was shut down: the await raises it
            self.inner = self.outer.get_loop().create_future()
            self.inner.set_exception(error)

    def call_off(self) -> bool:
        """Whether it is known never to start."""
        self.inner.cancel()
        return self._is_ours and self._decided.acquire(blocking=False)

    def _run(self, func: Callable[..., Any], *args: Any) -> Any:
        if not self._decided.acquire(blocking=False):
            return None
        _this_thread.job = self
        try:
            return func(*args)
        finally:
            _this_thread.job = None

    def finish(self, _: object = None) -> None:
        if self.inner.cancelled():
            self.outer.cancel()
        elif (error := self.inner.exception()) is not None and not self.outer.done():
            self.outer.set_exception(error)
        elif not self.outer.done():
            self.outer.set_result(self.inner.result())


@functools.cache
def _warn_unhooked(kind: str) -> None:
    log.warning(
        "The event loop %s cannot be hooked. Workflows on it stay in memory while they wait, and their asyncio timers "
        "are not recorded. Use asyncio's own loop or uvloop.",
        kind,
    )
