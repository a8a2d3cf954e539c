import asyncio
import collections
from dataclasses import dataclass

import pytest

import surefoot
from surefoot import Blocked, Conflict, Invalid, NotFound, Snapshot
from surefoot.api.streams import recovery
from surefoot.core import chain, checkpoint
from surefoot.store.sqlite import _Session

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def level_of(app, **options):
    @app.projection(initial=0, name="level", **options)
    def level(units: int, event: surefoot.Event) -> int:
        return units + event.data["units"] * (1 if event.type == "added" else -1)

    return level


def stocked(app):
    stock = app.stream("inventory")
    for kind, units in (("added", 10), ("removed", 3), ("added", 1)):
        stock.append(kind, {"units": units})
    return stock


def test_a_projection_gives_the_latest_value_and_any_earlier_one(app):
    stock, level = stocked(app), level_of(app)
    assert (stock.project(level), stock.project(level, at=2)) == (Snapshot(8, 3), Snapshot(7, 2))
    assert stock.project(level, at=0) == Snapshot(0, 0)
    with app.using(tenant="other"), pytest.raises(NotFound, match="not in this tenant"):
        app.stream("inventory").project(level)


def test_events_are_read_in_pages(app):
    stock = stocked(app)

    def revisions(*after, **options):
        return [event.revision for event in stock.events(*after, **options)]

    assert (revisions(), revisions(1, limit=1), revisions(last=2), revisions(last=9)) == (
        [1, 2, 3],
        [2],
        [2, 3],
        [1, 2, 3],
    )
    assert revisions(3) == revisions(last=0) == revisions(limit=0) == []


def test_the_same_id_again_is_a_no_op_and_other_content_a_conflict(app):
    stock = app.stream("inventory")
    assert stock.append("added", {"units": 1, "by": "a"}, id="e1", expect=0) == 1
    assert stock.append("added", {"by": "a", "units": 1}, id="e1", expect=0) == 1
    for other in (("removed", {"units": 1, "by": "a"}), ("added", {"units": True, "by": "a"})):
        with pytest.raises(Conflict, match="other content"):
            stock.append(*other, id="e1")
    with pytest.raises(Conflict, match="expected revision 0"):
        stock.append("added", expect=0)
    assert len(stock.events()) == 1


def test_a_batch_over_several_streams_is_all_or_nothing(app):
    one, two = app.stream("one"), app.stream("two")
    assert app.append(one.entry("a", expect=0), two.entry("b", id="x"), one.entry("c"), two.entry("b", id="x")) == [
        1,
        1,
        2,
        1,
    ]
    with pytest.raises(Conflict, match="'two' is at revision 1"):
        app.append(one.entry("d", expect=2), app.stream("three").entry("e"), two.entry("f", expect=0))
    assert (len(one.events()), len(two.events()), app.streams(), app.streams(prefix="t")) == (
        2,
        1,
        ["one", "two"],
        ["two"],
    )


def test_deleting_frees_the_name_and_forgets_the_checkpoints(app):
    stock, level = stocked(app), level_of(app, checkpoint_every=1)
    assert stock.project(level).value == 8
    with pytest.raises(Conflict):
        stock.delete(expect=2)
    assert (app.stream("inventory").delete(expect=3), stock.delete(), app.streams()) == (True, False, [])
    assert stock.append("added", {"units": 2}) == 1
    assert stock.project(level) == Snapshot(2, 1)


@sqlite_only
def test_a_name_is_a_state_or_a_stream_and_never_both(app):
    stocked(app)
    app.state("counter").add("n")
    for call in (app.state("inventory").read, app.state("inventory").delete, lambda: app.stream("counter").append("x")):
        with pytest.raises(Conflict, match=r"Open it with app\.st"):
            call()


@sqlite_only
def test_event_classes_can_be_renamed_and_upcast_without_rewriting_a_row(app, store, raw):
    @app.event("added")
    @dataclass
    class Added:
        units: int

    stock = app.stream("inventory")
    stock.append(Added(10))
    stock.append("removed", {"units": 3})
    stock.append(Added(1))
    with pytest.raises(Invalid, match="does not fit"):
        stock.append("added", {"units": "many"})
    rows, later = raw.sql("SELECT * FROM events"), surefoot.App(store)

    @later.event("added", version=2)
    @dataclass
    class Restocked:
        count: int

    @later.projection(initial=0)
    def level(units: int, event: surefoot.Event) -> int:
        return units + event.data.count if isinstance(event.data, Restocked) else units - event.data["units"]

    with pytest.raises(Blocked, match=r"@app.upcast\('added', version=1\)"):
        later.stream("inventory").project(level)
    later.upcast("added", version=1)(lambda data: {"count": data["units"]})
    assert [later.stream("inventory").project(level, at).value for at in (None, 2)] == [8, 7]
    assert raw.sql("SELECT * FROM events") == rows
    later.stream("inventory").append(Restocked(5))
    with pytest.raises(Blocked, match="Deploy the newer code"):
        stock.events()
    later.close()


@sqlite_only
def test_a_checkpoint_belongs_to_a_version(app):
    stock = stocked(app)
    assert stock.project(level_of(app, checkpoint_every=1)).value == 8
    count = app.projection(initial=0, name="level", version=2, checkpoint_every=1)(lambda n, event: n + 1)
    assert stock.project(count).value == 3
    with pytest.raises(Invalid, match="would share checkpoints"):
        level_of(app)


@sqlite_only
@pytest.mark.parametrize("initial", [collections.Counter(), {"added": (), "removed": ()}], ids=["Counter", "tuples"])
def test_a_value_that_would_come_back_changed_is_never_checkpointed(app, raw, caplog, initial):
    @app.projection(initial=initial, checkpoint_every=1)
    def tally(counts, event):
        counts[event.type] += (1,) if isinstance(counts[event.type], tuple) else 1
        return counts

    stock = stocked(app)
    first, second = stock.project(tally), stock.project(tally)
    assert repr(first) == repr(second)
    assert raw.sql("SELECT * FROM checkpoints") == []
    assert "Annotate the function with exactly the type" in caplog.text


@dataclass
class Shelf:
    units: int
    kinds: set[str]


@sqlite_only
def test_a_checkpoint_is_revived_by_the_return_annotation(app, raw):
    @app.projection(initial=Shelf(0, set()), checkpoint_every=2)
    def shelf(value: Shelf, event: surefoot.Event) -> Shelf:
        value.kinds.add(event.type)
        return Shelf(value.units + event.data["units"], value.kinds)

    stock = stocked(app)
    stock.project(shelf)
    raw.delete_event("inventory", 1)  # so the answer can only come from the checkpoint
    stock.append("lost", {"units": 1})
    assert asyncio.run(stock.aio.project(shelf)).value == Shelf(15, {"added", "removed", "lost"})


@sqlite_only
def test_the_projections_own_error_reaches_the_caller(app):
    @app.projection(initial=0)
    def impatient(value, event):
        raise TimeoutError("its own")

    with pytest.raises(TimeoutError, match="its own"):
        stocked(app).project(impatient)


@sqlite_only
def test_opening_a_long_stream_reads_as_few_rows_as_a_short_one(app, monkeypatch):
    merged = app.projection(initial={}, name="merged", checkpoint_every=50)(lambda value, event: value | event.data)
    rows, events = collections.Counter(), _Session.events

    def counted(session, key, after, limit):
        found = events(session, key, after, limit)
        rows[key.name] += len(found)
        return found

    for length in (100, 10_000):
        session = app.stream(str(length))
        app.append(session.entry("set", {"first": 1}), *(session.entry("set", {"n": n}) for n in range(length - 11)))
        session.project(merged)
        app.append(*(session.entry("set", {"n": n}) for n in range(10)))
        with monkeypatch.context() as patched:
            patched.setattr(_Session, "events", counted)
            assert session.project(merged) == Snapshot({"first": 1, "n": 9}, length)
            assert [event.data["n"] for event in session.events(last=10)] == list(range(10))
    assert rows["100"] == rows["10000"] < 25


@sqlite_only
def test_every_checkpoint_is_found_in_few_queries(app, monkeypatch):
    app.stream("log").append("x")
    key, store, queries = chain.Key("default", "stream", "log"), app._place().engine.store, []
    saved = [checkpoint.make(key, f"p{n % 20}", 1, chain.Link(1 + n // 20, b""), b"0") for n in range(2000)]
    store.write(lambda writer: [writer.save_checkpoint(key, each) for each in saved])
    query = _Session.checkpoints
    monkeypatch.setattr(_Session, "checkpoints", lambda *arguments: queries.append(1) or query(*arguments))
    assert sorted(store.read(lambda reader: list(recovery.checkpoints(reader, key, None)))) == sorted(saved)
    assert len(queries) < 15  # each sorts all the rows that are left
