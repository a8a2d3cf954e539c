"""The tool loop on Anthropic's Messages API."""

import functools
import json
import os

import anthropic
from anthropic.types import Message, MessageParam
from tools import INSTRUCTIONS, MOST_TURNS, TOOLS, app, use_tool

import surefoot
from surefoot.integrations.http import transient

SCHEMAS = [
    {"name": name, "description": use, "input_schema": shape.model_json_schema()}
    for name, (_, shape, use) in TOOLS.items()
]


@functools.cache
def client() -> anthropic.Anthropic:
    return anthropic.Anthropic(max_retries=0)  # Surefoot's retries are on record, and outlast a crash


@app.step(retries=5, retry_if=transient)
def ask_anthropic(messages: list[MessageParam]) -> Message:
    model = os.environ.get("ANTHROPIC_MODEL", "claude-sonnet-5-5")
    with client().messages.stream(
        model=model, max_tokens=2048, system=INSTRUCTIONS, tools=SCHEMAS, messages=messages
    ) as stream:
        for text in stream.text_stream:
            surefoot.emit(text)
        reply = stream.get_final_message()
    if reply.stop_reason is None:  # the SDK returns whatever had arrived
        raise ConnectionError("The reply was cut short.")
    return reply


def converse(request: str) -> str:
    messages: list[MessageParam] = [{"role": "user", "content": request}]
    for _ in range(MOST_TURNS):
        reply = ask_anthropic(messages)
        if reply.stop_reason != "tool_use":
            return "".join(block.text for block in reply.content if block.type == "text")
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": use_tool(block.name, json.dumps(block.input))}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    raise RuntimeError(f"The model had not finished after {MOST_TURNS} turns.")
