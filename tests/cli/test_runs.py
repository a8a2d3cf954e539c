import socket
import threading

import msgspec
import pytest

import surefoot
from surefoot.core.status import WorkerReport
from surefoot.store import open_store
from tests.support.programs import eventually


def ids(said):
    return [each["id"] for each in said.json()]


def test_what_needs_a_person_comes_first_however_old(cli, shop, app):
    shop.park("old-unknown")
    shop.carry(shop.ask.start("approval", "ok?"))
    shop.drops_reply = False
    shop.support.run("done", "a")
    shop.support.start("queued", "a")
    shop.support.run("newest", "a")
    order = ["old-unknown", "approval", "queued", "newest", "done"]
    assert ids(cli("runs", "--json")) == order == [each.id for each in app.runs()]
    for limit in range(1, 7):
        said = cli("runs", "--json", "--limit", limit)
        assert ids(said) == order[:limit]
        assert ("only the first" in said.err) == (limit < 5)
    assert [line.split()[0] for line in cli("runs").out.splitlines()[1:6]] == order
    assert ids(cli("runs", "--json", "--status", "Queued, unknown", "--status", "waiting")) == order[:3]
    assert ids(cli("runs", "--json", "--prefix", "new")) == ["newest"]
    assert cli("runs", "--status", "failed").out.startswith("No runs match")


def test_it_tells_of_runs_that_no_worker_takes(cli, shop, store):
    for id in "ab":
        shop.support.start(id, "order-7")
    assert "2 runs of support are ready to go on: no worker is running. The oldest has waited" in cli("runs").out
    other = surefoot.App(store)
    other.workflow(name="unrelated")(lambda: None)
    with other.worker(concurrency=3):
        said = cli("runs").out
    other.close()
    assert "ready to go on: no worker knows the workflow 'support'" in said
    assert f"on {socket.gethostname()} is" in said and "0 of 3 places" in said


class TestOnSqlite:
    @pytest.fixture
    def store(self, sqlite_store):
        return sqlite_store

    def test_a_long_list_says_that_it_is_cut_and_json_is_whole(self, cli, shop):
        for number in range(53):
            shop.support.start(f"run-{number}", "a")
        said = cli("runs").out
        assert said.count("\nrun-") == 50 and "Showing the first 50 of 53 runs" in said
        assert len(cli("runs", "--json").json()) == 53
        assert cli("runs", "--limit", 0).out.count("\nrun-") == 53

    def test_other_tenants_are_counted_but_listed_only_on_request(self, cli, shop, app):
        with app.using(tenant="acme"):
            shop.park()
        said = cli("runs").out
        assert "No runs in tenant 'default'" in said and "Other tenants have 1 run" in said
        assert "surefoot show ticket --tenant acme" in cli("runs", "--all-tenants").out
        assert ids(cli("runs", "--tenant", "acme", "--json")) == ["ticket"]

    def test_it_tells_of_a_frozen_worker_and_its_abandoned_threads(self, cli, shop, store):
        shop.support.start("a", "order-7")
        report = WorkerReport(["support"], lease=600, concurrency=4, busy=1, idle_for=45, abandoned_threads=2)
        opened = open_store(store)
        opened.write(lambda writer: writer.save_worker("far/77/1/x/y", msgspec.json.encode(report)))
        opened.close()
        said = cli("runs").out
        assert "process 77 on far is alive but has taken no work for 45 s" in said
        assert "2 abandoned threads" in said
        assert "ready to go on: its worker is alive but taking no work. The oldest has waited" in said

    def test_a_stalled_run_is_listed_above_a_newer_approval(self, cli, shop, app):
        release = threading.Event()
        hang = app.step(name="hang", deadline=0.05)(lambda: release.wait())
        slow = app.workflow(name="slow")(lambda: hang()).start("slow")
        asking = shop.ask.start("asking", "ok?")
        with app.worker():
            eventually(lambda: (slow.status(), asking.status()) == ("stalled", "waiting"))
            listed, shown = ids(cli("runs", "--json", "--limit", 1)), cli("show", "slow").out
            release.set()
        assert listed == ["slow"]
        assert "slow is stalled" in shown and "last progress" in shown and "last heartbeat" in shown

    @pytest.mark.parametrize("options", [(), ("--json",)])
    def test_a_reader_that_goes_away_is_not_reported_as_a_finding(self, programs, shop, options):
        shop.park()
        process = programs.start("-m", "surefoot", "runs", *options, PYTHONUNBUFFERED="")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_a_later_generation_is_listed(app, cli):
    count = app.workflow(name="count")(lambda left: left and surefoot.continue_as_new(left - 1))
    count.run("once", 0), count.run("thrice", 2)
    listed = cli("runs").out
    assert (listed.count("generation"), "generation 3" in listed) == (1, True)
    assert {each["id"]: each["generation"] for each in cli("runs", "--json").json()} == {"once": 1, "thrice": 3}
