"""What a call to a decorated function does, depending on where it is made. Each is a flow."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from surefoot.api import undoing
from surefoot.api.place import Place
from surefoot.core import events, failures, labels, permits, rewind, undo, verdicts
from surefoot.core.chain import Key
from surefoot.core.errors import Cancelled, Conflict, Error, Invalid, NoRun, NotApplied, NotFound, OutcomeUnknown
from surefoot.core.events import RunRef
from surefoot.core.messages import Append, Flag, KeepOpen, StopRun
from surefoot.core.phases import Stop
from surefoot.core.status import STUCK, Status, status_of
from surefoot.engine import children, claims, ctrl_c, isolation
from surefoot.engine.context import LONE_HOLDERS, SCOPE, Recorder, RunContext, Scope, workflow_calls
from surefoot.engine.definition import Definition
from surefoot.engine.engine import Engine
from surefoot.engine.flow import Either, Promise, block, drive, first, launch
from surefoot.engine.history import History, run_key
from surefoot.engine.request import Above, Binding, Request, Sentinel
from surefoot.engine.store_call import StoreCall
from surefoot.engine.system import log
from surefoot.engine.transaction import Transaction
from surefoot.engine.work import Work

if TYPE_CHECKING:  # a program that only runs its workflows needs no handle
    from surefoot.api.handle import Handle

_CTRL_C_PATIENCE = 5.0  # for an effect in flight to return

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def recorder(definition: Definition) -> Recorder | None:
    """The workflow that records a plain call of this step or effect, if the call is made in one."""
    if definition.kind == "step":
        return workflow_calls()
    scope = SCOPE.get()
    workflow = scope.workflow if scope is not None else None
    return workflow if workflow is not None and workflow.run.rules >= 2 else workflow_calls()


def work(run: RunContext, definition: Definition, args: Args, kwargs: Kwargs) -> Work:
    call = Work(definition, definition.arguments(args, kwargs, run.max_value_bytes), run)
    if call.is_isolated:
        isolation.check_arguments(definition, call.arguments)
    return call


def _binding(
    place: Place, definition: Definition, id: str, args: Args, kwargs: Kwargs, is_awaited: bool = True
) -> Binding:
    """A run that is started inside another inherits its labels and priority, and `using` adds to those."""
    settings, scope = place.engine.settings, SCOPE.get()
    if scope is not None and scope.run is not None and scope.run.is_remote:
        raise Invalid(f"{definition.name} cannot be started in an isolated body. Call it from the workflow.")
    arguments = definition.arguments(args, kwargs, settings.max_value_bytes)
    if definition.is_isolated:
        isolation.check_arguments(definition, arguments)
    # Observers are called outside the caller's context, so one that traces runs is asked for that here.
    tracers = (each._trace_for for each in settings.observers if hasattr(type(each), "_trace_for"))  # type: ignore[attr-defined]
    trace = next((tracer(definition.name, id) for tracer in tracers), None) or None
    uses = definition.limits.uses(arguments.named) if definition.limits and definition.kind == "workflow" else ()
    holders = _holders(scope, is_awaited)
    if scope is None or scope.run is None:
        return Binding(definition, arguments, trace, place.labels, place.priority or 0, holders, uses)
    outer = scope.run.run.start
    inherited = labels.check(dict(place.labels), outer.labels) if outer.labels else place.labels
    priority = outer.priority if place.priority is None else place.priority
    return Binding(definition, arguments, trace, inherited, priority, holders, uses, _above(scope, scope.run))


def _above(scope: Scope, context: RunContext) -> Above:
    """What a run that is started here inherits: the budgets that cover it, and the rewinds that left receipts."""
    run = context.run
    budgets = (*run.start.budgets, run.ref) if run.start.budget else run.start.budgets
    rewound = (*run.start.rewound, run.ref) if rewind.has_unclaimed_effects(run) else run.start.rewound
    is_nested = workflow_calls() is None and not (context.is_over or scope.is_over)
    return Above(context.store_id, budgets, rewound, run.ref if is_nested else None)


async def _note_nested_run(engine: Engine, key: Key, binding: Binding) -> None:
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


def _holders(scope: Scope | None, is_awaited: bool = True) -> list[str]:
    """Who may lend a seat to what is started here."""
    holders = []
    if scope is not None and scope.run is not None and not scope.run.is_remote:
        holders = permits.lineage(scope.run.run, scope.attempt.call if scope.attempt else None, is_awaited)
    return holders + [each for each in LONE_HOLDERS.get() if is_awaited and each not in holders]


async def unrecorded(place: Place, definition: Definition, args: Args, kwargs: Kwargs) -> Any:
    """A plain call that no run records."""
    name, scope = definition.name, SCOPE.get()
    if definition.make_id is not None:
        return await run(place, definition, definition.id_for(args, kwargs), args, kwargs)
    if definition.kind == "effect":
        raise _refusal(place, name, scope)
    if definition.kind == "workflow" and workflow_calls() is None:
        raise NoRun(f"The workflow {name} needs an id. Call {name}.run(id, ...) or {name}.start(id, ...).")
    if definition.limits is not None and definition.kind == "workflow":
        raise Invalid(f"The workflow {name} has a limit, which counts runs. Give it a run: call {name}.run(id, ...).")
    if definition.limits is None:
        return await _call(place, definition, args, kwargs)
    from surefoot.engine.lone_permit import LonePermit  # many programs have no limit

    uses = definition.limits.uses(definition.parameters.bind(args, kwargs))
    permit = LonePermit(place.engine, place.tenant, uses, _holders(scope))
    token = LONE_HOLDERS.set((*LONE_HOLDERS.get(), permit.holder))
    try:
        await permit.acquire(lambda: scope is not None and scope.is_abandoned)
        return await _call(place, definition, args, kwargs)
    finally:
        LONE_HOLDERS.reset(token)
        await permit.release()


async def _call(place: Place, definition: Definition, args: Args, kwargs: Kwargs) -> Any:
    scope = SCOPE.get()
    if scope is None or (scope.workflow is not None and definition.kind == "step"):
        scope = Scope(place.tenant, scope.run if scope else None)  # a step's body is never workflow code
    call = functools.partial(definition.fn, *args, **kwargs)
    token = SCOPE.set(scope)
    try:
        return await Either(call, call if definition.is_async else lambda: asyncio.to_thread(call))
    finally:
        SCOPE.reset(token)


def _refusal(place: Place, name: str, scope: Scope | None) -> NoRun:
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
    engine, key = place.engine, place.key("run", id)
    binding = _binding(place, definition, id, args, kwargs)
    scope = SCOPE.get()
    if scope is not None and scope.run is not None:
        await _note_nested_run(engine, key, binding)
        _refuse_if_stopped(scope, scope.run, key)
    if workflow := workflow_calls():
        return await _run_child(place, workflow, key, binding)
    try:
        ended = await _wait(engine, key, definition, binding)
    except Conflict:
        # A body may hold the seat that the undo needs, so it does not wait for one that it did not cause.
        if (scope is None or scope.attempt is None) and await _has_own_undo(engine, key, binding):
            await _finish_undo(place, key, definition)
        raise
    if (caller := binding.above.caller) and undo.is_new_user(ended.run, caller):
        ended = await engine.transact(functools.partial(children.share, child=ended, user=caller), key)
    end = ended.run.end
    if end is not None and end.failure is None:
        return verdicts.result_of(ended.run, definition.returns, (), definition.values)
    if ended.run.undo is not None and ended.run.start.undo:
        await _finish_undo(place, key, definition)
    await _stop_caller(scope, engine, ended)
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
        ended = await _wait(place.engine, linked, undoing.workflow_for(place.app, definition), None)
        if ended.exists and status_of(ended.run) in STUCK:
            await _stop_caller(SCOPE.get(), place.engine, ended)
            raise verdicts.why_no_result(ended.run, place.store_option)


async def _wait(engine: Engine, key: Key, definition: Definition, binding: Binding | None) -> History:
    request = functools.partial(_request, key, definition, binding)
    ended = await Either(lambda: _wait_blocking(engine, request()), lambda: _wait_awaited(engine, definition, request))
    if ended is None:
        raise Error(f"Run {key.name!r} was interrupted. Call it again to resume it.")
    return ended


def _write(run: RunContext, job: object) -> Promise[bool]:
    written: Promise[bool] = Promise()
    run.post(Append(job=job, reply=written))
    return written


def _refuse_if_stopped(scope: Scope, run: RunContext, key: Key) -> None:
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


def _request(
    key: Key,
    definition: Definition,
    binding: Binding | None,
    loop: asyncio.AbstractEventLoop | None = None,
    sentinel: Sentinel | None = None,
) -> Request:
    scope, context = SCOPE.get(), contextvars.copy_context()
    # In a thread of a workflow's, this call is not recorded, so every replay makes it again.
    is_replayed = scope is not None and scope.workflow is not None and scope.workflow.run.has_calls_to_replay
    return Request(key, definition, binding, context, loop, has_caller=True, is_replayed=is_replayed, sentinel=sentinel)


def _wait_blocking(engine: Engine, request: Request) -> History | None:
    ended: Promise[History | None] | None = None
    try:
        ended = launch(claims.advance(engine, request))
        engine.system.wait(ended)
    except BaseException:
        request.interrupt()
        if ended is not None:
            block(first(ended, timeout=_CTRL_C_PATIENCE, clock=engine.system), engine.system)
        raise
    return ended.result()


async def _wait_awaited(engine: Engine, definition: Definition, make: Callable[..., Request]) -> History | None:
    is_effect, task = definition.kind == "effect", asyncio.current_task()
    sentinel = None if is_effect or task is None else Sentinel(task)
    request = make(asyncio.get_running_loop(), sentinel)
    with ctrl_c.listening() as was_pressed:
        ended = launch(claims.advance(engine, request))
        try:
            await drive(first(ended))
        except asyncio.CancelledError:
            is_ctrl_c, scope = was_pressed(), SCOPE.get()
            if is_ctrl_c or not is_effect:  # cancelling an await does not cancel an effect
                request.interrupt()
            elif scope is not None and scope.run is not None and not scope.run.is_over:
                launch(_keep_open_until_ended(scope, scope.run, engine, ended))
            if is_effect and definition.limits and not is_ctrl_c:
                launch(_withdraw(engine, request.key, ended))
            if is_ctrl_c:  # `asyncio.run` is about to cancel every task, effects among them
                await drive(first(ended, timeout=_CTRL_C_PATIENCE, clock=engine.system))
            raise
    return ended.result()


async def _withdraw(engine: Engine, key: Key, ended: Promise[History | None]) -> None:
    """Nobody awaits this lone effect any more. If a limit still holds it back, it fails, and may be called again."""

    def withdraw(transaction: Transaction) -> bool:
        draft = transaction.lock(key)
        call = draft.run.calls.get(1) if draft.history.exists else None
        if call is not None and call.outcome is None and not call.attempts:
            withdrawn = NotApplied("Its await was cancelled while it waited for a limit, so it was not sent.")
            draft.record(events.Failed(1, failure=failures.capture(withdrawn)))
        return call is not None

    while not (ended.done or await engine.transact(withdraw, key)):
        await first(ended, timeout=0.01, clock=engine.system)


async def _keep_open_until_ended(scope: Scope, run: RunContext, engine: Engine, ended: Promise[History | None]) -> None:
    """A body has stopped awaiting an effect. Its run still cannot finish before that has an outcome."""
    run.post(KeepOpen(1))
    try:
        if other := await ended:
            await _stop_caller(scope, engine, other)
    finally:
        run.post(KeepOpen(-1))


async def _stop_caller(scope: Scope | None, engine: Engine, other: History) -> None:
    """A stuck run that was called from a step's body holds up the step's own run, whatever the body makes of it."""
    status = status_of(other.run)
    if status not in STUCK or scope is None or (run := scope.run) is None or run.is_over:
        return
    scope.void()
    await _write(run, functools.partial(children.watch, child=other, is_local=engine.store.id == run.store_id))
    run.post(StopRun(Stop.PARKED if status is Status.UNKNOWN else Stop.BLOCKED))


async def start(place: Place, definition: Definition, id: str, args: Args, kwargs: Kwargs) -> "Handle[Any]":
    from surefoot.api.handle import Handle

    engine, key = place.engine, place.key("run", id)
    binding = _binding(place, definition, id, args, kwargs, is_awaited=False)
    if unstored := binding.arguments.unstored:
        raise Invalid(
            f"{definition.name} cannot be started for a worker, which could not supply {min(unstored)!r}. "
            "Call .run here, or make it a function that builds that argument itself."
        )
    workflow = workflow_calls()
    parent = workflow.run.run.ref if workflow else None
    await _note_nested_run(engine, key, binding)

    def create(transaction: Transaction) -> None:
        claims.create(transaction, key, binding, engine.store.id, parent)

    if workflow:
        name, identity = f"{definition.name}.start", [id, binding.arguments.fingerprint(workflow.run.rules)]
        await workflow.make(StoreCall(engine, workflow.run, name, identity, create, starts=RunRef(key.tenant, id)))
    else:
        await engine.open(create=True)
        await engine.transact(create, key)
    return Handle(place, id, definition.name)
