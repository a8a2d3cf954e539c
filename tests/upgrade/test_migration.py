"""From format 1 to format 2: what migrates a store, what a kill leaves, and what a running release can still do."""

import contextlib
import signal
import textwrap

import psycopg
import pytest

import surefoot
from surefoot.core.listing import Summary
from surefoot.store import open_store
from surefoot.store.contract import Query
from tests.store.test_contract import A, chained, head, layout
from tests.support.programs import eventually
from tests.support.raw import Raw
from tests.support.release import fill, tables


@pytest.fixture
def released(store, tmp_path):
    """The layout of the test's store, which is of format 1 and full of runs."""
    fill(store, 1, tmp_path)
    return layout(store)


def contents(db, names):
    def read(reader):
        rows = {name: sorted(reader.rows(f"SELECT * FROM {name}"), key=repr) for name in names if name != "streams"}
        queries = (Query(deleted=True), Query(attention=True), Query(owned=True))
        heads = [reader.search(query) for query in queries]
        return rows, heads, reader.counts(), [reader.events(each.key, 0, 100) for each in heads[0]]

    return db.read(read)


def test_reading_leaves_format_1_as_it_is_and_sees_what_migrating_gives(released, store):
    open_store(store + "_fresh").close()
    names = tables(Raw(store + "_fresh"))
    with contextlib.closing(open_store(store, create=False)) as db:
        before = contents(db, names)
        assert (db.check(), layout(store)) == ([], released)
        with contextlib.closing(open_store(store)) as other:
            other.write(lambda writer: None)
        assert layout(store) == layout(store + "_fresh") != released
        assert contents(db, names) == before and all(before[1])


@pytest.mark.parametrize("how", ["append", "write"])
def test_the_first_write_migrates(released, store, how):
    with contextlib.closing(open_store(store, create=False)) as db:
        db.append([chained(A, b"x")]) if how == "append" else db.write(lambda writer: writer.lock(A))
    open_store(store + "_fresh").close()
    assert layout(store) == layout(store + "_fresh")


def test_every_field_of_a_listing_is_stored_with_an_append(released, store):
    def unlike_any_default(seed):
        plain = {str: f'"text {seed}"', int: seed, float: seed + 0.5, bool: True}  # the labels must be JSON
        kinds = {name: getattr(kind, "__args__", [kind])[0] for name, kind in Summary.__annotations__.items()}
        return Summary(**{name: plain[kind] for name, kind in kinds.items()})._replace(owner=None)

    def append(writer, listing):
        found = writer.lock(A)
        writer.append([chained(A, b"x", after=found and found.link)])
        writer.summarize(A, listing)

    with contextlib.closing(open_store(store)) as db:
        for listing in map(unlike_any_default, (3, 4)):  # as the stream is created, and as it goes on
            db.write(lambda writer, listing=listing: append(writer, listing))
            assert head(db, A).summary == listing


def test_a_kill_half_way_leaves_a_store_that_the_release_still_opens(released, store, raw, programs, release, request):
    migrate = "surefoot.App().stream('notes of the upgrade').append('written')"
    if raw.is_postgres:  # hold the migration up at its last statement
        cluster, schema = request.getfixturevalue("cluster"), store.partition("?schema=")[2]
        with psycopg.connect(cluster.url()) as holder:
            holder.execute(f"SELECT FROM {schema}.surefoot_store FOR UPDATE")
            victim = programs.start(programs.write(migrate))
            eventually(lambda: cluster.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            victim.kill()
    else:
        trace = "lambda cursor, sql, values: die() if 'user_version = 2' in sql else True"
        hook = f"import apsw; apsw.connection_hooks.append(lambda each: each.set_exec_trace({trace}))\n"
        victim = programs.start(programs.write(hook + migrate))
    assert victim.wait() == -signal.SIGKILL
    assert layout(store) == released
    assert programs.surefoot("verify", **release).returncode == 0

    with contextlib.closing(surefoot.App(store)) as app:
        app.stream("notes of the upgrade").append("written")
    refused = programs.surefoot("verify", **release)
    assert refused.returncode and "format version 2" in refused.stderr
    assert programs.surefoot("verify").returncode == 0


STILL_RUNNING = """
    import contextlib

    app = surefoot.App(lease=600)

    @app.effect
    def pay(who):
        receipt = post("/payments", who, surefoot.current().key)["id"]
        if who == "in flight":
            print(flush=True)
            sys.stdin.readline()
        return receipt

    flow = app.workflow(name="flow")(lambda who: pay(who))

    def attempt(call, *arguments):
        with contextlib.suppress(surefoot.StoreError):
            call(*arguments)
            print("it worked:", call, arguments)

    class Complaints(logging.Handler):
        seen = threading.Semaphore(0)

        def emit(self, record):
            if "cannot take runs" in record.getMessage():
                self.seen.release()

    logging.getLogger("surefoot").addHandler(Complaints())
    handle = flow.start("queued before", "queued before")
    with app.worker(drain=0):
        handle.result()
        attempt(flow.run, "in flight", "in flight")
        assert Complaints.seen.acquire(timeout=50)  # the worker has found the new run due
        for id in ("new", "newer", "another"):
            attempt(flow.run, id, id)
            attempt(flow.start, id, id)
        for call in (handle.status, handle.cancel, lambda: pay.once("once", "once"), lambda: app.state("s").add("n")):
            attempt(call)
"""


def test_a_release_that_is_still_running_can_start_nothing_and_spoils_nothing(programs, provider, release, app, raw):
    old = programs.start(programs.write("import logging\n" + textwrap.dedent(STILL_RUNNING)), **release)
    assert old.stdout.readline() == "\n", old.stderr.read()

    pay = app.effect(name="pay")(lambda who: f"paid {who}")
    flow = app.workflow(name="flow")(lambda who: pay(who))
    for id in ("new", "newer"):
        flow.start(id, id)
    rows = "SELECT * FROM streams WHERE name LIKE 'new%' ORDER BY name"
    before = raw.sql(rows)
    ended = programs.finish(old)  # which closes its input, and so lets the effect return
    assert (ended.returncode, ended.stdout) == (0, ""), ended.stderr
    assert raw.sql(rows) == before

    assert [flow.run(id, id) for id in ("new", "newer")] == ["paid new", "paid newer"]
    try:
        flow.run("in flight", "in flight")
    except surefoot.OutcomeUnknown:  # the effect lasted until the release's next report of progress, which is refused
        app.get("in flight").resolve("applied", result="effect-2")
    assert flow.run("in flight", "in flight") == "effect-2"
    assert (len(provider.calls), len(app.runs()), len(app.runs(status="succeeded"))) == (2, 4, 4)
