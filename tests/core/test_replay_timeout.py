from surefoot.core.ownership import Ownership
from surefoot.core.replay_timeout import ReplayTimeout
from tests.support.histories import owned


def is_over_after(ticks):
    own = Ownership(owned(), 10.0, 0.0)
    own.set_time(0.0, 0.0)
    timeout = ReplayTimeout(own, 3.0)
    for time in ticks:
        own.set_time(time, time)
        timeout.tick()
    return timeout.is_over(None)


def test_the_time_that_a_process_was_frozen_does_not_count_against_its_replay():
    assert is_over_after([0.25 * n for n in range(13)])
    assert not is_over_after([0.25, 600.0])
    assert is_over_after([0.25, *(600.0 + 0.25 * n for n in range(10))])
