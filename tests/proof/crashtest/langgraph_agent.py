"""A support agent on LangGraph and the real OpenAI and Stripe clients. It knows nothing of Surefoot.

Stripe's client makes up a key for each call unless it is given one, as it is here with `--stable-key`.
"""

import json
import operator
import os
import sys
from typing import Annotated, TypedDict

import openai
import stripe
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

TICKET = "ticket-42"
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": {"type": "object"}}}]

model = openai.OpenAI()
bank = stripe.StripeClient(os.environ["STRIPE_API_KEY"], base_addresses={"api": os.environ["STRIPE_API_BASE"]})


class State(TypedDict):
    messages: Annotated[list, operator.add]


def think(state):
    reply = model.chat.completions.create(model="gpt-5", messages=state["messages"], tools=TOOLS)
    return {"messages": [reply.choices[0].message.model_dump(exclude_none=True)]}


def act(state):
    [call] = state["messages"][-1]["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    options = {"idempotency_key": f"{TICKET}:{arguments['charge']}"} if "--stable-key" in sys.argv else {}
    refund = bank.v1.refunds.create(arguments, options)
    return {"messages": [{"role": "tool", "tool_call_id": call["id"], "content": refund.id}]}


graph = StateGraph(State).add_node(think).add_node(act).add_edge(START, "think").add_edge("act", "think")
graph.add_conditional_edges("think", lambda state: "act" if state["messages"][-1].get("tool_calls") else END)

with SqliteSaver.from_conn_string("checkpoints.db") as saver:
    config = {"configurable": {"thread_id": TICKET}}
    question = None if saver.get_tuple(config) else {"messages": [{"role": "user", "content": "Refund ch_1."}]}
    print(graph.compile(saver).invoke(question, config, durability="sync")["messages"][-1]["content"])
