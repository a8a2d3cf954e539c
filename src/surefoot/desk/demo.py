"""`surefoot demo --desk`: real runs in a temporary store, with something to see in every view."""

import contextlib
import logging
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import surefoot
from surefoot.desk import demo_agent, server
from surefoot.desk.web import Desk
from surefoot.proof.provider import MockProvider

_PATIENCE = 60
_NEW_TICKET_EVERY = 20


def serve_demo(port: int | None) -> None:
    """Blocks until interrupted, and leaves nothing behind."""
    logging.getLogger("surefoot").setLevel(logging.ERROR)  # the demo's faults are meant, and the desk shows them
    with server.until_stopped(), server.listen("127.0.0.1", port) as listener:
        print("Starting some agents, and killing one in the middle of a refund...", flush=True)
        with live_demo() as app:
            print(f"The desk is at {server.url_of(listener)}  (Ctrl-C stops it and removes the demo)", flush=True)
            server.Server(Desk(app)).run([listener])


@contextlib.contextmanager
def live_demo() -> Iterator[surefoot.App]:
    stopping = threading.Event()
    with tempfile.TemporaryDirectory(prefix="surefoot-demo-") as folder, MockProvider() as provider:
        store = str(Path(folder, "demo.db"))
        app = surefoot.App(store, lease=3)
        flows = demo_agent.register(app, provider.url, stopping)
        customers = threading.Thread(target=_keep_busy, args=(flows["support"], stopping), daemon=True)
        with contextlib.closing(app):
            _start_under_older_code(store)
            _write_state(app)
            _kill_mid_refund(store, provider)
            with app.worker(drain=1):
                try:
                    _start_runs(app, flows)
                    customers.start()
                    yield app
                finally:
                    stopping.set()
                    if customers.is_alive():
                        customers.join()


def _kill_mid_refund(store: str, provider: MockProvider) -> None:
    def kill(moment: str, call: object) -> bool:
        if moment == "after apply":
            agent.kill()
        return moment == "after apply"

    provider.intercept = kill
    agent = subprocess.Popen([sys.executable, "-m", demo_agent.__name__, store, provider.url, "ticket-4821", "order-7"])
    try:
        agent.wait(_PATIENCE)
    finally:
        agent.kill()
        provider.intercept = None


def _start_under_older_code(store: str) -> None:
    older = surefoot.App(store)

    @older.step(name="check_identity")
    def check_identity(account: str) -> bool:
        return True

    @older.workflow(name="onboarding")
    def onboarding(account: str) -> None:
        check_identity(account)
        surefoot.wait("documents")

    with contextlib.closing(older):
        with older.worker():
            run = onboarding.start("onboard-311", "account-311")
            next(update for update in run.watch() if update.kind == "waiting")
        run.signal("documents", by="the upload form")


def _start_runs(app: surefoot.App, flows: dict[str, Any]) -> None:
    for number in range(4822, 4828):
        flows["support"].start(f"ticket-{number}", f"order-{number - 4814}", 900)
    flows["support"].start("ticket-4828", "order-14", 700).cancel(by="the customer")
    flows["support"].start("ticket-4829", "order-15", 18900)
    flows["research"].start("research-16", "late deliveries", False)
    flows["research"].start("research-17", "broken lamps", True)
    flows["reindex"].start("reindex-help-centre")
    with app.using(tenant="europe"):
        flows["renewal"].start("renewal-88", "account-88")
        flows["sync_crm"].start("sync-crm-nightly")


def _keep_busy(support: Any, stopping: threading.Event) -> None:
    number = 4830
    while not stopping.wait(_NEW_TICKET_EVERY):
        support.start(f"ticket-{number}", f"order-{number - 4814}", 1500)
        number += 1


def _write_state(app: surefoot.App) -> None:
    budget = app.state("refund-budget", checkpoint_every=4)
    budget.set({"month": "March", "limit": 50000, "spent": 0}, expect=0)
    for order, cents in (("order-2", 1200), ("order-3", 4500), ("order-5", 800)):
        budget.add("spent", cents)
        budget.push("orders", order)
    budget.compensate()
    budget.set({"limit": 60000}, expect=budget.read().revision)

    @app.projection(initial=0, version=1, name="level", checkpoint_every=2)
    def level(units: int, event: surefoot.Event) -> int:
        return units + int(event.data["units"]) * (1 if event.type == "added" else -1)

    stock = app.stream("inventory")
    for kind, units in (("added", 10), ("removed", 3), ("added", 1)):
        stock.append(kind, {"units": units})
        stock.project(level)
