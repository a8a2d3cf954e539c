"""An agent of the OpenAI Agents SDK whose model is a script: it makes the first call that has no result yet."""

import uuid

from agents import Agent, FunctionTool, set_tracing_disabled
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call
from shop import PATHS

MOST_TURNS = 10

set_tracing_disabled(True)


def reply(call: ModelCall) -> list:
    done = sum(
        item.get("type") == "function_call_output" and item["output"].startswith("effect-") for item in call.input
    )
    if done >= len(PATHS):
        return [assistant_message("Done.")]
    return [function_call("send", {"path": PATHS[done], "order": "order-7"}, call_id=f"call_{uuid.uuid4().hex}")]


def support_agent(send: FunctionTool) -> Agent:
    return Agent(name="Support", tools=[send], model=ScriptedModel([ModelStep.respond(reply)] * MOST_TURNS))
