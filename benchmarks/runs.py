"""Steps a second on SQLite, against a bare loop of commits and against DBOS, LangGraph, Restate and Temporal.

Each contender has a process and a store of its own, and is warmed up until its WAL has stopped growing. Latency is from
the start of one step's body to the start of the next in the same run. `synchronous` is read from the connections of the
bare loop, DBOS and LangGraph, and the benchmark stops if it is lower than FULL. Temporal's is set with
`--sqlite-pragma`. Only Surefoot and the bare loop ask for `fullfsync`, which matters on macOS alone.
"""

import contextlib
import statistics
from typing import NamedTuple

from benchmarks.figures import Figure, Section, Target, in_turns, scaled
from benchmarks.race import Entrant
from benchmarks.restate_server import restate_server, version
from tests.support.temporal import temporal_server

ROUNDS, STEPS_ALONE, TEMPORAL_STEPS_ALONE = scaled(9), scaled(400), scaled(20, 3)
RUNS, STEPS_EACH = scaled(100), 10
SECONDS_ALONE, SECONDS_TOGETHER = 3, 4
TEMPORAL_OPTIONS = ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"]

METHOD = f"""
Each step returns about 200 bytes at once, so these are the runtimes' own costs. One run has {STEPS_ALONE} steps (Temporal's has
{TEMPORAL_STEPS_ALONE}). The {RUNS} runs start together as asyncio tasks, with {STEPS_EACH} steps each. Starting and finishing are inside the time.
Contenders take up to {ROUNDS} turns, slow ones fewer, and every one syncs each result before the next step. Options are the
defaults, but for these:

- The bare loop is one `INSERT` and commit for each step. SQLite files use WAL and `synchronous=FULL`, except that DBOS
  ships with a rollback journal, which syncs more often; "on WAL" switches its file first.
- A guarded effect also records an intent before the call, which no peer does.
- LangGraph is one node that loops, with `durability="sync"`.
- Restate {{restate}} keeps its own log, and has one partition, which is faster here than its default of 24.
- Temporal is its development server, with ordinary activities. Local ones are faster, but are not stored one by one.
- Servers share the same cores, over loopback.
"""  # noqa: E501

CONTENDERS = {
    "Bare loop": "bare.Contender",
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
ASYNC_CONTENDERS = ["Surefoot", "Surefoot, guarded effects", "DBOS", "LangGraph", "Restate"]
ALONE = [
    *(Heat(DEF, name, "blocking", 1, STEPS_ALONE) for name in CONTENDERS),
    *(Heat(ASYNC, name, "tasks", 1, STEPS_ALONE) for name in ASYNC_CONTENDERS),
    Heat(ASYNC, "Temporal", "tasks", 1, TEMPORAL_STEPS_ALONE),
]
TOGETHER = [Heat(MANY, name, "tasks", RUNS, STEPS_EACH) for name in [*ASYNC_CONTENDERS, "DBOS on WAL", "Temporal"]]


def race(entrants, heats, seconds):
    """Each heat's samples, by its name."""
    for heat in heats:
        entrants[heat.contender].warm_up(heat.way)
    turns = {
        heat.name: lambda _, heat=heat: entrants[heat.contender].sample(heat.way, heat.runs, heat.steps)
        for heat in heats
    }
    return {name: figure.samples for name, figure in in_turns(ROUNDS, "", turns, seconds).items()}


def rates_of(samples):
    return {name: Figure(name, [each.rate for each in taken], "steps/s") for name, taken in samples.items()}


def section(title, heats, rates, method):
    """A row for each contender, and a column for each kind of heat."""
    labels, names = (dict.fromkeys(column) for column in list(zip(*heats, strict=True))[:2])
    rows = [[name, *(str(rates.get(f"{label}: {name}", "")) for label in labels)] for name in names]
    return Section(title, ["steps a second", *labels], rows, method)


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

    for label, aim in ((DEF, 0.55), (ASYNC, 0.35)):
        ours = rate(label, "Surefoot")
        yield Target(f"{label}, against the bare loop", ours / rate(DEF, "Bare loop"), at_least=aim)
        faster = max(rate(label, "DBOS"), rate(label, "LangGraph"))
        yield Target(f"{label}, against the faster of DBOS and LangGraph", ours / faster, at_least=5)
        guarded = rate(label, "Surefoot, guarded effects")
        yield Target(f"{label}, guarded effects against DBOS's steps", guarded / rate(label, "DBOS"), at_least=3)
    for peer, aim in (("DBOS", 30), ("Restate", 6)):
        yield Target(f"{MANY}, against {peer}", rate(MANY, "Surefoot") / rate(MANY, peer), at_least=aim)


def measure(folder):
    with contextlib.ExitStack() as stack:
        temporal = stack.enter_context(temporal_server(*TEMPORAL_OPTIONS, database=folder / "temporal.db"))
        restate = stack.enter_context(restate_server(folder))
        entrants = {name: Entrant(contender, folder / f"{contender}.db") for name, contender in CONTENDERS.items()}
        entrants["Restate"] = Entrant("with_restate.Contender", restate.address)
        entrants["Temporal"] = Entrant("with_temporal.Contender", temporal)
        for each in entrants.values():
            stack.enter_context(each)
        samples = race(entrants, ALONE, SECONDS_ALONE) | race(entrants, TOGETHER, SECONDS_TOGETHER)
    rates = rates_of(samples)
    yield section("Runs on SQLite", [*ALONE, *TOGETHER], rates, METHOD.format(restate=version()))
    yield from (*rates.values(), *details(samples), *targets(rates))
