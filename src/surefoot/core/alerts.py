"""Which commits raise an alert, what it says, and the id of the run that handles it.

The transaction that records a trouble also stores an alert for each handler of that kind, so none is lost to a kill
or missed between two polls. A worker later deletes the alert in the commit that creates the handler's run. An unknown
or stalled call has one id for that run, and an id is never used twice, so a later report of it starts nothing.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from surefoot.core import codec, events, holds, labels, updates
from surefoot.core.chain import checksum
from surefoot.core.errors import Invalid
from surefoot.core.events import Event
from surefoot.core.limits import MAX_ID_LENGTH, shorten, storable_text
from surefoot.core.listing import Head
from surefoot.core.run import Call, Run, is_approval, wait_id
from surefoot.core.status import Status, named, why_blocked
from surefoot.core.updates import PLACE_BITS, Update

KINDS = ("unknown", "stalled", "blocked", "failed", "waiting")
LABEL = "surefoot.alert"  # on a handler's run. Its descendants inherit it, and no run that has it raises an alert

_ONCE_FOR_A_CALL = ("unknown", "stalled")
_STATUSES = frozenset((Status.UNKNOWN.value, Status.BLOCKED.value, Status.FAILED.value))
_EVENTS = frozenset((events.Stalled, events.Waiting, events.SetAside, events.Held))
_LONGEST_MESSAGE = 2000
_GIVING_UP = {
    "lost": "its process died or lost the run during the attempt",
    "stall": "its attempt stalled, and was given up",
    "timeout": "its attempt ran over its time cap",
    "cancel": "its run was cancelled during the attempt",
    "interrupt": "its process was stopped during the attempt",
}


class Alert(NamedTuple):
    kind: str
    tenant: str
    run: str
    number: int  # the call, for a kind that fires once for each; otherwise the revision
    time: float
    body: bytes  # the update

    def update(self) -> Update:
        return msgspec.convert(codec.decode(self.body), Update)


class Raised(NamedTuple):
    alert: Alert
    since: float = math.inf  # if it was found late: a handler that came after this time is not told


def checked(kinds: Sequence[object]) -> tuple[str, ...]:
    choice = f'Name one or more of {", ".join(map(repr, KINDS))}, as in @app.on("unknown", "blocked").'
    if not kinds or callable(kinds[0]):
        raise Invalid(f"@app.on needs the kinds of alert to handle. {choice}")
    for kind in kinds:
        if not isinstance(kind, str) or kind not in KINDS:
            raise Invalid(f"There is no kind of alert {shorten(repr(kind))}. {choice}")
    return tuple(map(str, kinds))


def run_ids(handler: str, update: Update) -> Iterator[str]:
    """The handler's run takes the first that is free, if any is. None holds a revision, which a crash would change."""
    call = f"/{update.call}" if update.call and update.kind not in ("blocked", "failed") else ""
    for nth in (1,) if update.kind in _ONCE_FOR_A_CALL else itertools.count(1):
        id = f"{handler}@{update.run_id}/{update.kind}{call}{f'.{nth}' * (nth > 1)}"
        yield id if len(id) <= MAX_ID_LENGTH else f"{id[: MAX_ID_LENGTH - 33]}/{checksum(id.encode()).hex()}"


def raised(run: Run, recorded: Sequence[Event], before: str, status: str) -> list[Raised]:
    """For a commit that ends with `recorded`, and takes the run's listing from the status `before` to `status`."""
    if (status not in _STATUSES and _EVENTS.isdisjoint(map(type, recorded))) or LABEL in run.start.labels:
        return []
    first = run.revision - len(recorded) + 1
    found = [each for at, event in enumerate(recorded, first) for each in _of_event(run, event, at, status)]
    if status == Status.UNKNOWN:
        was_let_go = any(type(each) in (events.OwnerLost, events.Released) for each in recorded)
        found += _unknown(run, first, is_new=before != status or was_let_go)
    elif status == Status.BLOCKED != before:
        found.append(_about(run, status, status, run.revision, updates.blocking_call(run), why_blocked(run)))
    elif status == Status.FAILED != before and run.end is not None:
        cause = run.calls.get(run.causes[0]) if run.causes else None
        found.append(_about(run, status, status, run.revision, cause, str(run.end.failure)))
    return found


def for_damage(head: Head, reason: str, time: float) -> list[Raised]:
    """For a run that is found to be damaged. Only its listing can be read."""
    listed, key, revision = head.summary, head.key, head.link.revision
    if listed is None or listed.status == Status.BLOCKED or LABEL in labels.from_text(listed.labels):
        return []
    where: dict[str, Any] = {"run_id": key.name, "tenant": key.tenant, "workflow": listed.workflow, "time": time}
    update = Update(cursor=revision << PLACE_BITS, kind="blocked", status=Status.BLOCKED, message=reason, **where)
    return [Raised(_alert(update, revision))]


def _of_event(run: Run, event: Event, revision: int, status: str) -> Iterator[Raised]:
    if type(event) is events.Stalled and (call := run.calls.get(event.call)):
        yield _about(run, "stalled", status, call.number, call, f"{named(call)} is making no progress")
    elif type(event) is events.Held:
        for request in holds.requests(run):
            if request.revision == revision:
                yield _waiting(run, status, revision, request, f". {holds.explanation(run, request)}")
    elif type(event) is events.Waiting and (call := run.waits.get(event.call)) and _needs_a_person(run, call):
        yield _waiting(run, status, revision, call)
    elif type(event) is events.SetAside:  # a signal that had come early spared this wait its alert, and did not fit
        signals = [signal for signal, _ in run.set_aside if signal.revision == event.signal]
        early = [each for each in run.waits.values() for signal in signals if _came_early(signal.event, each)]
        if early and event.signal < early[0].revision and _needs_a_person(run, early[0]):
            yield _waiting(run, status, revision, early[0])


def _came_early(signal: events.Signalled, wait: Call) -> bool:
    return signal.to is None and signal.name == wait.site.name and not is_approval(wait)


def _needs_a_person(run: Run, wait: Call) -> bool:
    """Not a sleep, a wait whose signal is there already, or one that only looks for a signal."""
    if wait.site.kind != "wait" or wait.waiting is None or run.cancelled_at is not None:
        return False
    if wait.waiting.until is not None and wait.waiting.until <= run.changed:
        return False
    if not run.inbox or (signal := run.signal_for(wait)) is None:
        return True
    if signal.event.to is not None:
        return False
    ahead = sum(each.number < wait.number and _came_early(signal.event, each) for each in run.waits.values())
    return sum(_came_early(each.event, wait) for each in run.inbox.values()) <= ahead


def _waiting(run: Run, status: str, revision: int, wait: Call, remark: str = "") -> Raised:
    assert wait.waiting is not None
    message = f"it waits for the {'approval' if is_approval(wait) else 'signal'} {wait_id(wait)!r}{remark}"
    return _about(run, "waiting", status, revision, wait, message, wait.waiting.details or None)


def _unknown(run: Run, first: int, is_new: bool) -> Iterator[Raised]:
    """Only the run that sent the effect reports it, and not those that wait for that run."""
    for call in run.unknown_calls():
        if call.first_parked >= first or (is_new and not call.first_parked):
            attempt = next(each for each in call.attempts if each.state == "unknown")
            why = _GIVING_UP.get(attempt.gave_up) or f"its attempt ended with {attempt.failure}"
            message = f"{named(call)} may or may not have happened: {why}"
            found = _about(run, "unknown", Status.UNKNOWN, call.number, call, message)
            yield found._replace(since=attempt.ended) if attempt.gave_up == "lost" and attempt.ended else found


def _about(run: Run, kind: str, status: str, number: int, call: Call | None, message: str, data: Any = None) -> Raised:
    fields = {"kind": kind, "time": run.changed, "message": storable_text(message, _LONGEST_MESSAGE), "data": data}
    fields |= updates.about(call) if call else {"began": run.created}
    return Raised(_alert(updates.make(run, run.revision << PLACE_BITS, Status(status), fields), number))


def _alert(update: Update, number: int) -> Alert:
    return Alert(update.kind, update.tenant, update.run_id, number, update.time, msgspec.json.encode(update))
