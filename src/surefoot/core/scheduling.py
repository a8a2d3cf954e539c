"""Whether a run may be claimed now, and by whom. The same answer serves a first look and the claim's transaction."""

import enum
from typing import NamedTuple

from surefoot.core import commands, events, permits, run_timeout
from surefoot.core.events import Event
from surefoot.core.run import Run
from surefoot.core.status import ENDED, STUCK, Status, status_of, summarize

MAX_CRASHES = 5
MAX_CRASHES_WHILE_WAITING = 50  # a long wait sits through many deploys
_TRIES_APART = 2


class Next(enum.Enum):
    CREATE = enum.auto()
    CLAIM = enum.auto()
    WAIT = enum.auto()  # for its owner, or for a limit
    LEAVE = enum.auto()  # it has ended, or cannot go on yet


class Claimant(NamedTuple):
    has_arguments: bool  # a caller or a parent, and not a worker
    is_resident: bool  # it will stay through the run's waits
    is_calling_again: bool  # a caller that has only just come: a lone effect that did nothing is tried afresh
    has_lookup: bool  # likewise, and a lookup could settle what is parked
    is_woken: bool  # it has the run's workflow in memory, and that has moved


def owner_lost(run: Run, lapsed_for: float, is_dead: bool, now: float) -> events.OwnerLost | None:
    """The event to record if the run's owner is provably dead, or has let its lease lapse."""
    if lapsed_for <= 0 and not is_dead:
        return None
    return events.OwnerLost(since=min(now, max(now - lapsed_for, run.latest)), is_dead=is_dead)


def next_step(run: Run, claimant: Claimant, is_owner_lost: bool, now: float) -> Next:
    status = status_of(run)
    if run.owner is not None:
        if is_owner_lost:
            return Next.CLAIM
        return Next.WAIT if claimant.is_resident and status not in ENDED and status not in STUCK else Next.LEAVE
    if run_timeout.is_over(run, now):  # the claim's transaction cancels it
        return Next.CLAIM
    if _is_fresh_try(run, claimant) or can_advance(run, claimant, now):
        return Next.CLAIM
    return Next.WAIT if claimant.is_resident and permits.wait_of(run, permits.WHOLE_RUN) else Next.LEAVE


def before_claim(run: Run, claimant: Claimant) -> list[Event]:
    """What to record about a run that has no owner, before asking whether it can advance."""
    if _is_fresh_try(run, claimant):
        return [events.Retried(by="a fresh call")]
    if run.crashes >= _crash_limit(run) and not run.blocked:
        return [events.Blocked(reason=f"its process died {run.crashes} times in a row without the run advancing")]
    return []


def can_advance(run: Run, claimant: Claimant, now: float) -> bool:
    if not (claimant.has_arguments or run.start.portable):
        return False
    if run.permits and permits.wait_of(run, permits.WHOLE_RUN):
        return (invited := permits.due(run)) is not None and invited <= now
    status = status_of(run)
    if status is Status.UNKNOWN and not run.blocked:
        is_due = not run.parked or (run.recheck_at is not None and run.recheck_at <= now)
        return bool(run.unknown_calls() and is_due) or claimant.has_lookup
    if status is Status.WAITING:
        due = summarize(run).due
        return claimant.is_resident or claimant.is_woken or (due is not None and due <= now)
    return status is Status.QUEUED


def claim(run: Run, owner: str, has_lookup: bool = False) -> events.Claimed:
    rechecks = run.parked and bool(run.unknown_calls()) and not has_lookup
    return events.Claimed(owner=owner, fence=run.fence + 1, keeps_awaiting=bool(run.awaiting), rechecks=rechecks)


def is_suspect(run: Run) -> bool:
    """Whether it may be what kills its process. Suspects are tried apart, so only the guilty one is blocked."""
    return run.crashes >= _crash_limit(run) - _TRIES_APART


def _crash_limit(run: Run) -> int:
    return MAX_CRASHES_WHILE_WAITING if run.waits or run.children else MAX_CRASHES


def _is_fresh_try(run: Run, claimant: Claimant) -> bool:
    return claimant.is_calling_again and commands.is_retried_by_calling_again(run)
