"""A fleet on PostgreSQL while workers are killed and paused and the server crashes. Effects are counted at providers.

The runs use limits, generations, undo and rewinds, beside a schedule. The seed fixes which fault comes after how many
effects. The operating system's scheduling still varies.
"""

import argparse
import contextlib
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import surefoot
from surefoot.testing import MockProvider
from tests.support import fleet
from tests.support.postgres import Cluster
from tests.support.programs import Programs

FAULTS = ("kill", "pause", "restart", "kill", "pause", "kill")
KINDS = ("order", "limited", "order", "continued", "order", "undone", "order", "rewound", "order", "order")
UNDONE = ("reserve", "charge", "undo-charge", "undo-reserve")
PATIENCE = 120


class Soak:
    def __init__(self, stack, *, runs, workers, faults, lease, seed):
        self.runs, self.lease = runs, lease
        self.random = random.Random(seed)
        self.plan = [FAULTS[number % len(FAULTS)] for number in range(faults)]
        self.random.shuffle(self.plan)
        self.marks = sorted(self.random.sample(range(1, int(runs * len(fleet.EFFECTS) * 0.8)), faults))
        self.server = stack.enter_context(Cluster())
        self.keyed = stack.enter_context(MockProvider("dedupe"))
        self.plain = stack.enter_context(MockProvider("plain"))
        self.keyed.intercept = self.plain.intercept = self._intercept
        environment = {
            "SUREFOOT_STORE": self.server.url(),
            "SUREFOOT_PROVIDER_URL": self.plain.url,
            "KEYED_PROVIDER_URL": self.keyed.url,
        }
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="surefoot-soak-")))
        self.programs = stack.enter_context(Programs(folder, environment))
        self.app = stack.enter_context(contextlib.closing(surefoot.App(self.server.url())))
        self.size, self.rewinds = workers, 0
        self.workers, self.paused, self.noise = [], {}, []
        self.moved_on = threading.Condition()
        self.next_mark = self.marks[0] if faults else None

    def applied(self):
        return len(self.keyed.effects) + len(self.plain.effects)

    def _intercept(self, moment, call):
        """Hold every call from the next mark until its fault is dealt, so that a fault always meets work in flight."""
        with self.moved_on:
            self.moved_on.wait_for(lambda: self.next_mark is None or self.applied() < self.next_mark)

    def _move_on(self, mark):
        with self.moved_on:
            self.next_mark = mark
            self.moved_on.notify_all()

    def _new_worker(self):
        worker = fleet.start_worker(self.programs, self.lease, TICKS="1" * (self.next_mark is not None))
        threading.Thread(target=self._listen, args=(worker,), daemon=True).start()
        return worker

    def _listen(self, worker):
        with contextlib.suppress(ValueError):  # the pipe was closed
            self.noise.extend(worker.stderr)

    def _tend(self):
        for worker in [worker for worker, until in self.paused.items() if until < time.monotonic()]:
            worker.send_signal(signal.SIGCONT)
            del self.paused[worker]
        for index, worker in enumerate(self.workers):
            if worker.poll() is not None:
                assert worker.returncode == -signal.SIGKILL, f"A worker ended by itself:\n{''.join(self.noise[-30:])}"
                self.workers[index] = self._new_worker()

    def _until(self, condition):
        """Only a fleet that has stopped sending runs out of patience."""
        sent, since = self.applied(), time.monotonic()
        while not (self._tend() or condition()):
            if self.applied() > sent + 2 * PATIENCE:  # more than the schedule alone sends
                sent, since = self.applied(), time.monotonic()
            assert time.monotonic() < since + PATIENCE, "the fleet has stopped"
            time.sleep(0.01)

    def _rewind(self):
        """As a person would, while the faults go on."""
        with contextlib.suppress(surefoot.StoreError):
            for handle in self.app.runs(status="failed", workflow="rewound"):
                self.app.state(f"mended/{handle.id}").add("times")
                handle.rewind(1)
                self.rewinds += 1

    def _busy_worker(self):
        owners = self.server.sql("SELECT DISTINCT owner FROM surefoot.streams WHERE owner IS NOT NULL")
        pids = {int(owner.split("/")[1]) for (owner,) in owners}
        return self.random.choice([worker for worker in self.workers if worker.pid in pids] or self.workers)

    def _deal(self, fault, next_mark):
        victim = self._busy_worker()
        if self.random.random() < 0.5:  # otherwise the victim is waiting on a provider; this way it may be committing
            self._move_on(next_mark)
            time.sleep(self.random.uniform(0, 0.02))
        if fault == "kill":
            victim.kill()
            victim.wait()
        elif fault == "pause":
            victim.send_signal(signal.SIGSTOP)
            self.paused[victim] = time.monotonic() + self.lease * self.random.uniform(0.5, 2.5)
        else:
            self.server.stop()
        self._move_on(next_mark)
        if fault == "restart":
            time.sleep(self.lease * self.random.uniform(0, 1.5))
            self.server.start()

    def _is_quiet(self):
        [(busy,)] = self.server.sql("SELECT count(*) FROM surefoot.streams WHERE owner IS NOT NULL OR due IS NOT NULL")
        return not busy and not self.paused

    def _drain_workers(self):
        """A paused process can still send what it had begun. Only once all have gone are the providers' books final."""
        for worker in self.workers:
            worker.stdin.close()
        for worker in self.workers:
            worker.wait(PATIENCE)

    def _work(self, faults=()):
        self.workers = [self._new_worker() for _ in range(self.size)]
        for fault, mark, next_mark in zip(faults, self.marks, [*self.marks[1:], None], strict=False):
            self._until(lambda mark=mark: self.applied() >= mark or self._is_quiet())
            self._rewind()
            self._deal(fault, next_mark)
        self._until(lambda: time.sleep(0.1) or self._is_quiet())
        self._drain_workers()
        if not self._is_quiet():  # a worker that had been paused brought a late receipt, which freed a run
            return self._work()
        return Counter(
            dict(self.server.sql("SELECT status, count(*) FROM surefoot.streams WHERE space = 'run' GROUP BY 1"))
        )

    def _resolve(self):
        outcomes = Counter()
        for handle in self.app.runs(status="unknown"):
            for pending in [each for each in handle.pending() if each.run_id == handle.id]:
                books = self.plain if pending.name.endswith("plain") else self.keyed
                number = next((n for n, call in enumerate(books.effects, 1) if call.key == pending.key), None)
                verdict = {"outcome": "applied", "result": f"effect-{number}"} if number else {"outcome": "not_applied"}
                handle.resolve(call=pending.call, **verdict)
                outcomes[verdict["outcome"]] += 1
        return outcomes

    def run(self):
        """Returns what was seen, and what was wrong with it."""
        flows = fleet.define(self.app)
        kinds = {f"{n}-{'keyed' if n // 20 % 2 else 'plain'}": KINDS[n % len(KINDS)] for n in range(self.runs)}
        handles = [flows[kind].start(id, id) for id, kind in kinds.items()]
        after = before = self._work(self.plan)
        resolved = Counter()
        for _ in range(5):  # a run may wait for one that is parked, and fail only after that
            if (outcomes := self._resolve()) or self.app.runs(status="failed", workflow="rewound"):
                self._rewind()
                resolved, after = resolved + outcomes, self._work()
        verified = self.programs.surefoot("verify")

        sent, by_customer, receipts = defaultdict(list), defaultdict(list), {}
        for books in (self.keyed, self.plain):
            for number, call in enumerate(books.effects, 1):
                sent[call.body].append(what := call.path[1:])
                receipts[call.body, what] = f"effect-{number}"
                if kinds.get(call.body) == "limited":
                    by_customer[fleet.customer_of(call.body)].append(call.body)
        ticks = self.server.sql("SELECT name FROM surefoot.streams WHERE workflow = 'tick'")
        finished = [each for each in handles if kinds[each.id] != "undone" and each.status() == "succeeded"]
        wrong = {
            "no effect duplicated": [id for id, names in sent.items() if len(set(names)) < len(names)],
            "no effect lost or out of order": [
                id for id, kind in kinds.items() if tuple(sent[id]) != (UNDONE if kind == "undone" else fleet.EFFECTS)
            ],
            "one limited order of a customer at a time": [
                ids for ids in by_customer.values() if ids != sorted(ids, key=lambda id: int(id.partition("-")[0]))
            ],
            "each tick sent once": [len(ticks)] * (len(ticks) != sum(names == ["tick"] for names in sent.values())),
            "no run was blocked or left behind": sorted(set(before) - {"succeeded", "failed", "unknown", "waiting"}),
            "every run succeeded once resolved, or was undone": self.server.sql(
                "SELECT name, status, reason FROM surefoot.streams WHERE space = 'run' AND status <> 'succeeded' "
                "AND NOT (workflow = 'undone' AND reason LIKE '%%its undo is%%')"
            ),
            "every receipt is the provider's": [
                handle.id
                for handle in finished
                if handle.result() != [receipts.get((handle.id, what)) for what in fleet.EFFECTS]
            ],
            "verify passes": [verified.stdout + verified.stderr] if verified.returncode else [],
            "no worker printed a traceback": self.noise if any("Traceback" in line for line in self.noise) else [],
        }
        seen = {
            "faults": dict(Counter(self.plan)),
            "effects": self.applied(),
            "ticks": len(ticks),
            "rewinds": self.rewinds,
            "resends answered from a key": len(self.keyed.calls) - len(self.keyed.effects),
            "before resolving": dict(before),
            "resolved": dict(resolved),
            "after resolving": dict(after),
            "commonest warnings": Counter(re.sub(r"\d+", "N", line)[:200] for line in self.noise).most_common(3),
        }
        return seen, wrong


def soak(**options):
    with contextlib.ExitStack() as stack:
        soak = Soak(stack, **options)
        stack.callback(soak._move_on, None)
        return soak.run()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    defaults = {"runs": 1000, "workers": 4, "faults": 30, "lease": 2.0, "seed": random.randrange(10**6)}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = vars(parser.parse_args())
    if min(options["runs"], options["workers"], options["lease"]) <= 0 or not 0 <= options["faults"] <= options["runs"]:
        parser.error("--runs, --workers and --lease must be more than zero, and --faults from zero to --runs")
    print(" ".join(f"--{name} {value}" for name, value in options.items()), flush=True)
    seen, wrong = soak(**options)
    for name, value in seen.items():
        print(f"{name}: {value}")
    for name, cases in wrong.items():
        print(f"{'FAILED' if cases else 'ok':6} {name}" + (f": {len(cases)}, such as {cases[:20]}" if cases else ""))
    return int(any(wrong.values()))


if __name__ == "__main__":
    sys.exit(main())
