"""Refund, ticket, email: each a DBOS step, under a fixed workflow id."""

import sys

from dbos import DBOS, SetWorkflowID
from dbos_executor import launch
from shop import HAS_KEYS, PARKED, PATHS, NoReceipt, post


@DBOS.step(retries_allowed=HAS_KEYS)
def send(path: str, order: str) -> str:
    return post(path, order, key=f"{DBOS.workflow_id}:{DBOS.step_id}")


@DBOS.workflow()
def support(order: str) -> list[str]:
    return [send(path, order) for path in PATHS]


if __name__ == "__main__":
    launch()
    try:
        with SetWorkflowID("ticket-42"):
            print(support("order-7"))
    except NoReceipt:
        sys.exit(PARKED)
    finally:
        DBOS.destroy()
