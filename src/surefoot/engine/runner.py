"""One run that this process owns: a mailbox, the machine that reads it, and what carries out the machine's commands."""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from surefoot.core import events, failures
from surefoot.core import messages as m
from surefoot.core.errors import StoreError
from surefoot.core.events import Event
from surefoot.core.machine import RunMachine
from surefoot.core.ownership import Options, failing
from surefoot.core.phases import Phase, Stop
from surefoot.core.run import Run
from surefoot.engine.context import RunContext
from surefoot.engine.database import Database
from surefoot.engine.executors import Body, Threads
from surefoot.engine.flow import Promise, block, launch
from surefoot.engine.history import History
from surefoot.engine.invocation import Invocation
from surefoot.engine.mailbox import Mailbox, last_on_this_thread, next_on_this_thread
from surefoot.engine.request import Request
from surefoot.engine.system import Timer, log
from surefoot.engine.workflow import Workflow, out_of_threads
from surefoot.engine.writer import Landed, RunWriter

_MOST_WAITING_VALUES = 100
_LARGEST_WAITING_VALUE = 256  # bytes


class Claim(Struct):
    """A run that has just been claimed."""

    history: History
    run: Run
    at: float  # on the monotonic clock, from before the store began the lease
    news: Sequence[Event] = ()  # what a cached runner has not seen
    opening: Sequence[Event] = ()  # if the run is to be created by its first write


class _Resume(Struct):
    request: Request
    claim: Claim
    is_resumed: Promise[bool]


class _Notice(Struct):
    revision: int


class Runner:
    def __init__(self, db: Database, threads: Threads, request: Request, claim: Claim) -> None:
        settings = db.settings
        may_cache = request.pool is not None and not claim.run.start.once
        options = Options(settings.lease, settings.replay_timeout, request.is_resident, may_cache, bool(request.loop))
        self.key = request.key
        self.machine = RunMachine(claim.run, options, claim.at)
        self._mailbox = Mailbox(self._handle, self._flush, self._abort)
        self.post = self._mailbox.post
        self.context = RunContext(request, self.machine, self.post, self._emit, db.store.id, settings.max_value_bytes)
        self.released: Promise[bool] = Promise()  # whether its workflow is kept
        self.answered: Promise[None] = Promise()  # as that, but an outage fails it early
        self.unwound: Promise[None] = Promise()
        self.is_active = True  # it has had an input since `tick_if_due`, or wanted more ticks then
        self.fed_at = -math.inf  # when `write_feed` was last called
        self._db = db
        self._system = db.system
        self._now, self._monotonic = db.system.now, db.system.monotonic
        self._threads = threads
        self._writer = RunWriter(db, claim.history, claim.run.fence, self.post, claim.opening)
        self._workflow = Workflow(self.context, threads)
        self._bodies: dict[m.AttemptRef, tuple[Body, str]] = {}
        self._performing: dict[m.Ticket, Invocation] = {}
        self._alarm: Timer | None = None
        self._emitted: deque[tuple[m.AttemptRef, bytes, float]] = deque()
        self._noticed = 0
        self._is_aborted = False

    @property
    def history(self) -> History:
        return self._writer.history

    # From any thread

    def start(self) -> None:
        self.post(m.Begin())
        self.context.request.attach(self.post)

    def resume(self, request: Request, claim: Claim) -> Promise[bool]:
        """Go on with a cached workflow. False if it has been ended meanwhile, or no longer fits."""
        is_resumed: Promise[bool] = Promise()
        self.post(_Resume(request, claim, is_resumed))
        return is_resumed

    def tick(self) -> None:
        lost = [ref for ref, (body, _) in list(self._bodies.items()) if body.has_lost_its_loop]
        self.post(m.Tick(self._unstarted(), lost))

    def _unstarted(self) -> set[m.AttemptRef]:
        return {ref for ref, (body, _) in list(self._bodies.items()) if not body.has_entered}

    def tick_if_due(self, by: float) -> None:
        """Call regularly while it `is_active`. The next call comes `by` this time."""
        self.is_active = False  # first, so that an input which comes meanwhile is not missed
        if (due := self.machine.next_tick()) < math.inf:  # as if every body had started, since no input says when
            self.is_active = True
            if due <= by and self.machine.next_tick(self._unstarted()) <= by:
                self.tick()

    def check_stranded(self) -> None:
        """Look for what no input reports: an event loop that has closed, or a thread interrupted in the mailbox."""
        loop = self.context.request.loop
        if loop is not None and loop.is_closed():
            self.post(m.StopRun(Stop.INTERRUPTED))
            self.post(m.WorkflowEnded())
        if self._mailbox.is_stranded or any(body.has_lost_its_loop for body, _ in list(self._bodies.values())):
            self.tick()

    @property
    def has_feed(self) -> bool:
        return bool(self._bodies and (self._emitted or self.machine.has_feed))

    def write_feed(self) -> None:
        self.fed_at = self._monotonic()
        self.tick()

    def _emit(self, attempt: m.AttemptRef, data: bytes) -> None:
        """A value waits for the machine's next input, so that a token costs little. It never overtakes an input."""
        value = (attempt, data, self._monotonic())
        if len(self._emitted) >= _MOST_WAITING_VALUES or len(data) > _LARGEST_WAITING_VALUE:
            self.fed_at = -math.inf  # its buffer may be filling, so it goes first
        elif self._mailbox.is_idle:
            return self._emitted.append(value)
        self.post(m.Emitted([value]))

    def notice(self, revision: int) -> None:
        if revision > self._writer.history.link.revision:
            self.post(_Notice(revision))

    def was_silent(self) -> bool:
        return self._writer.was_silent()

    def report_outage(self, error: StoreError) -> None:
        """Tell a waiting caller. What is in flight is still recorded if the store comes back."""
        if self.context.request.has_caller:
            self.post(m.StopRun(Stop.DRAINED, error))
            self.answered.settle(None, error)

    # One thread at a time

    def _handle(self, input: Any) -> None:
        if emitted := self._emitted:
            self._tell_machine(m.Emitted([emitted.popleft() for _ in range(len(emitted))]))
        if (before := _BEFORE.get(type(input))) is None or (input := before(self, input)) is not None:
            self._tell_machine(input)

    def _tell_machine(self, input: object) -> None:
        for command in self.machine.handle(input, self._now(), self._monotonic()):
            _COMMANDS.get(type(command), Runner._to_workflow)(self, command)

    def _to_workflow(self, command: m.Command) -> None:
        self._workflow.carry_out(command)

    def _flush(self, may_block: bool = False) -> None:
        writer, self.is_active = self._writer, True
        if self._noticed and writer.is_idle:
            revision, self._noticed = self._noticed, 0
            if revision > writer.history.link.revision and self.machine.phase in (Phase.RUNNING, Phase.STOPPING):
                self._tell_machine(m.Append())  # an empty write catches up
        if writer.pending and writer.submit():
            if may_block:  # this thread would only wait for the commit, and so may as well do it
                last_on_this_thread(self._db.committer.flush)
            else:
                self._db.committer.flush_soon()

    def _abort(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            log.error("Run %r was stopped by a fault in Surefoot", self.key.name, exc_info=error)
        if self._is_aborted:
            return
        self._is_aborted = True
        self._writer = RunWriter(self._db, History(self.key), self.machine.fence, self.post, is_behind=True)
        is_ours = isinstance(error, Exception)
        self._tell_machine(m.Abort(failing(error) if is_ours else m.StopRun(Stop.INTERRUPTED)))
        self._flush()

    def _land(self, landed: Landed) -> m.Committed | None:
        committed = self._writer.land(landed)
        if committed is not None and landed.batch.append is None:
            for write, is_permitted in zip(committed.writes, committed.permitted, strict=True):
                if write.reply is not None:
                    next_on_this_thread(functools.partial(write.reply.settle, is_permitted, committed.error))
        return committed

    def _start_workflow(self, _: m.StartWorkflow) -> None:
        if self.context.request.abandoned.done:
            self.post(m.StopRun(Stop.INTERRUPTED))
            self.post(m.WorkflowEnded())
        else:
            last_on_this_thread(self._workflow.start)

    def _take_notice(self, notice: _Notice) -> None:
        self._noticed = max(self._noticed, notice.revision)

    def _forget_body(self, ended: m.BodyEnded) -> m.BodyEnded:
        self._bodies.pop(ended.attempt, None)
        return ended

    def _forget_task(self, done: m.Performed) -> m.Performed:
        del self._performing[done.ticket]
        return done

    def _resume(self, resume: _Resume) -> m.Resumed | None:
        claim = resume.claim
        is_kept = self.machine.can_resume(claim.run, claim.news)
        next_on_this_thread(functools.partial(resume.is_resumed.settle, is_kept))
        if not is_kept:
            return None
        self.released, self.answered = Promise(), Promise()
        self._writer = RunWriter(self._db, claim.history, claim.run.fence, self.post)
        self.context.resume(resume.request)
        resume.request.attach(self.post)
        return m.Resumed(claim.run, claim.news, claim.at)

    # Commands

    def _start_body(self, start: m.StartBody) -> None:
        spec: Invocation = start.ticket.spec  # type: ignore[assignment]
        body, is_inline = spec.body(start, self.context, self._threads)
        self._bodies[start.attempt] = (body, spec.name)
        if body.loop is None and self._threads.are_exhausted:
            cause = (
                f"{self._threads.abandoned} abandoned threads are still running in this process. Restart it, and give "
                "blocking calls their own timeouts"
            )
            self._call_off(start.attempt, cause)
        elif is_inline:
            start.ticket.waiter.put(body.run)
        elif body.loop is not None:
            last_on_this_thread(body.start)
        else:
            try:
                body.start()
            except (RuntimeError, MemoryError) as error:
                self._call_off(start.attempt, error)

    def _call_off(self, ref: m.AttemptRef, cause: object) -> None:
        stop = out_of_threads(self.context, cause)
        assert stop.error is not None
        unsent = events.Raised(ref.call, attempt=ref.number, verdict="void", failure=failures.capture(stop.error))
        self.post(m.BodyEnded(ref, unsent, stop))

    def _abandon_body(self, command: m.AbandonBody) -> None:
        if found := self._bodies.pop(command.attempt, None):
            found[0].abandon(self.key, found[1])

    def _perform(self, task: m.Perform) -> None:
        spec: Invocation = task.ticket.spec  # type: ignore[assignment]
        self._performing[task.ticket] = spec
        if spec.performs_inline:
            task.ticket.waiter.put(lambda: self.post(block(self._performed(spec, task), self._system), True))
        else:
            next_on_this_thread(lambda: launch(self._post_performed(spec, task)))

    async def _post_performed(self, spec: Invocation, task: m.Perform) -> None:
        self.post(await self._performed(spec, task))

    async def _performed(self, spec: Invocation, task: m.Perform) -> m.Performed:
        try:
            return await spec.perform(task, self.context, self._threads)
        except Exception as error:
            return m.Performed(task.ticket, stop=failing(error))
        except GeneratorExit:
            raise
        except BaseException as error:  # from a child run's code
            return m.Performed(task.ticket, stop=self.context.interruption(error) or m.StopRun(Stop.INTERRUPTED, error))

    def _stop_children(self, command: m.StopChildren) -> None:
        for spec in self._performing.values():
            next_on_this_thread(functools.partial(spec.follow, command.reason, command.gives_up))

    def _set_alarm(self, command: m.SetAlarm) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self._system.at(command.at, self.tick, last=True)

    def _tell_pool(self, command: m.Rest | m.Wake) -> None:
        if (pool := self.context.request.pool) is not None and isinstance(command, m.Rest):
            next_on_this_thread(functools.partial(pool.rest, self.key, command.is_resting))
        elif pool is not None:
            next_on_this_thread(functools.partial(pool.wake, self.key))

    def _done(self, done: m.Done) -> None:
        self.context.request.attach(None)
        if not done.is_cached:
            self.context.end()
            self._workflow.abandon()
            next_on_this_thread(self.unwound.settle)
            if self._alarm is not None:
                self._alarm.cancel()
        stop = self.machine.stop
        next_on_this_thread(functools.partial(self.released.settle, done.is_cached))
        next_on_this_thread(functools.partial(self.answered.settle, None, stop.error if stop else None))


_BEFORE: dict[type, Callable[[Runner, Any], object]] = {
    Landed: Runner._land,
    _Notice: Runner._take_notice,
    _Resume: Runner._resume,
    m.BodyEnded: Runner._forget_body,
    m.Performed: Runner._forget_task,
}
_COMMANDS: dict[type, Callable[[Runner, Any], object]] = {
    m.Append: lambda self, write: self._writer.add(write),
    m.Deliver: lambda self, answer: self._workflow.answer(answer),
    m.StartWorkflow: Runner._start_workflow,
    m.StartBody: Runner._start_body,
    m.AbandonBody: Runner._abandon_body,
    m.Perform: Runner._perform,
    m.StopChildren: Runner._stop_children,
    m.SetAlarm: Runner._set_alarm,
    m.Rest: Runner._tell_pool,
    m.Wake: Runner._tell_pool,
    m.Done: Runner._done,
}
