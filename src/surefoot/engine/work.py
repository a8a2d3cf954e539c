"""A call of a step or an effect: the body of each attempt, what its end says, and the effect's lookup."""

import asyncio
import contextvars
import inspect
from types import CoroutineType
from typing import Any

from msgspec import Raw

from surefoot.core import events, failures, moves
from surefoot.core.arguments import Arguments
from surefoot.core.errors import Invalid, NotApplied
from surefoot.core.events import ABSENT
from surefoot.core.failures import Failure
from surefoot.core.limits import seconds, storable_text
from surefoot.core.messages import Append, BodyEnded, Perform, Performed, StartBody, StopRun
from surefoot.core.moves import Policy
from surefoot.core.ownership import blocking
from surefoot.core.phases import INTERRUPTIONS, Stop
from surefoot.core.run import Call
from surefoot.engine.context import RunContext, Scope
from surefoot.engine.definition import Definition
from surefoot.engine.executors import Body, Threads, unstarted_coroutine
from surefoot.engine.flow import Promise, first
from surefoot.engine.invocation import Invocation
from surefoot.engine.system import log
from surefoot.engine.transaction import Draft, Transaction

Ending = events.Returned | events.Raised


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
                transaction.limiter.admit_attempt(draft, start, self.uses, is_exempt=False)
            return []

        return admit

    def body(self, start: StartBody, run: RunContext, threads: Threads) -> tuple[Body, bool]:
        definition = self.definition
        # A body that only a cancel can interrupt runs on the workflow's own thread, which is then abandoned with it.
        is_inline = self.may_inline and not definition.is_async and not self.policy.gives_up
        attempt = _Attempt(self, start, run, threads, is_inline)
        loop = self.loop if definition.is_async else None
        return Body(threads, attempt.call, self._context, attempt.scope, loop, attempt.end), is_inline

    # The lookup

    async def perform(self, task: Perform, run: RunContext, threads: Threads) -> Performed:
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
        return work.definition.fn(*args, **kwargs)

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
            event = self._raised(error)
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

    def _returned(self, value: Any) -> Ending:
        definition, ref = self._work.definition, self._start.attempt
        if type(value) is CoroutineType and unstarted_coroutine(value):
            message = (
                f"{definition.name} returned a coroutine without running it. It must be `async def`, with any wrapper."
            )
            return self._raised(NotApplied(message) if self._is_effect else Invalid(message), is_final=True)
        if self.scope.is_void and not self._is_effect:
            message = "Its result was set aside, because a call that it made to Surefoot did not complete."
            return self._raised(Invalid(message), is_final=True)
        try:
            stored, problem = definition.encode_result(value, self._run.max_value_bytes), ""
        except Exception as error:
            if not self._is_effect:  # the work was done, and doing it again would not help
                return self._raised(Invalid(f"Step {definition.name} returned, but: {error}"), is_final=True)
            stored, problem = definition.preview_result(value), storable_text(str(error), 1000)
        return events.Returned(ref.call, attempt=ref.number, value=Raw(stored), problem=problem)

    def _raised(self, error: BaseException, is_final: bool = False) -> Ending:
        """An error says that an effect was not applied only if it is the effect's own, and of a type declared so."""
        definition, ref = self._work.definition, self._start.attempt
        failure = definition.capture(error)
        if self.scope.is_void and not self._is_effect:
            return events.Raised(ref.call, attempt=ref.number, verdict="void", failure=failure)
        is_own = all(error is not each for each in self.scope.inner_errors)
        is_declined = is_own and isinstance(error, definition.declined)
        is_refusal = is_own and isinstance(error, definition.not_applied)
        advice = False if is_final or is_declined else _advice(definition, error)
        return events.Raised(
            ref.call,
            attempt=ref.number,
            verdict="failed" if not self._is_effect else "not_applied" if is_refusal else "unknown",
            failure=failure,
            final=advice is False,
            pause=None if isinstance(advice, bool) else advice,
            declined=is_declined,
        )


def _advice(definition: Definition, error: BaseException) -> bool | float:
    """What `retry_if` says: stop, go on as usual, or wait this many seconds first."""
    if definition.retry_if is None or not isinstance(error, Exception):
        return True
    try:
        answer = definition.retry_if(error)
        return bool(answer) if answer is None or isinstance(answer, bool) else seconds(answer, "Its pause", zero=True)
    except Exception:
        log.exception("The retry_if of %s failed, so the call is not tried again", definition.name)
        return False
