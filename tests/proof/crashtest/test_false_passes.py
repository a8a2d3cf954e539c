"""Programs that repeat, lose or change something where it is easy to overlook. None may pass."""

import os

import pytest

from surefoot.proof.crashtest import syscalls
from tests.support.victims import verdicts

KEYED = "post('/refund', key='k')\n"


def judged(victims, program, at="after apply #1", **options):
    [trial] = victims.sweep(program, provider="dedupe", at=at, **options).trials
    return trial.verdict, trial.reason


@pytest.mark.parametrize(
    ("write", "verdict", "words"),
    [
        ("app.state('wallet').add('cents', -1200)", "diverged", "state wallet: cents: -2400"),
        ("app.stream('ledger').append('paid', 1200)", "duplicated", "stream ledger: paid 1200"),
        ("runs_so_far() > 1 or (post('/refund', key='k'), app.stream('ledger').append('paid', 1200))", "lost", "paid"),
        ("app.stream('ledger').append('paid', 1200, id='order-7')", "once", ""),
    ],
)
def test_states_and_streams_are_compared(victims, write, verdict, words):
    found, reason = judged(victims, f"import surefoot\napp = surefoot.App()\n{write}\n{KEYED}")
    assert found == verdict and words in reason


def test_an_id_that_is_made_again_no_longer_ties_two_effects_together(victims):
    program = """
        order = os.urandom(8).hex()
        if not os.path.exists("created"):
            post("/orders", order)
            append("created")
        post("/charge", f"1200 cents for {order}")
    """
    verdict, reason = judged(victims, program, "before apply #2")
    assert verdict == "diverged" and "one value in the clean run" in reason
    assert judged(victims, program, "before apply #1") == ("once", "")


def test_an_effect_that_passes_the_provider_by_is_counted_by_its_entries(victims):
    program = """
        import surefoot
        app = surefoot.App()
        app.effect(name="email")(lambda: None).once(os.urandom(8).hex())
        app.effect(name="refund", dedupe_window=600)(lambda: post("/refund", key="k")).once("refund")
    """
    assert judged(victims, program) == ("duplicated", "repeated: email {}")


def test_a_time_that_moves_by_more_than_the_clock_did_diverges(victims):
    program = "post('/book', '09:00:00' if runs_so_far() == 1 else '17:00:00')"
    assert judged(victims, program, "before apply #1")[0] == "diverged"


def test_binary_bodies_are_told_apart(victims):
    program = """
        import urllib.request
        urllib.request.urlopen(os.environ["SUREFOOT_PROVIDER_URL"] + "/pay", bytes([0x80 + runs_so_far()]))
    """
    assert judged(victims, program, "before apply #1")[0] == "diverged"


def test_a_parked_run_does_not_excuse_a_blocked_one(victims):
    program = """
        import contextlib, surefoot
        app, runs = surefoot.App(), runs_so_far()
        quote = app.step(name="quote")(lambda runs: None)
        refund = app.effect(name="refund")(lambda: post("/refund"))
        pay = app.step(name="pay")(lambda: refund.once("refund"))
        with contextlib.suppress(surefoot.Error):
            app.workflow(name="flow")(lambda: [quote(runs), pay()]).run("r")
        refund.once("refund")
    """
    assert judged(victims, program)[0] == "stuck"


class TestObserving:
    def test_work_that_is_done_and_still_queued_diverges(self, victims):
        program = f"first = runs_so_far() == 1\n{KEYED}open('jobs', 'w' if first else 'a').write('paid\\n')"
        jobs = '"$SUREFOOT_TRIAL_DIR/jobs"'
        verdict, reason = judged(victims, program, reset=f"echo queued > {jobs}", observe=f"cat {jobs}")
        assert verdict == "diverged" and "queued" in reason

    @pytest.mark.parametrize("ending", ["", "sys.exit(75 if os.path.exists('corrupt') else 0)"])
    def test_an_observer_that_fails_in_a_new_way_is_a_finding(self, victims, ending):
        program = f"runs_so_far() == 1 or append('corrupt')\n{KEYED}{ending}"
        observe = 'echo paid; test ! -e "$SUREFOOT_TRIAL_DIR/corrupt"'
        verdict, reason = judged(victims, program, observe=observe, parked_exit=75)
        assert verdict == "diverged" and "--observe exited with status 1" in reason

    def test_a_parked_program_may_leave_nothing_to_observe(self, victims):
        program = f"runs_so_far() == 1 or sys.exit(75)\nappend('orders')\n{KEYED}append('ledger')"
        observe = 'cd "$SUREFOOT_TRIAL_DIR"; cat orders ledger'
        assert judged(victims, program, "before apply #1", observe=observe, parked_exit=75)[0] == "parked"

    def test_a_ledger_of_one_json_line_is_seen_to_repeat_it(self, victims):
        program = f"append('ledger', '{{\"cents\": 1200}}')\n{KEYED}"
        assert judged(victims, program, observe='cat "$SUREFOOT_TRIAL_DIR/ledger"')[0] == "duplicated"


@pytest.mark.skipif(bool(syscalls.why_unavailable()), reason=syscalls.why_unavailable())
def test_with_nothing_to_count_there_is_no_pass(victims):
    report = victims.sweep("append('ledger', 'paid', sync=True)", points=["sync"])
    assert (verdicts(report), report.passed) == ({"fsync #1": "once"}, False)
    assert report.summary.startswith("Nothing was counted") and "give --observe" in report.notes[0]


@pytest.mark.skipif(bool(syscalls.why_unavailable()), reason=syscalls.why_unavailable())
def test_an_observed_effect_that_is_recorded_first_is_lost(victims):
    program = "os.path.exists('done') or (append('done'), append('ledger', 'paid'))"
    report = victims.sweep(program, points=["sync"], observe="cat $SUREFOOT_TRIAL_DIR/ledger")
    assert verdicts(report) == {"after write ledger #1": "once", "before write ledger #1": "lost"}


def test_concurrent_effects_each_get_their_trial_in_whatever_order_they_come(victims, tmp_path):
    """The order is turned round after the clean runs. A trial must follow its request, and not its turn."""
    program = f"""
        runs_so_far() == 1 and append({str(tmp_path / "starts")!r})
        sends = [("/mail", "", None), ("/refund", "", "k")]
        for path, body, key in sends[:: 1 if os.path.getsize({str(tmp_path / "starts")!r}) <= 4 else -1]:
            post(path, body, key)
    """
    report = victims.sweep(program, provider="dedupe", faults=["lost-reply"], jobs=1)
    assert [(trial.detail, trial.verdict) for trial in report.trials] == [
        ("POST /mail", "duplicated"),
        ("POST /refund", "once"),
    ]


@pytest.mark.parametrize(
    ("doubt", "error", "at"),
    [("os.remove('intent')", "sys.exit(75)", "after apply #1"), ("pass", "os.remove('intent')", "lost-reply #1")],
)
def test_an_intent_that_is_cleared_too_soon_shows_in_one_more_run(victims, doubt, error, at):
    program = f"""
        if os.path.exists("intent"):
            {doubt}
            sys.exit(75)
        append("intent")
        try:
            post("/mail")
        except AssertionError:
            {error}
    """
    assert judged(victims, program, at, parked_exit=75, faults=["twice"])[0] == "duplicated"


def test_a_child_that_is_left_to_send_in_the_background_is_waited_for(victims):
    program = f"{KEYED}os.fork() and sys.exit()\ntime.sleep(0.1)\npost('/mail')"
    assert judged(victims, program, "after apply #2", timeout=160) == ("duplicated", "repeated: /mail")


RECOVERIES = {
    "saves in place": (
        """
        key = open("state").read() if os.path.exists("state") else ""
        def save(): open("state", "w").write(key)
        if not key:
            key = os.urandom(8).hex()
            save()
        post("/refund", key=key)
        save()
        """,
        ("duplicated", "repeated: /refund"),
    ),
    "chooses an amount again": (
        """
        cents = 100_000 + int.from_bytes(os.urandom(2), "big")
        for path in ("refund", "mail"):
            if not os.path.exists(path):
                append(path + ".cents", cents)
                post("/" + path, '{"cents": %s}' % open(path + ".cents").readline().strip(), key=path)
                append(path)
        """,
        ("diverged", "which were one value in the clean run"),
    ),
    "forgets an id from a reply": (
        """
        import json, urllib.request
        charge = None
        if not os.path.exists("charged"):
            sent = urllib.request.Request(os.environ["SUREFOOT_PROVIDER_URL"] + "/pay", b"", {"Idempotency-Key": "k"})
            charge = json.load(urllib.request.urlopen(sent))["id"]
            append("charged")
        if not os.path.exists("mailing"):
            append("mailing")
            post("/mail", f"Your receipt: {charge}")
        """,
        ("diverged", "sent None, where the clean run sent an id from a reply"),
    ),
    "goes round the proxy": (
        """
        if runs_so_far() > 1:
            os.environ["SUREFOOT_PROVIDER_URL"] = os.environ["FAKE"]
        post("/refund", key="k")
        """,
        ("diverged", "directly, where effects are not counted"),
    ),
}


@pytest.mark.skipif(bool(syscalls.why_unavailable()), reason=syscalls.why_unavailable())
@pytest.mark.parametrize("name", RECOVERIES)
def test_a_recovery_that_goes_wrong_behind_honoured_keys(victims, fake, name):
    program, (verdict, words) = RECOVERIES[name]
    url = fake(lambda request, body: (200, {"id": f"ch_{os.urandom(8).hex()}"}))
    (victims.folder / "routes.toml").write_text(f"[[route]]\nmatch = 'POST /*'\nkeys = 'honoured'\nupstream = '{url}'")
    options = {"faults": ["kill"], "points": ["provider", "sync"], "env": {"FAKE": url}}
    report = victims.sweep(program, routes="routes.toml", **options)
    assert any(trial.verdict == verdict and words in trial.reason for trial in report.failures), str(report)
