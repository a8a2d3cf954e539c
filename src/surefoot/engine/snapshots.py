"""The long histories that this process read last, so that a signal or a status costs only the events that are new."""

import contextlib
import threading
from collections import OrderedDict

from surefoot.core.chain import Key
from surefoot.core.errors import Blocked
from surefoot.core.listing import Head
from surefoot.engine.history import History
from surefoot.store.contract import Reader

_SHORTEST = 64  # events; a shorter history is verified whole each time
_MOST_EVENTS = 500_000


class Snapshots:
    """A history that is kept here is never changed: readers get a fork."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[Key, History] = OrderedDict()
        self._events = 0

    def read(self, reader: Reader, key: Key, head: Head | None, known: History | None = None) -> History:
        """A history at `head` that the caller may change. It goes on from `known`, if that is given."""
        known = known or self._kept.get(key)
        if known is not None and head is not None:
            with contextlib.suppress(Blocked):  # the store may have been restored since
                return known.fork().catch_up(reader, head)
        return History(key).catch_up(reader, head)

    def keep(self, history: History) -> None:
        if history.length < _SHORTEST:
            return
        with self._lock:
            replaced = self._kept.pop(history.key, None)
            self._kept[history.key] = history
            self._events += history.length - (replaced.length if replaced else 0)
            while self._events > _MOST_EVENTS and len(self._kept) > 1:
                self._events -= self._kept.popitem(last=False)[1].length
