"""`surefoot desk` and `surefoot demo --desk`, as real processes."""

import re
import signal
import socket

import httpx
import pytest

from tests.support.programs import PATIENCE

AGENT = """
    open("imported", "w").close()
    app = surefoot.App()

    @app.workflow
    def double(number: int) -> int:
        return 2 * number
"""


def client_of(process):
    for line in process.stdout:
        if url := re.search(r"http://127\.0\.0\.1:\d+/", line):
            return httpx.Client(base_url=url[0], timeout=PATIENCE, trust_env=False, verify=False)
    pytest.fail(process.stderr.read())


@pytest.fixture
def queued(app):
    return app.workflow(name="double")(lambda number: None).start("job", 21)


def test_it_imports_no_code_and_stops_quietly_with_a_feed_open(programs, queued):
    programs.write(AGENT)
    process = programs.start("-m", "surefoot", "desk", "--port", 0, "--read-only")
    with client_of(process) as desk, desk.stream("GET", "api/runs", headers={"accept": "text/event-stream"}):
        assert desk.get("api/run?id=job").json()["status"] == "queued"
        assert desk.post("api/run/cancel", json={"id": "job"}).status_code == 403
        process.send_signal(signal.SIGINT)
        ended = programs.finish(process)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert not (programs.folder / "imported").exists()


def test_given_an_app_it_can_also_work(programs, queued):
    programs.write(AGENT)
    token = "a-token-of-some-length"
    process = programs.start("-m", "surefoot", "desk", "agent:app", "--worker", "--port", 0, SUREFOOT_DESK_TOKEN=token)
    with client_of(process) as desk:
        assert desk.get("api/runs").status_code == 401
    assert queued.result(PATIENCE) == 42


def test_a_wrong_call_says_why_and_creates_nothing(programs, queued):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, says in (
            (["--host", "0.0.0.0", "--store", "missing.db"], "SUREFOOT_DESK_TOKEN"),
            (["--store", "missing.db"], "missing.db"),
            (["--worker"], "MODULE:APP"),
            (["--port", taken.getsockname()[1]], "--port"),
        ):
            ended = programs.surefoot("desk", *arguments)
            assert ended.returncode == 2 and says in ended.stderr and "Traceback" not in ended.stderr
    assert not (programs.folder / "missing.db").exists()


def test_the_demo_serves_a_really_killed_run_and_leaves_nothing_behind(programs, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    process = programs.start("-m", "surefoot", "demo", "--desk", "--port", 0, TMPDIR=str(scratch))
    with client_of(process) as desk:
        run = desk.get("view/run?id=ticket-4821").json()
    assert (run["calls"][-1]["state"], len(run["crashes"])) == ("unknown", 1) and list(scratch.iterdir())
    process.terminate()
    ended = programs.finish(process)
    assert (ended.returncode, ended.stderr, list(scratch.iterdir())) == (0, "", [])
