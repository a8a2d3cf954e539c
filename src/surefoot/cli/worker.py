"""`surefoot worker`."""

import contextlib
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Iterator
from typing import Annotated

import typer
from msgspec.structs import replace

from surefoot.api.client import Client
from surefoot.api.loading import load_app
from surefoot.api.worker import Worker
from surefoot.cli import words
from surefoot.cli.common import printable
from surefoot.core.errors import Invalid
from surefoot.core.limits import seconds
from surefoot.core.updates import Update

log = logging.getLogger("surefoot")

_ROUTINE = frozenset(("claimed", "waiting", "resumed", "resolved", "end"))
_WORRYING = frozenset(("owner_lost", "error", "stalled", "gave_up", "stale", "set_aside", "unknown", "blocked"))
_MOST_UNWRITTEN = 10_000
_ECHO_SECONDS = 1.0  # a wrapper such as `uv run` may pass on a Ctrl-C that the terminal has already delivered


def worker(
    target: Annotated[str, typer.Argument(metavar="MODULE:APP", help="Your app, as module:app or file.py:app.")],
    concurrency: Annotated[int, typer.Option(min=1, metavar="N", help="The most runs to carry at once.")] = 16,
    drain: Annotated[float, typer.Option(metavar="SECONDS", help="How long effects get to finish on stopping.")] = 30,
    store: Annotated[
        str | None, typer.Option("--store", help="A file or a postgresql:// URL. Default: the app's own.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Log no line for each run.")] = False,
) -> None:
    """Carry on every tenant's runs that are started, resolved, answered, due or orphaned."""
    seconds(drain, "--drain", zero=True)
    app = load_app(target)
    known = sorted(name for name, each in app._registry.items() if each.kind != "step")
    if not known:
        raise Invalid(f"{target} has no workflow or effect. Name a module that defines them or imports those that do.")
    if not quiet:
        app.close()  # an engine that the import opened would keep its old observers
        app._settings = replace(app._settings, observers=(*app._settings.observers, _log_update))
    with _logging(), app.using(store=store):
        serving = app.worker(concurrency=concurrency, drain=drain)
        stops = _stop_signals(serving)
        with serving:
            label = Client(app._place()).label
            knows = printable(", ".join(known))
            log.info("Worker %d is ready on %s, for %d runs at once: %s", os.getpid(), label, concurrency, knows)
            cause = stops.get()
            log.info("%s: draining. Effects in flight get %g s. Ctrl-C again stops at once.", cause.name, drain)
        log.info("Worker %d has stopped.", os.getpid())


def _stop_signals(serving: Worker) -> "queue.SimpleQueue[signal.Signals]":
    """Only a second Ctrl-C cuts the drain short. Supervisors often send SIGTERM twice, to process and group."""
    stops: queue.SimpleQueue[signal.Signals] = queue.SimpleQueue()  # the one queue that a handler may use
    first: list[float] = []

    def stop(number: int, _: object) -> None:
        if not serving._has_started:  # it is waiting for its store, and has nothing to drain
            raise SystemExit(0)
        if not first:
            first.append(time.monotonic())
            stops.put(signal.Signals(number))
        elif number == signal.SIGINT and time.monotonic() - first[0] > _ECHO_SECONDS:
            with contextlib.suppress(OSError):
                os.write(2, b"Stopped without draining. Effects that were in flight are now unknown.\n")
            os._exit(130)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    return stops


def _log_update(update: Update) -> None:
    is_worrying = update.kind in _WORRYING or (update.kind == "end" and update.status == "failed")
    if is_worrying or update.kind in _ROUTINE or (update.kind == "released" and update.status == "queued"):
        tenant = "" if update.tenant == "default" else f" in tenant {update.tenant!r}"
        level = logging.WARNING if is_worrying else logging.INFO
        log.log(level, "%s %r%s: %s", printable(update.workflow), update.run_id, tenant, words.sentence(update))


@contextlib.contextmanager
def _logging() -> Iterator[None]:
    """A program that has set up logging keeps its own handlers."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if log.hasHandlers():
        yield
        return
    handler = _Lines()
    log.addHandler(handler)
    try:
        yield
    finally:
        handler.finish()


class _Lines(logging.Handler):
    """Writes from a thread of its own, since a full pipe or a paused terminal must not hold up commits."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._unwritten: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="surefoot log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._unwritten.qsize() >= _MOST_UNWRITTEN:
            self._dropped += 1
            return
        if self._dropped:
            self._unwritten.put(f"{self._dropped:,} lines were dropped, because nothing was reading them.")
            self._dropped = 0
        self._unwritten.put(printable(self.format(record), lines=True).replace("\n", "\n    "))

    def finish(self) -> None:
        self._unwritten.put(None)
        self._thread.join(2)

    def _write(self) -> None:
        while (line := self._unwritten.get()) is not None:
            data = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]  # not sys.stderr, whose lock would hang the exit
