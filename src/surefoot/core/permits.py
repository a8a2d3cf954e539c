"""Where a run and its calls stand with their limits, by the run's own events.

A run, or an attempt, needs room in each of its limits' buckets. It is `Queued` at the first that has none, `Invited`
when that one has, and `Admitted` once all have. Giving a permit back takes no event: it ends with whatever held it, so
no kill or cancel can lose one. `rows` gives the same facts in the form that other runs are judged by.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import structs

from surefoot.core import events, holds
from surefoot.core.chain import checksum
from surefoot.core.events import RunRef, Use
from surefoot.core.run import Call, Permit, Run, Wait

WHOLE_RUN = 0  # in place of a call's number
_WHOLE_RUN_ENDING = f":{WHOLE_RUN}"  # of a holder's id
WAITING, INVITED, HELD = 0, 1, 2
FOR_A_LIMIT = "for the limit "
HEAD_START = 0.4  # a run is woken this long before its rate lets it go, so that waking it wastes none of the rate
INVITATION_SECONDS = 2.0  # after which the room is offered to the next as well
_LATE_SECONDS = 0.5  # likewise for one that named a time, and so gave notice
_MOST_HOLDERS = 32

Kind = Literal["concurrency", "max_unknown", "rate"]
_KINDS: tuple[Kind, ...] = ("concurrency", "max_unknown", "rate")


class Need(NamedTuple):
    bucket: str  # one bound of one limit, for one key
    kind: Kind
    use: Use


class Row(NamedTuple):
    """One place in a bucket. A call outside any run has the run "", and a random number."""

    tenant: str
    run: str
    call: int
    bucket: str
    name: str
    kind: str
    state: int
    position: int = 0
    expires: float | None = None  # from then on, a sweep looks at it
    token: str = ""  # those of its seat
    depth: int = 0
    lender: str = ""  # the token of a seat that it could borrow, and then those around it who held one
    callers: str = ""  # the holders whose bodies are waiting for it

    @property
    def holder(self) -> str:
        return holder_id(self.tenant, self.run, self.call)

    @property
    def is_reserved(self) -> bool:
        """An invitation that does not lapse."""
        return self.state == INVITED and self.expires is None


def nearest_holder(rows: Sequence[Row], lineage: Sequence[str]) -> Row | None:
    held = {row.holder: row for row in rows if row.state == HELD} if lineage else {}
    return next((held[each] for each in reversed(lineage) if each in held), None)


def has_new_lender(waiter: Row, rows: Sequence[Row]) -> bool:
    """Whether a body that called the waiter has a seat that it did not have when the waiter queued.

    That happens when a step is tried again, and an earlier attempt left a run behind in the queue.
    """
    lender = nearest_holder(rows, _bodies(waiter.callers.split()))
    return lender is not None and not {lender.token, lender.holder} <= set(waiter.lender.split())


def holder_id(tenant: str, run: str, call: int) -> str:
    return checksum(f"{tenant}\0{run}".encode()).hex()[:20] + f":{call}"


def _is_whole_run(holder: str) -> bool:
    """Whether a `holder_id` names a run, rather than the body of one of its calls."""
    return holder.endswith(_WHOLE_RUN_ENDING)


def _bodies(holders: Sequence[str]) -> list[str]:
    return [each for each in holders if not _is_whole_run(each)]


@functools.lru_cache(1024)
def needs(uses: tuple[Use, ...], tenant: str) -> list[Need]:
    """In the order in which they are met. Seats are kept meanwhile, and one order for all keeps that from deadlocking.

    Keys come first, so that a run which is held up by its own key takes no room from the others. The rate comes last,
    since it must be counted at the moment of starting.
    """

    def bucket(use: Use, kind: str) -> str:
        scope = "" if use.key is None else f"{tenant}\0{use.key}"
        return checksum(f"{use.name}\0{kind}\0{scope}".encode()).hex()

    ordered = sorted(set(uses), key=lambda use: (use.key is None, use.name, use.key))
    return [Need(bucket(use, kind), kind, use) for kind in _KINDS for use in ordered if getattr(use, kind)]


def lineage(run: Run, call: int | None, is_awaited: bool = True) -> list[str]:
    """Who may lend to what this run, or the body of one of its calls, starts. The nearest is last."""
    holders = [each for each in run.start.holders if is_awaited or _is_whole_run(each)]
    if any(use.concurrency for use in run.uses):
        holders.append(holder_id(run.ref.tenant, run.ref.id, WHOLE_RUN))
    is_between_attempts = call in run.calls and call not in run.in_flight  # so it has no permit to show its limits
    if call is not None and is_awaited and (holders or call in run.permits or is_between_attempts):
        holders.append(holder_id(run.ref.tenant, run.ref.id, call))
    return holders[-_MOST_HOLDERS:]


# What the events do


def after(
    permit: Permit | None, event: events.Queued | events.Invited | events.Admitted, time: float, fence: int
) -> Permit:
    is_unknown = permit is not None and permit.is_unknown
    if isinstance(event, events.Admitted):
        return Permit(event.uses, event.attempt, event.seats, None, is_unknown)
    if isinstance(event, events.Queued):
        wait = Wait(event.on, event.position, event.lender, event.why)
        return Permit(event.uses, event.attempt, event.seats, wait, is_unknown)
    assert permit is not None and permit.wait is not None
    lapses = event.at + _LATE_SECONDS if event.at else time + INVITATION_SECONDS
    wait = structs.replace(permit.wait, invited=event.at, lapses=lapses, fence=fence)
    return structs.replace(permit, wait=wait, seats=(*permit.seats, event.seat) if event.seat else permit.seats)


def refresh(run: Run, call: Call | None) -> None:
    """After an event about this call, or about the whole run: drop what is over, and note what is unknown."""
    for number in list(run.permits) if call is None else (WHOLE_RUN, call.number):
        if (permit := run.permits.get(number)) is not None:
            now = _of_call(run, run.calls[number], permit) if number else _of_run(run, permit)
            if now is None:
                del run.permits[number]
            elif now != permit:
                run.permits[number] = now


def _of_run(run: Run, permit: Permit) -> Permit | None:
    if run.end is not None or (permit.wait is not None and not may_queue(run)):
        return None
    is_unknown = bool(run.troubled and run.unknown_calls())
    if run.cancelled_at is not None and run.owner is None and not is_unknown:
        return None
    return structs.replace(permit, is_unknown=is_unknown, is_cancelled=run.cancelled_at is not None)


def _of_call(run: Run, call: Call, permit: Permit) -> Permit | None:
    if permit.wait is not None:
        is_wanted = call.outcome is None and (call.awaited or call.outlives_await) and not call.problem
        is_wanted &= call.is_unknown or not holds.is_held(run)  # it queues again once a person has answered
        is_live = len(call.attempts) < permit.attempt and is_wanted and may_queue(run) and run.released not in _STUCK
    else:
        is_live = 0 < permit.attempt <= len(call.attempts) and call.attempts[permit.attempt - 1].state == "running"
        is_live &= run.end is None  # a late receipt ends a lone effect, and then no lease watches over its resend
    counts_unknown = call.site.kind == "effect" and any(use.max_unknown for use in permit.uses)
    is_unknown = counts_unknown and call.is_unknown
    if is_live and (permit.wait or permit.seats or counts_unknown):
        return structs.replace(permit, is_unknown=is_unknown)
    return Permit(permit.uses, 0, (), None, True) if is_unknown else None


_STUCK = ("parked", "blocked")


def may_queue(run: Run) -> bool:
    return run.end is None and run.cancelled_at is None and run.blocked is None


# Waiting


def wait_of(run: Run, call: int) -> Wait | None:
    permit = run.permits.get(call)
    return None if permit is None else permit.wait


def is_admitted(run: Run) -> bool:
    return WHOLE_RUN in run.permits and wait_of(run, WHOLE_RUN) is None


def is_waiting(run: Run) -> bool:
    return any(permit.wait for permit in run.permits.values())


def due(run: Run) -> float | None:
    """When to wake the run for an invitation. An owner who has come and gone since has dealt with it."""
    waits = (permit.wait for permit in run.permits.values())
    times = [each.invited for each in waits if each and each.invited is not None and each.fence == run.fence]
    return max(min(times) - HEAD_START, 0.0) if times else None


def awaited_need(permit: Permit, tenant: str) -> Need:
    assert permit.wait is not None
    return needs(permit.uses, tenant)[permit.wait.on]


def reason(run: Run, permit: Permit | None = None) -> str:
    """What the run waits for, or one of its calls. Empty if that is no limit."""
    permit = permit or next((each for each in run.permits.values() if each.wait), None)
    if permit is None or permit.wait is None:
        return ""
    return FOR_A_LIMIT + named(awaited_need(permit, run.ref.tenant).use) + permit.wait.why


def named(use: Use) -> str:
    return repr(use.name) + ("" if use.key is None else f" ({use.key!r})")


# As rows


def rows(ref: RunRef, call: int, permit: Permit | None, holders: Sequence[str]) -> list[Row]:
    if permit is None:
        return []
    found, wait = [], permit.wait
    seats = {(seat.name, seat.key): seat for seat in permit.seats}
    for index, (bucket, kind, use) in enumerate(needs(permit.uses, ref.tenant)):
        row = Row(ref.tenant, ref.id, call, bucket, use.name, kind, HELD)
        seat = seats.get((use.name, use.key)) if kind == "concurrency" else None
        row = row._replace(token=seat.token, depth=seat.depth) if seat else row
        if kind == "max_unknown" and permit.is_unknown:
            found.append(row)
        elif wait is None:
            if seat:  # the sweep makes sure that its owner lives, unless a dead owner would leave it held anyway
                found.append(row._replace(expires=0.0 if call or permit.is_cancelled else None))
        elif index == wait.on and wait.invited is None:
            found.append(
                row._replace(state=WAITING, position=wait.position, lender=wait.lender, callers=_callers(holders))
            )
        elif seat or index == wait.on:
            lapses = None if seat and not call else wait.lapses  # nothing may overtake a run
            found.append(row._replace(state=INVITED, position=wait.position if index == wait.on else 0, expires=lapses))
    return found


def _callers(holders: Sequence[str]) -> str:
    bodies = _bodies(holders)
    their_runs = (each.partition(":")[0] + _WHOLE_RUN_ENDING for each in bodies)
    return " ".join(dict.fromkeys([*bodies, *their_runs]))


def all_rows(run: Run, tenant: str | None = None) -> list[Row]:
    """`tenant` is the one that the run is imported into."""
    ref = RunRef(tenant or run.ref.tenant, run.ref.id)
    return [row for call, permit in run.permits.items() for row in rows(ref, call, permit, run.start.holders)]


def are_stored(true: Sequence[Row], stored: Sequence[Row]) -> bool:
    """A sweep removes an invitation that has lapsed, and moves the time at which it looks at a row."""
    lasting = {row._replace(expires=None) for row in true if row.state != INVITED or row.expires is None}
    return lasting <= {row._replace(expires=None) for row in stored} <= {row._replace(expires=None) for row in true}
