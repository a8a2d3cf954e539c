"""A run as read from the store and verified."""

import math
from collections.abc import Callable

from surefoot.core import chain, events, fold
from surefoot.core.chain import Envelope, Key, Link, Validator
from surefoot.core.errors import Conflict, NotFound, not_found
from surefoot.core.events import Event, RunRef
from surefoot.core.listing import Head
from surefoot.core.run import Run
from surefoot.store import paging
from surefoot.store.contract import Reader

Listener = Callable[[Run, Event, float], object]


def run_key(ref: RunRef) -> Key:
    return Key(ref.tenant, "run", ref.id)


class History:
    """Holds synced events only: a transaction works on a `fork`, which takes its place once the commit has landed."""

    run: Run

    def __init__(self, key: Key, listener: Listener | None = None, since: float = math.inf) -> None:
        """`listener` is told of each event that is read. Earlier generations are skipped if they end by `since`."""
        self._since = since
        self.key = key
        self.head: Head | None = None
        self.link = chain.origin(key)
        self.exists = False
        self._listener = listener

    @property
    def ref(self) -> RunRef:
        return RunRef(self.key.tenant, self.key.name)

    def fork(self, listener: Listener | None = None) -> "History":
        fork = History.__new__(History)
        vars(fork).update(vars(self), _listener=listener)
        if self.exists:
            vars(fork).update(run=self.run.fork())
        return fork

    def load(self, reader: Reader) -> "History":
        """Catch up with the store. Raises `NotFound` if there is no such run, and `Blocked` if it is damaged."""
        return self.catch_up(reader, reader.heads([self.key]).get(self.key)).required()

    def catch_up(self, reader: Reader, head: Head | None) -> "History":
        self.head = head
        if head is not None and not head.deleted and (head.link != self.link or not self.exists):
            if head.floor or (head.summary and head.summary.base):
                self._skip_generations(reader, head)
            validator = Validator(self.key, self._fold_stored, self.link)
            try:
                paging.catch_up(reader, validator, head)
            finally:
                self.link = validator.position
        return self

    def _skip_generations(self, reader: Reader, head: Head) -> None:
        floor = head.floor or chain.origin(self.key)
        if self.exists and self.link.revision >= floor.revision:
            return
        base = head.summary.base if head.summary else 0
        found = reader.events(self.key, base - 1, 1) if floor.revision < base <= self._since else []
        self.link, self.exists = chain.link_of(found[0]) if found else floor, False

    @property
    def length(self) -> int:
        """The events of its latest generation."""
        return self.link.revision - (self.run.base if self.exists else 0)

    def required(self) -> "History":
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

    def fold(self, event: Event, time: float) -> None:
        if self.exists:
            fold.apply(self.run, event, time)
        else:
            self.run, self.exists = fold.begin(self.ref, event, time), True

    def stored(self, link: Link) -> None:
        """The events that were folded end here."""
        self.link = link

    def _fold_stored(self, revision: int, envelope: Envelope) -> None:
        event = events.unwrap(envelope)
        self.fold(event, envelope.time)
        if self._listener is not None:
            self._listener(self.run, event, envelope.time)
