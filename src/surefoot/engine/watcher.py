"""Notices what others append: one poll serves every waiter and every run that this process owns."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

from surefoot.core.chain import Key
from surefoot.core.errors import StoreError
from surefoot.engine.flow import Promise, first
from surefoot.engine.system import Pacer, System, log
from surefoot.store.contract import Store

POLL_SECONDS = 0.08
_MOST_REMEMBERED = 1000


class Owner(Protocol):
    def notice(self, revision: int) -> None: ...
    def was_silent(self) -> bool:
        """Whether it committed nothing since it was last asked. A commit proves the head as well as a poll does."""

    def report_outage(self, error: StoreError) -> None: ...


class Watcher:
    def __init__(self, system: System) -> None:
        self._system = system
        self._lock = threading.Lock()
        self._waiters: dict[Key, dict[Promise[None], int]] = {}
        self._latest: dict[Key, int] = {}
        self._owners: dict[Owner, Key] = {}
        self._owners_of: dict[Key, tuple[Owner, ...]] = {}
        self._workers: dict[Callable[[], object], None] = {}
        self._pacer = Pacer(system, POLL_SECONDS, self._poll)

    def poll_with(self, store: Store) -> None:
        self._store = store

    async def changed(self, key: Key, revision: int, timeout: float, *others: Promise[Any]) -> None:
        """Wait until the stream has left `revision`, one of `others` is settled, or the time is up."""
        promise: Promise[None] = Promise()
        with self._lock:
            self._waiters.setdefault(key, {})[promise] = revision
        try:
            if self._latest.pop(key, 0) <= revision:  # or this process has appended since the caller looked
                self._pacer.wake()
                await first(promise, *others, timeout=timeout, clock=self._system)
        finally:
            with self._lock:
                del self._waiters[key][promise]
                if not self._waiters[key]:
                    del self._waiters[key]

    def add(self, key: Key, owner: Owner) -> None:
        with self._lock:
            self._owners[owner], self._owners_of[key] = key, (*self._owners_of.get(key, ()), owner)
        self._pacer.wake()

    def remove(self, owner: Owner) -> None:
        with self._lock:
            if (key := self._owners.pop(owner, None)) and (others := self._owners_of.pop(key)) != (owner,):
                self._owners_of[key] = tuple(each for each in others if each is not owner)

    def add_worker(self, wake: Callable[[], object]) -> None:
        """`wake` is called when this process makes a run due."""
        self._workers[wake] = None

    def remove_worker(self, wake: Callable[[], object]) -> None:
        self._workers.pop(wake, None)

    def notify(self, key: Key, revision: int) -> None:
        if len(self._latest) >= _MOST_REMEMBERED:
            self._latest = {}
        self._latest[key] = revision
        for owner in self._owners_of.get(key, ()):
            owner.notice(revision)
        if key in self._waiters:
            with self._lock:
                woken = [promise for promise, seen in self._waiters.get(key, {}).items() if seen != revision]
            for promise in woken:
                promise.settle()

    def notify_due(self) -> None:
        for wake in list(self._workers):
            wake()

    def report_outage(self, error: StoreError) -> None:
        log.warning("%s", error)
        for owner in list(self._owners):
            owner.report_outage(error)

    def _poll(self) -> bool:
        with self._lock:
            awaited, owners = list(self._waiters), list(self._owners.items())
        silent = {owner: key for owner, key in owners if owner.was_silent()}
        if keys := list({*awaited, *silent.values()}):
            try:
                revisions = self._store.read(lambda reader: reader.revisions(keys))
            except StoreError:
                return True  # whoever needs the store reports it
            for owner, key in silent.items():
                owner.notice(revisions.get(key, 0))
            for key in filter(revisions.__contains__, awaited):
                self.notify(key, revisions[key])
        return bool(keys or owners)
