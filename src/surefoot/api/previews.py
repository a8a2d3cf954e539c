"""What a rewind or an undo would do, in words, for a person to read first. Each raises what the action itself would."""

from collections.abc import Iterator
from typing import NamedTuple

from surefoot.core import commands, rewind, undo, words
from surefoot.core.run import Call, Run, is_approval
from surefoot.core.status import Status, named
from surefoot.engine import family, rewinding
from surefoot.engine.undoing import Survey
from surefoot.store.contract import Reader


class Section(NamedTuple):
    title: str
    lines: list[str]
    sends: bool = False  # it is about effects that will or may be sent


NOTHING_TO_UNDO = Section("Nothing to reverse", ["It has applied no effect."])


def of_rewind(reader: Reader, run: Run, call: int) -> list[Section]:
    event, dropped, _ = rewinding.plan(reader, run, call, "a preview")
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
    if run.undo == undo.run_ref(run.ref):
        return [Section("Nothing new is sent", [f"Its undo was asked for before: run {run.undo.id!r}."])]
    survey = Survey(reader, run.ref, lambda call: bool(call.intent and call.intent.has_undo))
    items, id = survey.items(), run.ref.id
    doubts = {each.call.intent.key for each in survey.in_doubt() if each.call.intent}
    to_reverse = [each for each in items if not each.why_left]
    done = {each.key for each in to_reverse if rewinding.is_reversed(reader, each.run, each.key)}
    to_reverse = [each for each in to_reverse if each.key not in done]

    def left() -> Iterator[str]:
        for item in items:
            if item.why_left and item.key not in doubts:
                yield f"{undo.in_words(item, id)}: {item.why_left}"

    sections = [
        Section("Cancelled first", [f"run {ref.id!r}" for ref, _ in survey.unfinished()]),
        Section(
            "Settled first, and reversed if applied", [undo.in_words(e, id) for e in items if e.key in doubts], True
        ),
        Section("Reversed once, in this order", [undo.in_words(each, id) for each in to_reverse], True),
        Section("Reversed already", [undo.in_words(each, id) for each in items if each.key in done]),
        Section("Left applied", list(left())),
        Section("Not told, and may go on as if nothing was reversed", list(_users(reader, run)) if to_reverse else []),
    ]
    return [each for each in sections if each.lines] or [NOTHING_TO_UNDO]


def _users(reader: Reader, run: Run) -> Iterator[str]:
    """The other runs that may have its result in their history, and can still run."""
    for ref in filter(None, [undo.creator(run), *run.users]):
        if (status := rewinding.listed_status(reader, ref)) not in (None, Status.SUCCEEDED, Status.CANCELLED):
            yield f"run {ref.id!r}, which is {status}"


def leaves_tenant(reader: Reader, run: Run, call: int | None) -> bool:
    """Whether a rewind to that call, or else an undo, reaches a run of another tenant. It reads no such run."""
    tenants = {run.ref.tenant}
    if call is None:
        roots = [run.ref]
        tenants.update(each.tenant for each in (undo.creator(run), *run.users) if each)  # the preview names them
    else:
        _, dropped, nested = rewind.cut(run, commands.call_to_rewind(run, call))
        roots = rewind.children(dropped) + nested

    def enters(link: family.Link) -> bool:
        tenants.add(link.child.tenant)
        return len(tenants) == 1

    list(family.walk(reader, [family.Link(each, True) for each in roots], enters))
    return len(tenants) > 1
