"""The rule for every store: a stream holds exactly the writes that were acknowledged to it, and its states follow."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from surefoot.core.limits import shorten
from surefoot.core.streams import Event
from surefoot.proof.check.observing import Answer, Crash, Reading
from surefoot.proof.check.projection import Fold
from surefoot.proof.check.values import differences, shown
from surefoot.proof.check.writes import Address, Receipt, acknowledged, compared_fields


def answer_faults(expected: Any, answer: Answer) -> list[str]:
    return [answer.error] if answer.error else list(differences(expected, answer.value))


def states_after(events: Sequence[Event], fold: Fold) -> dict[int, Any]:
    """By revision, for as long as the projection takes the events."""
    states, state = {}, fold.initial
    with contextlib.suppress(Exception):  # the user's function; the subject met the same error, and shows it
        for event in events:
            states[event.revision] = state = fold(state, event)
    return states


def event_faults(events: Sequence[Event], listed: Answer) -> list[str]:
    if listed.error:
        return [listed.error]
    written, found = [event.id for event in events], [str(each["id"]) for each in listed.value]
    lost, extra = (
        list((Counter(one) - Counter(other)).elements()) for one, other in ((written, found), (found, written))
    )
    faults = [f"acknowledged, and missing: {shown(lost)}"] if lost else []
    faults += [f"listed, and not acknowledged here or not so often: {shown(extra)}"] if extra else []
    if faults or written != found:
        return faults or [f"listed in another order: {shown(found)}"]
    pairs = zip(events, listed.value, strict=True)
    return [
        f"event {event.id!r}, {fault}" for event, kept in pairs for fault in differences(compared_fields(event), kept)
    ]


def absence_faults(reading: Reading) -> list[str]:
    """For a stream that was never written to."""
    latest, events = reading.latest, reading.events
    faults = [] if latest.is_not_found else [f"it gave {shown(latest.seen)} instead of saying that nothing was found"]
    return faults + ([f"it listed {len(events.value)} events"] if events.value else [])


def store_faults(receipts: Sequence[Receipt], readings: Sequence[Reading], fold: Fold) -> list[str]:
    return list(dict.fromkeys([*_reply_faults(receipts), *_reading_faults(receipts, readings, fold)]))


def crash_faults(crash: Crash, fold: Fold) -> list[str]:
    """A write that was cut short may be there or not, but wholly."""
    faults = store_faults(crash.receipts, crash.readings, fold)
    if faults and crash.is_mid_write:
        *earlier, last = crash.receipts
        faults = store_faults([*earlier, Receipt(last.write, "rejected")], crash.readings, fold)
    return [f"{crash.when}, {fault}" for fault in faults]


def _reply_faults(receipts: Sequence[Receipt]) -> Iterator[str]:
    for each in receipts:
        write, why = each.write, f" ({each.error})" if each.error else ""
        if each.reply not in write.allowed:
            what = f"{shorten(write.event.id or '', 40)!r} at revision {write.event.revision}"
            yield f"{_named(write.address)}: {what} was answered as {each.reply}{why}, not {' or '.join(write.allowed)}"


def _reading_faults(receipts: Sequence[Receipt], readings: Sequence[Reading], fold: Fold) -> Iterator[str]:
    offered = {each.write.address for each in receipts}
    for reading in readings:
        if events := acknowledged(receipts, reading.address):
            faults = event_faults(events, reading.events) or _state_faults(events, reading, fold)
        elif reading.address in offered:  # a store that refuses a name may refuse to read it too
            faults = event_faults([], reading.events) if reading.events.value else []
            faults = faults or ([] if reading.latest.error else answer_faults(fold.initial, reading.latest))
        else:
            faults = absence_faults(reading)
        yield from (f"{_named(reading.address)}: {fault}" for fault in faults)


def _state_faults(events: Sequence[Event], reading: Reading, fold: Fold) -> list[str]:
    states = states_after(events, fold)
    asked = [(f"state at {at}", at, answer) for at, answer in reading.positions.items()]
    return [
        f"{name}, {fault}"
        for name, at, answer in [("latest state", events[-1].revision, reading.latest), *asked]
        if at in states
        for fault in answer_faults(states[at], answer)
    ]


def _named(address: Address) -> str:
    return f"tenant {shorten(address.tenant, 40)!r}, stream {shorten(address.stream, 40)!r}"
