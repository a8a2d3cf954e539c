"""Invoices under a rate and one run for each customer, while workers are killed and paused. Counted at the provider.

The seed fixes which fault comes after how many payments. The operating system's scheduling still varies.
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import surefoot
from surefoot.core import events
from surefoot.engine import system
from surefoot.engine.history import History
from surefoot.store import is_url
from surefoot.store.contract import Query
from surefoot.testing import MockProvider
from tests.support import fleet
from tests.support.programs import Programs, eventually, freeze_outside_a_commit
from tests.support.raw import Raw

PATIENCE = 120
PARKED = 0  # the invoice whose reply is lost


def define(app, rate):
    bank = app.limit("bank", rate=rate, concurrency=4 * rate, max_unknown=1000)
    one_each = app.limit("customer", concurrency=1)

    def send(path, customer, invoice):
        return fleet.post("SUREFOOT_PROVIDER_URL", path, f"{customer} {invoice}")

    begin = app.effect(name="begin", dedupe_window=3600, heal=True)(send)
    pay = app.effect(name="pay", dedupe_window=3600, heal=True, limit=bank)(send)

    @app.effect(name="lose_reply")
    def lose_reply():
        raise ConnectionError

    @app.workflow(name="settle", limit=one_each.by(lambda customer, **_: customer))
    def settle(customer, invoice):
        begin("begin", customer, invoice)
        if invoice == PARKED:
            lose_reply()
        pay("pay", customer, invoice)

    return settle


def admission_times(app, limit):
    times = []

    def note(run, event, time):
        if isinstance(event, events.Admitted) and any(use.name == limit for use in event.uses):
            times.append(event.at)

    def read(reader):
        for head in reader.search(Query(space="run", limit=10**6)):
            History(head.key, note).load(reader)

    app._place().engine.store.read(read)
    return sorted(times)


class Fleet:
    def __init__(self, programs, app, size, lease, rate):
        self.programs, self.app, self.lease, self.rate = programs, app, lease, rate
        self.noise = []
        self.workers = [self._new_worker() for _ in range(size)]
        self.paused = {}

    def _new_worker(self):
        code = f"from tests.soak_limits import work; work({self.lease}, {self.rate})"
        worker = self.programs.start("-c", code, PYTHONPATH=str(Path(__file__).parents[1]))

        def listen():
            with contextlib.suppress(ValueError):  # the pipe was closed
                self.noise.extend(worker.stderr)

        threading.Thread(target=listen, daemon=True).start()
        return worker

    def deal(self, fault, chance):
        victim = chance.choice([each for each in self.workers if each not in self.paused] or self.workers)
        if fault == "kill":
            victim.kill()
            victim.wait()
            self.workers[self.workers.index(victim)] = self._new_worker()
        elif victim not in self.paused:
            if is_url(self.app._place().address):
                victim.send_signal(signal.SIGSTOP)
            else:
                freeze_outside_a_commit(victim, self.app)
            self.paused[victim] = time.monotonic() + self.lease * chance.uniform(0.5, 2.5)

    def until(self, condition, progress):
        """Patience runs out only when nothing moves."""

        def check(before):
            for worker in [worker for worker, until in self.paused.items() if until < time.monotonic()]:
                worker.send_signal(signal.SIGCONT)
                del self.paused[worker]
            time.sleep(0.05)
            return condition() or progress() != before

        while not condition():
            eventually(lambda before=progress(): check(before), PATIENCE)  # noqa: B008

    def drain(self):
        self.until(lambda: not self.paused, lambda: 0)
        for worker in self.workers:
            worker.stdin.close()
        for worker in self.workers:
            worker.wait(PATIENCE)


def soak(store, *, invoices, customers, rate, workers, faults, lease, seed):
    """Returns what was seen, and what was wrong with it."""
    with contextlib.ExitStack() as stack:
        provider = stack.enter_context(MockProvider("dedupe"))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="surefoot-soak-")))
        environment = {"SUREFOOT_STORE": store, "SUREFOOT_PROVIDER_URL": provider.url}
        programs = stack.enter_context(Programs(folder, environment))
        app, raw = stack.enter_context(contextlib.closing(surefoot.App(store))), Raw(store)
        settle, chance = define(app, rate), random.Random(seed)
        for invoice in range(invoices):
            settle.start(str(invoice), invoice % customers, invoice)

        def paid():
            return sum(call.path == "/pay" for call in provider.effects)

        def statuses():
            return dict(raw.sql("SELECT status, count(*) FROM streams GROUP BY status"))

        held_up = len(range(PARKED, invoices, customers))
        running = Fleet(programs, app, workers, lease, rate)
        plan = [("kill", "pause")[number % 2] for number in range(faults)]
        for fault, mark in zip(plan, sorted(chance.sample(range(1, int(invoices * 0.8)), faults)), strict=True):
            running.until(lambda mark=mark: paid() >= min(mark, invoices - held_up), paid)
            running.deal(fault, chance)
        running.until(lambda: paid() >= invoices - held_up, paid)
        running.until(lambda: statuses().get("succeeded", 0) >= invoices - held_up and "unknown" in statuses(), paid)
        while_parked = statuses()
        app.get(str(PARKED)).resolve("applied")
        running.until(lambda: paid() == invoices, paid)
        running.until(lambda: statuses() == {"succeeded": invoices}, paid)
        running.drain()
        verified = programs.surefoot("verify")

        books = defaultdict(list)
        for call in provider.effects:
            customer, invoice = map(int, call.body.split())
            books[customer].append((invoice, call.path))
        times = admission_times(app, "bank")
        busy = times[rate : int(len(times) * 0.8)]  # after the first burst, and before the customers run out of work
        wrong = {
            "never more than the rate in any window": [
                (earlier, later) for earlier, later in zip(times, times[rate:], strict=False) if later < earlier + 1
            ],
            "each customer's runs one at a time, in order, and once": [
                customer
                for customer in range(customers)
                if books[customer]
                != [(n, path) for n in range(customer, invoices, customers) for path in ("/begin", "/pay")]
            ],
            "a parked run holds up only its own customer": [while_parked]
            * (while_parked != {"succeeded": invoices - held_up, "unknown": 1, "waiting": held_up - 1}),
            "no permit is lost": raw.sql("SELECT run, call, name, state FROM permits"),
            "verify passes": [verified.stdout + verified.stderr] if verified.returncode else [],
            "no worker printed a traceback": running.noise if "Traceback" in "".join(running.noise) else [],
        }
        seen = {
            "faults": dict(Counter(plan)),
            "admissions": len(times),
            "share of the rate used": round((len(busy) - 1) / (busy[-1] - busy[0]) / rate, 3),
            "while one was parked": while_parked,
            "commonest warnings": Counter(line[:200] for line in running.noise).most_common(3),
        }
        return seen, wrong


def outage(store, payments, concurrency=16):
    """How many payments an outage leaves unknown under `max_unknown=5`, and how many it reaches."""
    with contextlib.closing(surefoot.App(store)) as app, MockProvider() as provider:
        provider.intercept = lambda moment, call: True
        os.environ["DOWN_PROVIDER_URL"] = provider.url
        limit = app.limit("down", max_unknown=5)
        pay = app.effect(name="pay", limit=limit)(lambda number: fleet.post("DOWN_PROVIDER_URL", "pay", str(number)))
        flow = app.workflow(name="flow")(lambda number: pay(number))
        for number in range(payments):
            flow.start(str(number), number)
        at_rest = "SELECT count(*) FROM streams WHERE status IN ('unknown', 'waiting') AND owner IS NULL"
        with app.worker(concurrency=concurrency):
            eventually(lambda: time.sleep(0.5) or Raw(store).sql(at_rest) == [(payments,)], PATIENCE * 5)
        return len(app.runs(status="unknown")), len(provider.calls)


def work(lease, rate):
    with system.installed(fleet.Remote()):
        app = surefoot.App(lease=lease)
        define(app, rate)
        with app.worker():
            sys.stdin.read()


def main():
    from tests.support.postgres import Cluster

    parser = argparse.ArgumentParser(prog="python -m tests.soak_limits", description=__doc__)
    defaults = {"invoices": 5000, "customers": 200, "rate": 20, "workers": 4, "faults": 30, "lease": 2.0}
    for name, default in (defaults | {"payments": 1000, "seed": random.randrange(10**6)}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = vars(parser.parse_args())
    enough = max(2 * options["customers"], 3 * options["rate"], 2 * options["faults"])
    if min(options[name] for name in defaults) <= 0 or options["invoices"] < enough:
        parser.error(f"Every number must be more than zero, and --invoices at least {enough} with the others as given")
    print(" ".join(f"--{name} {value}" for name, value in options.items()), flush=True)
    payments = options.pop("payments")
    with Cluster() as server:
        seen, wrong = soak(server.url(), **options)
        unknown, reached = outage(server.url("outage"), payments)
    seen["unknown after an outage"], share = unknown, seen["share of the rate used"]
    wrong["0.9 of the rate is used"] = [share] * (share < 0.9)
    wrong["an outage leaves five unknown, and those in flight"] = [unknown] * (not unknown == reached <= 5 + 15)
    for name, value in seen.items():
        print(f"{name}: {value}")
    for name, cases in wrong.items():
        print(f"{'FAILED' if cases else 'ok':6} {name}" + (f": {len(cases)}, such as {cases[:20]}" if cases else ""))
    return int(any(wrong.values()))


if __name__ == "__main__":
    sys.exit(main())
