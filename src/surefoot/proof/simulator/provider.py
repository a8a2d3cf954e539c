"""The model and the payment service that the simulated program calls."""

from collections.abc import Callable

import surefoot
from surefoot.proof.simulator.model import Model
from surefoot.proof.simulator.world import World


class Provider:
    """Slow, forgetful of old keys, and while `is_unreliable` given to refusing, hanging and dropping replies."""

    def __init__(self, world: World, model: Model, is_unreliable: Callable[[], bool]) -> None:
        self._world = world
        self._model = model
        self._is_unreliable = is_unreliable
        self._keys: dict[str, tuple[float, str]] = {}

    async def think(self, name: str) -> str:
        if self._model.is_heard:
            self._model.step_began(surefoot.current().run_id, name)
        surefoot.progress("thinking")
        await self._travel()
        if self._misbehaves(0.2):
            raise ValueError("The model is overloaded.")
        return f"thought {self._world.random.getrandbits(32):x}"

    async def send(self, name: str, window: float | None = None) -> str:
        model, current = self._model, surefoot.current()
        if not model.is_heard:
            return ""
        model.effect_began(name, current.attempt, current.key, window)
        operation = model.operations[name]
        if self._misbehaves(0.15):
            operation.refused.add(current.attempt)
            raise surefoot.NotApplied("The provider is busy.")
        await self._travel()
        if self._misbehaves(0.1):
            raise ConnectionError("The request was lost.")
        since, receipt = self._keys.get(current.key, (0.0, ""))
        if not (window and receipt and self._world.time - since < window):
            receipt = f"receipt {len(operation.receipts) + 1} for {name}"
            operation.receipts.append(receipt)
            self._keys[current.key] = (self._world.time, receipt)
        await self._travel()
        if self._misbehaves(0.1):
            raise ConnectionError("The reply was lost.")
        return receipt

    async def find(self, name: str) -> str | None:
        await self._travel()
        operation = self._model.operations[name]
        if self._misbehaves(0.2) or not self._model.is_heard:
            return None
        self._model.note("lookup", name)
        if operation.receipts:
            return operation.receipts[0]
        operation.cleared.append(surefoot.current().attempt)
        raise surefoot.NotApplied("There is no such request.")

    async def _travel(self) -> None:
        if self._world.chance(0.7):
            await self._world.delay(self._world.random.uniform(0, 3 if self._misbehaves(0.1) else 0.1))

    def _misbehaves(self, probability: float) -> bool:
        return self._is_unreliable() and self._world.chance(probability)
