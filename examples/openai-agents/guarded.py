"""A support agent with a scripted model. The two files of this folder differ in three lines."""

import asyncio
import os
import urllib.request
import uuid
from typing import Any

from agents import Agent, function_tool, set_tracing_disabled
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call

from surefoot.integrations.openai_agents import SurefootRunner


def post(path: str, body: str) -> str:
    """A provider without idempotency keys. Under `surefoot crashtest` it is the mock that counts effects."""
    print(f"POST {path} {body}")
    if url := os.environ.get("SUREFOOT_PROVIDER_URL"):
        urllib.request.urlopen(url + path, body.encode()).close()
    return "ok"


@function_tool
def refund(order: str, cents: int) -> str:
    """Refund an order."""
    return post("/refunds", f"{order} {cents}")


@function_tool
def send_email(text: str) -> str:
    """Tell the customer."""
    return post("/emails", text)


def next_call(results: list[str]) -> tuple[str, dict[str, Any]] | None:
    """The script. Like a real model, it words the email anew each time, and has another go if that went wrong."""
    if not results:
        return "refund", {"order": "order-7", "cents": 1200}
    if len(results) == 1 or (len(results) == 2 and results[-1] != "ok" and "already" not in results[-1]):
        return "send_email", {"text": f"Your refund is on its way. (Wording {uuid.uuid4().hex[:6]})"}
    return None


def reply(request: ModelCall) -> list[Any]:
    """It gives each call a fresh id."""
    call = next_call([item["output"] for item in request.input if item.get("type") == "function_call_output"])
    return [function_call(*call, call_id=uuid.uuid4().hex) if call else assistant_message("That is all that I can do.")]


set_tracing_disabled(True)
agent = Agent("support", model=ScriptedModel([ModelStep.respond(reply)] * 4), tools=[refund, send_email])
result = asyncio.run(SurefootRunner().durable_run(agent, "ticket-42", "Refund order 7."))
print(result.final_output)
