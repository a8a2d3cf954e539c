"""A worker as it would run on a host of its own: `python -m tests.support.fleet LEASE`. It stops when stdin closes."""

import json
import os
import sys
import time
import urllib.request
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

    @app.workflow(name="order")
    def order(order: str, has_keys: bool) -> list[str]:
        return [(send_with_key if has_keys else send_plain)(what, order) for what in EFFECTS]

    @app.step(name="hold")
    def hold() -> int:
        post("SUREFOOT_PROVIDER_URL", "hold", str(os.getpid()))
        while os.environ.get("HOLDS"):
            time.sleep(60)
        return os.getpid()

    @app.workflow(name="held")
    def held() -> int:
        return hold()

    return {"order": order, "held": held}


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
