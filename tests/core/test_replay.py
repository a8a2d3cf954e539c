import pytest

from surefoot.core import events, replay
from surefoot.core.events import Site
from surefoot.core.messages import Caller, CallSpec, Ticket
from surefoot.core.replay import Replay
from tests.support.histories import LOST, began, cases, intent, owned, raised, returned, waiting


def recorded(*sites):
    return owned(*(events.Returned(number, site, attempt=1) for number, site in enumerate(sites, 1)))


def call(player, kind="step", name="step", fingerprint="1"):
    spec = CallSpec()
    spec.kind, spec.name, spec.fingerprint = kind, name, fingerprint
    ticket = Ticket(spec, Caller.TASK)
    player.match(ticket)
    player.wait(ticket)
    return ticket


def deliveries(player, run):
    delivered = []
    while (turn := player.next_turn(run)) and not (turn.is_cancel or player.overdue(turn)):
        ticket = player.waiting[turn.call]
        player.take(ticket)
        delivered.append(ticket.number)
    return delivered


# The calls that the code makes, and the numbers that they get. 1 to 3 are on record: a(x), a(y), a(x).
A_X, A_Y = ("step", "a", "x"), ("step", "a", "y")
MATCHES = {
    "the same calls": ([A_X, A_Y, A_X], [1, 2, 3]),
    "in another order": ([A_Y, A_X, A_X], [2, 1, 3]),
    "one more occurrence": ([A_X, A_X, A_X], [1, 3, 4]),
    "other arguments": ([("step", "a", "z")], [4]),
    "another name": ([("step", "b", "x")], [4]),
    "another kind": ([("effect", "a", "x")], [4]),
}


@pytest.mark.parametrize(("calls", "numbers"), **cases(MATCHES))
def test_a_call_is_known_by_its_kind_name_arguments_and_occurrence(calls, numbers):
    player = Replay(recorded(Site(*A_X, 1), Site(*A_Y, 1), Site(*A_X, 2)))
    assert [call(player, *each).number for each in calls] == numbers
    assert set(player.unmatched) == {1, 2, 3} - set(numbers)


MUST_MATCH = {
    "a step with a result": ([returned()], True),
    "a step without one": ([began(), LOST], False),
    "a step that failed an attempt": ([raised("failed")], False),
    "an effect without a receipt": ([intent(), LOST], True),
    "an open wait": ([waiting()], True),
    "a patch's marker": ([events.Noted(1, Site("note", replay.PATCHED, "", 1), value=events.ABSENT)], False),
}


@pytest.mark.parametrize(("story", "expected"), **cases(MUST_MATCH))
def test_which_recorded_calls_the_code_must_make_again(story, expected):
    assert bool(Replay(owned(*story)).unmatched) is expected


def test_results_are_delivered_in_the_order_of_the_log():
    run = owned(returned(call=2), returned(call=3), returned(call=1))
    player = Replay(run)
    for number in "123":
        call(player, fingerprint=number)
    assert [deliveries(player, run) for _ in range(2)] == [[2, 3, 1], []]


def test_a_result_waits_for_the_calls_that_were_made_before_it():
    run = owned(waiting(call=2), returned())
    player = Replay(run)
    call(player)
    assert (deliveries(player, run), player.expected(run).name) == ([], "go")
    call(player, "wait", "go", "2")
    assert (deliveries(player, run), player.expected(run)) == ([1], None)


def test_a_recorded_cancel_must_happen_again_before_what_followed_it():
    run = owned(began(), events.Detached(1), returned(call=2))
    player = Replay(run)
    loser, _ = call(player), call(player, fingerprint="2")
    assert deliveries(player, run) == []
    player.cancel(loser)
    assert deliveries(player, run) == [2]


@pytest.mark.parametrize(("kind", "expected"), [("effect", (1, 1)), ("child", (1, 1)), ("step", (2, 0))])
def test_an_identical_call_takes_up_one_that_outlives_its_cancelled_await(kind, expected):
    player = Replay(owned())
    player.cancel(call(player, kind))
    again = call(player, kind)
    assert (again.number, again.nth) == expected


def test_a_mismatch_names_both_calls():
    message = replay.mismatch(Site("effect", "pay", "f", 2, "5"), Site("step", "ask", "f", 1, "6"))
    assert "recorded effect pay(5), occurrence 2, found step ask(6)" in message
