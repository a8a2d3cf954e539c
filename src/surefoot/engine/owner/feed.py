"""Progress, emitted values and heartbeats. They are coalesced and kept beside the log, so a flood cannot swell it."""

from typing import TYPE_CHECKING

import msgspec

from surefoot.core import codec
from surefoot.core.errors import Invalid
from surefoot.core.events import Event
from surefoot.core.updates import FIRST_FEED_PLACE, PLACE_BITS, FeedItem
from surefoot.store.contract import Writer

if TYPE_CHECKING:
    from surefoot.engine.owner.attempt import Attempt
    from surefoot.engine.owner.execution import Execution

ROWS_KEPT = 512
MAX_EMIT_BYTES = 64 * 1024  # for one value, and for all those between two flushes
_MAX_EMITS = 2000
_MAX_MILESTONES = 20


class Feed:
    def __init__(self, execution: "Execution") -> None:
        self._execution = execution
        self._items: list[FeedItem] = []
        self._milestones: dict[int, list[int]] = {}  # for each call, where its reports are in `_items`
        self._emits = self._bytes = 0
        self._gaps: set[int] = set()  # the calls whose last emitted value was dropped
        self._is_in_flight = False
        self._cursor = 0
        self.is_dirty = False

    def progress(self, attempt: "Attempt", message: str, done: float | None, total: float | None) -> None:
        with self._execution.mutex:
            vitals = attempt.vitals
            if attempt.is_over or not vitals.report(message, done, total, self._execution.engine.system.monotonic()):
                return
            item = self._item("progress", attempt, message=message, done=vitals.done, total=vitals.total)
            places = self._milestones.setdefault(item.call, [])
            if len(places) < _MAX_MILESTONES:
                places.append(len(self._items))
                self._items.append(item)
            else:
                self._items[places[-1]] = item

    def emit(self, attempt: "Attempt", value: object) -> None:
        """Never raises: an error here would make an effect's outcome unknown."""
        try:
            data, problem = codec.encode(value, "the emitted value", MAX_EMIT_BYTES), ""
        except Invalid:
            data, problem = b"", f"an emitted value was not data, or was over {MAX_EMIT_BYTES:,} bytes"
        with self._execution.mutex:
            if attempt.is_over:
                return
            attempt.vitals.progressed = self._execution.engine.system.monotonic()
            if data and self._emits < _MAX_EMITS and self._bytes + len(data) <= MAX_EMIT_BYTES:
                self._emits, self._bytes = self._emits + 1, self._bytes + len(data)
                self._items.append(self._item("emit", attempt, data=msgspec.Raw(data)))
                self._gaps.discard(attempt.ticket.number)
            elif attempt.ticket.number not in self._gaps:
                self._gaps.add(attempt.ticket.number)
                self._items.append(self._item("dropped", attempt, message=problem or "emitted faster than it is kept"))

    def heartbeat(self) -> None:
        with self._execution.mutex:
            self._items += [self._item("heartbeat", each) for each in self._execution.live if each.vitals.announced]
        self.flush()

    def _item(self, kind: str, attempt: "Attempt", **fields: object) -> FeedItem:
        self.is_dirty = True
        now = self._execution.engine.system.now()
        return FeedItem(kind, now, attempt.ticket.number, attempt.number, **fields)  # type: ignore[arg-type]

    def flush(self) -> None:
        if self.is_dirty and not self._is_in_flight:
            with self._execution.mutex:
                self.publish()
            self._execution.engine.flush()

    def publish(self, *news: Event) -> None:
        """Queue the buffered items and a fresh pulse with the run's next commit. Hold the mutex.

        An attempt is announced in the same commit as its pulse, or an owner frozen in between would hide its stall.
        """
        execution, items = self._execution, self._items
        self._items, self._milestones, self.is_dirty, self._is_in_flight = [], {}, False, True
        self._emits, self._bytes, self._gaps = 0, 0, set()
        speakers = {item.call for item in items}
        for attempt in execution.live:
            if attempt.ticket.number in speakers:
                news += tuple(attempt.announcement())
        pulse = msgspec.json.encode(
            [each.pulse() for each in execution.live if each.vitals.announced and not each.is_over]
        )

        rows: list[tuple[int, bytes]] = []

        def store(writer: Writer) -> list[Event]:
            self._is_in_flight = False
            if not rows:  # a second try keeps its position, since the first may have been stored
                rows.extend(self._rows(items))
            writer.publish(execution.key, execution.fence, pulse, rows, ROWS_KEPT)
            return []

        execution.journal.write(*news, joint=store)

    def _rows(self, items: list[FeedItem]) -> list[tuple[int, bytes]]:
        """Give the items the next places after the run's last event."""
        revision = self._execution.history.link.revision
        first = max(self._cursor + 1, (revision << PLACE_BITS) + FIRST_FEED_PLACE)
        self._cursor = first + len(items) - 1
        has_room = self._cursor >> PLACE_BITS == revision
        return [(self._cursor, msgspec.json.encode(items))] if items and has_room else []


def read_row(position: int, body: bytes) -> list[tuple[int, FeedItem]]:
    """A row's items with their cursors. The row's position is its last item's."""
    try:
        items = msgspec.json.decode(body, type=list[FeedItem])
    except msgspec.DecodeError:
        return []
    return list(enumerate(items, position - len(items) + 1))
