"""What a wake-up costs as a run grows old, and what a child costs as its parent has more of them.

Each sample is taken in a new process, under a worker, on SQLite. A turn is a wait for a signal, and a step. A wake-up
is the process's CPU time for `signal()`, the turn and `status()`, averaged over several. A parent gathers children that
each wait for a signal; they are signalled one by one, once all are waiting. Time and events cover them all.
"""

import asyncio
import contextlib
import threading
import time

import surefoot
from benchmarks.apart import apart
from benchmarks.figures import Figure, Row, Target, scaled
from benchmarks.workload import REPLY

TURNS, WAKE_UPS, CHILDREN, ROUNDS = (20, scaled(2_000)), 10, (scaled(100), scaled(1_000)), scaled(2)
SETTLE_SECONDS = 0.1
PATIENCE = 600


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"The runs did not get there in {PATIENCE} s.")
        time.sleep(0.05)


def wake_up(store, turns, is_async):
    """Milliseconds of CPU."""
    app, replied = surefoot.App(store), threading.Semaphore(0)

    @app.step
    def reply(turn: int) -> str:
        replied.release()
        return REPLY

    def chat() -> None:
        for turn in range(turns + WAKE_UPS + 1):
            surefoot.wait("message")
            reply(turn)

    async def chat_async() -> None:
        for turn in range(turns + WAKE_UPS + 1):
            await surefoot.aio.wait("message")
            await reply.aio(turn)

    def await_replies(count):
        if not all(replied.acquire(timeout=PATIENCE) for _ in range(count)):
            raise RuntimeError("The run stopped replying.")
        time.sleep(SETTLE_SECONDS)
        until(lambda: handle.status() == "waiting")

    with contextlib.closing(app), app.worker():
        handle = asyncio.run(app.workflow(chat_async if is_async else chat).aio.start("chat"))
        for _ in range(turns):
            handle.signal("message")
        await_replies(turns)
        began = time.process_time()
        for _ in range(WAKE_UPS):
            handle.signal("message")
            await_replies(1)
        return 1000 * (time.process_time() - began) / WAKE_UPS


def fan_out(store, children):
    """Milliseconds, and events."""
    app, waiting = surefoot.App(store), set()

    @app.workflow
    async def child(number: int) -> int:
        waiting.add(number)
        return await surefoot.aio.wait("go", int)

    @app.workflow
    async def parent() -> int:
        return sum(await asyncio.gather(*(child.run(str(number), number) for number in range(children))))

    with contextlib.closing(app), app.worker():
        began = time.perf_counter()
        handle = asyncio.run(parent.start("parent"))
        until(lambda: len(waiting) == children)
        until(lambda: len(app.runs(status="waiting")) == children + 1)
        for number in range(children):
            app.get(str(number)).signal("go", 1)
        if handle.result(timeout=PATIENCE) != children:
            raise RuntimeError("The parent did not hear from each child once.")
        elapsed = time.perf_counter() - began
        return 1000 * elapsed, sum(run.describe()["revision"] for run in app.runs())


def compare(name, names, rounds, unit, bound, row):
    small, large = (Figure(*each, unit) for each in zip(names, map(list, zip(*rounds, strict=True)), strict=True))
    yield from (small, large, Target(name, large.median / small.median, at_most=bound), Row.of(row, small, large))


def measure(folder):
    stores = (folder / f"{number}.db" for number in range(1000))
    for form, is_async in (("`def`", False), ("`async def`", True)):
        rounds = [[apart(wake_up, next(stores), turns, is_async) for turns in TURNS] for _ in range(ROUNDS)]
        names = [f"A wake-up after {turns:,} turns, {form}" for turns in TURNS]
        row = f"CPU to wake a worker's {form} run after {TURNS[0]} / {TURNS[1]:,} turns"
        yield from compare(f"{names[1]}, against {TURNS[0]}", names, rounds, "ms", 2, row)
    rounds = [[apart(fan_out, next(stores), children) for children in CHILDREN] for _ in range(ROUNDS)]
    for index, (label, unit) in enumerate((("time", "ms"), ("events", "events"))):
        names = [f"{children:,} children: {label}" for children in CHILDREN]
        samples = [[each[index] for each in pair] for pair in rounds]
        row = f"{CHILDREN[0]} / {CHILDREN[1]:,} children, signalled singly: {label}"
        yield from compare(f"{names[1]}, against {CHILDREN[0]}", names, samples, unit, 12, row)
