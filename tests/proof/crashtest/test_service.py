"""What the corpus's services do not show: which requests are delivered again, and the mistakes of a call."""

import pytest

import surefoot
from surefoot.proof.loopback import free_port

SERVICE = """
    import socket
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    while True:
        with listener.accept()[0] as line:
            path = line.recv(4096).split()[1].decode()
            if path != "/health":
                append("deliveries", path)
                post("/refund", path, key=path)
            line.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Length: 0\\r\\n\\r\\n")
"""
DRIVE = 'curl -sf -X POST "http://127.0.0.1:$PORT/[1-3]" && cat $SUREFOOT_TRIAL_DIR/deliveries'


def sweep(victims, program=SERVICE, **options):
    options = {"drive": DRIVE, "ready": "http://127.0.0.1:$PORT/health", "timeout": 12} | options
    return victims.sweep([*victims.write(program), "$PORT"], provider="dedupe", **options)


def test_only_the_unacknowledged_request_is_delivered_again(victims):
    [trial] = sweep(victims, at="after ack #1, then after apply #1").trials
    assert (trial.verdict, trial.output.split()) == ("once", ["/1", "/2", "/2", "/3"])


def test_a_repeat_that_comes_late_after_a_slow_restart_is_seen(victims):
    program = """
    import threading
    if runs_so_far() > 1:
        time.sleep(3)
        threading.Timer(1.5, post, ("/refund", "/1")).start()
    """
    report = sweep(victims, program + SERVICE, at="after apply #1", timeout=18)  # it waits for a quarter of that
    assert report.counts == {"duplicated": 1}


def test_a_service_that_cannot_start_again_is_stuck(victims):
    [trial] = sweep(victims, "\n    runs_so_far() == 1 or sys.exit('stale lock')" + SERVICE, at="after ack #1").trials
    assert (trial.verdict, trial.reason) == ("stuck", "the service exited with status 1: stale lock")


@pytest.mark.parametrize(
    ("program", "options", "message"),
    [
        ("pass", {}, "The clean run failed: the service exited with status 0"),
        ("time.sleep(600)", {"timeout": 0.3}, "the service never answered on \\$PORT"),
        (SERVICE, {"drive": "true"}, "--drive sent no request to \\$PORT"),
        (SERVICE, {"drive": "exit 7"}, "the driver exited with status 7"),
        (SERVICE, {"drive": None}, "Give --drive too"),
        (SERVICE, {"ready": "http://127.0.0.1:/health"}, "must name the port as \\$PORT"),
    ],
)
def test_a_mistake_is_named(victims, program, options, message):
    with pytest.raises(surefoot.Invalid, match=message):
        sweep(victims, program, **options)


def test_a_services_port_is_none_that_the_system_might_give_to_a_connection_first():
    assert max(free_port() for _ in range(50)) < 32_768  # where Linux's begin; others' begin higher
