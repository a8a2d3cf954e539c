import pytest

from surefoot.core import events, fold
from surefoot.core.chain import Inconsistent
from tests.support.histories import (
    CANCEL,
    CHILD,
    CLAIM,
    DIED,
    LOST,
    ME,
    RECLAIM,
    RETRY,
    SUSPEND,
    awaiting,
    began,
    cases,
    failed,
    finished,
    gave_up,
    history,
    intent,
    owned,
    raised,
    returned,
    settled,
    signalled,
    unknown,
    waiting,
)


def standing(call):
    if call.outcome:
        return "failed" if call.outcome.failure else bytes(call.outcome.value)
    return "unknown" if call.is_unknown else "lacks a result" if call.problem else "open"


# The events, then the states of call 1's attempts, and where the call stands.
ATTEMPTS = {
    "a quick step is one event": ([returned()], ["returned"], b"1"),
    "a step that raised may be retried": ([raised("failed")], ["failed"], "open"),
    "a void attempt is not a failure": ([raised("void")], ["dropped"], "open"),
    "a step over its cap has failed": ([began(), gave_up("timeout")], ["failed"], "open"),
    "a stalled step is dropped": ([began(), gave_up("stall")], ["dropped"], "open"),
    "a step dies with its owner": ([began(), LOST], ["dropped"], "open"),
    "a dropped step's result is not used": ([began(), gave_up("stall"), returned()], ["returned"], "open"),
    "nor is a step's result after a cancel": ([began(), CANCEL, returned()], ["returned"], "open"),
    "an effect in flight is not unknown": ([intent()], ["running"], "open"),
    "an intent without a receipt is unknown": ([intent(), LOST], ["unknown"], "unknown"),
    "so it is after a release": ([intent(), events.Released(why="interrupted")], ["unknown"], "unknown"),
    "and over its cap": ([intent(), gave_up("timeout")], ["unknown"], "unknown"),
    "a refusal is not unknown": ([intent(), raised("not_applied")], ["not_applied"], "open"),
    "a late refusal settles its own attempt": ([intent(), LOST, raised("not_applied")], ["not_applied"], "open"),
    "a later attempt's refusal does not": (
        [*unknown(), intent(2), raised("not_applied", 2)],
        ["unknown", "not_applied"],
        "unknown",
    ),
    "a late receipt settles an effect": ([intent(), LOST, returned()], ["returned"], b"1"),
    "also after a cancel": ([intent(), CANCEL, returned()], ["returned"], b"1"),
    "the first receipt stands": (
        [*unknown(), intent(2), returned(2, value=b"2"), returned(1)],
        ["returned", "returned"],
        b"2",
    ),
    "a receipt that cannot be stored": ([intent(), returned(problem="too big")], ["returned"], "lacks a result"),
    "a person supplies it": ([intent(), returned(problem="big"), settled("applied", value=b"7")], ["returned"], b"7"),
    "resolved as applied": ([*unknown(), settled("applied")], ["unknown"], b"null"),
    "resolved as not applied": ([*unknown(), *unknown(2), settled("not_applied", attempt=2)], ["cleared"] * 2, "open"),
    "resolved as failed": ([*unknown(), settled("fail")], ["unknown"], "failed"),
    "a failure does not replace a result": ([returned(), failed()], ["returned"], b"1"),
}


@pytest.mark.parametrize(("story", "states", "expected"), **cases(ATTEMPTS))
def test_attempts(story, states, expected):
    run = owned(*story)
    assert ([each.state for each in run.calls[1].attempts], standing(run.calls[1])) == (states, expected)
    assert (bool(run.in_flight), bool(run.unknown_calls())) == (states[-1] == "running", expected == "unknown")


FINDINGS = {
    "an only receipt, however late": ([*unknown(), returned()], []),
    "two receipts": ([*unknown(), intent(2), returned(2), returned(1)], ["duplicate"]),
    "equal receipts under a key": ([*unknown(window=9), intent(2), returned(2), returned(1)], []),
    "unequal receipts under a key": ([*unknown(window=9), intent(2), returned(2), returned(value=b"2")], ["duplicate"]),
    "applied after 'not applied'": ([*unknown(), settled("not_applied"), returned()], ["contradiction"]),
    "applied after 'fail'": ([*unknown(), settled("fail"), returned()], ["contradiction"]),
    "the result that was given": ([*unknown(), settled("applied", value=b"1"), returned()], []),
    "another result": ([*unknown(), settled("applied", value=b"2"), returned()], ["contradiction"]),
    "refused after 'applied'": ([intent(), LOST, settled("applied"), raised("not_applied")], ["contradiction"]),
}


@pytest.mark.parametrize(("story", "expected"), **cases(FINDINGS))
def test_what_late_results_show(story, expected):
    assert [finding.partition(":")[0] for finding in owned(*story).findings] == expected


DETACH, ATTACH = events.Detached(1), events.Attached(1)
TURNS = {
    "results in the order of the log": ([returned(call=2), returned()], ["2", "1"]),
    "a cancelled await gets no result": ([intent(), DETACH, returned()], ["cancel 1"]),
    "until it is taken up again": ([intent(), DETACH, returned(), returned(call=2), ATTACH], ["cancel 1", "2", "1"]),
    "a cancel can go before an undelivered result": (
        [began(), returned(call=2), events.Detached(1, turn=0)],
        ["cancel 1", "2"],
    ),
    "a retry goes back to the failed call": ([returned(), failed(2), returned(call=3), finished(2), RETRY], ["1"]),
    "a failure that was caught stands": ([failed(), failed(2), finished(2), RETRY], ["1"]),
    "a retry of a blocked run keeps everything": ([returned(), events.Blocked(reason="x"), SUSPEND, RETRY], ["1"]),
}


@pytest.mark.parametrize(("story", "expected"), **cases(TURNS))
def test_the_order_of_delivery(story, expected):
    assert [f"{'cancel ' * turn.is_cancel}{turn.call}" for turn in owned(*story).turns] == expected


def test_a_run_that_failed_while_a_budget_held_it_is_no_longer_held_once_retried():
    story = [events.HeldBy(run=CHILD), failed()]
    assert owned(*story, once=True).usage.held_by == CHILD
    assert owned(*story, RETRY, once=True).usage.held_by is None


def test_a_retry_reopens_the_failed_call_and_keeps_later_results():
    run = owned(raised("failed"), failed(), intent(call=2), returned(call=2), finished(1), RETRY)
    assert (run.end, standing(run.calls[1]), run.calls[1].round_start) == (None, "open", 1)
    assert (standing(run.calls[2]), run.calls[2].awaited) == (b"1", False)


def test_a_retry_adopts_a_receipt_that_came_after_the_call_had_failed():
    run = owned(*unknown(), settled("fail"), finished(1), returned(), RETRY)
    assert standing(run.calls[1]) == b"1"


# The signal is revision 4.
SIGNALS = {
    "consumed": ([events.Woke(1, signal=4)], b"1", []),
    "timed out": ([events.Woke(1)], "failed", [4]),
    "set aside": ([events.SetAside(signal=4, reason="wrong type")], "open", []),
    "given back by a wait that was cancelled": ([events.Woke(1, signal=4), DETACH], b"1", [4]),
}


@pytest.mark.parametrize(("story", "expected", "inbox"), **cases(SIGNALS))
def test_signals(story, expected, inbox):
    run = owned(waiting(), signalled(to=1), *story)
    assert (standing(run.calls[1]), list(run.inbox)) == (expected, inbox)


def test_a_wait_takes_the_signal_sent_to_it_and_otherwise_the_earliest_of_its_name():
    run = owned(signalled("other"), signalled(), signalled(), waiting(), waiting(call=2), signalled(to=2))
    assert [run.signal_for(call).revision for call in run.waits.values()] == [4, 8]


def test_a_signal_for_a_cancelled_wait_goes_to_the_next():
    run = owned(waiting(), signalled(to=1), DETACH, waiting(call=2))
    assert run.signal_for(run.calls[2]).revision == 4


CRASHES = {
    "each loss counts": ([LOST, RECLAIM, DIED], 2),
    "a release does not": ([SUSPEND], 0),
    "a result starts again": ([LOST, RECLAIM, returned(), LOST], 1),
    "and so does a retry": ([LOST, events.Blocked(reason="x"), RETRY], 0),
}


@pytest.mark.parametrize(("story", "expected"), **cases(CRASHES))
def test_crashes_since_the_run_advanced(story, expected):
    assert owned(*story).crashes == expected


def test_only_a_death_proves_that_a_body_has_stopped():
    assert [owned(intent(), loss).calls[1].attempts[0].stopped for loss in (LOST, DIED)] == [False, True]


def test_a_lone_effect_ends_with_its_receipt_unless_it_was_cancelled():
    run = owned(intent(), returned(), once=True)
    assert (bytes(run.end.value), run.owner) == (b"1", None)
    assert owned(intent(), CANCEL, returned(), once=True).end is None


def test_the_first_cancel_stands():
    run = owned(3, CANCEL, 5, events.CancelRequested(by="bob"))
    assert (run.cancelled_at, run.cancelled_by) == (3, "ann")


def test_a_nudge_wakes_a_parent_and_a_watcher_is_told_once():
    parent = owned(*awaiting("waiting"), SUSPEND, events.Nudged(child=CHILD))
    assert (parent.woken, parent.awaiting) == (True, {})
    watch = events.Watched(by=ME, saw="waiting")
    assert (history(watch).watchers, history(watch, events.Told(watchers=[ME])).watchers) == ({ME: watch}, {})


QUIET = {
    "a step's result": ([], returned(), True),
    "an intent": ([], intent(), True),
    "a result that cannot be stored": ([intent()], returned(problem="big"), False),
    "a second result": ([returned()], returned(), False),
    "a failure": ([], raised("failed"), False),
    "a result during a wait": ([waiting(call=2)], returned(), False),
    "a result after a cancel": ([CANCEL], returned(), False),
    "a result without an owner": ([intent(), LOST], returned(), False),
}


@pytest.mark.parametrize(("story", "event", "expected"), **cases(QUIET))
def test_events_that_leave_the_listing_alone(story, event, expected):
    assert fold.is_quiet(owned(*story), event) is expected
    assert owned(*story, 5, event).changed == (0 if expected else 5)


INCONSISTENT = {
    "a second start": ([history().start], "only once"),
    "a claim of an owned run": ([CLAIM, RECLAIM], "fence 2"),
    "a fence that skips": ([RECLAIM], "fence 2"),
    "a call that was never made": ([events.Woke(9)], "call 9"),
    "an attempt that skips": ([intent(2)], "no attempt 2"),
    "a signal that is not there": ([waiting(), events.Woke(1, signal=9)], "revision 9"),
}


@pytest.mark.parametrize(("story", "message"), **cases(INCONSISTENT))
def test_an_event_that_does_not_follow_is_refused(story, message):
    with pytest.raises(Inconsistent, match=message):
        history(*story)


def test_a_run_begins_with_its_start():
    with pytest.raises(Inconsistent, match="must begin"):
        fold.begin(ME, CLAIM, 0)


def test_a_recheck_limits_only_an_effect_that_was_parked():
    recheck = events.Rechecked(by="ann")
    crashed = owned(intent(), DIED, recheck)
    parked = owned(intent(), raised("unknown"), events.Parked(), events.Released(why="parked"), recheck)
    assert (crashed.calls[1].recheck, parked.calls[1].recheck) == ("", "person")


def test_an_effect_that_was_in_flight_when_its_run_parked_is_only_checked():
    claim = events.Claimed(owner="another", fence=2, rechecks=True)
    call = owned(intent(), events.Parked(until=0.0), DIED, claim).calls[1]
    assert (call.recheck, call.parked_after) == ("worker", 1)
