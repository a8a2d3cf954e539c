"""A run as JSON-ready data, for `Handle.describe`, the command and the desk."""

from typing import Any, Literal

import msgspec
from msgspec import Raw

from surefoot.core import codec, commands
from surefoot.core.events import RunRef
from surefoot.core.listing import Head, Summary
from surefoot.core.run import Attempt, Call, Run, wait_id
from surefoot.core.status import Pulse, Status, has_stopped, pulses

_WHOLE_VALUE_BYTES = 2000


class Pending(msgspec.Struct, frozen=True, kw_only=True):
    """Something that a run needs from outside: a signal for a wait, or a person's word on an effect."""

    kind: Literal["wait", "effect"]
    id: str  # what `signal` takes, for a wait
    name: str
    run_id: str
    call: int
    since: float
    details: Any = None  # a wait's details, or an effect's arguments
    until: float | None = None
    key: str | None = None
    attempt: int | None = None


def pending(run: Run) -> list[Pending]:
    def about(call: Call, details: Raw, **fields: Any) -> Pending:
        plain = codec.decode(details) if len(details) else None
        names: dict[str, Any] = {"id": wait_id(call), "name": call.site.name, "run_id": run.ref.id}
        return Pending(call=call.number, since=call.began, details=plain, **names, **fields)

    effects = [
        about(call, run.arguments_of(call), kind="effect", key=call.intent.key, attempt=len(call.attempts))
        for call in commands.calls_to_resolve(run)
        if call.intent
    ]
    waits = commands.unanswered_waits(run)
    return effects + [
        about(call, call.waiting.details, kind="wait", until=call.waiting.until) for call in waits if call.waiting
    ]


def listed(head: Head, summary: Summary) -> dict[str, Any]:
    return {
        "id": head.key.name,
        "tenant": head.key.tenant,
        "workflow": summary.workflow,
        "status": summary.status,
        "reason": summary.reason,
        "attention": summary.attention,
        "owner": summary.owner,
        "owner_gone": head.summary is not None and head.summary.owner is not None and summary.owner is None,
        "revision": head.link.revision,
        "created": summary.created,
        "changed": summary.changed,
    }


def describe(run: Run, head: Head, summary: Summary, now: float, store_now: float) -> dict[str, Any]:
    """Values stay in their stored JSON form. Long ones are cut to a preview, except those a person must act on."""
    live = {pulse.call: pulse for pulse in pulses(head)} if run.owner else {}
    end = run.end
    cancel = {"at": run.cancelled_at, "by": run.cancelled_by, "stopped": run.cancelled_at and has_stopped(run)}
    return listed(head, summary) | {
        "once": run.start.once,
        "parent": _ref(run.start.parent),
        "arguments": _shown(run.start.arguments),
        "result": _shown(end.value) if end else None,
        "error": str(end.failure) if end and end.failure else None,
        "traceback": end.failure.traceback if end and end.failure else None,
        "cancel": cancel if run.cancelled_at is not None else None,
        "heartbeat_age": max(store_now - head.heartbeat, 0.0) if head.summary and head.summary.owner else None,
        "fence": run.fence,
        "findings": run.findings,
        "stuck_on": [_ref(child) for child, saw in run.awaiting.items() if saw != Status.WAITING],
        "pending": [_pending(each) for each in pending(run)],
        "signals_kept": [_signal(each) for each in run.inbox.values()],
        "signals_set_aside": [_signal(each) | {"reason": reason} for each, reason in run.set_aside],
        "calls": [describe_call(run, call, live.get(call.number), now) for call in _by_number(run)],
    }


def _by_number(run: Run) -> list[Call]:
    return sorted(run.calls.values(), key=lambda call: call.number)


def call_state(run: Run, call: Call) -> str:
    if call.outcome is not None:
        return "failed" if call.outcome.failure else "done"
    if call.number in run.in_flight:
        return "stalled" if call.attempts[-1].stalled_at is not None else "running"
    if call.problem or call.is_unknown:
        return "needs_result" if call.problem else "unknown"
    if run.end or run.cancelled_at is not None or not (call.awaited or call.outlives_await):
        return "abandoned"
    return "waiting" if call.waiting or call.child else "unfinished"


def describe_call(run: Run, call: Call, pulse: Pulse | None, now: float) -> dict[str, Any]:
    outcome = call.outcome
    described: dict[str, Any] = {
        "call": call.number,
        "kind": call.site.kind,
        "name": call.site.name,
        "preview": call.site.preview,
        "state": call_state(run, call),
        "began": call.began,
        "ended": call.ended if outcome else None,
        "result": _shown(outcome.value) if outcome else None,
        "error": str(outcome.failure) if outcome and outcome.failure else call.problem or None,
        "attempts": [_attempt(each) for each in call.attempts],
    }
    if pulse is not None and call.number in run.in_flight and pulse.attempt == len(call.attempts):
        described["progress"] = {"message": pulse.message, "done": pulse.done, "total": pulse.total}
        described["progress_age"] = max(now - pulse.progressed, 0.0)
        described["state"] = "stalled" if pulse.is_stalled(now) else described["state"]
    if call.intent:
        described |= {"key": call.intent.key, "arguments": _shown(run.arguments_of(call))}
        described |= {"dedupe_window": call.intent.window, "has_lookup": call.intent.has_lookup}
        described["settlements"] = [
            {"outcome": e.outcome, "by": e.by or "lookup", "note": e.note} for e in call.settlements
        ]
    if call.asked:
        described["lookup"] = call.asked.error or ("not applied" if call.asked.not_applied else "no answer")
    if call.waiting:
        described |= {"until": call.waiting.until, "details": _shown(call.waiting.details)}
        described["answer"] = _signal(call.answer) if call.answer else None
    if call.child:
        described["child"] = _ref(call.child)
    return described


def _attempt(attempt: Attempt) -> dict[str, Any]:
    names = ("number", "state", "began", "ended", "deadline", "stalled_at", "gave_up", "stopped")
    extra = {"stale": attempt.is_stale, "error": str(attempt.failure) if attempt.failure else None}
    return {name: getattr(attempt, name) for name in names} | extra | {"result": _shown(attempt.value)}


def _pending(item: Pending) -> dict[str, Any]:
    return msgspec.structs.asdict(item) | {"details": msgspec.json.decode(codec.encode(item.details, "details", 2**62))}


def _signal(signal: Any) -> dict[str, Any]:
    return {"name": signal.event.name, "value": _shown(signal.event.value), "by": signal.event.by, "at": signal.time}


def _ref(ref: RunRef | None) -> dict[str, str] | None:
    return ref and {"tenant": ref.tenant, "id": ref.id}  # type: ignore[return-value]


def _shown(value: Raw) -> Any:
    if not len(value):
        return None
    if len(value) > _WHOLE_VALUE_BYTES:
        return {"$preview": codec.preview(value, _WHOLE_VALUE_BYTES), "$size": len(value)}
    return msgspec.json.decode(value)
