"""Gives a tool call its run, and tells the client what came of it."""

import asyncio
import json
import logging
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import surefoot
from surefoot.integrations._guard import Answer, Guard, ToolCall
from surefoot.integrations._registry import registered
from surefoot.integrations.mcp import wire
from surefoot.integrations.mcp.exchange import Exchange, storable
from surefoot.integrations.mcp.policy import Policy

log = logging.getLogger("surefoot.mcp")

_LATE_REPLY_SECONDS = 3600.0
_REMEMBERED_ANSWERS = 1000


class Calls:
    """`tell` writes a line to the client, and says whether the client was there to read it."""

    def __init__(self, app: surefoot.App, policy: Policy, tell: Callable[[bytes], Awaitable[bool]]) -> None:
        self._app = app
        self._policy = policy
        self._tell = tell
        self._guard = Guard(app)
        self._deliveries: dict[str, asyncio.Future[None]] = {}  # by series
        self._answered: dict[wire.Id | None, tuple[str, str]] = {}  # the series and the run of each recent request
        self._unseen: dict[str, str] = {}  # for a series, the run whose answer the client threw away

    async def answer(self, exchange: Exchange) -> None:
        """Returns once the client has its answer, and any late reply has been dealt with."""
        parked = None
        try:
            if self._policy.is_repeatable(exchange.tool):
                await self._as_step(exchange)
            else:
                parked = await self._as_effect(exchange)
        except Exception as error:  # the store, or arguments that cannot be stored
            is_ours = isinstance(error, surefoot.Error)
            log.warning("The call of %r cannot be recorded: %r", exchange.tool, error, exc_info=not is_ours)
            if exchange.attempt:
                await self._say(exchange, "unknown", f"Do not retry. The call may or may not have happened. {error}")
            else:
                await self._say(exchange, "not_sent", f"The call was not sent, because it cannot be recorded. {error}")
        if exchange.attempt and not exchange.accepted:
            await asyncio.wait([exchange.reply], timeout=_LATE_REPLY_SECONDS)
            if parked:
                await self._settle_late(exchange, parked)

    def cancelled_too_late(self, id: wire.Id | None) -> None:
        """The client's cancel crossed our answer, which it will ignore. So its next identical call is no repeat."""
        if id in self._answered:
            series, run_id = self._answered.pop(id)
            self._unseen[series] = run_id

    # Effects

    async def _as_effect(self, exchange: Exchange) -> str | None:
        """Returns the run's id if the call is held."""
        call = ToolCall(self._policy.name, exchange.tool, exchange.arguments)
        series = call.series
        if series in self._deliveries:  # the client can repeat a call before we have learnt that it got the last
            await asyncio.wait([self._deliveries[series]])
        run_id = self._unseen.pop(series, None) or await self._guard.claim(call)
        try:
            answer = await self._guard.send(run_id, call, exchange.send, **self._policy.supervision)
        except (surefoot.OutcomeUnknown, surefoot.Blocked) as held:
            text = str(held) if isinstance(held, surefoot.OutcomeUnknown) else f"Do not retry. {held}"
            log.warning("%s", text if text.isprintable() else ascii(text))
            if exchange.accepted:  # it is only the result that cannot be stored
                await self._send(exchange, exchange.accepted)
            else:
                await self._say(exchange, "unknown", text, run_id)
            return run_id
        reply = exchange.accepted or self._from_record(exchange, answer)
        if reply.is_refusal:  # the same run will send it again
            await self._send(exchange, reply)
            return None
        delivery = self._deliveries[series] = asyncio.ensure_future(self._deliver(exchange, reply, series, run_id))
        try:
            await delivery
        finally:
            if self._deliveries.get(series) is delivery:
                del self._deliveries[series]
        return None

    async def _deliver(self, exchange: Exchange, reply: wire.Message, series: str, run_id: str) -> None:
        self._answered[exchange.request.id] = series, run_id
        if len(self._answered) > _REMEMBERED_ANSWERS:
            del self._answered[next(iter(self._answered))]
        if await self._send(exchange, reply):
            await self._guard.delivered(run_id)

    async def _settle_late(self, exchange: Exchange, run_id: str) -> None:
        """Only a success settles the call: after a cancel, an error may mean no more than "interrupted"."""
        reply = exchange.heard
        if reply and reply.is_final_result and not reply.result.get("isError"):
            try:
                run = (await self._app.aio.get(run_id)).aio
                await run.resolve("applied", result=storable(reply), attempt=exchange.attempt, by="the MCP server")
            except surefoot.Error as error:
                log.warning("Run %r was applied, says a late reply, but that was not recorded: %r", run_id, error)

    def _from_record(self, exchange: Exchange, answer: Answer) -> wire.Message:
        """The reply to a call that an earlier send, or a person, has answered."""
        value = answer.value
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
        workflow = registered(self._app, "repeatable tool", exchange.tool, {}, self._register_step)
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
        @self._app.step(name=f"{name} (attempt)", ignore=("exchange",), **self._policy.supervision)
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
        return not (was_answered or exchange.is_cancelled) and await self._tell(reply.line)


def _reply(exchange: Exchange, outcome: str, result: dict[str, Any], run_id: str | None) -> wire.Message:
    """A tool's result rather than a protocol error, because clients show results to the model."""
    meta = wire.as_object(result.get("_meta")) | {"surefoot/outcome": outcome, "surefoot/run": run_id}
    return wire.message(id=exchange.request.id, result={"resultType": "complete", **result, "_meta": meta})
