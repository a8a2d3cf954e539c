import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from surefoot.proof import demo
from tests.support.programs import eventually
from tests.support.tools import find_program

ROOT = Path(__file__).parents[2]


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def test_the_counts_are_2_1_1_and_nothing_is_left_behind(programs, tmp_path):
    done = programs.surefoot("demo", "--json", TMPDIR=str(tmp_path))
    lanes = json.loads(done.stdout)
    assert done.returncode == 0
    assert [(each["refunds"], each["parked"], each["resolved"]) for each in lanes] == [
        (2, False, False),
        (1, False, False),
        (1, True, True),
    ]
    assert {(each["killed_by"], each["refunds_at_kill"], each["model_calls"], each["emails"]) for each in lanes} == {
        (signal.SIGKILL, 1, 1, 1)
    }
    assert list(tmp_path.iterdir()) == []


def test_stopping_it_midway_clears_its_folder_away(programs, tmp_path):
    process = programs.start("-m", "surefoot", "demo", TMPDIR=str(tmp_path))
    eventually(lambda: list(tmp_path.glob("surefoot-demo-*/no-keys")))
    process.terminate()
    done = programs.finish(process)
    assert (done.returncode, list(tmp_path.iterdir())) == (130, []) and "Traceback" not in done.stderr


def test_an_agent_that_cannot_start_gives_one_clear_error(cli, monkeypatch):
    real = demo._python
    monkeypatch.setattr(demo, "_python", lambda at, module, *rest: real(at, module.replace("agent", "gone"), *rest))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    said = cli("demo", "--json")
    assert (said.code, said.out) == (2, "") and "No module named surefoot.proof.demo_gone" in said.err


def test_desk_hands_over_to_the_desk(cli, monkeypatch):
    ports = []
    monkeypatch.setattr("surefoot.desk.demo.serve_demo", ports.append)
    assert cli("demo", "--desk").code == cli("demo", "--desk", "--port", 0).code == 0
    assert ports == [None, 0]


def test_the_wheel_runs_the_demo_with_only_its_base_install_and_with_proxies_set(tmp_path, provider):
    uv = find_program("uv", str(Path(sys.executable).parent))

    def run(*command, **environment):
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(uv, "build", "--quiet", "--wheel", "--python", sys.executable, "--out-dir", "dist", ROOT)
    run(uv, "venv", "--quiet", "--python", sys.executable, "venv")
    [wheel] = tmp_path.glob("dist/*.whl")
    run(uv, "pip", "install", "--quiet", "--python", "venv", "--constraints", ROOT / "constraints.txt", wheel)
    # The provider stands in for a proxy, so that a request which went through it would be seen.
    proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "https_proxy", "ALL_PROXY"), provider.url)
    settings = proxies | {"no_proxy": "", "NO_PROXY": "", "PYTHONPATH": ""}
    command = tmp_path / "venv" / "bin" / "surefoot"
    assert "crashtest" in run(command, "--help", **settings)
    shown = run(command, "demo", **settings)
    assert re.search(r"Refunds\W+2 +\$24 paid out\W+1 +\$12 paid out\W+1 +\$12 paid out", shown)
    assert "parked as unknown" in shown and provider.calls == []
