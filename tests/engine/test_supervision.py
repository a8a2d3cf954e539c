"""The production supervisor, on a virtual clock and then on the real one."""

import asyncio
import itertools
import threading

import pytest

import surefoot
from surefoot import Cancelled, OutcomeUnknown
from surefoot.engine import executors
from tests.support.programs import eventually

NEEDS = {"normal": 10, "slow": 25, "stuck": 10_000}
SLOW_THEN_RETRIED = "started 5, stalled 20, gave_up 22, started 22, stale 30, result 32, end 35"
TIMELINES = [
    ("normal", 15, "wait", "started 5, result 15, end 18"),
    ("slow", 15, "wait", "started 5, stalled 20, result 30, end 33"),
    ("slow", 30, "wait", "started 5, result 30, end 33"),
    ("stuck", 15, "retry", "started 5, stalled 20, gave_up 22, started 22, result 32, end 35"),
    ("slow", 15, "retry", SLOW_THEN_RETRIED),
    ("slow", 15, "cancel", "started 5, stalled 20, gave_up 22, end 22, stale 30"),
    ("normal", 8, "retry", "started 5, stalled 13, result 15, end 18"),
    ("normal", 8, "cancel", "started 5, stalled 13, result 15, end 18"),
    ("stuck", 15, "wait", "started 5, stalled 20"),
    ("stuck", 8, "retry", "started 5, stalled 13, gave_up 15, started 15, stalled 23, result 25, end 28"),
    ("slow", 8, "retry", "started 5, stalled 13, gave_up 15, started 15, stalled 23, result 25, end 28, stale 30"),
]


def tool_and_report(app, sleep, tool, deadline, action, scale=1.0):
    @app.step(name="tool", deadline=deadline * scale, on_stall=action, grace=2 * scale)
    def use_tool():
        sleep(scale * (NEEDS[tool] if surefoot.current().attempt == 1 else 10))
        return surefoot.current().attempt

    report = app.step(name="report")(lambda: sleep(3 * scale))
    return app.workflow(name="flow")(lambda: [sleep(5 * scale), use_tool(), report()][1])


def run_on(clock, flow):
    def run():
        try:
            flow.run("id")
        except Cancelled:
            return

    clock.spawn(run)
    clock.advance()


def about_the_tool(handle):
    """Every update so far. A run that has not ended is cancelled first, so that its feed ends."""
    is_open = handle.status() not in ("succeeded", "cancelled")
    if is_open:
        handle.cancel()
    updates = itertools.takewhile(
        lambda each: not is_open or each.kind != "cancel_requested", handle.watch(updates="all")
    )
    return [each for each in updates if each.kind == "end" or (each.name == "tool" and each.kind != "heartbeat")]


def timeline(handle):
    began = handle.describe()["created"]
    return ", ".join(f"{each.kind} {each.time - began:g}" for each in about_the_tool(handle))


@pytest.mark.parametrize("lease", [15, 3000], ids=["heartbeats", "no heartbeats"])
@pytest.mark.parametrize(("tool", "deadline", "action", "expected"), TIMELINES)
def test_timelines_to_the_second(clock, sqlite_store, lease, tool, deadline, action, expected):
    app = surefoot.App(sqlite_store, lease=lease)
    run_on(clock, tool_and_report(app, clock.sleep, tool, deadline, action))
    clock.advance(60)
    handle = app.get("id")
    assert handle.status() == (
        "cancelled" if ", end 22" in expected else "succeeded" if "end" in expected else "stalled"
    )
    if "gave_up" in expected and action == "retry":
        assert handle.result() == 2
    assert timeline(handle) == expected


@pytest.mark.parametrize(("tool", "deadline", "action", "expected"), TIMELINES)
def test_timelines_of_a_coroutine(clock, sqlite_store, tool, deadline, action, expected, each_loop):
    app = surefoot.App(sqlite_store)

    @app.step(name="tool", deadline=deadline, on_stall=action)
    async def use_tool():
        await clock.aio.sleep(NEEDS[tool] if surefoot.current().attempt == 1 else 10)

    @app.workflow
    async def flow():
        await clock.aio.sleep(5)
        await use_tool()
        await clock.aio.sleep(3)

    async def main():
        running = asyncio.create_task(flow.run("id"))
        await clock.aio.advance(60)
        found = await asyncio.to_thread(timeline, app.get("id"))
        await clock.aio.advance(1)
        await asyncio.gather(running, return_exceptions=True)
        return found

    def without_stale(text):  # a coroutine is cancelled when it is given up, so nothing comes from it later
        return [entry for entry in text.split(", ") if not entry.startswith("stale")]

    assert without_stale(asyncio.run(main())) == without_stale(expected)


@pytest.mark.parametrize(("tool", "deadline", "action", "expected"), [TIMELINES[1], TIMELINES[4], TIMELINES[5]])
def test_timelines_on_the_real_clock(sqlite_store, tool, deadline, action, expected):
    """Scaled to a tenth. The slow tool is released by the event that precedes it, so that load cannot reorder them."""
    app, release = surefoot.App(sqlite_store, observers=[lambda update: seen(update)]), threading.Event()
    kinds = [entry.split()[0] for entry in expected.split(", ")]
    cue = {"wait": "stalled", "retry": "gave_up", "cancel": "end"}[action]

    def seen(update):
        if update.kind == cue:
            release.set()

    def sleep(seconds):
        if seconds >= 2:  # the rest take no time, or a busy machine could stall the second attempt too
            release.wait()

    try:
        tool_and_report(app, sleep, tool, deadline, action, scale=0.1).run("id")
    except Cancelled:
        assert action == "cancel"
    eventually(lambda: all(each["stopped"] for each in app.get("id").describe()["calls"][0]["attempts"]))
    updates = about_the_tool(app.get("id"))
    assert sorted(each.kind for each in updates) == sorted(kinds)
    assert updates[1].kind == "stalled" and updates[1].time - updates[0].time >= 1.499
    assert action == "wait" or updates[2].time - updates[0].time >= 1.699


def test_a_stalled_tool_has_a_fresh_heartbeat_and_the_final_policy_says_nothing(clock, store):
    app = surefoot.App(store, lease=15)
    run_on(clock, tool_and_report(app, clock.sleep, "slow", 15, "wait"))
    clock.advance(25)
    seen = app.get("id").describe()
    assert (seen["status"], seen["calls"][0]["progress_age"]) == ("stalled", 20)
    assert seen["heartbeat_age"] <= 5 and seen["calls"][0]["progress"]["done"] is None
    clock.advance(10)
    assert [each.kind for each in app.get("id").watch(updates="final")] == ["end"]
    kinds = [each.kind for each in app.get("id").watch() if each.name != "report"]
    assert kinds == ["accepted", "started", "stalled", "result", "end"]


def test_progress_the_cap_and_silence_are_told_apart(clock, app):
    @app.step(deadline=2, timeout=10)
    def tool(style):
        for second in range(6 if style == "finishes" else 99):
            clock.sleep(1)
            if style != "silent":
                surefoot.progress("same words", done=None if style == "repeats" else second)

    flow = app.workflow(name="flow")(lambda style: tool(style))
    with app.worker():
        handles = {style: flow.start(style, style) for style in ("finishes", "endless", "silent", "repeats")}
        clock.advance(11)
    outcomes = {}
    for style, handle in handles.items():
        [attempt] = handle.describe()["calls"][0]["attempts"]
        stalled = attempt["stalled_at"] and round(attempt["stalled_at"] - attempt["began"], 3)
        outcomes[style] = (stalled, attempt["gave_up"], round(attempt["ended"] - attempt["began"], 3))
    assert outcomes == {
        "finishes": (None, "", 6),
        "endless": (None, "timeout", 10),
        "silent": (2, "timeout", 10),
        "repeats": (3, "timeout", 10),
    }
    with pytest.raises(TimeoutError, match="over its time cap"):
        handles["endless"].result()


def test_progress_ends_a_stall(clock, app):
    tool = app.step(name="tool", deadline=2)(lambda: [clock.sleep(3), surefoot.progress("moving"), clock.sleep(1.5)])
    run_on(clock, app.workflow(name="flow")(lambda: tool()))
    statuses = [clock.advance(step) or app.get("id").status() for step in (1, 1.5, 1, 2)]
    assert statuses == ["running", "stalled", "running", "succeeded"]


@pytest.mark.parametrize(("window", "status", "sends"), [(None, "unknown", 1), (3600, "succeeded", 2)])
def test_giving_up_on_an_effect_makes_it_unknown(clock, app, window, status, sends):
    sent = []

    @app.effect(deadline=5, on_stall="retry", dedupe_window=window)
    def send():
        sent.append(1)
        clock.sleep(1000 if len(sent) == 1 else 0)

    with app.worker():
        handle = app.workflow(name="flow")(lambda: send()).start("id")
        clock.advance(10)
    assert (handle.status(), len(sent)) == (status, sends)


def test_a_cancel_frees_a_run_that_waits_on_a_stuck_one(app):
    release = threading.Event()

    @app.step(retries=1, backoff=0, deadline=0.05)
    def tool():
        return release.wait() if surefoot.current().attempt == 2 else 1 / 0

    stuck = app.workflow(name="stuck")(lambda: tool())
    waiter = app.workflow(name="waiter")(lambda: app.get("stuck").result())
    with app.worker():
        handles = [stuck.start("stuck"), waiter.start("waiter")]
        eventually(lambda: [each.status() for each in handles] == ["stalled", "waiting"])
        handles[0].cancel()
        with pytest.raises(Cancelled, match="'stuck' was cancelled"):
            handles[1].result(timeout=30)
    release.set()
    eventually(lambda: handles[0].describe()["cancel"]["stopped"])
    assert handles[0].status() == "cancelled" and handles[0].describe()["calls"][0]["attempts"][1]["stale"]


@pytest.mark.parametrize("kind", ["step", "effect"])
def test_requested_and_stopped_are_reported_apart(clock, app, kind):
    log = []

    def ignores_the_cancel():
        clock.sleep(4)
        log.append(surefoot.current().cancelled)
        return "acted late"

    tool = getattr(app, kind)(name="tool", retries=3)(ignores_the_cancel)
    after = app.step(name="after")(lambda: log.append("after"))
    run_on(clock, app.workflow(name="flow")(lambda: [tool(), after()]))
    handle = app.get("id")
    clock.advance(1)
    handle.cancel(by="operator")
    clock.advance(1)
    assert "cancel requested" in handle.describe()["reason"] and not handle.describe()["cancel"]["stopped"]
    clock.advance(10)
    seen = handle.describe()
    assert (seen["status"], seen["cancel"]["stopped"], log) == ("cancelled", True, [True])
    assert seen["calls"][0]["attempts"][0]["result"] == "acted late"
    with pytest.raises(Cancelled, match=r"by operator\. Work already sent may still act"):
        handle.result()


def test_an_effect_that_outlasts_a_cancel_is_unknown_and_never_sent_again(clock, app):
    sent = []
    send = app.effect(name="send", dedupe_window=3600)(lambda: sent.append(1) or clock.sleep(1000))
    with app.worker():
        handle = app.workflow(name="flow")(lambda: send()).start("id")
        clock.advance(1)
        handle.cancel()
        clock.advance(10)
        with pytest.raises(OutcomeUnknown):
            handle.result()
        handle.resolve("not_applied")
        clock.advance(10)
    assert (handle.status(), sent) == ("cancelled", [1])


def test_a_coroutine_step_is_cancelled(app):
    log = []

    @app.step
    async def slow():
        try:
            await app.get("id").aio.cancel()
            await asyncio.sleep(600)
        finally:
            log.append("unwound")

    @app.workflow
    async def flow():
        await slow()

    with pytest.raises(Cancelled):
        asyncio.run(flow.run("id"))
    assert log == ["unwound"]


def test_a_flood_of_reports_cannot_swell_the_log(app):
    @app.step
    def flood():
        for number in range(20_000):
            surefoot.progress("working", done=number, total=20_000)
            surefoot.emit("token " * 10)

    app.workflow(name="flow")(lambda: flood()).run("id")
    updates = list(app.get("id").watch())
    assert app.get("id").describe()["revision"] == 5
    assert [each.done for each in updates if each.kind == "progress"][-1] == 19_999


def test_watch_resumes_from_any_cursor_blocking_or_awaited(app):
    @app.step(retries=1, backoff=0)
    def talk():
        for token in ("a", b"\0"):
            surefoot.emit(token)
        surefoot.progress("spoke", 1, 1)
        return 1 / (surefoot.current().attempt - 1)

    handle = app.workflow(name="flow")(lambda: talk()).start("id")

    async def follow(after):
        return [each async for each in handle.aio.watch(after)]

    with app.worker():
        live = asyncio.run(follow(0))
    one_attempt = ["started", "emit", "emit", "progress"]
    assert [each.kind for each in live] == ["accepted", *one_attempt, "error", *one_attempt, "result", "end"]
    assert [(each.attempt, each.data) for each in live if each.kind == "emit"] == [
        *itertools.product((1, 2), ("a", b"\0"))
    ]
    for index, update in enumerate(live):
        assert [each.cursor for each in handle.watch(update.cursor)] == [each.cursor for each in live[index + 1 :]]


def test_abandoned_threads_are_bounded_and_reported(app, monkeypatch, caplog):
    monkeypatch.setattr(executors, "MAX_ABANDONED_THREADS", 3)
    release = threading.Event()
    stuck = app.step(name="stuck", timeout=0.01, retries=99, backoff=0)(release.wait)
    flow = app.workflow(name="flow")(lambda: stuck())
    with pytest.raises(surefoot.Error, match="3 abandoned threads"):
        flow.run("id")
    assert "Abandoned the thread of stuck in run 'id'; 3 such" in caplog.text
    release.set()
    eventually(lambda: not app._place().engine.threads.abandoned)
    assert flow.run("id") is True


def test_every_gap_in_the_emitted_values_is_marked(clock, app):
    talk = app.step(name="talk")(lambda: [surefoot.emit(each) for each in ("a", int, int, "b", int, "c")])
    app.workflow(name="flow")(lambda: talk()).run("id")
    said = [each.data or each.kind for each in app.get("id").watch() if each.kind in ("emit", "dropped")]
    assert said == ["a", "dropped", "b", "dropped", "c"]


def test_a_workflow_watches_in_a_step_and_not_by_itself(app):
    app.workflow(name="other")(lambda: None).run("other")

    def kinds():
        return [each.kind for each in app.get("other").watch()]

    step = app.step(kinds)
    assert app.workflow(name="by step")(lambda: step()).run("by step") == ["accepted", "end"]
    with pytest.raises(surefoot.Invalid, match="Watch in a step"):
        app.workflow(name="itself")(lambda: kinds()).run("itself")


def test_a_value_that_cannot_be_emitted_does_not_fail_the_effect(app):
    send = app.effect(name="send")(lambda: [surefoot.emit(object()), surefoot.emit("x" * 100_000)] and "sent")
    assert send.once("id") == "sent"
    assert [each.kind for each in app.get("id").watch()] == ["accepted", "started", "dropped", "result", "end"]
