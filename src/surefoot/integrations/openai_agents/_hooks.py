"""The places where Surefoot stands in the SDK's way, which has no interface for a durable engine.

Copies of agents and tools will not do: an agent tool runs the agent that it was made from, a guardrail calls `Runner`
itself, and a resumed run goes back to the agent's own tools. So a few of the SDK's functions are wrapped, once. Each
passes straight through unless a `SurefootRunner` is running. They are not public, so the SDK's version is pinned.
"""

import functools
from collections.abc import Callable
from typing import Any

from agents.agent import AgentBase
from agents.run import AgentRunner
from agents.run_internal import run_loop, tool_execution

from surefoot.integrations.openai_agents import _models, _sessions, _tool_calls
from surefoot.integrations.openai_agents._runs import AgentRun, current_run


@functools.cache
def install() -> None:
    _wrap(AgentRunner, "run", _run)
    _wrap(AgentRunner, "run_streamed", _run_streamed)
    _wrap(AgentBase, "get_all_tools", _get_all_tools)
    _wrap(run_loop, "get_model", _get_model)
    _wrap(tool_execution, "_invoke_function_tool_with_metadata", _tool_calls.call_function)


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run = current_run()
        return real(*args, **kwargs) if run is None else around(run, real, *args, **kwargs)

    setattr(owner, name, wrapper)


async def _run(run: AgentRun, real: Any, runner: Any, starting_agent: Any, input: Any, **kwargs: Any) -> Any:
    _sessions.record(kwargs.get("session"))
    with run.inner(input).entered():
        return await real(runner, starting_agent, input, **kwargs)


def _run_streamed(run: AgentRun, real: Any, runner: Any, starting_agent: Any, input: Any, **kwargs: Any) -> Any:
    _sessions.record(kwargs.get("session"))
    with run.inner(input).entered():
        return real(runner, starting_agent, input, **kwargs)


async def _get_all_tools(run: AgentRun, real: Any, agent: Any, run_context: Any) -> Any:
    _tool_calls.guard_servers(agent.mcp_servers)
    tools = await real(agent, run_context)
    _tool_calls.guard_local_tools(run, tools)
    return tools


def _get_model(run: AgentRun, real: Any, agent: Any, run_config: Any) -> Any:
    return _models.RecordedModel(run, agent.name, real(agent, run_config))
