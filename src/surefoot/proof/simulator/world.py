"""Simulated processes. One seeded queue decides what runs when, so a seed repeats a run exactly.

Timers, reads and event loops run on the main thread. A spawned task may block, so it gets a real thread, which runs
only while the main thread waits for it.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import heapq
import itertools
import random
import types
from collections.abc import Callable, Coroutine
from typing import Any

from surefoot.engine import loop_queue, system
from surefoot.engine.system import Awaited, System, Task, Timer
from surefoot.proof.simulator.threads import Ended, Thread, Threads
from surefoot.store.contract import Store

_EPOCH = 1_800_000_000.0
_PREEMPTION = 0.15  # the chance that a thread is overtaken at the edge of a commit or an effect


class World:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.time = 0.0  # the true time, which is also every monotonic clock
        self.skew = 0.0  # how far the wall clock has been set from it
        self.processes: dict[str, Process] = {}
        self.running: Process | None = None
        self.errors: list[BaseException] = []  # that escaped from background work
        self.on_point: Callable[[Process, str], None] = lambda process, name: None
        self._queue: list[tuple[float, int, Process | None, Task]] = []
        self._order = itertools.count()

    def wall(self) -> float:
        return _EPOCH + self.time + self.skew

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def latency(self) -> float:
        """How long a thread takes to get going: mostly no time, and now and then long enough to be overtaken."""
        return self.random.uniform(0, 0.05 if self.chance(0.02) else 0.001)

    async def delay(self, seconds: float) -> None:
        """Take time, as I/O would: a thread blocks, and a task awaits."""
        if self.running is None:
            raise Ended
        if self.running.threads.current:
            self.running.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    def schedule(self, when: float, task: Task, process: "Process | None" = None) -> None:
        heapq.heappush(self._queue, (max(when, self.time), next(self._order), process, task))

    def run_until(self, end: float) -> None:
        while self._queue and self._queue[0][0] <= end:
            self.time, _, process, task = heapq.heappop(self._queue)
            if process is None:
                task()
            elif process.is_alive and process.paused_until > self.time:
                self.schedule(process.paused_until + self.latency(), task, process)
            elif process.is_alive:
                self.run_in(process, task)
        self.time = end

    def run_in(self, process: "Process", task: Task) -> None:
        self.running = process
        try:
            with system.installed(process):
                contextvars.Context().run(task)
        except Exception as error:
            process.report(error)
        finally:
            self.running = None

    def end(self) -> None:
        for process in self.processes.values():
            process.is_alive = False
        self._queue.clear()
        for process in self.processes.values():
            with system.installed(process):
                process.threads.end()
                for task in asyncio.all_tasks(process.loop):
                    with contextlib.suppress(Exception):  # its `finally` blocks have no loop to wait on
                        task.get_coro().close()
            process.loop.close()
            loop_queue.forget(process.loop)


class Process(System):
    """A crash is a process whose tasks no longer run. What is left of its current task reaches nothing outside it."""

    def __init__(self, world: World, connect: Callable[["Process"], Store]) -> None:
        super().__init__()
        self.world = world
        self.name = f"p{len(world.processes) + 1}"
        self.is_alive = True
        self.is_provably_dead = False  # a death on another host shows only as a lease that lapses
        self.paused_until = 0.0
        self.loop = _Loop(self)
        self.threads = Threads()
        self.tasks: list[asyncio.Task[None]] = []
        self._connect = connect
        self._owners = itertools.count(1)
        world.processes[self.name] = self

    def start(self, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.report(error)

        self.tasks.append(self.loop.create_task(main(), context=contextvars.Context()))
        self.tasks[-1].add_done_callback(ended)

    def report(self, error: BaseException) -> None:
        if self.is_alive:
            self.world.errors.append(error)

    def now(self) -> float:
        return self.world.wall()

    def monotonic(self) -> float:
        return self.world.time

    def point(self, name: str) -> None:
        if self.is_alive:
            self.world.on_point(self, name)
        if self.threads.current and (self.paused_until > self.world.time or self.world.chance(_PREEMPTION)):
            self.sleep(0)

    def open_store(self, address: str, *, create: bool) -> Store:
        return self._connect(self)

    def new_owner(self) -> str:
        return f"{self.name}/{next(self._owners)}"

    def is_dead(self, owner: str) -> bool:
        return self.world.processes[process_of(owner)].is_provably_dead

    def wait(self, promise: Awaited) -> None:
        thread = self._blockable()
        promise.then(lambda: self.later(0, lambda: self.threads.resume(thread)))
        thread.pause()

    def sleep(self, seconds: float) -> None:
        thread = self._blockable()
        self.later(seconds, lambda: self.threads.resume(thread))
        thread.pause()

    def _blockable(self) -> Thread:
        if self.threads.current is None:
            raise RuntimeError("A timer, a read or an event loop tried to block.")
        return self.threads.current

    def spawn(self, task: Task) -> None:
        self.later(0, lambda: self.threads.start(task))

    def offload(self, task: Task) -> None:
        self.later(0, task)

    def at(self, when: float, task: Task, *, last: bool = False) -> Timer:
        timer = Timer(task)
        if self.is_alive:
            due = max(when, self.world.time) + self.world.latency()
            self.world.schedule(due, lambda: timer.task and timer.task(), self)
        return timer

    def start_timers(self) -> None:
        """The world's queue runs them."""

    def every(self, interval: float, task: Callable[[], bool]) -> None:
        self.later(interval, lambda: task() and self.every(interval, task))  # type: ignore[func-returns-value]


def process_of(owner: str) -> str:
    return owner.partition("/")[0]


class _Executor(concurrent.futures.Executor):
    def __init__(self, process: Process) -> None:
        self._process = process

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        self._process.spawn(run)
        return future


class _Loop(asyncio.BaseEventLoop):
    """asyncio's own loop without I/O, which takes one turn each time the world's queue says so."""

    def __init__(self, process: Process) -> None:
        super().__init__()
        self._process = process
        self._selector = types.SimpleNamespace(select=lambda timeout: [])
        self._has_turn = False

    def time(self) -> float:
        return self._process.world.time

    def call_soon(self, *args: Any, **kwargs: Any) -> asyncio.Handle:  # type: ignore[override]
        self._write_to_self()
        return super().call_soon(*args, **kwargs)

    def call_at(self, when: float, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self._process.at(when, self._write_to_self)
        return super().call_at(when, *args, **kwargs)

    def run_in_executor(self, executor: Any, *job: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        return super().run_in_executor(_Executor(self._process), *job)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if "handle" in context:  # the rest are remarks on tasks that nobody awaited, which a halted run leaves
            self._process.report(context["exception"])

    def _write_to_self(self) -> None:
        if not self._has_turn:
            self._has_turn = True
            self._process.later(0, self._turn)

    def _process_events(self, events: object) -> None:
        pass

    def _turn(self) -> None:
        self._has_turn = False
        self.stop()
        self.run_forever()

    def __del__(self, *_: object) -> None:
        """It holds nothing to close."""
