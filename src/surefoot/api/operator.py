"""What a person or another program does to a run: each is a job that runs in one transaction."""

import contextlib
import getpass
import socket
from collections.abc import Callable

from msgspec import Raw

from surefoot.core import commands
from surefoot.core.errors import Blocked, Conflict, NotFound
from surefoot.core.events import ABSENT, RunRef
from surefoot.core.status import ENDED, Status, status_of
from surefoot.engine.history import History, run_key
from surefoot.store.contract import Writer


def whoami() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):
        return socket.gethostname()


def open_run(writer: Writer, history: History) -> History:
    """Lock a run, and fence off an owner that is gone, so that its attempts count as over."""
    if lost := history.lock_existing(writer).owner_lost(writer):
        history.record(lost)
    return history


def signal(writer: Writer, history: History, name: str, value: Raw, by: str) -> None:
    history.lock_existing(writer)
    history.record(*commands.signal(history.run, name, value, by, history.engine.system.now()))
    history.save(writer)


def cancel(writer: Writer, history: History, by: str) -> None:
    cancel_tree(writer, open_run(writer, history), by)


def cancel_tree(writer: Writer, history: History, by: str) -> None:
    """Cancel a locked run and the runs that it created. One that it merely waits on is left alone."""
    history.record(*commands.cancel(history.run, by))
    history.save(writer)
    children = {run_key(call.child): call.child for call in history.run.calls.values() if call.child}
    for key, head in writer.heads(list(children)).items():
        if head.summary is not None and head.summary.status not in ENDED:
            with contextlib.suppress(Blocked, NotFound):
                child = open_run(writer, history.other(children[key]))
                if child.run.start.parent == history.ref and status_of(child.run) not in ENDED:
                    cancel_tree(writer, child, by)


def retry(writer: Writer, history: History, by: str) -> None:
    open_run(writer, history)
    blocked_children = history.run.awaited_children(Status.BLOCKED)
    if blocked_children and not history.run.blocked:
        retry(writer, history.other(blocked_children[0]), by)  # which nudges this run
        return
    history.record(*commands.retry(history.run, by))
    history.save(writer)


def resolve(
    writer: Writer,
    history: History,
    outcome: str,
    by: str,
    *,
    call: int | None = None,
    attempt: int | None = None,
    value: Raw = ABSENT,
    note: str = "",
    check: Callable[[str, Raw], object] = lambda name, value: None,
) -> RunRef:
    """Settle an effect of this run, or of the child that it is stuck on. Returns the run that held the effect.

    `check` may refuse a result that does not fit the effect of that name.
    """
    run = open_run(writer, history).run
    stuck_on = run.awaited_children(Status.UNKNOWN) or run.awaited_children(Status.BLOCKED)
    if call is not None:
        stuck_on = [child for child in stuck_on if call in run.calls and child == run.calls[call].child]
    if stuck_on and (call is not None or not commands.calls_to_resolve(run)):
        if len(stuck_on) > 1:
            names = ", ".join(repr(child.id) for child in stuck_on)
            raise Conflict(f"Run {run.ref.id!r} is stuck on several runs: {names}. Resolve each by its own id.")
        return resolve(
            writer, history.other(stuck_on[0]), outcome, by, attempt=attempt, value=value, note=note, check=check
        )
    settled = commands.resolve(run, outcome, by, call=call, attempt=attempt, value=value, note=note)
    if len(value):
        check(run.calls[settled.call].site.name, value)
    history.record(settled)
    history.save(writer)
    return history.ref
