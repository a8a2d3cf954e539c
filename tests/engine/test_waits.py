import asyncio
import threading
from dataclasses import dataclass

import pytest

import surefoot
from surefoot import Conflict, Invalid, NoRun, NotFound
from tests.support.programs import eventually


@dataclass
class Verdict:
    approved: bool


def test_run_waits_through_a_wait_and_records_who_answered(app):
    flow = app.workflow(name="flow")(lambda: surefoot.wait("approve", Verdict, details={"order": 7}).approved)

    def approve():
        [pending] = eventually(lambda: app.runs() and app.get("id").pending())
        assert (pending.kind, pending.name, pending.details) == ("wait", "approve", {"order": 7})
        app.get("id").signal(pending.id, Verdict(True), by="reviewer")

    threading.Thread(target=approve).start()
    assert flow.run("id") is True
    assert app.get("id").describe()["calls"][0]["answer"]["by"] == "reviewer"


def test_early_signals_are_kept_and_each_is_consumed_once(app):
    @app.workflow
    def flow():
        got = [surefoot.wait("n", int), surefoot.wait("n", int)]
        with pytest.raises(TimeoutError):
            surefoot.wait("n", int, timeout=0)
        return got

    handle = flow.start("id")
    for value in (1, "not a number", 2):
        handle.signal("n", value)
    assert flow.run("id") == [1, 2]
    [aside] = handle.describe()["signals_set_aside"]
    assert aside["value"] == "not a number" and "int" in aside["reason"]


def test_a_signal_of_the_wrong_type_leaves_the_run_waiting(clock, app):
    with app.worker():
        plain = app.workflow(name="plain")(lambda: surefoot.wait("go", bool)).start("plain")
        typed = app.workflow(name="typed")(lambda: surefoot.wait("go", Verdict)).start("typed")
        clock.advance(1)
        with pytest.raises(Invalid, match="must be a JSON boolean"):
            plain.signal("go", "yes")
        typed.signal("go", {"approved": "maybe"})
        clock.advance(1)
    assert [(each.status(), len(each.pending())) for each in (plain, typed)] == [("waiting", 1)] * 2


def test_parallel_waits_are_distinct_across_a_restart(app):
    ran = []

    @app.effect
    async def act(what):
        ran.append(what)

    async def ask(what):
        if await surefoot.aio.wait("approve", bool, details=what):
            await act(what)

    @app.workflow
    async def flow():
        await asyncio.gather(*map(ask, ["refund", "delete", "email"]))

    def is_suspended():
        return (handle.status(), handle.describe()["owner"]) == ("waiting", None)

    handle = asyncio.run(flow.start("id"))
    with app.worker():
        eventually(is_suspended)
    ids = {each.details: each.id for each in handle.pending()}
    assert len(set(ids.values())) == 3
    with pytest.raises(Conflict, match="several waits"):
        handle.signal("approve", True)
    handle.signal(ids["delete"], False)
    handle.signal(ids["email"], True)
    with app.worker():
        eventually(lambda: ran and is_suspended())
        with pytest.raises(Conflict, match="is over"):
            handle.signal(ids["email"], True)
    assert (ran, [each.details for each in handle.pending()]) == (["email"], ["refund"])


def test_a_worker_wakes_sleepers_and_records_timeouts(clock, app):
    times = []

    @app.workflow
    def flow():
        surefoot.sleep(3600)
        times.append(surefoot.now())
        try:
            surefoot.wait("never", timeout=86400)
        except TimeoutError:
            surefoot.sleep(1)
            return (surefoot.now() - times[-1]).total_seconds()

    with app.worker():
        handle = flow.start("id")
        clock.advance(1)
        assert (handle.status(), handle.describe()["owner"]) == ("waiting", None)
        for seconds in (3598, 2, 86398, 5):
            assert handle.status() == "waiting"
            clock.shift(seconds - 1)
            clock.advance(1)
        clock.advance(2)
    assert 86401 <= handle.result() <= 86406 and len(set(times)) == 1


def test_an_answer_after_the_timeout_is_refused(clock, app):
    with app.worker():
        handle = app.workflow(name="flow")(lambda: surefoot.wait("go", timeout=10)).start("id")
        clock.advance(1)
    clock.advance(10)
    with pytest.raises(Conflict, match="timed out"):
        handle.signal("go")


def test_a_worker_does_not_suspend_a_run_with_a_timer_of_its_own(app, each_loop):
    @app.workflow
    async def flow():
        try:
            return await asyncio.wait_for(surefoot.aio.wait("go"), 0.3)
        except TimeoutError:
            return "timed out"

    with app.worker():
        assert asyncio.run(flow.start("id")).result(timeout=30) == "timed out"


def test_acting_on_a_finished_or_missing_run_says_so(app):
    app.workflow(name="flow")(lambda: 1).run("id")
    handle = app.get("id")
    for act in (lambda: handle.signal("go"), handle.cancel, lambda: handle.resolve("applied")):
        with pytest.raises(Conflict, match="succeeded"):
            act()
    with pytest.raises(NotFound, match="no run 'other'"):
        app.get("other")
    with pytest.raises(NoRun, match="outside a workflow"):
        surefoot.wait("go")


def test_a_blocking_wait_in_an_async_workflow_does_not_hold_the_workers_loop(app):
    @app.workflow
    async def flow():
        await surefoot.aio.sleep(0)
        return surefoot.wait("go")

    with app.worker():
        handle = asyncio.run(flow.start("id"))
        eventually(lambda: handle.pending() and handle.describe()["owner"] is None)
        handle.signal("go", "went")
        assert handle.result(timeout=30) == "went"


def test_a_blocking_wait_beside_a_timer_does_not_hold_the_workers_loop(app):
    async def blocks():
        return surefoot.wait("second")

    @app.workflow
    async def flow():
        sleeping = asyncio.ensure_future(asyncio.sleep(3600))  # the engine now asks whether the loop is idle
        answer = await asyncio.ensure_future(blocks())
        sleeping.cancel()
        return answer

    with app.worker():
        handle = asyncio.run(flow.start("id"))
        eventually(lambda: handle.pending() and handle.describe()["owner"] is None)
        handle.signal("second", "went")
        assert handle.result(timeout=30) == "went"
