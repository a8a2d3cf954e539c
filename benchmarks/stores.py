"""Builds large stores quickly.

One run of each kind is really executed. Its events are then given another id, seed and time, folded by the rules,
sealed into a chain of their own and appended through the store contract, many runs to a commit. So the result verifies,
and a worker with `program` can finish the unfinished runs.
"""

import contextlib
import itertools
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

import surefoot
from benchmarks.workload import REPLY
from surefoot.core import chain, events, fold, moves
from surefoot.core.status import summarize
from surefoot.store import open_store, paging
from surefoot.store.contract import Append

TENANT = "default"
USUAL_MIX = {"succeeded": 94, "failed": 2, "waiting": 2, "unknown": 1, "queued": 1}
AGE = 30 * 86400  # of the oldest run; the newest is half as old
_RUNS_A_COMMIT = 2000


def program(app):
    """Register the workflow that the stored runs belong to. Its argument is the status in which it stops."""

    @app.step(name="draft")
    def draft(number: int) -> str:
        return REPLY

    @app.effect(name="refund")
    def refund(cents: int, is_reply_lost: bool) -> dict:
        if is_reply_lost:
            raise TimeoutError("The provider did not answer.")
        return {"refunded": cents}

    @app.workflow(name="support")
    def support(status: str) -> dict:
        draft(1)
        draft(2)
        if status == "failed":
            raise ValueError("There is no such order.")
        if status == "waiting":
            surefoot.approval("approve refund", details={"cents": 1200})
        return refund(1200, status == "unknown")

    return support


def run_id(number):
    return f"ticket-{number:06}"


def build(address, runs, mix=USUAL_MIX):
    """Fill a store with `runs` runs. `mix` says how many of each status there are in every `sum(mix.values())`."""
    templates = _templates(mix)
    statuses = itertools.cycle([status for status, share in mix.items() for _ in range(share)])
    with contextlib.closing(open_store(str(address))) as store:
        for first in range(0, runs, _RUNS_A_COMMIT):
            copies = [
                _copy(templates[next(statuses)], store.id, run_id(number), AGE * (1 - number / runs / 2))
                for number in range(first, min(runs, first + _RUNS_A_COMMIT))
            ]
            store.write(lambda writer, copies=copies: _save(writer, copies))


def _templates(statuses):
    """For each status, the events of a run that reached it, each with its envelope."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "templates.db"
        with contextlib.closing(surefoot.App(path)) as app:
            support = program(app)
            with app.worker():
                for status in set(statuses) - {"queued"}:
                    _await_rest(support.start(status, status), status)
            support.start("queued", "queued")
        with contextlib.closing(open_store(str(path))) as store:
            return {status: store.read(lambda reader, id=status: _events(reader, id)) for status in statuses}


def _await_rest(handle, status):
    until = time.monotonic() + 30
    while handle.status() != status:
        if time.monotonic() > until:
            raise RuntimeError(f"The template run is {handle.status()}, not {status}.")
        time.sleep(0.01)


def _events(reader, id):
    envelopes = [chain.decode_envelope(body) for _, body, _ in paging.records(reader, chain.Key(TENANT, "run", id))]
    return [(events.unwrap(envelope), envelope) for envelope in envelopes]


def _copy(template, store_id, id, age):
    key, seed = chain.Key(TENANT, "run", id), moves.run_seed(store_id, TENANT, id)
    run, envelopes = None, []
    for event, envelope in template:
        if isinstance(event, events.Started):
            event = replace(event, seed=seed)
        elif isinstance(event, events.Intent):
            event = replace(event, key=moves.call_key(seed, event.site))
        for field in ("began", "at"):
            if getattr(event, field, None):
                event = replace(event, **{field: getattr(event, field) - age})
        when = envelope.time - age
        if run is None:
            run = fold.begin(events.RunRef(TENANT, id), event, when)
        else:
            fold.apply(run, event, when)
        envelopes.append(events.wrap(event, when, envelope.stamp))
    origin = chain.origin(key)
    return Append(key, "run", origin, chain.seal(origin, envelopes)), summarize(run)


def _save(writer, copies):
    if not all(writer.append([append for append, _ in copies])):
        raise RuntimeError("The store already has runs with these ids.")
    for append, summary in copies:
        writer.summarize(append.key, summary)
