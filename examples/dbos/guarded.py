"""The same step with its effect guarded. DBOS still recovers it, and the refund is sent once."""

import json
import os
import sys
from urllib.request import urlopen

from dbos import DBOS, SetWorkflowID

import surefoot

app = surefoot.App()


@app.effect
def refund(order: str) -> str:
    with urlopen(os.environ["SUREFOOT_PROVIDER_URL"] + "/refunds", order.encode()) as reply:
        return json.load(reply)["id"]


def is_worth_retrying(error: BaseException) -> bool:
    return not isinstance(error, surefoot.OutcomeUnknown)


@DBOS.step(retries_allowed=True, interval_seconds=0.1, should_retry=is_worth_retrying)
def refund_order(order: str) -> str:
    return refund.once(f"refund:{order}", order)


@DBOS.workflow()
def handle_return(order: str) -> str:
    return refund_order(order)


if __name__ == "__main__":
    order = sys.argv[1]
    file = os.path.join(os.environ.get("SUREFOOT_TRIAL_DIR", "."), "dbos.db")
    DBOS(config={"name": "refunds", "system_database_url": os.environ.get("DBOS_DATABASE_URL", f"sqlite:///{file}")})
    DBOS.launch()
    try:
        if "--rewind" in sys.argv:  # DBOS keeps a failure until it is told to go back
            DBOS.rewind_workflow(order)
        with SetWorkflowID(order):
            print(DBOS.start_workflow(handle_return, order).get_result())
    finally:
        DBOS.destroy()
