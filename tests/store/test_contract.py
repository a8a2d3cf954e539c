"""What every store must do. Each test runs on SQLite and on PostgreSQL."""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from surefoot import Invalid, StoreError
from surefoot.core.chain import Key, Link, link_hash, link_of, origin
from surefoot.core.errors import NoStore
from surefoot.core.listing import Summary
from surefoot.store import open_store, paging, postgres_schema, sqlite_schema
from surefoot.store.contract import PAGE_BYTES, Append, Checkpoint, Query, WorkerRow
from tests.support.programs import patiently
from tests.support.raw import Raw

A, B, C = (Key("default", "run", name) for name in "abc")
AWKWARD = ["it's", 'a"b', "a\\b", "%s", "$1", "?", "a;b--", " ", "{x,y}", "NULL", "É", "é", "line\nbreak", "😀" * 512]


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def ticks():
    return Clock()


@pytest.fixture
def db(store, ticks):
    with contextlib.closing(open_store(store, clock=ticks)) as db:
        yield db


def chained(key, *bodies, after=None, ids=()):
    link = after = after or origin(key)
    records = []
    for body in bodies:
        records.append((link.revision + 1, body, link_hash(link.hash, link.revision + 1, body)))
        link = link_of(records[-1])
    return Append(key, key.space, after, records, ids)


def end_of(append):
    return link_of(append.records[-1])


def head(db, key):
    return db.read(lambda reader: reader.heads([key]).get(key))


def bodies(db, key):
    return db.read(lambda reader: [body for _, body, _ in paging.records(reader, key)])


def names(db, **query):
    return [each.key.name for each in db.read(lambda reader: reader.search(Query(**query)))]


def add_run(db, key, lease=None, **fields):
    summary = Summary("flow", "queued", "", False, None, None, 0, 1.0, 2.0)._replace(**fields)
    db.write(lambda writer: (writer.append([chained(key, b"start")]), writer.summarize(key, summary, lease)))
    return summary


# Appending and reading


def test_events_and_their_head_come_back_as_stored(db):
    first = chained(A, b"one", b"two")
    second = chained(A, b"three", after=end_of(first))
    assert db.append([first]) == db.write(lambda writer: writer.append([second])) == [True]
    assert db.read(lambda reader: reader.events(A, 0, 10)) == [*first.records, *second.records]
    assert db.read(lambda reader: reader.events(A, 1, 1)) == [first.records[1]]
    assert db.read(lambda reader: reader.events(A, 2**70, 1)) == []
    found = head(db, A)
    assert (found.key, found.kind, found.link) == (A, "run", end_of(second))
    assert (found.floor, found.deleted, found.summary) == (None, False, None)


def test_a_missing_stream_has_nothing(db):
    def look(reader):
        return reader.events(A, 0, 5), reader.event_by_id(A, "x"), reader.checkpoints(A, None, None, 5)

    assert db.read(look) == ([], None, [])
    assert db.write(lambda writer: writer.lock(A)) is None
    assert (head(db, A), db.read(lambda reader: reader.counts())) == (None, {})


def test_an_append_on_any_other_head_is_refused_and_spares_its_batch(db):
    first = chained(B, b"one")
    db.append([first])
    batch = [
        chained(C, b"new"),
        chained(B, b"creates again"),
        chained(B, b"wrong hash", after=Link(1, b"x" * 16)),
        chained(B, b"ahead", after=Link(2, end_of(first).hash)),
        chained(A, b"no such stream", after=end_of(first)),
        chained(B, b"two", after=end_of(first)),
        chained(B, b"too late", after=end_of(first)),
    ]
    assert db.append(batch) == [True, False, False, False, False, True, False]
    assert [bodies(db, key) for key in (A, B, C)] == [[], [b"one", b"two"], [b"new"]]


MOVE = st.tuples(st.sampled_from([A, B, C]), st.lists(st.binary(), min_size=1, max_size=3), st.booleans())


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(MOVE, min_size=1))
def test_a_batch_acts_as_its_appends_would_one_by_one(db, moves):
    db.write(lambda writer: [writer.delete(key, tombstone=False) for key in (A, B, C)])
    links, kept, batch = {}, {A: [], B: [], C: []}, []
    for key, new, is_fresh in moves:
        batch.append(chained(key, *new, after=links.get(key) if is_fresh else Link(1, b"stale")))
        if is_fresh:
            links[key] = end_of(batch[-1])
            kept[key] += new
    assert db.append(batch) == [is_fresh for _, _, is_fresh in moves]
    assert {key: bodies(db, key) for key in kept} == kept


def test_tenants_and_spaces_keep_a_name_apart(db):
    keys = [A, A._replace(tenant="other"), A._replace(space="stream")]
    assert all(db.append([chained(key, repr(key).encode()) for key in keys]))
    assert [bodies(db, key) for key in keys] == [[repr(key).encode()] for key in keys]
    assert set(db.read(lambda reader: reader.heads([*keys, B]))) == set(keys)


def test_names_are_only_text(db, ticks):
    keys = [Key(name[:128], "run", name) for name in AWKWARD]
    for key in keys:
        add_run(db, key, lease=1, workflow=key.name, owner="it's ? %s", fence=1)
    db.write(lambda writer: writer.renew("it's ? %s", [(key, 1) for key in keys], 50))
    for key in keys:
        assert db.write(lambda writer, key=key: writer.lock(key)).lease_until == ticks.now + 50
        assert names(db, tenant=key.tenant) == [key.name]


def test_the_longest_name_fits_even_if_it_cannot_be_compressed(db):
    noise = "".join(chr(0x10000 + int.from_bytes(link_hash(b"", n, b"")[:3]) % 0xFFFFF) for n in range(640))
    key = Key(noise[:128], "stream", noise[128:])
    append = chained(key, b"one", ids=[key.name])
    assert db.append([append]) == [True]
    assert db.read(lambda reader: reader.event_by_id(key, key.name)) == append.records[0]


def test_a_page_of_large_events_is_bounded_and_never_empty(db):
    large = [bytes([n]) * size for n, size in enumerate([PAGE_BYTES + 1, PAGE_BYTES // 2, PAGE_BYTES // 2 + 1, 1])]
    db.append([chained(A, *large)])
    assert [len(db.read(lambda reader, after=after: reader.events(A, after, 100))) for after in (0, 1)] == [1, 2]
    assert bodies(db, A) == large


def test_many_heads_are_read_at_once(db):
    keys = [A._replace(name=f"run-{n}") for n in range(1100)]
    db.append([chained(key, b"x") for key in keys])
    assert set(db.read(lambda reader: reader.heads(keys))) == set(keys)


def test_an_event_is_found_by_its_id_and_ids_can_be_rebuilt(db):
    append = chained(A, b"one", b"two", b"three", ids=["x", None, "y"])
    db.append([append, chained(B, b"other", ids=["x"])])

    def found():
        return db.read(lambda reader: [reader.event_by_id(A, id) for id in "xyz"])

    assert found() == [append.records[0], append.records[2], None]
    db.write(lambda writer: (writer.reindex(A, [(1, None), (2, "z"), (3, "y")]), writer.reindex(A, [])))
    assert found() == [None, append.records[2], append.records[1]]


def test_a_repeated_event_id_stores_nothing(db):
    first = chained(A, b"one", ids=["x"])
    db.append([first])
    with pytest.raises(StoreError) as caught:
        db.append([chained(B, b"new"), chained(A, b"two", after=end_of(first), ids=["x"])])
    assert not caught.value.transient
    assert (head(db, A).link, head(db, B)) == (end_of(first), None)


# Transactions


def test_a_write_sees_itself_and_is_undone_if_it_raises(db):
    def work(writer):
        append = chained(A, b"one")
        assert writer.lock(A) is None
        assert writer.append([append]) == [True]
        assert writer.append([append]) == [False]
        assert (writer.lock(A).link, writer.events(A, 0, 5)) == (end_of(append), append.records)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        db.write(work)
    assert head(db, A) is None
    assert db.append([chained(A, b"again")]) == [True]


ACTS = ["append", "append stale", "lock", "list", "lease", "renew", "read", "truncate", "bury", "delete", "expect"]
ACTS += ["publish", "publish", "feed"]
ACTS += ["append", "append", "append", "append", "lock", "lock", "lock", "list", "lease"]  # the common ones


def act(writer, what, key, number, links):
    """Do one thing in a transaction, and return whatever can be seen of it."""
    if what.startswith("append"):
        append = chained(key, bytes([number]), after=links.get(key) if what == "append" else None)
        if (outcomes := writer.append([append])) == [True]:
            links[key] = end_of(append)
        return outcomes
    if what == "lock":
        return (found := writer.lock(key)) and found._replace(serial=0)
    summary = Summary("flow", "running", str(number), False, 5.0, "me" if number % 3 else None, 1, 1.0, 2.0)
    return {
        "list": lambda: writer.summarize(key, summary),
        "lease": lambda: writer.summarize(key, summary, 10 + number),
        "renew": lambda: writer.renew("me", [(key, 1)], 100 + number),
        "read": lambda: writer.events(key, 0, 100),
        "truncate": lambda: writer.truncate(key, "run", links.setdefault(key, Link(3, b"floor"))),
        "bury": lambda: writer.delete(key, tombstone=True),
        "delete": lambda: writer.delete(key, tombstone=False) or links.pop(key, None),
        "publish": lambda: writer.publish(key, 1, bytes([number]), [(number, b"row")], number % 3 or None),
        "feed": lambda: writer.feed(key, 0),
        "expect": lambda: writer.expect([B, A]),
    }[what]()


@pytest.mark.parametrize("seed", range(3))
def test_both_stores_show_the_same_at_every_point_of_any_transaction(sqlite_store, postgres_store, seed):
    def trace(address):
        chance, links, seen = random.Random(seed), {}, []
        with contextlib.closing(open_store(address, clock=Clock())) as db:
            for _ in range(40):
                plan = [(what, chance.choice([A, B])) for what in chance.choices(ACTS, k=12)]
                seen += db.write(lambda writer, plan=plan: [(p, act(writer, *p, n, links)) for n, p in enumerate(plan)])
                seen += [(bodies(db, key), (found := head(db, key)) and found._replace(serial=0)) for key in (A, B)]
        return seen

    assert trace(postgres_store) == trace(sqlite_store)


def test_a_read_is_one_snapshot(db):
    first = chained(A, b"one")
    db.append([first])

    def work(reader):
        before = reader.heads([A])
        with ThreadPoolExecutor() as pool:
            assert pool.submit(db.append, [chained(A, b"two", after=end_of(first))]).result() == [True]
        return reader.heads([A]) == before, reader.events(A, 0, 5)

    assert db.read(work) == (True, first.records)
    assert bodies(db, A) == [b"one", b"two"]


def test_a_lock_serialises_writers_even_before_the_stream_exists(db):
    keys = [A._replace(name=f"run-{n}") for n in range(8)]
    start = threading.Barrier(4)

    def extend(writer, key):
        found = writer.lock(key)
        time.sleep(0.002)  # invites the others in
        return writer.append([chained(key, b"x", after=found and found.link)])

    def race(_):
        outcomes = []
        for key in keys:
            start.wait()
            outcomes += patiently(lambda key=key: db.write(lambda writer: extend(writer, key)))
        return outcomes

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(race, range(4))) == [[True] * 8] * 4
    assert [head(db, key).link.revision for key in keys] == [4] * 8


def test_of_racing_batches_one_wins_each_stream(db):
    keys = [A._replace(name=f"run-{n}") for n in range(50)]

    def race(number):
        order = keys[:: 1 if number % 2 else -1]
        outcomes = patiently(lambda: db.append([chained(key, bytes([number])) for key in order]))
        return [(key, [bytes([number])]) for key, is_stored in zip(order, outcomes, strict=True) if is_stored]

    with ThreadPoolExecutor(4) as pool:
        wins = [win for some in pool.map(race, range(4)) for win in some]
    assert sorted(wins) == sorted((key, bodies(db, key)) for key in keys)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_parent_both_go_on(db):
    db.append([chained(A, b"before")])
    if (pid := os.fork()) == 0:
        try:
            is_stored = db.append([chained(B, b"child")]) == [True] and bodies(db, A) == [b"before"]
            db.close()
            os._exit(0 if is_stored else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert db.append([chained(C, b"parent")]) == [True]
    assert bodies(db, B) == [b"child"]


# Listings


def test_a_listing_comes_back_exactly(db):
    fields = {"reason": "why", "attention": True, "due": 0.1 + 0.2, "fence": 2**40, "changed": 1797000000.1234567}
    assert add_run(db, A, **fields) == head(db, A).summary


def test_search_filters_and_pages_newest_first(db):
    add_run(db, A._replace(name="Pay_1"), status="unknown", attention=True)
    add_run(db, A._replace(name="pay%2"), status="running", owner="me", lease=5)
    add_run(db, A._replace(name="École!"), workflow="Payroll")
    add_run(db, Key("other", "run", "payx3"))
    db.append([chained(Key("default", "stream", "stock"), b"x")])
    assert names(db) == ["stock", "payx3", "École!", "pay%2", "Pay_1"]
    assert names(db, tenant="default", space="run", limit=2) == ["École!", "pay%2"]
    assert names(db, before=head(db, A._replace(name="École!")).serial) == ["pay%2", "Pay_1"]
    assert (names(db, prefix="pay"), names(db, prefix="pay%")) == (["payx3", "pay%2"], ["pay%2"])
    assert names(db, contains="PAY") == ["payx3", "École!", "pay%2", "Pay_1"]
    assert [names(db, contains=part) for part in ("_", "%", "!", "É")] == [["Pay_1"], ["pay%2"], ["École!"], ["École!"]]
    assert names(db, contains="éCOLE") == names(db, workflow="Payroll") == ["École!"]
    assert names(db, contains="ecole") == names(db, prefix="a\0b") == names(db, serials=[]) == []
    assert names(db, contains="".join(map(chr, range(0x100, 0x300)))) == []
    assert names(db, serials=[head(db, A._replace(name="Pay_1")).serial]) == ["Pay_1"]
    assert names(db, statuses=["unknown", "queued"]) == ["payx3", "École!", "Pay_1"]
    assert (names(db, attention=True), names(db, owned=True)) == (["Pay_1"], ["pay%2"])
    assert db.read(lambda reader: reader.counts()) == {
        ("default", "unknown"): 1,
        ("default", "running"): 1,
        ("default", "queued"): 1,
        ("default", ""): 1,
        ("other", "queued"): 1,
    }


def test_streams_are_found_by_bytes_in_an_event(db):
    db.append([chained(A, b"one", b"\0\xff%two"), chained(B, b"two")])
    assert [names(db, event_bytes=part) for part in (b"\xff%t", b"two", b"TWO")] == [[A.name], [B.name, A.name], []]


def test_runs_are_counted_by_query_reason_and_time(db):
    parked = {"status": "unknown", "attention": True, "reason": "why", "workflow": "pay"}
    add_run(db, A._replace(name="a"), **parked, changed=100.0, spent='{"tokens":5}')
    add_run(db, A._replace(name="b"), **parked, changed=109.9, due=500.0)
    add_run(db, A._replace(name="c"), **parked, changed=110.0, owner="me", lease=5)
    add_run(db, A._replace(name="d"), changed=99.9)
    add_run(db, Key("other", "run", "a"), **parked, changed=101.0, spent='{"tokens":5}')
    assert db.read(lambda reader: reader.counts(Query("default", workflow="pay"))) == {("default", "unknown"): 3}
    assert db.read(lambda reader: reader.reasons("default")) == [("unknown", "pay", "why", 2, 100.0, 500.0)]
    assert sorted(db.read(lambda reader: reader.changes(None, 100.0, 10.0))) == [
        (0, "unknown", "pay", "", 1),
        (0, "unknown", "pay", '{"tokens":5}', 2),
        (1, "unknown", "pay", "", 1),
    ]


# Leases and claims


def test_the_store_has_a_clock_of_its_own(store):
    with contextlib.closing(open_store(store)) as db:
        before = time.time()
        seen = [db.read(lambda reader: reader.now()), db.write(lambda writer: writer.now())]
        assert before - 0.001 <= min(seen) <= max(seen) <= time.time() + 0.001


def test_only_the_current_owner_and_fence_renew_a_lease(db, ticks):
    for key in (A, B, C):
        add_run(db, key, lease=10, owner="them" if key is C else "me", fence=2)
    ticks.now += 4
    db.write(lambda writer: (writer.renew("me", [(A, 2), (B, 1), (C, 2)], 10), writer.renew("me", [], 10)))
    leases = [(head(db, key).heartbeat, head(db, key).lease_until) for key in (A, B, C)]
    assert leases == [(1004, 1014), (1000, 1010), (1000, 1010)]
    assert sorted(db.read(lambda reader: reader.owners())) == ["me", "them"]


def test_an_owned_run_is_due_when_its_lease_lapses_or_its_owner_is_dead(db, ticks):
    def due(*owners):
        return db.read(lambda reader: reader.due(["flow"], owners, 10))

    summary = add_run(db, A, lease=10, owner="me", fence=1)
    db.write(lambda writer: writer.summarize(A, summary._replace(reason="the lease is left alone")))
    assert (due(), due("them"), due("me")) == ([], [], [A])
    ticks.now += 10
    assert due() == due("me") == [A]
    db.write(lambda writer: writer.summarize(A, summary._replace(owner=None)))
    assert (due(), head(db, A).lease_until) == ([], 0)


def test_reserving_takes_the_longest_due_and_hides_them_for_a_while(db, ticks):
    add_run(db, A, due=30.0)
    add_run(db, B, due=10.0, workflow="other")
    add_run(db, C, due=20.0)
    add_run(db, A._replace(name="later"), due=5000.0)
    add_run(db, A._replace(name="not ours"), due=0.0, workflow="unheard of")

    def reserve(workflows=("flow", "other")):
        return db.write(lambda writer: writer.reserve(workflows, ["dead"], 2, 1.0))

    assert [reserve([]), reserve(), reserve(), reserve()] == [[], [B, C], [A], []]
    ticks.now += 1
    assert len(reserve()) == 2


def test_the_backlog_counts_what_is_due_and_since_when(db):
    add_run(db, A, due=1.0, changed=7.0)
    add_run(db, B._replace(tenant="other"), due=5.0)
    add_run(db, C, due=5000.0)
    backlogs = db.read(lambda reader: [reader.backlog(tenant) for tenant in (None, "default", "none")])
    assert backlogs == [[("flow", 2, 5.0)], [("flow", 1, 7.0)], []]


def test_workers_reserving_at_once_share_out_the_runs(db):
    keys = [A._replace(name=f"run-{n}") for n in range(40)]
    for key in keys:
        add_run(db, key, due=0.0)

    def take_all(_):
        taken = []
        while some := patiently(lambda: db.write(lambda writer: writer.reserve(["flow"], [], 3, 60))):
            taken += some
        return taken

    with ThreadPoolExecutor(4) as pool:
        assert sorted(key for taken in pool.map(take_all, range(4)) for key in taken) == sorted(keys)


def test_workers_sign_on_and_off(db, ticks):
    db.write(lambda writer: [writer.save_worker(id, b"old") for id in "bac"])
    ticks.now += 1
    db.write(lambda writer: (writer.save_worker("a", b"new"), writer.save_worker("c", None)))
    assert db.read(lambda reader: reader.workers()) == [WorkerRow("a", 1001, b"new"), WorkerRow("b", 1000, b"old")]


def test_only_the_owner_publishes_and_the_feed_keeps_its_tail(db):
    add_run(db, A, lease=10, owner="me", fence=2)
    rows = [(2**40 + n, bytes([n, 39, 92, 255])) for n in range(5)]
    db.write(lambda writer: writer.publish(A, 2, b"pulse", rows[:3], 3))
    db.write(lambda writer: writer.publish(A, 2, b"newer", rows[2:], 3))
    db.write(lambda writer: writer.publish(A, 1, b"stale", [(2**41, b"stale")], 3))
    assert (head(db, A).progress, db.read(lambda reader: reader.feed(A, 0))) == (b"newer", rows[2:])
    assert db.read(lambda reader: reader.feed(A, rows[3][0])) == rows[4:]


def test_the_feeds_of_several_runs_share_a_transaction_with_their_ends(db):
    for key in (A, B):
        add_run(db, key, lease=10, owner="me", fence=1)

    def work(writer):
        writer.expect([A, B])
        writer.publish(B, 1, b"of b", [(1, b"b1"), (2, b"b2")], None)
        writer.publish(A, 1, b"of a", [(1, b"a1")], None)
        writer.summarize(A, Summary("flow", "succeeded", "", False, None, None, 1, 1.0, 2.0))
        writer.publish(A, 1, b"late", [(2, b"late")], None)

    db.write(work)
    assert db.read(lambda reader: (reader.feed(A, 0), reader.feed(B, 0))) == ([(1, b"a1")], [(1, b"b1"), (2, b"b2")])
    assert (head(db, A).progress, head(db, B).progress) == (b"", b"of b")
    assert db.read(lambda reader: reader.revisions([A, B, A._replace(name="none")])) == {A: 1, B: 1}


# Checkpoints and pruning


def test_checkpoints_are_found_replaced_and_dropped(db):
    db.append([chained(A, b"x")])
    one, two, other = (Checkpoint(p, 1, Link(n, b"h"), b"\0v", b"sum") for p, n in (("p", 1), ("p", 2), ("q", 3)))
    newer = two._replace(version=2, value=b"newer")
    db.write(lambda writer: [writer.save_checkpoint(A, each) for each in (one, two, other, newer)])

    def found(projection=None, upto=None, limit=9):
        return db.read(lambda reader: reader.checkpoints(A, projection, upto, limit))

    assert (found(), found("p", limit=1), found("p", 1)) == ([other, newer, one], [newer], [one])
    db.write(lambda writer: writer.drop_checkpoints(A, "p", [1, 3]))
    assert found() == [other, newer]
    db.write(lambda writer: writer.drop_checkpoints(A, None, None))
    assert found() == []


def test_truncating_keeps_the_head_and_can_found_a_stream(db):
    append = chained(A, b"one", b"two", b"three")
    floor = link_of(append.records[1])
    db.append([append])
    db.write(lambda writer: [writer.truncate(key, "state", floor) for key in (A, B)])
    assert (bodies(db, A), head(db, A).floor, head(db, A).link) == ([b"three"], floor, end_of(append))
    assert (head(db, B).kind, head(db, B).link) == ("state", floor)
    assert db.append([chained(B, b"three", after=floor)]) == [True]


def test_a_tombstone_keeps_only_the_name(db):
    add_run(db, A, lease=1, owner="me", fence=1, attention=True)
    add_run(db, B)
    link = head(db, A).link
    db.write(lambda writer: writer.publish(A, 1, b"", [(1, b"x")], 9))
    db.write(lambda writer: writer.save_checkpoint(A, Checkpoint("p", 1, link, b"v", b"sum")))
    db.write(lambda writer: (writer.delete(A, tombstone=True), writer.delete(B, tombstone=False)))
    assert (head(db, A).deleted, head(db, B), names(db), names(db, deleted=True)) == (True, None, [], ["a"])
    assert db.read(lambda reader: (reader.feed(A, 0), reader.checkpoints(A, None, None, 9))) == ([], [])
    assert db.append([chained(A, b"x"), chained(A, b"x", after=link), chained(B, b"x")]) == [False, False, True]
    db.compact()
    assert (bodies(db, A), head(db, A).deleted, bodies(db, B), db.check()) == ([], True, [b"x"], [])


def test_check_finds_events_whose_head_was_deleted(db, raw):
    db.append([chained(A, b"one", b"two")])
    raw.sql("DELETE FROM streams")
    assert db.check() == ["2 events belong to no stream: a head was deleted"]


# Opening and migrating


def test_a_store_is_not_created_by_looking(store):
    for _ in range(2):
        with pytest.raises(NoStore, match="There is no store at") as caught:
            open_store(store, create=False)
        assert not caught.value.transient


def test_openers_that_race_get_one_store(store):
    start = threading.Barrier(6)

    def first_use(number):
        start.wait()
        with contextlib.closing(patiently(lambda: open_store(store))) as db:
            patiently(lambda: db.append([chained(A._replace(name=str(number)), b"x")]))
            return db.id

    with ThreadPoolExecutor(6) as pool:
        ids = set(pool.map(first_use, range(6)))
    with contextlib.closing(open_store(store, create=False)) as db:
        assert (ids, len(names(db))) == ({db.id}, 6)


def layout(address):
    raw = Raw(address)
    if not raw.is_postgres:
        return raw.sql("SELECT name, sql FROM sqlite_schema ORDER BY name"), raw.sql("PRAGMA user_version")
    parts = raw.sql(
        "SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default, collation_name) "
        "FROM information_schema.columns WHERE table_schema = current_schema "
        "UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = current_schema "
        "UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = current_schema::regnamespace"
    )
    schema = address.partition("?schema=")[2]
    return sorted(part.replace(schema, "") for (part,) in parts), raw.sql("SELECT version FROM surefoot_store")


@contextlib.contextmanager
def next_release(raw, script):
    migrations = (postgres_schema if raw.is_postgres else sqlite_schema).MIGRATIONS
    migrations.append(script)
    try:
        yield
    finally:
        migrations.pop()


def test_a_migrated_store_equals_a_fresh_one_and_the_older_release_leaves_it_alone(store, raw):
    with contextlib.closing(open_store(store)) as old:
        old.append([chained(A, b"kept")])
    before = layout(store)
    with next_release(raw, "ALTER TABLE streams ADD COLUMN note TEXT; CREATE INDEX notes ON streams (note);"):
        with contextlib.closing(open_store(store, create=False)) as migrated:
            assert (migrated.id, bodies(migrated, A), layout(store)) == (old.id, [b"kept"], before)
            migrated.append([chained(B, b"the first write")])
        with contextlib.closing(open_store(store + "_fresh")) as fresh:
            assert fresh.id != old.id
    assert before != layout(store) == layout(store + "_fresh")
    with pytest.raises(StoreError, match=r"has format version \d+.*Upgrade Surefoot") as caught:
        open_store(store)
    assert not caught.value.transient
    assert layout(store) == layout(store + "_fresh")


def test_a_migration_that_fails_half_way_changes_nothing(store, raw):
    open_store(store).close()
    before = layout(store)
    with next_release(raw, "CREATE TABLE half (way INTEGER); SELECT * FROM missing;"), pytest.raises(StoreError):
        open_store(store)
    assert layout(store) == before
    open_store(store).close()


@pytest.mark.parametrize(
    "address",
    [
        "",
        ":memory:",
        "mysql://me:hunter2@127.0.0.1/db",
        "postgresql+psycopg://me:hunter2@127.0.0.1/db",
        "postgresql:/me:hunter2@127.0.0.1/db",
        " postgresql://me:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2",
        "service=shop",
        "host=/run/postgresql user=me",
        "sslmode=require host=db.example.com",
    ],
)
def test_an_address_that_names_no_store_is_refused(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Invalid, match=r"file path|postgresql://") as caught:
        open_store(address)
    assert "hunter2" not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_path_that_only_looks_like_a_keyword_string_is_a_path(tmp_path):
    (tmp_path / "user=7").mkdir()
    for path in (tmp_path / "user=7" / "store", tmp_path / "host=a.db"):
        open_store(str(path)).close()
        assert path.stat().st_size
