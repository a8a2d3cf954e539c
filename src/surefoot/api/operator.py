"""What a person or another program does to a run: each is a job that runs in one transaction."""

import contextlib
import socket
from collections.abc import Callable

from msgspec import Raw

from surefoot.core import commands
from surefoot.core.errors import Blocked, Conflict, NewerRelease, NotFound
from surefoot.core.events import ABSENT, Answered, RunRef
from surefoot.core.limits import check_id
from surefoot.core.run import Call
from surefoot.core.status import Status
from surefoot.core.undo import creator as creator_of
from surefoot.engine import holds, rewinding, stale_results, undoing
from surefoot.engine.continuing import was_signalled_earlier
from surefoot.engine.history import run_key
from surefoot.engine.transaction import Draft, Transaction


def whoami() -> str:
    import getpass

    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):
        return socket.gethostname()


def actor(by: str | None) -> str:
    return whoami() if by is None else check_id(by, "name in by=")


def signal(transaction: Transaction, draft: Draft, name: str, value: Raw, by: str, id: str | None) -> None:
    if id is not None and was_signalled_earlier(transaction.writer, draft.run, id):
        return
    for event in commands.signal(draft.run, name, value, by, transaction.system.now(), id):
        if isinstance(event, Answered):
            holds.answer(transaction, draft, event)
        else:
            draft.record(event)


def cancel(transaction: Transaction, draft: Draft, by: str) -> None:
    transaction.cancel(transaction.fence_off(draft), by)


def retry(transaction: Transaction, draft: Draft, by: str) -> bool:
    """Returns whether only new code can help the run."""
    while child := commands.child_to_retry(transaction.fence_off(draft).run):
        draft = transaction.existing(run_key(child))
    if draft.run.start.once and draft.run.end is not None and (creator := creator_of(draft.run)):
        with contextlib.suppress(Blocked, NewerRelease, NotFound):
            commands.refuse_if_part_of_undone(draft.run, transaction.existing(run_key(creator)).run)
    is_futile, retried = commands.is_retry_futile(draft.run), commands.retry(draft.run, by)
    stale_results.check_going_on(transaction.writer, draft.run, retried)
    rewinding.refuse_if_dropped(transaction.locked_run, draft.run)
    if commands.is_ended_undo(draft.run):
        undoing.check_retry(transaction.writer, draft.run)
        transaction.resume_undo(draft, retried)
    else:
        draft.record(retried)
    return is_futile


def rewind(transaction: Transaction, draft: Draft, call: int, by: str) -> None:
    rewinding.carry_out(transaction, draft, call, by)


def undo(transaction: Transaction, draft: Draft, by: str, asker: RunRef | None = None) -> None:
    """`asker` is the run whose code asks, if one does."""
    commands.check_undo(transaction.fence_off(draft).run)
    stale_results.check_undo(transaction.locked_run, draft.run, asker)
    transaction.undo(draft, by)


def recheck(transaction: Transaction, draft: Draft, by: str) -> None:
    """It reaches the unknown effects of the runs that this one is stuck on, too."""
    drafts = [transaction.fence_off(draft)]
    for each in drafts:
        children = (transaction.existing(run_key(child)) for child in each.run.awaited_children(Status.UNKNOWN))
        drafts += [transaction.fence_off(child) for child in children if child not in drafts]
    for each in [each for each in drafts if each.run.unknown_calls()] or [draft]:
        each.record(*commands.recheck(each.run, by))


def resolve(
    transaction: Transaction,
    draft: Draft,
    outcome: str,
    by: str,
    *,
    call: int | None = None,
    attempt: int | None = None,
    value: Raw = ABSENT,
    note: str = "",
    check: Callable[[Call, Raw], object] = lambda call, value: None,
) -> RunRef:
    """Settle an effect of this run, or of the descendant that it is stuck on. Returns the run that held the effect.

    `check` may refuse a result that does not fit that call.
    """
    while child := _stuck_on(transaction.fence_off(draft), call):
        draft, call = transaction.existing(run_key(child)), None
    settled = commands.resolve(draft.run, outcome, by, call=call, attempt=attempt, value=value, note=note)
    if len(value):
        check(draft.run.calls[settled.call], value)
    draft.record(settled)
    return draft.run.ref


def _stuck_on(draft: Draft, call: int | None) -> RunRef | None:
    run = draft.run
    children = run.awaited_children(Status.UNKNOWN) or run.awaited_children(Status.BLOCKED)
    if call is not None:
        children = [child for child in children if call in run.calls and child == run.calls[call].child]
    elif commands.calls_to_resolve(run):
        return None
    if len(children) > 1:
        names = ", ".join(repr(child.id) for child in children)
        raise Conflict(f"Run {run.ref.id!r} is stuck on several runs: {names}. Resolve each by its own id.")
    return children[0] if children else None
