"""Real child processes for tests: started, killed and reaped by their ids."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from surefoot import StoreError
from surefoot.cli import COMMANDS
from surefoot.store import is_url

PATIENCE = 60

PRELUDE = """\
import asyncio, json, os, signal, sys, threading, time, urllib.error, urllib.request
import surefoot

def post(path, body="", key=None):
    headers = {"Idempotency-Key": key} if key else {}
    request = urllib.request.Request(os.environ["SUREFOOT_PROVIDER_URL"] + path, str(body).encode(), headers)
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))

def die():
    os.kill(os.getpid(), signal.SIGKILL)

"""
_PRELUDE_IMPORTS = ("asyncio", "json", "urllib.request", "encodings.idna", "surefoot")
_TYPER_LOADS = ("pydantic.fields", "pydantic.functional_validators", "pydantic.main", "pydantic.type_adapter")
_COMMAND_IMPORTS = (*(f"surefoot.cli.{module}" for module in COMMANDS), *_TYPER_LOADS)


def eventually(condition, patience=PATIENCE):
    """Wait for something that another thread or process does, and return it."""
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return found


def patiently(work):
    """Try a call on a store again while its error is transient, as the engine does."""
    for _ in range(30):
        try:
            return work()
        except StoreError as error:
            if not error.transient:
                raise
    return work()


class Programs:
    """With `forks`, the command and the programs saved by `write` are forked. Any other gets a new interpreter."""

    def __init__(self, folder: Path, environment, forks=None):
        self.folder = folder
        self.environment = os.environ | environment
        self._forks = forks
        self._imports = {("-m", "surefoot"): _COMMAND_IMPORTS}  # by a command's first words
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                pipe.close()

    def write(self, source, name="agent.py"):
        """Save a program. It can call `post(path, body, key)` on the provider, and `die()`."""
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source))
        self.import_ahead(name, *_PRELUDE_IMPORTS)
        return name

    def import_ahead(self, script, *modules):
        """Have the script forked. Name only modules that it imports itself, and that keep no setting as they load."""
        self._imports[str(script),] = modules

    def start(self, *arguments, **environment):
        """Start Python with these arguments."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command, environment = [sys.executable, *map(str, arguments)], self.environment | environment
        modules = self._imports.get(tuple(command[1:2])) or self._imports.get(tuple(command[1:3]))
        if modules and self._forks and self._forks.can_start(environment):
            kind = "postgres" if is_url(environment.get("SUREFOOT_STORE", "")) else "sqlite"
            process = self._forks.start(command, [*modules, f"surefoot.store.{kind}"], self.folder, environment)
        else:
            process = subprocess.Popen(command, cwd=self.folder, env=environment, text=True, **pipes)
        self._started.append(process)
        return process

    def run(self, *arguments, **environment):
        return self.finish(self.start(*arguments, **environment))

    def finish(self, process):
        out, err = process.communicate(timeout=PATIENCE)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def surefoot(self, *arguments, **environment):
        return self.run("-m", "surefoot", *arguments, **environment)


def freeze_outside_a_commit(process, app):
    """A process that is frozen inside a SQLite commit would keep the whole file locked."""

    def freeze(writer):
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)

    app.runs()
    patiently(lambda: app._place().engine.store.write(freeze))


def is_suspended(handle):
    """Waiting, and let go. A worker that stops any sooner hands the run back as queued."""
    seen = handle.describe()
    return seen["status"] == "waiting" and seen["owner"] is None
