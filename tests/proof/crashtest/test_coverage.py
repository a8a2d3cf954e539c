"""A pass needs a trial between each effect and its record, and says what it left out."""

import pytest

import surefoot
from surefoot.proof.crashtest import syscalls
from tests.support.victims import verdicts

needs_strace = pytest.mark.skipif(bool(syscalls.why_unavailable()), reason=syscalls.why_unavailable())

LEDGER = "cat $SUREFOOT_TRIAL_DIR/ledger"
NO_WINDOW = "No trial fell between an effect and its record"
TO_A_PORT = """
    line = _socket.socket()
    line.connect(("127.0.0.1", {port}))
    os.write(line.fileno(), b"POST /pay HTTP/1.0\\r\\n\\r\\n")
    line.recv(1)
"""


def with_routes(victims, program, *routes, **options):
    (victims.folder / "routes.toml").write_text("".join(f"[[route]]\n{route}\n" for route in routes))
    return victims.sweep(program, routes="routes.toml", **{"faults": ["kill"]} | options)


def is_unproven(report, words):
    return not report.passed and not report.failures and words in report.unproven[0]


def test_one_effect_that_was_tried_does_not_vouch_for_another(victims):
    program = """
        post("/refund", key="k")
        if not os.path.exists("done"):
            append("ledger", "mailed")
            append("done")
    """
    report = victims.sweep(program, provider="dedupe", observe=LEDGER)
    assert report.counts == {"once": 2} and report.summary.startswith("Not proven")
    assert is_unproven(report, f"{NO_WINDOW}, so a repeat would not have shown: what --observe shows as mailed")


@needs_strace
def test_syncs_after_the_record_are_no_evidence(victims):
    program = "os.path.exists('done') or (post('/refund'), append('done', sync=True))"
    assert is_unproven(victims.sweep(program, points=["sync"]), f"{NO_WINDOW}, so a repeat would not have shown: POST")


@needs_strace
def test_an_observed_effect_whose_write_cannot_be_found_is_unproven(victims, fake, tmp_path):
    url = fake(lambda request, body: (tmp_path / "paid").touch() or (200, {}))
    program = f"\n    os.path.exists('done') and sys.exit(){TO_A_PORT.format(port=url.rpartition(':')[2])}"
    program += "    os.symlink('.', 'done'); append('log', sync=True)"
    report = victims.sweep(program, points=["sync"], reset="rm -f paid", observe="ls paid")
    assert is_unproven(report, "what --observe shows as paid")


def test_a_sample_always_holds_a_window(victims):
    for seed in range(4):
        assert verdicts(victims.sweep("post('/refund')", sample=1, seed=seed)) == {"after apply #1": "duplicated"}


def test_a_fault_that_a_sample_did_not_draw_is_not_said_to_have_no_point(victims):
    assert "which the sample left out" in str(victims.sweep("post('/refund')", sample=1, faults=["kill", "lost-reply"]))


def test_a_step_whose_effect_nobody_sees_does_not_pass(victims):
    program = """
        import surefoot
        app = surefoot.App()
        app.workflow(name="flow")(app.step(name="pay")(lambda: append("ledger"))).run("r")
    """
    assert is_unproven(victims.sweep(program, sample=1), "No effect was seen")


def test_a_report_says_what_was_not_tried(victims):
    routes = ["match = 'POST /refund'\nkeys = 'honoured'\nidentity = 'order'", "match = 'POST /mail'"]
    program = "post('/refund', 'order=7&cents=1200', key=time.strftime('refund-%Y%m%d'))"
    report = with_routes(victims, program, *routes, faults=["kill", "twice"])
    assert report.passed
    for left_out in ("lost-reply, slow-reply", "kinds sync", "--double", "in cents", "POST /mail", "holds the time"):
        assert left_out in str(report).partition("Not tried: ")[2]


@needs_strace
def test_a_pass_names_what_it_could_not_have_seen(victims, fake):
    refund = f"match = 'POST /refund'\nkeys = 'honoured'\nupstream = '{fake(lambda request, body: (200, {}))}'"
    program = "post('/sms'); post('/refund', key='k'); append('state')"
    sms = "match = 'POST /sms'\neffect = false\nreply = '{}'"
    report = with_routes(victims, program, refund, sms, points=["provider", "sync"], sample=1)
    assert report.passed
    assert "a repeat of POST /sms" in str(report).partition("Not tried: ")[2]


def test_a_program_with_no_timeout_outwaits_a_slow_reply(victims):
    report = victims.sweep("post('/refund')", faults=["slow-reply"], timeout=8)
    assert report.counts == {"once": 1} and report.not_tried[0].startswith("a reply slower than 2 s")


class TestRequestsThatAreNotCounted:
    KEYED = "match = 'POST /refund'\nkeys = 'honoured'"

    def test_one_that_matches_no_route_stops_the_test(self, victims):
        program = "post('/refund', key='k')\ntry: post('/mail')\nexcept AssertionError: pass"
        with pytest.raises(surefoot.Invalid, match=r"No route matches POST /mail at \$SUREFOOT_PROVIDER_URL"):
            with_routes(victims, program, self.KEYED)

    def test_one_that_only_a_recovery_sends_fails_its_trial(self, victims):
        program = "runs = runs_so_far()\npost('/refund', key='k')\ntry: runs > 1 and post('/mail')\nexcept Exception: 0"
        [trial] = with_routes(victims, program, self.KEYED, at="after apply #1").trials
        assert (trial.verdict, trial.reason) == ("diverged", "no route matches POST /mail at $SUREFOOT_PROVIDER_URL")

    @needs_strace
    def test_going_round_the_proxy_is_no_pass(self, victims, fake):
        url = fake(lambda request, body: (200, {}))
        program = "\n    post('/refund', key='k')" + TO_A_PORT.format(port=url.rpartition(":")[2])
        report = with_routes(victims, program, self.KEYED, f"match = 'POST /pay'\nenv = 'BANK'\nupstream = '{url}'")
        assert is_unproven(report, f"connected to {url} directly")

    def test_an_effect_that_the_fake_always_refuses_is_no_pass(self, victims, fake):
        mail = f"match = 'POST /mail'\nupstream = '{fake(lambda request, body: (404, {}))}'"
        program = "post('/refund', key='k')\ntry: post('/mail')\nexcept AssertionError: pass"
        assert is_unproven(with_routes(victims, program, self.KEYED, mail), "POST /mail was refused by the upstream")

    def test_a_fake_that_hangs_up_is_named(self, victims, fake):
        url = fake(lambda request, body: None)
        with pytest.raises(surefoot.Invalid, match=f"The upstream {url} did not answer POST /refund"):
            with_routes(victims, "post('/refund')", f"{self.KEYED}\nupstream = '{url}'")

    def test_a_misspelt_identity_is_refused(self, victims):
        with pytest.raises(surefoot.Invalid, match=r"`identity` .* names 'ordr'.*fields are: order"):
            with_routes(victims, "post('/refund', 'order=7')", self.KEYED + "\nidentity = ['ordr']")


def test_at_most_allows_that_many_and_no_more(victims):
    route = "match = 'POST /status'\nat_most = 2"
    report = with_routes(victims, "post('/status', 'paid')", route, at="after apply #1")
    assert report.passed and report.trials[0].effects == ["/status paid"] * 2
    again = with_routes(victims, "post('/status', 'paid')", route, at="after apply #1, then after apply #1")
    assert again.counts == {"duplicated": 1}


def test_one_key_for_two_requests_loses_the_second_with_no_fault(victims):
    program = "post('/refund', '7', key='k')\ntry: post('/refund', '8', key='k')\nexcept AssertionError: pass"
    assert verdicts(victims.sweep(program, provider="dedupe")) == {"clean run": "lost"}
