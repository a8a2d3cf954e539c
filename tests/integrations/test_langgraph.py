import asyncio
from functools import partial

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware, wrap_tool_call
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import surefoot
from tests.support.chats import JOB, Held, Jobs, LangGraphChat, ToolNodeChat
from tests.support.programs import eventually

either_way = pytest.mark.parametrize("kind", [LangGraphChat, ToolNodeChat])


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def jobs():
    return Jobs()


def with_middleware(chat, before=(), after=()):
    middleware = [*before, chat.middleware, *after]
    chat.graph = create_agent(chat.model(), chat.tools, checkpointer=InMemorySaver(), middleware=middleware)
    return chat


@either_way
@pytest.mark.parametrize(
    ("outcome", "told"), [("applied", "was applied"), ("not_applied", "job-2"), ("fail", "failed")]
)
def test_an_unknown_outcome_is_an_interrupt_and_the_graph_goes_on_once_it_is_resolved(app, jobs, kind, outcome, told):
    chat = kind(app, [jobs.tool])
    jobs.faults = [TimeoutError()]
    with pytest.raises(Held):
        chat.turn([JOB])
    [stop] = chat.graph.get_state(chat.config()).interrupts
    assert (stop.value["surefoot"], stop.value["tool"], stop.value["arguments"]) == ("unknown", *JOB)
    assert "surefoot resolve" in stop.value["message"]
    for request in (None, Command(resume=True), Command(resume={stop.id: True})):
        with pytest.raises(Held):
            chat.resume(request)
    app.get(stop.value["run_id"]).resolve(outcome)
    assert chat.resume() == "done"
    assert told in chat.told[0]
    assert (len(jobs.made), chat.requests) == (1 + (outcome == "not_applied"), 2)


@pytest.mark.parametrize("durability", [None, "async", "exit"])
def test_any_durability_but_sync_is_refused_unless_the_tool_has_a_key_or_only_reads(app, jobs, durability):
    def ask(**options):
        chat = LangGraphChat(app, [jobs.tool], **options)
        chat.script = [[JOB]]
        return chat.graph.invoke({"messages": ["go"]}, chat.config(), durability=durability)

    with pytest.raises(surefoot.Invalid, match=r'create_job was not called.*durability="sync".*business key'):
        ask()
    assert jobs.made == []
    ask(options={"create_job": {"key": lambda name: name}})
    ask(read_only=["create_job"])
    assert len(jobs.made) == 2


def test_a_graph_without_a_thread_is_refused(app, jobs):
    chat = LangGraphChat(app, [jobs.tool])
    chat.script = [[JOB]]
    with pytest.raises(surefoot.Invalid, match="no thread_id"):
        create_agent(chat.model(), chat.tools, middleware=[chat.middleware]).invoke({"messages": ["go"]})


@either_way
def test_a_tools_own_interrupt_keeps_its_meaning_and_its_approval_allows_one_send(app, jobs, kind):
    def create_job(name: str) -> str:
        """Create a job."""
        return jobs.tool(name) if interrupt("may I?", response_schema=bool) else "refused"

    chat = kind(app, [create_job])
    jobs.faults = [TimeoutError()]
    assert chat.turn([JOB]) == "may I?"
    with pytest.raises(ValueError, match="bool"):
        chat.resume(Command(resume="perhaps"))
    assert (jobs.made, app.runs(status="unknown")) == ([], [])
    for _ in range(2):
        with pytest.raises(Held):
            chat.resume(Command(resume=True))
    assert jobs.made == ["nightly"]


def test_a_call_that_a_person_edited_runs_once_with_the_approved_arguments(app, jobs):
    chat = with_middleware(LangGraphChat(app, [jobs.tool]), [HumanInTheLoopMiddleware({"create_job": True})])
    chat.turn([JOB])
    edit = {"type": "edit", "edited_action": {"name": "create_job", "args": {"name": "weekly"}}}
    assert chat.resume(Command(resume={"decisions": [edit]})) == "done"
    assert jobs.made == ["weekly"]


@pytest.mark.parametrize("side", ["before", "after"])
def test_retrying_middleware_cannot_repeat_an_unknown_call(app, jobs, side):
    chat = with_middleware(LangGraphChat(app, [jobs.tool]), **{side: [ToolRetryMiddleware(initial_delay=0)]})
    jobs.faults = [TimeoutError()]
    with pytest.raises(Held):
        chat.turn([JOB])
    assert jobs.made == ["nightly"]


@pytest.mark.parametrize("asks_anew", [False, True])
def test_a_finished_call_whose_node_was_cut_off_is_not_sent_again(app, jobs, asks_anew):
    def ask() -> str:
        """Ask."""
        return interrupt("well?")

    chat = ToolNodeChat(app, [jobs.tool, ask], read_only=["ask"])
    assert chat.turn([JOB, ("ask", {})]) == "well?"
    chat.turn([JOB]) if asks_anew else chat.resume(Command(resume="fine"))
    assert jobs.made == ["nightly"]
    assert any(text.endswith("job-1") for text in chat.told)


def test_where_an_answer_cannot_be_told_from_a_patch_the_model_hears_that_nothing_was_sent(app, jobs):
    @wrap_tool_call
    async def rebuild(request, handler):
        message = await handler(request)
        return ToolMessage(message.content, tool_call_id=message.tool_call_id)

    chat = with_middleware(LangGraphChat(app, [jobs.tool]), [rebuild])
    chat.turn([JOB], [JOB], [JOB])
    assert "was not sent" in chat.told[1]
    assert (chat.told[0], chat.told[2]) == ("job-1", "job-2")


@pytest.mark.parametrize("handled_by", ["tool", "node"])
def test_a_tool_exception_reaches_the_model_and_is_the_same_on_replay(app, jobs, handled_by):
    create_job = tool(jobs.tool)
    create_job.handle_tool_error = handled_by == "tool"
    chat = ToolNodeChat(app, [create_job])
    jobs.faults = [ToolException("no such queue")]
    chat.turn([JOB], [JOB])
    assert "no such queue" in chat.told[0]
    assert chat.told[1] == "job-2"
    first = [state for state in chat.graph.get_state_history(chat.config()) if state.next == ("tools",)][-1]
    replayed = chat.graph.invoke(None, first.config, durability="sync")["messages"][2]
    assert (replayed.content, replayed.status, len(jobs.made)) == (chat.told[0], "error", 2)
    assert "no such queue" in replayed.content


@either_way
def test_a_reply_that_fails_validation_in_the_tool_is_unknown(app, kind):
    class Receipt(BaseModel):
        id: int

    def pay() -> int:
        """Pay."""
        return Receipt.model_validate({"id": "not a number"}).id

    with pytest.raises(Held):
        kind(app, [pay]).turn([("pay", {})])


@either_way
def test_a_stored_command_answers_a_later_call_under_that_calls_id(app, kind):
    def book(seat: str, runtime: ToolRuntime) -> Command:
        """Book."""
        booked.append(seat)
        message = ToolMessage("booked", tool_call_id=runtime.tool_call_id, artifact={"raw": b"\0"})
        return Command(update={"messages": [message]})

    booked = []
    chat = kind(app, [book], options={"book": {"key": lambda seat: seat}})
    chat.turn([("book", {"seat": "7A"})], [("book", {"seat": "7A"})])
    assert (chat.told, booked) == (["booked", "booked"], ["7A"])
    assert chat.graph.get_state(chat.config()).values["messages"][-2].artifact == {"raw": b"\0"}
    assert app.get("7A").describe()["arguments"] == {"seat": "7A"}


def test_a_tool_that_the_model_made_up_is_langgraphs_to_answer(app):
    chat = LangGraphChat(app, [Jobs().tool])
    chat.turn([("launch", {})])
    assert "launch is not a valid tool" in chat.told[0]


def test_a_cancelled_turn_lets_the_effect_finish_and_a_new_ask_gets_its_result(app):
    async def scene():
        began, release = asyncio.Event(), asyncio.Event()

        async def ship() -> str:
            """Ship."""
            sent.append("parcel")
            began.set()
            await release.wait()
            return "shipped"

        chat = LangGraphChat(app, [ship])
        turn = asyncio.create_task(chat.aturn([("ship", {})]))
        await began.wait()
        turn.cancel()
        await asyncio.wait([turn])
        again = asyncio.create_task(chat.aturn([("ship", {})]))
        release.set()
        await again
        return chat.told

    sent = []
    assert asyncio.run(scene())[-1].endswith("shipped")
    assert sent == ["parcel"]


def test_retries_do_not_take_a_tool_past_its_own_interrupt(app):
    def sign() -> str:
        """Sign."""
        return f"{interrupt('Who?')} at {interrupt('Where?')}"

    chat = LangGraphChat(app, [sign], options={"*": {"retries": 1, "backoff": 0}})
    assert chat.turn([("sign", {})]) == "Who?"
    assert chat.resume(Command(resume="Ann")) == "Where?"
    chat.resume(Command(resume="home"))
    assert chat.told == ["Ann at home"]


def test_an_mcp_servers_silence_is_unknown_and_no_error_message(app):
    from fastmcp import Client, FastMCP
    from langchain.mcp import as_langchain_tool

    server = FastMCP("jobs")

    @server.tool
    async def slow() -> str:
        await asyncio.Event().wait()

    async def turn():
        async with Client(server) as client:
            client.call_tool = partial(client.call_tool, timeout=0.05)
            tools = [await as_langchain_tool(each, client) for each in await client.list_tools()]
            await LangGraphChat(app, tools).aturn([("slow", {})])

    with pytest.raises(Held):
        asyncio.run(turn())


def test_calls_that_a_cancel_left_open_are_answered_with_their_true_outcomes(app, jobs):
    async def scene():
        async def slow() -> str:
            """Hang."""
            await release.wait()
            raise TimeoutError

        def say(*script):
            chat.script = list(script)
            return chat.invoke({"messages": ["go"]}, chat.config())

        async def run_that_is(status):
            return (await asyncio.to_thread(eventually, lambda: app.runs(status=status)))[0]

        release, chat = asyncio.Event(), LangGraphChat(app, [jobs.tool, slow])
        turn = asyncio.ensure_future(say([JOB, ("slow", {})]))
        await run_that_is("succeeded")
        await run_that_is("running")
        turn.cancel()
        await asyncio.wait([turn])
        release.set()
        unknown = await run_that_is("unknown")
        await say()
        [told_unknown] = set(chat.told) - {"job-1"}
        assert told_unknown.startswith("Do not retry")
        await unknown.aio.resolve("applied", result="exported")
        await say([JOB])  # the model has had its first result, so this is a deliberate repeat
        assert sorted(chat.told) == ["exported", "job-1", "job-2"]

    asyncio.run(scene())


def test_a_call_that_never_reached_its_tool_is_answered_as_cancelled(app, jobs):
    chat = with_middleware(LangGraphChat(app, [jobs.tool]), [HumanInTheLoopMiddleware({"create_job": True})])
    chat.turn([JOB])
    chat.graph.invoke({"messages": ["never mind"]}, chat.config(), durability="sync")
    assert (chat.told, jobs.made) == (["The call was cancelled, and changed nothing."], [])
