"""A run as read from the store and verified, with the means to append to it inside a transaction."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from surefoot.core import chain, commands, events, fold, updates
from surefoot.core.chain import Envelope, Key, Record, Validator
from surefoot.core.errors import Blocked, Conflict, NotFound, not_found
from surefoot.core.events import Event, RunRef
from surefoot.core.listing import Head
from surefoot.core.run import Run
from surefoot.core.status import Status, status_of, summarize
from surefoot.engine.engine import new_stamp
from surefoot.engine.system import log
from surefoot.store import paging
from surefoot.store.contract import Append, Reader, Writer

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine

Listener = Callable[[Run, Event, float], object]


def run_key(ref: RunRef) -> Key:
    return Key(ref.tenant, "run", ref.id)


class History:
    """`record` folds an event at once and `save` stores it, so between the two the run is ahead of the store.

    If the transaction is then rolled back, the next `lock` starts again from the stored events.
    """

    run: Run

    def __init__(self, engine: "Engine", key: Key, listener: Listener | None = None) -> None:
        self.engine = engine
        self.key = key
        self.ref = RunRef(key.tenant, key.name)
        self.mutex = threading.RLock()  # held to change the run, and to decide from it
        self.head: Head | None = None
        self.link = chain.origin(key)
        self.others: list[History] = []  # written in the same transaction
        self._listener = listener
        self._staged: list[Envelope] = []
        self._updates: list[updates.Update] = []
        self._status: Status | None = None
        self._reported = 0
        self._is_uncommitted = False

    @property
    def exists(self) -> bool:
        return bool(self.link.revision or self._staged)

    # Reading

    def load(self, reader: Reader) -> "History":
        """Catch up with the store. Raises `NotFound` if there is no such run, and `Blocked` if it is damaged."""
        self.refresh(reader)
        return self._required()

    def refresh(self, reader: Reader) -> None:
        self._catch_up(reader, reader.heads([self.key]).get(self.key))

    def lock(self, writer: Writer) -> "History":
        self._begin()
        return self.relock(writer)

    def lock_if_new(self, writer: Writer) -> bool:
        """Whether there is no such run yet. One that exists is left unread."""
        self._begin()
        return writer.lock(self.key) is None

    def _begin(self) -> None:
        if self._is_uncommitted:
            self._rewind()
        self._is_uncommitted = True

    def relock(self, writer: Writer) -> "History":
        self._catch_up(writer, writer.lock(self.key))
        return self

    def lock_existing(self, writer: Writer) -> "History":
        return self.lock(writer)._required()

    def other(self, ref: RunRef) -> "History":
        """Another run, to be written in the same transaction and announced with this one."""
        self.others.append(History(self.engine, run_key(ref)))
        return self.others[-1]

    def owner_lost(self, reader: Reader) -> events.OwnerLost | None:
        """The event to record if the run's owner is provably dead, or has let its lease lapse."""
        if self.head is None or self.run.owner is None:
            return None
        now = self.engine.system.now()
        lapsed_for = reader.now() - self.head.lease_until
        is_dead = self.engine.system.is_dead(self.run.owner)
        if lapsed_for <= 0 and not is_dead:
            return None
        return events.OwnerLost(since=min(now, max(now - lapsed_for, self.run.latest)), is_dead=is_dead)

    def _required(self) -> "History":
        if self.head is not None and self.head.deleted:
            raise NotFound(
                f"Run {self.key.name!r} was pruned. Only its id is kept, so that it is never used again.", pruned=True
            )
        if not self.exists:
            raise not_found("run", self.key.name, self.key.tenant, "runs")
        return self

    def refuse_if_pruned(self) -> None:
        if self.head is not None and self.head.deleted:
            raise Conflict(f"The id {self.key.name!r} belongs to a finished run that was pruned. Use a new id.")

    def _catch_up(self, reader: Reader, head: Head | None) -> None:
        self.head = head
        if head is None or head.deleted:
            return
        with self.mutex if not self.link.revision else contextlib.nullcontext():  # hide a half-built run
            validator = Validator(self.key, self._fold_stored, self.link)
            try:
                paging.catch_up(reader, validator, head)
            finally:
                self.link = validator.position
        self._status = None
        self._reported = len(self.run.findings)

    def _rewind(self) -> None:
        self.link = chain.origin(self.key)
        self._staged, self._updates, self.others = [], [], []

    def _fold_stored(self, revision: int, envelope: Envelope) -> None:
        event = events.unwrap(envelope)
        self._fold(event, envelope.time, revision == 1)
        if self._listener is not None:
            self._listener(self.run, event, envelope.time)

    def _fold(self, event: Event, time: float, is_first: bool) -> None:
        with self.mutex:
            if is_first:
                self.run = fold.begin(self.ref, event, time)
            else:
                fold.apply(self.run, event, time)

    # Writing

    def record(self, *new: Event) -> None:
        with self.mutex:
            for event in new:
                time = self.engine.system.now()
                self._fold_own(event, time)
                self._staged.append(events.wrap(event, time, new_stamp()))

    def _fold_own(self, event: Event, time: float) -> None:
        if not self.engine.settings.observers:
            self._fold(event, time, not self.exists)
            return
        with self.mutex:
            before = self._status or (status_of(self.run) if self.exists else None)
            self._fold(event, time, not self.exists)
            self._status = status_of(self.run)
            self._updates += updates.from_event(self.run, event, time, before, self._status)

    def save(self, writer: Writer, lease: float | None = None) -> None:
        """Store what was recorded with the run's listing, and tell the runs that wait on this one."""
        if not self._staged:
            return
        told = []
        if self.run.watchers:
            status = status_of(self.run)
            if told := [watcher for watcher, saw in self.run.watchers.items() if commands.is_news(status, saw)]:
                self.record(events.Told(watchers=told))
        records = chain.seal(self.link, self._staged)
        writer.append([Append(self.key, "run", self.link, records)])
        self.link, self._staged = chain.link_of(records[-1]), []
        writer.summarize(self.key, summarize(self.run), lease)
        for watcher in told:
            with contextlib.suppress(NotFound, Blocked):
                history = self.other(watcher).lock_existing(writer)
                if self.ref in history.run.awaiting:
                    history.record(events.Nudged(child=self.ref))
                    history.save(writer)

    def committed(self) -> None:
        """Call once the transaction is synced."""
        self._is_uncommitted = False
        others, self.others = self.others, []
        if self.link.revision and not self._staged:
            for finding in self.run.findings[self._reported :]:
                log.warning("Run %r: %s", self.key.name, finding)
            self._reported = len(self.run.findings)
            self._tell_observers()
            self.engine.watcher.notify(self.key, self.link.revision)
        for other in others:
            other.committed()

    def appended(self, new: Sequence[Event], time: float, last: Record) -> None:
        """Fold quiet events, which were stored without a look at the run."""
        with self.mutex:
            for event in new:
                if self.engine.settings.observers:
                    self._fold_own(event, time)
                else:
                    fold.apply(self.run, event, time)
        self.link = chain.link_of(last)
        if self._updates:
            self._tell_observers()

    def _tell_observers(self) -> None:
        pending, self._updates = self._updates, []
        self.engine.observe(pending)
