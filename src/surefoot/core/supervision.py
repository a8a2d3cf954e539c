"""When an attempt is stalled, and what is done about it: a pure function of what it reported and the time.

Three clocks run apart. The lease says that the owner is alive, and is not seen here. The deadline counts seconds
without progress. The timeout is a hard cap. Heartbeats move neither.
"""

import enum
import math

import msgspec

from surefoot.core.moves import Policy

ANNOUNCE_AFTER = 0.2  # a step that ends sooner is recorded by its result alone
ANNOUNCE_QUEUED_AFTER = 2.0  # announcing bodies that only wait for a busy event loop would make it busier
EFFECT_CANCEL_GRACE = 5.0  # giving up on an effect leaves it unknown, so after a cancel it gets time to finish


class Action(enum.Enum):
    ANNOUNCE = enum.auto()
    WARN = enum.auto()
    RESUME = enum.auto()
    RETRY = enum.auto()
    CANCEL_RUN = enum.auto()
    TIME_OUT = enum.auto()
    ABANDON = enum.auto()  # the run was cancelled


class Progress(msgspec.Struct, gc=False):
    """What one attempt has reported, on a clock that never goes back."""

    began: float
    progressed: float
    is_effect: bool = False
    may_retry: bool = True  # a stall is retried once for each call
    has_entered: bool = False
    announced: bool = False
    warned: bool = False
    cancelled: float | None = None
    message: str | None = None
    done: float | None = None
    total: float | None = None

    def report(self, message: str, done: float | None, total: float | None, now: float) -> bool:
        """Take a progress report. Only something new resets the deadline; returns whether it was."""
        is_new = message != self.message if done is None else self.done is None or done > self.done
        if is_new:
            self.progressed, self.message = now, message
            self.done = self.done if done is None else done
            self.total = self.total if total is None else total
        return is_new


def _announce_after(has_entered: bool) -> float:
    return ANNOUNCE_AFTER if has_entered else ANNOUNCE_QUEUED_AFTER


def first_due(policy: Policy, progress: Progress, has_entered: bool) -> float:
    """Nothing is due before this, unless the run is cancelled. So a quick attempt need never be looked at."""
    return progress.began + min(_announce_after(has_entered), policy.timeout or math.inf, policy.deadline or math.inf)


def decide(policy: Policy, progress: Progress, now: float) -> Action | float | None:
    """The action that is due, or else the time of the next one, or None if there will be none."""
    stalls = None if policy.deadline is None else progress.progressed + policy.deadline
    planned: list[tuple[float, Action]] = []
    if progress.warned and stalls is not None and now < stalls:
        return Action.RESUME
    if not progress.announced:
        planned.append((progress.began + _announce_after(progress.has_entered), Action.ANNOUNCE))
    if progress.cancelled is not None:
        patience = max(policy.grace, EFFECT_CANCEL_GRACE) if progress.is_effect else 0.0
        planned.append((progress.cancelled + patience, Action.ABANDON))
    if policy.timeout is not None:
        planned.append((progress.began + policy.timeout, Action.TIME_OUT))
    if stalls is not None and not progress.warned:
        planned.append((stalls, Action.WARN))
    elif stalls is not None and policy.on_stall == "cancel":
        planned.append((stalls + policy.grace, Action.CANCEL_RUN))
    elif stalls is not None and policy.on_stall == "retry" and progress.may_retry:
        planned.append((stalls + policy.grace, Action.RETRY))
    if not planned:
        return None
    at, action = min(planned, key=lambda plan: plan[0])
    return action if at <= now else at
