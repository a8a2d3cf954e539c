import pytest

from surefoot.core.moves import Policy
from surefoot.core.supervision import Action, Progress, decide
from tests.support.histories import cases

WARNED = {"warned": True}

# What differs from a deadline of 10 s and a grace of 2 s, and from an announced attempt that began at 0;
# then the next action and its time.
ACTIONS = {
    "a slow step is announced": ({}, {"announced": False}, Action.ANNOUNCE, 0.2),
    "later, if it has not been entered": ({}, {"announced": False, "has_entered": False}, Action.ANNOUNCE, 2),
    "silence is a stall": ({}, {}, Action.WARN, 10),
    "progress puts it off": ({}, {"progressed": 7}, Action.WARN, 17),
    "but not the cap": ({"timeout": 12}, {"progressed": 7}, Action.TIME_OUT, 12),
    "a stall is retried after the grace": ({"on_stall": "retry"}, WARNED, Action.RETRY, 12),
    "or cancels the run": ({"on_stall": "cancel"}, WARNED, Action.CANCEL_RUN, 12),
    "a cancel abandons a step at once": ({}, {"cancelled": 3}, Action.ABANDON, 3),
    "an effect gets time to finish": ({}, {"cancelled": 3, "is_effect": True}, Action.ABANDON, 8),
    "or its grace, if longer": ({"grace": 6}, {"cancelled": 3, "is_effect": True}, Action.ABANDON, 9),
}
NO_ACTION = {
    "no deadline": ({"deadline": None}, {}),
    "a stall that is waited out": ({}, WARNED),
    "a second stall": ({"on_stall": "retry"}, WARNED | {"may_retry": False}),
}


def decision(policy, attempt, now):
    usual = {"began": 0, "progressed": 0, "announced": True, "has_entered": True}
    return decide(Policy(**{"deadline": 10, "grace": 2} | policy), Progress(**usual | attempt), now)


@pytest.mark.parametrize(("policy", "attempt", "action", "time"), **cases(ACTIONS))
def test_an_action_comes_at_its_time_and_no_sooner(policy, attempt, action, time):
    assert (decision(policy, attempt, time - 0.01), decision(policy, attempt, time)) == (time, action)


@pytest.mark.parametrize(("policy", "attempt"), **cases(NO_ACTION))
def test_nothing_is_ever_due(policy, attempt):
    assert decision(policy, attempt, 999) is None


def test_progress_during_the_grace_ends_a_stall():
    assert decision({"on_stall": "cancel"}, WARNED | {"progressed": 11}, 12) is Action.RESUME


# Reports as (message, done), and whether the last is progress.
REPORTS = {
    "a first message": ([("a", None)], True),
    "the same message": ([("a", None), ("a", None)], False),
    "another message": ([("a", None), ("b", None)], True),
    "a first count, even of zero": ([("", 0)], True),
    "a higher count": ([("a", 1), ("a", 2)], True),
    "the same count with another message": ([("a", 1), ("b", 1)], False),
    "a count that falls and recovers": ([("", 5), ("", 1), ("", 4)], False),
}


@pytest.mark.parametrize(("reports", "is_new"), **cases(REPORTS))
def test_only_something_new_is_progress(reports, is_new):
    attempt = Progress(began=0, progressed=0)
    answers = [attempt.report(message, done, None, now) for now, (message, done) in enumerate(reports, 1)]
    assert (answers[-1], attempt.progressed == len(reports)) == (is_new, is_new)
