"""Group commit: writes that arrive while one commit is being synced share the next.

A store fault is retried here and nowhere else. A commit that failed may still have been stored, so before repeating
a write the committer looks for the last record that the write appended.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

from msgspec import Struct

from surefoot.core.chain import Key, Record
from surefoot.core.errors import Error, StoreError
from surefoot.store.contract import Append, Reader, Store, Writer

Job = Callable[[Writer], Any]

_BATCH = 500  # so that a batch of appends fits one SQLite statement
_LONGEST_PAUSE = 0.5
_READS = {*vars(Reader), "expect", "lock"}


class Write(Struct, eq=False):
    """An append, which gives whether it was stored, or a job, which runs inside the transaction.

    A job may run more than once. If it raises, nothing that it wrote is kept. `done` gets the result and the error,
    after the sync, on the committing thread, and again if it is interrupted. A `stubborn` write outlasts any outage.
    """

    work: Append | Job
    done: Callable[[Any, BaseException | None], None]
    stubborn: bool = False
    key: Key | None = None  # the stream that a job locks first
    result: Any = None
    error: BaseException | None = None
    witness: Append | None = None  # the last that it tried to store


class Committer:
    """Has no thread of its own: whoever calls `flush` first commits for everyone who is waiting.

    That thread is the leader. It holds a token, which it may hand to another thread. Whatever interrupts a leader, the
    batch stays in `_batch` until it is reported, and the token is handed on.
    """

    def __init__(
        self,
        store: Store,
        *,
        later: Callable[[float, Callable[[], None]], object],
        clock: Callable[[], float],
        point: Callable[[str], None],
        on_outage: Callable[[StoreError], None],
        stall: float,
    ) -> None:
        """A commit that takes `stall` seconds, retries included, counts as a sign that the store was down."""
        self.commits = 0
        self._store = store
        self._later = later
        self._clock = clock
        self._point = point
        self._on_outage = on_outage
        self._lock = threading.Lock()
        self._queue: list[Write] = []  # anyone adds to its end, and only the leader takes from it
        self._batch: list[Write] = []
        self._is_synced = False
        self._outage: StoreError | None = None  # the batch was given up, and is still to be told so
        self._leader: object = None
        self._stall = stall
        self._trying_since: float | None = None
        self._stalled_at = -math.inf
        self._failing_since: float | None = None

    def submit(self, write: Write) -> None:
        """Queue a write. Follow with `flush` or `flush_soon`."""
        self._queue.append(write)

    def flush(self) -> None:
        """Commit one batch on this thread, unless another thread is committing and so will get to it.

        Ctrl-C lands on the main thread, so that one commits only its own write.
        """
        token = object()
        try:
            if self._lead(token):
                is_shared = len(self._queue) > 1 and threading.current_thread() is threading.main_thread()
                if is_shared or self._commit_batch(token):
                    self._hand_over(token, 0)
        except BaseException:
            self._recover(token)
            raise

    def flush_soon(self) -> None:
        token = object()
        try:
            if self._lead(token):
                self._hand_over(token, 0)
        except BaseException:
            self._recover(token)
            raise

    def seconds_since_stall(self) -> float:
        now, since = self._clock(), self._trying_since
        return 0.0 if since is not None and now - since >= self._stall else now - self._stalled_at

    def _lead(self, token: object) -> bool:
        with self._lock:
            if self._leader is None and (self._queue or self._batch):
                self._leader = token
            return self._leader is token

    def _hand_over(self, token: object, delay: float) -> None:
        self._later(delay, lambda: self._take_over(token))

    def _take_over(self, token: object) -> None:
        mine = object()
        with self._lock:
            if self._leader is not token:  # it was handed over twice
                return
            self._leader = mine
        try:
            while self._commit_batch(mine):
                pass
        except BaseException:
            self._recover(mine)
            raise

    def _recover(self, token: object) -> None:
        try:
            if self._leader is token:
                self._hand_over(token, 0.001)
        except BaseException:
            if self._leader is token:
                self._leader = None  # the next flush goes on with the batch
            raise

    def _commit_batch(self, token: object) -> bool:
        """Returns whether this thread is still the leader, with more to commit."""
        if self._outage:
            self._report_outage(self._outage)
        if not (batch := self._batch):
            count = len(batch := self._queue[:_BATCH])
            self._batch, self._is_synced = batch, False
            del self._queue[:count]  # no call comes between these two lines, so nor can Ctrl-C
        if batch and not self._is_synced:
            started = self._clock()
            if self._trying_since is None:
                self._trying_since = started
            try:
                self._point("before commit")
                self._commit_or_isolate(batch)
                self._point("after commit")
            except StoreError as error:
                self._retry_later(token, error, started)
                return False
            if (now := self._clock()) - self._trying_since >= self._stall:
                self._stalled_at = now
            self._is_synced, self._trying_since, self._failing_since = True, None, None
            self.commits += 1
        _report(batch)
        with self._lock:
            self._batch = []
            if not self._queue:
                self._leader = None
            return self._leader is token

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
        appends = []
        for write in batch:
            if type(write.work) is not Append or write.witness is not None:
                return self._store.write(lambda writer: _run(writer, batch))
            appends.append(write.work)
        for write in batch:
            write.result, write.witness = True, write.work  # type: ignore[assignment]
        if False in (outcomes := self._store.append(appends)):
            for write, is_stored in zip(batch, outcomes, strict=True):
                write.result = is_stored

    def _retry_later(self, token: object, error: StoreError, started: float) -> None:
        """A commit has failed for a reason that may pass. The pause grows with the time that commits have failed for.

        Once that time reaches the store's patience, it is an outage: only stubborn writes go on waiting.
        """
        if self._failing_since is None:
            self._failing_since = started
        failing_for = self._clock() - self._failing_since
        pause = min(0.01 + failing_for / 4, _LONGEST_PAUSE)
        if failing_for < self._store.patience:
            self._batch, self._queue[:0] = [], self._batch  # one statement, so Ctrl-C finds each write in one place
            self._hand_over(token, pause)
        else:
            self._declare_outage(token, error, pause)

    def _declare_outage(self, token: object, error: StoreError, pause: float) -> None:
        """Fail every waiting write that is not stubborn. Those that come later get the store's patience anew."""
        count = len(self._queue)  # other threads may add to it meanwhile
        waiting = self._batch + self._queue[:count]
        refused = [write for write in waiting if not write.stubborn]
        self._failing_since, self._trying_since, self._stalled_at = None, None, self._clock()
        self._batch, self._outage, self._queue[:count] = refused, error, [write for write in waiting if write.stubborn]
        self._report_outage(error)
        self._hand_over(token, pause)

    def _report_outage(self, error: StoreError) -> None:
        for write in self._batch:
            write.result, write.error = None, error
        _report(self._batch)
        self._on_outage(error)
        self._batch, self._outage = [], None


def _report(batch: list[Write]) -> None:
    for write in batch:
        try:
            write.done(write.result, write.error)
        except Exception:
            logging.getLogger("surefoot").exception("Reporting a commit failed")


def _run(writer: Writer, batch: list[Write]) -> None:
    writer.expect([key for write in batch if (key := write.work.key if type(write.work) is Append else write.key)])
    todo = [
        each for each in batch if not (each.witness and _is_stored(writer, each.witness.key, each.witness.records[-1]))
    ]
    appends = [(write, write.work) for write in todo if isinstance(write.work, Append)]
    if appends:
        for (write, append), is_stored in zip(appends, writer.append([append for _, append in appends]), strict=True):
            write.result, write.witness = is_stored, append
    for write in todo:
        if not isinstance(write.work, Append):
            write.result = write.error = write.witness = None
            witnessed = _Witnessed(writer)
            try:
                write.result = write.work(cast(Writer, witnessed))
            except Error as error:
                if witnessed.has_written or isinstance(error, StoreError):
                    raise  # the batch is rolled back, and its writes are tried apart
                write.error = error
            write.witness = witnessed.last_append


def _is_stored(writer: Writer, key: Key, record: Record) -> bool:
    writer.lock(key)  # waits for the earlier try, should it still be committing
    return [found[2] for found in writer.events(key, record[0] - 1, 1)] == [record[2]]


class _Witnessed:
    """The transaction as a job sees it. Notes what the job appends, and makes a lost race repeat the batch."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.last_append: Append | None = None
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
        self.last_append = appends[-1]
        return outcomes
