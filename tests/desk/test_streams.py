"""States and streams, through the API."""

import pytest

from tests.support.raw import Raw


@pytest.fixture
def budget(app):
    budget = app.state("budget", checkpoint_every=2)
    budget.set({"limit": 10, "note": b"\xff"}, expect=0)
    budget.push("orders", "a")
    budget.push("orders", "b")
    budget.set({"limit": 20}, remove=["note"], expect=3)
    budget.add("limit", 5)
    return budget


def read(desk, path="api/stream", name="budget", **parameters):
    return desk.get(path, params={"name": name, **parameters}).json()


def test_each_revision_has_its_value_and_difference_and_only_its_past(desk, budget):
    assert read(desk, at=0)["value"] == {}
    assert read(desk, at=3)["difference"] == [{"key": "orders", "from_item": 1, "before": [], "after": ["b"]}]
    fourth = read(desk, at=4)
    assert fourth["value"] == budget.read(at=4).value
    assert fourth["difference"] == [
        {"key": "limit", "before": 10, "after": 20},
        {"key": "note", "before": {"$bytes": "/w=="}},
    ]
    assert [(each["revision"], each["checkpoint"]) for each in fourth["revisions"]] == [
        (revision, revision % 2 == 0) for revision in range(1, 5)
    ]
    assert read(desk, at=6)["error"] == "NotFound"
    assert read(desk, "api/stream/verify") == {"revision": 5, "events": 5, "damage": None, "notes": []}


def test_compensation_undoes_the_change_that_was_shown_and_no_other(serve, budget):
    desk = serve(identify=lambda request: request.headers.get("x-user", "a reader"))
    assert read(desk)["cannot_compensate"] is None
    assert desk.post("api/stream/compensate", json={"name": "budget", "expect": 4}).status_code == 409
    for person, status in (("ada", 200), ("ada", 200), ("bo", 409)):  # a repeat changes nothing more
        reply = desk.post("api/stream/compensate", json={"name": "budget", "expect": 5}, headers={"x-user": person})
        assert reply.status_code == status
        assert (budget.read().revision, budget.read().value["limit"]) == (6, 20)
    assert read(desk)["revisions"][-1]["id"] == "undo of revision 5 by ada"


def test_a_stream_shows_its_events_and_checkpointed_projections_in_its_own_tenant(app, desk):
    level = app.projection(initial=0, name="level", checkpoint_every=1)(lambda units, event: units + event.data)
    stock = app.stream("inventory")
    for units in (10, -3, 1):
        stock.append("moved", units)
        stock.project(level)
    assert [read(desk, name="inventory", at=at)["projections"][0]["value"] for at in (2, 3)] == [7, 8]
    assert read(desk, name="inventory", at=2)["event"]["data"] == -3
    assert "check the tenant" in read(desk, name="inventory", tenant="other")["message"]


def test_streams_are_listed_a_page_at_a_time(app, desk, budget):
    app.stream("inventory").append("moved", 1)
    first = desk.get("api/streams?limit=1").json()
    second = desk.get("api/streams", params={"limit": 1, "page": first["next"]}).json()
    assert [each["name"] for each in first["streams"] + second["streams"]] == ["inventory", "budget"]
    assert second["next"] is None
    assert [each["kind"] for each in desk.get("api/streams?search=BUD").json()["streams"]] == ["state"]


@pytest.mark.parametrize("revision", [1, 3, 5])
def test_damage_anywhere_is_reported_and_breaks_no_revision(store, desk, budget, revision):
    Raw(store).delete_event("budget", revision)
    assert f"revision {revision}" in read(desk, "api/stream/verify")["damage"]
    views = [read(desk, at=at) for at in range(6)]
    assert [view["at"] for view in views if view["blocked"]] == [revision]  # a checkpoint follows, or nothing does
    assert views[revision]["value"] is None
    history = read(desk, "view/stream/history")
    assert history["error"] and len(history["steps"]) == revision - 1 and len(history["events"]) == 4
