"""The reference outcomes, through the lab's API."""

import itertools

import pytest

from surefoot.desk import lab


@pytest.fixture
def perform(desk):
    def perform(name, **settings):
        reply = desk.get(f"view/lab/{name}", params=settings)
        assert reply.status_code == 200, reply.text
        return reply.json()

    return perform


def test_what_each_guard_lets_through(perform):
    for settings, effects, calls, answers in (
        ({"guard": "memory", "crash": "none"}, 2, 2, ["refund-1", "refund-1", "refund-2"]),
        ({"guard": "receipt"}, 2, 2, ["no answer", "refund-2"]),
        ({"guard": "receipt", "crash": "after_receipt"}, 1, 1, ["no answer", "refund-1"]),
        ({"provider": "keys"}, 1, 2, ["no answer", "refund-1"]),
        ({"provider": "keys", "payload": "changed"}, 1, 2, ["no answer", "refund-1", "Conflict"]),
        ({"provider": "keys", "id": "new"}, 2, 2, ["no answer", "refund-2"]),
        ({"provider": "expired_key"}, 1, 1, ["no answer", "OutcomeUnknown"]),
        ({"person": "checks"}, 1, 1, ["no answer", "OutcomeUnknown", "refund-1"]),
        ({"provider": "lookup"}, 1, 1, ["no answer", "refund-1"]),
        ({"crash": "none"}, 1, 1, ["refund-1"] * 3),
        ({"crash": "before_send"}, 0, 0, ["no answer", "OutcomeUnknown"]),
        ({"crash": "before_send", "provider": "lookup"}, 1, 1, ["no answer", "refund-1"]),
        ({"crash": "before_send", "person": "checks"}, 1, 1, ["no answer", "OutcomeUnknown", "refund-1"]),
    ):
        final = perform("retry-guard", **settings)["final"]
        found = len(final["effects"]), final["calls"], [each["answer"] for each in final["answers"]]
        assert found == (effects, calls, answers), settings

    records = perform("retry-guard", provider="keys", id="new")["final"]["records"]
    assert [each["state"] for each in records] == ["unknown", "receipt"]
    frames = perform("retry-guard", guard="memory", crash="none")["frames"]
    before_restart = [frame for frame in frames if frame["process"] == 1][-1]
    assert (len(before_restart["answers"]), len(before_restart["effects"]), before_restart["calls"]) == (2, 1, 1)


def every_setting(name, **fixed):
    experiment = lab.find(name)
    choices = {each.name: [fixed[each.name]] if each.name in fixed else each.choices for each in experiment.settings}
    for values in itertools.product(*choices.values()):
        yield experiment.perform(dict(zip(choices, values, strict=True)))


def test_under_one_id_surefoot_never_pays_twice_and_each_control_does():
    results = every_setting("retry-guard", id="same")
    assert {each["settings"]["guard"] for each in results if len(each["final"]["effects"]) > 1} == {"memory", "receipt"}


def test_what_two_writers_commit(perform):
    for settings, values, conflicts, intended in (
        ({}, [1, 3, 4, 6], 2, 6),
        ({"retry": "off"}, [1, 2], 2, 6),
        ({"retry": "off", "order": "b_first"}, [2, 4], 2, 6),
        ({"policy": "last_wins"}, [1, 2, 3, 4], 0, 6),
        ({"policy": "last_wins", "order": "b_first"}, [2, 1, 3, 2], 0, 6),
        ({"policy": "add", "increment_a": 3, "increment_b": 5}, [3, 8, 11, 16], 0, 16),
    ):
        final = perform("state-replay", **settings)["final"]
        assert [each["value"] for each in final["log"]] == values
        assert (final["conflicts"], final["intended"], final["status"]) == (conflicts, intended, "recovered")
        assert final["memory"] == {"value": values[-1], "revision": len(values)}


def test_what_recovery_makes_of_each_delivery(perform):
    for every, settings, value, revision, status, fates, fault in (
        (3, {}, 6, 4, "recovered", ["applied"], None),
        (4, {"delivery": "first_missing"}, 6, 4, "recovered", [], None),
        (5, {}, 6, 4, "recovered", ["applied"] * 4, None),
        (3, {"history": "off"}, 4, 3, "behind", [], None),
        (3, {"replay": "off"}, 4, 3, "behind", [], None),
        (3, {"crash": "off"}, 6, 4, "live", [], None),
        (5, {"delivery": "first_missing"}, 0, 0, "blocked", ["refused"], "expected revision 1, got 2"),
        (5, {"delivery": "reversed"}, 0, 0, "blocked", ["refused"], "expected revision 1, got 4"),
        (5, {"delivery": "first_repeated"}, 6, 4, "recovered", ["applied", "skipped", *["applied"] * 3], None),
        (5, {"delivery": "first_twice_differently"}, 1, 1, "blocked", ["applied", "refused"], "different content"),
        (5, {"delivery": "wrong_sum"}, 0, 0, "blocked", ["refused"], "2 is not 0 plus its delta, 1"),
        (5, {"delivery": "last_missing"}, 4, 3, "blocked", ["applied"] * 3, "short of the known head, revision 4"),
    ):
        result = perform("state-replay", checkpoint_every=every, **settings)
        final = result["final"]
        assert (final["memory"], final["status"]) == ({"value": value, "revision": revision}, status), settings
        assert [each["fate"] for each in final["delivered"]] == fates
        assert fault in result["error"] if fault else result["error"] is None
        assert [each["value"] for each in final["log"]] == [1, 3, 4, 6]


def test_compensation_appends_an_inverse_or_says_why_not(perform):
    final = perform("state-replay", compensate="on")["final"]
    assert (final["memory"], len(final["log"]), final["intended"]) == ({"value": 4, "revision": 5}, 5, 6)
    for settings, reason in (
        ({"history": "off", "checkpoint_every": 4}, "history before revision 4 is missing"),
        ({"delivery": "first_missing"}, "its history is blocked"),
        ({"replay": "off"}, "behind, at revision 3 of 4"),
    ):
        result = perform("state-replay", compensate="on", **settings)
        assert reason in result["steps"][-1]["detail"] and len(result["final"]["log"]) == 4


def test_recovery_never_invents_a_value_under_any_setting():
    for result in every_setting("state-replay", increment_a="3", increment_b="5", order="a_first", compensate="off"):
        final = result["final"]
        committed = [0, *(each["value"] for each in final["log"])]
        assert final["memory"]["value"] == committed[final["memory"]["revision"]]
        assert final["status"] in ("behind", "blocked") or final["memory"]["revision"] == len(final["log"])


def supervision_of(result):
    """Warnings, the tool's attempts, and the end."""
    final = result["final"]
    attempts = [(each["began"], each["ended"], each["stale"]) for each in final["calls"][0]["attempts"]]
    end = [each["time"] for each in final["product"]["updates"] if each["kind"] == "end"]
    return [step["at"] for step in result["steps"] if step["type"] == "run.stalled"], attempts, final["status"], end


def test_when_a_tool_is_warned_retried_and_cancelled(perform):
    for tool, deadline, on_stall, expected in (
        ("normal", 15, "wait", ([], [(5, 15, False)], "succeeded", [18])),
        ("slow", 15, "wait", ([20], [(5, 30, False)], "succeeded", [33])),
        ("slow", 30, "wait", ([], [(5, 30, False)], "succeeded", [33])),
        ("stuck", 15, "retry", ([20], [(5, 22, False), (22, 32, False)], "succeeded", [35])),
        ("slow", 15, "retry", ([20], [(5, 30, True), (22, 32, False)], "succeeded", [35])),
        ("slow", 15, "cancel", ([20], [(5, 30, True)], "cancelled", [22])),
        ("normal", 8, "retry", ([13], [(5, 15, False)], "succeeded", [18])),
        ("normal", 8, "cancel", ([13], [(5, 15, False)], "succeeded", [18])),
        ("stuck", 15, "wait", ([20], [(5, None, False)], "stalled", [])),
        ("stuck", 8, "retry", ([13, 23], [(5, 15, False), (15, 25, False)], "succeeded", [28])),
        ("slow", 8, "retry", ([13, 23], [(5, 30, True), (15, 25, False)], "succeeded", [28])),
    ):
        for heartbeats in ("on", "off"):
            result = perform("stalled-tool", tool=tool, deadline=deadline, on_stall=on_stall, heartbeats=heartbeats)
            assert supervision_of(result) == expected, (tool, deadline, on_stall)
            assert bool(result["final"]["calls"][0]["marks"]) == (heartbeats == "on")


def test_a_stall_shows_to_the_operator_under_both_policies_and_to_the_user_under_one(perform):
    milestones, final = (perform("stalled-tool", updates=policy) for policy in ("milestones", "final"))
    for result in (milestones, final):
        seen = result["frames"][25]["inspector"]
        assert [seen[name] for name in ("state", "heartbeat_age", "progress_age", "units")] == ["stalled", 0, 20, 0]
    told = [
        (each["kind"], each["time"]) for each in milestones["final"]["product"]["updates"] if each["name"] != "report"
    ]
    assert told == [("accepted", 0), ("started", 5), ("stalled", 20), ("result", 30), ("end", 33)]
    assert final["frames"][25]["product"] == {"policy": "final", "says": "waiting", "updates": []}
    assert [each["kind"] for each in final["final"]["product"]["updates"]] == ["end"]


def test_a_wrong_setting_is_refused_with_the_choices(desk):
    for path, status, says in (
        ("stalled-tool?deadline=9", 400, "8, 15, 30"),
        ("stalled-tool?dead_line=8", 400, "deadline"),
        ("other", 404, "retry-guard"),
    ):
        reply = desk.get("view/lab/" + path)
        assert reply.status_code == status and says in reply.json()["message"]


def test_a_delivery_fault_that_has_nothing_to_change_says_so():
    def says_so(delivery, checkpoint_every):
        steps = lab.find("state-replay").perform({"delivery": delivery, "checkpoint_every": checkpoint_every})["steps"]
        return any("changes nothing" in step["title"] for step in steps)

    assert says_so("first_missing", "4") and says_so("reversed", "3")
    assert not (says_so("first_missing", "3") or says_so("reversed", "5") or says_so("in_order", "4"))
