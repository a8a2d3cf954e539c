"""Replay against the same code, and against changed code."""

import asyncio
import enum
import random
from dataclasses import dataclass, make_dataclass

import pytest

import surefoot
from surefoot import Blocked


class Stop(BaseException):
    """Leaves a run unfinished, as the end of its process would."""


def deploy(store, body, **options):
    """An app whose workflow is `body`, given the steps a, b and c. `ran` lists the bodies that really ran."""
    app, ran = surefoot.App(store, **options), []

    def step(name):
        async def awaited(*args):
            return blocking(*args)

        def blocking(*args):
            ran.append(name)
            return name

        return app.step(name=name)(awaited if is_async else blocking)

    async def awaited():
        return await body(*steps)

    is_async = asyncio.iscoroutinefunction(body)
    steps = [step(name) for name in "abc"]
    flow = app.workflow(name="flow")(awaited if is_async else lambda: body(*steps))
    return app, (lambda: asyncio.run(flow.run("id"))) if is_async else (lambda: flow.run("id")), ran


def stop():
    raise Stop


def leave(store, body):
    with pytest.raises(Stop):
        deploy(store, body)[1]()


def test_finished_calls_are_answered_from_the_log(store):
    leave(store, lambda a, b, c: [a(1), a(1), b(), stop()])
    _, run, ran = deploy(store, lambda a, b, c: [a(1), a(1), b(), a(1), c()])
    assert (run(), ran) == (list("aabac"), ["a", "c"])


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda a, b, c: [a(), c()], r"step c\(\{\}\)"),
        (lambda a, b, c: [a(), b(2)], r'step b\(\{"args":\[2\]\}\)'),
        (lambda a, b, c: [a()], "the workflow's end"),
        (lambda a, b, c: [a(), 1 / 0], "the workflow raising ZeroDivisionError"),
        (lambda a, b, c: [a(), surefoot.now(), b()], "note surefoot.now"),
    ],
)
def test_changed_code_blocks_and_runs_nothing_new(store, changed, found):
    leave(store, lambda a, b, c: [a(), b(), stop()])
    app, run, ran = deploy(store, changed)
    with pytest.raises(Blocked, match=rf"recorded step b\(\{{\}}\), found {found}"):
        run()
    assert not ran and app.get("id").status() == "blocked"
    app, run, ran = deploy(store, lambda a, b, c: [a(), b(), c()])
    app.get("id").retry()
    assert (run(), ran) == (list("abc"), ["c"])


def test_reordered_calls_block(store):
    leave(store, lambda a, b, c: [a(), b(), stop()])
    with pytest.raises(Blocked, match=r"recorded step a.*found step b"):
        deploy(store, lambda a, b, c: [b(), a()])[1]()


def test_an_async_workflow_blocks_after_the_replay_timeout(store):
    async def before(a, b, c):
        return [await a(), await b(), stop()]

    async def after(a, b, c):
        return [await a(), await c()]

    leave(store, before)
    _, run, ran = deploy(store, after, replay_timeout=0.2)
    with pytest.raises(Blocked, match=r"recorded step b.*found step c"):
        run()
    assert not ran


def test_patched_keeps_old_runs_on_the_old_path(store):
    def changed(a, b, c):
        return [a(), c() if surefoot.patched("use c") else b(), surefoot.patched("later")]

    leave(store, lambda a, b, c: [a(), b(), stop()])
    assert deploy(store, changed)[1]() == ["a", "b", True]


def test_a_patch_is_remembered_and_can_be_removed(store):
    leave(store, lambda a, b, c: [c() if surefoot.patched("use c") else b(), a(), stop()])
    leave(store, lambda a, b, c: [c() if surefoot.patched("use c") else b(), a(), stop()])
    _, run, ran = deploy(store, lambda a, b, c: [c(), a()])
    assert (run(), ran) == (["c", "a"], [])


@pytest.mark.parametrize("seed", range(3))
def test_races_come_out_the_same_on_replay(store, seed, each_loop):
    app, delays, traces = surefoot.App(store), random.Random(seed), []

    @app.step
    async def fetch(branch, round):
        await asyncio.sleep(delays.random() / 100)
        return f"{branch}.{round}"

    async def nested(depth, *args):
        return await (asyncio.create_task(nested(depth - 1, *args)) if depth else fetch(*args))

    @app.workflow
    async def flow():
        trace = []
        traces.append(trace)

        async def branch(name):
            for round in range(3):
                trace.append(await nested(name * 2, name, round))
                trace.append(str(surefoot.uuid()))

        await asyncio.gather(*map(branch, range(5)))
        racers = {asyncio.create_task(nested(number, "race", number)) for number in range(4)}
        done, losers = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        trace.append(sorted(task.result() for task in done))
        for loser in losers:
            loser.cancel()
        trace.append(await fetch("last", 0))
        if len(traces) < 3:
            raise Stop

    for _ in range(2):
        with pytest.raises(Stop):
            asyncio.run(flow.run("id"))
    asyncio.run(flow.run("id"))
    assert traces[0] == traces[1] == traces[2] and len(traces[0]) == 32


def test_a_timeout_around_a_step_is_replayed(app):
    entered, outcomes = [], []

    @app.step
    async def slow():
        entered.append(1)
        await asyncio.sleep(0 if len(entered) > 1 else 60)
        return "second"

    @app.workflow
    async def flow():
        try:
            async with asyncio.timeout(0.1):
                await slow()
        except TimeoutError:
            outcomes.append(await slow())
        if len(outcomes) == 1:
            raise Stop

    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    asyncio.run(flow.run("id"))
    assert (outcomes, len(entered)) == (["second", "second"], 2)


def test_blocking_and_awaited_calls_mix(app):
    ran, stops = [], [Stop, Stop]
    blocking = app.step(name="blocking")(lambda n: ran.append(n) or n)

    @app.step
    async def awaited(n):
        return ran.append(n) or n

    async def both():
        return await asyncio.gather(awaited(1), blocking.aio(2))

    @app.workflow
    async def in_async():
        results = [*await both(), blocking(3), await awaited(4)]
        if len(stops) == 2:
            raise stops.pop()
        return results

    @app.workflow
    def in_def():
        results = [*asyncio.run(both()), blocking(3), asyncio.run(awaited(4))]
        if stops:
            raise stops.pop()
        return results

    for run in (lambda: asyncio.run(in_async.run("a")), lambda: in_def.run("b")):
        with pytest.raises(Stop):
            run()
        assert run() == [1, 2, 3, 4]
    assert sorted(ran) == [1, 1, 2, 2, 3, 3, 4, 4]


class Terms(enum.Enum):
    NET_30 = "net 30"


@dataclass
class Invoice:
    terms: Terms


def test_a_stored_value_that_no_longer_fits_its_type_blocks(store):
    def deploy_with(kind, then):
        app = surefoot.App(store)

        def load():
            return Invoice(Terms.NET_30)

        load.__annotations__["return"] = kind
        step = app.step(name="load")(load)
        return app.workflow(name="flow")(lambda: then(step()))

    seen = []
    for _ in range(2):
        with pytest.raises(Stop):
            deploy_with(Invoice, lambda invoice: seen.append(invoice) or stop()).run("id")
    assert seen == [Invoice(Terms.NET_30)] * 2
    grown = make_dataclass("Invoice", [("terms", Terms), ("currency", str)])
    with pytest.raises(Blocked, match=r"step load .* Invoice.*currency"):
        deploy_with(grown, seen.append).run("id")


def test_cancelling_the_caller_leaves_the_run_resumable(app):
    entered = []

    @app.step
    async def slow():
        entered.append(1)
        started.set()
        await asyncio.sleep(60 if len(entered) == 1 else 0)

    @app.workflow
    async def flow():
        await slow()
        return "done"

    async def main():
        task = asyncio.create_task(flow.run("id"))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        return await flow.run("id")

    started = asyncio.Event()
    assert (asyncio.run(main()), len(entered)) == ("done", 2)


def test_a_history_of_blocking_calls_does_not_time_out_once_it_is_played(store):
    app, stops = surefoot.App(store, replay_timeout=0.3), [Stop]
    blocking = app.step(name="blocking")(lambda: 1)

    @app.workflow
    async def flow():
        blocking()
        if stops:
            raise stops.pop()
        await surefoot.aio.sleep(0.5)
        return "done"

    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    assert asyncio.run(flow.run("id")) == "done"


def test_a_cancel_keeps_its_place_before_a_result_that_was_logged_but_not_yet_delivered(app):
    traces = []

    @app.step
    async def fetch(name):
        if name == "quick":  # its result is queued for the log before the loser learns of its cancel
            asyncio.get_running_loop().call_soon(losers[-1].cancel)
            return name
        await asyncio.sleep(60)

    @app.workflow
    async def flow():
        trace = []
        traces.append(trace)

        async def branch(name):
            try:
                trace.append(await fetch(name))
            except asyncio.CancelledError:
                trace.append("cancelled")

        losers.append(asyncio.create_task(branch("slow")))
        asyncio.get_running_loop().call_later(0.3, losers[-1].cancel)
        await asyncio.gather(losers[-1], branch("quick"))
        if len(traces) == 1:
            raise Stop

    losers = []
    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    asyncio.run(flow.run("id"))
    assert traces == [["cancelled", "quick"]] * 2


def test_asyncio_timers_take_their_time_again_without_blocking_the_replay(store, each_loop):
    app, stops, log = surefoot.App(store, replay_timeout=0.2), [Stop], []

    @app.step
    async def slow():
        await notified.wait()

    @app.effect
    async def notify():
        log.append("notified")
        notified.set()

    @app.workflow
    async def flow():
        task = asyncio.create_task(slow())
        done, _ = await asyncio.wait([task], timeout=0.5)
        if not done:
            await notify()
        await task
        if stops:
            raise stops.pop()

    notified = asyncio.Event()
    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    asyncio.run(flow.run("id"))
    assert log == ["notified"]


def test_a_call_that_moved_after_a_retry_is_replayed_in_its_new_place(app):
    failures = [Stop, ValueError]

    @app.step
    async def flaky():
        if len(failures) == 2:
            raise failures.pop()

    @app.effect
    async def release():
        return "released"

    @app.workflow
    async def flow():
        try:
            await flaky()
        finally:
            released = await release()
        if failures:
            raise failures.pop()
        return released

    with pytest.raises(ValueError):
        asyncio.run(flow.run("id"))
    app.get("id").retry()
    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    assert asyncio.run(flow.run("id")) == "released"
