"""A tool's outcome, in the form that Pydantic AI gives its durable engines.

That is a dict with a "kind", in which the framework's control-flow exceptions are data.
"""

import contextlib
from collections.abc import Awaitable, Iterator
from contextvars import ContextVar
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.durable_exec import JSON_CODEC, CallToolResult, _toolset
from pydantic_ai.messages import ToolReturn
from pydantic_core import to_jsonable_python

from surefoot.integrations import _tools
from surefoot.integrations._answers import Answer


class _Codec:
    """Pydantic AI's JSON codec, but for bytes that are not text. They become base64, as when sent to a model."""

    def dump(self, tp: Any, value: Any) -> Any:
        try:
            return JSON_CODEC.dump(tp, value)
        except UnicodeDecodeError:
            return to_jsonable_python(value, bytes_mode="base64")

    def load(self, tp: Any, payload: Any) -> Any:
        return JSON_CODEC.load(tp, payload)


CODEC = _Codec()

_raised: ContextVar[list[Exception] | None] = ContextVar("surefoot.raised", default=None)


@contextlib.contextmanager
def raised() -> Iterator[list[Exception]]:
    """Collects the exception of the tool that is called inside. Its outcome keeps neither its cause nor its code."""
    errors: list[Exception] = []
    token = _raised.set(errors)
    try:
        yield errors
    finally:
        _raised.reset(token)


async def _noting(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except Exception as error:
        if (errors := _raised.get()) is not None:
            errors.append(error)
        raise


async def _wrap_tool_call_result(coro: Awaitable[Any], wrap: Any = _toolset.wrap_tool_call_result) -> Any:
    return await wrap(_noting(coro))


# A durable unit turns its tool's exception into data in this function, and has no hook before it.
_toolset.wrap_tool_call_result = _wrap_tool_call_result


async def outcome_of(call: Awaitable[Any]) -> tuple[Any, dict[str, Any]]:
    """The tool's own value, and its outcome."""
    try:
        value = await _noting(call)
    except exceptions.ModelRetry as error:
        return None, {"kind": "model_retry", "message": error.message}
    except exceptions.ToolFailed as error:
        return None, {"kind": "tool_failed", "message": error.message}
    except exceptions.ApprovalRequired as error:
        return None, {"kind": "approval_required", "metadata": to_jsonable_python(error.metadata)}
    except exceptions.CallDeferred as error:
        return None, {"kind": "call_deferred", "metadata": to_jsonable_python(error.metadata), "call_kind": error.kind}
    result = CODEC.dump(ToolReturn if isinstance(value, ToolReturn) else Any, value)
    return value, {"kind": "tool_return", "result": result}


def returned(outcome: dict[str, Any]) -> Any:
    """Return or raise as the tool did."""
    loaded = CODEC.load(CallToolResult, outcome)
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


def stored(outcome: dict[str, Any]) -> Any:
    is_plain = outcome["kind"] == "tool_return" and not any(outcome[key] for key in outcome.keys() - {"kind", "result"})
    return _tools.plain(outcome["result"]) if is_plain else _tools.tagged("outcome", outcome)


def from_answer(answer: Answer) -> dict[str, Any]:
    form, content = _tools.unpack(answer)
    if form == "error":
        return {"kind": "tool_failed", "message": content}
    return content if form == "outcome" else {"kind": "tool_return", "result": content}


def as_data(value: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)
