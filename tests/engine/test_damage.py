"""A history that was changed behind our back blocks its run, and nothing runs on top of it."""

import pytest

from surefoot import Blocked

DAMAGE = {
    "a middle event deleted": (lambda raw: raw.delete_event("id", 3), "expected revision 3, got 4"),
    "the last event deleted": (lambda raw: raw.delete_event("id", 6), "short of the known head, revision 6"),
    "one byte altered": (lambda raw: raw.alter_event("id", 4, b"1200", b"1300"), "revision 4 was altered"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_blocks_the_run_and_fails_verify(app, raw, programs, damage, message):
    ran = []
    send = app.effect(name="send")(lambda: ran.append(1) or "sent 1200")
    step = app.step(name="step")(lambda: ran.append(2))
    flow = app.workflow(name="flow")(lambda: [send(), step()])
    flow.run("id")
    assert programs.surefoot("verify").returncode == 0
    damage(raw)
    assert app.get("id").status() == "blocked"
    for act in (lambda: flow.run("id"), app.get("id").result, app.get("id").retry):
        with pytest.raises(Blocked, match=message):
            act()
    assert ran == [1, 2] and [run.id for run in app.runs(status="blocked")] == ["id"]
    verified = programs.surefoot("verify")
    assert verified.returncode == 1 and message in verified.stdout + verified.stderr


def test_a_record_edited_to_name_a_module_imports_nothing(app, raw, tmp_path, monkeypatch):
    (tmp_path / "harmless.py").write_text("open(__file__ + '.marker', 'w').close()\nclass Error(Exception): pass")
    monkeypatch.syspath_prepend(tmp_path)
    flow = app.workflow(name="flow")(lambda: {}["key"])
    with pytest.raises(KeyError):
        flow.run("id")
    raw.alter_event("id", 3, b"builtins.KeyError", b"harmless.Error")
    with pytest.raises(Blocked, match="revision 3"):
        flow.run("id")
    assert not (tmp_path / "harmless.py.marker").exists()


@pytest.mark.parametrize("calls", [50, 100])
def test_a_growing_conversation_costs_linear_space(app, raw, calls):
    model = app.step(name="model")(lambda conversation: str(len(conversation)).ljust(5000, "x"))

    @app.workflow
    def chat(conversation: list[str]):
        for _ in range(calls):
            conversation.append(model(conversation))

    chat.run("id", ["y" * 800_000])
    [(stored,)] = raw.sql("SELECT sum(length(body)) FROM events")
    assert stored < 1.1 * (800_000 + calls * 5000)


def test_a_floor_without_its_hash_blocks_the_state(app, raw, programs):
    app.state("notes").set({"n": 1}, expect=0)
    app.state("notes").add("n")
    raw.sql("UPDATE streams SET floor = 1")
    with pytest.raises(Blocked):
        app.state("notes").read()
    for command in ("verify", "export"):
        done = programs.surefoot(command)
        assert done.returncode == 1 and "Traceback" not in done.stderr
