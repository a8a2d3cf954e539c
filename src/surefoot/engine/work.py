"""A call of a step or an effect: the body of each attempt, what its end says, and the effect's lookup."""

import asyncio
import contextlib
import contextvars
import inspect
from typing import Any

from msgspec import Raw

from surefoot.core import events, failures, moves
from surefoot.core.arguments import Arguments
from surefoot.core.chain import Key
from surefoot.core.errors import NotApplied
from surefoot.core.events import ABSENT
from surefoot.core.failures import Failure
from surefoot.core.limits import storable_text
from surefoot.core.messages import Append, BodyEnded, Perform, Performed, StartBody, StopRun
from surefoot.core.moves import Policy
from surefoot.core.ownership import blocking
from surefoot.core.parameters import Spread
from surefoot.core.phases import INTERRUPTIONS, Stop
from surefoot.core.run import Call
from surefoot.engine import endings
from surefoot.engine.context import RunContext, Scope
from surefoot.engine.definition import Definition
from surefoot.engine.endings import Ending
from surefoot.engine.executors import Body, Function, Threads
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
        self.context = contextvars.copy_context()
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
        if policy.heal and policy.dedupe_window is None and policy.settle is None:
            message = f"heal=True does nothing for {self.name}: give it a dedupe_window or a lookup."
            definition.values.warn_once((self.name, "heal"), message)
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
        return self.definition.values.decode_result(value, self.definition.returns)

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
        if self.is_isolated:
            lease, self._lease = self._lease, None
            assert lease is not None
            return _IsolatedAttempt(self, start, run, threads, lease), False
        if self.definition.is_async:
            return _Attempt(self, start, run, threads, self.loop, False), False
        # A body that only a cancel can interrupt runs on the workflow's own thread, which is then abandoned with it.
        is_inline = self.may_inline and not self.policy.gives_up
        return _Attempt(self, start, run, threads, None, is_inline), is_inline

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
        if not self.policy.settle:  # only the order counts then, which a clock that was set back would hide
            asked_at = max(asked_at, run.run.latest)
        assert call is not None and call.intent is not None
        attempt = len(call.attempts)
        scope = Scope(run.key.tenant, run, None, call.site, None, call.intent.key, attempt)
        event: events.Event = events.Asked(call.number, at=asked_at)
        try:
            value = await self._look_up(scope, bytes(run.run.arguments_of(call)), run, threads)
            if value is not None:
                is_none = value is self.definition.found_none or self.definition.returns is type(None)
                result = None if is_none else value  # any answer means "applied"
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

        body = Function(threads, self.context, scope, loop, call, on_end)
        body.start()
        await first(answered, timeout=self.policy.timeout or self.policy.deadline or 60, clock=threads.system)
        body.abandon(run.key, f"the lookup of {self.name}")
        if not answered.done:
            raise TimeoutError("The lookup did not answer in time.")
        return answered.result()

    def follow(self, reason: Stop, gives_up: bool) -> None:
        if reason in INTERRUPTIONS and self._answered is not None:
            self._answered.settle(None, TimeoutError("The run stopped before the lookup answered."))


class _Attempt(Body):
    """Its end is judged where the body ran, since encoding a result and judging an error call the program's code."""

    _is_sent = False

    def __init__(
        self,
        work: Work,
        start: StartBody,
        run: RunContext,
        threads: Threads,
        loop: asyncio.AbstractEventLoop | None,
        is_inline: bool,
    ) -> None:
        ref = start.attempt
        scope = Scope(run.key.tenant, run, None, start.ticket.site, ref, start.key, ref.number)
        Body.__init__(self, threads, work.context, scope, loop)
        self._work = work
        self._start = start
        self._run = run
        self._is_inline = is_inline

    def _call(self) -> Any:
        args, kwargs = self._send()
        return self._work.definition.fn(*args, **kwargs)

    def _send(self) -> Spread:
        work = self._work
        if work.kind == "step":
            arguments = work.arguments.for_attempt(None)
        else:
            arguments = work.arguments.for_attempt(bytes(self._start.arguments))
            self._threads.system.point("before effect " + work.name)
        self._is_sent = True
        return arguments

    def _ended(self, value: Any, error: BaseException | None) -> None:
        work, scope, run, stop = self._work, self.scope, self._run, None
        if work.kind == "effect" and self._is_sent:
            self._threads.system.point("after effect " + work.name)
        if error is not None and not scope.is_abandoned and (stop := run.interruption(error)):
            scope.void()
        if work.definition.checks_for_changes and not (scope.is_over or run.start.once):
            work.definition.warn_if_changed(work.arguments)
        scope.end()
        if error is None:
            event = value if work.is_isolated else endings.returned(work.definition, scope, value, run.max_value_bytes)
        elif self._is_sent:
            event = endings.raised(work.definition, scope, error)
        else:
            event, stop = self._unsent(error), stop or self._why_unsent(error)
        run.post(BodyEnded(self._start.attempt, event, stop), self._is_inline)

    def _unsent(self, error: BaseException) -> Ending:
        ref = self._start.attempt
        return events.Raised(ref.call, attempt=ref.number, verdict="void", failure=failures.capture(error))

    def _why_unsent(self, error: BaseException) -> StopRun | None:
        if isinstance(error, asyncio.CancelledError):
            return None
        return blocking(f"{self._work.name} (call {self._start.attempt.call}) was not started: {error}")


class _IsolatedAttempt(_Attempt):
    """Its thread only waits for the subprocess, which sends the ending ready-made."""

    def __init__(self, work: Work, start: StartBody, run: RunContext, threads: Threads, lease: Lease) -> None:
        super().__init__(work, start, run, threads, None, is_inline=False)
        self._lease = lease

    def _call(self) -> Ending:
        try:
            return self._lease.call(self._send(), self.scope, self._run)
        except NotStarted:
            self._is_sent = False
            raise

    def _leave_thread(self, key: Key, name: str) -> None:
        self._lease.kill()
