"""Surefoot's rows of the other topics, without the peers. Each function takes one sample, as {row: (value, unit)}.

`release` also runs this module on the release's code. There `benchmarks` and `tests` are the release's too, since they
use its internals, so use only what both trees have.
"""

import contextlib
import functools
import os
import shutil
import signal
import statistics
import uuid

import surefoot
from benchmarks import growth, race, restart, stores, supervision
from benchmarks import state as streams
from benchmarks.apart import apart, process
from benchmarks.contenders import with_surefoot
from benchmarks.figures import Figure, timed
from benchmarks.postgres import LEASE
from benchmarks.prepared import store_in
from surefoot.testing import MockProvider
from tests.support import fleet
from tests.support.programs import Programs


def location():
    return surefoot.__file__


@functools.cache
def _lane(contender, address):
    return race._Lane(getattr(with_surefoot, contender)(address))


def steps(folder, label, contender, url, *work):
    taken = _lane(contender, url or folder / f"{os.getpid()}.db").sample(*work)
    rows = {label: (taken.rate, "steps/s")}
    if not url:
        cuts = statistics.quantiles(taken.latencies, n=100, method="inclusive")
        rows |= {f"{label}, latency p{each}": (1000 * cuts[each - 1], "ms") for each in (50, 99)}
        rows[f"{label}, commits"] = (taken.commits, "a step")
    return rows


def restarting(folder):
    return {
        "`import surefoot`": (1000 * restart.import_seconds(), "ms"),
        "Resuming after SIGKILL": (1000 * restart.resume_seconds(folder / "killed.db", uuid.uuid4().hex), "ms"),
    }


def failover(folder, url):
    rows = {}
    for word, stop_signal in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        with (
            MockProvider() as provider,
            Programs(folder, {"SUREFOOT_STORE": url, "SUREFOOT_PROVIDER_URL": provider.url}) as programs,
            contextlib.closing(surefoot.App(url)) as app,
        ):
            rows[f"Failover from a {word} worker"] = (fleet.fail_over(programs, provider, app, LEASE, stop_signal), "s")
    return rows


@functools.cache
def _stock(folder):
    app = surefoot.App(folder / "stock.db")
    level = app.projection(initial=0, checkpoint_every=10**9)(streams.add)
    return app, level, streams.fill(app, "replayed", streams.REPLAYED)


def replay_and_append(folder):
    app, level, replayed = _stock(folder)
    stream, counter = app.stream("appended"), app.state("counter")

    def rate(append):
        return streams.APPENDED / timed(lambda: [append() for _ in range(streams.APPENDED)]), "appends/s"

    seconds = timed(lambda: streams.check(replayed.project(level).value, streams.REPLAYED))
    return {
        "Verified replay": (streams.REPLAYED / seconds, "events/s"),
        "stream.append": rate(lambda: stream.append("added", {"units": 1})),
        "state.add": rate(lambda: counter.add("units", 1)),
    }


def long_streams(folder):
    return _medians([*streams.latest(folder), *streams.growth(folder)])


def stall_and_cancel(folder):
    with contextlib.closing(surefoot.App(store := folder / "stalls.db")) as app, process() as owner:
        stall, cancel = supervision.stall_and_cancel(app, owner, store, uuid.uuid4().hex)
    return {"A stall, seen from another process": (stall, "ms"), "A cancel, sent from another process": (cancel, "ms")}


def idle_worker(folder):
    stores.build(folder / "waiting.db", supervision.WAITING_RUNS, {"waiting": 1})
    shares, peak = apart(supervision.idle_worker, folder / "waiting.db")
    return {"An idle worker: CPU": (statistics.median(shares), "% of a core"), "An idle worker: memory": (peak, "MB")}


def growth_job(folder, name, size):
    job = next(each for each in growth.JOBS if each.name == name)
    taken, label = growth.sample(folder, job, size), f"{name}, {size:,} {job.unit}"
    return {
        f"{label}: time": (taken.milliseconds, "ms"),
        f"{label}: memory": (taken.peak if job.is_memory_flat else taken.added, "MB"),
    }


def build(folder, start, size):
    """The store that `growth.sample` would build when it first needs it."""
    store_in(folder / f"{start}-{size}", growth.BUILDERS[start], size)
    return {}


def desk_store(folder, runs, events):
    build(folder, "filled", runs)
    shutil.copytree(folder / f"filled-{runs}", folder / "desk")
    with contextlib.closing(surefoot.App(folder / "desk" / "store.db")) as app:
        step = app.step(name="step")(lambda number: number)
        app.workflow(name="long")(lambda: sum(map(step, range(events)))).run("long")
    return {}


def _medians(results):
    return {each.name: (each.median, each.unit) for each in results if isinstance(each, Figure)}
