"""The subprocesses that run isolated bodies: started, kept warm between calls, and killed whole.

Each has a process group of its own, led by a shell that only waits on a pipe from this process. When the pipe closes,
however this process ended, the shell kills the group. A thread in the subprocess could not, while a body held the GIL.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from surefoot.core.errors import Invalid

MOST_IDLE = 8
_START_SECONDS = 120.0
_POLL_SECONDS = 0.1
_WATCHDOG = "trap '' HUP INT TERM; read line; kill -s KILL 0"
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from surefoot.engine.subprocess_main import serve; serve()"


class Process:
    """It is killed when it is closed or forgotten."""

    def __init__(self, module: str) -> None:
        self.origin = _origin(module)
        self.functions: set[object] = set()  # the isolated ones that importing the module declared
        watched, self._lifeline = Pipe(duplex=False)
        self._connection, theirs = Pipe()
        _all.add(self)
        with watched, theirs:
            quiet = subprocess.DEVNULL
            watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG], stdin=watched.fileno(), stdout=quiet, stderr=quiet, process_group=0
            )
            self._members = [watchdog]
            self.close = weakref.finalize(self, _reap, self._members, self._lifeline, self._connection)
            self.close.atexit = False  # an effect in flight may still finish, and the watchdog does the rest
            command = [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *map(str, sys.path)]
            self._members.append(
                subprocess.Popen(command, stdin=quiet, pass_fds=[theirs.fileno()], process_group=watchdog.pid)
            )

    def load(self, module: str) -> None:
        """Have it import the module. Raises `Invalid`."""
        until = time.monotonic() + _START_SECONDS

        def check_time() -> None:
            if time.monotonic() > until:
                raise Invalid(f"importing {module} there took over {_START_SECONDS:.0f} s")

        self.send((module, _main_module(), sys.argv))
        answer = self.receive(check_time)
        if not isinstance(answer, set):
            raise Invalid(f"importing {module} there failed: {answer or f'the process {self.fate()}'}")
        self.functions = answer

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` finds that it has died
            self._connection.send(message)

    def receive(self, meanwhile: Callable[[], object]) -> Any:
        """None if it has died. A process that it forked may keep the connection open, so that is not the only sign."""
        try:
            while not self._connection.poll(_POLL_SECONDS):
                if not self.is_alive and not self._connection.poll():
                    return None
                meanwhile()
            return self._connection.recv()
        except (EOFError, OSError):
            return None

    @property
    def is_alive(self) -> bool:
        return self._members[-1].poll() is None

    def kill(self) -> None:
        _kill(self._members[0])

    def fate(self) -> str:
        """Close it, and say how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._members[-1].wait(1)
        self.close()
        code = self._members[-1].returncode
        return f"exited with status {code}" if code >= 0 else f"died of signal {-code} ({signal.strsignal(-code)})"

    def disown(self) -> None:
        """In a fork, whose copy of the pipe would keep the watchdog waiting."""
        self._lifeline.close()
        if hasattr(self, "close"):
            self.close.detach()


def _kill(watchdog: subprocess.Popen[bytes]) -> None:
    if watchdog.returncode is None:  # until it is reaped, no other group can have its id
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(watchdog.pid, signal.SIGKILL)


def _reap(members: list[subprocess.Popen[bytes]], *pipes: Connection) -> None:
    _kill(members[0])
    for pipe in pipes:
        pipe.close()
    for member in reversed(members):
        member.kill()  # it may have left the group
        member.wait()


def _origin(module: str) -> object:
    """A warm process serves only while a new one would start the same."""
    return module, os.getcwd(), dict(os.environ), list(sys.path)


def _main_module() -> dict[str, str]:
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None) is not None:
        return {"init_main_from_name": main.__spec__.name}  # type: ignore[union-attr]
    return {"init_main_from_path": os.path.abspath(getattr(main, "__file__", None) or "")}


def take_warm(module: str, function: object) -> Process | None:
    origin = _origin(module)
    with _lock:
        fitting = (each for each in reversed(_idle) if function in each.functions and each.origin == origin)
        process = next((each for each in fitting if each.is_alive), None)
        if process is not None:
            _idle.remove(process)
    return process


def start(module: str) -> Process:
    """Raises `Invalid`, or `OSError` if no process can be started."""
    process = Process(module)
    try:
        process.load(module)
    except BaseException:
        process.close()
        raise
    return process


def keep_warm(process: Process) -> None:
    with _lock:
        _idle.append(process)
        surplus = _idle.pop(0) if len(_idle) > MOST_IDLE else None
    if surplus is not None:
        surplus.close()


_lock = threading.Lock()
_idle: list[Process] = []
_all: weakref.WeakSet[Process] = weakref.WeakSet()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for process in _all:
        process.disown()
    _idle.clear()


os.register_at_fork(after_in_child=_after_fork)
