"""Runs a contender in a process of its own, which stays warm between its turns."""

import asyncio
import contextlib
import importlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import model
from benchmarks.apart import process
from benchmarks.workload import Sample, sample, together

_WARM_UP_STEPS = 10
_WARM_UP_SECONDS = 1.2  # a new WAL syncs slowly while it grows, which would flatter whoever fills theirs first


class Entrant:
    """`name` is a class in `benchmarks.contenders`, such as "with_dbos.Contender"."""

    def __init__(self, name, address):
        self._child = process()
        self._entered = self._child.submit(_enter, name, str(address))

    def __enter__(self):
        self._entered.result()
        return self

    def __exit__(self, *error):
        with self._child:
            self._child.submit(_call, "close").result()

    def warm_up(self, way):
        self._child.submit(_call, "warm_up", way).result()

    def sample(self, way, runs, steps) -> Sample:
        """`way` is "blocking" (one `def` run after another), "threads" or "tasks"."""
        return self._child.submit(_call, "sample", way, runs, steps).result()

    def converse(self, agents, turns) -> list[float]:
        """The latency that each model call had added to it."""
        return self._child.submit(_call, "converse", agents, turns).result()

    def pid(self):
        return self._child.submit(os.getpid).result()


class _Lane:
    def __init__(self, contender):
        self.contender = contender
        self.loop = asyncio.Runner()
        self.stack = contextlib.AsyncExitStack()
        self.labels = (f"run{number}" for number in itertools.count())
        self.warm = set()
        if hasattr(contender, "open_async"):
            self.loop.run(contender.open_async(self.stack))

    def blocking(self, label, runs, steps):
        for number in range(runs):
            self.contender.run(f"{label}-{number}", steps)

    def threads(self, label, runs, steps):
        with ThreadPoolExecutor(runs) as pool:
            list(pool.map(lambda number: self.contender.run(f"{label}-{number}", steps), range(runs)))

    def tasks(self, label, runs, steps):
        self.loop.run(together(self.contender, label, runs, steps))

    def warm_up(self, way):
        """The first way fills the WAL. Any other only has its own code to load."""
        until = time.monotonic() + (0 if self.warm else _WARM_UP_SECONDS)
        while way not in self.warm or time.monotonic() < until:
            self.warm.add(way)
            getattr(self, way)(next(self.labels), 1, _WARM_UP_STEPS)

    def sample(self, way, runs, steps):
        go = getattr(self, way)
        self.warm_up(way)
        commits = getattr(self.contender, "commits", None)
        before = commits and commits()
        taken = sample(lambda: go(next(self.labels), runs, steps), runs, steps)
        return taken._replace(commits=commits and (commits() - before) / (runs * steps))

    def converse(self, agents, turns):
        return self.loop.run(model.added_latencies(self.contender, next(self.labels), agents, turns))

    def close(self):
        with self.loop:
            self.loop.run(self.stack.aclose())
            self.contender.close()


def _enter(name, address):
    global _lane
    module, _, attribute = name.partition(".")
    _lane = _Lane(getattr(importlib.import_module(f"benchmarks.contenders.{module}"), attribute)(address))


def _call(method, *arguments):
    return getattr(_lane, method)(*arguments)
