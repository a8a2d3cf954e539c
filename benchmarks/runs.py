"""Steps a second on SQLite, against a bare loop of commits and against DBOS, LangGraph and Temporal."""

import contextlib
import statistics
from typing import NamedTuple

from benchmarks import restart
from benchmarks.figures import Figure, Target, in_turns
from benchmarks.race import Entrant
from tests.support.temporal import temporal_server

ROUNDS_ALONE, STEPS_ALONE, TEMPORAL_STEPS_ALONE = 9, 400, 30
ROUNDS_TOGETHER, RUNS, STEPS_EACH = 5, 100, 10
TEMPORAL_OPTIONS = ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"]

TITLE = "Runs on SQLite"
METHOD = f"""
Every step returns about 200 bytes at once, so the figures are the runtimes' own cost. "One run" has {STEPS_ALONE}
steps ({TEMPORAL_STEPS_ALONE} for Temporal, to save time). "{RUNS} runs" start together as tasks on one event loop
and have {STEPS_EACH} steps each. Starting and finishing each run is inside the time. Latency is from the start of one
step's body to the start of the next in the same run. Each contender has a process and a database file of its own,
and is warmed up until its WAL has stopped growing.

| contender | written as | durability |
|---|---|---|
| Bare loop | One `INSERT` for each step, through apsw | WAL, `synchronous=FULL` |
| Surefoot | Default options, supervision on | WAL, `synchronous=FULL` |
| DBOS | Default options | Rollback journal, `synchronous=FULL` |
| DBOS on WAL | The same, on a file that was switched to WAL first | WAL, `synchronous=FULL` |
| LangGraph | One node that loops; `SqliteSaver` or `AsyncSqliteSaver`; `durability="sync"` | WAL, `synchronous=FULL` |
| Temporal | Development server on a file; ordinary async activities | WAL, `synchronous=FULL` |

The benchmark reads `synchronous` from the connections of the bare loop, DBOS and LangGraph, and stops if it is lower.
Temporal's is set with `--sqlite-pragma`. What could not be made equal:

- DBOS's own journal mode syncs more often for the same guarantee. The targets use DBOS as it ships; "DBOS on WAL" shows
  what that costs it.
- Temporal's server is a second process on the same cores, reached over loopback, and is not built for production. Local
  activities would be faster, but a result is not stored before the next one starts.
- Only Surefoot and the bare loop ask for `fullfsync`, which matters on macOS alone.
- No peer records an intent before a call. Surefoot's guarded effects do, and are compared with DBOS's plain steps.

"Resuming" is from launching Python again, after a SIGKILL in step {restart.FINISHED_STEPS + 1}, until that step's body
starts. The lease is the default 10 s.
"""

CONTENDERS = {
    "bare loop": "bare.Contender",
    "Surefoot": "with_surefoot.Contender",
    "Surefoot, guarded effects": "with_surefoot.Effects",
    "DBOS": "with_dbos.Contender",
    "DBOS on WAL": "with_dbos.OnWal",
    "LangGraph": "with_langgraph.Contender",
}


class Heat(NamedTuple):
    label: str
    contender: str
    way: str
    runs: int
    steps: int

    @property
    def name(self):
        return f"{self.label}: {self.contender}"


DEF, ASYNC, MANY = "One run, `def`", "One run, `async def`", f"{RUNS} runs"
ASYNC_CONTENDERS = ["Surefoot", "Surefoot, guarded effects", "DBOS", "LangGraph"]
ALONE = [
    *(Heat(DEF, name, "blocking", 1, STEPS_ALONE) for name in CONTENDERS),
    *(Heat(ASYNC, name, "tasks", 1, STEPS_ALONE) for name in ASYNC_CONTENDERS),
    Heat(ASYNC, "Temporal", "tasks", 1, TEMPORAL_STEPS_ALONE),
]
TOGETHER = [Heat(MANY, name, "tasks", RUNS, STEPS_EACH) for name in [*ASYNC_CONTENDERS, "DBOS on WAL", "Temporal"]]


def race(entrants, heats, rounds):
    """Each heat's samples, by its name."""
    turns = {
        heat.name: lambda _, heat=heat: entrants[heat.contender].sample(heat.way, heat.runs, heat.steps)
        for heat in heats
    }
    return {name: figure.samples for name, figure in in_turns(rounds, "", turns).items()}


def details(samples):
    for name, taken in samples.items():
        if taken[0].commits is not None:
            yield Figure(f"{name}, commits", [each.commits for each in taken], "a step")
    for name, taken in samples.items():
        cuts = [statistics.quantiles(each.latencies, n=100, method="inclusive") for each in taken]
        for percentile in (50, 99):
            yield Figure(f"{name}, latency p{percentile}", [1000 * each[percentile - 1] for each in cuts], "ms")


def targets(rates):
    def rate(label, contender):
        return rates[f"{label}: {contender}"].median

    for label in (DEF, ASYNC):
        ours = rate(label, "Surefoot")
        for aim in (0.5, 0.7):
            yield Target(f"{label}, against the bare loop", ours / rate(DEF, "bare loop"), at_least=aim)
        faster = max(rate(label, "DBOS"), rate(label, "LangGraph"))
        yield Target(f"{label}, against the faster of DBOS and LangGraph", ours / faster, at_least=5)
        guarded = rate(label, "Surefoot, guarded effects")
        yield Target(f"{label}, guarded effects against DBOS's steps", guarded / rate(label, "DBOS"), at_least=3)
    for aim in (30, 60):
        yield Target(f"{MANY}, against DBOS", rate(MANY, "Surefoot") / rate(MANY, "DBOS"), at_least=aim)


def measure(folder):
    with contextlib.ExitStack() as stack:
        entrants = {
            name: stack.enter_context(Entrant(contender, folder / f"{contender}.db"))
            for name, contender in CONTENDERS.items()
        }
        address = stack.enter_context(temporal_server(*TEMPORAL_OPTIONS, database=folder / "temporal.db"))
        entrants["Temporal"] = stack.enter_context(Entrant("with_temporal.Contender", address))
        samples = race(entrants, ALONE, ROUNDS_ALONE) | race(entrants, TOGETHER, ROUNDS_TOGETHER)
    rates = {name: Figure(name, [each.rate for each in taken], "steps/s") for name, taken in samples.items()}
    importing = Figure("`import surefoot`", [1000 * restart.import_seconds() for _ in range(9)], "ms")
    resumes = [1000 * restart.resume_seconds(folder / "killed.db", f"run-{number}") for number in range(5)]
    resuming = Figure("Resuming after SIGKILL", resumes, "ms")
    yield from (*rates.values(), *details(samples), importing, resuming, *targets(rates))
    yield Target(importing.name, importing.median, "ms", at_most=150)
    yield Target(resuming.name, resuming.median, "ms", at_most=1000)
