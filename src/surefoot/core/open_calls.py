"""The calls of one run that have no outcome yet, and the next thing to do about each.

An open call is always in one of three states. It is busy: a write, a body or a `Perform` will come back to it. It is
held: something about the whole run keeps calls from starting. Or it is resting: until a time, a signal, a child or
room in a limit.
"""

import math
from collections.abc import Iterable

from msgspec import Struct, structs

from surefoot.core import events, failures, holds, moves, permits
from surefoot.core.attempts import Attempts
from surefoot.core.delivery import Delivery
from surefoot.core.errors import NotApplied
from surefoot.core.events import ABSENT, CallEvent, Event, RunRef
from surefoot.core.messages import Append, Perform, Performed, StopRun, Ticket
from surefoot.core.moves import Move, Policy
from surefoot.core.outbox import Outbox
from surefoot.core.ownership import Ownership, blocking
from surefoot.core.phases import STOPS, Stop
from surefoot.core.run import Call, Run, outlives_await

_CLOCK_CHECK_SECONDS = 60.0


class _Open(Struct, eq=False):
    ticket: Ticket
    intended: int = 0  # the attempt whose intent was written, and whose body is yet to start
    admitted: int = 0  # the last attempt that budgets and `max_repeats` let through
    prepared: int = 0  # the last attempt that was given a subprocess
    has_looked: bool = False  # at its child, in this ownership


class OpenCalls:
    def __init__(self, own: Ownership, outbox: Outbox, delivery: Delivery, attempts: Attempts) -> None:
        self._own = own
        self._outbox = outbox
        self._delivery = delivery
        self._attempts = attempts
        self._on_child: dict[RunRef, set[int]] = {}
        self.open: dict[int, _Open] = {}
        self.held: dict[int, None] = {}
        self.resting: dict[int, float] = {}  # until when, by the wall clock
        self.next_check: float | None = None  # for the effects that it has left unknown

    def add(self, ticket: Ticket) -> None:
        call = self.open[ticket.number] = _Open(ticket)
        self._advance(call)

    def written(self, append: Append, is_permitted: bool) -> None:
        if (call := self.open.get(append.call)) is not None:
            if not is_permitted and append.renews_from is None:
                call.intended = 0
            elif append.job is not None and call.intended:  # it asked its limits, and may have been queued
                recorded = self._own.run.calls.get(append.call)
                call.intended = call.intended if recorded and len(recorded.attempts) == call.intended else 0
            if append.admits and is_permitted:
                call.admitted = append.admits
            self._advance(call)

    def performed(self, done: Performed) -> None:
        call = self.open.get(done.ticket.number)
        if call is None:  # the run was aborted
            return
        call.has_looked = done.ticket.number in self._own.run.children
        if done.stop is not None:
            self._own.begin_stop(done.stop)
        if done.write is None:
            self._advance(call)
        else:
            self._outbox.write(structs.replace(done.write, call=done.ticket.number))

    def hear(self, news: Iterable[Event]) -> None:
        """Look again at the calls that these events concern."""
        for event in news:
            if isinstance(event, CallEvent) or type(event) is events.Invited:
                self.revisit([event.call])
            elif type(event) is events.Blocked:
                self.revisit_all()
            elif type(event) is events.Nudged:
                self.revisit(self._on_child.pop(event.child, ()))
            elif type(event) is events.Answered or type(event) is events.HeldBy:
                self.revisit(self.resting)
            if type(event) is events.Signalled or type(event) is events.Detached:
                waits = self._own.run.waits
                self.revisit(number for number in self.resting if number in waits and self._own.run.inbox)

    def may_be_replaced(self, run: Run, news: Iterable[Event]) -> bool:
        """Whether another deploy may have made a step of the same name in place of one that is still open here."""
        by_name = [run.calls[number] for number, open in self.open.items() if open.ticket.spec.by_name]
        names = {call.site.name for call in by_name if call.outcome is None}
        others = (each.call for each in news if isinstance(each, CallEvent) and each.call not in self.open)
        return bool(names) and any(run.calls[number].site.name in names for number in others)

    def revisit(self, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            if number in self.held or number in self.resting:
                self.held.pop(number, None)
                self.resting.pop(number, None)
                self._advance(self.open[number])

    def revisit_all(self) -> None:
        self.revisit([*self.held, *self.resting])

    def tick(self) -> None:
        self.revisit(number for number, until in self.resting.items() if until <= self._own.now)
        if self.resting:
            self._wake_at(min(self.resting.values()))

    def release_held(self) -> None:
        """Calls that are settling an unknown effect wait only for the replay, and the others for that effect too."""
        if not self._delivery.unmatched and not self._outbox.barriers:
            run = self._own.run
            self.revisit(self.held if moves.may_start(run) else self.held.keys() & run.troubled.keys())

    # The next thing to do

    def _advance(self, open: _Open) -> None:
        ticket, own = open.ticket, self._own
        call, policy = own.run.calls.get(ticket.number), ticket.spec.policy
        if open.intended and call is not None:  # another owner may have taken the run to its next generation
            assert policy is not None
            self._send(open, call, policy)
        elif (call is not None and call.outcome is not None) or not self._is_wanted(ticket, call):
            self._close(ticket)
        elif self._delivery.unmatched or self._outbox.barriers:
            self.held[ticket.number] = None
        elif policy is not None:
            self._advance_work(open, call, policy)
        elif (saw := own.run.stuck_on.get(ticket.spec.child)) is not None:  # type: ignore[arg-type]
            own.begin_stop(StopRun(Stop.PARKED if saw == "unknown" else Stop.BLOCKED))
            self._close(ticket)
        elif not moves.may_start(own.run):
            self._hold(ticket)
        elif ticket.spec.kind in ("wait", "sleep"):
            self._advance_wait(ticket, call)
        elif (call is not None and call.child is not None) or self._is_admitted(open, call):
            child = ticket.spec.child
            is_awaited = child in own.run.awaiting
            if child is not None and is_awaited and open.has_looked:
                self._on_child.setdefault(child, set()).add(ticket.number)
                self._rest(ticket, math.inf)
            else:
                self._outbox.send(Perform(ticket, call, is_awaited=is_awaited))

    def _is_wanted(self, ticket: Ticket, call: Call | None) -> bool:
        own = self._own
        if own.stop is None:
            return not (ticket.cancelled or own.has_returned) or outlives_await(ticket.site.kind)
        may_settle = STOPS[own.stop.reason].unknown_effects != "leave" and not own.is_interrupted
        return may_settle and call is not None and call.is_unknown and not self._delivery.unmatched

    def _close(self, ticket: Ticket) -> None:
        del self.open[ticket.number]
        self._delivery.answer(ticket.number)

    def _hold(self, ticket: Ticket) -> None:
        """Wait for an unknown effect. If a blocking call has the loop that settling needs, stop and replay instead."""
        self.held[ticket.number] = None
        if self._delivery.blocked_in is not None and self._delivery.has_loop:
            self._own.begin_stop(StopRun(Stop.PARKED if self._own.run.cancelled_at is None else Stop.CANCELLED))

    def _is_admitted(self, open: _Open, call: Call | None) -> bool:
        """Whether the rules in `holds` let the next attempt start. If not, the call is now busy or resting."""
        run, ticket, number = self._own.run, open.ticket, len(call.attempts) + 1 if call else 1
        if not holds.needs_admission(run):
            return True
        if not holds.is_held(run) if ticket.spec.uses else open.admitted == number:  # limits are asked along with them
            return True
        if run.blocked:
            self._own.begin_stop(StopRun(Stop.BLOCKED))
            self._close(ticket)
        elif holds.is_held(run):
            self._rest(ticket, math.inf)
        else:
            self._outbox.write(Append(call=ticket.number, admits=number, admitting=ticket))
        return False

    def _rest(self, ticket: Ticket, until: float) -> None:
        self.resting[ticket.number] = until
        self._wake_at(until)

    def _wake_at(self, until: float) -> None:
        """An alarm ignores the wall clock, which may be set or may run on while the machine sleeps."""
        delay = max(until - self._own.now, 0.001)
        self._outbox.wake_by(self._own.monotonic + min(delay, max(_CLOCK_CHECK_SECONDS, delay / 4)))

    def _write(self, event: CallEvent) -> None:
        self._outbox.write(Append((event,), event.call))

    # Steps and effects

    def _advance_work(self, open: _Open, call: Call | None, policy: Policy) -> None:
        own, ticket = self._own, open.ticket
        move = moves.next_move(own.run, call, policy, own.now)
        if call is not None and not (call.awaited or call.attempts) and (ticket.spec.uses or call.is_postponed):
            self._close(ticket)  # its await was cancelled before a limit let it start
        elif move is Move.START and not moves.may_start(own.run):
            self._hold(ticket)
        elif move is Move.START or move is Move.RESEND:
            if move is Move.RESEND or self._is_admitted(open, call):
                self._start(open, call, policy)
        elif not isinstance(move, Move):
            if own.stop is not None and STOPS[own.stop.reason].unknown_effects != "settle":
                self._leave_unknown(ticket, call, policy)
            else:
                self._rest(ticket, move)
        elif move is Move.ASK:
            self._outbox.send(Perform(ticket, call))
        elif move is Move.CLEAR:
            assert call is not None
            self._write(events.Settled(call.number, attempt=len(call.attempts), outcome="not_applied"))
        elif move is Move.FAIL:
            assert call is not None
            failure = next(each.failure for each in reversed(call.attempts) if each.failure)
            if own.run.start.undoes:  # the original is still applied, so a person has to know
                own.begin_stop(blocking(f"the undo {call.site.name} failed: {failure}", call.number))
                self._close(ticket)
            else:
                self._write(events.Failed(call.number, failure=failure))
        else:
            own.begin_stop(StopRun(Stop.PARKED if move is Move.PARK else Stop.BLOCKED))
            self._leave_unknown(ticket, call, policy)

    def _leave_unknown(self, ticket: Ticket, call: Call | None, policy: Policy) -> None:
        due = moves.next_check(self._own.run, call, policy, self._own.now) if call and call.is_unknown else None
        self.next_check = min(filter(None, (self.next_check, due)), default=None)
        self._close(ticket)

    def _start(self, open: _Open, call: Call | None, policy: Policy) -> None:
        own, ticket = self._own, open.ticket
        number = len(call.attempts) + 1 if call else 1
        if ticket.spec.is_isolated and open.prepared != number:
            open.prepared = number
            self._outbox.send(Perform(ticket, call, prepares=True))
        elif ticket.site.kind == "effect":
            intent, is_first = ticket.spec.intent, number == 1
            intent = structs.replace(
                intent,
                call=ticket.number,
                site=None if call else ticket.site,
                attempt=number,
                key=moves.next_key(own.run, call, ticket.site),
                arguments=intent.arguments if is_first else ABSENT,
                schema=intent.schema if is_first else ABSENT,
            )
            if ticket.spec.uses:
                return self._ask_limits(open, intent)
            open.intended = number
            self._write(intent)
        elif ticket.spec.uses:
            site = None if call else ticket.site
            self._ask_limits(
                open, events.Began(ticket.number, site, attempt=number, at=own.now, deadline=policy.deadline)
            )
        elif own.monotonic >= own.lease_until:
            self._outbox.write(Append(call=ticket.number, renews_from=own.monotonic))
        else:
            self._attempts.start(ticket, policy, number, _may_retry_stall(call), "", ABSENT)

    def _ask_limits(self, open: _Open, start: events.Intent | events.Began) -> None:
        own, ticket = self._own, open.ticket
        wait = permits.wait_of(own.run, ticket.number)
        if own.run.blocked:  # its wait would have been a deadlock
            own.begin_stop(StopRun(Stop.BLOCKED))
            self._close(ticket)
        elif wait is not None and (wait.invited is None or wait.invited > own.now):
            self._rest(ticket, wait.invited or math.inf)
        else:
            open.intended = start.attempt
            is_resend = (call := own.run.calls.get(ticket.number)) is not None and call.is_unknown
            admits = start.attempt if holds.needs_admission(own.run) and not is_resend else 0
            job = ticket.spec.admission(start)
            self._outbox.write(Append(call=ticket.number, job=job, admits=admits, admitting=ticket))

    def _send(self, open: _Open, call: Call, policy: Policy) -> None:
        """The intent is synced, but its commit may have been held up. So every condition is checked again."""
        own, ticket, number = self._own, open.ticket, open.intended
        is_wanted = own.stop is None or (own.stop.reason is Stop.PARKED and not own.is_interrupted)
        if is_wanted and own.monotonic >= own.lease_until:
            self._outbox.write(Append(call=ticket.number, renews_from=own.monotonic))
            return
        open.intended = 0
        if ticket.site.kind == "step" and self._is_wanted(ticket, call):
            self._attempts.start(ticket, policy, number, _may_retry_stall(call), "", ABSENT)
        elif (
            is_wanted
            and call.intent
            and own.run.cancelled_at is None
            and moves.may_send(own.run, call, policy, own.now)
        ):
            may_retry = _may_retry_stall(call)
            self._attempts.start(ticket, policy, number, may_retry, call.intent.key, own.run.arguments_of(call))
        else:
            unsent = failures.capture(NotApplied("This attempt was called off before it was sent."))
            self._write(events.Raised(call.number, attempt=number, verdict="void", failure=unsent))

    # Waits and sleeps

    def _advance_wait(self, ticket: Ticket, call: Call | None) -> None:
        own, spec = self._own, ticket.spec
        if call is None or call.waiting is None:
            until = None if spec.seconds is None else own.now + spec.seconds
            self._write(structs.replace(spec.waiting, call=ticket.number, site=ticket.site, until=until))
        elif own.run.inbox and (signal := own.run.signal_for(call)):
            self._outbox.send(Perform(ticket, call, signal))
        elif call.waiting.until is not None and call.waiting.until <= own.now:
            self._write(events.Woke(ticket.number))
        else:
            self._rest(ticket, math.inf if call.waiting.until is None else call.waiting.until)


def _may_retry_stall(call: Call | None) -> bool:
    return call is None or all(each.gave_up != "stall" for each in call.attempts[call.round_start :])
