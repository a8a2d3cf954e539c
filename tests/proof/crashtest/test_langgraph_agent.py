"""An agent that was not written for the test, on real clients, with one routes file and fakes that are never reset."""

import json
import os
import sys
from pathlib import Path

import pytest

from surefoot.testing import crashtest

pytestmark = pytest.mark.usefixtures("large_imports")

ROUTES = """
[[route]]
match = "POST /v1/chat/completions"
env = "OPENAI_BASE_URL"
upstream = "{url}/v1"
effect = false

[[route]]
match = "POST /v1/refunds"
env = "STRIPE_API_BASE"
upstream = "{url}"
keys = "honoured"
identity = ["charge", "amount"]
"""


def openai_and_stripe(request, body):
    fresh = os.urandom(6).hex()
    if request.path == "/v1/refunds":
        return 200, {"id": f"re_{fresh}", "object": "refund", "status": "succeeded"}
    refund = {"name": "refund", "arguments": json.dumps({"charge": "ch_1", "amount": 1200})}
    is_paid = json.loads(body)["messages"][-1]["role"] == "tool"
    said = {"content": "Done."} if is_paid else {"tool_calls": [{"id": fresh, "type": "function", "function": refund}]}
    return 200, {"id": fresh, "choices": [{"index": 0, "message": {"role": "assistant", **said}}]}


def sweep(url, folder, *flags, **options):
    (folder / "routes.toml").write_text(ROUTES.format(url=url))
    command = [sys.executable, Path(__file__).with_name("langgraph_agent.py"), *flags]
    keys = {"OPENAI_API_KEY": "sk-not-a-key", "STRIPE_API_KEY": "sk_test_not_a_key", "LANGSMITH_TRACING": "false"}
    return crashtest(command, routes="routes.toml", copy_cwd=True, cwd=folder, env=keys, check=False, **options)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("flags", "verdict", "refunds"), [((), "duplicated", 2), (("--stable-key",), "once", 1)])
def test_only_a_stable_key_survives_a_kill(fake, tmp_path, flags, verdict, refunds):
    report = sweep(fake(openai_and_stripe), tmp_path, *flags, at="after apply #1", timeout=150)
    [trial] = report.trials
    assert (trial.verdict, trial.effects) == (verdict, ['/v1/refunds {"charge": "ch_1", "amount": "1200"}'] * refunds)
    assert "not_a_key" not in trial.repeat and "not-a-key" not in trial.repeat
    assert os.listdir(tmp_path) == ["routes.toml"]
