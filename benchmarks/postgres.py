"""Steps a second on PostgreSQL against DBOS on the same server, and how long a failover takes."""

import contextlib
import signal

import surefoot
from benchmarks.figures import Figure, Target, in_turns
from benchmarks.race import Entrant
from benchmarks.runs import ROUNDS_ALONE, ROUNDS_TOGETHER, RUNS, STEPS_ALONE, STEPS_EACH
from surefoot.testing import MockProvider
from tests.support import fleet
from tests.support.postgres import Cluster
from tests.support.programs import Programs

LEASE = 2.0
FAILOVERS = 3
CONTENDERS = {"Surefoot": "with_surefoot.Contender", "DBOS": "with_dbos.Contender"}

TITLE = "Runs on PostgreSQL"
METHOD = f"""
The work is the same as on SQLite: one run of {STEPS_ALONE} steps, or {RUNS} runs of {STEPS_EACH} steps that start
together. Both contenders have their default options and a process of their own. They share one PostgreSQL server on
loopback and on the same cores, with `fsync` and synchronous commit on.

A failover is from stopping a worker that holds ten runs, with SIGKILL or SIGSTOP, until another has begun the last of
them. The lease is {LEASE:g} s. The workers act as if on different hosts, so neither can prove the other dead.
"""


def failovers(cluster, folder, stop_signal):
    for _ in range(FAILOVERS):
        url = cluster.url(cluster.new_name())
        with (
            MockProvider() as provider,
            Programs(folder, {"SUREFOOT_STORE": url, "SUREFOOT_PROVIDER_URL": provider.url}) as programs,
            contextlib.closing(surefoot.App(url)) as app,
        ):
            yield fleet.fail_over(programs, provider, app, LEASE, stop_signal)


def race(entrants, label, rounds, *work):
    turns = {f"{label}: {name}": lambda _, each=each: each.sample(*work).rate for name, each in entrants.items()}
    ours, theirs = in_turns(rounds, "steps/s", turns).values()
    yield from (ours, theirs)
    return ours.median / theirs.median


def measure(folder):
    with Cluster() as cluster:
        with contextlib.ExitStack() as stack:
            entrants = {name: stack.enter_context(Entrant(path, cluster.url())) for name, path in CONTENDERS.items()}
            alone = yield from race(entrants, "One run", ROUNDS_ALONE, "blocking", 1, STEPS_ALONE)
            tasks = yield from race(entrants, f"{RUNS} runs as tasks", ROUNDS_TOGETHER, "tasks", RUNS, STEPS_EACH)
            yield from race(entrants, f"{RUNS} runs on threads", ROUNDS_TOGETHER, "threads", RUNS, STEPS_EACH)
        killed = Figure("Failover from a killed worker", list(failovers(cluster, folder, signal.SIGKILL)), "s")
        frozen = Figure("Failover from a frozen worker", list(failovers(cluster, folder, signal.SIGSTOP)), "s")
    yield from (killed, frozen)
    yield Target("One run, against DBOS", alone, at_least=2.5)
    yield Target(f"{RUNS} runs as tasks, against DBOS", tasks, at_least=15)
    yield Target("Slowest failover, past the lease", max(killed.samples + frozen.samples) - LEASE, "s", at_most=1)
