"""What goes wrong, and how often. Each seed turns on its own subset, since faults all at once hide one another."""

from collections.abc import Callable

from surefoot.proof.simulator.agent import LEASE
from surefoot.proof.simulator.model import Model
from surefoot.proof.simulator.world import Process, World


class Faults:
    def __init__(self, world: World, model: Model, on_crash: Callable[[Process], None]) -> None:
        self.is_storming = True
        self._world = world
        self._model = model
        self._on_crash = on_crash
        self._cut_off: dict[Process, float] = {}
        self._kinds = [
            kind for kind in (self._crash, self._pause, self._cut_store, self._set_clock) if world.chance(0.6)
        ]
        self._point_rate = world.random.choice((0, 0.01, 0.04))
        self._store_rate = world.random.choice((0, 0.01, 0.1))
        self._has_bad_provider = world.chance(0.7)
        world.on_point = self._at_point
        world.schedule(0.1, self._strike)

    def provider_is_unreliable(self) -> bool:
        return self.is_storming and self._has_bad_provider

    def store_fails(self, process: Process, fault: str) -> bool:
        if self._cut_off.get(process, 0) > self._world.time:
            return True
        if fails := self.is_storming and self._world.chance(self._store_rate):
            self._model.note(fault)
        return fails

    def _strike(self) -> None:
        world = self._world
        if self.is_storming:
            alive = [process for process in world.processes.values() if process.is_alive]
            if self._kinds and alive:
                world.random.choice(self._kinds)(world.random.choice(alive))
            world.schedule(world.time + world.random.expovariate(1.5), self._strike)

    def _at_point(self, process: Process, point: str) -> None:
        """Aim at the edges of commits and effects, which chance alone would seldom hit."""
        if self.is_storming and self._kinds and self._world.chance(self._point_rate * (4 if "effect" in point else 1)):
            self._world.random.choice(self._kinds)(process)

    def _crash(self, process: Process) -> None:
        self._model.note("crash", process.name)
        process.is_alive, process.is_provably_dead = False, self._world.chance(0.5)
        self._on_crash(process)

    def _pause(self, process: Process) -> None:
        process.paused_until = max(process.paused_until, self._soon(3 * LEASE))
        self._model.note("pause", f"{process.name} until {process.paused_until:.3f}")

    def _cut_store(self, process: Process) -> None:
        self._cut_off[process] = self._soon(6 * LEASE)
        self._model.note("outage", f"for {process.name} until {self._cut_off[process]:.3f}")

    def _set_clock(self, process: Process) -> None:
        jump = self._world.random.uniform(-2 * LEASE, 4 * LEASE)
        self._world.skew += jump
        self._model.note("clock jump", f"{jump:+.3f}")

    def _soon(self, longest: float) -> float:
        return self._world.time + self._world.random.uniform(0, longest)
