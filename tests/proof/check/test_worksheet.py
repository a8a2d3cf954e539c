import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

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
POWER_LOSS = "--boundary=simulated-power-loss"
CRASHES = "A crash at any write keeps what was acknowledged"


@pytest.fixture(autouse=True)
def subjects(command):
    Path("own.py").write_text(SUBJECTS)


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
    assert (sheet["counts"]["failed"], sheet["counts"]["not run"], len(having("passed", sheet))) == (0, 0, 5)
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
    assert sheet["reproduce"]["event_ids"] == ["e1", "e2", "e3"]
    assert having("passed", sheet)["kill-after-each-write"][CRASHES]["recovered"] == "3 of 3"
    assert "power loss was simulated" in str(sheet["not_proven"]) and "crashtest" in sheet["next_test"]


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
    failed = having("failed", check("--subject=own:Unsynced", "--boundary=abrupt-termination", POWER_LOSS))
    assert list(failed) == ["simulated-power-loss"]
    assert failed["simulated-power-loss"]["No acknowledged event is missing or altered"]["recovered"] == [
        "e1",
        "e2",
        "e3",
    ]


def test_a_store_that_buffers_survives_a_clean_restart_and_not_a_kill(check):
    sheet = check("--subject", "own:Buffered")
    assert list(having("failed", sheet)) == ["abrupt-termination", "kill-after-each-write"]
    assert having("failed", sheet)["abrupt-termination"]["Latest state"]["initial"] == {"units": 8}
    assert "simulated-power-loss" not in having("passed", sheet)
    assert "Not crossed" in sheet["boundaries"][3]["happened"]
    assert "power loss: it was not run" in str(sheet["not_proven"]) and "simulated" not in str(sheet["not_proven"])


def test_a_careless_store_fails_history_probes_and_tenancy(check):
    failed = having("failed", check("--subject", "own:Careless", ONLY_SAME_PROCESS))["same-process"]
    assert [name.split()[0] for name in failed][:7] == ["State", "State", "Each", "A", "Another", "An", "Not"]


@pytest.mark.parametrize(("subject", "not_run"), [("langgraph", 5), ("adk", 3)])
@pytest.mark.usefixtures("large_imports")
def test_a_framework_faces_the_same_fixture_and_kill(check, subject, not_run):
    sheet = check("--subject", subject, "--boundary=abrupt-termination")
    assert having("failed", sheet) == {}
    assert having("passed", sheet)["abrupt-termination"]["State after event 2"]["recovered"] == {"units": 7}
    assert len(having("not run", sheet)["abrupt-termination"]) == not_run


def test_a_projection_may_be_a_function_beside_the_fixture(check):
    edit(("\nrules = {", '\nfunction = "own:restock"\n# {'))
    sheet = check("--boundary=clean-restart")
    assert having("failed", sheet) == {}
    assert having("passed", sheet)["clean-restart"]["State after event 2"]["recovered"] == {"units": 7}
    [line] = having("not run", sheet)["clean-restart"].values()
    assert line["expectation"] == "The next event is accepted" and "the shelf is full" in line["note"]


def test_a_store_that_takes_no_more_writes_after_a_kill_fails(check):
    failed = having("failed", check("--subject=own:Locked", "--boundary=abrupt-termination"))
    assert list(failed) == ["abrupt-termination"]
    assert next(iter(failed["abrupt-termination"])) == "The next event is accepted"


def test_a_destination_that_is_not_empty_is_no_rebuild(check):
    failed = having("failed", check("--subject=own:ignoring_its_folder", ONLY_SAME_PROCESS))["same-process"]
    assert "must keep to its folder" in failed["Rebuild into an empty destination"]["note"]


def test_a_store_that_drops_the_schema_version_alters_its_events(check):
    edit(("schema_version = 1", "schema_version = 2"))
    failed = having("failed", check("--subject=own:Careful", ONLY_SAME_PROCESS))["same-process"]
    assert next(iter(failed)) == "No acknowledged event is missing or altered"
    assert all("version: expected 2, found 1" in line["note"] for line in failed.values())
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
    for printed in (terminal, markdown):
        assert "Event ids: e1, e2, e3" in printed and "Next test" in printed


def test_junit_has_a_case_for_each_line_and_never_keeps_an_old_result(command):
    def report(*arguments):
        status, _ = command(*arguments, "--junit", "reports/check.xml")
        [suite] = ElementTree.parse("reports/check.xml").getroot()
        for total, tag in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
            assert int(suite.get(total)) == len(suite.findall(tag))
        return status, suite

    edit(("2 = { units = 7 }", "2 = { units = 6 }"), ('"globex"', '"<&\\u001b"'))
    status, suite = report("inventory.toml", "--subject=stores:Log", ONLY_SAME_PROCESS)
    [failed] = suite.findall("testcase[failure]")
    assert (status, failed.get("classname"), failed.get("name")) == (1, "same-process", "State after event 2")
    assert failed[0].get("message") == "units: expected 6, found 7"
    assert "left it out" in suite.find("testcase[@classname='clean-restart']/skipped").get("message")
    status, suite = report("absent.toml")
    assert (status, suite.get("tests"), suite.get("errors")) == (2, "1", "1")
    assert "Cannot read absent.toml" in suite.find("*/error").get("message")


def test_junit_lists_stored_runs(command):
    program = "import surefoot\napp = surefoot.App('runs.db')\n@app.workflow\ndef {}(): return 1\n"
    subprocess.run([sys.executable, "-c", program.format("old") + "old.run('order-7')"], check=True)
    Path("renamed_shop.py").write_text(program.format("new"))
    arguments = [sys.executable, "-m", "surefoot", "check", "--runs=renamed_shop:app", "--finished", "--junit=runs.xml"]
    assert subprocess.run(arguments, capture_output=True).returncode == 1
    assert [case.get("name") for case in ElementTree.parse("runs.xml").findall("*/testcase[failure]")] == ["order-7"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--init"),
        (["absent.toml"], "Cannot read absent.toml"),
        (["--init"], "File exists"),
        (["--junit", "inventory.toml"], "would overwrite inventory.toml"),
        (["inventory.toml", "--junit", "."], "--junit cannot write"),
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
