"""What a call to a decorated function does, depending on where it is made. Each is a flow."""

import asyncio
import contextvars
import functools
from typing import Any

from surefoot.core import verdicts
from surefoot.core.errors import Error, Invalid, NoRun
from surefoot.core.events import RunRef
from surefoot.core.run import Run
from surefoot.core.status import STUCK, status_of
from surefoot.runtime import children
from surefoot.runtime.definition import Definition
from surefoot.runtime.flow import Either, Promise, block, drive, first, launch
from surefoot.runtime.handle import Handle
from surefoot.runtime.invocation import Transaction
from surefoot.runtime.ledger import Ledger
from surefoot.runtime.obtain import obtain
from surefoot.runtime.place import Place
from surefoot.runtime.request import Binding, Request
from surefoot.runtime.scope import SCOPE, Scope, workflow_calls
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
    if calls := workflow_calls():
        return await calls.make(children.ChildRun(engine, key, binding))
    request = Request(engine, key, definition, binding, contextvars.copy_context())
    request.has_caller = True
    ended = await Either(lambda: _wait_blocking(request), lambda: _wait_awaited(request))
    if ended is None:
        raise Error(f"Run {id!r} was interrupted. Call it again to resume it.")
    if ended.end is None and status_of(ended) in STUCK:
        await _park_caller(request, ended)
    if ended.end is not None and ended.end.failure is None:
        return verdicts.result_of(ended, definition.returns, ())
    return verdicts.result_of(ended, definition.returns, definition.run_listed(), place.store_option)


def _wait_blocking(request: Request) -> Run | None:
    seam = request.engine.seam
    ended: Promise[Run | None] = Promise()
    try:
        ended = launch(obtain(request))
        seam.wait(ended)
    except BaseException:
        request.abandon()
        block(first(ended, timeout=_CTRL_C_PATIENCE, clock=seam), seam)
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
        if not is_effect:  # cancelling an await does not cancel an effect
            request.abandon()
        raise
    return ended.result()


async def _park_caller(request: Request, stuck: Run) -> None:
    """A run that is called from a step's body holds up the step's own run, whatever the body makes of the error."""
    scope = SCOPE.get()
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
        parent, child = calls.execution.ledger, RunRef(key.tenant, id)
        work = functools.partial(_create_child, parent=parent, child=child, binding=binding)
        await calls.make(Transaction(engine, f"{definition.name}.start", [id, binding.fingerprint], work, child=child))
    else:
        ledger = Ledger(engine, key)
        await engine.open(create=True)
        await engine.commit(lambda writer: children.create(writer, ledger, binding), key)
        ledger.committed()
    return Handle(place, id, definition.name)


def _create_child(writer: Writer, parent: Ledger, child: RunRef, binding: Binding) -> None:
    children.create(writer, parent.other(child), binding, parent.ref)
