"""Where a rewind cuts a history that has timers and cancels in it."""

import pytest
from msgspec import structs

from surefoot.core import events, rewind
from tests.support.histories import cases, intent, owned, returned, site, waiting

BEFORE = [100, events.Fired(timer="1/sleep/1", at=100, turn=0), 101, returned(call=1, began=100.5)]
AFTER_THE_CLOCK_WAS_SET_BACK = {
    "a wait": waiting(call=2),
    "an effect": intent(call=2),
    "a step": returned(call=2, began=49.0),
    "a step that waits for a limit": events.Postponed(2, returned(call=2).site),
    "a step that is still running": events.Began(2, returned(call=2).site, attempt=1, at=49.0, deadline=None),
}


def cut(run, number):
    found = rewind.cut(run, run.calls[number])
    return found.turns, [call.number for call in found.calls]


@pytest.mark.parametrize("target", **cases(AFTER_THE_CLOCK_WAS_SET_BACK))
def test_a_clock_that_was_set_back_drops_nothing_from_before_the_call(target):
    assert cut(owned(*BEFORE, 50, target), 2) == (2, [2])


@pytest.mark.parametrize(("began", "turns"), [(99.0, 0), (100.5, 1)])
def test_a_timer_that_fired_while_a_quick_step_ran_is_dropped_with_it(began, turns):
    assert cut(owned(*BEFORE[:-1], structs.replace(BEFORE[-1], began=began)), 1) == (turns, [1])


def test_no_turn_is_kept_whose_call_is_dropped():
    """Call 2 had its receipt before calls 3 and 4 were made, but they were cancelled before it was handed over."""
    cancels = [events.Detached(call, site("step", call), turn=call - 2) for call in (3, 4)]
    run = owned(returned(call=1), intent(call=2), returned(call=2), *cancels)
    assert [turn.call for turn in run.turns] == [1, 3, 4, 2]
    assert cut(run, 4) == (1, [2, 3, 4])
