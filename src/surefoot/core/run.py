"""The state of a run, as `fold` builds it from the run's events.

What a run has one of for each call is a struct that the garbage collector does not track, so long runs stay cheap.
"""

from typing import Literal, NamedTuple

from msgspec import NODEFAULT, Raw, Struct, structs

from surefoot.core.events import (
    ABSENT,
    NO_USAGE,
    Amounts,
    Asked,
    Blocked,
    Intent,
    Receipt,
    RunRef,
    Seat,
    Settled,
    Signalled,
    Site,
    Started,
    Usage,
    Use,
    Waiting,
    Watched,
)
from surefoot.core.failures import Failure

JOIN = "surefoot.result"  # the call that waits for a run which it does not start

AttemptState = Literal[
    "running",
    "returned",
    "failed",  # a step raised, or ran over its cap
    "dropped",  # a step was given up on or lost its owner, or an effect was never sent
    "not_applied",  # the effect said so itself
    "unknown",
    "cleared",  # it was unknown, and a lookup or a person said that it was not applied
]


class Outcome(Struct, frozen=True, gc=False):
    value: Raw = ABSENT
    failure: Failure | None = None


class Turn(Struct, frozen=True, gc=False):
    """A place in the order of delivery: await `nth` of a call gets its outcome or is cancelled, or a timer fires."""

    call: int  # 0 for a timer
    nth: int
    is_cancel: bool
    revision: int
    time: float
    lasted: float = 0.0
    timer: str = ""


class Attempt(Struct, eq=False, gc=False):
    number: int
    fence: int
    began: float
    deadline: float | None = None
    state: AttemptState = "running"
    ended: float | None = None  # when it stopped, or else when the run stopped waiting for it
    stopped: bool = False  # its body was seen to end
    gave_up: str = ""  # "stall", "timeout", "cancel", "interrupt" or "lost"
    stalled_at: float | None = None
    failure: Failure | None = None
    value: Raw = ABSENT
    is_stale: bool = False  # it returned, but its result was not accepted
    is_final: bool = False  # its error ruled out another attempt
    pause: float | None = None  # its error named the time to wait before the next
    is_declined: bool = False
    spent: Amounts | None = None


class Call(Struct, eq=False, gc=False):
    number: int
    site: Site
    revision: int
    began: float
    attempts: tuple[Attempt, ...] = ()
    outcome: Outcome | None = None
    ended: float | None = None
    recorded: float = 0.0  # the time of its first event, which for a step may be after it began
    awaited: bool = True
    detaches: int = 0
    round_start: int = 0  # attempts before this index came before the last retry by a person, and no longer count
    is_postponed: bool = False  # it was first made to wait for a limit or an approval
    is_rewound: bool = False  # a rewind dropped it, and it has not been made again
    made_after: int = 0  # the call that it followed when it was made again
    # An effect
    intent: Intent | None = None  # the first under the current key
    key_start: int = 0  # attempts before this index were sent under earlier keys
    asked: Asked | None = None  # by this owner, since the last attempt
    parks: int = 0  # how often its run was parked on it
    first_parked: int = 0  # the revision at which it first was
    parked_after: int = 0  # its attempts at the last of those
    recheck: Literal["", "worker", "person"] = ""  # on whose word it is being checked again since
    settlements: tuple[Settled, ...] = ()
    problem: str = ""  # applied, but its result could not be stored
    is_allowed: bool = False  # by a person, after a rewind
    # A wait or a sleep
    waiting: Waiting | None = None
    answer: "Signal | None" = None
    # A child run
    child: RunRef | None = None
    child_workflow: str = ""
    is_undone: bool = False  # it has ended without a result, and undoes itself

    @property
    def is_unknown(self) -> bool:
        """An intent without a receipt is unknown once its attempt is over, and stays so while any attempt is."""
        return self.outcome is None and not self.problem and any(each.state == "unknown" for each in self.attempts)

    @property
    def has_failed(self) -> bool:
        return self.outcome is not None and self.outcome.failure is not None

    @property
    def receipt(self) -> Raw | None:
        """What an effect that was applied returned, even if that came too late for its workflow."""
        if self.outcome is not None and self.outcome.failure is None:
            return self.outcome.value
        return next((each.value for each in self.attempts if each.state == "returned"), None)

    def are_distinct(self, first: Raw, second: Raw) -> bool:
        """Whether two attempts' receipts mean two effects. A provider that honours keys repeats its first answer."""
        return first != second or not (self.intent and self.intent.window)

    @property
    def duplicates(self) -> list[Raw]:
        """The receipts of its other attempts that were applied too."""
        receipts = [each.value for each in self.attempts if each.state == "returned"]
        receipts.sort(key=lambda each: each != self.receipt)
        distinct = [new for at, new in enumerate(receipts) if all(self.are_distinct(old, new) for old in receipts[:at])]
        return distinct[1:]

    @property
    def outcome_if_reopened(self) -> Outcome | None:
        """For a call that failed. An effect's receipt may have come since, and then it must not be sent again."""
        receipt = self.receipt if self.site.kind == "effect" else None
        return None if receipt is None else Outcome(receipt if len(receipt) else Raw(b"null"))

    @property
    def is_in_doubt(self) -> bool:
        """Unknown, or resolved as failed, which says nothing of what happened."""
        return self.receipt is None and any(each.state == "unknown" for each in self.attempts)

    @property
    def outlives_await(self) -> bool:
        """Whether the call runs on when its await is cancelled. One that a limit has held back all along does not."""
        return outlives_await(self.site.kind) and not ((self.is_postponed and not self.attempts) or self.is_rewound)


def outlives_await(kind: str) -> bool:
    return kind in ("effect", "child")


class Wait(Struct, frozen=True, gc=False):
    """A place in a limit's queue."""

    on: int
    position: int
    lender: str
    why: str
    invited: float | None = None  # from when it may ask again; 0 for at once
    lapses: float | None = None
    fence: int = 0  # the run's, when it was invited


class Permit(Struct, frozen=True, gc=False):
    """What a run or a call has of its limits. It has been admitted, unless it has a `wait`."""

    uses: tuple[Use, ...]
    attempt: int
    seats: tuple[Seat, ...]
    wait: Wait | None
    is_unknown: bool  # it counts towards `max_unknown`
    is_cancelled: bool = False


class Signal(NamedTuple):
    revision: int
    time: float
    event: Signalled


class Run(Struct, eq=False):
    ref: RunRef
    start: Started
    created: float
    changed: float  # its listing
    latest: float  # the highest time on any event
    revision: int = 1
    generation: int = 1
    base: int = 0  # the revision before this generation's first event
    first_call: int = 1
    first_arguments: str = ""  # a preview of the first generation's, if this is a later one
    earlier_children: list[RunRef] = []
    earlier_waits: list[str] = []
    owner: str | None = None
    fence: int = 0
    crashes: int = 0  # since it last advanced
    released: str = ""  # why its last owner let go
    wakes_at: float | None = None  # for a timer or a retry, if it was released to wait
    played: int = 0  # the turns that its workflow had been given when its last owner let go
    began: float = 0.0  # when it was first claimed
    times_out: float | None = None  # when its workflow's timeout runs out
    timers_from: float | None = None  # no asyncio timer counts time before this; None until the next claim
    parked: bool = False
    recheck_at: float | None = None
    woken: bool = False  # others have moved it since it was claimed, which an owner may not see before it lets go
    blocked: Blocked | None = None
    cancelled_at: float | None = None
    cancelled_by: str = ""
    end: Outcome | None = None
    usage: Usage = NO_USAGE
    causes: list[int] = []
    calls: dict[int, Call] = {}
    turns: list[Turn] = []
    inbox: dict[int, Signal] = {}
    set_aside: list[tuple[Signal, str]] = []
    awaiting: dict[RunRef, str] = {}
    stuck_on: dict[RunRef, str] = {}  # those of `awaiting` that are unknown or blocked
    watchers: dict[RunRef, Watched] = {}
    nested: dict[RunRef, tuple[int, int]] = {}  # runs that its bodies and threads called: the call, and the revision
    users: tuple[RunRef, ...] = ()  # other runs that have its outcome
    rewinds: int = 0
    dropped: set[RunRef] = set()  # the runs that it called before a rewind, and may have called again since
    unclaimed: dict[int | RunRef, tuple[Receipt, ...]] = {}  # by the call or the child that would claim them
    undo: RunRef | None = None  # the run that reverses its effects
    signal_ids: set[str] = set()
    approvals: set[str] = set()  # the names of those asked for
    findings: list[str] = []  # duplicates and contradictions shown by late results
    uses: tuple[Use, ...] = ()  # the workflow's own limits
    permits: dict[int, Permit] = {}  # by call, and 0 for the run's own
    # Calls by what they need, so that no question about the run has to scan them all.
    in_flight: dict[int, Call] = {}
    troubled: dict[int, Call] = {}  # unknown, stalled, retrying or lacking a result
    waits: dict[int, Call] = {}
    children: dict[int, Call] = {}  # runs whose result it has yet to get
    _copied: set[int] | None = None  # in a fork: the calls that are its own, and no longer shared

    def fork(self) -> "Run":
        """A copy to fold further events into. Calls are shared until `edit` is asked for them."""
        copies = {name: getattr(self, name).copy() for name in _COLLECTIONS}
        return structs.replace(self, _copied=set(), **copies)

    def edit(self, number: int) -> Call | None:
        """The call, in a form that may be changed."""
        call = self.calls.get(number)
        if call is not None and self._copied is not None and number not in self._copied:
            self._copied.add(number)
            call = self.calls[number] = structs.replace(call, attempts=tuple(map(structs.replace, call.attempts)))
            for index in (self.in_flight, self.troubled, self.waits, self.children):
                if number in index:
                    index[number] = call
        return call

    def reopen(self) -> None:
        """For a retry or a rewind: it has not ended, and is not blocked."""
        if self.end is not None:  # or a late retry would only get the run cancelled, for good
            self.times_out = None
        self.end, self.blocked, self.crashes, self.released, self.causes = None, None, 0, "", []
        self.timers_from = None
        self.usage = structs.replace(self.usage, held_by=None)  # it asks again: its holder may have been cancelled

    def unknown_calls(self) -> list[Call]:
        return [call for call in self.troubled.values() if call.is_unknown]

    def effects_in_flight(self) -> list[Call]:
        return [call for call in self.in_flight.values() if call.site.kind == "effect"]

    def awaited_children(self, status: str) -> list[RunRef]:
        """Those that were last seen as unknown, or as blocked."""
        return [child for child, saw in self.stuck_on.items() if saw == status]

    def arguments_of(self, call: Call) -> Raw:
        """An effect's arguments, whole."""
        return self.start.arguments if self.start.once else call.intent.arguments if call.intent else ABSENT

    def signal_for(self, call: Call) -> Signal | None:
        """The signal that an open wait would consume: the one sent to it, or else the earliest of its name.

        An approval takes only the one sent to it.
        """
        if call.site.kind != "wait":
            return None
        named = [signal for signal in self.inbox.values() if signal.event.name == call.site.name]
        addresses = (call.number,) if is_approval(call) else (call.number, None)
        return next((signal for to in addresses for signal in named if signal.event.to == to), None)


_COLLECTIONS = [each.name for each in structs.fields(Run) if each.default_factory is not NODEFAULT]


def is_approval(call: Call) -> bool:
    return call.waiting is not None and call.waiting.approval


def wait_id(call: Call) -> str:
    return f"{call.site.name}#{call.number or f'r{call.revision}'}"
