"""Prints a run in order: its calls, and between them its crashes, restarts and what people did."""

import re
from collections.abc import Iterator

from msgspec import Raw
from rich.text import Text

from surefoot.api.describe import RunView
from surefoot.api.run_tree import RunTree
from surefoot.cli import advice, words
from surefoot.cli.common import plain
from surefoot.cli.target import Target
from surefoot.core import budgets, labels, permits, report, rewind, run_timeout, timeline, undo
from surefoot.core.limits import shorten
from surefoot.core.run import Call, Run
from surefoot.core.status import findings, pulse_of

_FIRST_SHOWN, _LAST_SHOWN = 10, 40
_ATTEMPTS_SHOWN = 5
_OWN_FRAME = re.compile(r'^  File ".*[/\\]surefoot[/\\](api|core|engine)[/\\].*\n(    .*\n)*', re.MULTILINE)
_HOLDERS_SHOWN = 5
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
_TONES = {"plain": "", "good": "", "warn": "yellow", "bad": "red"}


class Printer:
    """Its `timeline` must have listened to the fold of the run that `lines` is given."""

    def __init__(self, target: Target, *, whole: bool) -> None:
        self._target = target
        self._whole = whole
        self.timeline = timeline.Timeline()

    def lines(self, seen: RunView, run: Run) -> Iterator[Text]:
        yield words.headline(run.ref.id, seen.summary)
        yield plain(words.invocation(run.start.workflow, self._value(run.start.arguments, 600)))
        yield from self._background(seen, run)
        yield from self._tree(seen, run)
        yield Text()
        yield from self._timeline(seen, run)
        yield from self._ending(seen, run)
        yield from advice.needs(self._target, run, self.timeline, whole=self._whole)

    def _value(self, value: Raw, length: int = _VALUE_SHOWN) -> str:
        return words.value(value, None if self._whole else length)

    def _tree(self, seen: RunView, run: Run) -> Iterator[Text]:
        client = self._target.client
        nodes = client.read(lambda reader: RunTree(reader, client, whole=self._whole).around(run, seen.summary))
        yield from [Text()] if nodes else ()
        for depth, ref, summary, remark in nodes:
            line = Text("   " * (depth - 1) + "└─ " * bool(depth), "dim")
            name = plain(ref.id, "bold" if ref == run.ref else "") if ref else Text("…")
            about = [plain(f"  {summary.workflow}  ", "dim"), words.status_text(summary.status)] if summary else []
            yield Text.assemble(line, name, *about, plain(remark and f"  {remark}", "dim"))

    def _background(self, seen: RunView, run: Run) -> Iterator[Text]:
        tenant = "" if run.ref.tenant == "default" else f", in tenant {run.ref.tenant!r}"
        parent = f", by run {run.start.parent.id!r}" if run.start.parent else ""
        age = words.span(seen.now - run.created)
        yield plain(f"Started {words.moment(run.created)}, {age} ago{tenant}{parent}.", "dim")
        if run.generation > 1:
            yield plain(f"This is its generation {run.generation:,}. The earlier ones are not shown.", "dim")
        if (times_out := run_timeout.due(run)) is not None:
            yield plain(f"Its timeout cancels it at {words.moment(times_out)}.", "dim")
        if run.start.labels:
            yield plain(f"Labels: {labels.as_words(run.start.labels)}", "dim")
        if run.start.priority:
            yield plain(f"Priority: {run.start.priority}", "dim")
        if run.uses:
            verb = "Holds" if permits.is_admitted(run) else "Is under"
            yield plain(
                f"{verb} the {'limits' if run.uses[1:] else 'limit'} {', '.join(map(permits.named, run.uses))}.", "dim"
            )
        yield from (plain(each, "dim") for each in budgets.sentences(run))
        yield from self._holders(run)
        if run.owner:
            beat = words.span(seen.store_now - seen.head.heartbeat)
            yield plain(f"Held by {words.process(run.owner)}. Its last heartbeat was {beat} ago.", "dim")

    def _holders(self, run: Run) -> Iterator[Text]:
        """The runs of its tenant that have the places for which it waits, or when its turn comes."""
        needs = [permits.awaited_need(each, run.ref.tenant) for each in run.permits.values() if each.wait]
        if turns := [each.wait.invited for each in run.permits.values() if each.wait and each.wait.invited]:
            yield plain(f"Its rate has room for it at {words.moment(min(turns))}.", "dim")
        for need in [each for each in needs if each.kind == "concurrency"][:1]:
            rows = self._target.client.read(lambda reader: reader.limits().look(need.bucket, 0))  # noqa: B023
            rows = [row for row in rows if row.run and row.tenant == run.ref.tenant]
            rows = [row for row in rows if row.run != run.ref.id or not row.is_reserved]
            if rows:
                yield plain(f"Ahead of it in {permits.named(need.use)}: {_runs_of(rows)}.", "dim")
            if kept := [row for row in rows if row.is_reserved]:
                yield plain(f"A place is reserved for {_runs_of(kept)}, not yet started. Resume or cancel that.", "dim")

    def _timeline(self, seen: RunView, run: Run) -> Iterator[Text]:
        calls = {call.revision: call for call in run.calls.values()}
        entries = {each.revision: each for each in self.timeline.entries}
        revisions = sorted(calls.keys() | entries.keys())
        still_open = {call.revision for index in (run.troubled, run.in_flight, run.waits) for call in index.values()}
        kept = still_open | {each.revision for each in self.timeline.decisions()[-_LAST_SHOWN:]}
        skipped, day = 0, words.moment(run.created, "%Y-%m-%d")
        for place, revision in enumerate(revisions):
            if not (self._whole or revision in kept) and _FIRST_SHOWN <= place < len(revisions) - _LAST_SHOWN:
                skipped += 1
                continue
            if skipped:
                yield Text(f"{'':10}… {skipped:,} more; --all shows them", "dim")
                skipped = 0
            call = calls.get(revision)
            time = call.began if call else entries[revision].time
            if day != (day := words.moment(time, "%Y-%m-%d")):
                yield Text(day, "dim")
            stamp = (f"{words.time_of_day(time)}  ", "dim")
            if call is None:
                entry = entries[revision]
                yield Text.assemble(stamp, plain(f"{entry.title}. {entry.detail}".strip(), _TONES[entry.tone]))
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
        if call.is_rewound:
            yield "rewound, and not called again"
        if call.child:
            yield f"as run {call.child.id!r}"
        if permits.wait_of(run, call.number):
            yield permits.reason(run, run.permits[call.number])
        if call.answer:
            yield f"answered by {call.answer.event.by} at {words.moment(call.answer.time)}"
        if len(call.attempts) > 1 or any(each.gave_up or each.state == "unknown" for each in call.attempts):
            for attempt in call.attempts if self._whole else call.attempts[-_ATTEMPTS_SHOWN:]:
                yield f"attempt {attempt.number}: {timeline.of_attempt(attempt, None if self._whole else _VALUE_SHOWN)}"
        elif call.attempts and call.ended is not None and call.ended - call.began >= 1:
            yield f"took {words.span(call.ended - call.began)}"
        if call.number in run.in_flight:
            yield in_flight(seen, call)

    def _ending(self, seen: RunView, run: Run) -> Iterator[Text]:
        lines = [plain(f"Found: {finding}", "bold red") for finding in findings(run)]
        lines += [plain(f"Unclaimed: {rewind.in_words(each, run.ref)}", "yellow") for each in rewind.unclaimed(run)]
        lines += [plain(f"Still applied: {each}", "yellow") for each in undo.still_applied(run)]
        if run.end and run.end.failure:
            lines.append(plain(f"It failed with {run.end.failure}", "red"))
            trace = run.end.failure.traceback
            shown = trace.splitlines() if self._whole else [*filter(None, _OWN_FRAME.sub("", trace).splitlines())][-12:]
            lines += [plain(f"  | {line}", "dim") for line in shown]
        elif run.end:
            lines.append(Text.assemble("It returned ", plain(self._value(run.end.value, 2000), "green")))
        elif run.cancelled_at is not None:
            lines += advice.after_cancel(seen)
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


def _runs_of(rows: list[permits.Row]) -> str:
    ids = sorted({row.run for row in rows})
    return ", ".join(map(repr, ids[:_HOLDERS_SHOWN])) + "…" * bool(ids[_HOLDERS_SHOWN:])
