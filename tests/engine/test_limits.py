"""Limits, within one process. tests/soak_limits.py takes them across processes that are killed and paused."""

import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import surefoot
from surefoot.store.postgres_session import Session as PostgresSession
from surefoot.store.sql import SqlSession
from tests.soak_limits import admission_times, soak
from tests.support.programs import eventually, is_suspended


class Gauge:
    def __init__(self):
        self.inside, self.most, self.order = [], 0, []

    @contextlib.contextmanager
    def __call__(self, name):
        self.inside.append(name)
        self.order.append(name)
        self.most = max(self.most, len(self.inside))
        try:
            yield
        finally:
            self.inside.remove(name)


def reason(handle):
    return handle.describe()["reason"]


def rows(raw):
    return raw.sql("SELECT run, call, kind, state FROM permits ORDER BY 1, 2, 3")


@pytest.fixture
def desk(app):
    """A workflow that holds its customer's one seat until it is signalled."""
    one_each = app.limit("customer", concurrency=1)
    return app.workflow(name="desk", limit=one_each.by(lambda customer, **_: customer))(
        lambda customer: surefoot.wait("go")
    )


def test_a_customers_runs_go_one_at_a_time_in_order_and_no_ending_loses_the_seat(app, desk, raw):
    first, second, third, fourth = (desk.start(f"a{number}", "a") for number in range(4))
    other = desk.start("b", "b")
    with app.using(tenant="another"):
        foreign = desk.start("a0", "a")
    with app.worker():
        for handle in (first, other, foreign):
            eventually(lambda handle=handle: reason(handle) == "for 'go'")
        assert (second.status(), reason(second)) == ("waiting", "for the limit 'customer' ('a')")
        assert second.describe()["limits"] == [{"name": "customer", "key": "a", "held": False}]
        second.cancel()
        first.signal("go", 1)
        eventually(lambda: reason(third) == "for 'go'")
        assert fourth.describe()["fence"] == 0
        third.cancel()
        for handle in (fourth, other, foreign):
            handle.signal("go", 2)
            assert handle.result(timeout=60) == 2
    assert rows(raw) == []


def test_a_caller_waits_its_turn_and_a_retry_queues_again(app, raw):
    one, outcomes = app.limit("one", concurrency=1), [ValueError("once")]

    @app.workflow(name="flow", limit=one)
    def flow(waits):
        if outcomes:
            raise outcomes.pop()
        return surefoot.wait("go") if waits else "done"

    with pytest.raises(ValueError, match="once"):
        flow.run("failed", False)
    with ThreadPoolExecutor() as pool:
        holder = pool.submit(flow.run, "holder", True)
        eventually(lambda: app.runs(status="waiting"))
        app.get("failed").retry()
        assert reason(app.get("failed")) == "for the limit 'one'"
        again = pool.submit(flow.run, "failed", False)
        app.get("holder").signal("go", "went")
        assert (holder.result(60), again.result(60)) == ("went", "done")
    assert rows(raw) == []


def test_attempts_in_flight_are_counted_however_they_are_called(app, raw):
    two, gauge = app.limit("two", concurrency=2), Gauge()

    async def body(name):
        with gauge(name):
            await asyncio.sleep(0.01)
        return name

    step, effect = app.step(name="step", limit=two)(body), app.effect(name="effect", limit=two)(body)

    @app.workflow(name="flow")
    async def flow(name):
        return await asyncio.gather(*(call(f"{name}{n}") for n in range(3) for call in (step, effect)))

    async def main():
        started = await flow.start("for a worker", "w")
        async with app.worker():
            await asyncio.gather(flow.run("called", "c"), effect.once("once", "o"), step("s1"), step("s2"), step("s3"))
            await started.aio.result(timeout=60)

    asyncio.run(main())
    assert (gauge.most <= 2, len(gauge.order), rows(raw)) == (True, 16, [])


def test_a_waiting_call_holds_no_slot_and_has_no_intent(app):
    one, go = app.limit("one", concurrency=1), threading.Event()
    pay = app.effect(name="pay", limit=one)(lambda who: go.wait(60) and who)
    flow = app.workflow(name="flow")(lambda who: pay(who))
    with app.worker(concurrency=2):
        first = flow.start("first", "first")
        eventually(lambda: first.describe()["calls"])
        others = [flow.start(f"other {n}", n) for n in range(4)]
        for handle in others:
            eventually(lambda handle=handle: is_suspended(handle))
        [call] = others[0].describe()["calls"]
        assert (call["state"], call["waits"], call["attempts"]) == ("waiting", "for the limit 'one'", [])
        go.set()
        assert [handle.result(timeout=60) for handle in others] == [0, 1, 2, 3]


def test_cancelling_an_await_withdraws_a_waiting_effect_also_on_replay(app, raw):
    one, sent, go = app.limit("one", concurrency=1), [], asyncio.Event()

    @app.effect(name="pay", limit=one)
    async def pay(who):
        sent.append(who)
        await go.wait()

    @app.workflow(name="flow")
    async def flow():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(pay("withdrawn"), 0.2)
        return await surefoot.aio.wait("go")

    async def until(condition):
        await asyncio.to_thread(eventually, condition)

    async def main():
        holder = asyncio.create_task(pay.once("holder", "holder"))
        await until(lambda: sent)
        lone = asyncio.create_task(pay.once("lone", "lone"))
        await until(lambda: app.runs(status="waiting"))
        lone.cancel()
        await until(lambda: app.get("lone").status() == "failed")
        handle = await flow.start("flow")
        async with app.worker():
            await until(lambda: reason(handle) == "for 'go'" and is_suspended(handle))
        go.set()
        await holder
        handle.signal("go", 1)
        assert (await flow.run("flow"), sent) == (1, ["holder"])
        await pay.once("lone", "lone")

    asyncio.run(main())
    assert (sent, rows(raw)) == (["holder", "lone"], [])


@pytest.mark.parametrize("on", ["workflow", "effect"])
def test_a_rate_is_never_exceeded_and_is_used(sqlite_store, clock, on):
    app = surefoot.App(sqlite_store)
    limit = {on: app.limit("bank", rate=5, per=2)}
    pay = app.effect(name="pay", limit=limit.get("effect"))(lambda n: n)
    flow = app.workflow(name="flow", limit=limit.get("workflow"))(lambda n: pay(n))
    handles = [flow.start(str(n), n) for n in range(30)]
    with app.worker():
        for _ in range(120):
            clock.advance(0.1)
    assert {handle.status() for handle in handles} == {"succeeded"}
    times = admission_times(app, "bank")
    gaps = [later - earlier for earlier, later in zip(times, times[5:], strict=False)]
    assert len(times) == 30 and 2 <= min(gaps) <= max(gaps) < 2 / 0.9


def test_an_outage_leaves_few_unknown_and_a_held_call_names_them(app):
    bank, sent, is_down = app.limit("bank", max_unknown=5), [], [True]

    @app.effect(name="pay", limit=bank)
    def pay(number):
        sent.append(number)
        if is_down:
            raise ConnectionError

    balance = app.step(name="balance", limit=bank)(lambda: 7)
    flow = app.workflow(name="flow")(lambda number: pay(number))
    handles = [flow.start(str(number), number) for number in range(30)]
    with app.worker(concurrency=3):
        eventually(lambda: len(app.runs(status=["unknown", "waiting"])) == 30)
        unknown = app.runs(status="unknown")
        assert 5 <= len(unknown) == len(sent) <= 5 + 2
        assert "for the limit 'bank', until unknown effects are settled: call 1 of run '0', " in reason(handles[-1])
        assert balance() == 7
        is_down.clear()
        for handle in unknown:
            handle.resolve("applied")
        for handle in handles:
            handle.result(timeout=60)
    assert sorted(sent) == list(range(30))


def test_a_resend_is_not_held_by_its_own_unknown_outcome(sqlite_app):
    app, keys = sqlite_app, []

    @app.effect(name="pay", dedupe_window=3600, backoff=0, limit=app.limit("bank", concurrency=1, max_unknown=1))
    def pay():
        keys.append(surefoot.current().key)
        if len(keys) == 1:
            raise ConnectionError

    pay.once("id")
    assert keys == keys[:1] * 2


def test_a_holder_lends_its_seat_to_one_descendant_or_nested_call_at_a_time(app, raw):
    one, gauge = app.limit("one", concurrency=1), Gauge()

    @app.step(name="inner", limit=one)
    async def inner(name):
        with gauge(name):
            await asyncio.sleep(0.01)

    send = app.effect(name="send", limit=one)(inner.fn)

    @app.step(name="outer", limit=one)
    async def outer(name):
        await asyncio.gather(inner(f"{name} unrecorded"), send.once(f"{name} once", f"{name} once"))

    @app.workflow(name="child", limit=one)
    async def child(name):
        await asyncio.gather(outer(name), inner(name))

    @app.workflow(name="parent", limit=one)
    async def parent():
        await asyncio.gather(child.run("x", "x"), child.run("y", "y"), inner("own"))

    asyncio.run(asyncio.wait_for(parent.run("parent"), 60))
    assert (gauge.most, len(gauge.order), rows(raw)) == (1, 7, [])


def test_a_borrower_keeps_the_seat_when_its_lender_ends(app, desk):
    limit = app.limit("customer", concurrency=1).by(lambda customer: customer)
    parent = app.workflow(name="parent", limit=limit)(lambda customer: desk.start("child", customer) and None)
    parent.run("parent", "a")
    later = desk.start("later", "a")
    with app.worker():
        eventually(lambda: reason(app.get("child")) == "for 'go'")
        assert reason(later) == "for the limit 'customer' ('a')"
        app.get("child").signal("go", None)
        eventually(lambda: reason(later) == "for 'go'")


def test_when_the_nearest_lender_ends_the_next_lends_in_its_place(app):
    one = app.limit("one", concurrency=1)
    leaf = app.workflow(name="leaf", limit=one)(lambda number: number)
    middle = app.workflow(name="middle", limit=one)(lambda: [leaf.start(f"leaf {n}", n).id for n in range(3)])
    root = app.workflow(name="root", limit=one)(lambda: [app.get(id).result() for id in middle.run("middle")])
    with app.worker():
        assert root.start("root").result(timeout=60) == [0, 1, 2]


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_retried_step_lends_to_the_run_that_its_first_attempt_left_in_the_queue(app, raw, monkeypatch, is_locked):
    one, attempts, sends, is_free = app.limit("one", concurrency=1), [], [], threading.Event()
    hog = app.step(name="hog", limit=one)(lambda: is_free.wait(60))
    other, locked = app.workflow(name="other")(lambda: hog()), ["once"] * is_locked
    for session in (SqlSession, PostgresSession):  # as if its owner were writing, the first time

        def try_lock(self, key, real=session.try_lock):
            return locked.clear() if key.name in locked else real(self, key)

        monkeypatch.setattr(session, "try_lock", try_lock)

    def is_queued(run):
        return any(name == run and state == 0 for name, _, _, state in rows(raw))

    @app.effect(name="send", limit=one, retries=1, backoff=0.01)
    def send():
        sends.append(1)
        if len(sends) == 1:
            eventually(lambda: is_queued("flow"))
            raise surefoot.NotApplied
        return "sent"

    @app.step(name="outer", limit=one, retries=1, backoff=0.01)
    def outer():
        if attempts:
            return send.once("once")
        attempts.append(pool.submit(contextvars.copy_context().run, send.once, "once"))
        eventually(lambda: sends)
        pool.submit(other.run, "other")
        eventually(lambda: is_queued("other"))
        raise ConnectionError

    with ThreadPoolExecutor() as pool, app.worker():
        flow = app.workflow(name="flow")(lambda: outer()).start("flow")
        eventually(lambda: is_queued("once"))
        is_free.set()
        assert (flow.result(30), locked) == ("sent", [])


@pytest.mark.parametrize("by", ["step", "child"])
def test_a_cycle_of_waits_blocks_one_run_and_names_the_cycle(app, by):
    account = app.limit("account", concurrency=1)
    limit = account.by(lambda name: name)
    step = app.step(name="step", limit=limit)(lambda name: name)
    child = app.workflow(name="child", limit=limit)(lambda name: name)

    @app.workflow(name="move", limit=limit)
    def move(name, to):
        surefoot.wait("go")
        return step(to) if by == "step" else child.run(f"{name} to {to}", to)

    first, second = move.start("first", "a", "b"), move.start("second", "b", "a")
    with app.worker():
        eventually(lambda: is_suspended(first) and is_suspended(second))
        first.signal("go", None)
        eventually(lambda: is_suspended(first) and reason(first) != "for 'go'")
        second.signal("go", None)
        eventually(lambda: second.status() == "blocked")
        said = reason(second if by == "step" else app.get("b to a"))
        assert "deadlocked" in said and "held by run 'first'" in said and "held by run 'second'" in said
        assert first.status() == "waiting"
        second.cancel()
        assert first.result(timeout=60) == "b"


def test_waiting_for_the_result_of_a_run_that_needs_ones_seat_is_a_cycle(sqlite_app):
    app, one = sqlite_app, sqlite_app.limit("one", concurrency=1)
    later = app.workflow(name="later", limit=one)(lambda: None)
    holder = app.workflow(name="holder", limit=one)(lambda: app.get("later").result())
    handles = holder.start("holder"), later.start("later")
    with app.worker():
        eventually(lambda: handles[0].status() == "blocked")
    assert "run 'later' waits for 'one', held by run 'holder'" in reason(handles[1])


def test_a_killed_caller_loses_no_seat_though_no_worker_runs(app, programs, raw):
    source = """
        app = surefoot.App(lease=0.5)
        step = app.step(name="step", limit=app.limit("one", concurrency=1))(lambda: die())
        app.workflow(name="flow")(lambda: step()).run("killed") if sys.argv[1:] else step()
    """
    step = app.step(name="step", limit=app.limit("one", concurrency=1))(lambda: "went")
    flow = app.workflow(name="flow")(lambda: step())
    for arguments in (["in a run"], []):
        assert programs.run(programs.write(source), *arguments).returncode < 0
        assert len(rows(raw)) == 1
        assert flow.run(f"after {arguments}") == "went"
    assert rows(raw) == []


def test_the_numbers_of_the_process_that_began_last_hold_for_all(app, desk, store):
    handles = [desk.start(str(number), "a") for number in range(4)]
    with contextlib.closing(surefoot.App(store)) as newer, app.worker():
        eventually(lambda: reason(handles[0]) == "for 'go'")
        newer.workflow(name="other", limit=newer.limit("customer", concurrency=3))(lambda: None).run("other")
        eventually(lambda: [reason(handle) for handle in handles[:3]] == ["for 'go'"] * 3)
        assert desk.start("by the older code", "a").status() == handles[3].status() == "waiting"
        assert handles[3].describe()["fence"] == 0


def test_runs_that_were_queued_by_code_without_the_limit_obey_it(app, desk, store):
    with contextlib.closing(surefoot.App(store)) as older:
        old_desk = older.workflow(name="desk")(lambda customer: None)
        for id, customer in {"1": "a", "2": "a", "no key": None}.items():
            old_desk.start(id, customer)
    with app.worker(concurrency=1):
        eventually(lambda: app.get("no key").status() == "blocked")
        assert [reason(app.get(id)) for id in "12"] == ["for 'go'", "for the limit 'customer' ('a')"]


def test_tenants_take_turns_in_a_shared_limit(sqlite_app):
    app, order = sqlite_app, []
    flow = app.workflow(name="flow", limit=app.limit("one", concurrency=1))(lambda name: order.append(name))
    handles = []
    for name in ("a1", "a2", "a3", "a4", "a5", "b1", "b2"):
        with app.using(tenant=name[0]):
            handles.append(flow.start(name, name))
    with app.worker():
        for handle in handles:
            handle.result(timeout=60)
    assert order == ["a1", "a2", "a3", "b1", "a4", "b2", "a5"]


def test_a_run_keeps_its_seat_when_it_continues_as_new(app, raw):
    order = []

    @app.workflow(name="flow", limit=app.limit("one", concurrency=1))
    def flow(name, left):
        order.append(name)
        if left:
            surefoot.continue_as_new(name, left - 1)

    handles = [flow.start(name, name, 2) for name in "ab"]
    with app.worker():
        handles[1].result(timeout=60)
    assert (order, rows(raw)) == (list("aaabbb"), [])


def test_a_run_without_limits_never_consults_them(sqlite_app, monkeypatch):
    app = sqlite_app
    app.step(name="unused", limit=app.limit("one", concurrency=1))(lambda: None)
    monkeypatch.setattr("surefoot.engine.limiter.Limiter", None)
    step, effect = app.step(name="step")(lambda: 1), app.effect(name="effect")(lambda: 2)
    assert app.workflow(name="flow")(lambda: step() + effect() + effect.once("child")).run("id") == 5


@pytest.mark.parametrize(
    ("declare", "complaint"),
    [
        (lambda app: app.limit("bank"), "'bank' limits nothing"),
        (lambda app: app.limit("", rate=1), "name of the limit"),
        (lambda app: app.limit("bank", rate=0.5), "rate of the limit 'bank' must be a whole number"),
        (lambda app: app.limit("bank", concurrency=0), "concurrency of the limit 'bank'"),
        (lambda app: app.limit("bank", rate=1, per=0), "per= of the limit 'bank'"),
        (lambda app: app.limit("bank", concurrency=1, per=60), "no rate="),
        (lambda app: (app.limit("bank", rate=1), app.limit("bank", rate=2)), "already has a limit named 'bank'"),
        (lambda app: app.limit("bank", rate=1).by("customer"), "'bank' takes one plain function"),
        (lambda app: app.step(name="f", limit="bank")(lambda: 1), "but f has 'bank'"),
        (lambda app: app.step(limit=app.limit("x", rate=1).by(lambda c: c))(lambda a: 1), "limit 'x' takes 'c'"),
        (lambda app: app.step(limit=app.limit("x", rate=1).by(lambda a: a))(lambda a: 1)([]), "must be a string"),
    ],
)
def test_a_wrong_limit_is_refused_by_name(sqlite_app, declare, complaint):
    with pytest.raises(surefoot.Invalid, match=complaint):
        declare(sqlite_app)


def test_a_short_soak_keeps_every_limit(store):
    seen, wrong = soak(store, invoices=60, customers=12, rate=15, workers=4, faults=4, lease=1.0, seed=1)
    assert {check: cases for check, cases in wrong.items() if cases} == {}
    assert seen["faults"] == {"kill": 2, "pause": 2}
