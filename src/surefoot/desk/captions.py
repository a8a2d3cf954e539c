"""A run's events in words, for playback."""

from typing import Any

from surefoot.core import codec, events
from surefoot.core.events import CallEvent, Event
from surefoot.core.limits import shorten
from surefoot.core.run import Run
from surefoot.desk.source import Json

# The title, the detail and the tone. Braces name the event's fields; `it` is the call, with its attempt.
_CAPTIONS: dict[type[Event], tuple[str, str, str]] = {
    events.Started: ("Run accepted", "{workflow}", "plain"),
    events.Claimed: ("A worker took the run", "fence {fence}", "plain"),
    events.OwnerLost: ("The worker was lost", "It died, or its lease lapsed.", "bad"),
    events.Released: ("The worker let go", "{why}", "plain"),
    events.Parked: ("Parked for a person", "Nothing automatic can settle the effect.", "bad"),
    events.Blocked: ("Blocked", "{reason}", "bad"),
    events.Retried: ("Retried", "by {by}", "plain"),
    events.CancelRequested: ("Cancel requested", "by {by}", "warn"),
    events.Finished: ("Run finished", "{value}", "good"),
    events.Began: ("{it} started", "", "plain"),
    events.Intent: ("Intent recorded for {it}", "The effect may be sent from here on.", "plain"),
    events.Returned: ("{it} returned", "{value}", "good"),
    events.Raised: ("{it} raised", "{failure}", "warn"),
    events.Stalled: ("Warning: {it} is stalled", "No progress within its deadline.", "warn"),
    events.Resumed: ("{it} is moving again", "", "good"),
    events.GaveUp: ("Gave up on {it}", "after a {why}", "warn"),
    events.Asked: ("The lookup did not settle {it}", "{error}", "warn"),
    events.Settled: ("{it} resolved as {outcome}", "by {by}. {note}", "good"),
    events.Failed: ("{it} failed", "{failure}", "bad"),
    events.Noted: ("{it} recorded", "{value}", "plain"),
    events.Detached: ("The workflow stopped awaiting {it}", "", "plain"),
    events.Attached: ("The workflow awaits {it} again", "", "plain"),
    events.Waiting: ("Waiting: {it}", "{details}", "plain"),
    events.Signalled: ("Signal: {name}", "{value}, by {by}", "good"),
    events.Woke: ("The wait ended: {it}", "", "plain"),
    events.SetAside: ("A signal was set aside", "{reason}", "warn"),
    events.Called: ("Child run called: {it}", "", "plain"),
    events.Awaiting: ("Waiting for another run", "which is {saw}", "plain"),
}
_LONGEST_DETAIL = 300


def caption(run: Run, event: Event, time: float) -> Json:
    """Call this just after folding the event."""
    name = events.TYPE_NAMES[type(event)]
    title, detail, tone = _CAPTIONS.get(type(event), (name.removeprefix("run.").capitalize(), "", "plain"))
    fields: dict[str, Any] = {field: getattr(event, field) for field in event.__struct_fields__}
    fields |= {field: codec.preview(fields[field]) for field in ("value", "details") if field in fields}
    if isinstance(event, CallEvent):
        call, number = run.calls[event.call], fields.get("attempt", 0)
        fields["it"] = call.site.name + (f" (attempt {number})" if number > 1 else "")
        if isinstance(event, events.Returned) and number and call.attempts[number - 1].is_stale:
            title, detail, tone = "Stale result from {it}", "Recorded, and not accepted: {value}", "warn"
    if isinstance(event, events.Settled):
        fields |= {"outcome": event.outcome.replace("_", " "), "by": event.by or "the lookup"}
    elif isinstance(event, events.Asked) and event.not_applied:
        detail = "The provider says that it was not applied."
    elif isinstance(event, events.Finished) and event.failure:
        title, detail, tone = "Run failed", "{failure}", "bad"
    return {
        "revision": run.revision,
        "time": time,
        "type": name,
        "title": title.format_map(fields),
        "detail": shorten(detail.format_map(fields).strip(), _LONGEST_DETAIL),
        "tone": tone,
    }
