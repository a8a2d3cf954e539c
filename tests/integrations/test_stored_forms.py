"""Ids and shapes that are in users' stores. A change here loses their holds or their sessions, or blocks their runs."""

import asyncio
import re

import pytest

from surefoot.integrations._guard import ToolCall
from surefoot.integrations.generic import guard
from tests.support import chats
from tests.support.chats import JOB, Jobs

NEW_LETTER = "\U0001fa77"  # printable from Python 3.12 on


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.mark.parametrize(
    ("call", "series"),
    [
        (
            ToolCall("ticket-42", "refund", {"order": "é", "cents": 12.0, "more": [0.1, True, None]}),
            "ticket-42/refund/d58945e0a8892e28",
        ),
        (ToolCall(f"a/b\n\ud800{NEW_LETTER}", "", {}), f"a/b??{NEW_LETTER}/?/4691aa56bc97dcef"),
        (ToolCall("x" * 201, "refund", {}), "x" * 200 + "/refund/f05d2ce12621a13c"),
    ],
)
def test_the_name_of_a_series(call, series):
    assert call.series == series


@pytest.mark.parametrize(
    ("kind", "series", "call_id"),
    [
        ("PydanticChat", "chat/create_job/ad2c1b3905b14511", r"call@\d+\.\d+"),
        ("LangGraphChat", "chat/create_job/ad2c1b3905b14511", r"lc_run-[-\w]+:call"),
        ("AdkChat", "shop/u/chat/create_job/6920c952b7a61e45", r"[-\w]{36}:call"),
    ],
)
def test_a_tool_calls_run_and_its_state(app, kind, series, call_id):
    chat = getattr(chats, kind)(app, [Jobs().tool])
    chat.call_id = lambda: "call"
    chat.turn([JOB])
    assert [(run.id, run.result()) for run in app.runs()] == [(f"{series}/1", "job-1")]
    state = app.state(f"tool-calls/{series}").read().value
    [[stored_id, number]] = state.pop("calls")
    assert re.fullmatch(call_id, stored_id)
    assert (number, state) == (1, {"latest": 1, "delivered": 1})


def stored_result(app, kind, tool):
    chat = kind(app, [tool])
    chat.call_id = lambda: "call"
    chat.turn([(tool.__name__, {})])
    return app.runs()[0].result()


def test_a_result_of_none(app):
    def nothing() -> None:
        """Return nothing."""

    assert stored_result(app, chats.PydanticChat, nothing) == {"surefoot": "value", "content": None}


def test_a_pydantic_ai_outcome(app):
    from pydantic_ai import ModelRetry

    def busy() -> str:
        raise ModelRetry("busy")

    outcome = {"kind": "model_retry", "message": "busy"}
    assert stored_result(app, chats.PydanticChat, busy) == {"surefoot": "outcome", "content": outcome}


def test_a_langgraph_outcome(app):
    from langchain_core.tools import ToolException

    def busy() -> str:
        """Refuse."""
        raise ToolException("busy")

    assert stored_result(app, chats.ToolNodeChat, busy) == {"surefoot": "tool_exception", "content": "busy"}


def test_a_langgraph_output_that_is_more_than_text(app):
    from langchain_core.messages import ToolMessage

    def rich() -> ToolMessage:
        """Return an artifact."""
        return ToolMessage("text", artifact=7, tool_call_id="call")

    stored = stored_result(app, chats.ToolNodeChat, rich)
    assert (stored["surefoot"], sorted(stored["content"])) == ("output", ["call", "data", "format", "shown"])


def test_an_adk_outcome(app):
    def ship(tool_context) -> str:
        tool_context.state["parcels"] = 1
        return "sent"

    content = {"result": "sent", "actions": {}, "changes": {"parcels": [None, 1]}}
    assert stored_result(app, chats.AdkChat, ship) == {"surefoot": "actions", "content": content}


def test_the_calls_of_a_durable_pydantic_ai_run(app):
    def look() -> str:
        return "seen"

    chat = chats.DurablePydanticChat(app, [Jobs().tool, look], read_only=["look"])
    chat.call_id = lambda: "call"
    chat.turn([JOB], [("look", {})])
    run = app.runs(prefix="turn-")[0].describe()
    calls = [(each["name"], re.sub(r"turn-\w+:\w{12}", "RUN", each["preview"])) for each in run["calls"]]
    assert (run["workflow"], run["arguments"]) == ("agent.run", {"prompt": "go"})
    assert calls == [
        ("surefoot.uuid", ""),
        ("surefoot.patched", "surefoot.messages"),
        ("surefoot.now", ""),
        ("agent__model.request", '{"place":["RUN",1]}'),
        ("surefoot.claim", '{"place":["RUN",1,"call"]}'),
        ("create_job", """'chat/create_job/ad2c1b3905b14511/1', {"name":"nightly","size":1}"""),
        ("agent__model.request", '{"place":["RUN",2]}'),
        ("look (read-only)", '{"place":["RUN",2,"call"]}'),
        ("agent__model.request", '{"place":["RUN",3]}'),
        ("surefoot.delivered", '{"place":"RUN"}'),
    ]
    claims = [each["result"] for each in run["calls"] if each["name"] == "surefoot.claim"]
    assert claims == [["chat/create_job/ad2c1b3905b14511/1", True]]


def test_an_adk_sessions_streams(app):
    from google.adk.events import Event, EventActions

    from surefoot.integrations.adk import SurefootSessionService

    async def write():
        sessions = SurefootSessionService(app)
        session = await sessions.create_session(app_name="shop", user_id=user, session_id="s", state={"app:n": 1})
        actions = EventActions(state_delta={"user:n": 2, "n": 3, "temp:n": 4})
        await sessions.append_event(session, Event(id="e", author="agent", timestamp=5, actions=actions))
        return await sessions.list_sessions(app_name="shop")

    user, stored_user = f"a/b%\n\ud800{NEW_LETTER}", f"a%2Fb%25%0A%ED%A0%80{NEW_LETTER}"
    assert [each.user_id for each in asyncio.run(write()).sessions] == [user]
    created, state, event = app.stream(f"adk/shop/session/{stored_user}/s").events()
    assert [(each.type, each.id) for each in (created, state)] == [("created", "created"), ("state", "state")]
    assert state.data == {"changes": {"app:n": 1}, "timestamp": state.data["timestamp"]}
    assert (event.type, event.data["timestamp"]) == ("event", 5)
    assert event.data["actions"]["state_delta"] == {"user:n": 2, "n": 3}
    shared = [*app.stream("adk/shop/app").events(), *app.stream(f"adk/shop/user/{stored_user}").events()]
    assert [(each.type, each.id, each.data) for each in shared] == [
        ("changed", created.data, {"app:n": 1}),
        ("changed", event.id, {"user:n": 2}),
    ]


def test_a_pydantic_ai_workflow_that_the_release_began_is_finished_and_replayed(programs, provider, release):
    program = programs.write("""
        from pydantic_ai import Agent
        from surefoot.integrations.pydantic_ai import SurefootDurability

        def refund() -> str:
            return post("/refunds")["id"]

        app, is_release = surefoot.App(), bool(sys.argv[1:])
        options = {} if is_release else {"refund": {"hold_tool": True}}
        agent = Agent("test", tools=[refund], capabilities=[SurefootDurability(app, options=options)])
        faults = [OSError()]

        @app.step
        async def stop(place: int) -> None:
            if place == (1 if is_release else 2) and faults:
                raise faults.pop()

        @app.workflow
        async def support() -> list[str]:
            first = await agent.run("one")
            await stop(1)
            second = await agent.run("two")
            await stop(2)
            return [first.output, second.output]

        for _ in range(1 if is_release else 2):
            for run in app.runs(status="failed"):
                run.retry()
            try:
                print(*asyncio.run(support.run("ticket")))
            except OSError:
                print("stopped")
    """)
    began = programs.run(program, "release", **release)
    assert began.stdout == "stopped\n", began.stderr
    ended = programs.run(program)
    assert ended.stdout.split() == ["stopped", '{"refund":"effect-1"}', '{"refund":"effect-2"}'], ended.stderr
    assert len(provider.effects) == 2


def test_the_state_of_a_held_tool(app):
    guard(Jobs().tool, conversation="chat", app=app)("nightly")
    series = "chat/create_job/ad2c1b3905b14511"
    assert app.state(f"tool-calls/{series}").read().value == {"latest": 1, "calls": [["repeat 1", 1]]}
    assert app.state("tool-calls/chat/create_job/a4480449607cec1a").read().value == {"sent": [f"{series}/1"]}


def test_the_calls_of_a_durable_openai_agents_run(app):
    chat = chats.DurableOpenAIChat(app, [Jobs().tool])
    chat.call_id = lambda: "call"
    chat.turn([JOB])
    run = app.runs(prefix="turn-")[0].describe()
    calls = [(each["name"], re.sub(r'"\w{12}"', "RUN", each["preview"])) for each in run["calls"]]
    assert (run["workflow"], sorted(app.runs(prefix="turn-")[0].result())) == ("support.run", ["output", "state"])
    assert calls == [
        ("surefoot.uuid", ""),
        ("support.model", '{"place":[RUN,1]}'),
        ("surefoot.claim", '{"place":[RUN,1,"call"]}'),
        ("create_job", """'chat/create_job/ad2c1b3905b14511/1', {"name":"nightly","size":1}"""),
        ("support.model", '{"place":[RUN,2]}'),
        ("surefoot.delivered", '{"place":"chat"}'),
    ]
