"""Carries out the rules for budgets, repeats and unclaimed receipts, across all the runs that they concern."""

import contextlib
import sys
from collections.abc import Iterable

from msgspec import Raw

from surefoot.core import budgets, codec, events, failures, holds, moves, repeats, rewind
from surefoot.core.errors import Blocked, NewerRelease, NotApplied, NotFound
from surefoot.core.events import Amounts, Event, RunRef
from surefoot.core.messages import Append, Ticket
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
    declarers = [own] * bool(run.start.budget) + _above(transaction, own, run.start.budgets, "its budget is")
    for declarer in declarers:
        if budgets.is_used_up(declarer.run):
            _hold(transaction, own, declarer, budgets.APPROVAL, budgets.details(declarer.run))
            return False
    if _may_repeat(transaction, own, write.admitting) or run.blocked:
        return False
    if write.job:  # it asks the call's limits, which may have it wait
        own.record(*write.job(transaction, own))
    has_begun = not write.job or (write.call in run.calls and len(run.calls[write.call].attempts) == write.admits)
    for declarer in declarers if write.admitting.spec.policy is not None and has_begun else ():
        _charge(declarer, {budgets.CALLS: 1})
    return True


def _above(transaction: Transaction, own: Draft, refs: tuple[RunRef, ...], what: str) -> list[Draft]:
    """The nearest first. One that cannot be read blocks the run."""
    found = []
    for ref in reversed(refs):
        try:
            found.append(transaction.existing(run_key(ref)))
        except (Blocked, NewerRelease, NotFound) as error:
            if not (isinstance(error, NotFound) and error.pruned):
                own.record(events.Blocked(reason=f"{what} kept by run {ref.id!r}, which cannot be read: {error}"))
                return []
    return found


def _may_repeat(transaction: Transaction, own: Draft, ticket: Ticket) -> bool:
    """Whether the call is a new effect with the name of an unclaimed receipt. If so, a person is asked."""
    run, site = own.run, ticket.site
    call = run.calls.get(ticket.number)
    if site.kind != "effect" or (call is not None and (call.is_allowed or call.attempts[call.round_start :])):
        return False
    for keeper in [own, *_above(transaction, own, run.start.rewound, "the receipts that it could repeat are")]:
        if rivals := rewind.rivals(keeper.run, site.name):
            arguments = bytes(run.start.arguments if run.start.once else ticket.spec.intent.arguments)
            own.record(*[events.Postponed(ticket.number, site)] * (call is None))
            details = rewind.details(site.name, arguments, run.ref, rivals)
            _hold(transaction, own, keeper, rewind.APPROVAL, details, (run.ref, ticket.number))
            return True
    return False


def _ask(draft: Draft, name: str, details: object, asker: tuple[RunRef, int] | None = None) -> None:
    stored = Raw(codec.encode(details, "an approval's details", sys.maxsize))
    draft.record(events.Held(name=name, details=stored, asker=asker))


def _hold(
    transaction: Transaction,
    own: Draft,
    declarer: Draft,
    name: str,
    details: object,
    asker: tuple[RunRef, int] | None = None,
) -> None:
    if declarer.run.cancelled_at is not None:  # nobody can be asked any more
        return transaction.cancel(own, declarer.run.cancelled_by)
    if holds.request_for(declarer.run, name) is None:
        _ask(declarer, name, details, asker)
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
    """Yes lets the held runs go on. No fails the call that it is about, or else cancels them and the run that asked."""
    held = () if answered.name == repeats.APPROVAL else draft.run.usage.holding
    request = holds.request_for(draft.run, answered.name)
    draft.record(answered)
    if request is not None and request.asker is not None:
        _decide(transaction, *request.asker, answered)
    elif not answered.is_yes:
        return transaction.cancel_tree(transaction.fence_off(draft), answered.by, also=held)
    release(transaction, draft.run.ref, held)


def _decide(transaction: Transaction, ref: RunRef, number: int, answered: events.Answered) -> None:
    with contextlib.suppress(Blocked, NewerRelease, NotFound):
        asker = transaction.existing(run_key(ref))
        call = asker.run.calls.get(number)
        if call is not None and call.outcome is None and not call.attempts[call.round_start :]:
            refusal = NotApplied(f"{call.site.name} was not sent: {answered.by} refused it after a rewind.")
            failed = events.Failed(number, failure=failures.capture(refusal))
            asker.record(events.Allowed(number) if answered.is_yes else failed)


def release(transaction: Transaction, holder: RunRef, held: Iterable[RunRef]) -> None:
    for ref in held:
        with contextlib.suppress(Blocked, NewerRelease, NotFound):
            other = transaction.existing(run_key(ref))
            if other.run.usage.held_by == holder:
                other.record(events.HeldBy())
