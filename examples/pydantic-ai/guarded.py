"""A support agent with a scripted model. The two files of this folder differ in three lines."""

import asyncio
import os
import urllib.request
import uuid

from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from surefoot.integrations.pydantic_ai import SurefootDurability, durable_run


def post(path: str, body: str) -> str:
    """A provider without idempotency keys. Under `surefoot crashtest` it is the mock that counts effects."""
    print(f"POST {path} {body}")
    if url := os.environ.get("SUREFOOT_PROVIDER_URL"):
        urllib.request.urlopen(url + path, body.encode()).close()
    return "ok"


def refund(order: str, cents: int) -> str:
    """Refund an order."""
    return post("/refunds", f"{order} {cents}")


def send_email(to: str) -> str:
    """Tell the customer."""
    return post("/emails", to)


PLAN = [("refund", {"order": "order-7", "cents": 1200}), ("send_email", {"to": "customer@example.com"})]


def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    """Like a real model, it gives each call a fresh id."""
    done = sum(isinstance(message, ModelResponse) for message in messages)
    print(f"model request {done + 1}")
    if done < len(PLAN):
        return ModelResponse(parts=[ToolCallPart(*PLAN[done], tool_call_id=uuid.uuid4().hex)])
    return ModelResponse(parts=[TextPart("Refunded, and the customer knows.")])


agent = Agent(FunctionModel(reply), tools=[refund, send_email], capabilities=[SurefootDurability()])
result = asyncio.run(durable_run(agent, "ticket-42", "Refund order 7."))
print(result.output)
