"""A provider commits a refund and then drops the reply.

python examples/http/refund.py
surefoot crashtest --provider dedupe -- python examples/http/refund.py
"""

import os
import tempfile
from contextlib import closing

import httpx2

import surefoot
from surefoot.integrations.http import guard
from surefoot.testing import MockProvider


def refund_once(store: str, url: str, dedupe_window: float | None) -> str:
    with closing(surefoot.App(store)) as app, guard(httpx2.Client(base_url=url, trust_env=False)) as client:

        @app.effect(name="refund", dedupe_window=dedupe_window)
        def refund(order: str, cents: int) -> str:
            return client.post("/refunds", json={"order": order, "cents": cents}).json()["id"]

        try:
            return "receipt " + refund.once("refund:order-7", "order-7", 1200)
        except surefoot.OutcomeUnknown:
            return "unknown, and parked for a person"


def show(label: str, mode: str, dedupe_window: float | None) -> None:
    with MockProvider(mode) as provider, tempfile.TemporaryDirectory() as folder:
        provider.intercept = lambda moment, call: moment == "after apply" and len(provider.calls) == 1
        outcome = refund_once(f"{folder}/agent.db", provider.url, dedupe_window)
        print(f"{label}: {outcome}. Requests: {len(provider.calls)}. Refunds: {len(provider.effects)}.")


if "SUREFOOT_TRIAL_DIR" in os.environ:  # the crash test brings its own provider, and its own faults
    print(refund_once("agent.db", os.environ["SUREFOOT_PROVIDER_URL"], 24 * 3600))
else:
    show("With keys", "dedupe", 24 * 3600)
    show("Without keys", "plain", None)
