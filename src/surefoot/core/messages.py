"""What a run's machine is told (inputs), and what it asks for in return (commands).

A `handle`, `waiter`, `thread_job`, `job` or `reply` belongs to the engine. The machine only hands it back.
"""

import enum
from collections.abc import Collection, Sequence
from typing import Any, Literal

from msgspec import Raw, Struct

from surefoot.core import events
from surefoot.core.events import ABSENT, CallKind, Event, RunRef, Site
from surefoot.core.failures import Failure
from surefoot.core.moves import Policy
from surefoot.core.phases import Stop
from surefoot.core.run import Call, Outcome, Run, Signal
from surefoot.core.updates import FeedItem


class CallSpec:
    """What the machine needs to know of a call."""

    kind: CallKind
    name: str
    fingerprint = ""
    preview = ""
    by_name = False  # a step that may be answered by a recorded one with other arguments
    repeats_as: str | None = None  # see `Site`
    is_isolated = False  # its body runs in a subprocess, which can be killed
    policy: Policy | None = None  # a step or an effect with a body
    uses: tuple[events.Use, ...] = ()  # its limits
    intent: events.Intent  # an effect's, less what the machine fills in
    waiting: events.Waiting  # likewise for a wait or a sleep
    seconds: float | None = None  # how long that may last
    child: RunRef | None = None  # the run whose result it waits for
    note: Raw = ABSENT  # a note's fresh value
    unnoted: Raw = ABSENT  # its value where the history passed this point without one

    def admission(self, start: events.Intent | events.Began) -> Any:
        """A job that records the start of an attempt if its limits have room, and otherwise queues the call."""
        raise NotImplementedError


class Caller(enum.Enum):
    TASK = enum.auto()  # awaits the call, and gets its outcome in turn
    OWN_THREAD = enum.auto()  # blocks the workflow
    OTHER_THREAD = enum.auto()  # blocks a thread that the workflow started


class Ticket(Struct, eq=False):
    """One await of a call, and the input that says it was made.

    A call has several if an await was cancelled and an identical call took it up.
    """

    spec: CallSpec
    caller: Caller
    waiter: Any = None
    thread_job: Any = None  # the handle of the one that made the call
    number: int = 0  # this and the next two are assigned when it is matched
    site: Site = Site("step", "", "", 0)
    nth: int = 0
    cancelled: bool = False

    def assign(self, number: int, site: Site, nth: int) -> None:
        self.number, self.site, self.nth = number, site, nth

    def cancel(self) -> None:
        self.cancelled = True


class AttemptRef(Struct, eq=False, gc=False):
    """Names one attempt to the machine."""

    call: int
    number: int


# Commands


class Append(Struct, eq=False):
    """Write events, all or none, if the rules still permit them. The rest is done in the same transaction."""

    events: Sequence[Event] = ()
    call: int = 0  # the open call that waits for this write
    job: Any = None  # may write other streams, and returns more events
    feed: tuple[bytes, list[FeedItem], int | None] | None = None  # the attempts' report, new items, and rows to keep
    cancels_by: str = ""  # cancel the run and its children
    renews_from: float | None = None  # renew the lease, which then counts from this time
    admits: int = 0  # a call's attempt, which budgets and `max_repeats` may refuse
    admitting: Any = None  # that call's ticket
    placed: int = 0  # how many of the events are turns that were played already
    is_barrier: bool = False  # no call starts until it is synced
    is_last: bool = False  # it ends this ownership
    reply: Any = None


class StartWorkflow(Struct):
    pass


class StartBody(Struct):
    ticket: Ticket
    attempt: AttemptRef
    key: str  # empty for a step, whose key is seldom wanted
    arguments: Raw  # those of an effect's first intent


class AbandonBody(Struct):
    attempt: AttemptRef


class Perform(Struct):
    """Do the next part of a call that needs the store or the program's code, and answer with `Performed`."""

    ticket: Ticket
    call: Call | None
    signal: Signal | None = None  # for a wait: the one to check
    is_awaited: bool = False  # for a child: it will nudge this run
    prepares: bool = False  # for an isolated body: have a subprocess ready


class StopChildren(Struct):
    """Stop what each `Perform` in progress is waiting for."""

    reason: Stop
    gives_up: bool = False


class Deliver(Struct):
    ticket: Ticket
    outcome: Outcome
    call: Call | None = None
    time: float | None = None  # the workflow's clock moves on to this


class Refuse(Struct):
    """The run has stopped, so the await gets no outcome."""

    ticket: Ticket


class FireTimer(Struct):
    handle: Any
    time: float


class CancelJob(Struct):
    """Keep a thread job from starting, if it has not."""

    handle: Any


class ReleaseTimers(Struct):
    """From now on the workflow's timers are the event loop's own."""


class AskIdle(Struct):
    """Answer with `Idle` once the workflow has nothing ready to run."""


class SetAlarm(Struct):
    """Send a `Tick` at this monotonic time, in place of any alarm set before."""

    at: float


class Rest(Struct):
    """The run only waits but cannot be released, so it needs no worker slot. Or that is over."""

    is_resting: bool


class Wake(Struct):
    """The workflow of a released run has moved. Claim the run again."""


class Unwind(Struct):
    """End the workflow's code."""


class Done(Struct):
    """This ownership is over. If the run `is_cached`, its workflow stays in memory and can be resumed."""

    is_cached: bool = False


Command = (
    Append
    | StartWorkflow
    | StartBody
    | AbandonBody
    | Perform
    | StopChildren
    | Deliver
    | Refuse
    | FireTimer
    | CancelJob
    | ReleaseTimers
    | AskIdle
    | SetAlarm
    | Rest
    | Wake
    | Unwind
    | Done
)


# Inputs from the workflow, besides `Ticket`


class AwaitCancelled(Struct):
    ticket: Ticket


class TimerSet(Struct):
    handle: Any
    label: str  # what it will call
    length: float | None  # None for a thread job, which is due when it ends


class TimerCancelled(Struct):
    handle: Any


class TimerElapsed(Struct):
    """It is due now, whatever the clock says."""

    handle: Any


class JobCalledOff(Struct):
    """`CancelJob` came in time, and the job will never start."""

    handle: Any


class JobEnded(Struct):
    handle: Any


class LoopUsed(Struct):
    """The workflow awaits on this loop from now on. Unless it `is_hooked`, its timers cannot be seen."""

    is_hooked: bool


class Idle(Struct):
    pass


class WorkflowEnded(Struct):
    value: Raw = ABSENT
    failure: Failure | None = None
    causes: Sequence[Ticket] = ()  # the awaits whose errors led to the failure
    next_start: events.Started | None = None  # it continues as new


class Flag(Struct):
    reason: str


# Inputs from bodies


class BodyEnded(Struct):
    attempt: AttemptRef
    event: events.Returned | events.Raised  # less what the machine fills in
    stop: "StopRun | None" = None  # what ended it stops the run too


class Progressed(Struct):
    attempt: AttemptRef
    message: str
    done: float | None
    total: float | None


class Emitted(Struct):
    """Each value with its attempt and its monotonic time. One that could not be stored is empty."""

    values: Sequence[tuple[AttemptRef, bytes, float]]


class Spend(Struct):
    attempt: AttemptRef
    amounts: events.Amounts


class Performed(Struct):
    ticket: Ticket
    write: Append | None = None
    stop: "StopRun | None" = None


class KeepOpen(Struct):
    """A body stopped awaiting an effect, and the run must not end before that does. Or it has now ended."""

    change: Literal[1, -1]


# Inputs from the engine. It may also pass an `Append` on behalf of a body.


class Begin(Struct):
    pass


class Committed(Struct):
    run: Run | None  # None after an error
    writes: Sequence[Append]
    permitted: Sequence[bool]
    news: Sequence[Event] = ()  # every event that a transaction added or found
    error: BaseException | None = None


class Tick(Struct):
    unstarted: Collection[AttemptRef] = ()  # their bodies are waiting for a busy event loop
    lost: Collection[AttemptRef] = ()  # their event loop has closed


class Heartbeat(Struct):
    pass


class Renewed(Struct):
    fence: int
    started: float


class StopRun(Struct):
    reason: Stop
    error: BaseException | None = None  # for the caller; never recorded
    blocked: events.Blocked | None = None
    gives_up: bool = False  # on effects in flight too, which become unknown


class Unattended(Struct):
    """Nobody waits for the run in this process any more, so it may be released when it only waits."""


class Resumed(Struct):
    """A cached run was claimed again."""

    run: Run
    news: Sequence[Event]
    claimed_at: float


class Abort(Struct):
    """Surefoot's own code failed or was interrupted, so nothing that the machine holds can be trusted."""

    stop: StopRun
