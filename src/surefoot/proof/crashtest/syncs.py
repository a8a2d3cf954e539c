"""`fsync` and `fdatasync` as crash points, through strace."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from surefoot.proof.crashtest.points import SYNC_CALLS, Point

MOST_SYNCS = 65535  # strace counts no further
_STORE = "the store"
_ENTRY = re.compile(rb"^(\d+) +(fsync|fdatasync)\(\d+(?:<([^>\n]*)>)?", re.MULTILINE)


def traced(log: Path | str, target: Point | None) -> list[str]:
    """The words to put before a command. With `-D` the command keeps its own process id and exit status."""
    words = ["strace", "-D", "-f", "-qq", "-y", "-o", str(log), "-e", "signal=none"]
    words += ["-e", "trace=" + ",".join(SYNC_CALLS)]
    if target is None:
        return [*words, "--seccomp-bpf", "--"]  # much faster, but it disables the injection of signals
    return [*words, "-e", f"inject={target.place}:signal=KILL:when={min(target.nth, MOST_SYNCS)}", "--"]


@functools.cache
def why_unavailable() -> str:
    if sys.platform != "linux" or not shutil.which("strace"):
        return "that needs Linux and strace"
    probe = subprocess.run([*traced(os.devnull, None), "true"], capture_output=True, stdin=subprocess.DEVNULL)
    complaint = probe.stderr.decode("utf-8", "replace").strip().rpartition("\n")[2]
    return f"strace does not work here ({complaint})" if probe.returncode or "ptrace" in complaint.lower() else ""


class SyncLog:
    """strace counts for each thread, so "fsync #3" is the moment when some thread is first to make its third."""

    def __init__(self, path: Path) -> None:
        self.shadowed = 0  # calls that are no point, and that no commit point stands for
        self._path = path
        self._offset = 0
        self._by_thread: Counter[tuple[bytes, bytes]] = Counter()
        self._known: set[Point] = set()

    def new_points(self) -> list[Point]:
        try:
            with self._path.open("rb") as log:
                log.seek(self._offset)
                fresh = log.read()
        except FileNotFoundError:
            return []
        found, consumed = [], 0
        for entry in _ENTRY.finditer(fresh):  # a call that has not returned has no end of line yet
            thread, call, file = entry.groups(b"")
            consumed = entry.end()
            self._by_thread[thread, call] += 1
            point = Point(call.decode(), self._by_thread[thread, call], _described(os.fsdecode(file)))
            if point not in self._known and point.nth <= MOST_SYNCS:
                self._known.add(point)
                found.append(point)
            elif point.detail != _STORE:
                self.shadowed += 1
        self._offset += consumed
        return found


def _described(file: str) -> str:
    return _STORE if ".harness" in file else os.path.basename(file)
