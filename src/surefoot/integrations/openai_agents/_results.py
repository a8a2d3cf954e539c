"""A finished run's result as data, and back. The items go in the SDK's own versioned form, that of a `RunState`."""

from typing import Any

from agents import Agent, AgentOutputSchemaBase, RunContextWrapper, RunResult, RunState
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python


def stored(result: RunResult) -> dict[str, Any]:
    # The context is the caller's, and is not stored. The rest that is left out only serves to resume.
    state = result.to_state().to_json(context_serializer=lambda context: {})
    state["context"]["context"] = {}
    state |= {"generated_items": [], "last_processed_response": None, "trace": None}
    state.pop("current_response_generated_item_ownership", None)
    return {"output": to_jsonable_python(result.final_output, by_alias=True, fallback=str), "state": state}


async def revived(stored: dict[str, Any], agent: Agent[Any], context: object) -> RunResult:
    wrapper = context if isinstance(context, RunContextWrapper) else RunContextWrapper(context)
    state: Any = await RunState.from_json(agent, stored["state"], context_override=wrapper)
    kind, output = state._current_agent.output_type, stored["output"]
    is_typed = kind not in (None, str) and not isinstance(kind, AgentOutputSchemaBase)
    return RunResult(
        input=state._original_input,
        new_items=state._session_items,
        raw_responses=state._model_responses,
        final_output=TypeAdapter(kind).validate_python(output) if is_typed else output,
        input_guardrail_results=state._input_guardrail_results,
        output_guardrail_results=state._output_guardrail_results,
        tool_input_guardrail_results=state._tool_input_guardrail_results,
        tool_output_guardrail_results=state._tool_output_guardrail_results,
        context_wrapper=state._context,
        _last_agent=state._current_agent,
    )
