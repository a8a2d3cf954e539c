"""Carries out Pydantic AI's units of work as steps and effects."""

import contextlib
import copy
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic_ai import RunContext, exceptions
from pydantic_ai._utils import override_now_utc
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolReturnPart
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_ai.usage import RunUsage

import surefoot
from surefoot.integrations import _tools
from surefoot.integrations._answers import HELD, Answer
from surefoot.integrations._guard import ToolCall
from surefoot.integrations._steps import Body, Steps
from surefoot.integrations._tools import Tools
from surefoot.integrations._unnamed import UnnamedRun
from surefoot.integrations._where import in_a_body, in_workflow
from surefoot.integrations.pydantic_ai import _ids, _outcomes
from surefoot.integrations.pydantic_ai._history import Asked, History, calls_in
from surefoot.integrations.pydantic_ai._outcomes import CODEC, as_data

_KEPT_TYPES = (exceptions.AgentRunError, exceptions.UserError, exceptions.ModelRetry, exceptions.ToolFailed)


@dataclass
class _AgentRun:
    answered: dict[str, tuple[Answer, str]] = field(default_factory=dict)  # by call id, with the tool's name
    held: dict[str | None, Exception] = field(default_factory=dict)
    time: datetime | None = None  # in a workflow: when the run began, or the model last responded
    has_recalled: bool = False
    unnamed: UnnamedRun | None = None

    def now(self) -> datetime:
        """The clock that stamps messages. A replay must stamp them alike, or it could not pass them to a call."""
        return self.time if self.time and in_workflow() else datetime.now(UTC)


_agent_run: ContextVar[_AgentRun] = ContextVar("surefoot.agent_run")


def _this_run() -> _AgentRun:
    return _agent_run.get(None) or _AgentRun()


def stop_if_held() -> None:
    """A hook may have turned an unknown outcome into an ordinary result or error, which the model must not get."""
    for error in _this_run().held.values():
        raise error


def note_response(response: ModelResponse) -> None:
    if time := (run := _this_run()).time:
        run.time = max(time, response.timestamp.astimezone(UTC))


class Units:
    def __init__(self, tools: Tools, model_options: Mapping[str, Any] | None) -> None:
        self.tools = tools
        self._steps = Steps(tools.app, model_options, _KEPT_TYPES)

    async def step(self, name: str, body: Body, facts: tuple[Any, ...], *, is_model: bool = False) -> Any:
        return await (self._steps.model_request if is_model else self._steps.run)(name, _place(facts), body)

    @contextlib.asynccontextmanager
    async def agent_run(self, ctx: RunContext[Any]) -> AsyncIterator[None]:
        """The conversation keeps a tool's outcome only if the agent's run returns."""
        # Runs that an earlier release began have no record of their time, nor of interrupted calls.
        is_new = surefoot.patched("surefoot.messages")
        this_run = _AgentRun(time=surefoot.now() if is_new and in_workflow() else None, has_recalled=not is_new)
        if _ids.is_shared(ctx.conversation_id):
            this_run.unnamed = UnnamedRun("conversation_id", ctx.agent and ctx.agent.name, ctx.prompt, ctx.deps)
        token = _agent_run.set(this_run)
        try:
            with override_now_utc(this_run.now):
                yield
            stop_if_held()
        finally:
            _agent_run.reset(token)

        async def mark() -> None:
            for answer, tool in this_run.answered.values():
                await self.tools.delivered(answer, tool)

        if this_run.answered and not in_a_body():
            await self._steps.run("surefoot.delivered", ctx.run_id, mark)

    async def recall(self, ctx: RunContext[Any], messages: list[ModelMessage]) -> None:
        """Give calls that an earlier run left "interrupted" their true outcomes, in place. Once for each run."""
        this_run = _this_run()
        interrupted = [each for each in calls_in(messages) if each.outcome == "interrupted"]
        was_done, this_run.has_recalled = this_run.has_recalled, True
        if was_done or not interrupted:
            return

        async def outcomes() -> list[Any]:
            return [await self._recalled(ctx, asked) for asked in interrupted]

        found = await (self._steps.run("surefoot.recall", ctx.run_id, outcomes) if in_workflow() else outcomes())
        for asked, outcome in zip(interrupted, found, strict=True):
            if outcome is not None and isinstance(part := asked.answer, ToolReturnPart):
                _tell(part, outcome)

    async def _recalled(self, ctx: RunContext[Any], asked: Asked) -> dict[str, Any] | None:
        arguments = as_data(asked.call.args_as_dict())
        answer = await self.tools.recall(ToolCall(_conversation(ctx), asked.call.tool_name, arguments, asked.id))
        if answer is None or _tools.is_pause(answer.error):
            return None
        return _outcomes.from_answer(answer) if answer.run_id else {"kind": "unknown", "message": str(answer.error)}

    async def call_tool(
        self, name: str, arguments: dict[str, Any], ctx: RunContext[Any], tool: Any, body: Body, kind: str
    ) -> Any:
        if not in_workflow():
            return await self._call_tool(name, arguments, ctx, tool, body, kind)
        # What the tool adds to the usage, as by running another agent, is recorded with its outcome. It adds to a
        # copy, since other tools run beside it.
        total = ctx.usage

        async def counted() -> Any:
            before = copy.deepcopy(total)
            ctx.usage = own = copy.deepcopy(total)
            outcome = await body()
            used = own - before
            return outcome | {"usage_delta": CODEC.dump(RunUsage, used)} if used.has_values() else outcome

        try:
            outcome = await self._call_tool(name, arguments, ctx, tool, counted, kind)
        finally:
            ctx.usage = total
        if used := outcome.get("usage_delta"):
            total.incr(CODEC.load(RunUsage, used))
        return outcome

    async def _call_tool(
        self, name: str, arguments: dict[str, Any], ctx: RunContext[Any], tool: Any, body: Body, kind: str
    ) -> Any:
        history = History(ctx, _this_run().answered)
        name, place = history.tool_name or name, _place((ctx,))
        if not self.tools.is_effect(name, _function(tool)):
            return await self._steps.read_only_tool(name, arguments, place, body, self.tools.options(name))

        async def send() -> Any:
            with _outcomes.raised() as errors:
                outcome = await body()
            if outcome["kind"] == "approval_required":  # a deferred call is not run again, and may have begun its work
                raise _tools.pause("The tool paused to ask for approval.", outcome=outcome)
            if outcome["kind"] in ("model_retry", "tool_failed"):
                self.tools.raise_if_lost(name, outcome["message"], errors[-1] if errors else None)
            if outcome["kind"] == "validation_error":
                _raise_if_from_the_body(outcome, arguments, kind)
            return _outcomes.stored(outcome)

        definition = getattr(tool, "tool_def", tool)  # a dynamic toolset gives that alone
        defaults = _tools.defaults(definition.parameters_json_schema.get("properties", {}))
        data = as_data(arguments)
        if history.arguments is not None and history.arguments.keys() <= data.keys():  # a factory's is in no schema
            defaults |= {name: data[name] for name in data.keys() - history.arguments.keys()}
        call = ToolCall(_conversation(ctx), name, data, history.call_id, ctx.tool_call_id, defaults)
        if refusal := self.tools.ambiguity(call, _this_run().unnamed, history.has):
            _this_run().held[ctx.tool_call_id] = refusal
            raise refusal
        answer = await self.tools.call(call, send, history.seen, partial(self._steps.claim, place))
        if pause := getattr(answer.error, "outcome", None):
            return pause
        _this_run().answered[history.call_id] = answer, name
        return _outcomes.from_answer(answer)


def _conversation(ctx: RunContext[Any]) -> str:
    return ctx.conversation_id or ctx.run_id or ""


def _tell(part: ToolReturnPart, outcome: dict[str, Any]) -> None:
    """An unknown call stays "interrupted", so that a later run asks again."""
    if "result" in outcome:
        value = _outcomes.returned(outcome)
        part.content, part.outcome = getattr(value, "return_value", value), "success"
    elif "message" in outcome:
        part.content, part.outcome = outcome["message"], "interrupted" if outcome["kind"] == "unknown" else "failed"


def _function(tool: Any) -> object:
    tools = getattr(getattr(tool, "toolset", None), "tools", None)
    own = tools.get(getattr(tool, "original_name", None) or tool.tool_def.name) if isinstance(tools, dict) else None
    return getattr(own, "function", None)


def _place(facts: tuple[Any, ...]) -> list[Any]:
    """Where in an agent's run a unit is."""
    for fact in facts:
        if isinstance(fact, RunContext):
            return [fact.run_id, fact.run_step, *filter(None, [fact.tool_call_id])]
    return [[getattr(fact, name, None) for name in ("event_kind", "tool_call_id")] for fact in facts]


def _raise_if_from_the_body(outcome: dict[str, Any], arguments: dict[str, Any], toolset_kind: str) -> None:
    """Pydantic AI makes a retry prompt of a `ValidationError`, though the tool may have acted before it.

    Only a dynamic toolset checks the arguments inside the unit.
    """
    inputs = [error["input"] == arguments or (error["loc"] or [None])[0] in arguments for error in outcome["errors"]]
    if toolset_kind != "dynamic" or not all(inputs):
        raise ValueError(f"A {outcome['title']} did not validate: {outcome['errors']}")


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
        except HELD as error:
            held[ctx.tool_call_id] = error
            raise

    async def _guarded(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        call = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        tools = self.units.tools
        if not in_workflow() and not tools.is_effect(History(ctx).tool_name or name, _function(tool)):
            return await call()
        live: list[tuple[Any, Any]] = []

        async def body() -> Any:
            value, outcome = await _outcomes.outcome_of(call())
            live.append((value, outcome))
            return outcome

        outcome = await self.units.call_tool(name, tool_args, ctx, tool, body, "function")
        if live and not in_workflow() and outcome["kind"] == "tool_return" == live[-1][1]["kind"]:
            return live[-1][0]  # nothing replays this run, so the value need not pass through JSON
        return _outcomes.returned(outcome)
