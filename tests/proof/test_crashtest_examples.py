"""A sample of the crash test on the examples. Without `--sample`, the same commands sweep them whole."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("example", ["quickstart.py", "support_agent/batch.py"])
def test_an_example_survives_one_crash_and_two(victims, example):
    report = victims.sweep([sys.executable, EXAMPLES / example], double=True, sample=4, check=True)
    assert any(", then " in trial.point and trial.verdict != "not reached" for trial in report.trials)
    assert report.counted_by == ["the mock provider"]


@pytest.mark.parametrize(
    ("package", "provider", "verdict"),
    [("surefoot", "plain", "parked"), ("dbos", "plain", "duplicated"), ("langgraph", "dedupe", "once")],
)
def test_the_comparison_still_runs(victims, package, provider, verdict):
    sweep = runpy.run_path(str(EXAMPLES / "comparison" / "compare.py"))["sweep"]
    report = sweep(package, provider, at="after apply #2", env=victims.environment, cwd=victims.folder, timeout=150)
    assert (report.counts, len(report.effects)) == ({verdict: 1}, 3)


def test_the_comparison_replaces_its_table_and_nothing_else():
    script = runpy.run_path(str(EXAMPLES / "comparison" / "compare.py"))
    page = script["PAGE"].read_text("utf-8")
    before, after = script["with_table"](page, "NEW TABLE").split("NEW TABLE\n")
    replaced = page.removeprefix(before).removesuffix(after).splitlines()
    assert [line[0] for line in replaced] == ["|"] * (2 + len(script["FRAMEWORKS"]) * len(script["PROVIDERS"]))
