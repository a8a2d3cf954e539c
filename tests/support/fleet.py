"""A worker as it would run on a host of its own: `python -m tests.support.fleet LEASE`. It stops when stdin closes."""

import json
import os
import sys
import time
import urllib.request
from datetime import datetime
from pathlib import Path

import surefoot
from surefoot.engine import system
from tests.support.programs import eventually

EFFECTS = ("reserve", "charge", "notify")
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Remote(system.System):
    def is_dead(self, owner):
        """Across hosts there is no proof of death, so only the lease moves a run."""
        return False


def post(variable, path, body):
    headers = {"Idempotency-Key": surefoot.current().key}
    with _opener.open(urllib.request.Request(f"{os.environ[variable]}/{path}", body.encode(), headers)) as reply:
        return json.load(reply)["id"]


def define(app):
    """The workflows, by name."""

    @app.effect(name="send_with_key", dedupe_window=3600)
    def send_with_key(what: str, order: str) -> str:
        return post("KEYED_PROVIDER_URL", what, order)

    @app.effect(name="send_plain")
    def send_plain(what: str, order: str) -> str:
        return post("SUREFOOT_PROVIDER_URL", what, order)

    @send_with_key.undo(name="undo_with_key", dedupe_window=3600)
    def undo_with_key(receipt: str, what: str, order: str) -> str:
        return post("KEYED_PROVIDER_URL", f"undo-{what}", order)

    @send_plain.undo(name="undo_plain")
    def undo_plain(receipt: str, what: str, order: str) -> str:
        return post("SUREFOOT_PROVIDER_URL", f"undo-{what}", order)

    def send(what: str, order: str) -> str:
        return (send_with_key if order.endswith("keyed") else send_plain)(what, order)

    @app.workflow(name="order")
    def order(order: str) -> list[str]:
        return [send(what, order) for what in EFFECTS]

    @app.workflow(name="limited", limit=app.limit("customer", concurrency=1).by(lambda order: customer_of(order)))
    def limited(order: str) -> list[str]:
        return [send(what, order) for what in EFFECTS]

    @app.workflow(name="continued")
    def continued(order: str, receipts: tuple[str, ...] = ()) -> list[str]:
        receipts += (send(EFFECTS[len(receipts)], order),)
        return list(receipts) if len(receipts) == len(EFFECTS) else surefoot.continue_as_new(order, receipts)

    @app.workflow(name="undone", undo=True)
    def undone(order: str) -> None:
        raise LookupError([send(what, order) for what in EFFECTS[:2]])

    @app.step(name="judge")
    def judge(order: str) -> bool:
        return app.state(f"mended/{order}").read().revision > 0

    @app.workflow(name="rewound")
    def rewound(order: str) -> list[str]:
        receipts = [send(what, order) for what in EFFECTS[:2]]
        assert judge(order), "a bad reply"
        return [*receipts, send(EFFECTS[2], order)]

    if os.environ.get("TICKS"):

        @app.schedule("* * * * * *", overlap="allow")
        @app.workflow(name="tick")
        def tick(at: datetime) -> None:
            send_with_key("tick", at.isoformat())

    else:
        app.workflow(name="tick")(lambda at: send_with_key("tick", datetime.fromisoformat(at).isoformat()))

    @app.step(name="hold")
    def hold() -> int:
        post("SUREFOOT_PROVIDER_URL", "hold", str(os.getpid()))
        while os.environ.get("HOLDS"):
            time.sleep(60)
        return os.getpid()

    @app.workflow(name="held")
    def held() -> int:
        return hold()

    return {each.__name__: each for each in (order, limited, continued, undone, rewound, held)}


def customer_of(order):
    """Each has two limited orders, which are queued close together."""
    return str(int(order.partition("-")[0]) // 20)


def start_worker(programs, lease, **environment):
    return programs.start("-m", __name__, lease, PYTHONPATH=str(Path(__file__).parents[2]), **environment)


def fail_over(programs, provider, app, lease, stop_signal, runs=10):
    """Stop a worker that holds some runs. Returns the seconds until a second worker had begun the last of them."""
    first = start_worker(programs, lease, HOLDS="1")
    held = define(app)["held"]
    handles = [held.start(f"held-{first.pid}-{number}") for number in range(runs)]

    def begun_by(worker):
        return sum(call.body == str(worker.pid) for call in provider.effects)

    eventually(lambda: begun_by(first) == runs)
    second = start_worker(programs, lease)
    assert second.stdout.readline() == "ready\n"
    stopped = time.monotonic()
    first.send_signal(stop_signal)
    eventually(lambda: begun_by(second) == runs)
    took = time.monotonic() - stopped
    assert [handle.result(timeout=60) for handle in handles] == [second.pid] * runs
    return took


def main(lease):
    with system.installed(Remote()):
        app = surefoot.App(lease=lease)
        define(app)
        with app.worker():
            print("ready", flush=True)
            sys.stdin.read()


if __name__ == "__main__":
    main(float(sys.argv[1]))
