"""Whether a limit has room: the one place that admits a run or an attempt, and that says whom to wake for it.

Only what is held decides whether there is room. Invitations pace the waking, and keep newcomers from jumping the queue.

A seat is one of the `concurrency` places. A holder lends its seat by sharing its token, one level deeper, and only the
deepest may lend it on. Seats are counted by token, so a seat stays taken when its lender ends before the borrower.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

from surefoot.core import events, permits
from surefoot.core.events import RunRef, Seat, Use
from surefoot.core.permits import HELD, WAITING, Need, Row
from surefoot.core.run import Permit

MOST_INVITED = 100  # to one bucket at a time
_MOST_NAMED = 5


class Buckets(Protocol):
    """The store's rows. Times are on the store's clock."""

    def look(self, bucket: str, waiters: int) -> list[Row]:
        """Every row that is held or invited, and the first so many that wait."""

    def last_position(self, bucket: str, tenant: str) -> int: ...
    def first_borrowers(self, bucket: str, tokens: Collection[str]) -> list[Row]:
        """Of the waiters that could borrow one of these seats, the first for each set of lenders."""

    def count_recent(self, bucket: str, now: float) -> int:
        """The admissions that are still in the window of a rate."""

    def leaving(self, bucket: str, now: float, skip: int, most: int) -> list[float]:
        """When those leave it, earliest first."""


class Asker(NamedTuple):
    ref: RunRef
    call: int
    attempt: int
    permit: Permit | None
    lineage: Sequence[str]
    is_exempt: bool  # from `max_unknown`: it is no new effect
    unique: str  # among all that this run or call has asked


def ask(
    asker: Asker, uses: tuple[Use, ...], buckets: Buckets, now: float, skew: float, *, may_start: bool = True
) -> events.Queued | events.Invited | events.Admitted:
    """`skew` turns the store's time into this process's. Unless it `may_start`, the asker only joins the queue."""
    seats: list[Seat] = []
    permit, me = asker.permit, (*_names(asker.ref), asker.call)
    wait = None if permit is None else permit.wait
    waited_at = permits.awaited_need(permit, asker.ref.tenant).bucket if permit and wait else None
    for index, need in enumerate(permits.needs(uses, asker.ref.tenant)):
        if need.kind == "max_unknown" and asker.is_exempt:
            continue
        others = [row for row in buckets.look(need.bucket, 1) if row[:3] != me]
        is_invited = need.bucket == waited_at and wait is not None and wait.invited is not None
        lender, why = None, ""
        if need.kind == "concurrency":
            lender = permits.nearest_holder(others, asker.lineage)
            if may_start and (seat := _seat(asker, need, others, lender)):
                seats.append(seat)
                continue
        elif need.kind == "max_unknown":
            unknown = [row for row in others if row.state == HELD]
            if len(unknown) >= (need.use.max_unknown or 0):
                why = _name_unknown(unknown, asker.ref.tenant)
                seats = seats if asker.call == permits.WHOLE_RUN else []  # the resends that can open it need them
            elif may_start:
                continue
        elif may_start:
            spare = (need.use.rate or 0) - buckets.count_recent(need.bucket, now)
            if spare > 0 and (is_invited or (spare > len(others) and all(row.state != WAITING for row in others))):
                continue
            if is_invited and (opens := buckets.leaving(need.bucket, now, -spare, 1)[0]) < now + permits.HEAD_START:
                return events.Invited(call=asker.call, at=opens + skew)  # it is only early
        position = wait.position if wait and need.bucket == waited_at else _position(buckets, need, asker, others)
        place = {"on": index, "position": position, "lender": _loan_wanted(lender, others, asker.lineage), "why": why}
        return events.Queued(call=asker.call, attempt=asker.attempt, uses=uses, seats=tuple(seats), **place)  # type: ignore[arg-type]
    return events.Admitted(call=asker.call, attempt=asker.attempt, uses=uses, seats=tuple(seats), at=now)


def _names(ref: RunRef) -> tuple[str, str]:
    return ref.tenant, ref.id


def _position(buckets: Buckets, need: Need, asker: Asker, others: list[Row]) -> int:
    """Behind its own tenant's last, but otherwise near the front: so tenants take turns."""
    front = next((row.position for row in others if row.state == WAITING), 0)
    return max(front, buckets.last_position(need.bucket, asker.ref.tenant)) + 1


def _loan_wanted(lender: Row | None, rows: list[Row], lineage: Sequence[str]) -> str:
    """Should the nearest holder end first, the next may lend in its place."""
    if lender is None:
        return ""
    holders = {row.holder for row in rows}
    return " ".join([lender.token, *(each for each in lineage if each in holders)])


def _may_lend(lender: Row, rows: list[Row]) -> bool:
    return not any(row.token == lender.token and row.depth > lender.depth for row in rows)


def _tokens(rows: list[Row]) -> set[str]:
    return {row.token for row in rows if row.state != WAITING}


def _seat(asker: Asker, need: Need, others: list[Row], lender: Row | None) -> Seat | None:
    use, most = need.use, need.use.concurrency or 0
    held = [row for row in others if row.state == HELD]
    for seat in asker.permit.seats if asker.permit else ():
        if (seat.name, seat.key) == (use.name, use.key):  # it was kept for this one, unless the invitation lapsed
            depths = [row.depth for row in held if row.token == seat.token]
            if max(depths) < seat.depth if depths else len(_tokens(held)) < most:
                return seat
    if lender is not None and _may_lend(lender, others):
        return Seat(use.name, use.key, lender.token, lender.depth + 1)
    if len(_tokens(others)) < most and all(row.state != WAITING for row in others):
        return Seat(use.name, use.key, f"{permits.holder_id(*_names(asker.ref), asker.call)}@{asker.unique}", 0)
    return None


def _name_unknown(unknown: list[Row], tenant: str) -> str:
    """Another tenant's runs are only counted."""
    own = [row for row in unknown if row.tenant == tenant][:_MOST_NAMED]
    names = [f"call {row.call} of run {row.run!r}" if row.call else f"run {row.run!r}" for row in own]
    names += [f"{len(unknown) - len(own)} {'more' if own else 'of other tenants'}"] * (len(unknown) > len(own))
    return f", until unknown effects are settled: {', '.join(names)}"


class Invitation(NamedTuple):
    waiter: Row
    at: float = 0.0  # at once
    lender: Row | None = None


def invitations(bucket: str, kind: str, numbers: Use, buckets: Buckets, now: float) -> Iterator[Invitation]:
    """Whom to wake, now that the bucket has changed."""
    rows = buckets.look(bucket, 1)
    taken = [row for row in rows if row.state != WAITING]
    if len(taken) == len(rows):
        return
    most: int | None = getattr(numbers, kind)
    invited = sum(row.state != HELD for row in taken)
    borrowers: set[Row] = set()
    times = [0.0] * (MOST_INVITED - invited)
    if most is not None and kind == "concurrency":
        loans: dict[Row, Row] = {}
        for row in sorted(buckets.first_borrowers(bucket, _tokens(taken)), key=lambda row: row.position):
            if (lender := permits.nearest_holder(taken, row.lender.split())) and _may_lend(lender, taken):
                loans.setdefault(lender, row)
        borrowers = set(loans.values())
        yield from (Invitation(row, lender=lender) for lender, row in loans.items())
        times = [0.0] * min(most - len(_tokens(taken)), MOST_INVITED)
    elif most is not None and kind == "rate":
        spare, wanted = most - buckets.count_recent(bucket, now), min(most, MOST_INVITED)
        later = buckets.leaving(bucket, now, max(-spare, 0), wanted) if spare < wanted else []
        times = ([0.0] * min(spare, wanted) + later)[invited:wanted]
    elif most is not None and len(taken) - invited >= most:
        return
    if times:
        rows = rows if len(times) == 1 and not borrowers else buckets.look(bucket, len(times) + len(borrowers))
        yield from map(Invitation, [row for row in rows if row.state == WAITING and row not in borrowers], times)


def invited(invitation: Invitation, permit: Permit, skew: float, unique: str) -> events.Invited:
    waiter, at, lender = invitation
    _, kind, use = permits.awaited_need(permit, waiter.tenant)
    token, depth = (lender.token, lender.depth + 1) if lender else (f"{waiter.holder}@{unique}", 0)
    seat = Seat(use.name, use.key, token, depth) if kind == "concurrency" else None
    return events.Invited(call=waiter.call, at=at and at + skew, seat=seat)
