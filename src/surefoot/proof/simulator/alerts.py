"""In some seeds the program gains a handler for every kind of alert. This is what it must hear, and what it may."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from surefoot.core import codec, events
from surefoot.core.events import Event
from surefoot.core.listing import Summary

HANDLER = "page"
KINDS = ("unknown", "stalled", "blocked", "failed", "waiting")

Trouble = tuple[str, str, int | None]  # the kind, the run, and the call where that tells troubles apart
Stored = tuple[str, Event, float]  # in which run, and when by its writer's clock

_OWN_EFFECT = re.compile(r"\w+ \(call (\d+)\) may or may not")
_ENDS_A_WAIT = (events.Detached, events.CancelRequested, events.Finished, events.Continued)


def is_on(seed: int) -> bool:
    return seed % 5 == 2


class Alerts:
    """Judged from the commits alone: their events, and the statuses that they list."""

    def __init__(self) -> None:
        self.registered_at = math.inf  # by the wall clock
        self.heard: Counter[Trouble] = Counter()
        self._least: Counter[Trouble] = Counter()
        self._most: Counter[Trouble] = Counter()
        self._statuses: dict[str, str] = {}
        self._handlers: set[str] = set()
        self._old: set[str] = set()  # runs with an event from before the handler, by order or by the clock
        self._cancelled: set[str] = set()
        self._effects: defaultdict[str, set[int]] = defaultdict(set)

    def committed(self, stored: Sequence[Stored], listed: Sequence[tuple[str, Summary]], now: float | None) -> None:
        """`now` is given if the handler is registered once this commit has landed."""
        was_registered = self.registered_at < math.inf
        if now is not None and not was_registered:
            self.registered_at = now
        for run, event, time in stored:
            self._follow(run, event, is_old=not was_registered or time < self.registered_at)
        for trouble, is_certain in [*self._in_events(stored), *self._in_listings(listed)]:
            kind, run, _ = trouble
            if run not in self._handlers and self.registered_at < math.inf:
                for count in (self._most, self._least) if is_certain and was_registered else (self._most,):
                    count[trouble] = 1 if kind in ("unknown", "stalled") else count[trouble] + 1

    def _follow(self, run: str, event: Event, is_old: bool) -> None:
        if is_old:
            self._old.add(run)
        if isinstance(event, events.Started) and event.workflow == HANDLER:
            self._handlers.add(run)
            update = codec.decode(event.arguments)["update"]
            call = None if update["kind"] in ("blocked", "failed") else update.get("call")
            self.heard[update["kind"], update["run_id"], call] += 1
        elif isinstance(event, events.Started) and event.parent and event.parent.id in self._handlers:
            self._handlers.add(run)  # the undo of a handler's run is the handler's own
        elif isinstance(event, events.Intent):
            self._effects[run].add(event.call)
        elif isinstance(event, events.CancelRequested):
            self._cancelled.add(run)

    def _in_events(self, stored: Sequence[Stored]) -> Iterator[tuple[Trouble, bool]]:
        over = self._cancelled | {run for run, event, _ in stored if isinstance(event, _ENDS_A_WAIT)}
        for run, event, time in stored:
            if isinstance(event, events.Stalled):
                yield ("stalled", run, event.call), True
            elif isinstance(event, events.Held):
                yield ("waiting", run, None), run not in over
            elif isinstance(event, events.Waiting) and len(event.details):  # a sleep has none
                is_open = run not in over and (event.until or math.inf) > time
                yield ("waiting", run, event.call), is_open and event.approval  # a signal may have come early

    def _in_listings(self, listed: Sequence[tuple[str, Summary]]) -> Iterator[tuple[Trouble, bool]]:
        for run, summary in listed:
            before, self._statuses[run] = self._statuses.get(run), summary.status
            if summary.status in ("blocked", "failed") and summary.status != before:
                yield (summary.status, run, None), True
            elif summary.status == "unknown" and (own := _OWN_EFFECT.match(summary.reason)):
                # An owner that has parked the run for one effect may yet settle another.
                is_left = (summary.owner is None or before != "unknown") and run not in self._old
                for call in self._effects[run]:  # a listing names only the first
                    yield ("unknown", run, call), is_left and call == int(own[1])

    def faults(self) -> Iterator[str]:
        for trouble in sorted({*self._least, *self.heard}, key=str):
            least, heard, most = self._least[trouble], self.heard[trouble], self._most[trouble]
            if not least <= heard <= most:
                yield f"{trouble} started {heard} handlers, and should have started from {least} to {most}"
