"""Runs a workflow's function, on a thread or in a task, and passes its calls to the machine and the answers back."""

import asyncio
import threading
from collections.abc import Iterator
from contextvars import Context
from typing import Any, NoReturn

from msgspec import Raw

from surefoot.core import codec
from surefoot.core import messages as m
from surefoot.core.errors import Error, Invalid
from surefoot.core.messages import Caller, Deliver, Refuse, StopRun, Ticket
from surefoot.core.ownership import blocking
from surefoot.core.phases import Stop
from surefoot.core.run import Call, Outcome
from surefoot.engine.asyncio_host import AsyncioHost, current_job
from surefoot.engine.context import RunContext, Scope
from surefoot.engine.continuing import requested_start
from surefoot.engine.executors import Body, Function, Threads, unstarted_coroutine
from surefoot.engine.flow import Either, Promise, drive, first
from surefoot.engine.invocation import Invocation, Note
from surefoot.engine.loop_queue import queue_for
from surefoot.engine.thread_host import ThreadHost
from surefoot.engine.work import Work

_MOST_REFUSALS = 1000


class Unwind(BaseException):
    """Unwinds a `def` workflow whose run has stopped. Catching it changes nothing: every further call is refused."""


class Workflow:
    def __init__(self, run: RunContext, threads: Threads) -> None:
        self.run = run
        self.system = threads.system
        self.thread = 0
        self.host: AsyncioHost | None = None
        self.memo: dict[object, Any] = {}  # for its calls' own use
        self._threads = threads
        self._definition = run.request.definition
        self._loop = run.request.loop
        self._body: Body | None = None
        self._causes: dict[int, tuple[BaseException, Ticket]] = {}  # exceptions handed to the code, by identity
        self._refusals = 0
        self._is_unwinding = False

    # Starting and ending

    def start(self) -> None:
        run = self.run
        scope = Scope(run.key.tenant, run, self)
        self._body = Function(self._threads, run.request.context, scope, self._loop, self._enter, self._on_end)
        if self._loop is None:
            try:
                self._body.start()
            except (RuntimeError, MemoryError) as error:
                run.post(out_of_threads(run, error))
                run.post(m.WorkflowEnded())
        else:
            self.system.uses_loop(self._loop)
            queue_for(self._loop).post(self._start_task)

    def _start_task(self) -> None:
        assert self._loop is not None and self._body is not None
        if not self._is_unwinding:
            self._use(AsyncioHost(self._loop, self.run, self.system, takes_timers=True))
        self._body.start()

    def _use(self, host: AsyncioHost) -> None:
        if self.host is not None:
            self.host.close()
        self.host = host
        self.run.post(m.LoopUsed(host.has_timers))

    def _enter(self) -> Any:
        """Decoding the arguments runs the program's validators, so it happens where the program's code runs."""
        run, self.thread = self.run, threading.get_ident()
        try:
            arguments = run.request.arguments(run.run)
            if run.start.once:  # a built-in workflow of one call
                work = Work(self._definition, arguments, run, is_whole_run=True)
                return self.awaited(work) if self._loop else self.blocking(work)
            args, kwargs = arguments.for_attempt(bytes(run.start.arguments))
        except Invalid as error:
            run.post(blocking(f"its stored arguments cannot be read: {error}"))
            raise
        return self._definition.fn(*args, **kwargs)

    def _on_end(self, value: Any, error: BaseException | None) -> None:
        run, ended = self.run, m.WorkflowEnded()
        if start := requested_start(error):
            ended = m.WorkflowEnded(next_start=start)
        elif run.stop is None and error is not None and (stop := self._interruption(error)):
            run.post(stop)
        elif run.stop is None:
            ended = self._ended(value, error)
        self._causes.clear()
        if self._loop is None:
            run.post(ended, True)
        elif ended.next_start is not None:  # as below, but it is not idle meanwhile, so no task is given a signal
            self._loop.call_soon(Context().run, run.post, ended)
        else:  # tasks that it has just created make their calls first
            self._loop.call_soon(run.post, ended, context=Context())

    def _interruption(self, error: BaseException) -> StopRun | None:
        if isinstance(error, Unwind) or (self.run.start.once and isinstance(error, asyncio.CancelledError)):
            return StopRun(Stop.INTERRUPTED)
        return self.run.interruption(error)

    def _ended(self, value: Any, error: BaseException | None) -> m.WorkflowEnded:
        try:
            if error is None and unstarted_coroutine(value):
                raise Invalid("it is a coroutine. Declare the workflow `async def`")
            if error is None:
                return m.WorkflowEnded(Raw(self._definition.encode_result(value, self.run.max_value_bytes)))
        except Exception as problem:
            error = Invalid(f"Workflow {self._definition.name} returned an unusable result: {problem}")
        causes = [self._causes[id(each)][1] for each in _chain(error, set()) if id(each) in self._causes]
        return m.WorkflowEnded(failure=self._definition.capture(error), causes=causes)

    def _unwind(self) -> None:
        self._is_unwinding = True
        if self.host is not None:
            self.host.close()
        if self._body is not None and self._loop is not None:
            self._body.abandon(self.run.key, "")

    def abandon(self) -> None:
        """Its thread did not unwind in time."""
        if self._body is not None and not self.run.start.once:
            self._body.abandon(self.run.key, f"workflow {self._definition.name}")

    # Calls

    def make(self, invocation: Invocation) -> Either[Any]:
        """The call, for a flow to await."""
        return Either(lambda: self.blocking(invocation), lambda: self.awaited(invocation))

    def blocking(self, invocation: Invocation) -> Any:
        is_own = self.thread == threading.get_ident()
        invocation.place(None, self._loop is None or not is_own)
        waiter = ThreadHost()
        caller, job = (Caller.OWN_THREAD, None) if is_own else (Caller.OTHER_THREAD, current_job())
        self.run.post(Ticket(invocation, caller, waiter, job), True)
        answer = waiter.wait(self.system)
        if type(answer) is not Deliver:
            self._refuse()
        if self.host is not None:
            self.host.advance(answer.time)
        return self._result(invocation, answer.ticket, answer.outcome, answer.call)

    async def awaited(self, invocation: Invocation) -> Any:
        run, loop = self.run, asyncio.get_running_loop()
        invocation.place(loop, False)
        if self.thread != threading.get_ident():
            return await self._awaited_elsewhere(invocation)
        if self._is_unwinding:
            self._refusals += 1
            await (asyncio.Event().wait() if self._refusals > _MOST_REFUSALS else asyncio.sleep(0))
            raise asyncio.CancelledError
        if self.host is None or self.host.loop is not loop:  # a `def` workflow has started a loop of its own
            self._use(AsyncioHost(loop, run, self.system, takes_timers=False))
        future = loop.create_future()
        ticket = Ticket(invocation, Caller.TASK, future)
        run.post(ticket)
        try:
            outcome, call = await future
        except asyncio.CancelledError as error:
            self._causes[id(error)] = (error, ticket)
            is_stopping = run.request.is_shutting_down() or run.start.once
            run.post(StopRun(Stop.INTERRUPTED) if is_stopping and not self._is_unwinding else m.AwaitCancelled(ticket))
            raise
        try:
            return self._result(invocation, ticket, outcome, call)
        except Unwind:
            raise asyncio.CancelledError from None

    async def _awaited_elsewhere(self, invocation: Invocation) -> Any:
        """On an event loop in a thread that the workflow started."""
        answered: Promise[Deliver | Refuse] = Promise()
        self.run.post(Ticket(invocation, Caller.OTHER_THREAD, answered, current_job()))
        await drive(first(answered))
        if type(answer := answered.result()) is not Deliver:
            raise asyncio.CancelledError
        return self._result(invocation, answer.ticket, answer.outcome, answer.call)

    def note(self, name: str, label: str, fresh: object, unnoted: object = None) -> Any:
        """A recorded value. `unnoted` is the answer if the history passed this point without one."""
        waiter = ThreadHost()
        self.run.post(Ticket(Note(name, label, fresh, unnoted), Caller.OWN_THREAD, waiter))
        answer = waiter.wait(self.system)
        if type(answer) is not Deliver:
            self._refuse()
        return codec.decode(answer.outcome.value)

    def carry_out(self, command: m.Command) -> None:
        """Those of the machine's commands that are addressed to the workflow."""
        if type(command) is Deliver or type(command) is Refuse:
            self.answer(command)
        elif type(command) is m.Unwind:
            self._unwind()
        elif self.host is not None:
            self.host.carry_out(command)

    def answer(self, answer: Deliver | Refuse) -> None:
        waiter = answer.ticket.waiter
        if type(waiter) is ThreadHost:
            waiter.put(answer)
        elif type(waiter) is Promise:
            waiter.settle(answer)
        elif self.host is not None and waiter.get_loop() is self.host.loop:
            self.host.deliver(waiter, answer)

    def _result(self, invocation: Invocation, ticket: Ticket, outcome: Outcome, call: Call | None) -> Any:
        assert call is not None
        if outcome.failure is not None:
            error = invocation.revive(outcome.failure, call)
            self._causes[id(error)] = (error, ticket)  # should it end the run, a retry goes on from this call
            raise error
        try:
            return invocation.decode(outcome.value, call)
        except Invalid as error:
            subject = f"{call.site.kind} {call.site.name} (call {call.number})"
            self.run.post(blocking(f"the stored result of {subject} cannot be read: {error}", call.number))
            raise Unwind from None

    def _refuse(self) -> NoReturn:
        self._refusals += 1
        if self._refusals > _MOST_REFUSALS and self._loop is None:
            threading.Event().wait()  # it swallows every refusal: better a parked thread than a spinning one
        raise Unwind


def out_of_threads(run: RunContext, cause: object) -> StopRun:
    message = f"Run {run.key.name!r} needs a thread and was not continued: {cause}. It can be resumed."
    return StopRun(Stop.DRAINED, Error(message))


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """An exception with all that led to it."""
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for earlier in (error.__cause__, error.__context__, *getattr(error, "exceptions", ())):
            yield from _chain(earlier, seen)
