"""Many conversations at once with a model that streams: what a call costs in CPU, and how much longer it takes."""

import contextlib
import resource
import statistics
import time

import psutil

from benchmarks import model
from benchmarks.figures import Figure, Section, in_turns, scaled
from benchmarks.race import Entrant
from benchmarks.restate_server import restate_server
from tests.support.postgres import Cluster

AGENTS, TURNS = scaled(1_000), 5
ROUNDS, SECONDS, WARM_UP_AGENTS = scaled(3), 5, 10

METHOD = f"""
{AGENTS:,} agents start within {model.SECONDS} s, in one process. Each makes {TURNS} model calls, which take {model.SECONDS} s and stream {model.TOKENS} tokens in
packets of five. Every call is given the whole conversation, which grows by 1.4 KB a turn. CPU covers the contender's
process and its server. Added latency is the time from one reply's end to the next, or from the start to the first,
beyond the model's own. The agents ask for {AGENTS / model.SECONDS:,.0f} calls a second, so where a contender manages fewer, it is mostly
queueing. Contenders go one after another, each with a new server.

Surefoot stores the tokens that it emits, for watchers in any process. The peers discard theirs: DBOS's streams would
commit each token, Restate's advice is a call for each, Absurd has no streams, and LangGraph's stay in the process.
"""  # noqa: E501


@contextlib.contextmanager
def on_a_file(folder):
    yield folder / "store.db", None


@contextlib.contextmanager
def on_postgres(folder):
    with Cluster() as cluster:
        yield cluster.url(), cluster.pid


CONTENDERS = {
    "asyncio, nothing recorded": ("unrecorded.Contender", on_a_file),
    "Surefoot, SQLite": ("with_surefoot.Agents", on_a_file),
    "Surefoot, SQLite, tokens discarded": ("with_surefoot.SilentAgents", on_a_file),
    "Surefoot, PostgreSQL": ("with_surefoot.Agents", on_postgres),
    "Restate": ("with_restate.Contender", restate_server),
    "Absurd": ("with_absurd.Contender", on_postgres),
    "DBOS, PostgreSQL": ("with_dbos.Contender", on_postgres),
    "LangGraph, SQLite": ("with_langgraph.Contender", on_a_file),
}
COLUMNS = {"CPU for a call": "ms", "added latency, p50": "ms", "added latency, p99": "ms", "calls": "a second"}


def cpu_seconds(pids):
    """Of these processes and their descendants. One that has ended is counted in its parent's time."""
    total = 0.0
    for root in map(psutil.Process, pids):
        for each in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                times = each.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
    return total


def sample(entrant, pids):
    """A value for each of the columns."""
    used, began = cpu_seconds(pids), time.perf_counter()
    added = entrant.converse(AGENTS, TURNS)
    elapsed, used = time.perf_counter() - began, cpu_seconds(pids) - used
    cuts = statistics.quantiles(added, n=100, method="inclusive")
    return 1000 * used / len(added), 1000 * cuts[49], 1000 * cuts[98], len(added) / elapsed


def figures_of(name, folder):
    """Each contender has the machine and its server to itself, so that the server's CPU is all its own."""
    contender, store = CONTENDERS[name]
    folder.mkdir()
    with store(folder) as (address, server), Entrant(contender, address) as entrant:
        pids = list(filter(None, (entrant.pid(), server)))
        entrant.converse(WARM_UP_AGENTS, 1)
        samples = in_turns(ROUNDS, "", {name: lambda _: sample(entrant, pids)}, SECONDS)[name].samples
    columns = zip(COLUMNS.items(), zip(*samples, strict=True), strict=True)
    return [Figure(f"{name}: {column}", list(values), unit) for (column, unit), values in columns]


def measure(folder):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each of Restate's callers holds a socket
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4 * AGENTS, hard)), hard))
    figures = {name: figures_of(name, folder / str(number)) for number, name in enumerate(CONTENDERS)}
    header = ["", "CPU for a call, ms", "added at p50, ms", "added at p99, ms", "calls a second"]
    yield Section("Agents", header, [[name, *map(str, row)] for name, row in figures.items()], METHOD)
    for row in figures.values():
        yield from row
