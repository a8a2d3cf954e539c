"""Syncs and writes as crash points, through strace. It holds the calling thread at the point until the kill comes."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from surefoot.proof.crashtest.points import CREATE_CALLS, FILE_CALLS, SEND_CALLS, SYNC_CALLS, Point

MOST_CALLS = 65535  # strace counts no further
EMPTIES = "which empties it"  # the detail of a point at which a file is saved in place
_STORE = "the store"
_HOLD_MICROSECONDS = 2_000_000_000
_STARTING = ("-D", "--seccomp-bpf", "-qqq")  # with `-D` the command keeps its own process id and exit status
_ATTACHING = ("-I3", "--quiet=exit,personality")  # it reports the attachment, and then ignores SIGPIPE
_CALL = re.compile(rb"(\d+) +(\w+)\((?:\d+<([^>]*)>)?(.*)")
_QUOTED = re.compile(rb'"((?:[^"\\]|\\.)+)"')
_PORT = re.compile(rb"_port=htons\((\d+)\)")
_OPENED = re.compile(rb" = \d+<([^>]*)>")
_NOBODYS_STATE = re.compile(r"^/(dev/(?!shm/)|proc/|sys/)|^[\w-]+:\[|\b__pycache__\b|\.pyc(\.\d+)?$")


class Folders(NamedTuple):
    sweep: Path  # holds every trial's folders, and the harness's own files
    trial: Path
    cwd: Path


def _strace(log: Path | str, manner: Sequence[str] = _STARTING) -> list[str]:
    return ["strace", *manner, "-f", "-y", "-s0", "-o", str(log), "-e", "signal=none"]


def traced_connections(log: Path) -> list[str]:
    return [*_strace(log), "-e", "trace=connect", "--"]


def traced(log: Path | str, target: Point | None, folders: Iterable[Path] = ()) -> list[str]:
    """The words to put before a command."""
    words = _strace(log)
    if target is None:
        calls = (*SYNC_CALLS, *FILE_CALLS, *SEND_CALLS, *CREATE_CALLS, "connect")
        return [*words, "-e", "trace=" + ",".join(f"?{call}" for call in calls), "--"]
    return [*words, *_holding(target, folders), "--"]


def attaching(log: Path, target: Point) -> list[str]:
    """The words to put before `-p PID`. Such a process has no seccomp filter, so it stops at every system call."""
    return [*_strace(log, _ATTACHING), *_holding(target, ())]


def _holding(target: Point, folders: Iterable[Path]) -> list[str]:
    words = []
    side, call, file = target.write or ("before", target.place, "")
    if _counted_file(call, file):
        for path in dict.fromkeys([file, *(os.path.normpath(folder / file) for folder in folders)]):
            words += ["-P", path]
    hold = f"delay_{'enter' if side == 'before' else 'exit'}={_HOLD_MICROSECONDS}"
    return [*words, "-e", f"trace={call}", "-e", f"inject={call}:{hold}:when={min(target.nth, MOST_CALLS)}"]


def _counted_file(call: str, file: str) -> str:
    """Renames are counted all together: strace picks one by its old name, which is often random."""
    return "" if call.startswith("rename") else file


@functools.cache
def why_unavailable() -> str:
    if sys.platform != "linux" or not shutil.which("strace"):
        return "that needs Linux and strace"
    probe = subprocess.run([*traced(os.devnull, None), "true"], capture_output=True, stdin=subprocess.DEVNULL)
    complaint = probe.stderr.decode("utf-8", "replace").strip().rpartition("\n")[2]
    return f"strace does not work here ({complaint})" if probe.returncode or "ptrace" in complaint.lower() else ""


class SyscallLog:
    """strace counts for each thread, so "fsync #3" is the moment when some thread is first to make its third.

    Writes are counted for each file too, since a runtime's own writes to pipes differ from run to run.
    """

    def __init__(self, path: Path, target: Point | None, folders: Folders) -> None:
        self.shadowed = 0  # syncs that are no point, and that no commit point stands for
        self.outside: set[str] = set()  # files that were written, and that other trials would write too
        self.ports: set[int] = set()  # that were connected to
        self._path = path
        self._target = target
        self._folders = folders
        self._offset = 0
        self._is_line_counted = False
        self._by_thread: Counter[tuple[bytes, str, str]] = Counter()
        self._known: set[Point] = set()
        self._written: set[str] = set()

    def new_points(self) -> list[Point]:
        try:
            with self._path.open("rb") as log:
                log.seek(self._offset)
                fresh = log.read()
        except FileNotFoundError:
            return []
        found: list[Point] = []
        for line in fresh.splitlines(keepends=True):  # a call that has not returned has no end of line yet
            is_whole = line.endswith(b"\n")
            if self._target and b"(DELAYED)" in line:
                found.append(self._target)
            elif not self._is_line_counted:
                found += self._points_in(line)
            self._is_line_counted = not is_whole
            self._offset += len(line) * is_whole
        return found

    def _points_in(self, line: bytes) -> Iterator[Point]:
        if not (entry := _CALL.match(line)):
            return
        thread, call, path, rest = entry[1], entry[2].decode(), _text(entry[3] or b""), entry[4]
        if call in SYNC_CALLS:
            detail = _STORE if ".harness" in path else os.path.basename(path)
            if nth := self._first_to_make(thread, call, ""):
                yield Point(call, nth, detail)
            elif detail != _STORE:
                self.shadowed += 1
        elif call == "connect":
            self.ports.update(map(int, _PORT.findall(rest)))
        elif self._target and (write := self._target.write):  # only the target's call and file are traced
            if nth := self._first_to_make(thread, call, write[2]):
                yield Point(f"before {call} {write[2]}".rstrip(), nth)
        else:
            path = path or _last_path(rest)
            file = "" if call in SEND_CALLS else self._name(path)
            nth = self._first_to_make(thread, call, _counted_file(call, file))
            if not (file or call in SEND_CALLS) or (call.startswith("open") and b"O_CREAT" not in rest):
                return
            if file:
                self._note_if_shared(_text(opened[1]) if (opened := _OPENED.search(rest)) else path)
            detail = EMPTIES if b"O_TRUNC" in rest and file in self._written else ""
            self._written.add(file)
            yield from (Point(f"{side} {call} {file}".rstrip(), nth, detail) for side in ("before", "after") if nth)

    def _first_to_make(self, thread: bytes, call: str, file: str) -> int:
        """Counts the call. Returns its number, or 0 if another thread has already come that far."""
        self._by_thread[thread, call, file] += 1
        point = Point(f"{call} {file}", self._by_thread[thread, call, file])
        if point in self._known or point.nth > MOST_CALLS:
            return 0
        self._known.add(point)
        return point.nth

    def _name(self, path: str) -> str:
        """A file's name in a point, which is the same in every trial. Empty if it holds none of the program's state."""
        if _NOBODYS_STATE.search(path):
            return ""
        sweep, trial, cwd = (f"{folder}/" for folder in self._folders)
        if path.startswith(trial):
            return path.removeprefix(trial)
        return (
            ""
            if path.startswith(sweep) and not (path.startswith(cwd) and cwd.startswith(sweep))
            else path.removeprefix(cwd)
        )

    def _note_if_shared(self, path: str) -> None:
        if os.path.isabs(path) and not Path(path).is_relative_to(self._folders.sweep):
            self.outside.add(path)


def _last_path(arguments: bytes) -> str:
    return _text(paths[-1]) if (paths := _QUOTED.findall(arguments)) else ""


def _text(escaped: bytes) -> str:
    return os.fsdecode(escaped.decode("unicode_escape", "replace").encode("latin-1", "replace"))
