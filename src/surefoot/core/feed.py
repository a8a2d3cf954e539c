"""Progress, emitted values and heartbeats. They are coalesced and kept beside the log, so a flood cannot swell it."""

from collections.abc import Collection

import msgspec

from surefoot.core.updates import FIRST_FEED_PLACE, PLACE_BITS, FeedItem

ROWS_KEPT = 512
MOST_BYTES_KEPT = 64 * 1024 * 1024  # of the rows that are kept for an attempt that is still emitting
_ITEM_BYTES = 80  # besides its value or message
MAX_EMIT_BYTES = 64 * 1024  # for one value, and for all those between two writes
_MAX_EMITS = 2000
_MAX_MILESTONES = 20
_ROWS_BETWEEN_TRIMS = 32


class Buffer:
    """The items since the last write."""

    def __init__(self) -> None:
        self.items: list[FeedItem] = []
        self._milestones: dict[int, list[int]] = {}  # for each call, where its reports are in `items`
        self._emits = self._bytes = 0
        self._gaps: set[int] = set()  # the calls whose last emitted value was dropped

    def progress(self, item: FeedItem) -> None:
        places = self._milestones.setdefault(item.call, [])
        if len(places) < _MAX_MILESTONES:
            places.append(len(self.items))
            self.items.append(item)
        else:
            self.items[places[-1]] = item

    def emit(self, item: FeedItem) -> None:
        size = len(item.data)
        if size and self._emits < _MAX_EMITS and self._bytes + size <= MAX_EMIT_BYTES:
            self._emits, self._bytes = self._emits + 1, self._bytes + size
            self.items.append(item)
            self._gaps.discard(item.call)
        elif item.call not in self._gaps:
            self._gaps.add(item.call)
            unfit = f"an emitted value was not data, or was over {MAX_EMIT_BYTES:,} bytes"
            why = "emitted faster than it is kept" if size else unfit
            self.items.append(FeedItem("dropped", item.time, item.call, item.attempt, why))


class Retention:
    """Keeps the rows of each running attempt from its first emitted value on, so that a late watcher gets them all."""

    def __init__(self) -> None:
        self._rows = self._bytes = 0
        self._first: dict[tuple[int, int], tuple[int, int]] = {}  # the rows and bytes that came before that value

    def rows_to_keep(self, items: list[FeedItem], running: Collection[tuple[int, int]]) -> int | None:
        """Call this for each write. None keeps all, and spares the store from counting back through a long answer."""
        self._first = {attempt: before for attempt, before in self._first.items() if attempt in running}
        for attempt in {(item.call, item.attempt) for item in items if item.kind == "emit"}:
            self._first.setdefault(attempt, (self._rows, self._bytes))
        self._rows += bool(items)
        self._bytes += sum(_ITEM_BYTES + len(item.data) + len(item.message) for item in items)
        if self._rows <= ROWS_KEPT and self._rows % _ROWS_BETWEEN_TRIMS != 1:
            return None  # only rows of earlier owners could be too many
        needed = [self._rows - rows for rows, size in self._first.values() if self._bytes - size <= MOST_BYTES_KEPT]
        keep = max([ROWS_KEPT, *needed])
        return keep if keep == ROWS_KEPT or self._rows % ROWS_KEPT == 0 else None


def row(items: list[FeedItem], revision: int, after: int) -> tuple[int, bytes] | None:
    """Give the items the places that follow the run's last event and the row at `after`, if there are enough."""
    last = max(after + 1, (revision << PLACE_BITS) + FIRST_FEED_PLACE) + len(items) - 1
    return (last, msgspec.json.encode(items)) if items and last >> PLACE_BITS == revision else None


def read_row(position: int, body: bytes) -> list[tuple[int, FeedItem]]:
    """A row's items with their cursors. The row's position is its last item's."""
    try:
        items = msgspec.json.decode(body, type=list[FeedItem])
    except msgspec.DecodeError:
        return []
    return list(enumerate(items, position - len(items) + 1))
