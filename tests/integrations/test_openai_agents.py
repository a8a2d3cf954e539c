"""What is particular to the OpenAI Agents SDK. It is imported only by the tests that run."""

import asyncio
import contextlib
import dataclasses
import json
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

import surefoot
from surefoot.integrations.http import transient
from tests.support.chats import JOB, DurableOpenAIChat, Held, Jobs, OpenAIChat
from tests.support.programs import PATIENCE, eventually, is_suspended

either_way = pytest.mark.parametrize("kind", [OpenAIChat, DurableOpenAIChat])
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def sdk():
    import agents

    return agents


@pytest.fixture
def jobs():
    return Jobs()


def run(chat, *script, id="ticket", **options):
    chat.script = list(script) or chat.script
    return asyncio.run(chat.runner.durable_run(chat.agent, id, "go", **options))


def resumed(chat, jobs, *script, **options):
    """The result of a run that loses the reply to its first job, is resolved, and so is replayed."""
    jobs.faults = [TimeoutError()]
    with pytest.raises(surefoot.OutcomeUnknown) as unknown:
        run(chat, *script, **options)
    chat.app.get(unknown.value.run_id).resolve("applied", result="job-77")
    return run(chat, **options)


def named(chat, name):
    chat.agent.name = name
    return chat


@streamed_or_not
def test_a_parked_run_goes_on_and_repeats_no_request_and_no_read(app, jobs, stream):
    @dataclasses.dataclass
    class Page:
        title: str

    async def fetch(url: str) -> Page:
        fetched.append(url)
        return Page(url)

    fetched, chat = [], OpenAIChat(app, [jobs.tool, fetch], read_only=["fetch"], stream=stream)
    assert resumed(chat, jobs, [("fetch", {"url": "a"})], [JOB]).final_output == "done"
    assert (chat.told, chat.requests, fetched, jobs.made) == ([str(Page("a")), "job-77"], 3, ["a"], ["nightly"])
    assert [each.data for each in app.get("ticket").watch() if each.data == "done"] == ["done"] * stream


def test_handoffs_in_a_cycle_keep_the_programs_own_agents(app, jobs, sdk):
    front, billing = named(OpenAIChat(app, []), "front"), named(OpenAIChat(app, [jobs.tool]), "billing")
    front.agent.handoffs, billing.agent.handoffs = [sdk.handoff(billing.agent)], [front.agent]
    billing.script = [[JOB], [("transfer_to_front", {})]]
    result = resumed(front, jobs, [("transfer_to_billing", {})])
    assert (result.last_agent is front.agent, front.requests, billing.requests, jobs.made) == (True, 2, 2, ["nightly"])
    again = run(front)
    assert again.last_agent is front.agent and again.to_input_list() == result.to_input_list()


@streamed_or_not
def test_an_agent_tool_and_a_guardrails_agent_are_recorded_and_guarded_too(app, jobs, sdk, stream):
    @sdk.input_guardrail
    async def screen(context, agent, input):
        return sdk.GuardrailFunctionOutput((await sdk.Runner.run(judge.agent, input)).final_output, False)

    helper, judge = named(OpenAIChat(app, [jobs.tool]), "helper"), named(OpenAIChat(app, []), "judge")
    chat, helper.script = OpenAIChat(app, [helper.agent.as_tool("helper", "Helps.")], stream=stream), [[JOB]]
    chat.agent.input_guardrails = [screen]
    result = resumed(chat, jobs, [("helper", {"input": "make it"})])
    assert (helper.told, chat.told, jobs.made) == (["job-77"], ["done"], ["nightly"])
    assert (chat.requests, helper.requests, judge.requests, result.context_wrapper.usage.requests) == (2, 2, 1, 4)


def test_an_agent_tool_cannot_tell_its_caller_that_an_unknown_call_failed(app, jobs):
    helper = OpenAIChat(app, [jobs.tool])
    chat, helper.script, jobs.faults = OpenAIChat(app, [helper.agent.as_tool("helper", "")]), [[JOB]], [TimeoutError()]
    with pytest.raises(Held):
        chat.turn([("helper", {"input": "make it"})])
    assert chat.requests == 1


def test_a_session_gets_each_item_once_and_a_replay_reads_what_the_run_read(app, jobs, sdk, tmp_path):
    chat, session = OpenAIChat(app, [jobs.tool]), sdk.SQLiteSession("customer-7", tmp_path / "sessions.db")
    run(chat, id="first", session=session)
    resumed(chat, jobs, [JOB], session=session)
    items = asyncio.run(session.get_items())
    kinds = [item.get("role") or item["type"] for item in items]
    assert kinds == ["user", "assistant", "user", "function_call", "function_call_output", "assistant"]
    assert len(app.runs(prefix="customer-7/create_job/")) == 1


@pytest.mark.usefixtures("large_imports")
def test_a_kill_between_a_sessions_write_and_its_record_adds_nothing_twice(programs):
    program = programs.write("""
        from agents import Agent, SQLiteSession
        from agents.testing import ScriptedModel, assistant_message
        from surefoot.integrations.openai_agents import SurefootRunner

        class Session(SQLiteSession):
            async def add_items(self, items):
                await super().add_items(items)
                if sys.argv[1:] and items and items[-1]["role"] == "assistant":
                    die()

        session = Session("s", "sessions.db")
        agent = Agent("a", model=ScriptedModel([[assistant_message(str(sys.argv[1:]))]]))
        print(asyncio.run(SurefootRunner().durable_run(agent, "ticket", "go", session=session)).final_output)
        print(len(asyncio.run(session.get_items())))
    """)
    assert programs.run(program, "first").returncode == -9
    assert programs.run(program).stdout.split() == ["['first']", "2"]


class Verdict(BaseModel):
    cents: int


def test_a_finished_run_gives_its_result_again_with_its_type_and_stores_no_context(app, sdk, store):
    from agents.testing import ScriptedModel, assistant_message

    chat = OpenAIChat(app, [])
    model = ScriptedModel([[assistant_message('{"cents": 5}')]], default_usage=sdk.Usage(requests=1, total_tokens=9))
    chat.agent = sdk.Agent("judge", model=model, output_type=Verdict)
    first, again = (run(chat, context={"token": "hush"}) for _ in range(2))
    assert again.final_output == first.final_output == Verdict(cents=5)
    assert (again.context_wrapper.usage.total_tokens, again.last_response_id) == (9, first.last_response_id)
    assert "hush" not in json.dumps(app.get("ticket").result())
    with pytest.raises(surefoot.Conflict):
        asyncio.run(chat.runner.durable_run(chat.agent, "ticket", "another input"))


@either_way
def test_the_sdks_timeout_and_failure_handler_cannot_make_a_message_of_an_unknown_call(app, sdk, kind):
    @sdk.function_tool(timeout=0.01, failure_error_function=lambda context, error: f"Sorry: {error}")
    async def pay(cents: int) -> str:
        if cents < 0:
            raise surefoot.NotApplied("negative")
        await asyncio.Event().wait()

    chat = kind(app, [pay])
    with pytest.raises(Held):
        chat.turn([("pay", {"cents": -1})], [("pay", {"cents": 5})])
    assert (chat.told, chat.requests) == (["Sorry: negative"], 2)


@either_way
def test_a_result_reaches_the_model_in_the_same_form_from_the_record(app, sdk, kind):
    def look(what: str):
        image = sdk.ToolOutputImage(image_url="data:image/png;base64,AAAA")
        return {
            "image": [image, sdk.ToolOutputText(text="it")],
            "model": Verdict(cents=5),
            "dict": {"b": (1,), "a": None},
        }[what]

    script = [[("look", {"what": what})] for what in ("image", "model", "dict")]
    plain, chat = OpenAIChat(app, [look]), kind(app, [look], options={"look": {"key": lambda what: what}})
    plain.script = list(script)
    asyncio.run(sdk.Runner.run(plain.agent, "go"))
    chat.turn(*script, *script)
    assert (chat.told, len(app.runs(status="succeeded", prefix="image"))) == (plain.told * 2, 1)


def test_a_streamed_run_outside_a_workflow_is_live_and_stops_for_an_unknown_call(app, jobs):
    async def events():
        async for event in chat.runner.run_streamed(chat.agent, "go").stream_events():
            seen.append(getattr(event, "name", None))

    seen, chat, jobs.faults = [], OpenAIChat(app, [jobs.tool]), [TimeoutError()]
    chat.script = [[JOB]]
    with pytest.raises(surefoot.OutcomeUnknown):
        asyncio.run(events())
    assert "tool_called" in seen and "tool_output" not in seen


def test_run_sync_works_in_a_def_workflow(app, jobs):
    chat, jobs.faults = OpenAIChat(app, [jobs.tool]), [TimeoutError()]
    chat.script = [[JOB]]
    support = app.workflow(name="support")(lambda: chat.runner.run_sync(chat.agent, "go").final_output)
    with pytest.raises(surefoot.OutcomeUnknown) as unknown:
        support.run("ticket")
    app.get(unknown.value.run_id).resolve("applied")
    assert (support.run("ticket"), chat.requests, jobs.made) == ("done", 2, ["nightly"])


def test_a_local_mcp_servers_tools_are_guarded_and_its_own_retries_refused(app, tmp_path):
    from agents.mcp import MCPServerStdio

    async def scene():
        command = {"command": sys.executable, "args": [str(Path(__file__).parent / "mcp/sdk_server.py"), str(tmp_path)]}
        async with MCPServerStdio(command, client_session_timeout_seconds=PATIENCE) as server:
            chat.build(mcp_servers=[server])
            chat.script = [[("create_ticket", {})], *([("create_ticket", {"title": each})] for each in ("a", "faulty"))]
            with pytest.raises(surefoot.OutcomeUnknown) as unknown:
                await chat.runner.durable_run(chat.agent, "ticket", "go")
            await (await app.aio.get(unknown.value.run_id)).aio.resolve("applied", result="T-2")
            await chat.runner.durable_run(chat.agent, "ticket", "go")
            server.max_retry_attempts = 1
            with pytest.raises(surefoot.Invalid, match="max_retry_attempts"):
                await chat.runner.run(chat.agent, "go")

    chat = OpenAIChat(app, [])
    asyncio.run(scene())
    assert ["title" in chat.told[0], "T-1" in chat.told[1], chat.told[2]] == [True, True, "T-2"]
    assert (tmp_path / "tickets").read_text().split() == ["a", "faulty"]


def test_shell_patch_and_custom_tools_are_guarded(app, sdk):
    from agents.testing import ScriptedModel, assistant_message
    from openai.types import responses

    class Editor:
        def create_file(self, operation):
            acts.append(operation.path)
            return sdk.ApplyPatchResult("completed", "created")

    def shell(request):
        acts.extend(request.data.action.commands)
        return sdk.ShellResult([sdk.ShellCommandOutput(stdout="listed")])

    def deploy(context, input):
        acts.append(input)
        raise TimeoutError

    ids = [{"id": each, "call_id": each, "status": "completed"} for each in "abc"]
    patch = {"type": "create_file", "path": "notes", "diff": "+x"}
    model = ScriptedModel([
        [responses.ResponseFunctionShellToolCall(type="shell_call", action={"commands": ["ls"]}, **ids[0])],
        [responses.ResponseApplyPatchToolCall(type="apply_patch_call", operation=patch, **ids[1])],
        [responses.ResponseCustomToolCall(type="custom_tool_call", name="deploy", input="v2", **ids[2])],
        [assistant_message("done")],
    ])  # fmt: skip
    acts, chat = [], OpenAIChat(app, [])
    tools = [sdk.ShellTool(shell), sdk.ApplyPatchTool(Editor()), sdk.CustomTool("deploy", "Deploys.", deploy)]
    chat.agent = sdk.Agent("operator", model=model, tools=tools)
    with pytest.raises(surefoot.OutcomeUnknown) as unknown:
        run(chat)
    app.get(unknown.value.run_id).resolve("applied", result="deployed")
    assert (run(chat).final_output, acts) == ("done", ["ls", "notes", "v2"])
    assert all(word in json.dumps(model.last_call.input) for word in ("listed", "created", "deployed"))


class Api:
    """OpenAI's Responses API, for the real client. `faults` are the statuses or errors of the next requests."""

    def __init__(self, sdk, *outputs):
        import httpx2
        import openai

        self.requests, self.faults, self.outputs = [], [], list(outputs)
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self.answer), trust_env=False)
        client = openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=http)
        self.model = sdk.OpenAIResponsesModel("gpt", client)

    def answer(self, request):
        import httpx2

        self.requests.append(json.loads(request.content))
        if self.faults:
            if isinstance(fault := self.faults.pop(0), Exception):
                raise fault
            return httpx2.Response(fault, json={"error": {}}, headers={"retry-after-ms": "1"})
        content = [{"type": "output_text", "text": "done", "annotations": []}]
        message = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}
        response = {"id": "r", "status": "completed", "output": self.outputs.pop(0) if self.outputs else [message]}
        if not self.requests[-1].get("stream"):
            return httpx2.Response(200, json=response)
        event = json.dumps({"type": "response.completed", "sequence_number": 1, "response": response})
        return httpx2.Response(200, text=f"data: {event}\n\n", headers={"content-type": "text/event-stream"})


@streamed_or_not
def test_a_recorded_response_goes_back_to_the_real_client_as_it_came(app, jobs, sdk, stream):
    thought = {"type": "reasoning", "id": "t", "summary": [], "encrypted_content": "x", "novel": 1, "status": "musing"}
    call = {"type": "function_call", "id": "f", "call_id": "c", "name": JOB[0], "arguments": json.dumps(JOB[1])}
    chat, api = OpenAIChat(app, [jobs.tool], stream=stream), Api(sdk, [thought, call])
    chat.agent.model = api.model
    assert resumed(chat, jobs).final_output == "done"
    assert [request["input"][1:3] for request in api.requests] == [[], [thought, call]]


def hosted(sdk, chat):
    api = Api(sdk)
    config = {"type": "mcp", "server_label": "shop", "server_url": "http://127.0.0.1/mcp", "require_approval": "never"}
    chat.agent = sdk.Agent("support", model=api.model, tools=[sdk.WebSearchTool(), sdk.HostedMCPTool(config)])
    return api


@streamed_or_not
@pytest.mark.parametrize(("outcome", "requests", "output"), [("applied", 1, "Refunded."), ("not_applied", 2, "done")])
def test_a_request_in_which_a_hosted_tool_can_act_is_never_repeated_unasked(
    app, sdk, stream, outcome, requests, output
):
    chat = OpenAIChat(app, [], stream=stream, model_options={"retries": 3}, options={"*": {"dedupe_window": 3600}})
    api = hosted(sdk, chat)
    api.faults = [500]
    for id in ("ticket", "ticket", "the same turn sent again"):
        with pytest.raises(surefoot.OutcomeUnknown):
            run(chat, id=id, run_config={"group_id": "chat"})
    assert len(api.requests) == 1
    [unknown] = app.runs(status="unknown", prefix="chat/hosted_tools/")
    unknown.resolve(outcome, **({"result": output} if outcome == "applied" else {}))
    assert (run(chat, run_config={"group_id": "chat"}).final_output, len(api.requests)) == (output, requests)
    assert run(chat, id="next turn", run_config={"group_id": "chat"}).final_output == "done"


def test_a_hosted_request_that_never_began_or_only_reads_may_be_made_again(app, sdk):
    import httpx2

    chat = OpenAIChat(app, [], model_options={"retries": 2, "backoff": 0})
    api = hosted(sdk, chat)
    api.faults = [httpx2.ConnectError("refused"), 401]
    assert (chat.turn(), len(api.requests)) == ("done", 3)
    chat = OpenAIChat(app, [], read_only=["shop"], model_options={"retries": 2, "backoff": 0})
    api = hosted(sdk, chat)
    api.faults = [500]
    assert (run(chat).final_output, len(api.requests)) == ("done", 2)


def test_a_models_error_keeps_its_type_and_a_400_is_not_tried_again_until_retry(app, sdk):
    import openai

    chat, api = OpenAIChat(app, [], model_options={"retries": 3, "retry_if": transient}), Api(sdk)
    chat.agent.model, api.faults = api.model, [400]
    for _ in range(2):
        with pytest.raises(openai.BadRequestError):
            run(chat)
    app.get("ticket").retry()
    assert (run(chat).final_output, len(api.requests)) == ("done", 2)


def test_outside_a_workflow_an_approved_state_sends_once_however_often_it_is_resumed(app, jobs, sdk):
    async def scene():
        saved = (await chat.runner.run(chat.agent, "go", run_config={"group_id": "chat"})).to_state().to_json()
        for _ in range(2):
            chat.build()
            state = await sdk.RunState.from_json(chat.agent, saved)
            state.approve(*state.get_interruptions())
            await chat.runner.run(chat.agent, state, run_config={"group_id": "chat"})

    chat = OpenAIChat(app, [sdk.function_tool(jobs.tool, needs_approval=True)])
    chat.script = [[JOB]]
    asyncio.run(scene())
    assert (chat.told, jobs.made) == (["job-1"], ["nightly"])


@streamed_or_not
def test_the_sdks_approvals_are_the_runs_and_a_worker_goes_on_after_each(app, jobs, sdk, stream):
    def asked(count):
        return eventually(lambda: len(found := handle.pending()) == count and is_suspended(handle) and found)

    guarded = sdk.function_tool(jobs.tool, needs_approval=True)
    helper = named(OpenAIChat(app, [guarded]), "helper")
    chat = OpenAIChat(app, [guarded, helper.agent.as_tool("helper", "Helps.")], stream=stream)
    chat.script = [[JOB, ("create_job", {"name": "costly"})], [("helper", {"input": "make it"})]]
    helper.script = [[("create_job", {"name": "weekly"})]]

    @app.workflow
    async def support() -> str:
        return (await chat.runner.run(chat.agent, "go", context={"user": 7})).final_output

    with app.worker():
        handle = asyncio.run(support.start("ticket"))
        for each in asked(2):
            assert (each.name, each.details["agent"], jobs.made) == ("create_job", "support", [])
            handle.signal(each.id, each.details["arguments"] == JOB[1])
        [inner] = eventually(lambda: [each for each in handle.pending() if each.details["agent"] == "helper"])
        assert jobs.made == ["nightly"]
        handle.signal(inner.id, True)
        assert handle.result(timeout=PATIENCE) == "done"
    assert (jobs.made, chat.requests, helper.requests) == (["nightly", "weekly"], 3, 2)
    assert "job-1" in chat.told and any("not approved" in each for each in chat.told)


@pytest.mark.usefixtures("large_imports")
def test_an_approval_outlasts_a_kill_and_allows_one_send(programs, provider, app):
    program = programs.write("""
        from agents import Agent, SQLiteSession, function_tool
        from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
        from surefoot.integrations.openai_agents import SurefootRunner

        @function_tool(needs_approval=True)
        def refund(cents: int) -> str:
            return post("/refunds", cents)["id"]

        def reply(request):
            post("/model", len(request.input))
            call = function_call("refund", {"cents": 1200}, call_id=str(os.getpid()))
            return [call if len(request.input) == 1 else assistant_message(request.input[-1]["output"])]

        session = SQLiteSession("s", "sessions.db")
        agent = Agent("a", model=ScriptedModel([ModelStep.respond(reply)] * 2), tools=[refund])
        print(asyncio.run(SurefootRunner().durable_run(agent, "ticket", "go", session=session)).final_output)
        print(len(asyncio.run(session.get_items())))
    """)
    first = programs.start(program)
    [pending] = eventually(lambda: [each for run in app.runs() for each in run.pending()])
    first.kill()
    first.wait()
    app.get("ticket").signal(pending.id, True)
    assert programs.run(program).stdout.split() == ["effect-2", "4"]
    assert [call.path + call.body for call in provider.effects] == ["/model1", "/refunds1200", "/model3"]


@pytest.mark.parametrize("id", [None, lambda name: f"job:{name}"])
def test_a_def_tool_that_is_an_effect_of_the_workflow_keeps_its_own_guard(app, jobs, id):
    chat = OpenAIChat(app, [app.effect(name="own", id=id)(jobs.tool)])
    assert resumed(chat, jobs, [JOB]).final_output == "done"
    assert (chat.told, jobs.made, app.runs(prefix="ticket/")) == (["job-77"], ["nightly"], [])


def test_a_recorded_run_goes_on_after_a_strict_tool_has_gained_parameters_with_defaults(app, jobs, sdk):
    def create_job(name: str, size: float = 1, region: str = "eu", note: str | None = None) -> str:
        return jobs.tool(name)

    jobs.faults = [TimeoutError()]
    with pytest.raises(surefoot.OutcomeUnknown) as unknown:
        run(OpenAIChat(app, [sdk.function_tool(jobs.tool)]), [JOB])
    app.get(unknown.value.run_id).resolve("applied", result="job-77")
    deployed = OpenAIChat(app, [sdk.function_tool(create_job)])
    assert (run(deployed).final_output, deployed.told, jobs.made) == ("done", ["job-77"], ["nightly"])

    jobs.faults = [TimeoutError()]
    for chat, more in (OpenAIChat(app, [sdk.function_tool(jobs.tool)]), {}), (deployed, {"region": "eu", "note": None}):
        with pytest.raises(Held):
            chat.turn([("create_job", {"name": "weekly", "size": 1} | more)])
    assert jobs.made == ["nightly", "weekly"]


def failing_at_its_end(chat):
    """The model's request fails where it would have said "done"."""
    reply, failures = chat.reply, [ConnectionError("the model is down")]

    def failing(asked, results):
        if not (calls := reply(asked, results)) and failures:
            raise failures.pop()
        return calls

    chat.reply = failing
    return chat


@streamed_or_not
def test_a_turn_with_an_approval_that_is_sent_again_repeats_no_call(app, jobs, sdk, stream):
    close = sdk.function_tool(jobs.tool, name_override="close", needs_approval=True)
    chat = failing_at_its_end(OpenAIChat(app, [jobs.tool, close], stream=stream))
    chat.script = [[JOB], [("close", {"name": "account"})], []] * 2

    @app.workflow
    async def support() -> str:
        with contextlib.suppress(ConnectionError):
            await chat.runner.run(chat.agent, "go")
        return (await chat.runner.run(chat.agent, "go")).final_output

    with app.worker():
        handle = asyncio.run(support.start("ticket"))
        for _ in range(2):
            handle.signal(eventually(handle.pending)[0].id, True)
        assert handle.result(timeout=PATIENCE) == "done"
    assert (jobs.made, chat.told) == (["nightly", "account"], ["job-1", "job-2"])


@pytest.mark.parametrize("place", ["workflow", "step"])
@pytest.mark.parametrize(
    ("second", "groups", "made"),
    [
        ({"input": "pay bob"}, "", None),
        ({"context": "bob"}, "", None),
        ({}, "", 1),
        ({"context": "bob"}, "aa", 1),
        ({"context": "bob"}, "ab", 2),
    ],
)
def test_another_agent_in_the_run_is_not_given_a_call_that_may_be_about_someone_else(
    app, jobs, place, second, groups, made
):
    chat = failing_at_its_end(OpenAIChat(app, [jobs.tool]))
    chat.script = [[JOB], []] * 2
    configs = [{"run_config": {"group_id": each}} for each in groups] or [{}, {}]

    async def both() -> None:
        first = {"input": "pay ann", "context": "ann"}
        with contextlib.suppress(ConnectionError):
            await chat.runner.run(chat.agent, **first, **configs[0])
        await chat.runner.run(chat.agent, **first | second, **configs[1])

    body = app.step(both) if place == "step" else both

    @app.workflow
    async def payouts() -> None:
        await body()

    with contextlib.nullcontext() if made else pytest.raises(surefoot.Invalid, match="its own run_config"):
        asyncio.run(payouts.run("batch"))
    assert len(jobs.made) == (made or 1)


def test_a_turn_with_an_approval_may_be_sent_again_in_a_step_with_a_new_and_equal_context(app, jobs, sdk):
    class Context:
        def __init__(self):
            self.seller = "ann"

    chat = failing_at_its_end(OpenAIChat(app, [sdk.function_tool(jobs.tool, needs_approval=True)]))
    chat.script = [[JOB], []] * 2

    async def turn():
        state = (await chat.runner.run(chat.agent, "go", context=Context())).to_state()
        state.approve(*state.get_interruptions())
        await chat.runner.run(chat.agent, state)

    @app.step
    async def ask() -> None:
        with contextlib.suppress(ConnectionError):
            await turn()
        await turn()

    @app.workflow
    async def support() -> None:
        await ask()

    asyncio.run(support.run("ticket"))
    assert (chat.told, jobs.made) == (["job-1"], ["nightly"])
