"""Refund, ticket, email: each a LangGraph task, on a fixed thread, with the strictest durability mode."""

import os

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from shop import post

THREAD = "ticket-42"


@task
def send(path: str, order: str) -> str:
    return post(path, order, key=f"{THREAD}:{path}")


def support(order: str) -> list[str]:
    return [send(path, order).result() for path in ("/refund", "/ticket", "/email")]


if __name__ == "__main__":
    with SqliteSaver.from_conn_string(f"{os.environ['SUREFOOT_TRIAL_DIR']}/langgraph.db") as saver:
        workflow = entrypoint(checkpointer=saver)(support)
        config = {"configurable": {"thread_id": THREAD}}
        has_begun = saver.get_tuple(config) is not None
        print(workflow.invoke(None if has_begun else "order-7", config, durability="sync"))  # None resumes
