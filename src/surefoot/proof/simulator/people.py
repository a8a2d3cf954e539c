"""Those who use the simulated program: callers who repeat themselves, and an operator who settles what is stuck."""

import asyncio
import contextlib
import itertools
from typing import Any

import surefoot
from surefoot.core import events
from surefoot.proof.simulator import going_back, healing, runaway
from surefoot.proof.simulator.agent import APPROVAL, FAILURES, SIGNAL, Agent, Caller, finish
from surefoot.proof.simulator.model import Model, Rule
from surefoot.proof.simulator.plans import Instruction
from surefoot.proof.simulator.world import Process, World

_REFUSALS = (surefoot.Conflict, surefoot.StoreError)
_OVER = ("succeeded", "cancelled")
_UNFINISHED = [each for each in surefoot.Status if each not in _OVER]
_HOLDS = (*runaway.APPROVALS, going_back.APPROVAL)
_NO_RESULT = (*FAILURES, *_REFUSALS, surefoot.OutcomeUnknown, surefoot.Blocked)


def call(agent: Agent, process: Process, id: str, job: Instruction) -> None:
    """A `def` job is called from a thread or awaited, and any other is awaited."""
    if job.is_def and process.world.chance(0.6):
        process.spawn(lambda: finish(_call(agent, process.world, id, job, Caller(is_blocking=True))))
    else:
        process.start(lambda: _call(agent, process.world, id, job, Caller(is_blocking=False)))


async def _call(agent: Agent, world: World, id: str, job: Instruction, caller: Caller) -> None:
    function = agent.workflow_for(job) if job.parts else agent.functions[job.kind, job.is_def]
    with contextlib.suppress(*_NO_RESULT):
        if not job.parts:
            with agent.model.asking_for(id):
                agent.model.was_given_receipt(id, await caller.use(function, "once", id, id))
        elif world.chance(0.4):
            await caller.use(function, "start", id, job.parts[0])
            agent.model.was_told(id, events.Started)
        else:
            with agent.model.asking_for(id):
                agent.model.was_given(id, await caller.use(function, "run", id, job.parts[0]))


async def work(agent: Agent, world: World, shift: float) -> None:
    """Be a worker, and after each shift drain as in a deploy."""
    while True:
        with contextlib.suppress(surefoot.StoreError):
            async with agent.app.worker(concurrency=world.random.choice((2, 16)), drain=world.random.choice((0, 3))):
                await asyncio.sleep(shift)
        shift = 1e9
        await asyncio.sleep(0.1)


class Operator:
    def __init__(self, world: World, model: Model, seed: int) -> None:
        self._signals_early = 500 <= seed % 1000 < 700
        self._world = world
        self._model = model
        self._last_rewound = ""
        self._numbers = itertools.count(1)
        self._repeats: list[tuple[str, str, object, str | None]] = []
        self.resolves = world.chance(0.9) and not model.has_outage  # otherwise unknown effects stay parked
        self.is_meddling = True  # also cancels runs, and retries those that failed

    async def make_rounds(self, agent: Agent) -> None:
        while True:
            is_eager = self._model.goes_back and self.is_meddling  # a rewind needs a second look within the storm
            await asyncio.sleep(self._world.random.uniform(0.1, 0.4 if is_eager else 1))
            with contextlib.suppress(*_REFUSALS):
                if self._repeats and self._world.chance(0.7):
                    run_id, name, value, id = self._repeats.pop(0)
                    self._model.note("repeated signal", f"{name} to {run_id}")
                    await self._deliver(await agent.app.aio.get(run_id), name, value, id)
            with contextlib.suppress(surefoot.StoreError):
                runs = list(await agent.app.aio.runs(status=_UNFINISHED))
                over = [id for id, status in self._model.statuses.items() if status in _OVER and self._is_asking(id)]
                for run in runs + [await agent.app.aio.get(id) for id in over]:
                    with contextlib.suppress(*_REFUSALS):
                        await self._attend(run)
            if is_eager and self.is_meddling and self._world.chance(0.15):
                with contextlib.suppress(*_REFUSALS):
                    await self._undo(agent)

    def _is_asking(self, run: str) -> bool:
        """Whether Surefoot may have a request open there, which it can even in a run that has ended."""
        return any(isinstance(each, events.Held) for each in self._model.histories[run])

    async def _undo(self, agent: Agent) -> None:
        model = self._model
        if ended := [id for id in model.past.starts if model.statuses.get(id) in (*_OVER, "failed")]:
            strays = [id for id in ended if id.startswith(f"{self._last_rewound}.")]  # it may have dropped them
            run = await agent.app.aio.get(self._world.random.choice(ended + 3 * strays))
            await run.aio.undo(by="operator")
            model.was_told(run.id, events.Undone)
            with contextlib.suppress(*_NO_RESULT), model.asking_for(run.id):
                await run.aio.result(timeout=0)

    async def _rewind(self, run: surefoot.Handle[Any]) -> bool:
        """Returns whether it was done. The call may be one that an earlier rewind or generation has left behind."""
        history = self._model.histories[run.id]
        calls = sorted({each.call for each in history if isinstance(each, events.CallEvent)})
        first = max((each.first_call for each in history if isinstance(each, events.Continued)), default=1)
        calls = [each for each in calls if each >= first - 1][: self._world.random.choice((1, 99))]
        with contextlib.suppress(surefoot.Conflict, surefoot.NotFound):
            await run.aio.rewind(self._world.random.choice(calls or [1]), by="operator")
            self._model.was_told(run.id, events.Rewound)
            self._last_rewound = run.id
            return True
        return False

    async def _pending(self, run: surefoot.Handle[Any]) -> list[surefoot.Pending]:
        found = [each for each in await run.aio.pending() if each.run_id == run.id]
        for each in found if self._model.goes_back and self._model.is_heard else ():
            if each.kind == "wait" and each.name not in runaway.APPROVALS:
                is_reused = self._model.rewinds.is_id_reused(run.id, each.id, each.details)
                self._model.require(not is_reused, Rule.REWOUND, f"{run.id} asks as {each.id} again")
        return found

    async def _attend(self, run: surefoot.Handle[Any]) -> None:
        world, model = self._world, self._model
        status = await run.aio.status()
        may_rewind = model.goes_back and self.is_meddling and status in ("failed", "blocked", "waiting")
        if may_rewind and world.chance(0.5 if status == "waiting" else 0.8) and await self._rewind(run):
            return
        for asked in await self._pending(run) if self._is_asking(run.id) else ():
            if asked.name in _HOLDS:
                is_rival = asked.name == going_back.APPROVAL
                answer = world.chance(0.6) if is_rival else not self.is_meddling or world.chance(0.9)
                if is_rival and answer:
                    model.rewinds.allowed.add(going_back.operation_of(asked.details["new"]["arguments"]))
                await run.aio.signal(asked.id, answer, by="operator")
                return model.was_told(run.id, events.Answered)
        if status in _OVER:
            return
        if status == "blocked" and model.goes_back and model.past.starts[run.id].undoes and world.chance(0.2):
            return await run.aio.resolve("fail", by="operator")  # gives up a reversal that was refused
        if status == "blocked" or (status == "failed" and self.is_meddling and world.chance(0.5)):
            await run.aio.retry(by="operator")
            model.was_told(run.id, events.Retried)
        elif status == "unknown" and self.is_meddling and world.chance(0.3):
            await run.aio.recheck(by="operator")
            return
        elif self.is_meddling and world.chance(0.03):
            await run.aio.cancel(by="operator")
            model.was_told(run.id, events.CancelRequested)
        for pending in await self._pending(run):
            if pending.name == APPROVAL:
                model.answers[pending.details].add(answer := world.chance(0.7))
                await self._deliver(run, pending.id if world.chance(0.9) else APPROVAL, answer)
            elif pending.kind == "wait" and pending.name not in _HOLDS:
                number = next(self._numbers)
                await self._deliver(run, world.random.choice((pending.id, SIGNAL)), number, str(number))
                if self._signals_early and self.is_meddling:  # for a later wait, perhaps in a later generation
                    await self._deliver(run, SIGNAL, early := next(self._numbers), str(early))
            elif pending.kind == "effect" and self._settles(pending):
                await self._resolve(run, pending)
                model.was_told(run.id, events.Settled)

    def _settles(self, pending: surefoot.Pending) -> bool:
        """A transaction needs a person only if its run was blocked for crashing too often."""
        was_blocked = any(isinstance(each, events.Blocked) for each in self._model.histories[pending.run_id])
        return self.resolves and (was_blocked or not healing.is_transaction(pending.name))

    async def _deliver(self, run: surefoot.Handle[Any], name: str, value: object, id: str | None = None) -> None:
        """As a webhook would: some messages come again later."""
        if self._world.chance(0.5):
            self._repeats.append((run.id, name, value, id))
        await run.aio.signal(name, value, by="operator", id=id)
        self._model.was_told(run.id, events.Signalled)

    async def _resolve(self, run: surefoot.Handle[Any], pending: surefoot.Pending) -> None:
        """Ask the provider, and say what it said."""
        assert pending.attempt is not None
        operation = self._model.operations[going_back.operation_of(pending.details)]
        which: dict[str, Any] = {"call": pending.call, "attempt": pending.attempt, "by": "operator"}
        if self._world.chance(0.1):
            await run.aio.resolve("fail", **which)
        elif operation.receipts:
            await run.aio.resolve("applied", result=operation.receipts[0], **which)
        elif self._model.is_heard:
            operation.cleared.append(pending.attempt)
            try:
                await run.aio.resolve("not_applied", **which)
            except surefoot.Conflict:
                operation.cleared.remove(pending.attempt)
                raise
