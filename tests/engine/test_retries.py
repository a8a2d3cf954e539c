"""`retry_if` and `declined=`: when another attempt follows, how soon, and under which key."""

from datetime import timedelta

import pytest

import surefoot
from surefoot import Invalid, NotApplied, OutcomeUnknown


class Declined(Exception):
    pass


def scripted(register, clock, *script, **options):
    """Raises or returns each item in turn. `seen` has the time and the key of each attempt."""
    remaining, seen = list(script), []

    @register(name="call", **options)
    def call():
        seen.append((clock.monotonic(), surefoot.current().key))
        if isinstance(item := remaining.pop(0), Exception):
            raise item
        return item

    return call, seen


def under_a_worker(app, clock, call, seconds):
    with app.worker():
        handle = app.workflow(name="flow")(lambda: call()).start("id")
        clock.advance(seconds)
    return handle


def keys_of(seen):
    """0 for the first key, 1 for the second, and so on."""
    distinct = list(dict.fromkeys(key for _, key in seen))
    return [distinct.index(key) for _, key in seen]


@pytest.mark.parametrize("answer", [False, None, "soon", -1])
def test_a_no_or_a_senseless_answer_stops_the_retries(clock, app, answer):
    call, seen = scripted(app.step, clock, OSError("400"), "fine", retries=5, retry_if=lambda error: answer)
    assert (under_a_worker(app, clock, call, 10).status(), len(seen)) == ("failed", 1)


@pytest.mark.parametrize("pause", [20, 20.0, timedelta(seconds=20)])
def test_a_duration_is_waited_out_by_whoever_owns_the_run_next(clock, app, pause):
    call, seen = scripted(app.step, clock, OSError("429"), "fine", retries=1, retry_if=lambda error: pause)
    handle = under_a_worker(app, clock, call, 5)
    assert (handle.status(), handle.describe()["reason"]) == ("waiting", "to retry call (call 1)")
    with app.worker():
        clock.advance(30)
    assert handle.result() == "fine" and 20 <= seen[1][0] - seen[0][0] < 21


def test_the_backoff_has_jitter_and_the_retries_are_still_counted(clock, sqlite_app):
    call, seen = scripted(sqlite_app.step, clock, *[OSError()] * 99, retries=1, backoff=8, retry_if=lambda error: True)
    flow = sqlite_app.workflow(name="flow")(lambda: call())
    with sqlite_app.worker():
        handles = [flow.start(str(number)) for number in range(10)]
        clock.advance(15)
    pauses = [
        max(times) - min(times) for key in {key for _, key in seen} for times in [[t for t, k in seen if k == key]]
    ]
    assert len(seen) == 20 and {each.status() for each in handles} == {"failed"}
    assert all(6 <= round(pause, 6) <= 10.2 for pause in pauses) and max(pauses) - min(pauses) > 0.5


def test_retry_if_never_turns_an_unknown_outcome_into_a_resend(clock, app):
    call, seen = scripted(app.effect, clock, TimeoutError(), "again", retries=5, retry_if=lambda error: True)
    assert (under_a_worker(app, clock, call, 60).status(), len(seen)) == ("unknown", 1)


def test_a_no_ends_the_resends_of_an_unknown_effect_and_a_lookups_no_does_not_revive_them(clock, app):
    call, seen = scripted(app.effect, clock, TimeoutError(), "again", dedupe_window=3600, retry_if=lambda error: False)

    @call.lookup(settle=1)
    def find():
        raise NotApplied

    assert (under_a_worker(app, clock, call, 60).status(), len(seen)) == ("failed", 1)


def test_a_pause_that_would_outlast_the_keys_window_parks_at_once(clock, app):
    call, seen = scripted(app.effect, clock, TimeoutError(), "again", dedupe_window=100, retry_if=lambda error: 500)
    assert (under_a_worker(app, clock, call, 1).status(), len(seen)) == ("unknown", 1)


def test_a_result_that_cannot_be_stored_is_not_retried(clock, app):
    call, seen = scripted(app.step, clock, object(), "fine", retries=5)
    assert (under_a_worker(app, clock, call, 10).status(), len(seen)) == ("failed", 1)


@pytest.mark.parametrize("wrong", [OSError, "transient"])
def test_retry_if_takes_a_function(sqlite_app, wrong):
    with pytest.raises(Invalid, match="retry_if= takes a plain function of the error"):
        sqlite_app.step(retry_if=wrong)(lambda: None)


def test_a_decline_is_not_retried_and_a_later_try_has_a_new_key(clock, app):
    script = NotApplied(), Declined("no funds"), Declined("still none"), "paid"
    call, seen = scripted(app.effect, clock, *script, retries=5, backoff=0, declined=Declined)
    for message in ("no funds", "still none"):
        with pytest.raises(Declined, match=message):
            call.once("id")
    assert (call.once("id"), keys_of(seen)) == ("paid", [0, 0, 1, 2])
    assert app.get("id").describe()["calls"][0]["key"] == seen[-1][1]


def test_a_new_key_starts_its_own_window(clock, app):
    call, seen = scripted(
        app.effect, clock, Declined(), TimeoutError(), "paid", backoff=0, dedupe_window=100, declined=Declined
    )
    handle = under_a_worker(app, clock, call, 1)
    clock.shift(1000)
    handle.retry()
    with app.worker():
        clock.advance(1)
    assert (handle.result(), keys_of(seen)) == ("paid", [0, 1, 1])


def test_a_persons_word_is_not_enough_for_a_new_key(clock, app):
    call, seen = scripted(app.effect, clock, TimeoutError(), Declined(), "paid", declined=Declined)
    with pytest.raises(OutcomeUnknown):
        call.once("id")
    app.get("id").resolve("not_applied")
    with pytest.raises(Declined):
        call.once("id")
    assert (call.once("id"), keys_of(seen)) == ("paid", [0, 0, 0])


def test_a_declined_resend_leaves_the_first_attempt_unknown_and_says_so(sqlite_app, clock):
    call, _ = scripted(
        sqlite_app.effect, clock, TimeoutError(), Declined(), backoff=0, dedupe_window=100, declined=Declined
    )
    with pytest.raises(OutcomeUnknown, match="an earlier attempt got no answer") as raised:
        call.once("id")
    assert "declined=" not in str(raised.value)


def test_an_error_that_is_only_listed_in_raises_parks_and_says_what_to_declare(sqlite_app, clock):
    call, _ = scripted(sqlite_app.effect, clock, Declined(), raises=Declined)
    with pytest.raises(OutcomeUnknown, match=r"not_applied=.*declined="):
        call.once("id")


def test_an_observer_is_told_which_effect_is_unknown(store, clock):
    seen = []
    call, _ = scripted(surefoot.App(store, observers=[seen.append]).effect, clock, TimeoutError())
    with pytest.raises(OutcomeUnknown):
        call.once("id")
    [update] = [each for each in seen if each.kind == "unknown"]
    assert (update.call, update.name, update.attempt) == (1, "call", 1) and "may or may not" in update.message


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ExceptionGroup("tasks", [ExceptionGroup("inner", [Declined("422")])]), "Declined: 422. A person"),
        (Invalid("a second write"), "Invalid: a second write. A person"),
    ],
)
def test_an_unknown_effect_names_a_groups_error_and_gives_no_advice_to_list_ours(app, clock, error, told):
    @app.effect
    def pay():
        raise error

    with pytest.raises(OutcomeUnknown, match=told):
        pay.once("id")
