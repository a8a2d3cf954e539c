"""What a call to a decorated function does, depending on where it is made.

    a plain call that a workflow records     `recorder` finds the workflow, which is given the `work`
    any other plain call                     `unrecorded`
    `.run` and `.once`                       `run`
    `.start`                                 `start`

The last three are flows, which serve blocking and awaiting callers alike.
"""

import asyncio
import contextlib
import functools
from typing import TYPE_CHECKING, Any

from surefoot.api import nested, undoing
from surefoot.api.binding import Args, Kwargs, bind, lenders
from surefoot.api.place import Place
from surefoot.api.waiting import run_to_end
from surefoot.core import undo, verdicts
from surefoot.core.chain import Key
from surefoot.core.errors import Conflict, Invalid, NoRun, NotFound
from surefoot.core.events import RunRef
from surefoot.core.messages import Flag
from surefoot.core.status import STUCK, status_of
from surefoot.engine import children, claims, isolation
from surefoot.engine.context import LONE_HOLDERS, SCOPE, Recorder, RunContext, Scope, workflow_calls
from surefoot.engine.definition import Definition
from surefoot.engine.engine import Engine
from surefoot.engine.flow import Either
from surefoot.engine.history import run_key
from surefoot.engine.request import Binding
from surefoot.engine.store_call import StoreCall
from surefoot.engine.system import log
from surefoot.engine.transaction import Transaction
from surefoot.engine.work import Work

if TYPE_CHECKING:  # a program that only runs its workflows needs no handle
    from surefoot.api.handle import Handle


def recorder(definition: Definition) -> Recorder | None:
    """The workflow that records a plain call of this step or effect, if the call is made in one."""
    if definition.kind == "step":
        return workflow_calls()
    scope = SCOPE.get()
    workflow = scope.workflow if scope is not None else None
    # From rules 2 on, an effect is recorded also in a thread that carries the workflow's context.
    return workflow if workflow is not None and workflow.run.rules >= 2 else workflow_calls()


def work(run: RunContext, definition: Definition, args: Args, kwargs: Kwargs) -> Work:
    call = Work(definition, definition.arguments(args, kwargs, run.max_value_bytes), run)
    if call.is_isolated:
        isolation.check_arguments(definition, call.arguments)
    return call


async def unrecorded(place: Place, definition: Definition, args: Args, kwargs: Kwargs) -> Any:
    """A plain call that no run records. With `id=` it is a run; otherwise just the function, within its limits."""
    name, scope = definition.name, SCOPE.get()
    if definition.make_id is not None:
        return await run(place, definition, definition.id_for(args, kwargs), args, kwargs)
    if definition.kind == "effect":
        raise _refuse_unguarded_effect(place, name, scope)
    if definition.kind == "workflow" and workflow_calls() is None:
        raise NoRun(f"The workflow {name} needs an id. Call {name}.run(id, ...) or {name}.start(id, ...).")
    if definition.limits is not None and definition.kind == "workflow":
        raise Invalid(f"The workflow {name} has a limit, which counts runs. Give it a run: call {name}.run(id, ...).")
    if definition.limits is None:
        return await _call_function(place, definition, args, kwargs)
    from surefoot.engine.lone_permit import LonePermit  # many programs have no limit

    uses = definition.limits.uses(definition.parameters.bind(args, kwargs))
    permit = LonePermit(place.engine, place.tenant, uses, lenders(scope))
    token = LONE_HOLDERS.set((*LONE_HOLDERS.get(), permit.holder))
    try:
        await permit.acquire(lambda: scope is not None and scope.is_abandoned)
        return await _call_function(place, definition, args, kwargs)
    finally:
        LONE_HOLDERS.reset(token)
        await permit.release()


async def _call_function(place: Place, definition: Definition, args: Args, kwargs: Kwargs) -> Any:
    scope = SCOPE.get()
    if scope is None or (scope.workflow is not None and definition.kind == "step"):
        scope = Scope(place.tenant, scope.run if scope else None)  # a step's body is never workflow code
    call = functools.partial(definition.fn, *args, **kwargs)
    token = SCOPE.set(scope)
    try:
        return await Either(call, call if definition.is_async else lambda: asyncio.to_thread(call))
    finally:
        SCOPE.reset(token)


def _refuse_unguarded_effect(place: Place, name: str, scope: Scope | None) -> NoRun:
    """A framework may turn this error into text for its model, and carry on. So it also flags the run."""
    message = (
        f"The effect {name} was called outside a workflow's own code, where nothing would guard it, and was not sent. "
        f"Call {name}.once(id, ...), or give the effect an id= function."
    )
    if scope is not None and scope.run is not None and not scope.run.is_over:
        scope.run.post(Flag(f"refused: {message}"))
    elif place.engine.runners():
        log.warning("%s If a workflow started this thread, give it the context, as asyncio.to_thread does.", message)
    return NoRun(message)


async def run(place: Place, definition: Definition, id: str, args: Args, kwargs: Kwargs) -> Any:
    """Start or resume the run of this id, and give its result."""
    engine, key = place.engine, place.key("run", id)
    binding = bind(place, definition, id, args, kwargs)
    scope = SCOPE.get()
    if scope is not None and scope.run is not None:
        await nested.record_call(engine, key, binding)
        nested.refuse_if_stopped(scope, scope.run, key)
    if workflow := workflow_calls():
        return await _run_child(place, workflow, key, binding)
    try:
        ended = await run_to_end(engine, key, definition, binding)
    except Conflict:  # as when the run was undone
        # A body may hold the seat that the undo needs, so it does not wait for one that it did not cause.
        if (scope is None or scope.attempt is None) and await _has_own_undo(engine, key, binding):
            await _finish_undo(place, key, definition)
        raise
    if (caller := binding.above.caller) and undo.is_new_user(ended.run, caller):
        # A second run now relies on it, so the undo of the first must leave it.
        ended = await engine.transact(functools.partial(children.share, child=ended, user=caller), key)
    end = ended.run.end
    if end is not None and end.failure is None:
        return verdicts.result_of(ended.run, definition.returns, (), definition.values)

    # It failed, was cancelled or is stuck, so `result_of` will raise.
    if ended.run.undo is not None and ended.run.start.undo:
        await _finish_undo(place, key, definition)
    await nested.stop_caller_if_stuck(scope, engine, ended)
    listed = definition.run_listed()
    try:
        return verdicts.result_of(ended.run, definition.returns, listed, definition.values, place.store_option)
    except Exception as error:
        if scope is not None and scope.attempt is not None:
            scope.passed_on(error)
        raise


async def _run_child(place: Place, workflow: Recorder, key: Key, binding: Binding) -> Any:
    """A child that undoes itself raises only once that is done, so that what its parent does next comes after."""
    child = children.ChildRun(place.engine, key, workflow.run, binding)
    try:
        return await workflow.make(child)
    except Exception:
        if child.is_undone:
            linked, definition = run_key(undo.run_ref(child.child)), undoing.workflow_for(place.app, binding.definition)
            with contextlib.suppress(Exception):
                await workflow.make(children.Finish(place.engine, linked, workflow.run, definition))
        raise


async def _has_own_undo(engine: Engine, key: Key, binding: Binding) -> bool:
    """Whether the run that this call is bound to was undone, and not merely along with an ancestor."""
    try:
        run = (await engine.read(lambda reader: engine.db.load(reader, key))).run
        binding.check(run)
    except (Conflict, NotFound):
        return False
    return undo.has_own_undo(run)


async def _finish_undo(place: Place, key: Key, definition: Definition) -> None:
    """A caller sees its run's undo through, as it does the run itself. It hears if that gets stuck."""
    linked = run_key(undo.run_ref(RunRef(key.tenant, key.name)))
    with contextlib.suppress(Conflict):  # it has been pruned
        ended = await run_to_end(place.engine, linked, undoing.workflow_for(place.app, definition), None)
        if ended.exists and status_of(ended.run) in STUCK:
            await nested.stop_caller_if_stuck(SCOPE.get(), place.engine, ended)
            raise verdicts.why_no_result(ended.run, place.store_option)


async def start(place: Place, definition: Definition, id: str, args: Args, kwargs: Kwargs) -> "Handle[Any]":
    """Store the run for a worker to take. In a workflow, that is a recorded call."""
    from surefoot.api.handle import Handle

    engine, key = place.engine, place.key("run", id)
    binding = bind(place, definition, id, args, kwargs, is_awaited=False)
    if unstored := binding.arguments.unstored:
        raise Invalid(
            f"{definition.name} cannot be started for a worker, which could not supply {min(unstored)!r}. "
            "Call .run here, or make it a function that builds that argument itself."
        )
    workflow = workflow_calls()
    parent = workflow.run.run.ref if workflow else None
    await nested.record_call(engine, key, binding)

    def create(transaction: Transaction) -> None:
        claims.create(transaction, key, binding, engine.store.id, parent)

    if workflow:
        name, identity = f"{definition.name}.start", [id, binding.arguments.fingerprint(workflow.run.rules)]
        await workflow.make(StoreCall(engine, workflow.run, name, identity, create, starts=RunRef(key.tenant, id)))
    else:
        await engine.open(create=True)
        await engine.transact(create, key)
    return Handle(place, id, definition.name)
