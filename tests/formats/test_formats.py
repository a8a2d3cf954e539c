"""What a release stored opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import pytest

import surefoot
from surefoot.core.events import TYPE_NAMES
from surefoot.store import postgres_schema, sqlite_schema
from tests.formats import program_2
from tests.formats.program import AWKWARD, app, level, send, simple, world
from tests.support.programs import eventually
from tests.support.raw import Raw

HERE = Path(__file__).parent
VERSIONS = range(1, len(list(HERE.glob("v*.db"))) + 1)  # the released ones
STATUSES = {
    "succeeded": "succeeded",
    "failed": "failed",
    "cancelled": "cancelled",
    "blocked": "blocked",
    "waiting": "waiting",
    "unknown": "unknown",
    "crashed": "unknown",
    "orphaned": "unknown",
    "resolved": "queued",
    "child d": "queued",
}


def finish_everything(version, address, programs, monkeypatch):
    sent = []
    monkeypatch.setattr(program_2, "sent", [])
    monkeypatch.setitem(world, "send", lambda what: sent.append(surefoot.current().key) or f"sent {what}")
    assert programs.surefoot("verify", "--store", address).returncode == 0
    with app.using(store=address):
        assert {run.id: run.status() for run in app.runs()} == STATUSES
        with pytest.raises(surefoot.Conflict, match="pruned"):
            simple.run("pruned", "b")
        assert simple.run("succeeded", "a") == "12.50 sent a"
        [unknown] = app.get("unknown").pending()
        app.get("unknown").resolve("not_applied")
        assert (send.once("unknown", "c"), sent) == ("sent c", [unknown.key])
        app.get("waiting").signal("approve", True)
        for id in ("crashed", "orphaned"):
            app.get(id).resolve("applied", result="sent i")
        for id in ("failed", "blocked"):
            app.get(id).retry()
        with app.worker():
            eventually(lambda: len(app.runs(status="succeeded")) == len(STATUSES) - 1)
            with app.using(tenant="other"):
                assert app.get("queued").result(timeout=30) == "12.50 sent h"
            if version >= 2:
                with app.using(tenant=program_2.TENANT):
                    program_2.finish()
        assert len(sent) == 4  # the unknown, failed, blocked and queued ones
        assert app.get("waiting").result() == [AWKWARD, 5, True]
        assert app.get("resolved").result() == "12.50 sent d"
        assert app.state("counter").read().value == {"n": 7}
        assert app.state("notes").read().value == {"title": "first", "awkward": AWKWARD, "lines": ["one"]}
        assert app.state("notes").read(at=3).value["title"] == "second"
        assert app.stream("stock").project(level, at=2).value == 7
        assert app.stream("stock").project(level).value == app.stream("pruned stock").project(level).value == 8
    app.close()
    assert programs.surefoot("verify", "--store", address).returncode == 0


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_released_file_opens_and_its_runs_finish(version, store, programs, monkeypatch):
    shutil.copy(HERE / f"v{version}.db", store)
    finish_everything(version, store, programs, monkeypatch)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_released_export_imports_and_its_runs_finish(version, store, programs, monkeypatch):
    imported = programs.surefoot("import", HERE / f"v{version}.jsonl")
    assert imported.returncode == 0, imported.stderr
    finish_everything(version, store, programs, monkeypatch)


def test_the_newest_file_holds_every_kind_of_event_of_its_format(sqlite_store):
    shutil.copy(HERE / f"v{VERSIONS[-1]}.db", sqlite_store)
    stored = {json.loads(body)["type"] for (body,) in Raw(sqlite_store).sql("SELECT body FROM events")}
    known = {*TYPE_NAMES.values(), "state.set", "state.add", "state.push", "state.compensate", "stocked"}
    unreleased = len(sqlite_schema.MIGRATIONS) - VERSIONS[-1]
    assert len(postgres_schema.MIGRATIONS) == len(sqlite_schema.MIGRATIONS) and unreleased in (0, 1)
    assert stored <= known if unreleased else stored == known
