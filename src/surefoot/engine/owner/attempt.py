"""One try of a step or an effect: its intent, its body, its supervision, and the record of how it ended."""

from types import CoroutineType
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Raw

from surefoot.api import operator
from surefoot.core import events, failures, moves, supervision
from surefoot.core.errors import Invalid, NotApplied
from surefoot.core.events import ABSENT, Event
from surefoot.core.limits import storable_text
from surefoot.core.replay import Ticket
from surefoot.core.status import Pulse
from surefoot.core.supervision import Action, Vitals
from surefoot.engine.context import Scope
from surefoot.engine.flow import Promise
from surefoot.engine.owner.body import Body, unstarted_coroutine
from surefoot.engine.owner.journal import Joint
from surefoot.engine.system import Timer
from surefoot.store.contract import Writer

if TYPE_CHECKING:
    from surefoot.engine.owner.execution import Execution
    from surefoot.engine.owner.work import Work

Reason = Literal["stall", "timeout", "cancel", "interrupt"]


class Attempt:
    body: Body
    vitals: Vitals

    def __init__(self, execution: "Execution", work: "Work", ticket: Ticket, number: int, may_retry: bool) -> None:
        self.execution = execution
        self.work = work
        self.ticket = ticket
        self.number = number
        self.is_effect = work.kind == "effect"
        self.is_over = False  # the run no longer waits for it
        self.is_void = False  # a step that met an unknown effect: whatever it returns must not be kept
        self.inner_errors: tuple[BaseException, ...] = ()  # from runs that its body called: they speak only for those
        self.is_inline = work.is_inline
        self._may_retry = may_retry
        self._is_logged = self.is_effect
        self._timer: Timer | None = None
        self._ended: Promise[Promise[bool]] = Promise()

    @property
    def is_cancelled(self) -> bool:
        return self.body.is_abandoned or self.vitals.cancelled is not None

    async def run(self) -> None:
        """Returns once the attempt's end is synced, or if it was not allowed to start."""
        execution = self.execution
        if self.is_effect and not await self._write(self._intent()):
            return
        if execution.lease.has_lapsed():
            await execution.lease.confirm()
        if self._enter():
            self.body.start(self.is_inline)
            await (await self._ended)
        elif self.is_effect:
            unsent = failures.capture(NotApplied("This attempt was called off before it was sent."))
            await execution.journal.write(self._event(events.Raised, verdict="void", failure=unsent))

    def _intent(self) -> Event:
        work, policy, run = self.work, self.work.definition.policy, self.execution.history.run
        return self._event(
            events.Intent,
            key=moves.call_key(run.start.seed, self.ticket.site),
            arguments=Raw(work.arguments.stored) if self.number == 1 and not run.start.once else ABSENT,
            deadline=policy.deadline,
            window=policy.dedupe_window,
            has_lookup=policy.settle is not None,
            expects=work.definition.result_kinds,
            schema=work.definition.result_schema if self.number == 1 else ABSENT,
        )

    def _event(self, kind: Any, **fields: Any) -> Event:
        site = None if self.ticket.number in self.execution.history.run.calls else self.ticket.site
        return kind(self.ticket.number, site, attempt=self.number, **fields)  # type: ignore[no-any-return]

    def _enter(self) -> bool:
        execution, system = self.execution, self.execution.engine.system
        scope = Scope(execution.key.tenant, self.ticket.site, execution, self.number)
        scope.attempt = self
        self.body = Body(execution.engine, self._call, self.work.context, scope, self.work.loop, self._end)
        self._began = system.now()
        now = system.monotonic()
        self.vitals = Vitals(now, now, self.is_effect, self._may_retry)
        return execution.admit(self)

    def _write(self, event: Event) -> Promise[bool]:
        journal = self.execution.journal
        return journal.write_here(event) if self.is_inline else journal.write(event)

    def _call(self) -> Any:
        work, self.vitals.has_entered = self.work, True
        if self.is_effect:
            self.execution.engine.system.point("before effect " + work.name)
        return work.definition.fn(*work.args, **work.kwargs)

    # How it ends

    def _end(self, value: Any, error: BaseException | None) -> None:
        execution = self.execution
        if self.is_effect:
            execution.engine.system.point("after effect " + self.work.name)
        if error is not None and execution.is_interruption(error) and not self.body.is_abandoned:
            self.is_void = True
            execution.interrupt(error, but=self)
        if not self.is_over and not execution.history.run.start.once:
            self.work.definition.warn_if_changed(self.work.arguments)
        kind, fields = self._returned(value) if error is None else self._raised(error)
        with execution.mutex:
            was_over, self.is_over = self.is_over, True
            execution.retire(self)
            if not self._is_logged:
                fields["began"] = self._began
            event = self._event(kind, **fields)
        self._leave(self._write(event), was_over)

    def _returned(self, value: Any) -> tuple[Any, dict[str, Any]]:
        definition = self.work.definition
        if type(value) is CoroutineType and unstarted_coroutine(value):
            message = (
                f"{definition.name} returned a coroutine without running it. It must be `async def`, with any wrapper."
            )
            return self._raised(NotApplied(message) if self.is_effect else Invalid(message))
        if self.is_void and not self.is_effect:
            return self._raised(
                Invalid("Its result was set aside, because a call that it made to Surefoot did not complete.")
            )
        try:
            stored = definition.encode_result(value, self.execution.max_value_bytes)
        except Exception as error:
            if not self.is_effect:
                return self._raised(Invalid(f"Step {definition.name} returned, but: {error}"))
            preview = definition.preview_result(value)
            return events.Returned, {"value": Raw(preview), "problem": storable_text(str(error), 1000)}
        return events.Returned, {"value": Raw(stored)}

    def _raised(self, error: BaseException) -> tuple[Any, dict[str, Any]]:
        if not self.is_effect:
            verdict = "void" if self.is_void else "failed"
        else:
            is_own = all(error is not each for each in self.inner_errors)
            verdict = "not_applied" if is_own and isinstance(error, self.work.definition.not_applied) else "unknown"
        return events.Raised, {"verdict": verdict, "failure": self.work.definition.capture(error)}

    def give_up(self, why: Reason, joint: Joint | None = None) -> None:
        execution = self.execution
        with execution.mutex:
            if self.is_over:
                return
            self.is_over = True
            execution.retire(self)
            write = execution.journal.write(*self.announcement(), self._event(events.GaveUp, why=why), joint=joint)
        self.body.abandon(f"{self.work.name} in run {execution.key.name!r}")
        self._leave(write.begin(), False)
        if self.is_inline:
            write.then(lambda: execution.lose_thread(self.ticket.number))

    def _leave(self, write: Promise[bool], is_late: bool) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if is_late:
            write.begin()
        else:
            self._ended.settle(write)

    # Supervision

    def announcement(self) -> list[Event]:
        """What puts the attempt on record, so that others can see it. Hold the mutex until it is queued."""
        was_logged, self._is_logged = self._is_logged, True
        self.vitals.announced = True
        deadline = self.work.definition.policy.deadline
        return [] if was_logged else [self._event(events.Began, at=self._began, deadline=deadline)]

    def pulse(self) -> Pulse:
        vitals = self.vitals
        progressed = self._began + vitals.progressed - vitals.began
        deadline = self.work.definition.policy.deadline
        milestones = (vitals.message or "", vitals.done, vitals.total)
        return Pulse(self.ticket.number, self.number, self.work.name, progressed, deadline, *milestones)

    def glance(self) -> None:
        """Called on each tick. Once it is announced, the attempt relies on its own timer."""
        if self.body.has_lost_its_loop:
            self.give_up("interrupt")
        elif self._timer is None or self.vitals.warned or (self.vitals.has_entered and not self.vitals.announced):
            self.tend()

    def tend(self) -> None:
        execution, system = self.execution, self.execution.engine.system
        while True:
            with execution.mutex:
                if self.is_over:
                    return
                decision = supervision.decide(self.work.definition.policy, self.vitals, system.monotonic())
                if not isinstance(decision, Action):
                    self._wake_at(decision)
                    return
                is_warning = decision in (Action.ANNOUNCE, Action.WARN, Action.RESUME)
                if is_warning:
                    self._warn(decision)
            if is_warning:
                execution.engine.flush()
            else:
                self._act(decision)

    def _wake_at(self, when: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = Timer(self.tend) if when is None else self.execution.engine.system.at(when, self.tend, last=True)

    def _warn(self, action: Action) -> None:
        news = self.announcement()
        if action is not Action.ANNOUNCE:
            self.vitals.warned = action is Action.WARN
            news.append(self._event(events.Stalled if self.vitals.warned else events.Resumed))
        self.execution.feed.publish(*news)

    def _act(self, action: Action) -> None:
        reasons: dict[Action, Reason] = {Action.RETRY: "stall", Action.TIME_OUT: "timeout"}
        self.give_up(reasons.get(action, "cancel"), self._cancel_run if action is Action.CANCEL_RUN else None)

    def _cancel_run(self, writer: Writer) -> list[Event]:
        history = self.execution.history
        if history.run.cancelled_at is None:
            operator.cancel_tree(writer, history, f"the supervisor, because {self.work.name} stalled")
        return []
