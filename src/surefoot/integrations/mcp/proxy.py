"""The relay. It takes over tool calls, with their replies, progress and cancellation, and passes on all else."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Sequence
from typing import IO, Any

import surefoot
from surefoot.integrations.mcp import wire
from surefoot.integrations.mcp.calls import Calls, log
from surefoot.integrations.mcp.exchange import OWN_TOKEN, Exchange
from surefoot.integrations.mcp.pipes import Inlet, Outlet, Oversized
from surefoot.integrations.mcp.policy import Policy
from surefoot.integrations.mcp.server import Server

_CLOSING_SECONDS = 5.0


def report_stall(update: surefoot.Update) -> None:
    """An observer. A client keeps what its servers write to stderr as their log."""
    if update.kind in ("stalled", "resumed"):
        state = "is stalled: it has reported no progress by its deadline" if update.kind == "stalled" else "moves again"
        log.warning("The call of %r in run %r %s.", update.workflow, update.run_id, state)


class Proxy:
    def __init__(self, app: surefoot.App, policy: Policy, command: Sequence[str], limit: int) -> None:
        """Make it on a running event loop. `limit` is the size of the longest message, in bytes."""
        self._policy = policy
        self._limit = limit
        self._server = Server(command, limit, self._from_server, self._server_ended)
        self._calls = Calls(app, policy, self._tell)
        self._exchanges: dict[wire.Id | None, Exchange] = {}  # tool calls, until no reply can come
        self._requests: dict[wire.Id | None, object] = {}  # the method of each other request in flight
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closing = False

    async def serve(self, source: IO[bytes], sink: IO[bytes]) -> None:
        """Until the client closes `source`, or a signal asks us to stop."""
        self._client = Outlet(sink)
        relay = asyncio.ensure_future(self._relay(Inlet(source, self._limit)))
        for name in ("SIGTERM", "SIGINT"):
            with contextlib.suppress(NotImplementedError):  # Windows
                asyncio.get_running_loop().add_signal_handler(getattr(signal, name), relay.cancel)
        await asyncio.wait([relay])
        self._is_closing = True
        await self._server.stop(at_once=True)
        self._server_ended("was stopped")  # even if its last output is stuck behind a client that does not read
        marked = asyncio.ensure_future(self._calls.drain())
        unfinished: list[asyncio.Future[Any]] = [*self._tasks, marked, self._client.write(b"")]
        await asyncio.wait(unfinished, timeout=_CLOSING_SECONDS)
        if not relay.cancelled():
            relay.result()

    async def _relay(self, lines: Inlet) -> None:
        async for line in lines:
            await self._from_client(line)
        self._is_closing = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):  # calls that came in time still reach the server
                while not all(each.attempt or each.is_answered for each in self._exchanges.values()):
                    await asyncio.sleep(0.01)
        await self._server.stop()

    async def _tell(self, line: bytes) -> bool:
        """A client that is shutting us down may discard what we write, so that does not count as telling it."""
        was_open = not self._is_closing
        return await self._client.write(line) and was_open

    def _refuse(self, id: wire.Id | None, code: int, text: str) -> None:
        is_taken = id in self._exchanges or id in self._requests  # the error must not pass for that request's
        self._client.write(wire.error(None if is_taken else id, code, text).line)

    # From the client

    async def _from_client(self, line: bytes | Oversized) -> None:
        if isinstance(line, Oversized):
            self._refuse(wire.id_at_edge(line), wire.INVALID_REQUEST, f"The message was not sent: {self._too_long}.")
        elif messages := wire.parse(line):
            await self._forward(line, messages)
        elif line.strip():  # not passed on: a server that could read it might find an unguarded tool call there
            self._refuse(wire.id_at_edge(line), wire.PARSE_ERROR, "The message was not sent: it is not valid JSON-RPC.")

    async def _forward(self, line: bytes, messages: list[wire.Message]) -> None:
        is_request = any(each.method and "id" in each.fields for each in messages)
        if is_request and not all(each.method == "tools/call" for each in messages):
            try:
                await self._server.ready()
            except surefoot.NotApplied as error:
                for each in messages:
                    if each.method and "id" in each.fields:
                        self._refuse(each.id, wire.INTERNAL_ERROR, str(error))
                return
        for passed in _left_over(line, messages, self._take_request):
            self._server.write(passed)

    def _take_request(self, message: wire.Message) -> bool:
        """Returns whether the message is ours to deal with."""
        if message.method == "notifications/cancelled":
            return self._take_cancel(message)
        if message.method and message.id in self._exchanges:
            self._refuse(None, wire.INVALID_REQUEST, f"The id {message.id!r} belongs to an earlier call. Use another.")
            return True
        if message.method == "tools/call":
            self._call_tool(message)
            return True
        if message.method and message.id is not None:
            self._requests[message.id] = message.method
        self._server.note(message)
        return False

    def _take_cancel(self, message: wire.Message) -> bool:
        id = wire.as_id(message.params.get("requestId"))
        self._requests.pop(id, None)
        self._calls.cancelled_too_late(id)
        if id in self._exchanges:
            self._exchanges[id].cancel(message)
        return id in self._exchanges

    def _call_tool(self, request: wire.Message) -> None:
        name, arguments = request.params.get("name"), request.params.get("arguments")
        if request.id is None or request.id in self._requests:
            self._refuse(None, wire.INVALID_REQUEST, "tools/call needs an id that no other request has.")
        elif not (isinstance(name, str) and isinstance(arguments, dict | None)):
            self._refuse(request.id, wire.INVALID_PARAMS, "tools/call needs a name, and arguments that are an object.")
        else:
            exchange = self._exchanges[request.id] = Exchange(request, self._server, self._policy.hold_errors)
            task = asyncio.ensure_future(self._carry(exchange))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _carry(self, exchange: Exchange) -> None:
        try:
            await self._calls.answer(exchange)
        finally:
            del self._exchanges[exchange.request.id]

    # From the server

    async def _from_server(self, line: bytes | Oversized) -> None:
        if isinstance(line, Oversized):
            log.warning("A message from the server was dropped: %s.", self._too_long)
            self._lose(wire.id_at_edge(line), f"The MCP server's reply was dropped: {self._too_long}")
            return
        messages = wire.parse(line)
        if not messages and (id := wire.id_at_edge(line)) in self._exchanges:
            self._lose(id, "The MCP server's reply is not valid JSON-RPC")
            return
        for passed in _left_over(line, messages, self._take_reply):
            await self._client.write(passed)

    def _take_reply(self, message: wire.Message) -> bool:
        """Returns whether the message is to be kept from the client."""
        if message.method == "notifications/progress":
            token = wire.as_id(message.params.get("progressToken"))
            for exchange in self._exchanges.values():
                if exchange.token == token and not exchange.is_answered:
                    exchange.progress(message.params)
            return isinstance(token, str) and token.startswith(OWN_TOKEN)
        if message.method == "notifications/tools/list_changed":
            self._policy.forget()
        elif message.method is None and message.id in self._exchanges:
            self._exchanges[message.id].receive(message)
            return True
        elif message.method is None and self._requests.pop(message.id, None) == "tools/list":
            self._policy.learn(message.result)
        return False

    def _server_ended(self, how: str) -> None:
        if not self._is_closing:
            log.warning("The MCP server %s. The next request starts it again.", how)
        for id in [*self._exchanges, *self._requests]:
            self._lose(id, f"The MCP server {how} before it replied")

    def _lose(self, id: wire.Id | None, why: str) -> None:
        if id in self._exchanges:
            self._exchanges[id].receive(why)
        elif self._requests.pop(id, None):
            self._refuse(id, wire.INTERNAL_ERROR, f"{why}.")

    @property
    def _too_long(self) -> str:
        return f"it is over {self._limit:,} bytes. Raise --max-message-bytes of `surefoot mcp`"


def _left_over(line: bytes, messages: list[wire.Message], take: Callable[[wire.Message], bool]) -> list[bytes]:
    """What is to be passed on. A batch is split only if some of it is taken."""
    rest = [each.line for each in messages if not take(each)]
    return [line] if len(rest) == len(messages) else rest
