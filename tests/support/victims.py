"""Small programs for the crash test to kill. They start quickly, because each is run many times."""

import os
import sys
import textwrap

from surefoot.testing import crashtest

PRELUDE = """\
import _socket, os, sys, time
os.chdir(os.environ["SUREFOOT_TRIAL_DIR"])

def post(path, body="", key=None):
    line = _socket.socket()
    line.connect(("127.0.0.1", int(os.environ["SUREFOOT_PROVIDER_URL"].rpartition(":")[2])))
    headers = f"Content-Length: {len(body.encode())}\\r\\n" + (f"Idempotency-Key: {key}\\r\\n" if key else "")
    line.sendall(f"POST {path} HTTP/1.0\\r\\n{headers}\\r\\n{body}".encode())
    reply = b"".join(iter(lambda: line.recv(4096), b""))
    assert reply.startswith(b"HTTP/1.0 200"), reply

def append(name, line="x", sync=False):
    with open(name, "a") as file:
        print(line, file=file, flush=True)
        if sync:
            os.fsync(file.fileno())

def runs_so_far():
    append("runs")
    return os.path.getsize("runs") // 2

"""


class Victims:
    def __init__(self, folder):
        self.folder = folder

    def write(self, source, *flags):
        """Returns the command. The program runs in its trial's folder, with `post`, `append` and `runs_so_far`."""
        (self.folder / "victim.py").write_text(PRELUDE + textwrap.dedent(source))
        return [sys.executable, *flags, str(self.folder / "victim.py")]

    def sweep(self, command, **options):
        command = self.write(command) if isinstance(command, str) else command
        options = {"points": ["commit", "effect", "provider"], "check": False, "cwd": self.folder} | options
        return crashtest(command, **options)


def verdicts(report):
    return {trial.point: trial.verdict for trial in report.trials}


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
