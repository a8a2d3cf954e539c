"""The workflow's side of a run's machine: matches its calls, and gives it results and timers in the order of the log.

A task gets the next turn only once the workflow is idle. Otherwise two results that were far apart live would arrive
together on replay, and a race could come out differently.

A *turn* is one thing handed to the workflow: a result, a cancelled await or a timer's firing. A call is *detached* when
its await is cancelled, and *attached* when an identical call takes it up; a ticket's `nth` counts those awaits from 0.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from surefoot.core import by_name, events, moves, replay
from surefoot.core.events import CallEvent, Event, Site
from surefoot.core.messages import Append, AskIdle, Caller, CancelJob, Deliver, FireTimer, Refuse, Ticket
from surefoot.core.outbox import Outbox
from surefoot.core.ownership import Options, Ownership, blocking
from surefoot.core.replay import Replay
from surefoot.core.replay_timeout import ReplayTimeout
from surefoot.core.run import Call, Outcome, Signal, Turn
from surefoot.core.thread_jobs import ThreadJobs
from surefoot.core.timers import Timer, Timers

_RIDE_SECONDS = 1.0  # how long a firing waits for another write before it gets one of its own
_DUE_WITHIN = 1e-6  # seconds, so that rounding cannot keep a timer from being due


class Delivery:
    def __init__(self, own: Ownership, outbox: Outbox, options: Options) -> None:
        self._own = own
        self._outbox = outbox
        self._options = options
        self._replay = Replay(own.run)
        self._records_timers = own.run.start.rules >= 2
        self._held_back: list[Event] = []  # nothing is written until the history is matched
        self._last_new: Site | None = None  # the latest call that the history lacks, to name in a mismatch
        self.put_off: list[Ticket] = []  # to be matched once the workflow is idle
        self._jobs = ThreadJobs()
        self._is_asked = False  # an `AskIdle` awaits its answer
        self._flush_at = math.inf
        self._timeout = ReplayTimeout(own, options.replay_timeout)
        self.unmatched = self._replay.unmatched  # recorded calls that the replay has yet to make; shared with it
        self.blocked_in: Ticket | None = None  # the call that the workflow's own thread is waiting in
        self.is_idle = False  # as of the input in hand
        self.has_loop = False
        self.sees_timers = True

    def begin(self) -> None:
        own = self._own
        self._timers = Timers(own.now - own.run.began, own.run.timers_from or own.now)
        self._jobs.expect(turn.timer for turn in own.run.turns if turn.timer)
        self.resume(())

    def resume(self, news: Sequence[Event], known: int = 0) -> None:
        """The run was claimed. Other owners may have made calls since revision `known`."""
        own = self._own
        touched = {event.call: own.run.calls[event.call] for event in news if isinstance(event, CallEvent)}
        self._replay.expect(call for call in touched.values() if call.revision > known)
        self._jobs.expect(event.timer for event in news if type(event) is events.Fired)
        self._epoch = own.now - own.monotonic
        self._was_replaying = bool(own.run.calls or own.run.turns)
        self._timeout.advanced()

    @property
    def is_replaying(self) -> bool:
        turn = self._replay.next_turn(self._own.run)
        return bool(self.unmatched) or (turn is not None and turn.revision <= self._own.claim_revision)

    def played(self) -> int | None:
        """How many turns the workflow has been given, unless that is all of them or it is still replaying."""
        is_behind = self._replay.next_turn(self._own.run) is not None and not self.is_replaying
        return self._replay.played(self._own.run) if is_behind else None

    def synced(self, placed: int) -> None:
        self._replay.synced(placed)

    # Calls

    def puts_off(self, ticket: Ticket) -> bool:
        """A task's step is matched by name once the workflow is idle, so that calls with equal arguments go first.

        The call of a thread job that the history called off is never matched, if the workflow cancels it again.
        """
        if self._jobs.was_called_off(ticket.thread_job):
            if self._jobs.is_cancelled(ticket.thread_job) or self._own.stop is not None:
                self._outbox.send(Refuse(ticket))
            else:
                self._jobs.hold(ticket)
            return True
        if not self._replay.needs_name(self._own.run, ticket):
            return False
        if ticket.caller is Caller.TASK:
            self.put_off.append(ticket)
            self.ask_idle()
            return True
        self._match_by_name(ticket, True)
        return False

    def take_put_off(self) -> Iterator[Ticket]:
        """Each must be matched before the next is asked for."""
        tickets, self.put_off = self.put_off, []
        counts = Counter(ticket.spec.name for ticket in tickets)
        for ticket in tickets:
            if self._replay.needs_name(self._own.run, ticket):
                self._match_by_name(ticket, counts[ticket.spec.name] == 1)
            yield ticket

    def _match_by_name(self, ticket: Ticket, is_alone: bool) -> None:
        if not self._replay.match_by_name(self._own.run, ticket, is_alone):
            self._own.begin_stop(blocking(by_name.ambiguity(ticket.spec.name)))

    def match(self, ticket: Ticket) -> Call | None:
        """Returns the call, if it is on record."""
        self._replay.match(ticket)
        call = self._own.run.calls.get(ticket.number)
        if ticket.spec.kind == "note":
            self._note(ticket, call)
            return call
        self._replay.wait(ticket)
        if call is None:
            self._last_new = ticket.site
        else:
            self._timeout.advanced()
        detaches = call.detaches if call else 0
        attaches = ticket.nth > detaches or (call is not None and ticket.nth == detaches and not call.awaited)
        if attaches:
            self._held_back.append(events.Attached(ticket.number))
        if ticket.thread_job is not None and (
            ticket.nth < detaches or (self._jobs.is_cancelled(ticket.thread_job) and (call is None or attaches))
        ):
            self._detach_thread(ticket)
        if ticket.caller is Caller.OWN_THREAD:
            self.blocked_in = ticket
            if (call is not None or self.unmatched) and not self._fits_here(ticket, call):
                self._block(ticket.site)
        if self._held_back:
            self._write_held()
        return call

    def _fits_here(self, ticket: Ticket, call: Call | None) -> bool:
        """A blocking call cannot wait for the workflow to make other calls, or for its turn."""
        if call is not None and ticket.nth < call.detaches:
            return False
        if call is None or call.outcome is None or not call.awaited:
            return self._awaits_only_threads()
        return self.has_loop or self._replay.is_next(self._own.run, ticket)

    def _awaits_only_threads(self) -> bool:
        return all(site.threaded for site in self.unmatched.values())

    def _note(self, ticket: Ticket, call: Call | None) -> None:
        spec, is_early = ticket.spec, call is None and not self._awaits_only_threads()
        if call is not None and call.outcome is not None:
            self._timeout.advanced()
            self._outbox.send(Deliver(ticket, call.outcome))
        elif is_early and len(spec.unnoted):
            self._outbox.send(Deliver(ticket, Outcome(spec.unnoted)))
        elif is_early and not self.has_loop:
            self._block(ticket.site)
            self._outbox.send(Refuse(ticket))
        else:
            value = spec.note if len(spec.note) else moves.id_of_place(self._own.run, ticket.site)
            self._held_back.append(events.Noted(ticket.number, ticket.site, value=value))
            self._outbox.send(Deliver(ticket, Outcome(value)))
        self._write_held()

    def _write_held(self) -> None:
        """A step may act on a noted value, and a wait on a signal that a cancel gave back, so they are synced first."""
        if self._held_back and not self.unmatched and self._own.stop is None:
            held, self._held_back = self._held_back, []
            placed = sum(type(event) is events.Detached and event.turn is not None for event in held)
            self._outbox.write(Append(held, placed=placed, is_barrier=True))

    def answer(self, number: int) -> None:
        """Nothing more will be done about the call. If a thread is blocked in it, give it the outcome or refuse it."""
        for each in self._jobs.take_unawaited(number):
            self._answer_thread(each)
        ticket = self._replay.waiting.get(number)
        if ticket is not None and ticket.caller is not Caller.TASK:
            self._replay.take(ticket)
            self._answer_thread(ticket)

    def _answer_thread(self, ticket: Ticket) -> None:
        own = self._own
        call = own.run.calls.get(ticket.number)
        is_own = ticket is self.blocked_in
        if is_own:
            self.blocked_in = None
        if own.stop is not None or call is None or call.outcome is None:
            self._outbox.send(Refuse(ticket))
        elif is_own and self.has_loop and call.ended is not None:
            self._timers.delivered(own.now - call.ended, is_result=True)
            self._outbox.send(Deliver(ticket, call.outcome, call, call.ended))
        else:
            self._outbox.send(Deliver(ticket, call.outcome, call))

    def cancel(self, ticket: Ticket) -> None:
        """The workflow cancelled an await. That is part of its history."""
        run = self._own.run
        call = run.calls.get(ticket.number)
        if call is None or ticket.nth >= call.detaches:
            turn = None if self.unmatched else self._replay.place(run)
            self._held_back.append(events.Detached(ticket.number, ticket.site, turn))
        self._replay.cancel(ticket)
        self._write_held()
        self._timeout.advanced()

    def _detach_thread(self, ticket: Ticket) -> None:
        """The workflow will not see this effect's outcome, so its next identical call takes it up, as after a cancel.

        The thread runs on, and gets the outcome too. In a replay that can be before the workflow cancels the job.
        """
        if self._own.stop is None and not self._own.has_returned:
            self._jobs.detach(ticket)
            self.cancel(ticket)

    def refuse_all(self) -> None:
        for ticket in self._jobs.take_all():
            self._outbox.send(Refuse(ticket))
        for ticket in list(self._replay.waiting.values()):
            self._replay.take(ticket)
            self._outbox.send(Refuse(ticket))
        self.blocked_in = None

    @property
    def awaits_a_thread(self) -> bool:
        """Whether a thread that is still at work may yet make the recorded calls that are missing."""
        return bool(self.unmatched) and self._awaits_only_threads() and self._is_busy_in_a_thread()

    def unseen_signals(self) -> list[Signal]:
        """Those that a wait has taken, and the workflow has not been given."""
        calls = self._own.run.calls
        return [call.answer for number in self._replay.waiting if (call := calls.get(number)) and call.answer]

    def check_complete(self, ending: events.Finished) -> None:
        if self.unmatched:
            how = f"the workflow raising {ending.failure}" if ending.failure else "the workflow's end"
            self._block(self._last_new or how)

    def _block(self, found: Site | str) -> None:
        recorded = self._replay.expected(run := self._own.run)
        misfit = next((call.number for call in run.calls.values() if call.site == recorded), None)
        self._own.begin_stop(blocking(self._timeout.mismatch or replay.mismatch(recorded, found), misfit=misfit))

    # Timers

    def use_loop(self, is_hooked: bool) -> None:
        self.has_loop, self.sees_timers, self._is_asked = True, is_hooked, False
        self._timeout.advanced()

    def set_timer(self, handle: object, label: str, length: float | None) -> None:
        id = self._timers.set(handle, label, length, self._steady())
        if length is None:
            self._jobs.started(handle, id)

    def cancel_timer(self, handle: object) -> None:
        """A thread runs on when its await is cancelled. So in a replay it may be the one that makes a recorded call."""
        timer = self._timers.remove(handle)
        if timer is None or timer.length < math.inf:
            return
        self._jobs.cancelled(handle, timer.id)
        for ticket in self._jobs.take_held(handle):
            self._outbox.send(Refuse(ticket))
        for ticket in [each for each in self._replay.waiting.values() if each.thread_job is handle]:
            self._detach_thread(ticket)
        if self._jobs.was_called_off(handle) or not self._expects_a_thread():
            self._outbox.send(CancelJob(handle))

    def _expects_a_thread(self) -> bool:
        """Whether the history may hold an await that a thread has yet to make: a call's first, or a later one."""
        if any(site.threaded for site in self.unmatched.values()):
            return True
        return self.is_replaying and any(call.detaches > 1 for call in self._own.run.calls.values())

    def record_called_off(self, handle: object) -> None:
        own = self._own
        is_live = own.stop is None and not (own.has_returned or self.is_replaying)
        if is_live and self._records_timers and not self._jobs.was_called_off(handle):
            self._record_firing(self._jobs.called_off_turn(handle))

    def end_job(self, handle: object) -> None:
        self._jobs.ended()
        self.elapse(handle)

    def elapse(self, handle: object) -> None:
        self._timers.elapse(handle, self._steady())

    def _steady(self) -> float:
        return self._epoch + self._own.monotonic

    def _next_timer(self, turn: Turn | None) -> tuple[float, Timer] | None:
        """The next timer to fire without the history's word, and in how many seconds.

        In a replay that is one which the history lacks, as when a loop polls more often this time. It fires only if
        the replay cannot go on without it, and after its full length.
        """
        if not self._timers.pending:
            return None
        if self._records_timers and turn is None and not self.unmatched:
            found = self._timers.earliest()
        elif self._records_timers and self._is_busy_in_a_thread() and not self._timeout.is_over(turn):
            found = None
        else:
            found = self._timers.earliest_here()
        return found and (0.0 if self._timeout.is_hurrying else found[0] - self._steady(), found[1])

    def _is_busy_in_a_thread(self) -> bool:
        return self._jobs.running > 0 and self._jobs.running > len(self._jobs.blocked()) + sum(
            each.caller is Caller.OTHER_THREAD for each in self._replay.waiting.values()
        )

    # Turns

    def review(self, is_idle: bool) -> bool:
        """Give the workflow at most one turn: the next on record, or else a timer that is due.

        Only an idle workflow gets one; a busy one is asked to say when it is idle. Returns whether it has caught up,
        with no turn to take and no recorded call to make, so that the run may rest.
        """
        self.is_idle = is_idle
        if not self.has_loop or self.blocked_in is not None:  # no task can run, and a thread is served by `answer`
            return self._replay.next_turn(self._own.run) is None and not self.unmatched
        if self._is_asked:  # nothing can be played before the answer comes
            return False

        # The next turn on record.
        turn = self._replay.next_turn(self._own.run)
        if turn is not None:
            if not is_idle:
                self.ask_idle()
                return False
            if self._play(turn):
                return self.review(is_idle=False)  # the turn has set it to work
            turn = self._replay.next_turn(self._own.run)  # `_play` may have passed over some firings
        elif not self._timers.pending and not self._timeout.is_hurrying:
            return not self.unmatched

        # There is none that it can take, so only a timer can move it.
        next_timer = self._next_timer(turn) if self._timers.pending else None
        if next_timer is not None:
            delay, timer = next_timer
            if delay > _DUE_WITHIN:
                self._outbox.wake_by(self._own.monotonic + delay)
            elif not is_idle:
                self.ask_idle()
                return False
            else:
                self._fire_unrecorded(timer, is_live=not self.is_replaying)
                return self.review(is_idle=False)
        elif is_idle and self._timeout.is_hurrying:
            self._block("")  # firing its timers early did not free the replay; the timeout has kept the mismatch
        return turn is None and not self.unmatched

    def ask_idle(self) -> None:
        if not self._is_asked:
            self._is_asked = True
            self._outbox.send(AskIdle())

    def went_idle(self) -> None:
        self._is_asked = False

    def _play(self, turn: Turn | None) -> bool:
        """Play the next turn on record, if the workflow is ready for it."""
        run, timers = self._own.run, self._timers
        while turn is not None and not (self.unmatched and self._replay.overdue(turn)):
            is_old = turn.revision <= self._own.claim_revision
            lateness = self._own.now - turn.time if is_old else 0.0
            if not turn.timer:
                ticket = self._replay.waiting.get(turn.call)
                call = run.calls[turn.call]
                if turn.is_cancel or not ticket or ticket.nth != turn.nth or ticket.caller is not Caller.TASK:
                    return False
                assert call.outcome is not None
                self._replay.play(ticket)
                timers.delivered(lateness, is_result=True)
                self._outbox.send(Deliver(ticket, call.outcome, call, turn.time))
            elif (timer := timers.pending.get(turn.timer)) is None:
                timers.miss(turn.timer)
                if wanted := self._jobs.pass_turn(turn.timer):
                    self.put_off += wanted
                    self.ask_idle()
                self._replay.play(None)
                turn = self._replay.next_turn(run)
                continue
            elif timer.length < math.inf:
                self._replay.play(None)
                self._fire(timer, turn.time, lateness)
            else:
                return False
            if is_old:
                self._timeout.advanced()
            return True
        return False

    def _fire_unrecorded(self, timer: Timer, is_live: bool) -> None:
        own = self._own
        if self._timeout.is_hurrying:
            if not self._timeout.count_hurried():
                self._block("")
        elif is_live and self._records_timers:
            self._record_firing(timer.id)
        self._fire(timer, own.now, 0.0)

    def _record_firing(self, id: str) -> None:
        own = self._own
        if not self._outbox.has_riders:
            self._flush_at = own.monotonic + _RIDE_SECONDS
        self._outbox.ride(events.Fired(timer=id, at=own.now, turn=self._replay.place(own.run)))

    def _fire(self, timer: Timer, time: float, lateness: float) -> None:
        self._timers.remove(timer.handle)
        self._timers.delivered(lateness, is_result=False)
        self._outbox.send(FireTimer(timer.handle, time))

    # Resting

    @property
    def has_timers(self) -> bool:
        return bool(self._timers.pending)

    def next_due(self) -> float:
        """When the next timer is due, by the wall clock."""
        delay, _ = self._next_timer(None) or (math.inf, None)
        return self._own.now + delay

    @property
    def can_be_replayed(self) -> bool:
        """Whether a replay would bring back all that the idle workflow is waiting for."""
        return self.sees_timers and not self._jobs.running and (self._records_timers or not self._timers.pending)

    # The regular tick

    def tick(self) -> None:
        own = self._own
        if self._outbox.has_riders and own.monotonic >= self._flush_at:
            self._outbox.flush_riders()
        self._timeout.tick()
        self._was_replaying = self.is_replaying
        if own.stop is not None or not (self._options.is_async or self._replay.waiting) or not self._was_replaying:
            return
        if not self._timeout.is_over(self._replay.next_turn(own.run)) or self._is_busy_in_a_thread():
            return
        is_on_a_timer = not self.sees_timers or bool(self._timers.pending)
        verdict = self._timeout.verdict(is_on_a_timer, self._records_timers and self.sees_timers)
        found = self._last_new or "no further call"
        if verdict == "hurry":
            self._timeout.hurry(replay.mismatch(self._replay.expected(own.run), found))
        elif verdict == "block":
            self._block(found)

    @property
    def wants_ticks(self) -> bool:
        return self._outbox.has_riders or self._was_replaying
