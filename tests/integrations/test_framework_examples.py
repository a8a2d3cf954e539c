"""The same agent without and with Surefoot, killed by `surefoot crashtest` just after its refund was applied."""

import difflib
import json
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.parametrize("framework", ["pydantic-ai", "langgraph", "adk"])


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def test_three_lines_are_changed(framework):
    plain, guarded = ((EXAMPLES / framework / name).read_text().splitlines() for name in ("plain.py", "guarded.py"))
    added = [line for line in difflib.ndiff(plain, guarded) if line.startswith("+ ") and line[2:]]
    assert len(added) == 3


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("program", "verdict"), [("plain.py", "duplicated"), ("guarded.py", "parked")])
def test_only_the_plain_agent_refunds_twice(programs, framework, program, verdict):
    options = ["--at", "after apply #1", "--json", "--", sys.executable, EXAMPLES / framework / program]
    out, err = programs.start("-m", "surefoot", "crashtest", *options).communicate(timeout=390)
    assert out, err
    assert [trial["verdict"] for trial in json.loads(out)["trials"]] == [verdict]
