"""The proxy between the official SDK's client and server, under the current protocol and the one before."""

import asyncio
import sys
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.types import ElicitResult

from tests.support.programs import eventually

HERE = Path(__file__).parent


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture(params=["2026-07-28", "2025-11-25"])
def version(request):
    return request.param


@pytest.fixture
def connect(store, tmp_path, version):
    def connect(*options, **client_options):
        server = [sys.executable, str(HERE / "sdk_server.py"), str(tmp_path)]
        proxy = ["-m", "surefoot", "mcp", "--store", store, *options, "--", *server]
        mode = "legacy" if version == "2025-11-25" else version
        return Client(StdioServerParameters(command=sys.executable, args=proxy), mode=mode, **client_options)

    return connect


@pytest.fixture
def lines(tmp_path):
    return lambda name: (tmp_path / name).read_text().splitlines() if (tmp_path / name).exists() else []


def is_held(result):
    return result.meta["surefoot/outcome"] == "unknown" and result.content[0].text.startswith("Do not retry")


def test_a_client_notices_nothing_and_every_call_is_recorded(app, connect, lines, version):
    progress = []

    async def on_progress(*report):
        progress.append(report)

    async def on_question(context, params):
        return ElicitResult(action="accept", content={"name": "the tester"})

    async def talk():
        async with connect(elicitation_callback=on_question) as client:
            assert client.protocol_version == version
            assert "create_ticket" in [tool.name for tool in (await client.list_tools()).tools]
            assert (await client.read_resource("desk://hours")).contents[0].text == "nine to five"
            for expected in ("T-1", "T-2"):  # the repeat is deliberate
                result = await client.call_tool("create_ticket", {"title": "Jam"})
                assert result.structured_content == {"result": expected}
            await client.call_tool("count", progress_callback=on_progress)
            missing = await client.call_tool("fetch", {"page": "7"})
            assert missing.is_error and "There is no page 7." in missing.content[0].text
            assert (await client.call_tool("sign")).content[0].text == "signed by the tester"

    asyncio.run(talk())
    assert progress == [(1, 2, "page 1"), (2, 2, "page 2")]
    assert lines("signatures") == ["the tester"]
    recorded = sorted((run.id.split("/")[1], run.status()) for run in app.runs())
    assert recorded == [(tool, "succeeded") for tool in ("count", "create_ticket", "create_ticket", "fetch", "sign")]


def test_a_server_killed_after_writing_its_ticket_is_not_asked_for_it_again(app, connect, lines):
    async def talk():
        async with connect() as client:
            assert is_held(await client.call_tool("create_ticket", {"title": "fatal"}))
            assert is_held(await client.call_tool("create_ticket", {"title": "fatal"}))
            assert lines("tickets") == ["fatal"]
            assert (await client.call_tool("create_ticket", {"title": "other"})).content[0].text == "T-2"
            assert is_held(await client.call_tool("create_ticket", {"title": "faulty"}))
        async with connect() as client:
            assert is_held(await client.call_tool("create_ticket", {"title": "fatal"}))
            _, run = await app.aio.runs(status="unknown")
            await run.aio.resolve("applied", result="T-1")
            assert (await client.call_tool("create_ticket", {"title": "fatal"})).structured_content == {"result": "T-1"}

    asyncio.run(talk())
    assert lines("tickets") == ["fatal", "other", "faulty"]


def test_the_server_is_told_of_a_cancel_and_of_a_timeout_and_neither_counts_as_not_applied(app, connect, lines):
    async def talk():
        async with connect("--timeout", "3") as client:
            await client.list_tools()  # the server is up
            timed_out = asyncio.ensure_future(client.call_tool("hang", {"label": "timed out"}))
            cancelled = asyncio.ensure_future(client.call_tool("hang", {"label": "cancelled"}))
            await asyncio.to_thread(eventually, lambda: len(lines("started")) == 2)
            cancelled.cancel()
            assert is_held(await timed_out)
            await asyncio.to_thread(eventually, lambda: len(lines("cancelled")) == 2)
            assert is_held(await client.call_tool("hang", {"label": "cancelled"}))
            with pytest.raises(MCPError):  # a protocol error still reaches the client as one
                await client.read_resource("desk://nothing")

    asyncio.run(talk())
    assert sorted(lines("started")) == sorted(lines("cancelled")) == ["cancelled", "timed out"]
    assert [run.status() for run in app.runs()] == ["unknown", "unknown"]


@pytest.mark.parametrize(("options", "tickets"), [(["--plain"], 2), ([], 1)])
def test_the_example_makes_two_tickets_without_the_proxy_and_one_with_it(programs, options, tickets):
    example = programs.start(HERE.parents[2] / "examples" / "mcp" / "client.py", *options)
    out, err = example.communicate()  # it starts several programs in turn, so only the suite's own time limit applies
    assert example.returncode == 0, err
    assert out.splitlines()[-1] == f"tickets: {tickets}"
