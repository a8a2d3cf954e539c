"""Threads that workflow code starts, and the calls made in them."""

import asyncio
import contextlib
import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
import pytest

import surefoot
from surefoot import NoRun, OutcomeUnknown
from tests.support.other_releases import copy_as_first_release
from tests.support.programs import PATIENCE, eventually


class Stop(BaseException):
    """Ends a run's process, as far as the run can tell."""


def in_executor(job, *args):
    return asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, job, *args)


WAYS = {"to_thread": asyncio.to_thread, "run_in_executor": in_executor, "anyio": anyio.to_thread.run_sync}


def as_a_tool(effect):
    """As agent frameworks run a `def` tool: in a thread, with any error turned into text for the model."""

    def tool():
        try:
            return effect()
        except Exception as error:
            return f"An error occurred: {type(error).__name__}"

    return asyncio.to_thread(tool)


@pytest.mark.parametrize("in_thread", WAYS.values(), ids=WAYS)
def test_effects_in_a_thread_are_recorded_and_replayed(sqlite_app, each_loop, in_thread):
    ran, stops = [], [Stop]
    quote = sqlite_app.step(name="quote")(lambda item: 5)  # in a thread, a step just runs
    pay = sqlite_app.effect(name="pay")(lambda item, cents: ran.append(f"pay {item}") or f"{item} paid")

    @sqlite_app.workflow
    async def flow():
        receipts = await asyncio.gather(*(in_thread(lambda item: pay(item, quote(item)), item) for item in "abc"))
        if stops:
            raise stops.pop()
        return receipts

    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    assert asyncio.run(flow.run("id")) == ["a paid", "b paid", "c paid"]
    assert sorted(ran) == ["pay a", "pay b", "pay c"]
    calls = sqlite_app.get("id").describe()["calls"]
    assert sorted((each["name"], each["state"]) for each in calls) == [("pay", "done")] * 3


def test_an_unknown_effect_in_a_thread_parks_the_run_whatever_the_thread_makes_of_it(app):
    sent = []
    pay = app.effect(name="pay")(lambda: sent.append("pay") or 1 / 0)
    email = app.effect(name="email")(lambda: sent.append("email"))

    @app.workflow
    async def flow():
        return [await as_a_tool(pay), await as_a_tool(email)]

    with pytest.raises(OutcomeUnknown):
        asyncio.run(flow.run("id"))
    assert (app.get("id").status(), sent) == ("unknown", ["pay"])
    app.get("id").resolve("applied", result="paid")
    assert (asyncio.run(flow.run("id")), sent) == (["paid", None], ["pay", "email"])


@pytest.mark.parametrize("in_thread", WAYS.values(), ids=WAYS)
def test_a_worker_keeps_a_branch_that_is_in_a_thread_while_another_waits(sqlite_app, each_loop, in_thread):
    asked, may_return = [], threading.Event()

    @sqlite_app.effect
    async def ask(text: str):
        asked.append(text)

    @sqlite_app.workflow
    async def flow():
        async def render_and_ask():
            await ask(await in_thread(lambda: may_return.wait(PATIENCE) and "Approve?"))

        return (await asyncio.gather(surefoot.aio.wait("answer"), render_and_ask()))[0]

    @sqlite_app.workflow
    async def other():
        await surefoot.aio.sleep(0.1)

    with sqlite_app.worker():
        handle = asyncio.run(flow.start("id"))
        eventually(handle.pending)
        asyncio.run(other.start("other")).result(timeout=PATIENCE)  # the worker has had its chance to drop the run
        may_return.set()
        assert eventually(lambda: asked, patience=20) == ["Approve?"]
        handle.signal("answer", "yes")
        assert (handle.result(timeout=PATIENCE), asked) == ("yes", ["Approve?"])


def test_a_replay_waits_for_the_effect_of_a_thread_whose_await_timed_out(sqlite_app):
    sent, stops, timed_out, paid = [], [Stop], threading.Event(), threading.Event()
    pay = sqlite_app.effect(name="pay")(lambda: sent.append(1))

    def slow_tool():
        began.set()
        timed_out.wait(PATIENCE)
        time.sleep(0.1)  # time for a replay to reach its end
        pay()
        paid.set()

    @sqlite_app.workflow
    async def flow():
        job = in_executor(slow_tool)
        if stops:
            began.wait(PATIENCE)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(job, 0.001)
        timed_out.set()
        if stops and paid.wait(PATIENCE):
            raise stops.pop()
        return "done"

    began = threading.Event()
    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    timed_out.clear()
    assert (asyncio.run(flow.run("id")), sent) == ("done", [1])


def test_a_job_that_is_cancelled_in_the_queue_never_starts(sqlite_app):
    ran, release = [], threading.Event()

    @sqlite_app.workflow
    async def flow():
        with ThreadPoolExecutor(1) as pool:
            loop = asyncio.get_running_loop()
            first = loop.run_in_executor(pool, release.wait, PATIENCE)
            loop.run_in_executor(pool, ran.append, 1).cancel()
            await surefoot.aio.sleep(0)
            release.set()
            await first

    asyncio.run(flow.run("id"))
    assert ran == []


def test_a_thread_that_outlives_its_run_sends_nothing(sqlite_app):
    sent, may_go_on, ended = [], threading.Event(), threading.Event()
    pay = sqlite_app.effect(name="pay")(lambda: sent.append(1))

    def late():
        may_go_on.wait(PATIENCE)
        with contextlib.suppress(BaseException):
            pay()
        ended.set()

    @sqlite_app.workflow
    async def flow():
        threading.Thread(target=contextvars.copy_context().run, args=(late,), daemon=True).start()

    asyncio.run(flow.run("id"))
    may_go_on.set()
    assert ended.wait(PATIENCE) and sent == []


def test_a_thread_without_the_workflows_context_cannot_call_an_effect(sqlite_app):
    sent = []
    pay = sqlite_app.effect(name="pay")(lambda: sent.append(1))

    @sqlite_app.workflow
    async def flow():
        await asyncio.to_thread(contextvars.Context().run, pay)

    with pytest.raises(NoRun):
        asyncio.run(flow.run("id"))
    assert sent == []


def test_a_run_of_the_first_release_still_refuses_an_effect_in_a_thread_but_is_flagged(
    sqlite_app, sqlite_store, caplog
):
    sent = []
    pay = sqlite_app.effect(name="pay")(lambda: sent.append(1))

    @sqlite_app.workflow
    async def flow():
        return await as_a_tool(pay)

    asyncio.run(flow.start("new"))
    copy_as_first_release(sqlite_store, "new", "old")
    assert (asyncio.run(flow.run("old")), sent) == ("An error occurred: NoRun", [])
    seen = sqlite_app.get("old").describe()
    assert seen["attention"] and "pay" in seen["reason"]
    assert any("pay" in message and "old" in message for message in caplog.messages)


@pytest.mark.parametrize("gives_up", ["during the effect", "before the effect"])
def test_an_effect_whose_thread_is_no_longer_awaited_is_taken_up_by_the_next_identical_call(sqlite_app, gives_up):
    sent, seen, stops = [], [], [Stop]
    reached, given_up, sending = threading.Event(), threading.Event(), threading.Event()

    def pause():
        reached.set()
        given_up.wait(PATIENCE)

    @sqlite_app.effect
    def pay() -> int:
        sent.append(1)
        sending.set()
        pause()
        return len(sent)

    def tool():
        if gives_up == "before the effect":
            pause()
        seen.append(pay())

    @sqlite_app.step
    def until(event: str) -> None:
        assert {"reached": reached, "sending": sending}[event].wait(PATIENCE)

    @sqlite_app.workflow
    async def flow():
        job = in_executor(tool)
        await until.aio("reached")
        job.cancel()
        await surefoot.aio.sleep(0)
        given_up.set()
        await until.aio("sending")
        receipts = [await asyncio.to_thread(pay), await asyncio.to_thread(pay)]  # the second is meant
        if stops:
            raise stops.pop()
        return receipts

    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    assert (len(sent), eventually(lambda: seen)) == (2, [1])
    assert (asyncio.run(flow.run("id")), len(sent)) == ([1, 2], 2)


@pytest.mark.parametrize("is_cancelled_again", [True, False])
def test_a_job_that_was_cancelled_in_the_queue_sends_nothing_on_a_replay_with_threads_to_spare(
    sqlite_app, is_cancelled_again
):
    sent, stops, began, release = [], [Stop], threading.Event(), threading.Event()
    pay = sqlite_app.effect(name="pay")(lambda: sent.append(1))
    later = sqlite_app.step(name="later")(lambda number: None)

    @sqlite_app.workflow
    async def flow():
        with ThreadPoolExecutor(1) as pool:
            if stops:
                pool.submit(release.wait, PATIENCE)
            context = contextvars.copy_context()
            job = asyncio.get_running_loop().run_in_executor(pool, context.run, lambda: began.set() or pay())
            if not stops:
                began.wait(PATIENCE)
            await later.aio(1)
            if stops or is_cancelled_again:
                job.cancel()
            await later.aio(2)
            release.set()
            await asyncio.wait([job])
        if stops:
            raise stops.pop()

    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    asyncio.run(flow.run("id"))
    assert sent == ([] if is_cancelled_again else [1])


def test_a_lone_effect_that_was_refused_in_a_thread_is_not_sent_after_its_fallback(sqlite_app):
    sent, stops = [], [Stop]
    fallback = sqlite_app.effect(name="fallback")(lambda: sent.append("fallback"))

    @sqlite_app.effect
    def pay():
        sent.append("pay")
        if stops:
            raise surefoot.NotApplied("declined")

    @sqlite_app.workflow
    async def flow():
        try:
            await asyncio.to_thread(pay.once, "order")
        except surefoot.NotApplied:
            await fallback.aio()
        if stops:
            raise stops.pop()

    with pytest.raises(Stop):
        asyncio.run(flow.run("id"))
    asyncio.run(flow.run("id"))
    assert sent == ["pay", "fallback"]
