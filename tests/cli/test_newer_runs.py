"""A run that a newer release wrote is left alone, and is never called damaged."""

import contextlib

import msgspec
import pytest

from surefoot.core import chain
from surefoot.store import open_store
from surefoot.store.contract import Append

KEY = chain.Key("default", "run", "newer")
UNKNOWN = "run.teleported"


@pytest.fixture(autouse=True)
def runs(app, store):
    """'parent' and its child 'newer' have finished, and a later release has added two events to the child."""
    child = app.workflow(name="child")(lambda: "done")
    app.workflow(name="parent")(lambda: child.run("newer")).run("parent")
    with contextlib.closing(open_store(store)) as db:
        link = db.read(lambda reader: reader.heads([KEY]))[KEY].link
        records = chain.seal(link, [chain.Envelope(UNKNOWN, 1.0, stamp, msgspec.Raw(b"{}")) for stamp in (1, 2)])
        assert db.append([Append(KEY, "run", link, records)]) == [True]


def stored(raw):
    [(serial,)] = raw.sql("SELECT serial FROM streams WHERE name = 'newer'")
    listing = raw.sql("SELECT * FROM streams WHERE serial = ?", serial)
    return listing, raw.sql("SELECT revision, body FROM events WHERE stream = ? ORDER BY revision", serial)


def test_verify_checks_its_hashes_and_rebuilds_nothing(cli, raw):
    before = stored(raw)
    said = cli("verify", "--rebuild")
    assert said.code == 0 and "Note: run 'newer': a newer release" in said.out and "no damage" in said.out
    assert stored(raw) == before
    last = len(before[1])
    raw.alter_event("newer", last)
    [finding] = cli("verify", "--json").json()["findings"]
    assert (finding["kind"], finding["revision"]) == ("damage", last)


@pytest.mark.parametrize(("chosen", "code"), [(["newer"], 1), (["parent"], 0), (["--older-than", "0"], 0)])
def test_prune_keeps_it(cli, raw, chosen, code):
    before = stored(raw)
    said = cli("prune", *chosen)
    assert said.code == code and "Kept run 'newer': a newer release" in said.out and "damaged" not in said.out
    assert stored(raw) == before


def test_export_copies_it_and_import_asks_for_an_upgrade(cli, store, tmp_path):
    said = cli("export")
    assert (said.code, said.out.count(UNKNOWN)) == (0, 2) and "Copied run 'newer'" in said.err
    (tmp_path / "all.jsonl").write_text(said.out)
    said = cli("import", "all.jsonl", "--store", "other.db")
    assert said.code == 2 and "Cannot read run 'newer': a newer release" in said.err
    assert "Nothing was imported" in said.err and not (tmp_path / "other.db").exists()
