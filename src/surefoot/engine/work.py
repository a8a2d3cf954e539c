"""A call of a step or an effect: the body of each attempt, what its end says, and the effect's lookup."""

import asyncio
import contextlib
import contextvars
import inspect
from typing import Any

from msgspec import Raw

from surefoot.core import events, failures, moves
from surefoot.core.arguments import Arguments
from surefoot.core.errors import NotApplied
from surefoot.core.events import ABSENT
from surefoot.core.failures import Failure
from surefoot.core.limits import storable_text
from surefoot.core.messages import Append, BodyEnded, Perform, Performed, StartBody, StopRun
from surefoot.core.moves import Policy
from surefoot.core.ownership import blocking
from surefoot.core.phases import INTERRUPTIONS, Stop
from surefoot.core.run import Call
from surefoot.engine import endings
from surefoot.engine.context import RunContext, Scope
from surefoot.engine.definition import Definition
from surefoot.engine.endings import Ending
from surefoot.engine.executors import Body, Threads
from surefoot.engine.flow import Promise, first
from surefoot.engine.invocation import Invocation
from surefoot.engine.isolation import Lease, NotStarted
from surefoot.engine.transaction import Draft, Transaction


class Work(Invocation):
    policy: Policy
    performs_inline = False  # the caller's thread may be stuck in the attempt that the lookup asks about

    def __init__(
        self, definition: Definition, arguments: Arguments, run: RunContext, is_whole_run: bool = False
    ) -> None:
        self.definition = definition
        self.arguments = arguments
        self.name = definition.name
        self.policy = policy = definition.policy
        self._context = contextvars.copy_context()
        self._is_whole_run = is_whole_run
        self.is_isolated = definition.is_isolated
        if definition.limits is not None:
            self.uses = definition.limits.uses(arguments.named)
        if is_whole_run:
            self.fingerprint = run.start.fingerprint
        else:
            self.fingerprint, self.preview = arguments.fingerprint(run.rules), arguments.preview
        if run.start.max_repeats:
            self.repeats_as = definition.repeats_as(arguments)
        if definition.kind == "step":
            self.kind, self.by_name = "step", policy.by_name
            return
        self.kind = "effect"
        self.intent = events.Intent(
            0,
            attempt=0,
            key="",
            arguments=ABSENT if is_whole_run else Raw(arguments.stored),
            deadline=policy.deadline,
            window=policy.dedupe_window,
            has_lookup=policy.settle is not None,
            heals=policy.heal,
            has_undo=definition.undo is not None,
            expects=definition.result_kinds,
            schema=definition.result_schema,
        )

    def decode(self, value: Raw, call: Call) -> Any:
        return self.definition.decode_result(value)

    def revive(self, failure: Failure, call: Call) -> Exception:
        return self.definition.revive_failure(failure)

    def admission(self, start: events.Intent | events.Began) -> Any:
        def admit(transaction: Transaction, draft: Draft) -> list[events.Event]:
            run, is_step = draft.run, self.kind == "step"
            if not run.blocked and (moves.may_start(run) if is_step else moves.permits(run, run.fence, start)):
                transaction.limiter.admit_attempt(draft, start, self.uses, is_exempt=bool(run.start.undoes))
            return []

        return admit

    def body(self, start: StartBody, run: RunContext, threads: Threads) -> tuple[Body, bool]:
        definition = self.definition
        if self.is_isolated:
            lease, self._lease = self._lease, None
            assert lease is not None
            isolated = _IsolatedAttempt(self, start, run, threads, lease)
            return Body(threads, isolated.call, self._context, isolated.scope, None, isolated.end, lease.kill), False
        # A body that only a cancel can interrupt runs on the workflow's own thread, which is then abandoned with it.
        is_inline = self.may_inline and not definition.is_async and not self.policy.gives_up
        attempt = _Attempt(self, start, run, threads, is_inline)
        loop = self.loop if definition.is_async else None
        return Body(threads, attempt.call, self._context, attempt.scope, loop, attempt.end), is_inline

    # A subprocess

    _lease: Lease | None = None

    async def _prepare(self, task: Perform, threads: Threads) -> Performed:
        """Starting one takes none of the attempt's time, and if that fails no intent has been written.

        A call that may queue for a limit takes its process only when its turn has come.
        """
        lease = self._lease = self._lease or Lease(self.definition)
        if not (lease.is_proven if self.uses else lease.take_warm()):
            ready = self._answered = Promise()

            def start() -> None:
                try:
                    (lease.prove if self.uses else lease.start)()
                except Exception as error:
                    ready.settle(blocking(str(error)))
                else:
                    ready.settle(None)

            threads.system.spawn_soon(start)
            with contextlib.suppress(TimeoutError):  # the run is stopping, and will start nothing
                return Performed(task.ticket, stop=await ready)
        return Performed(task.ticket)

    # The lookup

    async def perform(self, task: Perform, run: RunContext, threads: Threads) -> Performed:
        if task.prepares:
            return await self._prepare(task, threads)
        call, asked_at = task.call, threads.system.now()
        assert call is not None and call.intent is not None
        attempt = len(call.attempts)
        scope = Scope(run.key.tenant, run, None, call.site, None, call.intent.key, attempt)
        event: events.Event = events.Asked(call.number, at=asked_at)
        try:
            value = await self._look_up(scope, bytes(run.run.arguments_of(call)), run, threads)
            if value is not None:
                result = None if self.definition.returns is type(None) else value  # any answer means "applied"
                stored = Raw(self.definition.encode_result(result, run.max_value_bytes))
                event = events.Settled(call.number, attempt=attempt, outcome="applied", value=stored)
        except NotApplied:
            event = events.Asked(call.number, at=asked_at, not_applied=True)
        except Exception as error:
            event = events.Asked(call.number, at=asked_at, error=storable_text(str(failures.capture(error)), 1000))
        return Performed(task.ticket, Append((event,)))

    _answered: Promise[Any] | None = None

    async def _look_up(self, scope: Scope, recorded: bytes, run: RunContext, threads: Threads) -> Any:
        lookup = self.definition.lookup
        assert lookup is not None
        is_async = inspect.iscoroutinefunction(lookup)
        loop = self.loop if is_async and self.definition.is_async else None
        answered = self._answered = Promise()

        def call() -> Any:
            args, kwargs = self.arguments.for_attempt(recorded)
            answer = lookup(*args, **kwargs)
            return asyncio.run(answer) if is_async and loop is None else answer

        def on_end(value: Any, error: BaseException | None) -> None:
            is_ordinary = error is None or isinstance(error, Exception)
            answered.settle(value, error if is_ordinary else RuntimeError(repr(error)))

        body = Body(threads, call, self._context, scope, loop, on_end)
        body.start()
        await first(answered, timeout=self.policy.timeout or self.policy.deadline or 60, clock=threads.system)
        body.abandon(run.key, f"the lookup of {self.name}")
        if not answered.done:
            raise TimeoutError("The lookup did not answer in time.")
        return answered.result()

    def follow(self, reason: Stop, gives_up: bool) -> None:
        if reason in INTERRUPTIONS and self._answered is not None:
            self._answered.settle(None, TimeoutError("The run stopped before the lookup answered."))


class _Attempt:
    """Runs where the body does, since encoding a result and judging an error call the program's code."""

    __slots__ = ("_is_effect", "_is_inline", "_is_sent", "_run", "_start", "_system", "_work", "scope")

    def __init__(self, work: Work, start: StartBody, run: RunContext, threads: Threads, is_inline: bool) -> None:
        self._work = work
        self._start = start
        self._run = run
        self._system = threads.system
        self._is_effect = work.kind == "effect"
        self._is_inline = is_inline
        self._is_sent = False
        ref = start.attempt
        self.scope = Scope(run.key.tenant, run, None, start.ticket.site, ref, start.key, ref.number)

    def call(self) -> Any:
        work, start = self._work, self._start
        args, kwargs = work.arguments.for_attempt(bytes(start.arguments) if self._is_effect else None)
        if self._is_effect:
            self._system.point("before effect " + work.name)
        self._is_sent = True
        return self._invoke(args, kwargs)

    def end(self, value: Any, error: BaseException | None) -> None:
        work, scope, stop = self._work, self.scope, None
        if self._is_effect and self._is_sent:
            self._system.point("after effect " + work.name)
        if error is not None and not scope.is_abandoned and (stop := self._run.interruption(error)):
            scope.void()
        if not (scope.is_over or self._run.start.once):
            work.definition.warn_if_changed(work.arguments)
        scope.end()
        if error is None:
            event = self._returned(value)
        elif self._is_sent:
            event = endings.raised(work.definition, scope, error)
        else:
            event, stop = self._unsent(error), stop or self._why_unsent(error)
        self._run.post(BodyEnded(self._start.attempt, event, stop), self._is_inline)

    def _unsent(self, error: BaseException) -> Ending:
        ref = self._start.attempt
        return events.Raised(ref.call, attempt=ref.number, verdict="void", failure=failures.capture(error))

    def _why_unsent(self, error: BaseException) -> StopRun | None:
        if isinstance(error, asyncio.CancelledError):
            return None
        return blocking(f"{self._work.name} (call {self._start.attempt.call}) was not started: {error}")

    def _invoke(self, args: Any, kwargs: Any) -> Any:
        return self._work.definition.fn(*args, **kwargs)

    def _returned(self, value: Any) -> Ending:
        return endings.returned(self._work.definition, self.scope, value, self._run.max_value_bytes)


class _IsolatedAttempt(_Attempt):
    """Its thread only waits for the subprocess, which sends the ending ready-made."""

    def __init__(self, work: Work, start: StartBody, run: RunContext, threads: Threads, lease: Lease) -> None:
        super().__init__(work, start, run, threads, is_inline=False)
        self._lease = lease

    def _invoke(self, args: Any, kwargs: Any) -> Ending:
        try:
            return self._lease.call((args, kwargs), self.scope, self._run)
        except NotStarted:
            self._is_sent = False
            raise

    def _returned(self, value: Ending) -> Ending:
        return value
