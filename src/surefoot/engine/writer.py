"""An owner's writes to its run, in order, with at most one commit in flight.

The feed, and events that leave the run's listing as it is, are written on the known head. If that fails because someone
else has appended, or if the listing changes, the same writes go through a transaction that catches up first. Either
way `moves.permits` judges each event against the head that it follows, and that one check is also the fence.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from surefoot.core import chain, events, feed, fold, generations, moves
from surefoot.core import messages as m
from surefoot.core.errors import Conflict
from surefoot.core.events import Event
from surefoot.core.run import Run
from surefoot.core.status import named
from surefoot.core.updates import FeedItem
from surefoot.engine import continuing, holds
from surefoot.engine.database import Database
from surefoot.engine.history import History
from surefoot.engine.transaction import Draft, Transaction, fold_observed, new_stamp
from surefoot.store.committer import Write
from surefoot.store.contract import Append, Writer

log = logging.getLogger("surefoot")


class Batch(Struct, eq=False):
    writes: list[m.Append]
    append: Append | None = None  # if it is written on the known head
    time: float = 0.0


class Landed(Struct):
    """The committer's answer, on its way through the runner's mailbox."""

    batch: Batch
    result: Any
    error: BaseException | None


class Forestalled(Conflict):
    """Another caller created the run first."""


class RunWriter:
    def __init__(
        self,
        db: Database,
        history: History,
        fence: int,
        post: Callable[[Landed], None],
        opening: Sequence[Event] = (),
        is_behind: bool = False,
    ) -> None:
        """`opening` creates the run, as part of the first commit."""
        self.history = history
        self._db = db
        self._fence = fence
        self._post = post
        self._opening = opening
        self.pending: list[m.Append] = []
        self._in_flight: Batch | None = None
        self._broken: BaseException | None = None
        self._needs_transaction = is_behind or bool(opening)
        self._has_committed = True
        self._own_generation: Run | None = None  # once the history has gone past it
        self._feed_position = 0
        self._feed_rows: dict[m.Append, tuple[int, bytes] | None] = {}

    @property
    def is_idle(self) -> bool:
        return self._in_flight is None and not (self.pending or self._opening or self._broken)

    def was_silent(self) -> bool:
        had_committed, self._has_committed = self._has_committed, False
        return not had_committed and self._in_flight is None

    def add(self, write: m.Append) -> None:
        self.pending.append(write)

    def submit(self) -> bool:
        """Hand what is pending to the committer, which the caller must then flush. False if it has to wait."""
        if self._in_flight is not None:
            return False
        writes, self.pending = self.pending, []
        history, time = self.history, self._db.system.now()
        if self._needs_transaction:
            return self._transact(writes)
        run, envelopes, stamp, has_feed = history.run, [], new_stamp(), False
        for write in writes:
            if write.job or write.cancels_by or not (moves.holds(run, self._fence) if write.feed else write.events):
                return self._transact(writes)
            has_feed = has_feed or write.feed is not None
            for event in write.events:
                if not (fold.is_quiet(run, event) and moves.permits(run, self._fence, event)):
                    return self._transact(writes)
                envelopes.append(events.wrap(event, time, stamp))
        append = Append(history.key, "run", history.link, chain.seal(history.link, envelopes))
        work = functools.partial(self._append_with_feed, writes, append) if has_feed else append
        return self._send(Batch(writes, append, time), work)

    def _transact(self, writes: list[m.Append]) -> bool:
        return self._send(Batch(writes), functools.partial(self._write, writes))

    def _send(self, batch: Batch, work: Any) -> bool:
        post, self._in_flight = self._post, batch
        write = Write(work, lambda result, error: post(Landed(batch, result, error)), True, self.history.key)
        self._db.committer.submit(write)
        return True

    def land(self, landed: Landed) -> m.Committed | None:
        """Returns what to tell the machine, unless the writes have to be submitted again."""
        batch = landed.batch
        if batch is not self._in_flight:
            return None
        self._in_flight, self._has_committed = None, True
        if landed.error is not None:
            self._broken, self._needs_transaction = landed.error, True
            self._log_lost_receipts(batch.writes, landed.error)
            return m.Committed(None, batch.writes, [False] * len(batch.writes), error=landed.error)
        if batch.append is None:
            transaction, draft, permitted = landed.result
            if self._own_generation is None and self.history.exists and draft.run.base != self.history.run.base:
                self._own_generation = self.history.run
            self.history, self._opening, self._needs_transaction = draft.history, (), False
            self._feed_rows.clear()
            self._db.announce(transaction)
            return m.Committed(draft.run, batch.writes, permitted, draft.news)
        if not landed.result:  # someone else has appended
            self.pending[:0], self._needs_transaction = batch.writes, True
            return None
        history = self.history
        self._feed_rows.clear()
        if batch.append.records:
            history.stored(chain.link_of(batch.append.records[-1]))
        for write in batch.writes:
            for event in write.events:
                if self._db.settings.observers:
                    self._db.observe(fold_observed(history, event, batch.time))
                else:
                    fold.apply(history.run, event, batch.time)
        return m.Committed(history.run, batch.writes, [True] * len(batch.writes))

    def _log_lost_receipts(self, writes: list[m.Append], error: BaseException) -> None:
        """As when its run has been pruned. No caller may be left to tell."""
        calls = self.history.run.calls if self.history.exists else {}
        for event in (each for write in writes for each in write.events):
            if type(event) is events.Returned and (call := calls.get(event.call)) and call.intent:
                message = "%s of run %r was applied, under the key %s, but its receipt may not have been stored: %s"
                log.warning(message, named(call), self.history.key.name, call.intent.key, error)

    # On the committer's thread, and perhaps more than once

    def _append_with_feed(self, writes: list[m.Append], append: Append, writer: Writer) -> bool:
        """Like a bare append, it returns False if someone else has appended. It may have no records."""
        head, revision = writer.lock(append.key), append.after.revision
        if head is None or head.deleted or head.link != append.after:
            return False
        for write in writes:
            revision += len(write.events)
            if write.feed:
                self._publish(writer, write, *write.feed, revision)
        if append.records:
            writer.append([append])
        return True

    def _write(self, writes: list[m.Append], writer: Writer) -> tuple[Transaction, Draft, list[bool]]:
        if self._broken is not None:
            raise self._broken
        transaction = self._db.begin(writer)
        if self._opening and writer.lock(self.history.key) is not None:
            raise Forestalled(f"Run {self.history.key.name!r} was created by another caller.")
        draft = transaction.lock_own(self.history, is_new=bool(self._opening))
        if self._opening:
            draft.record(*self._opening)
            transaction.refuse_if_caller_was_undone(draft)
            draft.hold(self._db.settings.lease)
        draft.history.required()
        permitted = [self._write_one(transaction, draft, write) for write in writes]
        transaction.save()
        return transaction, draft, permitted

    def _write_one(self, transaction: Transaction, draft: Draft, write: m.Append) -> bool:
        is_more_than_events = write.job or write.feed or write.cancels_by or write.renews_from is not None
        if write.admits:
            return moves.holds(draft.run, self._fence) and holds.admit(transaction, draft, write)
        if is_more_than_events and not moves.holds(draft.run, self._fence):
            return False
        if not all(moves.permits(draft.run, self._fence, event) for event in write.events):
            if self.history.exists:
                own = self._own_generation or self.history.run
                draft.record(*generations.late_receipts(own, draft.run, write.events))
            return False
        if write.is_last and isinstance(requested := write.events[0], events.Continued):
            draft.record(continuing.completed(transaction.writer, draft.run, requested))
        else:
            draft.record(*write.events)
        if draft.run.start.budgets:
            holds.charge_ancestors(transaction, draft, write.events)
        if write.job:
            draft.record(*write.job(transaction, draft))
        if write.cancels_by and draft.run.cancelled_at is None:
            transaction.cancel(draft, write.cancels_by)
        if write.renews_from is not None:
            transaction.writer.renew(self._db.owner, [(self.history.key, self._fence)], self._db.settings.lease)
        if write.feed:
            self._publish(transaction.writer, write, *write.feed, draft.run.revision)
        return True

    def _publish(
        self, writer: Writer, write: m.Append, report: bytes, items: list[FeedItem], keep: int | None, revision: int
    ) -> None:
        if write not in self._feed_rows:  # a second try keeps its position, since the first may have been stored
            row = self._feed_rows[write] = feed.row(items, revision, self._feed_position)
            self._feed_position = row[0] if row else self._feed_position
        row = self._feed_rows[write]
        writer.publish(self.history.key, self._fence, report, [row] if row else [], keep)
