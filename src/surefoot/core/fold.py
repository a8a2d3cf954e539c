"""What each event does to a run. Every process reaches its view of a run through these functions alone.

Writers append facts and may race: a result can arrive after its attempt was given up, or after a person spoke. The
fold decides, from the order of the log, which result is accepted and which is only evidence.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Raw, structs

from surefoot.core import budgets, codec, errors, events, failures, generations, holds, permits, repeats, rewind
from surefoot.core.chain import Inconsistent
from surefoot.core.events import CallEvent, Event, RunRef
from surefoot.core.run import Attempt, Call, Outcome, Run, Signal, Turn, is_approval

_NULL = Raw(codec.NULL)
_QUIET = frozenset((events.Intent, events.Noted, events.Began, events.Fired))
_ASKING = frozenset((events.Queued, events.Invited, events.Admitted))


def begin(ref: RunRef, event: Event, time: float) -> Run:
    if isinstance(event, events.Continued):
        return generations.begin(ref, event, time)
    if not isinstance(event, events.Started):
        raise Inconsistent("a run must begin with run.started")
    return Run(ref, event, created=time, changed=time, latest=time)


def apply(run: Run, event: Event, time: float) -> None:
    if not is_quiet(run, event):
        run.changed = time
    run.revision += 1
    if time > run.latest:
        run.latest = time
    if not isinstance(event, CallEvent):
        _RUN_RULES[type(event)](run, event, time)
        if run.permits:
            permits.refresh(run, run.calls.get(getattr(event, "call", 0)) if type(event) in _ASKING else None)
        return
    call = run.edit(event.call)
    if call is None:
        if event.site is None:
            raise Inconsistent(f"call {event.call} was never made")
        call = run.calls[event.call] = Call(event.call, event.site, run.revision, time, recorded=time)
    _CALL_RULES[type(event)](run, call, event, time)
    _reindex(run, call)
    if run.permits:
        permits.refresh(run, call)


def is_quiet(run: Run, event: Event) -> bool:
    """Whether the event leaves the run's listing as it is, so that it can be appended without a look at it."""
    kind = type(event)
    if kind is events.Returned:
        call = run.calls.get(event.call)  # type: ignore[attr-defined]
        if event.problem or (call is not None and call.outcome is not None):  # type: ignore[attr-defined]
            return False
    elif kind not in _QUIET:
        return False
    if run.permits and len(run.permits) > (permits.WHOLE_RUN in run.permits):
        return False
    return run.owner is not None and not (run.troubled or run.waits or run.start.once or run.cancelled_at is not None)


def _reindex(run: Run, call: Call) -> None:
    attempts = call.attempts
    last = attempts[-1] if attempts else None
    is_running = last is not None and last.state == "running"
    if is_running:
        run.in_flight[call.number] = call
    elif run.in_flight:
        run.in_flight.pop(call.number, None)
    if call.outcome is not None and not (run.troubled or run.waits or run.children):
        return
    is_open = call.outcome is None and (call.awaited or call.outlives_await)
    is_troubled = is_open and last is not None and (len(attempts) > 1 or not is_running or last.stalled_at is not None)
    for index, belongs in (
        (run.troubled, is_troubled),
        (run.waits, is_open and call.waiting is not None),
        (run.children, is_open and call.child is not None),
    ):
        if belongs:
            index[call.number] = call
        elif index:
            index.pop(call.number, None)


def _conclude(run: Run, call: Call, outcome: Outcome, time: float) -> None:
    call.outcome, call.ended, call.problem = outcome, time, ""
    run.crashes = 0
    if run.start.max_repeats:
        repeats.on_outcome(run, call)
    if run.owner is None:
        run.woken = True
    if call.awaited:
        run.turns.append(Turn(call.number, call.detaches, False, run.revision, time))
    if run.start.once and run.cancelled_at is None:
        run.causes = [call.number]
        _end(run, outcome)


def _end(run: Run, outcome: Outcome) -> None:
    run.end, run.owner, run.blocked = outcome, None, None


# Attempts


def _attempt(run: Run, call: Call, number: int, began: float) -> Attempt:
    if number == len(call.attempts) + 1:
        call.attempts += (Attempt(number, run.fence, began),)
        if began < call.began:
            call.began = began
        call.asked = None
    elif not 1 <= number <= len(call.attempts):
        raise Inconsistent(f"call {call.number} has no attempt {number}")
    return call.attempts[number - 1]


def _began(run: Run, call: Call, event: events.Began, time: float) -> None:
    _attempt(run, call, event.attempt, event.at).deadline = event.deadline


def _intent(run: Run, call: Call, event: events.Intent, time: float) -> None:
    _attempt(run, call, event.attempt, time).deadline = event.deadline
    if call.intent is None:
        call.intent = event
    elif event.key != call.intent.key:
        call.intent = structs.replace(event, arguments=call.intent.arguments, schema=call.intent.schema)
        call.key_start = event.attempt - 1


def _returned(run: Run, call: Call, event: events.Returned, time: float) -> None:
    if not event.attempt:  # a child's result, or a read or write of state
        _conclude(run, call, Outcome(event.value), time)
        return
    attempt = _attempt(run, call, event.attempt, event.began or time)
    is_open = call.outcome is None and not call.problem
    if call.site.kind == "effect":
        _report_receipt(run, call, attempt, event.value)
        is_accepted = is_open  # however late, a receipt settles an effect that is still open
    else:
        is_accepted = is_open and attempt.state == "running" and run.cancelled_at is None
    attempt.state, attempt.ended, attempt.stopped = "returned", time, True
    attempt.value, attempt.is_stale = event.value, not is_accepted
    if is_accepted and event.problem:
        call.problem = event.problem
    elif is_accepted:
        _conclude(run, call, Outcome(event.value), time)
        if attempt.fence != run.fence:
            run.woken = True


def _report_receipt(run: Run, call: Call, attempt: Attempt, value: Raw) -> None:
    if attempt.state == "running" and call.outcome is None:
        return
    remedy = "; it came after the run was undone, so see what `surefoot undo` now says" if run.undo else ""
    run.findings += [finding + remedy for finding in _findings_of(call, attempt, value)]


def _findings_of(call: Call, attempt: Attempt, value: Raw) -> Iterator[str]:
    subject = f"{call.site.name} (call {call.number}, attempt {attempt.number})"
    others = [each for each in call.attempts if each.state == "returned"]
    settled = call.settlements[-1] if call.settlements else None
    if attempt.state == "cleared":
        yield f"contradiction: {subject} was applied, after it was declared not applied"
    if any(call.are_distinct(each.value, value) for each in others):
        yield f"duplicate: {subject} has a receipt, and so has attempt {others[0].number}"
    elif settled and settled.outcome == "fail" and call.outcome:
        yield f"contradiction: {subject} was applied, after it was resolved as failed"
    elif settled and len(settled.value) and codec.decode(settled.value) != codec.decode(value):
        yield f"contradiction: {subject} returned {codec.preview(value, 80)}, not the result given for it"


def _raised(run: Run, call: Call, event: events.Raised, time: float) -> None:
    attempt = _attempt(run, call, event.attempt, event.began or time)
    attempt.ended, attempt.stopped = time, True
    if attempt.state == "running" or (attempt.state == "unknown" and event.verdict != "failed"):
        attempt.state = "dropped" if event.verdict == "void" else event.verdict
        attempt.failure, attempt.is_declined = event.failure, event.declined
        attempt.is_final, attempt.pause = event.final, event.pause
    said_applied = call.settlements and call.settlements[-1].outcome == "applied"
    if said_applied and not any(each.state in ("unknown", "returned") for each in call.attempts):
        run.findings.append(f"contradiction: {call.site.name} (call {call.number}) was declared applied, and was not")


def _stalled(run: Run, call: Call, event: events.Stalled | events.Resumed, time: float) -> None:
    _attempt(run, call, event.attempt, time).stalled_at = time if isinstance(event, events.Stalled) else None


def _gave_up(run: Run, call: Call, event: events.GaveUp, time: float) -> None:
    attempt = _attempt(run, call, event.attempt, time)
    _abandon(call, attempt, event.why, time)
    attempt.stopped |= event.killed


def _abandon(call: Call, attempt: Attempt, why: str, time: float) -> None:
    if attempt.state != "running":
        return
    attempt.gave_up, attempt.ended = why, time
    attempt.state = "unknown" if call.site.kind == "effect" else "failed" if why == "timeout" else "dropped"
    if why == "timeout":
        over = TimeoutError(f"{call.site.name} was over its time cap after {time - attempt.began:.3g} s.")
        attempt.failure = failures.capture(over)


def _asked(run: Run, call: Call, event: events.Asked, time: float) -> None:
    call.asked = event


def _settled(run: Run, call: Call, event: events.Settled, time: float) -> None:
    call.settlements += (event,)
    if event.by:
        call.recheck, call.parks, run.woken = "", 0, True
    if run.owner is None:
        run.woken, run.timers_from = True, None
    if event.outcome == "not_applied":
        for attempt in call.attempts:
            attempt.state = "cleared" if attempt.state == "unknown" else attempt.state
        call.round_start = len(call.attempts) if event.by else call.round_start
        return
    outcome = Outcome(event.value if len(event.value) else _NULL)
    if event.outcome == "fail":
        message = f"{call.site.name} was resolved as failed by {event.by}. It may still have been applied. {event.note}"
        outcome = Outcome(failure=failures.capture(errors.StepFailed(message.strip(), message=message.strip())))
    if run.blocked and run.blocked.call == call.number:
        run.blocked = None
    if call.outcome is None:
        _conclude(run, call, outcome, time)
    else:  # a result that the code could not read is replaced
        call.outcome = outcome
        run.end = run.end and outcome


# Calls of any kind


def _failed(run: Run, call: Call, event: events.Failed, time: float) -> None:
    if call.outcome is None:
        call.is_undone = event.is_undone
        _conclude(run, call, Outcome(failure=event.failure), time)
    elif call.is_rewound and call.child is not None:  # the child was undone before the same call came for its result
        call.outcome = Outcome(failure=event.failure)


def _noted(run: Run, call: Call, event: events.Noted, time: float) -> None:
    call.outcome, call.ended = Outcome(event.value), time


def _detached(run: Run, call: Call, event: events.Detached, time: float) -> None:
    place = len(run.turns) if event.turn is None else event.turn
    run.turns.insert(place, Turn(call.number, call.detaches, True, run.revision, time, max(time - call.began, 0.0)))
    call.detaches += 1
    call.awaited = False
    if call.answer:  # the workflow never saw it, so it is not consumed
        run.inbox = dict(sorted((run.inbox | {call.answer.revision: call.answer}).items()))
        call.answer = None
    for signal in [each for each in run.inbox.values() if each.event.to == call.number]:
        if is_approval(call):  # its answer is for no other request
            run.set_aside.append((run.inbox.pop(signal.revision), "its approval was withdrawn"))
        else:
            run.inbox[signal.revision] = signal._replace(event=structs.replace(signal.event, to=None))


def _attached(run: Run, call: Call, event: events.Attached, time: float) -> None:
    call.awaited, call.is_rewound = True, False
    if not call.detaches:  # after a retry or a rewind, this is where the workflow makes the call
        call.revision, call.made_after = run.revision, max(next(reversed(run.calls)), run.first_call - 1)
    if run.unclaimed:
        rewind.claim(run, call)
    if call.outcome is not None:
        run.turns.append(Turn(call.number, call.detaches, False, run.revision, time))


def _waiting(run: Run, call: Call, event: events.Waiting, time: float) -> None:
    call.waiting = event
    if event.approval:
        run.approvals.add(call.site.name)


def _woke(run: Run, call: Call, event: events.Woke, time: float) -> None:
    outcome = Outcome(_NULL)
    if event.signal is not None:
        call.answer = _take_signal(run, event.signal)
        outcome = Outcome(call.answer.event.value)
    elif call.site.kind == "wait":
        outcome = Outcome(failure=failures.capture(TimeoutError(f"No signal {call.site.name!r} came in time.")))
    _conclude(run, call, outcome, time)


def _take_signal(run: Run, revision: int) -> Signal:
    if revision not in run.inbox:
        raise Inconsistent(f"there is no unconsumed signal at revision {revision}")
    return run.inbox.pop(revision)


def _called(run: Run, call: Call, event: events.Called, time: float) -> None:
    call.child, call.child_workflow = event.child, event.workflow


# The run and its owner


def _claimed(run: Run, event: events.Claimed, time: float) -> None:
    if event.fence != run.fence + 1 or run.owner is not None:
        raise Inconsistent(f"fence {event.fence} does not follow the release of fence {run.fence}")
    run.owner, run.fence = event.owner, event.fence
    run.released, run.wakes_at, run.parked, run.woken = "", None, False, False
    _stop_awaiting(run, run.stuck_on if event.keeps_awaiting else run.awaiting)
    run.recheck_at = None
    for call in _edit(run, run.troubled):
        call.asked = None
        if event.rechecks and call.is_unknown:
            if not _was_parked(call):  # it was in flight when its run parked
                call.parked_after = len(call.attempts)
            call.recheck = "worker"
    # To the workflow's clock, whatever came while nobody was running it comes now.
    run.began = run.began or time
    if run.times_out is None and run.start.timeout is not None:
        run.times_out = time + run.start.timeout
    run.timers_from = run.timers_from or time
    run.turns[run.played :] = [structs.replace(turn, time=time) for turn in run.turns[run.played :]]


def _edit(run: Run, numbers: Iterable[int]) -> list[Call]:
    return [call for number in list(numbers) if (call := run.edit(number))]


def _stop_awaiting(run: Run, children: Iterable[RunRef]) -> None:
    for child in list(children):
        run.awaiting.pop(child, None)
        run.stuck_on.pop(child, None)


def _released(run: Run, event: events.Released, time: float) -> None:
    _let_go(run, event.why, time)
    run.wakes_at = event.until
    if event.played is not None:
        run.played = event.played
    if event.why in ("parked", "blocked"):  # the time that a person takes is not the workflow's
        run.timers_from = None


def _let_go(run: Run, why: str, since: float, is_dead: bool = False) -> None:
    for call in _edit(run, run.in_flight | run.troubled):
        for attempt in call.attempts:
            _abandon(call, attempt, "lost", since)
            if attempt.fence == run.fence and not attempt.stopped:
                attempt.ended = max(since, attempt.ended or since)  # it held the lease until now
                attempt.stopped = is_dead
        _reindex(run, call)
    run.owner, run.released, run.played = None, why, len(run.turns)
    run.crashes += why in ("lost", "crashed")


def _parked(run: Run, event: events.Parked, time: float) -> None:
    run.parked, run.recheck_at = True, event.until
    for call in _edit(run, run.troubled):
        if call.is_unknown and call.number not in run.in_flight:
            call.recheck, call.parked_after = "", len(call.attempts)
            call.parks += bool(event.until)
            call.first_parked = call.first_parked or run.revision


def _rechecked(run: Run, event: events.Rechecked, time: float) -> None:
    run.parked, run.recheck_at = False, None
    for call in _edit(run, run.troubled):
        if _was_parked(call):
            call.recheck, call.parked_after = "person", len(call.attempts)


def _was_parked(call: Call) -> bool:
    """One that a crash has only just left unknown is settled in full, and not merely checked."""
    return call.is_unknown and (bool(call.recheck) or call.parked_after == len(call.attempts))


def _blocked(run: Run, event: events.Blocked, time: float) -> None:
    run.blocked = event


def _cancel_requested(run: Run, event: events.CancelRequested, time: float) -> None:
    if run.cancelled_at is None:
        run.cancelled_at, run.cancelled_by = time, event.by


def _finished(run: Run, event: events.Finished, time: float) -> None:
    _let_go(run, "finished", time)
    run.causes = event.causes
    _end(run, Outcome(event.value, event.failure))


def _retried(run: Run, event: events.Retried, time: float) -> None:
    """Go on from the failed call. Calls made since keep their outcomes, but need not be made again."""
    if run.start.undoes and run.blocked and (refused := run.edit(run.blocked.call or 0)):
        refused.round_start = len(refused.attempts)
    if run.start.undoes and run.start.once and run.cancelled_at is not None:
        _resume_reversal(run)
        return
    causes = [run.calls[number] for number in run.causes if run.end and number in run.calls]
    run.reopen()
    _stop_awaiting(run, run.awaiting)
    numbers = {call.number for call in causes}
    awaits = {turn.call: turn.nth for turn in run.turns if turn.call in numbers}  # the last of each
    first = next((index for index, turn in enumerate(run.turns) if awaits.get(turn.call) == turn.nth), None)
    if first is None:
        return
    cut = run.turns[first].revision
    if run.turns[first].is_cancel:  # the timer that cancelled it has to run out again
        while first and run.turns[first - 1].timer:
            first -= 1
    undone = [turn for turn in run.turns[first:] if not turn.timer]
    del run.turns[first:]
    _edit(run, run.calls)
    for turn in undone:
        call = run.calls[turn.call]
        call.awaited, call.detaches = run.start.once, min(call.detaches, turn.nth)
        has_failed = call.outcome is not None and call.outcome.failure is not None
        if (has_failed and call.number in numbers) or (not call.outlives_await and (turn.is_cancel or has_failed)):
            _reopen(run, call, time)
    for call in run.calls.values():
        if call.revision > cut or (call.outcome is None and call.waiting):
            call.awaited = False
        _reindex(run, call)


def _resume_reversal(run: Run) -> None:
    """The one cancel that can be taken back. An outcome that came after it now ends the run."""
    run.reopen()
    run.cancelled_at, run.cancelled_by = None, ""
    if (call := run.calls.get(1)) and call.outcome is not None:
        run.causes = [call.number]
        _end(run, call.outcome)


def _reopen(run: Run, call: Call, time: float) -> None:
    call.outcome, call.waiting, call.child, call.round_start = None, None, None, len(call.attempts)
    if outcome := call.outcome_if_reopened:
        _conclude(run, call, outcome, time)


def _rewound(run: Run, event: events.Rewound, time: float) -> None:
    if event.call not in run.calls:
        raise Inconsistent(f"call {event.call} was never made")
    for call in rewind.on_rewound(run, event):
        _reindex(run, call)


def _reached(run: Run, event: events.Reached, time: float) -> None:
    run.nested[event.child] = (event.call, run.revision)
    run.unclaimed.pop(event.child, None)


def _dropped(run: Run, event: events.Dropped, time: float) -> None:
    run.start = structs.replace(run.start, rewound=tuple(dict.fromkeys((*run.start.rewound, event.run))))


def _signalled(run: Run, event: events.Signalled, time: float) -> None:
    run.inbox[run.revision] = Signal(run.revision, time, event)
    if event.id is not None:
        run.signal_ids.add(event.id)


def _fired(run: Run, event: events.Fired, time: float) -> None:
    run.turns.insert(event.turn, Turn(0, 0, False, run.revision, event.at, timer=event.timer))
    repeats.on_timer(run, event.timer)


def _awaiting(run: Run, event: events.Awaiting, time: float) -> None:
    _stop_awaiting(run, [event.child])
    run.awaiting[event.child] = event.saw
    if event.saw != "waiting":
        run.stuck_on[event.child] = event.saw


def _told(run: Run, event: events.Told, time: float) -> None:
    for watcher in event.watchers:
        run.watchers.pop(watcher, None)


def _nudged(run: Run, event: events.Nudged, time: float) -> None:
    run.woken = True
    _stop_awaiting(run, [event.child])


def _asking(run: Run, event: events.Queued | events.Invited | events.Admitted, time: float) -> None:
    if event.call and event.call not in run.calls:
        raise Inconsistent(f"call {event.call} was never made")
    if isinstance(event, events.Invited):
        if permits.wait_of(run, event.call) is None:
            raise Inconsistent("it was invited by a limit that it was not waiting for")
    elif event.call == permits.WHOLE_RUN:
        run.uses = event.uses
    run.permits[event.call] = permits.after(run.permits.get(event.call), event, time, run.fence)


def _started_again(run: Run, event: events.Started, time: float) -> None:
    raise Inconsistent("a run starts only once")


_CALL_RULES: dict[type[Event], Callable[[Run, Call, Any, float], None]] = {
    events.Began: _began,
    events.Intent: _intent,
    events.Returned: _returned,
    events.Raised: _raised,
    events.Stalled: _stalled,
    events.Resumed: _stalled,
    events.GaveUp: _gave_up,
    events.Asked: _asked,
    events.Settled: _settled,
    events.Failed: _failed,
    events.Noted: _noted,
    events.Detached: _detached,
    events.Attached: _attached,
    events.Waiting: _waiting,
    events.Woke: _woke,
    events.Spent: budgets.on_spent,
    events.Called: _called,
    events.Allowed: lambda run, call, event, time: setattr(call, "is_allowed", True),
    events.Postponed: lambda run, call, event, time: setattr(call, "is_postponed", True),
}
_RUN_RULES: dict[type[Event], Callable[[Run, Any, float], object]] = {
    events.Started: _started_again,
    events.Claimed: _claimed,
    events.OwnerLost: lambda run, event, time: _let_go(run, "lost", event.since, event.is_dead),
    events.Released: _released,
    events.Parked: _parked,
    events.Rechecked: _rechecked,
    events.Blocked: _blocked,
    events.Retried: _retried,
    events.CancelRequested: _cancel_requested,
    events.Flagged: lambda run, event, time: run.findings.append(event.reason),
    events.Fired: _fired,
    events.Finished: _finished,
    events.Continued: generations.apply,
    events.Signalled: _signalled,
    events.SetAside: lambda run, event, time: run.set_aside.append((_take_signal(run, event.signal), event.reason)),
    events.Charged: budgets.on_charged,
    events.Held: holds.on_held,
    events.Holding: holds.on_holding,
    events.HeldBy: holds.on_held_by,
    events.Answered: holds.on_answered,
    events.Awaiting: _awaiting,
    events.Watched: lambda run, event, time: run.watchers.update({event.by: event}),
    events.Told: _told,
    events.Nudged: _nudged,
    events.Reached: _reached,
    events.Shared: lambda run, event, time: setattr(run, "users", (*run.users, event.run)),
    events.Rewound: _rewound,
    events.Dropped: _dropped,
    events.Undone: lambda run, event, time: setattr(run, "undo", event.run),
    events.Queued: _asking,
    events.Invited: _asking,
    events.Admitted: _asking,
}
