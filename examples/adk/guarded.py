"""A support agent with a scripted model. The two files of this folder differ in three lines."""

import asyncio
import os
import urllib.request
import uuid
from collections.abc import AsyncIterator

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.adk.runners import Runner
from google.genai import types

from surefoot.integrations.adk import SurefootPlugin, SurefootSessionService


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


class ScriptedModel(BaseLlm):
    """Like a real model, it gives each call a fresh id, and asks again for what it has no result of."""

    async def generate_content_async(self, request: LlmRequest, stream: bool = False) -> AsyncIterator[LlmResponse]:
        responses = [part.function_response for content in request.contents for part in content.parts]
        done = {each.name for each in responses if each and "result" in each.response}
        calls = [
            types.FunctionCall(name=name, args=args, id=uuid.uuid4().hex) for name, args in PLAN if name not in done
        ]
        part = types.Part(function_call=calls[0]) if calls else types.Part(text="Refunded, and the customer knows.")
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


async def main() -> None:
    agent = LlmAgent(name="support", model=ScriptedModel(model="scripted"), tools=[refund, send_email])
    app = App(name="shop", root_agent=agent, plugins=[SurefootPlugin()])
    sessions = SurefootSessionService()
    runner = Runner(app=app, session_service=sessions, auto_create_session=True)
    message = types.UserContent("Refund order 7.")
    async for event in runner.run_async(user_id="customer", session_id="ticket-42", new_message=message):
        if event.is_final_response():
            print(event.content.parts[0].text)


os.environ["OTEL_SDK_DISABLED"] = "true"
asyncio.run(main())
