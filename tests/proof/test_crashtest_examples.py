"""A sample of the crash test on the examples. Without `--sample`, the same commands sweep them whole."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from surefoot.testing import MockProvider

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_quickstart_survives_one_crash_and_two(victims):
    report = victims.sweep([sys.executable, EXAMPLES / "quickstart.py"], double=True, sample=4, check=True)
    assert any(", then " in trial.point and trial.verdict != "not reached" for trial in report.trials)
    assert report.counted_by == ["the mock provider"]


@pytest.fixture(scope="module")
def comparison():
    return runpy.run_path(str(EXAMPLES / "comparison" / "compare.py"))


@pytest.mark.usefixtures("large_imports")
def test_the_payables_agent_survives_a_crash_after_its_payment(victims):
    command = [sys.executable, EXAMPLES / "payables" / "agent.py", "--yes"]
    report = victims.sweep(command, at="after apply #1", env={"PAYABLES_LIVE": ""}, check=True)
    assert (report.counts, len(report.effects)) == ({"once": 1}, 2)


@pytest.mark.parametrize(
    ("framework", "provider", "at", "verdict"),
    [
        ("surefoot", "plain", "after apply #2", "parked"),
        ("temporal", "plain", "lost-reply #2", "parked"),
        ("dbos", "plain", "after apply #2", "duplicated"),
        ("langgraph", "dedupe", "error-after-apply #2", "once"),
    ],
)
@pytest.mark.usefixtures("large_imports")
def test_the_comparison_still_runs(comparison, victims, framework, provider, at, verdict):
    report = comparison["sweep"](framework, provider, at=at, cwd=victims.folder, timeout=150)
    assert (report.counts, len(report.effects)) == ({verdict: 1}, 3)


@pytest.mark.parametrize("program", ["on_openai_agents.py", "on_openai_agents_dbos.py"])
@pytest.mark.usefixtures("large_imports")
def test_the_comparisons_agents_retry_a_lost_reply_under_its_key(tmp_path, program):
    """One start each, since the SDK is slow to import."""
    with MockProvider("dedupe") as provider:
        provider.intercept = lambda moment, call: moment == "after apply" and len(provider.calls) == 2
        environment = os.environ | {"SUREFOOT_TRIAL_DIR": str(tmp_path), "SUREFOOT_PROVIDER_URL": provider.url}
        subprocess.run([sys.executable, EXAMPLES / "comparison" / program, "--keys"], env=environment, check=True)
    assert (len(provider.calls), [each.path for each in provider.effects]) == (4, ["/refund", "/ticket", "/email"])


def test_the_comparison_joins_equal_rows_and_replaces_its_table_and_nothing_else(comparison):
    def verdicts(framework, provider, faults):
        return {fault: {"once": 3, "lost": 1} if fault == "twice" else {"once": 3} for fault in faults}

    table = comparison["table"](verdicts)
    assert "| honoured | `kill`, `lost-reply`, `slow-reply`, `error-after-apply`, `two-copies` | once |" in table
    assert "| honoured | `twice` | 3 once, 1 lost |" in table
    page = comparison["PAGE"].read_text("utf-8")
    before, after = comparison["with_table"](page, table).split(f"{table}\n")
    assert {line[0] for line in page.removeprefix(before).removesuffix(after).splitlines()} == {"|"}
