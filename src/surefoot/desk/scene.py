"""One run as the desk draws it: timeline, worker inspector and product panel. Real and modelled runs share this."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import msgspec

from surefoot.api.describe import RunView
from surefoot.core import budgets, events, report, timeline, updates
from surefoot.core.chain import Key, Link
from surefoot.core.events import Event
from surefoot.core.listing import Head
from surefoot.core.run import Call, Run
from surefoot.core.status import Pulse, Status, status_of, summarize
from surefoot.core.updates import FeedItem, Update
from surefoot.desk.source import Json

Feed = Sequence[tuple[int, FeedItem]]

CALLS_A_PAGE = 15
_OPEN_CALLS_SHOWN = 50
_EVENTS_TOLD = 200
_LINES_SHOWN = 30
_MARKS_A_CALL = 100
_DECISIONS_SHOWN = 100


class SceneBuilder:
    """Listens to a fold. Only the last events are put into words, since that costs more than folding them."""

    def __init__(self, expected_length: int = 0) -> None:
        self._told_from = expected_length - _EVENTS_TOLD
        self._status: Status | None = None
        self._updates: deque[Update] = deque(maxlen=2 * _EVENTS_TOLD)
        self.transitions: deque[Json] = deque(maxlen=_LINES_SHOWN)
        self.crashes: deque[float] = deque(maxlen=_MARKS_A_CALL)
        self.claimed = 0.0
        self.timeline = timeline.Timeline()

    def on_event(self, run: Run, event: Event, time: float) -> None:
        self.timeline.on_event(run, event, time)
        if type(event) is events.OwnerLost:
            self.crashes.append(event.since)
        elif type(event) is events.Claimed:
            self.claimed = time
        if run.revision >= self._told_from:
            before, self._status = self._status, status_of(run)
            self._updates += updates.from_event(run, event, time, before, self._status)
            self.transitions.append(timeline.entry(run, event, time)._asdict())

    def view_at(self, run: Run, feed: Feed, now: float) -> RunView:
        """The run at a past or modelled moment. The feed stands in for the lease and the pulse of that moment."""
        summary = summarize(run)
        beat = max((item.time for _, item in feed if item.kind == "heartbeat"), default=0.0)
        pulse = msgspec.json.encode([_pulse(call, feed) for call in run.in_flight.values()])
        key, link = Key(run.ref.tenant, "run", run.ref.id), Link(run.revision, b"")
        head = Head(key, "run", 0, link, None, False, summary, now, max(beat, self.claimed), pulse)
        return RunView(head, summary, run, now, now)

    def scene(self, seen: RunView, feed: Feed, policy: str, last_call: int | None = None) -> Json:
        run = seen.run
        if run is None:
            return seen.describe() | {"transitions": list(self.transitions), "now": seen.now}
        shown, paging = _page_of_calls(run, last_call)
        scene = seen._replace(run=msgspec.structs.replace(run, calls=shown)).describe()
        if scene["cancel"]:
            scene["cancel"]["stopped"] = seen.has_stopped
        for call in scene["calls"]:
            for described, attempt in zip(call["attempts"], run.calls[call["call"]].attempts, strict=True):
                described["words"] = timeline.of_attempt(attempt)
        decisions = self.timeline.decisions()
        _add_marks(scene["calls"], feed)
        return scene | {
            "paging": paging,
            "spending": budgets.sentences(run),
            "decisions": [each._asdict() for each in decisions[-_DECISIONS_SHOWN:]],
            "earlier_decisions": len(decisions[:-_DECISIONS_SHOWN]),
            "crashes": list(self.crashes),
            "inspector": _inspector(run, scene),
            "product": self._product(run, feed, policy),
            "transitions": list(self.transitions),
            "latest": run.latest,
            "now": seen.now,
        }

    def _product(self, run: Run, feed: Feed, policy: str) -> Json:
        """Only what `watch(updates=policy)` would have delivered."""
        status = self._status or Status.QUEUED
        spoken = [(cursor, item) for cursor, item in feed if item.kind != "heartbeat"][-_LINES_SHOWN:]
        everything = [*self._updates, *(updates.from_feed(run, cursor, item, status) for cursor, item in spoken)]
        told = sorted((each for each in everything if updates.is_wanted(each, policy)), key=lambda each: each.cursor)
        says = next((each.status for each in reversed(self._updates) if updates.is_wanted(each, policy)), "waiting")
        return {
            "policy": policy,
            "says": says,
            "updates": [report.describe_update(each) for each in told[-_LINES_SHOWN:]],
        }


def _pulse(call: Call, feed: Feed) -> Pulse:
    attempt = call.attempts[-1]
    pulse = Pulse(call.number, attempt.number, call.site.name, attempt.began)  # no deadline: the log tells of stalls
    for _, item in feed:
        if (item.call, item.attempt) == (call.number, attempt.number) and item.kind in ("progress", "emit"):
            pulse.progressed = item.time
            if item.kind == "progress":
                pulse.message, pulse.done, pulse.total = item.message, item.done, item.total
    return pulse


def _page_of_calls(run: Run, last_call: int | None) -> tuple[dict[int, Call], Json]:
    """A window of calls, and with it any open call, wherever that is."""
    numbers = sorted(run.calls)
    end = len(numbers) if last_call is None else min(max(last_call, CALLS_A_PAGE), len(numbers))
    start = max(end - CALLS_A_PAGE, 0)
    still_open = [*run.troubled, *run.in_flight, *run.waits][:_OPEN_CALLS_SHOWN]
    shown = {number: run.calls[number] for number in (*numbers[start:end], *still_open)}
    return shown, {"first": start + 1, "last": end, "total": len(numbers), "size": CALLS_A_PAGE}


def _add_marks(calls: list[Json], feed: Feed) -> None:
    """The latest of each kind, so that a night of heartbeats does not push out the last progress."""
    found: defaultdict[tuple[int, str], deque[FeedItem]] = defaultdict(lambda: deque(maxlen=_MARKS_A_CALL))
    for _, item in feed:
        found[item.call, item.kind].append(item)
    names = ("kind", "time", "attempt", "message", "done", "total")
    for call in calls:
        items = (*found[call["call"], "heartbeat"], *found[call["call"], "progress"])
        call["marks"] = [{name: getattr(item, name) for name in names} for item in items]


def _inspector(run: Run, scene: Json) -> Json:
    def claim(call: Json) -> tuple[Any, ...]:
        return call["state"] == "stalled", call["state"] in ("unknown", "running"), bool(call["attempts"]), call["call"]

    focus: Json = max(scene["calls"], key=claim, default={})
    return {
        "state": scene["status"],
        "call": focus.get("name"),
        "attempt": len(focus.get("attempts", ())) or None,
        "units": report.work_done(run),
        "progress": focus.get("progress"),
        "heartbeat_age": scene["heartbeat_age"],
        "progress_age": focus.get("progress_age"),
    }
