"""Trials must not disturb each other, and a forked one must behave as a new process does."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import surefoot
from surefoot.proof.crashtest import folders, syscalls
from surefoot.proof.crashtest.preload import opening_imports
from surefoot.testing import crashtest

SIX = "for n in range(6): post(f'/{n}', key=KEY)"  # enough trials for the sweep to fork


def test_a_forked_rerun_gets_another_hash_seed(victims):
    report = victims.sweep(
        SIX.replace("KEY", "hash(f'order-{n}')"), provider="dedupe", env={"PYTHONHASHSEED": "random"}
    )
    assert [trial.verdict for trial in report.trials] == ["once"] + ["duplicated"] * 11


def test_a_fork_runs_the_script_as_the_interpreter_would(victims, tmp_path):
    (tmp_path / "beside.py").touch()
    program = f"""
import atexit, beside, signal, threading
print("forked" if sys._getframe().f_back else "started")
facts = __name__, __file__, sys.argv, sys.path[0], signal.getsignal(signal.SIGCHLD), sys.stdin.read()
atexit.register(post, "/at-exit", repr((facts, sorted(os.listdir("/dev/fd")))), "exit")
threading.Timer(0.01, post, ("/in-a-thread", "", "thread")).start()
{SIX.replace("KEY", "f'k{n}'")}
"""
    report = victims.sweep([*victims.write(program), "a b"], provider="dedupe", sample=12)
    assert report.passed and not report.notes[1:], str(report)
    assert {trial.output for trial in report.trials} == {"forked\n"}


@pytest.mark.parametrize(
    ("file", "how"), [("json.py", "started"), ("json/__init__.py", "started"), ("json/order.json", "forked")]
)
def test_a_script_is_started_anew_only_if_its_own_module_hides_one_that_was_imported_ahead(victims, file, how):
    (victims.folder / file).parent.mkdir(exist_ok=True)
    (victims.folder / file).touch()
    program = "print('forked' if sys._getframe().f_back else 'started')\nfor n in 'ab': post('/' + n, key=n)"
    command = victims.write(program)
    Path(command[1]).write_text("import json\n" + Path(command[1]).read_text())
    assert {trial.output for trial in victims.sweep(command, provider="dedupe").trials} == {f"{how}\n"}


SYNCS = """
import os, sys
with open(os.environ["SUREFOOT_TRIAL_DIR"] + "/runs", "a+", buffering=1) as runs:
    runs.seek(0)
    print(*runs.read().split()[-1:])
    for number in range(1, 13):
        runs.write(f"{'forked' if sys._getframe().f_back else 'started'}-{number} \\n")
        os.fsync(runs)
"""


@pytest.mark.skipif(bool(syscalls.why_unavailable()), reason=syscalls.why_unavailable())
@pytest.mark.parametrize("how", ["forked", "started"])
def test_a_fork_is_killed_at_each_sync_and_is_started_anew_if_strace_cannot_attach(tmp_path, how):
    (tmp_path / "agent.py").write_text(SYNCS)
    refusal = 'case "$*" in *" -p "*) echo "strace: attach: Operation not permitted" >&2; exit 1;; esac\n'
    (tmp_path / "strace").write_text(f'#!/bin/sh\n{refusal * (how == "started")}exec {shutil.which("strace")} "$@"\n')
    (tmp_path / "strace").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    report = crashtest([sys.executable, "agent.py"], cwd=tmp_path, env=path, check=False)
    assert [trial.output for trial in report.trials] == [f"{how}-{number}\n" for number in range(1, 13)]


@pytest.mark.parametrize(
    ("source", "modules"),
    [
        ('"""Doc."""\nimport os, json\nfrom urllib import request\nx = 1\nimport re', ["os", "json", "urllib"]),
        ("import os\nimport settings\nimport surefoot", ["os"]),
        ("from surefoot.integrations import adk", []),
        ("def broken(", []),
    ],
)
def test_only_the_opening_imports_of_known_modules_are_made_ahead(tmp_path, source, modules):
    (tmp_path / "agent.py").write_text(source)
    assert opening_imports([sys.executable, "agent.py"], tmp_path) == modules
    assert opening_imports([sys.executable, "-O", "agent.py"], tmp_path) == []


def test_a_failure_that_other_trials_caused_is_not_reported(victims, tmp_path, monkeypatch):
    """The first two reruns wait for each other, and then one fails, as it would on a fixed port."""
    monkeypatch.setattr(syscalls, "why_unavailable", lambda: "no strace")
    program = f"""
        rerun = runs_so_far() > 1
        post("/refund", key="k")
        os.chdir({str(tmp_path)!r})
        if rerun:
            append("arrived")
            while os.path.getsize("arrived") < 4:
                time.sleep(0.01)
            if not os.path.exists("failed"):
                append("failed")
                sys.exit("Address already in use")
    """
    report = victims.sweep(program, provider="dedupe", jobs=2)
    assert report.counts == {"once": 2}
    assert "was stuck once, and then passed 3 times alone. Every trial was then run again" in report.notes[0]


@pytest.mark.skipif(bool(syscalls.why_unavailable()), reason=syscalls.why_unavailable())
def test_a_duplicate_that_shows_only_once_still_fails(victims, tmp_path):
    program = f"""
        key = "k"
        if runs_so_far() > 1 and os.path.exists("sent") and not os.path.exists({str(tmp_path / "once")!r}):
            append({str(tmp_path / "once")!r})
            key = "another"
        post("/refund", key=key)
        append("sent")
        post("/mail", key="m")
    """
    assert victims.sweep(program, provider="dedupe", jobs=2).counts == {"once": 3, "duplicated": 1}


class TestCopyCwd:
    def test_each_trial_finds_the_folder_as_it_was_and_leaves_it_so(self, victims, tmp_path):
        (tmp_path / "queue").write_text("order-7")
        (tmp_path / "next").symlink_to(tmp_path / "queue")
        program = """
            os.chdir(os.path.dirname(__file__))
            if order := open("next").read():
                post("/refund", order, key=order)
                open("next", "w").close()
        """
        report = victims.sweep(program, provider="dedupe", copy_cwd=True, jobs=2)
        assert report.passed and report.counts == {"once": 2} and "--copy-cwd" in report.trials[0].repeat
        assert (tmp_path / "queue").read_text() == "order-7"

    def test_environments_are_linked_and_a_large_folder_is_refused(self, tmp_path):
        (source := tmp_path / "source" / "env").mkdir(parents=True)
        (source / "pyvenv.cfg").touch()
        os.mkfifo(source.parent / "pipe")
        folders.copy_folder(source.parent, tmp_path / "copy", tmp_path / "sweep")
        assert [path.resolve() for path in (tmp_path / "copy").iterdir()] == [source]
        with (source.parent / "sparse").open("wb") as large:
            large.truncate(2**30)
        with pytest.raises(surefoot.Invalid, match="at most 256 MiB"):
            folders.copy_folder(source.parent, tmp_path / "second", tmp_path / "sweep")
