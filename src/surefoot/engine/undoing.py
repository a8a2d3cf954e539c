"""Plans an undo: stops the undone run's descendants, and says which of their effects to reverse."""

from collections.abc import Callable, Iterator

from surefoot.core import codec, events, undo
from surefoot.core.events import RunRef
from surefoot.core.run import Call, Run
from surefoot.core.status import ENDED, status_of
from surefoot.core.undo import Item, Plan
from surefoot.engine import family
from surefoot.engine.family import Act, Link, Member
from surefoot.engine.history import History, run_key
from surefoot.engine.transaction import Transaction
from surefoot.store.contract import Reader

HasUndo = Callable[[Call], bool]

_SHOWN = 200
_MAYBE = "it may or may not have happened"


class Survey:
    """A run's family as it stands. `covered` holds the runs that it created, and that no other run has used."""

    def __init__(self, reader: Reader, root: RunRef, has_undo: HasUndo) -> None:
        def enters(link: Link) -> bool:  # an effect's own undo answers for what its body did
            return link.inside is None or not has_undo(link.inside)

        self._reader, self._has_undo = reader, has_undo
        self._found = list(family.walk(reader, [Link(root, False)], enters))
        runs = {each.ref: each.run for each in self._found if isinstance(each, Member) and each.run}
        self.covered = dict(runs)
        while outside := [ref for ref, run in self.covered.items() if ref != root and not self._is_only_ours(run)]:
            self.covered = {ref: run for ref, run in self.covered.items() if ref not in outside}

    def _is_only_ours(self, run: Run) -> bool:
        users = [undo.creator(run), *run.users, *(each for each in run.watchers if not undo.is_ours(each))]
        return len(run.users) < undo.MOST_USERS and all(each in self.covered for each in users)

    def unfinished(self) -> list[tuple[RunRef, str]]:
        return [(ref, run.start.workflow) for ref, run in self.covered.items() if status_of(run) not in ENDED]

    def in_doubt(self) -> list[Act]:
        """Effects to reverse that were resolved as failed, which says nothing of what happened."""
        acts = (each for each in self._found if isinstance(each, Act) and each.run.ref in self.covered)
        return [each for each in acts if each.call.is_in_doubt and self._has_undo(each.call)]

    def items(self) -> list[Item]:
        """Latest first."""
        return [item for each in reversed(self._found) for item in self._items(each)]

    def _items(self, found: Member | Act) -> Iterator[Item]:
        if isinstance(found, Member):
            yield from [Item("", found.ref, "", "", found.gap)] * bool(found.gap)
            return
        run, call, arguments = found
        settled = self._as_settled(run, call)
        if call.intent is None or (settled.receipt is None and not settled.is_in_doubt):
            return
        why_left = self._why_left(found) or ("its result could not be stored" if settled.problem else "")
        if settled.receipt is None:
            why_left = f"{why_left}, and {_MAYBE}" if why_left else _MAYBE
        stored = ("", "") if why_left else (bytes(arguments).decode(), bytes(settled.receipt or codec.NULL).decode())
        yield Item(call.site.name, run.ref, call.intent.key, codec.preview(arguments, _SHOWN), why_left, *stored)

    def _why_left(self, act: Act) -> str:
        if act.run.ref not in self.covered:
            return "another run created or used its run"
        return "" if self._has_undo(act.call) else "it has no undo"

    def _as_settled(self, run: Run, call: Call) -> Call:
        if not call.is_in_doubt:
            return call
        key = run_key(undo.inquiry_ref(run, call))
        inquiry = History(key).catch_up(self._reader, self._reader.heads([key]).get(key))
        return inquiry.run.calls[1] if inquiry.exists else call


def prepare(transaction: Transaction, root: RunRef, has_undo: HasUndo) -> Plan:
    """Ask again once the runs that it names as unsettled have ended."""
    own, by = undo.run_ref(root), f"the undo of run {root.id!r}"
    survey = Survey(transaction.writer, root, has_undo)
    if unfinished := survey.unfinished():
        for ref, _ in unfinished:
            draft = transaction.fence_off(transaction.existing(run_key(ref)))
            if draft.run.cancelled_at is None and draft.run.end is None:
                draft.record(events.CancelRequested(by=by))
        return Plan(unsettled=unfinished)
    unsettled = []
    for run, call, arguments in survey.in_doubt():
        draft = transaction.lock(run_key(undo.inquiry_ref(run, call)))
        if draft.history.head is None:
            draft.record(*undo.inquiry(run, call, arguments, own, transaction.system.now()))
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
        draft.record(*[events.Undone(run=own, by=by)] * (draft.run.undo is None))
    return Plan(items)
