"""Labels and limits as the command shows, selects and moves them."""

import contextlib

import pytest

import surefoot
from tests.support.programs import eventually, is_suspended


@pytest.fixture
def queue(app):
    """Run 0 has ended, 1 holds the seat, and 2 and 3 wait for it. All but 3 are labelled."""
    limit = app.limit("customer", concurrency=1).by(lambda customer: customer)
    flow = app.workflow(name="flow", limit=limit)(lambda customer: surefoot.wait("go"))
    with app.using(labels={"team": "a=b"}, priority=2):
        handles = [flow.start(str(number), "acme") for number in range(3)]
    flow.start("3", "acme")
    handles[0].signal("go", None)
    with app.worker():
        eventually(lambda: reason(app, "1") == "for 'go'" and is_suspended(handles[1]))


def reason(app, id):
    return app.get(id).describe()["reason"]


def test_labels_and_limits_are_shown_and_labels_select(app, queue, cli):
    assert "Labels: team=a=b\nPriority: 2\nHolds the limit 'customer' ('acme')." in cli("show", "1").out
    shown = cli("show", "2").out
    assert "for the limit 'customer' ('acme')" in shown and "Ahead of it in 'customer' ('acme'): '1'." in shown
    for command in ("status", "runs"):
        assert "The limit 'customer' (1 at once): 1 holding, 2 waiting." in cli(command).out
    assert cli("runs").out.count("team=a=b") == 3
    assert sorted(each["id"] for each in cli("runs", "--label", "team=a=b", "--json").json()) == ["0", "1", "2"]
    assert "KEY=VALUE" in cli("runs", "--label", "team").err
    assert "neither a NAME" in cli("prune", "0", "--label", "team=a=b").err
    pruned = [cli("prune", "--older-than", "0s", "--label", each, "--json").json() for each in ("team=c", "team=a=b")]
    assert [each["pruned"] for each in pruned] == [0, 1]
    assert "Cancelled 2 of 2 runs" in cli("cancel", "--label", "team=a=b", "--status", "waiting", "--yes").out
    assert app.get("3").status() == "queued"


def test_queues_and_labels_survive_export_import_and_verify(app, queue, cli, raw, store, tmp_path):
    rows = "SELECT run, state, position FROM permits ORDER BY run"
    stored = raw.sql(rows)
    raw.sql("DELETE FROM permits WHERE run = '2'")
    assert cli("verify").code == 1
    assert "places in limits" in cli("verify", "--rebuild").out
    assert raw.sql(rows) == stored

    (tmp_path / "runs.jsonl").write_text(cli("export").out)
    assert cli("import", "runs.jsonl", "--store", store + "_copy").code == 0
    with app.using(store=store + "_copy"), app.worker():
        assert len(app.runs(labels={"team": "a=b"})) == 3
        app.get("1").signal("go", None)
        eventually(lambda: reason(app, "2") == "for 'go'")
        assert reason(app, "3") == "for the limit 'customer' ('acme')"
    assert cli("verify", "--store", store + "_copy").code == 0


def test_a_call_that_awaits_a_rate_counts_as_waiting_and_says_until_when(app, cli):
    step = app.step(name="step", limit=app.limit("slow", rate=1, per=3600))(lambda: None)
    handle = app.workflow(name="flow")(lambda: [step(), step()]).start("id")
    with app.worker():
        eventually(lambda: is_suspended(handle))
    assert "The limit 'slow' (1 in 3,600 s): 1 waiting." in cli("status").out
    assert "Its rate has room for it at " in cli("show", "id").out


def test_a_deadlocked_run_is_told_to_cancel_a_holder(app, cli):
    one = app.limit("one", concurrency=1)
    later = app.workflow(name="later", limit=one)(lambda: None)
    app.workflow(name="holder", limit=one)(lambda: app.get("later").result()).start("holder")
    handle = later.start("later")
    with app.worker():
        eventually(lambda: handle.status() == "blocked")
    assert "Or cancel another of the holders, then:" in cli("show", "later").out


def test_a_place_that_is_reserved_for_a_run_which_nobody_takes_up_is_counted_and_named(app, store, cli):
    def limited(owner, name):
        return owner.workflow(name=name, limit=owner.limit("one", concurrency=1))(lambda: surefoot.wait("go"))

    flow = limited(app, "flow")
    with contextlib.closing(surefoot.App(store)) as gone:
        first, absent, last = flow.start("first"), limited(gone, "other").start("absent"), flow.start("last")
        first.signal("go", None)
        with app.worker():
            first.result()
            assert "0 holding, 1 reserved, 1 waiting. A place stays reserved until" in cli("status").out
            assert "A place is reserved for 'absent', not yet started. Resume or cancel" in cli("show", "last").out
            assert "'absent'" not in cli("show", "absent").out
            absent.cancel()
            eventually(lambda: reason(app, last.id) == "for 'go'")
