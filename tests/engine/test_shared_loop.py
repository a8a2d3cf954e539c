"""A workflow shares its caller's event loop, where all other code must see no difference."""

import asyncio
import contextvars
import gc
import logging
import time
import weakref

import pytest

import surefoot
from tests.support.programs import PATIENCE, is_suspended

MINE = contextvars.ContextVar("mine", default=None)


async def use_the_loop():
    """What ordinary code can see of a loop. The virtual clock stands still, so a timer that followed it would hang."""
    loop, fired = asyncio.get_running_loop(), []
    MINE.set("outer")
    other = contextvars.copy_context()
    other.run(MINE.set, "given")
    began = loop.time()
    timer = loop.call_later(0.01, lambda: fired.append(("later", MINE.get())))
    loop.call_at(began + 0.005, lambda word: fired.append((word, MINE.get())), "at", context=other)
    loop.call_later(0.001, fired.append, "cancelled").cancel()
    soon = loop.call_soon(lambda: fired.append(("soon", MINE.get())))
    await asyncio.sleep(0.03)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.Event().wait(), 0.001)
    in_thread = await loop.run_in_executor(None, MINE.get), await asyncio.to_thread(MINE.get)
    is_real_time = loop.time() - began >= 0.025 and abs(loop.time() - time.monotonic()) < 30
    return repr([sorted(fired), type(timer), type(soon), in_thread, is_real_time])


def test_other_tasks_and_the_bodies_of_steps_see_the_loop_as_it_was(clock, sqlite_app, each_loop):
    body = sqlite_app.step(name="body")(use_the_loop)

    @sqlite_app.workflow
    async def flow():
        async with asyncio.timeout(3600):
            seen = await body()
            entered.set()
            await leave.wait()
        return seen

    async def main():
        before = await use_the_loop()
        task = asyncio.create_task(flow.run("id"))
        await entered.wait()
        during = await use_the_loop()
        leave.set()
        return before, during, await task, await use_the_loop()

    entered, leave = asyncio.Event(), asyncio.Event()
    before, *others = asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert others == [before] * 3
    assert sqlite_app.get("id").describe()["revision"] == 4  # started, claimed, returned, finished


def test_a_workflow_can_use_its_callers_semaphore_and_tasks(sqlite_app, each_loop):
    inside, most, shared = [], [], {}

    @sqlite_app.step
    async def work():
        inside.append(1)
        most.append(len(inside))
        await asyncio.sleep(0.005)
        inside.pop()

    @sqlite_app.workflow
    async def flow():
        async with shared["gate"]:
            await work()
        return await shared["task"]

    async def main():
        shared.update(gate=asyncio.Semaphore(1), task=asyncio.create_task(asyncio.sleep(0.05, "ready")))
        return await asyncio.gather(*(flow.run(str(n)) for n in range(3)))

    assert (asyncio.run(main()), most) == (["ready"] * 3, [1] * 3)


def test_a_closed_loop_is_not_kept_alive(sqlite_app, each_loop):
    loops = []

    @sqlite_app.workflow
    async def flow():
        loops.append(weakref.ref(asyncio.get_running_loop()))
        await asyncio.sleep(0.001)

    for number in range(4):
        asyncio.run(flow.run(str(number)))
    gc.collect()
    assert [loop() for loop in loops[:2]] == [None, None]


class SealedLoop(asyncio.SelectorEventLoop):
    """Its methods cannot be shadowed, like those of a loop written in C."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and callable(value):
            raise AttributeError(f"{name} is read-only")
        super().__setattr__(name, value)


def test_on_a_loop_that_cannot_be_hooked_runs_stay_in_memory_and_it_is_said_once(sqlite_app, caplog):
    entered = []

    @sqlite_app.workflow
    async def flow():
        entered.append(1)
        answer, slept = await asyncio.gather(surefoot.aio.wait("go"), asyncio.sleep(0.01, "slept"))
        return [answer, slept]

    async def main():
        async with sqlite_app.worker():
            handles = [await flow.start(str(n)) for n in range(2)]
            while not all([await each.aio.pending() for each in handles]):
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)  # time enough to be let go, if they wrongly were
            assert not any([await asyncio.to_thread(is_suspended, each) for each in handles])
            for each in handles:
                await each.aio.signal("go", "went")
            return [await each.aio.result(timeout=PATIENCE) for each in handles]

    with caplog.at_level(logging.WARNING, "surefoot"), asyncio.Runner(loop_factory=SealedLoop) as runner:
        assert runner.run(main()) == [["went", "slept"]] * 2
    assert len(entered) == 2
    assert sum("SealedLoop" in message for message in caplog.messages) == 1
