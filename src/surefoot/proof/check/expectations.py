"""What a fixture expects at any boundary: for each, the expected value and how to find it in an observation."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from surefoot.proof.check.fixture import Loaded
from surefoot.proof.check.observing import Answer, Observation, Probe, Receipt, ask, essence
from surefoot.proof.check.projection import Fold
from surefoot.proof.check.values import differences, shown

_PROBES = {
    "duplicate": "A duplicate of the last event changes nothing",
    "stale": "Another event for a revision that is taken is rejected",
    "gap": "An event that follows a missing one is rejected",
}


class Finding(NamedTuple):
    observed: Any
    faults: list[str]


class Expectation(NamedTuple):
    name: str
    expected: Any
    judge: Callable[[Observation], Finding | str]  # or why it was not run


def expectations(loaded: Loaded, receipts: list[Receipt]) -> Iterator[Expectation]:
    """`receipts` are the subject's answers to the fixture's events. There are none for a blank worksheet."""
    expect = loaded.fixture.expect
    refusals = len(expect.duplicates) + len(expect.rejected)
    count = len(loaded.deliveries) - refusals if expect.count is None else expect.count
    yield _equal("Latest state", expect.latest, lambda seen: seen.latest)
    for at in sorted(map(int, expect.at)):
        yield _position(at, expect.at[str(at)])
    yield Expectation("Each position is the fold of the events up to it", "all", _every_position(loaded, receipts))
    yield _equal(
        "Event count", count, lambda seen: seen.events if seen.events.error else Answer(len(seen.events.value))
    )
    yield Expectation("No acknowledged event is missing or altered", [], _missing(receipts))
    rebuilt = {"state": expect.latest, "count": count}
    yield _equal("Rebuild into an empty destination", rebuilt, lambda seen: seen.rebuilt)
    yield _delivered("Duplicates among the fixture's events", expect.duplicates, receipts, "duplicate")
    yield _delivered("Rejections among the fixture's events", expect.rejected, receipts, "rejected")
    for probe, name in _PROBES.items():
        yield _probed(name, probe)
    yield Expectation("The next event is accepted", "stored", _takes_more(loaded))
    yield Expectation(f"Not found under tenant {loaded.fixture.other_tenant!r}", "not found", _isolated)


def _compared(expected: Any, answer: Answer) -> Finding:
    return Finding(answer.seen, [answer.error] if answer.error else list(differences(expected, answer.value)))


def _equal(name: str, expected: Any, pick: Callable[[Observation], Answer]) -> Expectation:
    return Expectation(name, expected, lambda seen: _compared(expected, pick(seen)))


def _position(at: int, expected: Any) -> Expectation:
    return _equal(f"State after event {at}", expected, lambda seen: seen.positions[at])


def _every_position(loaded: Loaded, receipts: list[Receipt]) -> Callable[[Observation], Finding | str]:
    def judge(seen: Observation) -> Finding | str:
        fold = Fold(loaded.fixture.projection, loaded.folder)
        states = [fold.initial]
        with contextlib.suppress(Exception):  # the user's function; the subject met the same error, and shows it
            for receipt in receipts:
                if receipt.outcome == "stored":
                    states.append(fold(states[-1], receipt.event))
        found = {at: _compared(states[at], answer).faults for at, answer in seen.positions.items() if at < len(states)}
        faults = [f"at {at}, {fault}" for at, some in found.items() for fault in some]
        agreeing = sum(not some for some in found.values())
        return Finding(f"{agreeing} of {len(found)}", faults) if len(states) > 1 else "no event was stored and folded"

    return judge


def _missing(receipts: list[Receipt]) -> Callable[[Observation], Finding]:
    def judge(seen: Observation) -> Finding:
        if seen.events.error:
            return Finding(seen.events.error, [seen.events.error])
        kept = {event["revision"]: event for event in seen.events.value}
        told = [essence(each.event) for each in receipts if each.outcome == "stored"]
        lost = [event["id"] for event in told if any(differences(event, kept.get(event["revision"])))]
        return Finding(lost, [f"acknowledged, and not read back as written: {shown(lost)}"] if lost else [])

    return judge


def _delivered(name: str, expected: list[str], receipts: list[Receipt], outcome: str) -> Expectation:
    matching = [each for each in receipts if each.outcome == outcome]
    ids = sorted(each.event.id or "" for each in matching)
    faults = list(differences(sorted(expected), ids))
    reasons = [f"{each.event.id}: {each.error}" for each in matching if each.error and each.event.id not in expected]
    return Expectation(name, sorted(expected), lambda seen: Finding(ids, faults + reasons))


def _probed(name: str, which: str) -> Expectation:
    allowed = ("duplicate", "rejected") if which == "duplicate" else ("rejected",)

    def judge(seen: Observation) -> Finding | str:
        probe = seen.probes.get(which, "no event was stored")
        if not isinstance(probe, Probe):
            return probe
        outcome = probe.receipt.outcome
        faults = [] if outcome in allowed else [f"it was answered as {outcome}"]
        return Finding(outcome, faults + _compared(probe.before.value, probe.after).faults)

    return Expectation(name, " or ".join(allowed), judge)


def _takes_more(loaded: Loaded) -> Callable[[Observation], Finding | str]:
    """Without this, a store that refuses every write would pass the other probes."""

    def judge(seen: Observation) -> Finding | str:
        probe = seen.probes.get("next", "no event was stored")
        if not isinstance(probe, Probe):
            return probe
        before, receipt = probe.before.value, probe.receipt
        state = ask(lambda: Fold(loaded.fixture.projection, loaded.folder)(before["state"], receipt.event))
        if error := probe.before.error or state.error:
            return f"the state that it should make is not known: {error}"
        if receipt.outcome != "stored":
            return Finding(receipt.outcome, [receipt.error or "it was answered as a duplicate"])
        return Finding("stored", _compared({"state": state.value, "count": before["count"] + 1}, probe.after).faults)

    return judge


def _isolated(seen: Observation) -> Finding:
    answer, events = seen.elsewhere, seen.events_elsewhere
    faults = [] if answer.is_not_found else [f"it gave {shown(answer.seen)} instead of saying that nothing was found"]
    if events.value:
        faults.append(f"it listed {len(events.value)} events")
    return Finding("not found" if answer.is_not_found else answer.seen, faults)
