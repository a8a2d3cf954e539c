import asyncio
import threading

import pytest

import surefoot
from surefoot import Cancelled, Invalid
from tests.support.programs import eventually


def test_a_waiting_run_is_cancelled_with_its_children_and_says_why(clock, app):
    child = app.workflow(name="child")(lambda: surefoot.wait("never"))

    @app.workflow(timeout=3600)
    async def flow():
        await child.aio.run("child")

    handle = asyncio.run(flow.start("id"))
    clock.shift(7200)  # time in the queue does not count
    with app.worker():
        clock.advance(1)
        assert handle.describe()["times_out"] == pytest.approx(clock.now() + 3599, abs=1)
    clock.shift(3597)
    with app.worker():
        clock.advance(1)
        assert handle.status() == "waiting"
        clock.advance(2)
    assert (handle.describe()["reason"], app.get("child").status()) == (
        "it ran past its timeout of 60 min",
        "cancelled",
    )
    with pytest.raises(Cancelled, match="by the timeout of run 'id'"):
        handle.result()


def test_its_owner_cancels_a_busy_run(app):
    release = threading.Event()
    slow = app.step(name="slow", grace=0)(lambda: release.wait(60))
    with pytest.raises(Cancelled, match=r"timeout of run 'id' \(0.2 s\)"):
        app.workflow(name="flow", timeout=0.2)(lambda: slow()).run("id")
    release.set()
    eventually(lambda: app.get("id").status() == "cancelled")


def test_an_unknown_effect_stays_unknown_and_nothing_follows_it(clock, sqlite_app):
    sent = []
    pay = sqlite_app.effect(name="pay")(lambda: sent.append(1) or 1 / 0)
    with sqlite_app.worker():
        handle = sqlite_app.workflow(name="flow", timeout=5)(lambda: [pay(), pay()]).start("id")
        clock.advance(6)
        assert handle.status() == "unknown"
        handle.resolve("not_applied")
        clock.advance(1)
    assert (handle.status(), sent) == ("cancelled", [1])


def test_the_retry_of_a_failed_run_gets_its_time_afresh(clock, sqlite_app):
    divisors = [1, 0]
    divide = sqlite_app.step(name="divide")(lambda: 1 // divisors.pop())
    with sqlite_app.worker():
        handle = sqlite_app.workflow(name="flow", timeout=5)(lambda: divide()).start("id")
        clock.advance(6)
        handle.retry()
        clock.advance(1)
    assert handle.result() == 1


def test_a_wrong_timeout_is_refused_at_the_decorator(sqlite_app):
    with pytest.raises(Invalid, match="The timeout of flow must be more than zero"):
        sqlite_app.workflow(name="flow", timeout=0)(lambda: 1)
