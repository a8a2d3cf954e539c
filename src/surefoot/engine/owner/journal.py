"""The owner's writes to one run, in order, with at most one commit in flight.

The hot path is a bare append on the known head. Whenever that will not do (someone else has appended, the listing
changes, another stream is written too), the same entries go through a transaction that catches up first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from surefoot.core import chain, events, fold, moves
from surefoot.core.chain import Record
from surefoot.core.errors import Conflict
from surefoot.core.events import Event
from surefoot.engine.engine import new_stamp
from surefoot.engine.flow import Promise
from surefoot.engine.history import History
from surefoot.store.committer import Write
from surefoot.store.contract import Append, Writer

Joint = Callable[[Writer], Sequence[Event]]
_Entry = tuple[Sequence[Event], Joint | None, Promise[bool]]

_PERMITTED: Promise[bool] = Promise()
_PERMITTED.settle(True)


class Journal:
    def __init__(self, history: History, fence: int, on_commit: Callable[[], None], opening: Sequence[Event]) -> None:
        """`opening` creates the run, as part of the first commit."""
        self._history = history
        self._engine = history.engine
        self._fence = fence
        self._on_commit = on_commit
        self._opening = opening
        self._pending: list[_Entry] = []
        self._is_flushing = False
        self._has_committed = True
        self.broken: BaseException | None = None
        self.was_forestalled = False  # someone else created the run first
        self.synced_turns = len(history.run.turns)

    def write(self, *new: Event, joint: Joint | None = None) -> Promise[bool]:
        """Queue events, all or none. The promise says whether the rules permitted them. Await it, or `begin` it.

        `joint` runs in the same transaction if the run is still ours. It may write other streams, and returns more
        events to record.
        """
        promise: Promise[bool] = Promise(self._engine.flush)
        with self._history.mutex:
            self._pending.append((new, joint, promise))
            if not self._is_flushing:
                self._submit()
        return promise

    def notice(self, revision: int) -> None:
        """Catch up if someone else has appended. A flush in flight does so anyway."""
        if revision > self._history.link.revision and not (self._is_flushing or self._opening or self.broken):
            self.write().begin()

    def was_silent(self) -> bool:
        """Whether nothing was committed since the last call. A commit proves the head as well as a poll does."""
        had_committed, self._has_committed = self._has_committed, False
        return not (had_committed or self._is_flushing)

    def write_here(self, event: Event) -> Promise[bool]:
        """As `write`, for a thread that would only wait. If nothing is ahead of a quiet event, it is synced at once."""
        history = self._history
        with history.mutex:
            if self._is_flushing or not self._is_quiet(event):
                return self.write(event)
            self._is_flushing = True
        time = self._engine.system.now()
        append = Append(
            history.key, "run", history.link, chain.seal(history.link, (events.wrap(event, time, new_stamp()),))
        )
        is_stored = self._engine.committer.append_alone(append)
        if is_stored:
            history.appended((event,), time, append.records[0])
            self._finish((), (), None)
            if self._is_flushing:
                self._engine.flush()
            return _PERMITTED
        promise: Promise[bool] = Promise(self._engine.flush)
        write = self._appending([((event,), None, promise)], [event], time, append)
        if is_stored is None:
            write.result, write.witness = True, (append.key, append.records[0])
        self._engine.committer.submit(write)
        return promise

    def _is_quiet(self, event: Event) -> bool:
        run = self._history.run
        return not self.broken and fold.is_quiet(run, event) and moves.permits(run, self._fence, event)

    def _submit(self) -> None:
        entries, self._pending = self._pending, []
        self._is_flushing = True
        quiet: list[Event] = []
        for new, joint, _ in entries:
            if joint or not new or not all(map(self._is_quiet, new)):
                return self._transact(entries)
            quiet += new
        history, time, stamp = self._history, self._engine.system.now(), new_stamp()
        records = chain.seal(history.link, [events.wrap(event, time, stamp) for event in quiet])
        self._engine.committer.submit(
            self._appending(entries, quiet, time, Append(history.key, "run", history.link, records))
        )

    def _appending(self, entries: list[_Entry], quiet: list[Event], time: float, append: Append) -> Write:
        return Write(append, functools.partial(self._appended, entries, quiet, time, append.records[-1]), True)

    def _appended(
        self, entries: list[_Entry], quiet: list[Event], time: float, last: Record, is_stored: bool, error: Any
    ) -> None:
        if error is None and not is_stored:
            self._transact(entries)
            return
        if error is None:
            self._history.appended(quiet, time, last)
        self._finish(entries, [True] * len(entries), error)

    def _transact(self, entries: list[_Entry]) -> None:
        def done(permitted: list[bool], error: BaseException | None) -> None:
            if error is None:
                self._opening = ()
                self._history.committed()
            self._finish(entries, permitted, error)

        self._engine.committer.submit(Write(lambda writer: self._job(writer, entries), done, True, self._history.key))

    def _job(self, writer: Writer, entries: list[_Entry]) -> list[bool]:
        if self.broken is not None:
            raise self.broken
        history, lease = self._history, None
        if self._opening:
            if history.lock(writer).head is not None:
                self.was_forestalled = True
                raise Conflict(f"Run {history.key.name!r} was created by another caller.")
            history.record(*self._opening)
            lease = self._engine.settings.lease
        else:
            history.lock_existing(writer)
        permitted = []
        for new, joint, _ in entries:
            is_permitted = all(moves.permits(history.run, self._fence, event) for event in new)
            is_permitted = is_permitted and (joint is None or moves.holds(history.run, self._fence))
            permitted.append(is_permitted)
            if is_permitted:
                history.record(*new)
            if is_permitted and joint is not None:
                history.save(writer, lease)
                more = joint(writer)
                if history.others:  # one of them may have nudged this run
                    history.relock(writer)
                history.record(*more)
        history.save(writer, lease)
        return permitted

    def _finish(self, entries: Sequence[_Entry], permitted: Any, error: BaseException | None) -> None:
        with self._history.mutex:
            self._has_committed = True
            if error is None:
                self.synced_turns = len(self._history.run.turns)
            else:
                self.broken = error
            self._is_flushing = False
            if self._pending:
                self._submit()  # the committer is still leading, and will take it
        self._on_commit()
        for index, (_, _, promise) in enumerate(entries):
            promise.settle(error is None and permitted[index], error)
