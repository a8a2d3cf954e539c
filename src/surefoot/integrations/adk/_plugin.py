"""Guards tools, and gives the model the truth about calls that an earlier turn left open."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextvars import ContextVar
from enum import Enum
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from google.adk.agents.invocation_context import InvocationContext
from google.adk.events import Event, EventActions
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

import surefoot
from surefoot.integrations import _tools
from surefoot.integrations._answers import HELD, Answer
from surefoot.integrations._guard import ToolCall
from surefoot.integrations._intercept import intercept
from surefoot.integrations._lost_replies import mcp_error_text, proves_refusal
from surefoot.integrations._tools import ToolOptions, Tools
from surefoot.integrations.adk._history import ABORTED, UNSETTLED, Asked, History, as_data

Invoke = Callable[[], Awaitable[Any]]

_STEERING_TOOLS = ("transfer_to_agent", "exit_loop", "set_model_response", "finish_task", "get_user_choice")
_HELD_KEY = "temp:surefoot_held:"
_NOT_RUN = {"status": "cancelled", "message": "The call was cancelled, and changed nothing."}

_guards: WeakKeyDictionary[ToolContext, "SurefootPlugin"] = WeakKeyDictionary()
_mcp_endings: ContextVar[list[Exception | None]] = ContextVar("surefoot.mcp_endings")  # of the call's requests


class SurefootPlugin(BasePlugin):
    """Makes each tool call an effect, but for the tools named in `read_only`. `options` maps a name to its options."""

    def __init__(
        self,
        app: surefoot.App | None = None,
        *,
        read_only: Collection[str] = (),
        options: Mapping[str, ToolOptions] | None = None,
    ) -> None:
        super().__init__("surefoot")
        self._tools = Tools(app, read_only, options)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        intercept(tool, "run_async", _around_tool)
        if hasattr(tool, "_call_tool_on_session"):
            intercept(tool, "_call_tool_on_session", _around_mcp_request)
        _guards[tool_context] = self

    async def _run(self, tool: BaseTool, args: dict[str, Any], context: ToolContext, invoke: Invoke) -> Any:
        is_effect = tool.name not in _STEERING_TOOLS and self._tools.is_effect(tool.name, getattr(tool, "func", None))
        try:
            return await (self._guarded(tool, args, context, invoke) if is_effect else invoke())
        except HELD as held:
            context.actions.state_delta[f"{_HELD_KEY}{context.function_call_id}"] = str(held)
            raise

    async def _guarded(self, called: BaseTool, args: dict[str, Any], context: ToolContext, invoke: Invoke) -> Any:
        tool, history, actions = called.name, History(context.session), context.actions
        asked = history.newest.get(context.function_call_id) or _asked_by_a_node(tool, args, context)
        before = as_data({key: value for key, value in context.state.to_dict().items() if key[:5] != "temp:"})
        returned: list[Any] = []
        paused: list[BaseException | None] = []

        async def send() -> Any:
            try:
                returned.append(await self._checked(tool, invoke, context))
            except BaseException as error:
                if type(error).__name__ != "NodeInterruptedError":  # ADK does not export it
                    raise
                paused.append(error)
            if paused or actions.requested_tool_confirmations or actions.requested_auth_configs:
                paused.append(None)
                raise _tools.pause("The tool paused to ask for input, confirmation or credentials.")
            return _stored(returned[-1], actions, before)

        call = _tool_call(history, asked, called)
        answer = await self._tools.call(call, send, partial(history.seen, asked))
        await self._tools.delivered(answer, tool)
        if paused and paused[0] is not None:
            raise paused[0]
        if returned and (paused or answer.error is None):
            return returned[-1]
        result, changes = _revived(answer, actions, context.state.to_dict())
        context.state.update(changes)
        return result

    async def _checked(self, tool: str, invoke: Invoke, context: ToolContext) -> Any:
        """The tool's result, unless that is an error after which it may have acted. ADK's own tools return theirs."""
        endings: list[Exception | None] = []
        token = _mcp_endings.set(endings)
        try:
            result = await invoke()
        finally:
            _mcp_endings.reset(token)
        is_declined = context.tool_confirmation is not None and not context.tool_confirmation.confirmed
        if (text := _error_text(result)) is None or is_declined or context.actions.requested_tool_confirmations:
            return result
        cause = endings[-1] if endings else None
        if endings and mcp_error_text(result) is None and not (cause and proves_refusal(cause)):
            raise RuntimeError(f"The tool's request was sent, and then: {text}") from cause
        self._tools.raise_if_lost(tool, text, cause)
        return result

    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: types.Content
    ) -> None:
        """Before a new turn, answer the calls whose outcome the model has not been told."""
        if any(part.function_response for part in user_message.parts or ()):
            return  # it continues a turn
        session, history = invocation_context.session, History(invocation_context.session)
        for asked in history.calls.values():
            is_long_running = asked.call.id in (asked.event.long_running_tool_ids or ())
            if not asked.lacks_outcome or is_long_running or history.newest[asked.call.id] is not asked:
                continue
            response = types.FunctionResponse(id=asked.call.id, name=asked.call.name)
            event = Event(
                invocation_id=asked.event.invocation_id,
                author=asked.event.author,
                branch=asked.event.branch,
                isolation_scope=asked.event.isolation_scope,
                content=types.Content(role="user", parts=[types.Part(function_response=response)]),
            )
            if await self._tell(invocation_context, history, asked, event, response):
                await invocation_context.session_service.append_event(session, event)

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        """Correct a response that calls an unknown outcome a failure: ADK's after a cancel, or an error callback's."""
        history = History(invocation_context.session) if event.error_code == ABORTED else None
        for response in event.get_function_responses():
            if held := event.actions.state_delta.pop(f"{_HELD_KEY}{response.id}", None):
                _tell_unknown(event, response, str(held))
            elif history is not None and response.id in history.newest:
                await self._tell(invocation_context, history, history.newest[response.id], event, response)

    async def _tell(
        self, context: InvocationContext, history: History, asked: Asked, event: Event, response: types.FunctionResponse
    ) -> bool:
        """Fill in the response with what is known of the call. False if there is nothing new to tell."""
        call = _tool_call(history, asked, _listed_tool(context, asked))
        try:
            run_id = self._tools.business_key(call) or await self._tools.guard.find(call)
        except surefoot.Invalid:
            return False
        if run_id is None and call.tool not in self._tools.read_only:
            return False  # it never reached the guard, and ADK has its own ways with such a call
        try:
            answer = await self._tools.guard.runs.peek(run_id) if run_id else None
        except (surefoot.OutcomeUnknown, surefoot.Blocked) as held:
            _tell_unknown(event, response, str(held))
            return not asked.is_told_unknown
        if asked.is_paused and (answer is None or isinstance(answer.error, surefoot.NotApplied)):
            return False  # it may yet be confirmed
        event.custom_metadata = {UNSETTLED: []} | (event.custom_metadata or {})
        if answer is None:
            response.response = dict(_NOT_RUN)
            return True
        result, changes = _revived(answer, event.actions, context.session.state)
        event.actions.state_delta |= changes
        # The turn that was to follow them is over.
        event.actions.transfer_to_agent = event.actions.escalate = event.actions.skip_summarization = None
        response.response = _as_response(result)
        await self._tools.delivered(answer, call.tool)
        return True


async def _around_tool(tool: BaseTool, run: Any, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
    """Guards the calls that a plugin has announced.

    ADK has no hook around a tool. Running the tool from `before_tool_callback` would skip the agent's own callbacks
    and ADK's request for confirmation.
    """
    invoke = partial(run, args=args, tool_context=tool_context)
    plugin = _guards.pop(tool_context, None) if isinstance(tool_context, ToolContext) else None
    return await (plugin._run(tool, args, tool_context, invoke) if plugin else invoke())


async def _around_mcp_request(tool: BaseTool, request: Any, *args: Any, **kwargs: Any) -> Any:
    """An MCP tool returns any exception as text, without its type or its code."""
    endings = _mcp_endings.get([])
    try:
        result = await request(*args, **kwargs)
    except Exception as error:
        endings.append(error)
        raise
    endings.append(None)
    return result


def _asked_by_a_node(tool: str, args: dict[str, Any], context: ToolContext) -> Asked:
    """A workflow's tool node has no model and no call event. Its place in the invocation identifies it."""
    event = Event(id=context.invocation_id, author=context.agent_name)
    return Asked(event, types.FunctionCall(id=context.node_path or context.function_call_id, name=tool, args=args))


def _tool_call(history: History, asked: Asked, tool: object) -> ToolCall:
    declared, given = _defaults(getattr(tool, "func", tool)), as_data(asked.call.args or {})
    name, defaults, filled = asked.call.name or "", as_data(declared), declared.keys() - given.keys()
    # Surefoot 0.1 filled in only strings and numbers, and nothing for a toolset's tools.
    left_out = [{each for each in filled if not isinstance(declared[each], str | int | float)}, filled]
    return ToolCall(history.conversation, name, defaults | given, asked.id, asked.call.id, defaults, left_out)


def _listed_tool(context: InvocationContext, asked: Asked) -> object:
    """None if it is in a toolset. Its call is then found by its id."""
    root = getattr(context.agent, "root_agent", None)
    tools = getattr(root and root.find_agent(asked.event.author), "tools", ())
    return next((t for t in tools if getattr(t, "name", getattr(t, "__name__", None)) == asked.call.name), None)


def _defaults(function: object) -> dict[str, Any]:
    """To spell out a function's default does not make another call of it."""
    parameters = inspect.signature(function).parameters.values() if inspect.isroutine(function) else ()
    return {each.name: each.default for each in parameters if _is_data(each.default) and each.name != "tool_context"}


def _is_data(default: object) -> bool:
    return default is None or isinstance(default, str | int | float | list | tuple | dict | Enum)


def _error_text(result: Any) -> object:
    if isinstance(result, dict):
        return result.get("error") or mcp_error_text(result)
    return result if isinstance(result, str) and result.startswith("Error running sub-agent") else None


def _tell_unknown(event: Event, response: types.FunctionResponse, message: str) -> None:
    response.response = {"status": "unknown", "message": message}
    metadata = event.custom_metadata or {}
    event.custom_metadata = metadata | {UNSETTLED: [*metadata.get(UNSETTLED, ()), response.id]}


def _stored(result: Any, actions: EventActions, before: Mapping[str, Any]) -> Any:
    """The result, with what the tool did to the session: that is lost too if the process dies before the event."""
    done = actions.model_dump(exclude_defaults=True, exclude={"state_delta", "agent_state"})
    changes = {key: [before.get(key), new] for key, new in actions.state_delta.items() if not key.startswith("temp:")}
    if not done and not changes:
        return _tools.plain(as_data(result))
    return _tools.tagged("actions", as_data({"result": result, "actions": done, "changes": changes}))


def _revived(answer: Answer, actions: EventActions, state: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The result and the changes to state. A key that has since got another value is left alone, and named."""
    kind, content = _tools.unpack(answer)
    if kind != "actions":
        return {"error": content} if kind == "error" else content, {}
    stored = EventActions.model_validate(content["actions"])
    for name in stored.model_fields_set:
        setattr(actions, name, getattr(stored, name))
    changes = {key: new for key, (old, new) in content["changes"].items() if as_data(state.get(key)) == old}
    if overtaken := sorted(content["changes"].keys() - changes.keys()):
        return _as_response(content["result"]) | {"state_not_changed": overtaken}, changes
    return content["result"], changes


def _as_response(result: Any) -> dict[str, Any]:
    return result if isinstance(result, dict) else {"result": result}
