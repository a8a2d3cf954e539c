"""What is expected at a boundary: for each line of the worksheet, the value and how to find it in an observation."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from surefoot.proof.check import audit
from surefoot.proof.check.fixture import Loaded
from surefoot.proof.check.observing import Answer, Observation, Probe, Transcript, ask
from surefoot.proof.check.projection import Fold
from surefoot.proof.check.scenarios import SCENARIOS
from surefoot.proof.check.values import differences
from surefoot.proof.check.writes import Receipt, Reply, acknowledged, compared_fields

_NOTHING_STORED = "no event was stored"


class Finding(NamedTuple):
    observed: Any
    faults: list[str]


class Expectation(NamedTuple):
    name: str
    expected: Any
    judge: Callable[[Observation], Finding | str]  # or why it was not run


def expectations(loaded: Loaded, receipts: list[Receipt], *, has_crashes: bool) -> Iterator[Expectation]:
    """`receipts` are the subject's answers to the fixture's events. There are none for a blank worksheet."""
    fixture, expect = loaded.fixture, loaded.fixture.expect
    fold = Fold(fixture.projection, loaded.folder)
    refusals = len(expect.duplicates) + len(expect.rejected)
    count = len(loaded.deliveries) - refusals if expect.count is None else expect.count
    yield _equal("Latest state", expect.latest, lambda seen: seen.own.latest)
    for at in sorted(map(int, expect.at)):
        yield _equal(f"State after event {at}", expect.at[str(at)], partial(_position, at))
    yield Expectation("Each position is the fold of the events up to it", "all", partial(_positions, fold, receipts))
    yield _equal("Event count", count, _count)
    yield Expectation("No acknowledged event is missing or altered", [], partial(_missing, receipts))
    if has_crashes:
        yield Expectation("A crash at any write keeps what was acknowledged", "all", partial(_crashes, fold))
    rebuilt = {"state": expect.latest, "count": count}
    yield _equal("Rebuild into an empty destination", rebuilt, lambda seen: seen.rebuilt)
    yield _delivered("Duplicates among the fixture's events", expect.duplicates, receipts, "duplicate")
    yield _delivered("Rejections among the fixture's events", expect.rejected, receipts, "rejected")
    yield _ignored("A duplicate of the last event changes nothing", "duplicate", "duplicate", "rejected")
    yield _ignored("Another event for a revision that is taken is rejected", "stale", "rejected")
    if fixture.gaps == "rejected":
        yield _ignored("An event that follows a missing one is rejected", "gap", "rejected")
    else:
        yield Expectation("An event that follows a missing one is accepted", "stored", partial(_accepted, fold, "gap"))
    # Without this, a store that refuses every write would pass the other probes.
    yield Expectation("The next event is accepted", "stored", partial(_accepted, fold, "next"))
    yield Expectation(f"Not found under tenant {fixture.other_tenant!r}", "not found", _isolated)
    for key, scenario in SCENARIOS.items():
        yield Expectation(scenario.expectation, "as acknowledged", partial(_scenario, fold, key))


def _equal(name: str, expected: Any, pick: Callable[[Observation], Answer]) -> Expectation:
    return Expectation(name, expected, lambda seen: Finding(pick(seen).seen, audit.answer_faults(expected, pick(seen))))


def _position(at: int, seen: Observation) -> Answer:
    return seen.own.positions[at]


def _count(seen: Observation) -> Answer:
    events = seen.own.events
    return events if events.error else Answer(len(events.value))


def _positions(fold: Fold, receipts: list[Receipt], seen: Observation) -> Finding | str:
    states = audit.states_after(acknowledged(receipts), fold)
    found = {at: audit.answer_faults(states[at], answer) for at, answer in seen.own.positions.items() if at in states}
    return _tally({at: [f"at {at}, {fault}" for fault in some] for at, some in found.items()}) or _NOTHING_STORED


def _crashes(fold: Fold, seen: Observation) -> Finding | str:
    return _tally({each.folder: audit.crash_faults(each, fold) for each in seen.crashes}) or "no crash was made"


def _tally(faults: dict[Any, list[str]]) -> Finding | None:
    sound = sum(not some for some in faults.values())
    return Finding(f"{sound} of {len(faults)}", [each for some in faults.values() for each in some]) if faults else None


def _missing(receipts: list[Receipt], seen: Observation) -> Finding:
    events, listed = acknowledged(receipts), seen.own.events
    if listed.error:
        return Finding(listed.error, [listed.error])
    kept = {str(event["id"]): event for event in listed.value}
    lost = [event.id for event in events if any(differences(compared_fields(event), kept.get(event.id or "")))]
    faults = audit.event_faults(events, listed)
    return Finding(lost if faults else [], faults)


def _delivered(name: str, expected: list[str], receipts: list[Receipt], reply: Reply) -> Expectation:
    matching = [(each.write.event.id or "", each.error) for each in receipts if each.reply == reply]
    ids = sorted(id for id, _ in matching)
    faults = list(differences(sorted(expected), ids))
    reasons = [f"{id}: {error}" for id, error in matching if error and id not in expected]
    return Expectation(name, sorted(expected), lambda seen: Finding(ids, faults + reasons))


def _ignored(name: str, key: str, *allowed: Reply) -> Expectation:
    def judge(seen: Observation) -> Finding | str:
        probe = seen.probes.get(key, _NOTHING_STORED)
        if not isinstance(probe, Probe):
            return probe
        reply = probe.receipt.reply
        faults = [] if reply in allowed else [f"it was answered as {reply}"]
        return Finding(reply, faults + audit.answer_faults(probe.before.value, probe.after))

    return Expectation(name, " or ".join(allowed), judge)


def _accepted(fold: Fold, key: str, seen: Observation) -> Finding | str:
    probe = seen.probes.get(key, _NOTHING_STORED)
    if not isinstance(probe, Probe):
        return probe
    before, receipt = probe.before.value, probe.receipt
    state = ask(lambda: fold(before["state"], receipt.write.event))
    if error := probe.before.error or state.error:
        return f"the state that it should make is not known: {error}"
    if receipt.reply != "stored":
        return Finding(receipt.reply, [receipt.error or "it was answered as a duplicate"])
    return Finding("stored", audit.answer_faults({"state": state.value, "count": before["count"] + 1}, probe.after))


def _isolated(seen: Observation) -> Finding:
    latest = seen.elsewhere.latest
    return Finding("not found" if latest.is_not_found else latest.seen, audit.absence_faults(seen.elsewhere))


def _scenario(fold: Fold, key: str, seen: Observation) -> Finding | str:
    transcript = seen.scenarios.get(key, "it comes after the boundary")
    if not isinstance(transcript, Transcript):
        return transcript
    faults = audit.store_faults(transcript.receipts, transcript.readings, fold)
    replies = Counter(each.reply for each in transcript.receipts)
    if not faults and not replies["stored"]:
        return f"every write was rejected: {transcript.receipts[0].error}"
    return Finding(", ".join(f"{count} {reply}" for reply, count in replies.items()), faults)
