import random
import shutil
from typing import NamedTuple

import apsw
import pytest

import surefoot
from surefoot.engine import system
from surefoot.proof.power_loss import Disk, OnDisk, none_survive
from surefoot.store.sqlite_file import SqliteFile


def half_survive(seed):
    """The disk was free to write any of the unsynced changes, in any order."""
    chance = random.Random(seed)
    return lambda: chance.random() < 0.5


class Promised(NamedTuple):
    """What had been acknowledged by the time that the disk was at `position`."""

    position: int
    events: int
    intents: int
    results: int


def record(disk, path):
    """Append events and run workflows, with a WAL checkpoint in the middle, and note every acknowledgement."""
    promised = [Promised(0, 0, 0, 0)]

    def note(**counts):
        promised.append(promised[-1]._replace(position=disk.position, **counts))

    with system.installed(OnDisk(disk.name)):
        app = surefoot.App(path)

        @app.effect
        def pay(number: int) -> int:
            note(intents=number)
            return number

        @app.workflow
        def order(number: int) -> int:
            return pay(number)

        for number in range(1, 5):
            app.stream("ledger").append("added", {"units": number, "padding": "x" * 1500 * number})
            note(events=number)
            order.run(f"order-{number}", number)
            note(results=number)
            if number == 2:
                app.close()
        app.close()
    return promised


def broken_promises(path, promised):
    app = surefoot.App(path)
    try:
        runs = [run.describe() for run in app.runs()]
        assert not any(run["damaged"] for run in runs)
        found = Promised(
            promised.position,
            len(app.stream("ledger").events()),
            sum(len(run["calls"]) for run in runs),
            sum(run["status"] == "succeeded" for run in runs),
        )
        engine = app._place().engine
        assert not engine.is_open or engine.store.check() == []
    finally:
        app.close()
    return [name for name, kept, due in zip(Promised._fields, found, promised, strict=True) if kept < due]


def sweep(tmp_path, survives):
    """Cut the power at every position, and give the promises that each cut broke."""
    with Disk() as disk:
        promised = record(disk, tmp_path / "store.db")
    assert {operation.kind for operation in disk.operations} >= {"write", "sync", "delete"}
    for position in range(disk.position + 1):
        disk.cut(position, tmp_path / "cut", survives)
        due = max(each for each in promised if each.position <= position)
        yield broken_promises(tmp_path / "cut" / "store.db", due)
        shutil.rmtree(tmp_path / "cut")


@pytest.mark.parametrize("survives", [none_survive, half_survive(1)], ids=["none survive", "half survive"])
def test_no_cut_loses_an_acknowledged_event_intent_or_result(tmp_path, survives):
    cuts = list(sweep(tmp_path, survives))
    assert len(cuts) > 100
    assert not any(cuts)


def test_synchronous_normal_loses_acknowledged_writes(tmp_path, monkeypatch):
    connect = SqliteFile.connect

    def connect_carelessly(self):
        connection = connect(self)
        connection.pragma("synchronous", "NORMAL")
        return connection

    monkeypatch.setattr(SqliteFile, "connect", connect_carelessly)
    assert {name for broken in sweep(tmp_path, none_survive) for name in broken} == {"events", "intents", "results"}


def test_a_cut_with_every_write_surviving_is_the_real_file(tmp_path):
    with Disk() as disk:
        connection = apsw.Connection(str(tmp_path / "plain.db"), vfs=disk.name)
        connection.execute("PRAGMA synchronous = OFF; CREATE TABLE t AS SELECT zeroblob(99999); DROP TABLE t; VACUUM")
        connection.close()
    disk.cut(disk.position, tmp_path / "kept", lambda: True)
    disk.cut(disk.position, tmp_path / "lost")
    assert (tmp_path / "kept/plain.db").read_bytes() == (tmp_path / "plain.db").read_bytes() != b""
    assert (tmp_path / "lost/plain.db").read_bytes() == b""
