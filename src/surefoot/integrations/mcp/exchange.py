"""One tool call on its way through the server: the body of its step or effect."""

import asyncio
import contextlib
import contextvars
import json
import uuid
from typing import Any

import surefoot
from surefoot.integrations._lost_replies import mcp_error_text, raise_if_lost
from surefoot.integrations.mcp import wire
from surefoot.integrations.mcp.pipes import settle
from surefoot.integrations.mcp.server import Server

OWN_TOKEN = f"surefoot-{uuid.uuid4().hex}-"  # starts the progress tokens that the client knows nothing of

_CANCEL_CHECK_SECONDS = 0.1
_MAX_STORED_BYTES = 4 * 1024 * 1024


class Exchange:
    def __init__(self, request: wire.Message, server: Server, hold_errors: bool) -> None:
        self.request = request
        self.tool: str = request.params["name"]
        self.arguments: dict[str, Any] = request.params.get("arguments") or {}
        self.token = wire.as_id(wire.as_object(request.params.get("_meta")).get("progressToken"))
        loop = asyncio.get_running_loop()
        self.reply: asyncio.Future[wire.Message | str] = loop.create_future()  # or why there will be none
        self.cancelled: asyncio.Future[None] = loop.create_future()  # by the client, which then wants no answer
        self.accepted: wire.Message | None = None  # the reply, if it says what happened
        self.run_id = ""  # with `attempt`, once the request has been sent
        self.attempt = 0
        self.is_called_off = False  # the server has been asked to stop
        self.is_answered = False
        self._server = server
        self._hold_errors = hold_errors
        self._body: contextvars.Context | None = None

    @property
    def heard(self) -> wire.Message | None:
        reply = self.reply.result() if self.reply.done() else None
        return reply if isinstance(reply, wire.Message) else None

    async def send(self) -> Any:
        """Returns the result to store. Any exception but `NotApplied` leaves an effect unknown.

        An effect goes on listening after the run has given up on it, so that a late result is stored as its receipt.
        """
        await self._server.ready()
        current = surefoot.current()
        if self.cancelled.done() or current.cancelled:
            raise surefoot.NotApplied("It was cancelled before it was sent.")
        line = self.request.line
        if self.token is None:
            self.token = OWN_TOKEN + uuid.uuid4().hex
            line = wire.with_progress_token(self.request, self.token)
        self._body, self.run_id, self.attempt = contextvars.copy_context(), current.run_id, current.attempt
        self._server.write(line)
        while not self.reply.done():
            try:
                await asyncio.wait([self.reply], timeout=None if self.is_called_off else _CANCEL_CHECK_SECONDS)
            except asyncio.CancelledError:
                self._call_off()
                if not current.in_effect:
                    raise
            if current.cancelled:
                self._call_off()
        return self._accept(self.reply.result())

    def _accept(self, reply: wire.Message | str) -> Any:
        if isinstance(reply, str):
            raise ConnectionError(reply)
        raise_if_lost(mcp_error_text(reply.result))
        # Asked for a task, the TypeScript SDK runs a plain tool, and then calls its result invalid parameters.
        may_have_run = "task" in self.request.params and reply.error.get("code") == wire.INVALID_PARAMS
        if reply.is_refusal and not (self.is_called_off or may_have_run):
            self.accepted = reply
            raise surefoot.NotApplied(str(reply.error.get("message", "The server asked for more input first.")))
        doubts_errors = self._hold_errors or self.is_called_off  # it may mean no more than "interrupted"
        if not reply.is_final_result or (doubts_errors and reply.result.get("isError")):
            said = reply.fields.get("error") or reply.result.get("content")
            raise RuntimeError(f"The server answered {json.dumps(said)[:500]}, which does not say how far it got")
        self.accepted = reply
        return reply.result if len(reply.line) <= _MAX_STORED_BYTES else None  # the client still gets it

    def _call_off(self) -> None:
        if not (self.is_called_off or self.reply.done()):
            params = {"requestId": self.request.id, "reason": "Surefoot stopped waiting for this call."}
            self._server.write(wire.message(method="notifications/cancelled", params=params).line)
            self.is_called_off = True

    def cancel(self, notification: wire.Message) -> None:
        if self.attempt:
            self._server.write(notification.line)
            self.is_called_off = True
        settle(self.cancelled, None)

    def progress(self, params: dict[str, Any]) -> None:
        """The supervisor ignores a report that does not rise."""
        if self._body is not None and params.get("progress") is not None:
            with contextlib.suppress(surefoot.Invalid):  # not numbers
                self._body.run(surefoot.progress, params.get("message") or "", params["progress"], params.get("total"))

    def receive(self, reply: wire.Message | str) -> None:
        """The server's reply, or the reason why there will be none."""
        if self.attempt:
            settle(self.reply, reply)
