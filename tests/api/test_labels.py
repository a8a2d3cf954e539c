"""Labels, priority, and tenants taking turns."""

import pytest

import surefoot
from surefoot.core import fairness
from surefoot.core.chain import Key
from surefoot.core.listing import Summary
from tests.store.test_contract import chained


def ids(handles):
    return sorted(each.id for each in handles)


def test_runs_are_found_by_label_and_workflow_and_children_inherit(app, raw):
    pay = app.effect(name="pay")(lambda: "paid")
    child = app.workflow(name="child")(lambda: None)
    nest = app.step(name="nest")(lambda: pay.once("in a step"))

    @app.workflow(name="parent")
    def parent():
        with app.using(labels={"part": "naïve 'a'=\"b\""}, priority=0):
            child.run("called")
        child.start("started")
        nest()

    with app.using(labels={"team": "ops"}, priority=3), app.using(labels={"day": "1"}):
        handle = parent.start("parent")
    with app.using(labels={"team": "not the worker's to give"}), app.worker():
        handle.result(timeout=60)
    child.run("plain")
    with app.using(tenant="other", labels={"team": "ops"}):
        child.run("elsewhere")

    assert ids(app.runs(labels={"team": "ops", "day": "1"})) == ["called", "in a step", "parent", "started"]
    assert ids(app.runs(labels={"team": "ops"}, workflow="child")) == ["called", "started"]
    assert ids(app.runs(labels={"part": "naïve 'a'=\"b\""}, status="succeeded")) == ["called"]
    assert app.runs(labels={"team": "op"}) == app.runs(labels={"team": "ops", "day": "2"}) == []
    described = [app.get(id).describe() for id in ("called", "started", "plain")]
    assert [(len(each["labels"]), each["priority"]) for each in described] == [(3, 0), (2, 3), (0, 0)]

    app._place().engine.store.write(lambda writer: writer.delete(Key("default", "run", "called"), tombstone=True))
    assert not raw.sql("SELECT 1 FROM streams WHERE labels LIKE '%part%'")
    assert raw.is_postgres or not raw.sql("SELECT 1 FROM labelled WHERE label LIKE 'part%'")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"labels": ["a"]}, "takes a dict"),
        ({"labels": {"a": 1}}, "value of the label 'a' must be a non-empty string"),
        ({"labels": {"a=b": "c"}}, "holds '='"),
        ({"labels": {"a" * 65: "c"}}, "limit is 64"),
        ({"labels": {"a": "c" * 257}}, "limit is 256"),
        ({"labels": {"a": "\0"}}, "NUL"),
        ({"labels": {str(n): "x" for n in range(17)}}, "16 labels"),
        ({"priority": 101}, "from -100 to 100"),
        ({"priority": 1.5}, "whole number"),
    ],
)
def test_bad_labels_and_priorities_are_refused(sqlite_store, options, complaint):
    with pytest.raises(surefoot.Invalid, match=complaint), surefoot.App(sqlite_store).using(**options):
        pass


def test_priority_goes_first_and_tenants_take_turns(app):
    order = []
    flow = app.workflow(name="flow")(lambda name: order.append(name))
    handles = []
    for name, priority in {"a-low": -1, "a-1": 0, "a-2": 0, "a-high": 5, "b-1": 0, "b-2": 0, "c-1": -9}.items():
        with app.using(tenant=name[0], priority=priority):
            handles.append(flow.start(name, name))
    with app.worker(concurrency=1):
        for handle in handles:
            handle.result(timeout=60)
    assert order == ["a-high", "b-1", "c-1", "a-1", "b-2", "a-2", "a-low"]


def test_one_run_is_not_held_up_by_another_tenants_ten_thousand(app):
    app.stream("opens the store").append("x")
    store = app._place().engine.store

    def queue(writer, tenant, names, priority=0, due=0.0):
        keys = [Key(tenant, "run", str(name)) for name in names]
        writer.expect(keys)
        writer.append([chained(key, b"start") for key in keys])
        for key in keys:
            writer.summarize(key, Summary("flow", "queued", "", False, due, None, 0, 1.0, 1.0, priority))

    def claim(last_tenant):
        [key] = store.write(lambda writer: writer.reserve(["flow"], [], 1, 600, last_tenant))
        return key.tenant, key.name

    for start in range(0, 10_000, 1000):
        store.write(lambda writer, start=start: queue(writer, "big", range(start, start + 1000)))
    store.write(lambda writer: queue(writer, "small", ["single"]))
    assert [claim(""), claim("big"), claim("small")] == [("big", "0"), ("small", "single"), ("big", "1")]

    long_ago = store.read(lambda reader: reader.now()) - 3 * fairness.HEAD_START
    store.write(lambda writer: (queue(writer, "big", ["urgent"], 1), queue(writer, "big", ["old"], -1, long_ago)))
    assert [claim("big")[1] for _ in range(3)] == ["old", "urgent", "2"]
