"""What a rewind or an undo would do, in words, for a person to read first. Each raises what the action itself would."""

import contextlib
from typing import NamedTuple

from surefoot.core import commands, rewind, undo, words
from surefoot.core.errors import Conflict, NotFound
from surefoot.core.events import RunRef
from surefoot.core.run import Call, Run, is_approval
from surefoot.core.status import Status, named, status_of
from surefoot.core.undo import Question
from surefoot.engine import family, rewinding, stale_results
from surefoot.engine.undoing import Survey, check_retry
from surefoot.store.contract import Reader


class Section(NamedTuple):
    title: str
    lines: list[str]
    sends: bool = False  # it is about effects that will or may be sent


NOTHING_TO_UNDO = Section("Nothing to reverse", ["It has applied no effect."])


def of_rewind(reader: Reader, run: Run, call: int) -> list[Section]:
    event, dropped, _ = rewinding.plan(reader, run, call, "a preview")
    rewinding.refuse_if_dropped(stale_results.loader(reader), run)
    again = [each for each in dropped if not rewind.acts(each) and not each.is_rewound]
    unsent = [each for each in dropped if each.intent and each.receipt is None]
    rivals = sorted({each.name or "any effect" for each in event.receipts if not each.is_write})
    sections = [
        Section("Applied, and not sent again", [rewind.in_words(each, run.ref) for each in event.receipts]),
        Section("Not applied, so sent if the run calls it again", [_with_arguments(each) for each in unsent], True),
        Section("Sent only if a person approves", [f"any other call to {name}" for name in rivals], True),
        Section("Made again", [named(each) for each in again if each.site.kind != "wait"]),
        Section("Asked again", [_wait(each) for each in again if each.site.kind == "wait"]),
    ]
    return [each for each in sections if each.lines]


def _with_arguments(call: Call) -> str:
    return f"{call.site.name}({call.site.preview})"


def _wait(call: Call) -> str:
    answer = f"; its answer {words.value(call.answer.event.value, 80)} is set aside" if call.answer else ""
    return f"the {'approval' if is_approval(call) else 'wait'} {call.site.name!r}{answer}"


def of_undo(reader: Reader, run: Run) -> list[Section]:
    """It goes by the code that sent each effect. An undo that was declared since counts as well, when it runs."""
    commands.check_undo(run)
    if undo.has_own_undo(run):
        return [Section("Nothing new is sent", _asked_before(reader, undo.run_ref(run.ref)))]
    load, survey = stale_results.loader(reader), Survey(reader, run.ref, {})
    stale_results.check_undo(load, run)
    questions = {act.call.intent.key: question for act, question in survey.questions() if act.call.intent}
    doubts, lacking, to_reverse, done, without_undo, left = (list[str]() for _ in range(6))
    for item in survey.items():
        line = undo.in_words(item, run.ref.id)
        if item.key in questions:
            (doubts if questions[item.key] is Question.WAS_APPLIED else lacking).append(line)
        elif item.why_left:
            (without_undo if item.why_left.startswith(undo.HAS_NO_UNDO) else left).append(f"{line}: {item.why_left}")
        else:
            (done if rewinding.is_reversed(reader, item.run, item.key) else to_reverse).append(line)
    sections = [
        Section("Cancelled first", [f"run {ref.id!r}" for ref, _ in survey.unfinished()]),
        Section("Settled first, and reversed if applied", doubts, True),
        Section("Reversed, once a person has supplied the result if its undo needs it", lacking, True),
        Section("Reversed once, in this order", to_reverse, True),
        Section("Reversed already", done),
        Section("Left applied if it still has no undo, but reversed if the code has been given one", without_undo),
        Section("Left applied", left),
        Section("Can then not be retried with its result", _failed_holders(load, run)),
    ]
    return [each for each in sections if each.lines] or [NOTHING_TO_UNDO]


def _asked_before(reader: Reader, linked: RunRef) -> list[str]:
    lines = [f"Its undo was asked for before: run {linked.id!r}."]
    with contextlib.suppress(Conflict, NotFound):
        if commands.is_ended_undo(run := stale_results.loader(reader)(linked)):
            check_retry(reader, run)
            lines.append(f"To have it go on with what is still applied: {commands.command('retry', linked)}")
    return lines


def _failed_holders(load: stale_results.Load, run: Run) -> list[str]:
    holders = (holder for holder, _, _ in stale_results.holders(load, run) if status_of(holder) is Status.FAILED)
    return list(dict.fromkeys(stale_results.name(holder.ref, run) for holder in holders))


def leaves_tenant(reader: Reader, run: Run, call: int | None) -> bool:
    """Whether a rewind to that call, or else an undo, reaches a run of another tenant. It reads no such run."""
    tenants = {run.ref.tenant}
    if call is None:
        roots = [run.ref]
        tenants.update(each.tenant for each in (undo.creator(run), *run.users) if each)  # an undo writes to them
    else:
        _, dropped, nested = rewind.cut(run, commands.call_to_rewind(run, call))
        roots = rewind.children(dropped) + nested

    def enters(link: family.Link) -> bool:
        tenants.add(link.child.tenant)
        return len(tenants) == 1

    list(family.walk(reader, [family.Link(each, True) for each in roots], enters))
    return len(tenants) > 1
