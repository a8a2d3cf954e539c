"""The checks that are made on the store once a simulation has come to rest."""

from collections import Counter

from surefoot.api import scheduler
from surefoot.api.streams import recovery
from surefoot.core import chain, codec, events, permits, run_timeout
from surefoot.core.errors import Blocked
from surefoot.core.listing import Head
from surefoot.core.run import Run
from surefoot.core.run_fold import RunFold
from surefoot.core.status import ENDED, Status, summarize
from surefoot.proof.simulator import runaway
from surefoot.proof.simulator.agent import TALLY, TICKED
from surefoot.proof.simulator.model import Model, Rule
from surefoot.store import paging
from surefoot.store.contract import Query, Reader

_TALLY = chain.Key("default", "stream", TALLY)
_LAST_FAULT_ENDS = 3.0  # the longest that a pause or a slow request lasts into the calm
_AFTER_A_RECHECK = 15.0  # the first comes sooner than this, and a lookup is asked for ever


def restless(reader: Reader, may_park: bool) -> list[Head]:
    """The runs that have neither ended nor parked."""
    heads = paging.all_heads(reader.search, Query(space="run"))
    return [head for head in heads if not _is_at_rest(head, may_park)]


def has_failed_run(reader: Reader) -> bool:
    return bool(reader.search(Query(space="run", statuses=[Status.FAILED], limit=1)))


def has_alerts(reader: Reader) -> bool:
    return any(row.alerts for row in reader.alerts().handlers())


def _is_at_rest(head: Head, may_park: bool) -> bool:
    summary = head.summary
    if summary is None or summary.owner is not None:
        return False
    has_been_rechecked = summary.due is None or summary.due - summary.changed > _AFTER_A_RECHECK
    return summary.status in ENDED or (may_park and summary.status == Status.UNKNOWN and has_been_rechecked)


def audit(reader: Reader, model: Model, may_park: bool) -> None:
    for head in restless(reader, may_park):
        model.require(False, Rule.ENDS, f"{head.key.name} is left as {head.summary}")
    stored: Counter[tuple[str, type]] = Counter()
    for head in paging.all_heads(reader.search, Query(space="run")):
        try:
            run, told = _rebuild(reader, head)
        except Blocked as damage:
            model.require(False, Rule.VERIFIES, str(damage))
            continue
        name, rebuilt = head.key.name, summarize(run)
        stored.update((name, type(event)) for event in told)
        model.counts[rebuilt.status] += 1
        model.require(told == model.histories[name], Rule.NOTHING_LOST, f"{name} lacks events that were committed")
        is_listed = head.summary == rebuilt or rebuilt.owner is not None  # an owned run is due when its lease lapses
        model.require(is_listed, Rule.LISTED, f"{name} is listed as {head.summary}, and its events give {rebuilt}")
        if run.times_out is not None and run_timeout.why_cancelled(run):
            model.counts["timed out"] += 1
            is_timely = run.cancelled_at is not None and run.cancelled_at >= run.times_out
            model.require(is_timely or model.counts["clock jump"], Rule.TIMES_OUT, f"{name} was cancelled early")
        if rebuilt.status == Status.UNKNOWN and not run.blocked:
            _audit_healing(name, rebuilt.due is not None, model)
        places = reader.limits().rows_of(run.ref)
        model.require(permits.are_stored(permits.all_rows(run), places), Rule.LISTED, f"{name} has the rows {places}")
        if name in model.handed:
            result = codec.decode(run.end.value) if run.end and not run.end.failure else None
            model.require(result == model.handed[name], Rule.NOTHING_LOST, f"{name} no longer has the result it gave")
    _audit_schedule(reader, model)
    applied = {name for name, operation in model.operations.items() if operation.receipts}
    misjudged = {name for name in applied if model.operations[name].cleared}
    for fault in model.undos.faults_at_rest(model.statuses, applied, misjudged):
        model.require(False, Rule.UNDONE, fault)
    if model.alerts:
        model.counts.update(f"{kind} alert" for kind, _, _ in model.alerts.heard.elements())
        for fault in model.alerts.faults():
            model.require(False, Rule.ALERTED, fault)
    for name in runaway.miscounted(model.histories):
        model.require(False, Rule.BUDGET, f"{name} was not charged what its descendants spent")
    tally = reader.heads([_TALLY]).get(_TALLY)
    totals = recovery.state_at(reader, tally).value if tally else {}
    for name in sorted({*totals, *model.tallied}):
        model.require(totals.get(name) == 1, Rule.STATE_ONCE, f"{name} was added {totals.get(name, 0)} times")
    for name, kind in model.acknowledged:
        # A retry of a parent goes to the child that blocks it.
        is_kept = stored[name, kind] or (kind is events.Retried and stored[name, events.Nudged])
        model.require(is_kept, Rule.NOTHING_LOST, f"{name} has no {kind.__name__}, though one was acknowledged")


def _audit_healing(run: str, has_next_check: bool, model: Model) -> None:
    doubts = model.doubts[run]
    has_met_calm = (doubts.rechecked_at or 0) > model.calm_since + _LAST_FAULT_ENDS
    for fault in doubts.unhealed(has_next_check, has_met_calm, model.has_outage and not model.counts["clock jump"]):
        model.require(False, Rule.HEALS, f"in {run}, {fault}")


def _audit_schedule(reader: Reader, model: Model) -> None:
    entries = [each for head in scheduler.records(reader, None) for each in scheduler.recent_entries(reader, head, 100)]
    started = [each.run for each in entries if each.outcome == "started"]
    runs = sorted(head.key.name for head in reader.search(Query(space="run", workflow=TICKED)))
    model.counts["tick"] += len(runs)
    model.require(started == runs, Rule.TICK_ONCE, f"the schedule started {started}, and the store has {runs}")


def _rebuild(reader: Reader, head: Head) -> tuple[Run, list[events.Event]]:
    told: list[events.Event] = []
    folded = RunFold(head.key, lambda run, event, time: told.append(event))
    paging.catch_up(reader, chain.Validator(head.key, folded.apply), head)
    assert folded.run is not None
    return folded.run, told
