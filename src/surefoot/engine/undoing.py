"""Plans an undo: stops the undone run's descendants, and says which of their effects to reverse."""

import contextlib
import types
import typing
from collections.abc import Iterator, Mapping

from surefoot.core import codec, events, undo
from surefoot.core.chain import Key
from surefoot.core.errors import Conflict, Invalid
from surefoot.core.events import RunRef
from surefoot.core.run import Call, Run
from surefoot.core.status import ENDED, status_of
from surefoot.core.undo import Item, Plan, Question
from surefoot.engine import family
from surefoot.engine.definition import Definition
from surefoot.engine.family import Act, Link, Member
from surefoot.engine.history import History, run_key
from surefoot.engine.transaction import Transaction
from surefoot.store.contract import Reader

Registry = Mapping[str, Definition]

_SHOWN = 200
_MAYBE = "it may or may not have happened"


class Survey:
    """A run's family as it stands. `covered` holds the runs that it created, and that no other run has used.

    For an effect that is in `registry`, today's code decides, so an undo can be added after the fact. For any other,
    its intent does.
    """

    def __init__(self, reader: Reader, root: RunRef, registry: Registry) -> None:
        def enters(link: Link) -> bool:  # an effect's own undo answers for what its body did
            return link.inside is None or not self._has_undo(link.inside)

        self._reader, self._registry = reader, registry
        self._found = list(family.walk(reader, [Link(root, False)], enters))
        reversals = [key for each in self._found if isinstance(each, Act) and (key := _reversal_of(each))]
        self._pruned = {key for key, head in reader.heads(reversals).items() if head.deleted}
        runs = {each.ref: each.run for each in self._found if isinstance(each, Member) and each.run}
        self.covered = dict(runs)
        while outside := [ref for ref, run in self.covered.items() if ref != root and not self._is_only_ours(run)]:
            self.covered = {ref: run for ref, run in self.covered.items() if ref not in outside}

    def _is_only_ours(self, run: Run) -> bool:
        users = [undo.creator(run), *run.users, *(each for each in run.watchers if not undo.is_ours(each))]
        return len(run.users) < undo.MOST_USERS and all(each in self.covered for each in users)

    def unfinished(self) -> list[tuple[RunRef, str]]:
        return [(ref, run.start.workflow) for ref, run in self.covered.items() if status_of(run) not in ENDED]

    def questions(self) -> Iterator[tuple[Act, Question]]:
        """What is not yet known of the effects to reverse."""
        for act in (each for each in self._found if isinstance(each, Act) and not self._why_left(each)):
            if question := self._question(self._as_answered(act)):
                yield act, question

    def items(self) -> list[Item]:
        """Latest first."""
        found = ((each, item) for each in reversed(self._found) if (item := self._item(each)))
        return [one for each, item in found for one in (item, *_duplicates(each, item))]

    def _item(self, found: Member | Act) -> Item | None:
        if isinstance(found, Member):
            return Item("", found.ref, "", "", found.gap) if found.gap else None
        run, call, arguments = found
        known = self._as_answered(found)
        if call.intent is None or (known.receipt is None and not known.is_in_doubt):
            return None
        why_left, question = self._why_left(found), self._question(known)
        if question is Question.WAS_APPLIED:
            why_left = f"{why_left}, and {_MAYBE}" if why_left else _MAYBE
        elif question is Question.RECEIPT:
            why_left = why_left or "its undo needs its result, and nobody supplied that"
        stored = ("", "") if why_left else (bytes(arguments).decode(), bytes(known.receipt or codec.NULL).decode())
        return Item(call.site.name, run.ref, call.intent.key, codec.preview(arguments, _SHOWN), why_left, *stored)

    def _why_left(self, act: Act) -> str:
        if act.run.ref not in self.covered:
            return "another run created or used its run"
        if _reversal_of(act) in self._pruned:
            return "it may have been reversed, since its reversal has ended and been pruned"
        return "" if self._has_undo(act.call) else undo.HAS_NO_UNDO

    def _has_undo(self, call: Call) -> bool:
        effect = self._registry.get(call.site.name)
        return call.intent is not None and (effect.undo is not None if effect else call.intent.has_undo)

    def _question(self, call: Call) -> Question | None:
        if call.is_in_doubt:
            return Question.WAS_APPLIED
        is_lacking = call.problem or (undo.lacks_receipt(call) and not self._is_none_a_receipt(call))
        return Question.RECEIPT if is_lacking else None

    def _is_none_a_receipt(self, call: Call) -> bool:
        """The effect is declared to return None, or its undo to take it."""
        effect = self._registry.get(call.site.name)
        returns_none = call.intent is not None and call.intent.expects == ["null"]
        return returns_none or (effect is not None and effect.undo is not None and _takes_none(effect.undo))

    def _as_answered(self, act: Act) -> Call:
        """The call, or else its copy in the last inquiry that answered a question about it."""
        call = act.call
        for question in Question:
            if self._question(call) is question:
                key = run_key(undo.inquiry_ref(act.run, call, question))
                inquiry = History(key).catch_up(self._reader, self._reader.heads([key]).get(key))
                if inquiry.exists and not (question is Question.RECEIPT and inquiry.run.calls[1].has_failed):
                    call = inquiry.run.calls[1]
        return call


def _reversal_of(act: Act) -> Key | None:
    return run_key(undo.reversal_ref(act.run.ref, act.call.intent.key)) if act.call.intent else None


def _duplicates(found: Member | Act, item: Item) -> Iterator[Item]:
    """They share the effect's key, from which only one reversal can be made."""
    for receipt in found.call.duplicates if isinstance(found, Act) else ():
        why_left = f"it is a duplicate, with the receipt {codec.preview(receipt, _SHOWN)}"
        yield Item(item.name, item.run, item.key, item.preview, why_left)


def _takes_none(reversal: Definition) -> bool:
    with contextlib.suppress(Invalid):  # making the reversal reports an annotation that cannot be resolved
        hint = reversal.hint(next(iter(reversal.parameters.signature.parameters)))
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        return types.NoneType in (typing.get_args(hint) if is_union else (hint,))
    return False


def check_retry(reader: Reader, linked: Run) -> None:
    """A new plan for an undo that has ended replaces its report, and cannot see what has been pruned since."""
    root = RunRef(linked.ref.tenant, linked.start.undoes)
    runs = [each.run for each in family.walk(reader, [Link(root, False)]) if isinstance(each, Member) and each.run]
    if not runs:
        raise Conflict(f"Run {linked.ref.id!r} cannot be retried, since run {root.id!r} is no longer in the store.")
    has_late_receipt = any(run.findings for run in runs)
    if linked.end is not None and not (undo.still_applied(linked) or has_late_receipt):
        raise Conflict(f"Run {linked.ref.id!r} has succeeded, and has left nothing applied.")


def prepare(transaction: Transaction, root: RunRef, registry: Registry) -> Plan:
    """Ask again once the runs that it names as unsettled have ended."""
    own, by = undo.run_ref(root), f"the undo of run {root.id!r}"
    survey = Survey(transaction.writer, root, registry)
    if unfinished := survey.unfinished():
        for ref, _ in unfinished:
            draft = transaction.fence_off(transaction.existing(run_key(ref)))
            if draft.run.cancelled_at is None and draft.run.end is None:
                draft.record(events.CancelRequested(by=by))
        return Plan(unsettled=unfinished)
    unsettled = []
    for (run, call, arguments), question in survey.questions():
        draft = transaction.lock(run_key(undo.inquiry_ref(run, call, question)))
        if draft.history.head is None:
            draft.record(*undo.inquiry(run, call, arguments, question, own, transaction.system.now()))
        if draft.history.exists and status_of(draft.run) not in ENDED:
            unsettled.append((draft.run.ref, draft.run.start.workflow))
    if unsettled:
        return Plan(unsettled=unsettled)
    items = survey.items()
    reversed_in = {each.run for each in items if not each.why_left}
    drafts = [
        transaction.existing(run_key(ref))
        for ref, run in survey.covered.items()
        if ref in reversed_in or not run.start.once  # a lone effect that stays as it is keeps its id
    ]
    if any(each.run.revision != survey.covered[each.run.ref].revision for each in drafts):
        return Plan(unsettled=[(root, "")])  # one was retried or used before it was locked, so look again
    for draft in drafts:
        if draft.run.undo is None:
            draft.record(events.Undone(run=own, by=by))
    return Plan(items)
