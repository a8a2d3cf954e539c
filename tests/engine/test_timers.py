"""asyncio's and anyio's timers in workflow code are recorded."""

import asyncio
import random

import anyio
import pytest

import surefoot
from tests.support.programs import eventually, is_suspended

HOUR = 3600


class Stop(BaseException):
    """Ends a run's process, as far as the run can tell."""


def run(coroutine):
    """Fails, rather than hangs, if a long timer takes real time."""
    return asyncio.run(asyncio.wait_for(coroutine, 30))


async def until_stopped(clock, coroutine, span):
    task = asyncio.ensure_future(swallowing_stop(coroutine))
    while not task.done():
        await asyncio.wait([task], timeout=0.02)
        await clock.aio.advance(span)
    return task.result()


async def swallowing_stop(coroutine):
    try:
        return await coroutine
    except Stop:
        return "stopped"


# Each of these gives `work` some seconds, and says whether it was in time.


async def by_wait_for(work, seconds):
    try:
        await asyncio.wait_for(work, seconds)
    except TimeoutError:
        return False
    return True


async def by_timeout(work, seconds):
    try:
        async with asyncio.timeout(seconds):
            await work
    except TimeoutError:
        return False
    return True


async def by_wait(work, seconds):
    task = asyncio.ensure_future(work)
    await asyncio.wait([task], timeout=seconds)
    return not task.cancel()


async def by_sleep(work, seconds):
    task, timer = asyncio.ensure_future(work), asyncio.ensure_future(asyncio.sleep(seconds))
    await asyncio.wait([task, timer], return_when=asyncio.FIRST_COMPLETED)
    timer.cancel()
    return not task.cancel()


async def by_anyio(work, seconds):
    with anyio.move_on_after(seconds) as scope:
        await work
    return not scope.cancelled_caught


LIMITS = [by_wait_for, by_timeout, by_wait, by_sleep, by_anyio]


def deploy_limits(store, seconds):
    """One workflow for each kind of limit. Each waits for a signal in time, then for another without a limit."""
    app, seen = surefoot.App(store), {}

    @app.step(name="note")
    async def note(was_in_time: bool):
        pass

    def define(limit):
        @app.workflow(name=limit.__name__)
        async def flow():
            seen[limit] = await limit(surefoot.aio.wait("go"), seconds)
            await note(seen[limit])
            await surefoot.aio.wait("end")
            return seen[limit]

        return flow

    return app, [define(limit) for limit in LIMITS], seen


def start_all(flows):
    return [asyncio.run(flow.start(str(number))) for number, flow in enumerate(flows)]


def test_a_timer_fires_at_its_original_time_in_another_process(clock, store, each_loop):
    app, flows, seen = deploy_limits(store, HOUR)
    handles = start_all(flows)
    with app.worker():
        clock.advance(1)
    assert {each.status() for each in handles} == {"waiting"}
    clock.advance(HOUR - 4)
    app, _, seen = deploy_limits(store, HOUR)
    with app.worker():
        clock.advance(1)
        assert seen == {}
        clock.advance(4)
    assert seen == dict.fromkeys(LIMITS, False)


@pytest.mark.parametrize("is_in_time", [True, False], ids=["met", "expired"])
def test_a_limit_comes_out_the_same_on_a_later_replay_which_takes_no_time(clock, sqlite_store, each_loop, is_in_time):
    app, flows, seen = deploy_limits(sqlite_store, 2)
    handles = start_all(flows)
    with app.worker():
        clock.advance(1)
        for handle in handles if is_in_time else ():
            handle.signal("go")
        clock.advance(3)
    assert seen == dict.fromkeys(LIMITS, is_in_time)
    clock.advance(24 * HOUR)
    for handle in handles:
        handle.signal("end")
    _, flows, _ = deploy_limits(sqlite_store, 2)
    assert [run(flow.run(str(number))) for number, flow in enumerate(flows)] == [is_in_time] * len(LIMITS)


@pytest.mark.parametrize("sleep", [asyncio.sleep, anyio.sleep], ids=["asyncio", "anyio"])
def test_a_sleep_under_run_follows_the_virtual_clock_and_is_not_slept_again(clock, sqlite_app, each_loop, sleep):
    slept = []

    @sqlite_app.step
    async def after():
        return clock.monotonic()

    @sqlite_app.workflow
    async def flow():
        began = asyncio.get_running_loop().time()
        await sleep(HOUR)
        slept.append(asyncio.get_running_loop().time() - began)
        woke = await after()
        if len(slept) == 1:
            raise Stop
        return woke

    assert run(until_stopped(clock, flow.run("id"), HOUR / 2)) == "stopped"
    assert run(flow.run("id")) >= HOUR
    assert min(slept) >= HOUR - 0.01


def test_races_between_timers_and_results_come_out_the_same(app, each_loop):
    traces, chance = [], random.Random(1)

    @app.step
    async def work(name: str):
        await asyncio.sleep(chance.uniform(0, 0.02))

    @app.workflow
    async def flow():
        trace = []
        traces.append(trace)

        async def branch(limit):
            for round in range(3):
                await asyncio.sleep(0.004 * (round + 1))
                trace.append((limit.__name__, await limit(work(f"{limit.__name__} {round}"), 0.015)))

        await asyncio.gather(*map(branch, LIMITS))
        await work(repr(trace))
        if len(traces) < 3:
            raise Stop

    assert [run(swallowing_stop(flow.run("id"))) for _ in range(3)] == ["stopped", "stopped", None]
    assert traces[0] == traces[1] == traces[2] and len(traces[0]) == 15


def test_a_timer_that_never_fires_costs_no_commit_and_no_event(meter, sqlite_app, each_loop):
    @sqlite_app.step
    async def work(n: int):
        pass

    @sqlite_app.workflow
    async def flow(is_limited: bool):
        for n, limit in enumerate(LIMITS * 2):
            await (limit(work(n), HOUR) if is_limited else work(n))

    for counter in ("commits", "events_written"):
        plain = meter.cost(counter, lambda: run(flow.run(f"plain {counter}", False)))  # noqa: B023
        assert meter.cost(counter, lambda: run(flow.run(f"limited {counter}", True))) == plain  # noqa: B023


def test_a_semaphore_with_a_sleep_as_its_backoff_finishes_after_a_replay(store):
    fetched = []

    def deploy():
        app = surefoot.App(store, replay_timeout=5)

        @app.step(name="fetch", raises=ConnectionError)
        async def fetch(site: str, page: int, attempt: int) -> int:
            fetched.append((site, page, attempt))
            await asyncio.sleep(0.04)
            if len(fetched) == 1:
                raise ConnectionError("Slow down.")
            return 1

        @app.workflow(name="crawl")
        async def crawl() -> int:
            gate = asyncio.Semaphore(1)

            async def visit(site):
                pages = attempt = 0
                while pages < 3:
                    try:
                        async with gate:
                            pages += await fetch(site, pages, attempt)
                    except ConnectionError:
                        attempt += 1
                        await asyncio.sleep(0.1)
                return pages

            total = sum(await asyncio.gather(*map(visit, "abc")))
            await surefoot.aio.wait("publish")
            return total

        return app, crawl

    app, crawl = deploy()
    handle = asyncio.run(crawl.start("id"))
    with app.worker():
        eventually(lambda: handle.pending() and is_suspended(handle))
    handle.signal("publish")
    assert run(deploy()[1].run("id")) == 9
    assert len(fetched) == len(set(fetched)) == 10


SLEEPS = {
    "other lengths": ([0.003, 0.001], [0.001, 0.002]),
    "more of them": ([0.001], [0.001] * 3),
    "fewer of them": ([0.001] * 3, [0.001]),
    "none any more": ([0.001] * 2, []),
    "none before": ([], [0.001] * 2),
    "zero now": ([0.001], [0]),
}


@pytest.mark.parametrize(("live", "replayed"), SLEEPS.values(), ids=SLEEPS)
def test_timers_alone_never_block_a_run(sqlite_app, live, replayed):
    sent, plays = [], [replayed, replayed, live]

    @sqlite_app.effect
    async def send(n: int):
        sent.append(n)

    @sqlite_app.workflow
    async def flow():
        lengths = plays.pop()
        for n in range(3 if lengths is live else 5):
            for length in lengths:
                await asyncio.sleep(length)
            await send(n)
        if plays:
            raise Stop

    assert [run(swallowing_stop(flow.run("id"))) for _ in range(3)] == ["stopped", "stopped", None]
    assert sent == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("polls", [(5, 1), (1, 5)], ids=["quicker on replay", "slower on replay"])
def test_polling_something_outside_the_run_never_blocks_it(sqlite_app, each_loop, polls):
    sent, left = [], list(polls)

    @sqlite_app.effect
    async def send(text: str):
        sent.append(text)

    @sqlite_app.step
    async def slow():
        await asyncio.sleep(0.02)

    @sqlite_app.workflow
    async def flow():
        await send("before")
        task = asyncio.create_task(slow())
        while not task.done():
            await asyncio.sleep(0.002)
        for _ in range(left.pop(0)):
            await asyncio.sleep(0.002)
        await send("after")
        if left:
            raise Stop

    assert [run(swallowing_stop(flow.run("id"))) for _ in range(2)] == ["stopped", None]
    assert sent == ["before", "after"]


def test_unrepeatable_code_among_timers_still_blocks_and_names_both_calls(sqlite_store, each_loop):
    app, sent, choices = surefoot.App(sqlite_store, replay_timeout=1), [], ["bob", "alice"]

    @app.effect
    async def pay(payee: str):
        sent.append(payee)

    @app.workflow
    async def flow():
        await asyncio.sleep(0.001)
        async with asyncio.timeout(HOUR):
            await pay(choices.pop())
        raise Stop

    assert run(swallowing_stop(flow.run("id"))) == "stopped"
    with pytest.raises(surefoot.Blocked, match=r"recorded .*pay.*alice.*found .*pay.*bob"):
        run(flow.run("id"))
    assert (sent, app.get("id").status()) == (["alice"], "blocked")


def test_a_test_need_not_advance_its_clock_for_a_short_sleep(clock, sqlite_app):
    @sqlite_app.workflow
    async def flow():
        return await asyncio.sleep(0.01, "slept")

    assert asyncio.run(flow.run("id")) == "slept"
