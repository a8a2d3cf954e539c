"""The model and the payment service that the simulated program calls."""

import math
from collections.abc import Callable

import surefoot
from surefoot.engine.context import SCOPE
from surefoot.proof.simulator.going_back import REVERSAL, is_inquiry
from surefoot.proof.simulator.model import FINAL, PAUSE, SLOW_DOWN, Model, Rule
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
        self._rows: dict[str, str] = {}

    async def think(self, name: str) -> str:
        if self._model.is_heard:
            scope = SCOPE.get()
            assert scope is not None and scope.run is not None
            self._model.step_began(scope.run.key.name, name, scope.run.fence)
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
        model.require(not is_inquiry(current.run_id), Rule.UNDONE, f"{name} was sent in order to settle it")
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
        if self._misbehaves(0.1) or (window and model.has_outage and self._world.time < model.calm_since):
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

    async def reverse(self, receipt: str, name: str, window: float | None) -> str:
        if self._model.is_heard:
            self._model.counts["reversal"] += 1
            is_applied = receipt in self._model.operations[name].receipts
            self._model.require(is_applied, Rule.UNDONE, f"{name} is reversed with {receipt!r}, which it never gave")
        return await self.send(REVERSAL + name, window)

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

    async def transact(self, name: str) -> str:
        """The user's own database, where a row commits together with its key and its result."""
        model, current = self._model, surefoot.current()
        if not model.is_heard:
            return ""
        model.effect_began(name, current.attempt, current.key, math.inf)
        if current.attempt == 1:
            model.call_began(current.run_id)
        await self._travel()
        if current.key not in self._rows:
            if self._misbehaves(0.15) or not model.is_heard:  # a kill before the commit writes nothing
                model.operations[name].refused.update([current.attempt] if model.is_heard else [])
                raise surefoot.NotApplied("The transaction was rolled back.")
            await self._commit(name, current.key)
        await self._travel()
        if self._misbehaves(0.1):
            raise ConnectionError("The commit was not confirmed.")
        return self._rows[current.key]

    async def _commit(self, name: str, key: str) -> None:
        self._rows[key] = self._write_row(name)

    def _write_row(self, name: str) -> str:
        rows = self._model.operations[name].receipts
        self._model.require(not rows, Rule.TRANSACTED, f"{name} wrote a second row")
        self._model.note("row", name)
        rows.append(f"row for {name}")
        return rows[0]

    async def find_row(self, name: str) -> str:
        await self._travel()
        if (row := self._rows.get(surefoot.current().key)) is None:
            self._model.operations[name].cleared.append(surefoot.current().attempt)
            raise surefoot.NotApplied
        return row

    async def _travel(self) -> None:
        if self._world.chance(0.7):
            seconds = self._world.random.uniform(0, 3 if self._misbehaves(0.1) else 0.1)
            self.busy_until = max(self.busy_until, self._world.time + seconds)
            await self._world.delay(seconds)

    def _advice(self) -> str:
        return self._world.random.choice(("", "", FINAL, SLOW_DOWN))

    def _misbehaves(self, probability: float) -> bool:
        return self._is_unreliable() and self._world.chance(probability)
