"""State and streams, against the `eventsourcing` package on SQLite. `sizes` takes `latest` and `growth`.

Both stores are SQLite files in WAL mode with every commit synced. Replay folds small events from the first, with no
checkpoint or snapshot; Surefoot also verifies each event's hash. The latest value is read through a new handle, so
nothing is cached, with 50 events after the last checkpoint. Sizes are of the closed file, checkpoints included.
"""

import os
import sqlite3
from contextlib import closing

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

import surefoot
from benchmarks.figures import Figure, Row, Target, in_turns, scaled, timed

REPLAYED, APPENDED, LONG, MESSAGES = map(scaled, (20_000, 500, 1_000_000, 500))
TAIL = 50


class Stock(Aggregate):
    def __init__(self):
        self.units = 0

    @event("Added")
    def add(self, units):
        self.units += units


def peer(path):
    application = Application(env={"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(path)})
    with closing(sqlite3.connect(path)) as connection:
        settings = [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")]
    check(settings, ["wal", 2])  # it keeps SQLite's default, which is FULL
    return application


def check(found, expected):
    if found != expected:
        raise AssertionError(f"expected {expected}, found {found}")


def add(units: int, event: surefoot.Event) -> int:
    return units + event.data["units"]


def fill(app, name, count):
    stream = app.stream(name)
    entry = stream.entry("added", {"units": 1})
    for start in range(0, count, 10_000):
        app.append(*[entry] * min(10_000, count - start))
    return stream


def replay(folder):
    app, theirs, stock = surefoot.App(folder / "replay.db"), peer(folder / "replay-peer.db"), Stock()
    level = app.projection(initial=0, checkpoint_every=10**9)(add)
    stream = fill(app, "stock", REPLAYED)
    for _ in range(REPLAYED):
        stock.add(1)
    theirs.save(stock)
    figures = in_turns(
        5,
        "events/s",
        {
            "Surefoot, verified replay": lambda _: (
                REPLAYED / timed(lambda: check(stream.project(level).value, REPLAYED))
            ),
            "eventsourcing, replay": lambda _: (
                REPLAYED / timed(lambda: check(theirs.repository.get(stock.id).units, REPLAYED))
            ),
        },
    )
    ours, peers = figures.values()
    yield from (ours, peers, Target("Verified replay against eventsourcing", ours.median / peers.median, at_least=5))
    yield Row.of(f"Replaying {REPLAYED:,} events, with each hash verified / in `eventsourcing`", ours, peers)


def appends(folder):
    app, theirs, stock = surefoot.App(folder / "append.db"), peer(folder / "append-peer.db"), Stock()
    stream, counter = app.stream("stock"), app.state("counter")

    def rate(append):
        return lambda _: APPENDED / timed(lambda: [append() for _ in range(APPENDED)])

    figures = in_turns(
        7,
        "appends/s",
        {
            "Surefoot, stream.append": rate(lambda: stream.append("added", {"units": 1})),
            "eventsourcing, save": rate(lambda: stock.add(1) or theirs.save(stock)),
            "Surefoot, state.add": rate(lambda: counter.add("units", 1)),
        },
    )
    yield from figures.values()
    ours, peers, _ = figures.values()
    yield Row.of("Single synced appends / in `eventsourcing`", ours, peers)
    yield Target("Single synced appends against eventsourcing", ours.median / peers.median, at_least=1)


def latest(folder):
    app = surefoot.App(folder / "latest.db")
    level = app.projection(initial=0)(add)
    for length in (1000, LONG):
        fill(app, str(length), length - TAIL).project(level)
        fill(app, str(length), TAIL)

    def microseconds(length):
        def read():
            check(app.stream(str(length)).project(level).value, length)

        return lambda _: timed(lambda: [read() for _ in range(200)]) / 200 * 1e6

    return in_turns(7, "µs", {f"Latest value of {n:,} events": microseconds(n) for n in (1000, LONG)}).values()


def growth(folder):
    for count in (MESSAGES, 10 * MESSAGES):
        path = folder / f"chat-{count}.db"
        app = surefoot.App(path)
        chat = app.state("chat")
        for _ in range(count):
            chat.push("messages", os.urandom(500).hex())
        check(len(app.state("chat").read().value["messages"]), count)
        app.close()
        size = sum(each.stat().st_size for each in folder.glob(f"{path.name}*")) / 1e6
        yield Figure(f"Store of {count:,} pushed messages", [size], "MB")


def measure(folder):
    yield from replay(folder)
    yield from appends(folder)
