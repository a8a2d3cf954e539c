"""The reasons for which an owner stops driving a run."""

import enum


class Halt(enum.StrEnum):
    """Calls in flight finish and are recorded, except where it says otherwise."""

    PARKED = "parked"
    BLOCKED = "blocked"
    WAITING = "waiting"  # suspended, to be woken by a worker
    CANCELLED = "cancelled"  # steps are abandoned
    DRAINED = "drained"
    INTERRUPTED = "interrupted"  # steps are abandoned
    CRASHED = "crashed"  # the program's code raised SystemExit or the like
    LOST = "lost"  # another owner has the run
    FINISHED = "finished"


class Unwind(BaseException):
    """Unwinds a `def` workflow that has halted. Catching it changes nothing: every further call is refused."""
