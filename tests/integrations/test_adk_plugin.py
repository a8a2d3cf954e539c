import asyncio
import contextlib
import sys
from pathlib import Path

import httpx
import pytest
from google.adk.errors import StaleSessionError
from google.adk.sessions import InMemorySessionService
from google.adk.tools import FunctionTool, ToolContext
from google.genai import types

import surefoot
from surefoot.integrations.adk import SurefootSessionService
from tests.support.chats import JOB, AdkChat, Held, Jobs
from tests.support.programs import PATIENCE

SHIP = ("ship", {})
SDK_SERVER = Path(__file__).parent / "mcp" / "sdk_server.py"


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def jobs():
    return Jobs()


class LosesOneResult(SurefootSessionService):
    has_failed = False

    async def append_events(self, session, events):
        if events[0].get_function_responses() and not self.has_failed and "parcel" in str(events[0].content):
            self.has_failed = True
            raise OSError("the session could not be written")
        return await super().append_events(session, events)


def shipping(app, parcels, **options):
    def ship(tool_context: ToolContext) -> str:
        parcels.append("parcel")
        tool_context.state["user:parcels"] = tool_context.state.get("user:parcels", 0) + 1
        return "parcel sent"

    return AdkChat(app, [FunctionTool(ship, **options)])


def results(session, name):
    return [each.response for event in session.events for each in event.get_function_responses() if each.name == name]


def confirm(chat, confirmed=True):
    calls = [call for event in chat.session().events for call in event.get_function_calls()]
    [request] = [call for call in calls if call.name == "adk_request_confirmation"]
    response = types.FunctionResponse(id=request.id, name=request.name, response={"confirmed": confirmed})
    message = types.Content(role="user", parts=[types.Part(function_response=response)])
    return asyncio.run(chat.send("chat", new_message=message))


@pytest.mark.parametrize("then", ["a new turn", "a resume"])
def test_a_result_that_the_session_lost_is_restored_with_its_change_of_state(app, then):
    parcels = []
    chat = shipping(app, parcels)
    chat.build(LosesOneResult(app), resumable=True)
    with pytest.raises(OSError, match="could not be written"):
        chat.turn([SHIP])
    chat.build(resumable=True)
    if then == "a resume":
        asyncio.run(chat.send("chat", invocation_id=chat.session().events[0].invocation_id))
    chat.turn()
    session = chat.session()
    assert (parcels, chat.told, session.state) == (["parcel"], ["parcel sent"], {"user:parcels": 1})
    assert results(session, "ship") == [{"result": "parcel sent"}]


def test_an_approved_tool_whose_result_the_session_lost_sends_one_parcel(app):
    parcels = []
    chat = shipping(app, parcels, require_confirmation=True)
    chat.build(LosesOneResult(app))
    chat.turn([SHIP])
    assert (parcels, app.runs()) == ([], [])
    with pytest.raises(OSError, match="could not be written"):
        confirm(chat)
    chat.build()
    chat.turn()
    assert (parcels, chat.told) == (["parcel"], ["parcel sent"])
    assert results(chat.session(), "ship").count({"result": "parcel sent"}) == 1


def test_a_restored_change_does_not_overwrite_a_newer_one(app):
    chat = shipping(app, [])
    chat.build(LosesOneResult(app))
    with pytest.raises(OSError, match="could not be written"):
        chat.turn([SHIP])
    chat.turn([SHIP], [SHIP], conversation="other")
    chat.turn()
    assert chat.session().state == {"user:parcels": 2}
    assert results(chat.session(), "ship") == [{"result": "parcel sent", "state_not_changed": ["user:parcels"]}]


@pytest.mark.parametrize("confirmed", [True, False])
def test_a_tool_that_asks_for_confirmation_itself_runs_again_with_the_answer(app, jobs, confirmed):
    def create_job(name: str, tool_context: ToolContext) -> str:
        if tool_context.tool_confirmation is None:
            tool_context.request_confirmation(hint="May I?")
            return "asked"
        return jobs.tool(name) if tool_context.tool_confirmation.confirmed else "refused"

    chat = AdkChat(app, [create_job])
    chat.turn([JOB])
    chat.build()
    assert confirm(chat, confirmed) == "done"
    assert jobs.made == ["nightly"] * confirmed


def test_the_agents_own_callback_can_still_forbid_a_tool(app, jobs):
    chat = AdkChat(app, [jobs.tool])
    chat.build(before_tool_callback=lambda tool, args, tool_context: {"result": "forbidden"})
    chat.turn([JOB])
    assert (chat.told, jobs.made, app.runs()) == (["forbidden"], [], [])


def test_an_error_callback_cannot_tell_the_model_that_an_unknown_call_failed(app, jobs):
    chat = AdkChat(app, [jobs.tool])
    chat.build(on_tool_error_callback=lambda tool, args, tool_context, error: {"error": "It failed. Try again."})
    jobs.faults = [TimeoutError()]
    chat.turn([JOB], [JOB])
    assert jobs.made == ["nightly"]
    assert ["Do not retry" in text and "Try again" not in text for text in chat.told] == [True, True]
    assert chat.session().state == {}


@pytest.mark.parametrize("read_only", [[], ["hang"]])
@pytest.mark.parametrize("is_ours", [True, False])
def test_after_a_cancel_between_two_tools_each_call_has_its_true_outcome(app, jobs, read_only, is_ours):
    async def cancelled_turn():
        turn = asyncio.create_task(chat.aturn([JOB, ("hang", {})]))
        await began.wait()
        while not await app.aio.runs(status="succeeded"):
            await asyncio.sleep(0.01)
        turn.cancel()
        await asyncio.wait([turn])

    async def hang() -> str:
        began.set()
        await asyncio.Event().wait()

    began = asyncio.Event()
    chat = AdkChat(app, [jobs.tool, hang], read_only=read_only)
    chat.build(None if is_ours else InMemorySessionService())
    asyncio.run(cancelled_turn())
    assert chat.turn() == "done"
    assert chat.told[0] == "job-1"
    assert ('"cancelled"' if read_only else '"unknown"') in chat.told[1]
    assert results(chat.session(), "create_job") == [{"result": "job-1"}]


def test_a_runner_whose_session_was_taken_over_stores_nothing_more_and_the_tool_runs_once(app):
    async def scene():
        began, release = asyncio.Event(), asyncio.Event()

        async def ship() -> str:
            parcels.append("parcel")
            began.set()
            await release.wait()
            return "parcel sent"

        first, second = AdkChat(app, [ship]), AdkChat(app, [ship])
        turn = asyncio.create_task(first.aturn([SHIP]))
        await began.wait()
        await second.aturn()
        assert "still in flight" in second.told[0]
        release.set()
        with pytest.raises(StaleSessionError, match="taken over"):
            await turn
        await second.aturn()
        return second.told

    parcels = []
    assert (asyncio.run(scene()), parcels) == (["parcel sent"], ["parcel"])


def test_a_tool_that_was_guarded_in_one_runner_is_unchanged_elsewhere(app, jobs):
    tool = FunctionTool(jobs.tool)
    AdkChat(app, [tool]).turn([JOB])
    assert asyncio.run(tool.run_async(args=JOB[1], tool_context=None)) == "job-2"
    assert len(app.runs()) == 1


def test_adks_app_is_not_taken_for_ours():
    with pytest.raises(surefoot.Invalid, match=r"must be a surefoot\.App"):
        AdkChat("agent.db", [])


def test_an_mcp_server_that_dies_is_unknown_and_no_error_response(app, tmp_path):
    from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
    from mcp import StdioServerParameters

    async def turn():
        server = StdioServerParameters(command=sys.executable, args=[str(SDK_SERVER), str(tmp_path)])
        toolset = McpToolset(connection_params=StdioConnectionParams(server_params=server, timeout=PATIENCE))
        try:
            await AdkChat(app, [toolset]).aturn([("create_ticket", {"title": "fatal"})])
        finally:
            await toolset.close()

    with pytest.raises(Held):
        asyncio.run(turn())


@pytest.mark.parametrize(
    ("answer", "is_unknown"), [(None, True), (500, True), (409, True), (406, True), (404, False), (200, False)]
)
def test_an_openapi_tools_timeout_or_server_error_is_unknown(app, answer, is_unknown):
    from google.adk.tools.openapi_tool import OpenAPIToolset

    def provider(request):
        if answer is None:
            raise httpx.ReadTimeout("no reply")
        return httpx.Response(answer, json={})

    spec = {
        "openapi": "3.0.0",
        "servers": [{"url": "http://127.0.0.1"}],
        "paths": {"/parcels": {"post": {"operationId": "ship", "responses": {}}}},
    }
    toolset = OpenAPIToolset(
        spec_dict=spec,
        allow_private_network_access=True,
        httpx_client_factory=lambda: httpx.AsyncClient(transport=httpx.MockTransport(provider), trust_env=False),
    )
    with contextlib.suppress(Held):
        AdkChat(app, [toolset]).turn([SHIP])
    assert [run.status() for run in app.runs()] == ["unknown" if is_unknown else "succeeded"]
