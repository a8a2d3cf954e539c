"""A real synchronous standby, cut off while commits wait for it, and then promoted."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import surefoot
from surefoot import StoreError
from surefoot.store import open_store, postgres_wire
from surefoot.store.postgres import PostgresStore
from tests.store.test_contract import A, bodies, chained, end_of
from tests.support.postgres import Bouncer, Cluster, Standby
from tests.support.programs import eventually
from tests.support.raw import Raw

WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture(scope="module")
def primary():
    with Cluster(client_min_messages="error") as primary:  # a setting that would hide the server's only warning
        yield primary


@pytest.fixture(scope="module")
def standby(primary):
    with Standby(primary) as standby:
        primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.sql("SELECT pg_reload_conf()")
        eventually(lambda: primary.sql("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        yield standby


@pytest.fixture
def schema(primary, standby):
    schema = primary.new_name()
    open_store(primary.url(schema)).close()
    return schema


@contextlib.contextmanager
def down(standby):
    standby.stop()
    try:
        yield
    finally:
        standby.start()


def ending_each_wait(primary, how, work):
    """Do the work while someone cancels or terminates every commit that waits. Gives the error that it raised."""
    with ThreadPoolExecutor() as pool:
        done = pool.submit(work)
        eventually(lambda: (primary.sql(f"SELECT pg_{how}_backend(pid) {WAITING}"), done.done())[1])
    return done.exception()


def refunds(address, sent):
    app = surefoot.App(address)
    return app, app.effect(name="refund")(lambda order: sent.append(order))


def test_a_standby_is_read_and_says_why_it_takes_no_write(primary, standby, schema):
    with contextlib.closing(open_store(primary.url(schema))) as db:
        db.append([first := chained(A, b"one")])
    position = primary.sql("SELECT pg_current_wal_flush_lsn()::text")[0][0]
    replayed = "SELECT replay_lsn >= %s::pg_lsn FROM pg_stat_replication"
    eventually(lambda: primary.sql(replayed, [position]) == [(True,)])
    serializable = "&options=-cdefault_transaction_isolation%3Dserializable"
    with contextlib.closing(open_store(standby.url(schema) + serializable)) as db:
        assert bodies(db, A) == [b"one"]
        for write in (lambda: db.append([chained(A, b"two", after=end_of(first))]), lambda: db.write(locking)):
            with pytest.raises(StoreError, match=r"is read-only\. Give the address of the primary"):
                write()


def locking(writer):
    return writer.lock(A)


def test_no_kind_of_commit_is_acknowledged_when_its_wait_is_cancelled(primary, standby, schema):
    with Bouncer(primary) as bouncer, contextlib.ExitStack() as stack:
        stores = [stack.enter_context(contextlib.closing(open_store(each.url(schema)))) for each in (primary, bouncer)]
        stack.enter_context(down(standby))
        for number, db in enumerate(stores):
            first = chained(A._replace(name=str(number)), b"one")
            writes = [
                lambda db=db, first=first: db.append([first]),
                lambda db=db, first=first: db.append([chained(first.key, b"alone", after=end_of(first))]),
                lambda db=db: db.write(lambda writer: writer.save_worker("me", b"")),
                lambda db=db, first=first: db.write(lambda writer: writer.lock(first.key)),  # as a retry looks
                lambda: open_store(primary.url(primary.new_name())),
            ]
            for write in writes:
                error = ending_each_wait(primary, "cancel", write)
                assert "no synchronous standby has confirmed" in str(error) and error.transient


def test_with_the_standby_down_a_call_fails_in_the_end_and_works_once_it_is_back(
    primary, standby, schema, monkeypatch, caplog
):
    sent = []
    app, refund = refunds(primary.url(schema), sent)
    flow = app.workflow(name="flow")(lambda: refund("7"))
    with contextlib.closing(app):
        with down(standby), monkeypatch.context() as patch:
            patch.setattr(postgres_wire, "COMMIT_SECONDS", 0.2)
            patch.setattr(PostgresStore, "patience", 0.5)
            for _ in range(2):  # the second time, the run is there to be read on the primary
                with pytest.raises(StoreError, match="synchronous standby") as caught:
                    flow.start("run")
            assert caught.value.transient and "synchronous standby" in caplog.text
            eventually(lambda: not primary.sql(f"SELECT 1 {WAITING}"))  # no session is left behind
        with app.worker():
            app.get("run").result(timeout=60)
    assert sent == ["7"]


def test_an_effect_whose_intent_no_standby_has_is_sent_once_across_a_failover(primary, standby, schema, monkeypatch):
    """Comes last, since it promotes the standby."""
    sent = []
    app, refund = refunds(primary.url(schema), sent)
    with contextlib.closing(app), down(standby), monkeypatch.context() as patch:
        patch.setattr(PostgresStore, "patience", 0.3)
        for how in ("cancel", "terminate"):
            error = ending_each_wait(primary, how, lambda how=how: refund.once(how, how))
            assert isinstance(error, StoreError) and sent == []
        assert len(Raw(primary.url(schema)).sql("SELECT 1 FROM streams")) == 2
        primary.stop()
    standby.promote()
    app, refund = refunds(standby.url(schema), sent)
    with contextlib.closing(app):
        assert app.runs() == []
        for how in ("cancel", "terminate"):
            refund.once(how, how)
    assert sent == ["cancel", "terminate"]
