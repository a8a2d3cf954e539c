"""When a schedule ticks, and what becomes of each tick.

A schedule's record is a stream. Each entry says what happened to a tick, and also where the schedule then stands, so
the last entry is all that a worker needs. It commits together with the run that it starts, which makes one run a tick.
"""

import itertools
import math
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from surefoot.core.errors import Invalid
from surefoot.core.limits import Duration, seconds, shorten

STREAM_PREFIX = "surefoot.schedule/"
MOST_QUEUED = 100
LEAST_CATCH_UP = 5.0  # no worker is there at the very instant
_MOST_MISSED = 1000  # in one entry, since counting them holds the store's lock
_CLOCK_SLACK = 60.0  # a record that is ahead by less is not reported
_OVERLAPS = ("skip", "queue", "allow")
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}

Outcome = Literal["registered", "started", "queued", "skipped", "missed"]


class Schedule(Struct, frozen=True):
    cron: str
    zone: str
    overlap: str
    catch_up: float

    def local(self, time: float) -> datetime:
        return datetime.fromtimestamp(time, _zone(self.zone))

    def ticks(self, after: float) -> Iterator[float]:
        """Around a change of clocks cronsim may give a time twice, or one that is past."""
        from cronsim import CronSim

        for tick in CronSim(self.cron, self.local(after)):
            if tick.timestamp() > after:
                yield (after := tick.timestamp())


class Declared(NamedTuple):
    """A schedule in the program."""

    schedule: Schedule
    tenant: str
    stream: str


class Entry(Struct, frozen=True, omit_defaults=True):
    workflow: str
    schedule: Schedule
    through: float  # every tick up to this time is on record
    queue: tuple[float, ...] = ()
    run: str = ""  # the latest that it started
    # What happened
    outcome: Outcome = "registered"
    tick: str = ""
    last_tick: str = ""  # if several were missed
    ticks: int = 1
    reason: str = ""

    @property
    def next_tick(self) -> float | None:
        return next(self.schedule.ticks(self.through), None)

    def warning(self, now: float) -> str:
        """If the clock was once ahead. Taking those ticks again would be a guess, since it may be behind now."""
        if self.through - now <= _CLOCK_SLACK or next(self.schedule.ticks(now), math.inf) > self.through:
            return ""
        return (
            f"Its ticks up to {self.schedule.local(self.through):%Y-%m-%d %H:%M} are on record already, and will not "
            f"fire. If the clock is right now, start it afresh: app.stream({STREAM_PREFIX + self.workflow!r}).delete()."
        )


def checked(cron: str, zone: str, overlap: str, catch_up: Duration) -> Schedule:
    from cronsim import CronSimError

    example = 'Give minute, hour, day, month and weekday, as in @app.schedule("0 2 * * *").'
    if not isinstance(cron, str):
        raise Invalid(f"The cron line must be a string, but it is {shorten(repr(cron))}. {example}")
    try:
        _zone(zone)
    except (KeyError, ValueError, TypeError, OSError):
        fault = "There is no time zone" if isinstance(zone, str) else "zone must be a string, but it is"
        raise Invalid(f"{fault} {shorten(repr(zone))}. Use a name such as 'Europe/Berlin'.") from None
    if overlap not in _OVERLAPS:
        raise Invalid(f"overlap must be one of {', '.join(map(repr, _OVERLAPS))}, but it is {overlap!r}.")
    line = " ".join(cron.split())
    schedule = Schedule(_SHORTHANDS.get(line, line), zone, overlap, seconds(catch_up, "catch_up", zero=True))
    try:
        next(schedule.ticks(1_700_000_000.0))
    except (CronSimError, ValueError, StopIteration) as error:
        raise Invalid(
            f"The cron line {shorten(cron)!r} is wrong: {str(error) or 'it never fires'}. {example}"
        ) from None
    return schedule


def _zone(name: str) -> tzinfo:
    from zoneinfo import ZoneInfo

    return ZoneInfo(name)


def registration(last: Entry | None, workflow: str, schedule: Schedule, now: float) -> Entry:
    """Nothing fires for a time before it."""
    if last is None:
        return Entry(workflow, schedule, now)
    return Entry(workflow, schedule, max(now, last.through), last.queue, last.run)


def decide(last: Entry, now: float, is_busy: bool) -> tuple[Entry, float] | None:
    """The next entry and its tick, if one is due. `is_busy` says that the schedule's latest run is unfinished."""
    schedule = last.schedule
    if last.queue and not is_busy:
        return _entry(last, "started", last.queue[0], queue=last.queue[1:])
    tick, too_late = last.next_tick, now - max(schedule.catch_up, LEAST_CATCH_UP)
    if tick is None or tick > now:
        return None
    if tick < too_late:
        ticks = itertools.islice(schedule.ticks(last.through), _MOST_MISSED)
        missed = list(itertools.takewhile(lambda each: each < too_late, ticks))
        span = {"ticks": len(missed), "last_tick": schedule.local(missed[-1]).isoformat()}
        return _entry(last, "missed", tick, through=missed[-1], reason="no worker came in time", **span)
    if schedule.overlap == "allow" or not is_busy:
        return _entry(last, "started", tick, through=tick)
    if schedule.overlap == "queue" and len(last.queue) < MOST_QUEUED:
        return _entry(last, "queued", tick, through=tick, queue=(*last.queue, tick))
    full = f", and {MOST_QUEUED} ticks are queued" if schedule.overlap == "queue" else ""
    return _entry(last, "skipped", tick, through=tick, reason=f"run {last.run!r} is unfinished{full}")


def _entry(last: Entry, outcome: Outcome, tick: float, **changes: object) -> tuple[Entry, float]:
    run = (
        f"{last.workflow}@{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}" if outcome == "started" else last.run
    )
    at = last.schedule.local(tick).isoformat()
    return structs.replace(
        Entry(last.workflow, last.schedule, last.through, last.queue, run, outcome, at), **changes
    ), tick
