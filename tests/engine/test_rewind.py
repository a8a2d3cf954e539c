"""Taking a run back: steps run again, and nothing that was applied is sent again."""

import asyncio
import contextlib
import logging
import threading

import pytest

import surefoot
from surefoot import Conflict, NotApplied, NotFound, OutcomeUnknown, StepFailed
from surefoot.api.client import Client
from surefoot.api.retry_preview import preview_retry
from tests.support.programs import PATIENCE, eventually, is_suspended


class Agent:
    """Asks a scripted model for an amount, pays it, and fails if the model's last word is bad."""

    def __init__(self, app, replies, paying="plain", is_async=False):
        self.paid, self.replies = [], list(replies)
        think = app.step(name="think")(lambda about: self.replies.pop(0))
        pay = self.pay = app.effect(name="pay")(lambda cents: self.paid.append(cents) or f"receipt {len(self.paid)}")
        child = app.workflow(name="child")(lambda cents: pay(cents))
        outer = app.workflow(name="outer")(lambda cents: child.run(f"inner {cents}", cents))
        tool = app.step(name="tool")(lambda cents: pay.once(f"pay {cents}", cents))
        ways = {
            "plain": pay,
            "once": lambda cents: pay.once(f"pay {cents}", cents),
            "child": lambda cents: child.run(f"child {cents}", cents),
            "grandchild": lambda cents: outer.run(f"outer {cents}", cents),
            "in a step": tool,
        }
        awaited = {
            "plain": pay.aio,
            "once": lambda cents: pay.aio.once(f"pay {cents}", cents),
            "thread": lambda cents: asyncio.to_thread(pay, cents),
            "once in a thread": lambda cents: asyncio.to_thread(pay.once, f"pay {cents}", cents),
        }

        def flow():
            try:
                receipt = ways[paying](think("amount"))
            except (NotApplied, StepFailed) as error:
                receipt = "refused" if "refused it after a rewind" in str(error) else repr(error)
            return {"good": receipt}[think("summary")]

        async def async_flow():
            try:
                receipt = await awaited[paying](await think.aio("amount"))
            except NotApplied:
                receipt = "refused"
            return {"good": receipt}[await think.aio("summary")]

        self.flow = app.workflow(name="flow")(async_flow if is_async else flow)


WAYS = [(way, False) for way in ("plain", "once", "child", "grandchild", "in a step")]
WAYS += [(way, True) for way in ("plain", "once", "thread", "once in a thread")]


def start(flow, id, *args):
    started = flow.start(id, *args)
    return asyncio.run(started) if asyncio.iscoroutine(started) else started


def failed(handle):
    with pytest.raises(KeyError):
        handle.result(30)
    return handle


def question(handle):
    [asked] = eventually(handle.pending)
    return asked


@pytest.mark.parametrize(("paying", "is_async"), WAYS)
def test_the_same_payment_gets_its_receipt(app, paying, is_async):
    agent = Agent(app, [500, "bad", 500, "good"], paying, is_async)
    with app.worker():
        handle = failed(start(agent.flow, "id"))
        events = handle.describe()["revision"]
        handle.rewind(1)
        assert handle.result(30) == "receipt 1"
    described = handle.describe()
    assert (agent.paid, agent.replies, described["findings"], described["unclaimed"]) == ([500], [], [], [])
    assert described["revision"] > events


@pytest.mark.parametrize("is_yes", [True, False])
@pytest.mark.parametrize(("paying", "is_async"), WAYS)
def test_another_amount_waits_for_a_person(sqlite_app, paying, is_async, is_yes):
    agent = Agent(sqlite_app, [500, "bad", 600, "good"], paying, is_async)
    with sqlite_app.worker():
        handle = failed(start(agent.flow, "id"))
        handle.rewind(1)
        asked = question(handle)
        assert (asked.name, asked.details["new"]["arguments"], agent.paid) == ("rewound", {"cents": 600}, [500])
        [old] = asked.details["applied"]
        assert (old["arguments"], old["result"]) == ('{"cents":500}', '"receipt 1"')
        with pytest.raises(Conflict, match="only by the id"):
            handle.signal("rewound", True)
        handle.signal(asked.id, is_yes)
        assert handle.result(30) == ("receipt 2" if is_yes else "refused")
    assert agent.paid == [500, 600][: 1 + is_yes]
    described = handle.describe()
    assert described["attention"] and 'not used since: pay({"cents":500})' in described["findings"][0]


def test_one_yes_sends_one_call_and_the_hold_outlasts_a_generation(app):
    paid, amounts = [], [1, 2, 3, 1]
    think = app.step(name="think")(lambda: amounts.pop(0))
    pay = app.effect(name="pay")(lambda cents: paid.append(cents))

    @app.workflow
    def flow(turn):
        cents = think()
        pay(cents)
        if turn == 0 and cents == 1:
            raise KeyError
        return "done" if turn == 2 else surefoot.continue_as_new(turn + 1)

    with app.worker():
        handle = failed(flow.start("id", 0))
        handle.rewind(1)
        first = question(handle)
        handle.signal(first.id, True)
        second = eventually(lambda: [each for each in handle.pending() if each.id != first.id])[0]
        assert (paid, second.details["new"]["arguments"]) == ([1, 2], {"cents": 3})
        handle.signal(second.id, True)
        assert handle.result(30) == "done"
    assert (paid, handle.describe()["findings"]) == ([1, 2, 3], [])


def test_approvals_are_asked_again_under_a_new_id_and_signal_ids_are_remembered(app):
    @app.workflow
    def flow():
        return surefoot.approval("go"), surefoot.wait("note", str)

    handle = flow.start("id")
    with app.worker():
        first = question(handle)
        handle.signal(first.id, True, id="click")
        eventually(lambda: [each for each in handle.pending() if each.name == "note"] and is_suspended(handle))
        handle.rewind(first.call)
        again = question(handle)
        assert (again.name, again.id != first.id) == ("go", True)
        with pytest.raises(Conflict, match="is over"):
            handle.signal(first.id, True)
        handle.signal(again.id, True, id="click")
        assert handle.pending() == [again]
        handle.signal(again.id, False)
        handle.signal("note", "hello")
        assert list(handle.result(30)) == [False, "hello"]
    assert [each["reason"] for each in handle.describe()["signals_set_aside"]] == ["its wait was rewound"]


def test_a_workflow_that_is_cached_starts_over(sqlite_app):
    replies = ["first", "second"]
    think = sqlite_app.step(name="think")(lambda: replies.pop(0))

    @sqlite_app.workflow
    async def flow():
        return await think.aio(), await surefoot.aio.wait("go")

    with sqlite_app.worker():
        handle = start(flow, "id")
        eventually(lambda: is_suspended(handle))
        handle.rewind(1)
        handle.signal("go", 1)
        assert list(handle.result(30)) == ["second", 1]


def test_writes_are_kept_and_reads_are_made_again(app):
    verdicts = ["bad", "good"]
    think = app.step(name="think")(lambda: verdicts.pop(0))

    @app.workflow
    def flow():
        rate = app.state("settings").read().value.get("rate")
        app.state("counts").add("n")
        return {"good": rate}[think()]

    with pytest.raises(KeyError):
        flow.run("id")
    app.state("settings").set({"rate": 7}, expect=0)
    app.get("id").rewind(1)
    assert (flow.run("id"), app.state("counts").read().value) == (7, {"n": 1})


def test_a_refused_effect_is_sent_again_unless_an_equal_call_went_through(app):
    outcomes, keys, verdicts = [NotApplied(), "receipt", ValueError(), "sent"], [], ["bad", "good"]
    think = app.step(name="think")(lambda: verdicts.pop(0))

    def send():
        keys.append(surefoot.current().key)
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    pay, mail = app.effect(name="pay")(send), app.effect(name="mail", declined=ValueError)(send)

    def attempt(effect):
        try:
            return effect()
        except (NotApplied, ValueError):
            return None

    flow = app.workflow(name="flow")(lambda: {"good": [attempt(pay) or attempt(pay), attempt(mail)]}[think()])
    with pytest.raises(KeyError):
        flow.run("id")
    app.get("id").rewind(1)
    assert (flow.run("id"), len(set(keys))) == (["receipt", "sent"], 4)


def test_a_race_and_a_timeout_are_run_again(sqlite_app):
    paid, is_slow = [], [True]
    pay = sqlite_app.effect(name="pay")(lambda: paid.append(1))

    @sqlite_app.step
    async def think():
        await asyncio.sleep(60 * is_slow[0])
        return "reply"

    @sqlite_app.workflow
    async def flow():
        return (await asyncio.gather(pay.aio(), asyncio.wait_for(think(), 0.05 if is_slow[0] else 60)))[1]

    with pytest.raises(TimeoutError):
        asyncio.run(flow.run("id"))
    is_slow[0] = False
    sqlite_app.get("id").rewind(2)
    assert (asyncio.run(flow.run("id")), paid) == ("reply", [1])


def test_a_second_rewind_goes_by_the_order_of_the_new_path(sqlite_app):
    agent = Agent(sqlite_app, [500, "bad", 500, "bad", "good"])
    handle = agent.flow.start("id")
    with sqlite_app.worker():
        failed(handle).rewind(1)
        failed(handle).rewind(2)  # the payment keeps its number, and now comes after a later one
        assert (handle.result(30), agent.paid, agent.replies) == ("receipt 1", [500], [])


def test_a_dropped_effect_that_had_failed_is_held_when_it_is_called_again(sqlite_app):
    sent, verdicts = [], ["bad"]
    think = sqlite_app.step(name="think")(lambda: verdicts.pop(0))

    @sqlite_app.effect
    def pay(card):
        sent.append(card)
        if len(sent) == 1:
            raise NotApplied

    @sqlite_app.workflow
    def flow():
        try:
            pay.once("a", "a")
        except NotApplied:
            pay.once("b", "b")
        return {}[think()]

    with sqlite_app.worker():
        handle = failed(flow.start("id"))
        handle.rewind(1)
        assert (question(handle).details["new"]["run"], sent) == ("a", ["a", "b"])


def test_a_blocked_run_is_rewound_past_the_change(app):
    paid = []
    pay = app.effect(name="pay")(lambda: paid.append(1))
    think = app.step(name="think")(lambda prompt: prompt)
    prompt = ["old"]
    flow = app.workflow(name="flow")(lambda: [think(prompt[0]), pay(), surefoot.wait("go")])
    with app.worker():
        handle = flow.start("id")
        eventually(lambda: is_suspended(handle))
        prompt[0] = "new"
        handle.signal("go", 1)
        eventually(lambda: handle.status() == "blocked")
        handle.rewind(1)
        question(handle)
        handle.signal("go", 2)
        assert (handle.result(30), paid) == (["new", None, 2], [1])


def test_it_queues_again_at_its_limit(app):
    one = app.limit("one", concurrency=1)
    verdicts = ["bad", "good"]
    think = app.step(name="think")(lambda: verdicts.pop(0))
    flow = app.workflow(name="flow", limit=one)(lambda waits: surefoot.wait("go") if waits else {"good": 1}[think()])
    with app.worker():
        first, holder = failed(flow.start("first", False)), flow.start("holder", True)
        question(holder)
        first.rewind(1)
        assert first.describe()["reason"] == "for the limit 'one'"
        holder.signal("go")
        assert first.result(30) == 1


def test_refusals_give_the_reason(app):
    def lost():
        raise TimeoutError

    pay, think = app.effect(name="pay")(lost), app.step(name="think")(lambda: 1)
    paying = app.workflow(name="paying")(lambda: [think(), pay()])
    waiting = app.workflow(name="waiting")(lambda: surefoot.wait("go"))
    parent = app.workflow(name="parent")(lambda: [waiting.start("child"), 1 / 0])

    with pytest.raises(OutcomeUnknown):
        paying.run("unknown")
    with pytest.raises(Conflict, match="may or may not have happened"):
        app.get("unknown").rewind(1)
    app.get("unknown").resolve("fail")
    with pytest.raises(StepFailed):
        paying.run("unknown")
    with pytest.raises(Conflict, match="resolved as failed"):
        app.get("unknown").rewind(1)

    with pytest.raises(ZeroDivisionError):
        parent.run("parent")
    with pytest.raises(NotFound, match="no call 9"):
        app.get("parent").rewind(9)
    with pytest.raises(surefoot.Invalid, match="whole number"):
        app.get("parent").rewind("1")
    with pytest.raises(Conflict, match="child run 'child', which is queued"):
        app.get("parent").rewind(1)
    with pytest.raises(Conflict, match=r"is queued\. Only a failed"):
        app.get("child").rewind(1)

    async def under_its_caller():
        caller = asyncio.ensure_future(waiting.aio.run("child"))
        await asyncio.to_thread(question, app.get("child"))
        with pytest.raises(Conflict, match="live owner"):
            await app.get("child").aio.rewind(1)
        await app.get("child").aio.signal("go")
        await caller

    asyncio.run(under_its_caller())
    app.get("parent").rewind(1)


def test_a_receipt_that_came_after_its_effect_was_resolved_as_failed_is_kept(app):
    paid, may_answer = [], threading.Event()
    pay = app.effect(name="pay", timeout=0.05)(lambda: paid.append(1) or (may_answer.wait(60) and "receipt"))
    flow = app.workflow(name="flow")(lambda: pay())
    with pytest.raises(OutcomeUnknown):
        flow.run("id")
    handle = app.get("id")
    handle.resolve("fail")
    with pytest.raises(StepFailed):
        flow.run("id")
    may_answer.set()
    eventually(lambda: handle.describe()["findings"])
    handle.rewind(1)
    assert (flow.run("id"), paid, handle.describe()["unclaimed"]) == ("receipt", [1], [])


def test_a_retry_that_can_only_fail_again_names_rewind(sqlite_app, caplog):
    agent = Agent(sqlite_app, [500, "bad"])
    with pytest.raises(KeyError):
        agent.flow.run("id")
    with caplog.at_level(logging.WARNING, "surefoot"):
        sqlite_app.get("id").retry()
    assert "fails in the same way" in caplog.text and "surefoot rewind id CALL" in caplog.text


AGENT = """
    app = surefoot.App()
    pay = app.effect(name="pay")(lambda cents: post("/payments", cents)["id"])
    think = app.step(name="think")(lambda about: os.environ[about])

    @app.workflow
    def flow():
        receipt = pay(think("CENTS"))
        if os.environ.get("DIE"):
            die()
        return {"good": receipt}[think("VERDICT")]

    print(flow.run("id"))
"""


def test_the_command_says_what_is_kept_and_a_kill_afterwards_pays_nothing_more(programs, provider):
    agent = programs.write(AGENT)
    assert programs.run(agent, CENTS="5", VERDICT="bad").returncode == 1
    assert "surefoot rewind id CALL" in programs.surefoot("show", "id").stdout
    assert "Nothing was done. To act, add: --yes" in programs.surefoot("rewind", "id", "1").stderr
    told = programs.surefoot("rewind", "id", "1", "--yes")
    assert 'Applied, and not sent again:\n  pay({"cents":"5"})' in told.stderr, told.stderr
    assert "Unclaimed: pay" in programs.surefoot("show", "id").stdout
    assert programs.run(agent, CENTS="5", DIE="1").returncode == -9
    assert programs.run(agent, VERDICT="good").stdout == "effect-1\n"
    assert (len(provider.calls), programs.surefoot("verify").returncode) == (1, 0)


def test_a_timer_that_fires_while_a_threads_settled_effect_is_still_looked_up_keeps_its_place(sqlite_app):
    app, noted = sqlite_app, threading.Event()
    note = app.step(name="note")(lambda order: noted.set())
    verdicts = ["bad", "good"]
    judge = app.step(name="judge")(lambda: verdicts.pop(0))

    @app.effect
    def pay():
        raise TimeoutError

    @pay.lookup(settle=0)
    def find():
        app.get("id").resolve("applied")
        noted.wait(30)

    @app.workflow
    async def flow():
        order = []

        async def in_thread():
            await asyncio.to_thread(pay)
            order.append("paid")

        async def on_timer():
            await asyncio.sleep(0.3)
            await note.aio(list(order))

        await asyncio.gather(in_thread(), on_timer())
        return {"good": order}[await judge.aio()]

    with pytest.raises(KeyError):
        asyncio.run(flow.run("id"))
    app.get("id").rewind(3)
    assert asyncio.run(flow.run("id")) == ["paid"]


def test_repeats_before_the_rewind_still_count(sqlite_app):
    made = []
    ping = sqlite_app.step(name="ping")(lambda: made.append(1))
    handle = sqlite_app.workflow(name="flow", max_repeats=2)(lambda: [ping() for _ in range(3)]).start("id")
    with sqlite_app.worker():
        eventually(lambda: is_suspended(handle))
        handle.rewind(2)
        assert (question(handle).name, len(made)) == ("repeats", 3)


@pytest.mark.parametrize("way", ["once", "child", "grandchild", "in a step"])
@pytest.mark.parametrize("then", ["called again", "cancelled"])
def test_a_person_cannot_make_a_dropped_payment_go_on_beside_the_rewound_run(app, way, then):
    refusals, paid = [NotApplied("no funds")], []

    @app.effect
    def pay() -> None:
        if refusals:
            raise refusals.pop()
        paid.append(1)

    child = app.workflow(name="child")(lambda: pay())
    outer = app.workflow(name="outer")(lambda: child.run("payment"))
    ways = {
        "once": lambda: pay.once("payment"),
        "child": lambda: child.run("payment"),
        "grandchild": lambda: outer.run("outer"),
        "in a step": app.step(name="tool", retries=0)(lambda: pay.once("payment")),
    }
    flow = app.workflow(name="flow")(lambda: ways[way]())
    with pytest.raises((NotApplied, StepFailed)):
        flow.run("id")
    app.get("id").rewind(1)

    payment, client = app.get("payment"), Client(app._place())
    acts = [
        payment.retry,
        lambda: client.read(lambda reader: preview_retry(reader, client.place.engine, client.key("payment"))),
    ]
    for act in [*acts, lambda: payment.rewind(1)] if "child" in way else acts:
        with pytest.raises(Conflict, match="was dropped by a rewind of run 'id'"):
            act()
    if then == "called again":
        flow.run("id")
    else:
        app.get("id").cancel()
        payment.retry()
        with app.worker():
            payment.result(30)
    assert paid == [1]


def test_the_rewound_run_takes_the_receipt_of_a_dropped_payment_that_other_code_has_sent(app):
    refusals, paid = [NotApplied("no funds")], []

    @app.effect
    def pay() -> int:
        if refusals:
            raise refusals.pop()
        paid.append(1)
        return len(paid)

    flow = app.workflow(name="flow")(lambda: pay.once("payment"))
    with pytest.raises(NotApplied):
        flow.run("id")
    app.get("id").rewind(1)
    assert (pay.once("payment"), flow.run("id"), paid) == (1, 1, [1])


@pytest.mark.parametrize("is_undone", [False, True])
@pytest.mark.parametrize("way", ["result", "run"])
def test_a_rewind_to_between_two_awaits_of_one_child(app, way, is_undone):
    replies = ["bad", "good"]

    @app.workflow(name="child")
    async def child():
        return await surefoot.aio.wait("go")

    @app.step(name="think")
    async def think():
        return replies.pop(0)

    @app.workflow(name="flow")
    async def flow():
        started = await child.start("child")
        result = started.aio.result if way == "result" else lambda: child.run("child")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(result(), 0.05)
        if (reply := await think()) == "bad":
            await started.aio.signal("go", "done")
        value = await result()
        assert reply == "good"
        return value

    handle = asyncio.run(flow.start("id"))
    with app.worker():
        eventually(lambda: handle.status() == "failed")
        if is_undone:
            app.get("child").undo().result(PATIENCE)
        handle.rewind(3)
        with pytest.raises(Conflict, match="was undone") if is_undone else contextlib.nullcontext():
            assert handle.result(PATIENCE) == "done"
    assert replies == []
