"""Steps a second on PostgreSQL, against Absurd and DBOS on the same server."""

import contextlib

from benchmarks import runs
from benchmarks.figures import Target
from benchmarks.race import Entrant
from benchmarks.runs import DEF, RUNS, STEPS_ALONE, STEPS_EACH, Heat
from tests.support.postgres import Cluster

LEASE = 2.0  # of a failover
CONTENDERS = {"Surefoot": "with_surefoot.Contender", "Absurd": "with_absurd.Contender", "DBOS": "with_dbos.Contender"}

METHOD = """
The work is the same. All share one PostgreSQL {version} server, with `fsync` and synchronous commit on. Absurd has
eight clients, and is spared its polling: whoever spawns a task works on one at once.
"""

TASKS, THREADS = f"{RUNS} runs as tasks", f"{RUNS} runs on threads"
ALONE = [Heat(DEF, name, "blocking", 1, STEPS_ALONE) for name in CONTENDERS]
TOGETHER = [
    Heat(label, name, way, RUNS, STEPS_EACH)
    for label, way in ((TASKS, "tasks"), (THREADS, "threads"))
    for name in CONTENDERS
]


def targets(rates):
    def rate(label, contender):
        return rates[f"{label}: {contender}"].median

    yield Target("One run, against DBOS", rate(DEF, "Surefoot") / rate(DEF, "DBOS"), at_least=2.5)
    yield Target(f"{TASKS}, against DBOS", rate(TASKS, "Surefoot") / rate(TASKS, "DBOS"), at_least=15)
    best = {name: max(rate(TASKS, name), rate(THREADS, name)) for name in CONTENDERS}
    name = f"{RUNS} runs, against the faster of Absurd and DBOS, each in its faster way"
    yield Target(name, best["Surefoot"] / max(best["Absurd"], best["DBOS"]), at_least=6)


def measure(folder):
    with Cluster() as cluster, contextlib.ExitStack() as stack:
        entrants = {name: stack.enter_context(Entrant(path, cluster.url())) for name, path in CONTENDERS.items()}
        samples = runs.race(entrants, ALONE, runs.SECONDS_ALONE) | runs.race(entrants, TOGETHER, runs.SECONDS_TOGETHER)
        version = cluster.sql("SHOW server_version")[0][0].split()[0]
    rates = runs.rates_of(samples)
    yield runs.section("Runs on PostgreSQL", [*ALONE, *TOGETHER], rates, METHOD.format(version=version))
    yield from (*rates.values(), *targets(rates))
