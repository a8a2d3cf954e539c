"""A run's events as the updates that `watch` and observers receive."""

from typing import Any

import msgspec

from surefoot.core import codec, events
from surefoot.core.events import CallEvent, Event
from surefoot.core.run import Call, Run
from surefoot.core.status import ENDED, STUCK, Status, summarize, why_blocked

# A cursor is a revision followed by a place: the first few are the event's own, the rest are for the feed after it.
PLACE_BITS = 26
FIRST_FEED_PLACE = 4


class Update(msgspec.Struct, frozen=True, kw_only=True):
    """Something that happened in a run. Pass `cursor` to `watch(after=)` to go on from here."""

    cursor: int
    kind: str
    time: float
    run_id: str
    tenant: str
    workflow: str
    status: Status
    call: int | None = None
    call_kind: str | None = None
    name: str | None = None
    attempt: int | None = None
    began: float | None = None  # of the attempt, or else of the call or the run
    message: str = ""
    done: float | None = None
    total: float | None = None
    data: Any = None
    trace: dict[str, str] | None = None  # the context in which the run was started, if an observer traces runs


class FeedItem(msgspec.Struct, omit_defaults=True, gc=False):
    """Progress, an emitted value or a heartbeat. These are kept beside the log, and only the latest."""

    kind: str
    time: float
    call: int
    attempt: int
    message: str = ""
    done: float | None = None
    total: float | None = None
    data: msgspec.Raw = events.ABSENT


def is_wanted(update: Update, policy: str) -> bool:
    """Policy "final" publishes only the end. "milestones" leaves out what only an operator needs."""
    if policy == "final":
        return update.kind == "end"
    return policy == "all" or update.kind not in ("heartbeat", "stale", "claimed", "released", "owner_lost")


def from_event(run: Run, event: Event, time: float, before: Status | None, status: Status) -> list[Update]:
    """Call this just after folding the event. `before` and `status` are the run's status around it."""
    found: list[dict[str, Any]] = []
    if isinstance(event, CallEvent):
        found += _about_call(run, event)
    elif type(event) is events.Held:
        found.append({"kind": "waiting", "call_kind": "wait", "name": event.name, "data": codec.decode(event.details)})
    elif kind := _RUN_KINDS.get(type(event)):
        found.append({"kind": kind, "name": getattr(event, "name", None), "message": _remark(event)})
    if status != before and status in ENDED:
        failure = run.end.failure if run.end else None
        found.append({"kind": "end", "began": run.created, "message": str(failure) if failure else ""})
    elif status != before and status in STUCK and not (isinstance(event, events.OwnerLost) and run.start.portable):
        # After a crash the next owner may yet settle it, and otherwise parks it, which is the moment to say so.
        found.append({"kind": status.value} | _about_trouble(run, status))
    first = run.revision << PLACE_BITS
    return [make(run, first + place, status, {"time": time} | each) for place, each in enumerate(found)]


def _about_trouble(run: Run, status: Status) -> dict[str, Any]:
    if status is Status.UNKNOWN:
        call, reason = next(iter(run.unknown_calls()), None), summarize(run).reason
    else:
        call, reason = blocking_call(run), why_blocked(run)
    return (about(call) if call else {}) | {"message": reason}


def blocking_call(run: Run) -> Call | None:
    lacking = next((each for each in run.troubled.values() if each.problem), None)
    return run.calls.get(run.blocked.call or run.blocked.misfit or 0) if run.blocked else lacking


def about(call: Call) -> dict[str, Any]:
    """An approval that Surefoot itself asks for has no number."""
    named = {"call": call.number or None, "call_kind": call.site.kind, "name": call.site.name}
    return named | {"attempt": len(call.attempts) or None, "began": call.began}


def from_feed(run: Run, cursor: int, item: FeedItem, status: Status) -> Update:
    fields = msgspec.structs.asdict(item) | {"data": codec.decode(item.data) if len(item.data) else None}
    if call := run.calls.get(item.call):
        fields |= {"name": call.site.name, "call_kind": call.site.kind}
    return make(run, cursor, status, fields)


def make(run: Run, cursor: int, status: Status, fields: dict[str, Any]) -> Update:
    ref, fields = run.ref, fields | {"trace": run.start.trace}
    return Update(cursor=cursor, run_id=ref.id, tenant=ref.tenant, workflow=run.start.workflow, status=status, **fields)


_RUN_KINDS: dict[type[Event], str] = {
    events.Started: "accepted",
    events.Continued: "continued",
    events.Claimed: "claimed",
    events.Released: "released",
    events.OwnerLost: "owner_lost",
    events.Retried: "retried",
    events.Rewound: "rewound",
    events.Undone: "undone",
    events.Rechecked: "rechecked",
    events.CancelRequested: "cancel_requested",
    events.Signalled: "signal",
    events.Answered: "signal",
    events.SetAside: "set_aside",
    events.Flagged: "flagged",
}
_CALL_KINDS: dict[type[Event], str] = {
    events.Began: "started",
    events.Intent: "started",
    events.Called: "started",
    events.Returned: "result",
    events.Raised: "error",
    events.Stalled: "stalled",
    events.Resumed: "resumed",
    events.GaveUp: "gave_up",
    events.Settled: "resolved",
    events.Failed: "failed",
    events.Waiting: "waiting",
    events.Woke: "woke",
}


def _remark(event: Event) -> str:
    if isinstance(event, events.Settled):
        return f"{event.outcome.replace('_', ' ')}, says {event.by or 'the lookup'}"
    if by := getattr(event, "by", None):
        return f"by {by}"
    return str(next((getattr(event, name) for name in ("failure", "why", "reason") if hasattr(event, name)), ""))


def _about_call(run: Run, event: CallEvent) -> list[dict[str, Any]]:
    kind = _CALL_KINDS.get(type(event))
    if kind is None:
        return []
    call = run.calls[event.call]
    number = getattr(event, "attempt", 0)
    attempt = call.attempts[number - 1] if 0 < number <= len(call.attempts) else None
    began = attempt.began if attempt else call.began
    about = {"call": call.number, "call_kind": call.site.kind, "name": call.site.name, "attempt": number or None}
    about["began"] = began
    if kind == "started":
        return [about | {"kind": kind, "time": began}]
    if attempt and kind in ("result", "error") and (attempt.is_stale or (kind == "error" and attempt.gave_up)):
        kind = "stale"
    update = about | {"kind": kind, "message": _remark(event)}
    if isinstance(event, events.Waiting) and len(event.details):
        update["data"] = codec.decode(event.details)
    was_unannounced = getattr(event, "began", None) is not None
    return [about | {"kind": "started", "time": began}, update] if was_unannounced else [update]
