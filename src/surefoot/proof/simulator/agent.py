"""The program that each simulated process runs, written on the public API.

Each function is written once, as a coroutine, and registered as an `async def` and as a `def`. In the `def` form every
await blocks instead of suspending, so `finish` runs the coroutine to its end in one go.
"""

import asyncio
import contextlib
import functools
import re
import zlib
from collections.abc import Callable, Coroutine, Iterator
from datetime import datetime
from typing import Any, TypeVar

import surefoot
from surefoot.core import events
from surefoot.proof.simulator import alerts, healing, runaway
from surefoot.proof.simulator.going_back import REVERSAL, Place
from surefoot.proof.simulator.model import Model, Rule
from surefoot.proof.simulator.plans import EFFECTS, Instruction
from surefoot.proof.simulator.provider import Declined, Provider, retry_if
from surefoot.proof.simulator.world import World

T = TypeVar("T")

LEASE = 1.0
WINDOW = 3.0
SIGNAL = "go"
APPROVAL = "ok"
TALLY = "tally"
TICKED = "ticked"
# What a call may raise by design. Anything else is a finding.
FAILURES = (surefoot.NotApplied, surefoot.StepFailed, surefoot.Cancelled, ValueError, TimeoutError, Declined)

_EARLY_SECONDS = "1-3 0 8 15 1 *"  # of the world's clock
_MOST_POLLS = 8
_CALLS_OF_AN_OLD_RUN = 50
_RETRIED = {"retries": 1, "backoff": 0.05, "retry_if": retry_if}
_OPTIONS: dict[str, dict[str, Any]] = {
    "step": _RETRIED | {"deadline": 0.5, "grace": 0.2, "on_stall": "retry"},
    "plain": _RETRIED | {"deadline": 0.5},
    "keyed": _RETRIED | {"timeout": 1.5, "declined": (Declined,)},
    "looked_up": _RETRIED | {"retries": 0, "deadline": 1, "grace": 0.2, "on_stall": "retry"},
    "transacted": _RETRIED | healing.TRANSACTION,
    "by_name": _RETRIED | {"deadline": 0.5, "match": "name"},
    "nesting": _RETRIED | {"deadline": 2, "grace": 0.2, "on_stall": "retry"},
    "undoing": {"raises": (Declined,), "timeout": 4, "undo": True},
    "follow": {"raises": (Declined,)},
    "hurried": {"raises": (Declined,), "timeout": 1.5},
}


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError("Code that should block has suspended.")


def _as_def(function: Callable[..., Coroutine[Any, Any, T]]) -> Callable[..., T]:
    @functools.wraps(function)
    def blocking(*args: Any, **kwargs: Any) -> T:
        return finish(function(*args, **kwargs))

    return blocking


class Caller:
    """Uses a method of Surefoot's in its blocking form, or in the awaitable one under `.aio`."""

    def __init__(self, *, is_blocking: bool) -> None:
        self.is_blocking = is_blocking

    async def use(self, target: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if self.is_blocking:
            return getattr(target, method)(*args, **kwargs)
        return await getattr(target.aio, method)(*args, **kwargs)


class Agent:
    """One process's app."""

    def __init__(self, provider: Provider, model: Model, world: World, *, has_schedule: bool = False) -> None:
        self.app = surefoot.App("simulated", lease=LEASE, replay_timeout=3)
        self.model = model
        self.world = world
        self.functions: dict[tuple[str, bool], Any] = {}  # by kind, and whether it is a `def`
        for is_def in (False, True):
            self._register(provider, is_def)
        self.prompt = world.random.random()  # as if each process were another deploy
        self.ping = self.app.step(name="ping")(lambda place: None)
        if has_schedule:
            self._schedule()

    def _schedule(self) -> None:
        @self.app.schedule(_EARLY_SECONDS, overlap="queue")
        @self.app.workflow(name=TICKED)
        def ticked(at: datetime) -> None:
            with contextlib.suppress(*FAILURES):
                self.functions["keyed", True](f"tick {at.second}")

    def handle_alerts(self) -> None:
        """Its own effect can fail or be unknown, which must start no handler."""

        async def page(update: surefoot.Update) -> None:
            if update.kind in ("unknown", "failed"):
                await self.functions["plain", False](surefoot.current().run_id)

        self.app.on(*alerts.KINDS)(self.app.workflow(name=alerts.HANDLER)(page))

    def _register(self, provider: Provider, is_def: bool) -> None:
        async def think(name: str) -> str:
            return await provider.think(name)

        async def think_by_name(name: str, prompt: float) -> str:
            return await provider.think(name)

        async def think_and_act(name: str) -> str:
            inner, model = f"{name}!", self.model
            if model.is_heard:
                model.call_made(inner, model.past.places[name])
            thought = await provider.think(name)
            with self.expecting_conflict(inner), model.asking_for(inner):
                receipt = await Caller(is_blocking=is_def).use(self.effect_for(inner, is_def), "once", inner, inner)
            model.was_given_receipt(inner, receipt)
            return thought

        async def send(name: str) -> str:
            return await provider.send(name)

        async def send_with_key(name: str) -> str:
            return await provider.send(name, window)

        async def find(name: str) -> str | None:
            return await provider.find(name)

        async def transact(name: str) -> str:
            return await provider.transact(name)

        async def find_row(name: str) -> str:
            return await provider.find_row(name)

        async def follow(plan: list[Instruction], path: str = "", digest: str = "0") -> str:
            run = surefoot.current().run_id

            def locate(place: str) -> Place:
                """Stages count up to the plan's end, which is the same in every generation."""
                return Place(run, int(re.split(r"\D", place[len(path or run) + 1 :])[0]) - len(plan))

            return await _Interpreter(self, Caller(is_blocking=is_def), digest, locate).follow(plan, path or run)

        app, window = self.app, healing.LONG_WINDOW if self.model.has_outage else WINDOW
        form: Callable[[Any], Any] = _as_def if is_def else lambda function: function
        bodies: dict[str, tuple[Any, Any]] = {
            "step": (app.step, think),
            "plain": (app.effect, send),
            "keyed": (app.effect, send_with_key),
            "looked_up": (app.effect, send),
            "transacted": (app.effect, transact),
            "by_name": (app.step, think_by_name),
            "follow": (app.workflow, follow),
            "hurried": (app.workflow, follow),
        }
        if self.model.goes_back:
            bodies |= {"nesting": (app.step, think_and_act), "undoing": (app.workflow, follow)}
        for kind, (decorator, body) in bodies.items():
            name = f"def_{kind}" if is_def else kind
            heals = {"heal": is_def} if kind in EFFECTS else {}
            guards = runaway.OPTIONS if body is follow and self.model.has_budgets else {}
            limit = self.model.bounds.options(app, body is follow) if self.model.bounds else {}
            keys = {"dedupe_window": window} if kind == "keyed" else {}
            options = heals | _OPTIONS[kind] | keys | guards | limit
            self.functions[kind, is_def] = decorator(name=name, **options)(form(body))
        self.functions["looked_up", is_def].lookup(settle=0.5)(form(find))
        self.functions["transacted", is_def].lookup(**healing.TRANSACTION_LOOKUP)(form(find_row))
        if self.model.goes_back:
            for kind in ("plain", "keyed", "looked_up"):
                self._register_undo(provider, kind, is_def, window if kind == "keyed" else None)

    def _register_undo(self, provider: Provider, kind: str, is_effect_def: bool, window: float | None) -> None:
        async def reverse(receipt: str, name: str) -> str:
            return await provider.reverse(receipt, name, window)

        async def find(receipt: str, name: str) -> str | None:
            return await provider.find(REVERSAL + name)

        is_def = is_effect_def or kind == "looked_up"  # an `async def` effect may have a `def` undo
        form: Callable[[Any], Any] = _as_def if is_def else lambda function: function
        limit = self.model.bounds.options(self.app, False) if self.model.bounds else {}
        options = _OPTIONS[kind] | limit | {"heal": is_effect_def, "dedupe_window": window}
        name = f"{'def_' * is_effect_def}undo_{kind}"
        undo = self.functions[kind, is_effect_def].undo(name=name, **options)(form(reverse))
        if kind == "looked_up":
            undo.lookup(settle=0.5)(form(find))

    def effect_for(self, name: str, is_def: bool) -> Any:
        return self.functions[EFFECTS[zlib.crc32(name.encode()) % len(EFFECTS)], is_def]

    def workflow_for(self, call: Instruction) -> Any:
        return self.functions[
            "undoing" if call.goes_back else "hurried" if call.kind == "hurried" else "follow", call.is_def
        ]

    @contextlib.contextmanager
    def expecting_conflict(self, run: str) -> Iterator[None]:
        """A run that was undone refuses its callers. To them that is one more way to fail."""
        try:
            yield
        except surefoot.Conflict as conflict:
            if run not in self.model.past.undone:
                raise
            raise ValueError(f"{run} was undone.") from conflict


class _Interpreter:
    """Each call's argument holds a digest of all earlier results in order, so a replay that strays cannot match."""

    def __init__(self, agent: Agent, caller: Caller, digest: str, locate: Callable[[str], Place]) -> None:
        self._locate = locate
        self._agent = agent
        self._model = agent.model
        self._caller = caller
        self._digest = digest

    async def follow(self, plan: list[Instruction], path: str) -> str:
        for index, instruction in enumerate(plan):
            place = f"{path}.{index}"
            if instruction.kind == "continue":
                surefoot.continue_as_new(plan[index + 1 :], place, self._digest)
            try:
                result = await self._perform(instruction, place, f"{place}~{self._digest}")
            except FAILURES as error:
                if instruction.is_fatal:
                    raise
                result = type(error).__name__
            self._digest = f"{zlib.crc32(f'{self._digest} {result}'.encode()) & 0xFFFF:x}"
        return self._digest

    async def _perform(self, instruction: Instruction, place: str, name: str) -> object:
        agent, model, use, kind = self._agent, self._model, self._caller.use, instruction.kind
        functions, is_def = agent.functions, instruction.is_def
        model.counts[f"plan.{kind}"] += 1
        result: Any = None
        model.call_made(name, self._locate(place), is_renewed=kind in ("step", "judge", "approval"))
        match kind:
            case "step" if instruction.goes_back:
                model.was_given(name, result := await use(functions["nesting", is_def], "__call__", name))
            case "step" if self._caller.is_blocking and instruction.is_fatal:  # calls side by side would rightly block
                model.was_given(name, result := await use(functions["by_name", is_def], "__call__", name, agent.prompt))
            case "step":
                model.was_given(name, result := await use(functions[kind, is_def], "__call__", name))
            case "judge":  # a bad reply, which no retry gets past
                model.was_given(name, result := await use(functions["step", is_def], "__call__", name))
                if zlib.crc32(result.encode()) % 4:
                    raise ValueError("The reply makes no sense.")
            case "plain" | "keyed" | "looked_up" | "transacted":
                model.was_given_receipt(name, result := await use(functions[kind, is_def], "__call__", name))
            case "once":
                with agent.expecting_conflict(name):
                    result = await use(agent.effect_for(name, is_def), "once", name, name)
                model.was_given_receipt(name, result)
            case "child":
                with agent.expecting_conflict(name):
                    result = await use(agent.workflow_for(instruction), "run", name, instruction.parts[0])
                model.was_given(name, result)
            case "start":
                with agent.expecting_conflict(name):
                    child = await use(agent.workflow_for(instruction), "start", name, instruction.parts[0])
                    result = await use(child, "result")
                model.was_given(name, result)
            case "sleep":
                await use(surefoot, "sleep", instruction.seconds)
            case "wait":
                timeout = None if instruction.is_fatal else instruction.seconds
                result = await use(surefoot, "wait", SIGNAL, int, details=name, timeout=timeout)
                model.was_given_signal(name, result)
            case "approval":
                timeout = None if instruction.is_fatal else instruction.seconds
                result = await use(surefoot, "approval", APPROVAL, details=name, timeout=timeout)
                model.was_given_approval(name, result)
            case "add":
                model.was_given(name, result := await use(agent.app.state(TALLY, checkpoint_every=3), "add", name, 1))
                model.tallied.update([name] if model.is_heard else [])
            case "now" if model.has_budgets and self._caller.is_blocking:
                for _ in range(runaway.REPEATS + 1):
                    agent.ping(place)
                told = model.histories[surefoot.current().run_id]
                was_asked = any(isinstance(each, events.Answered) and each.name == "repeats" for each in told)
                model.require(was_asked, Rule.HELD, f"{name} went in circles")
            case "now":
                result = surefoot.now()
            case "age":  # a history long enough for a worker to keep the workflow's thread while it waits
                for _ in range(_CALLS_OF_AN_OLD_RUN):
                    surefoot.uuid()
            case _:
                result = await self._use_asyncio(instruction, place, name)
        return result

    async def _use_asyncio(self, instruction: Instruction, place: str, name: str) -> object:
        seconds, parts = instruction.seconds, instruction.parts
        branches = [(part, f"{place}{letter}") for part, letter in zip(parts, "abc", strict=False)]
        match instruction.kind:
            case "nap":
                return await asyncio.sleep(seconds, "slept")
            case "random_nap":  # another length on each replay
                return await asyncio.sleep(self._agent.world.random.uniform(0.001, seconds + 0.001), "slept")
            case "gather":
                return await _gather([self.follow(*branch) for branch in branches])
            case "race":
                return await _race([self.follow(*branch) for branch in branches])
            case "semaphore":
                gate = asyncio.Semaphore(1)
                return await _gather([self._take_turns(gate, seconds, *branch) for branch in branches])
            case "thread":  # it has a digest of its own, since it runs beside the loop
                fork = _Interpreter(self._agent, Caller(is_blocking=True), self._digest, self._locate)
                return await asyncio.to_thread(_as_def(fork._work_and_follow), seconds / 4, parts[0], place)
            case "poll":
                return await _poll(seconds + 0.001, self._perform(parts[0][0], place, name))
            case "timeout":
                async with asyncio.timeout(seconds):
                    return await self._perform(parts[0][0], place, name)
            case "wait_for_twice":  # the identical call takes up an effect whose await was cancelled
                with contextlib.suppress(TimeoutError):
                    return await self._within(seconds, parts[0][0], place, name)
                return await self._within(seconds, parts[0][0], place, name + "+" * (parts[0][0].kind == "step"))
            case _:
                return await self._within(seconds, parts[0][0], place, name)

    async def _within(self, seconds: float, instruction: Instruction, place: str, name: str) -> object:
        return await asyncio.wait_for(self._perform(instruction, place, name), seconds)

    async def _take_turns(self, gate: asyncio.Semaphore, pause: float, plan: list[Instruction], path: str) -> str:
        for index, instruction in enumerate(plan):
            await asyncio.sleep(pause * index)
            async with gate:
                await self.follow([instruction], f"{path}{index}")
        return self._digest

    async def _work_and_follow(self, seconds: float, plan: list[Instruction], path: str) -> str:
        await self._agent.world.delay(self._agent.world.random.uniform(0, seconds))
        return await self.follow(plan, path)


async def _gather(branches: list[Coroutine[Any, Any, str]]) -> list[str]:
    ends = await asyncio.gather(*branches, return_exceptions=True)
    for end in ends:
        if isinstance(end, Exception) and not isinstance(end, FAILURES):
            raise end
    return [end if isinstance(end, str) else type(end).__name__ for end in ends]


async def _race(branches: list[Coroutine[Any, Any, str]]) -> list[bool]:
    tasks = [asyncio.ensure_future(branch) for branch in branches]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return [task.done() for task in tasks]
    finally:
        for task in tasks:
            task.cancel()


async def _poll(interval: float, work: Coroutine[Any, Any, object]) -> object:
    task, polls = asyncio.ensure_future(work), 0
    try:
        while not task.done() and polls < _MOST_POLLS:
            polls += 1
            await asyncio.sleep(interval / 4)
        return polls, await task
    finally:
        task.cancel()
