"""A script that starts one command and answers for every process that comes of it.

Usage: warden.py STDOUT_FD COMMAND... It prints the command's exit status. When its own input closes, because the
harness says so or has died, it kills whatever is left and exits. On Linux, orphans are handed to it, so daemons do
not escape, and it never signals a process that is not its descendant. It runs for every launch: keep imports few.
"""

import os
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> bool:
    try:
        import ctypes

        is_ours = os.readlink("/proc/self") == str(os.getpid())  # otherwise /proc shows another namespace
        return is_ours and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    except (ImportError, OSError, AttributeError):
        return False


def start(stdout: int, command: list[str]) -> int:
    in_session, announce = os.pipe()
    if leader := os.fork():
        os.close(announce)
        os.read(in_session, 1)  # returns at the exec, by when the group exists
        return leader
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(stdout, 1)
        os.close(stdout)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, os.fsencode(f"Cannot run {command[0]}: {error.strerror}\n"))
    finally:
        os._exit(127)


def kill(target: int) -> None:
    try:  # noqa: SIM105
        os.kill(target, signal.SIGKILL)
    except OSError:
        pass


def children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


class Family:
    def __init__(self, stdout: int, command: list[str]) -> None:
        self._adopts = adopt_orphans()
        self._leader: int | None = start(stdout, command)  # forgotten once reaped, when its id may be reused

    def reap(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._leader:
                self._leader = None
                if not self._adopts:
                    kill(-pid)
                try:  # noqa: SIM105
                    os.write(1, b"%d\n" % os.waitstatus_to_exitcode(status))
                except BrokenPipeError:
                    pass

    def end(self, wakeup: int) -> None:
        if self._leader is not None:
            kill(-self._leader)
        while self.reap():
            for child in children() if self._adopts else ():
                kill(child)
            if select.select([wakeup], [], [], 0.05)[0]:
                os.read(wakeup, 4096)


def main() -> None:
    wakeup, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    family = Family(int(sys.argv[1]), sys.argv[2:])
    while 0 not in select.select([0, wakeup], [], [])[0] and set(os.read(wakeup, 4096)) == {signal.SIGCHLD}:
        family.reap()
    family.end(wakeup)


if __name__ == "__main__":
    main()
