import pytest

import surefoot


def test_a_budget_is_shown_and_survives_prune_export_and_import(clock, cli, app, tmp_path):
    think = app.step(name="think")(lambda turn: surefoot.spend(tokens=600))
    child = app.workflow(name="child")(lambda: [think(turn) for turn in range(5)])
    app.workflow(name="agent", budget={"tokens": 1000})(lambda: child.start("child") and None).run("id")
    assert "under a budget" in cli("prune", "--older-than", "0").out
    with app.worker():
        clock.advance(1)
    shown, [request] = cli("show", "id").out, app.get("id").pending()
    assert "1,200 of 1,000 tokens used" in shown
    assert "Yes grants another 1,000 tokens" in shown
    for text in ("Spent 1,200 tokens.", "Held for an approval in run 'id'", request.id):
        assert text in cli("show", "child").out
    assert "  child: 1,200 tokens" in cli("status").out
    assert cli("prune", "id").code == 1

    (tmp_path / "export.jsonl").write_text(cli("export").out)
    assert cli("import", "export.jsonl", "--store", "new.db").code == 0
    assert cli("approve", "id", "--store", "new.db").code == 0
    with app.using(store="new.db"), app.worker():
        clock.advance(1)
    assert "2,400 of 2,000 tokens used" in cli("show", "id", "--store", "new.db").out
    assert "give the id" in cli("approve", "id", "--store", "new.db").err
    assert [cli("verify", *store).code for store in ((), ("--store", "new.db"))] == [0, 0]


def test_a_run_that_was_moved_without_its_budget_is_blocked(clock, cli, app, tmp_path):
    think = app.step(name="think")(lambda: pytest.fail("nothing covers this call"))
    child = app.workflow(name="child")(lambda: think())
    app.workflow(name="agent", budget={"tokens": 1})(lambda: child.start("child") and None).run("id")
    (tmp_path / "export.jsonl").write_text(cli("export", "child").out)
    assert cli("import", "export.jsonl", "--store", "new.db").code == 0
    with app.using(store="new.db"), pytest.raises(surefoot.Blocked, match="its budget is kept by run 'id'"):
        child.run("child")
