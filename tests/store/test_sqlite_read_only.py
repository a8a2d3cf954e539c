"""A backup that cannot be written is read where it lies, whatever files it has beside it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

import surefoot
from surefoot.store import sqlite
from surefoot.store.sqlite_read_only import ReadOnlyFile
from tests.support.release import fill
from tests.support.tools import find_program

COMMANDS = """
import contextlib, io, json, sys
from surefoot.cli import main

def run(words):
    out = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        try:
            main(words)
        except SystemExit as ended:
            return ended.code, out.buffer.getvalue().decode()

print(json.dumps([run(words) for words in json.load(sys.stdin)]))
"""


def without_writing(commands):
    """Root may write anything, so it gives that up first."""
    plain = [find_program("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*plain, sys.executable, "-c", COMMANDS]
    done = subprocess.run(command, input=json.dumps(commands), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_command_that_only_reads_works_on_a_backup_and_leaves_it_as_it_was(tmp_path):
    live, backups = tmp_path / "live.db", tmp_path / "back ups #1?"
    modes = {"format 1": (0o444, 0o555), "file only": (0o444, 0o755), "folder only": (0o644, 0o555)}
    modes |= {"with its log": (0o444, 0o555), "with its index": (0o444, 0o555)}
    for name in modes:
        (backups / name).mkdir(parents=True)
    fill(str(live), 1, tmp_path)
    shutil.copy(live, backups / "format 1" / "a.db")
    with contextlib.closing(surefoot.App(live)) as app:
        app.state("latest").add("n")
        for name, suffixes in {"with its log": ["", "-wal"], "with its index": ["", "-wal", "-shm"]}.items():
            for suffix in suffixes:
                shutil.copy(f"{live}{suffix}", backups / name / f"a.db{suffix}")
    for name in ("file only", "folder only"):
        shutil.copy(live, backups / name / "a.db")
    for name, (of_files, of_folder) in modes.items():
        for path in (backups / name).iterdir():
            path.chmod(of_files)
        (backups / name).chmod(of_folder)
    before = files(backups)

    verbs = [["export"], ["verify"], ["runs"], ["show", "waiting"], ["state", "notes"], ["cancel", "waiting"]]
    said = iter(without_writing([[*verb, "--store", str(backups / name / "a.db")] for name in modes for verb in verbs]))
    for name in modes:
        export, *reads, cancel = (next(said) for _ in verbs)
        assert [code for code, _ in (export, *reads)] == [0] * 5, (name, export[1][-300:], reads)
        assert "surefoot.end" in export[1] and ("stream/latest" in export[1]) == (name != "format 1"), name
        assert cancel[0] and "is read-only" in cancel[1], name
    assert files(backups) == before


def test_a_read_that_no_lock_protects_notices_a_writer(sqlite_store):
    def write(connection=None):
        with contextlib.closing(surefoot.App(sqlite_store)) as app:
            app.stream("log").append("line", "x" * 20_000)

    write()
    with pytest.raises(surefoot.StoreError, match="changed while it was read") as caught:
        ReadOnlyFile(sqlite_store).read(write)
    assert caught.value.transient


def test_a_store_that_was_read_only_takes_writes_once_it_is_writable(sqlite_store, monkeypatch):
    sqlite.SqliteStore(sqlite_store).close()
    with contextlib.closing(surefoot.App(sqlite_store)) as app:
        with monkeypatch.context() as patch:
            patch.setattr(sqlite, "is_read_only", lambda path: True)
            assert app.runs() == []
            with pytest.raises(surefoot.StoreError, match="is read-only"):
                app.state("counter").add("n")
        assert app.state("counter").add("n") == app.state("counter").read().value["n"] == 1
