import functools
import json
from pathlib import Path

import msgspec
import pytest

from surefoot.proof.check import boundaries, fixture, trial
from surefoot.proof.check.projection import Fold
from surefoot.proof.check.scenarios import SCENARIOS, Planner
from tests.proof.check import stores


@pytest.fixture
def check_quickly(check, monkeypatch):
    """A process is started only where it has to die. These stores keep nothing in memory between openings."""
    in_a_process = boundaries.Boundaries._run

    def run(self, task, storage, earlier):
        if task.endswith("die"):
            return in_a_process(self, task, storage, earlier)
        job = trial.Job(task, self._loaded, self._subject, str(storage), str(self._scratch / "report"), earlier)
        return msgspec.json.decode(msgspec.json.encode(trial.Trial(job).run()), type=trial.Report)

    monkeypatch.setattr(boundaries.Boundaries, "_run", run)
    monkeypatch.syspath_prepend(Path.cwd())  # which also undoes the check's own changes to the path
    return check


def failures(sheet, boundary):
    [section] = [each for each in sheet["boundaries"] if each["boundary"] == boundary]
    return {line["expectation"]: line["note"] for line in section["expectations"] if line["result"] == "failed"}


@pytest.mark.parametrize("name", stores.WRONG)
def test_a_wrong_store_fails_where_it_is_wrong(check_quickly, name):
    boundary, words = stores.WRONG[name]
    sheet = check_quickly(f"--subject={name}", f"--boundary={boundary}")
    assert any(words in expectation for expectation in failures(sheet, boundary)), failures(sheet, boundary)
    assert boundary == stores.SAME or not failures(sheet, stores.SAME)


@pytest.mark.parametrize("name", stores.RIGHT)
def test_a_right_store_passes_everything_that_it_can_face(check_quickly, name):
    sheet = check_quickly(f"--subject=stores:{name}")
    crossed = [each for each in sheet["boundaries"] if each["storage"]]
    assert len(crossed) == (5 if name == "Tables" else 4)
    assert [line for each in crossed for line in each["expectations"] if line["result"] != "passed"] == []


def test_a_failure_names_the_stream_and_the_event(check_quickly):
    sheet = check_quickly("--subject=stores:OneTenantErasesAnother", f"--boundary={stores.SAME}")
    note = failures(sheet, stores.SAME)["A second tenant's writes are kept apart"]
    assert "tenant 'acme', stream 'inventory': acknowledged, and missing: [\"s1-999\"]" in note
    assert "second tenant" in sheet["next_test"] and "--keep" in sheet["next_test"]


def test_a_fixture_may_declare_that_gaps_are_accepted(check_quickly):
    text = Path("inventory.toml").read_text().replace('gaps = "rejected"', 'gaps = "accepted"')
    text = text.replace('"e3", revision = 3', '"e3", revision = 7')
    text = text.replace("count = 3", "").replace("latest = { units = 8 }", "latest = { units = 9 }")
    Path("inventory.toml").write_text(text.replace("\n]", '\n{ id = "e4", revision = 8, type = "added", units = 1 }]'))
    sheet = check_quickly("--subject=stores:TakesGaps", f"--boundary={stores.RESTART}")
    lines = {line["expectation"]: line for line in sheet["boundaries"][1]["expectations"]}
    assert {line["result"] for line in lines.values()} == {"passed"}
    assert lines["Each position is the fold of the events up to it"]["recovered"] == "4 of 4"
    refusing = failures(check_quickly("--subject=stores:Log", f"--boundary={stores.SAME}"), stores.SAME)
    assert "An event that follows a missing one is accepted" in refusing


def test_a_long_fixture_is_crashed_at_twenty_writes(check_quickly):
    rows = (json.dumps({"id": f"e{n}", "revision": n, "type": "added", "units": 1}) for n in range(1, 46))
    Path("events.jsonl").write_text("\n".join(rows))
    head = Path("inventory.toml").read_text().partition("\nevents = [")[0]
    tail = 'projection = { version = 1, initial = { units = 0 }, rules = { added = "add" } }\nexpect.latest.units = 45'
    Path("inventory.toml").write_text(f'{head}\nevents = "events.jsonl"\n{tail}')
    sheet = check_quickly("--subject=stores:Tables", f"--boundary={stores.POWER}")
    assert sheet["result"] == "passed" and "20 of the fixture's 45 writes" in sheet["boundaries"][3]["happened"]


def test_scenarios_write_only_what_the_projection_takes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    text = fixture.inventory().replace("\nrules = {", '\nfunction = "tests.proof.check.stores:picky"\n# {')
    loaded = fixture.parse(text.encode(), tmp_path / "f")
    fold = Fold(loaded.fixture.projection, ".")
    plans = Planner(loaded, fold, {"names": "it has one tenant"}).plans()
    assert list(plans) == list(SCENARIOS)
    assert (plans["names"], plans["values"]) == ("it has one tenant", "the projection takes no such event")
    assert functools.reduce(fold, (each.event for each in plans["long"].before), fold.initial) == {"units": 8}


def test_scenarios_leave_out_events_that_must_be_rejected(tmp_path):
    loaded = fixture.parse(fixture.inventory().replace("rejected = []", 'rejected = ["e2"]').encode(), tmp_path / "f")
    plan = Planner(loaded, Fold(loaded.fixture.projection, "."), {}).long_stream()
    assert {each.event.type for each in plan.before} == {"added"}
