"""Starts a claimed run's function, waits for its calls to drain, and records how the run was left."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Raw

from surefoot.core import events, moves
from surefoot.core.arguments import Arguments
from surefoot.core.errors import Invalid
from surefoot.core.events import Event, Site
from surefoot.core.replay import Ticket
from surefoot.engine.context import Scope
from surefoot.engine.courier import courier_for
from surefoot.engine.flow import Promise, block, first, launch
from surefoot.engine.owner.body import Body, unstarted_coroutine
from surefoot.engine.owner.calls import Calls
from surefoot.engine.owner.execution import Execution
from surefoot.engine.owner.halts import Halt
from surefoot.engine.owner.work import Work

_UNWIND_SECONDS = 1.0


class Conductor:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._request = execution.request
        self._definition = execution.request.definition
        self._body: Body | None = None
        self._ending: Event | None = None
        self._unwound: Promise[None] = Promise()

    async def conduct(self) -> None:
        execution = self._execution
        execution.engine.supervisor.add(execution)
        try:
            self._start()
            await execution.stopping
            await self._close()
        except Exception as error:
            execution.fail(error)
        try:
            await self._unwind()
        finally:
            execution.engine.supervisor.remove(execution)
            execution.done.settle(None, execution.error)

    def _start(self) -> None:
        execution, request = self._execution, self._request
        if request.loop is not None:
            execution.engine.system.uses_loop(request.loop)
        if request.abandoned.done:
            execution.interrupt(None)
        elif execution.history.run.start.once:
            self._start_effect()
        else:
            self._start_workflow()

    def _arguments(self) -> tuple[Arguments, tuple[Any, ...], dict[str, Any]] | None:
        """Decoding runs the program's validators, so it happens where the program's code runs."""
        try:
            run = self._execution.history.run
            arguments = self._request.arguments(run)
            return arguments, *arguments.for_attempt(bytes(run.start.arguments))
        except Invalid as error:
            self._execution.block(f"its stored arguments cannot be read: {error}")
            return None

    # A run of one effect

    def _start_effect(self) -> None:
        execution = self._execution
        start = execution.history.run.start
        ticket = execution.flows[1] = Ticket(1, Site("effect", start.workflow, start.fingerprint, 1), 0)
        execution.matched.settle()
        if self._definition.is_async:
            launch(self._perform_effect(ticket))
        else:
            execution.engine.system.spawn(lambda: block(self._perform_effect(ticket), execution.engine.system))

    async def _perform_effect(self, ticket: Ticket) -> None:
        execution = self._execution
        try:
            execution.review()
            if arguments := self._arguments():
                work = Work(self._definition, arguments[0])
                work.context = self._request.context
                work.place(self._request.loop, may_inline=True)
                await work.perform(execution, ticket)
        except Exception as error:
            execution.fail(error)
        finally:
            execution.end_flow(1)

    # A workflow

    def _start_workflow(self) -> None:
        execution, request = self._execution, self._request
        scope = Scope(execution.key.tenant, None, execution)
        calls = scope.calls = execution.calls = Calls(execution, scope, owns_thread=request.loop is None)
        if not calls.replay.unmatched:
            execution.matched.settle()
        execution.review()
        if execution.halted:
            return
        if request.loop is not None:
            calls.handover.timer.start(courier_for(request.loop))
        enter: Callable[[], Any] = functools.partial(self._enter, scope)
        self._body = Body(execution.engine, enter, request.context, scope, request.loop, self._on_end)
        self._body.start()

    def _enter(self, scope: Scope) -> Any:
        scope.thread = threading.get_ident()
        arguments = self._arguments()
        if arguments is None:
            raise Invalid("unreadable arguments")  # the run is blocked, so this goes nowhere
        return self._definition.fn(*arguments[1], **arguments[2])

    def _on_end(self, value: Any, error: BaseException | None) -> None:
        execution, calls = self._execution, self._execution.calls
        assert calls is not None
        if error is not None and not execution.halted and execution.is_interruption(error):
            execution.interrupt(error)
        if not execution.halted:
            self._ending = self._finished(calls, value, error)
        if self._request.loop is None or execution.halted:
            self._returned(calls)
        else:  # tasks that it has just created make their calls first
            courier_for(self._request.loop).post(lambda: self._returned(calls))

    def _returned(self, calls: Calls) -> None:
        execution = self._execution
        calls.check_complete(self._ending)
        execution.returned = True
        self._unwound.settle()
        execution.drop_steps()
        execution.stopping.settle()

    def _finished(self, calls: Calls, value: Any, error: BaseException | None) -> Event:
        name = self._definition.name
        try:
            if error is None and unstarted_coroutine(value):
                raise Invalid("it is a coroutine. Declare the workflow `async def`")
            if error is None:
                stored = self._definition.encode_result(value, self._execution.max_value_bytes)
                return events.Finished(value=Raw(stored))
        except Exception as problem:
            error = Invalid(f"Workflow {name} returned an unusable result: {problem}")
        assert error is not None
        handed = calls.handover.causes
        causes = {handed[id(each)][1] for each in _chain(error, set()) if id(each) in handed}
        return events.Finished(failure=self._definition.capture(error), causes=sorted(causes))

    # Closing

    async def _close(self) -> None:
        execution = self._execution
        while True:
            changed = execution.changed()
            if not execution.flows and not execution.live:
                if execution.halted or self._ending is None:
                    break
                if await execution.journal.write(self._ending):
                    return
                if not execution.halted:
                    execution.park()
                break
            await changed
        with execution.mutex:
            run, why = execution.history.run, execution.halted
            if why is None or not moves.holds(run, execution.fence) or execution.journal.broken:
                return
            is_parked = why in (Halt.PARKED, Halt.CANCELLED) and not execution.interrupted.done
            closing = [*filter(None, [execution.blocked]), *([events.Parked()] if is_parked else [])]
        await execution.journal.write(*closing, events.Released(why=why.value))

    async def _unwind(self) -> None:
        """Only now is the workflow's code unwound: it may close what the calls in flight were using."""
        execution, body = self._execution, self._body
        if execution.calls is not None:
            execution.calls.handover.unwind()
        if body is None or self._unwound.done or execution.has_lost_thread or body.has_lost_its_loop:
            return
        if self._request.loop is not None:
            body.abandon("")
        await first(self._unwound, timeout=_UNWIND_SECONDS, clock=execution.engine.system)
        body.abandon(f"workflow {self._definition.name} in run {execution.key.name!r}")


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """An exception with all that led to it."""
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for earlier in (error.__cause__, error.__context__, *getattr(error, "exceptions", ())):
            yield from _chain(earlier, seen)
