"""Looks after the runs that this process holds, on a thread of its own: their leases, deadlines and feeds."""

import threading
from typing import TYPE_CHECKING

from surefoot.core.chain import Key
from surefoot.core.errors import StoreError
from surefoot.engine.flow import launch
from surefoot.engine.owner import lease
from surefoot.engine.system import Pacer, log

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine
    from surefoot.engine.owner.execution import Execution

TICK_SECONDS = 0.05
MAX_ABANDONED_THREADS = 100


class Supervisor:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._held: dict[Key, tuple[Execution, ...]] = {}
        self._is_renewing = False
        self._pacer = Pacer(engine.system, TICK_SECONDS, self._tick)
        self.abandoned_threads = 0

    def add(self, execution: "Execution") -> None:
        with self._lock:
            self._held[execution.key] = (*self.holding(execution.key), execution)
        self._pacer.wake()
        self._engine.watcher.pacer.wake()

    def remove(self, execution: "Execution") -> None:
        with self._lock:
            others = tuple(each for each in self._held.pop(execution.key, ()) if each is not execution)
            if others:
                self._held[execution.key] = others

    def holding(self, key: Key) -> tuple["Execution", ...]:
        return self._held.get(key, ())

    def executions(self) -> list["Execution"]:
        with self._lock:
            return [execution for held in self._held.values() for execution in held]

    def is_winding_down(self) -> bool:
        return any(execution.halted and not execution.done.done for execution in self.executions())

    def report_outage(self, error: StoreError) -> None:
        log.warning("%s", error)
        for execution in self.executions():
            execution.report_outage(error)

    def thread_abandoned(self, what: str) -> None:
        with self._lock:
            self.abandoned_threads += 1
        log.warning("Abandoned the thread of %s; %d such threads are still running.", what, self.abandoned_threads)

    def thread_returned(self) -> None:
        with self._lock:
            self.abandoned_threads -= 1

    def _tick(self) -> bool:
        executions = self.executions()
        for execution in executions:
            execution.tend()
        now, length = self._engine.system.monotonic(), self._engine.settings.lease
        if not self._is_renewing and any(each.lease.until - now <= length * 2 / 3 for each in executions):
            self._is_renewing = True
            launch(self._renew([each for each in executions if each.lease.until - now <= length * 5 / 6], now))
        return bool(executions)

    async def _renew(self, executions: list["Execution"], started: float) -> None:
        try:
            renewal = lease.renew(self._engine, [execution.lease for execution in executions])
            for execution in executions:
                execution.feed.heartbeat()
            await renewal
            for execution in executions:
                execution.lease.renewed(started)
        finally:
            self._is_renewing = False
