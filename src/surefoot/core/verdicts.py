"""What the caller of a run gets: its result, or the error that says why there is none."""

from typing import Any

from surefoot.core import failures, undo, words
from surefoot.core.commands import command, refuse_if_undone
from surefoot.core.errors import Blocked, Cancelled, Error, Invalid, OutcomeUnknown
from surefoot.core.failures import ExceptionTypes, Failure
from surefoot.core.run import Call, Run
from surefoot.core.status import Status, status_of, why_blocked
from surefoot.core.values import Values


def result_of(run: Run, annotation: Any, listed: ExceptionTypes, values: Values, store: str | None = None) -> Any:
    """`store` goes into any command that the error suggests."""
    if run.end is None:
        raise why_no_result(run, store)
    if run.end.failure is not None:
        raise failures.revive(run.end.failure, listed, values)
    if run.undo is not None:
        refuse_if_undone(run)
    try:
        return values.decode_result(run.end.value, annotation)
    except Invalid as error:
        raise Blocked(
            f"The result of {run.start.workflow} in run {run.ref.id!r} cannot be read: {error}. "
            "Make the return annotation fit what is stored, for example by giving a new field a default."
        ) from None


def why_no_result(run: Run, store: str | None = None) -> Error:
    status, name = status_of(run), repr(run.ref.id)
    if status is Status.UNKNOWN:
        return _unknown(run, store)
    if status is Status.CANCELLED:
        sent = sorted({call.site.name for call in run.calls.values() if call.intent})
        caution = f" Its effects were not undone: {', '.join(sent)}." if sent else ""
        caution = f" Its effects are undone by run {run.undo.id!r}." if run.undo else caution
        if undo.is_undo_run(run):
            caution = f" {_still_applied(run)}To go on with it: {command('retry', run.ref, store=store)}"
        return Cancelled(f"Run {name} was cancelled by {run.cancelled_by}. Work already sent may still act.{caution}")
    if lacking := [call for call in run.troubled.values() if call.problem]:
        remedy = "Supply it with: " + command(
            "resolve", run.ref, "--call", str(lacking[0].number), "--applied", "--result", "JSON", store=store
        )
    elif run.start.undoes:
        remedy = f"{_still_applied(run)}See what can be done: {command('show', run.ref, store=store)}"
    else:
        remedy = "Restore or mend the code (`surefoot.patched` guards a change), then: "
        remedy += command("retry", run.ref, store=store)
    return Blocked(f"Run {name} is blocked: {why_blocked(run).rstrip('.')}. {remedy}")


def _still_applied(run: Run) -> str:
    left = undo.still_applied(run)
    return f"Still applied: {words.listed(left, 10)}. " if left else ""


def about_healing(run: Run, call: Call) -> str:
    intent = call.intent
    if intent is None or not run.start.portable or not (intent.window or intent.has_lookup):
        return ""
    does = "keeps trying within the provider's contract" if intent.heals else "keeps asking its lookup"
    checks = f"A worker {does}. " if run.recheck_at else ""
    recommends = not intent.heals and run.cancelled_at is None
    return (checks + "With heal=True, a worker would also send it again when that is safe." * recommends).strip()


def _in_full(failure: Failure) -> str:
    """A group's own message says nothing of what went wrong."""
    return f"{failure}, first {_in_full(failure.members[0])}" if failure.members else str(failure)


def _unknown(run: Run, store: str | None) -> OutcomeUnknown:
    if calls := run.unknown_calls():
        call, holder = calls[0], run.ref
        subject = f"{call.site.name} (call {call.number} of run {run.ref.id!r})"
        facts = {"call": call.number, "key": call.intent.key if call.intent else ""}
        failure = next((_in_full(each.failure) for each in call.attempts[::-1] if each.failure), "")
        cause = f" Its attempt ended with {failure.rstrip('.')}." if failure else ""
        if call.attempts[-1].state == "not_applied":
            cause += " That was a refusal, but an earlier attempt got no answer."
        elif (last := call.attempts[-1].failure) and last.types[0].partition(".")[0] not in ("builtins", "surefoot"):
            cause += (
                " If that error always means that nothing was done, as a timeout or a 5xx does not, "
                "list it in not_applied= or declined=."
            )
        cause += f" Its lookup ended with {call.asked.error.rstrip('.')}." if call.asked and call.asked.error else ""
        cause += f" {advice}" if (advice := about_healing(run, call)) else ""
    else:
        holder = run.awaited_children(Status.UNKNOWN)[0]
        subject, facts, cause = f"An effect in run {holder.id!r}, called by run {run.ref.id!r},", {}, ""
    return OutcomeUnknown(
        f"Do not retry. {subject} may or may not have happened.{cause} {_still_applied(run)}"
        "A person must check with the provider, and then run: "
        f"{command('resolve', holder, '--applied', store=store)} (or --not-applied).",
        run_id=holder.id,
        **facts,
    )
