"""Refund, ticket, email: each an effect, under a fixed run id."""

from shop import HAS_KEYS, post

import surefoot

app = surefoot.App()


@app.effect(dedupe_window=24 * 3600 if HAS_KEYS else None)
def send(path: str, order: str) -> str:
    return post(path, order, key=surefoot.current().key)


@app.workflow
def support(order: str) -> list[str]:
    return [send("/refund", order), send("/ticket", order), send("/email", order)]


if __name__ == "__main__":
    print(support.run("ticket-42", "order-7"))
