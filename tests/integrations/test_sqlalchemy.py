"""`transaction` on real databases. Rows are counted through another connection than the one that wrote them."""

import asyncio
import json
from dataclasses import dataclass

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from surefoot import Invalid, NotApplied, OutcomeUnknown
from surefoot.integrations.sqlalchemy import receipts_table, transaction
from tests.support.programs import eventually

INSERT = sa.text("INSERT INTO orders VALUES (:name)")


@dataclass
class Booked:
    name: str


class SoldOut(Exception):
    pass


@pytest.fixture(params=["sqlite", "postgres"])
def engine(request, tmp_path):
    """The user's own database, whichever store Surefoot has."""
    if request.param == "sqlite":
        engine = sa.create_engine(f"sqlite:///{tmp_path}/shop.db")
    else:
        cluster = request.getfixturevalue("cluster")
        url = sa.make_url(cluster.url(schema := cluster.new_name())).set(drivername="postgresql+psycopg")
        engine = sa.create_engine(url.set(query={"options": f"-csearch_path={schema}"}))
        with engine.begin() as connection:
            connection.execute(sa.text(f"CREATE SCHEMA IF NOT EXISTS {schema}"))
    with engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE orders (name text)"))
    yield engine
    engine.dispose()


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def orders(engine):
    with engine.connect() as connection:
        return sorted(connection.scalars(sa.text("SELECT name FROM orders")))


def async_url(engine):
    return engine.url.set(drivername="sqlite+aiosqlite") if engine.name == "sqlite" else engine.url


KILLED_EVERYWHERE = """
    import sqlalchemy as sa, sqlalchemy.ext.asyncio, sqlalchemy.dialects.postgresql, psycopg
    import aiosqlite, gc, sqlalchemy.dialects.sqlite, sqlalchemy.orm
    from surefoot.engine import system
    from surefoot.integrations.sqlalchemy import transaction

    def book(name, kill_at):
        left = [kill_at]

        def point(*_):
            left[0] -= 1
            left[0] or die()

        system.current.point = point
        is_async = sys.argv[2] == "async"
        engine = (sa.ext.asyncio.create_async_engine if is_async else sa.create_engine)(sys.argv[1])
        for moment in ("after_cursor_execute", "commit", "reset"):  # "reset" follows the user's commit
            sa.event.listen(engine.sync_engine if is_async else engine, moment, point)
        app, insert = surefoot.App(), sa.text("INSERT INTO orders VALUES (:name)")

        def in_def(session, name: str) -> str:
            session.execute(insert, {"name": name})
            return name.upper()

        async def in_async(session, name: str) -> str:
            await session.execute(insert, {"name": name})
            return name.upper()

        got = transaction(app, engine)(in_async if is_async else in_def).once(name, name)
        os._exit((asyncio.run(got) if is_async else got) != name.upper())

    def status(name, kill_at):
        return os.waitstatus_to_exitcode(os.waitpid(os.fork() or book(name, kill_at), 0)[1])

    gc.freeze()
    status("first", -1)
    kills = 0
    while status(f"at{kills}", kills + 1) == -9:
        assert status(f"at{kills}", -1) == 0, "it did not finish by itself"
        kills += 1
    print(kills)
"""


@pytest.mark.parametrize("style", ["def", "async"])
def test_killed_at_every_point_it_writes_one_row_and_never_parks(programs, engine, style):
    url = (async_url(engine) if style == "async" else engine.url).render_as_string(hide_password=False)
    ran = programs.run(programs.write(KILLED_EVERYWHERE), url, style)
    assert ran.returncode == 0, ran.stderr
    kills = json.loads(ran.stdout)
    assert kills >= 10 and orders(engine) == sorted(["first", *(f"at{each}" for each in range(kills + 1))])


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_commit_whose_reply_is_lost_is_settled_by_the_table(app, engine, monkeypatch, is_committed):
    @transaction(app, engine, retries=1, backoff=0)
    def book(session, name: str) -> Booked:
        session.execute(INSERT, {"name": name})
        return Booked(name)

    def lose_the_reply(connection):
        monkeypatch.undo()
        connection.commit() if is_committed else connection.rollback()
        raise engine.dialect.loaded_dbapi.OperationalError("the connection broke")

    book.once("first", "a")
    monkeypatch.setattr(engine.dialect, "do_commit", lose_the_reply)
    assert (book.once("second", "b"), orders(engine)) == (Booked("b"), ["a", "b"])


@pytest.mark.parametrize(
    ("then", "raised", "message"),
    [
        (lambda session: session.commit() or 1 / 0, NotApplied, "rolled back: ZeroDivisionError"),
        (lambda session: session.rollback(), NotApplied, "ended its own transaction"),
        (lambda session: (session.rollback(), session.execute(INSERT, {"name": "b"}).close()), NotApplied, "ended its"),
        (lambda session: session.connection().commit(), NotApplied, "ended its own transaction"),
        (lambda session: object(), NotApplied, "object is not data"),
        (lambda session: (_ for _ in ()).throw(SoldOut("none left")), SoldOut, "none left"),
    ],
    ids=[
        "an error after its own commit",
        "its own rollback",
        "a write after its own rollback",
        "a commit of its connection",
        "an unstorable result",
        "a listed error",
    ],
)
def test_a_failure_leaves_nothing_behind_and_needs_no_person(app, engine, then, raised, message):
    @transaction(app, engine, raises=SoldOut)
    def book(session):
        session.execute(INSERT, {"name": "a"})
        return then(session)

    with pytest.raises(raised, match=message):
        app.workflow(name="flow")(lambda: book()).run("id")
    assert (orders(engine), app.get("id").status()) == ([], "failed")


def test_an_async_function_cannot_commit_a_part_of_its_work(app, engine):
    @transaction(app, create_async_engine(async_url(engine), poolclass=sa.NullPool), retries=1, backoff=0)
    async def book(session) -> None:
        await session.execute(INSERT, {"name": "b"})
        await session.rollback()
        await session.execute(INSERT, {"name": "a"})

    with pytest.raises(NotApplied, match="ended its own transaction"):
        asyncio.run(book.once("id"))
    assert orders(engine) == []


def test_sql_that_commits_a_part_is_not_run_again(app, engine):
    @transaction(app, engine, retries=1, backoff=0)
    def book(session) -> None:
        session.execute(INSERT, {"name": "a"})
        session.execute(sa.text("COMMIT"))
        raise SoldOut

    with pytest.raises(OutcomeUnknown, match="ran SQL that commits"):
        book.once("id")
    assert orders(engine) == ["a"]


def test_a_deferred_constraint_that_fails_the_commit_leaves_nothing(app, engine):
    engine.dispose()
    if engine.name == "sqlite":
        sa.event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))
    with engine.begin() as connection:
        connection.execute(
            sa.text("CREATE TABLE t (a int PRIMARY KEY, b int REFERENCES t DEFERRABLE INITIALLY DEFERRED)")
        )

    @transaction(app, engine)
    def book(session) -> None:
        session.execute(INSERT, {"name": "a"})
        session.execute(sa.text("INSERT INTO t VALUES (1, 2)"))

    with pytest.raises(NotApplied, match="IntegrityError"):
        book.once("id")
    assert orders(engine) == []


def test_a_cancelled_run_learns_from_the_table_of_a_commit_that_returned_none(app, engine):
    @transaction(app, engine, backoff=0)
    def book(session) -> Booked | None:
        session.execute(INSERT, {"name": "a"})
        sa.event.listen(engine, "checkin", cancel_and_lose_the_reply, once=True)

    def cancel_and_lose_the_reply(*_):
        app.get("id").cancel()
        raise TimeoutError

    with app.worker():
        run = app.workflow(name="flow")(lambda: book()).start("id")
        eventually(lambda: run.status() == "cancelled")
    [call] = run.describe()["calls"]
    assert ([each["outcome"] for each in call["settlements"]], orders(engine)) == (["applied"], ["a"])


def test_a_transaction_can_be_the_undo_of_another(app, engine):
    @transaction(app, engine)
    def book(session, name: str) -> Booked:
        session.execute(INSERT, {"name": name})
        return Booked(name.upper())

    @book.undo
    @transaction(app, engine)
    def unbook(session, booked: Booked, name: str) -> None:
        session.execute(INSERT, {"name": f"not {booked.name}"})

    with pytest.raises(ZeroDivisionError):
        app.workflow(name="flow", undo=True)(lambda: (book("a"), 1 / 0)).run("id")
    assert orders(engine) == ["a", "not A"]
    with pytest.raises(Invalid, match="is an effect already, so give retries= to its own decorator"):
        app.effect(name="other")(lambda name: None).undo(retries=1)(unbook)


def test_the_users_own_migration_can_make_the_table(app, engine):
    receipts = receipts_table(metadata := sa.MetaData())
    metadata.create_all(engine)
    assert transaction(app, engine, name="book")(lambda session: 7).once("id") == 7
    with engine.connect() as connection:
        assert connection.scalars(sa.select(receipts.c.result)).all() == ["7"]


def test_what_could_not_be_exactly_once_is_refused(app, engine):
    async def book(session):
        pass

    with pytest.raises(Invalid, match="needs an AsyncEngine"):
        transaction(app, engine)(book)
    with pytest.raises(Invalid, match="needs an Engine"):
        transaction(app, create_async_engine(async_url(engine)))(lambda session: None)
    with pytest.raises(NotApplied, match="autocommit"):
        transaction(app, engine.execution_options(isolation_level="AUTOCOMMIT"))(lambda session: None).once("id")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_guarded_http_write_is_refused_unsent(app, engine, provider, is_async):
    import httpx2

    from surefoot.integrations.http import guard

    def pay(session) -> None:
        with guard(httpx2.Client(base_url=provider.url, trust_env=False)) as bank:
            bank.get("/wires")
            bank.post("/wires")

    async def awaited(session) -> None:
        pay(session)

    async def scene():
        database = create_async_engine(async_url(engine))
        try:
            await transaction(app, database)(awaited).once("wire")
        finally:
            await database.dispose()

    with pytest.raises(NotApplied, match=r"POST .* was not sent: a rollback cannot take it back"):
        asyncio.run(scene()) if is_async else transaction(app, engine)(pay).once("wire")
    assert not provider.calls
