"""The asyncio timers and thread jobs of one workflow: what identifies each, and when it is due.

Setting a timer writes nothing. Its firing does, as a turn, and a replay fires it at that turn without waiting. A thread
job is a timer that is due when the job ends.

A timer's id is how many results the workflow had been given, what the timer calls, and its number among such timers
since that result: "3/_on_timeout/1". Its length is left out, so sleeping for a random time is harmless. And a loop that
polls more often on replay shifts no id beyond the next result.
"""

import heapq
import itertools
import math
from typing import Any

from msgspec import Struct

THREAD_JOB = "thread"  # the label of one


def is_thread_job(id: str) -> bool:
    return f"/{THREAD_JOB}/" in id


class Timer(Struct, eq=False):
    id: str
    handle: Any
    length: float  # infinite while a thread job runs
    started: float  # in this process
    due: float  # allowing for the time that it had run in earlier ones


class Timers:
    """Times are seconds since the epoch, on a clock that nobody can set while the run is owned."""

    def __init__(self, lateness: float, counted_from: float) -> None:
        self.pending: dict[str, Timer] = {}
        self._by_handle: dict[Any, Timer] = {}
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._results = 0
        self._counts: dict[str, int] = {}
        self._missed: set[str] = set()
        self._lateness = max(lateness, 0.0)
        self._counted_from = counted_from

    def delivered(self, lateness: float, *, is_result: bool) -> None:
        """The workflow goes on from a turn that it first had `lateness` seconds ago."""
        self._lateness = max(lateness, 0.0)
        if is_result:
            self._results += 1
            self._counts.clear()

    def set(self, handle: Any, label: str, length: float | None, now: float) -> str:
        """Returns its id."""
        count = self._counts[label] = self._counts.get(label, 0) + 1
        id = f"{self._results}/{label}/{count}"
        seconds = math.inf if length is None else 0.0 if id in self._missed else length
        began = max(now - self._lateness, min(self._counted_from, now))
        self._add(Timer(id, handle, seconds, now, began + seconds))
        return id

    def elapse(self, handle: Any, now: float) -> None:
        if timer := self._by_handle.get(handle):
            self._add(Timer(timer.id, handle, 0.0, now, now))

    def _add(self, timer: Timer) -> None:
        self.pending[timer.id] = self._by_handle[timer.handle] = timer
        if len(self._heap) > 2 * len(self.pending) + 64:
            self._heap = sorted(entry for entry in self._heap if self.pending.get(entry[2].id) is entry[2])
        heapq.heappush(self._heap, (timer.due, next(self._order), timer))

    def remove(self, handle: Any) -> Timer | None:
        if timer := self._by_handle.pop(handle, None):
            del self.pending[timer.id]
        return timer

    def miss(self, id: str) -> None:
        """The history fires a timer that has not been set. Should it be set later, it takes no time."""
        self._missed.add(id)

    def earliest(self) -> tuple[float, Timer] | None:
        while self._heap and self.pending.get(self._heap[0][2].id) is not self._heap[0][2]:
            heapq.heappop(self._heap)
        return (self._heap[0][0], self._heap[0][2]) if self._heap and self._heap[0][0] < math.inf else None

    def earliest_here(self) -> tuple[float, Timer] | None:
        """Counting only the time in this process, as the event loop itself would."""
        timer = min(self.pending.values(), key=lambda each: each.started + each.length, default=None)
        return (timer.started + timer.length, timer) if timer and timer.length < math.inf else None
