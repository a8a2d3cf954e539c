"""The harness can fail: every verdict is reached by a real program under a real SIGKILL."""

import pytest

import surefoot
from surefoot.proof.crashtest import syscalls
from tests.support.victims import verdicts

needs_strace = pytest.mark.skipif(bool(syscalls.why_unavailable()), reason=syscalls.why_unavailable())

TWO_EFFECTS = """
    import surefoot
    app = surefoot.App()

    @app.effect(dedupe_window=3600)
    def refund():
        post("/refund", "order-7", surefoot.current().key)

    @app.effect
    def email():
        post("/email", "sorry")

    @app.workflow
    def support():
        refund()
        email()

    support.run("ticket")
"""


def test_receipts_in_memory_duplicate(victims):
    report = victims.sweep("""
        receipts = {}
        for _ in range(2):
            if "refund" not in receipts:
                receipts["refund"] = post("/refund", "order-7")
    """)
    assert verdicts(report) == {"before apply #1": "once", "after apply #1": "duplicated"}
    assert report.failures[0].effects == ["/refund order-7"] * 2
    assert not report.passed


def test_durable_receipts_without_an_intent_duplicate(victims):
    report = victims.sweep("""
        for path in ("refund", "email"):
            if not os.path.exists(path):
                post("/" + path)
                append(path, sync=True)
    """)
    assert [trial.verdict for trial in report.trials] == ["once", "duplicated"] * 2
    assert [trial.reason for trial in report.failures] == ["repeated: /refund", "repeated: /email"]


def test_marking_work_done_before_doing_it_loses_it(victims):
    report = victims.sweep("""
        if not os.path.exists("done"):
            append("done", sync=True)
            post("/refund", "order-7")
    """)
    assert verdicts(report) == {"before apply #1": "lost", "after apply #1": "once"}
    assert report.failures[0].reason == "missing: /refund order-7"


def test_a_rerun_that_sends_something_else_diverges(victims):
    [trial] = victims.sweep("post('/refund', f'{runs_so_far()}00 cents')", at="before apply #1").trials
    assert trial.verdict == "diverged"
    assert trial.reason == "found /refund 200 cents, where the clean run had /refund 100 cents"


def test_a_rerun_that_hangs_is_stuck(victims):
    program = "time.sleep(600) if runs_so_far() > 1 else post('/refund')"
    [trial] = victims.sweep(program, at="after apply #1", timeout=4).trials
    assert (trial.verdict, trial.reason) == ("stuck", "the rerun was still going after 4 s (see --timeout)")


def test_a_rerun_that_fails_is_stuck_whatever_it_prints(victims):
    program = "sys.exit('OutcomeUnknown: Do not retry') if runs_so_far() > 1 else post('/refund')"
    [trial] = victims.sweep(program, at="after apply #1").trials
    assert (trial.verdict, trial.reason) == ("stuck", "the rerun exited with status 1: OutcomeUnknown: Do not retry")


def test_another_framework_can_park_by_an_exit_status(victims):
    program = "sys.exit(75) if runs_so_far() > 1 else post('/refund')"
    assert victims.sweep(program, parked_exit=75).counts == {"parked": 2}


def test_a_point_that_does_not_come_is_not_reached_and_is_no_pass(victims):
    report = victims.sweep("post('/refund')", at="after apply #2")
    assert (report.counts, report.passed) == ({"not reached": 1}, False)


def test_a_program_without_points_does_not_pass(victims):
    report = victims.sweep("pass")
    assert (report.trials, report.passed) == ([], False)
    assert "no crash point" in report.notes[0]


@pytest.mark.parametrize(
    ("provider", "verdict"), [("dedupe", "once"), ("plain", "duplicated"), ("expiring", "duplicated")]
)
def test_a_key_alone_is_as_good_as_the_provider(victims, provider, verdict):
    assert victims.sweep("post('/refund', key='k')", provider=provider, at="after apply #1").counts == {verdict: 1}


def test_surefoot_is_crashed_around_every_commit_and_body_and_passes(victims):
    report = victims.sweep(TWO_EFFECTS, provider="dedupe")
    found = verdicts(report)
    assert set(found.values()) - {"not reached"} == {"once", "parked"}
    assert found["before commit #1"] == found["after commit #1"] == "once"
    assert found["before effect refund #1"] == found["after apply #1"] == found["after effect refund #1"] == "once"
    assert found["before effect email #1"] == found["after apply #2"] == found["after effect email #1"] == "parked"
    assert (
        "email (call 2) may or may not have happened" in next(t for t in report.trials if t.verdict == "parked").reason
    )


def test_surefoot_parks_when_the_outage_outlasts_its_window(victims):
    [trial] = victims.sweep(TWO_EFFECTS, provider="expiring", at="after apply #1").trials
    assert (trial.verdict, trial.effects) == ("parked", ["/refund order-7"])


def test_a_window_that_the_provider_does_not_honour_duplicates(victims):
    assert victims.sweep(TWO_EFFECTS, provider="plain", at="after apply #1").counts == {"duplicated": 1}


def test_parking_does_not_excuse_a_repeat(victims):
    program = "\n    post('/greeting')" + TWO_EFFECTS
    [trial] = victims.sweep(program, provider="dedupe", at="after effect email #1").trials
    assert "OutcomeUnknown" in trial.output
    assert (trial.verdict, trial.reason) == ("duplicated", "repeated: /greeting")


def test_a_run_whose_result_changes_diverges(victims):
    program = """
        import surefoot
        app, runs = surefoot.App(), runs_so_far()
        send = app.effect(name="send")(lambda: post("/send"))
        app.workflow(name="count")(lambda: [send(), runs]).run("r")
    """
    [trial] = victims.sweep(program, at="after commit #1").trials
    assert trial.verdict == "diverged"
    assert "run r succeeded: [null,2]" in trial.reason


def test_double_finds_what_one_crash_cannot(victims):
    program = """
        post("/refund", key="k" if runs_so_far() < 3 else "another")
    """
    assert victims.sweep(program, provider="dedupe").passed
    report = victims.sweep(program, provider="dedupe", double=True)
    assert len(report.trials) == 2 + 4
    assert [trial.point for trial in report.failures] == [
        "before apply #1, then after apply #1",
        "after apply #1, then before apply #1",
        "after apply #1, then after apply #1",
    ]
    assert "--at 'before apply #1, then after apply #1'" in report.failures[0].repeat
    assert victims.sweep(program, provider="dedupe", at=report.failures[0].point).counts == {"duplicated": 1}


def test_a_sample_follows_its_seed_and_says_that_it_is_one(victims):
    program = "for n in range(20): post(f'/{n}', key=f'k{n}')"
    one, same, other = (victims.sweep(program, provider="dedupe", sample=2, seed=seed) for seed in (1, 1, 2))
    assert list(verdicts(one)) == list(verdicts(same)) != list(verdicts(other))
    assert (len(one.trials), one.points) == (2, 40)
    assert "Only 2 of 40 points" in one.notes[0]


def test_fresh_ids_and_times_are_set_aside_but_still_counted(victims):
    program = """
        if not os.path.exists("done"):
            post("/orders/" + os.urandom(8).hex(), f"{time.time():.0f} {os.getcwd()} {os.getpid()} order-7")
            append("done")
    """
    report = victims.sweep(program)
    assert verdicts(report) == {"before apply #1": "once", "after apply #1": "duplicated"}
    assert "/orders/<varies> <time> $SUREFOOT_TRIAL_DIR <varies> order-7" in report.notes[0]


class TestCountingEntries:
    PROGRAM = """
        import surefoot
        app = surefoot.App()
        send = app.effect(name="send", **{options})(lambda to: None)
        send.once({id}, "ada")
    """

    def test_it_says_so_and_sees_a_repeat_under_a_new_id(self, victims):
        program = self.PROGRAM.format(options={}, id="os.urandom(8).hex()")
        report = victims.sweep(program, at="after effect send #1")
        assert (report.counts, report.counted_by) == ({"duplicated": 1}, ["entries into effect bodies"])
        assert "entries into effect bodies were counted" in report.notes[0]

    def test_a_resend_under_a_declared_key_is_no_repeat(self, victims):
        program = self.PROGRAM.format(options={"dedupe_window": 600}, id="'fixed'")
        assert victims.sweep(program, at="after effect send #1").counts == {"once": 1}


@needs_strace
class TestSyncs:
    LEDGER = """
        if not os.path.exists("done"):
            append("ledger", "paid", sync=True)
            append("done", sync=True)
    """

    @pytest.mark.parametrize("observe", ["cat $SUREFOOT_TRIAL_DIR/ledger", "wc -l < $SUREFOOT_TRIAL_DIR/ledger"])
    def test_each_is_a_point_and_observe_counts(self, victims, observe):
        report = victims.sweep(self.LEDGER, points=["sync"], observe=observe)
        assert verdicts(report) == {"fsync #1": "duplicated", "fsync #2": "once"}
        assert [trial.detail for trial in report.trials] == ["ledger", "done"]

    def test_those_that_strace_cannot_single_out_are_owned_up_to(self, victims):
        program = """
            import threading
            append("a", sync=True)
            threading.Thread(target=append, args=("b", "x", True)).start()
        """
        report = victims.sweep(program, points=["sync"])
        assert list(verdicts(report)) == ["fsync #1"]
        assert any("not crash points: 1" in note for note in report.notes)


def test_without_strace_the_report_says_what_was_left_out(victims, monkeypatch):
    monkeypatch.setattr(syscalls, "why_unavailable", lambda: "that needs Linux and strace")
    report = victims.sweep("post('/refund')", points=["provider", "sync"])
    assert len(report.trials) == 2
    assert "needs Linux and strace" in report.notes[0]
    with pytest.raises(surefoot.Invalid, match="cannot be crashed at a sync"):
        victims.sweep("pass", at="fsync #1")


def test_a_parked_run_may_leave_the_world_at_any_state_on_the_way(victims):
    program = """
        import surefoot
        app = surefoot.App()

        @app.effect
        def mark(status):
            with open("status", "w") as file:
                file.write(status)

        app.workflow(name="both")(lambda: [mark("refunded"), mark("closed")]).run("r")
    """
    report = victims.sweep(program, observe="cat $SUREFOOT_TRIAL_DIR/status", at="after effect mark #1")
    assert (report.counts, report.trials[0].effects) == ({"parked": 1}, ["refunded"])


class TestAWorldOutsideTheTrial:
    @pytest.fixture
    def program(self, tmp_path):
        return f"append({str(tmp_path / 'ledger')!r}, 'paid'); post('/refund', key='k')"

    def test_reset_gives_each_trial_a_fresh_one(self, victims, program):
        report = victims.sweep(program, provider="dedupe", reset="rm -f ledger", observe="cat ledger")
        assert [trial.effects for trial in report.failures] == [["/refund", "paid", "paid"]] * 2

    @pytest.mark.parametrize("observe", ["cat ledger", "wc -l < ledger"])
    def test_without_reset_it_is_refused(self, victims, program, observe):
        with pytest.raises(surefoot.Invalid, match=r"still shows what the first clean run did.*--reset"):
            victims.sweep(program, observe=observe)

    def test_a_marker_that_outlives_the_clean_run_is_not_taken_for_lost_work(self, victims, tmp_path):
        marker = repr(str(tmp_path / "done"))
        with pytest.raises(surefoot.Invalid, match=r"Two clean runs disagree.*--reset"):
            victims.sweep(f"os.path.exists({marker}) or (post('/refund'), append({marker}))")


def test_concurrent_effects_in_any_order_are_no_finding(victims):
    program = """
        import asyncio, random, surefoot
        app = surefoot.App()

        @app.effect(dedupe_window=600)
        async def send(number):
            await asyncio.sleep(random.random() / 50)
            await asyncio.to_thread(post, "/send", str(number), surefoot.current().key)

        @app.workflow
        async def fan_out():
            await asyncio.gather(*map(send, range(4)))

        asyncio.run(fan_out.run("r"))
    """
    report = victims.sweep(program, provider="dedupe", points=["provider"], sample=3)
    assert (report.counts, report.points) == ({"once": 3}, 8)
