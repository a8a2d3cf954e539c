"""What a run needs from a person, and what that person can do. The command prints it, and the desk draws it."""

import contextlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw

from surefoot.api.client import Client
from surefoot.api.describe import RunView
from surefoot.api.retry_preview import RetryPreview
from surefoot.core import commands, deadlock, holds, json_schema, report, undo, verdicts, words
from surefoot.core.errors import Conflict, NotFound
from surefoot.core.events import ABSENT, RunRef
from surefoot.core.json_schema import Schema
from surefoot.core.limits import shorten
from surefoot.core.listing import Summary
from surefoot.core.run import Call, Run, is_approval, wait_id
from surefoot.core.status import ENDED, STUCK, Status, has_stopped, named, status_of
from surefoot.core.timeline import Timeline
from surefoot.store.contract import Reader

MOST_OTHER_RUNS = 20
ELSEWHERE = "an effect in another tenant"
_SENDS_SHOWN = 5
_NEEDS_A_LOOKUP = "A recheck can settle it only if the code has been given a lookup since"
_LEAVE_APPLIED = "To leave it applied, and go on with the rest:"


class Option(NamedTuple):
    """One thing to do. `verb` is a command, and `outcome` is for `resolve`."""

    label: str
    verb: Literal["resolve", "recheck", "retry", "rewind", "approve", "reject", "signal"]
    outcome: Literal["applied", "not_applied", "fail"] | None = None
    takes_value: bool = False


class Need(msgspec.Struct, kw_only=True):
    kind: Literal["effect", "result", "wait", "blocked", "failed", "cancelled"]
    title: str
    notes: list[str] = []
    warnings: list[str] = []
    options: list[Option] = []
    # Of the call that it is about
    name: str | None = None
    call: int | None = None
    details: Raw = ABSENT  # a wait's details, or an effect's arguments
    schema: Schema = {}  # of the answer or the result
    # Of an effect
    attempt: int | None = None
    key: str | None = None
    sent: list[tuple[int, float]] = []  # the latest attempts, each with its time
    error: str | None = None  # of the latest attempt
    lookup: str | None = None
    next_try: float | None = None
    needs_result: bool = False  # None would not fit its annotation
    # Of a wait
    wait: str | None = None
    until: float | None = None


class Awaited(NamedTuple):
    ref: RunRef
    summary: Summary
    run: Run | None
    needs: list[Need]


def needs(reader: Reader, client: Client, run: Run, timeline: Timeline | None = None) -> list[Need]:
    found = [effect_need(run, call) for call in commands.calls_to_resolve(run)]
    found += [_wait(run, call, client.now()) for call in commands.unanswered_waits(run)]
    status = status_of(run)
    if status is Status.FAILED and run.undo is None:
        found.append(_failed(reader, client, run))
    elif status is Status.CANCELLED and undo.is_undo_run(run):
        go_on = Option("To reverse the rest, each effect still once:", "retry")
        found.append(Need(kind="blocked", title="This undo was cancelled before it had finished.", options=[go_on]))
    elif run.start.once and run.start.undoes and run.blocked and run.blocked.call in run.troubled:
        found.append(_refused_undo(run, run.calls[1]))
    elif status is Status.BLOCKED and run.blocked:
        found.append(_blocked(run, run.calls.get(run.blocked.call or 0), timeline or Timeline()))
    return found


def offers_rewind(run: Run) -> bool:
    """It may still be refused for now, as while an effect is in doubt."""
    is_barred = run.start.once or run.start.undoes or run.cancelled_at is not None or run.undo
    is_at_rest = status_of(run) in (Status.FAILED, Status.BLOCKED, Status.WAITING)
    return is_at_rest and not is_barred and any(not call.is_rewound for call in run.calls.values())


def offers_undo(run: Run) -> bool:
    """From its own history alone, so a child or an earlier generation counts as if it had applied something."""
    if status_of(run) not in ENDED or run.undo or undo.is_ours(run.ref):
        return False
    acted = (
        call.child or (call.intent and (call.receipt is not None or call.is_in_doubt)) for call in run.calls.values()
    )
    return bool(run.nested or run.unclaimed) or run.generation > 1 or any(acted)


def _rewind_option(run: Run) -> list[Option]:
    return [Option("To go back to before a call, keeping what was applied:", "rewind")] * offers_rewind(run)


def _failed(reader: Reader, client: Client, run: Run) -> Need:
    label = "If the code has been mended:" if commands.is_retry_futile(run) else "To go on from the failed call:"
    try:
        preview = client.in_tenant(run.ref.tenant).preview_retry(reader, run.ref.id)
        warnings = list(retry_warnings(client, preview, run.ref))
    except Conflict as refusal:
        warnings = [str(refusal)]
    return Need(kind="failed", title="", warnings=warnings, options=[Option(label, "retry"), *_rewind_option(run)])


def _refused_undo(run: Run, call: Call) -> Need:
    need = _about_effect(run, call, "blocked", f"{named(call)} was refused, so what it reverses is still applied.")
    need.options.extend(
        [
            Option("To send it again:", "retry"),
            Option("If it has been reversed by hand:", "resolve", "applied"),
            Option(_LEAVE_APPLIED, "resolve", "fail"),
        ]
    )
    return need


def awaited(reader: Reader, client: Client, run: Run, most: int | None) -> tuple[list[Awaited], int]:
    """The runs that hold this one up, at any depth and stuck ones first, and how many more were left unread."""
    found: list[Awaited] = []
    seen, unread = {run.ref}, _held_up_by(run)
    while unread and (most is None or len(found) < most):
        ref = unread.pop()
        if ref in seen or not client.may_open(ref):  # runs may wait on each other
            continue
        seen.add(ref)
        timeline = Timeline()
        with contextlib.suppress(NotFound):
            view = client.in_tenant(ref.tenant).loader(ref.id, timeline.on_event).look(reader)
            found.append(
                Awaited(ref, view.summary, view.run, needs(reader, client, view.run, timeline) if view.run else [])
            )
            unread += _held_up_by(view.run) if view.run else []
    return found, len(set(unread) - seen)


def _held_up_by(run: Run) -> list[RunRef]:
    """As a stack, with those that are stuck on top."""
    children = sorted(run.awaiting, key=lambda ref: run.awaiting[ref] not in STUCK)[::-1]
    return [] if run.end else children + ([run.usage.held_by] if run.usage.held_by else [])


def _about_effect(run: Run, call: Call, kind: Literal["effect", "result", "blocked"], title: str) -> Need:
    assert call.intent is not None
    schema = json_schema.recorded(call.intent.schema, call.intent.expects)
    return Need(
        kind=kind,
        title=title,
        name=call.site.name,
        call=call.number,
        details=run.arguments_of(call),
        schema=schema,
        attempt=len(call.attempts),
        key=call.intent.key,
        sent=[(each.number, each.began) for each in call.attempts[call.key_start :][-_SENDS_SHOWN:]],
        error=shorten(str(call.attempts[-1].failure), 300) if call.attempts[-1].failure else None,
        lookup=report.lookup_answer(call),
        needs_result=run.cancelled_at is None and not json_schema.takes_none(schema),
    )


def effect_need(run: Run, call: Call) -> Need:
    """For an effect that is unknown, or that lacks its result."""
    if call.problem:
        title = f"{named(call)} was applied, but its result could not be stored: {call.problem}"
        need = _about_effect(run, call, "result", title)
        need.options.append(
            Option(f"Supply its result, as {json_schema.in_words(need.schema)}:", "resolve", "applied", True)
        )
        if undo.is_ours(run.ref) and not run.start.undoes:  # an undo's inquiry
            need.options.append(Option(_LEAVE_APPLIED, "resolve", "fail"))
        return need
    assert call.intent is not None
    need = _about_effect(run, call, "effect", f"{named(call)} may or may not have happened.")
    if call.recheck == "person" and not run.parked and run.owner is None:
        need.notes.append("A recheck has been asked for. It waits for a worker, or for your program to run again.")
    elif not run.parked and run.cancelled_at is None and (call.intent.window or call.intent.has_lookup):
        means = "its key" if call.intent.window else "its lookup"
        need.notes.append(f"It may yet be settled without you, by {means}, as the run goes on.")
    elif run.parked and (call.intent.window or call.intent.has_lookup):
        need.notes.extend(filter(None, [verdicts.about_healing(run, call)]))
        need.options.append(Option(recheck_warning(run, call), "recheck"))
    need = msgspec.structs.replace(need, next_try=report.next_try(run))
    result = f"add --result with {json_schema.in_words(need.schema)}, or the workflow gets None"
    need.options.extend(
        [
            Option(f"Ask the provider. If it happened ({result}):", "resolve", "applied"),
            Option(f"If it did not{', to send it again' * (run.cancelled_at is None)}:", "resolve", "not_applied"),
            Option("To fail the call without knowing:", "resolve", "fail"),
        ]
    )
    return need


def recheck_warning(run: Run, call: Call) -> str:
    assert call.intent is not None
    if run.cancelled_at is not None and call.intent.has_lookup:
        return f"A recheck only asks the lookup of {named(call)}, and sends nothing."
    if run.cancelled_at is not None:
        return f"{named(call)} had no lookup, and its run is cancelled. {_NEEDS_A_LOOKUP}, and sends nothing."
    if not (call.intent.window or call.intent.has_lookup):
        return (
            f"{named(call)} had neither a dedupe_window nor a lookup. {_NEEDS_A_LOOKUP}, "
            'and sends it again if that says "not applied". Otherwise a person must resolve it.'
        )
    ways = ["under its key, while that counts"] * bool(call.intent.window)
    ways += ['if its lookup says "not applied"'] * call.intent.has_lookup
    return f"A recheck sends {named(call)} again {', or '.join(ways)}."


def _wait(run: Run, call: Call, now: float) -> Need:
    assert call.waiting is not None
    schema, until = json_schema.recorded(call.waiting.schema, call.waiting.expects), call.waiting.until
    subject = f"The {'approval' if is_approval(call) else 'wait'} {wait_id(call)!r}"
    title, notes = f"{subject} needs an answer.", [] if call.number else [holds.explanation(run, call)]
    options = [Option("To say yes:", "approve"), Option("To say no:", "reject")] * json_schema.takes_boolean(schema)
    if schema.get("type") != "boolean":
        options.append(Option(f"Answer with {json_schema.in_words(schema)}:", "signal", takes_value=True))
    if until is not None and now > until:
        title, options = f"{subject} has timed out.", []
        notes = ["It takes no answer now. The workflow gets TimeoutError when a worker or its caller carries it on."]
    warnings = [
        f"The answer {words.value(signal.event.value, 80)} from {signal.event.by} was set aside: {reason}"
        for signal, reason in run.set_aside
        if signal.event.name == call.site.name and signal.event.to in (call.number, None)
    ]
    return Need(
        kind="wait",
        title=title,
        notes=notes,
        warnings=warnings[-3:],
        options=options,
        name=call.site.name,
        call=call.number,
        details=call.waiting.details,
        schema=schema,
        wait=wait_id(call),
        until=until,
    )


def _blocked(run: Run, cause: Call | None, timeline: Timeline) -> Need:
    is_deadlocked = run.blocked is not None and run.blocked.reason.startswith(deadlock.DEADLOCKED)
    first = "Cancel this run. Or cancel another of the holders" if is_deadlocked else "Restore or mend the code"
    retry = Option(f"{first}, then:", "retry")
    if cause and cause.intent and cause.outcome:
        need = _about_effect(run, cause, "blocked", "")
        need.options.extend([retry, Option(f"Or replace the result of {named(cause)}:", "resolve", "applied", True)])
    else:
        need = Need(kind="blocked", title="", options=[retry, *_rewind_option(run)])
    if retries := timeline.futile_retries():
        need.warnings.append(
            f"It was retried {words.counted(len(retries), 'time')}, last by {retries[-1].by}, and blocked again in the "
            "same way. Check that the worker runs the mended code."
        )
    return need


def retry_warnings(client: Client, preview: RetryPreview, ref: RunRef) -> Iterator[str]:
    if preview.is_futile:
        yield commands.about_futile_retry(ref)
    if preview.resumes_undo:
        yield (
            "The undo goes on: it sends each reversal that has not been made, those that were refused too. "
            "For one that was unknown and resolved as failed, first retry its own run."
        )
    for run, call in preview.left_applied:
        where = "" if run.ref == ref else f" of run {run.ref.id!r}"
        what = f"{named(call)}{where}" if client.may_open(run.ref) else ELSEWHERE
        if call.child and undo.is_ours(call.child) and client.may_open(call.child):
            what = f"the undo {call.child.id!r}"
        yield (
            f"Warning: {what} was applied after the failed call. "
            "A retry does not undo it, and goes on as if that call had never failed."
        )


def after_cancel(seen: RunView) -> Need:
    """Whether a cancelled run has stopped, which is a different matter from its having been asked to."""
    run, title = seen.verified(), "Stopped: none of its code is still running."
    if not seen.has_stopped:
        unseen = [
            named(call)
            for call in run.calls.values()
            if any(not each.stopped and each.gave_up != "lost" for each in call.attempts)
        ]
        what = f"{words.listed(unseen, 5)} may still be running" if unseen else "its owner has not let go"
        title = f"Not seen to stop: {'the work of a child run' if has_stopped(run) else what}."
    applied = [named(call) for call in run.calls.values() if call.intent and call.outcome and not call.outcome.failure]
    return Need(
        kind="cancelled",
        title=title,
        warnings=[f"Applied, and not undone: {words.listed(applied, 10)}."] if applied and not run.undo else [],
        notes=["Work that it had already sent elsewhere may still act."],
    )
