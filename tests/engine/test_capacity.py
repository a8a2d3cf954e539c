"""Whatever waits holds no worker slot and no thread, and no run can use up a worker."""

import asyncio
import threading

import pytest

import surefoot

DAY = 86400


def define_waits(app):
    """For each way to wait: a workflow, and a word of the reason that its run must give."""

    @app.step(retries=1, backoff=DAY)
    def flaky():
        raise ConnectionError("Try tomorrow.")

    @app.workflow
    async def signal():
        await surefoot.aio.wait("approve")

    @app.workflow
    async def signal_in_a_timeout():
        async with asyncio.timeout(DAY):
            await surefoot.aio.wait("approve")

    @app.workflow
    async def asyncio_sleep():
        await asyncio.sleep(DAY)

    @app.workflow
    async def child_in_a_timeout():
        await asyncio.wait_for(signal.run(f"child of {surefoot.current().run_id}"), DAY)

    @app.workflow
    async def retry_in_async():
        await flaky.aio()

    @app.workflow
    def retry_in_def():
        flaky()

    return {
        "signal_in_a_timeout": (signal_in_a_timeout, "approve"),
        "asyncio_sleep": (asyncio_sleep, "sleep"),
        "child_in_a_timeout": (child_in_a_timeout, "child of"),
        "retry_in_async": (retry_in_async, "flaky"),
        "retry_in_def": (retry_in_def, "flaky"),
    }


def start(flow, id):
    started = flow.start(id)
    return asyncio.run(started) if asyncio.iscoroutine(started) else started


@pytest.mark.parametrize(
    "way", ["signal_in_a_timeout", "asyncio_sleep", "child_in_a_timeout", "retry_in_async", "retry_in_def"]
)
def test_what_waits_holds_no_slot_and_says_what_it_waits_for(clock, sqlite_app, way):
    flow, word = define_waits(sqlite_app)[way]
    quick = sqlite_app.workflow(name="quick")(lambda: "done")
    waiting = [start(flow, str(n)) for n in range(4)]
    with sqlite_app.worker(concurrency=2, drain=0):
        clock.advance(2)
        handle = quick.start("quick")
        clock.advance(1)
        assert handle.status() == "succeeded"
        for seen in map(surefoot.Handle.describe, waiting):
            assert seen["status"] == "waiting" and word in seen["reason"], seen["reason"]


def test_runs_in_the_pause_before_a_retry_hold_no_thread_and_are_retried_on_time(clock, app):
    tried = []

    @app.step(retries=1, backoff=600)
    def flaky():
        tried.append(clock.now())
        if surefoot.current().attempt == 1:
            raise ConnectionError("Try later.")

    flow = app.workflow(name="flow")(lambda: flaky())
    handles, before = [flow.start(str(n)) for n in range(60)], threading.active_count()
    with app.worker(concurrency=4, drain=0):
        clock.advance(3)
        assert len(tried) == 60 and threading.active_count() - before < 40
        clock.shift(590)
        clock.advance(1)
        assert len(tried) == 60
        clock.advance(12)
    assert len(tried) == 120 and {each.status() for each in handles} == {"succeeded"}


def define_fan_out(app, body):
    work = app.step(name="work", deadline=None)(body)
    child = app.workflow(name="child")(lambda: work())

    @app.workflow
    async def parent(count: int):
        return len(await asyncio.gather(*(child.aio.run(f"child-{n}") for n in range(count))))

    return parent


def test_def_children_take_a_bounded_number_of_threads(meter, app):
    inside, most = [], []
    parent = define_fan_out(app, lambda: [inside.append(1), most.append(len(inside)), meter.sleep(0.1), inside.pop()])
    handle = asyncio.run(parent.start("parent", 60))
    with app.worker(concurrency=4, drain=0):
        meter.advance_until(lambda: handle.status() == "succeeded", step=0.5, limit=60)
    assert handle.result() == len(most) == 60 and 1 < max(most) <= 16


def test_cancelling_a_fan_out_whose_tools_hang_leaves_the_worker_to_others(meter, sqlite_app):
    entered = []
    parent = define_fan_out(sqlite_app, lambda: [entered.append(1), meter.sleep(600)])
    quick = sqlite_app.workflow(name="quick")(lambda: "done")
    handle = asyncio.run(parent.start("parent", 120))
    with sqlite_app.worker(drain=0):
        meter.advance_until(lambda: len(sqlite_app.runs()) == 121 and entered)
        meter.advance(1)
        handle.cancel()
        meter.advance(3)
        with sqlite_app.using(tenant="other"):
            other = quick.start("quick")
        meter.advance(1)
        assert other.status() == "succeeded"
    assert len(sqlite_app.runs(status="cancelled")) == 121
    meter.advance(600)  # lets the abandoned threads end


def test_a_tree_of_def_runs_that_is_larger_than_the_worker_does_not_deadlock(sqlite_app):
    @sqlite_app.workflow
    def node(depth: int) -> int:
        me = surefoot.current().run_id
        return 1 + (node.run(f"{me}l", depth - 1) + node.start(f"{me}r", 0).result() if depth else 0)

    with sqlite_app.worker(concurrency=1):
        assert node.start("root", 5).result(timeout=60) == 11
