"""The one place where the engine meets the clock, threads, the process table and the store's address.

The virtual clock, the crash test and the simulator each replace some of it.
An app takes `current` when it first uses a store.
"""

import atexit
import contextlib
import heapq
import itertools
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from surefoot.engine import liveness
from surefoot.store import open_store

if TYPE_CHECKING:
    from surefoot.store.contract import Store

log = logging.getLogger("surefoot")

Task = Callable[[], object]

_IDLE_THREAD_SECONDS = 10.0
_READING_THREADS = 8
_SPAWN_RETRY_SECONDS = 0.05


class Awaited(Protocol):
    def then(self, callback: Task) -> None: ...
    def forget(self, callback: Task) -> None: ...


class Timer:
    __slots__ = ("task",)

    def __init__(self, task: Task) -> None:
        self.task: Task | None = task

    def cancel(self) -> None:
        self.task = None


def run_guarded(task: Task) -> None:
    try:
        task()
    except Exception:
        log.exception("Background work failed")


class System:
    is_virtual = False  # under a test's clock. A workflow's asyncio timers then run out by the real one too.

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[queue.SimpleQueue[Task]] = []
        self._reads: deque[Task] = deque()
        self._readers = 0
        self._timers: list[tuple[float, bool, int, Timer]] = []
        self._timers_lock = threading.Lock()  # taken directly, since a `Condition` can be interrupted holding it
        self._timers_changed = threading.Condition(self._timers_lock)
        self._timer_order = itertools.count()
        self._sweep_at = 1024
        self._has_timer_thread = False

    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def point(self, name: str) -> None:
        """A place where the crash test may kill the process: "before commit", "after effect NAME" and so on."""

    def open_store(self, address: str, *, create: bool) -> "Store":
        return open_store(address, create=create)

    def new_owner(self) -> str:
        return liveness.new_owner()

    def is_dead(self, owner: str) -> bool:
        return liveness.is_dead(owner)

    def uses_loop(self, loop: Any) -> None:
        """The runtime is about to run the program's coroutines on this event loop."""

    def expect(self, delay: float) -> None:
        """A poll will have work after this long that is lost if it comes late, so a test's clock must not skip it."""

    def wait(self, promise: Awaited) -> None:
        """Block this thread until the promise is settled."""
        settled = threading.Lock()
        settled.acquire()
        promise.then(settled.release)
        settled.acquire()

    def spawn(self, task: Task) -> None:
        """Run a task on a daemon thread at once. It may block for ever. Raises if no thread can be started."""
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="surefoot", daemon=True).start()
        inbox.put(task)

    def spawn_soon(self, task: Task) -> None:
        """As `spawn`, for work that others wait for: if the process is out of threads, keep trying."""
        try:
            self.spawn(task)
        except (RuntimeError, MemoryError):
            self.later(_SPAWN_RETRY_SECONDS, lambda: self.spawn_soon(task))

    def _serve(self, inbox: queue.SimpleQueue[Task]) -> None:
        while True:
            try:
                run_guarded(inbox.get(timeout=_IDLE_THREAD_SECONDS))
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        return
            else:
                with self._lock:
                    self._idle.append(inbox)

    def offload(self, task: Task) -> None:
        """Run a short blocking task, such as a read, on one of a few threads."""
        readers = self._readers
        try:
            with self._lock:
                self._reads.append(task)
                if self._readers >= _READING_THREADS:
                    return
                self._readers += 1
            self.spawn_soon(self._serve_reads)
        except BaseException:  # counting one too few only allows one more
            self._readers = min(readers, self._readers)
            raise

    def _serve_reads(self) -> None:
        while True:
            with self._lock:
                if not self._reads:
                    self._readers -= 1
                    return
                task = self._reads.popleft()
            run_guarded(task)

    def later(self, delay: float, task: Task) -> Timer:
        return self.at(self.monotonic() + delay, task)

    def at(self, when: float, task: Task, *, last: bool = False) -> Timer:
        """Run a task that never blocks at a monotonic time. `last` lets all else at that instant go first."""
        if not self._has_timer_thread:
            self.start_timers()
        timer = Timer(task)
        with self._timers_lock:
            if len(self._timers) > self._sweep_at:
                self._timers = sorted(entry for entry in self._timers if entry[3].task)
                self._sweep_at = 1024 + 2 * len(self._timers)
            heapq.heappush(self._timers, (when, last, next(self._timer_order), timer))
            if self._timers[0][3] is timer:
                self._timers_changed.notify()
        return timer

    def start_timers(self) -> None:
        """Their thread is also what tries again when no other can be started, so it is worth having early."""
        if not self._has_timer_thread:
            threading.Thread(target=self._serve_timers, name="surefoot timers", daemon=True).start()
            self._has_timer_thread = True  # after a race there are two, which does no harm

    def _serve_timers(self) -> None:
        while True:
            with self._timers_changed:
                while (delay := self._timers[0][0] - time.monotonic() if self._timers else 3600) > 0:
                    self._timers_changed.wait(min(delay, 3600))
                timer = heapq.heappop(self._timers)[3]
            if task := timer.task:
                run_guarded(task)
                del task

    def every(self, interval: float, task: Callable[[], bool]) -> None:
        """Poll: run a task, which may block, again and again until it returns False."""

        def poll() -> None:
            while True:
                time.sleep(interval)
                if not task():
                    return

        self.spawn_soon(poll)


class Pacer:
    """Polls while there is work, and costs nothing otherwise. `task` returns whether any is left."""

    def __init__(self, system: System, interval: float, task: Callable[[], bool]) -> None:
        self._system = system
        self._interval = interval
        self._task = task
        self._lock = threading.Lock()
        self._is_polling = False
        self._is_wanted = False

    def wake(self) -> None:
        was_polling = False
        try:
            with self._lock:
                was_polling, self._is_polling, self._is_wanted = self._is_polling, True, True
            if not was_polling:
                self._system.every(self._interval, self._poll)
        except BaseException:  # two pollers are better than none
            self._is_polling = self._is_polling and was_polling
            raise

    def _poll(self) -> bool:
        was_wanted, self._is_wanted = self._is_wanted, False
        try:
            has_work = self._task()
        except Exception:
            log.exception("Background work failed")
            has_work = True
        with self._lock:
            self._is_polling = has_work or was_wanted or self._is_wanted
            return self._is_polling


current = System()


def install(system: System) -> None:
    global current
    current = system


@contextlib.contextmanager
def installed(system: System) -> Iterator[None]:
    previous = current
    install(system)
    try:
        yield
    finally:
        install(previous)


# Registered now, although the engine loads later, so that the program's own exit handlers run first.
_exit_tasks = contextlib.ExitStack()
atexit.register(_exit_tasks.close)
at_exit = _exit_tasks.callback

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: current._reset())
