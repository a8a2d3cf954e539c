"""A trial touches no real store, stays on loopback, and leaves nothing behind."""

import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

import surefoot
from surefoot.proof.crashtest.guard import outside_host
from tests.support.programs import PATIENCE, eventually
from tests.support.victims import is_running

# The guard is tested by raising the audit event alone. No connection is opened and no name is resolved.
GUARD_PROBE = """
    line = _socket.socket()
    try:
        sys.audit("socket.connect", line, ("192.0.2.1", 443))
    except PermissionError:
        post("/refused", key="k")
    else:
        post("/allowed", key="k")
"""


def one_trial(victims, command, **options):
    return victims.sweep(command, provider="dedupe", at="after apply #1", **options)


@pytest.mark.parametrize("flags", [(), ("-I",)])
def test_every_store_that_the_program_names_is_replaced(victims, tmp_path, flags):
    real = surefoot.App(tmp_path / "real.db")
    real.effect(name="pay")(lambda: "real").once("same-id")
    real.close()
    before = (tmp_path / "real.db").read_bytes()
    program = f"""
        import surefoot
        app = surefoot.App({str(tmp_path / "real.db")!r})
        pay = app.effect(name="pay", dedupe_window=600)(lambda: post("/pay", key=surefoot.current().key))
        pay.once("same-id")
        for store in ({str(tmp_path / "other.db")!r}, "postgresql:///none?host={tmp_path}", None):
            with app.using(store=store or os.environ["SUREFOOT_STORE"]):
                pay.once("same-id")
    """
    report = one_trial(victims, victims.write(program, *flags), env={"SUREFOOT_STORE": str(tmp_path / "default.db")})
    assert (report.counts, report.effects) == ({"once": 1}, ["/pay"] * 4)
    assert (tmp_path / "real.db").read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["real.db", "victim.py"]


def test_the_program_runs_in_the_users_folder_and_its_own_is_empty_and_removed(victims, tmp_path):
    script = 'test -z "$(ls -A "$SUREFOOT_TRIAL_DIR")" && echo "$SUREFOOT_TRIAL_DIR" >> folders'
    victims.sweep(["sh", "-c", script])
    first, second = (tmp_path / "folders").read_text().split()
    assert first != second
    assert not os.path.exists(os.path.dirname(first))


class TestNetworkGuard:
    def test_it_is_on_by_default_and_does_not_import_surefoot(self, victims):
        report = one_trial(victims, GUARD_PROBE + "    assert 'surefoot' not in sys.modules")
        assert report.effects == ["/refused"]
        assert "--allow-network" in report.trials[0].output

    def test_allow_network_lifts_it(self, victims):
        assert one_trial(victims, GUARD_PROBE, allow_network=True).effects == ["/allowed"]

    def test_an_isolated_interpreter_gets_it_with_surefoot(self, victims):
        assert one_trial(victims, victims.write("\n    import surefoot" + GUARD_PROBE, "-I")).effects == ["/refused"]

    def test_the_users_own_sitecustomize_still_runs(self, victims, tmp_path):
        (tmp_path / "sitecustomize.py").write_text("MINE = True")
        program = GUARD_PROBE + "    import sitecustomize; assert sitecustomize.MINE"
        assert one_trial(victims, program, env={"PYTHONPATH": str(tmp_path)}).effects == ["/refused"]

    def test_a_proxy_is_no_way_round_it(self, victims, provider):
        program = "post('/proxy', os.environ.get('HTTPS_PROXY', 'none'), key='k')"
        assert one_trial(victims, program, env={"HTTPS_PROXY": provider.url}).effects == ["/proxy none"]

    @pytest.mark.parametrize("event", ["socket.connect", "socket.sendto", "socket.sendmsg"])
    def test_which_addresses_are_outside(self, event):
        def outside(address, family=socket.AF_INET):
            return outside_host(event, (SimpleNamespace(family=family), address))

        for host in ("127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1", "localhost", b"localhost", "", "0.0.0.0"):
            assert outside((host, 80)) is None
        for host in (
            "192.0.2.1",
            "2001:db8::1",
            "::ffff:192.0.2.1",
            "127.0.0.1.invalid",
            "localhost.invalid",
            "7f00::",
        ):
            assert outside((host, 80)) == host
        assert outside("/run/some.socket", socket.AF_UNIX) is None
        assert outside(None) is None

    def test_outside_names_are_not_looked_up(self):
        for event in ("socket.getaddrinfo", "socket.gethostbyname"):
            assert outside_host(event, ("shop.invalid", 443)) == "shop.invalid"
            assert [outside_host(event, (host, 443)) for host in (None, "localhost", "192.0.2.1")] == [None] * 3


def test_the_whole_command_dies_at_the_point_and_no_handler_runs(victims):
    python = victims.write("""
        import atexit, signal
        signal.signal(signal.SIGTERM, lambda *_: append("log", "handler"))
        atexit.register(append, "log", "python ended")
        post("/refund", key="k")
    """)
    command = ["sh", "-c", '"$@"; echo shell ended >> "$SUREFOOT_TRIAL_DIR/log"', "sh", *python]
    [trial] = one_trial(victims, command, observe='cat "$SUREFOOT_TRIAL_DIR/log"').trials
    assert trial.effects == ["/refund", "python ended", "shell ended"]


DAEMON = """
    ready, tell = os.pipe()
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            append({pids!r}, os.getpid())
            os.write(tell, b"!")
            time.sleep(600)
        os._exit(0)
    os.read(ready, 1)
    append({pids!r}, os.getpid())
"""
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the reaper")


def pids_in(path):
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


@only_linux
def test_daemons_are_ended_too(victims, tmp_path):
    one_trial(victims, DAEMON.format(pids=str(tmp_path / "pids")) + "    post('/refund', key='k')", timeout=10)
    assert [is_running(pid) for pid in pids_in(tmp_path / "pids")] == [False] * 8


@only_linux
def test_a_server_that_reset_starts_lasts_for_the_trial_and_no_longer(victims, tmp_path):
    program = f"os.kill(int(open({str(tmp_path / 'pids')!r}).read().split()[-1]), 0); post('/refund', key='k')"
    assert one_trial(victims, program, reset="sleep 600 & echo $! >> pids").passed
    assert [is_running(pid) for pid in pids_in(tmp_path / "pids")] == [False] * 3


@only_linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_sweep_leaves_nothing_behind(victims, tmp_path, number):
    pids, scratch = tmp_path / "pids", tmp_path / "scratch"
    scratch.mkdir()
    hang = DAEMON.format(pids=str(pids)) + "    time.sleep(600)"
    victim = victims.write("\n    if runs_so_far() == 1:\n        post('/refund')\n        sys.exit()" + hang)
    command = [sys.executable, "-m", "surefoot", "crashtest", "--jobs", "2", "--points", "provider", "--", *victim]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with (
        subprocess.Popen(["sleep", "600"]) as bystander,
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as harness,
    ):
        try:
            eventually(lambda: len(pids_in(pids)) == 4)
            harness.send_signal(number)
            complaints = harness.communicate(timeout=PATIENCE)[1]
            assert bystander.poll() is None
        finally:
            harness.kill()
            bystander.kill()
    if number == signal.SIGKILL:  # the folder stays, but the reapers notice
        eventually(lambda: not any(map(is_running, pids_in(pids))))
    else:
        assert not any(map(is_running, pids_in(pids)))
        assert (harness.returncode, list(scratch.iterdir())) == (128 + number, [])
        assert "Traceback" not in complaints
