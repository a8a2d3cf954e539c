"""A run's events and attempts in words. `surefoot show` and the desk both print these."""

from typing import Any, NamedTuple

from surefoot.core import budgets, events, permits, words
from surefoot.core.events import CallEvent, Event
from surefoot.core.limits import shorten
from surefoot.core.run import Attempt, Run
from surefoot.core.status import named


class Entry(NamedTuple):
    revision: int
    time: float
    type: str
    title: str
    detail: str
    tone: str  # "plain", "good", "warn" or "bad"
    by: str  # who decided it, if anyone did


# The title, the detail and the tone. Braces name the event's fields; `it` is the call.
_WORDING: dict[type[Event], tuple[str, str, str]] = {
    events.Started: ("Run accepted", "{workflow}", "plain"),
    events.Claimed: ("{taken} by {owner}", "", "plain"),
    events.OwnerLost: ("Its owner died, or lost its lease", "", "bad"),
    events.Released: ("Its owner let go: {why}", "", "plain"),
    events.Parked: ("Parked", "Nothing further starts until the unknown effect is settled.", "bad"),
    events.Blocked: ("Blocked", "{reason}", "bad"),
    events.Rechecked: ("Recheck asked for by {by}", "", "plain"),
    events.Retried: ("Retried by {by}", "", "plain"),
    events.Rewound: ("Rewound by {by} to before {name} (call {call})", "", "warn"),
    events.Dropped: ("Run {run.id!r}, which called it, was rewound", "", "plain"),
    events.Allowed: ("{it} may be sent", "", "plain"),
    events.Undone: ("Undo asked for by {by}", "Run {run.id!r} reverses its effects.", "warn"),
    events.Reached: ("It calls run {child.id!r}", "", "plain"),
    events.Shared: ("Run {run.id!r} used its outcome", "", "plain"),
    events.CancelRequested: ("Cancel requested by {by}", "", "warn"),
    events.Flagged: ("Flagged", "{reason}", "warn"),
    events.Fired: ("A timer fired, or a thread job ended", "", "plain"),
    events.Finished: ("Run finished", "{value}", "good"),
    events.Continued: ("Continued as new: generation {generation}", "", "plain"),
    events.Began: ("{it} started{again}", "", "plain"),
    events.Intent: ("Intent recorded for {it}", "The effect may be sent from here on.", "plain"),
    events.Returned: ("{it} returned{again}", "{value}", "good"),
    events.Raised: ("{it} raised{again}", "{failure}", "warn"),
    events.Stalled: ("Warning: {it} is stalled", "No progress within its deadline.", "warn"),
    events.Resumed: ("{it} is moving again", "", "good"),
    events.GaveUp: ("Gave up on {it}{again}", "after a {why}", "warn"),
    events.Asked: ("The lookup did not settle {it}", "{error}", "warn"),
    events.Settled: ("{it} was resolved as {outcome} by {by}", "{note}", "good"),
    events.Failed: ("{it} failed", "{failure}", "bad"),
    events.Noted: ("{it} recorded", "{value}", "plain"),
    events.Detached: ("The workflow stopped awaiting {it}", "", "plain"),
    events.Attached: ("The workflow awaits {it} again", "", "plain"),
    events.Waiting: ("Waiting: {it}", "{details}", "plain"),
    events.Signalled: ("The signal {name!r} was sent by {by}", "{value}", "good"),
    events.Woke: ("The wait ended: {it}", "", "plain"),
    events.SetAside: ("The signal {name!r} was set aside", "{reason}", "warn"),
    events.Spent: ("{it} spent {amounts}", "", "plain"),
    events.Charged: ("Charged to the budget: {amounts}", "", "plain"),
    events.Held: ("Held for the approval {name!r}", "{details}", "warn"),
    events.Holding: ("It holds run {run.id!r}", "", "plain"),
    events.HeldBy: ("Held for an approval in run {run.id!r}", "", "warn"),
    events.Answered: ("The approval {name!r} was {answer} by {by}", "", "good"),
    events.Called: ("Child run called: {it}", "", "plain"),
    events.Postponed: ("{it} has to wait", "", "plain"),
    events.Queued: ("Waiting {wait}", "", "plain"),
    events.Invited: ("A limit has room for it", "", "plain"),
    events.Admitted: ("Admitted by its limits", "", "plain"),
    events.Awaiting: ("Waiting for another run", "which is {saw}", "plain"),
}
_ALWAYS_NOTABLE = {
    *(events.Held, events.HeldBy, events.Answered, events.Rewound, events.Undone),
    *(events.Claimed, events.OwnerLost, events.Parked, events.Blocked, events.Retried, events.CancelRequested),
    *(events.Signalled, events.SetAside, events.Continued, events.Settled, events.Flagged, events.Rechecked),
}
_OUTCOMES = {"applied": "applied", "not_applied": "not applied", "fail": "failed"}
_GIVING_UP = {
    "lost": "its owner went away before an answer was recorded",
    "stall": "given up for making no progress",
    "timeout": "given up at its time cap",
    "cancel": "given up on the cancel",
    "interrupt": "interrupted",
}


class Timeline:
    """Listens to a fold, and keeps what the run's calls do not show: owners, crashes, resends and what people did."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def on_event(self, run: Run, event: Event, time: float) -> None:
        if type(event) is events.Continued:  # the earlier entries would name calls that the run no longer has
            self.entries.clear()
        if type(event) in _ALWAYS_NOTABLE or _is_notable(event):
            self.entries.append(entry(run, event, event.since if isinstance(event, events.OwnerLost) else time))

    def decisions(self) -> list[Entry]:
        """What people and other programs did to the run."""
        return [each for each in self.entries if each.by]

    def futile_retries(self) -> list[Entry]:
        """The latest retries, for as far back as each ended in the block that is there now."""
        found: list[Entry] = []
        kinds = events.TYPE_NAMES[events.Blocked], events.TYPE_NAMES[events.Retried]
        told = [each for each in reversed(self.entries) if each.type in kinds]
        for retry, before in zip(told[1::2], told[2::2], strict=False):
            if (before.type, retry.type) != kinds or before.detail != told[0].detail:
                break
            found.insert(0, retry)
        return found


def _is_notable(event: Event) -> bool:
    if type(event) is events.Released:
        return event.why in ("interrupted", "drained", "crashed")
    return type(event) is events.Intent and event.attempt > 1


def entry(run: Run, event: Event, time: float) -> Entry:
    """Call this just after folding the event."""
    name = events.TYPE_NAMES[type(event)]
    unworded = name.removeprefix("run.").replace("_", " ").capitalize(), "", "plain"
    title, detail, tone = _WORDING.get(type(event), unworded)
    fields: dict[str, Any] = {field: getattr(event, field) for field in event.__struct_fields__}
    fields |= {field: words.value(fields[field]) for field in ("value", "details") if field in fields}
    by, number = fields.get("by"), fields.get("attempt", 0)
    if isinstance(event, CallEvent):
        fields |= {"it": named(run.calls[event.call]), "again": f", in attempt {number}" if number > 1 else ""}
    match event:
        case events.Claimed():
            fields |= {"taken": "Resumed" if event.fence > 1 else "Taken up", "owner": words.process(event.owner)}
        case events.Intent() if number > 1:
            title, detail = "{it} was sent again, as attempt {attempt}", ""
        case events.Returned() if number and run.calls[event.call].attempts[number - 1].is_stale:
            title, detail, tone = "Stale result from {it}{again}", "Recorded, and not accepted: {value}", "warn"
        case events.Asked(not_applied=True):
            detail = "The provider says that it was not applied."
        case events.Settled():
            fields |= {"outcome": _OUTCOMES[event.outcome], "by": event.by or "its lookup"}
        case events.Signalled() if fields["value"] == "null":
            detail = ""
        case events.Queued():
            fields["wait"] = permits.reason(run, run.permits.get(event.call))
        case events.Invited() if event.at > time:
            title = f"A limit will have room for it in {words.span(event.at - time)}"
        case events.Spent() | events.Charged():
            fields["amounts"] = budgets.in_words(event.amounts)
        case events.HeldBy(run=None):
            title, tone = "The approval that held it was answered", "good"
        case events.Answered():
            fields["answer"] = "granted" if event.is_yes else "refused"
        case events.SetAside():
            fields["name"] = run.set_aside[-1][0].event.name
        case events.Finished() if event.failure:
            title, detail, tone = "Run failed", "{failure}", "bad"
    said = title.format_map(fields), shorten(detail.format_map(fields).strip(), 4000)
    return Entry(run.revision, time, name, *said, tone, by if isinstance(by, str) else "")


def of_attempt(attempt: Attempt, length: int | None = 120) -> str:
    """How an attempt went. `length` bounds a value in it."""
    said = [_GIVING_UP.get(attempt.gave_up, attempt.gave_up)]
    if attempt.is_stale:
        said.append(f"returned {words.value(attempt.value, length)} too late to be used")
    elif attempt.state in ("returned", "running"):
        said.append(attempt.state)
    elif attempt.failure and attempt.gave_up != "timeout":
        said.append(shorten(str(attempt.failure), 300))
    if attempt.state in ("not_applied", "cleared"):
        said.append("not applied")
    return "; ".join(filter(None, said)) or "not sent"
