"""One answer approves one request, and one signal id is delivered once."""

import asyncio

import pytest

import surefoot
from surefoot import Conflict, Invalid, NoRun


@pytest.fixture
def paid():
    return []


@pytest.fixture
def queued(clock, app, paid):
    """A run that will ask to pay 100 and then 9,000,000."""
    pay = app.effect(name="pay")(paid.append)

    @app.workflow
    def flow():
        for cents in (100, 9_000_000):
            if surefoot.approval("pay", details={"cents": cents}, timeout=3600):
                pay(cents)

    return flow.start("id")


@pytest.fixture
def payments(app, queued):
    with app.worker():
        yield queued


@pytest.mark.parametrize("is_taken_between", [False, True])
def test_an_answer_that_comes_twice_approves_one_request(clock, payments, paid, is_taken_between):
    clock.advance(1)
    [request] = payments.pending()
    payments.signal(request.id, True)
    if is_taken_between:
        clock.advance(1)
    with pytest.raises(Conflict, match="is over"):
        payments.signal(request.id, True)
    clock.advance(1)
    assert (paid, [each.details for each in payments.pending()]) == ([100], [{"cents": 9_000_000}])


def test_an_approval_is_answered_neither_by_name_nor_early(clock, app, queued, paid):
    for early in ("pay", "pay#1"):
        queued.signal(early, True)  # nothing has been asked yet, so it is kept for a plain wait
    with app.worker():
        clock.advance(1)
        for name in ("pay", "pay#3"):
            with pytest.raises(Conflict, match=r"only by the id.*'pay#1'"):
                queued.signal(name, True)
        clock.advance(1)
        assert (paid, queued.status()) == ([], "waiting")


def test_only_a_yes_or_a_no_answers_it_and_silence_times_out(clock, payments, paid):
    clock.advance(1)
    for wrong in ("no", 1, None):
        with pytest.raises(Invalid, match="boolean"):
            payments.signal("pay#1", wrong)
    payments.signal("pay#1", False)
    clock.advance(1)
    clock.shift(3600)
    clock.advance(1)
    with pytest.raises(TimeoutError, match="No signal 'pay'"):
        payments.result(timeout=0)
    assert not paid


def test_the_answer_to_a_withdrawn_request_approves_no_other(clock, app):
    @app.workflow
    async def flow():
        first = asyncio.ensure_future(surefoot.aio.approval("pay"))
        await surefoot.aio.wait("withdraw")
        first.cancel()
        return await surefoot.aio.approval("pay")

    handle = asyncio.run(flow.start("id"))
    with app.worker():
        clock.advance(1)
    [request] = [each for each in handle.pending() if each.name == "pay"]
    handle.signal("withdraw")
    handle.signal(request.id, True)
    with app.worker():
        clock.advance(1)
    assert handle.status() == "waiting" and [each.id != request.id for each in handle.pending()] == [True]


def test_a_repeated_signal_id_is_dropped_even_once_the_run_has_ended(app):
    flow = app.workflow(name="flow")(lambda: [surefoot.wait("n"), surefoot.wait("n")])
    handle = flow.start("id")
    for value, id in ((1, "a"), (1, "a"), (2, "b")):
        handle.signal("n", value, id=id)
    assert flow.run("id") == [1, 2]
    handle.signal("n", 2, id="b")
    with pytest.raises(Conflict, match="has ended"):
        handle.signal("n", 3, id="c")


def test_an_approval_belongs_in_workflow_code():
    with pytest.raises(NoRun, match=r"approval\('pay'\) was called outside"):
        surefoot.approval("pay")
