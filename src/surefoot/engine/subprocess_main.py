"""What the subprocess of an isolated body runs: it imports the program's module, then serves one job at a time."""

import asyncio
import contextlib
import contextvars
import importlib
import os
import pickle
import sys
import threading
from multiprocessing import spawn
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, cast

from surefoot.core import failures
from surefoot.core import messages as m
from surefoot.core.errors import Invalid
from surefoot.engine import endings, isolation, system
from surefoot.engine.context import SCOPE, RunContext, Scope
from surefoot.engine.definition import Definition
from surefoot.store.contract import Store


class _Importing(system.System):
    """A script that uses its store while it is imported is about to do its work a second time."""

    is_done = False

    def open_store(self, address: str, *, create: bool) -> Store:
        if not self.is_done:
            raise Invalid('It uses its store when it is imported. Put that under `if __name__ == "__main__":`')
        return super().open_store(address, create=create)

    def finish(self) -> None:
        self.is_done = True


class _RemoteRun:
    """As much of a `RunContext` as `current`, `progress`, `emit` and `spend` use."""

    is_remote = True

    def __init__(self, job: isolation.Job, definition: Definition, connection: Connection) -> None:
        self.key = job.run
        self.request = SimpleNamespace(definition=definition)
        self.run = self
        self.is_over = False
        self._connection = connection
        self._lock = threading.Lock()

    @property
    def cancelled_at(self) -> float | None:
        """While a body runs, the only message that can come is that of a cancel."""
        with self._lock:
            return 0.0 if not self.is_over and self._connection.poll() else None

    def post(self, input: object, may_block: bool = False) -> None:
        with self._lock:
            if not self.is_over and isinstance(input, m.Progressed | bytes | m.Spend | m.Flag | m.StopRun):
                self._connection.send(m.StopRun(input.reason) if isinstance(input, m.StopRun) else input)

    def emit(self, attempt: m.AttemptRef, data: bytes) -> None:
        self.post(data)

    def end(self) -> None:
        with self._lock:
            self.is_over = True


def serve() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    with contextlib.suppress(EOFError, ConnectionError), asyncio.Runner() as runner:
        connection.send(_load(*connection.recv()))
        while True:
            if (job := connection.recv()) != isolation.CANCELLED:
                connection.send(_run(job, connection, runner))


def _load(module: str, main: dict[str, str], argv: list[str]) -> set[object] | str:
    sys.argv = argv
    try:
        if module == "__main__":
            system.install(importing := _Importing())
            spawn.prepare(main)
            importing.finish()
        else:
            importlib.import_module(module)
    except BaseException as error:
        return str(failures.capture(error))
    return set(isolation.declared)


def _run(job: isolation.Job, connection: Connection, runner: asyncio.Runner) -> object:
    """Every `async def` body shares one event loop, as clients that the module keeps may need."""
    definition, pid = isolation.declared[job.function], os.getpid()
    try:
        args, kwargs = pickle.loads(job.arguments)
    except Exception as error:
        return f"its arguments cannot be rebuilt there ({failures.capture(error)})"
    run, context = _RemoteRun(job, definition, connection), contextvars.copy_context()
    scope = Scope(job.run.tenant, cast(RunContext, run), None, job.site, job.attempt, job.key, job.attempt.number)
    context.run(SCOPE.set, scope)
    try:
        value: Any = context.run(definition.fn, *args, **kwargs)
        value = runner.run(value, context=context) if definition.is_async else value
    except BaseException as error:
        ending = endings.raised(definition, scope, error)
    else:
        ending = endings.returned(definition, scope, value, job.max_value_bytes)
    for stream in (sys.stdout, sys.stderr):  # this process will end by a kill
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if os.getpid() != pid:  # the body forked, and this is the copy
        os._exit(0)
    run.end()
    return ending
