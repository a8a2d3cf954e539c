"""Tool calls: function tools, the tools of local MCP servers, and the shell, patch and custom tools that run here."""

import copy
import dataclasses
import json
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from agents import (
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    ItemHelpers,
    LocalShellTool,
    ModelBehaviorError,
    ShellResult,
    ShellTool,
    ToolOriginType,
)
from agents import tool as sdk
from agents.tool_context import ToolContext
from mcp.types import Tool as McpTool
from pydantic_core import to_jsonable_python

import surefoot
from surefoot.integrations import _tools
from surefoot.integrations._answers import Answer
from surefoot.integrations._intercept import intercept
from surefoot.integrations._lost_replies import mcp_error_text, proves_refusal
from surefoot.integrations._where import in_workflow
from surefoot.integrations.openai_agents._runs import AgentRun, current_run

Result = sdk._FunctionToolInvocationResult

_EDITS = ("create_file", "update_file", "delete_file")


# Function tools, those of MCP servers included


async def call_function(
    run: AgentRun, real: Any, *, function_tool: FunctionTool, context: ToolContext[Any], arguments: str
) -> Result:
    call = _FunctionCall(run, real, function_tool, context, arguments)
    function = getattr(function_tool, "__wrapped__", None)
    if call.origin is ToolOriginType.AGENT_AS_TOOL or hasattr(function, "once"):
        with run.entered(calling=context.tool_call_id):  # what it does is recorded, and guarded, further in
            return await call.unguarded()
    if run.tools.is_effect(call.name):
        return await call.as_effect()
    return await (call.as_step() if in_workflow() else call.unguarded())


class _FunctionCall:
    def __init__(self, run: AgentRun, real: Any, tool: FunctionTool, context: ToolContext[Any], arguments: str) -> None:
        self.name = tool.qualified_name
        self.origin = getattr(sdk.get_function_tool_origin(tool), "type", None)
        self._run = run
        self._tool = tool
        self._context = context
        self._arguments = arguments
        self._invoke = partial(real, context=context, arguments=arguments)

    def _raising(self) -> FunctionTool:
        """A copy that lets its exceptions through. The tool itself makes text of them, for the model."""
        return sdk.set_function_tool_failure_error_function(copy.copy(self._tool), None)

    async def unguarded(self) -> Result:
        return await self._with_its_handler(self._invoke(function_tool=self._raising()))

    async def as_step(self) -> Result:
        async def body() -> Any:
            result = await self._invoke(function_tool=self._raising())
            return [self._as_data(result.output), result.is_sdk_generated_error]

        async def step() -> Result:
            run, place = self._run, self._run.place(self._context.tool_call_id)
            options = run.tools.options(self.name)
            return Result(*await run.steps.read_only_tool(self.name, self._arguments, place, body, options))

        return await self._with_its_handler(step())

    async def _with_its_handler(self, result: Awaitable[Result]) -> Result:
        """Any error but an unknown outcome goes to the model, as it would without Surefoot."""
        try:
            with self._run.holding():
                return await result
        except Exception as error:
            self._run.stop_if_held()
            text = await sdk.maybe_invoke_function_tool_failure_error_function(
                function_tool=self._tool, context=self._context, error=error
            )
            if text is None:
                raise
            return Result(text, is_sdk_generated_error=True)

    async def as_effect(self) -> Result:
        returned: list[Any] = []

        async def send() -> Any:
            tool = self._raising()
            tool.timeout_behavior = "raise_exception"
            try:
                returned.append((await self._invoke(function_tool=tool)).output)
            except Exception as error:
                if _refused_arguments(error) or (self.origin is ToolOriginType.MCP and proves_refusal(error)):
                    raise surefoot.NotApplied(str(error)) from error
                raise
            return _tools.plain(self._as_data(returned[-1]))

        properties = self._tool.params_json_schema.get("properties", {})
        defaults = _tools.defaults(properties)
        unstated = dict.fromkeys(properties if self._tool.strict_json_schema else ())  # it omits a default of None
        arguments, call_id = self._named(defaults), self._context.tool_call_id
        answer = await self._run.effect(self.name, arguments, call_id, send, unstated | defaults)
        if answer.error is not None:
            return Result(await self._failure(answer), is_sdk_generated_error=True)
        if returned and not in_workflow():  # nothing replays this run, so the value need not pass through JSON
            return Result(returned[-1])
        return Result(_tools.unpack(answer)[1], is_sdk_generated_error=answer.lacks_result)

    async def _failure(self, answer: Answer) -> Any:
        """The SDK's default text leaves out why, which is what the model needs. A refusal is no failure of the tool."""
        handler = sdk.resolve_function_tool_failure_error_function(self._tool)
        if handler is sdk.default_tool_error_function or not answer.run_id:
            return _tools.unpack(answer)[1]
        assert answer.error is not None
        if handler is None:
            raise answer.error
        return await _tools.awaited(handler(self._context, answer.error))

    def _named(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """What the model asked for, with defaults filled in."""
        try:
            asked = json.loads(self._arguments or "{}")
        except ValueError:
            asked = self._arguments
        return defaults | asked if isinstance(asked, dict) else {"input": asked}

    def _as_data(self, value: Any) -> Any:
        """Data that the SDK gives the model in the same words as the value itself. That is mostly its `str`."""
        is_content = ItemHelpers._convert_tool_output_as_structured(value) is not None
        data = to_jsonable_python(value, exclude_none=is_content, bytes_mode="base64", fallback=str)
        is_sent_as_json = self._tool.output_json_schema is not None or self._tool.allowed_callers
        return data if is_content or is_sent_as_json or str(data) == str(value) else str(value)


def _refused_arguments(error: Exception) -> bool:
    """Whether the SDK refused them. The same error can come from an agent that the tool ran, after it has acted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    functions = {frame.f_code.co_name for frame in frames}
    is_about_input = isinstance(error, ModelBehaviorError) or "_validate_required_parameters" in functions
    return is_about_input and packages <= {"agents", "asyncio", "surefoot"}


# Local MCP servers


def guard_servers(servers: list[Any]) -> None:
    for server in servers:
        if getattr(server, "max_retry_attempts", 0):
            raise surefoot.Invalid(
                f"The MCP server {server.name!r} has max_retry_attempts={server.max_retry_attempts}, so it would "
                "send a call again after losing its reply. Leave that at 0."
            )
        intercept(server, "list_tools", _list_tools)
        intercept(server, "call_tool", _call_tool)


async def _list_tools(server: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = current_run()
    if run is None or not in_workflow():
        return await real(*args, **kwargs)

    async def body() -> Any:
        return [tool.model_dump(mode="json", by_alias=True, exclude_unset=True) for tool in await real(*args, **kwargs)]

    return [McpTool.model_validate(each) for each in await run.steps.run("mcp.list_tools", run.place(), body)]


async def _call_tool(server: Any, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The SDK gives an error result to the model like any other, and so keeps no sign that it was one."""
    result = await real(*args, **kwargs)
    run = current_run()
    if run and run.sending and (text := mcp_error_text(result.model_dump(by_alias=True))) is not None:
        run.tools.raise_if_lost(run.sending, text)
    return result


# Other tools that run in this process


def guard_local_tools(run: AgentRun, tools: list[Any]) -> None:
    for tool in tools:
        if isinstance(tool, ShellTool | LocalShellTool) and tool.executor:
            intercept(tool, "executor", partial(_around_local, tool.name, _shell_call))
        elif isinstance(tool, CustomTool):
            intercept(tool, "on_invoke_tool", partial(_around_local, tool.name, _custom_call))
        elif isinstance(tool, ApplyPatchTool):
            for edit in _EDITS:
                intercept(tool.editor, edit, partial(_around_local, tool.name, _patch_call))
        elif isinstance(tool, ComputerTool) and (in_workflow() or tool.name not in run.tools.read_only):
            raise surefoot.Invalid(
                "A ComputerTool's actions cannot be recorded or guarded. Run that agent inside an effect, or outside "
                f"any workflow, with read_only=[{tool.name!r}]."
            )


def _shell_call(request: Any) -> tuple[str, dict[str, Any]]:
    return request.data.call_id, to_jsonable_python(request.data.action, exclude_none=True)


def _custom_call(context: ToolContext[Any], input: str) -> tuple[str, dict[str, Any]]:
    return context.tool_call_id, {"input": input}


def _patch_call(operation: Any) -> tuple[str, dict[str, Any]]:
    return operation.call_id, {name: getattr(operation, name) for name in ("type", "path", "diff", "move_to")}


def _around_local(name: str, describe: Callable[..., Any], owner: Any, real: Any, /, *args: Any) -> Any:
    run = current_run()
    if run is None or run.sending == name or not (in_workflow() or run.tools.is_effect(name)):
        return real(*args)
    call_id, arguments = describe(*args)
    return _call_local(run, name, call_id, arguments, partial(real, *args))


async def _call_local(run: AgentRun, name: str, call_id: str, arguments: dict[str, Any], invoke: Any) -> Any:
    async def body() -> Any:
        value = await _tools.awaited(invoke())
        if isinstance(value, ShellResult):
            return _tools.tagged("shell", to_jsonable_python(value))
        return _tools.plain(dataclasses.asdict(value) if dataclasses.is_dataclass(type(value)) else value)

    if run.tools.is_effect(name):
        answer = await run.effect(name, arguments, call_id, body)
    else:
        place, options = run.place(call_id), run.tools.options(name)
        answer = Answer("", await run.steps.read_only_tool(name, arguments, place, body, options))
    if answer.error is not None:
        raise answer.error  # the SDK tells the model that the call failed
    kind, content = _tools.unpack(answer)
    return ShellResult(**content) if kind == "shell" else content
