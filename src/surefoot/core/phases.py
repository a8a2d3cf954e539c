"""The phases of one ownership of a run, and the reasons for which it stops. docs/architecture.md shows these tables."""

import enum
from typing import Literal, NamedTuple


class Phase(enum.StrEnum):
    RUNNING = "running"  # replaying its history, and then making new calls
    STOPPING = "stopping"  # starting nothing, while the calls in flight end
    RELEASING = "releasing"  # its last write is on its way
    SUSPENDING = "suspending"  # likewise, but its workflow will be kept
    CACHED = "cached"  # nobody owns it, and its workflow waits in memory
    WAKING = "waking"  # that workflow has moved, and the run is being claimed again
    UNWINDING = "unwinding"  # nobody owns it, and its workflow's code is being ended
    ENDED = "ended"


TRANSITIONS: dict[tuple[Phase, str], Phase] = {
    (Phase.RUNNING, "the workflow ends, or there is a reason to stop"): Phase.STOPPING,
    (Phase.RUNNING, "every call only waits"): Phase.SUSPENDING,
    (Phase.STOPPING, "no call is in flight"): Phase.RELEASING,
    (Phase.RELEASING, "the result is refused"): Phase.STOPPING,
    (Phase.RELEASING, "the run is released"): Phase.UNWINDING,
    (Phase.SUSPENDING, "the run is released"): Phase.CACHED,
    (Phase.CACHED, "the workflow moves"): Phase.WAKING,
    (Phase.CACHED, "the run is claimed"): Phase.RUNNING,
    (Phase.CACHED, "there is a reason to stop"): Phase.UNWINDING,
    (Phase.WAKING, "the run is claimed"): Phase.RUNNING,
    (Phase.WAKING, "there is a reason to stop"): Phase.UNWINDING,
    (Phase.UNWINDING, "the workflow's code has ended, or a second has passed"): Phase.ENDED,
}


class Stop(enum.StrEnum):
    """Why an owner stops. The value is stored in `run.released`."""

    PARKED = "parked"  # an effect is unknown
    BLOCKED = "blocked"
    CANCELLED = "cancelled"
    WAITING = "waiting"  # a worker will wake it
    DRAINED = "drained"  # the worker is leaving, or the store is down
    INTERRUPTED = "interrupted"  # Ctrl-C, or its caller was cancelled
    CRASHED = "crashed"  # the program's code raised SystemExit or the like
    LOST = "lost"  # another owner has the run
    FINISHED = "finished"


class Stopping(NamedTuple):
    """What a stop does to work in progress. Effects in flight always run on, and are recorded."""

    steps: Literal["finish", "abandon"]
    unknown_effects: Literal["settle", "settle without pausing", "leave"]
    children: Literal["run until they wait", "drain", "interrupt"]


STOPS: dict[Stop, Stopping] = {
    Stop.PARKED: Stopping("finish", "settle", "run until they wait"),
    Stop.BLOCKED: Stopping("finish", "leave", "run until they wait"),
    Stop.CANCELLED: Stopping("abandon", "settle without pausing", "drain"),
    Stop.WAITING: Stopping("finish", "leave", "interrupt"),
    Stop.DRAINED: Stopping("finish", "leave", "drain"),
    Stop.INTERRUPTED: Stopping("abandon", "leave", "interrupt"),
    Stop.CRASHED: Stopping("abandon", "leave", "interrupt"),
    Stop.LOST: Stopping("abandon", "leave", "interrupt"),
    Stop.FINISHED: Stopping("finish", "leave", "interrupt"),
}
INTERRUPTIONS = frozenset(reason for reason, does in STOPS.items() if does[:2] == ("abandon", "leave"))
