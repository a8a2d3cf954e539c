import asyncio
import os
from functools import partial
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, RunContext, Tool, capture_run_messages
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelHTTPError, ModelRetry, ToolFailed
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolReturn, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as AnyModel
from pydantic_ai.toolsets import DynamicToolset, FunctionToolset
from pydantic_ai.usage import RequestUsage

import surefoot
from surefoot.integrations.pydantic_ai import SurefootDurability, durable_run
from tests.support.chats import JOB, DurablePydanticChat, Held, Jobs, PydanticChat
from tests.support.programs import PATIENCE, eventually

either_way = pytest.mark.parametrize("kind", [PydanticChat, DurablePydanticChat])


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def run(chat, *script, id="ticket", **options):
    chat.script = list(script) or chat.script
    return asyncio.run(durable_run(chat.agent, id, "go", **options))


def test_a_parked_run_goes_on_once_resolved_and_repeats_no_model_request(app):
    jobs = Jobs()
    chat = PydanticChat(app, [jobs.tool])
    jobs.faults = [TimeoutError()]
    for script in ([[JOB]], []):
        with pytest.raises(surefoot.OutcomeUnknown):
            run(chat, *script)
    [pending] = app.get("ticket").pending()
    assert (app.get("ticket").status(), pending.name, chat.requests) == ("unknown", "create_job", 1)
    app.get(pending.run_id).resolve("applied", result="job-77")
    assert run(chat).output == "done"
    assert (chat.told, chat.requests, jobs.made) == (["job-77"], 2, ["nightly"])


def test_a_turn_sent_again_after_a_later_tool_parked_it_does_not_repeat_the_earlier_tool(app):
    jobs, weekly = Jobs(), ("create_job", {"name": "weekly"})
    chat = DurablePydanticChat(app, [jobs.tool])
    original = jobs.tool

    def create_job(name: str) -> str:
        jobs.faults = [TimeoutError()] * (name == "weekly")
        return original(name)

    chat.tools = [create_job]
    chat.build()
    with pytest.raises(Held) as held:
        chat.turn([JOB], [weekly])
    app.get(held.value.run_id).resolve("applied", result="job-2")
    chat.turn([JOB], [weekly])
    assert (chat.told, jobs.made) == (["job-1", "job-2"], ["nightly", "weekly"])


@pytest.mark.parametrize(("read_only", "signal"), [([], "ModelRetry"), (["fetch"], "ToolFailed")])
@pytest.mark.usefixtures("large_imports")
def test_a_tell_the_model_error_runs_once_and_is_the_same_after_a_kill(programs, provider, read_only, signal):
    program = programs.write(f"""
        from pydantic_ai import Agent, exceptions
        from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel
        from surefoot.integrations.pydantic_ai import SurefootDurability, durable_run

        def fetch() -> str:
            post("/fetch")
            raise exceptions.{signal}("no such page")

        def reply(messages, info):
            post("/model", len(messages))
            if len(messages) == 1:
                return ModelResponse(parts=[ToolCallPart("fetch", {{}})])
            if sys.argv[1:]:
                die()
            return ModelResponse(parts=[TextPart(messages[-1].parts[0].content)])

        agent = Agent(FunctionModel(reply), tools=[fetch], capabilities=[SurefootDurability(read_only={read_only})])
        print(asyncio.run(durable_run(agent, "ticket", "go")).output)
    """)
    assert programs.run(program, "die").returncode == -9
    assert "no such page" in programs.run(program).stdout
    assert [call.path + call.body for call in provider.effects] == ["/model1", "/fetch", "/model3", "/model3"]


@either_way
@pytest.mark.parametrize("signal", [ModelRetry, ToolFailed])
def test_after_a_tell_the_model_error_the_call_may_be_repeated(app, kind, signal):
    jobs = Jobs()
    jobs.refusals = [signal("busy")]
    chat = kind(app, [jobs.tool])
    chat.turn([JOB], [JOB])
    assert "busy" in chat.told[0]
    assert chat.told[1] == "job-1"


@either_way
def test_the_frameworks_tool_timeout_is_unknown_and_no_retry_prompt(app, kind):
    async def slow() -> str:
        await asyncio.Event().wait()

    chat = kind(app, [Tool(slow, timeout=0.01)])
    with pytest.raises(Held):
        chat.turn([("slow", {})])
    assert chat.requests == 1


@either_way
def test_an_mcp_servers_silence_is_unknown_and_no_retry_prompt(app, kind):
    from fastmcp import FastMCP
    from pydantic_ai.mcp import MCPToolset

    server = FastMCP("jobs")

    @server.tool
    async def slow() -> str:
        await asyncio.Event().wait()

    chat = kind(app, [])
    toolset = MCPToolset(server, id="jobs", init_timeout=PATIENCE)
    toolset.client.call_tool = partial(toolset.client.call_tool, timeout=0.05)
    chat.agent = Agent(chat.agent.model, toolsets=[toolset], capabilities=[SurefootDurability(app)])
    with pytest.raises(Held):
        chat.turn([("slow", {})])
    assert chat.requests == 1


@pytest.mark.parametrize("hook", ["on_tool_execute_error", "wrap_tool_execute"])
def test_a_hook_cannot_tell_the_model_that_an_unknown_call_failed(app, hook):
    async def on_tool_execute_error(self, ctx, **_):
        return "It failed. Try again."

    async def wrap_tool_execute(self, ctx, *, args, handler, **_):
        try:
            return await handler(args)
        except Exception:
            raise ModelRetry("It failed. Try again.") from None

    forgiving = type("Forgiving", (AbstractCapability,), {hook: locals()[hook]})()
    jobs, chat = Jobs(), PydanticChat(app, [])
    chat.agent = Agent(chat.agent.model, tools=[jobs.tool], capabilities=[forgiving, SurefootDurability(app)])
    jobs.faults = [TimeoutError()]
    with pytest.raises(Held):
        chat.turn([JOB], [JOB])
    assert (chat.requests, jobs.made) == (1, ["nightly"])


@either_way
def test_an_error_that_the_program_patched_in_does_not_make_the_next_call_a_repeat(app, kind):
    jobs = Jobs()
    chat = kind(app, [jobs.tool])
    jobs.faults = [TimeoutError()]
    with capture_run_messages() as messages, pytest.raises(Held) as held:
        chat.turn([JOB])
    [call] = messages[1].tool_calls
    patch = ModelRequest([ToolReturnPart(call.tool_name, "It failed.", call.tool_call_id)])
    chat.histories["chat"] = [*messages[:2], patch]
    app.get(held.value.run_id).resolve("applied", result="job-77")
    chat.turn([JOB])
    assert (chat.told, jobs.made) == (["It failed.", "job-77"], ["nightly"])


def test_a_result_in_the_history_of_a_run_that_then_failed_counts_as_seen(app):
    jobs = Jobs()
    chat = PydanticChat(app, [jobs.tool])
    with capture_run_messages() as messages, pytest.raises(TypeError):
        chat.turn([JOB], None)
    chat.histories["chat"] = messages[:3]
    chat.turn([JOB])
    assert chat.told == ["job-1", "job-2"]


@pytest.mark.parametrize(("outcome", "given"), [("applied", {"result": "job-1"}), ("not_applied", {})])
def test_the_second_of_two_identical_calls_is_sent_once_the_first_is_settled(app, outcome, given):
    jobs = Jobs()
    chat = PydanticChat(app, [jobs.tool])
    (jobs.faults if outcome == "applied" else jobs.refusals).append(TimeoutError())
    with pytest.raises(surefoot.OutcomeUnknown) as error:
        run(chat, [JOB, JOB])
    app.get(error.value.run_id).resolve(outcome, **given)
    run(chat)
    assert (sorted(chat.told), jobs.made) == (["job-1", "job-2"], ["nightly"] * 2)


@either_way
def test_work_that_a_deferred_call_began_is_not_begun_again(app, kind):
    def export() -> str:
        begun.append("export")
        raise CallDeferred({"task": len(begun)})

    def create_job(name: str) -> str:
        raise TimeoutError

    begun, options = [], {"conversation_id": "chat", "output_type": [str, DeferredToolRequests]}
    chat = kind(app, [export, Tool(create_job, sequential=True)], options={"export": {"retries": 1, "backoff": 0}})
    chat.script = [[("export", {}), JOB], [("export", {})]]
    with pytest.raises(surefoot.OutcomeUnknown):
        asyncio.run(chat.run(**options))
    assert [*asyncio.run(chat.run(**options)).output.metadata.values()] == [{"task": 1}]
    assert begun == ["export"]


class Receipt(BaseModel):
    id: int


@either_way
def test_a_reply_that_fails_validation_in_the_tool_is_unknown(app, kind):
    def pay() -> int:
        return Receipt.model_validate({"id": "not a number"}).id

    with pytest.raises(Held):
        kind(app, [pay]).turn([("pay", {})])


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("asks_itself", [False, True])
def test_an_approved_tool_runs_once_with_the_approved_arguments(app, durable, asks_itself):
    sent = []

    def refund(ctx: RunContext, cents: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"cents": cents})
        sent.append(cents)
        return "refunded"

    def turn(id, prompt, **options):
        chat.build()  # a fresh agent, as in another process
        options["output_type"] = [str, DeferredToolRequests]
        return asyncio.run(
            durable_run(chat.agent, id, prompt, **options) if durable else chat.agent.run(prompt, **options)
        )

    chat = PydanticChat(app, [Tool(refund, requires_approval=not asks_itself)])
    chat.script = [[("refund", {"cents": 1200})]]
    asked = turn("ask", "go")
    [call] = asked.output.approvals
    assert sent == []
    approval = DeferredToolResults(approvals={call.tool_call_id: True})
    for id in ("approve", "approve again"):
        assert turn(id, None, message_history=asked.all_messages(), deferred_tool_results=approval).output == "done"
    assert (sent, chat.told) == ([1200], ["refunded"])


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("how", ["for one run", "dynamic", "prefixed"])
def test_tools_from_any_toolset_are_guarded(app, how, durable):
    jobs = Jobs()
    jobs.faults = [TimeoutError()]
    toolset = FunctionToolset([jobs.tool], id="jobs")
    built = {"dynamic": [DynamicToolset(lambda ctx: toolset, id="dynamic")], "prefixed": [toolset.prefixed("eu")]}
    agent = Agent(AnyModel(), toolsets=built.get(how), capabilities=[SurefootDurability(app)])
    options = {"toolsets": None if how in built else [toolset], "conversation_id": "chat"}
    for id in ("first", "second"):
        with pytest.raises(surefoot.OutcomeUnknown, match="eu_create_job" if how == "prefixed" else "create_job"):
            asyncio.run(durable_run(agent, id, "go", **options) if durable else agent.run("go", **options))
    assert len(jobs.made) == 1


def test_a_dynamic_toolsets_wrong_arguments_are_the_models_to_mend(app):
    chat, jobs = PydanticChat(app, []), Jobs()
    chat.agent = Agent(
        chat.agent.model,
        toolsets=[DynamicToolset(lambda ctx: FunctionToolset([jobs.tool]), id="dynamic")],
        capabilities=[SurefootDurability(app)],
    )
    run(chat, [("create_job", {"size": "big"})], [JOB])
    assert chat.told[1] == "job-1"


@either_way
def test_a_rich_tool_return_survives(app, kind):
    def look() -> ToolReturn:
        return ToolReturn("seen", metadata={"cost": 3})

    chat = kind(app, [look], options={"look": {"key": lambda: "look"}})
    chat.turn([("look", {})], [("look", {})])
    returns = [part for message in chat.histories["chat"] for part in message.parts if part.part_kind == "tool-return"]
    assert [(part.content, part.metadata) for part in returns] == [("seen", {"cost": 3})] * 2


def test_streamed_text_is_emitted_and_the_programs_handler_still_gets_it(app):
    async def tokens(messages, info):
        for token in ("Re", "fun", "ded"):
            yield token

    async def handler(ctx, events):
        handled.extend([event.event_kind async for event in events])

    for options in ({"stream": True}, {"event_stream_handler": handler}):
        handled = []
        agent = Agent(FunctionModel(stream_function=tokens), capabilities=[SurefootDurability(app, **options)])
        assert asyncio.run(durable_run(agent, str(options), "go")).output == "Refunded"
        updates = app.get(str(options)).watch()
        assert [update.data for update in updates if update.kind == "emit"] == ["Re", "fun", "ded"]
    assert handled.count("part_delta") == 2


def test_a_finished_run_gives_its_result_again_with_its_type(app):
    agent = Agent(AnyModel(), output_type=Receipt, capabilities=[SurefootDurability(app)])
    first, again = (asyncio.run(durable_run(agent, "ticket", "go")) for _ in range(2))
    assert (type(again.output), again.output) == (Receipt, first.output)
    assert again.all_messages() == first.all_messages()
    assert again.conversation_id == first.conversation_id
    with pytest.raises(surefoot.Conflict):
        asyncio.run(durable_run(agent, "ticket", "another prompt"))


def test_a_models_error_keeps_its_type_and_model_options_retry_it(app):
    failures = [ModelHTTPError(503, "scripted")] * 3

    def reply(messages, info):
        if failures:
            raise failures.pop()
        return ModelResponse(parts=[TextPart("done")])

    durability = SurefootDurability(app, model_options={"retries": 1, "backoff": 0})
    agent = Agent(FunctionModel(reply), capabilities=[durability])
    with pytest.raises(ModelHTTPError) as error:
        asyncio.run(durable_run(agent, "first", "go"))
    assert error.value.status_code == 503
    assert asyncio.run(durable_run(agent, "second", "go")).output == "done"


def test_an_agent_runs_in_the_programs_own_workflow_which_a_worker_resumes(app):
    jobs = Jobs()
    chat = PydanticChat(app, [jobs.tool])
    chat.script = [[JOB, ("create_job", {"name": "weekly"})]]

    @app.workflow
    async def support() -> str:
        first = await chat.agent.run("go")
        await surefoot.aio.wait("go on", bool)
        return (await chat.agent.run("go", message_history=first.all_messages())).output

    with app.worker():
        handle = asyncio.run(support.start("ticket"))
        eventually(lambda: handle.status() == "waiting" and handle.describe()["owner"] is None)
        handle.signal("go on", True)
        assert handle.result(timeout=PATIENCE) == "done"
    assert (chat.requests, sorted(jobs.made)) == (3, ["nightly", "weekly"])


@pytest.mark.parametrize("read_only", [[], ["fetch"]])
def test_an_agent_that_loops_is_held_and_its_tokens_are_counted(app, read_only):
    def fetch(page: int) -> str:
        pages.append(page)
        return "nothing"

    pages, chat = [], PydanticChat(app, [fetch], read_only=read_only)
    chat.script = [[("fetch", {"page": page})] for page in (1, 2, 3, 4, 4, 4, 4, 4)]

    @app.workflow(max_repeats=3)
    async def support() -> str:
        return (await chat.agent.run("go")).output

    with app.worker():
        handle = asyncio.run(support.start("ticket"))
        assert [each.name for each in eventually(handle.pending)] == ["repeats"]
    spent = handle.describe()["spent"]
    assert (pages, spent["tokens"]) == ([1, 2, 3, 4, 4, 4], spent["input_tokens"] + spent["output_tokens"])
    assert spent["tokens"] > 0


def test_run_sync_works_in_a_def_workflow(app):
    jobs = Jobs()
    jobs.faults = [TimeoutError()]
    chat = PydanticChat(app, [jobs.tool])
    chat.script = [[JOB]]

    @app.workflow
    def support() -> str:
        return chat.agent.run_sync("go").output

    with pytest.raises(surefoot.OutcomeUnknown) as error:
        support.run("ticket")
    app.get(error.value.run_id).resolve("applied")
    assert (support.run("ticket"), chat.requests, jobs.made) == ("done", 2, ["nightly"])


def test_an_agent_in_a_step_that_is_tried_again_does_not_repeat_its_tool(app):
    jobs = Jobs()
    chat = PydanticChat(app, [jobs.tool])

    @app.step(retries=1, backoff=0)
    async def ask() -> str:
        chat.script = [[JOB]]
        result = await chat.agent.run("go")
        assert surefoot.current().attempt == 2
        return result.output

    @app.workflow
    async def support() -> str:
        return await ask()

    assert (asyncio.run(support.run("ticket")), jobs.made) == ("done", ["nightly"])


def test_a_growing_conversation_is_not_stored_with_each_request(app, store):
    def fetch(page: int) -> str:
        return f"{page:05}" * 1000

    chat = PydanticChat(app, [fetch], read_only=["fetch"])
    run(chat, *([("fetch", {"page": page})] for page in range(40)))
    app.close()
    assert os.path.getsize(store) < 5 * 40 * 5000


def test_durable_run_says_what_the_agent_lacks():
    with pytest.raises(surefoot.Invalid, match="SurefootDurability"):
        asyncio.run(durable_run(Agent(AnyModel()), "ticket", "go"))


def replayed(app, workflow):
    """What `workflow(stop)` returns when it is run again, having failed at `stop` the first time."""
    faults = [OSError()]

    @app.step
    async def stop() -> None:
        if faults:
            raise faults.pop()

    @app.workflow
    async def support():
        return await workflow(stop)

    with pytest.raises(OSError):
        asyncio.run(support.run("ticket"))
    app.get("ticket").retry()
    return asyncio.run(support.run("ticket"))


@pytest.mark.parametrize("read_only", [[], ["research"]])
def test_the_tokens_of_agents_that_tools_ran_side_by_side_count_once_after_a_replay(app, read_only):
    def answer(messages, info):
        return ModelResponse(parts=[TextPart("found")], usage=RequestUsage(input_tokens=1000))

    async def research(ctx: RunContext, topic: str) -> str:
        return (await Agent(FunctionModel(answer)).run(topic, usage=ctx.usage)).output

    async def workflow(stop):
        totals.append((await chat.agent.run("go")).usage)
        await stop()

    totals, chat = [], PydanticChat(app, [research], read_only=read_only)
    chat.script = [[("research", {"topic": topic}) for topic in "ab"]]
    replayed(app, workflow)
    assert [(each.input_tokens // 1000, each.requests) for each in totals] == [(2, 4)] * 2
    assert totals[0] == totals[1]


def test_a_replay_stamps_its_messages_alike_so_that_they_can_be_an_effects_argument(app):
    async def workflow(stop):
        first = await chat.agent.run("one")
        second = await chat.agent.run("two", message_history=first.all_messages())
        await save.aio(second.all_messages_json())
        await stop()
        return [message.timestamp.timestamp() for message in second.all_messages()]

    saved, chat = [], PydanticChat(app, [Jobs().tool])
    save, chat.script = app.effect(name="save")(lambda transcript: saved.append(transcript)), [[JOB]]
    times = replayed(app, workflow)
    assert (len(saved), sorted(times)) == (1, times)
    assert times[0] < times[-1]


@either_way
def test_a_tool_may_return_bytes_that_are_not_text(app, kind):
    def scan() -> dict:
        return {"file": b"\x89PNG\xff"}

    chat = kind(app, [scan], options={"scan": {"key": lambda: "scan"}})
    chat.turn([("scan", {})], [("scan", {})])
    returns = [part for message in chat.histories["chat"] for part in message.parts if part.part_kind == "tool-return"]
    assert [part.model_response_str() for part in returns] == ['{"file":"iVBOR_8="}'] * 2


@either_way
def test_an_interrupted_call_is_told_as_unknown_and_then_as_it_was_settled(app, kind):
    jobs = Jobs()
    jobs.faults = [TimeoutError()]
    with capture_run_messages() as messages, pytest.raises(Held) as held:
        PydanticChat(app, [jobs.tool]).turn([JOB])
    chat = kind(app, [jobs.tool])
    chat.histories["chat"] = messages
    chat.turn()
    assert chat.told[0].startswith("Do not retry")
    app.get(held.value.run_id).resolve("applied", result="job-77")
    chat.turn([JOB])
    assert chat.told == ["job-77", "job-2"]


def test_a_new_parameter_whose_default_has_a_factory_does_not_get_round_an_unknown_call(app):
    def create_job(name: str, tags: Annotated[list[str], Field(default_factory=list)], size: float = 1) -> str:
        return jobs.tool(name)

    jobs = Jobs()
    jobs.faults = [TimeoutError()]
    for tool in (jobs.tool, create_job):
        with pytest.raises(Held):
            PydanticChat(app, [tool]).turn([JOB])
    assert jobs.made == ["nightly"]
