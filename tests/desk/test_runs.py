"""Reading runs and acting on them, through the API."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import surefoot
from surefoot import cli
from surefoot.engine.database import Database
from tests.support.programs import PATIENCE, eventually, is_suspended
from tests.support.raw import Raw


def get(desk, path, **parameters):
    reply = desk.get(path, params=parameters)
    assert reply.status_code == 200, reply.text
    return reply.json()


def events_of(reply):
    """Server-sent events, each as a dict of its fields."""
    fields = {}
    for line in reply.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = json.loads(value) if name == "data" else value
        else:
            if "event" in fields:
                yield fields
            fields = {}


@pytest.fixture
def pay(app):
    """An effect whose first attempt times out."""

    @app.effect(name="pay")
    def pay(cents: int) -> int:
        if surefoot.current().attempt == 1:
            raise TimeoutError
        return cents

    return pay


def park(pay, id):
    with pytest.raises(surefoot.OutcomeUnknown):
        pay.once(id, 5)


@pytest.fixture
def counting(app):
    @app.step(name="count")
    def count(number):
        return number

    @app.workflow(name="counting")
    def counting(steps):
        return sum(map(count, range(steps)))

    return counting


@pytest.mark.parametrize("kind", ["sqlite_store", "postgres_store"])
class TestEachStore:
    @pytest.fixture
    def store(self, request, kind):
        return request.getfixturevalue(kind)

    def test_an_old_unknown_effect_comes_before_newer_approvals_on_every_page_size(self, app, desk, pay, counting):
        park(pay, "old")
        asking = app.workflow(name="asking")(lambda: surefoot.wait("approve", bool))
        counting.run("fine", 1)
        with app.worker():
            for run in [asking.start(f"ask-{number}") for number in range(4)]:
                eventually(lambda run=run: is_suspended(run))
        for limit in (1, 2, 5):
            ids, page = [], {}
            while page is not None:
                listing = get(desk, "api/runs", attention=1, limit=limit, **page)
                ids += [run["id"] for run in listing["runs"]]
                page = listing["next"] and {"page": listing["next"]}
            assert ids == ["old", "ask-3", "ask-2", "ask-1", "ask-0"]
        assert {name: count for name, count in listing["counts"].items() if count} == {
            "unknown": 1,
            "waiting": 4,
            "succeeded": 1,
        }

    def test_runs_are_found_by_status_text_and_tenant(self, app, desk, counting):
        counting.run("100%_done", 1)
        counting.start("later", 1)
        with app.using(tenant="europe"):
            counting.start("abroad", 1)

        def ids(**parameters):
            return [run["id"] for run in get(desk, "api/runs", **parameters)["runs"]]

        assert ids() == ["abroad", "later", "100%_done"]
        assert ids(status="queued", tenant="default") == ["later"]
        assert ids(search="%_") == ["100%_done"]
        assert ids(search="COUNTING", tenant="europe") == ["abroad"]
        for limit in (1, 50):  # the counts are of every match, whether or not one page holds them all
            counts = get(desk, "api/runs", search="counting", tenant="default", limit=limit)["counts"]
            assert {status: count for status, count in counts.items() if count} == {"queued": 1, "succeeded": 1}
        assert get(desk, "api/runs")["tenants"] == ["default", "europe"]

    def test_a_resolution_is_for_the_attempt_that_was_shown(self, app, desk, pay):
        park(pay, "a/../b?c")
        [item] = get(desk, "view/run", id="a/../b?c")["needs"]
        assert (item["name"], item["details"], item["schema"]) == ("pay", {"cents": 5}, {"type": "integer"})
        action = {"id": "a/../b?c", "outcome": "applied", "call": 1, "attempt": 1, "result": 2**62 + 1, "note": "seen"}
        assert desk.post("api/run/resolve", json=action | {"attempt": 2}).status_code == 409
        assert desk.post("api/run/resolve", json=action | {"result": "text"}).status_code == 400
        long = json.dumps(action | {"result": 0.5}).replace("0.5", "12345678901234567.89")
        assert (
            "would become"
            in desk.post("api/run/resolve", content=long, headers={"content-type": "application/json"}).text
        )
        assert desk.post("api/run/resolve", json=action).status_code == 200
        assert desk.post("api/run/resolve", json=action | {"outcome": "not_applied"}).status_code in (400, 409)
        assert pay.once("a/../b?c", 5) == 2**62 + 1
        assert get(desk, "view/run", id="a/../b?c")["calls"][0]["settlements"][0]["note"] == "seen"

    def test_a_retry_names_the_effects_it_would_send_again_even_in_a_child(self, app, desk):
        sent = []
        greet = app.effect(name="greet")(lambda: sent.append("greeting"))

        @app.effect(name="pay")
        def pay(cents):
            if surefoot.current().attempt == 1:
                raise surefoot.NotApplied("declined")
            return cents

        @app.workflow
        def order():
            greet()
            return pay.once("payment", 5)

        with pytest.raises(surefoot.NotApplied):
            order.run("order")

        [effect] = get(desk, "api/run/resends", id="order")["effects"]
        assert (effect["id"], effect["name"], effect["unknown"]) == ("payment", "pay", False)
        refusal = desk.post("api/run/retry", json={"id": "order"})
        assert refusal.status_code == 409 and effect["key"] in refusal.json()["message"]
        assert app.get("order").status() == "failed"
        assert desk.post("api/run/retry", json={"id": "order", "resend": [effect["key"]]}).status_code == 200
        assert (order.run("order"), sent) == (5, ["greeting"])


def test_a_retry_of_a_step_names_no_effect(app, desk):
    greet = app.effect(name="greet")(lambda: None)
    divide = app.step(name="divide")(lambda: 1 / (surefoot.current().attempt - 1))
    flow = app.workflow(name="flow")(lambda: greet() or divide())
    with pytest.raises(ZeroDivisionError):
        flow.run("flow")
    assert get(desk, "api/run/resends", id="flow") == {"effects": [], "left_applied": []}
    assert desk.post("api/run/retry", json={"id": "flow"}).status_code == 200
    assert flow.run("flow") == 1


def test_a_past_revision_holds_nothing_of_what_came_later(app, desk):
    @app.step
    def think():
        surefoot.progress("the twist")
        return "the ending"

    app.workflow(name="tale")(lambda: think()).run("tale")
    last = get(desk, "view/run", id="tale")["revision"]
    pasts = [get(desk, "view/run", id="tale", at=at) for at in range(1, last + 1)]
    assert [past["revision"] for past in pasts] == list(range(1, last + 1))
    assert ["the ending" in json.dumps(past) for past in pasts] == [False] * (last - 2) + [True] * 2
    assert not any("the twist" in json.dumps(past) for past in pasts[:2])
    assert [past["status"] == "succeeded" for past in pasts] == [False] * (last - 1) + [True]


def test_the_product_panel_is_what_watch_delivers(app, desk, counting):
    counting.run("short", 3)
    for policy in ("milestones", "final"):
        shown = get(desk, "view/run", id="short", updates=policy)["product"]["updates"]
        assert [each["cursor"] for each in shown] == [each.cursor for each in app.get("short").watch(updates=policy)]


def test_the_api_gives_a_run_as_its_handle_describes_it(app, desk, pay):
    park(pay, "job")
    assert get(desk, "api/run", id="job") == app.get("job").describe()


def test_a_long_run_is_paged(desk, counting):
    counting.run("long", 250)
    numbers, last_call = [], 250
    while last_call:
        run = get(desk, "view/run", id="long", last_call=last_call)
        numbers += [call["call"] for call in run["calls"]]
        last_call = run["paging"]["first"] - 1
        assert len(run["calls"]) == run["paging"]["size"] and run["inspector"]["units"] == 250
    assert set(numbers) == set(range(1, 251))


def test_a_damaged_run_is_blocked_and_its_sound_part_can_be_read(store, desk, counting):
    counting.run("hurt", 5)
    Raw(store).delete_event("hurt", 4)
    run = get(desk, "view/run", id="hurt")
    assert (run["status"], run["damaged"], run["verified"]) == ("blocked", True, 3)
    assert "expected revision 4, got 5" in run["reason"]
    assert get(desk, "view/run", id="hurt", at=3)["inspector"]["units"] == 1
    assert desk.get("view/run", params={"id": "hurt", "at": 4}).json()["error"] == "Blocked"
    history = get(desk, "view/run/history", id="hurt")
    assert len(history["steps"]) == 3 and "expected revision 4" in history["error"]
    assert 4 not in [event["revision"] for event in history["events"]]
    assert desk.post("api/run/retry", json={"id": "hurt"}).json()["error"] == "Blocked"


def test_the_feeds_follow_a_run_and_resume_from_a_cursor(app, desk):
    go = threading.Event()
    pause = app.step(name="pause")(lambda: go.wait(PATIENCE))
    run = app.workflow(name="flow")(lambda: pause()).start("flow")
    live = {"params": {"id": "flow"}, "headers": {"accept": "text/event-stream"}}
    with desk.stream("GET", "view/run", **live) as reply:
        snapshots = (event["data"] for event in events_of(reply))
        assert next(snapshots)["status"] == "queued"
        with app.worker():
            assert any(each["inspector"]["call"] == "pause" and each["status"] == "running" for each in snapshots)
            go.set()
            assert any(each["status"] == "succeeded" for each in snapshots)

    with desk.stream("GET", "api/run/updates", **live) as reply:
        *updates, end = events_of(reply)
    assert [int(each["id"]) for each in updates] == [each.cursor for each in run.watch()] and end["event"] == "end"
    with desk.stream("GET", "api/run/updates?id=flow", headers={"last-event-id": updates[1]["id"]}) as reply:
        assert list(events_of(reply)) == [*updates[2:], end]


def test_bad_requests_get_a_reason(desk, counting):
    counting.start("one", 1)
    for path, status, says in (
        ("runs?status=fine", 400, "status"),
        ("runs?limit=0", 400, "limit"),
        ("runs?page=x", 400, "page"),
        ("runs?search=%00", 400, "NUL"),
        ("runs?statuss=failed", 400, "statuss"),
        ("run", 400, "id"),
        ("run?id=", 400, "non-empty"),
        ("run?id=two", 404, "no run 'two'"),
        ("run?id=one&tenant=other", 404, "check the tenant"),
        ("run?id=one&at=9", 404, "no revision 9"),
        ("run?id=one&at=" + "9" * 30, 400, "at"),
        ("run/updates?id=two", 404, "no run 'two'"),
        ("run/updates?id=one&after=-1", 400, "after"),
        ("run/resends?id=one", 409, "queued"),
    ):
        reply = desk.get(("view/" if "&at=" in path else "api/") + path)
        assert reply.status_code == status and says in reply.json()["message"], path
    signal = b'{"id": "one", "name": "go", "value": %b}'
    values = (b'{"$bytes": 1}', b'{"$map": [[{}, 1]]}', b"[" * 5000 + b"]" * 5000, b'"\\ud800"', b'"\xff"', b"1e999")
    for body in (b"", b"[]", b"\xff", b'{"id": "one"}', *(signal % value for value in values)):
        reply = desk.post("api/run/signal", content=body, headers={"content-type": "application/json"})
        assert (reply.status_code, reply.json()["error"]) == (400, "Invalid"), body[:60]
    assert get(desk, "view/run", id="one")["revision"] == 1


@pytest.fixture
def declining(app):
    """A run whose two effects each fail once, so that each retry would send another."""

    def decline_once():
        if surefoot.current().attempt == 1:
            raise surefoot.NotApplied("declined")

    first, second = (app.effect(name=name)(decline_once) for name in ("first", "second"))
    flow = app.workflow(name="flow")(lambda: first() or second())
    with pytest.raises(surefoot.NotApplied):
        flow.run("flow")
    return flow


def test_a_retry_is_checked_against_the_run_as_it_is_when_the_retry_is_stored(app, desk, declining, monkeypatch):
    [shown] = get(desk, "api/run/resends", id="flow")["effects"]
    commit = Database.commit

    async def commit_after_someone_elses_retry(*arguments, **options):
        def meddle():
            app.get("flow").retry()
            with pytest.raises(surefoot.NotApplied):
                declining.run("flow")

        monkeypatch.undo()
        with ThreadPoolExecutor() as elsewhere:
            elsewhere.submit(meddle).result()
        return await commit(*arguments, **options)

    monkeypatch.setattr(Database, "commit", commit_after_someone_elses_retry)
    reply = desk.post("api/run/retry", json={"id": "flow", "resend": [shown["key"]]})
    assert reply.status_code == 409 and "second" in reply.json()["message"]
    assert app.get("flow").status() == "failed"


def test_a_retry_names_the_undo_that_it_would_leave_applied(app, desk):
    charge, give_back = (app.effect(name=name)(lambda: None) for name in ("charge", "give_back"))
    ship = app.step(name="ship")(lambda: 1 / 0)

    @app.workflow
    def order():
        charge()
        try:
            ship()
        except ZeroDivisionError:
            give_back()
            raise

    with pytest.raises(ZeroDivisionError):
        app.workflow(name="top")(lambda: order.run("order")).run("top")
    left = {"id": "order", "tenant": "default", "call": 3, "name": "give_back"}
    assert get(desk, "api/run/resends", id="top") == {"effects": [], "left_applied": [left]}


def test_a_run_is_shown_after_its_earlier_generations_were_pruned(desk, app, store):
    app.workflow(name="flow")(lambda left: left and surefoot.continue_as_new(left - 1)).run("id", 2)
    with pytest.raises(SystemExit):
        cli.main(["prune", "--history", "id", "--store", store])
    now, first = (get(desk, "/view/run", id="id", **at) for at in ({}, {"at": 1}))
    assert [(each["generation"], each["status"]) for each in (now, first)] == [(3, "succeeded"), (3, "queued")]
    assert now["transitions"][0]["title"] == "Continued as new: generation 3"
