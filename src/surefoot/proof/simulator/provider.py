"""The model and the payment service that the simulated program calls."""

from collections.abc import Callable

import surefoot
from surefoot.proof.simulator.model import FINAL, PAUSE, SLOW_DOWN, Model
from surefoot.proof.simulator.world import World

_DECLINE = "declined"


class Declined(Exception):
    """The provider applied nothing, and will give the same answer to the same key."""


def retry_if(error: BaseException) -> bool | float:
    return PAUSE if SLOW_DOWN in str(error) else FINAL not in str(error)


class Provider:
    """Slow, forgetful of old keys, and while `is_unreliable` given to refusing, hanging and dropping replies."""

    def __init__(self, world: World, model: Model, is_unreliable: Callable[[], bool]) -> None:
        self._world = world
        self._model = model
        self._is_unreliable = is_unreliable
        self.busy_until = 0.0
        self._keys: dict[str, tuple[float, str]] = {}

    async def think(self, name: str) -> str:
        if self._model.is_heard:
            self._model.step_began(surefoot.current().run_id, name)
        surefoot.progress("thinking")
        if self._model.has_budgets:
            surefoot.spend(tokens=20)
        await self._travel()
        if self._misbehaves(0.2):
            raise ValueError(f"The model is overloaded. {self._advice()}")
        return f"thought {self._world.random.getrandbits(32):x}"

    async def send(self, name: str, window: float | None = None) -> str:
        model, current = self._model, surefoot.current()
        if not model.is_heard:
            return ""
        model.effect_began(name, current.attempt, current.key, window)
        if current.attempt == 1:
            model.call_began(current.run_id)
        if model.has_budgets:
            surefoot.spend(tokens=3)
        operation = model.operations[name]
        if self._misbehaves(0.15):
            operation.refused.add(current.attempt)
            raise surefoot.NotApplied(f"The provider is busy. {self._advice()}")
        await self._travel()
        if self._misbehaves(0.1):
            raise ConnectionError("The request was lost.")
        since, receipt = self._keys.get(current.key, (0.0, ""))
        if not (window and receipt and self._world.time - since < window):
            if window and not operation.receipts and self._misbehaves(0.25):
                receipt = _DECLINE
            else:
                operation.receipts.append(receipt := f"receipt {len(operation.receipts) + 1} for {name}")
            self._keys[current.key] = (self._world.time, receipt)
        await self._travel()
        if self._misbehaves(0.1):
            raise ConnectionError(f"The reply was lost. {self._advice()}")
        if receipt == _DECLINE:
            operation.refused.add(current.attempt)
            model.note("decline", name)
            raise Declined(f"The card was declined. {FINAL}")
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
            seconds = self._world.random.uniform(0, 3 if self._misbehaves(0.1) else 0.1)
            self.busy_until = max(self.busy_until, self._world.time + seconds)
            await self._world.delay(seconds)

    def _advice(self) -> str:
        return self._world.random.choice(("", "", FINAL, SLOW_DOWN))

    def _misbehaves(self, probability: float) -> bool:
        return self._is_unreliable() and self._world.chance(probability)
