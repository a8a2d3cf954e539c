"""What holds in each framework alike."""

import asyncio
import contextlib
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import surefoot
from tests.support import chats
from tests.support.chats import JOB, Held, Jobs
from tests.support.programs import PATIENCE, eventually

KINDS = [
    "PydanticChat",
    "DurablePydanticChat",
    "LangGraphChat",
    "ToolNodeChat",
    "AdkChat",
    "OpenAIChat",
    "DurableOpenAIChat",
]
REWORDED = ("create_job", {"name": "every night"})


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture(params=KINDS)
def kind(request):
    return getattr(chats, request.param)


@pytest.fixture
def jobs():
    return Jobs()


@pytest.fixture
def chat(kind, app, jobs):
    return kind(app, [jobs.tool])


def held(chat, *script):
    with pytest.raises(Held) as stopped:
        chat.turn(*script)
    return chat.app.get(stopped.value.run_id)


def test_a_call_is_an_effect_with_the_tools_name_and_arguments(chat, app, jobs):
    assert chat.turn([JOB]) == "done"
    [run] = [each for each in (run.describe() for run in app.runs()) if each["workflow"] == "create_job"]
    assert (run["arguments"], run["result"]) == ({"name": "nightly", "size": 1}, "job-1")
    assert (chat.told, jobs.made) == (["job-1"], ["nightly"])


@pytest.mark.parametrize("kind", [chats.DurablePydanticChat, chats.DurableOpenAIChat])
def test_model_requests_can_be_matched_by_name(kind, app, jobs):
    assert kind(app, [jobs.tool], model_options={"match": "name"}).turn([JOB]) == "done"
    [name] = [name for name, each in app._registry.items() if each.policy.by_name]
    assert "model" in name


@pytest.mark.parametrize("same_id", [False, True])
def test_deliberate_repeats_go_through(chat, jobs, same_id):
    if same_id and not isinstance(chat, chats.OpenAIChat):  # which itself drops a call whose id it has met
        chat.call_id = lambda: "call_0"
    chat.turn([JOB], [JOB])
    chat.turn([JOB])
    assert chat.told == ["job-1", "job-2", "job-3"]


def test_two_identical_calls_in_one_reply_both_go_through(chat):
    chat.turn([JOB, JOB])
    assert sorted(chat.told) == ["job-1", "job-2"]


def test_a_repeat_goes_through_after_the_history_was_dropped(chat):
    chat.turn([JOB])
    chat.forget()
    chat.turn([JOB])
    assert chat.told == ["job-2"]


def test_asking_again_under_a_new_id_is_held_however_it_is_spelled(chat, jobs):
    jobs.faults = [TimeoutError("no reply")]
    run = held(chat, [JOB])
    assert chat.requests == 1
    assert held(chat, [JOB]) == run == held(chat, [("create_job", {"size": 1.0, "name": "nightly"})])
    assert jobs.made == ["nightly"]
    assert all(text == "cut off" or "Do not retry" in text for text in chat.told)


def test_the_second_of_two_identical_calls_in_one_reply_is_held_too(chat, jobs):
    jobs.faults = [TimeoutError()]
    held(chat, [JOB, JOB])
    assert jobs.made == ["nightly"]


def test_other_arguments_and_other_conversations_are_not_held(chat, jobs):
    jobs.faults = [TimeoutError()]
    held(chat, [JOB])
    chat.turn([("create_job", {"name": "weekly"})])
    chat.turn([JOB], conversation="other")
    assert jobs.made == ["nightly", "weekly", "nightly"]


@pytest.mark.parametrize(("given", "told"), [({"result": "job-77"}, "job-77"), ({}, "The call was applied.")])
def test_once_resolved_as_applied_the_model_gets_the_result_and_nothing_is_sent(chat, jobs, given, told):
    jobs.faults = [TimeoutError()]
    held(chat, [JOB]).resolve("applied", **given)
    # ADK's history is mended before the turn, so its model has no cause to ask again.
    chat.turn(*([] if isinstance(chat, chats.AdkChat) else [[JOB]]))
    assert told in chat.told[-1]
    assert jobs.made == ["nightly"]
    chat.turn([JOB])
    assert chat.told[-1] == "job-2"


def test_once_resolved_as_not_applied_it_is_sent_once(chat, jobs):
    jobs.refusals = [TimeoutError()]
    run = held(chat, [JOB])
    run.resolve("not_applied")
    chat.turn([JOB])
    assert (jobs.made, run.result()) == (["nightly"], "job-1")
    assert chat.told[-1].endswith("job-1")


def test_a_held_tool_refuses_other_arguments_and_then_says_what_was_applied(kind, app, jobs):
    chat = kind(app, [jobs.tool], options={"create_job": {"hold_tool": True}})
    jobs.faults = [TimeoutError()]
    run = held(chat, [JOB])
    chat.turn([REWORDED])
    assert "Do not retry" in chat.told[-1] and run.id in chat.told[-1]
    chat.turn([("create_job", {"name": "elsewhere"})], conversation="other")
    run.resolve("applied", result="job-77")
    chat.forget()
    chat.turn([REWORDED], [REWORDED], [JOB, ("create_job", {"name": "weekly"})])
    assert "already been applied" in chat.told[0] and "job-77" in chat.told[0]
    assert jobs.made[:3] == ["nightly", "elsewhere", "every night"]
    assert "weekly" in jobs.made


def test_a_call_that_certainly_did_nothing_is_told_as_a_failure_and_may_be_asked_again(kind, app, jobs):
    chat = kind(app, [jobs.tool], options={"*": {"not_applied": ConnectionRefusedError}})
    jobs.refusals = [surefoot.NotApplied("quota"), ConnectionRefusedError("down")]
    chat.turn([JOB], [JOB], [JOB])
    assert ["quota" in chat.told[0], "down" in chat.told[1], chat.told[2]] == [True, True, "job-1"]


def test_arguments_that_do_not_fit_are_the_models_to_mend(chat, jobs):
    chat.turn([("create_job", {"size": 2})], [JOB])
    assert "name" in chat.told[0] or "Invalid JSON input" in chat.told[0]
    assert chat.told[1:] == ["job-1"]


def test_with_hold_errors_an_error_that_the_tool_reports_is_unknown(kind, app):
    def pay():
        """Report an error as the framework asks."""
        if kind is chats.AdkChat:
            return {"error": "busy"}
        if issubclass(kind, chats.PydanticChat):
            from pydantic_ai import ModelRetry as Reported
        else:
            from langchain_core.tools import ToolException as Reported
        raise Reported("busy")

    assert held(kind(app, [pay], options={"*": {"hold_errors": True}}), [("pay", {})]).status() == "unknown"


@pytest.mark.parametrize("kind", [chats.DurablePydanticChat, chats.DurableOpenAIChat])
def test_each_recorded_model_request_reports_its_tokens(chat):
    with mock.patch("surefoot.spend", wraps=surefoot.spend) as spend:
        chat.turn([JOB])
    assert spend.call_count == chat.requests == 2
    assert all(call.kwargs.keys() == {"tokens", "input_tokens", "output_tokens"} for call in spend.call_args_list)


def test_a_tool_waits_for_its_limit_under_the_key_of_its_arguments(kind, app, jobs):
    limit = app.limit("jobs", max_unknown=1).by(lambda name: name)
    chat, other = (kind(app, [jobs.tool], options={"create_job": {"limit": limit}}) for _ in range(2))
    jobs.faults = [TimeoutError()]
    unknown = held(chat, [JOB])
    chat.turn([("create_job", {"name": "weekly"})], conversation="second")
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(other.turn, [JOB], conversation="third")
        eventually(lambda: turn.done() or app.runs(status="waiting", workflow="create_job"))
        made = list(jobs.made)
        unknown.resolve("applied")
        assert (made, turn.result(), jobs.made) == (["nightly", "weekly"], "done", ["nightly", "weekly", "nightly"])


@pytest.mark.parametrize("kind", [chats.DurablePydanticChat, chats.DurableOpenAIChat])
def test_model_requests_wait_for_their_limit(kind, app, jobs):
    chat = kind(app, [jobs.tool], model_options={"limit": app.limit("model", rate=1, per=3600)})
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(chat.turn, [JOB])
        [run] = eventually(lambda: app.runs(status="waiting"))
        seen = run.describe()["reason"], chat.requests
        run.cancel()
        assert (seen, type(turn.exception())) == (("for the limit 'model'", 1), surefoot.Cancelled)


def test_a_read_only_tool_is_no_effect(kind, app, jobs):
    chat = kind(app, [jobs.tool], read_only=["create_job"])
    chat.turn([JOB], [JOB])
    assert chat.told == ["job-1", "job-2"]
    assert not [run for run in app.runs() if run.describe()["once"]]


def test_a_business_key_allows_one_call_in_all_conversations(kind, app, jobs):
    chat = kind(app, [jobs.tool], options={"create_job": {"key": lambda name: f"job:{name}"}})
    chat.turn([JOB], [JOB])
    chat.turn([JOB], [("create_job", {"name": "nightly", "size": 5})], conversation="other")
    assert (jobs.made, app.get("job:nightly").result()) == (["nightly"], "job-1")
    assert chat.told[0] == "job-1"
    assert "Conflict" in chat.told[1]


def test_other_arguments_under_an_unknown_business_key_are_held(kind, app, jobs):
    chat = kind(app, [jobs.tool], options={"create_job": {"key": lambda name: f"job:{name}"}})
    jobs.faults = [TimeoutError()]
    assert held(chat, [JOB]) == held(chat, [("create_job", {"name": "nightly", "size": 5})])


def test_a_lookup_settles_a_lost_reply(kind, app, jobs):
    chat = kind(app, [jobs.tool], options={"create_job": {"lookup": lambda name: f"found {name}"}})
    jobs.faults = [TimeoutError()]
    chat.turn([JOB])
    assert (chat.told, jobs.made) == (["found nightly"], ["nightly"])


def test_a_provider_that_honours_keys_is_sent_the_same_key_again(kind, app):
    keys = []

    def pay() -> str:
        """Pay."""
        keys.append(surefoot.current().key)
        if len(keys) == 1:
            raise TimeoutError
        return "paid"

    chat = kind(app, [pay], options={"pay": {"dedupe_window": 3600, "backoff": 0}})
    chat.turn([("pay", {})])
    assert (chat.told, len(keys), len(set(keys))) == (["paid"], 2, 1)


def test_a_tool_that_is_an_effect_already_keeps_its_own_guard(kind, app, jobs):
    chat = kind(app, [app.effect(name="create_job", id=lambda name: f"own:{name}")(jobs.tool)])
    jobs.faults = [TimeoutError()]
    run = held(chat, [JOB])
    assert [each for each in app.runs() if each.describe()["once"]] == [run] == [app.get("own:nightly")]
    run.resolve("applied", result="job-77")
    chat.turn([JOB])
    assert (chat.told[-1], jobs.made) == ("job-77", ["nightly"])


def test_a_silent_tool_shows_as_stalled_with_its_last_progress(kind, app):
    release = threading.Event()

    async def export() -> str:
        """Export."""
        return await asyncio.to_thread(blocking)

    def blocking() -> str:
        """Export."""
        surefoot.progress("page 1")
        assert release.wait(PATIENCE)
        return "exported"

    tool = blocking if kind is chats.ToolNodeChat else export
    chat = kind(app, [tool], options={"*": {"deadline": 0.05}})
    turn = threading.Thread(target=chat.turn, args=([(tool.__name__, {})],))
    turn.start()
    try:
        [run] = eventually(
            lambda: app.runs(status="stalled", prefix="chat/") + app.runs(status="stalled", prefix="shop/")
        )
        eventually(lambda: run.describe()["calls"][0].get("progress", {}).get("message") == "page 1")
    finally:
        release.set()
        turn.join()
    assert chat.told == ["exported"]


def test_a_result_that_looks_like_the_stored_form_stays_as_it_is(kind, app):
    def odd() -> dict:
        """Return a look-alike."""
        return {"surefoot": "error", "content": "x"}

    chat = kind(app, [odd], options={"odd": {"key": lambda: "odd"}})
    chat.turn([("odd", {})], [("odd", {})])
    assert [text.replace("'", '"') for text in chat.told] == ['{"surefoot": "error", "content": "x"}'] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read_only": [len]}, "names of tools"),
        ({"read_only": True}, "names of tools"),
        ({"options": {"refund": {"dedupe": 5}}}, "no option 'dedupe'.*dedupe_window"),
        ({"options": {"refund": {"deadline": -1}}}, "deadline must be"),
        ({"options": {"refund": {"key": "order"}}}, "must be a function"),
        ({"options": {"refund": {"hold_tool": "yes"}}}, "True or False"),
        ({"options": {"refund": {"heal": True}}}, "no worker has the tool"),
        ({"options": {"refund": {"isolate": True}}}, "no subprocess has"),
        ({"options": {"refund": {"limit": "bank"}}}, "what app.limit"),
        ({"read_only": ["look"], "options": {"look": {"limit": surefoot.App().limit("a", rate=1)}}}, "is read-only"),
        ({"options": {"dedupe_window": 5}}, "maps a tool's name"),
    ],
)
def test_a_wrong_option_is_refused_when_the_agent_is_built(kind, app, options, message):
    with pytest.raises(surefoot.Invalid, match=message):
        kind(app, [], **options)


@pytest.mark.parametrize("again", [JOB, REWORDED])
@pytest.mark.parametrize(
    ("kind", "conversation"),
    [(chats.PydanticChat, "chat"), (chats.PydanticChat, None), (chats.OpenAIChat, "chat"), (chats.OpenAIChat, None)],
)
def test_after_a_rewind_the_same_call_gets_its_result_and_a_reworded_one_waits(kind, conversation, app, jobs, again):
    chat, verdicts = kind(app, [jobs.tool]), ["bad", "good"]
    judge = app.step(name="judge")(lambda: verdicts.pop(0))

    @app.workflow
    async def turn():
        chat.forget()
        return {"good": await chat.send(conversation)}[await judge.aio()]

    chat.script = [[JOB], [], [again]]
    with app.worker():
        run = asyncio.run(turn.start("id"))
        eventually(lambda: run.status() == "failed")
        run.rewind(1)
        if again is REWORDED:
            [asked] = eventually(run.pending)
            assert (asked.details["new"]["arguments"]["name"], jobs.made) == ("every night", ["nightly"])
            run.signal(asked.id, False)
        assert (run.result(PATIENCE), jobs.made) == ("done", ["nightly"])
    assert ("job-1" if again is JOB else "refused it after a rewind") in chat.told[-1]


def with_more_defaults(jobs):
    def create_job(name: str, size: float = 1, region: str = "eu", note: str | None = None) -> str:
        """Create a job."""
        return jobs.tool(name, size)

    return create_job


def test_a_deploy_that_adds_parameters_with_defaults_does_not_get_round_an_unknown_call(kind, chat, app, jobs):
    jobs.faults = [TimeoutError()]
    parked = held(chat, [JOB])
    deployed = kind(app, [with_more_defaults(jobs)])
    assert held(deployed, [JOB]).id == parked.id
    parked.resolve("applied", result="job-77")
    deployed.forget()  # or the history could tell the model, whose next call would then be deliberate
    deployed.turn([JOB])
    assert deployed.told[-1].endswith("job-77") and jobs.made == ["nightly"]
    deployed.turn([("create_job", {"name": "nightly", "region": "us"})], [JOB])
    assert jobs.made == ["nightly"] * 3


def ask_pydantic(chat, seller, earlier=None, name=None):
    return chat.agent.run("pay", deps=seller, message_history=earlier and earlier.all_messages(), conversation_id=name)


def ask_openai(chat, seller, earlier=None, name=None):
    items = [*(earlier.to_input_list() if earlier else ()), {"role": "user", "content": "pay"}]
    return chat.runner.run(chat.agent, items, context=seller, run_config={"group_id": name})


@pytest.mark.parametrize(("kind", "ask"), [(chats.PydanticChat, ask_pydantic), (chats.OpenAIChat, ask_openai)])
@pytest.mark.parametrize("how", ["in a workflow", "in a step", "named", "one history"])
def test_agents_that_take_turns_each_send_their_call_or_are_told_why_not(chat, app, jobs, ask, how):
    async def both() -> None:
        first = await ask(chat, "ann", name="ann" if how == "named" else None)
        await ask(chat, "bob", first if how == "one history" else None, "bob" if how == "named" else None)

    chat.script, body = [[JOB], []] * 2, both if how == "in a workflow" else app.step(both)

    @app.workflow
    async def payouts() -> None:
        await body()

    is_refused = how == "in a step"
    with pytest.raises(surefoot.Invalid, match="Give each its own") if is_refused else contextlib.nullcontext():
        asyncio.run(payouts.run("batch"))
    assert len(jobs.made) == (1 if is_refused else 2)


@pytest.mark.parametrize("kind", [chats.PydanticChat, chats.LangGraphChat, chats.AdkChat, chats.OpenAIChat])
@pytest.mark.parametrize("times", [1, 3])
def test_a_step_that_starts_its_agent_afresh_gets_each_result_of_its_last_attempt(kind, app, jobs, times):
    @app.step(retries=1, backoff=0)
    async def ask() -> list[str]:
        chat = kind(app, [jobs.tool])
        if kind is chats.AdkChat:
            from google.adk.sessions import InMemorySessionService

            chat.build(InMemorySessionService())
        await chat.aturn(*[[JOB]] * (times + surefoot.current().attempt - 1))
        assert surefoot.current().attempt == 2
        return [text.rpartition(" ")[2] for text in chat.told]

    @app.workflow
    async def support() -> list[str]:
        return await ask()

    assert asyncio.run(support.run("ticket")) == [f"job-{each + 1}" for each in range(times + 1)]
    assert len(jobs.made) == times + 1


@pytest.mark.parametrize("kind", [chats.PydanticChat, chats.DurablePydanticChat, chats.OpenAIChat])
def test_a_turn_that_is_sent_again_gets_each_applied_result_in_order(chat, jobs):
    jobs.refusals = [surefoot.NotApplied("busy")]
    with pytest.raises(TypeError):
        chat.turn([JOB], [JOB], [JOB], [None])  # the model's fourth reply fails
    chat.turn([JOB], [JOB])
    assert (chat.told, len(jobs.made)) == (["job-1", "job-2"], 2)
    chat.forget()
    chat.turn([JOB])
    assert chat.told == ["job-3"]


@pytest.mark.parametrize("is_spelled_first", [False, True])
def test_defaults_of_any_kind_make_no_difference_if_spelled_out(kind, app, jobs, is_spelled_first):
    def create_job(name: str, note: str | None = None, tags: list[str] = []) -> str:  # noqa: B006
        """Create a job."""
        return jobs.tool(name)

    calls = [JOB, ("create_job", {"name": "nightly", "note": None, "tags": []})][:: -1 if is_spelled_first else 1]
    chat, jobs.faults = kind(app, [create_job]), [TimeoutError()]
    assert held(chat, calls[:1]).id == held(chat, calls[1:]).id


@pytest.mark.parametrize(("kind", "ask"), [(chats.PydanticChat, ask_pydantic), (chats.OpenAIChat, ask_openai)])
def test_neither_a_reused_context_nor_a_steps_retry_hides_that_two_agents_made_one_call(chat, app, jobs, ask):
    context, waiting, chat.script = types.SimpleNamespace(), ["ann", "bob"], [[JOB], [], [JOB], [JOB]]

    @app.step(retries=1, backoff=0)
    async def pay_all() -> None:
        while waiting:
            context.seller = waiting[0]
            await ask(chat, context)
            del waiting[0]

    @app.workflow
    async def payouts() -> None:
        await pay_all()

    with pytest.raises(surefoot.Invalid, match="Give each its own"):
        asyncio.run(payouts.run("batch"))
    assert (waiting, chat.script, len(jobs.made)) == (["bob"], [], 1)


def test_a_keyed_call_gets_its_result_after_a_deploy_has_added_defaults(app, jobs):
    options = {"create_job": {"key": lambda name: f"job:{name}"}}
    for tool in (jobs.tool, with_more_defaults(jobs)):
        chat = chats.LangGraphChat(app, [tool], options=options)
        chat.turn([JOB])
        assert chat.told[-1].endswith("job-1") and jobs.made == ["nightly"]


def test_adk_finds_the_first_releases_call_however_many_defaults_that_left_out(app, jobs):
    def create_job(
        name: str, size: float = 1, a=None, b=None, c=None, d=None, e=None, f=None, g=None, h=None, i=None, j=None
    ) -> str:
        return jobs.tool(name)

    jobs.faults = [TimeoutError()]
    parked = held(chats.AdkChat(app, [jobs.tool]), [JOB])  # with the arguments that it stored for the longer one
    assert held(chats.AdkChat(app, [create_job]), [JOB]).id == parked.id


@pytest.mark.parametrize("options", [{}, {"key": lambda name: f"job:{name}"}], ids=["plain", "keyed"])
def test_adk_tells_a_new_turn_what_came_of_a_toolsets_call_that_left_a_default_out(app, jobs, options):
    from google.adk.tools import FunctionTool
    from google.adk.tools.base_toolset import BaseToolset

    class Toolset(BaseToolset):
        async def get_tools(self, readonly_context=None):
            return [FunctionTool(jobs.tool)]

    chat, jobs.faults = chats.AdkChat(app, [Toolset()], options={"create_job": options}), [TimeoutError()]
    held(chat, [JOB]).resolve("applied", result="job-77")
    chat.turn()
    assert (chat.told, jobs.made) == (["job-77"], ["nightly"])
