"""Everything that the owner of a run decides: `RunMachine.handle(input)` returns the commands to carry out.

The machine has no I/O, clock or threads. `messages` lists its inputs and commands, and `phases` its phases and stops.
It has three parts: `delivery` faces the workflow, `open_calls` takes each call to its outcome by the rules in `moves`,
and `attempts` watches the bodies that are running. This file routes inputs to them, and starts and ends the ownership.

One effect, from call to result:

    Ticket       the workflow made a call          ->  Append(intent)
    Committed    the intent is synced              ->  StartBody
    BodyEnded    it returned                       ->  Append(receipt)
    Committed    the receipt is synced             ->  AskIdle, or at once Deliver to a blocked thread
    Idle         the workflow has nothing to run   ->  Deliver
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from surefoot.core import events, generations, moves, run_timeout
from surefoot.core import messages as m
from surefoot.core.attempts import Attempts
from surefoot.core.delivery import Delivery
from surefoot.core.messages import Append, Command, StopRun, Ticket
from surefoot.core.open_calls import OpenCalls
from surefoot.core.outbox import Outbox
from surefoot.core.ownership import Options, Ownership, failing
from surefoot.core.phases import TRANSITIONS, Phase, Stop
from surefoot.core.run import Run, outlives_await

LONGEST_NAP = 0.5  # a worker sits through a wait this short rather than release the run
CALLS_WORTH_A_THREAD = 50  # a `def` workflow with fewer is quick to replay, and is not cached
_UNWIND_SECONDS = 1.0
_RUNNING = Phase.RUNNING  # an enum's members are slow to look up, and each input asks for this one
_RELEASED = (Phase.SUSPENDING, Phase.CACHED, Phase.WAKING)
_ACTIVITY = frozenset(
    (Ticket, m.AwaitCancelled, m.TimerSet, m.TimerElapsed, m.WorkflowEnded, m.Flag, m.LoopUsed, Append, m.KeepOpen)
)


class RunMachine:
    def __init__(self, run: Run, options: Options, claimed_at: float) -> None:
        """`run` has just been claimed. The first input is `Begin`."""
        self._options = options
        self._own = own = Ownership(run, options.lease, claimed_at)
        self._outbox = outbox = Outbox()
        self._delivery = Delivery(own, outbox, options)
        self._attempts = Attempts(own, outbox)
        self._calls = OpenCalls(own, outbox, self._delivery, self._attempts)
        self._is_resident = options.is_resident
        self._is_resting = False
        self._is_broken = False  # a write has failed for good
        self._kept_open = 0
        self._flags: set[str] = set()
        self._ending: events.Finished | None = None
        self._next_start: events.Started | None = None
        self._early_end: m.WorkflowEnded | None = None  # the replay has ended ahead of one of its threads
        self._stop_seen: tuple[StopRun | None, bool] = (None, False)
        self._deferred: list[object] = []  # what the workflow did while the run was released
        self._unheard: list[events.Event] = []  # what the release itself found
        self._wakes_at: float | None = None
        self._unwinds_until = math.inf
        self.phase = Phase.RUNNING

    def handle(self, input: object, now: float, monotonic: float) -> list[Command]:
        own, delivery = self._own, self._delivery
        own.set_time(now, monotonic)
        if self.phase is _RUNNING:
            _INPUTS[type(input)](self, input)
        else:
            self._take(input)
        if self._early_end is not None:
            self._workflow_ended(self._early_end)
        if self._calls.held:
            self._calls.release_held()
        if self.phase is _RUNNING and own.stop is None:
            if not delivery.has_loop and self._is_resident:
                return self._outbox.take()
            if delivery.review(type(input) is m.Idle) and not self._is_resident:
                self._consider_resting()
            elif self._is_resting:
                self._rest(False)
        if self.phase is not _RUNNING or own.stop is not None:
            self._wind_down()
        return self._outbox.take()

    def _take(self, input: object) -> None:
        if self.phase in _RELEASED and type(input) in _ACTIVITY:
            self._deferred.append(input)
        else:
            _INPUTS[type(input)](self, input)

    def _move(self, because: str) -> None:
        self.phase = TRANSITIONS[self.phase, because]

    # What the engine may ask. Other threads get an answer that may be a moment old.

    @property
    def stop(self) -> StopRun | None:
        return self._own.stop

    @property
    def has_calls_to_replay(self) -> bool:
        return bool(self._delivery.unmatched)

    @property
    def stop_reason(self) -> Stop | None:
        return None if self._own.stop is None else self._own.stop.reason

    @property
    def run(self) -> Run:
        return self._own.run

    @property
    def fence(self) -> int:
        return self._own.fence

    @property
    def lease_until(self) -> float:
        return self._own.lease_until

    @property
    def is_replaying(self) -> bool:
        return self._delivery.is_replaying

    def can_resume(self, run: Run, news: Sequence[events.Event]) -> bool:
        """Whether the cached workflow can go on with what other owners have added. If not, it must be replayed."""
        return self.phase in (Phase.CACHED, Phase.WAKING) and not self._calls.may_be_replaced(run, news)

    @property
    def has_feed(self) -> bool:
        """Whether a tick would write progress or emitted values."""
        return self._attempts.has_feed

    def next_tick(self, unstarted: Collection[m.AttemptRef] = ()) -> float:
        """The monotonic time from which it needs the engine's periodic tick: -inf for now, inf if its alarm will do."""
        return -math.inf if self._delivery.wants_ticks else self._attempts.next_tick(unstarted)

    # From the workflow

    def _begin(self, _: m.Begin) -> None:
        self._delivery.begin()
        self._check_timeout()
        self._check_run()
        if self._own.stop is None:
            self._outbox.send(m.StartWorkflow())
        else:
            self._own.returned()

    def _call_made(self, ticket: Ticket, may_put_off: bool = True) -> None:
        if (ticket.spec.by_name or ticket.thread_job) and may_put_off and self._delivery.puts_off(ticket):
            return
        call = self._delivery.match(ticket)
        if ticket.spec.kind == "note":
            return
        if call is None and self.phase is _RUNNING and self._own.stop is None and not ticket.nth:
            self._calls.add(ticket)
        elif self.phase is Phase.UNWINDING or self.phase is Phase.ENDED:
            self._delivery.refuse_all()
        elif ticket.number in self._calls.open:  # an earlier await of it was cancelled, and it has run on
            self._calls.revisit([ticket.number])
        elif (
            self._own.stop is not None
            or self.phase is Phase.RELEASING
            or (call is not None and call.outcome is not None)
        ):
            self._delivery.answer(ticket.number)
        elif call is None or ticket.nth >= call.detaches or outlives_await(ticket.site.kind):
            self._calls.add(ticket)
        if call is not None and self._own.run.cancelled_at is not None and self.phase is Phase.RUNNING:
            self._check_run()

    def _match_put_off(self) -> None:
        for ticket in self._delivery.take_put_off() if self._delivery.put_off else ():
            self._call_made(ticket, may_put_off=False)

    def _went_idle(self, _: m.Idle) -> None:
        self._delivery.went_idle()
        self._match_put_off()

    def _await_cancelled(self, input: m.AwaitCancelled) -> None:
        self._match_put_off()
        if self._own.stop is None and not self._own.has_returned:
            self._delivery.cancel(input.ticket)
            self._attempts.interrupt(call=input.ticket.number)
            self._calls.revisit([input.ticket.number])

    def _workflow_ended(self, input: m.WorkflowEnded) -> None:
        self._match_put_off()
        self._early_end = input if self._own.stop is None and self._delivery.awaits_a_thread else None
        if self._early_end is not None:
            return
        self._own.returned()
        if self._own.stop is None:
            causes = sorted({ticket.number for ticket in input.causes})
            self._ending = events.Finished(value=input.value, failure=input.failure, causes=causes)
            self._next_start = input.next_start
            self._delivery.check_complete(self._ending)
        self._attempts.interrupt()
        self._calls.revisit_all()
        if self.phase is Phase.RUNNING:
            self._begin_stopping()

    def _flag(self, input: m.Flag) -> None:
        if input.reason not in self._flags and input.reason not in self._own.run.findings:
            self._flags.add(input.reason)
            self._outbox.write(Append((events.Flagged(reason=input.reason),)))

    # From bodies

    def _body_ended(self, input: m.BodyEnded) -> None:
        is_late = input.attempt not in self._attempts.running
        self._attempts.ended(input.attempt, input.event)
        if input.stop is not None and not is_late:
            self._own.begin_stop(input.stop)

    def _keep_open(self, input: m.KeepOpen) -> None:
        self._kept_open += input.change

    # From the engine

    def _committed(self, input: m.Committed) -> None:
        own, last_is_permitted = self._own, None
        if input.run is own.run and self.phase is _RUNNING:  # a bare append, so nobody else has written
            for write in input.writes:
                self._written(write, True)
            for write in input.writes:
                self._calls.written(write, True)
            return
        if input.run is not None:
            own.committed(input.run)
        for write, is_permitted in zip(input.writes, input.permitted, strict=True):
            self._written(write, is_permitted)
            if write.is_last:
                last_is_permitted = is_permitted
        if input.error is not None:
            self._is_broken = True
            own.begin_stop(failing(input.error))
        elif self.phase is Phase.RUNNING or self.phase is Phase.STOPPING or last_is_permitted is False:
            self._check_run()
        if self.phase is Phase.SUSPENDING:
            self._unheard += input.news
        elif input.news:
            self._calls.hear(input.news)
        for write, is_permitted in zip(input.writes, input.permitted, strict=True):
            if write.call:
                self._calls.written(write, is_permitted)
        if last_is_permitted is not None:
            self._last_write_landed(last_is_permitted)

    def _written(self, write: Append, is_permitted: bool) -> None:
        self._outbox.written(write)
        if write.placed and is_permitted:
            self._delivery.synced(write.placed)
        if write.renews_from is not None and is_permitted:
            self._own.renewed(write.renews_from)
        if write.feed is not None:
            self._attempts.published()

    def _check_run(self) -> None:
        """Stop if the run has ended, has another owner or was cancelled."""
        own, run = self._own, self._own.run
        if run.end is not None and run.fence == own.fence:
            own.begin_stop(StopRun(Stop.FINISHED))
        elif not moves.holds(run, own.fence):
            own.begin_stop(StopRun(Stop.LOST))
        elif run.cancelled_at is not None:
            if not (self._delivery.unmatched and run.unknown_calls()):  # replay as far as the effect, for its lookup
                own.begin_stop(StopRun(Stop.CANCELLED))
            self._attempts.cancel()

    def _check_timeout(self) -> None:
        own = self._own
        if run_timeout.is_over(own.run, own.now):
            self._outbox.write(Append(cancels_by=run_timeout.canceller(own.run)))
        elif (at := run_timeout.due(own.run)) is not None:
            self._outbox.wake_by(own.monotonic + min(at - own.now + 0.001, run_timeout.CLOCK_CHECK_SECONDS))

    def _tick(self, input: m.Tick) -> None:
        self._outbox.ticked(self._own.monotonic)
        if self.phase is Phase.RUNNING or self.phase is Phase.STOPPING:
            self._attempts.tick(input.unstarted, input.lost)
            self._calls.tick()
            self._delivery.tick()
            self._check_timeout()

    def _renewed(self, input: m.Renewed) -> None:
        if input.fence != self._own.fence:
            return
        if self._own.monotonic < self._own.lease_until:
            self._own.renewed(input.started)
        elif self.phase is Phase.RUNNING or self.phase is Phase.STOPPING:  # it may have come too late to count
            self._outbox.write(Append(renews_from=self._own.monotonic))

    def _stop_run(self, stop: StopRun) -> None:
        self._own.begin_stop(stop)
        if stop.gives_up:
            self._attempts.interrupt(effects_too=True)
            self._outbox.send(m.StopChildren(stop.reason, gives_up=True))

    def _unattended(self, _: m.Unattended) -> None:
        self._is_resident = False

    def _resumed(self, input: m.Resumed) -> None:
        known = self._own.run.revision
        self._own.claimed(input.run, input.claimed_at)
        self._move("the run is claimed")
        self._delivery.resume(input.news, known)
        self._check_run()
        unheard, self._unheard = self._unheard, []
        self._calls.hear([*unheard, *input.news])
        self._tick(m.Tick())
        self._take_deferred()

    def _take_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for input in deferred:
            self._take(input)

    def _abort(self, input: m.Abort) -> None:
        self._outbox.take()
        self._own.begin_stop(input.stop)
        self._attempts.forget()
        self._calls = OpenCalls(self._own, self._outbox, self._delivery, self._attempts)
        self._outbox.write(Append((events.Released(why=input.stop.reason.value),)))
        self._outbox.send(m.StopChildren(Stop.INTERRUPTED))
        self.phase, self._unwinds_until = Phase.UNWINDING, -math.inf
        self._unwind()

    # Waiting without an owner

    def _consider_resting(self) -> None:
        """The history is played out. If the run only waits, and nobody here waits for it, release it."""
        calls, delivery, own = self._calls, self._delivery, self._own
        is_blocked = delivery.blocked_in is not None
        is_busy = len(calls.resting) + len(calls.held) < len(calls.open) or self._outbox.writes or self._kept_open
        if is_busy or not (calls.resting or delivery.has_timers):
            return self._rest(False)
        if not (is_blocked or delivery.is_idle):
            return delivery.ask_idle() if delivery.has_loop else None
        is_async = self._options.is_async
        until = min(min(calls.resting.values(), default=math.inf), delivery.next_due())
        if (until == math.inf and not calls.resting) or until - own.now <= LONGEST_NAP:
            return self._rest(False)
        may_still_send = self._attempts.abandoned and own.run.unknown_calls()
        if may_still_send or not (is_blocked or delivery.can_be_replayed):
            return self._rest(True)
        self._rest(False)
        is_worth_keeping = not is_blocked if is_async else len(own.run.calls) >= CALLS_WORTH_A_THREAD
        is_cached = is_worth_keeping and self._options.may_cache and not (calls.held or self._attempts.abandoned)
        self._wakes_at = None if until == math.inf else until
        # A call that awaits an approval is not on record. Another owner's record of it would look like a further call.
        if is_cached and all(number in own.run.calls for number in calls.open):
            self._move("every call only waits")
            self._outbox.write(Append((events.Released(why=Stop.WAITING.value, until=self._wakes_at),), is_last=True))
        else:
            own.begin_stop(StopRun(Stop.WAITING))

    def _rest(self, is_resting: bool) -> None:
        if is_resting != self._is_resting:
            self._is_resting = is_resting
            self._outbox.send(m.Rest(is_resting))

    # Stopping

    def _begin_stopping(self) -> None:
        self._move("the workflow ends, or there is a reason to stop")
        self._rest(False)
        if self._delivery.has_loop:
            self._outbox.send(m.ReleaseTimers())

    def _wind_down(self) -> None:
        own = self._own
        if self.phase is Phase.RUNNING:
            self._begin_stopping()
        while (
            own.stop is not None and self._stop_seen != (own.stop, own.is_interrupted) and self.phase not in _RELEASED
        ):
            self._stop_seen = (own.stop, own.is_interrupted)
            self._spread_stop(own.stop.reason)
        if self.phase is Phase.STOPPING and not (self._calls.open or (self._kept_open and not own.is_interrupted)):
            self._release()
        if self.phase is Phase.CACHED or self.phase is Phase.WAKING:
            if own.stop is not None:
                self._move("there is a reason to stop")
                self._unwind()
            elif self._deferred and self.phase is Phase.CACHED:
                self._move("the workflow moves")
                self._outbox.send(m.Wake())
        if self.phase is Phase.UNWINDING:
            if own.has_returned or own.monotonic >= self._unwinds_until:
                self._move("the workflow's code has ended, or a second has passed")
                self._outbox.send(m.Done())
            else:
                self._outbox.wake_by(self._unwinds_until)

    def _spread_stop(self, reason: Stop) -> None:
        if self._own.is_interrupted:
            self._attempts.interrupt()
        if self._calls.open:
            self._outbox.send(m.StopChildren(Stop.INTERRUPTED if self._own.is_interrupted else reason))
            self._calls.revisit_all()
        if reason is Stop.PARKED and self._attempts.running and not self._own.is_interrupted:
            # Others should not have to wait for those to learn of it. Should this owner die first, a check is due.
            self._outbox.write(Append((events.Parked(until=0.0),)))

    def _release(self) -> None:
        own, stop = self._own, self._own.stop
        self._move("no call is in flight")
        if stop is None and self._next_start is not None:
            continued = generations.request(self._next_start, self._delivery.unseen_signals())
            self._outbox.write(Append((continued,), is_last=True))
        elif stop is None:
            assert self._ending is not None
            self._outbox.write(Append((self._ending,), is_last=True))
        elif self._is_broken or not moves.holds(own.run, own.fence):
            self._last_write_landed(True)
        else:
            is_unknown = stop.reason is Stop.PARKED or (stop.reason is Stop.CANCELLED and own.run.unknown_calls())
            parked = events.Parked(until=self._calls.next_check) if is_unknown and not own.is_interrupted else None
            until = self._wakes_at if stop.reason is Stop.WAITING else None
            released = events.Released(why=stop.reason.value, until=until, played=self._delivery.played())
            self._outbox.write(Append([each for each in (stop.blocked, parked, released) if each], is_last=True))

    def _last_write_landed(self, is_permitted: bool) -> None:
        own = self._own
        if self.phase is Phase.RELEASING and not (is_permitted or self._is_broken) and moves.holds(own.run, own.fence):
            own.begin_stop(StopRun(Stop.PARKED))  # an effect is unknown, unless a cancel has just been noticed
            self._move("the result is refused")
        elif self.phase is Phase.SUSPENDING:
            self._move("the run is released")
            if own.stop is None:
                self._outbox.send(m.Done(is_cached=True))
        elif self.phase is Phase.RELEASING:
            own.begin_stop(StopRun(Stop.FINISHED))
            self._move("the run is released")
            self._unwind()

    def _unwind(self) -> None:
        """Only now is the workflow's code unwound, since it may close what the calls in flight were using."""
        is_stuck = any(self._attempts.abandoned.values())
        patience = 0.0 if self._own.run.start.once or is_stuck else _UNWIND_SECONDS
        self._unwinds_until = min(self._unwinds_until, self._own.monotonic + patience)
        self._outbox.send(m.Unwind())
        self._delivery.refuse_all()
        self._take_deferred()


_INPUTS: dict[type, Callable[[RunMachine, Any], object]] = {
    Ticket: RunMachine._call_made,
    m.AwaitCancelled: RunMachine._await_cancelled,
    m.TimerSet: lambda self, input: self._delivery.set_timer(input.handle, input.label, input.length),
    m.TimerCancelled: lambda self, input: self._delivery.cancel_timer(input.handle),
    m.TimerElapsed: lambda self, input: self._delivery.elapse(input.handle),
    m.JobCalledOff: lambda self, input: self._delivery.record_called_off(input.handle),
    m.JobEnded: lambda self, input: self._delivery.end_job(input.handle),
    m.LoopUsed: lambda self, input: self._delivery.use_loop(input.is_hooked),
    m.Idle: RunMachine._went_idle,
    m.WorkflowEnded: RunMachine._workflow_ended,
    m.Flag: RunMachine._flag,
    m.BodyEnded: RunMachine._body_ended,
    m.Progressed: lambda self, input: self._attempts.progressed(input),
    m.Emitted: lambda self, input: self._attempts.emitted(input),
    m.Spend: lambda self, input: self._attempts.spend(input),
    m.Performed: lambda self, input: self._calls.performed(input),
    m.KeepOpen: RunMachine._keep_open,
    Append: lambda self, input: self._outbox.write(input),
    m.Begin: RunMachine._begin,
    m.Committed: RunMachine._committed,
    m.Tick: RunMachine._tick,
    m.Heartbeat: lambda self, input: self._attempts.heartbeat(),
    m.Renewed: RunMachine._renewed,
    StopRun: RunMachine._stop_run,
    m.Unattended: RunMachine._unattended,
    m.Resumed: RunMachine._resumed,
    m.Abort: RunMachine._abort,
}
