"""Run this twice. The second time, the answer comes from ./surefoot.db and nothing is refunded."""

import os
from urllib.request import urlopen

import surefoot

app = surefoot.App()


@app.effect  # recorded before it is sent, so that a crash cannot silently send it twice
def refund(order: str, cents: int) -> str:
    print(f"Refunding {cents} cents on {order}")
    if url := os.environ.get("SUREFOOT_PROVIDER_URL"):  # the mock provider of `surefoot crashtest`
        urlopen(f"{url}/refunds", f"{order} {cents}".encode()).close()
    return f"receipt for {order}"


@app.workflow
def support(order: str) -> str:
    return f"Done: {refund(order, 1200)}"


if __name__ == "__main__":
    print(support.run("ticket-42", "order-7"))
