"""Starts Python programs as forks of interpreters that have made their imports, which are most of a start's cost.

A fork is a real child of the test's process, with its own streams, folder and environment.
"""

import collections
import ctypes
import marshal
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

_SERVER = Path(__file__).with_name("fork_server.py")
_PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "SUREFOOT_TRIAL")
_PR_SET_CHILD_SUBREAPER = 36
_HASH_SEEDS = 2  # forks of one interpreter share its seed, and a program that is started again must get another


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


class Forks:
    def __init__(self):
        self._environment = dict(os.environ)
        self._servers = collections.defaultdict(collections.deque)
        self._lock = threading.Lock()

    def can_start(self, environment):
        return sys.platform == "linux" and _read_at_start(environment) == _read_at_start(self._environment)

    def start(self, command, modules, folder, environment):
        with self._lock:
            servers = self._servers[tuple(modules)]
            servers.append(servers.popleft() if len(servers) == _HASH_SEEDS else _Server(modules, self._environment))
            process = _Fork(servers[-1], command, cwd=folder, env=environment, text=True, **_PIPES)
        os.write(process.stdin.fileno(), b"!")  # it waits for this, or it could act before the test has hold of it
        return process

    def close(self):
        for servers in self._servers.values():
            for server in servers:
                server.close()


class _Server:
    def __init__(self, modules, environment):
        self._requests, theirs = socket.socketpair()
        with theirs:  # it has pipes as its forks will, since an interpreter chooses its buffering as it starts
            command = [sys.executable, _SERVER, str(theirs.fileno()), *modules]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, **_PIPES)
        if not self._requests.recv(1):
            raise ChildProcessError(self._process.communicate()[1].decode())

    def fork(self, streams, *order):
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(self._requests, [b"!"], streams)
            self._requests.sendall(marshal.dumps(order))
            with self._requests.makefile("rb") as answer:
                return int(answer.readline())
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)  # other orphans are not ours to wait for

    def close(self):
        self._requests.close()
        with self._process:
            self._process.kill()


class _Fork(subprocess.Popen):
    def __init__(self, server, command, **options):
        self._server, self._order = server, (command, dict(options["env"]), str(options["cwd"]))
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        stdin, _, _, stdout, _, stderr = ends = arguments[10:16]
        self.pid = self._server.fork([stdin, stdout, stderr], *self._order)
        self._child_created = True
        self._close_pipe_fds(*ends)
