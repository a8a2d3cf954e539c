"""A run told in order: its calls, and between them its crashes, restarts and what people did."""

from collections.abc import Iterator

from msgspec import Raw
from rich.text import Text

from surefoot.api.describe import RunView
from surefoot.cli import advice, words
from surefoot.cli.common import plain
from surefoot.cli.target import Target
from surefoot.core import codec, events, report
from surefoot.core.events import Event
from surefoot.core.limits import shorten
from surefoot.core.run import Attempt, Call, Run
from surefoot.core.status import named, pulse_of

_FIRST_SHOWN, _LAST_SHOWN = 10, 40
_ATTEMPTS_SHOWN = 5
_VALUE_SHOWN = 120
_INDENT = " " * 22
_STATES = {
    "running": ("running", "blue"),
    "stalled": ("stalled", "yellow"),
    "unknown": ("outcome unknown", "bold yellow"),
    "needs_result": ("applied, but its result was not stored", "bold red"),
    "waiting": ("waiting", "cyan"),
    "abandoned": ("abandoned", "dim"),
    "unfinished": ("not finished", "dim"),
}
_GIVING_UP = {
    "lost": "its owner went away before an answer was recorded",
    "stall": "given up for making no progress",
    "timeout": "given up at its time cap",
    "cancel": "given up on the cancel",
    "interrupt": "interrupted",
}


class Timeline:
    def __init__(self, target: Target, *, whole: bool) -> None:
        self._target = target
        self._whole = whole
        self._happenings: dict[int, tuple[float, Text]] = {}

    def on_event(self, run: Run, event: Event, time: float) -> None:
        if line := _happening(run, event):
            self._happenings[run.revision] = (event.since if isinstance(event, events.OwnerLost) else time, line)

    def lines(self, seen: RunView, run: Run) -> Iterator[Text]:
        yield words.headline(run.ref.id, seen.summary)
        yield plain(words.invocation(run.start.workflow, self._value(run.start.arguments, 600)))
        yield from self._background(seen, run)
        yield Text()
        yield from self._timeline(seen, run)
        yield from self._ending(run)
        yield from advice.needs(self._target, run, whole=self._whole)

    def _value(self, value: Raw, length: int = _VALUE_SHOWN) -> str:
        return bytes(value).decode() if self._whole else codec.preview(value, length)

    def _background(self, seen: RunView, run: Run) -> Iterator[Text]:
        tenant = "" if run.ref.tenant == "default" else f", in tenant {run.ref.tenant!r}"
        parent = f", by run {run.start.parent.id!r}" if run.start.parent else ""
        age = words.span(seen.now - run.created)
        yield plain(f"Started {words.moment(run.created)}, {age} ago{tenant}{parent}.", "dim")
        if run.owner:
            beat = words.span(seen.store_now - seen.head.heartbeat)
            yield plain(f"Held by {words.process(run.owner)}. Its last heartbeat was {beat} ago.", "dim")

    def _timeline(self, seen: RunView, run: Run) -> Iterator[Text]:
        calls = {call.revision: call for call in run.calls.values()}
        revisions = sorted(calls.keys() | self._happenings.keys())
        still_open = {call.revision for index in (run.troubled, run.in_flight, run.waits) for call in index.values()}
        skipped, day = 0, words.moment(run.created, "%Y-%m-%d")
        for place, revision in enumerate(revisions):
            if not (self._whole or revision in still_open) and _FIRST_SHOWN <= place < len(revisions) - _LAST_SHOWN:
                skipped += 1
                continue
            if skipped:
                yield Text(f"{'':10}… {skipped:,} more; --all shows them", "dim")
                skipped = 0
            call = calls.get(revision)
            time = call.began if call else self._happenings[revision][0]
            if day != (day := words.moment(time, "%Y-%m-%d")):
                yield Text(day, "dim")
            stamp = (f"{words.time_of_day(time)}  ", "dim")
            if call is None:
                yield Text.assemble(stamp, self._happenings[revision][1])
                continue
            yield Text.assemble(
                stamp, f"{call.number:>3} ", (f"{call.site.kind:<8}", "dim"), self._call(seen, run, call)
            )
            yield from (Text.assemble(_INDENT, plain(line, "dim")) for line in self._details(seen, run, call))

    def _call(self, seen: RunView, run: Run, call: Call) -> Text:
        if call.waiting:
            subject = repr(call.site.name) if call.site.kind == "wait" else f"until {_until(call)}"
        else:
            arguments = self._value(run.arguments_of(call), 300) if call.intent else call.site.preview
            subject = words.invocation(call.site.name, arguments)
        if call.outcome is None:
            outcome = Text(*_STATES[report.call_state(run, call, pulse_of(seen.head, call), seen.now)])
        elif call.outcome.failure:
            failure = str(call.outcome.failure)
            outcome = plain(failure if self._whole else shorten(failure, 300), "red")
        else:
            outcome = plain("woke" if call.site.kind == "sleep" else self._value(call.outcome.value), "green")
        return Text.assemble(plain(subject, "bold" if call.intent else ""), (" -> ", "dim"), outcome)

    def _details(self, seen: RunView, run: Run, call: Call) -> Iterator[str]:
        if call.child:
            yield f"as run {call.child.id!r}"
        if call.answer:
            yield f"answered by {call.answer.event.by} at {words.moment(call.answer.time)}"
        if len(call.attempts) > 1 or any(each.gave_up or each.state == "unknown" for each in call.attempts):
            for attempt in call.attempts if self._whole else call.attempts[-_ATTEMPTS_SHOWN:]:
                yield f"attempt {attempt.number}: {self._attempt(attempt)}"
        elif call.attempts and call.ended is not None and call.ended - call.began >= 1:
            yield f"took {words.span(call.ended - call.began)}"
        if call.number in run.in_flight:
            yield in_flight(seen, call)

    def _attempt(self, attempt: Attempt) -> str:
        said = [_GIVING_UP.get(attempt.gave_up, attempt.gave_up)]
        if attempt.is_stale:
            said.append(f"returned {self._value(attempt.value)} too late to be used")
        elif attempt.state in ("returned", "running"):
            said.append(attempt.state)
        elif attempt.failure and attempt.gave_up != "timeout":
            said.append(shorten(str(attempt.failure), 300))
        if attempt.state in ("not_applied", "cleared"):
            said.append("not applied")
        return "; ".join(filter(None, said)) or "not sent"

    def _ending(self, run: Run) -> Iterator[Text]:
        lines = [plain(f"Found: {finding}", "bold red") for finding in run.findings]
        if run.end and run.end.failure:
            lines.append(plain(f"It failed with {run.end.failure}", "red"))
            trace = run.end.failure.traceback.splitlines()
            lines += [plain(f"  | {line}", "dim") for line in (trace if self._whole else trace[-8:])]
        elif run.end:
            lines.append(Text.assemble("It returned ", plain(self._value(run.end.value, 2000), "green")))
        elif run.cancelled_at is not None:
            lines += advice.after_cancel(run)
        for signal in run.inbox.values():
            state = "was never used" if run.end else "is kept until the run takes it"
            lines.append(plain(f"The signal {signal.event.name!r} ({self._value(signal.event.value)}) {state}."))
        yield from [Text(), *lines] if lines else ()


def in_flight(seen: RunView, call: Call) -> str:
    pulse = pulse_of(seen.head, call)
    progress = words.milestone(pulse.message, pulse.done, pulse.total) if pulse else ""
    age = words.span(seen.now - (pulse.progressed if pulse else call.attempts[-1].began))
    return f"{progress}{progress and '; '}last progress {age} ago"


def _until(call: Call) -> str:
    return words.moment(call.waiting.until) if call.waiting and call.waiting.until else "woken"


def _happening(run: Run, event: Event) -> Text | None:
    match event:
        case events.Claimed():
            return plain(f"{'Resumed' if event.fence > 1 else 'Taken up'} by {words.process(event.owner)}.", "dim")
        case events.OwnerLost():
            return Text("Its owner died, or lost its lease.", "yellow")
        case events.Released(why="interrupted" | "drained" | "crashed"):
            return Text(f"Its owner let go: {event.why}.", "yellow")
        case events.Intent() if event.attempt > 1:
            return plain(f"{named(run.calls[event.call])} was sent again, as attempt {event.attempt}.")
        case events.Parked():
            return Text("Parked: nothing further starts until the unknown effect is settled.", "yellow")
        case events.Blocked():
            return plain(f"Blocked: {event.reason}", "red")
        case events.Retried():
            return plain(f"Retried by {event.by}.")
        case events.CancelRequested():
            return plain(f"Cancel requested by {event.by}.", "magenta")
        case events.SetAside():
            return plain(f"The signal {run.set_aside[-1][0].event.name!r} was set aside: {event.reason}", "yellow")
        case events.Settled():
            outcome = "failed" if event.outcome == "fail" else event.outcome.replace("_", " ")
            subject, note = named(run.calls[event.call]), event.note and f" Note: {event.note}"
            return plain(f"{subject} was resolved as {outcome} by {event.by or 'its lookup'}.{note}")
    return None
