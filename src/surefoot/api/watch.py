"""Follows a run from any process: its events and its feed, merged into one order of updates."""

from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator

from surefoot.core import feed, updates
from surefoot.core.chain import Key
from surefoot.core.errors import Invalid
from surefoot.core.events import Event
from surefoot.core.limits import whole_number
from surefoot.core.run import Run
from surefoot.core.status import ENDED, Status, status_of
from surefoot.core.updates import PLACE_BITS, Update
from surefoot.engine.engine import Engine
from surefoot.engine.flow import block, drive
from surefoot.engine.history import History
from surefoot.store.contract import Reader

POLICIES = ("milestones", "final", "all")
_POLL_SECONDS = 0.05


def feed_items(rows: Iterable[tuple[int, bytes]]) -> list[tuple[int, updates.FeedItem]]:
    """The items in rows of a run's feed, each with its cursor."""
    return [item for row in rows for item in feed.read_row(*row)]


class Follower:
    def __init__(self, engine: Engine, key: Key, after: int, policy: str) -> None:
        if policy not in POLICIES:
            raise Invalid(f"updates must be one of {', '.join(map(repr, POLICIES))}, but it is {policy!r}.")
        self._engine = engine
        self._cursor = min(whole_number(after, "after"), 2**62)
        self._history = History(key, self._on_event, since=(self._cursor >> PLACE_BITS) - 1)
        self._policy = policy
        self._status: Status | None = None
        self._items: deque[tuple[int, updates.FeedItem]] = deque()
        self._ready: deque[Update] = deque()

    @property
    def has_ended(self) -> bool:
        return self._status in ENDED

    def poll(self, reader: Reader) -> list[Update]:
        """The updates since the last poll."""
        rows = reader.feed(self._history.key, self._cursor)
        self._items = deque(feed_items(rows))
        self._history.load(reader)
        self._take_items(self._history.run, self._history.run.revision + 1)
        found, self._ready = list(self._ready), deque()
        return found

    def _on_event(self, run: Run, event: Event, time: float) -> None:
        self._take_items(run, run.revision)
        before, self._status = self._status, status_of(run)
        if (run.revision + 1) << PLACE_BITS > self._cursor:
            for update in updates.from_event(run, event, time, before, self._status):
                self._offer(update)

    def _take_items(self, run: Run, before_revision: int) -> None:
        while self._items and self._items[0][0] >> PLACE_BITS < before_revision:
            self._offer(updates.from_feed(run, *self._items.popleft(), self._status or Status.QUEUED))

    def _offer(self, update: Update) -> None:
        if update.cursor > self._cursor:
            self._cursor = update.cursor
            if updates.is_wanted(update, self._policy):
                self._ready.append(update)

    async def next_batch(self) -> list[Update]:
        """Empty once the run has ended."""
        while not self.has_ended:
            if found := await self._engine.read(self.poll):
                return found
            if not self.has_ended:
                await self._engine.pause(_POLL_SECONDS)
        return []

    def __iter__(self) -> Iterator[Update]:
        while batch := block(self.next_batch()):
            yield from batch

    async def __aiter__(self) -> AsyncIterator[Update]:
        while batch := await drive(self.next_batch()):
            for update in batch:
                yield update
