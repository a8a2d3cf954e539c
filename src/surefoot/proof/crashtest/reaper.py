"""A script that starts commands, each under a reaper that answers for every process which comes of it.

Usage: reaper.py SOCKET_FD [MODULE...]. For each command it receives four descriptors (a lifeline, a pipe for the exit
status, stdout and stderr) and forks a reaper, which reads the command from the lifeline. When the lifeline closes,
because the harness says so or has died, the reaper kills whatever is left and exits. On Linux, orphans are handed to
it, so daemons do not escape, and it never signals a process that is not its descendant.

Given modules, it imports them first, and a command `python script.py` is then run in the fork and not executed anew.
So it may run on the program's own interpreter, and uses the standard library alone. Given a tracer too, the reaper
attaches it to the fork before the script begins.
"""

from __future__ import annotations

import sys

if __name__ == "__main__" and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
    del sys.path[0]  # this folder's modules must not be found in place of the program's

import _socket
import ctypes
import gc
import marshal
import os
import select
import signal
import struct
from importlib.machinery import PathFinder

DESCRIPTORS = struct.Struct("4i")
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_PRCTL = getattr(ctypes.CDLL(None), "prctl", None)


def adopt_orphans() -> bool:
    try:
        is_ours = os.readlink("/proc/self") == str(os.getpid())  # otherwise /proc shows another namespace
    except OSError:
        return False
    return is_ours and _PRCTL is not None and _PRCTL(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def kill(target: int) -> None:
    try:  # noqa: SIM105
        os.kill(target, signal.SIGKILL)
    except OSError:
        pass


def children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as stat:
                if int(stat.read(512).rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


class Reaper:
    def __init__(self, leader: int, adopts: bool, report: int) -> None:
        self._leader: int | None = leader  # forgotten once reaped, when its id may be reused
        self._adopts = adopts
        self._report = report
        self._wakeup, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def watch(self, lifeline: int) -> None:
        """Returns once no process is left."""
        while self._reap() and lifeline not in select.select([lifeline, self._wakeup], [], [])[0]:
            if set(os.read(self._wakeup, 4096)) != {signal.SIGCHLD}:
                break
        if self._leader is not None:
            kill(-self._leader)
        while self._reap():
            for child in children() if self._adopts else ():
                kill(child)
            if select.select([self._wakeup], [], [], 0.05)[0]:
                os.read(self._wakeup, 4096)

    def _reap(self) -> bool:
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
                    os.write(self._report, b"%d\n" % os.waitstatus_to_exitcode(status))
                except BrokenPipeError:
                    pass


def serve(requests: _socket.socket) -> tuple[int, ...]:
    """Returns only in a fork, with the descriptors of one command."""
    try:
        requests.send(b"!")
        while attached := requests.recvmsg(1, _socket.CMSG_SPACE(DESCRIPTORS.size))[1]:
            descriptors = DESCRIPTORS.unpack(attached[0][2])
            if os.fork() == 0:
                requests.close()
                return descriptors
            for each in descriptors:
                os.close(each)
            reap_ended(os.WNOHANG)
        reap_ended(0)
    except ConnectionError:  # the harness has died
        pass
    os._exit(0)


def reap_ended(flags: int) -> None:
    try:
        while os.waitpid(-1, flags)[0]:
            pass
    except ChildProcessError:
        pass


def attach(tracer: list[str], target: int) -> bool:
    """Returns once strace says that it has the process, or that it cannot."""
    said, stderr = os.pipe()
    with open(said, "rb") as lines, open(stderr, "wb") as theirs:
        actions = [(os.POSIX_SPAWN_DUP2, stderr, 2)]
        os.posix_spawnp(tracer[0], [*tracer, "-p", str(target)], os.environ, file_actions=actions)
        theirs.close()
        return any(line.endswith(b" attached\n") for line in lines)


def start(lifeline: int, report: int, stdout: int, stderr: int) -> tuple[list[str], dict[str, str], str]:
    """Returns only in the command's own process, with its words, its environment and its folder."""
    with open(lifeline, "rb", closefd=False) as orders:
        command, environment, cwd, tracer, traced_anew = marshal.load(orders)
    adopts = adopt_orphans()
    in_session, announce = os.pipe()
    is_attached, tell = os.pipe()
    if leader := os.fork():
        try:
            os.close(announce)
            os.read(in_session, 1)  # returns once the process group exists
            if tracer and attach(tracer, leader):
                os.write(tell, b"!")
            os.close(tell)
            Reaper(leader, adopts, report).watch(lifeline)
        finally:
            os._exit(0)
    os.setsid()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    if tracer and _PRCTL:  # or Yama would let only an ancestor trace this process
        _PRCTL(_PR_SET_PTRACER, os.getppid(), 0, 0, 0)
    for each in (lifeline, report, stdout, stderr, in_session, announce, tell):
        os.close(each)
    if tracer and not os.read(is_attached, 1):
        execute([*traced_anew, *command], os.environ | environment, cwd)
    os.close(is_attached)
    return command, environment, cwd


def execute(command: list[str], environment: dict[str, str], cwd: str) -> None:
    try:
        os.chdir(cwd)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        os.write(2, os.fsencode(f"Cannot run {command[0]}: {error.strerror}\n"))
    finally:
        os._exit(127)


def hides_a_loaded_module(folder: str) -> bool:
    """A mere folder of the same name hides nothing, since a namespace package is the last resort."""
    names = {name.partition(".")[0] for name in os.listdir(folder)} & sys.modules.keys() - {"__main__"}
    return any((found := PathFinder.find_spec(name, [folder])) and found.has_location for name in names)


def run_script(command: list[str], changes: dict[str, str], cwd: str) -> None:
    """What the interpreter does with a script, from the point where its modules are imported."""
    os.chdir(cwd)
    os.environ.update(changes)
    path = os.path.abspath(command[1])
    folder = os.path.dirname(os.path.realpath(path))
    if hides_a_loaded_module(folder):
        execute(command, dict(os.environ), cwd)  # the script would get its own module of that name
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)
    sys.argv, sys.orig_argv = command[1:], command
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update(__file__=path, __cached__=None, __builtins__=sys.modules["builtins"])
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


if __name__ == "__main__":
    for module in (preloaded := sys.argv[2:]):
        __import__(module)
    gc.freeze()  # or each fork would copy every page, when it first collects
    (run_script if preloaded else execute)(*start(*serve(_socket.socket(fileno=int(sys.argv[1])))))
