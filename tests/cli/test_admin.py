import contextlib
import os
import signal
from pathlib import Path

import pytest

import surefoot
from surefoot import Conflict, NotFound, Snapshot
from surefoot.admin import audit
from surefoot.cli import meter
from surefoot.store import open_store, sqlite_file
from tests.support.programs import eventually, freeze_outside_a_commit

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def order(app):
    @app.step
    def price(total):
        return total

    @app.workflow(name="order")
    def order(total):
        return price(total)

    return order


@pytest.fixture
def filled(app, order):
    order.run("order-9", 10)
    with app.using(tenant="shop"):
        for number in range(5):
            app.state("counter", checkpoint_every=2).add("n", 1, id=f"e{number}")
            app.stream("log").append("noted", number)


def findings(said):
    return [(each["kind"], each["name"], each["revision"]) for each in said.json()["findings"]]


def test_verify_reads_every_tenant_and_names_each_damaged_revision(cli, filled, raw):
    assert cli("verify")[:2] == (0, "Verified 14 events in 1 run and 2 streams: no damage.\n")
    raw.alter_event("order-9", 3)
    raw.delete_event("counter", 1)  # behind a checkpoint, where recovery does not look
    raw.delete_event("log", 5)
    said = cli("verify", "--json")
    assert said.code == 1
    assert sorted(findings(said)) == [("damage", "counter", 1), ("damage", "log", 5), ("damage", "order-9", 3)]
    said = cli("verify", "order-9")
    assert said.code == 1 and "run 'order-9': revision 3 was altered" in said.out and "counter" not in said.out
    assert cli("verify", "--rebuild").code == 1
    assert [each["status"] for each in cli("runs", "--json").json()] == ["blocked"]


def test_verify_finds_a_lost_head_and_events_past_one(cli, filled, raw):
    raw.sql("DELETE FROM streams WHERE name = 'order-9'")
    raw.sql(
        "UPDATE streams SET revision = 4, hash = (SELECT hash FROM events WHERE stream = serial AND revision = 4) "
        "WHERE name = 'log'"
    )
    said = cli("verify")
    assert said.code == 1 and "4 events belong to no stream" in said.out and "past the known head" in said.out


@sqlite_only
def test_a_corrupt_file_is_a_finding(cli, app, store, filled):
    app.close()
    with open(store, "r+b") as file:
        file.seek(-4096 * 8, os.SEEK_END)
        file.write(b"\xff" * 4096 * 8)
    said = cli("verify")
    assert said.code == 1 and "Damaged" in said.out


def test_derived_data_is_reported_and_rebuilt(cli, app, filled, raw):
    raw.sql("UPDATE streams SET status = 'running' WHERE name = 'order-9'")
    raw.sql("UPDATE checkpoints SET value = ? WHERE revision = 4", b"{}")
    raw.sql("UPDATE events SET id = NULL WHERE id = 'e1'")
    raw.sql("UPDATE events SET id = 'e1' WHERE id = 'e2'")
    said = cli("verify", "--json")
    assert (said.code, [kind for kind, _, _ in findings(said)]) == (1, ["derived"] * 3)
    assert cli("verify", "--rebuild").code == 0
    assert findings(cli("verify", "--json")) == []
    assert len(app.runs(status="succeeded")) == 1
    with app.using(tenant="shop"):
        assert [app.state("counter").add("n", 1, id=id) for id in ("e1", "e2")] == [2, 3]


@sqlite_only
def test_only_a_kept_head_shows_that_a_store_was_rolled_back(cli, app):
    app.state("counter").add("n", 1)
    Path("backup.jsonl").write_text(cli("export").out)
    app.state("counter").add("n", 1)
    app.stream("new").append("x")
    Path("heads.jsonl").write_text(cli("export", "--heads").out)
    spelled = cli("streams").out.splitlines()[1].split()[-1]
    app.state("counter").add("n", 1)
    assert cli("verify", "--head", "heads.jsonl").code == cli("verify", "counter", "--head", spelled).code == 0
    cli("import", "backup.jsonl", "--store", "old.db")
    assert cli("verify", "--store", "old.db").code == 0
    said = cli("verify", "--store", "old.db", "--head", "heads.jsonl", "--json")
    assert (said.code, findings(said)) == (1, [("damage", "counter", 2), ("damage", "new", 1)])
    with app.using(store="old.db"):
        app.state("counter").add("n", 1)
    assert "history was replaced" in cli("verify", "counter", "--store", "old.db", "--head", spelled).out


@sqlite_only
def test_verify_mentions_a_runs_findings_and_prune_keeps_it(cli, app, programs):
    program = programs.write("""
        app = surefoot.App(lease=0.2)

        @app.effect
        def send():
            print("sending", flush=True)
            sys.stdin.read()
            return "sent"

        send.once("late")
    """)
    frozen = programs.start(program)
    frozen.stdout.readline()
    freeze_outside_a_commit(frozen, app)
    eventually(lambda: app.get("late").status() == "unknown")
    app.get("late").resolve("fail")
    frozen.send_signal(signal.SIGCONT)
    programs.finish(frozen)
    said = cli("verify", "--json")
    assert (said.code, findings(said)) == (0, [("note", "late", None)])
    assert "has a finding" in cli("prune", "--older-than", "0").out


def test_prune_goes_by_age_and_a_dry_run_changes_nothing(cli, app, order, clock, monkeypatch):
    monkeypatch.setattr(audit, "BATCH", 2)
    for number in range(5):
        order.run(f"old-{number}", 10)
    with app.using(tenant="shop"):
        order.run("theirs", 10)
    clock.shift(31 * 86400)
    order.run("new", 10)
    assert "Would prune 20 events of 5 runs; kept 1." in cli("prune", "--dry-run").out
    assert (cli("prune", "--older-than", "32 days", "--json").json()["pruned"], len(app.runs())) == (0, 6)
    assert cli("prune", "--json").json()["pruned"] == 5
    assert [run.id for run in app.runs()] == ["new"]
    with pytest.raises(Conflict, match="pruned"):
        order.run("old-1", 10)
    assert (cli("prune", "--all-tenants", "--json").json()["pruned"], cli("verify").code) == (1, 0)
    assert "such as 30d" in cli("prune", "--older-than", "30").err


def test_pruning_as_far_as_allowed_keeps_the_state_and_all_that_is_pending(cli, app, store, order, raw):
    @app.effect
    def send():
        raise OSError

    @app.workflow
    def approval():
        order.run("child", 1)
        return surefoot.wait("approve", bool)

    state = app.state("s")
    for _ in range(1000):
        state.add("n", 1)
    with pytest.raises(surefoot.OutcomeUnknown):
        send.once("unknown")
    with pytest.raises(surefoot.OutcomeUnknown):
        send.once("cancelled")
    app.get("cancelled").cancel()
    with app.worker():
        waiting = approval.start("waiting")
        eventually(lambda: waiting.status() == "waiting")
    raw.sql("UPDATE streams SET status = 'succeeded', attention = 0 WHERE name = 'unknown'")  # a listing that lies
    [(before,)] = raw.sql("SELECT count(*) FROM events")
    assert cli("prune", "--older-than", "0", "--json").json()["kept"] == 4
    assert cli("prune", "--history", "--older-than", "0", "--json").json()["events"] == 1000
    assert raw.sql("SELECT count(*) FROM events") == [(before - 1000,)]
    app.close()
    assert app.state("s").read() == app.state("s").read(at=1000) == Snapshot({"n": 1000}, 1000)
    assert [len(app.get(id).pending()) for id in ("waiting", "unknown")] == [1, 1]
    for pruned in (lambda: state.read(at=999), state.events):
        with pytest.raises(NotFound, match="up to revision 1000 were pruned"):
            pruned()
    with pytest.raises(Conflict, match="history before revision 1000 is missing"):
        state.compensate()
    assert (state.add("n", 1), state.compensate(), state.read().value) == (1001, 1002, {"n": 1000})


@sqlite_only
def test_naming_a_run_that_must_stay_prunes_none(cli, app, order):
    order.run("done", 1)
    order.start("queued", 1)
    said = cli("prune", "done", "queued")
    assert said.code == 1 and "it is queued, not finished" in said.out
    assert len(app.runs()) == 2


@sqlite_only
def test_history_goes_only_behind_a_verified_checkpoint(cli, app, filled, raw):
    def prune(name):
        return cli("prune", "--history", name, "--tenant", "shop", "--older-than", "0")

    assert "no verified checkpoint" in prune("log").out
    raw.sql("UPDATE checkpoints SET value = ? WHERE revision = 4", b"{}")
    assert "up to revision 2" in prune("counter").out
    raw.alter_event("counter", 3)
    assert prune("counter").code == 1
    assert raw.sql("SELECT count(*) FROM events WHERE id IS NOT NULL") == [(3,)]


@sqlite_only
def test_the_checkpoint_that_stands_in_for_pruned_events_outlives_later_ones(cli, app, raw):
    chat = app.state("chat", checkpoint_every=2)
    for number in range(200):
        chat.push("messages", f"{number:01000}")
    assert cli("prune", "--history", "chat").code == 0
    for number in range(6):
        chat.push("messages", number)
    assert len(app.state("chat").read(at=201).value["messages"]) == 201
    assert raw.sql("SELECT revision FROM checkpoints ORDER BY revision") == [(200,), (206,)]
    raw.sql("DELETE FROM checkpoints")
    with pytest.raises(surefoot.Blocked, match="no sound checkpoint"):
        app.state("chat").read()
    assert cli("verify").code == 1


@sqlite_only
def test_pruning_gives_the_space_back(cli, app, store, order):
    for number in range(20):
        order.run(f"big-{number}", "x" * 50_000)
    app.close()
    before = os.path.getsize(store)
    assert cli("prune", "--older-than", "0").code == 0
    assert sum(path.stat().st_size for path in Path(store).parent.glob("store.db*")) < before / 4


@sqlite_only
def test_a_kill_while_pruning_leaves_the_run_whole_or_a_tombstone(app, order, programs):
    program = programs.write("""
        from surefoot.cli import main
        from surefoot.engine import system
        from surefoot.store.sql import SqlSession

        if sys.argv[1] == "midway":
            SqlSession.delete = lambda session, key, tombstone: session.rows("DELETE FROM events") or die()
        system.current.point = lambda name: name == sys.argv[1] and die()
        main(["prune", "order-9"])
    """)
    order.run("order-9", 10)
    for moment, is_whole in (("before commit", True), ("midway", True), ("after commit", False)):
        assert programs.run(program, moment).returncode == -signal.SIGKILL
        assert [run.result() for run in app.runs()] == [10] * is_whole
        with pytest.raises(Conflict):
            order.run("order-9", 25)


@sqlite_only
def test_a_long_job_shows_progress_apart_from_its_output(cli, filled, monkeypatch):
    monkeypatch.setattr(meter, "_SECONDS_A_LINE", 0)
    said = cli("verify", "--json")
    assert said.err.splitlines()[-1] == f"Verified {said.json()['events']} events…"


@sqlite_only
def test_ids_are_kept_for_a_month_unless_an_age_is_given_and_their_loss_is_reported(cli, app, clock):
    total = app.state("total", checkpoint_every=2)
    for id in (None, None, "a", "b", None, None):
        total.add("n", 1, id=id)
    assert "up to revision 2" in cli("prune", "--history", "total").out
    assert total.add("n", 1, id="a") == 3
    assert "would forget 2 ids" in cli("prune", "--history", "total", "--older-than", "0", "--dry-run").out
    clock.shift(31 * 86400)
    assert cli("prune", "--history", "total", "--json").json()["ids"] == 2
    app.state("fresh", checkpoint_every=1).add("n", 1, id="c")
    said = cli("prune", "--history", "fresh")
    assert said.code == 1 and "revision 1 has an id" in said.out and "--older-than" in said.out


@sqlite_only
def test_pruning_and_moving_keep_a_checkpoint_of_each_projections_newest_version(cli, app):
    def counter(name, version):
        return app.projection(initial=0, name=name, version=version, checkpoint_every=1)(lambda n, event: n + version)

    log, old, new, other = app.stream("log"), counter("count", 1), counter("count", 2), counter("other", 1)
    for readers in ([old, other], [new], [old]):  # as while old and new code overlap
        log.append("x", "y")
        for each in readers:
            log.project(each)
    assert "up to revision 1" in cli("prune", "--history", "log").out
    Path("moved.jsonl").write_text(cli("export").out)
    assert cli("import", "moved.jsonl", "--store", "new.db").code == 0
    with app.using(store="new.db"):
        assert [log.project(each, at=2).value for each in (old, new, other)] == [2, 4, 2]
    log.project(other)
    assert "up to revision 2" in cli("prune", "--history", "log").out
    assert log.project(new).value == 6


@sqlite_only
def test_a_wrong_argument_is_never_taken_for_something_else(cli, filled):
    Path("cut.jsonl").write_text("\n".join(cli("export", "--heads").out.splitlines()[:-1]))
    for arguments, words in (
        (["prune", "--older-than", "6m"], "min"),  # months, as likely as minutes
        (["verify", "--tenant", "shpo"], "no runs or streams"),
        (["verify", "order-9", "--head", "4:abc"], "32 hexadecimal digits"),
        (["verify", "--head", "cut.jsonl"], "cut short"),
    ):
        said = cli(*arguments)
        assert said.code == 2 and words in said.err


def readable(store):
    return b"".join(path.read_bytes() for path in Path(store).parent.glob("store.db*"))


@sqlite_only
def test_pruned_bytes_leave_the_file_and_its_log_while_the_store_is_in_use(cli, app, store):
    @app.effect
    def mail(to, body):
        surefoot.emit(to)
        return f"sent to {to}"

    for number in range(60):  # long bodies spill into pages of their own, and short ones move between pages
        mail.once(f"mail {number}", f"person{number}@example.com", f"person{number}@example.com " * number**2)
        app.state("people", checkpoint_every=5).set({"last": f"visitor{number}@example.com"}, expect=number)
    pruned = range(0, 60, 6)
    assert cli("prune", *(f"mail {number}" for number in pruned))[::2] == (0, "")
    left = readable(store)
    assert [number for number in range(60) if f"person{number}@".encode() not in left] == list(pruned)
    assert cli("prune", "people", "--history")[::2] == (0, "")
    left = readable(store)
    assert [number for number in range(60) if f"visitor{number}@".encode() in left] == [59]


@sqlite_only
def test_prune_says_when_a_reader_keeps_pruned_bytes_in_place(cli, app, store, order, monkeypatch):
    monkeypatch.setattr(sqlite_file, "BUSY_SECONDS", 0.05)
    order.run("order", "person@example.com")
    with contextlib.closing(open_store(store)) as other:
        said = other.read(lambda reader: (reader.workers(), cli("prune", "order"))[1])
    assert said.code == 0 and "may still be in the store's files" in said.err
    assert b"person@example.com" in readable(store)


def test_a_named_run_takes_along_the_finished_runs_that_it_created(cli, app, order):
    mail = app.effect(name="mail")(lambda: "sent")
    middle = app.workflow(name="middle")(lambda: mail.once("grandchild"))

    @app.workflow
    def family():
        middle.run("child")
        order.run("someone else's", 1)
        order.start("unfinished", 2)

    order.run("someone else's", 1)
    family.run("parent")
    assert cli("prune", "parent", "--dry-run", "--json").json()["pruned"] == 3 and len(app.runs()) == 5
    said = cli("prune", "parent")
    assert said.code == 0 and "Kept run 'unfinished': it is queued" in said.out
    assert {run.id for run in app.runs()} == {"someone else's", "unfinished"}
    with pytest.raises(Conflict, match="pruned"):
        mail.once("grandchild")
