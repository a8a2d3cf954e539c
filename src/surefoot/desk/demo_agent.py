"""The demo's program: a support agent with a made-up shop. Run as a module, it is the process that gets killed."""

import json
import sys
import threading
import urllib.request
from typing import Any

import surefoot


def register(app: surefoot.App, provider_url: str, stopping: threading.Event) -> dict[str, Any]:
    """Returns the workflows by name. Their pauses end once `stopping` is set."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path: str, **fields: object) -> str:
        with opener.open(provider_url + path, json.dumps(fields).encode(), timeout=30) as reply:
            return str(json.load(reply)["id"])

    def work(seconds: float, *milestones: str, total: int | None = None) -> None:
        for done, milestone in enumerate(milestones, 1):
            stopping.wait(seconds / len(milestones))
            surefoot.progress(milestone, done=done, total=total or len(milestones))

    @app.step(name="find_order")
    def find_order(order: str) -> dict[str, str]:
        stopping.wait(0.3)
        return {"order": order, "item": "desk lamp"}

    @app.step(name="draft_reply", deadline=15)
    def draft_reply(item: str) -> str:
        work(0.6, "read the ticket", "wrote a draft")
        return f"We are sorry about the {item}."

    @app.effect(name="refund")
    def refund(order: str, cents: int) -> str:
        stopping.wait(0.3)
        return post("/refunds", order=order, cents=cents)

    @app.effect(name="send_email")
    def send_email(to: str, body: str) -> str:
        return post("/emails", to=to, body=body)

    @app.workflow(name="support")
    def support(order: str, cents: int) -> str:
        reply = draft_reply(find_order(order)["item"])
        if cents > 5000 and not surefoot.approval("approve refund", details={"order": order, "cents": cents}):
            return "declined"
        receipt = refund(order, cents)
        send_email("customer@example.com", reply)
        return receipt

    @app.step(name="search_archive", deadline=3)
    def search_archive(topic: str) -> str:
        work(2, "searched tickets", "searched orders", total=5)
        stopping.wait()
        return "nothing"

    @app.step(name="search_web", deadline=3, on_stall="retry")
    def search_web(topic: str) -> str:
        attempt = surefoot.current().attempt
        if attempt == 1:
            work(2, "fetched a page", "fetched a page", total=4)
            stopping.wait(7)
        else:
            work(4, *["fetched a page"] * 4)
        return f"four pages, from attempt {attempt}"

    @app.workflow(name="research")
    def research(topic: str, in_archive: bool) -> str:
        return draft_reply(search_archive(topic) if in_archive else search_web(topic))

    @app.step(name="fetch_contacts", retries=1000, backoff=2)
    def fetch_contacts() -> int:
        stopping.wait(0.5)
        raise ConnectionError("The CRM answered 503.")

    @app.workflow(name="sync_crm")
    def sync_crm() -> int:
        return fetch_contacts()

    @app.step(name="index_articles", deadline=15)
    def index_articles() -> None:
        work(3600, *["indexed an article"] * 900)

    @app.workflow(name="reindex")
    def reindex() -> None:
        index_articles()

    @app.effect(name="charge_card")
    def charge_card(account: str, cents: int) -> str:
        if surefoot.current().attempt == 1:
            raise surefoot.NotApplied("The card was declined.")
        return post("/charges", account=account, cents=cents)

    @app.workflow(name="renewal")
    def renewal(account: str) -> str:
        return charge_card(account, 4900)

    @app.workflow(name="onboarding")
    def onboarding(account: str) -> str:
        return draft_reply(account)  # the run in the demo was started by older code, which called another step

    return {"support": support, "research": research, "sync_crm": sync_crm, "reindex": reindex, "renewal": renewal}


if __name__ == "__main__":
    store, provider_url, ticket, order = sys.argv[1:]
    register(surefoot.App(store, lease=3), provider_url, threading.Event())["support"].run(ticket, order, 1200)
