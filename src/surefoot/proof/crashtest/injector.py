"""Hears of every point that one run of the program comes to, and applies the fault at the chosen one."""

import contextlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from surefoot.engine.trial import Announcement
from surefoot.proof.crashtest.points import SEND_CALLS, Point, kind_of, places_of
from surefoot.proof.crashtest.processes import Process
from surefoot.proof.crashtest.syscalls import SyscallLog
from surefoot.proof.loopback import stop_listening

_LONGEST_ANNOUNCEMENT = 65536
_ANNOUNCEMENT_SECONDS = 30.0
_DELIVERY_SECONDS = 0.2  # for what was sent just before a kill to be acted on by whoever gets it


class Entry(NamedTuple):
    """An effect's body was entered."""

    name: str
    key: str
    attempt: int


class Injector:
    """Whoever comes to a point waits for the answer, so the program stands still there while it is killed.

    `look` is called at each point but those of system calls. `grace` delays a kill, so that an acknowledgement which
    does not depend on the point gets out first: a service that races its work against its reply must lose the race.
    """

    def __init__(
        self, target: Point | None, log: SyscallLog | None, look: Callable[[Point], object] | None, grace: float
    ) -> None:
        self.points: list[Point] = []
        self.entries: list[Entry] = []
        self.hit: Point | None = None  # the target, once its fault is applied
        self.log = log
        self._target = target
        self._look = look
        self._grace = grace
        self._paused_since = self._seconds_paused = 0.0
        self._counts: Counter[str | tuple[str, str]] = Counter()
        self._process: Process | None = None
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._is_closed = False
        self.port: int = self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    @property
    def has_killed(self) -> bool:
        return self.hit is not None and self.hit.fault == "kill"

    def attach(self, start: Callable[[], Process]) -> Process:
        with self._lock:
            self._process = start()
            return self._process

    def arrive(self, place: str, detail: str = "", entry: Entry | None = None) -> str | None:
        """Returns the fault that applies here. "kill" means that the program is dead, now or since earlier."""
        with self._lock:
            self._catch_up()
            if self.has_killed:
                return "kill"
            self._counts.update([place, (place, detail)])
            self._pass(point := Point(place, self._counts[place], detail, self._counts[place, detail] * bool(detail)))
            if self.has_killed:
                return "kill"
            if entry is not None:
                self.entries.append(entry)
            if self._look:
                with self.paused():
                    self._look(point)
            return self._other_fault(point)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time for which the harness keeps the program waiting does not count towards the timeout."""
        since = self._paused_since = time.monotonic()
        try:
            yield
        finally:
            self._seconds_paused += time.monotonic() - since
            self._paused_since = 0.0

    def clock(self) -> float:
        return (self._paused_since or time.monotonic()) - self._seconds_paused

    def follow_log(self) -> None:
        with self._lock:
            self._catch_up()

    def close(self) -> None:
        self._is_closed = True
        stop_listening(self._listener, self._thread)

    def _catch_up(self) -> None:
        for point in self.log.new_points() if self.log and not self.has_killed else ():
            self._pass(point)

    def _pass(self, point: Point) -> None:
        self.points.append(point)
        if self._target and self._process and self._is_target(point, [self._target.place]):
            is_send = point.write is not None and point.write[1] in SEND_CALLS
            time.sleep(_DELIVERY_SECONDS if is_send else 0 if point.place == "after ack" else self._grace)
            self.hit = replace(self._target, detail=point.detail)
            self._process.kill()

    def _other_fault(self, point: Point) -> str | None:
        if not (self._target and self._is_target(point, places_of(self._target.fault))):
            return None
        self.hit = replace(self._target, detail=point.detail)
        return self.hit.place

    def _is_target(self, point: Point, places: Sequence[str]) -> bool:
        if self._target is None or self.hit is not None or point.place not in places:
            return False
        if self._target.nth_alike:
            return (point.detail, point.nth_alike) == (self._target.detail, self._target.nth_alike)
        return self._target.nth == (sum(self._counts[place] for place in places) if places[1:] else point.nth)

    def _listen(self) -> None:
        while not self._is_closed:
            with contextlib.suppress(OSError, msgspec.DecodeError), self._listener.accept()[0] as line:
                line.settimeout(_ANNOUNCEMENT_SECONDS)
                with line.makefile("rb") as reader:
                    said = msgspec.json.decode(reader.readline(_LONGEST_ANNOUNCEMENT), type=Announcement)
                entry = Entry(said.point.removeprefix("before effect "), said.key, said.attempt) if said.key else None
                if kind_of(said.point):
                    self.arrive(said.point, entry=entry)
