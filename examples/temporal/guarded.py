"""The same activity with its effect guarded. Temporal still retries it, and the refund is sent once."""

import asyncio
import json
import os
import sys
from urllib.request import urlopen

from refunds import main
from temporalio import activity

import surefoot

app = surefoot.App()


@app.effect
def refund(order: str) -> str:
    with urlopen(os.environ["SUREFOOT_PROVIDER_URL"] + "/refunds", order.encode()) as reply:
        return json.load(reply)["id"]


@activity.defn
def refund_order(order: str) -> str:
    return refund.once(f"refund:{order}", order)


if __name__ == "__main__":
    asyncio.run(main(refund_order, sys.argv[1]))
