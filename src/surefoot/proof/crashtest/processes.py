"""Starts commands under a warden each, and ends them all when the sweep is over or interrupted."""

import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from surefoot.proof.crashtest import warden

_TAIL_BYTES = 4000
_POLL_SECONDS = 0.01
_LONGEST_SELECT = 3600.0


class Stopped(Exception):
    """The sweep was interrupted, so this trial has no result."""


class Process:
    """A command and all that it starts."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], cwd: str | None, out: Path, err: Path):
        self._err = err
        with out.open("ab") as stdout, err.open("ab") as stderr:
            self._warden = subprocess.Popen(
                [sys.executable, "-I", "-S", warden.__file__, str(stdout.fileno()), *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                pass_fds=[stdout.fileno()],
                env=environment,
                cwd=cwd,
                start_new_session=True,  # out of reach of Ctrl-C, so that it lives to clean up
            )
        self._lock = threading.Lock()

    def wait(
        self, timeout: float, poll: Callable[[], object] | None = None, clock: Callable[[], float] = time.monotonic
    ) -> int | None:
        """The command's exit status, or None if the time ran out. Call it once."""
        assert self._warden.stdout is not None
        deadline = clock() + timeout
        with self._warden.stdout as reports:
            ended = select.poll()
            ended.register(reports, select.POLLIN)
            while (left := deadline - clock()) > 0:
                if ended.poll(1000 * min(left, _POLL_SECONDS if poll else _LONGEST_SELECT)):
                    return int(reports.readline() or -9)
                if poll:
                    poll()
        return None

    def kill(self) -> None:
        """SIGKILL whatever is left, and return once it is gone."""
        assert self._warden.stdin is not None
        with self._lock:
            self._warden.stdin.close()
            self._warden.wait()

    def tail(self) -> str:
        with self._err.open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return output.read(_TAIL_BYTES).decode("utf-8", "replace")


class Processes:
    def __init__(self, cwd: str | None) -> None:
        self._cwd = cwd
        self._started: set[Process] = set()
        self._lock = threading.Lock()
        self._is_stopped = False

    def start(self, command: Sequence[str], environment: Mapping[str, str], out: Path, err: Path) -> Process:
        with self._lock:
            if self._is_stopped:
                raise Stopped
            process = Process(command, environment, self._cwd, out, err)
            self._started.add(process)
            return process

    def end(self, process: Process) -> None:
        process.kill()
        with self._lock:
            self._started.discard(process)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            left = list(self._started)
        for process in left:
            process.kill()
