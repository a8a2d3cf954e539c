"""The program that each simulated process runs, written on the public API, with the provider that it calls."""

import asyncio
import contextlib
import zlib
from collections.abc import Callable
from typing import Any

import surefoot
from surefoot.proof.simulator.model import Model
from surefoot.proof.simulator.plans import EFFECTS, Instruction
from surefoot.proof.simulator.world import World

LEASE = 1.0
WINDOW = 3.0
SIGNAL = "go"
TALLY = "tally"
# What a call may raise by design. Anything else is a finding.
FAILURES = (surefoot.NotApplied, surefoot.StepFailed, surefoot.Cancelled, ValueError, TimeoutError)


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
            await asyncio.sleep(self._world.random.uniform(0, 3 if self._misbehaves(0.1) else 0.1))

    def _misbehaves(self, probability: float) -> bool:
        return self._is_unreliable() and self._world.chance(probability)


class Agent:
    """One process's app."""

    def __init__(self, provider: Provider, model: Model) -> None:
        app = self.app = surefoot.App("simulated", lease=LEASE, replay_timeout=3)
        self.model = model

        @app.step(name="step", retries=1, backoff=0.05, deadline=0.5, grace=0.2, on_stall="retry")
        async def step(name: str) -> str:
            return await provider.think(name)

        @app.effect(name="plain", retries=1, backoff=0.05, deadline=0.5)
        async def plain(name: str) -> str:
            return await provider.send(name)

        @app.effect(name="keyed", retries=1, backoff=0.05, timeout=1.5, dedupe_window=WINDOW)
        async def keyed(name: str) -> str:
            return await provider.send(name, WINDOW)

        @app.effect(name="looked_up", backoff=0.05, deadline=1, grace=0.2, on_stall="retry")
        async def looked_up(name: str) -> str:
            return await provider.send(name)

        @looked_up.lookup(settle=0.5)
        async def find(name: str) -> str | None:
            return await provider.find(name)

        @app.workflow(name="follow")
        async def follow(plan: list[Instruction]) -> str:
            performance = _Performance(self)
            await performance.follow(plan, surefoot.current().run_id)
            return performance.digest

        self.step = step
        self.effects = dict(zip(EFFECTS, (plain, keyed, looked_up), strict=True))
        self.follow = follow


class _Performance:
    """Each call's argument holds a digest of all earlier results in order, so a replay that strays cannot match."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._model = agent.model
        self.digest = "0"

    async def follow(self, plan: list[Instruction], path: str) -> None:
        for index, instruction in enumerate(plan):
            place = f"{path}.{index}"
            try:
                result = await self._perform(instruction, place, f"{place}~{self.digest}")
            except FAILURES as error:
                if instruction.is_fatal:
                    raise
                result = type(error).__name__
            self.digest = f"{zlib.crc32(f'{self.digest} {result}'.encode()) & 0xFFFF:x}"

    async def _perform(self, instruction: Instruction, place: str, name: str) -> object:
        agent, model, kind = self._agent, self._model, instruction.kind
        result: Any
        match kind:
            case "step":
                model.was_given(name, result := await agent.step(name))
            case "plain" | "keyed" | "looked_up":
                model.was_given_receipt(name, result := await agent.effects[kind](name))
            case "once":
                effect = agent.effects[EFFECTS[zlib.crc32(name.encode()) % len(EFFECTS)]]
                model.was_given_receipt(name, result := await effect.once(name, name))
            case "child":
                model.was_given(name, result := await agent.follow.run(name, instruction.parts[0]))
            case "start":
                child = await agent.follow.start(name, instruction.parts[0])
                model.was_given(name, result := await child.aio.result())
            case "sleep":
                await surefoot.aio.sleep(instruction.seconds)
                result = None
            case "wait":
                timeout = None if instruction.is_fatal else instruction.seconds
                result = await surefoot.aio.wait(SIGNAL, int, details=name, timeout=timeout)
            case "add":
                model.was_given(name, result := await agent.app.state(TALLY, checkpoint_every=3).aio.add(name, 1))
                model.tallied.update([name] if model.is_heard else [])
            case "now":
                result = surefoot.now()
            case "gather" | "race":
                result = await self._branch(instruction, place)
            case _:
                inner = instruction.parts[0][0]
                if kind == "wait_for_twice":  # the identical call takes up an effect whose await was cancelled
                    with contextlib.suppress(TimeoutError):
                        return await self._within(instruction.seconds, inner, place, name)
                    name += "+" if inner.kind == "step" else ""
                result = await self._within(instruction.seconds, inner, place, name)
        return result

    async def _within(self, seconds: float, instruction: Instruction, place: str, name: str) -> object:
        began = asyncio.get_running_loop().time()
        try:
            return await asyncio.wait_for(self._perform(instruction, place, name), seconds)
        except TimeoutError:
            self._model.timed_out(surefoot.current().run_id, began)
            raise

    async def _branch(self, instruction: Instruction, place: str) -> object:
        tasks = [
            asyncio.ensure_future(self.follow(part, f"{place}{'abc'[index]}"))
            for index, part in enumerate(instruction.parts)
        ]
        if instruction.kind == "gather":
            return [type(each).__name__ for each in await asyncio.gather(*tasks, return_exceptions=True)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return [task.done() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
