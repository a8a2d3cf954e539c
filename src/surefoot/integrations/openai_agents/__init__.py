"""A runner for the OpenAI Agents SDK. See docs/frameworks.md."""

# ruff: noqa: E402
from surefoot.integrations._extras import require

require("openai-agents")

import asyncio
import contextlib
import contextvars
import json
import threading
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any

import openai
from agents import (
    Agent,
    AgentsException,
    Runner,
    RunResult,
    RunResultStreaming,
    RunState,
    ToolApprovalItem,
)
from pydantic_core import to_jsonable_python

import surefoot
from surefoot.integrations._intercept import intercept
from surefoot.integrations._steps import Steps, run_agent
from surefoot.integrations._tools import ToolOptions, Tools
from surefoot.integrations._where import in_workflow
from surefoot.integrations.openai_agents import _hooks, _results
from surefoot.integrations.openai_agents._models import HOSTED
from surefoot.integrations.openai_agents._runs import AgentRun, conversation_of

__all__ = ["SurefootRunner"]

_KEPT_TYPES = (AgentsException, openai.APIError)
_IN_THE_STATE = ("context", "conversation_id", "previous_response_id")  # a resumed run has these from its `RunState`

_threads = threading.local()

_hooks.install()


class SurefootRunner:
    """Takes the place of `Runner`, and makes each tool call an effect, but for the tools named in `read_only`.

    `options` maps a tool's name to its options. In a workflow, model requests, read-only tools and a session's reads
    and writes are steps, and the SDK's approvals are the run's. `model_options` are those of `@app.step`.
    """

    def __init__(
        self,
        app: surefoot.App | None = None,
        *,
        read_only: Collection[str] = (),
        options: Mapping[str, ToolOptions] | None = None,
        model_options: Mapping[str, Any] | None = None,
        stream: bool = False,
    ) -> None:
        self._tools = Tools(app, read_only, options)
        self._steps = Steps(self._tools.app, model_options, _KEPT_TYPES)
        # Not the options under "*": what they promise of the program's tools, such as keys, holds for no model.
        for_an_effect = {name: value for name, value in (model_options or {}).items() if name != "match"}
        hosted: Any = {**for_an_effect, "hold_tool": True, **(options or {}).get(HOSTED, {})}
        self._hosted = Tools(self._tools.app, (), {HOSTED: hosted})
        self._is_streaming = stream

    async def durable_run(self, agent: Agent[Any], id: str, input: Any, /, **kwargs: Any) -> RunResult:
        """`run` as a workflow under `id`. Call it again to resume the run, or to get its stored result."""
        if isinstance(input, RunState):
            raise surefoot.Invalid("durable_run takes no RunState. To resume, call it again with the first input.")
        results: list[RunResult] = []

        async def run() -> Any:
            results.append(await self.run(agent, input, **kwargs))
            return _results.stored(results[-1])

        stored = await run_agent(self._tools.app, agent.name, id, to_jsonable_python(input), run, _KEPT_TYPES)
        return results[-1] if results else await _results.revived(stored, agent, kwargs.get("context"))

    async def run(self, starting_agent: Agent[Any], input: Any, **kwargs: Any) -> RunResult:
        """As `Runner.run`. In a workflow it asks for each approval itself, and so returns no interruptions."""
        run = self._new_run(starting_agent, input, kwargs)
        async with run.finishing():
            result: RunResult = await self._until_interrupted(run, starting_agent, input, kwargs)
            while result.interruptions and in_workflow():
                run.stop_if_held()
                state = result.to_state()
                answers = await asyncio.gather(*map(_ask, result.interruptions))
                for item, is_approved in zip(result.interruptions, answers, strict=True):
                    (state.approve if is_approved else state.reject)(item)
                rest = {name: value for name, value in kwargs.items() if name not in _IN_THE_STATE}
                result = await self._until_interrupted(run, starting_agent, state, rest)
        return result

    def run_sync(self, starting_agent: Agent[Any], input: Any, **kwargs: Any) -> RunResult:
        """As `Runner.run_sync`. A thread keeps its loop, to which the model's client has tied its connections."""
        loop: asyncio.Runner = vars(_threads).setdefault("loop", asyncio.Runner())
        return loop.run(self.run(starting_agent, input, **kwargs), context=contextvars.copy_context())

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **kwargs: Any) -> RunResultStreaming:
        """As `Runner.run_streamed`. Approvals come back as its `interruptions`."""
        run = self._new_run(starting_agent, input, kwargs)

        async def events(result: RunResultStreaming, stream_events: Any) -> AsyncIterator[Any]:
            async with run.finishing(), contextlib.aclosing(stream_events()) as stream:
                async for event in stream:
                    yield event

        with run.entered():  # the SDK's task takes the context with it
            result = Runner.run_streamed(starting_agent, input, **kwargs)
        intercept(result, "stream_events", events)
        return result

    def _new_run(self, agent: Agent[Any], input: Any, kwargs: Mapping[str, Any]) -> AgentRun:
        return AgentRun(self._tools, self._hosted, self._steps, *conversation_of(agent, input, kwargs))

    async def _until_interrupted(self, run: AgentRun, agent: Agent[Any], input: Any, kwargs: dict[str, Any]) -> Any:
        with run.entered():
            if not self._is_streaming:
                return await Runner.run(agent, input, **kwargs)
            streamed = Runner.run_streamed(agent, input, **kwargs)
        async for _ in streamed.stream_events():
            pass
        return streamed


async def _ask(item: ToolApprovalItem) -> bool:
    arguments: Any = item.arguments
    with contextlib.suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    if arguments is None:  # a shell or patch call, whose whole item says what it would do
        arguments = to_jsonable_python(item.raw_item, exclude_none=True)
    details = {"agent": item.agent.name, "arguments": arguments}
    return bool(await surefoot.aio.approval(item.qualified_name or "tool", details=details))
