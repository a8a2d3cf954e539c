import pytest
from msgspec import Raw

from surefoot import Conflict, Invalid, NotFound
from surefoot.core import commands, events, scheduling
from surefoot.core.events import RunRef
from tests.support.histories import (
    CANCEL,
    LOST,
    RETRY,
    SUSPEND,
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

BLOCK = events.Blocked(reason="why")
PARKED = [*unknown(), LOST]
UNSTORED = [intent(), returned(problem="big"), LOST]
TWO_WAITS = [waiting(details=Raw(b"1")), waiting(call=2, details=Raw(b"2"))]


def retry(run):
    return [commands.retry(run, "ann")]


def cancel(run):
    return commands.cancel(run, "ann")


def signal(name="go", now=0):
    return lambda run: commands.signal(run, name, Raw(b"1"), "ann", now)


def resolve(outcome, call=None, attempt=None, value=None):
    result = Raw(value) if value else events.ABSENT
    return lambda run: [commands.resolve(run, outcome, "ann", call=call, attempt=attempt, value=result)]


ACCEPTED = {
    "retry a failed run": ([failed(), finished(1)], retry, [RETRY]),
    "retry a blocked run": ([BLOCK, LOST], retry, [RETRY]),
    "cancel": ([], cancel, [CANCEL]),
    "cancel again": ([intent(), CANCEL], cancel, []),
    "signal early": ([], signal(), [signalled()]),
    "signal a wait by name": ([waiting()], signal(), [signalled(to=1)]),
    "signal a wait by id": (TWO_WAITS, signal("go#2"), [signalled(to=2)]),
    "signal identical waits in turn": ([waiting(), waiting(call=2), signalled(to=1)], signal(), [signalled(to=2)]),
    "signal at the last moment": ([waiting(until=5)], signal(now=5), [signalled(to=1)]),
    "signal a name that looks like an id": ([waiting()], signal("order#1"), [signalled("order#1")]),
    "resolve as applied": (PARKED, resolve("applied", value=b"7"), [settled("applied", value=b"7")]),
    "resolve the attempt that was seen": (PARKED, resolve("not_applied", 1, 1), [settled("not_applied")]),
    "resolve after a cancel": ([*PARKED, CANCEL], resolve("fail"), [settled("fail")]),
    "supply a missing result": (UNSTORED, resolve("applied", value=b"7"), [settled("applied", value=b"7")]),
    "replace an unreadable result": (
        [intent(), returned(), events.Blocked(reason="why", call=1), LOST],
        resolve("applied", value=b"7"),
        [settled("applied", value=b"7")],
    ),
}


@pytest.mark.parametrize(("story", "command", "expected"), **cases(ACCEPTED))
def test_accepted(story, command, expected):
    assert command(owned(*story)) == expected


REFUSED = {
    "retry a running run": ([], retry, Conflict, "Only a failed or blocked"),
    "retry an unknown effect": (PARKED, retry, Conflict, "could repeat an effect"),
    "retry without a result": (UNSTORED, retry, Conflict, "could repeat an effect"),
    "retry before the owner lets go": ([BLOCK], retry, Conflict, "still finishing"),
    "cancel an ended run": ([finished()], cancel, Conflict, "nothing to cancel"),
    "signal a cancelled run": ([waiting(), CANCEL], signal(), Conflict, "nothing to signal"),
    "signal too late": ([waiting(until=5)], signal(now=6), Conflict, "timed out"),
    "signal an answered id": ([waiting(), signalled(to=1)], signal("go#1"), Conflict, "is over"),
    "signal one of two by name": (TWO_WAITS, signal(), Conflict, "'go#1', 'go#2'"),
    "resolve with another word": (PARKED, resolve("done"), Invalid, "must be one of"),
    "resolve as failed with a result": (PARKED, resolve("fail", value=b"7"), Invalid, "only with the outcome"),
    "resolve a missing call": (PARKED, resolve("applied", call=9), NotFound, "no call 9"),
    "resolve an earlier attempt": ([*unknown(), *unknown(2)], resolve("fail", 1, 1), Conflict, "1, found 2"),
    "resolve one of two": ([intent(), intent(call=2), LOST], resolve("applied"), Conflict, "Name one"),
    "resolve during a resend": ([*unknown(), intent(2)], resolve("applied"), Conflict, "alive and still in"),
    "resolve a settled effect": ([intent(), returned()], resolve("applied", value=b"7"), Conflict, "nothing to"),
    "deny a receipt": (UNSTORED, resolve("not_applied"), Conflict, "has a receipt"),
}


@pytest.mark.parametrize(("story", "command", "error", "message"), **cases(REFUSED))
def test_refused(story, command, error, message):
    with pytest.raises(error, match=message):
        command(owned(*story))


@pytest.mark.parametrize(("workflow", "fingerprint"), [("other", "f"), ("flow", "other")])
def test_an_id_is_bound_to_its_first_call(workflow, fingerprint):
    commands.check_same_call(history(), "flow", "f", "{}")
    with pytest.raises(Conflict, match=r"bound to flow\(\{\}\)"):
        commands.check_same_call(history(), workflow, fingerprint, "{}")


@pytest.mark.parametrize(("story", "limit"), [([], 5), ([waiting()], 50)], ids=["working", "waiting"])
def test_a_run_that_keeps_dying_is_blocked(story, limit):
    def after(deaths):
        lives = [each for life in range(deaths) for each in (events.Claimed(owner="a", fence=life + 2), LOST)]
        return scheduling.before_claim(owned(*story, SUSPEND, *lives), scheduling.Claimant(*[False] * 5))

    assert after(limit - 1) == [] and f"died {limit} times" in after(limit)[0].reason


LONE_EFFECTS = {
    "refused": ([intent(), raised("not_applied"), failed()], True),
    "resolved as failed": ([*unknown(), settled("fail")], False),
    "applied": ([intent(), returned()], False),
}


@pytest.mark.parametrize(("story", "expected"), **cases(LONE_EFFECTS))
def test_a_lone_effect_is_tried_afresh_only_if_it_certainly_did_nothing(story, expected):
    assert commands.is_retried_by_calling_again(owned(*story, once=True)) is expected


@pytest.mark.parametrize(
    ("saw", "now", "expected"),
    [
        ("waiting", "waiting", False),
        ("waiting", "queued", False),
        ("queued", "running", False),
        ("unknown", "running", False),
        ("waiting", "succeeded", True),
        ("waiting", "unknown", True),
        ("unknown", "queued", True),
        ("blocked", "waiting", True),
    ],
)
def test_which_changes_of_a_child_wake_its_parent(saw, now, expected):
    assert commands.is_news(now, saw) is expected


@pytest.mark.parametrize(
    ("tenant", "id", "expected"),
    [
        ("default", "a", "surefoot show a --json"),
        ("acme", "a b; c", "surefoot show 'a b; c' --json --tenant acme"),
        ("default", "-a", "surefoot show --json -- -a"),
        ("default", "a\x1b'", r"surefoot show $'a\x1b\x27' --json"),
    ],
)
def test_a_suggested_command_is_safe_to_paste(tenant, id, expected):
    assert commands.command("show", RunRef(tenant, id), "--json") == expected


def test_a_signal_by_name_does_not_overtake_one_that_the_open_wait_has_yet_to_take():
    run = owned(signalled(), waiting())
    [by_name], [by_id] = (commands.signal(run, name, Raw(b"2"), "ann", 0.0) for name in ("go", "go#1"))
    assert (by_name.to, by_id.to) == (None, 1)
