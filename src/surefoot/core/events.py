"""The events of a run. They state facts; `fold` decides what each one means.

Their names and fields are the storage format: add, with a default, but never rename or remove.
"""

from typing import Any, Literal

import msgspec
from msgspec import Raw

from surefoot.core import codec
from surefoot.core.chain import Envelope, Inconsistent
from surefoot.core.failures import Failure

CallKind = Literal["step", "effect", "child", "wait", "sleep", "note"]
ABSENT = codec.ABSENT
RULES = 2  # what a new run follows; docs/storage.md says what each number means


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
    once: bool = False  # the run is a single effect
    portable: bool = True  # a worker could supply every argument
    parent: RunRef | None = None
    rules: int = 1  # a run keeps the rules of the release that started it


class Claimed(Event, kw_only=True):
    owner: str
    fence: int


class OwnerLost(Event, kw_only=True):
    """The owner died, or its lease lapsed, at `since`."""

    since: float
    is_dead: bool = False  # otherwise it may only be paused


class Released(Event, kw_only=True):
    why: str


class Parked(Event):
    """Nothing automatic is left to settle an unknown effect."""


class Blocked(Event, kw_only=True):
    reason: str
    call: int | None = None


class Retried(Event, kw_only=True):
    by: str


class CancelRequested(Event, kw_only=True):
    by: str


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


class Stalled(CallEvent, kw_only=True):
    attempt: int


class Resumed(CallEvent, kw_only=True):
    attempt: int


class GaveUp(CallEvent, kw_only=True):
    attempt: int
    why: Literal["stall", "timeout", "cancel", "interrupt"]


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


class Signalled(Event, kw_only=True):
    name: str
    value: Raw
    by: str
    to: int | None = None  # the wait that it answers, if one was open


class Woke(CallEvent, kw_only=True):
    signal: int | None = None  # the revision of the signal consumed; None when the time ran out


class SetAside(Event, kw_only=True):
    signal: int
    reason: str


# Parents and children


class Called(CallEvent, kw_only=True):
    child: RunRef


class Awaiting(Event, kw_only=True):
    """The run cannot go on until `child` leaves the status in which it was seen."""

    child: RunRef
    saw: str


class Watched(Event, kw_only=True):
    by: RunRef
    saw: str


class Told(Event, kw_only=True):
    watchers: list[RunRef]


class Nudged(Event, kw_only=True):
    child: RunRef


def _snake_case(name: str) -> str:
    return "".join(f"_{char.lower()}" if char.isupper() else char for char in name)[1:]


TYPE_NAMES: dict[type[Event], str] = {
    kind: "run." + _snake_case(name)
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, Event) and kind not in (Event, CallEvent)
}
_DECODERS: dict[str, Any] = {name: msgspec.json.Decoder(kind).decode for kind, name in TYPE_NAMES.items()}
_encode = msgspec.json.Encoder().encode


def wrap(event: Event, time: float, stamp: int) -> Envelope:
    name, data = TYPE_NAMES[type(event)], _encode(event)
    if type(event) is not Returned or not len(event.value):
        _DECODERS[name](data)  # an event that could not be read back would block its run for good
    return Envelope(name, time, stamp, Raw(data))


def unwrap(envelope: Envelope) -> Event:
    try:
        event: Event = _DECODERS[envelope.type](envelope.data)
    except KeyError:
        raise Inconsistent(f"this Surefoot does not know the event {envelope.type!r}; upgrade it") from None
    except msgspec.DecodeError as error:
        raise Inconsistent(f"it is not a valid {envelope.type} event: {error}") from None
    return event
