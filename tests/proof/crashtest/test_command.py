"""The command, its reports, and the pytest fixtures."""

import json
import os
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from surefoot.cli import main
from surefoot.proof.crashtest.options import Options

NAIVE = "post('/refund', 'order-7')"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["crashtest", *arguments])
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    return run


def test_it_warns_first_and_json_is_all_that_it_prints(run, victims):
    done = run("--json", "--", *victims.write(NAIVE))
    report = json.loads(done.stdout)
    assert [(trial["point"], trial["verdict"]) for trial in report["trials"]] == [
        ("before apply #1", "once"),
        ("after apply #1", "duplicated"),
    ]
    assert (done.returncode, report["passed"], report["counts"]) == (1, False, {"once": 1, "duplicated": 1})
    assert "many times, and its effects will really happen" in done.stderr


def test_a_pass_exits_zero(run, victims):
    done = run("--provider", "dedupe", "--", *victims.write("post('/refund', key='k')"))
    assert (done.returncode, done.stdout.splitlines()[-1].partition(" (")[0]) == (0, "Passed: 2 once")


def test_the_printed_command_repeats_the_trial(run, victims):
    command = [*victims.write("post('/refund', sys.argv[1])"), "it's $HOME --json"]
    [printed] = [line for line in run("--reset", "echo 'a b'", "--", *command).stdout.splitlines() if "--at" in line]
    again = run("--json", *shlex.split(printed)[2:])
    [trial] = json.loads(again.stdout)["trials"]
    assert (trial["point"], trial["effects"]) == ("after apply #1", ["/refund it's $HOME --json"] * 2)
    assert trial["repeat"] == printed.strip()


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_the_programs_text_stays_text_in_every_report(run, victims, tmp_path):
    text = "<script>&]]>[bold]\x1b[2J\0"
    program = f"sys.stdout.buffer.write({text.encode()!r} + b'\\xff'); post('/<img>', {text!r})"
    done = run("--html", "report.html", "--junit", "report.xml", "--", *victims.write(program))
    shown = "/<img> <script>&]]>[bold]\\x1b[2J\\x00"
    assert shown in done.stdout

    page = Page((tmp_path / "report.html").read_text())
    assert shown in page.text
    assert "--at 'after apply #1'" in page.text
    assert not page.tags & {"script", "img", "link", "src", "href"}

    suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("2", "1", "0")
    failure = suite.find("testcase[@name='after apply #1']/failure")
    assert (failure.get("type"), failure.get("message")) == ("duplicated", f"duplicated: repeated: {shown}")


def test_reaching_no_point_is_an_error_in_junit_too(run, tmp_path):
    assert run("--junit", "report.xml", "--", "true").returncode == 2
    assert ElementTree.parse(tmp_path / "report.xml").find("testsuite/testcase/error") is not None


@pytest.mark.parametrize("arguments", ["-- false", "--routes absent.toml -- true", "--faults fire -- true"])
def test_an_earlier_pass_is_not_left_in_the_reports(run, tmp_path, arguments):
    for name in ("report.xml", "report.html"):
        (tmp_path / name).write_text("Passed")
    error = run("--junit", "report.xml", "--html", "report.html", *arguments.split()).stderr.splitlines()[-1]
    assert ElementTree.parse(tmp_path / "report.xml").find("testsuite/testcase/error").get("message") == error
    assert error in Page((tmp_path / "report.html").read_text()).text


def test_reports_show_the_field_that_differs_and_the_requests_but_no_credential(run, victims, tmp_path):
    program = """
        import json, urllib.request
        headers = {"Authorization": "Bearer sk-private", "X-Api-Key": "also-private", "Idempotency-Key": "k-7"}
        print(headers, flush=True)
        body = {"note": "sorry " * 50, "echo": "sk-private", "cents": 1200 * runs_so_far()}
        url = os.environ["SUREFOOT_PROVIDER_URL"] + "/refund"
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))
    """
    done = run("--at", "before apply #1", "--html", "r.html", "--junit", "r.xml", "--", *victims.write(program))
    for text in (done.stdout, (tmp_path / "r.html").read_text(), (tmp_path / "r.xml").read_text()):
        assert "/refund has `cents` 2400, where the clean run had 1200" in text
        assert 0 < text.index("[key k-7]: dropped before it was applied; kill") < text.index("[key k-7]: applied")
        assert "private" not in text and "Not tried: " in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--faults kill,fire -- true", "--faults takes some of kill, lost-reply"),
        ("--faults twice --double -- true", "--faults must include kill"),
        ("--at 'lost-reply #1, then fsync #1' -- true", "Only kills can be joined"),
        ("--init routes.toml -- true", "--init takes no value"),
        ("", "Give the command to test"),
        ("-- no-such-program", "'no-such-program' is not a program"),
        ("-- 'python agent.py'", "as separate words"),
        ("--provider stripe -- true", "one of plain, dedupe, expiring"),
        ("--sample 0 -- true", "--sample must be a whole number, 1 or more"),
        ("--jobs -1 -- true", "--jobs must be"),
        ("--timeout nan -- true", "--timeout must be more than zero"),
        ("--points commits -- true", "--points takes some of commit, effect, provider, sync"),
        ("--at 'after lunch #1' -- true", "is not a crash point"),
        ("--at 'after commit' -- true", "is not a crash point"),
        ("--at 'after commit #1, then lunch' -- true", "'lunch' is not a crash point"),
        ("--html missing/report.html -- true", "Cannot write a report to missing/report.html"),
        ("-- sh -c 'echo no key >&2; exit 3'", "The clean run exited with status 3, so nothing was crashed.\nno key"),
        ("-- sh -c 'kill -9 $$'", "The clean run was ended by signal 9"),
        ("-- mkdir made", "the second exited with status 1"),
        ("--timeout 0.2 -- sleep 600", "The clean run was still going after 0.2 s"),
        ("--reset 'echo busy; false' -- true", "--reset must succeed, but it exited with status 1.\nbusy"),
        ("--observe 'cat absent' -- true", "After the clean run, --observe exited with status 1. cat: absent"),
    ],
)
def test_bad_input_is_named(run, arguments, message):
    done = run(*shlex.split(arguments))
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_trials_that_share_a_world_take_turns():
    alone = Options(["true"]).trials_at_once()
    assert Options(["true"], observe="cat $SUREFOOT_TRIAL_DIR/ledger").trials_at_once() == alone
    assert Options(["true"], observe="cat ledger").trials_at_once() == 1
    assert Options(["true"], reset="rm ledger").trials_at_once() == 1
    assert Options(["true"], reset="rm ledger", jobs=3).trials_at_once() == 3


def test_the_fixtures_work_in_a_project_that_only_installed_surefoot(victims, tmp_path):
    (tmp_path / "test_mine.py").write_text(f"""
import os, urllib.request
import surefoot

app = surefoot.App("real.db")

@app.workflow
def nap():
    surefoot.sleep(86400)
    return urllib.request.urlopen(os.environ["SUREFOOT_PROVIDER_URL"] + "/wake", b"").status

def test_a_day_passes(surefoot_store, surefoot_clock, surefoot_provider):
    with app.using(store=surefoot_store), app.worker():
        run = nap.start("nap")
        surefoot_clock.advance(1)
        surefoot_clock.advance(86000)
        assert (run.status(), surefoot_provider.effects) == ("waiting", [])
        surefoot_clock.advance(500)
        assert (run.status(), len(surefoot_provider.effects)) == ("succeeded", 1)

def test_a_naive_agent(surefoot_crashtest):
    surefoot_crashtest({victims.write(NAIVE)!r})
""")
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "no_proxy": "*"}
    command = [sys.executable, "-m", "pytest", "-p", "surefoot", "-q", "test_mine.py"]
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in printed
    assert "duplicated at after apply #1 (POST /refund): repeated: /refund order-7" in printed
    assert not (tmp_path / "real.db").exists()
