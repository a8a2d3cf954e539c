"""Limits within one transaction: records what `admission` decides, and keeps the store's rows in step with the runs.

Whoever changes a row holds the store's one lock on limits. Its holder never waits for a run that it wants to wake,
since that run's owner may be waiting for the lock: the bucket is flagged instead, and the next sweep tries again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeGuard

from msgspec import structs

from surefoot.core import admission, deadlock, events, permits
from surefoot.core.admission import Asker, Invitation
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, NewerRelease, NotFound
from surefoot.core.events import Event, RunRef, Use
from surefoot.core.limits import storable_text
from surefoot.core.permits import INVITED, WAITING, WHOLE_RUN, Row
from surefoot.core.run import Permit, Run
from surefoot.engine.history import run_key
from surefoot.store.contract import Writer
from surefoot.store.limit_tables import LimitTables

Decision = events.Queued | events.Invited | events.Admitted
_UNREADABLE = (Blocked, NewerRelease, NotFound)


class LockedRun(Protocol):
    news: list[Event]
    permits_before: Mapping[int, Permit]

    @property
    def run(self) -> Run: ...
    def record(self, *new: Event) -> None: ...


class Limiter:
    def __init__(
        self,
        writer: Writer,
        clock: Callable[[], float],
        lock: Callable[[Key], LockedRun],
        peek: Callable[[Key], Run],
        declared: Mapping[str, Use],
    ) -> None:
        """`declared` holds the numbers that this process has stored already."""
        self.declares: dict[str, Use] = {}
        self._writer = writer
        self._clock = clock
        self._lock = lock
        self._peek = peek
        self._declared = declared
        self._stored: dict[RunRef, Mapping[int, Permit]] = {}
        self._changed: dict[str, Row] = {}  # a row of each bucket that may have room now

    @functools.cached_property
    def tables(self) -> LimitTables:
        return self._writer.lock_limits()

    @functools.cached_property
    def _numbers(self) -> dict[str, Use]:
        return self.tables.numbers()

    def declare(self, limits: Iterable[Use]) -> None:
        """A process stores a limit's numbers when it first uses it, and from then on goes by the store's, as all do."""
        for limit in (structs.replace(each, key=None) for each in limits):
            if self._declared.get(limit.name) != limit:
                self.declares[limit.name] = limit
                self._set_numbers(limit)

    def _set_numbers(self, limit: Use) -> None:
        if self._numbers.get(limit.name) != limit:
            self._numbers[limit.name] = limit
            self.tables.set_numbers(limit)

    # Asking

    def ask(self, asker: Asker, uses: Sequence[Use], may_start: bool = True) -> Decision:
        for use in uses:
            if use.name not in self._numbers:  # the run was imported
                self._set_numbers(structs.replace(use, key=None))
        current = tuple(structs.replace(self._numbers[use.name], key=use.key) for use in uses)
        self.tables.expect(need.bucket for need in permits.needs(current, asker.ref.tenant))
        now = self._writer.now()
        decision = admission.ask(asker, current, self.tables, now, self._clock() - now, may_start=may_start)
        if isinstance(decision, events.Admitted):
            for bucket, kind, use in permits.needs(current, asker.ref.tenant):
                if kind == "rate":
                    self.tables.count_admission(bucket, now, use.per)
        return decision

    def admit_run(self, draft: LockedRun, uses: Sequence[Use], may_start: bool = True) -> bool:
        """Whether the run has its permit. Otherwise it now waits for it."""
        permit = draft.run.permits.get(WHOLE_RUN)
        if permit is None or permit.wait is not None:
            draft.record(self._ask_for(draft, WHOLE_RUN, 0, draft.run.start.holders, uses, False, may_start))
            self._sync(draft)
        return permits.wait_of(draft.run, WHOLE_RUN) is None

    def admit_attempt(
        self, draft: LockedRun, start: events.Intent | events.Began, uses: Sequence[Use], is_exempt: bool
    ) -> None:
        """Record the start of an attempt, or else that its call waits."""
        self.declare(uses)
        call = draft.run.calls.get(start.call)
        is_exempt = is_exempt or isinstance(start, events.Began) or (call is not None and call.is_unknown)
        lineage = permits.lineage(draft.run, None)
        decision = self._ask_for(draft, start.call, start.attempt, lineage, uses, is_exempt, True)
        if isinstance(decision, events.Admitted):
            draft.record(start)
        elif call is None:
            draft.record(events.Postponed(start.call, start.site))
        draft.record(decision)
        self._sync(draft)
        if _is_seated_again(decision):
            self._invite_nested()

    def _ask_for(
        self,
        draft: LockedRun,
        call: int,
        attempt: int,
        lineage: Sequence[str],
        uses: Sequence[Use],
        is_exempt: bool,
        may_start: bool,
    ) -> Decision:
        self._sync(draft)
        run = draft.run
        asker = Asker(run.ref, call, attempt, run.permits.get(call), lineage, is_exempt, str(run.revision))
        return self.ask(asker, uses, may_start)

    # Keeping the rows

    def replace(self, old: Sequence[Row], new: Sequence[Row]) -> None:
        if gone := [row for row in old if row not in new]:
            self.tables.remove(gone)
        if added := [row for row in new if row not in old]:
            self.tables.add(added)
        self._changed |= {row.bucket: row for row in (*gone, *added)}

    def _sync(self, draft: LockedRun) -> None:
        run = draft.run
        before, self._stored[run.ref] = self._stored.get(run.ref, draft.permits_before), run.permits.copy()
        for call in [call for call in {**before, **run.permits} if before.get(call) is not run.permits.get(call)]:
            old, new = (
                permits.rows(run.ref, call, each.get(call), run.start.holders) for each in (before, run.permits)
            )
            self.replace(old, new)

    def settle(self, drafts: Sequence[LockedRun]) -> None:
        """At the end of the transaction: queue what was retried, pass on what was given back, and break deadlocks."""
        for draft in drafts:
            if draft.run.uses and WHOLE_RUN not in draft.run.permits and permits.may_queue(draft.run):
                self.admit_run(draft, draft.run.uses, may_start=False)
            self._sync(draft)
        self._invite_waiters()
        for draft in drafts:
            for ref, call in _new_waits(draft):
                self._block_one(self.cycle_from(ref, call))

    def _invite_waiters(self) -> None:
        while self._changed:
            self.tables.expect(reversed(self._changed))
            bucket, changed = self._changed.popitem()
            if (numbers := self._numbers.get(changed.name)) is None:
                continue  # storing them flags the bucket
            now, is_whole = self._writer.now(), True
            invitations = list(admission.invitations(bucket, changed.kind, numbers, self.tables, now))
            for invitation in invitations:
                if invitation.waiter.run and not self._writer.try_lock(_key(invitation.waiter)):
                    self.tables.flag(bucket)
                    self._changed.pop(bucket, None)
                    break
                is_whole &= self._invite(invitation, self._clock() - now)
            if is_whole and len(invitations) < admission.MOST_INVITED:
                self._changed.pop(bucket, None)  # the invitations themselves made no room

    def _invite_nested(self) -> None:
        """Those that have a new lender ask again, and so borrow its seat or queue for that."""
        for row in self.tables.nested_waiters():
            if row.run and row.kind == "concurrency" and permits.has_new_lender(row, self.look(row.bucket, 1)):
                if self._writer.try_lock(_key(row)):
                    self._invite(Invitation(row), 0.0)
                else:
                    self.tables.flag(row.bucket)

    def _invite(self, invitation: Invitation, skew: float) -> bool:
        """False if the waiter's row was removed instead, as nothing stands behind it that could be woken."""
        waiter, at, lender = invitation
        if not waiter.run:
            rows = self.tables.rows_of(RunRef(waiter.tenant, ""), waiter.call)
            token, depth = (lender.token, lender.depth + 1) if lender else (waiter.holder, 0)
            seated = waiter._replace(state=INVITED, token=token, depth=depth, lender="", callers="")
            lapses = max(at, self._writer.now()) + permits.INVITATION_SECONDS
            self.replace(rows, [(seated if row.state == WAITING else row)._replace(expires=lapses) for row in rows])
            return True
        with contextlib.suppress(*_UNREADABLE):
            draft = self._lock(_key(waiter))
            permit = draft.run.permits.get(waiter.call)
            if permit is not None and permit.wait is not None and permit.wait.invited is None:
                draft.record(admission.invited(invitation, permit, skew, str(draft.run.revision)))
                self._sync(draft)
                return True
        self.replace([waiter], [])
        return False

    def revisit(self, row: Row) -> None:
        """For a flagged bucket."""
        if row.bucket not in self._changed:
            self.tables.unflag(row.bucket)
            self._changed[row.bucket] = row
            if row.kind == "concurrency":
                self._invite_nested()

    # Deadlocks

    def cycle_from(self, ref: RunRef, call: int) -> deadlock.Cycle:
        return deadlock.Search(self).cycle_from(ref, call)

    def _block_one(self, cycle: deadlock.Cycle) -> None:
        for waiter, _ in cycle:
            if waiter.run and self._writer.try_lock(_key(waiter)):
                draft = self._lock(_key(waiter))
                draft.record(events.Blocked(reason=storable_text(deadlock.describe(cycle, waiter.tenant), 2000)))
                self._sync(draft)
                return self._invite_waiters()

    def look(self, bucket: str, waiters: int) -> list[Row]:
        return self.tables.look(bucket, waiters)

    def rows_of(self, ref: RunRef, call: int | None) -> list[Row]:
        return self.tables.rows_of(ref, call)

    def nested_waiters(self) -> list[Row]:
        return self.tables.nested_waiters()

    def children(self, ref: RunRef) -> Iterable[RunRef]:
        with contextlib.suppress(*_UNREADABLE):
            return [call.child for call in self._peek(run_key(ref)).children.values() if call.child]
        return []

    def seats(self, limit: str) -> int | None:
        return self._numbers[limit].concurrency if limit in self._numbers else None


def _key(row: Row) -> Key:
    return Key(row.tenant, "run", row.run)


def _is_seated_again(event: Event) -> TypeGuard[events.Admitted]:
    return type(event) is events.Admitted and bool(event.seats) and event.attempt > 1


def _new_waits(draft: LockedRun) -> list[tuple[RunRef, int]]:
    """Those that could close a cycle: the waiter keeps a seat, or its run holds one or descends from a holder."""
    run, own = draft.run, draft.run.permits.get(WHOLE_RUN)
    is_inside = bool(run.start.holders or (own and own.seats))
    queued = [each for each in draft.news if type(each) is events.Queued and permits.wait_of(run, each.call)]
    one_a_queue = {(each.uses, each.on): each.call for each in queued if is_inside or each.seats}
    called = [each.call for each in draft.news if type(each) is events.Called and each.call in run.children]
    if any(type(each) is events.Admitted and each.call == WHOLE_RUN for each in draft.news):  # again, after a retry
        called = list(run.children)
    children = [run.children[call].child for call in called if is_inside]
    calls = [*one_a_queue.values(), *(each.call for each in draft.news if _is_seated_again(each))]
    return [*((run.ref, call) for call in calls), *((child, WHOLE_RUN) for child in children if child)]
