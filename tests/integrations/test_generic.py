"""The guard for plain tool functions. Strands and smolagents run it in test_framework_examples.py."""

import asyncio
import dataclasses
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

import surefoot
from surefoot.integrations.generic import guard
from tests.support.chats import Jobs
from tests.support.programs import PATIENCE, eventually


@pytest.fixture
def jobs():
    return Jobs()


@pytest.fixture
def start(app, jobs):
    """Gives the tool as a process that has just started would have it."""
    return lambda **options: guard(jobs.tool, app=app, **{"conversation": "chat", **options})


def test_repeats_are_sent_and_a_restarted_agent_meets_the_same_results_in_order(start, jobs):
    for tool in (start(), start()):
        assert [tool("a"), tool("b"), tool(name="a", size=1.0)] == ["job-1", "job-2", "job-3"]
    assert (tool("a"), jobs.made) == ("job-4", ["a", "b", "a", "a"])


def test_an_unknown_call_holds_the_tool_in_its_conversation_whatever_the_arguments(start, app, jobs):
    tool, jobs.faults = start(), [TimeoutError()]
    assert all(text.startswith("Do not retry") for text in (tool("a"), tool("a"), tool("b"), start()("c")))
    assert (start(conversation="other")("d"), jobs.made) == ("job-2", ["a", "d"])
    app.runs(status="unknown")[0].resolve("applied", result="job-77")
    assert [tool("a"), tool("b")] == ["job-77", "job-3"]


@pytest.mark.parametrize("outcome", ["not_applied", "fail"])
def test_a_call_that_a_person_settles_as_not_done_frees_the_tool(start, app, jobs, outcome):
    tool, jobs.refusals = start(), [TimeoutError()]
    tool("a")
    app.runs(status="unknown")[0].resolve(outcome)
    assert tool("b") == "job-1"


def test_a_rewording_hears_once_of_the_calls_that_were_applied_before_a_restart(start, jobs):
    first = start()
    first("a"), first("b")
    tool = start()
    told = tool("a, reworded")
    assert '{"name": "a", "size": 1}, its result was "job-1"' in told and "job-2" in told
    assert (tool("c"), jobs.made) == ("job-3", ["a", "b", "c"])


def test_a_call_waits_for_one_in_flight_and_is_refused_if_that_stalls(app):
    def export(label: str) -> str:
        sent.append(label)
        assert label != "silent" or release.wait(PATIENCE)
        return label

    sent, release = [], threading.Event()
    tool = guard(export, conversation="chat", app=app, deadline=0.2)
    with ThreadPoolExecutor() as pool:
        silent = pool.submit(tool, "silent")
        eventually(lambda: sent)
        assert "is stalled" in tool("reworded")
        release.set()
        assert silent.result() == "silent"
        assert tool("next") == "next"
        unhurried = guard(export, conversation="chat", app=app, name="unhurried")  # a busy machine cannot stall it
        assert list(pool.map(unhurried, "abc")) == list("abc")


def test_a_step_that_is_tried_again_does_not_repeat_its_agents_call(start, app, jobs):
    @app.step(retries=1, backoff=0)
    def agent() -> str:
        result = tool("a")
        assert surefoot.current().attempt == 2
        return result

    tool = start()
    assert (app.workflow(name="support")(lambda: agent()).run("ticket"), jobs.made) == ("job-1", ["a"])
    with pytest.raises(surefoot.Invalid, match="Run the agent in a step"):
        app.workflow(name="bare", raises=surefoot.Invalid)(lambda: tool("a")).run("other")


class TestOnOneStore:
    @pytest.fixture
    def store(self, sqlite_store):
        return sqlite_store

    def test_an_async_tool_keeps_its_signature_its_value_and_the_current_conversation(self, app):
        @dataclasses.dataclass
        class Receipt:
            key: str

        @guard(conversation=(ticket := ContextVar("ticket")).get, app=app, ignore=["context"])
        async def pay(cents: int, context: object, **notes: object) -> Receipt:
            """Pay."""
            return Receipt(surefoot.current().key)

        ticket.set("ticket-42")
        assert isinstance(asyncio.run(pay(5, threading.Lock(), tags={"b", "a"})), Receipt)
        assert inspect.iscoroutinefunction(pay) and "cents" in inspect.signature(pay).parameters
        assert app.runs(prefix="ticket-42/pay/")[0].describe()["arguments"] == {"cents": 5, "tags": ["a", "b"]}

    def test_a_call_that_did_nothing_raises_and_may_be_made_again(self, start, jobs):
        tool, jobs.refusals = start(not_applied=KeyError), [KeyError("quota")]
        with pytest.raises(KeyError):
            tool("a")
        assert tool("a") == "job-1"

    def test_a_declined_call_is_not_retried_and_the_next_has_a_new_key(self, app):
        def pay() -> None:
            keys.append(surefoot.current().key)
            raise KeyError("no funds")

        keys, tool = [], guard(pay, conversation="chat", app=app, declined=KeyError, retries=2)
        for _ in range(2):
            with pytest.raises(KeyError):
                tool()
        assert len(keys) == len(set(keys)) == 2

    def test_on_hold_raise_is_for_agents_that_write_code(self, start, jobs):
        tool, jobs.faults = start(on_hold="raise"), [TimeoutError()]
        for name in "ab":
            with pytest.raises(surefoot.OutcomeUnknown, match="Do not retry"):
                tool(name)

    def test_a_key_spans_conversations(self, start, jobs):
        tools = [start(conversation=name, key=lambda name: f"job:{name}") for name in ("one", "two", "one")]
        assert [tool(name) for tool, name in zip(tools, "aab", strict=True)] == ["job-1", "job-1", "job-2"]

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"conversation": ""}, "non-empty string"),
            ({"conversation": lambda: None}, "non-empty string"),
            ({"ignore": ["context"]}, "no parameter 'context'"),
            ({"on_hold": "stop"}, "'tell' or 'raise'"),
            ({"dedupe": 5}, "no option 'dedupe'"),
            ({}, r"argument 'name' cannot be stored.*ignore=\['name'\]"),
        ],
    )
    def test_a_mistake_is_refused_unsent(self, start, jobs, options, message):
        with pytest.raises(surefoot.Invalid, match=message):
            start(**options)(object())
        assert jobs.made == []

    def test_only_a_plain_function_is_taken(self, app, jobs):
        for wrong in (jobs, lambda: (yield), app.effect(jobs.tool)):
            with pytest.raises(surefoot.Invalid, match=r"takes a function|an effect already"):
                guard(wrong, conversation="chat", app=app)


@pytest.mark.parametrize("has_parked", [True, False])
def test_a_call_that_waited_for_its_limit_is_held_by_one_that_became_unknown_meanwhile(app, has_parked):
    one, sent, is_lost = app.limit("one", concurrency=1), [], threading.Event()
    occupy = app.effect(name="occupy", limit=one)(lambda: is_lost.wait(PATIENCE))

    def slow_lookup() -> None:
        eventually(lambda: has_parked or len(sent) > 1 or app.runs(status="failed"))

    @guard(app=app, conversation="chat", limit=one, lookup=slow_lookup)
    def send(text: str) -> None:
        sent.append(text)
        raise TimeoutError

    with ThreadPoolExecutor() as pool:
        pool.submit(occupy.once, "occupy")
        eventually(lambda: app.runs(status="running"))
        answers = [pool.submit(send, text) for text in ("Sorry.", "We are sorry.")]
        eventually(lambda: len(app.runs(status="waiting")) == 2)
        is_lost.set()
    assert len(sent) == 1
    assert all(each.result().startswith("Do not retry") for each in answers)


@pytest.mark.parametrize("wording", ["nightly", "every night"])
def test_after_a_rewind_the_same_call_gets_its_result_and_a_reworded_one_waits(start, app, jobs, wording):
    tool, names = start(), ["nightly", wording]
    agent = app.step(name="agent")(lambda: [tool(names.pop(0)), len(names)])
    flow = app.workflow(name="flow")(lambda: {0: "done"}[agent()[1]])
    with app.worker():
        run = flow.start("id")
        eventually(lambda: run.status() == "failed")
        run.rewind(1)
        if wording != "nightly":
            [asked] = eventually(run.pending)
            assert (asked.details["new"]["arguments"]["name"], jobs.made) == (wording, ["nightly"])
            run.signal(asked.id, True)
        assert (run.result(PATIENCE), jobs.made) == ("done", list(dict.fromkeys(["nightly", wording])))


@pytest.mark.parametrize("hold_tool", [False, True])
def test_a_call_is_the_same_after_its_tool_has_gained_a_parameter_with_a_default(start, app, jobs, hold_tool):
    def create_job(name: str, size: float = 1, tags: tuple[str, ...] = ()) -> str:
        return jobs.tool(name)

    jobs.faults = [TimeoutError()]
    start(hold_tool=hold_tool)("a")
    deployed = guard(create_job, app=app, conversation="chat", hold_tool=hold_tool)
    assert deployed("a").startswith("Do not retry")
    app.runs(status="unknown")[0].resolve("applied", result="job-77")
    assert (deployed("a"), jobs.made) == ("job-77", ["a"])
