"""Group commit: writes that arrive while one commit is being synced share the next.

A store fault is retried here and nowhere else. A commit that failed may still have been stored, so before repeating
a write the committer looks for the last record that the write appended.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

from surefoot.core.chain import Key, Record
from surefoot.core.errors import Error, StoreError
from surefoot.store.contract import Append, Reader, Store, Writer

Job = Callable[[Writer], Any]

_BATCH = 500  # so that a batch of appends fits one SQLite statement
_LONGEST_PAUSE = 0.5
_READS = {*vars(Reader), "expect", "lock"}


class Write:
    """An append, which gives whether it was stored, or a job, which runs inside the transaction.

    A job may run more than once. If it raises, nothing that it wrote is kept. `done` gets the
    result and the error, after the sync, on the committing thread. A `stubborn` write outlasts any outage.
    """

    __slots__ = ("done", "error", "key", "result", "stubborn", "witness", "work")

    def __init__(
        self,
        work: Append | Job,
        done: Callable[[Any, BaseException | None], None],
        stubborn: bool = False,
        key: Key | None = None,
    ) -> None:
        self.work = work
        self.done = done
        self.stubborn = stubborn
        self.key = work.key if isinstance(work, Append) else key  # the stream that it locks first
        self.result: Any = None
        self.error: BaseException | None = None
        self.witness: tuple[Key, Record] | None = None


class Committer:
    """Has no thread of its own: whoever calls `flush` first commits for everyone who is waiting."""

    def __init__(
        self,
        store: Store,
        *,
        later: Callable[[float, Callable[[], None]], object],
        clock: Callable[[], float],
        point: Callable[[str], None],
        on_outage: Callable[[StoreError], None],
    ) -> None:
        self.commits = 0
        self._store = store
        self._later = later
        self._clock = clock
        self._point = point
        self._on_outage = on_outage
        self._lock = threading.Lock()
        self._queue: list[Write] = []
        self._has_leader = False
        self._failing_since: float | None = None

    def submit(self, write: Write) -> None:
        """Queue a write. Follow with `flush` or `flush_soon`."""
        with self._lock:
            self._queue.append(write)

    def flush(self) -> None:
        """Commit one batch on this thread, unless another thread is committing and so will get to it."""
        if self._lead() and self._commit_batch():
            self._later(0, self._drain)

    def append_alone(self, append: Append) -> bool | None:
        """Commit on this thread, skipping the queue, if nobody else is writing.

        Unless it returns True, submit the append as a `Write`. After None it may be stored already, so set the witness.
        """
        with self._lock:
            if self._has_leader or self._queue:
                return False
            self._has_leader = True
        try:
            self._point("before commit")
            [is_stored] = self._store.append((append,))
            self._point("after commit")
            self.commits += 1
            return is_stored
        except Exception:
            return None
        finally:
            if self._keep_leading():
                self._later(0, self._drain)

    def flush_soon(self) -> None:
        if self._lead():
            self._later(0, self._drain)

    def _lead(self) -> bool:
        with self._lock:
            if self._has_leader or not self._queue:
                return False
            self._has_leader = True
            return True

    def _drain(self) -> None:
        while self._commit_batch():
            pass

    def _commit_batch(self) -> bool:
        """Returns whether this thread is still the leader, with more to commit."""
        with self._lock:
            batch, self._queue = self._queue[:_BATCH], self._queue[_BATCH:]
        started = self._clock()
        try:
            self._point("before commit")
            self._commit_or_isolate(batch)
            self._point("after commit")
        except StoreError as error:
            self._pause(batch, error, started)
            return False
        except BaseException:  # Ctrl-C on the leading thread: the others still need their commit
            self._retry(batch, 0)
            raise
        self._failing_since = None
        self.commits += 1
        return self._report(batch)

    def _report(self, batch: list[Write]) -> bool:
        waiting = iter(batch)
        try:
            for write in waiting:
                write.done(write.result, write.error)
        except BaseException:
            self._later(0, lambda: self._drain() if self._report(list(waiting)) else None)
            raise
        return self._keep_leading()

    def _keep_leading(self) -> bool:
        with self._lock:
            self._has_leader = bool(self._queue)
            return self._has_leader

    def _commit_or_isolate(self, batch: list[Write]) -> None:
        """A lasting error may be one write's fault, and then must not fail those that share its commit."""
        try:
            self._commit(batch)
        except Exception as error:
            if isinstance(error, StoreError) and error.transient:
                raise
            if len(batch) == 1:
                batch[0].result, batch[0].error = None, error
            else:
                for write in batch:
                    self._commit_or_isolate([write])

    def _commit(self, batch: list[Write]) -> None:
        appends = [write.work for write in batch if type(write.work) is Append and write.witness is None]
        if len(appends) < len(batch):
            self._store.write(lambda writer: _run(writer, batch))
        elif appends:
            for write, append in zip(batch, appends, strict=True):
                write.result, write.witness = True, (append.key, append.records[-1])
            for write, is_stored in zip(batch, self._store.append(appends), strict=True):
                write.result = is_stored

    def _pause(self, batch: list[Write], error: StoreError, started: float) -> None:
        if self._failing_since is None:
            self._failing_since = started
        failing_for = self._clock() - self._failing_since
        refused: list[Write] = []
        if failing_for >= self._store.patience:
            self._failing_since = None
            with self._lock:
                batch, self._queue = batch + self._queue, []
            refused = [write for write in batch if not write.stubborn]
            batch = [write for write in batch if write.stubborn]
        self._retry(batch, min(0.01 + failing_for / 4, _LONGEST_PAUSE))
        for write in refused:
            write.done(None, error)
        if failing_for >= self._store.patience:
            self._on_outage(error)

    def _retry(self, batch: list[Write], delay: float) -> None:
        with self._lock:
            self._queue[:0] = batch
        self._later(delay, self._drain)


def _run(writer: Writer, batch: list[Write]) -> None:
    writer.expect([write.key for write in batch if write.key])
    todo = [write for write in batch if not (write.witness and _is_stored(writer, *write.witness))]
    appends = [(write, write.work) for write in todo if isinstance(write.work, Append)]
    if appends:
        for (write, append), is_stored in zip(appends, writer.append([append for _, append in appends]), strict=True):
            write.result, write.witness = is_stored, (append.key, append.records[-1])
    for write in todo:
        if not isinstance(write.work, Append):
            write.result = write.error = write.witness = None
            witnessed = _Witnessed(writer, write)
            try:
                write.result = write.work(cast(Writer, witnessed))
            except Error as error:
                if witnessed.has_written or isinstance(error, StoreError):
                    raise  # the batch is rolled back, and its writes are tried apart
                write.error = error


def _is_stored(writer: Writer, key: Key, record: Record) -> bool:
    writer.lock(key)  # waits for the earlier try, should it still be committing
    return [found[2] for found in writer.events(key, record[0] - 1, 1)] == [record[2]]


class _Witnessed:
    """The transaction as a job sees it. Notes what the job appends, and makes a lost race repeat the batch."""

    def __init__(self, writer: Writer, write: Write) -> None:
        self._writer = writer
        self._write = write
        self.has_written = False

    def __getattr__(self, name: str) -> Any:
        if name not in _READS:
            self.has_written = True
        return getattr(self._writer, name)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        self.has_written = True
        outcomes = self._writer.append(appends)
        if not all(outcomes):  # a stream that does not exist yet cannot be locked
            raise StoreError(f"Another writer got to {appends[outcomes.index(False)].key} first.", transient=True)
        self._write.witness = (appends[-1].key, appends[-1].records[-1])
        return outcomes
