"""How soon a program starts, and how soon trouble is noticed and mended. The release takes turns with today's code.

Resuming is from launching Python again, after a SIGKILL in step 21, until that step's body starts, with the default
lease of 10 s. A failover is from stopping a worker that holds ten runs, with SIGKILL or SIGSTOP, until another has
begun the last of them. The workers act as if on different hosts, so neither can prove the other dead. `supervision` and
`isolated` describe the rest. The targets for a stall, a cancel and a failover take the slowest sample.
"""

import subprocess
import sys

from benchmarks import isolated, own_rows, restart, supervision
from benchmarks.apart import apart
from benchmarks.figures import Figure, Row, Target, in_turns, scaled
from benchmarks.postgres import LEASE
from benchmarks.release import Sides
from tests.support.postgres import Cluster

IMPORTS, FAILOVERS = scaled(15), scaled(2)
ROUNDS = scaled(15)  # a cancel waits for any part of an 80 ms poll, so the median of a few is mostly chance
_FLOOR = "import time; started = time.perf_counter(); import asyncio, msgspec; print(time.perf_counter() - started)"


def importing():
    turns = {
        "`import surefoot`": lambda _: 1000 * restart.import_seconds(),
        "`import asyncio, msgspec`": lambda _: 1000 * float(subprocess.check_output([sys.executable, "-c", _FLOOR])),
    }
    ours, floor = in_turns(IMPORTS, "ms", turns).values()
    yield from (ours, floor, Row.of(f"{ours.name} / {floor.name}", ours, floor))
    yield Target(f"{ours.name}, against {floor.name}", ours.median / floor.median, at_most=1.6)


def measure(folder):
    sides = Sides(folder.parent)
    yield from importing()
    sides.race(ROUNDS, own_rows.restarting)
    sides.race(ROUNDS, own_rows.stall_and_cancel)
    with Cluster() as cluster:
        sides.race(FAILOVERS, own_rows.failover, lambda: cluster.url(cluster.new_name()))
    sides.at_once(own_rows.idle_worker)
    added = Figure("What `isolate=True` adds to a warm call", apart(isolated.added_milliseconds, folder / "i.db"), "ms")
    yield from (*sides.comparisons(), added)

    resuming = sides.today("Resuming after SIGKILL")
    failovers = [sides.today(f"Failover from a {word} worker") for word in ("killed", "frozen")]
    delays = [
        sides.today(name) for name in ("A stall, seen from another process", "A cancel, sent from another process")
    ]
    cpu, memory = (sides.today(f"An idle worker: {what}") for what in ("CPU", "memory"))
    yield Row.of("From launching Python after a SIGKILL until the step restarts", resuming)
    yield Row.of(f"Failover on PostgreSQL from a killed / frozen worker, with a {LEASE:g} s lease", *failovers)
    yield Row.of("A stall / a cancel reaching another process", *delays)
    yield Row.of(f"An idle worker with {supervision.WAITING_RUNS:,} waiting runs: CPU / memory", cpu, memory)
    yield Row.of(added.name, added)
    slowest = max(max(each.samples) for each in failovers)
    yield Target("Slowest failover, past the lease", slowest - LEASE, "s", at_most=1)
    for each in delays:
        yield Target(each.name, max(each.samples), "ms", at_most=250)
    for each, bound in ((resuming, 1000), (cpu, 2), (memory, 150), (added, 10)):
        yield Target(each.name, each.median, each.unit, at_most=bound)
