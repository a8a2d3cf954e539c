"""Carries out the rules for budgets and repeats inside a transaction, across all the runs that they concern."""

import contextlib
import sys
from collections.abc import Iterable

from msgspec import Raw

from surefoot.core import budgets, codec, events, holds, moves, repeats
from surefoot.core.errors import Blocked, NewerRelease, NotFound
from surefoot.core.events import Amounts, Event
from surefoot.core.messages import Append
from surefoot.engine.history import run_key
from surefoot.engine.transaction import Draft, Transaction


def admit(transaction: Transaction, own: Draft, write: Append) -> bool:
    """Whether the run's next call may start. If not, the run now says why."""
    run = own.run
    if holds.is_held(run) or not moves.may_start(run):
        return False
    if repeats.cycle(run):
        _ask(own, repeats.APPROVAL, repeats.details(run))
        return False
    declarers = [own] if run.start.budget else []
    for ref in reversed(run.start.budgets):
        try:
            declarers.append(transaction.existing(run_key(ref)))
        except (Blocked, NewerRelease, NotFound) as error:
            if not (isinstance(error, NotFound) and error.pruned):
                reason = f"its budget is kept by run {ref.id!r}, which cannot be read: {error}"
                own.record(events.Blocked(reason=reason))
                return False
    for declarer in declarers:
        if budgets.is_used_up(declarer.run):
            _hold(transaction, own, declarer)
            return False
    if write.job:  # it asks the call's limits, which may have it wait
        own.record(*write.job(transaction, own))
    has_begun = not write.job or (write.call in run.calls and len(run.calls[write.call].attempts) == write.admits)
    for declarer in declarers if write.is_counted and has_begun else ():
        _charge(declarer, {budgets.CALLS: 1})
    return True


def _ask(draft: Draft, name: str, details: object) -> None:
    draft.record(events.Held(name=name, details=Raw(codec.encode(details, "an approval's details", sys.maxsize))))


def _hold(transaction: Transaction, own: Draft, declarer: Draft) -> None:
    if declarer.run.cancelled_at is not None:  # nobody can be asked any more
        return transaction.cancel(own, declarer.run.cancelled_by)
    if not any(map(holds.is_budget, declarer.run.usage.requests)):
        _ask(declarer, budgets.APPROVAL, budgets.details(declarer.run))
    if declarer is not own:
        declarer.record(events.Holding(run=own.run.ref))
        own.record(events.HeldBy(run=declarer.run.ref))


def charge_ancestors(transaction: Transaction, own: Draft, written: Iterable[Event]) -> None:
    """It never fails, since a receipt may share the commit."""
    for event in written:
        for ref in reversed(own.run.start.budgets) if type(event) is events.Spent else ():
            with contextlib.suppress(Blocked, NewerRelease, NotFound):
                _charge(transaction.existing(run_key(ref)), event.amounts)  # type: ignore[attr-defined]


def _charge(declarer: Draft, amounts: Amounts) -> None:
    if share := budgets.share(declarer.run, amounts):
        declarer.record(events.Charged(amounts=share))


def answer(transaction: Transaction, draft: Draft, answered: events.Answered) -> None:
    """Yes lets the held runs go on. No cancels them, with the run that asked and its children."""
    held = draft.run.usage.holding if answered.name == budgets.APPROVAL else ()
    draft.record(answered)
    if not answered.is_yes:
        transaction.cancel_tree(transaction.fence_off(draft), answered.by, also=held)
    for ref in held if answered.is_yes else ():
        with contextlib.suppress(Blocked, NewerRelease, NotFound):
            other = transaction.existing(run_key(ref))
            if other.run.usage.held_by == draft.run.ref:
                other.record(events.HeldBy())
