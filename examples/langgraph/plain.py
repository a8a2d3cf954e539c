"""A support agent with a scripted model. The two files of this folder differ in three lines."""

import os
import sqlite3
import urllib.request
import uuid
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite import SqliteSaver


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


class ScriptedModel(BaseChatModel):
    """Like a real model, it gives each call a fresh id."""

    _llm_type = "scripted"

    def bind_tools(self, tools: Any, **kwargs: Any) -> "ScriptedModel":
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        done = sum(isinstance(message, ToolMessage) for message in messages)
        calls = [{"name": name, "args": args, "id": uuid.uuid4().hex} for name, args in PLAN[done : done + 1]]
        message = AIMessage("" if calls else "Refunded, and the customer knows.", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


os.environ["LANGSMITH_TRACING"] = "false"
checkpoints = os.path.join(os.environ.get("SUREFOOT_TRIAL_DIR", "."), "checkpoints.db")
saver = SqliteSaver(sqlite3.connect(checkpoints, check_same_thread=False))
agent = create_agent(ScriptedModel(), [refund, send_email], checkpointer=saver)

config = {"configurable": {"thread_id": "ticket-42"}}
request = None if saver.get_tuple(config) else {"messages": ["Refund order 7."]}  # None resumes the thread
result = agent.invoke(request, config)
print(result.get("__interrupt__") or result["messages"][-1].content)
