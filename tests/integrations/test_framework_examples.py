"""The same agent without and with Surefoot, killed by `surefoot crashtest` just after an effect was applied."""

import difflib
import json
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
REWORDING = ["openai-agents", "strands", "smolagents"]  # their models word the email, the second effect, anew each time

pytestmark = pytest.mark.usefixtures("large_imports")
each_framework = pytest.mark.parametrize("framework", ["pydantic-ai", "langgraph", "adk", *REWORDING])


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@each_framework
def test_three_lines_are_changed(framework):
    plain, guarded = ((EXAMPLES / framework / name).read_text().splitlines() for name in ("plain.py", "guarded.py"))
    added = [line for line in difflib.ndiff(plain, guarded) if line.startswith("+ ") and line[2:]]
    assert len(added) == 3


@each_framework
@pytest.mark.timeout(400)
@pytest.mark.parametrize(("program", "verdict"), [("plain.py", "duplicated"), ("guarded.py", "parked")])
def test_only_the_plain_agent_acts_twice(programs, framework, program, verdict):
    options = [
        "--at",
        f"after apply #{2 if framework in REWORDING else 1}",
        "--json",
        "--",
        sys.executable,
        EXAMPLES / framework / program,
    ]
    out, err = programs.start("-m", "surefoot", "crashtest", *options).communicate(timeout=390)
    assert out, err
    assert [trial["verdict"] for trial in json.loads(out)["trials"]] == [verdict]


@pytest.mark.parametrize("framework", ["strands", "smolagents"])
def test_a_model_that_rewords_its_email_after_a_lost_reply_sends_one(programs, provider, app, framework):
    provider.intercept = lambda moment, call: (moment, call.path) == ("after apply", "/emails")
    ended = programs.run(EXAMPLES / framework / "guarded.py")
    assert "The tool is held while" in ended.stderr
    [unknown] = app.runs(status="unknown")
    unknown.resolve("applied", result="ok")
    assert "has already been applied" in programs.run(EXAMPLES / framework / "guarded.py").stderr
    assert [call.path for call in provider.effects] == ["/refunds", "/emails"]


def test_pydantic_ai_repeats_no_model_request_after_a_kill(programs, provider, app):
    def kill(moment, call):
        if (moment, call.path) == ("after apply", "/emails"):
            first.kill()
            first.wait()

    provider.intercept = kill
    first = programs.start("-u", EXAMPLES / "pydantic-ai" / "guarded.py")
    printed = first.stdout.read()
    assert first.wait() == -9
    [unknown] = [run for run in app.runs(status="unknown") if run.describe()["once"]]
    unknown.resolve("applied", result="ok")
    printed += programs.run(EXAMPLES / "pydantic-ai" / "guarded.py").stdout
    assert [line[-1] for line in printed.splitlines() if line.startswith("model request")] == ["1", "2", "3"]
    assert [call.path for call in provider.effects] == ["/refunds", "/emails"]
