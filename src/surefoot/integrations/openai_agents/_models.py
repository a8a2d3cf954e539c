"""Model requests: a step in a workflow, and an effect wherever hosted tools can act inside one."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

import openai
from agents import CodeInterpreterTool, HostedMCPTool, Model, ModelResponse, ShellTool
from agents.models._retry_runtime import provider_managed_retries_disabled, websocket_pre_event_retries_disabled
from agents.usage import deserialize_usage, serialize_usage
from openai._models import construct_type
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent

import surefoot
from surefoot.integrations._answers import Answer
from surefoot.integrations._lost_replies import proves_refusal
from surefoot.integrations._steps import Body, emit_text, report_tokens
from surefoot.integrations._where import in_workflow
from surefoot.integrations.openai_agents._runs import AgentRun

HOSTED = "hosted_tools"  # the name of the effect, and so of its options

# Others, such as 400 for a full context or 429, can also come after a hosted tool has run.
_REFUSED_AT_ONCE = (401, 403, 404)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class RecordedModel:
    """Stands in for the model during one turn."""

    def __init__(self, run: AgentRun, agent: str, model: Model) -> None:
        self._run = run
        self._agent = agent
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def get_response(self, **request: Any) -> ModelResponse:
        self._run.begin_turn(request["input"])
        hosted = self._acting(request["tools"])
        if not hosted and not in_workflow():
            return await self._model.get_response(**request)

        async def body() -> Any:
            response = await self._model.get_response(**request)
            report_tokens(response.usage.input_tokens, response.usage.output_tokens)
            return {
                "output": [_as_data(item) for item in response.output],
                "usage": serialize_usage(response.usage),
                "response_id": response.response_id,
                "request_id": response.request_id,
                "raw_usage": response.raw_usage,
            }

        stored = await self._recorded(body, hosted)
        output = [_rebuilt(ResponseOutputItem, item) for item in stored["output"]]
        ids = stored.get("response_id"), stored.get("request_id"), stored.get("raw_usage")
        return ModelResponse(output, deserialize_usage(stored.get("usage", {})), *ids)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """A recorded response is emitted as it comes, and goes to the SDK once it is whole."""
        _, input, _, tools, *_ = args
        self._run.begin_turn(input)
        hosted = self._acting(tools)
        live = partial(self._emitting, args, kwargs)
        if not hosted and not in_workflow():
            async with contextlib.aclosing(live()) as events:
                async for event in events:
                    yield event
            return

        async def body() -> Any:
            events = [_as_data(event) async for event in live()]
            last = next((event for event in events if event["type"] in _LAST_EVENTS), None)
            if last is None:
                raise ConnectionError("The model's stream ended before its response did.")
            usage = last["response"].get("usage") or {}
            report_tokens(usage.get("input_tokens", 0), usage.get("output_tokens", 0))
            return {"events": events}

        stored = await self._recorded(body, hosted)
        whole = {"type": "response.completed", "sequence_number": 0, "response": {"id": None, **stored}}
        for event in stored.get("events", [whole]):
            yield _rebuilt(ResponseStreamEvent, event)

    async def _emitting(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Text goes out as it is. Any other piece of a response shows that the model is moving."""
        stream: Any = self._model.stream_response(*args, **kwargs)
        async with contextlib.aclosing(stream) if hasattr(stream, "aclose") else contextlib.nullcontext():
            async for event in stream:
                if event.type == "response.output_text.delta":
                    emit_text(event.delta)
                elif event.type.endswith(".delta"):
                    surefoot.emit({"part": event.type.split(".")[1]})
                yield event

    def _acting(self, tools: list[Any]) -> list[str]:
        """The hosted tools that can change something. Searches and image generation cannot."""
        names = [
            each.tool_config["server_label"] if isinstance(each, HostedMCPTool) else each.name
            for each in tools
            if isinstance(each, HostedMCPTool | CodeInterpreterTool)
            or (isinstance(each, ShellTool) and not each.executor)
        ]
        return sorted(set(names) - self._run.tools.read_only)

    async def _recorded(self, body: Body, hosted: list[str]) -> dict[str, Any]:
        run = self._run
        if not hosted:
            return await run.steps.model_request(f"{self._agent}.model", run.place(), body)  # type: ignore[no-any-return]

        async def send() -> Any:
            try:
                with provider_managed_retries_disabled(True), websocket_pre_event_retries_disabled(True):
                    return await body()
            except Exception as error:
                is_answered = isinstance(error, openai.APIStatusError)
                if getattr(error, "status_code", 0) in _REFUSED_AT_ONCE if is_answered else proves_refusal(error):
                    raise surefoot.NotApplied(f"The model's request was refused: {error}") from error
                raise

        arguments = {"agent": self._agent, "tools": hosted, "request": run.turn.stamp}
        answer = await replace(run, tools=run.hosted).effect(HOSTED, arguments, "", send)
        # At once, or a run that ends in an error would have the conversation's next request refused.
        await run.steps.run("surefoot.delivered", run.place(), partial(run.hosted.delivered, answer, HOSTED))
        return _response_of(answer)


def _response_of(answer: Answer) -> dict[str, Any]:
    """A person who settles the request as applied gives the model's words, if any, rather than a whole response."""
    if answer.error is not None:
        raise answer.error
    if isinstance(answer.value, dict) and answer.value.keys() & {"output", "events"}:
        return answer.value
    text = "The request was applied, but its response is not on record." if answer.value is None else str(answer.value)
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": "__fake_id__", "role": "assistant", "status": "completed", "content": content}
    return {"output": [message]}


def _as_data(model: Any) -> Any:
    """Only the fields that were set: the SDK sends items back to the model, which refuses nulls in some."""
    return model.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)


def _rebuilt(kind: Any, data: Any) -> Any:
    """As the client builds a reply, which accepts values and fields that it does not list."""
    return construct_type(type_=kind, value=data)
