"""A budget covers a run and its children, in any process and across kills."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import surefoot
from surefoot import Conflict, Invalid, NoRun
from tests.support.programs import eventually, is_suspended


def spender(app, name="think", **options):
    """A step that spends 40 tokens, and the list of its calls."""
    calls = []

    def think(turn):
        calls.append(turn)
        surefoot.spend(tokens=40, usd=0.1)

    return app.step(name=name, **options)(think), calls


def grant(handle, answer=True):
    [request] = handle.pending()
    handle.signal(request.id, answer, by="ana")
    return request


@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async"])
def test_a_used_up_budget_holds_the_run_and_yes_grants_as_much_again(clock, app, is_async):
    think, calls = spender(app)

    def in_def():
        for turn in range(6):
            think(turn)

    async def in_async():
        for turn in range(6):
            await think.aio(turn)

    agent = app.workflow(name="agent", budget={"tokens": 100})(in_async if is_async else in_def)
    with app.worker():
        handle = asyncio.run(agent.aio.start("id"))
        clock.advance(1)
        seen = handle.describe()
        assert (calls, seen["status"], seen["reason"], seen["owner"]) == ([0, 1, 2], "waiting", "for 'budget'", None)
        assert seen["spent"] == {"tokens": 120, "usd": 0.3}
        with pytest.raises(Conflict, match="only by the id"):
            handle.signal("budget", True)
        with pytest.raises(Invalid, match="boolean"):
            grant(handle, "yes")
        first = grant(handle)
        assert first.details == {"used": {"tokens": 120}, "allowed": {"tokens": 100}, "yes_adds": {"tokens": 100}}
        clock.advance(1)
        with pytest.raises(Conflict, match="only by the id"):
            handle.signal(first.id, True)
        assert calls == [0, 1, 2, 3, 4]
        grant(handle)
        clock.advance(1)
    assert (calls, handle.status()) == ([*range(6)], "succeeded")


def test_failed_and_abandoned_attempts_spend_too(clock, sqlite_app):
    @sqlite_app.step(retries=1, timeout=5)
    async def think():
        surefoot.spend(tokens=7)
        if surefoot.current().attempt == 1:
            raise ValueError
        try:
            await asyncio.Event().wait()
        finally:
            surefoot.spend(tokens=Decimal(1))

    with sqlite_app.worker():
        handle = sqlite_app.workflow(name="agent")(lambda: asyncio.run(think())).start("id")
        clock.advance(10)
    seen = handle.describe()
    assert [each["spent"] for each in seen["calls"][0]["attempts"]] == [{"tokens": 7}, {"tokens": 8}]
    assert (seen["status"], seen["spent"]) == ("failed", {"tokens": 15})


@pytest.mark.parametrize("answer", [True, False])
def test_calls_are_counted_across_children_which_wait_on_one_approval(clock, app, answer):
    sent = []
    pay = app.effect(name="pay")(sent.append)

    @app.workflow
    async def team(name: str):
        for number in range(3):
            await pay.aio.once(f"{name}/{number}", f"{name}{number}")

    @app.workflow(budget={"calls": 5})
    async def company():
        await asyncio.gather(*(team.run(name, name) for name in "abc"))

    with app.worker():
        handle = asyncio.run(company.start("id"))
        clock.advance(2)
        assert (len(sent), [each.name for each in handle.pending()]) == (5, ["budget"])
        held = [each.describe() for each in app.runs(status="waiting")]
        assert {each["owner"] for each in held} == {None}
        assert "for the budget of run 'id'" in {each["reason"] for each in held}
        assert [each["id"] for each in held if each["attention"]] == ["id"]
        grant(handle, answer)
        clock.advance(2)
    assert (len(sent), len(set(sent))) == ((9, 9) if answer else (5, 5))
    assert (handle.status(), app.runs(status=["waiting", "queued"])) == ("succeeded" if answer else "cancelled", [])


def test_an_inner_budget_counts_against_the_outer_which_outlives_its_run(clock, sqlite_app):
    think, calls = spender(sqlite_app)
    inner = sqlite_app.workflow(name="inner", budget={"tokens": 80})(lambda: [think(turn) for turn in range(9)])
    outer = sqlite_app.workflow(name="outer", budget={"usd": 0.3})(lambda: inner.start("inner") and None)
    outer.run("outer")
    with sqlite_app.worker():
        clock.advance(1)
        assert len(calls) == 2
        grant(inner.get("inner"))
        clock.advance(1)
        seen = outer.get("outer").describe()
        assert (len(calls), seen["status"], seen["reason"]) == (3, "succeeded", "its children wait for 'budget'")
        grant(outer.get("outer"), False)
    assert [each.get(id).status() for each, id in ((inner, "inner"), (outer, "outer"))] == ["cancelled", "succeeded"]


@pytest.mark.parametrize(("option", "name"), [({"budget": {"tokens": 100}}, "budget"), ({"max_repeats": 3}, "repeats")])
def test_the_counts_carry_over_to_the_next_generation(clock, sqlite_app, option, name):
    think, calls = spender(sqlite_app)
    agent = sqlite_app.workflow(name="agent", **option)(lambda: think(0) or surefoot.continue_as_new())
    with sqlite_app.worker():
        handle = agent.start("id")
        clock.advance(1)
    assert (len(calls), handle.describe()["spent"]["tokens"], grant(handle).name) == (3, 120, name)


def test_calls_that_queue_for_a_limit_are_judged_when_their_turn_comes(clock, sqlite_app):
    think, calls = spender(sqlite_app, limit=sqlite_app.limit("model", concurrency=1))

    @sqlite_app.workflow(budget={"tokens": 100, "calls": 50})
    async def agent():
        await asyncio.gather(*map(think.aio, range(5)))

    with sqlite_app.worker():
        handle = asyncio.run(agent.start("id"))
        clock.advance(10)
        assert (len(calls), handle.status(), handle.describe()["budget"]["used"]["calls"]) == (3, "waiting", 3)
        assert sqlite_app.workflow(name="other")(lambda: think(9)).run("other") is None
        grant(handle)
        clock.advance(10)
    assert (sorted(calls), handle.status()) == ([0, 1, 2, 3, 4, 9], "succeeded")


def test_the_resend_of_an_unknown_effect_is_exempt(clock, sqlite_app):
    @sqlite_app.effect(dedupe_window=3600)
    def pay():
        if surefoot.current().attempt == 1:
            raise TimeoutError

    with sqlite_app.worker():
        handle = sqlite_app.workflow(name="flow", budget={"calls": 1})(lambda: pay()).start("id")
        clock.advance(5)
    assert (handle.status(), handle.describe()["budget"]["used"]) == ("succeeded", {"calls": 1})


def test_it_holds_across_kills_and_children(programs, provider, app):
    programs.write("""
        app = surefoot.App()

        @app.step
        def think(name: str, turn: int) -> None:
            post("/think", f"{name}{turn}")
            surefoot.spend(tokens=10)
            if os.environ["DIE_AT"] == f"{name}{turn}":
                die()

        @app.workflow
        def child(name: str) -> None:
            for turn in range(4):
                think(name, turn)

        @app.workflow(budget={"tokens": 100})
        def parent() -> None:
            for name in "abcdef":
                child.run(name, name)

        parent.run("id")
    """)
    assert [programs.run("agent.py", DIE_AT=at).returncode for at in ("a2", "b3")] == [-9, -9]
    caller = programs.start("agent.py", DIE_AT="")
    handle = app.get("id")
    eventually(handle.pending)
    assert (len(provider.effects), handle.describe()["budget"]["used"]) == (10 + 2, {"tokens": 100})
    grant(handle)
    eventually(handle.pending)
    assert len(provider.effects) == 20 + 2
    grant(handle, False)
    assert "Cancelled" in programs.finish(caller).stderr
    assert (len(provider.effects), handle.status()) == (22, "cancelled")


@pytest.mark.parametrize("amount", [-1, "5", None, True, math.nan, math.inf, 10**400, Decimal("sNaN"), 1j])
def test_an_amount_must_be_a_number_that_is_not_negative(sqlite_app, amount):
    with pytest.raises(Invalid, match="'tokens' must be a number, zero or more"):
        surefoot.spend(tokens=amount)
    with pytest.raises(Invalid, match="'tokens' must be a number, more than zero"):
        sqlite_app.workflow(name="flow", budget={"tokens": amount})(print)


def test_other_mistakes_are_named(sqlite_app):
    for budget in (100, {}, {"tokens": 0}, {"": 1}, {1: 1}):
        with pytest.raises(Invalid, match="budget="):
            sqlite_app.workflow(name="flow", budget=budget)(print)
    with pytest.raises(Invalid, match="counts 'calls' itself"):
        surefoot.spend(calls=1)
    with pytest.raises(NoRun, match="in a step or an effect"):
        sqlite_app.workflow(name="flow")(lambda: surefoot.spend(tokens=1)).run("id")


@pytest.mark.parametrize("option", [{"budget": {"calls": 2}}, {"max_repeats": 2}], ids=["budget", "repeats"])
def test_a_held_run_comes_back_to_its_worker_after_another_process_made_the_held_call(sqlite_store, option):
    class Killed(BaseException):
        pass

    def process(is_killed):
        app = surefoot.App(sqlite_store, replay_timeout=1)

        @app.step(name="look")
        async def look() -> None:
            looked.append(is_killed)

        @app.workflow(name="agent", **option)
        async def agent() -> str:
            for _ in range(3):
                await look()
            if is_killed:
                raise Killed
            return "done"

        return app, agent

    looked = []
    (app, agent), (_, elsewhere) = process(False), process(True)
    with app.worker(), ThreadPoolExecutor() as pool:
        handle = asyncio.run(agent.start("id"))
        eventually(lambda: is_suspended(handle))
        other = pool.submit(asyncio.run, elsewhere.run("id"))
        eventually(lambda: handle.describe()["owner"])
        handle.signal(handle.pending()[0].id, True)
        assert isinstance(other.exception(), Killed)
        assert (handle.result(), looked) == ("done", [False, False, True])
