"""The tool loop on OpenAI's chat completions, which many other servers also offer."""

import functools
import os

import openai
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam
from tools import INSTRUCTIONS, MOST_TURNS, TOOLS, app, use_tool

import surefoot
from surefoot.integrations.http import transient

SCHEMAS = [
    {"type": "function", "function": {"name": name, "description": use, "parameters": shape.model_json_schema()}}
    for name, (_, shape, use) in TOOLS.items()
]


@functools.cache
def client() -> openai.OpenAI:
    return openai.OpenAI(max_retries=0)  # Surefoot's retries are on record, and outlast a crash


@app.step(retries=5, retry_if=transient)
def ask_openai(messages: list[ChatCompletionMessageParam]) -> ChatCompletion:
    model = os.environ.get("OPENAI_MODEL", "gpt-6-sol")
    with client().chat.completions.stream(model=model, tools=SCHEMAS, messages=messages) as stream:
        for event in stream:
            if event.type == "content.delta":
                surefoot.emit(event.delta)
        reply = stream.get_final_completion()
    if reply.choices[0].finish_reason is None:  # the SDK returns whatever had arrived
        raise ConnectionError("The reply was cut short.")
    return reply


def converse(request: str) -> str:
    messages: list[ChatCompletionMessageParam] = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": request},
    ]
    for _ in range(MOST_TURNS):
        reply = ask_openai(messages).choices[0].message
        if not reply.tool_calls:
            return reply.content or ""
        calls = [
            {"id": call.id, "type": "function", "function": call.function.model_dump(include={"name", "arguments"})}
            for call in reply.tool_calls
        ]
        messages.append({"role": "assistant", "content": reply.content, "tool_calls": calls})
        for call in calls:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": use_tool(**call["function"])})
    raise RuntimeError(f"The model had not finished after {MOST_TURNS} turns.")
