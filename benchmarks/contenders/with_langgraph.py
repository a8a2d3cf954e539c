"""A graph of one node that loops, with the SQLite checkpointers. Its state is the last result, or the messages."""

import contextlib
import operator
import os
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph

from benchmarks import model
from benchmarks.workload import require_full_sync, work

os.environ["LANGSMITH_TRACING"] = "false"


class State(TypedDict):
    run: str
    left: int
    result: dict


def call(state: State):
    return {"left": state["left"] - 1, "result": work(state["run"], state["left"])}


async def call_async(state: State):
    return call(state)


class Chat(TypedDict):
    run: str
    left: int
    messages: Annotated[list[dict], operator.add]


async def ask(state: Chat):
    found = model.tool_result(state["left"])
    reply = await model.complete(state["run"], [*state["messages"], found])
    return {"left": state["left"] - 1, "messages": [found, reply]}


def route(state: State):
    return "call" if state["left"] else END


async def route_async(state):
    return route(state)


def graph(node, router, saver, state=State):
    builder = StateGraph(state).add_node("call", node).add_edge(START, "call").add_conditional_edges("call", router)
    return builder.compile(checkpointer=saver)


def arguments(id, steps):
    return {"run": id, "left": steps}, {"configurable": {"thread_id": id}, "recursion_limit": steps + 1}


class Contender:
    def __init__(self, address):
        self.address = address
        self.stack = contextlib.ExitStack()
        saver = self.stack.enter_context(SqliteSaver.from_conn_string(address))
        saver.setup()
        require_full_sync("LangGraph", saver.conn.execute("PRAGMA synchronous").fetchone()[0])
        self.graph = graph(call, route, saver)

    async def open_async(self, stack: contextlib.AsyncExitStack):
        saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(self.address))
        await saver.setup()
        require_full_sync("LangGraph", (await saver.conn.execute_fetchall("PRAGMA synchronous"))[0][0])
        self.graph_async = graph(call_async, route_async, saver)
        self.chat = graph(ask, route_async, saver, Chat)

    def run(self, id, steps):
        self.graph.invoke(*arguments(id, steps), durability="sync")

    async def run_async(self, id, steps):
        await self.graph_async.ainvoke(*arguments(id, steps), durability="sync")

    async def converse(self, id, turns):
        await self.chat.ainvoke(*arguments(id, turns), durability="sync")

    def close(self):
        self.stack.close()
