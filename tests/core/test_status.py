import msgspec
import pytest

from surefoot.core import chain, events, status
from surefoot.core.listing import Head
from surefoot.core.status import Pulse, WorkerReport
from tests.support.histories import (
    CANCEL,
    CHILD,
    DIED,
    LOST,
    RECLAIM,
    SUSPEND,
    awaiting,
    began,
    cases,
    failed,
    finished,
    history,
    intent,
    owned,
    raised,
    returned,
    settled,
    signalled,
    unknown,
    waiting,
)

PARK = [events.Parked(), events.Released(why="parked")]
STALL = events.Stalled(1, attempt=1)
MAYBE = "effect (call 1) may or may not have happened"

# The events after a claim; then the status, part of the reason, whether a person should look, and when it is due.
LISTINGS = {
    "owned": ([], "running", "", False, None),
    "its owner is gone": ([LOST], "queued", "", False, 0),
    "succeeded": ([finished()], "succeeded", "", False, None),
    "failed": ([failed(), finished(1)], "failed", "ValueError: bad", False, None),
    "a second attempt": ([raised("failed"), began(2)], "running", "retrying step (call 1)", True, None),
    "stalled": ([began(), STALL], "stalled", "step (call 1) is making no progress", True, None),
    "resumed": ([began(), STALL, events.Resumed(1, attempt=1)], "running", "", False, None),
    "its owner is settling an effect": (unknown(), "running", "settling effect (call 1)", True, None),
    "unknown after a crash, so the next owner tries": ([intent(), LOST], "unknown", MAYBE, True, 0),
    "parked": ([*unknown(), *PARK], "unknown", MAYBE, True, None),
    "parked while another effect pauses before its resend": (
        [*unknown(window=100), *unknown(call=2), events.Parked()],
        "unknown",
        "(call 2) may or may not",
        True,
        None,
    ),
    "a former owner's receipt just before a release": (
        [intent(), LOST, RECLAIM, returned(), SUSPEND],
        "queued",
        "",
        False,
        0,
    ),
    "a person's word just before a release": ([*unknown(), settled("applied"), SUSPEND], "queued", "", False, 0),
    "its own receipt before a release": ([intent(), returned(), SUSPEND], "waiting", "asleep", False, None),
    "resolved": ([*unknown(), *PARK, settled("applied")], "queued", "", False, 0),
    "a child's effect is unknown": ([*awaiting("unknown"), *PARK], "unknown", "in run 'child'", True, None),
    "blocked": ([events.Blocked(reason="why"), LOST], "blocked", "why", True, None),
    "lacking a result": ([intent(), returned(problem="big")], "blocked", "could not be stored: big", True, None),
    "a child is blocked": ([*awaiting("blocked"), SUSPEND], "blocked", "'child' is blocked", True, None),
    "waiting in its caller": ([waiting()], "waiting", "for 'go'", True, None),
    "waiting beside a step": ([waiting(), began(call=2)], "running", "", False, None),
    "suspended": ([waiting(), SUSPEND], "waiting", "for 'go'", True, None),
    "until its first limit": ([waiting(until=9), waiting("", 2, until=7), SUSPEND], "waiting", "for 'go'", True, 7),
    "asleep": ([waiting("", until=7), SUSPEND], "waiting", "asleep", False, 7),
    "answered": ([waiting(), SUSPEND, signalled()], "queued", "", False, 0),
    "signalled for something else": ([waiting(), SUSPEND, signalled("other")], "waiting", "for 'go'", True, None),
    "waiting for a child": ([*awaiting("waiting"), SUSPEND], "waiting", "for run 'child'", False, None),
    "nudged by it": ([*awaiting("waiting"), SUSPEND, events.Nudged(child=CHILD)], "queued", "", False, 0),
    "cancelled and stopped": ([began(), CANCEL, DIED], "cancelled", "", False, None),
    "cancelled, perhaps not stopped": ([began(), CANCEL, LOST], "cancelled", "not been seen to stop", False, None),
    "cancelled during an effect": ([intent(), CANCEL], "running", "an effect is still in flight", False, None),
    "a cancel does not hide an unknown effect": ([*unknown(), CANCEL, *PARK], "unknown", MAYBE, True, None),
    "a finding outlasts the end": (
        [*unknown(), intent(2), returned(2), finished(), returned(1)],
        "succeeded",
        "duplicate",
        True,
        None,
    ),
}


@pytest.mark.parametrize(("story", "expected", "reason", "attention", "due"), **cases(LISTINGS))
def test_listings(story, expected, reason, attention, due):
    summary = status.summarize(owned(*story))
    assert (summary.status, summary.attention, summary.due) == (expected, attention, due)
    assert reason in summary.reason and bool(reason) == bool(summary.reason)


def test_a_run_that_only_its_caller_can_resume_is_never_due():
    summary = status.summarize(history(portable=False))
    assert (summary.status, summary.due) == ("queued", None) and "call it again" in summary.reason


def head_with(summary, pulse=b""):
    known = {"key": chain.Key("default", "run", "id"), "summary": summary, "progress": pulse}
    return Head(**dict.fromkeys(Head._fields) | known)


def worker(workflow="flow", busy=0, idle_for=0):
    return WorkerReport([workflow], lease=10, concurrency=2, busy=busy, idle_for=idle_for)


WORKERS = {
    "none": ([], "no worker is running"),
    "a stranger": ([worker("other")], "no worker knows the workflow 'flow'"),
    "frozen": ([worker(idle_for=5)], "its worker is alive but taking no work; it has waited 12 s"),
    "full": ([worker(busy=2), worker("other")], "every worker is busy; it has waited 12 s"),
    "one has room": ([worker(busy=2), worker()], ""),
}


@pytest.mark.parametrize(("workers", "reason"), **cases(WORKERS))
def test_why_a_run_that_is_due_is_not_taken(workers, reason):
    summary = status.summarize(history())
    assert status.as_seen(summary, head_with(summary), workers, now=12).reason == reason


@pytest.mark.parametrize(("now", "expected"), [(14.9, "running"), (15, "stalled")])
def test_a_reader_sees_a_stall_that_a_frozen_owner_has_not_recorded(now, expected):
    summary = status.summarize(owned(began()))
    head = head_with(summary, msgspec.json.encode([Pulse(1, 1, "step", progressed=5, deadline=10)]))
    assert status.as_seen(summary, head, [], now).status == expected


def test_what_needs_a_person_is_listed_first():
    names = ["parked", "blocked", "stalled", "suspended", "asleep", "owned", "its owner is gone", "succeeded"]
    ranks = [status.urgency(status.summarize(owned(*LISTINGS[name][0]))) for name in names]
    assert ranks == sorted(set(ranks))
