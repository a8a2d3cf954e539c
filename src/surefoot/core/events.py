"""The events of a run. They state facts; `fold` decides what each one means.

Their names and fields are the storage format: add, with a default, but never rename or remove.
"""

import functools
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Raw

from surefoot.core import codec
from surefoot.core.chain import Envelope, Inconsistent
from surefoot.core.errors import NewerRelease
from surefoot.core.failures import Failure

CallKind = Literal["step", "effect", "child", "wait", "sleep", "note"]
Amounts = dict[str, int | float]  # by unit
ABSENT = codec.ABSENT
RULES = 2  # what a new run follows; docs/upgrading.md says what each number means


class RunRef(msgspec.Struct, frozen=True, array_like=True, order=True):
    tenant: str
    id: str


class Site(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """What identifies a call on replay. It rides on the call's first event, so a fast step is a single event."""

    kind: CallKind
    name: str
    fingerprint: str
    occurrence: int
    preview: str = ""
    threaded: bool = False  # made in a thread that the workflow started, so in no fixed order
    repeats_as: str | None = None  # what `max_repeats` compares in place of the fingerprint


class Use(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """A limit, and the key under which a run or a call uses it."""

    name: str
    key: str | None = None
    concurrency: int | None = None
    rate: int | None = None
    per: float = 1.0
    max_unknown: int | None = None


class Seat(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One of a limit's `concurrency` places. A borrower has its lender's token, and a greater depth."""

    name: str
    key: str | None
    token: str
    depth: int


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    pass


class CallEvent(Event):
    call: int
    site: Site | None = None


# The run and its owner


class Started(Event, kw_only=True):
    workflow: str
    fingerprint: str
    arguments: Raw
    seed: str  # of its effect keys; stored, so that they survive a move to another store
    budget: Amounts | None = None
    budgets: tuple[RunRef, ...] = ()  # the runs above it that declared one, outermost first
    max_repeats: int | None = None
    once: bool = False  # the run is a single effect
    portable: bool = True  # a worker could supply every argument
    parent: RunRef | None = None
    rules: int = 1  # a run keeps the rules of the release that started it
    labels: dict[str, str] = {}
    priority: int = 0
    timeout: float | None = None
    holders: list[str] = []  # the runs and calls around it that may lend it a seat, the nearest last
    caller: RunRef | None = None  # whose body or thread created it; unlike a parent, that has no call for it
    rewound: tuple[RunRef, ...] = ()  # the runs above it that had unclaimed receipts
    undo: bool = False  # it is undone if it fails or is cancelled
    undoes: str = ""  # the id of a run, or the key of an effect
    trace: dict[str, str] | None = None  # its caller's tracing context, so that its spans are one trace in any process


class Claimed(Event, kw_only=True):
    owner: str
    fence: int
    keeps_awaiting: bool = False  # the children that it waits for need not be watched anew
    rechecks: bool = False  # it was parked, and is claimed only because its next check is due


class OwnerLost(Event, kw_only=True):
    """The owner died, or its lease lapsed, at `since`."""

    since: float
    is_dead: bool = False  # otherwise it may only be paused


class Released(Event, kw_only=True):
    why: str
    until: float | None = None  # when a timer or a retry is due
    played: int | None = None  # how many turns the workflow had been given, if not all


class Parked(Event, kw_only=True):
    """Nothing can settle an unknown effect now."""

    until: float | None = None  # when a worker should check again


class Rechecked(Event, kw_only=True):
    """A person's word to try the unknown effects once more now, within the provider's contract."""

    by: str


class Blocked(Event, kw_only=True):
    reason: str
    call: int | None = None
    misfit: int | None = None  # the recorded call that the code did not make


class Retried(Event, kw_only=True):
    by: str


class CancelRequested(Event, kw_only=True):
    by: str


class Flagged(Event, kw_only=True):
    """Something that a person should know of, though the run goes on."""

    reason: str


class Fired(Event, kw_only=True):
    """One of the workflow's asyncio timers fired, or one of its thread jobs ended or was called off."""

    timer: str
    at: float
    turn: int  # its place among the turns: it is delivered before it is written


class Finished(Event, kw_only=True):
    value: Raw = ABSENT
    failure: Failure | None = None
    causes: list[int] = []


# Attempts of steps and effects


class Began(CallEvent, kw_only=True):
    """A step's attempt that has lasted long enough to be worth a commit."""

    attempt: int
    at: float
    deadline: float | None = None


class Intent(CallEvent, kw_only=True):
    attempt: int
    key: str
    arguments: Raw = ABSENT  # on the first attempt; a run of one effect has them already
    deadline: float | None = None
    window: float | None = None
    has_lookup: bool = False
    heals: bool = False
    has_undo: bool = False
    expects: list[str] = []
    schema: Raw = ABSENT  # of the result, where `expects` does not say it all; on the first attempt


class Returned(CallEvent, kw_only=True):
    """A result. For an effect this is the receipt."""

    attempt: int = 0
    value: Raw = ABSENT
    began: float | None = None
    problem: str = ""  # why the result could not be stored; `value` is then a preview


class Raised(CallEvent, kw_only=True):
    attempt: int
    verdict: Literal["failed", "not_applied", "unknown", "void"]  # void: it says nothing, and uses up no retry
    failure: Failure
    began: float | None = None
    final: bool = False  # no retry or resend may follow
    pause: float | None = None  # before the next attempt, in place of the backoff
    declined: bool = False  # the provider keeps this refusal under the key


class Stalled(CallEvent, kw_only=True):
    attempt: int


class Resumed(CallEvent, kw_only=True):
    attempt: int


class GaveUp(CallEvent, kw_only=True):
    attempt: int
    why: Literal["stall", "timeout", "cancel", "interrupt"]
    killed: bool = False  # its body was isolated


class Asked(CallEvent, kw_only=True):
    """A lookup's answer that did not settle the effect by itself."""

    at: float
    not_applied: bool = False
    error: str = ""


class Settled(CallEvent, kw_only=True):
    attempt: int
    outcome: Literal["applied", "not_applied", "fail"]
    by: str = ""  # a person; empty for a lookup
    value: Raw = ABSENT
    note: str = ""


# Calls of any kind


class Failed(CallEvent, kw_only=True):
    failure: Failure
    is_undone: bool = False  # the call is a child, which undoes itself


class Noted(CallEvent, kw_only=True):
    """The value of `now`, `uuid` or `patched`."""

    value: Raw


class Detached(CallEvent):
    """The workflow stopped awaiting the call."""

    turn: int | None = None  # its place among the turns: results can be in the log and not yet delivered


class Attached(CallEvent):
    """The workflow made an identical call, and so awaits this one again."""


# Waits and signals


class Waiting(CallEvent, kw_only=True):
    until: float | None = None
    details: Raw = ABSENT
    expects: list[str] = []
    schema: Raw = ABSENT  # of the answer, where `expects` does not say it all
    approval: bool = False  # answered only by its id


class Signalled(Event, kw_only=True):
    name: str
    value: Raw
    by: str
    to: int | None = None  # the wait that it answers, if one was open
    id: str | None = None  # a later signal with the same id is dropped


class Woke(CallEvent, kw_only=True):
    signal: int | None = None  # the revision of the signal consumed; None when the time ran out


class SetAside(Event, kw_only=True):
    signal: int
    reason: str


# Budgets and repeats


class Spent(CallEvent, kw_only=True):
    attempt: int
    amounts: Amounts


class Charged(Event, kw_only=True):
    """Against the run's budget: what a descendant spent, or a call that was admitted."""

    amounts: Amounts


class Held(Event, kw_only=True):
    """Surefoot asks for an approval, and the run starts no call until it is answered."""

    name: str
    details: Raw
    asker: tuple[RunRef, int] | None = None  # the run and the call that the answer is about, if it is about one


class Holding(Event, kw_only=True):
    """A descendant waits for the answer too."""

    run: RunRef


class HeldBy(Event, kw_only=True):
    run: RunRef | None = None  # where the approval that it waits for was asked; None once that is answered


class Answered(Event, kw_only=True):
    name: str
    is_yes: bool
    by: str
    id: str | None = None  # as for a signal


class OpenRequest(msgspec.Struct, frozen=True):
    revision: int
    time: float
    event: Held


class Recent(msgspec.Struct, frozen=True):
    calls: tuple[tuple[str, str], ...] = ()  # latest first: each in words, and a hash of it with its result
    streaks: tuple[int, ...] = ()  # for each length of cycle, from 1


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the fold makes of these events. It is stored only to be handed to the next generation."""

    spent: Amounts | None = None  # by its own attempts
    charged: Amounts | None = None  # to its budget, by it and its descendants
    grants: int = 0
    recent: tuple[Recent, ...] = ()
    requests: tuple[OpenRequest, ...] = ()
    answers: int = 0
    holding: tuple[RunRef, ...] = ()
    held_by: RunRef | None = None


NO_USAGE = Usage()


# Parents and children


class Called(CallEvent, kw_only=True):
    child: RunRef
    workflow: str = ""  # the child's, if the call did not name it


class Awaiting(Event, kw_only=True):
    """The run cannot go on until `child` leaves the status in which it was seen."""

    child: RunRef
    saw: str


class Watched(Event, kw_only=True):
    by: RunRef
    saw: str
    portable: bool = False  # a worker can resume the watcher


class Told(Event, kw_only=True):
    watchers: list[RunRef]


class Nudged(Event, kw_only=True):
    child: RunRef


class Reached(Event, kw_only=True):
    """It calls a run in some other way than by a new call: from a body, from a thread, or again after a rewind."""

    child: RunRef
    call: int = 0  # 0 for a thread


class Shared(Event, kw_only=True):
    """A run other than its creator has its outcome."""

    run: RunRef


# Going back


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something applied in the part of a history that a rewind dropped."""

    name: str
    run: RunRef
    call: int
    via: int | RunRef  # the rewound run's own call, or the child, that claims it
    arguments: str = ""  # a preview
    result: str = ""
    is_write: bool = False


class Rewound(Event, kw_only=True):
    call: int
    name: str
    by: str
    receipts: list[Receipt] = []
    undone: list[RunRef] = []  # dropped children whose results no longer stand


class Dropped(Event, kw_only=True):
    """A run above it was rewound. Should it go on, it has to look at that run's receipts."""

    run: RunRef


class Allowed(CallEvent):
    """A person lets the effect be sent, though one of its name has an unclaimed receipt."""


class Undone(Event, kw_only=True):
    run: RunRef  # that reverses its effects
    by: str


# Generations


class KeptSignal(msgspec.Struct):
    revision: int
    time: float
    event: Signalled


class KeptReceipt(msgspec.Struct, omit_defaults=True):
    call: int
    site: Site
    intent: Intent
    began: float
    ended: float | None
    value: Raw = ABSENT
    failure: Failure | None = None


class Continued(Event, kw_only=True):
    """One generation ends, and its owner lets go. The next needs no earlier event."""

    start: Started
    generation: int = 0
    base: int = 0  # the revision before this one
    first_call: int = 1
    fence: int = 0
    created: float = 0.0
    times_out: float | None = None
    first_arguments: str = ""
    signals: list[KeptSignal] = []  # not consumed
    receipts: list[KeptReceipt] = []  # not claimed
    watchers: list[Watched] = []
    children: list[RunRef] = []  # not finished
    waits: list[str] = []  # the names of the latest
    approvals: list[str] = []  # those of them that were approvals
    findings: list[str] = []
    uses: tuple[Use, ...] = ()  # the limits that have admitted the run
    seats: tuple[Seat, ...] = ()
    usage: Usage = NO_USAGE
    unclaimed: list[Receipt] = []


# Limits. `call` is 0 where it is the run itself that asks.


class Postponed(CallEvent):
    """Puts a call on record that waits for a limit or an approval before its first attempt."""


class Queued(Event, kw_only=True):
    call: int = 0
    attempt: int = 0
    uses: tuple[Use, ...]
    on: int  # which of its needs has no room
    position: int  # in the queue for that
    seats: tuple[Seat, ...] = ()  # kept for it meanwhile
    lender: str = ""  # a seat that it could borrow, and from whom
    why: str = ""


class Invited(Event, kw_only=True):
    """There is room, so it should ask again."""

    call: int = 0
    at: float = 0.0  # from when, if not at once
    seat: Seat | None = None


class Admitted(Event, kw_only=True):
    call: int = 0
    attempt: int = 0
    uses: tuple[Use, ...]
    seats: tuple[Seat, ...] = ()
    at: float  # on the store's clock, by which rates are counted


TYPE_NAMES: dict[type[Event], str] = {
    Started: "run.started",
    Claimed: "run.claimed",
    OwnerLost: "run.owner_lost",
    Released: "run.released",
    Parked: "run.parked",
    Rechecked: "run.rechecked",
    Blocked: "run.blocked",
    Retried: "run.retried",
    CancelRequested: "run.cancel_requested",
    Flagged: "run.flagged",
    Fired: "run.fired",
    Finished: "run.finished",
    Continued: "run.continued",
    Began: "run.began",
    Intent: "run.intent",
    Returned: "run.returned",
    Raised: "run.raised",
    Stalled: "run.stalled",
    Resumed: "run.resumed",
    GaveUp: "run.gave_up",
    Asked: "run.asked",
    Settled: "run.settled",
    Failed: "run.failed",
    Noted: "run.noted",
    Detached: "run.detached",
    Attached: "run.attached",
    Waiting: "run.waiting",
    Signalled: "run.signalled",
    Woke: "run.woke",
    SetAside: "run.set_aside",
    Spent: "run.spent",
    Charged: "run.charged",
    Held: "run.held",
    Holding: "run.holding",
    HeldBy: "run.held_by",
    Answered: "run.answered",
    Called: "run.called",
    Awaiting: "run.awaiting",
    Watched: "run.watched",
    Told: "run.told",
    Nudged: "run.nudged",
    Reached: "run.reached",
    Shared: "run.shared",
    Rewound: "run.rewound",
    Dropped: "run.dropped",
    Allowed: "run.allowed",
    Undone: "run.undone",
    Postponed: "run.postponed",
    Queued: "run.queued",
    Invited: "run.invited",
    Admitted: "run.admitted",
}
_TYPES = {name: kind for kind, name in TYPE_NAMES.items()}
_encode = msgspec.json.Encoder().encode


@functools.cache
def _decoder(name: str) -> Callable[[bytes | Raw], Event]:
    """Made on first use: each takes time, and most programs meet few kinds of event."""
    if name not in _TYPES:
        raise _newer(f"the event {name!r}")
    return msgspec.json.Decoder(_TYPES[name]).decode


def wrap(event: Event, time: float, stamp: int) -> Envelope:
    name, data = TYPE_NAMES[type(event)], _encode(event)
    if type(event) is not Returned or not len(event.value):
        _decoder(name)(data)  # an event that could not be read back would block its run for good
    return Envelope(name, time, stamp, Raw(data))


def unwrap(envelope: Envelope) -> Event:
    try:
        event = _decoder(envelope.type)(envelope.data)
    except msgspec.DecodeError as error:
        raise Inconsistent(f"it is not a valid {envelope.type} event: {error}") from None
    if type(event) is Started and event.rules > RULES:
        raise _newer(f"version {event.rules} of the rules")
    if type(event) is Continued and event.start.rules > RULES:
        raise _newer(f"version {event.start.rules} of the rules")
    return event


def _newer(what: str) -> NewerRelease:
    return NewerRelease(
        f"A newer release of Surefoot wrote this run: this one does not know {what}, and leaves the run alone. "
        "Upgrade Surefoot here."
    )
