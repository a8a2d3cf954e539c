"""How soon a stall or a cancel crosses between processes, and what waiting runs cost an idle worker."""

import asyncio
import contextlib
import random
import time

import surefoot
from benchmarks import isolated, stores
from benchmarks.apart import apart, peak_megabytes, process
from benchmarks.figures import Figure, Target

ROUNDS, DEADLINE = 15, 0.5
WAITING_RUNS, IDLE_SPELLS, IDLE_SECONDS = 10_000, 3, 5

TITLE = "Supervision"
METHOD = f"""
One process runs a step that never reports progress, with a deadline of {DEADLINE} s. Another follows it with `watch()`.
A stall is timed from the deadline until the watcher has the update. The watcher then cancels the run, which is timed
from the call of `cancel()` until the step's body is interrupted. The targets take the slowest of {ROUNDS} rounds.

The idle worker has default options and a store of {WAITING_RUNS:,} runs that wait for an approval. Its CPU time is
taken over spells of {IDLE_SECONDS} s. Its memory is the peak of the whole process, Python included. It then has to
finish one of those runs.

A step that does nothing is called {isolated.CALLS} times in one run with `isolate=True`, and as often without, in
turns. The figure is the difference, once the subprocess is warm.
"""


def hang(store, id):
    """Own a run that stalls. Returns when its step began and when it was interrupted, on the wall clock."""
    app, times = surefoot.App(store), []

    @app.step(deadline=DEADLINE)
    async def stuck() -> None:
        times.append(time.time())
        try:
            await asyncio.Event().wait()
        finally:
            times.append(time.time())

    @app.workflow
    async def agent() -> None:
        await stuck()

    with contextlib.closing(app), contextlib.suppress(surefoot.Cancelled):
        asyncio.run(agent.run(id))
    return times


def stall_and_cancel(app, owner, store, id):
    """The two delays, in milliseconds."""
    owned = owner.submit(hang, store, id)
    while not (handles := app.runs(prefix=id)):
        if owned.done():
            owned.result()
        time.sleep(0.01)
    next(update for update in handles[0].watch() if update.kind == "stalled")
    seen = time.time()
    time.sleep(random.uniform(0, 0.2))  # so as not to fall in step with the owner's polling
    asked = time.time()
    handles[0].cancel()
    began, interrupted = owned.result()
    return 1000 * (seen - began - DEADLINE), 1000 * (interrupted - asked)


def idle_worker(store):
    """The share of a core in each spell, and the peak memory."""
    app, shares = surefoot.App(store), []
    stores.program(app)
    with app.worker():
        for _ in range(IDLE_SPELLS):
            cpu, started = time.process_time(), time.perf_counter()
            time.sleep(IDLE_SECONDS)
            shares.append(100 * (time.process_time() - cpu) / (time.perf_counter() - started))
        peak = peak_megabytes()
        handle = app.get(stores.run_id(0))
        handle.signal(handle.pending()[0].id, True)
        handle.result(timeout=30)
    return shares, peak


def measure(folder):
    store = folder / "stalls.db"
    with contextlib.closing(surefoot.App(store)) as app, process() as owner:
        delays = [stall_and_cancel(app, owner, store, f"run-{number:02}") for number in range(ROUNDS)]
    names = ["A stall, seen from another process", "A cancel, sent from another process"]
    for name, samples in zip(names, zip(*delays, strict=True), strict=True):
        yield Figure(name, list(samples), "ms")
        yield Target(name, max(samples), "ms", at_most=250)

    added = Figure("What a warm isolated call adds", apart(isolated.added_milliseconds, folder / "isolated.db"), "ms")
    yield added
    yield Target(added.name, added.median, added.unit, at_most=10)

    stores.build(folder / "waiting.db", WAITING_RUNS, {"waiting": 1})
    shares, peak = apart(idle_worker, folder / "waiting.db")
    cpu = Figure(f"An idle worker with {WAITING_RUNS:,} waiting runs: CPU", shares, "% of a core")
    memory = Figure(f"An idle worker with {WAITING_RUNS:,} waiting runs: memory", [peak], "MB")
    yield from (cpu, memory)
    yield Target(cpu.name, cpu.median, cpu.unit, at_most=2)
    yield Target(memory.name, memory.median, memory.unit, at_most=150)
