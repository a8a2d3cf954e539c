"""What a long queue behind a limit costs the runs at its front, and the runs that have no limit.

Each sample is an average, taken in a new process, on SQLite. Empty runs are queued behind `concurrency=1`. A claim is
one of them being woken, admitted, run and ended by a worker. The step belongs to a run with no limit, in a store with
no queue and in one with the longest.
"""

import contextlib
import threading
import time

import surefoot
from benchmarks.apart import apart
from benchmarks.figures import scaled
from benchmarks.prepared import store_in
from benchmarks.scaling import PATIENCE, compare
from surefoot.api.binding import bind
from surefoot.engine import claims
from surefoot.engine.flow import block

HELD, CLAIMS, STEPS, ROUNDS = (scaled(1_000), scaled(100_000)), 100, scaled(1_000), scaled(3)
_RUNS_A_COMMIT = 1_000


def program(app, on_run=lambda: None):
    return app.workflow(name="queued", limit=app.limit("one", concurrency=1))(on_run)


def fill(store, runs):
    """As `.start` does, but many to a commit."""
    with contextlib.closing(surefoot.App(store)) as app:
        program(app)
        place = app._place()
        binding = bind(place, app._registry["queued"], "", (), {})
        block(place.engine.open(create=True))
        for first in range(0, runs, _RUNS_A_COMMIT):

            def create(transaction, first=first):
                for number in range(first, min(first + _RUNS_A_COMMIT, runs)):
                    claims.create(transaction, place.key("run", str(number)), binding, place.engine.store.id)

            block(place.engine.transact(create))


def claim(store):
    """Milliseconds."""
    began = threading.Semaphore(0)
    with contextlib.closing(surefoot.App(store)) as app:
        program(app, lambda: began.release())
        with app.worker():
            times = [began.acquire(timeout=PATIENCE) and time.perf_counter() for _ in range(CLAIMS + 1)]
    if not all(times):
        raise RuntimeError("The queue stopped moving.")
    return 1000 * (times[-1] - times[0]) / CLAIMS


def step(store, id):
    """Milliseconds."""
    with contextlib.closing(surefoot.App(store)) as app:
        program(app)
        one = app.step(name="one")(lambda number: number)
        flow = app.workflow(name="free")(lambda steps: sum(map(one, range(steps))))
        flow.run(f"{id} warm", 1)
        began = time.perf_counter()
        flow.run(id, STEPS)
        return 1000 * (time.perf_counter() - began) / STEPS


def prepare(shared):
    taken = ROUNDS * (CLAIMS + 2)
    return {runs: store_in(shared / f"held-{runs}", fill, runs + taken * bool(runs)) for runs in (0, *HELD)}


def measure(folder):
    stores = prepare(folder.parent)
    names = [f"A claim with {runs:,} runs held back" for runs in HELD]
    rounds = [[apart(claim, stores[runs]) for runs in HELD] for _ in range(ROUNDS)]
    row = f"Admitting and running the next of {HELD[0]:,} / {HELD[1]:,} runs behind a limit"
    yield from compare(f"{names[1]}, against {HELD[0]:,}", names, rounds, "ms", 3, row)
    names = [f"A step with no limit, beside {runs:,} runs held back" for runs in (0, HELD[1])]
    rounds = [[apart(step, stores[runs], f"free {number}") for runs in (0, HELD[1])] for number in range(ROUNDS)]
    row = f"A step with no limit, beside 0 / {HELD[1]:,} such runs"
    yield from compare(f"{names[1]}, against none", names, rounds, "ms", 1.1, row)
