"""What must hold, judged from outside: by the provider, the callers and the commits. It shares no rule with the core.

An operation is named by its caller, in the call's one argument, so that the model need not trust Surefoot's keys.
"""

import contextlib
import enum
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.core import chain, events
from surefoot.core.events import Event
from surefoot.core.listing import Summary
from surefoot.proof.simulator import going_back, healing, runaway
from surefoot.proof.simulator.alerts import Alerts, Stored
from surefoot.proof.simulator.limits import Bounds, Usage
from surefoot.proof.simulator.world import World, process_of
from surefoot.store.contract import Append

# What the provider's errors may ask of the caller.
FINAL, SLOW_DOWN, PAUSE = "Do not try again.", "Slow down.", 0.8

# With these, a person's no or an undo fails a call that a rewind had left open or kept.
_REFUSALS = ("refused it after a rewind", "was undone, by run", "cancelled while it waited for a limit")
# Events that anyone may append. A result may come late, from an owner that was replaced.
_OPEN_TO_ALL = (
    *(events.Spent, events.Charged, events.Held, events.Holding, events.HeldBy, events.Answered),
    *(events.Started, events.Claimed, events.OwnerLost, events.Blocked, events.Retried, events.CancelRequested),
    *(events.Signalled, events.Watched, events.Told, events.Nudged, events.Rechecked, events.Returned, events.Raised),
    *(events.Queued, events.Invited, events.Admitted),
    *(events.Rewound, events.Dropped, events.Allowed, events.Undone, events.Reached, events.Shared),
)


class Rule(enum.StrEnum):
    NO_REPEAT = "no effect repeats unless the provider's contract, a lookup or a person allowed it"
    INTENT_FIRST = "an effect's intent is stored before its body starts"
    NOTHING_LOST = "nothing acknowledged is lost"
    TICK_ONCE = "a schedule starts one run a tick, in order"
    TIMES_OUT = "a timeout cancels its run, and not early"
    STEP_ONCE = "no finished step runs again"
    STATE_ONCE = "a workflow's write to a state happens exactly once"
    FENCED = "a replaced owner writes nothing but late results"
    CANCEL_FINAL = "no effect is begun after a cancel"
    NEW_KEY = "an effect's key changes only after the provider itself refused every attempt under it"
    RETRY_OBEYED = "an error that is final is not retried, and one that names a pause is not retried sooner"
    SIGNAL_ONCE = "a signal with an id is consumed once, however often it is sent"
    SIGNAL_KEPT = "a signal that no wait has taken goes on to the next generation"
    APPROVED = "an approval gets only an answer that was given to that request"
    BUDGET = "no call starts beyond a budget, and all that is spent is charged once"
    HELD = "a call that keeps giving the same result is not made again without an approval"
    ALERTED = "each trouble since a handler was registered starts it once, and nothing else does"
    HEALS = "a parked effect is checked again, and with `heal` is settled once its provider is back"
    HEAL_ASKED = "without `heal`, a worker's recheck sends nothing"
    TRANSACTED = "a transaction writes its row once, and is never parked"
    REWOUND = "a rewind has steps run again and waits asked again, under new ids"
    RIVAL_HELD = "while a receipt is unclaimed, no other call of that effect is sent without a yes to it"
    UNDONE = "an undo reverses what was applied, once and latest first, or says what it left; it sends nothing else"
    NOT_HANDED_OUT = "an undone run's result is never handed out"
    LIMITED = "no limit is exceeded"
    REPLAYS = "unchanged code fits its history"
    ENDS = "every run ends or parks once faults stop"
    VERIFIES = "every history verifies"
    LISTED = "each listing equals one rebuilt from the events"
    NO_ERROR = "no unexpected exception escapes"


class Violation(NamedTuple):
    rule: Rule
    detail: str
    time: float

    def __str__(self) -> str:
        return f"at {self.time:.3f} s, broke '{self.rule}': {self.detail}"


class Send(NamedTuple):
    attempt: int
    key: str
    at: float
    wall: float
    stamped: float  # the wall time on its intent
    was_frozen: bool  # its process was paused between the intent and the send, which nothing can guard against


@dataclass
class Operation:
    sends: list[Send] = field(default_factory=list)
    refused: set[int] = field(default_factory=set)  # attempts that the provider turned down
    cleared: list[int] = field(default_factory=list)  # a lookup or a person said "not applied" up to these attempts
    receipts: list[str] = field(default_factory=list)  # one for each time that it was applied


class _Attempts:
    """Follows one run's events, for the time before which each call may not be tried again."""

    def __init__(self) -> None:
        self._running: set[tuple[int, int]] = set()
        self._seen: set[tuple[int, int]] = set()
        self._not_before: dict[int, float] = {}

    def starts_early(self, event: Event, time: float) -> float | None:
        """By how many seconds, if the event shows a new attempt that did."""
        early = None
        if isinstance(event, events.Retried | events.Rechecked | events.Settled | events.Rewound):  # someone spoke
            self._not_before.clear()
        elif isinstance(event, events.OwnerLost | events.Released):
            self._running.clear()
        elif isinstance(event, events.GaveUp):
            self._running.discard((event.call, event.attempt))
        elif isinstance(event, events.Intent | events.Began | events.Returned | events.Raised):
            if (attempt := (event.call, event.attempt)) not in self._seen:
                self._seen.add(attempt)
                self._running.add(attempt)
                began = getattr(event, "at", None) or getattr(event, "began", None) or time
                early = self._not_before.pop(event.call, 0) - began
            # A late error decides nothing, and nor does one that a body only passed on from a run that is stuck.
            if isinstance(event, events.Raised) and attempt in self._running and event.verdict != "void":
                advice = event.failure.message
                self._not_before[event.call] = math.inf if FINAL in advice else time + PAUSE * (SLOW_DOWN in advice)
        return early if early and early > 0.001 else None


class Model:
    def __init__(self, world: World, has_budgets: bool = False, goes_back: bool = False) -> None:
        self.goes_back = goes_back
        self.past = going_back.Past()
        self.rewinds, self.undos = going_back.Rewinds(self.past), going_back.Undos(self.past)
        self.statuses: dict[str, str] = {}  # as last listed
        self.takeable: dict[str, str] = {}  # the workflows of the runs that are listed with an owner or a due time
        self._renewed: set[str] = set()  # the steps and approvals, whose results a rewind drops
        self._dropped: set[tuple[str, object]] = set()  # results of steps
        self.has_budgets = has_budgets
        self._begun: Counter[str] = Counter()  # steps and first attempts of effects, by run
        self.violations: list[Violation] = []
        self.trace: list[str] = []
        self.counts: Counter[str] = Counter()
        self.operations: defaultdict[str, Operation] = defaultdict(Operation)
        self.histories: defaultdict[str, list[Event]] = defaultdict(list)
        self.handed: dict[str, object] = {}  # results that a workflow or a caller was given
        self.acknowledged: list[tuple[str, type[Event]]] = []  # what a caller was told had been stored, by run
        self.tallied: set[str] = set()  # the state writes that workflows were told of
        self.answers: defaultdict[str, set[bool]] = defaultdict(set)  # that were sent, by request
        self.alerts: Alerts | None = None
        self.doubts: defaultdict[str, healing.Doubts] = defaultdict(lambda: healing.Doubts(FINAL))
        self.has_outage = False
        self.calm_since = math.inf
        self.bounds: Bounds | None = None
        self._usage: Usage | None = None
        self._world = world
        self._consumers: dict[int, str] = {}
        self._attempts: defaultdict[str, _Attempts] = defaultdict(_Attempts)
        self._owners: dict[str, str] = {}
        self._fences: dict[str, int] = {}
        self._intents: dict[tuple[str, int], tuple[float, float]] = {}  # when each was stored, and its stamp

    @property
    def is_heard(self) -> bool:
        """Whether the calling code is in a process that is still alive."""
        return self._world.running is not None and self._world.running.is_alive

    def limit(self, bounds: Bounds | None) -> None:
        self.bounds, self._usage = bounds, Usage(bounds) if bounds else None

    def note(self, kind: str, detail: object = "") -> None:
        self.counts[kind] += 1
        self.trace.append(f"{self._world.time:10.5f} {self._actor or '-':4} {kind} {detail}")

    def require(self, holds: object, rule: Rule, detail: str) -> None:
        if not holds:
            self.violations.append(Violation(rule, detail, self._world.time))
            self.note("VIOLATION", detail)

    def committed(self, appends: Sequence[Append], listed: Sequence[tuple[str, Summary]], has_handler: bool) -> None:
        stored: list[Stored] = []
        for append in appends:
            for revision, body, _ in append.records if append.kind == "run" else ():
                envelope = chain.decode_envelope(body)
                event = events.unwrap(envelope)
                self.note(envelope.type, f"{append.key.name} @{revision} {_brief(event)}")
                is_early = self._attempts[append.key.name].starts_early(event, envelope.time)
                # A clock that was set has no bearing on an error that is final, but it may shorten a pause.
                holds = is_early is None or (is_early < math.inf and self.counts["clock jump"])
                self.require(holds, Rule.RETRY_OBEYED, f"{append.key.name} @{revision} is {is_early} s early")
                self._stored(append.key.name, event, envelope.time)
                stored.append((append.key.name, event, envelope.time))
        for run, summary in listed:
            self.statuses[run] = summary.status
            self.takeable[run] = summary.workflow
            if summary.due is None and summary.owner is None:
                del self.takeable[run]
            is_parked = any(name == run and isinstance(event, events.Parked) for name, event, _ in stored)
            if is_parked and summary.status == "unknown" and healing.is_transaction(summary.reason.partition(" ")[0]):
                self.require(False, Rule.TRANSACTED, f"{run} was parked: {summary.reason}")
        if self.alerts:
            self.alerts.committed(stored, listed, self._world.wall() if has_handler else None)

    def _stored(self, run: str, event: Event, stamp: float) -> None:
        history, owner = self.histories[run], self._owners.get(run)
        is_late_receipt = isinstance(event, events.Flagged) and event.reason.endswith("after its generation had ended")
        is_refusal = isinstance(event, events.Failed) and any(each in event.failure.message for each in _REFUSALS)
        is_persons = is_refusal or (isinstance(event, events.Settled) and event.by)
        is_copy = going_back.is_inquiry(run) and len(history) == 2
        if not (isinstance(event, _OPEN_TO_ALL) or is_late_receipt or is_persons or is_copy):
            detail = f"{self._actor} wrote {type(event).__name__} to {run}, which belongs to {owner or 'nobody'}"
            self.require(owner == self._actor, Rule.FENCED, detail)
        if isinstance(event, events.Claimed):
            self._owners[run], self._fences[run] = process_of(event.owner), event.fence
        elif isinstance(event, events.Blocked) and owner == self._actor:  # a claimant blocks a run only for its crashes
            name = self.past.name_of(run, 1)  # a reversal that is refused blocks its run, by design
            is_refused = name.startswith(going_back.REVERSAL) and self.operations[name].refused
            self.require(is_refused, Rule.REPLAYS, f"{run}: {event.reason}")
        elif isinstance(event, events.OwnerLost | events.Released | events.Finished | events.Continued):
            self._owners.pop(run, None)
        elif isinstance(event, events.Intent) and not is_copy:
            self._intents[event.key, event.attempt] = (self._world.time, stamp)
            is_cancelled = any(isinstance(each, events.CancelRequested) for each in history)
            self.require(not is_cancelled, Rule.CANCEL_FINAL, f"{run} recorded an intent after its cancel")
        if isinstance(event, events.Continued):
            lost = _untaken_signals(history) - {each.revision for each in event.signals}
            self.require(not lost, Rule.SIGNAL_KEPT, f"{run} left the signals of revisions {sorted(lost)} behind")
        if self.doubts[run].sends_unasked(event, self._world.time):
            self.require(False, Rule.HEAL_ASKED, f"{run} sent an effect again that nobody had asked for")
        elif isinstance(event, events.Intent) and event.attempt > 1 and self.doubts[run].rechecked_at is not None:
            self.counts["healing"] += 1
        if self._usage and not is_copy and (excess := self._usage.excess(run, event, self.counts["clock jump"] > 0)):
            self.require(False, Rule.LIMITED, excess)
        if self.goes_back:
            self._judge_going_back(run, event)
        history.append(event)

    def _judge_going_back(self, run: str, event: Event) -> None:
        self.past.follow(run, event)
        for fault in self.undos.faults_in(run, event):
            self.require(False, Rule.UNDONE, fault)
        if isinstance(event, events.Intent) and not going_back.is_inquiry(run):
            rivals = self.rewinds.rivals_passed(name := self.past.name_of(run, event.call))
            self.require(not rivals, Rule.RIVAL_HELD, f"{name} is sent, with {rivals} unclaimed")
        elif isinstance(event, events.Held) and event.name == going_back.APPROVAL:
            self.counts["rival held"] += 1
        elif isinstance(event, events.Rewound):
            self.counts["rewind"] += 1
            dropped, unsure = self.rewinds.on_rewind(run, event.call)
            for name in (dropped | unsure) & self._renewed:
                result = self.handed.pop(name, None)
                if name in dropped:
                    self.answers.pop(name, None)
                    self._dropped.update([(name, result)] if isinstance(result, str) else [])

    def call_made(self, name: str, place: going_back.Place, is_renewed: bool = False) -> None:
        """`is_renewed` says that a rewind drops its result."""
        if self.goes_back and self.is_heard:
            self.past.places.setdefault(name, place)
            self._renewed.update([name] * is_renewed)
            self.rewinds.on_call(name)

    def _is_outdated(self, name: str) -> bool:
        """Whether the caller is a replaced owner, which may be playing the history from before a rewind."""
        place = self.past.places.get(name)
        return place is not None and place.run in self.rewinds.rewound and self._owners.get(place.run) != self._actor

    def call_began(self, run: str) -> None:
        self._begun[run] += 1
        overdrawn = self.has_budgets and runaway.overdrawn(self.histories, self._begun)
        self.require(not overdrawn, Rule.BUDGET, f"{run} began a call beyond the budget of {overdrawn}")

    def step_began(self, run: str, name: str, fence: int) -> None:
        self.note("step", name)
        self.call_began(run)
        # One that is replaced may not know it yet, even if its own process has claimed the run again.
        is_owner = (self._owners.get(run), self._fences.get(run)) == (self._actor, fence)
        self.require(name not in self.handed or not is_owner, Rule.STEP_ONCE, f"{name} ran after it had finished")

    def effect_began(self, name: str, attempt: int, key: str, window: float | None) -> None:
        """`window` is the time for which this provider honours a key."""
        assert self._world.running is not None
        self.note("effect", f"{name} attempt {attempt}")
        operation, intent = self.operations[name], self._intents.get((key, attempt))
        self.require(intent is not None, Rule.INTENT_FIRST, f"attempt {attempt} of {name} has no stored intent")
        stored, stamp = intent or (0.0, 0.0)
        send = Send(
            attempt, key, self._world.time, self._world.wall(), stamp, self._world.running.paused_until > stored
        )
        for other in operation.sends:
            earlier, later = sorted((other, send))
            is_cleared = earlier.attempt in operation.refused or earlier.attempt <= max(operation.cleared, default=0)
            # A clock that is set back, at any time after the intent, hides that much time from everyone.
            elapsed = min(send.at - other.at, send.wall - max(other.wall, other.stamped))
            is_deduped = window and key == other.key and (elapsed < window or send.was_frozen)
            detail = f"{name} was sent as attempt {other.attempt}, and {send.at - other.at:.2f} s later as {attempt}"
            self.require(earlier.attempt < later.attempt and (is_cleared or is_deduped), Rule.NO_REPEAT, detail)
            if key != other.key:
                self.counts["new key"] += 1
                self.require(earlier.attempt in operation.refused, Rule.NEW_KEY, f"{detail}, under another key")
        operation.sends.append(send)

    def was_given(self, name: str, value: object) -> None:
        if self.is_heard and not self._is_outdated(name):
            self.require((name, value) not in self._dropped, Rule.REWOUND, f"{name} gave its result from before")
            self.require(not self.rewinds.is_barred(name), Rule.NOT_HANDED_OUT, f"{name} gave {value!r}")
            first = self.handed.setdefault(name, value)
            self.require(first == value, Rule.NOTHING_LOST, f"{name} gave {first!r}, and later {value!r}")

    def was_given_receipt(self, name: str, receipt: str) -> None:
        self.was_given(name, receipt)
        is_real = receipt in self.operations[name].receipts
        self.require(is_real or not self.is_heard, Rule.NOTHING_LOST, f"{name} gave {receipt!r} and was not applied")

    def was_given_signal(self, name: str, value: int) -> None:
        if self.is_heard:
            first = self._consumers.setdefault(value, name)
            self.require(first == name, Rule.SIGNAL_ONCE, f"signal {value} was given to {first} and to {name}")

    def was_given_approval(self, name: str, answer: bool) -> None:
        self.was_given(name, answer)
        is_answered = answer in self.answers[name] or not self.is_heard or self._is_outdated(name)
        self.require(is_answered, Rule.APPROVED, f"{name} got {answer}, which nobody answered")

    @contextlib.contextmanager
    def asking_for(self, run: str) -> Iterator[None]:
        """Around a call that no history records, and that ends with the run's result or else raises."""
        was_undone = run in self.past.undone
        yield
        self.require(not (was_undone and self.is_heard), Rule.NOT_HANDED_OUT, f"{run} gave its result")

    def was_told(self, run: str, stored: type[Event]) -> None:
        if self.is_heard:
            self.acknowledged.append((run, stored))

    @property
    def _actor(self) -> str | None:
        return self._world.running.name if self._world.running else None


def _untaken_signals(history: Sequence[Event]) -> set[int]:
    """Their revisions. One that was sent to a certain wait may rightly end with it."""
    sent = {at for at, each in enumerate(history, 1) if isinstance(each, events.Signalled) and each.to is None}
    return sent - {each.signal for each in history if isinstance(each, events.Woke | events.SetAside)}


def _brief(event: Event) -> str:
    shown = (
        "call",
        "attempt",
        "owner",
        "fence",
        "why",
        "verdict",
        "outcome",
        "by",
        "not_applied",
        "reason",
        "saw",
        "timer",
        "turn",
        "played",
        "to",
        "signal",
    )
    words = [f"{name}={getattr(event, name)}" for name in shown if hasattr(event, name)]
    site = getattr(event, "site", None)
    return " ".join([*words, *([f"{site.name}({site.preview[:60]})"] if site else [])])
