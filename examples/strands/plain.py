"""A support agent with a scripted model. The two files of this folder differ in three lines."""

import json
import os
import urllib.request
import uuid
from collections.abc import AsyncIterator
from typing import Any

from strands import Agent, tool
from strands.models import Model


def post(path: str, body: str) -> str:
    """A provider without idempotency keys. Under `surefoot crashtest` it is the mock that counts effects."""
    print(f"POST {path} {body}")
    if url := os.environ.get("SUREFOOT_PROVIDER_URL"):
        urllib.request.urlopen(url + path, body.encode()).close()
    return "ok"


@tool
def refund(order: str, cents: int) -> str:
    """Refund an order."""
    return post("/refunds", f"{order} {cents}")


@tool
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


class ScriptedModel(Model):
    """It gives each call a fresh id."""

    update_config = structured_output = None

    def get_config(self) -> dict[str, Any]:
        return {}

    async def stream(self, messages: list[Any], *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        blocks = [block for message in messages for block in message["content"] if "toolResult" in block]
        call = next_call([block["toolResult"]["content"][0]["text"] for block in blocks])
        yield {"messageStart": {"role": "assistant"}}
        if call:
            yield {"contentBlockStart": {"start": {"toolUse": {"name": call[0], "toolUseId": uuid.uuid4().hex}}}}
        delta = {"toolUse": {"input": json.dumps(call[1])}} if call else {"text": "That is all that I can do."}
        yield {"contentBlockDelta": {"delta": delta}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if call else "end_turn"}}


agent = Agent(model=ScriptedModel(), tools=[refund, send_email], callback_handler=None)
print(agent("Refund order 7."))
