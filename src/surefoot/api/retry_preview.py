"""What a retry would do to the effects of a run and its children. Found by folding a retry that is not stored."""

import contextlib
from typing import NamedTuple

from surefoot.api import describe
from surefoot.core import commands, fold
from surefoot.core.chain import Key
from surefoot.core.errors import Conflict, NotFound
from surefoot.core.run import Call, Run
from surefoot.engine import rewinding, stale_results, undoing
from surefoot.engine.engine import Engine
from surefoot.engine.history import run_key
from surefoot.store.contract import Reader


class RetryPreview(NamedTuple):
    resent: list[tuple[Run, Call]]  # effects that could be sent again
    left_applied: list[tuple[Run, Call]]  # made on seeing the failure, such as an undo, and not taken back
    is_futile: bool  # only new code could make it end differently
    resumes_undo: bool = False  # it plans afresh, so what it will send is not known yet


def preview_retry(reader: Reader, engine: Engine, key: Key) -> RetryPreview:
    """Raises what the retry itself would, if it is refused."""
    first = describe.look(reader, engine, key).verified()
    if commands.is_ended_undo(first):
        commands.retry(first, "a preview")
        undoing.check_retry(reader, first)
        return RetryPreview([], [], False, resumes_undo=True)
    rewinding.refuse_if_dropped(stale_results.loader(reader), first)
    preview = RetryPreview([], [], commands.is_retry_futile(first))
    runs, visited = [first], {first.ref}
    for run in runs:
        children = [(call, call.child) for call in run.calls.values() if call.child]  # the fold forgets reopened ones
        preview.left_applied.extend((run, call) for call in _applied_after_failure(run))
        try:
            _fold_retry(reader, run)
        except Conflict:
            if run is first:
                raise
        for call in run.calls.values():
            if call.outcome is None and call.intent and not call.problem:
                preview.resent.append((run, call))
        for call, child in children:
            if call.outcome is None and child not in visited:
                visited.add(child)
                with contextlib.suppress(NotFound):  # one that is pruned or damaged can send nothing
                    runs += filter(None, [describe.look(reader, engine, run_key(child)).run])
    return preview


def _fold_retry(reader: Reader, run: Run) -> None:
    if commands.child_to_retry(run) is None:
        retried = commands.retry(run, "a preview")
        stale_results.check_going_on(reader, run, retried)
        fold.apply(run, retried, run.latest)


def _applied_after_failure(run: Run) -> list[Call]:
    failures = (turn.revision for turn in run.turns if turn.call in run.causes and not turn.is_cancel)
    cut = min(failures, default=run.revision)
    later = (call for call in run.calls.values() if call.revision > cut and call.outlives_await)
    return [call for call in later if call.outcome is not None and call.outcome.failure is None]
