"""What a call to a decorated function does, depending on where it is made. Each is a flow."""

import asyncio
import contextvars
import functools
import signal
from typing import Any

from surefoot.api.handle import Handle
from surefoot.api.place import Place
from surefoot.core import verdicts
from surefoot.core.chain import Key
from surefoot.core.errors import Cancelled, Conflict, Error, Invalid, NoRun, OutcomeUnknown
from surefoot.core.events import RunRef
from surefoot.core.run import Run
from surefoot.core.status import STUCK, status_of
from surefoot.engine.context import SCOPE, Scope, workflow_calls
from surefoot.engine.definition import Definition
from surefoot.engine.flow import Either, Promise, block, drive, first, launch
from surefoot.engine.history import History
from surefoot.engine.owner import children
from surefoot.engine.owner.execution import Execution
from surefoot.engine.owner.halts import Halt
from surefoot.engine.owner.invocation import Transaction
from surefoot.engine.owner.obtain import obtain
from surefoot.engine.owner.request import Binding, Request
from surefoot.store.contract import Writer

_CTRL_C_PATIENCE = 5.0  # for an effect in flight to return

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


async def unrecorded(place: Place, definition: Definition, args: Args, kwargs: Kwargs) -> Any:
    """A plain call that no run records."""
    name = definition.name
    if definition.make_id is not None:
        return await run(place, definition, definition.id_for(args, kwargs), args, kwargs)
    if definition.kind == "effect":
        raise NoRun(
            f"The effect {name} was called outside a workflow's own code, where nothing would guard it. "
            f"Call {name}.once(id, ...), or give the effect an id= function."
        )
    if definition.kind == "workflow" and workflow_calls() is None:
        raise NoRun(f"The workflow {name} needs an id. Call {name}.run(id, ...) or {name}.start(id, ...).")
    call = functools.partial(definition.fn, *args, **kwargs)
    token = SCOPE.set(SCOPE.get() or Scope(place.tenant))
    try:
        return await Either(call, call if definition.is_async else lambda: asyncio.to_thread(call))
    finally:
        SCOPE.reset(token)


async def run(place: Place, definition: Definition, id: str, args: Args, kwargs: Kwargs) -> Any:
    engine, key = place.engine, place.key("run", id)
    binding = Binding(definition, args, kwargs, engine.settings.max_value_bytes)
    scope = SCOPE.get()
    if scope is not None and scope.execution is not None:
        if scope.attempt is not None and not scope.attempt.is_over:
            await scope.execution.journal.write()  # catches up with a cancel, or with a new owner
        _refuse_if_stopped(scope, scope.execution, key)
    if calls := workflow_calls():
        return await calls.make(children.ChildRun(engine, key, binding))
    request = Request(engine, key, definition, binding, contextvars.copy_context())
    request.has_caller = True
    ended = await Either(lambda: _wait_blocking(request), lambda: _wait_awaited(request))
    if ended is None:
        raise Error(f"Run {id!r} was interrupted. Call it again to resume it.")
    if ended.end is None and status_of(ended) in STUCK:
        await _park_caller(scope, request, ended)
    if ended.end is not None and ended.end.failure is None:
        return verdicts.result_of(ended, definition.returns, (), definition.values)
    try:
        return verdicts.result_of(
            ended, definition.returns, definition.run_listed(), definition.values, place.store_option
        )
    except Exception as error:
        if scope is not None and scope.attempt is not None:
            scope.attempt.inner_errors += (error,)
        raise


def _refuse_if_stopped(scope: Scope, execution: Execution, key: Key) -> None:
    """A body cannot be stopped, but it can be kept from starting anything further."""
    name, attempt = execution.key.name, scope.attempt
    if key in (execution.key, *execution.request.callers) and not execution.done.done:
        raise Conflict(f"Run {key.name!r} calls itself, and would wait for ever. Give the inner call another id.")
    if attempt is None:
        return
    if attempt.is_void and execution.halted is Halt.PARKED:
        message = f"Do not retry. Run {name!r} is parked on an unknown effect, so {key.name!r} was not started."
        raise OutcomeUnknown(message, run_id=name)
    if attempt.body.is_abandoned or (execution.history.run.cancelled_at is not None and not attempt.is_effect):
        raise Cancelled(f"Run {name!r} was cancelled or has given up on this attempt, so {key.name!r} was not started.")


def _wait_blocking(request: Request) -> Run | None:
    system = request.engine.system
    ended: Promise[Run | None] = Promise()
    try:
        ended = launch(obtain(request))
        system.wait(ended)
    except BaseException:
        request.abandon()
        block(first(ended, timeout=_CTRL_C_PATIENCE, clock=system), system)
        raise
    return ended.result()


async def _wait_awaited(request: Request) -> Run | None:
    if request.definition.is_async:
        request.loop = asyncio.get_running_loop()
    is_effect = request.definition.kind == "effect"
    if not is_effect:
        request.watch_task(asyncio.current_task())
    ended = launch(obtain(request))
    try:
        await drive(first(ended))
    except asyncio.CancelledError:
        is_ctrl_c = _is_ctrl_c()
        if is_ctrl_c or not is_effect:  # cancelling an await does not cancel an effect
            request.abandon()
        elif (scope := SCOPE.get()) and scope.execution and not scope.execution.done.done:
            scope.execution.flows[-id(request)] = None
            launch(_see_out(scope, scope.execution, request, ended))
        if is_ctrl_c:  # `asyncio.run` is about to cancel every task, effects among them
            await drive(first(ended, timeout=_CTRL_C_PATIENCE, clock=request.engine.system))
        raise
    return ended.result()


def _is_ctrl_c() -> bool:
    """`asyncio.run` turns Ctrl-C into a cancel like any other. Only its signal handler knows the difference."""
    runner = getattr(getattr(signal.getsignal(signal.SIGINT), "func", None), "__self__", None)
    return bool(getattr(runner, "_interrupt_count", 0))


async def _see_out(scope: Scope, execution: Execution, request: Request, ended: Promise[Run | None]) -> None:
    """A body has stopped awaiting an effect. Its run still cannot finish before that has an outcome."""
    try:
        await first(ended, execution.interrupted)
        other = ended.result() if ended.done else None
        if other is not None and status_of(other) in STUCK:
            await _park_caller(scope, request, other)
    finally:
        execution.end_flow(-id(request))


async def _park_caller(scope: Scope | None, request: Request, stuck: Run) -> None:
    """A run that is called from a step's body holds up the step's own run, whatever the body makes of the error."""
    if scope is None or scope.execution is None or scope.execution.done.done:
        return
    if scope.attempt is not None:
        scope.attempt.is_void = True
    await children.await_run(scope.execution, request.engine, stuck)
    scope.execution.halt(children.halt_for(status_of(stuck)))


async def start(place: Place, definition: Definition, id: str, args: Args, kwargs: Kwargs) -> Handle[Any]:
    engine, key = place.engine, place.key("run", id)
    binding = Binding(definition, args, kwargs, engine.settings.max_value_bytes)
    if binding.unstored:
        raise Invalid(
            f"{definition.name} cannot be started for a worker, which could not supply {min(binding.unstored)!r}. "
            "Call .run here, or make it a function that builds that argument itself."
        )
    if calls := workflow_calls():
        parent, child = calls.execution.history, RunRef(key.tenant, id)
        work = functools.partial(_create_child, parent=parent, child=child, binding=binding)
        identity = [id, binding.arguments.fingerprint(parent.run.start.rules)]
        await calls.make(Transaction(engine, f"{definition.name}.start", identity, work, child=child))
    else:
        history = History(engine, key)
        await engine.open(create=True)
        await engine.commit(lambda writer: children.create(writer, history, binding), key)
        history.committed()
    return Handle(place, id, definition.name)


def _create_child(writer: Writer, parent: History, child: RunRef, binding: Binding) -> None:
    children.create(writer, parent.other(child), binding, parent.ref)
