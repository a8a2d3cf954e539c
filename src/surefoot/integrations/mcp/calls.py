"""Gives a tool call its run, and tells the client what came of it."""

import asyncio
import contextlib
import json
import logging
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import surefoot
from surefoot.integrations._answers import Answer, do_not_retry
from surefoot.integrations._guard import Guard, ToolCall
from surefoot.integrations._registry import registered
from surefoot.integrations._tool_hold import ToolHold
from surefoot.integrations.mcp import wire
from surefoot.integrations.mcp.exchange import Exchange
from surefoot.integrations.mcp.policy import Policy

log = logging.getLogger("surefoot.mcp")

_LATE_REPLY_SECONDS = 3600.0
_REMEMBERED_ANSWERS = 1000
_POLL_SECONDS = 0.05
_POLLS_FOR_A_RECEIPT = 200


class Calls:
    """`tell` writes a line to the client, and says whether the client was there to read it."""

    def __init__(self, app: surefoot.App, policy: Policy, tell: Callable[[bytes], Awaitable[bool]]) -> None:
        self._app = app
        self._policy = policy
        self._tell = tell
        self._guard = Guard(app)
        self._marking: dict[str, asyncio.Future[None]] = {}  # by series: the last change to what the client has seen
        self._answered: dict[wire.Id | None, str] = {}  # the run of each recent request
        self._untold: dict[str, Any] = {}  # results by run: the record of a cancelled run shows only short ones

    async def answer(self, exchange: Exchange) -> None:
        """Returns once the client has its answer, and the server's reply has come or is no longer expected."""
        is_effect = not self._policy.is_repeatable(exchange.tool)
        cancelling = asyncio.ensure_future(self._cancel_with_the_client(exchange))
        try:
            await (self._as_effect(exchange) if is_effect else self._as_step(exchange))
        except Exception as error:  # the store, or arguments that cannot be stored
            is_ours = isinstance(error, surefoot.Error)
            log.warning("The call of %r cannot be recorded: %r", exchange.tool, error, exc_info=not is_ours)
            if exchange.attempt:
                await self._say(exchange, "unknown", f"Do not retry. The call may or may not have happened. {error}")
            else:
                await self._say(exchange, "not_sent", f"The call was not sent, because it cannot be recorded. {error}")
        finally:
            cancelling.cancel()
        if exchange.attempt and not exchange.reply.done():
            await asyncio.wait([exchange.reply], timeout=_LATE_REPLY_SECONDS)
            exchange.receive("No reply came within an hour")
        if is_effect and exchange.is_called_off and exchange.heard:
            await self._see_receipt_stored(exchange)

    async def _cancel_with_the_client(self, exchange: Exchange) -> None:
        await asyncio.wait([exchange.cancelled])
        if exchange.run_id and not exchange.reply.done():
            try:
                await (await self._app.aio.get(exchange.run_id)).aio.cancel(by="the MCP client")
            except surefoot.Error as error:
                if not exchange.reply.done():
                    log.warning("The cancel of run %r cannot be recorded: %r", exchange.run_id, error)

    def cancelled_too_late(self, id: wire.Id | None) -> None:
        """The client's cancel crossed our answer, which it will ignore. So its next identical call is no repeat."""
        if run_id := self._answered.pop(id, None):
            self._mark(run_id, lambda: self._guard.undelivered(run_id))

    async def drain(self) -> None:
        if self._marking:
            await asyncio.wait(self._marking.values())

    # Effects

    async def _as_effect(self, exchange: Exchange) -> None:
        call = ToolCall(self._policy.name, exchange.tool, exchange.arguments)
        # The client can call again before we have learnt that it got the last answer.
        if marks := [mark for series, mark in self._marking.items() if series.startswith(call.prefix)]:
            await asyncio.wait(marks)
        hold = ToolHold(self._guard, call, self._guard.is_told) if self._policy.hold_tool else None
        if hold and (refusal := await hold.refusal(None)):
            await self._say(exchange, "not_sent", refusal)
            return
        try:
            answer = await self._guard.call(call, lambda: self._attempt(exchange, hold), **self._policy.supervision)
        except (surefoot.OutcomeUnknown, surefoot.Blocked) as held:
            await self._hold(exchange, held)
            return
        reply = exchange.accepted or self._from_record(exchange, answer)
        if reply.is_refusal:  # the same run will send it again
            await self._send(exchange, reply)
        else:
            await self._mark(answer.run_id, lambda: self._deliver(exchange, reply, answer.run_id))

    async def _attempt(self, exchange: Exchange, hold: ToolHold | None) -> Any:
        if hold:
            await hold.enter()
        result = await exchange.send()
        if exchange.is_called_off:
            self._untold[exchange.run_id] = result
        return result

    async def _hold(self, exchange: Exchange, held: surefoot.Error) -> None:
        text = do_not_retry(held)
        log.warning("%s", text if text.isprintable() else ascii(text))
        if exchange.accepted:  # it is only the result that cannot be stored
            await self._send(exchange, exchange.accepted)
        else:
            await self._say(exchange, "unknown", text, getattr(held, "run_id", exchange.run_id or None))

    async def _deliver(self, exchange: Exchange, reply: wire.Message, run_id: str) -> None:
        if not exchange.cancelled.done():
            self._answered[exchange.request.id] = run_id
        if len(self._answered) > _REMEMBERED_ANSWERS:
            del self._answered[next(iter(self._answered))]
        if await self._send(exchange, reply):
            self._untold.pop(run_id, None)
            await self._guard.delivered(run_id)

    def _mark(self, run_id: str, change: Callable[[], Awaitable[None]]) -> asyncio.Future[None]:
        """Make the changes of one series in order."""
        series = run_id.rpartition("/")[0]
        earlier = self._marking.get(series)

        async def in_turn() -> None:
            try:
                if earlier:
                    await asyncio.wait([earlier])
                await change()
            except surefoot.Error as error:
                log.warning("What the client has seen of run %r cannot be recorded: %r", run_id, error)
            finally:
                if self._marking.get(series) is marking:
                    del self._marking[series]

        marking = self._marking[series] = asyncio.ensure_future(in_turn())
        return marking

    async def _see_receipt_stored(self, exchange: Exchange) -> None:
        """Nothing else waits for a late receipt's commit, and the proxy may be about to exit."""
        with contextlib.suppress(surefoot.Error):
            for _ in range(_POLLS_FOR_A_RECEIPT):
                run = await (await self._app.aio.get(exchange.run_id)).aio.describe()
                if run["calls"][0]["attempts"][exchange.attempt - 1]["stopped"]:
                    for finding in run["findings"]:
                        log.warning("A late result of run %r shows %r.", exchange.run_id, finding)
                    return
                await asyncio.sleep(_POLL_SECONDS)
        log.warning("A late reply for run %r may not have been recorded.", exchange.run_id)

    def _from_record(self, exchange: Exchange, answer: Answer) -> wire.Message:
        """The reply to a call that an earlier send, or a person, has answered."""
        value = self._untold.get(answer.run_id) if answer.lacks_result else answer.value
        if answer.error is not None:
            return _reply(exchange, "failed", wire.text_result(str(answer.error), isError=True), answer.run_id)
        if value is None:
            # A client rejects a success that does not fit the tool's output schema, and the model would not see why.
            is_error = self._policy.may_have_output_schema(exchange.tool)
            text = "Do not retry. The call was applied, but its result is not on record."
            value = wire.text_result(text, isError=is_error)
        elif not isinstance(wire.as_object(value).get("content"), list) and "task" not in wire.as_object(value):
            structured = value if isinstance(value, dict) else {"result": value}
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            value = wire.text_result(text, structuredContent=structured)
        return _reply(exchange, "applied", value, answer.run_id)

    # Tools that are safe to call again

    async def _as_step(self, exchange: Exchange) -> None:
        run_id = f"{self._policy.name}/{exchange.tool}/{uuid.uuid4().hex[:16]}"
        workflow = registered(self._app, "workflow", f"{exchange.tool} (repeatable)", {}, self._register_step)
        try:
            await workflow.run(run_id, exchange, exchange.arguments)
        except Exception as error:
            if not exchange.attempt and not isinstance(error, surefoot.NotApplied):
                raise
            if exchange.heard is None:
                text = f"The call got no result, and is safe to make again. {error}"
                await self._say(exchange, "no_result", text, run_id)
        if exchange.heard:
            await self._send(exchange, exchange.heard)

    def _register_step(self, name: str) -> Any:
        @self._app.step(name=f"{name} attempt", ignore=("exchange",), **self._policy.supervision)
        async def attempt(exchange: Exchange) -> Any:
            return await exchange.send()

        @self._app.workflow(name=name, ignore=("exchange",))
        async def call(exchange: Exchange, arguments: dict[str, Any]) -> None:
            await attempt(exchange)

        return call

    # Answering

    async def _say(self, exchange: Exchange, outcome: str, text: str, run_id: str | None = None) -> None:
        await self._send(exchange, _reply(exchange, outcome, wire.text_result(text, isError=True), run_id))

    async def _send(self, exchange: Exchange, reply: wire.Message) -> bool:
        was_answered, exchange.is_answered = exchange.is_answered, True
        return not (was_answered or exchange.cancelled.done()) and await self._tell(reply.line)


def _reply(exchange: Exchange, outcome: str, result: dict[str, Any], run_id: str | None) -> wire.Message:
    """A tool's result rather than a protocol error, because clients show results to the model."""
    meta = wire.as_object(result.get("_meta")) | {"surefoot/outcome": outcome, "surefoot/run": run_id}
    return wire.message(id=exchange.request.id, result={"resultType": "complete", **result, "_meta": meta})
