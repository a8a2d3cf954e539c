"""Refund, ticket, email: each a LangGraph task, on a fixed thread, with the strictest durability mode."""

import os
import sys

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from langgraph.types import RetryPolicy
from shop import HAS_KEYS, PARKED, PATHS, NoReceipt, post

THREAD = "ticket-42"


@task(retry_policy=RetryPolicy(retry_on=NoReceipt) if HAS_KEYS else None)
def send(path: str, order: str) -> str:
    return post(path, order, key=f"{THREAD}:{path}")


def support(order: str) -> list[str]:
    return [send(path, order).result() for path in PATHS]


if __name__ == "__main__":
    with SqliteSaver.from_conn_string(f"{os.environ['SUREFOOT_TRIAL_DIR']}/langgraph.db") as saver:
        workflow = entrypoint(checkpointer=saver)(support)
        config = {"configurable": {"thread_id": THREAD}}
        state = workflow.get_state(config)
        if any(each.error for each in state.tasks) and not HAS_KEYS:
            sys.exit(PARKED)  # resuming would send the failed task again
        try:
            print(workflow.invoke(None if state.created_at else "order-7", config, durability="sync"))  # None resumes
        except NoReceipt:
            sys.exit(PARKED)
