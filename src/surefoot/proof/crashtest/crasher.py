"""Hears of every point that one run of the program comes to, and kills it at the chosen one."""

import contextlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from surefoot.engine.trial import Announcement
from surefoot.proof.crashtest.points import Point, kind_of
from surefoot.proof.crashtest.processes import Process
from surefoot.proof.crashtest.syncs import SyncLog

_LONGEST_ANNOUNCEMENT = 65536
_ANNOUNCEMENT_SECONDS = 30.0


class Entry(NamedTuple):
    """An effect's body was entered."""

    name: str
    key: str
    attempt: int


class Crasher:
    """Whoever announces a point waits for the answer, so the program stands still there while it is killed."""

    def __init__(self, target: Point | None, syncs: SyncLog | None, look: Callable[[], object] | None) -> None:
        self.points: list[Point] = []
        self.entries: list[Entry] = []
        self.crashed_at: Point | None = None
        self._target = target
        self._syncs = syncs
        self._look = look  # called on each side of each effect
        self._looking_since = self._seconds_looked = 0.0
        self._counts: Counter[str] = Counter()
        self._process: Process | None = None
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._is_closed = False
        self.port: int = self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def aim(self, start: Callable[[], Process]) -> Process:
        with self._lock:
            self._process = start()
            return self._process

    def arrive(self, place: str, detail: str = "", entry: Entry | None = None) -> bool:
        """Returns whether the program is dead, so that what it was about to do must not happen."""
        with self._lock:
            self._catch_up()
            if self.crashed_at is None:
                self._counts[place] += 1
                self._pass(Point(place, self._counts[place], detail))
            if self.crashed_at is None and entry is not None:
                self.entries.append(entry)
            if self._look and kind_of(place) != "commit":
                since = self._looking_since = time.monotonic()
                self._look()
                self._seconds_looked += time.monotonic() - since
                self._looking_since = 0.0
            return self.crashed_at is not None

    def clock(self) -> float:
        """Stands still while the harness keeps the program waiting for a look."""
        return (self._looking_since or time.monotonic()) - self._seconds_looked

    def follow_syncs(self) -> None:
        """strace kills only the process that syncs. The rest of the command must follow it."""
        with self._lock:
            self._catch_up()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError), socket.socket() as nudge:
            nudge.connect(("127.0.0.1", self.port))
        self._thread.join()
        self._listener.close()

    def _catch_up(self) -> None:
        for point in self._syncs.new_points() if self._syncs else ():
            self._pass(point)

    def _pass(self, point: Point) -> None:
        self.points.append(point)
        if point == self._target and self._process is not None:
            self.crashed_at = point
            self._process.kill()

    def _listen(self) -> None:
        while not self._is_closed:
            with contextlib.suppress(OSError, msgspec.DecodeError), self._listener.accept()[0] as line:
                line.settimeout(_ANNOUNCEMENT_SECONDS)
                with line.makefile("rb") as reader:
                    said = msgspec.json.decode(reader.readline(_LONGEST_ANNOUNCEMENT), type=Announcement)
                entry = Entry(said.point.removeprefix("before effect "), said.key, said.attempt) if said.key else None
                if kind_of(said.point):
                    self.arrive(said.point, entry=entry)
