import signal
import socket
import sys
import threading
import time

import pytest

from tests.support.lines import read_until
from tests.support.postgres import url_at
from tests.support.programs import PATIENCE
from tests.support.tools import HOST

AGENT = """
    app = surefoot.App("not-this-one.db", lease=600)
    @app.effect
    def send(what): return post("/" + what)["id"]
    @app.workflow
    def flow(): return [send("first"), send("second")]
"""


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def start(app):
    return app.workflow(name="flow")(lambda: None).start


@pytest.fixture
def held(provider):
    """The provider holds its first reply until this is set."""
    release = threading.Event()
    release.entered = threading.Event()

    def hold(moment, call):
        if moment == "after apply":
            release.entered.set()
            release.wait(PATIENCE)

    provider.intercept = hold
    yield release
    release.set()


@pytest.fixture
def worker(programs, store):
    programs.write(AGENT)
    return lambda *arguments: programs.start("-m", "surefoot", "worker", *arguments, "--store", store)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_drains_the_effect_in_flight_and_hands_the_run_back(
    worker, start, held, provider, app, tmp_path, number
):
    with app.using(tenant="acme"):
        handle, untaken = start("r\x1b[2J"), start("later")
    first = worker("agent:app", "--concurrency", 1)
    assert held.entered.wait(PATIENCE)
    first.send_signal(number)
    log = read_until(first.stderr, f"{number.name}: draining")
    first.send_signal(signal.SIGTERM)  # a repeat must not cut the drain short
    with pytest.raises(TimeoutError):
        handle.result(timeout=0.3)
    held.set()
    log += read_until(first.stderr, "has stopped")
    assert first.wait(PATIENCE) == 0
    assert [each.path for each in provider.effects] == ["/first"]
    assert (handle.status(), handle.describe()["owner"], untaken.describe()["fence"]) == ("queued", None, 0)
    assert "for 1 runs at once: flow, send\n" in log
    assert "flow 'r\\x1b[2J' in tenant 'acme': taken up" in log and "let go: drained" in log

    untaken.cancel()
    second = worker("agent.py:app")
    read_until(second.stderr, ": succeeded")
    assert handle.describe()["result"] == ["effect-1", "effect-2"]
    assert not (tmp_path / "not-this-one.db").exists()


def test_an_effect_that_outlasts_the_drain_is_left_unknown(worker, start, held):
    handle, process = start("r"), worker("agent", "--drain", 0, "--quiet")
    assert held.entered.wait(PATIENCE)
    process.terminate()
    assert process.wait(PATIENCE) == 0
    assert handle.status() == "unknown" and "taken up" not in process.stderr.read()


def test_ctrl_c_again_stops_at_once(worker, start, held):
    handle, process = start("r"), worker("agent", "--drain", 600)
    assert held.entered.wait(PATIENCE)
    while process.poll() is None:  # as a person does; the first repeats are taken for echoes
        process.send_signal(signal.SIGINT)
        time.sleep(0.2)
    assert process.returncode == 130 and handle.status() == "unknown"


def test_a_worker_waits_for_a_server_that_is_down_until_it_is_told_to_stop(programs):
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind((HOST, 0))
        address = url_at(bound_but_deaf.getsockname()[1])
        process = programs.start("-m", "surefoot", "worker", programs.write(AGENT), "--store", address)
        log = read_until(process.stderr, "waiting for its store")
        process.terminate()
        assert process.wait(PATIENCE) == 0
    assert "Connection refused" in log and "Traceback" not in process.stderr.read()


def test_a_log_that_nobody_reads_holds_up_no_run(worker, start):
    handles = [start(f"{number}{'x' * 500}") for number in range(80)]  # more lines than a pipe holds
    process = worker("agent")
    for handle in handles:
        handle.result(PATIENCE)
    process.terminate()
    assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        ("", "no_such_module:app", "No module named 'no_such_module'"),
        ("", "nothing.py:app", "no file nothing.py"),
        ("", "mine:app", "It defines none"),
        ("agent = surefoot.App()", "mine.py", "Try mine.py:agent"),
        ("app = surefoot.App()", "mine", "no workflow or effect"),
        ("\n1 / 0", "mine:app", "ZeroDivisionError: division by zero (mine.py, line 3)"),
        ("def (", "mine:app", "SyntaxError"),
        ("raise SystemExit(0)", "mine:app", "__main__"),
        ("", "mine --concurrency 0", "--concurrency"),
        ("", "mine --drain -1", "--drain must be"),
    ],
)
def test_a_wrong_target_or_option_gives_one_clear_error(cli, tmp_path, monkeypatch, source, arguments, cause):
    (tmp_path / "mine.py").write_text(f"import surefoot\n{source}\n")
    monkeypatch.setattr(sys, "path", list(sys.path))
    said = cli("worker", *arguments.split())
    sys.modules.pop("mine", None)
    assert said.code == 2 and cause in said.err and "Traceback" not in said.err


def test_a_store_that_cannot_be_made_gives_one_clear_error(programs):
    done = programs.surefoot("worker", programs.write(AGENT), "--store", "no/such/folder.db")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "no/such" in done.stderr
