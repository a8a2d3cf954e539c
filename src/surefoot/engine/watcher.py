"""Notices what other processes append: one poll serves every waiter and every run that this process holds."""

import threading
from typing import TYPE_CHECKING, Any

from surefoot.core.chain import Key
from surefoot.core.errors import StoreError
from surefoot.engine.flow import Promise, first
from surefoot.engine.system import Pacer

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine

POLL_SECONDS = 0.08


class Watcher:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._waiters: dict[Key, dict[Promise[None], int]] = {}
        self.pacer = Pacer(engine.system, POLL_SECONDS, self._poll)

    async def changed(self, key: Key, revision: int, timeout: float, *others: Promise[Any]) -> None:
        """Wait until the stream has left `revision`, one of `others` is settled, or the time is up."""
        promise: Promise[None] = Promise()
        with self._lock:
            self._waiters.setdefault(key, {})[promise] = revision
        self.pacer.wake()
        try:
            await first(promise, *others, timeout=timeout, clock=self._engine.system)
        finally:
            with self._lock:
                del self._waiters[key][promise]
                if not self._waiters[key]:
                    del self._waiters[key]

    def notify(self, key: Key, revision: int) -> None:
        for execution in self._engine.supervisor.holding(key):
            execution.journal.notice(revision)
        if key in self._waiters:
            with self._lock:
                woken = [promise for promise, seen in self._waiters.get(key, {}).items() if seen != revision]
            for promise in woken:
                promise.settle()

    def _poll(self) -> bool:
        executions = self._engine.supervisor.executions()
        with self._lock:
            keys = set(self._waiters)
        keys.update(execution.key for execution in executions if execution.journal.was_silent())
        if keys:
            try:
                heads = self._engine.store.read(lambda reader: reader.heads(list(keys)))
            except StoreError:
                return True  # whoever needs the store reports it
            for key, head in heads.items():
                self.notify(key, head.link.revision)
        return bool(keys or executions)
