"""What it does to a run when its own body or thread calls another run.

No workflow records such a call, so the calling run is told here: that the call was made, that it must stay open for it,
and that it must stop if the other gets stuck.
"""

import functools

from surefoot.core.chain import Key
from surefoot.core.errors import Cancelled, Conflict, OutcomeUnknown
from surefoot.core.events import RunRef
from surefoot.core.messages import Append, KeepOpen, StopRun
from surefoot.core.phases import Stop
from surefoot.core.status import STUCK, Status, status_of
from surefoot.engine import children
from surefoot.engine.context import SCOPE, RunContext, Scope
from surefoot.engine.engine import Engine
from surefoot.engine.flow import Promise
from surefoot.engine.history import History
from surefoot.engine.request import Binding
from surefoot.engine.transaction import Transaction


async def record_call(engine: Engine, key: Key, binding: Binding) -> None:
    """A body or a thread is about to call another run. Its own run records that, for a rewind or an undo to find."""
    scope = SCOPE.get()
    if scope is None or (run := scope.run) is None or binding.above.caller is None:
        return
    await engine.open(create=True)
    call, ref = scope.attempt.call if scope.attempt else 0, RunRef(key.tenant, key.name)
    is_new = engine.store.id == run.store_id and run.run.nested.get(ref, (None,))[0] != call
    job = functools.partial(children.reach, key=key, binding=binding, call=call)

    def write_as_an_outsider(transaction: Transaction) -> None:
        own = transaction.existing(run.key)
        own.record(*job(transaction, own))

    if scope.attempt is not None:
        await _write(run, job if is_new else None)  # it also catches up with a cancel, or with a new owner
    elif is_new:  # a thread can outlive its run's owner
        await engine.transact(write_as_an_outsider, run.key)


def refuse_if_stopped(scope: Scope, run: RunContext, key: Key) -> None:
    """A body cannot be stopped, but it can be kept from starting anything further."""
    name = run.key.name
    if (key == run.key or key in run.request.callers) and not run.is_over:
        raise Conflict(f"Run {key.name!r} calls itself, and would wait for ever. Give the inner call another id.")
    if scope.attempt is None or scope.site is None:
        return
    if scope.is_void and run.stop is Stop.PARKED:
        message = f"Do not retry. Run {name!r} is parked on an unknown effect, so {key.name!r} was not started."
        raise OutcomeUnknown(message, run_id=name)
    if scope.is_abandoned or (run.run.cancelled_at is not None and scope.site.kind != "effect"):
        raise Cancelled(f"Run {name!r} was cancelled or has given up on this attempt, so {key.name!r} was not started.")


async def keep_caller_open(scope: Scope, run: RunContext, engine: Engine, ended: Promise[History | None]) -> None:
    """A body has stopped awaiting an effect. Its run still cannot finish before that has an outcome."""
    run.post(KeepOpen(1))
    try:
        if other := await ended:
            await stop_caller_if_stuck(scope, engine, other)
    finally:
        run.post(KeepOpen(-1))


async def stop_caller_if_stuck(scope: Scope | None, engine: Engine, other: History) -> None:
    """A stuck run that was called from a step's body holds up the step's own run, whatever the body makes of it."""
    status = status_of(other.run)
    if status not in STUCK or scope is None or (run := scope.run) is None or run.is_over:
        return
    scope.void()
    await _write(run, functools.partial(children.watch, child=other, is_local=engine.store.id == run.store_id))
    run.post(StopRun(Stop.PARKED if status is Status.UNKNOWN else Stop.BLOCKED))


def _write(run: RunContext, job: object) -> Promise[bool]:
    """Have the run's owner do the job in a transaction."""
    written: Promise[bool] = Promise()
    run.post(Append(job=job, reply=written))
    return written
