"""One app's use of one store in one process: reads, group commit, and the background work that they need."""

import atexit
import contextlib
import contextvars
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from surefoot.core.chain import Key
from surefoot.core.errors import NoStore, StoreError
from surefoot.core.updates import Update
from surefoot.engine import system
from surefoot.engine.flow import Promise, first
from surefoot.engine.owner.supervisor import Supervisor
from surefoot.engine.watcher import Watcher
from surefoot.store.committer import Committer, Write
from surefoot.store.contract import Append, Reader, Store, Writer

T = TypeVar("T")

_stamps = random.Random()  # not the module's own generator, which programs seed


def new_stamp() -> int:
    return _stamps.getrandbits(48)


@dataclass(frozen=True, slots=True)
class Settings:
    lease: float
    replay_timeout: float
    max_value_bytes: int
    observers: Sequence[Callable[[Update], object]]


class Engine:
    """`store`, `committer` and `owner` exist once `open`, `read` or `commit` has been awaited."""

    store: Store
    committer: Committer
    owner: str

    def __init__(self, address: str, settings: Settings) -> None:
        self.address = address
        self.settings = settings
        self.system = system.current
        self.supervisor = Supervisor(self)
        self.watcher = Watcher(self)
        self.is_open = False
        self.is_inherited = False  # across a fork
        self._opening = threading.Lock()
        self._reads: list[None] = []  # one for each in progress; unlike a counter, it needs no lock
        _engines.add(self)

    async def open(self, *, create: bool = False) -> None:
        """Only a call that starts something creates the store."""
        if not self.is_open:
            await self._patiently(lambda: self._open(create), lambda: _FIRST_OPEN_PATIENCE)

    async def has_store(self) -> bool:
        """A store that nothing has created yet reads as empty."""
        with contextlib.suppress(NoStore):
            await self.open()
        return self.is_open

    async def read(self, work: Callable[[Reader], T]) -> T:
        await self.open()
        self._reads.append(None)
        try:
            return await self._patiently(lambda: self.store.read(work), lambda: self.store.patience)
        finally:
            self._reads.pop()

    @property
    def is_reading(self) -> bool:
        return bool(self._reads)

    async def commit(self, job: Callable[[Writer], T], key: Key | None = None) -> T:
        """Run a job in the next commit. See `Write` for what it may do."""
        await self.open()
        return await self.submit(job, key)  # type: ignore[no-any-return]

    def submit(self, work: Append | Callable[[Writer], Any], key: Key | None = None) -> Promise[Any]:
        promise: Promise[Any] = Promise(self.flush)
        self.committer.submit(Write(work, promise.settle, key=key))
        return promise

    def flush(self, inline: bool = False) -> None:
        if inline:
            self.committer.flush()
        else:
            self.committer.flush_soon()

    def offload(self, work: Callable[[], T]) -> Promise[T]:
        """Blocking work: a blocking caller does it itself, and any other has it done on a thread."""
        promise: Promise[T] = Promise()

        def run() -> None:
            try:
                value = work()
            except Exception as error:
                promise.settle(None, error)
            else:
                promise.settle(value)

        promise.start = lambda inline: run() if inline else self.system.offload(run)
        return promise

    async def pause(self, seconds: float) -> None:
        await first(timeout=seconds, clock=self.system)

    def observe(self, updates: list[Update]) -> None:
        for update in updates:
            for observer in self.settings.observers:
                try:
                    contextvars.Context().run(observer, update)
                except Exception:
                    system.log.exception("The observer %r failed", observer)

    def close(self) -> None:
        if self.is_open:
            self._finalizer.detach()
            self.store.close()

    async def _patiently(self, work: Callable[[], T], patience: Callable[[], float]) -> T:
        started = self.system.monotonic()
        while True:
            try:
                return await self.offload(work)
            except StoreError as error:
                waited = self.system.monotonic() - started
                if not error.transient or waited >= patience():
                    raise
            await self.pause(min(0.01 + waited / 4, 0.5))

    def _open(self, create: bool) -> None:
        with self._opening:
            if self.is_open:
                return
            _close_unused()
            self.store = self.system.open_store(self.address, create=create)
            self.owner = self.system.new_owner()
            self.committer = Committer(
                self.store,
                later=self._commit_later,
                clock=self.system.monotonic,
                point=self.system.point,
                on_outage=self.supervisor.report_outage,
            )
            # Closing takes locks, which a finalizer must not: it runs wherever the collector happens to.
            self._finalizer = weakref.finalize(self, _unused.append, self.store)
            self._finalizer.atexit = False
            self.is_open = True

    def _commit_later(self, delay: float, task: Callable[[], None]) -> None:
        if delay:
            self.system.later(delay, lambda: self.system.spawn(task))
        else:
            self.system.spawn(task)


_FIRST_OPEN_PATIENCE = 5.0
_EXIT_PATIENCE = 2.0
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_unused: list[Store] = []


def _close_unused() -> None:
    while _unused:
        _unused.pop().close()


@atexit.register
def _close_all() -> None:
    """Let interrupted runs record that they stopped, then leave each SQLite store whole in its one file."""
    engines = [engine for engine in _engines if not engine.is_inherited]
    until = time.monotonic() + _EXIT_PATIENCE
    while time.monotonic() < until and any(engine.supervisor.is_winding_down() for engine in engines):
        time.sleep(0.01)
    for engine in engines:
        engine.close()
    _close_unused()


def _after_fork() -> None:
    _stamps.seed()
    _unused.clear()
    for engine in _engines:
        engine.is_inherited = True
        if engine.is_open:
            engine._finalizer.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
