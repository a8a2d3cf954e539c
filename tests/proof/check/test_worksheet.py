import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from surefoot.cli import main

SUBJECTS = '''
import json, os, pathlib, time
import apsw, surefoot

class Careful:
    """A store of the user's own."""
    SYNC = "FULL"

    def __init__(self, folder, fold, vfs=None):
        self.fold, self.db = fold, apsw.Connection(str(folder / "own.db"), vfs=vfs)
        self.db.execute("CREATE TABLE IF NOT EXISTS log (place, revision, id, type, data)")
        self.db.pragma("journal_mode", "wal")
        self.db.pragma("synchronous", self.SYNC)

    def place(self, tenant, stream):
        return json.dumps([tenant, stream])

    def append(self, tenant, stream, event):
        known = self.events(tenant, stream)
        if event.id in [each.id for each in known]:
            return False
        if event.revision != len(known) + 1:
            raise ValueError("out of order")
        return self.insert(tenant, stream, event)

    def insert(self, tenant, stream, event):
        row = (self.place(tenant, stream), event.revision, event.id, event.type, json.dumps(event.data))
        self.db.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?)", row)
        return True

    def events(self, tenant, stream):
        rows = self.db.execute("SELECT * FROM log WHERE place = ?", (self.place(tenant, stream),))
        return [surefoot.Event(type, json.loads(data), revision, id) for _, revision, id, type, data in rows]

    def state(self, tenant, stream, at):
        state, events = self.fold.initial, self.events(tenant, stream)
        if not events:
            raise LookupError(stream)
        for event in events[:at]:
            state = self.fold(state, event)
        return state

    def close(self):
        self.db.close()

class Unsynced(Careful):
    SYNC = "NORMAL"

class Buffered(Careful):
    def __init__(self, folder, fold):
        super().__init__(folder, fold)
        self.db.execute("BEGIN")

    def close(self):
        self.db.execute("COMMIT")

class Careless(Careful):
    append = Careful.insert

    def place(self, tenant, stream):
        return stream

    def state(self, tenant, stream, at):
        return super().state(tenant, stream, None)

class Locked(Careful):
    """A lock file that a killed writer leaves behind."""

    def __init__(self, folder, fold):
        super().__init__(folder, fold)
        self.lock = folder / "lock"
        self.is_locked = self.lock.exists()
        self.lock.touch()

    def append(self, tenant, stream, event):
        if self.is_locked:
            raise OSError("locked")
        return super().append(tenant, stream, event)

    def close(self):
        self.lock.unlink()

def ignoring_its_folder(folder, fold):
    return Careful(pathlib.Path.cwd(), fold)

def restock(state, event):
    units = state["units"] + (event.data["units"] if event.type == "added" else -event.data["units"])
    if units > 8 and event.revision > 3:
        raise ValueError("the shelf is full")
    return {"units": units}

def saver_in_memory(folder):
    from langgraph.checkpoint.memory import InMemorySaver
    return InMemorySaver()

def saver_to_enter(folder):
    from langgraph.checkpoint.sqlite import SqliteSaver
    return SqliteSaver.from_conn_string(str(folder / "mine.db"))

def sessions_in_memory(folder):
    from google.adk.sessions import InMemorySessionService
    return InMemorySessionService()

class Hanging(Careful):
    def append(self, tenant, stream, event):
        with open("pid.tmp", "w") as file:
            file.write(str(os.getpid()))
        os.rename("pid.tmp", "pid")
        time.sleep(600)

def crashing(folder, fold):
    raise RuntimeError("no licence")
'''
ONLY_SAME_PROCESS = "--boundary=same-process"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["check", *arguments])
        printed = capsys.readouterr()
        return stopped.value.code, printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(SUBJECTS)
    assert run("--init")[0] == 0
    return run


@pytest.fixture
def check(command):
    def run(*arguments):
        status, printed = command("inventory.toml", "--json", *arguments)
        sheet = json.loads(printed)
        assert status == (sheet["result"] == "failed")
        return sheet

    return run


def edit(*pairs):
    text = Path("inventory.toml").read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    Path("inventory.toml").write_text(text)


def having(result, sheet):
    """For each boundary with such a result, its lines by name."""
    found = {
        section["boundary"]: {line["expectation"]: line for line in section["expectations"] if line["result"] == result}
        for section in sheet["boundaries"]
    }
    return {boundary: lines for boundary, lines in found.items() if lines}


def test_surefoot_passes_the_inventory_at_every_boundary(check):
    sheet = check("--keep", "kept")
    assert (sheet["counts"]["failed"], sheet["counts"]["not run"], len(having("passed", sheet))) == (0, 0, 4)
    for lines in having("passed", sheet).values():
        assert lines["Latest state"]["initial"] == lines["Latest state"]["recovered"] == {"units": 8}
        assert lines["State after event 2"]["recovered"] == {"units": 7}
    killed = sheet["boundaries"][2]
    assert "SIGKILL" in killed["happened"] and killed["last_acknowledged"]["id"] == "e3"
    own, other = killed["tenant_queries"]
    assert (own["request"]["tenant"], own["response"], other["request"]["tenant"]) == ("acme", {"units": 8}, "globex")
    assert "no stream 'inventory' in tenant 'globex'" in other["response"]
    assert Path(killed["storage"], "surefoot.db").exists()
    assert {"commit", "command", "tenant", "schema_version", "storage"} <= set(sheet["reproduce"])


def test_a_wrong_expectation_fails_and_names_the_field(check):
    edit(("2 = { units = 7 }", "2 = { units = 6 }\n9 = { units = 8 }"))
    failed = having("failed", check(ONLY_SAME_PROCESS))["same-process"]
    assert list(failed) == ["State after event 2", "State after event 9"]
    assert failed["State after event 2"]["note"] == "units: expected 6, found 7"


def test_duplicates_and_rejections_in_a_csv_file_are_told_apart(check):
    rows = ["id;revision;type;units", "e3;3;added;1", "e1;1;added;10", "e1;1;added;10", "e2;2;removed;3"]
    Path("events.csv").write_text("\r\n".join([*rows, "rival;2;added;5", "far;7;added;5"]), "utf-8-sig")
    inline = Path("inventory.toml").read_text().partition("\nevents = [")[2].partition("\n]")[0]
    edit((f"events = [{inline}\n]", 'events = "events.csv"'), ("duplicates = []", 'duplicates = ["e1"]'))
    edit(("rejected = []", 'rejected = ["rival"]'))
    [(name, line)] = having("failed", check(ONLY_SAME_PROCESS))["same-process"].items()
    assert (name, line["recovered"]) == ("Rejections among the fixture's events", ["far", "rival"])
    assert "far: Conflict" in line["note"]


def test_a_store_that_does_not_sync_fails_only_at_power_loss(check):
    failed = having("failed", check("--subject", "own:Unsynced"))
    assert list(failed) == ["simulated-power-loss"]
    assert failed["simulated-power-loss"]["No acknowledged event is missing or altered"]["recovered"] == [
        "e1",
        "e2",
        "e3",
    ]
    assert check("--subject", "own:Careful", "--boundary=simulated-power-loss")["counts"]["failed"] == 0


def test_a_store_that_buffers_survives_a_clean_restart_and_not_a_kill(check):
    sheet = check("--subject", "own:Buffered")
    assert list(having("failed", sheet)) == ["abrupt-termination"]
    assert having("failed", sheet)["abrupt-termination"]["Latest state"]["initial"] == {"units": 8}
    assert "simulated-power-loss" not in having("passed", sheet)
    assert "Not crossed" in sheet["boundaries"][3]["happened"]


def test_a_careless_store_fails_history_probes_and_tenancy(check):
    failed = having("failed", check("--subject", "own:Careless", ONLY_SAME_PROCESS))["same-process"]
    assert [name.split()[0] for name in failed] == ["State", "State", "Each", "A", "Another", "An", "Not"]


@pytest.mark.parametrize(("subject", "not_run"), [("langgraph", 3), ("adk", 2)])
def test_a_framework_faces_the_same_fixture_and_kill(check, subject, not_run):
    sheet = check("--subject", subject, "--boundary=abrupt-termination")
    assert having("failed", sheet) == {}
    assert having("passed", sheet)["abrupt-termination"]["State after event 2"]["recovered"] == {"units": 7}
    assert len(having("not run", sheet)["abrupt-termination"]) == not_run


@pytest.mark.parametrize("subject", ["langgraph:own:saver_in_memory", "adk:own:sessions_in_memory"])
def test_a_frameworks_store_of_ones_own_is_the_one_that_is_checked(check, subject):
    failed = having("failed", check("--subject", subject, "--boundary=clean-restart"))
    assert list(failed) == ["clean-restart"]
    assert failed["clean-restart"]["Latest state"]["initial"] == {"units": 8}


def test_a_checkpointer_may_come_as_a_context_manager(check):
    assert check("--subject=langgraph:own:saver_to_enter", ONLY_SAME_PROCESS)["result"] == "passed"


def test_a_projection_may_be_a_function_beside_the_fixture(check):
    edit(("\nrules = {", '\nfunction = "own:restock"\n# {'))
    sheet = check("--boundary=clean-restart")
    assert having("failed", sheet) == {}
    assert having("passed", sheet)["clean-restart"]["State after event 2"]["recovered"] == {"units": 7}
    [line] = having("not run", sheet)["clean-restart"].values()
    assert line["expectation"] == "The next event is accepted" and "the shelf is full" in line["note"]


def test_a_store_that_takes_no_more_writes_after_a_kill_fails(check):
    failed = having("failed", check("--subject=own:Locked", "--boundary=abrupt-termination"))
    assert {boundary: list(lines) for boundary, lines in failed.items()} == {
        "abrupt-termination": ["The next event is accepted"]
    }


def test_a_destination_that_is_not_empty_is_no_rebuild(check):
    failed = having("failed", check("--subject=own:ignoring_its_folder", ONLY_SAME_PROCESS))["same-process"]
    assert "already holds 3 events" in failed["Rebuild into an empty destination"]["note"]


def test_a_store_that_drops_the_schema_version_alters_its_events(check):
    edit(("schema_version = 1", "schema_version = 2"))
    failed = having("failed", check("--subject=own:Careful", ONLY_SAME_PROCESS))["same-process"]
    assert list(failed) == ["No acknowledged event is missing or altered"]
    assert check(ONLY_SAME_PROCESS)["result"] == "passed"


@pytest.mark.parametrize(("subject", "timeout", "words"), [("Hanging", 1, "stuck"), ("crashing", 100, "no licence")])
def test_a_subject_that_hangs_or_crashes_fails(check, subject, timeout, words):
    [line] = having("failed", check(f"--subject=own:{subject}", f"--timeout={timeout}", ONLY_SAME_PROCESS))[
        "same-process"
    ].values()
    assert words in line["note"]


def test_ctrl_c_leaves_no_process_and_no_folder(command, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "surefoot", "check", "inventory.toml", "--subject=own:Hanging"],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("pid").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert list(scratch.iterdir()) == []
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


def test_a_blank_worksheet_runs_nothing_and_keeps_text_as_text(command):
    assert json.loads(command("--blank", "--json")[1])["result"] == "not run"
    edit(('"globex"', '"[red]<b>|\\u001b[2J"'))
    status, terminal = command("inventory.toml", "--blank", "--subject=own:crashing")
    assert (status, "[red]<b>" in terminal, "\x1b" in terminal) == (0, True, False)
    markdown = command("inventory.toml", "--blank", "--markdown")[1]
    assert "| not run | Latest state |" in markdown and r"\[red\]\<b\>\|" in markdown
    assert "A pass does not prove" in terminal and "A pass does not prove" in markdown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--init"),
        (["absent.toml"], "Cannot read absent.toml"),
        (["--init"], "File exists"),
        (["inventory.toml", "--keep", "."], "empty folder"),
        (["inventory.toml", "--store", "real.db"], "only with --runs"),
        (["inventory.toml", "--runs", "m:app"], "does not go with --runs"),
        (["inventory.toml", "--subject=own:Buffered", "--boundary=simulated-power-loss"], "takes no vfs="),
        (["inventory.toml", "--subject", "redis"], "no subject 'redis'"),
        (["inventory.toml", "--subject", "own:Absent"], "AttributeError"),
    ],
)
def test_a_wrong_call_says_why_and_exits_2(command, arguments, words):
    status, printed = command(*arguments)
    assert status == 2 and words in printed
