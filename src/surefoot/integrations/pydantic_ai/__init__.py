"""A durability capability for Pydantic AI. See docs/frameworks.md."""

# ruff: noqa: E402
from surefoot.integrations._extras import require

require("pydantic-ai-slim")

import copy
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic_ai import Agent, RunContext, exceptions
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability, WrapRunHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationId,
    EventStreamHandlerId,
    JournalCallableOperationBackend,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
)
from pydantic_ai.messages import AgentStreamEvent, ModelResponse, PartDeltaEvent, PartStartEvent
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.run import AgentRunResult
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import AbstractToolset

import surefoot
from surefoot.integrations import _where
from surefoot.integrations._steps import emit_text, report_tokens, run_agent
from surefoot.integrations._tools import ToolOptions, Tools
from surefoot.integrations.pydantic_ai import _ids
from surefoot.integrations.pydantic_ai._outcomes import CODEC
from surefoot.integrations.pydantic_ai._units import GuardedToolset, Units, note_response, stop_if_held

__all__ = ["SurefootDurability", "durable_run"]


class SurefootDurability(BaseDurabilityCapability[AgentDepsT]):
    """Makes each tool call an effect, but for the tools named in `read_only`. `options` maps a name to its options.

    In a workflow, model requests and read-only tools are steps too. `model_options` are those of `@app.step`.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="Surefoot", durable_unit_noun="step", durable_container_noun="workflow", codec=CODEC
    )

    def __init__(
        self,
        app: surefoot.App | None = None,
        *,
        read_only: Collection[str] = (),
        options: Mapping[str, ToolOptions] | None = None,
        model_options: Mapping[str, Any] | None = None,
        stream: bool = False,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=self._handle_events, name=name)
        self._units = Units(Tools(app, read_only, options), model_options)
        self._is_streaming = stream
        self._own_handler = event_stream_handler

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        named = copy.copy(self)
        named.name = self.name or agent.name or "agent"  # calls are told apart by more than this name
        return BaseDurabilityCapability.for_agent(named, agent)

    @property
    def in_durable_context(self) -> bool:
        return _where.in_workflow()

    def get_durable_operation_backend(self) -> "_Backend":
        return _Backend(self)

    def get_wrapper_toolset(self, toolset: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT]:
        """The base class leaves out toolsets that are added for one run or are of other kinds, and they act too."""
        wrapped = (super().get_wrapper_toolset(toolset) if self.in_durable_context else None) or toolset
        return wrapped.visit_and_replace(lambda leaf: GuardedToolset(leaf, self._units))

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        async with self._units.agent_run(ctx):
            return await super().wrap_run(ctx, handler=handler)

    async def before_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        stop_if_held()
        await self._units.recall(ctx, request_context.messages)
        return await super().before_model_request(ctx, request_context)

    async def after_model_request(
        self, ctx: RunContext[AgentDepsT], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        note_response(response)
        return await super().after_model_request(ctx, request_context=request_context, response=response)

    def get_run_clock(self) -> Callable[[], datetime] | None:
        """For `timeout=`. The clock that stamps messages stands still between responses."""
        return (lambda: datetime.now(UTC)) if self.in_durable_context else None

    def get_default_run_id(self) -> str | None:
        return _ids.new_run_id()

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return _ids.conversation_id(run_id)

    async def get_run_start_time(self, run_id: str) -> datetime | None:
        return surefoot.now() if self.in_durable_context else None

    async def durable_sleep(self, seconds: float) -> None:
        await surefoot.aio.sleep(max(seconds, 0))

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """True makes Pydantic AI stream every model request, which not every model can."""
        return self._is_streaming or self._own_handler is not None

    async def _handle_events(self, ctx: RunContext[AgentDepsT], events: AsyncIterable[AgentStreamEvent]) -> None:
        async def emitting() -> AsyncIterable[AgentStreamEvent]:
            async for event in events:
                _emit(event)
                yield event

        stream = emitting()
        if self._own_handler is not None:
            await self._own_handler(ctx, stream)
        async for _ in stream:
            pass


def _emit(event: AgentStreamEvent) -> None:
    """Text goes out as it is. Any other piece of a response shows that the model is moving."""
    kind: str
    if isinstance(event, PartStartEvent):
        kind, content = event.part.part_kind, getattr(event.part, "content", None)
    elif isinstance(event, PartDeltaEvent):
        kind, content = event.delta.part_delta_kind, getattr(event.delta, "content_delta", None)
    else:
        return
    if kind != "text":
        surefoot.emit({"part": kind})
    elif isinstance(content, str):
        emit_text(content)


class _Backend(JournalCallableOperationBackend[dict[str, Any]]):
    def __init__(self, capability: SurefootDurability[Any]) -> None:
        config = RoleBasedOperationConfig[dict[str, Any]](model={}, event={}, capability={}, tool={})
        super().__init__(agent_name=capability.name, default_model_id=capability.default_model_id, config=config)
        self._capability = capability

    def execution_attempt(self) -> int:
        return surefoot.current().attempt

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[Any, ...],
        config: dict[str, Any],
    ) -> object:
        units = self._capability._units
        if isinstance(operation_id, ToolsetCallToolId):
            tool_name, arguments, ctx, tool = cache_key
            return await units.call_tool(tool_name, arguments, ctx, tool, body, operation_id.toolset_kind)
        if isinstance(operation_id, EventStreamHandlerId) and self._capability._own_handler is None:
            return None
        if isinstance(operation_id, ModelRequestId):
            body = partial(_reporting_tokens, body)
        return await units.step(name, body, cache_key, is_model="Model" in type(operation_id).__name__)


async def _reporting_tokens(request: Callable[[], Awaitable[Any]]) -> object:
    result = await request()
    usage = result.get("response", result)["usage"]  # a streamed response comes with its events
    report_tokens(usage["input_tokens"], usage["output_tokens"])
    return result


async def durable_run(agent: Agent[Any, Any], id: str, prompt: Any = None, /, **kwargs: Any) -> AgentRunResult[Any]:
    """`agent.run` as a workflow under `id`. Call it again to resume the run, or to get its stored result."""
    capability = SurefootDurability.from_agent(agent)
    if capability is None:
        raise surefoot.Invalid("durable_run needs an agent built with capabilities=[SurefootDurability()].")
    app = capability._units.tools.app
    output_type = kwargs.get("output_type") or agent.output_type
    result_type = AgentRunResult[output_type if _is_annotation(output_type) else Any]  # type: ignore[valid-type,misc]
    results: list[AgentRunResult[Any]] = []

    async def run() -> Any:
        results.append(await agent.run(prompt, **kwargs))
        return CODEC.dump(result_type, results[-1])

    raises = (exceptions.AgentRunError, exceptions.UserError)
    stored = await run_agent(app, capability.name, id, JSON_CODEC.dump(Any, prompt), run, raises)
    return results[-1] if results else CODEC.load(result_type, stored)


def _is_annotation(output_type: object) -> bool:
    return isinstance(output_type, type) or hasattr(output_type, "__args__")
