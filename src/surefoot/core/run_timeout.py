"""A workflow's `timeout`: the run is cancelled that long after it was first claimed.

Its owner does that. A run without an owner is due then, whatever it waits for, and whoever comes for it cancels it.
"""

from surefoot.core import words
from surefoot.core.run import Run

CLOCK_CHECK_SECONDS = 60.0  # an alarm ignores the wall clock, which may be set


def due(run: Run) -> float | None:
    return run.times_out if run.end is None and run.cancelled_at is None else None


def is_over(run: Run, now: float) -> bool:
    at = due(run)
    return at is not None and at <= now


def canceller(run: Run) -> str:
    """Who cancels the run and its children."""
    return f"the timeout of run {run.ref.id!r} ({words.span(run.start.timeout or 0)})"


def why_cancelled(run: Run) -> str:
    has_timed_out = run.times_out is not None and run.cancelled_by == canceller(run)
    return f"it ran past its timeout of {words.span(run.start.timeout or 0)}" if has_timed_out else ""
