"""Two models with one shape: the conversation and the tools go in, and the assistant's next message comes out."""

import asyncio
import json
import os
import re

import httpx

import surefoot


class Scripted:
    """Needs no key. It decides from the conversation alone, as a real model does, so it holds no state to lose."""

    def __init__(self, pace: float) -> None:
        self.pace = pace

    async def __call__(self, messages: list[dict], tools: list[dict]) -> dict:
        text, calls = self._decide(messages)
        for word in text.split():
            surefoot.emit(word + " ")
            await asyncio.sleep(self.pace / 10)
        requests = [
            {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for name, arguments in calls.items()
        ]
        return {"role": "assistant", "content": text} | ({"tool_calls": requests} if requests else {})

    def _decide(self, messages: list[dict]) -> tuple[str, dict]:
        results = {each["tool_call_id"]: json.loads(each["content"]) for each in messages if each["role"] == "tool"}
        if not (named := re.search(r"order-\d+", messages[1]["content"])):
            return "Which order is this about? Its number looks like order-7.", {}
        about = {"order": named[0]}
        if not results:
            return "I will check the order and the parcel.", {"look_up_order": about, "track_parcel": about}
        if "error" in results["look_up_order"]:
            return f"I cannot find {named[0]}.", {}
        if "refund" not in results:
            return "The parcel is lost.", {"refund": about | {"cents": results["look_up_order"]["cents"]}}
        answer = f"We {'could not refund' if 'error' in results['refund'] else 'have refunded'} {named[0]}."
        if "email_customer" not in results:
            return "I will write to the customer.", {"email_customer": about | {"body": answer}}
        return answer, {}


class OpenAICompatible:
    """Any server with OpenAI's chat completions. A key, if it needs one, comes from OPENAI_API_KEY."""

    def __init__(self, endpoint: str, name: str) -> None:
        self.url = endpoint.rstrip("/") + "/chat/completions"
        self.name = name

    async def __call__(self, messages: list[dict], tools: list[dict]) -> dict:
        key = os.environ.get("OPENAI_API_KEY")
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=120) as client:
            response = await client.post(self.url, json={"model": self.name, "messages": messages, "tools": tools})
        message = response.raise_for_status().json()["choices"][0]["message"]
        if message.get("content"):
            surefoot.emit(message["content"][:4000])
        calls = {"tool_calls": message["tool_calls"]} if message.get("tool_calls") else {}
        return {"role": "assistant", "content": message.get("content") or ""} | calls
