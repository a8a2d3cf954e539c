"""A caller waits for its run, on its thread or in its task, and may be interrupted or cancelled meanwhile."""

import asyncio
import contextvars
import functools
from collections.abc import Callable

from surefoot.api import nested
from surefoot.core import events, failures
from surefoot.core.chain import Key
from surefoot.core.errors import Error, NotApplied
from surefoot.engine import claims, ctrl_c
from surefoot.engine.context import SCOPE
from surefoot.engine.definition import Definition
from surefoot.engine.engine import Engine
from surefoot.engine.flow import Either, Promise, block, drive, first, launch
from surefoot.engine.history import History
from surefoot.engine.request import Binding, Request, Sentinel
from surefoot.engine.transaction import Transaction

_CTRL_C_PATIENCE = 5.0  # for an effect in flight to return


async def run_to_end(engine: Engine, key: Key, definition: Definition, binding: Binding | None) -> History:
    """Carry the run on until it has ended or is stuck."""
    request = functools.partial(_request, key, definition, binding)
    ended = await Either(lambda: _wait_blocking(engine, request()), lambda: _wait_awaited(engine, definition, request))
    if ended is None:
        raise Error(f"Run {key.name!r} was interrupted. Call it again to resume it.")
    return ended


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
    """Ctrl-C interrupts the run. Any other cancel interrupts a workflow, but not an effect, which may be in flight."""
    is_effect, task = definition.kind == "effect", asyncio.current_task()
    sentinel = None if is_effect or task is None else Sentinel(task)
    request = make(asyncio.get_running_loop(), sentinel)
    with ctrl_c.listening() as was_pressed:
        ended = launch(claims.advance(engine, request))
        try:
            await drive(first(ended))
        except asyncio.CancelledError:
            if was_pressed():
                request.interrupt()
                # `asyncio.run` is about to cancel every task, effects among them.
                await drive(first(ended, timeout=_CTRL_C_PATIENCE, clock=engine.system))
            elif is_effect:
                _leave_running(engine, request, ended)
            else:
                request.interrupt()
            raise
    return ended.result()


def _leave_running(engine: Engine, request: Request, ended: Promise[History | None]) -> None:
    """The await of a lone effect was cancelled."""
    scope = SCOPE.get()
    if scope is not None and scope.run is not None and not scope.run.is_over:
        launch(nested.keep_caller_open(scope, scope.run, engine, ended))
    if request.definition.limits:
        launch(_withdraw(engine, request.key, ended))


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
