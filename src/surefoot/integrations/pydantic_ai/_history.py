"""What an agent run's messages say about its tool calls."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse, RetryPromptPart, ToolCallPart, ToolReturnPart

from surefoot.integrations import _tools
from surefoot.integrations._answers import Answer
from surefoot.integrations._guard import ToolCall
from surefoot.integrations.pydantic_ai._outcomes import as_data, returned


@dataclass
class Asked:
    call: ToolCallPart
    response: ModelResponse
    answer: ToolReturnPart | RetryPromptPart | None = None

    @property
    def id(self) -> str:
        """Some models use the same call id in every response."""
        return f"{self.call.tool_call_id}@{self.response.timestamp.timestamp()}"

    @property
    def outcome(self) -> str | None:
        return getattr(self.answer, "outcome", None)


def calls_in(messages: Sequence[ModelMessage]) -> list[Asked]:
    calls: list[Asked] = []
    newest: dict[str, Asked] = {}
    for message in messages:
        for part in message.parts:
            if isinstance(message, ModelResponse) and isinstance(part, ToolCallPart):
                calls.append(Asked(part, message))
                newest[part.tool_call_id] = calls[-1]
            elif isinstance(part, ToolReturnPart | RetryPromptPart) and part.tool_call_id in newest:
                newest[part.tool_call_id].answer = part
    return calls


class History:
    """As one call finds it. `answered` has the ids of the calls that this run has answered."""

    def __init__(self, ctx: RunContext[Any], answered: Collection[str] = ()) -> None:
        calls = calls_in(ctx.messages)
        own = next((each for each in reversed(calls) if each.call.tool_call_id == ctx.tool_call_id), None)
        self.call_id = own.id if own else f"{ctx.tool_call_id}@{ctx.run_id}:{ctx.run_step}"
        self.tool_name = own.call.tool_name if own else None  # as the model knows it, with any prefix
        self.arguments = own.call.args_as_dict() if own else None  # as the model gave them
        self._calls = {each.id: each for each in calls}
        self._certain = {*answered, *(each.id for each in calls if own and each.response is own.response)}

    def has(self, call: ToolCall) -> bool:
        return call.id in self._calls

    def seen(self, call_id: str, outcome: Answer | None) -> bool | None:
        """An answer that is not the tool's own may be a hook's doing, or was patched in for a dangling call."""
        if call_id in self._certain:
            return True
        if (asked := self._calls.get(call_id)) is None:
            return None
        if asked.answer is None or asked.outcome in ("interrupted", "skipped") or outcome is None:
            return False
        form, content = _tools.unpack(outcome)
        if form == "outcome" and content["kind"] == "tool_return":
            value = returned(content)
            form, content = "value", getattr(value, "return_value", content["result"])
        return True if form != "value" or as_data(asked.answer.content) == as_data(content) else None
