"""Carries out Pydantic AI's units of work as steps and effects.

A tool's outcome has the form that Pydantic AI gives its durable engines: a dict with a "kind", in which the
framework's control-flow exceptions are data.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_ai import RunContext, exceptions
from pydantic_ai.durable_exec import JSON_CODEC, CallToolResult
from pydantic_ai.messages import ModelResponse, RetryPromptPart, ToolReturn, ToolReturnPart
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_core import to_jsonable_python

import surefoot
from surefoot.integrations import _tools
from surefoot.integrations._guard import Answer, ToolCall, in_workflow
from surefoot.integrations._lost_replies import raise_if_lost
from surefoot.integrations._registry import registered
from surefoot.integrations._tools import Tools

Body = Callable[[], Awaitable[Any]]

_KEPT_TYPES = (exceptions.AgentRunError, exceptions.UserError, exceptions.ModelRetry, exceptions.ToolFailed)
_STEP_OPTIONS = ("retries", "backoff", "deadline", "timeout", "grace", "on_stall")


@dataclass
class _AgentRun:
    """Its calls so far, by call id."""

    answered: dict[str, tuple[Answer, str]] = field(default_factory=dict)  # with the tool's name
    held: dict[str | None, Exception] = field(default_factory=dict)


_agent_run: ContextVar[_AgentRun] = ContextVar("surefoot.agent_run")


def _this_run() -> _AgentRun:
    return _agent_run.get(None) or _AgentRun()


def stop_if_held() -> None:
    """A hook may have turned an unknown outcome into an ordinary result or error, which the model must not get."""
    for error in _this_run().held.values():
        raise error


class Units:
    def __init__(self, tools: Tools, model_options: Mapping[str, Any]) -> None:
        if unknown := set(model_options) - set(_STEP_OPTIONS):
            raise surefoot.Invalid(f"model_options has no {unknown.pop()!r}. It takes: {', '.join(_STEP_OPTIONS)}.")
        surefoot.App().step(**model_options)  # checks the values
        self.tools = tools
        self._model_options = model_options

    async def step(self, name: str, body: Body, facts: tuple[Any, ...], *, is_model: bool = False) -> Any:
        return await self._step(name, _place(facts), body, self._model_options if is_model else {})

    async def _step(self, name: str, place: Any, body: Body, options: Mapping[str, Any]) -> Any:
        async def unit(place: Any, body: Any) -> Any:
            return await body()

        def register(name: str) -> Any:
            return self.tools.app.step(name=name, ignore=("body",), raises=_KEPT_TYPES, **options)(unit)

        return await registered(self.tools.app, "step", name, options, register)(place, body)

    @contextlib.asynccontextmanager
    async def agent_run(self, ctx: RunContext[Any]) -> AsyncIterator[None]:
        """The conversation keeps a tool's outcome only if the agent's run returns."""
        this_run = _AgentRun()
        token = _agent_run.set(this_run)
        try:
            yield
            stop_if_held()
        finally:
            _agent_run.reset(token)

        async def mark() -> None:
            for answer, tool in this_run.answered.values():
                await self.tools.delivered(answer, tool)

        if this_run.answered and not _in_a_body():  # a step may be tried again, with its conversation from the start
            await self._step("surefoot.delivered", ctx.run_id, mark, {})

    async def call_tool(
        self, name: str, arguments: dict[str, Any], ctx: RunContext[Any], tool: Any, body: Body, kind: str
    ) -> Any:
        history = _History(ctx)
        name, place = history.tool_name or name, _place((ctx,))
        if not self.tools.is_effect(name, _function(tool)):
            options = {key: value for key, value in self.tools.options(name).items() if key in _STEP_OPTIONS}
            return await self._step(f"{name} (read-only)", place, body, options)

        async def send() -> Any:
            outcome = await body()
            if outcome["kind"] == "approval_required":  # a deferred call is not run again, and may have begun its work
                raise _tools.pause("The tool paused to ask for approval.", outcome=outcome)
            _raise_if_unknown(outcome, arguments, kind)
            is_plain = outcome["kind"] == "tool_return" and not any(
                outcome[key] for key in outcome.keys() - {"kind", "result"}
            )
            return _tools.plain(outcome["result"]) if is_plain else _tools.tagged("outcome", outcome)

        call = ToolCall(ctx.conversation_id or ctx.run_id or "", name, _as_data(arguments), history.call_id)
        record = partial(self._step, "surefoot.claim", place, options={"deadline": None})
        answer = await self.tools.call(call, send, history.seen, record)
        if pause := getattr(answer.error, "outcome", None):
            return pause
        _this_run().answered[history.call_id] = answer, name
        form, content = _tools.unpack(answer)
        if form == "error":
            return {"kind": "tool_failed", "message": content}
        return content if form == "outcome" else {"kind": "tool_return", "result": content}


def _in_a_body() -> bool:
    try:
        current = surefoot.current()
    except surefoot.NoRun:
        return False
    return bool(current.run_id) and not current.in_workflow


def _function(tool: Any) -> object:
    tools = getattr(getattr(tool, "toolset", None), "tools", None)
    own = tools.get(getattr(tool, "original_name", None) or tool.tool_def.name) if isinstance(tools, dict) else None
    return getattr(own, "function", None)


def _place(facts: tuple[Any, ...]) -> list[Any]:
    """Where in an agent's run a unit is. Its messages would say more, but they hold times, which a replay changes."""
    for fact in facts:
        if isinstance(fact, RunContext):
            return [fact.run_id, fact.run_step, *filter(None, [fact.tool_call_id])]
    return [[getattr(fact, name, None) for name in ("event_kind", "tool_call_id")] for fact in facts]


def _raise_if_unknown(outcome: dict[str, Any], arguments: dict[str, Any], toolset_kind: str) -> None:
    """Pydantic AI makes a retry prompt of some errors after which the tool may have acted."""
    raise_if_lost(outcome.get("message"))
    if outcome["kind"] == "validation_error":
        # Only a dynamic toolset checks the arguments inside the unit. Otherwise this comes from the tool's body.
        inputs = [
            error["input"] == arguments or (error["loc"] or [None])[0] in arguments for error in outcome["errors"]
        ]
        if toolset_kind != "dynamic" or not all(inputs):
            raise ValueError(f"A {outcome['title']} did not validate: {outcome['errors']}")


class _History:
    """What the run's messages say about this call and earlier ones."""

    def __init__(self, ctx: RunContext[Any]) -> None:
        self.call_id = f"{ctx.tool_call_id}@{ctx.run_id}:{ctx.run_step}"
        self.tool_name: str | None = None  # as the model knows it, with any prefix
        self._answers: dict[str, ToolReturnPart | RetryPromptPart | None] = {}
        asked: dict[str, str] = {}  # some models use the same call id in every response
        siblings: list[str] = []
        for message in ctx.messages:
            if isinstance(message, ModelResponse):
                ids = {
                    call.tool_call_id: f"{call.tool_call_id}@{message.timestamp.timestamp()}"
                    for call in message.tool_calls
                }
                asked |= ids
                self._answers |= dict.fromkeys(ids.values())
                for call in message.tool_calls:
                    if call.tool_call_id == ctx.tool_call_id:
                        self.call_id, self.tool_name, siblings = ids[call.tool_call_id], call.tool_name, [*ids.values()]
                continue
            for part in message.parts:
                if isinstance(part, ToolReturnPart | RetryPromptPart) and part.tool_call_id in asked:
                    is_outcome = getattr(part, "outcome", None) not in ("interrupted", "skipped")
                    self._answers[asked[part.tool_call_id]] = part if is_outcome else None
        self._certain = {*siblings, *_this_run().answered}

    def seen(self, call_id: str, outcome: Answer | None) -> bool | None:
        """An answer that is not the tool's own may be a hook's doing, or was patched in for a dangling call."""
        if call_id in self._certain:
            return True
        if call_id not in self._answers:
            return None
        part = self._answers[call_id]
        if part is None or outcome is None:
            return False
        form, content = _tools.unpack(outcome)
        if form == "outcome" and content["kind"] == "tool_return":
            form, content = "value", getattr(_returned(content), "return_value", content["result"])
        return True if form != "value" or _as_data(part.content) == _as_data(content) else None


def _as_data(value: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


@dataclass
class GuardedToolset(WrapperToolset[Any]):
    """Guards a toolset that Pydantic AI's own durable wrappers do not reach."""

    units: Units

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        held = _this_run().held
        held.pop(ctx.tool_call_id, None)
        try:
            return await self._guarded(name, tool_args, ctx, tool)
        except _tools.HELD as error:
            held[ctx.tool_call_id] = error
            raise

    async def _guarded(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        call = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        tools = self.units.tools
        if not in_workflow() and not tools.is_effect(_History(ctx).tool_name or name, _function(tool)):
            return await call()
        live: list[tuple[Any, Any]] = []

        async def body() -> Any:
            value, outcome = await _outcome_of(call)
            live.append((value, outcome))
            return outcome

        outcome = await self.units.call_tool(name, tool_args, ctx, tool, body, "function")
        if live and not in_workflow() and outcome["kind"] == "tool_return" == live[-1][1]["kind"]:
            return live[-1][0]  # nothing replays this run, so the value need not pass through JSON
        return _returned(outcome)


async def _outcome_of(call: Body) -> tuple[Any, dict[str, Any]]:
    try:
        value = await call()
    except exceptions.ModelRetry as error:
        return None, {"kind": "model_retry", "message": error.message}
    except exceptions.ToolFailed as error:
        return None, {"kind": "tool_failed", "message": error.message}
    except exceptions.ApprovalRequired as error:
        return None, {"kind": "approval_required", "metadata": to_jsonable_python(error.metadata)}
    except exceptions.CallDeferred as error:
        return None, {"kind": "call_deferred", "metadata": to_jsonable_python(error.metadata), "call_kind": error.kind}
    result = JSON_CODEC.dump(ToolReturn if isinstance(value, ToolReturn) else Any, value)
    return value, {"kind": "tool_return", "result": result}


def _returned(outcome: dict[str, Any]) -> Any:
    loaded = JSON_CODEC.load(CallToolResult, outcome)
    match outcome["kind"]:
        case "model_retry":
            raise exceptions.ModelRetry(loaded.message)
        case "tool_failed" | "run_cancelled":
            raise exceptions.ToolFailed(loaded.message)
        case "approval_required":
            raise exceptions.ApprovalRequired(loaded.metadata)
        case "call_deferred":
            raise exceptions.CallDeferred(loaded.metadata, kind=loaded.call_kind)
    return loaded.result
