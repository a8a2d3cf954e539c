"""How soon a stall or a cancel crosses between processes, and what waiting runs cost an idle worker.

One process runs a step that never reports progress. Another follows it with `watch()`. A stall is timed from the
deadline until the watcher has the update. The watcher then cancels the run, which is timed from the call of `cancel()`
until the step's body is interrupted.

The idle worker has default options, and its runs wait for an approval. Its memory is the peak of the whole process,
Python included. It then has to finish one of those runs.
"""

import asyncio
import contextlib
import random
import time

import surefoot
from benchmarks import stores
from benchmarks.apart import peak_megabytes

DEADLINE = 0.5
WAITING_RUNS, IDLE_SPELLS, IDLE_SECONDS = 10_000, 3, 5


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
