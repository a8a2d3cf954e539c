import json
import os
import re
import signal
from pathlib import Path

import pytest

import surefoot
from surefoot import Conflict, Snapshot
from tests.support.programs import eventually

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
ODD = {"text": "é\0\ud800\u2028", "bytes": b"\xff", "numbers": [1e22, 1.0, 2**70, -0.0], "$map": {1: None}}


def fill(app):
    for number in range(5):
        app.state("counter", checkpoint_every=2).add("n", number)
    app.state("a/b c?").set(ODD, expect=0, id="odd")
    with app.using(tenant="shop"):
        app.stream("inventory").append("added", ODD, id="e1", version=3)
    app.workflow(name="work")(lambda: app.state("counter").add("n", 1)).run("run-1")


def exported(cli, *arguments, name="export.jsonl"):
    said = cli("export", *arguments)
    assert (said.code, said.err) == (0, "")
    Path(name).write_text(said.out, encoding="utf-8")
    return said.out.split("\n")[:-1]


def save(lines, name="edited.jsonl"):
    Path(name).write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return name


@pytest.mark.parametrize("direction", ["out of it", "into it"])
def test_export_then_import_gives_equal_state_heads_and_counts(cli, store, direction):
    source, target = (store, "other.db") if direction == "out of it" else ("other.db", store)
    old, new = surefoot.App(source), surefoot.App(target)
    fill(old)
    lines = exported(cli, "--store", source)
    events = sum('"sequence"' in line for line in lines)
    first, again = (cli("import", "export.jsonl", "--store", target, "--json").json() for _ in range(2))
    assert (first["applied"], first["streams"], again["applied"], again["skipped"]) == (events, 4, 0, events)
    assert exported(cli, "--store", target, name="second.jsonl")[1:-1] == lines[1:-1]
    assert cli("verify", "--store", target, "--head", "export.jsonl").code == 0
    assert new.state("counter").read() == old.state("counter").read() == Snapshot({"n": 11}, 6)
    assert repr(new.state("a/b c?").read().value) == repr(ODD)
    assert new.state("a/b c?").set(ODD, expect=0, id="odd") == 1
    assert (new.runs(status="succeeded")[0].result(), new.streams()) == (11, ["a/b c?", "counter"])
    old.close()
    new.close()


@sqlite_only
def test_every_line_is_a_cloudevent_and_survives_other_json_tools(cli, app):
    fill(app)
    events = [json.loads(line) for line in exported(cli)]
    for event in events:
        assert event["specversion"] == "1.0" and event["id"] and event["source"] and event["type"]
        attributes = {name: value for name, value in event.items() if name != "data"}
        assert all(re.fullmatch("[a-z0-9]{1,20}", name) for name in attributes)
        assert all(type(value) is str or (type(value) is int and value < 2**31) for value in attributes.values())
    assert len({(event["source"], event["id"]) for event in events}) == len(events)
    Path("windows.jsonl").write_text("\r\n\r\n".join(map(json.dumps, events)), encoding="utf-16")
    assert cli("import", "windows.jsonl", "--store", "new.db").code == 0


@sqlite_only
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda lines: lines[:2] + lines[3:], "line 3: .* after 0 good events: expected revision 1, got 2"),
        (lambda lines: [*lines[:2], *lines[2:7][::-1], *lines[7:]], "expected revision 1, got 5"),
        (lambda lines: lines[:6] + lines[7:], "ends at revision 4, short of the known head, revision 5"),
        (lambda lines: lines[:5], "ends at revision 3, short of the known head"),
        (lambda lines: lines[:7], "cut short"),
        (lambda lines: lines[:7] + lines[-1:], "should hold 2 streams"),
        (lambda lines: [line.replace('"delta":3', '"delta":4') for line in lines], "revision 4 was altered"),
        (lambda lines: [*lines[:3], lines[2].replace('"n"', '"m"'), *lines[3:]], "twice with different content"),
    ],
    ids=["gap", "reversed", "lost tail", "cut in a stream", "cut between streams", "lost stream", "altered", "twice"],
)
def test_a_bad_export_is_blocked_and_no_store_is_made(cli, app, edit, words):
    for number in range(5):
        app.state("counter").add("n", number)
    app.stream("other").append("x")
    said = cli("import", save(edit(exported(cli))), "--store", "new.db")
    assert said.code == 1 and re.search(words, said.err) and "Nothing was imported" in said.err
    assert not os.path.exists("new.db")


@sqlite_only
def test_an_identical_duplicate_is_skipped(cli, app):
    app.state("counter").add("n", 6)
    lines = exported(cli)
    done = cli("import", save(lines[:3] + lines[2:]), "--store", "new.db", "--json").json()
    assert (done["applied"], done["skipped"]) == (1, 1)


def test_a_later_export_extends_an_earlier_one_and_a_fork_imports_nothing(cli, store, app):
    source = surefoot.App("source.db")
    source.stream("first").append("x")
    source.state("counter").add("n", 1)
    exported(cli, "--store", "source.db", name="early.jsonl")
    source.state("counter").add("n", 1)
    exported(cli, "--store", "source.db", name="late.jsonl")
    assert [
        cli("import", name, "--json").json()["applied"] for name in ("early.jsonl", "late.jsonl", "early.jsonl")
    ] == [2, 1, 0]
    app.state("counter").add("n", 10)
    for _ in range(2):
        source.stream("first").append("y")
        source.state("counter").add("n", 1)
        exported(cli, "--store", "source.db")
        said = cli("import", "export.jsonl")
        assert said.code == 2 and "another history for stream 'counter'" in said.err
        assert (len(app.stream("first").events()), app.state("counter").read().value) == (1, {"n": 12})
    source.close()


def test_an_export_restores_a_damaged_history_and_leaves_one_out(cli, app, raw):
    fill(app)
    exported(cli)
    raw.delete_event("counter", 2)
    raw.alter_event("run-1", 2)
    said = cli("export")
    assert said.code == 1 and "Left out stream 'counter'" in said.err and "/counter" not in said.out
    assert cli("import", "export.jsonl", "--json").json()["restored"] == 2
    assert cli("verify").code == 0


@sqlite_only
def test_tenants_are_kept_apart(cli, app):
    fill(app)
    exported(cli)
    assert "would merge" in cli("import", "export.jsonl", "--store", "new.db", "--tenant", "all").err
    assert len(exported(cli, "--tenant", "shop")) == 4
    assert cli("import", "export.jsonl", "--tenant", "copy").code == 0
    assert [each["name"] for each in cli("streams", "--tenant", "copy", "--json").json()] == ["inventory"]


@sqlite_only
def test_another_tenant_refuses_linked_runs_that_are_unfinished_and_warns_of_finished_ones(cli, app):
    child = app.workflow(name="child")(lambda: surefoot.wait("go"))
    parent = app.workflow(name="parent")(lambda: child.run("child")).start("parent")
    with app.worker():
        eventually(lambda: len(app.runs(status="waiting")) == 2)
        exported(cli)
        assert "unfinished and tied to other runs" in cli("import", "export.jsonl", "--tenant", "copy").err
        app.get("child").signal("go", None)
        parent.result()
    exported(cli)
    moved = cli("import", "export.jsonl", "--tenant", "copy")
    assert moved.code == 0 and "The links of 2 runs to parents or children still name the file's tenant" in moved.err
    assert not cli("import", "export.jsonl", "--store", "new.db").err


REFUNDER = """
    app = surefoot.App(lease=600)

    @app.effect(dedupe_window=3600)
    def refund(cents: int) -> str:
        receipt = post("/refunds", cents, surefoot.current().key)["id"]
        return die() if sys.argv[1:] else receipt

    @app.workflow
    def support():
        return refund(5)

    print(support.run("ticket"))
"""


def test_a_killed_run_resumes_in_another_store_with_the_same_effect_key(cli, store, programs, provider):
    provider.mode = "dedupe"
    program = programs.write(REFUNDER)
    assert programs.run(program, "die", SUREFOOT_STORE="old.db").returncode == -signal.SIGKILL
    importer = programs.start("-m", "surefoot", "import")
    assert importer.communicate("\n".join(exported(cli, "--store", "old.db")))[1] == ""
    assert programs.run(program).returncode == 0
    assert (len(provider.effects), len(provider.calls), provider.calls[0].key) == (1, 2, provider.calls[1].key)


def test_tombstones_and_pruned_histories_survive(cli, store, app):
    source = surefoot.App("source.db")
    fill(source)
    count = source.projection(initial=0, name="count", checkpoint_every=1)(lambda n, event: n + 1)
    source.stream("log").append("x")
    source.stream("log").project(count)
    source.stream("log").append("y")
    assert cli("prune", "run-1", "--store", "source.db").code == 0
    assert cli("prune", "--history", "counter", "log", "--store", "source.db").code == 0
    lines = exported(cli, "--store", "source.db")
    assert (
        "checkpoint for pruned revision 4 is missing"
        in cli("import", save(each for each in lines if ".checkpoint" not in each)).err
    )
    assert [cli("import", "export.jsonl").code for _ in range(2)] == [0, 0]
    assert exported(cli, name="second.jsonl")[1:-1] == lines[1:-1]
    assert (app.state("counter").read().value, app.stream("log").project(count).value) == ({"n": 11}, 2)
    with pytest.raises(Conflict, match="pruned"):
        app.workflow(name="work")(lambda: 0).run("run-1")
    source.close()


@pytest.mark.parametrize("known_by", ["id", "revision", "note"])
def test_events_from_elsewhere_import_once_and_can_be_extended(cli, app, known_by):
    rows = [
        f"stream,type,units,{known_by}",
        "stock,added,10,1",
        "other,added,5,1",
        "stock,removed,3,2",
        "stock,added,1,3",
    ]
    counts = [cli("import", save(rows[:end], "rows.csv"), "--json").json()["applied"] for end in (4, 4, 5)]
    assert counts == [3, 0, 1]
    assert [event.data["units"] for event in app.stream("stock").events()] == [10, 3, 1]
    said = cli("import", save([rows[0], "new,added,1,1", "stock,added,99,1"], "rows.csv"))
    assert said.code in (1, 2) and "rows.csv, line 3" in said.err and "content" in said.err
    assert app.streams() == ["other", "stock"]


@sqlite_only
def test_a_long_file_with_a_late_gap_imports_nothing(cli, app):
    rows = [json.dumps({"type": "x", "revision": n, "id": f"e{n}"}) for n in (*range(1, 4500), 4499, 7, 4501)]
    said = cli("import", save(rows), "--stream", "log")
    assert said.code == 1 and "line 4502" in said.err and "expected revision 4500, got 4501" in said.err
    assert app.streams() == []
    done = cli("import", save(rows[:-1]), "--stream", "log", "--json").json()
    assert (done["applied"], done["skipped"]) == (4499, 2)


@sqlite_only
def test_a_wrong_file_is_named_with_its_remedy(cli, app):
    app.state("counter").add("n")
    exported(cli, "--heads", name="heads.jsonl")
    for name, words in (
        ("absent.csv", "Check the path"),
        (".", "Is a directory"),
        ("heads.jsonl", "without --heads"),
        (save(['{"surefootrole": "Head"}'], "edited.jsonl"), "its surefootrole is 'Head'"),
        (save(["type,units", "added,1"], "nameless.csv"), "--stream NAME"),
        (save(["type,stream", "added,counter"], "state.csv"), "is a state"),
    ):
        said = cli("import", name)
        assert said.code == 2 and words in said.err


def test_a_refused_import_keeps_not_even_a_tombstone(cli, app):
    source = surefoot.App("source.db")
    source.workflow(name="work")(lambda: 1).run("old")
    source.state("counter").add("n", 1)
    source.close()
    app.state("counter").add("n", 2)
    assert cli("prune", "old", "--store", "source.db").code == 0
    exported(cli, "--store", "source.db")
    assert "Nothing was imported" in cli("import", "export.jsonl").err
    assert app.workflow(name="work")(lambda: 2).run("old") == 2


@sqlite_only
def test_another_days_rows_are_not_taken_for_a_repeat(cli, app):
    def load(day):
        return cli("import", save(["type,cents,time", f"paid,100,2030-01-{day}"], "day.csv"), "--stream", "till")

    assert [load("01").code for _ in range(2)] == [0, 0]
    said = load("02")
    assert said.code == 1 and "Give each an id" in said.err
    assert [event.time.day for event in app.stream("till").events()] == [1]


@sqlite_only
def test_rows_whose_ids_were_pruned_are_not_imported_again(cli, app):
    stock, count = app.stream("stock"), app.projection(initial=0, checkpoint_every=1)(lambda n, event: n + 1)
    rows = save(["stream,type,id", "stock,added,e1", "stock,added,e2"], "rows.csv")
    cli("import", rows)
    stock.project(count)
    assert cli("prune", "--history", "stock", "--older-than", "0").code == 0
    said = cli("import", rows)
    assert said.code == 2 and "line 2" in said.err and "Give it its revision" in said.err
    for applied in (1, 0):
        later = save(["stream,type,id,revision", "stock,added,e3,3"], "later.csv")
        assert cli("import", later, "--json").json()["applied"] == applied
    assert stock.project(count).value == 3


@sqlite_only
@pytest.mark.parametrize("selection", [["parent"], ["--tenant", "default"]], ids=["by name", "by tenant"])
def test_an_unfinished_run_is_exported_with_its_children_so_that_none_runs_again(cli, app, raw, selection):
    sent = []

    @app.effect
    def send():
        sent.append(1)
        raise OSError

    @app.workflow
    def child():
        with app.using(tenant="mail"):
            send.once("letter")

    parent = app.workflow(name="parent")(lambda: child.run("child"))
    with pytest.raises(surefoot.OutcomeUnknown):
        parent.run("parent")
    exported(cli, *selection)
    assert cli("import", "export.jsonl", "--store", "new.db", "--json").json()["streams"] == 3
    with app.using(store="new.db"), pytest.raises(surefoot.OutcomeUnknown):
        parent.run("parent")
    assert sent == [1]
    raw.delete_event("letter", 2)
    said = cli("export", *selection)
    assert said.code == 1 and "/run/" not in said.out and "awaits the damaged run 'letter'" in said.err


def cloudevents(*events):
    usual = {"specversion": "1.0", "type": "sold", "subject": "order", "source": "/till/1", "data": {"n": 1}}
    return save([json.dumps([usual | event for event in events])], "batch.json")


def test_a_cloudevent_is_known_by_source_and_id_and_keeps_its_attributes(cli, app):
    more = {"source": "/till/2", "dataschema": "urn:sale", "version": "1.2.0", "sampled": True}
    batch = cloudevents({"id": "1"}, {"id": "1"} | more, {"id": "1"} | more)
    assert [cli("import", batch, "--json").json()["applied"] for _ in range(2)] == [2, 0]
    first, second = events = app.stream("order").events()
    assert (first.id, second.id) == ("1", "/till/2 1")
    assert second.attributes == {"specversion": "1.0", "type": "sold", "subject": "order", "id": "1"} | more
    read = app.workflow(name="read")(lambda: [event.attributes["source"] for event in app.stream("order").events()])
    assert read.run("read") == ["/till/1", "/till/2"]
    exported(cli, "order")
    assert cli("import", "export.jsonl", "--store", "new.db").code == 0
    with app.using(store="new.db"):
        assert app.stream("order").events() == events


@sqlite_only
def test_a_cloudevent_that_was_stored_without_its_source_is_not_stored_again(cli, app):
    app.stream("order").append("sold", {"n": 1}, id="1")
    assert cli("import", cloudevents({"id": "1"}), "--json").json()["skipped"] == 1


@sqlite_only
def test_a_sequence_orders_the_events_of_its_source(cli, app):
    said = cli(
        "import",
        cloudevents(
            {"id": "a", "sequence": "8", "subject": "other"},
            {"id": "b", "sequence": "9"},
            {"id": "c", "sequence": "A1", "source": "/till/2"},
            {"id": "d", "sequence": "12"},
        ),
    )
    assert said.code == 0 and "skips numbers in 1 place. '/till/1' goes from 9 to 12" in said.err
    said = cli("import", cloudevents({"id": "b", "sequence": "9"}, {"id": "e", "sequence": "10"}))
    assert said.code == 1 and "Sequence '10' of the source '/till/1' comes after '12'" in said.err
    assert [event.id for event in app.stream("order").events()] == ["b", "c", "d"]


@sqlite_only
def test_columns_are_named_with_map_and_a_missing_time_is_reported(cli, app):
    log = save(["case:concept:name;concept:name;time:timestamp;cost", "c1;paid;01/02/2026;1.250"], "log.csv")
    assert "'case:concept:name', 'concept:name', 'time:timestamp'" in cli("import", log).err
    named = [log, "--map", "stream=case:concept:name", "--map", "type=concept:name", "--decimal", "comma"]
    said = cli("import", *named, "--store", "undated.db", "--json")
    assert said.json()["undated"] == 1 and "--map time=COLUMN" in said.err
    assert cli("import", *named, "--map", "time=time:timestamp", "--dates", "dmy").err == ""
    [event] = app.stream("c1").events()
    assert (event.type, f"{event.time:%F}", event.data) == ("paid", "2026-02-01", {"cost": 1250})
