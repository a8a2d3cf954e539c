"""Notices that a replay is stuck. A `def` workflow is judged call by call, but tasks and threads must be waited for.

A replay that has not advanced for `replay_timeout` blocks its run. If it is waiting on a timer, a long sleep may only
have been added to the code. So its timers are first *hurried*, fired at once, and it gets as long again.
"""

from typing import Literal

from surefoot.core.ownership import Ownership
from surefoot.core.run import Turn

_LONGEST_UNRECORDED_TIMER = 3600.0
_MOST_HURRIED = 1000
_LONGEST_TICK = 0.5


class ReplayTimeout:
    def __init__(self, own: Ownership, seconds: float) -> None:
        self._own = own
        self._seconds = seconds
        self.advanced()

    def advanced(self) -> None:
        self._advanced_at = self._ticked_at = self._own.monotonic
        self._hurried = 0
        self.is_hurrying = False
        self.mismatch = ""  # as it stood before any timer was hurried

    def tick(self) -> None:
        """A long gap between ticks means that the process was frozen, and that time is not the replay's."""
        self._advanced_at += max(self._own.monotonic - self._ticked_at - _LONGEST_TICK, 0.0)
        self._ticked_at = self._own.monotonic

    def is_over(self, turn: Turn | None) -> bool:
        """`turn` is the next on record. The replay also gets the time that it took live."""
        patience = self._seconds * (2 if self.is_hurrying else 1)
        return self._own.monotonic >= self._advanced_at + patience + (turn.lasted if turn else 0.0)

    def verdict(self, is_on_a_timer: bool, records_timers: bool) -> Literal["wait", "hurry", "block"]:
        """Once it `is_over`."""
        if not is_on_a_timer:
            return "block"
        if records_timers:
            return "block" if self.is_hurrying else "hurry"
        run = self._own.run  # an unrecorded timer takes its full time again
        history_took = min(run.latest - run.created + 1, _LONGEST_UNRECORDED_TIMER)
        return "wait" if self._own.monotonic - self._advanced_at < history_took else "block"

    def hurry(self, mismatch: str) -> None:
        self.is_hurrying, self.mismatch = True, mismatch

    def count_hurried(self) -> bool:
        """False once so many timers have fired in vain that the workflow must be polling."""
        self._hurried += 1
        return self._hurried <= _MOST_HURRIED
