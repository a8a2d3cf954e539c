"""A Temporal activity that refunds an order. Killed after the provider's commit, it refunds it again."""

import asyncio
import json
import os
import sys
from urllib.request import urlopen

from refunds import main
from temporalio import activity


def refund(order: str) -> str:
    with urlopen(os.environ["SUREFOOT_PROVIDER_URL"] + "/refunds", order.encode()) as reply:
        return json.load(reply)["id"]


@activity.defn
def refund_order(order: str) -> str:
    return refund(order)


if __name__ == "__main__":
    asyncio.run(main(refund_order, sys.argv[1]))
