"""What someone other than a run's owner may do to it. Each function returns the events to append, or refuses."""

from collections.abc import Sequence

from msgspec import Raw

from surefoot.core import events, failures, generations, holds, shapes, undo
from surefoot.core.errors import Conflict, Invalid, NotFound
from surefoot.core.events import ABSENT, Event, RunRef
from surefoot.core.run import Call, Run, is_approval, wait_id
from surefoot.core.status import ENDED, STUCK, Status, is_or_has, named, status_of

OUTCOMES = ("applied", "not_applied", "fail")


def check_same_call(run: Run, workflow: str, fingerprint: str, arguments: str) -> None:
    """An id is bound to one function and its arguments."""
    if (run.start.workflow, run.start.fingerprint) != (workflow, fingerprint):
        expected, found = f"{run.start.workflow}({generations.first_arguments(run)})", f"{workflow}({arguments})"
        raise Conflict(
            f"The id {run.ref.id!r} is bound to {expected}, but this call is {found}. "
            "Pass the same arguments to resume it, or use a new id for new work.",
            expected=expected,
            found=found,
        )


def refuse_if_undone(run: Run, verb: str = "used again") -> None:
    """A reversed receipt is never handed out as paid."""
    if run.undo is not None:
        failure = f" with {run.end.failure}" if run.end and run.end.failure else ""
        raise Conflict(
            f"Run {run.ref.id!r} was undone, by run {run.undo.id!r}, so it cannot be {verb}. "
            f"It had ended as {status_of(run)}{failure.rstrip('.')}. Use a new id for new work."
        )


def withdraw_result(holder: Run, undone: Run, is_holder_asking: bool) -> list[Event]:
    """A rewind kept the undone run's result for the same call, which must now be refused like any other."""
    calls = (call for call in holder.calls.values() if call.child == undone.ref and call.site.kind == "child")
    kept = [call for call in calls if call.is_rewound and call.outcome]
    if kept and holder.owner is not None and not is_holder_asking:  # an owner takes a kept result without asking
        raise Conflict(
            f"Run {undone.ref.id!r} cannot be undone just now: a rewound run that called it is running, and may be "
            "taking its result again. Undo it once that run waits or has ended."
        )
    try:
        refuse_if_undone(undone)
    except Conflict as conflict:
        return [events.Failed(call.number, failure=failures.capture(conflict.with_traceback(None))) for call in kept]
    return []


def retry(run: Run, by: str) -> events.Retried:
    refuse_if_undone(run, "retried")
    status = status_of(run)
    is_resumed = is_ended_undo(run)
    if is_resumed or status is Status.FAILED or (status is Status.BLOCKED and not _lacking_result(run)):
        if run.owner is not None:
            raise Conflict(f"Run {run.ref.id!r} is still finishing calls that it had started. Retry once they end.")
        return events.Retried(by=by)
    remedy = "Only a failed or blocked run can be retried."
    if status in STUCK:
        remedy = f"Retrying could repeat an effect. Settle it instead: {command('show', run.ref)}"
    raise Conflict(
        f"Run {run.ref.id!r} {is_or_has(status)}. {remedy}", expected="failed or blocked", found=status.value
    )


def child_to_retry(run: Run) -> RunRef | None:
    """A run that is blocked only by a child passes a retry down."""
    children = () if run.blocked or is_ended_undo(run) else run.awaited_children(Status.BLOCKED)
    return next(iter(children), None)


def is_ended_undo(run: Run) -> bool:
    """A retry makes it plan afresh. Even one that left nothing may have more to do, since a receipt can come late."""
    return undo.is_undo_run(run) and status_of(run) in (Status.CANCELLED, Status.SUCCEEDED)


def is_resumed_by(reversal: Run, caller: Run) -> bool:
    """A cancelled reversal goes on only when an undo that a person has retried gets to it."""
    is_stopped = bool(reversal.start.undoes) and reversal.cancelled_at is not None and reversal.owner is None
    return is_stopped and undo.is_undo_run(caller) and caller.generation > 1


def refuse_if_part_of_undone(effect: Run, creator: Run) -> None:
    """An undo leaves a lone effect that failed free for a new caller. A retry has none, and nobody would reverse it."""
    if creator.undo is not None:
        raise Conflict(
            f"Run {effect.ref.id!r} is an effect of run {creator.ref.id!r}, which was undone, so it cannot be retried. "
            "If it is still wanted, call it again."
        )


def is_retry_futile(run: Run) -> bool:
    """Its own code raised, on results that a retry would give it again."""
    return run.end is not None and run.end.failure is not None and not run.causes and bool(run.calls)


def about_futile_retry(ref: RunRef) -> str:
    return (
        f"No call of run {ref.id!r} failed, so a retry gets the same results, and fails in the same way unless the "
        f"code has changed. To have a call made again: {command('rewind', ref, operands=['CALL'])}"
    )


def call_to_rewind(run: Run, number: int) -> Call:
    refuse_if_undone(run, "rewound")
    name, status = repr(run.ref.id), status_of(run)
    if run.start.once or run.start.undoes:
        raise Conflict(
            f"Run {name} is {'one effect' if run.start.once else 'an undo'}. It can be retried, not rewound."
        )
    for call in run.calls.values():
        refuse_if_in_doubt(run, call)
    if run.owner is not None:
        raise Conflict(
            f"Run {name} has a live owner, and is {status}. Rewind it once that process has let go or ended."
        )
    if status not in (Status.FAILED, Status.BLOCKED, Status.WAITING) or run.cancelled_at is not None:
        remedy = "Only a failed, blocked or waiting run can be rewound."
        if status is Status.UNKNOWN:
            remedy = f"Rewinding could repeat an effect. Settle it first: {command('show', run.ref)}"
        raise Conflict(
            f"Run {name} {is_or_has(status)}. {remedy}", expected="failed, blocked or waiting", found=status.value
        )
    for call in _lacking_result(run):
        raise Conflict(
            f"{named(call)} of run {name} was applied, and lacks its result. See: {command('show', run.ref)}"
        )
    if number not in run.calls or run.calls[number].is_rewound:
        raise NotFound(f"Run {name} has no call {number} to go back to. See its calls with: {command('show', run.ref)}")
    return run.calls[number]


def refuse_if_in_doubt(run: Run, call: Call) -> None:
    if call.is_in_doubt:
        remedy = f"Settle it first: {command('show', run.ref)}"
        if call.outcome is not None:
            remedy = f"It was resolved as failed. To settle it, first: {command('retry', run.ref)}"
        raise Conflict(
            f"{named(call)} of run {run.ref.id!r} may or may not have happened, so a rewind could repeat it. {remedy}"
        )


def check_undo(run: Run) -> None:
    name, status = repr(run.ref.id), status_of(run)
    if undo.is_ours(run.ref):
        raise Conflict(f"Run {name} is part of an undo, and cannot be undone itself.")
    if status not in ENDED:
        remedy = f"Cancel it first: {command('cancel', run.ref)}"
        if run.cancelled_at is not None:
            remedy = f"An effect has yet to be settled: {command('show', run.ref)}"
        raise Conflict(
            f"Run {name} is {status}, and only one that has ended can be undone. {remedy}", found=status.value
        )


def recheck(run: Run, by: str) -> list[Event]:
    if not run.unknown_calls() or run.blocked:
        raise Conflict(f"Run {run.ref.id!r} {is_or_has(status_of(run))}, with no unknown effect to check again.")
    if run.owner is not None:
        raise Conflict(f"The owner of run {run.ref.id!r} is still at work on it. Recheck once it has let go.")
    return [events.Rechecked(by=by)]


def is_retried_by_calling_again(run: Run) -> bool:
    """A single effect that certainly did nothing may be tried afresh."""
    call = run.calls.get(1)
    has_failed = run.start.once and run.end is not None and run.end.failure is not None and run.undo is None
    return has_failed and call is not None and all(each.state != "unknown" for each in call.attempts)


def cancel(run: Run, by: str) -> list[Event]:
    _refuse_if_ended(run, "cancel")
    return [] if run.cancelled_at is not None else [events.CancelRequested(by=by)]


def signal(run: Run, name: str, value: Raw, by: str, now: float, id: str | None = None) -> list[Event]:
    """`name` is a wait's name or its id. With no such wait open, or behind an earlier one, the signal is kept."""
    if id in run.signal_ids:
        return []
    for request in holds.requests(run):
        if wait_id(request) == name:
            shapes.check_kind(value, ["boolean"], f"The approval {request.site.name!r}")
            return [events.Answered(name=request.site.name, is_yes=bytes(value) == b"true", by=by, id=id)]
    _refuse_if_ended(run, "signal")
    call = _addressed_wait(run, name)
    if call is None or call.waiting is None:
        return [events.Signalled(name=name, value=value, by=by, id=id)]
    if call.waiting.until is not None and now > call.waiting.until:
        raise Conflict(f"The wait {wait_id(call)!r} of run {run.ref.id!r} has timed out, so it takes no answer.")
    shapes.check_kind(value, call.waiting.expects, f"The signal {call.site.name!r}")
    return [events.Signalled(name=call.site.name, value=value, by=by, to=call.number, id=id)]


def unanswered_waits(run: Run) -> list[Call]:
    asked = list(holds.requests(run))
    if status_of(run) in ENDED:
        return asked
    answered = {signal.event.to for signal in run.inbox.values()}
    return asked + [call for call in run.waits.values() if call.site.kind == "wait" and call.number not in answered]


def _addressed_wait(run: Run, name: str) -> Call | None:
    unanswered = unanswered_waits(run)
    stem, mark, digits = name.rpartition("#")
    number = int(digits) if mark and digits.isdecimal() and len(digits) < 12 else 0
    call = run.calls.get(number)
    is_earlier = number and generations.is_earlier_wait(run, stem, number)
    if is_earlier or (call is not None and call.site.kind == "wait" and wait_id(call) == name):
        if not any(call is each for each in unanswered):
            raise Conflict(f"The wait {name!r} of run {run.ref.id!r} is over: it was answered or it timed out.")
        return call
    named = [call for call in unanswered if call.site.name == name and not is_approval(call)]
    approvals = run.approvals | holds.names(run)
    if not named and (name in approvals or (mark and stem in approvals)):
        ids = ", ".join(repr(wait_id(call)) for call in unanswered if is_approval(call))
        raise Conflict(
            f"An approval is answered only by the id of a request that is open, and {name!r} is not one. "
            + (f"Run {run.ref.id!r} is asking: {ids}." if ids else f"Run {run.ref.id!r} is asking for none now.")
        )
    if len({bytes(call.waiting.details) for call in named if call.waiting}) > 1:
        ids = ", ".join(repr(wait_id(call)) for call in named[:10])
        raise Conflict(f"Run {run.ref.id!r} has several waits named {name!r}. Signal one by its id: {ids}.")
    is_behind_another = any(each.event.name == name and each.event.to is None for each in run.inbox.values())
    return named[0] if named and not is_behind_another else None


def resolve(
    run: Run, outcome: str, by: str, *, call: int | None, attempt: int | None, value: Raw = ABSENT, note: str = ""
) -> events.Settled:
    """A compare-and-swap on the attempt: `attempt`, when given, is the one that the person was looking at."""
    if outcome not in OUTCOMES:
        raise Invalid(f"The outcome must be one of {', '.join(map(repr, OUTCOMES))}, but it is {outcome!r}.")
    if len(value) and outcome != "applied":
        raise Invalid(f"A result goes only with the outcome 'applied', not {outcome!r}.")
    target = _call_to_resolve(run, call, replaces=bool(len(value)))
    subject = f"{target.site.name} (call {target.number}) of run {run.ref.id!r}"
    found = len(target.attempts)
    if attempt not in (None, found):
        message = f"{subject} was sent again since you looked: expected attempt {attempt}, found {found}. Look again."
        raise Conflict(message, expected=attempt, found=found)
    if outcome == "not_applied" and target in _refused_undos(run):
        raise Conflict(f"{subject} was refused, so that is known. To send it again: {command('retry', run.ref)}")
    if outcome == "not_applied" and not target.is_unknown:
        raise Conflict(f"{subject} has a receipt, so it was applied. Supply its result with --applied --result JSON.")
    if len(value) and target.intent and bytes(value) != b"null":
        shapes.check_kind(value, target.intent.expects, f"The result of {target.site.name}")
    return events.Settled(target.number, attempt=found, outcome=outcome, by=by, value=value, note=note)  # type: ignore[arg-type]


def calls_to_resolve(run: Run) -> list[Call]:
    return [call for call in run.unknown_calls() if call.number not in run.in_flight] + _lacking_result(run)


def _lacking_result(run: Run) -> list[Call]:
    return [call for call in run.troubled.values() if call.problem and run.cancelled_at is None]


def _refused_undos(run: Run) -> list[Call]:
    """A person may do the reversal by hand, or give it up."""
    return [call for call in run.troubled.values() if run.start.undoes and run.blocked and not call.is_unknown]


def _call_to_resolve(run: Run, number: int | None, *, replaces: bool) -> Call:
    if number is not None and number not in run.calls:
        see = f"See its calls with: {command('show', run.ref)}"
        if 0 < number < run.first_call:
            raise Conflict(f"Run {run.ref.id!r} has continued as new or been rewound since call {number}. {see}")
        raise NotFound(f"Run {run.ref.id!r} has no call {number}. {see}")
    candidates = [call for call in calls_to_resolve(run) or _refused_undos(run) if number in (None, call.number)]
    if replaces and not candidates:
        candidates = _replaceable(run, number)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        listed = ", ".join(f"{call.number} ({call.site.name})" for call in candidates)
        raise Conflict(f"Run {run.ref.id!r} has several unsettled calls: {listed}. Name one with --call.")
    if sending := [call for call in run.effects_in_flight() if number in (None, call.number)]:
        raise Conflict(
            f"The owner of run {run.ref.id!r} is alive and still in {sending[0].site.name} (call {sending[0].number}). "
            "Wait for it, or cancel the run."
        )
    what = "it has no unknown effect" if number is None else f"call {number} is not unknown"
    raise Conflict(f"Run {run.ref.id!r} {is_or_has(status_of(run))} and {what}, so there is nothing to resolve.")


def _replaceable(run: Run, number: int | None) -> list[Call]:
    """An effect whose result the code cannot read: it blocks the run, or a person gave it as the run's whole result."""
    blocking = run.blocked.call if run.blocked else None
    call = run.calls.get(number or blocking or 0)
    if call is None or call.site.kind != "effect" or call.outcome is None:
        return []
    was_given = run.start.once and call.settlements and call.settlements[-1].by and not call.outcome.failure
    return [call] if was_given or call.number == blocking else []


def _refuse_if_ended(run: Run, verb: str) -> None:
    if (status := status_of(run)) in ENDED:
        raise Conflict(f"Run {run.ref.id!r} has ended ({status}), so there is nothing to {verb}.", found=status.value)


def is_news(status: Status, saw: str) -> bool:
    """Whether a run that waits on another, and last saw it as `saw`, must now look again."""
    if status == saw or status in (Status.RUNNING, Status.STALLED):
        return False
    return status in ENDED or status in STUCK or saw in STUCK


def command(verb: str, ref: RunRef, *options: str, operands: Sequence[str] = (), store: str | None = None) -> str:
    """A `surefoot` command about a run, safe to paste into a shell."""
    scope = [*(["--store", store] if store else []), *(["--tenant", ref.tenant] if ref.tenant != "default" else [])]
    names = [ref.id, *operands]
    is_like_an_option = any(name.startswith("-") for name in names)
    words = [*options, *scope, "--", *names] if is_like_an_option else [*names, *options, *scope]
    return " ".join(["surefoot", verb, *map(_shell_word, words)])


def _shell_word(word: str) -> str:
    import shlex

    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return (
        "$'"
        + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in word.encode("utf-8", "surrogateescape"))
        + "'"
    )
