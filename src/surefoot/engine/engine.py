"""One app's use of one store in one process: its database, the runs that it owns, their leases, and the idle ones."""

import operator
import os
import threading
import time
import weakref
from collections import OrderedDict

from surefoot.core import messages as m
from surefoot.core import permits
from surefoot.core.chain import Key
from surefoot.core.phases import Phase, Stop
from surefoot.core.status import Status
from surefoot.engine import system
from surefoot.engine.database import Database, close_unused
from surefoot.engine.definition import Definition
from surefoot.engine.executors import Threads
from surefoot.engine.flow import launch
from surefoot.engine.request import Pool, Request
from surefoot.engine.runner import Runner
from surefoot.engine.settings import Settings
from surefoot.engine.sweeper import Sweeper
from surefoot.engine.system import Pacer
from surefoot.engine.transaction import reseed_stamps
from surefoot.store.committer import Committer
from surefoot.store.contract import Store

TICK_SECONDS = 0.05
MOST_RUNS_A_TICK = 100  # that are checked, or have their feed written. More take turns, so that the cost is bounded
MOST_CACHED_TASKS = 1000
MOST_CACHED_THREADS = 32
_EXIT_PATIENCE = 2.0
_FED_AT = operator.attrgetter("fed_at")
_LEASE_UNTIL = operator.attrgetter("machine.lease_until")


class Engine:
    def __init__(self, address: str, settings: Settings) -> None:
        self.address = address
        self.settings = settings
        self.system = system.current
        self.db = db = Database(address, settings, self.system)
        self.sweeper = Sweeper(db)
        self.threads = Threads(self.system)
        self.open, self.has_store, self.close = db.open, db.has_store, db.close
        self.read, self.commit, self.submit, self.transact = db.read, db.commit, db.submit, db.transact
        self.flush, self.offload, self.pause, self.watcher = db.flush, db.offload, db.pause, db.watcher
        self._lock = threading.Lock()
        self._owned: dict[Runner, None] = {}
        self._cached: tuple[OrderedDict[Key, Runner], ...] = (OrderedDict(), OrderedDict())  # `def`, and `async def`
        self._unchecked: list[Runner] = []  # in this round of ticks
        self._is_renewing = False
        self._pacer = Pacer(self.system, TICK_SECONDS, self._tick)
        _engines.add(self)

    @property
    def store(self) -> Store:
        return self.db.store

    @property
    def committer(self) -> Committer:
        return self.db.committer

    @property
    def is_open(self) -> bool:
        return self.db.is_open

    # Runs that this process owns

    def runners(self) -> list[Runner]:
        return list(self._owned)

    def add(self, runner: Runner) -> None:
        """Look after a runner until it releases its run."""
        self._owned[runner] = None
        runner.released.then(lambda: self._remove(runner))
        self.watcher.add(runner.key, runner)
        if runner.released.done:
            self.watcher.remove(runner)
        self._pacer.wake()

    def _remove(self, runner: Runner) -> None:
        del self._owned[runner]
        self.watcher.remove(runner)
        if runner.released.result():
            self._cache(runner)

    def _tick(self) -> bool:
        runners, now = self.runners(), self.system.monotonic()
        self._unchecked = self._unchecked or runners.copy()
        checked, self._unchecked = self._unchecked[:MOST_RUNS_A_TICK], self._unchecked[MOST_RUNS_A_TICK:]
        for runner in filter(self._owned.__contains__, checked):
            runner.check_stranded()
            if runner.machine.run.permits and permits.is_waiting(runner.machine.run):
                self.sweeper.sweep_soon()
        for runner in runners:
            if runner.is_active:
                runner.tick_if_due(now + 2 * TICK_SECONDS)
        for runner in sorted((each for each in runners if each.has_feed), key=_FED_AT)[:MOST_RUNS_A_TICK]:
            runner.write_feed()
        self._renew_if_due(runners, now)
        self.flush()  # in case a thread was interrupted between queueing a write and committing it
        return bool(runners or self._unchecked)

    def _renew_if_due(self, runners: list[Runner], now: float) -> None:
        """A lease is renewed when a third of it is gone, along with all that have lost a sixth."""
        lease = self.settings.lease
        if runners and not self._is_renewing and min(map(_LEASE_UNTIL, runners)) - now <= lease * 2 / 3:
            self._is_renewing = True
            launch(self._renew([each for each in runners if each.machine.lease_until - now <= lease * 5 / 6], now))

    async def _renew(self, runners: list[Runner], started: float) -> None:
        try:
            claims = [(runner.key, runner.machine.fence) for runner in runners]
            renewal = self.submit(lambda writer: writer.renew(self.db.owner, claims, self.settings.lease))
            for runner in runners:
                runner.post(m.Heartbeat())
            await renewal
            for runner, (_, fence) in zip(runners, claims, strict=True):
                runner.post(m.Renewed(fence, started))
        finally:
            self._is_renewing = False

    # Runs that a worker released while they wait, and whose workflows are still in memory

    def _cache(self, runner: Runner) -> None:
        is_async = runner.context.request.loop is not None
        cache, most = self._cached[is_async], MOST_CACHED_TASKS if is_async else MOST_CACHED_THREADS
        with self._lock:
            evicted = [cache.pop(runner.key)] if runner.key in cache else []
            cache[runner.key] = runner
            if len(cache) > most:
                evicted.append(cache.popitem(last=False)[1])
        for each in evicted:
            evict(each)

    def take_cached(self, request: Request) -> Runner | None:
        """The runner that can go on with this request, if any. The caller must resume it or evict it."""
        with self._lock:
            runner = self._cached[request.loop is not None].pop(request.key, None)
        if runner is None:
            return None
        before = runner.context.request
        is_alike = (before.definition, before.loop, before.pool) == (request.definition, request.loop, request.pool)
        if is_alike and not request.is_resident:
            return runner
        evict(runner)
        return None

    def cached_definition(self, key: Key) -> Definition | None:
        runner = self._cached[False].get(key) or self._cached[True].get(key)
        return runner.context.request.definition if runner else None

    def evict_all(self, pool: Pool) -> list[Runner]:
        with self._lock:
            runners = [each for cache in self._cached for each in cache.values() if each.context.request.pool is pool]
        return self._evict(runners)

    async def evict_stale(self) -> None:
        """Let go of the workflows whose runs were ended or stopped elsewhere."""
        with self._lock:
            runners = {key: runner for cache in self._cached for key, runner in cache.items()}
        for key, runner in runners.items():
            if runner.machine.phase is Phase.WAKING and (pool := runner.context.request.pool):
                pool.wake(key)  # it moved just before it was cached
        heads = await self.read(lambda reader: reader.heads(list(runners))) if runners else {}
        live = (Status.WAITING, Status.QUEUED, Status.RUNNING)
        kept = {key for key, head in heads.items() if head.summary is not None and head.summary.status in live}
        self._evict([runner for key, runner in runners.items() if key not in kept])

    def _evict(self, runners: list[Runner]) -> list[Runner]:
        with self._lock:
            taken = [cache.pop(each.key) for each in runners for cache in self._cached if cache.get(each.key) is each]
        for runner in taken:
            evict(runner)
        return taken


def evict(runner: Runner) -> None:
    runner.post(m.StopRun(Stop.WAITING))


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@system.at_exit
def _close_all() -> None:
    """Let interrupted runs record that they stopped, then leave each SQLite store whole in its one file."""
    engines = [engine for engine in _engines if not engine.db.is_inherited]
    until = time.monotonic() + _EXIT_PATIENCE
    while time.monotonic() < until and any(each.machine.stop for engine in engines for each in engine.runners()):
        time.sleep(0.01)
    for engine in engines:
        engine.close()
    close_unused()


def _after_fork() -> None:
    reseed_stamps()
    for engine in _engines:
        engine.db.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
