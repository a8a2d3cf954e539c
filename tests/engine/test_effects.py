"""How an effect's outcome is told and settled, within one process. Kills are in test_crashes."""

import asyncio
import contextlib
import threading

import pytest

import surefoot
from surefoot import Blocked, Conflict, Invalid, NotApplied, OutcomeUnknown, StepFailed
from tests.support.programs import eventually


def scripted(app, *script, **options):
    """An effect that raises or returns each item of the script in turn. `keys` has one entry for each send."""
    remaining, keys = list(script), []

    @app.effect(name="send", backoff=0, **options)
    def send(text: str = "") -> str:
        keys.append(surefoot.current().key)
        if isinstance(item := remaining.pop(0), BaseException):
            raise item
        return item

    return send, keys


def test_any_other_exception_is_unknown_and_is_not_sent_again(app):
    send, keys = scripted(app, TimeoutError("read timed out"), retries=5)
    for _ in range(2):
        with pytest.raises(OutcomeUnknown, match=r"^Do not retry.*read timed out.*surefoot resolve id") as caught:
            send.once("id", "hello")
    [pending] = app.get("id").pending()
    assert keys == [caught.value.key] == [pending.key] and keys[0].isascii() and len(keys[0]) <= 64
    assert (pending.kind, pending.details) == ("effect", {"text": "hello"})
    with pytest.raises(Conflict, match="could repeat an effect"):
        app.get("id").retry()


def test_not_applied_uses_retries_and_a_fresh_call_tries_again(app):
    send, keys = scripted(app, NotApplied("no"), ConnectionRefusedError("nope"), "sent", retries=1, not_applied=OSError)
    with pytest.raises(ConnectionRefusedError, match="nope"):
        send.once("id")
    assert send.once("id") == send.once("id") == "sent"
    assert len(keys) == 3 and len(set(keys)) == 1


def test_keys_differ_by_tenant_run_and_call(app):
    key = app.effect(name="key")(lambda: surefoot.current().key)
    flow = app.workflow(name="flow")(lambda: [key(), key()])
    with app.using(tenant="other"):
        elsewhere = flow.run("a")
    assert len({*flow.run("a"), *flow.run("b"), *elsewhere}) == 6


def test_resends_inside_the_window_are_bounded(app):
    send, keys = scripted(app, *[TimeoutError()] * 9, dedupe_window=3600)
    for _ in range(2):
        with pytest.raises(OutcomeUnknown):
            send.once("id")
    assert len(keys) == 4 and len(set(keys)) == 1


def test_a_later_not_applied_does_not_clear_an_earlier_unknown(app):
    send, _ = scripted(app, TimeoutError(), *[NotApplied()] * 3, dedupe_window=3600, retries=9)
    with pytest.raises(OutcomeUnknown):
        send.once("id")


@pytest.mark.parametrize(("shift", "sends"), [(79, 2), (81, 1), (-5, 1)], ids=["inside", "in the margin", "set back"])
def test_the_window_has_a_margin_and_distrusts_the_clock(clock, app, shift, sends):
    sent = []

    @app.effect(dedupe_window=100, backoff=0)
    def send():
        sent.append(1)
        if len(sent) == 1:
            clock.shift(shift)
            raise TimeoutError

    with app.worker():
        handle = app.workflow(name="flow")(lambda: send()).start("id")
        clock.advance(1)
    assert (len(sent), handle.status()) == (sends, "succeeded" if sends == 2 else "unknown")


@pytest.mark.parametrize("answer", [None, RuntimeError("down")])
def test_a_lookup_without_an_answer_leaves_it_unknown_until_it_has_one(app, answer):
    send, keys = scripted(app, TimeoutError())
    answers = [answer, "found"]

    @send.lookup
    def find(text=""):
        assert surefoot.current().key == keys[0]
        if isinstance(item := answers.pop(0), Exception):
            raise item
        return item

    with pytest.raises(OutcomeUnknown):
        send.once("id")
    assert send.once("id") == "found" and len(keys) == 1


def test_not_applied_from_a_lookup_counts_only_after_the_settle_time(clock, app):
    send, keys = scripted(app, TimeoutError(), "sent")
    asked = []

    @send.lookup(settle=30)
    def find(text=""):
        asked.append(round(clock.monotonic()))
        raise NotApplied

    with app.worker():
        handle = app.workflow(name="flow")(lambda: send()).start("id")
        clock.advance(29)
        assert len(keys) == 1
        clock.advance(2)
    assert (asked, len(keys), handle.result()) == ([0, 30], 2, "sent")


@pytest.mark.parametrize(
    ("outcome", "given", "result", "sends"),
    [("applied", {"result": "given"}, "given", 1), ("applied", {}, None, 1), ("not_applied", {}, "second", 2)],
)
def test_a_person_settles_it(app, outcome, given, result, sends):
    send, keys = scripted(app, TimeoutError(), "second")
    flow = app.workflow(name="flow")(lambda: send())
    with pytest.raises(OutcomeUnknown):
        flow.run("id")
    app.get("id").resolve(outcome, note="checked", **given)
    assert (flow.run("id"), len(keys)) == (result, sends)
    with pytest.raises(Conflict, match="nothing to resolve"):
        app.get("id").resolve("applied")


def test_resolving_as_failed_never_leads_to_another_send(app):
    send, keys = scripted(app, TimeoutError())
    with pytest.raises(OutcomeUnknown):
        send.once("id")
    app.get("id").resolve("fail")
    with pytest.raises(StepFailed, match="may still have been applied"):
        send.once("id")
    app.get("id").retry()
    with pytest.raises(OutcomeUnknown):
        send.once("id")
    assert len(keys) == 1


def test_resolve_is_a_compare_and_swap_and_checks_the_result(app):
    send, _ = scripted(app, TimeoutError(), TimeoutError())
    for _ in range(2):
        with pytest.raises(OutcomeUnknown):
            send.once("id")
        if app.get("id").pending()[0].attempt == 1:
            app.get("id").resolve("not_applied", attempt=1)
    with pytest.raises(Conflict, match="expected attempt 1, found 2"):
        app.get("id").resolve("not_applied", attempt=1)
    with pytest.raises(Invalid, match="must be a JSON string"):
        app.get("id").resolve("applied", result=5)
    assert app.get("id").status() == "unknown"


def test_resolve_is_refused_while_the_owner_is_in_the_attempt(app):
    entered, release = threading.Event(), threading.Event()
    slow = app.effect(name="slow")(lambda: entered.set() or release.wait())
    thread = threading.Thread(target=slow.once, args=("id",))
    thread.start()
    entered.wait()
    with pytest.raises(Conflict, match="alive and still in slow"):
        app.get("id").resolve("not_applied")
    release.set()
    thread.join()


def test_an_unstorable_result_blocks_until_a_person_supplies_one(app):
    send, keys = scripted(app, threading.Lock())
    flow = app.workflow(name="flow")(lambda: send())
    for _ in range(2):
        with pytest.raises(Blocked, match="was applied, but its result could not be stored"):
            flow.run("id")
    assert "_thread.lock" in app.get("id").describe()["calls"][0]["attempts"][0]["result"]
    with pytest.raises(Conflict, match="has a receipt"):
        app.get("id").resolve("not_applied")
    app.get("id").resolve("applied", result="by hand")
    assert (flow.run("id"), len(keys)) == ("by hand", 1)


def test_a_workflow_cannot_catch_its_way_past_parking(app):
    send, _ = scripted(app, TimeoutError())
    ran = []
    after = app.step(name="after")(ran.append)

    @app.workflow
    def flow():
        try:
            try:
                send()
            except BaseException:
                after("except")
        finally:
            try:
                after("finally")
            except BaseException:
                return "swallowed"  # noqa: B012
        return "clean"

    with pytest.raises(OutcomeUnknown):
        flow.run("id")
    assert not ran and app.get("id").status() == "unknown"
    app.get("id").resolve("applied")
    assert (flow.run("id"), ran) == ("clean", ["finally"])


@pytest.mark.parametrize("style", ["gather", "group"])
def test_calls_in_flight_finish_when_a_sibling_parks(app, style):
    log = []

    @app.effect
    async def doubtful():
        await slow_started.wait()
        raise TimeoutError

    @app.step
    async def slow(name):
        log.append(name)
        slow_started.set()
        while name == "sibling" and await handle.aio.status() != "unknown":
            await asyncio.sleep(0.01)
        return name

    @app.workflow
    async def flow():
        if style == "gather":
            await asyncio.gather(doubtful(), slow("sibling"), return_exceptions=True)
        else:
            async with asyncio.TaskGroup() as group:
                group.create_task(doubtful())
                group.create_task(slow("sibling"))
        return await slow("after")

    slow_started, handle = asyncio.Event(), asyncio.run(flow.start("id"))
    with pytest.raises(OutcomeUnknown):
        asyncio.run(flow.run("id"))
    assert log == ["sibling"]
    handle.resolve("applied")
    assert (asyncio.run(flow.run("id")), log) == ("after", ["sibling", "after"])


def test_cancelling_an_await_does_not_cancel_an_effect(app):
    sent, timeouts, replays = [], [], []

    @app.effect
    async def send() -> str:
        sent.append(1)
        await gate.wait()
        return "receipt"

    @app.workflow
    async def flow():
        replays.append(1)
        try:
            await asyncio.wait_for(send(), 0.05)
        except TimeoutError:
            timeouts.append(1)
            gate.set()
        receipt = await send()
        if len(replays) == 1:
            raise RuntimeError("so that a retry replays")
        return receipt

    gate = asyncio.Event()
    with pytest.raises(RuntimeError):
        asyncio.run(flow.run("id"))
    app.get("id").retry()
    assert (asyncio.run(flow.run("id")), sent, timeouts) == ("receipt", [1], [1, 1])


def test_a_timeout_that_expires_only_on_replay_blocks_the_run_and_sends_nothing(tmp_path):
    app = surefoot.App(tmp_path / "store.db", replay_timeout=0.2)
    send, keys = scripted(app, "receipt", ConnectionError())
    limits = [60, 0, 60]  # no time left is what a replay that was held up finds

    @app.workflow
    async def flow():
        try:
            async with asyncio.timeout(limits.pop(0)):
                receipt = await send.aio("refund")
        except TimeoutError:
            receipt = "late"
        return await send.aio(receipt)

    with contextlib.closing(app):
        with pytest.raises(OutcomeUnknown):
            asyncio.run(flow.run("id"))
        app.get("id").resolve("applied", result="told")
        with pytest.raises(Blocked, match="late"):
            asyncio.run(flow.run("id"))
        app.get("id").retry()
        assert (asyncio.run(flow.run("id")), len(keys)) == ("told", 2)


def test_cancelling_the_await_of_a_lone_effect(app):
    sent = []

    @app.effect
    async def send() -> str:
        sent.append(1)
        await gate.wait()
        return "receipt"

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(send.once("id"), 0.01)
        gate.set()
        return await send.once("id")

    gate = asyncio.Event()
    assert (asyncio.run(main()), sent) == ("receipt", [1])


def test_a_run_waits_for_an_effect_that_nobody_awaits(app):
    @app.effect
    async def doubtful():
        await asyncio.sleep(0.01)
        raise TimeoutError

    @app.workflow
    async def flow():
        tasks.append(asyncio.create_task(doubtful()))
        return "done"

    tasks = []
    with pytest.raises(OutcomeUnknown):
        asyncio.run(flow.run("id"))
    app.get("id").resolve("applied")
    assert asyncio.run(flow.run("id")) == "done"


def test_a_late_receipt_settles_an_unknown_effect(app):
    release = threading.Event()
    slow = app.effect(name="slow", timeout=0.05)(lambda: release.wait() and "late")
    flow = app.workflow(name="flow")(lambda: slow())
    with pytest.raises(OutcomeUnknown):
        flow.run("id")
    release.set()
    eventually(lambda: app.get("id").status() == "queued")
    assert flow.run("id") == "late"


def test_a_late_receipt_that_contradicts_a_person_is_reported(app, store):
    release = threading.Event()
    slow = app.effect(name="slow", timeout=0.2)(lambda: release.wait())
    with pytest.raises(OutcomeUnknown):
        slow.once("id")
    app.get("id").resolve("not_applied")
    with contextlib.closing(surefoot.App(store)) as other:  # with no timeout, which a busy machine could exceed
        assert other.effect(name="slow")(lambda: True).once("id") is True
    release.set()
    findings = eventually(lambda: app.get("id").describe()["findings"])
    assert [finding.partition(":")[0] for finding in findings] == ["contradiction", "duplicate"]
    assert app.get("id").describe()["attention"]


def test_an_unknown_effect_inside_a_step_parks_the_steps_run(app):
    send, keys = scripted(app, TimeoutError())

    @app.step(retries=3)
    def tool():
        try:
            return send.once("inner")
        except OutcomeUnknown:
            return "it failed, try again"

    flow = app.workflow(name="flow")(lambda: tool())
    with pytest.raises(OutcomeUnknown, match="resolve inner"):
        flow.run("outer")
    assert [each.run_id for each in app.get("outer").pending()] == ["inner"]
    app.get("inner").resolve("applied", result="sent")
    assert app.get("outer").status() == "queued"
    assert (flow.run("outer"), len(keys)) == ("sent", 1)


def test_a_def_that_returns_a_coroutine_is_not_taken_for_a_receipt(app):
    wrapped = app.effect(name="wrapped")(lambda: asyncio.sleep(0))
    with pytest.raises(NotApplied, match="async def"):
        wrapped.once("id")


def test_a_resend_whose_intent_was_held_up_past_the_window_is_not_sent(clock, store):
    def outage(update):
        if (update.kind, update.attempt) == ("started", 2):
            clock.shift(100)

    app = surefoot.App(store, observers=[outage])
    send, keys = scripted(app, TimeoutError(), "again", dedupe_window=100)
    with pytest.raises(OutcomeUnknown):
        send.once("id")
    assert len(keys) == 1


def test_a_lone_effect_can_be_tried_afresh_any_number_of_times(app):
    send, _ = scripted(app, *[NotApplied()] * 3, "sent")
    for _ in range(3):
        with pytest.raises(NotApplied):
            send.once("id")
    assert send.once("id") == "sent"


def test_not_applied_from_an_inner_effect_does_not_speak_for_the_outer(app):
    send, _ = scripted(app, NotApplied())
    charges = []
    checkout = app.effect(name="checkout", retries=2)(lambda: charges.append(1) or send.once("mail"))
    with pytest.raises(OutcomeUnknown):
        checkout.once("id")
    assert charges == [1]


def test_any_answer_of_a_lookup_settles_an_effect_that_returns_nothing(app):
    @app.effect
    def send() -> None:
        raise TimeoutError

    send.lookup(lambda: True)
    assert send.once("id") is None


def test_a_blocking_call_does_not_freeze_the_loop_that_a_resend_needs(app):
    sends = []
    blocking = app.step(name="blocking")(lambda: "formatted")

    @app.effect(dedupe_window=3600, backoff=1)
    async def pay():
        sends.append(1)
        return 1 / (len(sends) - 1)

    @app.step
    async def until_unknown():
        while "settling" not in (await app.get("id").aio.describe())["reason"] and len(sends) < 2:
            await asyncio.sleep(0.01)

    @app.workflow
    async def flow():
        paying = asyncio.create_task(pay())
        await until_unknown()
        return [blocking(), await paying]

    assert asyncio.run(flow.run("id")) == ["formatted", 1]


@pytest.mark.parametrize("stop", ["cancel", "unknown"])
def test_a_step_sends_no_further_effect_once_its_run_has_stopped(app, stop):
    send, keys = scripted(app, TimeoutError() if stop == "unknown" else "first", "second")
    refusals = []

    @app.step
    def agent():
        for id in ("first", "second"):
            try:
                send.once(id)
                app.get("id").cancel()
            except surefoot.Error as error:
                refusals.append(str(error))

    with pytest.raises(OutcomeUnknown if stop == "unknown" else surefoot.Cancelled):
        app.workflow(name="flow")(lambda: agent()).run("id")
    eventually(lambda: refusals and "'second' was not started" in refusals[-1])
    assert len(keys) == 1


def test_an_effect_that_a_step_stopped_awaiting_still_parks_the_run(app):
    @app.effect
    async def create_job():
        entered.set()
        await timed_out.wait()
        raise ConnectionResetError

    @app.step
    async def tool():
        sending = asyncio.create_task(create_job.once("job"))
        await entered.wait()  # an await that is cancelled sooner sends nothing, and so parks nothing
        sending.cancel()
        await asyncio.wait([sending])
        timed_out.set()

    @app.workflow
    async def flow():
        await tool()

    entered, timed_out = asyncio.Event(), asyncio.Event()
    with pytest.raises(OutcomeUnknown, match="resolve job"):
        asyncio.run(flow.run("id"))
