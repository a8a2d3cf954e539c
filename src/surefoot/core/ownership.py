"""What all parts of a run's machine know: the run, the time, the lease, and why it is stopping, if it is."""

from typing import NamedTuple

from surefoot.core import events
from surefoot.core.errors import StoreError
from surefoot.core.limits import storable_text
from surefoot.core.messages import StopRun
from surefoot.core.phases import INTERRUPTIONS, Stop
from surefoot.core.run import Run


class Options(NamedTuple):
    lease: float
    replay_timeout: float
    is_resident: bool  # a caller is waiting for the run, so it stays owned through its waits
    may_cache: bool
    is_async: bool


class Ownership:
    def __init__(self, run: Run, lease: float, claimed_at: float) -> None:
        self.now = self.monotonic = 0.0
        self.stop: StopRun | None = None  # the first reason stands, unless the run is then lost
        self.is_interrupted = False
        self.has_returned = False
        self._lease = lease
        self.claimed(run, claimed_at)

    def claimed(self, run: Run, claimed_at: float) -> None:
        self.run = run  # holds synced events only
        self.fence = run.fence
        self.claim_revision = run.revision
        self.renewed(claimed_at)

    def renewed(self, started: float) -> None:
        """The lease is counted from before the store's own count began, so that it ends here first."""
        self.lease_until = started + self._lease

    def committed(self, run: Run) -> None:
        self.run = run

    def set_time(self, now: float, monotonic: float) -> None:
        self.now, self.monotonic = now, monotonic

    def returned(self) -> None:
        self.has_returned = True

    def begin_stop(self, stop: StopRun) -> None:
        if self.stop is None or stop.reason is Stop.LOST:
            self.stop = stop
        self.is_interrupted |= stop.reason in INTERRUPTIONS


def blocking(reason: str, call: int | None = None, misfit: int | None = None) -> StopRun:
    return StopRun(Stop.BLOCKED, blocked=events.Blocked(reason=storable_text(reason, 2000), call=call, misfit=misfit))


def failing(error: BaseException) -> StopRun:
    """Surefoot itself cannot go on. That is never the outcome of a call or of the run."""
    return StopRun(Stop.DRAINED if isinstance(error, StoreError) and error.transient else Stop.CRASHED, error)
