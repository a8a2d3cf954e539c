"""What only the PostgreSQL store has to get right: addresses, logins, privileges, settings and locks."""

import contextlib
import logging
import os
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import psycopg
import pytest

import surefoot
from surefoot import Invalid, StoreError
from surefoot.core.listing import Summary
from surefoot.store import open_store, postgres, postgres_address, postgres_pool, postgres_wire
from surefoot.store.postgres_session import Batch
from tests.store.test_contract import A, B, add_run, bodies, chained, end_of, head
from tests.support.postgres import PASSWORD, Bouncer, url_at
from tests.support.programs import eventually, patiently
from tests.support.tools import HOST


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.fixture
def db(store):
    with contextlib.closing(open_store(store)) as db:
        yield db


@pytest.fixture
def role(cluster):
    name = cluster.new_name()
    cluster.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
    return name


def refusal(address, kind=StoreError):
    """The one error that a program gets. Nothing in it or behind it holds the password."""
    app = surefoot.App(address)
    with pytest.raises(kind) as caught:
        app.workflow(name="flow")(lambda: None).run("run")
    error = caught.value
    assert not getattr(error, "transient", False)
    assert "never-shown" not in "".join(traceback.format_exception(error)) + repr(vars(error)) + repr(app)
    assert not isinstance(error.__context__, psycopg.Error) and "\n" not in str(error)
    return str(error)


# Bad input


def test_an_unreachable_server_is_one_clear_error():
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind((HOST, 0))
        port = bound_but_deaf.getsockname()[1]
        assert f"postgresql://surefoot@{HOST}:{port}/postgres cannot be reached. Check" in refusal(url_at(port))


def test_a_wrong_login_or_database_is_one_clear_error(cluster, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "psycopg")
    assert "refused the login" in refusal(cluster.url(password="wrong-never-shown"))
    assert "refused the login" in refusal(cluster.url(user="nobody"))
    assert "Create its database" in refusal(cluster.url(database="nowhere"))
    assert "refused the login" in refusal(cluster.url() + "?password=wrong-never-shown")
    assert "never-shown" not in caplog.text


@pytest.mark.parametrize("name", ["authentication", "password", "certificate", "too many"])
def test_a_name_in_the_address_is_not_taken_for_the_cause(cluster, tmp_path, name):
    assert "cannot be reached. Check that the server" in refusal(f"postgresql:///db?host={quote(str(tmp_path / name))}")
    assert "Create its database" in refusal(cluster.url(database=quote(name)))


def test_only_a_broken_schema_is_called_damaged(db, raw):
    with pytest.raises(StoreError, match="refused a request, with SQLSTATE P0001"):
        db.write(lambda writer: writer.rows("DO $$ BEGIN RAISE 'a rule of the house'; END $$"))
    raw.sql("DROP TABLE workers")
    with pytest.raises(StoreError, match="is damaged"):
        db.read(lambda reader: reader.workers())


def test_no_read_waits_without_a_limit(db, store, cluster, monkeypatch):
    with psycopg.connect(cluster.url()) as holder, monkeypatch.context() as patch:
        holder.execute(
            f"LOCK {store.partition('?schema=')[2]}.streams, {store.partition('?schema=')[2]}.surefoot_store"
        )
        patch.setattr(postgres_wire, "QUERY_SECONDS", 0.3)
        for use in (lambda: head(db, A), lambda: open_store(store)):
            with pytest.raises(StoreError, match="did not answer") as caught:
                use()
            assert caught.value.transient
        eventually(lambda: not cluster.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))  # no session is left waiting
    assert head(db, A) is None


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:a@never-shown@SERVER/db",
        "postgresql://me:a/never-shown@SERVER/db",
        "postgresql://me:a%never-shown@SERVER/db",
        "postgresql://me:a%00never-shown@SERVER/db",
        "postgresql://me:a%ffnever-shown@SERVER/db",
        "postgresql://me:\udc80never-shown@SERVER/db",
        "postgresql://me:never-shown@SERVER/db?colour=red",
        "postgresql://SERVER/db?password=a&never-shown",
        "postgresql://127.0.0.1:never-shown/db",
        "postgresql://me:never-shown@[::1/db",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url, cluster):
    assert "percent-encode" in refusal(url.replace("SERVER", f"{HOST}:{cluster.port}"), Invalid)


@pytest.mark.parametrize("schema", ["", "Upper", 'a"b', "a%3Bb", "pg_temp", "1st", "x" * 64])
def test_a_schema_name_must_be_plain(schema, cluster):
    assert "`schema` must be" in refusal(f"{cluster.url()}?schema={schema}", Invalid)


def test_a_url_keeps_its_options_and_its_label_drops_the_secrets():
    address = postgres_address.parse("postgres://me:p%40ss?@[::1]:6/db?sslpassword=key&schema=s&connect_timeout=9")
    assert (address.options["password"], address.options["connect_timeout"], address.schema) == ("p@ss?", "9", "s")
    assert address.label == "postgresql://me@[::1]:6/db?schema=s"
    assert "p@ss" not in repr(address) and "key" not in repr(address)


def test_a_missing_driver_names_the_extra(programs):
    done = programs.run("-c", "import sys, surefoot; sys.modules['psycopg'] = None; surefoot.App().runs()")
    assert done.stderr.endswith("needs its driver. Run: pip install 'psycopg[binary]'\n")


def test_a_missing_privilege_is_one_clear_error(cluster, role, store, db):
    assert "permission denied for database" in refusal(cluster.url(cluster.new_name(), user=role))
    schema = store.partition("?schema=")[2]
    address = cluster.url(schema, user=role)
    assert "needs a privilege that the role lacks" in refusal(address)
    cluster.sql(f"GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {role}")
    assert surefoot.App(address).runs() == []
    assert "permission denied for table streams" in refusal(address)
    cluster.sql(f"GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}")
    assert surefoot.App(address).workflow(name="flow")(lambda: 7).run("run") == 7


def test_a_role_that_owns_an_empty_schema_needs_nothing_more(cluster, role):
    cluster.sql(f"CREATE SCHEMA {role} AUTHORIZATION {role}")
    with contextlib.closing(open_store(cluster.url(role, user=role))) as db:
        assert db.append([chained(A, b"x")]) == [True]


def test_somebody_elses_schema_is_left_untouched(cluster):
    schema = cluster.new_name()
    cluster.sql(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.events (theirs text)")
    assert "is not a Surefoot store" in refusal(cluster.url(schema))
    assert cluster.sql(
        "SELECT relname FROM pg_class WHERE relkind = 'r' AND relnamespace = %s::regnamespace", [schema]
    ) == [("events",)]


def test_a_database_that_cannot_hold_every_name_is_refused(cluster):
    database = cluster.new_name()
    cluster.sql(f"CREATE DATABASE {database} ENCODING 'LATIN1' TEMPLATE template0")
    assert "ENCODING 'UTF8'" in refusal(cluster.url(database=database))


def test_a_store_that_is_replaced_while_in_use_is_refused(cluster, store, db):
    cluster.sql(f"DROP SCHEMA {store.partition('?schema=')[2]} CASCADE")
    open_store(store).close()
    db._pool._drop_idle()
    with pytest.raises(StoreError, match="was replaced while in use"):
        db.append([chained(A, b"x")])


def test_a_renamed_schema_keeps_to_its_own_tables(cluster, store, db):
    renamed = cluster.new_name()
    cluster.sql(f"ALTER SCHEMA {store.partition('?schema=')[2]} RENAME TO {renamed}")
    with contextlib.closing(open_store(store)) as new, contextlib.closing(open_store(cluster.url(renamed))) as old:
        old.append([chained(A, b"old")])
        add_run(old, B)
        assert (old.id, bodies(old, A), head(new, A), head(new, B)) == (db.id, [b"old"], None, None)


# The server's settings


@pytest.mark.parametrize("is_pooled", [False, True])
def test_every_commit_is_synchronous_whatever_the_role_prefers(cluster, role, is_pooled):
    cluster.sql(f"CREATE SCHEMA {role} AUTHORIZATION {role}; ALTER ROLE {role} SET synchronous_commit = off")
    cluster.sql(f"ALTER ROLE {role} SET default_transaction_isolation = serializable")
    with Bouncer(cluster, role) if is_pooled else contextlib.nullcontext(cluster) as server:
        assert server.sql("SHOW synchronous_commit", user=role) == [("off",)]
        with contextlib.closing(open_store(server.url(role, user=role))) as db:
            # A deferred trigger sees the setting that the commit itself goes by.
            server.sql(
                "CREATE TABLE seen (setting text); CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
                f"INSERT INTO {role}.seen VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$; "
                "CREATE CONSTRAINT TRIGGER a AFTER INSERT ON events INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION "
                "note(); CREATE CONSTRAINT TRIGGER b AFTER INSERT ON workers INITIALLY DEFERRED FOR EACH ROW "
                "EXECUTE FUNCTION note()",
                user=role,
            )
            for number in range(6):  # often enough that the server settles on its plans
                first = chained(A._replace(name=str(number)), b"x")
                db.append([first])
                db.append([chained(first.key, b"alone", after=end_of(first))])
                db.write(lambda writer, number=number: writer.save_worker(str(number), b""))
        assert server.sql("SELECT setting FROM seen", user=role) == [("on",)] * 18


def test_leases_go_by_the_servers_clock_in_any_time_zone(store, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 3600)
    with contextlib.closing(open_store(store + "&options=-cTimeZone%3DPacific/Chatham")) as db:
        before = real()
        add_run(db, A, lease=10, owner="me", fence=1)
        assert before + 9.999 <= head(db, A).lease_until <= real() + 10.001


# Locks and connections


@contextlib.contextmanager
def holding(db, work):
    """Keep a write open in another thread, after it has done its work."""
    held, release = threading.Event(), threading.Event()

    def hold():
        while not (held.is_set() or release.is_set()):
            try:
                db.write(lambda writer: (work(writer), held.set(), release.wait()))
            except StoreError as error:
                if held.is_set() or not error.transient:  # otherwise a short limit on silence ran out too soon
                    raise

    with ThreadPoolExecutor() as pool:
        write = pool.submit(hold)
        try:
            assert held.wait(60)
            yield write
        finally:
            release.set()


def test_a_claim_passes_over_a_run_that_is_locked(db):
    add_run(db, A, due=1.0)
    add_run(db, B, due=2.0)
    with holding(db, lambda writer: writer.lock(A)):
        assert db.write(lambda writer: writer.reserve(["flow"], [], 5, 60)) == [B]


def test_a_bare_append_waits_for_whoever_locked_the_missing_stream(db, cluster):
    with ThreadPoolExecutor() as pool:
        with holding(db, lambda writer: writer.lock(A)):
            append = pool.submit(patiently, lambda: db.append([chained(A, b"second")]))
            eventually(lambda: cluster.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert append.result() == [True]


def test_a_lone_append_gives_up_on_a_lock_in_the_end(db, raw):
    raw.sql(
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "RAISE 'waits for %', current_setting('lock_timeout'); END $$"
    )
    add_run(db, A)
    raw.sql("CREATE TRIGGER a BEFORE UPDATE ON streams EXECUTE FUNCTION note()")
    with pytest.raises(StoreError, match="waits for 5s"):
        db.append([chained(A, b"x", after=head(db, A).link)])


def test_a_writer_that_falls_silent_loses_its_locks_and_its_write(store, monkeypatch):
    monkeypatch.setattr(postgres, "SILENCE_SECONDS", 0.2)
    with contextlib.closing(open_store(store)) as db:
        first = chained(A, b"one")
        db.append([first])
        with holding(db, lambda writer: writer.append([chained(A, b"frozen", after=end_of(first))])) as frozen:
            assert db.append([chained(A, b"two", after=end_of(first))]) == [True]
        assert frozen.exception().transient
        assert bodies(db, A) == [b"one", b"two"]
        slow = chained(B, b"merely slow")
        patiently(lambda: db.write(lambda writer: (writer.lock(B), time.sleep(0.5), writer.append([slow]))))
        assert bodies(db, B) == [b"merely slow"]


def test_a_deadlock_is_transient_and_those_who_met_one_take_turns(store, cluster):
    victims = [open_store(store + "&options=-cdeadlock_timeout%3D10") for _ in range(2)]
    rival = open_store(store + "&options=-cdeadlock_timeout%3D60000")

    def lock_both(first, between, second):
        return lambda writer: (writer.lock(first), between(), writer.lock(second))

    def let_the_rival_wait():
        pool.submit(patiently, lambda: rival.write(lock_both(B, int, A)))
        eventually(lambda: cluster.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))

    def cross(db, first, second):
        for _ in range(5):
            db.write(lock_both(first, lambda: time.sleep(0.02), second))

    for victim in victims:
        with pytest.raises(StoreError, match="deadlock") as caught, ThreadPoolExecutor() as pool:
            victim.write(lock_both(A, let_the_rival_wait, B))
        assert caught.value.transient
    with ThreadPoolExecutor() as pool:
        list(pool.map(cross, victims, (A, B), (B, A)))
    for db in (*victims, rival):
        db.close()


@pytest.fixture
def trips(monkeypatch):
    """The statements of each round trip."""
    sent, exchange = [], postgres_wire.Wire._exchange

    def noting(wire, bundle, may_prepare):
        sent.append(bundle)
        return exchange(wire, bundle, may_prepare)

    monkeypatch.setattr(postgres_wire.Wire, "_exchange", noting)
    return sent


def test_a_step_takes_one_round_trip_and_a_read_or_a_batch_of_new_runs_two(db, trips):
    def start(keys):
        def work(writer):
            writer.expect(keys)
            for key in keys:
                assert writer.lock(key) is None
                writer.append([chained(key, b"start")])
                writer.summarize(key, Summary("flow", "running", "", False, None, "me", 1, 1.0, 1.0), 10)

        trips.clear()
        db.write(work)
        return [len(bundle) for bundle in trips]

    assert start([A]) == start([A._replace(name=str(number)) for number in range(15)]) == [4, 2]
    trips.clear()
    link = head(db, A).link
    assert len(trips) == 2
    assert db.append([chained(A, b"step", after=link)]) == [True] and len(trips) == 3
    assert len(db.read(lambda reader: reader.due(["flow"], ["me"], 100))) == 16


def test_what_is_too_long_for_one_packet_is_never_pipelined(db, trips):
    """The server does not time out a client that freezes between the statements of a pipeline."""
    keys = [A._replace(name=str(number)) for number in range(200)]
    db.write(lambda writer: (writer.lock(A), writer.append([chained(A, bytes(20_000))])))
    assert db.append([chained(A, bytes(20_000), after=head(db, A).link)]) == [True]
    db.write(lambda writer: writer.renew("me", [(key, 1) for key in keys], 10))
    pipelines = [bundle for bundle in trips if len(bundle) > 1]
    assert max(map(len, pipelines)) > 10
    assert max(sum(each.size for each in bundle) for bundle in pipelines) < 8192


def test_a_held_append_whose_stream_has_changed_stores_nothing(db):
    first = chained(A, b"one")
    db.append([first])

    def work(writer):
        writer.save_worker("me", b"")
        writer.lock(A)
        writer.rows("SELECT append_events(current_setting('search_path'), false, " + Batch.MARKS + ")", behind)
        writer.append([chained(A, b"two", after=end_of(first))])

    behind = Batch([chained(A, b"behind its back", after=end_of(first))]).parameters
    with pytest.raises(StoreError, match="changed while it was locked") as caught:
        db.write(work)
    assert caught.value.transient
    assert (bodies(db, A), db.read(lambda reader: reader.workers())) == ([b"one"], [])


def test_prepared_statements_are_bounded_and_survive_errors(db):
    def ask(sql, *parameters):
        return db.read(lambda reader: reader.rows(sql, parameters))

    for _ in range(2):
        with pytest.raises(StoreError, match="division by zero"):
            ask("SELECT 6 / ?", 0)
        with pytest.raises(StoreError, match="0x00"):
            ask("SELECT ?::text", "cut\0here")
        assert ask("SELECT 6 / ?", 2) == [(3,)]
    assert [ask(f"SELECT {number}") for number in range(250)] == [[(number,)] for number in range(250)]
    assert 0 < ask("SELECT count(*) FROM pg_prepared_statements")[0][0] < 100


def test_plans_made_while_the_store_was_tiny_use_its_indexes(db, raw):
    add_run(db, A)
    raw.sql("ANALYZE")

    def scans(writer):
        [(count,)] = writer.rows("SELECT sum(seq_scan)::int FROM pg_stat_xact_user_tables")
        return count

    def work(writer):
        before = scans(writer)
        writer.append([chained(A, b"more", after=writer.lock(A).link)])
        writer.summarize(A, Summary("flow", "queued", "", False, 0.0, None, 1, 1.0, 1.0))
        assert writer.heads(writer.reserve(["flow"], writer.owners(), 5, 0)) and writer.events(A, 0, 5)
        return scans(writer) - before

    assert [db.write(work) for _ in range(8)] == [0] * 8


def test_renewing_many_leases_reads_no_list_of_owned_runs_and_locks_nothing_again(db, raw, trips):
    keys = [A._replace(name=f"run-{number}") for number in range(300)]
    summary = Summary("flow", "running", "", False, None, "me", 1, 1.0, 1.0)
    db.append([chained(key, b"start") for key in keys])
    raw.sql("ANALYZE")  # no run has an owner, so the index of owners looks free to read
    db.write(lambda writer: (writer.expect(keys), [writer.summarize(key, summary, 10) for key in keys]))

    def work(writer):
        writer.expect(keys)
        writer.renew("me", [(key, 1) for key in keys], 1000)
        trips.clear()
        assert all(writer.lock(key).lease_until > writer.now() + 900 for key in keys) and not trips
        return writer.rows("SELECT pg_stat_get_xact_tuples_returned('streams_by_owner'::regclass)")

    assert db.write(work) == [(0,)]


def sessions(cluster, name):
    return cluster.sql("SELECT pid FROM pg_stat_activity WHERE application_name = %s ORDER BY pid", [name])


def test_many_threads_share_a_few_connections_and_closing_ends_them(cluster, store):
    name = cluster.new_name()
    db = open_store(f"{store}&application_name={name}")

    def backend(reader):
        time.sleep(0.005)
        return reader.rows("SELECT pg_backend_pid()")[0]

    with ThreadPoolExecutor(40) as pool:
        used = set(pool.map(lambda _: patiently(lambda: db.read(backend)), range(120)))
    assert 1 < len(used) <= postgres_pool.READERS
    db.close()
    eventually(lambda: not sessions(cluster, name))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_uses_nor_ends_the_parents_session(db):
    def backend():
        return db.read(lambda reader: reader.rows("SELECT pg_backend_pid()"))

    parents = backend()
    if (pid := os.fork()) == 0:
        try:
            has_its_own = backend() != parents
            db.close()
            os._exit(0 if has_its_own else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert backend() == parents
