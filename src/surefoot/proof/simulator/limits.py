"""The limits that some seeds put on every function, and the check that they hold, judged from the commits alone."""

import random
from collections.abc import Collection
from typing import Any, NamedTuple

import surefoot
from surefoot.core import events
from surefoot.core.events import Event

_PER = 1.0
_UNLIMITED = ("ticked", "page")
_ATTEMPT_ENDS = (events.Returned, events.Raised, events.GaveUp)
_OWNERSHIP_ENDS = (events.OwnerLost, events.Released, events.Finished, events.Continued)


class Bounds(NamedTuple):
    runs: int  # at once, of those that have no parent
    attempts: int  # at once
    rate: int  # of attempts
    max_unknown: int

    def options(self, app: surefoot.App, is_workflow: bool) -> dict[str, Any]:
        if is_workflow:
            return {"limit": app.limit("runs", concurrency=self.runs)}
        calls = app.limit("calls", concurrency=self.attempts, rate=self.rate, per=_PER, max_unknown=self.max_unknown)
        return {"limit": calls}


def bounds_of(seed: int) -> Bounds | None:
    chance = random.Random(f"limits {seed}")
    return None if seed % 3 else Bounds(*(chance.choice(each) for each in ((1, 2, 9), (1, 2, 9), (2, 5, 50), (1, 3))))


class Usage:
    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._roots: set[str] = set()
        self._runs: set[str] = set()
        self._lone: set[str] = set()  # any receipt ends such a run, and so all its attempts
        self._attempts: set[tuple[str, int, int]] = set()
        self._lenders: set[tuple[str, int]] = set()  # steps whose seats go to the effects that they call
        self._times: list[float] = []

    def excess(self, run: str, event: Event, has_clock_jumped: bool) -> str:
        """Which limit this event shows to be exceeded, if any."""
        bounds = self._bounds
        if isinstance(event, events.Started) and not (event.once or event.parent or event.workflow in _UNLIMITED):
            self._roots.add(run)
        if isinstance(event, events.Started) and event.once:
            self._lone.add(run)
        if isinstance(event, events.Claimed) and run in self._roots:
            self._runs.add(run)
        elif isinstance(event, events.Finished):
            self._runs.discard(run)
        elif isinstance(event, events.CancelRequested):
            self._roots.discard(run)
            self._runs.discard(run)
        if isinstance(event, events.CallEvent) and event.site and event.site.name.endswith("nesting"):
            self._lenders.add((run, event.call))
        if isinstance(event, events.Intent | events.Began) and (run, event.call) not in self._lenders:
            self._attempts.add((run, event.call, event.attempt))
        elif isinstance(event, _OWNERSHIP_ENDS) or (isinstance(event, events.Returned) and run in self._lone):
            self._attempts = {each for each in self._attempts if each[0] != run}
        elif isinstance(event, _ATTEMPT_ENDS):
            self._attempts.discard((run, event.call, event.attempt))
        elif isinstance(event, events.Admitted) and event.call and not has_clock_jumped:
            self._times = [*(each for each in self._times if each + _PER > event.at), event.at]
        counts: dict[str, Collection[Any]] = {"runs": self._runs, "attempts": self._attempts, "rate": self._times}
        return next((f"{name}: {sorted(now)}" for name, now in counts.items() if len(now) > getattr(bounds, name)), "")
