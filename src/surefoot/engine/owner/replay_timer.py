"""Gives up on an async replay that has stopped moving. Unlike a `def` workflow, it cannot be judged call by call."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from surefoot.core.replay import Replay
from surefoot.engine.context import Scope
from surefoot.engine.courier import Courier
from surefoot.engine.system import Timer

if TYPE_CHECKING:
    from surefoot.engine.owner.execution import Execution

_LONGEST_ASYNCIO_TIMER = 3600.0


class ReplayTimer:
    def __init__(self, execution: "Execution", replay: Replay, scope: Scope, give_up: Callable[[], None]) -> None:
        self._execution = execution
        self._system = execution.engine.system
        self._replay = replay
        self._scope = scope
        self._give_up = give_up
        self.recorded_turns = execution.journal.synced_turns
        self._timer: Timer | None = None

    def start(self, courier: Courier) -> None:
        self.stop()
        self._courier = courier
        self._advanced_at = self._system.monotonic()
        self._check()

    def advance(self) -> None:
        if self._timer is not None:
            self._advanced_at = self._system.monotonic()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _check(self) -> None:
        execution, timeout = self._execution, self._execution.engine.settings.replay_timeout
        with execution.mutex:
            turn = self._replay.next_turn(execution.history.run, self.recorded_turns)
        until = self._advanced_at + timeout + (turn.lasted if turn else 0)
        if execution.halted or not (turn or self._replay.unmatched):
            self._timer = None
        elif self._system.monotonic() < until:
            self._timer = self._system.at(until, self._check)
        elif self._is_on_an_asyncio_timer():
            self._timer = self._system.later(timeout, self._check)
        else:
            self._give_up()

    def _is_on_an_asyncio_timer(self) -> bool:
        """A sleep or a timeout takes its full time again on replay, but no longer than the history took."""
        run, waited = self._execution.history.run, self._system.monotonic() - self._advanced_at
        is_plausible = waited < min(run.latest - run.created + 1, _LONGEST_ASYNCIO_TIMER)
        return is_plausible and self._courier.has_timers(self._scope)
