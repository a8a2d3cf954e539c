"""A run as JSON-ready data, for `Handle.describe`, the command and the desk."""

import sys
from typing import Any, Literal

import msgspec
from msgspec import Raw

from surefoot.core import budgets, codec, commands, holds, labels, permits, rewind, run_timeout, undo
from surefoot.core.events import Receipt, RunRef
from surefoot.core.listing import Head, Summary
from surefoot.core.run import Attempt, Call, Run, Signal, wait_id
from surefoot.core.status import Pulse, Status, findings, has_stopped, pulses
from surefoot.core.updates import Update

_WHOLE_VALUE_BYTES = 2000


class Pending(msgspec.Struct, frozen=True, kw_only=True):
    """Something that a run needs from outside: a signal for a wait, or a person's word on an effect."""

    kind: Literal["wait", "effect"]
    id: str  # what `signal` takes, for a wait
    name: str
    run_id: str
    call: int
    since: float  # when the wait began, or the effect's latest attempt
    details: Any = None  # a wait's details, or an effect's arguments
    until: float | None = None
    key: str | None = None
    attempt: int | None = None


def pending(run: Run) -> list[Pending]:
    def about(call: Call, details: Raw, **fields: Any) -> Pending:
        plain = codec.decode(details) if len(details) else None
        names: dict[str, Any] = {"id": wait_id(call), "name": call.site.name, "run_id": run.ref.id}
        return Pending(
            call=call.number,
            since=call.attempts[-1].began if call.attempts else call.began,
            details=plain,
            **names,
            **fields,
        )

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
        "labels": labels.from_text(summary.labels),
        "priority": summary.priority,
        "generation": summary.generation,
    }


def describe(run: Run, head: Head, summary: Summary, now: float, store_now: float) -> dict[str, Any]:
    """Values stay in their stored JSON form. Long ones are cut to a preview, except those a person must act on."""
    live = {(pulse.call, pulse.attempt): pulse for pulse in pulses(head)}
    end = run.end
    cancel = {
        "at": run.cancelled_at,
        "by": run.cancelled_by,
        "stopped": run.cancelled_at is not None and has_stopped(run),
    }
    return listed(head, summary) | {
        "once": run.start.once,
        "parent": _ref(run.start.parent),
        "arguments": shown(run.start.arguments),
        "result": shown(end.value) if end else None,
        "error": str(end.failure) if end and end.failure else None,
        "traceback": end.failure.traceback if end and end.failure else None,
        "cancel": cancel if run.cancelled_at is not None else None,
        "heartbeat_age": max(store_now - head.heartbeat, 0.0) if head.summary and head.summary.owner else None,
        "times_out": run_timeout.due(run),
        "fence": run.fence,
        "spent": run.usage.spent or {},
        "budget": {"used": budgets.used(run), "allowed": budgets.allowed(run)} if run.start.budget else None,
        "findings": findings(run),
        "unclaimed": [_receipt(each) for each in rewind.unclaimed(run)],
        "undo": _ref(run.undo),
        "still_applied": undo.still_applied(run),
        "limits": [{"name": use.name, "key": use.key, "held": permits.is_admitted(run)} for use in run.uses],
        "next_try": next_try(run),
        "stuck_on": [_ref(child) for child, saw in run.awaiting.items() if saw != Status.WAITING],
        "pending": [_pending(each) for each in pending(run)],
        "signals_kept": [_signal(each) for each in run.inbox.values()],
        "signals_set_aside": [_signal(each) | {"reason": reason} for each, reason in run.set_aside],
        "calls": [
            _call(run, call, live.get((number, len(call.attempts))), now) for number, call in sorted(run.calls.items())
        ],
    }


def next_try(run: Run) -> float | None:
    """When a worker will next try to settle or retry one of its calls."""
    if run.owner is not None or not run.troubled or not run.start.portable:
        return None
    return run.recheck_at if run.parked else run.wakes_at


def describe_update(update: Update) -> dict[str, Any]:
    return msgspec.structs.asdict(update) | {"data": msgspec.json.decode(stored_form(update.data))}


def work_done(run: Run) -> int:
    """The steps and effects that have a result."""
    return sum(1 for call in run.calls.values() if call.attempts and call.outcome and not call.outcome.failure)


def call_state(run: Run, call: Call, pulse: Pulse | None, now: float) -> str:
    if call.outcome is not None:
        return "failed" if call.outcome.failure else "done"
    if call.number in run.in_flight:
        is_stalled = call.attempts[-1].stalled_at is not None or (pulse is not None and pulse.is_stalled(now))
        return "stalled" if is_stalled else "running"
    if call.problem or call.is_unknown:
        return "needs_result" if call.problem else "unknown"
    if run.end or run.cancelled_at is not None or not (call.awaited or call.outlives_await):
        return "abandoned"
    is_held = call.is_postponed and holds.is_held(run)
    return "waiting" if call.waiting or call.child or is_held or permits.wait_of(run, call.number) else "unfinished"


def lookup_answer(call: Call) -> str | None:
    if call.asked is None:
        return None
    return call.asked.error or ("not applied" if call.asked.not_applied else "no answer")


def _call(run: Run, call: Call, pulse: Pulse | None, now: float) -> dict[str, Any]:
    outcome = call.outcome
    described: dict[str, Any] = {
        "call": call.number,
        "kind": call.site.kind,
        "name": call.site.name,
        "preview": call.site.preview,
        "state": call_state(run, call, pulse, now),
        "began": call.began,
        "ended": call.ended if outcome else None,
        "result": shown(outcome.value) if outcome else None,
        "error": str(outcome.failure) if outcome and outcome.failure else call.problem or None,
        "attempts": [_attempt(each) for each in call.attempts],
    }
    if pulse is not None and call.number in run.in_flight:
        described["progress"] = {"message": pulse.message, "done": pulse.done, "total": pulse.total}
        described["progress_age"] = max(now - pulse.progressed, 0.0)
    if call.intent:
        described |= {"key": call.intent.key, "arguments": shown(run.arguments_of(call))}
        described |= {"dedupe_window": call.intent.window, "has_lookup": call.intent.has_lookup}
        described["settlements"] = [
            {"outcome": e.outcome, "by": e.by or "lookup", "note": e.note} for e in call.settlements
        ]
    if permits.wait_of(run, call.number):
        described["waits"] = permits.reason(run, run.permits[call.number])
    if call.is_rewound:
        described["rewound"] = True
    if call.asked:
        described["lookup"] = lookup_answer(call)
    if call.waiting:
        described |= {"until": call.waiting.until, "details": shown(call.waiting.details)}
        described["answer"] = _signal(call.answer) if call.answer else None
    if call.child:
        described["child"] = _ref(call.child)
    return described


def _attempt(attempt: Attempt) -> dict[str, Any]:
    names = ("number", "state", "began", "ended", "deadline", "stalled_at", "gave_up", "stopped")
    extra = {"stale": attempt.is_stale, "error": str(attempt.failure) if attempt.failure else None}
    spent = {"spent": attempt.spent} if attempt.spent else {}
    return {name: getattr(attempt, name) for name in names} | extra | {"result": shown(attempt.value)} | spent


def _pending(item: Pending) -> dict[str, Any]:
    return msgspec.structs.asdict(item) | {"details": msgspec.json.decode(stored_form(item.details))}


def _signal(signal: Signal) -> dict[str, Any]:
    return {"name": signal.event.name, "value": shown(signal.event.value), "by": signal.event.by, "at": signal.time}


def _receipt(receipt: Receipt) -> dict[str, Any]:
    return {name: getattr(receipt, name) for name in ("name", "call", "arguments", "result")} | {
        "run": _ref(receipt.run)
    }


def _ref(ref: RunRef | None) -> dict[str, str] | None:
    return None if ref is None else {"tenant": ref.tenant, "id": ref.id}


def stored_form(value: object) -> bytes:
    """Of a value that was read from the store, and so is within whatever limit it was written under."""
    return codec.encode(value, "a stored value", sys.maxsize)


def shown(value: Raw | bytes, limit: int = _WHOLE_VALUE_BYTES) -> Any:
    if len(value) > limit:
        return {"$preview": codec.preview(value, limit), "$size": len(value)}
    return msgspec.json.decode(codec.without_notes(value)) if len(value) else None
