"""Tool-call middleware for LangGraph's `ToolNode` and LangChain's `create_agent`. See docs/frameworks.md."""

# ruff: noqa: E402
from surefoot.integrations._extras import require

require("langgraph", "langchain")

import traceback
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest, msg_content_output
from langgraph.types import Command, Interrupt

import surefoot
from surefoot.integrations import _tools
from surefoot.integrations._answers import HELD, Answer
from surefoot.integrations._guard import ToolCall
from surefoot.integrations._tools import ToolOptions, Tools

__all__ = ["SurefootMiddleware"]

_DURABILITY = "__pregel_durability"  # the one place where a node can see the mode
_ANSWERED = "surefoot_run"  # tells a tool's own answer from one that was patched in for a dangling call
_TOLD = "surefoot_told"  # on a model's message: the open calls whose outcomes it was given
_NOT_RUN = "The call was cancelled, and changed nothing."
_NOT_KNOWN = "The call was cut off. Make it again, unchanged, to learn whether it was applied."
_NOT_SENT_AGAIN = "An identical call had been made earlier, so this one was not sent. The earlier result: "
_SERDE = JsonPlusSerializer(allowed_msgpack_modules=None)  # revives LangGraph's own safe types, and imports no other


class SurefootMiddleware(AgentMiddleware[Any, Any]):
    """Makes each tool call an effect, but for the tools named in `read_only`. `options` maps a name to its options."""

    def __init__(
        self,
        app: surefoot.App | None = None,
        *,
        read_only: Collection[str] = (),
        options: Mapping[str, ToolOptions] | None = None,
    ) -> None:
        self._tools = Tools(app, read_only, options)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        if request.tool is None:
            return handler(request)
        tool: Any = _GuardedTool(self._tools, request)
        return tool.marked(handler(request.override(tool=tool)))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        if request.tool is None:
            return await handler(request)
        tool: Any = _GuardedTool(self._tools, request)
        return tool.marked(await handler(request.override(tool=tool)))

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        calls = _OpenCalls(self._tools, request)
        return calls.noted(handler(_tools.run_apart(calls.answered()) if calls else request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        calls = _OpenCalls(self._tools, request)
        return calls.noted(await handler(await calls.answered() if calls else request))


class _OpenCalls:
    """The calls that a cancel or a new message cut off. A provider rejects a request in which one has no answer.

    They are answered in each request rather than in the graph's state, so the model hears when one has been settled.
    """

    def __init__(self, tools: Tools, request: ModelRequest[Any]) -> None:
        self._tools = tools
        self._request = request
        self._open = [call for call in _calls(request.messages) if call.answer is None]
        self._told: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._open)

    async def answered(self) -> ModelRequest[Any]:
        messages = list(self._request.messages)
        for call in reversed(self._open):
            messages.insert(call.position + 1, await self._answer(call))
        return self._request.override(messages=messages)

    async def _answer(self, call: "_Call") -> ToolMessage:
        name, id = call.asked["name"], call.asked["id"] or ""
        tool = next((each for each in self._request.tools if getattr(each, "name", None) == name), None)
        thread = str(get_config().get("configurable", {}).get("thread_id", ""))
        answer = await self._tools.recall(ToolCall(thread, name, _defaults(tool) | call.asked["args"], call.id))
        if answer is None:
            has_own_guard = any(hasattr(each, "once") for each in _functions(tool))
            return ToolMessage(_NOT_KNOWN if has_own_guard else _NOT_RUN, name=name, tool_call_id=id, status="error")
        if not answer.run_id:  # unknown, which is no failure
            return ToolMessage(str(answer.error), name=name, tool_call_id=id)
        self._told.append(call.id)
        try:
            result = _revived(answer, name, id)
        except ToolException as error:
            return ToolMessage(str(error), name=name, tool_call_id=id, status="error")
        except ParentCommand as command:
            result = command.args[0]
        return next(_tool_messages(result, id), ToolMessage(_tools.APPLIED, name=name, tool_call_id=id))

    def noted(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        for message in response.result if self._told else ():
            message.response_metadata[_TOLD] = self._told
        return response


class _GuardedTool:
    """Stands in for the tool during one call.

    The guard has to be this far in: `handle_tool_errors` and retrying middleware act on a tool's exception before any
    wrapper of the call sees it.
    """

    def __init__(self, tools: Tools, request: ToolCallRequest) -> None:
        self._tools = tools
        self._tool: Any = request.tool
        self._request = request
        self._name = request.tool_call["name"]
        self._run_id: str | None = None
        self._handled: ToolException | None = None
        self._is_effect = tools.is_effect(self._name, *_functions(self._tool))
        if self._is_effect and type(self._tool) is StructuredTool and self._tool.handle_tool_error:
            self._tool = self._tool.model_copy(update={"handle_tool_error": self._handle})
        if self._is_effect and "key" not in tools.options(self._name):
            _insist_on_stable_ids(self._name, request.runtime.config.get("configurable", {}))

    def _handle(self, error: ToolException) -> Any:
        """The tool's own `handle_tool_error`, which would leave nothing of the exception but a message."""
        self._handled, own = error, getattr(self._request.tool, "handle_tool_error", True)
        return own(error) if callable(own) else str(error) if own is True else own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._tool)

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        def call() -> Any:
            return self._tool.invoke(input, config, **kwargs)

        try:
            if not self._is_effect:
                return call()
            return _tools.run_apart(self._guarded(input, lambda: _tools.in_thread(call)))
        except HELD as held:
            raise self._interrupt(held) from None

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        def call() -> Any:
            return self._tool.ainvoke(input, config, **kwargs)

        try:
            return await (self._guarded(input, call) if self._is_effect else call())
        except HELD as held:
            raise self._interrupt(held) from None

    def marked(self, result: Any) -> Any:
        if self._run_id is not None:
            for message in _tool_messages(result, self._request.tool_call["id"]):
                message.response_metadata[_ANSWERED] = self._run_id
        return result

    async def _guarded(self, input: dict[str, Any], invoke: Callable[[], Awaitable[Any]]) -> Any:
        history = _History(self._request)
        returned: list[Any] = []
        unsent: list[Exception] = []

        async def send() -> Any:
            self._handled = None
            try:
                output = await invoke()
            except ParentCommand as command:
                return _stored("parent_command", command.args[0], input["id"])
            except ToolException as error:
                self._tools.raise_if_lost(self._name, str(error), error)
                return _tools.tagged("tool_exception", str(error))
            except Exception as error:
                if not isinstance(error, GraphBubbleUp) and not _refused_input(error):
                    raise
                unsent.append(error)
                raise _tools.pause(f"The tool stopped with {type(error).__name__}.") from None
            if isinstance(output, ToolMessage) and output.status == "error":
                self._tools.raise_if_lost(self._name, output.text, self._handled)
            returned.append(output)
            return _stored("output", output, input["id"])

        defaults = _defaults(self._tool)
        arguments = defaults | self._arguments(input)
        call = ToolCall(history.thread, self._name, arguments, history.call_id, input["id"], defaults)
        answer = await self._tools.call(call, send, history.seen)
        await self._tools.delivered(answer, self._name)
        if unsent and answer.error is not None:
            raise unsent[-1]
        self._run_id = answer.run_id or None
        if returned and answer.error is None and answer.value == _stored("output", returned[-1], input["id"]):
            return returned[-1]
        result = _revived(answer, self._name, input["id"])
        if history.is_doubtful and isinstance(result, ToolMessage) and isinstance(result.content, str):
            result.content = _NOT_SENT_AGAIN + result.content
        return result

    def _arguments(self, input: dict[str, Any]) -> dict[str, Any]:
        """What the model asked for, without what the graph injects."""
        schema, asked = self._tool.args, self._request.tool_call["args"]
        return {name: input["args"].get(name, value) if name in schema else value for name, value in asked.items()}

    def _interrupt(self, held: surefoot.Error) -> GraphInterrupt:
        """Not by `interrupt()`, which would take an answer that was meant for the tool's own question."""
        call = self._request.tool_call
        value = {
            "surefoot": "unknown" if isinstance(held, surefoot.OutcomeUnknown) else "blocked",
            "run_id": getattr(held, "run_id", None),
            "tool": call["name"],
            "arguments": call["args"],
            "message": str(held),
        }
        id = sha256(repr((value["run_id"], call["id"])).encode()).hexdigest()[:32]
        return GraphInterrupt((Interrupt(value=value, id=id),))


class _History:
    """What the graph's messages say about this call and earlier ones."""

    def __init__(self, request: ToolCallRequest) -> None:
        info, own_id = request.runtime.execution_info, request.tool_call["id"]
        self.thread = str(request.runtime.config.get("configurable", {}).get("thread_id", ""))
        self.call_id = f"{info.task_id if info else ''}:{own_id}"
        self.is_doubtful = False  # an identical call has an answer that may or may not be the tool's own
        messages = list(_messages(request.state))
        calls = _calls(messages)
        self._answers = {call.id: call.answer for call in calls}
        self._certain = {id for message in messages for id in message.response_metadata.get(_TOLD, ())}
        if own := next((call for call in reversed(calls) if call.asked["id"] == own_id), None):
            self.call_id = own.id
            self._certain |= {call.id for call in calls if call.position == own.position}

    def seen(self, call_id: str, outcome: Answer | None) -> bool | None:
        if call_id in self._certain:
            return True
        if call_id not in self._answers:
            return None
        answer = self._answers[call_id]
        if answer is None:
            return False
        is_own = _ANSWERED in answer.response_metadata or _NOT_SENT_AGAIN in answer.content
        self.is_doubtful = not is_own
        return is_own


@dataclass
class _Call:
    id: str  # with its message's, since some models use the same call id in every message
    position: int  # of its message
    asked: Any
    answer: ToolMessage | None = None


def _calls(messages: Sequence[BaseMessage]) -> list[_Call]:
    calls: list[_Call] = []
    newest: dict[str | None, _Call] = {}
    for position, message in enumerate(messages):
        if isinstance(message, AIMessage):
            for asked in message.tool_calls:
                calls.append(_Call(f"{message.id or position}:{asked['id']}", position, asked))
                newest[asked["id"]] = calls[-1]
        elif isinstance(message, ToolMessage) and message.tool_call_id in newest:
            newest[message.tool_call_id].answer = message
    return calls


def _messages(state: Any) -> Iterator[BaseMessage]:
    """A `ToolNode` does not tell its wrappers under which key it keeps them."""
    fields = [state] if isinstance(state, list) else (state if isinstance(state, Mapping) else vars(state)).values()
    for field in fields:
        if isinstance(field, list):
            yield from (each for each in field if isinstance(each, BaseMessage))


def _insist_on_stable_ids(tool: str, configurable: Mapping[str, Any]) -> None:
    if configurable.get("thread_id") is None:
        lack, remedy = "has no thread_id", "Give the graph a checkpointer and a thread_id"
    elif configurable.get(_DURABILITY) != "sync":
        lack = (
            f"has durability={configurable.get(_DURABILITY, 'async')!r}, under which a crash can lose the model's call"
        )
        remedy = 'Pass durability="sync" to invoke or stream'
    else:
        return
    raise surefoot.Invalid(
        f"{tool} was not called, because this run of the graph {lack}. {remedy}; or give the tool a business key, "
        f'as in options={{"{tool}": {{"key": lambda order: f"{tool}:{{order}}"}}}}; or name it in read_only=.'
    )


def _functions(tool: object) -> list[object]:
    return [getattr(tool, name, None) for name in ("func", "coroutine")]


def _defaults(tool: object) -> dict[str, Any]:
    return _tools.defaults(getattr(tool, "args", {}))


def _refused_input(error: Exception) -> bool:
    """Whether LangChain refused the arguments, or LangGraph an answer to `interrupt()`.

    The same `ValidationError` can come from the tool's body after it has acted, so its type tells nothing.
    """
    frames = [
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    has_begun = any(name in ("_run", "_arun") for _, name in frames)
    return (("langgraph.types", "interrupt") if has_begun else ("langchain_core.tools.base", "_parse_input")) in frames


def _tool_messages(result: Any, call_id: str | None) -> Iterator[ToolMessage]:
    if isinstance(result, ToolMessage) and result.tool_call_id == call_id:
        yield result
    elif isinstance(result, Command):
        yield from _tool_messages(result.update, call_id)
    elif isinstance(result, list | tuple | dict):
        for each in result.values() if isinstance(result, dict) else result:
            yield from _tool_messages(each, call_id)


def _stored(kind: str, result: Any, call_id: str) -> Any:
    is_plain = isinstance(result, ToolMessage) and isinstance(result.content, str) and result.status == "success"
    if is_plain and result.artifact is None and not (result.additional_kwargs or result.response_metadata):
        return result.content
    try:
        format, data = _SERDE.dumps_typed(result)
    except TypeError:
        return _tools.tagged(kind, result)  # the runtime records it as applied, and asks a person for the result
    return _tools.tagged(kind, {"shown": repr(result)[:200], "call": call_id, "format": format, "data": data})


def _revived(answer: Answer, tool: str, call_id: str) -> Any:
    kind, content = _tools.unpack(answer)
    if kind == "tool_exception":
        raise ToolException(content)
    if kind not in ("output", "parent_command"):
        text: Any = msg_content_output(content)
        return ToolMessage(text, name=tool, tool_call_id=call_id, status="error" if kind == "error" else "success")
    result = _SERDE.loads_typed((content["format"], content["data"]))
    for message in list(_tool_messages(result, content["call"])):
        message.tool_call_id = call_id
        message.id = message.id if content["call"] == call_id else None
    if kind == "parent_command":
        raise ParentCommand(result)
    return result
