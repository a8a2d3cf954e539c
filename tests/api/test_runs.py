"""Ids, results, steps, retries and scopes, within one process."""

import asyncio
import inspect
import pickle
import threading
from dataclasses import dataclass
from datetime import UTC, timedelta

import pydantic
import pytest

import surefoot
from surefoot import Blocked, Conflict, Invalid, NoRun, NotFound, StepFailed


class Declined(Exception):
    def __init__(self, code, *, detail):
        super().__init__(code)
        self.detail = detail


@dataclass
class Order:
    sku: str
    units: int = 1


def test_an_id_runs_once_and_returns_its_stored_result(app):
    entered = []

    @app.workflow
    def total(order: Order, extras: dict) -> int:
        entered.append(order)
        return order.units + len(extras)

    assert total.run("t", Order("a", 2), {"x": 1, "y": 2}) == 4
    assert total.run("t", extras={"y": 2, "x": 1}, order=Order("a", 2)) == 4
    assert entered == [Order("a", 2)]
    assert app.get("t").status() == "succeeded"
    assert total.get("t").result() == 4


def test_an_id_is_bound_to_its_function_and_arguments(app):
    one = app.workflow(name="one")(lambda n: n)
    other = app.workflow(name="other")(lambda n: n)
    one.run("id", 1)
    with pytest.raises(Conflict, match=r'bound to one\(\{"n":1\}\), but this call is one\(\{"n":2\}\)'):
        one.run("id", 2)
    with pytest.raises(Conflict, match="this call is other"):
        other.run("id", 1)
    with pytest.raises(Conflict, match="run of one"):
        other.get("id")
    assert one.run("id", 1) == 1


def test_a_new_parameter_with_a_default_keeps_stored_runs(store):
    surefoot.App(store).workflow(name="w")(lambda a: a).run("id", 1)
    newer = surefoot.App(store).workflow(name="w")(lambda a, b=5: a + b)
    assert newer.run("id", 1) == newer.run("id", 1, b=5) == 1
    with pytest.raises(Conflict):
        newer.run("id", 1, b=6)


def test_every_kind_of_parameter_reaches_the_workflow(app):
    @app.workflow
    def shapes(id, /, first=1, *rest: Order, flag=False, **more: Order):
        return [id, first, [each.sku for each in rest], flag, {name: each.sku for name, each in more.items()}]

    assert shapes.run("a", "x", 2, Order("r"), flag=True, z=Order("m")) == ["x", 2, ["r"], True, {"z": "m"}]
    assert shapes.run("b", "x") == ["x", 1, [], False, {}]


def test_concurrent_callers_share_one_execution(app):
    entered, results = [], []
    work = app.step(name="work")(lambda: entered.append(1) or 7)
    flow = app.workflow(name="flow")(lambda: work())
    threads = [threading.Thread(target=lambda: results.append(flow.run("same"))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results, entered) == ([7] * 8, [1])


@pytest.mark.parametrize(
    ("id", "argument", "message"),
    [
        ("ok", object(), "object is not data"),
        ("ok", "x" * (17 * 1024 * 1024), "over the limit"),
        ("x" * 513, 1, "limit is 512"),
        ("", 1, "non-empty string"),
        (7, 1, "non-empty string"),
        ("a\0b", 1, "NUL"),
    ],
    ids=["object", "large", "long id", "empty id", "number id", "NUL"],
)
def test_an_unstorable_call_is_refused_before_anything_runs(app, id, argument, message):
    entered = []
    for function in (app.workflow(name="w")(entered.append).run, app.effect(name="e")(entered.append).once):
        with pytest.raises(Invalid, match=message):
            function(id, argument)
    assert not entered and app.runs() == []


def test_a_step_is_retried_a_bounded_number_of_times(app):
    attempts = []

    @app.step(retries=2, backoff=0)
    def flaky(succeeds_at):
        attempts.append(surefoot.current().attempt)
        if attempts[-1] < succeeds_at:
            raise ConnectionError(f"try {attempts[-1]}")
        return "fine"

    flow = app.workflow(name="flow")(lambda at: flaky(at))
    assert flow.run("third", 3) == "fine"
    with pytest.raises(ConnectionError, match="try 3"):
        flow.run("never", 9)
    assert attempts == [1, 2, 3, 1, 2, 3]
    assert app.get("never").status() == "failed"


def test_backoff_doubles(clock, app):
    times = []

    @app.step(retries=3, backoff=timedelta(seconds=1))
    def failing():
        times.append(round(clock.monotonic()))
        raise OSError

    flow = app.workflow(name="flow")(lambda: failing())
    with app.worker():
        flow.start("id")
        clock.advance(10)
    assert times == [0, 1, 3, 7]


def test_exceptions_keep_their_type_only_if_built_in_ours_or_listed(app):
    def fail(kind):
        raise {"key": KeyError("k"), "file": FileNotFoundError(2, "gone", "f.txt")}.get(kind, Declined(51, detail="x"))

    unlisted, listed = app.step(name="unlisted")(fail), app.step(name="listed", raises=Declined)(fail)
    seen = []

    @app.workflow
    def flow():
        for step, kind in ((unlisted, "key"), (unlisted, "file"), (unlisted, "own"), (listed, "own")):
            try:
                step(kind)
            except Exception as error:
                seen.append(error)
        raise RuntimeError("so that a retry replays")

    for _ in range(2):
        with pytest.raises(RuntimeError):
            flow.run("id")
        app.get("id").retry()
    for key, file, stand_in, own in (seen[:4], seen[4:]):
        assert (type(key), key.args) == (KeyError, ("k",))
        assert (type(file), file.errno, file.filename) == (FileNotFoundError, 2, "f.txt")
        assert (type(stand_in), stand_in.type_name, stand_in.message) == (StepFailed, "Declined", "51")
        assert "in fail" in stand_in.traceback
        assert (type(own), own.args, own.detail) == (Declined, (51,), "x")


def test_retry_goes_on_from_the_failed_call(app):
    log, broken = [], [True]
    first = app.step(name="first")(lambda: log.append("first"))
    release = app.effect(name="release")(lambda: log.append("release"))

    @app.step
    def second():
        log.append("second")
        if broken[0]:
            raise ValueError("down")

    @app.workflow
    def flow():
        try:
            first()
            second()
            first()
        finally:
            release()
        return "done"

    for _ in range(2):
        with pytest.raises(ValueError, match="down"):
            flow.run("id")
    broken[0] = False
    app.get("id").retry()
    assert flow.run("id") == "done"
    assert log == ["first", "second", "release", "second", "first"]
    with pytest.raises(Conflict, match="succeeded"):
        app.get("id").retry()


def test_a_result_is_decoded_the_same_live_and_later(app):
    typed = app.step(name="typed")(_typed)
    untyped = app.step(name="untyped")(lambda: (1, Order("a")))
    seen = []
    app.workflow(name="flow")(lambda: seen.extend([typed(), untyped()])).run("id")
    assert seen == [[Order("a")], [1, {"sku": "a", "units": 1}]]


def _typed() -> list[Order]:
    return [Order("a")]


def test_a_step_that_breaks_its_annotation_fails_and_can_be_retried(app):
    answers = ["seven", 7]

    @app.step
    def count() -> int:
        return answers.pop(0)

    flow = app.workflow(name="flow")(lambda: count())
    with pytest.raises(Invalid, match="does not fit int"):
        flow.run("id")
    app.get("id").retry()
    assert flow.run("id") == 7


def test_recorded_values_are_the_same_on_replay(app):
    seen = []

    @app.workflow
    def flow():
        seen.append((surefoot.now(), surefoot.uuid(), surefoot.uuid()))
        return 1 / (len(seen) - 1)

    with pytest.raises(ZeroDivisionError):
        flow.run("id")
    app.get("id").retry()
    flow.run("id")
    assert seen[0] == seen[1] and seen[0][1] != seen[0][2] and seen[0][0].tzinfo is UTC


def test_an_effect_never_runs_unguarded(app):
    sent, errors = [], []
    send = app.effect(name="send")(sent.append)

    def attempt():
        try:
            send("x")
        except NoRun as error:
            errors.append(str(error))

    inner = app.step(name="inner")(lambda: "just runs")
    outer = app.step(name="outer")(lambda: attempt() or inner())

    @app.workflow
    async def flow():
        await asyncio.get_running_loop().run_in_executor(None, attempt)  # which does not copy the context
        return await outer.aio()

    attempt()
    assert inner() == asyncio.run(flow.run("id")) == "just runs"
    assert not sent and len(errors) == 3 and all("send.once" in error for error in errors)
    assert [call["name"] for call in app.get("id").describe()["calls"]] == ["outer"]


def test_an_id_function_makes_a_plain_call_guarded(app):
    paid = []

    @app.effect(id=lambda invoice, **_: f"pay:{invoice}")
    def pay(invoice: str, cents: int = 5) -> str:
        paid.append(cents)
        return f"paid {invoice}"

    flow = app.workflow(name="flow")(lambda: pay("a"))
    assert pay("a") == pay(invoice="a") == flow.run("id") == "paid a"
    assert paid == [5] and app.get("pay:a").status() == "succeeded"


def test_methods_keep_self_out_of_the_log(app):
    class Agent:
        def __init__(self, client):
            self.client = client

        @app.effect(ignore=("session",))
        def send(self, text: str, session: object) -> int:
            self.client.append(text)
            return len(self.client)

        @app.workflow
        async def talk(self, text: str) -> int:
            return await self.send.aio(text, threading.Lock())

    agent = Agent([])
    assert asyncio.run(agent.talk.run("id", "hi")) == asyncio.run(Agent([]).talk.run("id", "hi")) == 1
    assert agent.send.once("one", "again", session=object()) == agent.send.once("one", "again", object()) == 2
    assert agent.send.fn("bare", None) == 3
    assert list(inspect.signature(agent.send).parameters) == ["text", "session"]
    assert inspect.iscoroutinefunction(agent.talk)
    with pytest.raises(Invalid, match="could not supply 'self'"):
        asyncio.run(agent.talk.start("later", "hi"))


def test_a_decorated_function_still_looks_like_itself(app):
    async def search(query: str, limit: int = 3) -> list[str]:
        """Find things."""

    decorated = app.step(search)
    assert inspect.iscoroutinefunction(decorated) and inspect.isfunction(decorated)
    assert (inspect.signature(decorated), decorated.__doc__) == (inspect.signature(search), "Find things.")
    assert decorated.fn is search


def test_wrong_definitions_are_refused(app):
    def generator():
        yield

    app.step(name="taken")(print)
    for define, message in [
        (lambda: app.step(generator), "generator"),
        (lambda: app.effect(name="taken")(len), "already has a function named 'taken'"),
        (lambda: app.step(retries=-1), "retries must be a whole number, 0 or more"),
        (lambda: app.step(deadline=0), "deadline must be more than zero"),
        (lambda: app.step(on_stall="ignore"), "on_stall must be one of"),
        (lambda: app.step(ignore=("client",))(lambda: 1), "no parameter 'client'"),
        (lambda: app.effect(not_applied="Oops")(lambda: 1), "exception classes"),
        (lambda: app.workflow("name"), "decorates a function"),
    ]:
        with pytest.raises(Invalid, match=message):
            define()


def test_tenants_do_not_see_each_other_and_handles_keep_their_scope(app):
    flow = app.workflow(name="flow")(lambda n: [surefoot.current().tenant, n])
    with app.using(tenant="acme"):
        assert flow.run("id", 1) == ["acme", 1]
        handle = app.get("id")
    with pytest.raises(NotFound, match="not in this tenant") as elsewhere:
        app.get("id")
    with pytest.raises(NotFound) as nowhere:
        app.get("other")
    assert str(elsewhere.value) == str(nowhere.value).replace("other", "id")
    assert app.runs() == []
    assert flow.run("id", 2) == ["default", 2]
    assert handle.result() == ["acme", 1]


def test_using_another_store(app, tmp_path):
    flow = app.workflow(name="flow")(lambda n: n)
    with app.using(store=tmp_path / "other.db"):
        assert flow.run("id", 1) == 1
    assert flow.run("id", 2) == 2


def test_runs_lists_what_needs_a_person_first(app):
    flow = app.workflow(name="flow")(lambda: None)
    doubtful = app.effect(name="doubtful")(lambda: 1 / 0)
    with pytest.raises(surefoot.OutcomeUnknown):
        doubtful.once("a:doubt")
    flow.run("a:done")
    flow.start("b:queued")
    assert [run.id for run in app.runs()] == ["a:doubt", "b:queued", "a:done"]
    assert [run.id for run in app.runs(prefix="a:", status="succeeded")] == ["a:done"]
    with pytest.raises(Invalid, match="no status 'done'"):
        app.runs(status="done")
    with pytest.raises(TimeoutError, match="still queued"):
        app.get("b:queued").result(timeout=0)


def test_errors_can_be_pickled():
    error = pickle.loads(pickle.dumps(Blocked("why", revision=3)))
    assert (type(error), str(error), error.revision) == (Blocked, "why", 3)


def test_a_step_costs_one_commit_and_an_effect_two(sqlite_store, clock):
    app = surefoot.App(sqlite_store)
    step, effect = app.step(name="step")(lambda n: n), app.effect(name="effect")(lambda n: n)
    flow = app.workflow(name="flow")(
        lambda steps, effects: [[*map(step, range(steps))], [*map(effect, range(effects))]]
    )

    def commits(call):
        before = app._place().engine.committer.commits
        call()
        return app._place().engine.committer.commits - before

    flow.run("open", 0, 0)
    assert commits(lambda: flow.run("none", 0, 0)) == 2
    assert commits(lambda: flow.run("steps", 10, 0)) == 2 + 10
    assert commits(lambda: flow.run("effects", 0, 10)) == 2 + 20
    assert commits(lambda: effect.once("lone", 1)) == 2


def test_observers_see_each_commit_once_and_cannot_break_a_run(store):
    seen = []
    app = surefoot.App(store, observers=[lambda update: 1 / 0, seen.append])
    step = app.step(name="step")(lambda: 1)
    flow = app.workflow(name="flow")(lambda: step() / len([each for each in seen if each.kind == "retried"]))
    with pytest.raises(ZeroDivisionError):
        flow.run("id")
    app.get("id").retry()
    assert flow.run("id") == 1
    assert [each.kind for each in seen] == [
        "accepted",
        "claimed",
        "started",
        "result",
        "end",
        "retried",
        "claimed",
        "end",
    ]


def test_a_mutable_default_is_not_shared_between_runs(app):
    chat = app.workflow(name="chat")(lambda question, history=[]: history.append(question) or history)
    assert [chat.run("a", "first", []), chat.run("b", "second", [])] == [["first"], ["second"]]


def test_a_step_that_changes_its_argument_is_warned_about(app, caplog):
    turn = app.step(name="turn")(lambda messages: messages.append("reply"))
    app.workflow(name="flow")(lambda: turn([])).run("id")
    assert "An argument of turn changed during the call" in caplog.text


def test_an_argument_that_would_come_back_changed_is_refused(app):
    @dataclass
    class GiftOrder(Order):
        note: str = "hello"

    @app.workflow
    def flow(order: Order):
        pass

    with pytest.raises(Invalid, match=r"argument 'order' would not come back unchanged at \['note'\]"):
        flow.run("id", GiftOrder("a"))


def test_class_methods_static_methods_and_methods_of_a_model(app):
    class Tool(pydantic.BaseModel):
        factor: int = 2

        @app.effect
        def scale(self, n):
            return n * self.factor

        @app.effect
        @classmethod
        def named(cls, n):
            return f"{cls.__name__} {n}"

        @app.effect
        @staticmethod
        def same(n):
            return n

    book = app.effect(name="book")(lambda cls, seat: cls)
    assert [Tool().scale.once("a", 4), Tool.named.once("b", 4), Tool().same.once("c", 4)] == [8, "Tool 4", 4]
    assert book.once("d", "economy", 1) == "economy"
    with pytest.raises(Conflict):
        book.once("d", "first", 1)


@pytest.mark.parametrize(
    "error",
    [ExceptionGroup("several", [ValueError(1), KeyError("k")]), ValueError("x" * 70_000), OSError(object())],
    ids=["group", "large", "not data"],
)
def test_any_failure_can_be_read_back(app, error):
    def fail():
        raise error

    step = app.step(name="step")(fail)
    with pytest.raises(type(error)):
        app.workflow(name="flow")(lambda: step()).run("id")
    with pytest.raises(type(error)):
        app.get("id").result()


def test_retry_goes_on_from_a_call_that_timed_out(app):
    delays = [0, 60]

    @app.step
    async def flaky():
        await asyncio.sleep(delays.pop())
        return "fine"

    @app.workflow
    async def flow():
        return await asyncio.wait_for(flaky(), 0.3 if len(delays) == 2 else 60)

    with pytest.raises(TimeoutError):
        asyncio.run(flow.run("id"))
    app.get("id").retry()
    assert asyncio.run(flow.run("id")) == "fine"


def test_a_run_that_calls_itself_is_refused(app):
    flow = app.workflow(name="flow")(lambda: flow.run("id"))
    with pytest.raises(Conflict, match="calls itself"):
        flow.run("id")
