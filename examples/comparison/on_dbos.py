"""Refund, ticket, email: each a DBOS step, under a fixed workflow id. `launch` recovers what was interrupted."""

import os

from dbos import DBOS, SetWorkflowID
from shop import post


@DBOS.step()
def send(path: str, order: str) -> str:
    return post(path, order, key=f"{DBOS.workflow_id}:{DBOS.step_id}")


@DBOS.workflow()
def support(order: str) -> list[str]:
    return [send("/refund", order), send("/ticket", order), send("/email", order)]


if __name__ == "__main__":
    DBOS(config={"name": "support", "system_database_url": f"sqlite:///{os.environ['SUREFOOT_TRIAL_DIR']}/dbos.db"})
    DBOS.launch()
    with SetWorkflowID("ticket-42"):
        print(support("order-7"))
    DBOS.destroy()
