"""The work that every contender does. The steps note when they ran, so no contender is trusted to count or time them.

A contender is a class that takes a store's address and has `run(id, steps)`, `run_async(id, steps)` and `close()`.
It may add `open_async(stack)`, for what needs the event loop, and `commits()`, its count of them so far.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from typing import NamedTuple

REPLY = "The parcel left the depot this morning and should arrive within two working days. " * 2

_began = defaultdict(list)


def work(run: str, number: int) -> dict:
    """The body of every step. Its result is about 200 bytes of JSON."""
    _began[run].append(time.perf_counter())
    return {"number": number, "role": "tool", "text": REPLY}


class Sample(NamedTuple):
    rate: float  # steps a second, with the start and end of each run included
    latencies: list[float]  # seconds from the start of a step to the start of the next in its run
    commits: float | None = None  # for each step


def sample(go, runs, steps):
    """Time `go`, which must take `runs` runs through `steps` steps each."""
    _began.clear()
    started = time.perf_counter()
    go()
    elapsed = time.perf_counter() - started
    counts = [len(times) for times in _began.values()]
    if counts != [steps] * runs:
        raise RuntimeError(f"Expected {runs} runs of {steps} steps, but the steps were {counts}.")
    gaps = [after - before for times in _began.values() for before, after in itertools.pairwise(times)]
    return Sample(runs * steps / elapsed, gaps)


async def together(contender, label, runs, steps):
    await asyncio.gather(*(contender.run_async(f"{label}-{number}", steps) for number in range(runs)))


def require_full_sync(name, synchronous):
    """`synchronous` is what the pragma of that name gives on the contender's own connection."""
    if synchronous < 2:
        raise RuntimeError(f"{name} runs SQLite with synchronous={synchronous}, so its commits are not all synced.")
