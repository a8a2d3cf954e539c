import asyncio
import signal
import threading

import surefoot
from surefoot import StoreError
from surefoot.engine.flow import Promise
from tests.support.programs import eventually


def test_concurrency_is_limited(clock, app):
    inside, most = [], []
    work = app.step(name="work")(lambda: [inside.append(1), most.append(len(inside)), clock.sleep(1), inside.pop()])
    flow = app.workflow(name="flow")(lambda: work())
    handles = [flow.start(str(number)) for number in range(7)]
    with app.worker(concurrency=3):
        clock.advance(5)
    assert max(most) == 3 and {each.status() for each in handles} == {"succeeded"}


def test_runs_are_taken_in_the_order_in_which_they_fell_due(clock, app):
    ran = []
    note = app.step(name="note")(lambda: ran.append(surefoot.current().run_id))
    one, other = (app.workflow(name=name)(lambda: note()) for name in ("one", "other"))
    app.workflow(name="sleeper")(lambda: [surefoot.sleep(5), note()]).start("woken")
    with app.worker():
        clock.advance(1)
    for flow, id in ((one, "z"), (other, "y"), (one, "x")):
        flow.start(id)
        clock.advance(3)
    with app.worker(concurrency=1):
        clock.advance(1)
    assert ran == ["z", "y", "woken", "x"]


def test_a_worker_on_the_callers_loop_serves_every_tenant(app):
    @app.workflow
    async def flow():
        return [surefoot.current().tenant, asyncio.get_running_loop() is loops[0], (await child.start("child")).tenant]

    @app.workflow
    async def child():
        pass

    async def main():
        loops.append(asyncio.get_running_loop())
        async with app.worker():
            with app.using(tenant="acme"):
                handle = await flow.start("id")
            return await handle.aio.result(timeout=30)

    loops = []
    assert asyncio.run(main()) == ["acme", True, "acme"]


def test_a_task_that_exits_does_not_end_the_workers_loop(app):
    async def leave():
        raise SystemExit(3)

    @app.workflow
    async def flow(leaves: bool):
        return await asyncio.gather(leave()) if leaves else "done"

    with app.worker():
        leaver = asyncio.run(flow.start("leaver", True))
        eventually(lambda: leaver.status() == "blocked")
        assert asyncio.run(flow.start("next", False)).result(timeout=30) == "done"


def test_waiting_runs_hold_no_thread(app):
    flow = app.workflow(name="flow")(lambda: surefoot.wait("go"))
    for number in range(60):
        flow.start(str(number))
    before = threading.active_count()
    with app.worker(concurrency=4):
        eventually(lambda: len(app.runs(status="waiting")) == 60)
        assert threading.active_count() - before < 30


def test_draining_lets_an_effect_finish_and_hands_the_lease_back(app):
    entered, release, ran = threading.Event(), threading.Event(), []
    send = app.effect(name="send")(lambda: entered.set() or release.wait())
    after = app.step(name="after")(lambda: ran.append(1))
    handle = app.workflow(name="flow")(lambda: [send(), after()]).start("id")
    with app.worker():
        entered.wait()
        [runner] = app._place().engine.runners()
        runner.context.request.abandoned.then(release.set)
    seen = handle.describe()
    assert (seen["status"], seen["owner"], seen["owner_gone"], ran) == ("queued", None, False, [])
    assert [call["state"] for call in seen["calls"]] == ["done"]


def test_an_effect_that_outlasts_the_drain_is_unknown(app):
    entered, release = threading.Event(), threading.Event()
    send = app.effect(name="send")(lambda: entered.set() or release.wait())
    handle = app.workflow(name="flow")(lambda: send()).start("id")
    with app.worker(drain=0.05):
        entered.wait()
    assert (handle.status(), handle.describe()["owner"]) == ("unknown", None)
    release.set()
    eventually(lambda: handle.status() == "queued")


def test_a_run_says_why_nobody_takes_it(clock, store):
    app, stranger = surefoot.App(store), surefoot.App(store)
    flow = app.workflow(name="flow")(lambda: "done")
    handles = [flow.start(str(number)) for number in range(3)]
    assert handles[0].describe()["reason"] == "no worker is running"
    with stranger.worker():
        clock.advance(1)
        assert handles[0].describe()["reason"] == "no worker knows the workflow 'flow'"
    frozen, thaw = app.worker(), Promise()
    frozen._take_some = lambda: thaw
    with frozen:
        clock.advance(11)
        assert handles[0].describe()["reason"] == "its worker is alive but taking no work; it has waited 12 s"
        with app.worker():
            clock.advance(1)
        thaw.settle(False)
    assert [each.result(timeout=0) for each in handles] == ["done"] * 3


def test_a_dead_workers_runs_are_recovered_through_an_outage(programs, app, monkeypatch):
    agent = programs.write("""
        app = surefoot.App(lease=600)
        work = app.step(name="work")(lambda: [print(flush=True), time.sleep(600)])
        flow = app.workflow(name="flow")(lambda: work())
        with app.worker(concurrency=20):
            for number in range(20):
                flow.start(str(number))
            time.sleep(600)
    """)
    first = programs.start(agent)
    assert [first.stdout.readline() for _ in range(20)] == ["\n"] * 20
    first.send_signal(signal.SIGKILL)
    ran, faults = [], []
    work = app.step(name="work")(lambda: ran.append(surefoot.current().run_id))
    app.workflow(name="flow")(lambda: work())
    handles, store = app.runs(), app._place().engine.store

    def failing(real):
        def call(argument):
            if len(ran) >= 3 and len(faults) < 12:
                faults.append(1)
                raise StoreError("unavailable", transient=True)
            return real(argument)

        return call

    with app.worker(concurrency=5):
        for name in ("read", "write", "append"):
            monkeypatch.setattr(store, name, failing(getattr(store, name)))
        for handle in handles:
            handle.result(timeout=60)
    assert len(ran) == len(set(ran)) == 20 and faults
