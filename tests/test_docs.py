"""The manual's code runs, and its links lead somewhere."""

import json
import re
from pathlib import Path

import pytest

from tests.support.answers import QUIET_SDKS, Answers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLLOWED_ELSEWHERE = {"README.md", "tutorial.md"}  # below, and with its shell commands in tests/cli


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_of(page) and page.name not in FOLLOWED_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_code_runs(page, programs):
    (programs.folder / "page.py").write_text(code_of(page))
    finished = programs.run("page.py")
    assert finished.returncode == 0, finished.stderr


def test_the_readmes_agent_asks_and_refunds_once_when_run_twice(programs):
    def reply(stop_reason, **block):
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "mock", "stop_reason": stop_reason}
        return 200, {}, message | {"content": [block], "usage": {"input_tokens": 1, "output_tokens": 1}}

    call = {"type": "tool_use", "id": "call_1", "name": "refund", "input": {"order": "7"}}
    (programs.folder / "agent.py").write_text(code_of(PAGES[0]))
    with Answers() as model:
        model.script = [reply("tool_use", **call), reply("end_turn", type="text", text="Done.")]
        environment = QUIET_SDKS | {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "made-up"}
        runs = [programs.run("agent.py", **environment) for _ in range(2)]
    assert [(run.stdout, run.stderr) for run in runs] == [("Refunding 7\nDone.\n", ""), ("Done.\n", "")]
    _, second = map(json.loads, model.bodies)
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "refunded"}
    assert [message["content"] for message in second["messages"][1:]] == [[call], [result]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []
