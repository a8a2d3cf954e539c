"""A support agent with a scripted model. The two files of this folder differ in three lines."""

import os
import urllib.request
import uuid
from typing import Any

from smolagents import ChatMessage, Model, ToolCallingAgent, tool


def post(path: str, body: str) -> str:
    """A provider without idempotency keys. Under `surefoot crashtest` it is the mock that counts effects."""
    print(f"POST {path} {body}")
    if url := os.environ.get("SUREFOOT_PROVIDER_URL"):
        urllib.request.urlopen(url + path, body.encode()).close()
    return "ok"


@tool
def refund(order: str, cents: int) -> str:
    """Refund an order.

    Args:
        order: Its id.
        cents: The amount.
    """
    return post("/refunds", f"{order} {cents}")


@tool
def send_email(text: str) -> str:
    """Tell the customer.

    Args:
        text: The message.
    """
    return post("/emails", text)


def next_call(results: list[str]) -> tuple[str, dict[str, Any]] | None:
    """The script. Like a real model, it words the email anew each time, and has another go if that went wrong."""
    if not results:
        return "refund", {"order": "order-7", "cents": 1200}
    if len(results) == 1 or (len(results) == 2 and results[-1] != "ok" and "already" not in results[-1]):
        return "send_email", {"text": f"Your refund is on its way. (Wording {uuid.uuid4().hex[:6]})"}
    return None


class ScriptedModel(Model):
    """It gives each call a fresh id."""

    def generate(self, messages: list[ChatMessage], **kwargs: Any) -> ChatMessage:
        results = [message.content[0]["text"] for message in messages if message.role == "tool-response"]
        call = next_call([each.removeprefix("Observation:\n") for each in results])
        name, arguments = call or ("final_answer", {"answer": "That is all that I can do."})
        asked = {"id": uuid.uuid4().hex, "type": "function", "function": {"name": name, "arguments": arguments}}
        return ChatMessage("assistant", "", tool_calls=[asked])


agent = ToolCallingAgent([refund, send_email], ScriptedModel(), verbosity_level=-1)
print(agent.run("Refund order 7."))
