import asyncio
import os
import threading
import time
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import surefoot
from surefoot import ANY, Blocked, Conflict, Invalid, NotFound, Snapshot
from surefoot.core import state as rules
from surefoot.core.chain import Key
from surefoot.engine.flow import block
from surefoot.store import paging


@pytest.fixture
def local(sqlite_store):
    app = surefoot.App(sqlite_store)
    yield app
    app.close()


def totals(state):
    return [state.read(at=revision).value["n"] for revision in range(1, state.read().revision + 1)]


def two_rounds(app, write, increments=(1, 2)):
    """In each round both writers read before either commits. Returns the committed values and the conflicts."""
    writers, conflicts = [(app.state("counter"), increment) for increment in increments], 0
    for _ in range(2):
        for (state, increment), seen in [(writer, writer[0].read()) for writer in writers]:
            conflicts += write(state, seen, increment)
    return totals(app.state("counter")), conflicts


def swap(state, seen, increment):
    try:
        state.set({"n": seen.value.get("n", 0) + increment}, expect=seen.revision)
    except Conflict:
        return 1
    return 0


def swap_and_retry(state, seen, increment):
    return swap(state, seen, increment) and 1 + swap(state, state.read(), increment)


def overwrite(state, seen, increment):
    state.set({"n": seen.value.get("n", 0) + increment}, expect=ANY)
    return 0


@pytest.mark.parametrize(
    ("write", "increments", "committed", "conflicts"),
    [
        (swap_and_retry, (1, 2), [1, 3, 4, 6], 2),
        (swap, (1, 2), [1, 2], 2),
        (swap, (2, 1), [2, 4], 2),
        (overwrite, (1, 2), [1, 2, 3, 4], 0),
        (overwrite, (2, 1), [2, 1, 3, 2], 0),
        (lambda state, seen, increment: state.add("n", increment) and 0, (3, 5), [3, 8, 11, 16], 0),
    ],
    ids=["retry", "no retry", "no retry, B first", "last write wins", "last write wins, B first", "add"],
)
def test_two_writers_under_each_policy(app, write, increments, committed, conflicts):
    assert two_rounds(app, write, increments) == (committed, conflicts)


def test_a_stale_writer_is_told_both_revisions_and_can_try_again(app):
    one, other = app.state("counter"), app.state("counter")
    for revision in range(5):
        one.set({"n": 0}, expect=revision)
    assert other.read() == Snapshot({"n": 0}, 5)
    one.set({"n": 2}, expect=5)
    with pytest.raises(Conflict, match="at revision 6, and this write expected revision 5") as lost:
        other.set({"n": 3}, expect=5)
    assert (lost.value.expected, lost.value.found) == (5, 6)
    assert other.update(lambda value: {"n": value["n"] + 3}) == 7
    assert one.read() == Snapshot({"n": 5}, 7)


@pytest.mark.parametrize("write", ['update(lambda v: {"n": v.get("n", 0) + 1})', 'add("n", 1)'])
def test_eight_processes_lose_no_increment(app, programs, raw, write):
    each = int(os.environ.get("SUREFOOT_TEST_INCREMENTS", 25 if raw.is_postgres else 200))
    program = programs.write(f"""
        import multiprocessing

        forking = multiprocessing.get_context("fork")
        counter, together = surefoot.App().state("counter"), forking.Barrier(8)
        counter.read()

        def count():
            together.wait()
            for _ in range({each}):
                counter.{write}

        for _ in range(8):
            forking.Process(target=count).start()
    """)
    assert programs.start(program).communicate()[1] == ""
    assert app.state("counter").read() == Snapshot({"n": 8 * each}, 8 * each)


def test_update_gets_through_beside_a_writer_that_never_pauses(local):
    counter, stop, added = local.state("counter"), threading.Event(), []

    def hammer():
        while not stop.is_set():
            added.append(local.state("counter").add("other", 1))

    def unhurried(value):
        time.sleep(0.01)  # long enough to lose every race
        return {"n": value.get("n", 0) + 1}

    thread = threading.Thread(target=hammer)
    thread.start()
    try:
        for _ in range(5):
            counter.update(unhurried, retries=10)
    finally:
        stop.set()
        thread.join()
    assert counter.read().value == {"n": 5, "other": len(added)}


@pytest.mark.parametrize("retries", [0, 5])
def test_update_gives_up_when_it_always_loses(local, retries):
    counter = local.state("counter")

    def undermined(value):
        local.state("counter").add("other", 1)
        return {"n": 1}

    with pytest.raises(Conflict, match=f"lost to other writers {retries + 1} times"):
        counter.update(undermined, retries=retries)
    assert "n" not in counter.read().value


def test_a_state_never_written_is_empty_and_reading_creates_no_store(local, sqlite_store):
    assert local.state("new").read() == Snapshot({}, 0)
    assert (local.state("new").events(), local.streams(), local.state("new").delete()) == ([], [], False)
    assert not os.path.exists(sqlite_store)
    with pytest.raises(NotFound, match="no revision 1"):
        local.state("new").read(at=1)


def test_values_never_alias_the_state(local):
    state, given = local.state("s"), {"list": [{"a": 1}]}
    state.set(given, expect=0)
    given["list"].append("given")
    state.read().value["list"][0]["a"] = "read"
    with pytest.raises(ZeroDivisionError):
        state.update(lambda value: value["list"].append("update") or 1 / 0)
    assert state.read() == Snapshot({"list": [{"a": 1}]}, 1)


def test_set_merges_and_stores_only_the_change(local):
    state = local.state("s")
    state.set({"log": ["a"], "kept": 1, "gone": 2}, expect=0)
    state.set({"log": ["a", "b"], "kept": 1}, remove=["gone"], expect=1)
    assert state.read().value == {"log": ["a", "b"], "kept": 1}
    assert state.events(last=1)[0].data == {"patch": {"unset": ["gone"], "extend": {"log": ["b"]}}}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s: s.set({"n": 1}), TypeError, r"^set\(\) missing .* 'expect'"),
        (lambda s: s.set({"n": 1}, expect=None), Invalid, "surefoot.ANY"),
        (lambda s: s.set({"n": 1}, expect=True), Invalid, "revision that you read"),
        (lambda s: s.set([1], expect=ANY), Invalid, "mapping of string keys"),
        (lambda s: s.set({1: 1}, expect=ANY), Invalid, "mapping of string keys"),
        (lambda s: s.set({"n": object()}, expect=ANY), Invalid, "not data"),
        (lambda s: s.set({"n": 1}, remove=["n"], expect=ANY), Invalid, "both set and removed"),
        (lambda s: s.update(lambda value: None), Invalid, "update function returns"),
        (lambda s: s.update(asyncio.sleep), Invalid, "cannot be async"),
        (lambda s: s.add("n", float("nan")), Invalid, "finite"),
        (lambda s: s.add("n", "1"), Invalid, "int or a finite float"),
        (lambda s: s.add("huge", 1e308), Invalid, "too large"),
        (lambda s: s.add("text", 1), Conflict, "not a number"),
        (lambda s: s.push("text", 1), Conflict, "not a list"),
        (lambda s: s.read(at=-1), Invalid, "whole number"),
        (lambda s: s.read(at=2), NotFound, "latest is revision 1"),
    ],
)
def test_a_wrong_call_says_why_and_writes_nothing(local, call, error, words):
    state = local.state("s")
    state.set({"text": "x", "huge": 1e308}, expect=0)
    with pytest.raises(error, match=words):
        call(state)
    assert state.read().revision == 1


def test_a_write_with_an_id_happens_once(app):
    state = app.state("s")
    for _ in range(2):
        assert state.add("n", 5, id="a") == 5
        assert state.set({"x": 1, "y": 2}, expect=1, id="b") == 2
        assert state.push("log", "m", id="c") == 3
        assert state.update(lambda value: {"n": value["n"] + 1}, id="d") == 4
        assert state.compensate(id="e") == 5
    assert state.set({"y": 2, "x": 1}, expect=1, id="b") == 2
    with pytest.raises(Conflict, match="other content"):
        state.add("n", 6, id="a")
    assert state.read() == Snapshot({"n": 5, "x": 1, "y": 2, "log": ["m"]}, 5)


def test_compensation_can_be_tied_to_the_change_that_was_seen(app):
    state = app.state("s")
    with pytest.raises(Conflict, match="no history"):
        state.compensate()
    state.push("log", "a")
    state.add("n", 1)
    with pytest.raises(Conflict, match="expected revision 1"):
        state.compensate(expect=1)
    assert (state.compensate(expect=2), state.read().value) == (3, {"log": ["a"]})


def test_tenants_never_see_each_others_states(app):
    shared = app.state("counter")
    shared.add("n", 1)
    with app.using(tenant="other"):
        assert (shared.read(), app.streams()) == (Snapshot({}, 0), [])
        theirs = app.state("counter")
        shared.add("n", 10)
    assert (shared.add("n", 1), theirs.add("n", 10)) == (2, 20)


def test_a_handle_is_not_fooled_by_a_state_that_was_deleted_and_made_again(app):
    old, new = app.state("s"), app.state("s")
    old.add("n", 100)
    assert new.delete()
    new.add("n", 1)
    new.add("n", 1)
    assert old.add("n", 1) == 3


def test_a_frozen_clock_neither_refuses_nor_admits_a_write(local, clock):
    writer, stale = local.state("s"), local.state("s")
    seen = stale.read()
    assert [writer.set({"n": n}, expect=n) for n in range(200)] == list(range(1, 201))
    with pytest.raises(Conflict):
        stale.set({"n": -1}, expect=seen.revision)
    assert {event.time for event in writer.events()} == {datetime.fromtimestamp(clock.now(), UTC)}


def test_time_zones_change_no_instant_and_cause_no_conflict(app, programs):
    program = programs.write("""
        state = surefoot.App().state("s")
        before = time.time()
        state.set({"at": surefoot.now().isoformat()}, expect=state.read().revision)
        assert before <= state.events(last=1)[0].time.timestamp() <= time.time()
        print(state.events()[0].time.isoformat(), state.read(at=1).value["at"])
    """)
    west = programs.run(program, TZ="MST+7", PGTZ="Asia/Kolkata")
    east = programs.run(program, TZ="JST-9", PGTZ="Asia/Kolkata")
    assert (west.stderr, east.stderr, east.stdout) == ("", "", west.stdout)
    assert app.state("s").read().revision == 2


def test_the_awaitable_forms_share_commits_and_lose_nothing(app):
    state = app.state("s", checkpoint_every=7).aio

    async def main():
        await asyncio.gather(*(state.add("n", 1) for _ in range(30)))
        await asyncio.gather(*(state.update(lambda value: {"n": value["n"] + 1}) for _ in range(20)))
        return await state.read(), await app.aio.streams()

    assert asyncio.run(main()) == (Snapshot({"n": 50}, 50), ["s"])


def stored_bytes(raw):
    sizes = (
        "SELECT coalesce(sum(length(body)), 0) FROM events",
        "SELECT coalesce(sum(length(value)), 0) FROM checkpoints",
    )
    return sum(raw.sql(size)[0][0] for size in sizes)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("style", ["push", "update"])
def test_a_growing_list_costs_linear_space(app, raw, style):
    chat, sizes = app.state("chat", checkpoint_every=10), []
    for number in range(1, 201):
        message = f"{number:01000}"
        if style == "push":
            chat.push("messages", message)
        else:
            chat.update(lambda value: {"messages": [*value.get("messages", []), message]})  # noqa: B023
        if number % 100 == 0:
            sizes.append(stored_bytes(raw))
    assert sizes[0] < 2.3 * 100 * 1000
    assert sizes[1] < 2.05 * sizes[0]


KEYS = st.sampled_from("abc")
ITEMS = st.recursive(st.sampled_from([0, 1.5, True, None, "x", b"\0"]), lambda inner: st.lists(inner, max_size=2))
OPERATIONS = st.lists(
    st.tuples(st.just("set"), st.dictionaries(KEYS, ITEMS | st.dictionaries(KEYS, ITEMS)), st.sets(KEYS, max_size=1))
    | st.tuples(st.just("add"), KEYS, st.sampled_from([1, -3, 0.1, 2**65]))
    | st.tuples(st.just("push"), KEYS, ITEMS)
    | st.tuples(st.just("update"), KEYS, ITEMS)
    | st.tuples(st.just("compensate"), st.none(), st.none()),
    max_size=15,
)


def perform(state, model, verb, one, two):
    """Does it to the state, and returns what a plain dict would become."""
    value = model[-1]
    if verb == "set":
        state.set(one, remove=two - one.keys(), expect=len(model) - 1)
        return {key: item for key, item in value.items() if key not in two} | one
    if verb == "add":
        state.add(one, two)
        return value | {one: value.get(one, 0) + two}
    if verb == "push":
        state.push(one, two)
        return value | {one: [*value.get(one, []), two]}
    if verb == "update":
        state.update(lambda seen: {one: [seen.get(one), two]})
        return value | {one: [value.get(one), two]}
    state.compensate()
    return model[-2]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(OPERATIONS, st.integers(1, 5))
def test_live_state_equals_checkpoint_plus_tail_equals_the_whole_log(local, operations, every):
    def spelled(value):
        return sorted(map(repr, value.items()))

    state, key, model = local.state("s", checkpoint_every=every), Key("default", "stream", "s"), [{}]
    state.delete()
    for operation in operations:
        try:
            model.append(perform(state, model, *operation))
        except Conflict:  # such as adding to a list
            assert state.read().revision == len(model) - 1
        assert spelled(state.read().value) == spelled(model[-1]) == spelled(local.state("s").read().value)
    if len(model) > 1:
        log, whole = block(local._place().engine.read(lambda r: list(paging.records(r, key)))), rules.Fold(key)
        for revision, record in enumerate(log, 1):
            whole.validator.feed([record])
            recovered = local.state("s").read(at=revision).value
            assert spelled(whole.position.value) == spelled(recovered) == spelled(model[revision])


@pytest.mark.parametrize("revision", [1, 3, 4])
@pytest.mark.parametrize("damage", ["delete_event", "alter_event"])
def test_damage_blocks_reading_writing_and_compensating(app, raw, damage, revision):
    for _ in range(4):
        app.state("s").add("n", 1)
    getattr(raw, damage)("s", revision)
    for call in (surefoot.State.read, surefoot.State.events, surefoot.State.compensate, lambda s: s.add("n", 1)):
        with pytest.raises(Blocked, match=f"revision {revision}") as blocked:
            call(app.state("s"))
        assert blocked.value.revision == revision


@pytest.mark.parametrize(
    "damage", ["value = CAST('{\"n\":99}' AS BLOB)", "hash = checksum", "revision = 5", "version = 2"]
)
@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_damaged_checkpoint_is_set_aside(app, raw, damage):
    for _ in range(5):
        app.state("s", checkpoint_every=2).add("n", 1)
    assert raw.sql(f"UPDATE checkpoints SET {damage} WHERE revision = 4 RETURNING 1")
    assert app.state("s").read() == Snapshot({"n": 5}, 5)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_wrong_removal_or_version_is_refused_by_name(app):
    with pytest.raises(Invalid, match="A key of a state must be a string, but it is None"):
        app.state("s").set({}, expect=0, remove=None)
    with pytest.raises(Invalid, match=r"under 2\*\*31"):
        app.stream("log").append("x", version=2**31)
    assert app.streams() == []
