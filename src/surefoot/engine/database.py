"""One open store: reads, group commit, transactions on runs, and telling this process what was committed."""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from surefoot.core import events, scheduling
from surefoot.core.chain import Key
from surefoot.core.errors import NoStore, StoreError
from surefoot.core.updates import Update
from surefoot.engine.flow import Promise, first, offload
from surefoot.engine.history import History
from surefoot.engine.settings import Settings
from surefoot.engine.snapshots import Snapshots
from surefoot.engine.system import System, log
from surefoot.engine.transaction import Transaction
from surefoot.engine.watcher import Watcher
from surefoot.store.committer import Committer, Write
from surefoot.store.contract import Append, Reader, Store, Writer

T = TypeVar("T")

_FIRST_OPEN_PATIENCE = 5.0
_unused: list[Store] = []


class Database:
    """`store`, `committer` and `owner` exist once `open`, `read` or `commit` has been awaited."""

    store: Store
    committer: Committer
    owner: str  # this process, as the runs that it claims name it

    def __init__(self, address: str, settings: Settings, system: System) -> None:
        self.address = address
        self.settings = settings
        self.system = system
        self.watcher = Watcher(system)
        self.is_open = False
        self.is_inherited = False  # across a fork
        self._snapshots = Snapshots()
        self._declared: dict[str, events.Use] = {}  # the limits whose numbers this process has stored
        self._opening = threading.Lock()
        self._reads: list[None] = []  # one for each in progress; unlike a counter, it needs no lock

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
        return offload(work, self.system)

    async def pause(self, seconds: float) -> None:
        await first(timeout=seconds, clock=self.system)

    # Runs

    def load(self, reader: Reader, key: Key) -> History:
        """The run as it is now, which the caller must not change. Of a long one, only what is new is verified."""
        history = self._snapshots.read(reader, key, reader.heads([key]).get(key)).required()
        self._snapshots.keep(history)
        return history

    def owner_lost(self, history: History, reader: Reader) -> events.OwnerLost | None:
        if history.head is None or history.run.owner is None:
            return None
        lapsed_for = reader.now() - history.head.lease_until
        if lapsed_for > 0 and self.committer.seconds_since_stall() < self.settings.lease:
            lapsed_for = 0  # the store was down, and its owner could not renew: it gets a lease's time to come back
        return scheduling.owner_lost(history.run, lapsed_for, self.system.is_dead(history.run.owner), self.system.now())

    def begin(self, writer: Writer) -> Transaction:
        return Transaction(
            writer, self.system, self._snapshots, self.owner_lost, bool(self.settings.observers), self._declared
        )

    async def transact(self, job: Callable[[Transaction], T], key: Key | None = None) -> T:
        """Run a job on runs in the next commit. It locks `key` first."""

        def work(writer: Writer) -> tuple[Transaction, T]:
            transaction = self.begin(writer)
            result = job(transaction)
            transaction.save()
            return transaction, result

        transaction, result = await self.commit(work, key)
        self.announce(transaction)
        return result

    def announce(self, transaction: Transaction) -> None:
        """Call once it is synced."""
        self._declared |= transaction.declares
        for key, draft in transaction.drafts.items():
            for finding in draft.new_findings:
                log.warning("Run %r: %s", key.name, finding)
            self.observe(draft.updates)
            if key != transaction.owned:
                self._snapshots.keep(draft.history)
        for key, revision in transaction.revisions.items():
            self.watcher.notify(key, revision)
        if transaction.due:
            self.watcher.notify_due()

    def observe(self, updates: list[Update]) -> None:
        for update in updates:
            for observer in self.settings.observers:
                try:
                    contextvars.Context().run(observer, update)
                except Exception:
                    log.exception("The observer %r failed", observer)

    # Opening and closing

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
            close_unused()
            self.system.start_timers()
            self.store = self.system.open_store(self.address, create=create)
            self.owner = self.system.new_owner()
            self.committer = Committer(
                self.store,
                later=self._commit_later,
                clock=self.system.monotonic,
                point=self.system.point,
                on_outage=self.watcher.report_outage,
                stall=self.settings.lease / 4,
            )
            self.watcher.poll_with(self.store)
            # Closing takes locks, which a finalizer must not: it runs wherever the collector happens to.
            self._finalizer = weakref.finalize(self, _unused.append, self.store)
            self._finalizer.atexit = False
            self.is_open = True

    def _commit_later(self, delay: float, task: Callable[[], None]) -> None:
        if delay:
            self.system.later(delay, lambda: self.system.spawn_soon(task))
        else:
            self.system.spawn_soon(task)

    def disown(self) -> None:
        """This is a forked child, which must neither use nor close its parent's connections."""
        self.is_inherited = True
        _unused.clear()
        if self.is_open:
            self._finalizer.detach()


def close_unused() -> None:
    while _unused:
        _unused.pop().close()
