"""What a run needs from a person, with the commands that supply it."""

import contextlib
from collections.abc import Iterator

from msgspec import Raw
from rich.text import Text

from surefoot.cli import words
from surefoot.cli.common import plain
from surefoot.cli.target import Target
from surefoot.core import codec, commands
from surefoot.core.errors import Conflict, NotFound
from surefoot.core.events import RunRef
from surefoot.core.run import Call, Run, wait_id
from surefoot.core.status import STUCK, Status, has_stopped, named, status_of

_ARGUMENTS_SHOWN = 4000
_MOST_OTHER_RUNS = 20
_WITH_RESULT = ("--applied", "--result", "JSON")


def needs(target: Target, run: Run, *, whole: bool = False) -> Iterator[Text]:
    """Paragraphs, each after a blank line. They cover the runs that this one is held up by, too."""
    yield from _own_needs(target, run, whole)
    told, untold = {run.ref}, _held_up_by(run)
    while untold and (whole or len(told) <= _MOST_OTHER_RUNS):
        other = target.other(untold.pop())
        if other.ref in told:  # runs may wait on each other
            continue
        try:
            seen = other.look()
        except NotFound:
            continue
        told.add(other.ref)
        yield Text()
        yield Text.assemble("It waits on another run. ", words.headline(other.id, seen.summary))
        if seen.run:
            yield from _own_needs(other, seen.run, whole)
            untold += _held_up_by(seen.run)
    if rest := set(untold) - told:
        yield Text()
        yield Text(f"It waits on {words.counted(len(rest), 'more run')}; `show --all` tells of them.", "dim")


def _held_up_by(run: Run) -> list[RunRef]:
    """As a stack, with those that are stuck on top."""
    return [] if run.end else sorted(run.awaiting, key=lambda ref: run.awaiting[ref] not in STUCK)[::-1]


def _own_needs(target: Target, run: Run, whole: bool) -> Iterator[Text]:
    for call in commands.calls_to_resolve(run):
        yield from _effect(target, run, call, whole)
    for call in commands.unanswered_waits(run):
        yield from _wait(target, call, whole)
    status = status_of(run)
    if status is Status.FAILED:
        yield Text()
        with contextlib.suppress(Conflict):  # it cannot be retried just yet, and `retry` will say so
            yield from retry_cautions(target)
        yield from _offer("To go on from the failed call:", target.command("retry"))
    elif status is Status.BLOCKED and run.blocked:
        yield Text()
        yield from _offer("Restore or mend the code, then:", target.command("retry"))
        cause = run.calls.get(run.blocked.call or 0)
        if cause and cause.intent and cause.outcome:
            yield from _offer(f"Or replace the result of {named(cause)}:", _resolve(target, cause, *_WITH_RESULT))


def _resolve(target: Target, call: Call, *outcome: str) -> str:
    return target.command("resolve", "--call", str(call.number), "--attempt", str(len(call.attempts)), *outcome)


def _offer(label: str, command: str) -> Iterator[Text]:
    """A command has a line to itself, so that it can be copied whole."""
    yield plain(label)
    yield plain(f"  {command}", "cyan")


def _field(name: str, value: object) -> Text:
    return Text.assemble((f"  {name:<11}", "dim"), plain(value))


def _stored(value: Raw, whole: bool) -> str:
    if whole or len(value) <= _ARGUMENTS_SHOWN:
        return bytes(value).decode()
    return f"{codec.preview(value, _ARGUMENTS_SHOWN)} ({len(value):,} bytes; `show --all` prints them all)"


def _kinds(expects: list[str]) -> str:
    return f"a JSON {' or '.join(expects)}" if expects else "JSON"


def _effect(target: Target, run: Run, call: Call, whole: bool) -> Iterator[Text]:
    assert call.intent is not None
    trouble = f"was applied, but its result could not be stored: {call.problem}"
    yield Text()
    yield plain(f"{named(call)} {trouble if call.problem else 'may or may not have happened.'}", "bold yellow")
    yield _field("arguments", _stored(run.arguments_of(call), whole))
    yield _field("key", call.intent.key)
    yield _field("sent", ", ".join(words.moment(each.began) for each in call.attempts[-5:]))
    if call.asked:
        yield _field("lookup", call.asked.error or ("not applied" if call.asked.not_applied else "no answer"))
    if call.problem:
        yield from _offer(
            f"Supply its result, as {_kinds(call.intent.expects)}:", _resolve(target, call, *_WITH_RESULT)
        )
        return
    if not run.parked and run.cancelled_at is None and (call.intent.window or call.intent.has_lookup):
        means = "its key" if call.intent.window else "its lookup"
        yield plain(f"It may yet be settled without you, by {means}, as the run goes on.")
    result = f"add --result with {_kinds(call.intent.expects)}, or the workflow gets None"
    yield from _offer(f"Ask the provider. If it happened ({result}):", _resolve(target, call, "--applied"))
    again = "" if run.cancelled_at is not None else ", to send it again"
    yield from _offer(f"If it did not{again}:", _resolve(target, call, "--not-applied"))
    yield from _offer("To fail the call without knowing:", _resolve(target, call, "--fail"))


def _wait(target: Target, call: Call, whole: bool) -> Iterator[Text]:
    assert call.waiting is not None
    yield Text()
    yield plain(f"The wait {wait_id(call)!r} needs an answer.", "bold cyan")
    if len(call.waiting.details):
        yield _field("details", _stored(call.waiting.details, whole))
    if call.waiting.until is not None:
        yield _field("times out", words.moment(call.waiting.until))
    if call.waiting.expects == ["boolean"]:
        yield from _offer("To say yes:", target.command("approve", operands=[wait_id(call)]))
        yield from _offer("To say no:", target.command("reject", operands=[wait_id(call)]))
    else:
        command = target.command("signal", operands=[wait_id(call), "JSON"])
        yield from _offer(f"Answer with {_kinds(call.waiting.expects)}:", command)


def retry_cautions(target: Target) -> list[Text]:
    client, cautions = target.client, []
    for run, call in client.read(lambda reader: client.preview_retry(reader, target.id)).left_applied:
        where = "" if run.ref == target.ref else f" of run {run.ref.id!r}"
        warning = f"Warning: {named(call)}{where} was applied after the failed call."
        cautions.append(
            plain(f"{warning} A retry does not undo it, and goes on as if that call had never failed.", "yellow")
        )
    return cautions


def after_cancel(run: Run) -> Iterator[Text]:
    """Whether a cancelled run has stopped, which is a different matter from its having been asked to."""
    if has_stopped(run):
        yield Text("Stopped: none of its code is still running.", "green")
    else:
        unseen = [
            named(call)
            for call in run.calls.values()
            if any(not each.stopped and each.gave_up != "lost" for each in call.attempts)
        ]
        what = f"{', '.join(unseen[:5])} may still be running" if unseen else "its owner has not let go"
        yield plain(f"Not seen to stop: {what}.", "yellow")
    applied = [named(call) for call in run.calls.values() if call.intent and call.outcome and not call.outcome.failure]
    if applied:
        more = f" and {len(applied) - 10:,} more" if applied[10:] else ""
        yield plain(f"Applied, and not undone: {', '.join(applied[:10])}{more}.")
    yield Text("Work that it had already sent elsewhere may still act.", "dim")
