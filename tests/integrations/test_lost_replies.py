"""Tools that act and then lose their replies, through each real client and server library."""

import asyncio
import contextlib
import json
import socket
import sys
import threading
from pathlib import Path

import pytest

from surefoot.integrations._lost_replies import raise_if_lost
from tests.support import chats
from tests.support.programs import Programs, eventually
from tests.support.tools import HOST, Missing, find_program, free_port

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.filterwarnings("ignore")  # the frameworks warn of each other


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


class Shop:
    """Remote MCP servers, behind a gateway that spoils the reply to a call of `refund` as its argument says."""

    def __init__(self):
        import httpx2
        from fastmcp import FastMCP
        from fastmcp.exceptions import ToolError
        from mcp import MCPError
        from mcp.server import MCPServer

        self.acts = []
        sdk, fast = MCPServer("shop", log_level="CRITICAL"), FastMCP("shop")

        @sdk.tool(name="refund")
        async def on_the_sdk(fault: str) -> str:
            if fault == "refused":
                raise MCPError(-32602, "There is no such order.")
            self.acts += [fault] if fault != "inner" else []
            if fault == "nested":
                await sdk.call_tool("refund", {"fault": "inner"})
            return {}[fault] if fault in ("crash", "inner") else "refunded"

        @fast.tool(name="refund", timeout=0.05)
        async def on_fastmcp(fault: str) -> str:
            if fault == "declined":
                raise ToolError("The order was refunded last week.")
            self.acts.append(fault)
            if fault == "held":
                raise ToolError(self.passed_on)
            if fault == "slow":
                await asyncio.Event().wait()
            raise httpx2.ReadTimeout("no reply") if fault == "upstream" else KeyError(fault)

        self.apps = {"sdk": self._gateway(sdk.streamable_http_app()), "fastmcp": fast.http_app()}

    def _gateway(self, app):
        async def gateway(scope, receive, send):
            async def hear():
                message = await receive()
                with contextlib.suppress(KeyError, ValueError):
                    faults.append(json.loads(message["body"])["params"]["arguments"]["fault"])
                return message

            async def pass_on(message):
                if not faults or faults[0] not in SPOILED:
                    await send(message)

            faults = []
            await app(scope, hear, pass_on)
            if faults and faults[0] in SPOILED:
                status, kind, body = SPOILED[faults[0]]
                await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind)]})
                await send({"type": "http.response.body", "body": body})

        return gateway


SPOILED = {
    "504": (504, b"text/plain", b""),
    "202": (202, b"text/plain", b""),
    "cut": (200, b"text/event-stream", b": working\n\n"),
    "garbled": (200, b"application/json", b'{"result": '),
}


@pytest.fixture(scope="module")
def remote():
    import uvicorn

    shop, servers = Shop(), []
    shop.urls = {}
    for name, app in shop.apps.items():
        listener = socket.create_server((HOST, 0))
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", interface="asgi3"))
        servers.append((server, threading.Thread(target=server.run, args=([listener],), daemon=True)))
        servers[-1][1].start()
        shop.urls[name] = f"http://{HOST}:{listener.getsockname()[1]}/mcp"
    eventually(lambda: all(server.started for server, _ in servers))
    yield shop
    for server, thread in servers:
        server.should_exit = server.force_exit = True
        thread.join()


@pytest.fixture
def shop(remote):
    remote.acts.clear()
    return remote


@contextlib.asynccontextmanager
async def connected(kind, app, url, **options):
    chat = kind(app, [], **options)
    if isinstance(chat, chats.PydanticChat):
        from pydantic_ai import Agent
        from pydantic_ai.mcp import MCPToolset

        from surefoot.integrations.pydantic_ai import SurefootDurability

        toolset = MCPToolset(url, id="shop", init_timeout=60, max_retries=5)
        chat.agent = Agent(chat.agent.model, toolsets=[toolset], capabilities=[SurefootDurability(app, **options)])
        yield chat
    elif isinstance(chat, chats.LangGraphChat):
        from langchain.mcp import MCPAdapter

        yield kind(app, await MCPAdapter(url).list_tools(), **options)
    elif isinstance(chat, chats.AdkChat):
        from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams

        toolset = McpToolset(connection_params=StreamableHTTPConnectionParams(url=url, timeout=60))
        try:
            yield kind(app, [toolset], **options)
        finally:
            await toolset.close()
    else:
        from agents.mcp import MCPServerStreamableHttp

        async with MCPServerStreamableHttp({"url": url, "timeout": 60}, client_session_timeout_seconds=60) as server:
            chat.build(mcp_servers=[server])
            yield chat


async def is_held(chat, fault):
    """The model calls the tool, and on hearing anything at all calls it again."""
    try:
        await chat.aturn(*[[("refund", {"fault": fault})]] * 2, conversation=fault)
    except chats.Held:
        return True
    return False


each_client = pytest.mark.parametrize(
    "kind",
    [chats.PydanticChat, chats.DurablePydanticChat, chats.LangGraphChat, chats.AdkChat, chats.DurableOpenAIChat],
)


@each_client
@pytest.mark.parametrize(
    ("server", "lost", "told"),
    [("sdk", [*SPOILED, "crash", "nested"], "refused"), ("fastmcp", ["upstream", "slow", "crash"], "declined")],
    ids=["sdk", "fastmcp"],
)
def test_a_remote_tool_is_held_unless_its_error_is_a_refusal_or_its_own_word(app, shop, kind, server, lost, told):
    async def scene():
        async with connected(kind, app, shop.urls[server]) as chat:
            return [fault for fault in (*lost, told) if await is_held(chat, fault)]

    assert asyncio.run(scene()) == shop.acts == lost


@each_client
def test_with_hold_errors_only_a_refusal_is_taken_at_its_word(app, shop, kind):
    async def scene(server, fault):
        async with connected(kind, app, shop.urls[server], options={"*": {"hold_errors": True}}) as chat:
            return await is_held(chat, fault)

    assert (asyncio.run(scene("fastmcp", "declined")), asyncio.run(scene("sdk", "refused"))) == (True, False)


class Proxied:
    """A client of `surefoot mcp`."""

    def __init__(self, programs, *arguments, **environment):
        self.proxy = programs.start("-m", "surefoot", "mcp", *arguments, **environment)
        self.ids = iter(range(1000))
        client = {"name": "test", "version": "1"}
        self.ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        self.send(method="notifications/initialized")

    def send(self, **fields):
        print(json.dumps({"jsonrpc": "2.0", **fields}), file=self.proxy.stdin, flush=True)

    def ask(self, method, **params):
        self.send(id=(id := next(self.ids)), method=method, params=params)
        return next(reply for reply in map(json.loads, self.proxy.stdout) if reply.get("id") == id)

    def outcomes(self, name, arguments=None, **params):
        """Of the call, and of the same call again."""
        replies = [self.ask("tools/call", name=name, arguments=arguments or {}, **params) for _ in range(2)]
        return [reply.get("result", {}).get("_meta", {}).get("surefoot/outcome") for reply in replies]


@pytest.fixture(scope="module")
def held_by_the_proxy(tmp_path_factory, forks):
    """What it says of a call whose server died."""
    folder = tmp_path_factory.mktemp("proxy")
    server = "import os, mcp.server as m; s = m.MCPServer('s'); s.tool(name='pay')(lambda: os._exit(9)); s.run()"
    with Programs(folder, {"SUREFOOT_STORE": str(folder / "proxy.db")}, forks) as programs:
        result = Proxied(programs, "--", sys.executable, "-c", server).ask("tools/call", name="pay")["result"]
    assert result["_meta"]["surefoot/outcome"] == "unknown"
    return result["content"][0]["text"]


def test_a_remote_server_is_guarded_through_the_proxy_and_a_bridge(programs, shop):
    bridge = [Path(sys.executable).with_name("fastmcp"), "run", shop.urls["sdk"], "--no-banner"]
    client = Proxied(programs, "--hold-errors", "--", *bridge)
    assert client.outcomes("refund", {"fault": "none"}) == [None, None]
    assert [client.outcomes("refund", {"fault": fault}) for fault in SPOILED] == [["unknown"] * 2] * len(SPOILED)
    assert shop.acts == ["none", "none", *SPOILED]


@each_client
def test_a_call_that_the_proxy_holds_stops_a_guarded_agent_too(app, shop, held_by_the_proxy, kind):
    async def scene():
        async with connected(kind, app, shop.urls["fastmcp"]) as chat:
            return await is_held(chat, "held")

    shop.passed_on = held_by_the_proxy
    assert (asyncio.run(scene()), shop.acts) == (True, ["held"])


def test_the_typescript_sdk_rejects_a_result_after_its_tool_has_run(programs, tmp_path):
    modules = ROOT / ".tools" / "mcp" / "node_modules"
    if not modules.exists():
        raise Missing("MCP's TypeScript SDK is not installed. Run `bash .ci/tools`.")
    server = [find_program("node"), Path(__file__).parent / "mcp" / "typescript_server.cjs", tmp_path / "acts"]
    client = Proxied(programs, "--", *server, NODE_PATH=str(modules))
    calls = {"plain": {"task": {}}, "misshapen": {}, "unfit": {}, "unstructured": {}}
    assert [client.outcomes(name, **params) for name, params in calls.items()] == [["unknown"] * 2] * 4
    assert (tmp_path / "acts").read_text().split() == list(calls)


@pytest.mark.parametrize("library", ["urllib", "httpx", "httpx2", "requests"])
def test_a_tools_own_error_is_judged_by_the_http_error_behind_it(library):
    def post(port):
        url = f"http://{HOST}:{port}"
        if library == "urllib":
            from urllib.request import ProxyHandler, build_opener

            return build_opener(ProxyHandler({})).open(url, b"")
        module = __import__(library)
        with module.Session() if library == "requests" else module.Client(trust_env=False) as client:
            vars(client)["trust_env"] = False
            client.post(url).raise_for_status()

    def is_lost(port):
        try:
            try:
                post(port)
            except Exception:
                raise LookupError("Try again.") from None
        except LookupError as error:
            with contextlib.suppress(RuntimeError):
                return bool(raise_if_lost(str(error), error))
            return True

    def answering(reply):
        def serve():
            with listener, listener.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(reply)

        listener = socket.create_server((HOST, 0))
        threading.Thread(target=serve, daemon=True).start()
        return listener.getsockname()[1]

    statuses = [b"HTTP/1.1 %d No\r\ncontent-length: 0\r\n\r\n" % status for status in (404, 502)]
    ports = [free_port(), *map(answering, [*statuses, b""])]
    assert [is_lost(port) for port in ports] == [False, False, True, True]


def test_an_error_with_no_request_behind_it_is_the_models_to_deal_with():
    assert raise_if_lost("Error executing tool pay: There is no such order.", KeyError("order")) is None


def test_an_adk_agent_tool_whose_agent_fails_is_unknown(app):
    from google.adk.tools.agent_tool import AgentTool

    inner = chats.AdkChat(app, [])
    inner.script = [None]  # its model raises
    with pytest.raises(chats.Held):
        chats.AdkChat(app, [AgentTool(inner.runner.agent.clone({"name": "helper"}))]).turn(
            [("helper", {"request": "go"})]
        )
