import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading

import pytest

import surefoot
from tests.support.lines import read_until
from tests.support.programs import PATIENCE, freeze_outside_a_commit


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def test_json_lines_are_the_updates_and_resume_by_cursor(cli, app):
    @app.step
    def speak():
        surefoot.progress("half", done=1, total=2)
        surefoot.emit(b"\xff")

    app.workflow(name="flow")(lambda: speak()).run("r")

    def watch(*options):
        return [json.loads(line) for line in cli("watch", "r", "--json", *options).out.splitlines()]

    updates = watch()
    assert [(each["cursor"], each["kind"]) for each in updates] == [(u.cursor, u.kind) for u in app.get("r").watch()]
    assert [each["data"] for each in updates if each["kind"] == "emit"] == [{"$bytes": "/w=="}]
    assert watch("--after", updates[1]["cursor"]) == updates[2:]
    assert watch("--after", updates[-1]["cursor"]) == []
    assert watch("--updates", "final") == updates[-1:]


def test_what_happens_to_the_whole_run_is_told_in_words(cli, shop, app):
    slip = app.step(name="slip")(lambda: shop.refund("order-7", 1))

    @app.workflow(name="flow")
    def flow(is_first):
        if is_first:
            surefoot.continue_as_new(False)
        with contextlib.suppress(surefoot.NoRun):
            slip()
        surefoot.wait("go")
        shop.refund("order-7", 1200)

    handle = shop.carry(flow.start("r", True))
    handle.rewind(2, by="ann")
    shop.carry(handle).signal("go")
    shop.carry(handle, "unknown").recheck(by="bob")
    handle.resolve("applied")
    shop.carry(handle, "succeeded").undo(by="cat")
    told = [line.partition("  ")[2] for line in cli("watch", "r").out.splitlines()]
    expected = ["continued as new", "rewound to before go by ann", "recheck requested by bob", "undo requested by cat"]
    assert [line for line in told if line in expected] == expected
    assert any(re.match(r"parked: refund \(call \d\) may or may not have happened", line) for line in told)
    assert any(line.startswith("flagged: refused") for line in told) and "None" not in " ".join(told)


def test_piped_it_tells_of_a_frozen_owner_then_a_dead_one_then_the_end(programs, app):
    agent = programs.write("""
        app = surefoot.App(lease=600)
        @app.effect(deadline=3)
        def refund():
            print("entered", flush=True)
            surefoot.progress("sending")
            threading.Event().wait()
        refund.once("r")
    """)
    owner = programs.start(agent)
    owner.stdout.readline()
    next(each for each in app.get("r").watch() if each.kind == "progress")
    freeze_outside_a_commit(owner, app)
    watcher = programs.start("-m", "surefoot", "watch", "r")
    said = read_until(watcher.stdout, "refund (call 1) is making no progress")
    owner.kill()
    said += read_until(watcher.stdout, "its owner is gone")
    assert "surefoot resolve r --call 1 --attempt 1 --applied" in said
    app.get("r").resolve("applied")
    said += read_until(watcher.stdout, "succeeded")
    assert watcher.wait(PATIENCE) == 0 and "\x1b" not in said


def test_on_a_terminal_it_shows_progress_beside_the_heartbeat_and_ctrl_c_leaves_the_run(programs, app):
    release = threading.Event()

    @app.step(name="search")
    def search():
        surefoot.progress("[red]pages", done=2, total=5)
        surefoot.emit("tokens\x1b]0;title\x07")
        release.wait(PATIENCE)

    handle = app.workflow(name="flow")(lambda: search()).start("r")
    ours, theirs = pty.openpty()
    environment = programs.environment | {"TERM": "xterm", "COLUMNS": "120"}
    command = [sys.executable, "-m", "surefoot", "watch", "r"]
    with app.worker(), subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as watcher:
        os.close(theirs)
        try:
            screen = b""
            while not (
                b"tokens" in screen and re.search(rb"2 of 5, \[red\]pages; last progress .* ago; heartbeat", screen)
            ):
                screen += os.read(ours, 65536)
            watcher.send_signal(signal.SIGINT)
            with contextlib.suppress(OSError):  # how Linux says that the other end has closed
                while more := os.read(ours, 65536):
                    screen += more
            assert watcher.wait(PATIENCE) == 130
        finally:
            watcher.kill()
            os.close(ours)
            release.set()
        handle.result(PATIENCE)
    assert b"attempt 1" in screen and b"Traceback" not in screen and b"\x1b]0;" not in screen
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l")  # the cursor is back
