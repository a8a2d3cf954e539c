"""The demo's support agent, as a process: it asks a model for a reply, refunds an order, and emails the customer."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib import request

import surefoot

RUN_ID = "ticket-42"
STORE = "surefoot.db"
PARKED_EXIT = 3


def ask(url: str, body: object = None, key: str | None = None) -> Any:
    """A POST, or a GET without a body. The provider is on loopback, so any proxy in the environment is passed by."""
    data = None if body is None else json.dumps(body).encode()
    sent = request.Request(url, data, {"Idempotency-Key": key} if key else {})
    with request.build_opener(request.ProxyHandler({})).open(sent, timeout=60) as reply:
        return json.load(reply)


def with_naive_guard(url: str) -> None:
    """Skips whatever has a saved receipt. The receipts are synced, and it still pays twice."""

    def unless_done(name: str, send: Callable[[], object]) -> object:
        receipt = Path(f"{name}.json")
        if not receipt.exists():
            text = json.dumps(send())
            with receipt.open("w") as file:
                print(text, file=file, flush=True)
                os.fsync(file.fileno())
        return json.loads(receipt.read_text())

    reply = unless_done("reply", lambda: ask(f"{url}/model", {"order": "order-7"})["id"])
    unless_done("refund", lambda: ask(f"{url}/refunds", {"order": "order-7", "cents": 1200}))
    unless_done("email", lambda: ask(f"{url}/emails", {"body": reply}))


def with_surefoot(url: str, has_keys: bool) -> None:
    app = surefoot.App(STORE, lease=2)  # short, for systems on which a dead owner cannot be proved dead

    @app.step(name="draft_reply")
    def draft_reply(order: str) -> str:
        return str(ask(f"{url}/model", {"order": order})["id"])

    @app.effect(name="refund", dedupe_window=24 * 3600 if has_keys else None)
    def refund(order: str, cents: int) -> Any:
        return ask(f"{url}/refunds", {"order": order, "cents": cents}, surefoot.current().key if has_keys else None)

    @app.effect(name="send_email")
    def send_email(body: str) -> Any:
        return ask(f"{url}/emails", {"body": body})

    @app.workflow(name="support")
    def support(order: str) -> None:
        reply = draft_reply(order)
        refund(order, 1200)
        send_email(reply)

    try:
        support.run(RUN_ID, "order-7")
    except surefoot.OutcomeUnknown:
        sys.exit(PARKED_EXIT)


if __name__ == "__main__":
    guard, provider_url = sys.argv[1:]
    if guard == "naive":
        with_naive_guard(provider_url)
    else:
        with_surefoot(provider_url, guard == "keys")
