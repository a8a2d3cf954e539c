"""Tool-call middleware for LangGraph's `ToolNode` and LangChain's `create_agent`. See docs/langgraph.md."""

# ruff: noqa: E402
from surefoot.integrations._extras import require

require("langgraph", "langgraph", "langchain")

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from hashlib import sha256
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.tools import ToolException
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest, msg_content_output
from langgraph.types import Command, Interrupt

import surefoot
from surefoot.integrations import _tools
from surefoot.integrations._guard import Answer, ToolCall
from surefoot.integrations._lost_replies import raise_if_lost
from surefoot.integrations._tools import ToolOptions, Tools

__all__ = ["SurefootMiddleware"]

_DURABILITY = "__pregel_durability"  # the one place where a node can see the mode
_ANSWERED = "surefoot_run"  # tells a tool's own answer from one that was patched in for a dangling call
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
        functions = (getattr(self._tool, name, None) for name in ("func", "coroutine"))
        self._is_effect = tools.is_effect(self._name, *functions)
        if self._is_effect and "key" not in tools.options(self._name):
            _insist_on_stable_ids(self._name, request.runtime.config.get("configurable", {}))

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
            # On a thread of its own, as this one may be running an event loop.
            return _tools.start_thread(
                lambda: asyncio.run(self._guarded(input, lambda: _tools.in_thread(call)))
            ).result()
        except _tools.HELD as held:
            raise self._interrupt(held) from None

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        def call() -> Any:
            return self._tool.ainvoke(input, config, **kwargs)

        try:
            return await (self._guarded(input, call) if self._is_effect else call())
        except _tools.HELD as held:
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
            try:
                output = await invoke()
            except ParentCommand as command:
                return _stored("parent_command", command.args[0], input["id"])
            except ToolException as error:
                raise_if_lost(str(error))
                return _tools.tagged("tool_exception", str(error))
            except Exception as error:
                if not isinstance(error, GraphBubbleUp) and not _refused_input(error):
                    raise
                unsent.append(error)
                raise _tools.pause(f"The tool stopped with {type(error).__name__}.") from None
            if isinstance(output, ToolMessage) and output.status == "error":
                raise_if_lost(output.text)
            returned.append(output)
            return _stored("output", output, input["id"])

        call = ToolCall(history.thread, self._name, self._arguments(input), history.call_id)
        answer = await self._tools.call(call, send, history.seen)
        await self._tools.delivered(answer, self._name)
        if unsent and answer.error is not None:
            raise unsent[-1]
        self._run_id = answer.run_id
        if returned and answer.error is None and answer.value == _stored("output", returned[-1], input["id"]):
            return returned[-1]
        result = _revived(answer, self._name, input["id"])
        if history.is_doubtful and isinstance(result, ToolMessage) and isinstance(result.content, str):
            result.content = _NOT_SENT_AGAIN + result.content
        return result

    def _arguments(self, input: dict[str, Any]) -> dict[str, Any]:
        """What the model asked for, with defaults filled in and without what the graph injects."""
        schema = self._tool.args
        defaults = {name: each["default"] for name, each in schema.items() if _has_default(each)}
        asked = self._request.tool_call["args"]
        return defaults | {
            name: input["args"].get(name, value) if name in schema else value for name, value in asked.items()
        }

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
        self._answers: dict[str, ToolMessage | None] = {}
        self._siblings: Collection[str] = ()
        asked: dict[str | None, str] = {}  # some models use the same call id in every message
        for position, message in enumerate(_messages(request.state)):
            if isinstance(message, AIMessage):
                ids = {each["id"]: f"{message.id or position}:{each['id']}" for each in message.tool_calls}
                asked |= ids
                self._answers |= dict.fromkeys(ids.values())
                if own_id in ids:
                    self.call_id, self._siblings = ids[own_id], set(ids.values())
            elif isinstance(message, ToolMessage) and message.tool_call_id in asked:
                self._answers[asked[message.tool_call_id]] = message

    def seen(self, call_id: str, outcome: Answer | None) -> bool | None:
        if call_id in self._siblings:
            return True
        if call_id not in self._answers:
            return None
        answer = self._answers[call_id]
        if answer is None:
            return False
        is_own = _ANSWERED in answer.response_metadata or _NOT_SENT_AGAIN in answer.content
        self.is_doubtful = not is_own
        return is_own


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


def _has_default(schema: object) -> bool:
    return isinstance(schema, Mapping) and "default" in schema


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
