"""A run's status: first from its events alone, then as a reader sees it, who also knows the lease and the time."""

import enum
from collections.abc import Sequence

import msgspec

from surefoot.core import budgets, holds, labels, permits, rewind, run_timeout, undo
from surefoot.core.listing import Head, Summary
from surefoot.core.run import Call, Run


class Status(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    STALLED = "stalled"
    WAITING = "waiting"
    UNKNOWN = "unknown"
    BLOCKED = "blocked"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = frozenset((Status.SUCCEEDED, Status.FAILED, Status.CANCELLED))
STUCK = frozenset((Status.UNKNOWN, Status.BLOCKED))
# Listings read one rank after another, so that a thousand fresh approvals cannot bury an old unknown effect.
BY_URGENCY = (
    (Status.UNKNOWN,),
    (Status.BLOCKED,),
    (Status.STALLED,),
    (Status.WAITING,),
    (Status.RUNNING,),
    (Status.QUEUED,),
    tuple(sorted(ENDED)),
)
RANKS: dict[str, int] = {status: rank for rank, statuses in enumerate(BY_URGENCY) for status in statuses}


class Pulse(msgspec.Struct, omit_defaults=True):
    """An owner's report on one attempt. It lets a reader see a stall even when the owner is frozen."""

    call: int
    attempt: int
    name: str
    progressed: float
    deadline: float | None = None
    message: str = ""
    done: float | None = None
    total: float | None = None

    def is_stalled(self, now: float) -> bool:
        return self.deadline is not None and now >= self.progressed + self.deadline


class WorkerReport(msgspec.Struct):
    """What a worker says of itself with each heartbeat."""

    workflows: list[str]
    lease: float
    concurrency: int
    busy: int
    idle_for: float  # seconds since it last looked for work
    abandoned_threads: int = 0


FROZEN_AFTER = 1.0


def pulses(head: Head) -> list[Pulse]:
    try:
        return msgspec.json.decode(head.progress, type=list[Pulse]) if head.progress else []
    except msgspec.DecodeError:
        return []


def pulse_of(head: Head, call: Call) -> Pulse | None:
    """The owner's report on the call's latest attempt."""
    return next((each for each in pulses(head) if (each.call, each.attempt) == (call.number, len(call.attempts))), None)


def status_of(run: Run) -> Status:
    return _judge(run)[0]


def summarize(run: Run) -> Summary:
    status, reason, attention = _judge(run)
    if run.end is not None and holds.requests(run):
        reason, attention = "; ".join(filter(None, (reason, f"its children wait {holds.reason(run)}"))), True
    if run.undo is not None:
        reason = "; ".join(filter(None, (reason, f"its undo is run {run.undo.id!r}")))
    elif run.start.undoes and (status in STUCK or status in ENDED):
        reason = "; ".join(filter(None, (reason, undo.remark(run))))
    if found := (run.findings or run.unclaimed) and findings(run):
        reason, attention = "; ".join(filter(None, (reason, found[-1]))), True
    due = _due(run, status) if run.start.portable and run.owner is None else None
    if run.times_out is not None and run.start.portable and run.owner is None:
        due = min((at for at in (due, run_timeout.due(run)) if at is not None), default=None)
    start = run.start
    lasting = (run.created, run.changed, start.priority, labels.as_text(start.labels), run.base)
    totals = (budgets.as_text(run), run.generation)
    return Summary(start.workflow, status.value, reason, attention, due, run.owner, run.fence, *lasting, *totals)


def findings(run: Run) -> list[str]:
    is_over = run.unclaimed and run.undo is None and status_of(run) in ENDED
    return [*run.findings, rewind.finding(run)] if is_over else run.findings


def nudged(summary: Summary, is_portable: bool, now: float) -> Summary | None:
    """The listing of a run once a child has nudged it, or None if only its history can tell."""
    if summary.status in (Status.QUEUED, Status.RUNNING, Status.STALLED):
        return summary._replace(changed=now)
    if summary.reason.startswith(permits.FOR_A_LIMIT):
        return None
    has_findings = "; " in summary.reason
    if summary.status == Status.WAITING and summary.owner is None and is_portable and not has_findings:
        return summary._replace(status=Status.QUEUED.value, reason="", attention=False, due=0.0, changed=now)
    return None


def damaged(summary: Summary | None, reason: str) -> Summary:
    """The listing of a run whose history cannot be verified."""
    known = summary or Summary("", "", "", True, None, None, 0, 0.0, 0.0)
    return known._replace(status=Status.BLOCKED.value, reason=reason, attention=True, due=None, owner=None)


def _judge(run: Run) -> tuple[Status, str, bool]:
    """The status, why, and whether a person should look."""
    if run.end is not None:
        return (Status.FAILED, str(run.end.failure)[:200], False) if run.end.failure else (Status.SUCCEEDED, "", False)
    if unknown := run.unknown_calls():
        if run.parked or (run.owner is None and not _is_pausing(run)):
            return Status.UNKNOWN, f"{named(_parked_on(run, unknown))} may or may not have happened", True
    elif children := run.awaited_children(Status.UNKNOWN):
        return Status.UNKNOWN, f"an effect in run {children[0].id!r} may or may not have happened", True
    elif run.cancelled_at is not None and not run.effects_in_flight():
        caution = "" if has_stopped(run) else "cancel requested; its work has not been seen to stop"
        return Status.CANCELLED, "; ".join(filter(None, (run_timeout.why_cancelled(run), caution))), False
    if reason := why_blocked(run):
        return Status.BLOCKED, reason, True
    return _judge_unowned(run) if run.owner is None else _judge_owned(run)


def _parked_on(run: Run, unknown: list[Call]) -> Call:
    """Not one that its owner is sending again, nor if it can be helped one that it may be about to."""

    def prospects(call: Call) -> tuple[bool, float]:
        return call.number in run.in_flight, (run.owner and call.intent and call.intent.window) or 0

    return min(unknown, key=prospects)


def _is_pausing(run: Run) -> bool:
    """Its owner released it until a resend or a lookup is due."""
    has_time = run.wakes_at is not None or any(permits.wait_of(run, call.number) for call in run.unknown_calls())
    return run.released == "waiting" and has_time and run.cancelled_at is None


def why_blocked(run: Run) -> str:
    if run.blocked:
        return run.blocked.reason
    for call in run.troubled.values():
        if call.problem:
            return f"{named(call)} was applied, but its result could not be stored: {call.problem}"
    return next((f"its child run {child.id!r} is blocked" for child in run.awaited_children(Status.BLOCKED)), "")


def has_stopped(run: Run) -> bool:
    """Whether every body that the run started was seen to end, or its process to die."""
    attempts = (attempt for call in run.calls.values() for attempt in call.attempts)
    return run.owner is None and all(attempt.stopped for attempt in attempts)


def _judge_owned(run: Run) -> tuple[Status, str, bool]:
    for call in run.troubled.values():
        if call.number in run.in_flight and call.attempts[-1].stalled_at is not None:
            return Status.STALLED, f"{named(call)} is making no progress", True
    if run.cancelled_at is not None:
        return Status.RUNNING, "cancel requested; an effect is still in flight", False
    for call in run.troubled.values():
        if call.is_unknown:
            return Status.RUNNING, f"settling {named(call)}", True
        if call.attempts[-1].state in ("failed", "not_applied") or len(call.attempts) > 1:
            return Status.RUNNING, f"retrying {named(call)}", True
    only_waits = (run.waits or (run.permits and permits.is_waiting(run))) and not run.in_flight
    if (only_waits and not _has_answer(run)) or holds.is_held(run):
        return _waiting(run)
    return Status.RUNNING, "", False


def _judge_unowned(run: Run) -> tuple[Status, str, bool]:
    if run.permits and permits.wait_of(run, permits.WHOLE_RUN) and permits.due(run) != 0:
        return Status.WAITING, permits.reason(run), False
    if run.released == "waiting" and not run.woken and not _has_answer(run):
        return _waiting(run)
    return Status.QUEUED, "" if run.start.portable else "only its caller can resume it: call it again", False


def _has_answer(run: Run) -> bool:
    # An owner takes up an invitation at once, unless it is for a step that a deploy has replaced.
    if run.permits and permits.due(run) == 0 and not (run.owner and run.waits):
        return True
    return bool(run.inbox) and any(run.signal_for(call) for call in run.waits.values())


def _waiting(run: Run) -> tuple[Status, str, bool]:
    if holds.is_held(run):
        return Status.WAITING, holds.reason(run), bool(run.usage.requests)
    names = [repr(call.site.name) for call in run.waits.values() if call.site.kind == "wait"]
    if names:
        return Status.WAITING, f"for {', '.join(names[:3])}{'…' if names[3:] else ''}", True
    if reason := permits.reason(run):
        return Status.WAITING, reason, bool(run.troubled)
    for call in run.troubled.values():
        return Status.WAITING, f"to {'settle' if call.is_unknown else 'retry'} {named(call)}", True
    return Status.WAITING, next((f"for run {child.id!r}" for child in run.awaiting), "asleep"), False


def _due(run: Run, status: Status) -> float | None:
    if status is Status.WAITING:
        if permits.wait_of(run, permits.WHOLE_RUN):
            return permits.due(run)
        times = [run.wakes_at, permits.due(run), *(call.waiting.until for call in run.waits.values() if call.waiting)]
        return min(filter(None, times), default=None)
    if status is Status.UNKNOWN and not run.blocked and run.unknown_calls():
        return run.recheck_at if run.parked else 0.0
    return 0.0 if status is Status.QUEUED else None


def is_or_has(status: str) -> str:
    """The status as the verb of a sentence about the run."""
    return f"{'has' if status in (Status.SUCCEEDED, Status.FAILED) else 'is'} {status}"


def named(call: Call) -> str:
    return f"{call.site.name} (call {call.number})"


def as_seen(summary: Summary, head: Head, workers: Sequence[WorkerReport], now: float) -> Summary:
    """Add what the log cannot tell: an attempt past its deadline, or why nobody has taken a run that is due."""
    if summary.status == Status.RUNNING and summary.owner is not None:
        for pulse in pulses(head):
            if pulse.is_stalled(now):
                reason = f"{pulse.name} (call {pulse.call}) is making no progress"
                return summary._replace(status=Status.STALLED.value, reason=reason, attention=True)
    elif summary.owner is None and summary.due is not None and summary.due <= now:
        delay = why_not_taken(summary.workflow, workers)
        if delay and any(summary.workflow in worker.workflows for worker in workers):
            delay += f"; it has waited {max(now - max(summary.due, summary.changed), 0):.0f} s"
        return summary._replace(reason="; ".join(filter(None, (summary.reason, delay))))
    return summary


def why_not_taken(workflow: str, workers: Sequence[WorkerReport]) -> str:
    able = [worker for worker in workers if workflow in worker.workflows]
    if not able:
        return f"no worker knows the workflow {workflow!r}" if workers else "no worker is running"
    if all(worker.idle_for > FROZEN_AFTER for worker in able):
        return "its worker is alive but taking no work"
    if all(worker.busy >= worker.concurrency for worker in able):
        return "every worker is busy"
    return ""


def urgency(summary: Summary) -> tuple[bool, int]:
    """Sorts what needs a person first."""
    return not summary.attention, RANKS.get(summary.status, len(BY_URGENCY))
