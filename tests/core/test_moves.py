import msgspec
import pytest

from surefoot.core import events, moves
from surefoot.core.moves import Move, Policy
from tests.support.histories import (
    CANCEL,
    CHILD,
    LOST,
    RECLAIM,
    awaiting,
    began,
    cases,
    finished,
    gave_up,
    intent,
    owned,
    raised,
    returned,
    settled,
    signalled,
    site,
    unknown,
    waiting,
)

START = 1000  # the times in MOVES count from here, since the rules take a time of zero for none
PLAIN, RETRYING = Policy(), Policy(retries=2, backoff=1)
KEYED, LOOKED_UP = Policy(dedupe_window=100, backoff=1), Policy(settle=5)


def asked(at, not_applied=True):
    return events.Asked(1, at=START + at, not_applied=not_applied)


def failures(count):
    return [raised("failed", number + 1) for number in range(count)]


def resent(count):
    return [event for number in range(count) for event in unknown(number + 1, window=100)]


def cleared(count):
    return [each for n in range(1, count + 1) for each in (*unknown(n), settled("not_applied", by="", attempt=n))]


# The events, the policy and the time; then the move, or the time at which to ask again.
MOVES = {
    "a new call": ([], PLAIN, 0, Move.START),
    "a result": ([returned()], PLAIN, 0, Move.DONE),
    "a receipt that cannot be stored": ([intent(), returned(problem="big")], RETRYING, 0, Move.BLOCK),
    "a failure without retries": (failures(1), PLAIN, 0, Move.FAIL),
    "a failure pauses": (failures(1), RETRYING, 0, 1),
    "the pause doubles": (failures(2), RETRYING, 0, 2),
    "up to a bound": (failures(9), Policy(retries=20, backoff=1), 0, 30),
    "which a longer backoff raises": (failures(3), Policy(retries=20, backoff=60), 0, 60),
    "the pause is over": (failures(2), RETRYING, 2, Move.START),
    "a clock set back does not lengthen it": ([9, *failures(1)], RETRYING, 3, Move.START),
    "retries are used up": (failures(3), RETRYING, 99, Move.FAIL),
    "a lost step uses no retry": ([began(), LOST, RECLAIM], PLAIN, 0, Move.START),
    "a step over its cap uses one": ([began(), gave_up("timeout")], PLAIN, 0, Move.FAIL),
    "a refusal may be retried": ([intent(), raised("not_applied")], RETRYING, 1, Move.START),
    "an unknown effect may not": (unknown(), RETRYING, 99, Move.PARK),
    "inside the key's window": (resent(1), KEYED, 79, Move.RESEND),
    "a resend pauses too": (resent(2), KEYED, 0, 2),
    "in the window's margin": (resent(1), KEYED, 80, Move.PARK),
    "the window runs from the first attempt": ([*resent(1), 70, *unknown(2)], KEYED, 85, Move.PARK),
    "a window that the intent lacked": (unknown(), KEYED, 5, Move.PARK),
    "a window that the code has dropped": (resent(1), PLAIN, 5, Move.PARK),
    "a window that the code has lengthened": (resent(1), Policy(dedupe_window=1000), 90, Move.PARK),
    "an attempt after the clock went back": ([60, *resent(1), 0, *unknown(2)], KEYED, 110, Move.PARK),
    "the clock went back": ([*resent(1), 50, signalled()], KEYED, 40, Move.PARK),
    "no resend after a cancel": ([*resent(1), CANCEL], KEYED, 5, Move.PARK),
    "the last resend": (resent(3), KEYED, 50, Move.RESEND),
    "resends are used up": (resent(4), KEYED, 50, Move.PARK),
    "a lookup is asked": (unknown(), LOOKED_UP, 0, Move.ASK),
    "it has no answer": ([*unknown(), asked(9, False)], LOOKED_UP, 9, Move.PARK),
    "a new owner asks again": ([*unknown(), asked(9, False), LOST, RECLAIM], LOOKED_UP, 9, Move.ASK),
    "its 'not applied' is too early": ([*unknown(), asked(1)], LOOKED_UP, 1, 5),
    "so it is asked again": ([*unknown(), asked(1)], LOOKED_UP, 5, Move.ASK),
    "and then believed": ([*unknown(), asked(5)], LOOKED_UP, 5, Move.CLEAR),
    "but not while the body may still send": ([intent(), gave_up("stall"), asked(9)], LOOKED_UP, 9, Move.PARK),
    "nor for ever": ([*cleared(3), *unknown(4), asked(9)], LOOKED_UP, 9, Move.PARK),
    "a person's 'not applied' allows a send": ([*unknown(), settled("not_applied")], PLAIN, 0, Move.START),
    "and only one": ([*unknown(), settled("not_applied"), *unknown(2)], PLAIN, 0, Move.PARK),
}


@pytest.mark.parametrize(("story", "policy", "now", "expected"), **cases(MOVES))
def test_next_move(story, policy, now, expected):
    run = owned(START, *(START + each if isinstance(each, int) else each for each in story))
    move = moves.next_move(run, run.calls.get(1), policy, START + now)
    assert (move if isinstance(move, Move) else move - START) == expected


SENDS = {
    "a first attempt": ([intent()], 999, True),
    "a resend in time": ([*resent(1), intent(2)], 10, True),
    "a resend whose intent was held up": ([*resent(1), intent(2)], 90, False),
    "a resend overtaken by a receipt": ([*resent(1), intent(2), returned(1)], 10, False),
}


@pytest.mark.parametrize(("story", "now", "expected"), **cases(SENDS))
def test_the_last_look_before_a_send(story, now, expected):
    run = owned(*story)
    assert moves.may_send(run, run.calls[1], KEYED, now) is expected


# The events, and what the owner of fence 1 then wants to append.
WRITES = {
    "an intent": ([], intent(), True),
    "an intent after a cancel": ([CANCEL], intent(), False),
    "an intent beside an unknown effect": (unknown(), intent(call=2), False),
    "an intent beside a child's unknown effect": (awaiting("unknown"), intent(call=2), False),
    "a resend": (unknown(), intent(2), True),
    "a resend after a cancel": ([*unknown(), CANCEL], intent(2), False),
    "a resend after a receipt": ([*unknown(), returned()], intent(2), False),
    "a child after a cancel": ([CANCEL], events.Called(1, site("child"), child=CHILD), False),
    "a wait beside an unknown effect": (unknown(), waiting(call=2), False),
    "the end": ([returned()], finished(), True),
    "the end with an effect in flight": ([intent()], finished(), False),
    "the end with an unknown effect": (unknown(), finished(), False),
    "the end after a cancel": ([CANCEL], finished(), False),
    "a lookup's answer": (unknown(), settled("applied", by=""), True),
    "a lookup's answer about an earlier attempt": ([*unknown(), *unknown(2)], settled("applied", by=""), False),
    "a lookup's answer after a receipt": ([*unknown(), returned()], settled("not_applied", by=""), False),
    "taking a signal": ([waiting(), signalled()], events.Woke(1, signal=4), True),
    "timing out": ([waiting()], events.Woke(1), True),
    "timing out when a signal has come": ([waiting(), signalled()], events.Woke(1), False),
    "waking twice": ([waiting(), events.Woke(1)], events.Woke(1), False),
    "setting aside a signal that is gone": ([], events.SetAside(signal=4, reason=""), False),
    "replaced: an intent": ([LOST, RECLAIM], intent(), False),
    "replaced: the end": ([LOST, RECLAIM], finished(), False),
    "replaced: a receipt": ([intent(), LOST, RECLAIM], returned(), True),
    "replaced: a refusal": ([intent(), LOST, RECLAIM], raised("not_applied"), True),
    "replaced: a step's result": ([began(), LOST, RECLAIM], returned(), False),
    "lapsed: a step's result": ([began(), LOST], returned(), True),
    "lapsed: the result of an attempt that is not on record": ([LOST], returned(), False),
}


@pytest.mark.parametrize(("story", "event", "expected"), **cases(WRITES))
def test_what_an_owner_may_write(story, event, expected):
    assert moves.permits(owned(*story), 1, event) is expected


def test_a_key_depends_on_the_run_and_on_the_calls_identity_alone():
    call, seed = site("effect"), moves.run_seed("store", "tenant", "id")
    seeds = [
        moves.run_seed(*parts) for parts in (("x", "tenant", "id"), ("store", "x", "id"), ("store", "tenant", "x"))
    ]
    changes = [{"kind": "step"}, {"name": "x"}, {"fingerprint": "x"}, {"occurrence": 2}]
    keys = [moves.call_key(each, call) for each in (seed, *seeds)]
    keys += [moves.call_key(seed, msgspec.structs.replace(call, **change)) for change in changes]
    assert len(set(keys)) == 8
    assert moves.call_key(seed, msgspec.structs.replace(call, preview="x")) == keys[0]
