"""Rewinds a run: checks that it and the children it would drop may be, and gathers their receipts."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.core import commands, events, rewind, undo
from surefoot.core.errors import Conflict
from surefoot.core.events import Receipt, RunRef
from surefoot.core.run import Call, Run
from surefoot.core.status import ENDED, Status, status_of
from surefoot.engine import family, holds, stale_results
from surefoot.engine.family import Act, Link, Member
from surefoot.engine.history import run_key
from surefoot.engine.transaction import Draft, Transaction
from surefoot.store.contract import Reader


class Rewinding(NamedTuple):
    event: events.Rewound
    dropped: list[Call]
    failed: list[RunRef]  # descendants that the same call would retry


def plan(reader: Reader, run: Run, number: int, by: str) -> Rewinding:
    """Raises if the rewind is refused."""
    target = commands.call_to_rewind(run, number)
    _, dropped, nested = rewind.cut(run, target)
    receipts = [rewind.receipt(run, c, c.number, run.arguments_of(c)) for c in dropped if _has_receipt(c)]
    links = [Link(child, False) for child in rewind.children(dropped)]
    failed, undone = [], []
    for link in [*links, *(Link(ref, True) for ref in nested)]:
        for found in family.walk(reader, [link]):
            if isinstance(found, Act):
                receipts += _receipts(reader, found, link.child)
                continue
            _check_ended(reader, run, found)
            if found.gap:
                receipts.append(Receipt(rewind.ANY_EFFECT, found.ref, 0, link.child))
            if found.run is None:
                continue
            if found.run.undo is None and status_of(found.run) is Status.FAILED:
                failed.append(found.ref)
            elif found.run.undo is not None and found.ref == link.child:
                undone.append(found.ref)
    event = events.Rewound(call=number, name=target.site.name, by=by, receipts=receipts, undone=undone)
    stale_results.check_going_on(reader, run, event)
    return Rewinding(event, dropped, failed)


def _has_receipt(call: Call) -> bool:
    return call.receipt is not None if call.intent else rewind.is_write(call)


def _receipts(reader: Reader, act: Act, via: RunRef) -> Iterator[Receipt]:
    run, call, arguments = act
    commands.refuse_if_in_doubt(run, call)
    if _has_receipt(call) and not (call.intent and run.undo and is_reversed(reader, run.ref, call.intent.key)):
        yield rewind.receipt(run, call, via, arguments)


def is_reversed(reader: Reader, holder: RunRef, key: str) -> bool:
    return _listed_status(reader, undo.reversal_ref(holder, key)) == Status.SUCCEEDED


def _listed_status(reader: Reader, ref: RunRef) -> str | None:
    head = reader.heads([run_key(ref)]).get(run_key(ref))
    return head.summary.status if head and head.summary and not head.deleted else None


def _check_ended(reader: Reader, run: Run, member: Member) -> None:
    """A dropped descendant must have ended, and so must its undo. One that cannot be read goes by the parent."""
    ref = member.ref
    if member.run is None:
        status: str | None = "unfinished" if any(each.child == ref for each in run.children.values()) else None
    elif member.run.undo is not None and status_of(member.run) in ENDED:
        ref, status = member.run.undo, _listed_status(reader, member.run.undo)
    else:
        status = status_of(member.run)
    if status is not None and status not in ENDED:
        raise Conflict(
            f"Rewinding run {run.ref.id!r} would drop its child run {ref.id!r}, which is {status}. "
            f"Let that end, rewind it instead, or cancel it: {commands.command('cancel', ref)}"
        )


def refuse_if_dropped(load: stale_results.Load, run: Run) -> None:
    """Refuse to retry or rewind a child that an ancestor's rewind dropped, since both might then send its effects."""
    for below, caller in itertools.pairwise([run, *stale_results.lineage(load, undo.creator(run))]):
        may_go_on = status_of(caller) not in (Status.SUCCEEDED, Status.CANCELLED) and caller.undo is None
        if may_go_on and rewind.has_dropped(caller, below.ref):
            other = stale_results.name(caller.ref, run)
            raise Conflict(
                f"Run {run.ref.id!r} was dropped by a rewind of {other}, which may now do the same work in another "
                f"way. It is tried again if {other} calls it again. Or let that succeed, or cancel it, first."
            )


def carry_out(transaction: Transaction, draft: Draft, call: int, by: str) -> None:
    run = transaction.fence_off(draft).run
    event, _, failed = plan(transaction.writer, run, call, by)
    refuse_if_dropped(transaction.locked_run, run)
    held = run.usage.holding
    draft.record(event)
    holds.release(transaction, run.ref, held)  # the descendants that waited on its approvals ask again
    if rewind.has_unclaimed_effects(run):
        for ref in dict.fromkeys(failed):
            transaction.existing(run_key(ref)).record(events.Dropped(run=run.ref))
