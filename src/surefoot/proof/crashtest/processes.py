"""Starts commands under a reaper each, and ends them all when the sweep is over or interrupted."""

import contextlib
import functools
import marshal
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_REAPER = str(Path(__file__).with_name("reaper.py"))
_TAIL_BYTES = 4000
_POLL_SECONDS = 0.005
_LONGEST_SELECT = 3600.0


class Stopped(Exception):
    """The sweep was interrupted, so this trial has no result."""


class Tracer(NamedTuple):
    """For a script that runs in a fork."""

    attaching: Sequence[str] = ()  # the words to put before `-p PID`
    starting: Sequence[str] = ()  # the words to put before the command instead, where attaching is forbidden


UNTRACED = Tracer()


class Process:
    """A command and all that it starts."""

    def __init__(self, lifeline: socket.socket, report: socket.socket, err: Path) -> None:
        self._lifeline = lifeline
        self._report = report
        self._err = err
        self._status: int | None = None
        self._lock = threading.Lock()

    def wait(
        self, timeout: float, poll: Callable[[], object] | None = None, clock: Callable[[], float] = time.monotonic
    ) -> int | None:
        """The command's exit status, or None if the time ran out. One thread at a time may call it."""
        deadline = clock() + timeout
        while self._status is None:
            left = max(deadline - clock(), 0)
            ended = select.poll()
            ended.register(self._report, select.POLLIN)
            if ended.poll(1000 * min(left, _POLL_SECONDS if poll else _LONGEST_SELECT)):
                with self._report:
                    self._status = int(self._report.recv(100) or -9)
            elif poll:
                poll()
            if clock() >= deadline:
                break
        return self._status

    def wait_for_the_rest(self, timeout: float) -> None:
        """Wait for whatever the command left running."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with self._lock:
                if self._lifeline.fileno() < 0:
                    return
                ended = select.poll()
                ended.register(self._lifeline, select.POLLIN)
                if ended.poll(0):
                    return
            time.sleep(_POLL_SECONDS / 5)

    def kill(self) -> None:
        """SIGKILL whatever is left, and return once it is gone."""
        with self._lock, contextlib.suppress(OSError), contextlib.closing(self._lifeline):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.recv(1)

    def tail(self) -> str:
        with self._err.open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return output.read(_TAIL_BYTES).decode("utf-8", "replace")


class ForkServer:
    """One process of `reaper.py`. A fork of it costs far less than a new interpreter."""

    def __init__(
        self,
        python: Sequence[str] = (sys.executable, "-I", "-S"),
        modules: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*python, _REAPER, str(theirs.fileno()), *modules],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if modules else None,
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd=cwd,
                start_new_session=True,  # out of reach of Ctrl-C, so that the reapers live to clean up
            )

    @functools.cached_property
    def is_ready(self) -> bool:
        """Waits for its imports. False if they failed."""
        return bool(self._requests.recv(1, socket.MSG_PEEK))

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], cwd: str, out: Path, err: Path, tracer: Tracer
    ) -> Process:
        (lifeline, their_lifeline), (report, their_report) = socket.socketpair(), socket.socketpair()
        with their_lifeline, their_report, out.open("ab") as stdout, err.open("ab") as stderr:
            ends = (their_lifeline, their_report, stdout, stderr)
            socket.send_fds(self._requests, [b"!"], [each.fileno() for each in ends])
        lifeline.sendall(marshal.dumps(([*map(str, command)], {**environment}, cwd, *map(list, tracer)), 4))
        return Process(lifeline, report, err)

    def close(self) -> None:
        with self._requests:
            with contextlib.suppress(OSError):
                self._requests.shutdown(socket.SHUT_WR)
            self._process.wait()


class Processes:
    def __init__(self, cwd: str | None) -> None:
        self._cwd = os.path.abspath(cwd or ".")
        self._servers = [ForkServer()]
        self._started: set[Process] = set()
        self._lock = threading.Lock()
        self._is_stopped = False

    def preload(self, python: str, modules: Sequence[str], environment: Mapping[str, str]) -> ForkServer:
        """A server whose forks run a Python script, with these modules imported and this environment as its base."""
        with self._lock:
            if self._is_stopped:
                raise Stopped
            self._servers.append(ForkServer([python], modules, environment, self._cwd))
            return self._servers[-1]

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        out: Path,
        err: Path,
        cwd: str | None = None,
        server: ForkServer | None = None,
        tracer: Tracer = UNTRACED,
    ) -> Process:
        with self._lock:
            if self._is_stopped:
                raise Stopped
            process = (server or self._servers[0]).start(command, environment, cwd or self._cwd, out, err, tracer)
            self._started.add(process)
            return process

    def end(self, process: Process) -> None:
        process.kill()
        process.wait(0)
        with self._lock:
            self._started.discard(process)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            left = list(self._started)
        for process in left:
            process.kill()
        for server in self._servers:
            server.close()
