"""Lets a worker put down a run whose calls are all waiting, so that a long wait holds no thread, task or lease."""

import functools
from typing import TYPE_CHECKING, Any

from surefoot.engine.flow import Promise, first
from surefoot.engine.owner.halts import Halt

if TYPE_CHECKING:
    from surefoot.engine.owner.execution import Execution
    from surefoot.engine.owner.handover import Handover

_LONGEST_NAP = 0.1  # a worker sits through a sleep this short rather than replay the run
_SETTLE_SECONDS = 0.02  # an async workflow must be still for this long to be suspended
_CLOCK_CHECK_SECONDS = 60.0


async def rest(execution: "Execution", changed: Promise[Any], until: float | None) -> None:
    """Wait for a change or a time."""
    system = execution.engine.system
    delay = None if until is None else max(until - system.now(), 0.001)
    is_long = delay is None or delay > _LONGEST_NAP
    with execution.mutex:
        execution.resting += is_long
    try:
        consider(execution, changed)
        # Timers ignore the wall clock, which may be set or may run on while the machine sleeps.
        await first(changed, timeout=delay and min(delay, max(_CLOCK_CHECK_SECONDS, delay / 4)), clock=system)
    finally:
        with execution.mutex:
            execution.resting -= is_long


def consider(execution: "Execution", changed: Promise[Any] | None = None) -> None:
    calls = execution.calls
    if calls is None or not _is_idle(execution):
        return
    handover = calls.handover
    if handover.courier is not None and not calls.is_blocking:
        check = functools.partial(_suspend_if_still, execution, handover, handover.activity)
        execution.engine.system.later(_SETTLE_SECONDS, functools.partial(handover.courier.post, check))
    elif changed is None or not changed.done:
        execution.halt(Halt.WAITING)


def _is_idle(execution: "Execution") -> bool:
    if execution.request.is_resident or execution.halted or execution.returned:
        return False
    return 0 < execution.resting == len(execution.flows)


def _suspend_if_still(execution: "Execution", handover: "Handover", activity: int) -> None:
    if activity != handover.activity or not _is_idle(execution):
        return
    if handover.is_at_rest():
        execution.halt(Halt.WAITING)
    else:
        execution.engine.system.later(_LONGEST_NAP, functools.partial(consider, execution))
