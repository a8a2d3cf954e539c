"""One seed's story: a storm of faults over a few runs, then calm, then the audit."""

import contextlib
import gc
import logging
import os
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.engine.system import log
from surefoot.proof.simulator import alerts, audit, going_back, healing, limits, people, runaway
from surefoot.proof.simulator.agent import Agent
from surefoot.proof.simulator.connection import Connection
from surefoot.proof.simulator.faults import Faults
from surefoot.proof.simulator.model import Model, Rule, Violation
from surefoot.proof.simulator.plans import Instruction, Planner
from surefoot.proof.simulator.provider import Provider
from surefoot.proof.simulator.world import Process, World
from surefoot.store.sqlite import SqliteStore

_TIME_TO_REST = 120.0
_MEMORY_DISK = "/dev/shm"  # a simulated crash loses no page of the file, so real syncs would only cost time


class Outcome(NamedTuple):
    seed: int
    violations: list[Violation]
    counts: Counter[str]  # of faults, calls, events and final statuses
    trace: list[str]

    def __str__(self) -> str:
        found = "".join(f"\n  {violation}" for violation in self.violations[:10])
        return f"Seed {self.seed}:{found}\nRepeat it: python -m surefoot.proof.simulator --seed {self.seed} --trace"


def simulate(seed: int) -> Outcome:
    parent = _MEMORY_DISK if os.access(_MEMORY_DISK, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="surefoot-", dir=parent) as folder, _collecting_afterwards():
        return _Simulation(seed, os.path.join(folder, "simulated.db")).play()


class _Simulation:
    def __init__(self, seed: int, path: str) -> None:
        self._seed = seed
        self._planner = Planner(random.Random(f"plans {seed}"), going_back.is_on(seed))
        world = self._world = World(seed)
        self._store = SqliteStore(path, clock=world.wall)
        self._model = Model(world, runaway.is_on(seed), going_back.is_on(seed))
        self._model.has_outage = healing.has_outage(seed)
        self._faults = Faults(world, self._model, self._replace)
        self._provider = Provider(world, self._model, self._faults.provider_is_unreliable)
        self._operator = people.Operator(world, self._model, seed)
        if self._operator.resolves:  # otherwise a parked run would rightly hold up the others for ever
            self._model.limit(limits.bounds_of(seed))
        self._model.alerts = alerts.Alerts() if alerts.is_on(seed) else None
        self._has_handler = False
        self._agents: dict[Process, Agent] = {}
        self._connections: list[Connection] = []
        self._operators_process: Process | None = None
        self._calls: list[tuple[str, Instruction]] = []
        self._last_call = 0.0
        self._storm = world.random.uniform(2, 6)

    def play(self) -> Outcome:
        world, model, handler = self._world, self._model, _Escapes(self._world)
        log.addHandler(handler)
        propagated, log.propagate = log.propagate, False
        try:
            self._begin()
            while world.time < self._storm and self._has_something_to_strike():
                world.run_until(min(world.time + 0.25, self._storm))
            self._faults.is_storming = self._operator.is_meddling = False
            model.note("calm")
            model.calm_since = world.time
            world.run_until(world.time + 0.25)
            may_park = not self._operator.resolves
            while world.time < _TIME_TO_REST and not (model.violations or world.errors or self._is_quiet(may_park)):
                world.run_until(world.time + 0.25)
            if not (model.violations or world.errors):
                self._store.read(lambda reader: audit.audit(reader, model, may_park))
            for fault in self._store.check():
                model.require(False, Rule.VERIFIES, fault)
            for error in world.errors:
                model.require(False, Rule.NO_ERROR, _located(error))
        finally:
            world.end()
            self._store.close()
            for connection in self._connections:
                connection.forget()
            log.removeHandler(handler)
            log.propagate = propagated
        return Outcome(self._seed, list(model.violations), model.counts.copy(), list(model.trace))

    def _has_something_to_strike(self) -> bool:
        """Idle processes cost as much to simulate as busy ones, so a call that is yet to come is made at once."""
        if self._is_quiet(may_park=False) and not self._store.read(audit.has_failed_run):
            if not self._calls:
                return False
            self._call_next()
        return True

    def _is_quiet(self, may_park: bool) -> bool:
        """A process that is paused, or a request on its way, may yet bring a late write."""
        world = self._world
        is_paused = any(each.is_alive and each.paused_until > world.time - 0.1 for each in world.processes.values())
        if is_paused or world.time < self._provider.busy_until + 0.1 or world.time < self._last_call + 0.2:
            return False
        return not self._store.read(lambda reader: audit.restless(reader, may_park) or audit.has_alerts(reader))

    def _begin(self) -> None:
        chance, calls = self._world.random, []
        for _ in range(chance.randint(2, 3)):
            self._boot()
        for number in range(chance.randint(2, 5)):
            job = self._planner.job()
            at = chance.uniform(0, self._storm / 2)
            for _ in range(chance.randint(1, 3)):  # the same call again, at once or later, from any process
                calls.append((at, f"r{number}", job))
                at = chance.choice((at, chance.uniform(at, self._storm)))
        for at, id, job in sorted(calls, key=lambda call: call[0]):
            self._calls.append((id, job))
            self._world.schedule(at, self._call_next)
        if self._model.alerts:
            self._world.schedule(chance.choice((0, 0, chance.uniform(0, self._storm / 2))), self._add_handler)

    def _add_handler(self) -> None:
        self._has_handler = True
        for agent in self._agents.values():
            agent.handle_alerts()

    def _boot(self) -> None:
        world = self._world
        process = Process(world, self._connect)
        agent = self._agents[process] = Agent(self._provider, self._model, world, has_schedule=self._seed % 4 == 3)
        if self._has_handler:
            agent.handle_alerts()
        self._model.note("boot", process.name)
        shift = world.random.uniform(0, self._storm) if world.chance(0.3) else _TIME_TO_REST
        process.start(lambda: people.work(agent, world, shift))
        if self._operators_process is None or not self._operators_process.is_alive:
            self._operators_process = process
            process.start(lambda: self._operator.make_rounds(agent))

    def _connect(self, process: Process) -> Connection:
        self._connections.append(Connection(self._store, process, self._model, self._faults.store_fails))
        return self._connections[-1]

    def _replace(self, dead: Process) -> None:
        self._world.schedule(self._world.time + self._world.random.uniform(0, 1), self._boot)

    def _call_next(self) -> None:
        if self._calls and (alive := [process for process in self._agents if process.is_alive]):
            (id, job), self._last_call = self._calls.pop(0), self._world.time
            process = self._world.random.choice(alive)
            self._model.note("call", f"{id} on {process.name}")
            people.call(self._agents[process], process, id, job)


class _Escapes(logging.Handler):
    """The runtime logs, with its traceback, an exception that it did not expect."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1] and self._world.running:
            self._world.running.report(record.exc_info[1])


def _located(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    return f"{error!r} at " + " < ".join(f"{os.path.basename(each.filename)}:{each.lineno}" for each in frames[::-1])


@contextlib.contextmanager
def _collecting_afterwards() -> Iterator[None]:
    """The collector would run a dead process's `finally` blocks at moments that no seed decides.

    When it runs at last, their complaints about being cut short are beside the point.
    """
    was_enabled, hook = gc.isenabled(), sys.unraisablehook
    gc.disable()
    sys.unraisablehook = lambda unraisable: None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            yield
            gc.collect(0)
            gc.collect(1)  # what those blocks made in their turn
    finally:
        sys.unraisablehook = hook
        if was_enabled:
            gc.enable()
