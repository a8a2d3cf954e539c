"""A write to your own database that happens exactly once.

The function runs in one transaction with a row that holds its key and its result. That makes the database a provider
that honours keys for ever, so an attempt of unknown outcome can always be sent again, or looked up.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import surefoot
from surefoot.api.for_integrations import DeclaredEffect
from surefoot.integrations import _where
from surefoot.integrations._extras import require

require("sqlalchemy")

import sqlalchemy as sa  # noqa: E402
from sqlalchemy.orm import Session  # noqa: E402

__all__ = ["receipts_table", "transaction"]

_FOR_EVER = 1000 * 365 * 86400.0
# The session shares our transaction, and its own `commit` only flushes.
_SESSION: dict[str, Any] = {"join_transaction_mode": "rollback_only", "expire_on_commit": False}


def receipts_table(metadata: sa.MetaData) -> sa.Table:
    """The table, for your own migrations. Without it, the first transaction creates one."""
    return sa.Table(
        "surefoot_receipts",
        metadata,
        sa.Column("key", sa.String(64), primary_key=True),
        sa.Column("result", sa.Text),
        sa.Column("created", sa.DateTime(timezone=True), nullable=False),
    )


_TABLE = receipts_table(sa.MetaData())


class _InDoubt(Exception):
    """A commit was sent, and the table cannot say what became of it."""


def transaction(app: surefoot.App, engine: Any, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a function whose first argument is a session, and gives an effect that takes the others.

    An `async def` needs an `AsyncEngine`. The options are an effect's.
    """
    if fixed := options.keys() & {"dedupe_window", "heal", "not_applied", "declined"}:
        raise surefoot.Invalid(f"A transaction settles its own outcome, so it takes no {min(fixed)}=.")

    def decorate(fn: Callable[..., Any]) -> Any:
        is_async, signature = inspect.iscoroutinefunction(fn), inspect.signature(fn)
        if not isinstance(getattr(engine, "sync_engine", None) if is_async else engine, sa.Engine):
            wanted = "an AsyncEngine" if is_async else "an Engine"
            raise surefoot.Invalid(f"{fn.__qualname__} needs {wanted} of SQLAlchemy's, but was given {engine!r}.")
        if not signature.parameters:
            raise surefoot.Invalid(f"{fn.__qualname__} must take a session as its first argument.")
        forms = _async_forms if is_async else _blocking_forms
        receipts = _Receipts(app, options.get("name") or fn.__qualname__)
        body, lookup = forms(fn, engine, receipts)
        body = functools.wraps(fn)(body)
        vars(body)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
        effect = app.effect(dedupe_window=_FOR_EVER, heal=True, not_applied=options.get("raises", ()), **options)(body)
        effect.lookup(settle=0)(lookup)
        return effect

    return decorate


def _blocking_forms(fn: Callable[..., Any], engine: sa.Engine, receipts: "_Receipts") -> tuple[Any, Any]:
    def body(*args: Any, **kwargs: Any) -> Any:
        with receipts.before_the_commit():
            connection = engine.connect()
        with connection:
            with receipts.before_the_commit():
                if (stored := receipts.claim(connection)) is not None:
                    return receipts.decode(stored)
                with receipts.refusing_commits(connection), Session(connection, **_SESSION) as session:
                    result = fn(session, *args, **kwargs)
                    session.flush()
                    stored = receipts.encode(result)
                    session.commit()
                receipts.record(connection, stored)
            receipts.commit(connection)
        return receipts.decode(stored)

    def lookup(*args: Any, **kwargs: Any) -> Any:
        with engine.connect() as connection:
            return receipts.look_up(connection)

    return body, lookup


def _async_forms(fn: Callable[..., Any], engine: Any, receipts: "_Receipts") -> tuple[Any, Any]:
    from sqlalchemy.ext.asyncio import AsyncSession  # it needs greenlet, which a blocking program may lack

    async def body(*args: Any, **kwargs: Any) -> Any:
        with receipts.before_the_commit():
            connection = await engine.connect()
        async with contextlib.aclosing(connection):
            with receipts.before_the_commit():
                if (stored := await connection.run_sync(receipts.claim)) is not None:
                    return receipts.decode(stored)
                with receipts.refusing_commits(connection.sync_connection):
                    async with AsyncSession(connection, **_SESSION) as session:
                        result = await fn(session, *args, **kwargs)
                        await session.flush()
                        stored = receipts.encode(result)
                        await session.commit()
                await connection.run_sync(receipts.record, stored)
            await connection.run_sync(receipts.commit)
        return receipts.decode(stored)

    async def lookup(*args: Any, **kwargs: Any) -> Any:
        async with engine.connect() as connection:
            return await connection.run_sync(receipts.look_up)

    return body, lookup


class _Receipts:
    """The row of the call in progress. Its result is stored as the app would store it, codecs included."""

    def __init__(self, app: surefoot.App, name: str) -> None:
        self._effect = DeclaredEffect(app, name)
        self._name = name
        self._has_table = False
        self._ended_it = (
            f"{name} ended its own transaction. Return to commit, and raise or use begin_nested() to roll back."
        )

    def encode(self, result: object) -> str:
        return self._effect.encode_result(result).decode()

    def decode(self, stored: str) -> Any:
        return self._effect.decode_result(stored.encode())

    @contextlib.contextmanager
    def before_the_commit(self) -> Iterator[None]:
        """An error here proves that this attempt wrote nothing."""
        try:
            yield
        except _InDoubt:
            raise
        except self._effect.not_applied:
            raise
        except Exception as error:
            raise surefoot.NotApplied(f"The transaction was rolled back: {type(error).__name__}: {error}") from error

    @contextlib.contextmanager
    def refusing_commits(self, connection: sa.Connection) -> Iterator[None]:
        """The function could commit through the connection, or through its session once that has rolled back."""

        def refuse(_: sa.Connection) -> None:
            connection.connection.rollback()  # SQLAlchemy takes a transaction whose commit raised for ended
            raise surefoot.Invalid(self._ended_it)

        sa.event.listen(connection, "commit", refuse)
        try:
            yield
        finally:
            sa.event.remove(connection, "commit", refuse)

    def claim(self, connection: sa.Connection) -> str | None:
        """Insert the row, which waits for any earlier attempt still in progress. If one committed, give its result."""
        _where.transactions.add(current := surefoot.current())
        key = current.key
        if not self._has_table:
            if connection.dialect.detect_autocommit_setting(connection.connection.dbapi_connection):  # type: ignore[arg-type]
                raise surefoot.Invalid("The engine is in autocommit mode, where nothing is atomic. Use another.")
            with contextlib.suppress(sa.exc.IntegrityError, sa.exc.ProgrammingError, sa.exc.OperationalError):
                _TABLE.create(connection, checkfirst=True)  # if this fails but for a race, the insert says why
                connection.commit()
                self._has_table = True
            connection.rollback()
        try:
            connection.execute(_TABLE.insert().values(key=key, created=datetime.now(UTC)))
        except sa.exc.IntegrityError:
            connection.rollback()
            stored: str | None = connection.execute(sa.select(_TABLE.c.result).where(_TABLE.c.key == key)).scalar_one()
            if stored is None:
                raise _InDoubt(
                    f"{self._name} ran SQL that commits, so a part of it may be written. "
                    f"It can run again only once the row {key!r} of {_TABLE.name} is deleted."
                ) from None
            return stored
        return None

    def record(self, connection: sa.Connection, stored: str) -> None:
        update = _TABLE.update().where(_TABLE.c.key == surefoot.current().key).values(result=stored)
        if connection.execute(update).rowcount != 1:
            raise surefoot.Invalid(self._ended_it)

    def commit(self, connection: sa.Connection) -> None:
        try:
            connection.commit()
        except sa.exc.DBAPIError as error:  # a deferred constraint, or a lost reply: the table can tell which
            try:
                connection.rollback()
                connection.connection.rollback()  # SQLite's is still open, which SQLAlchemy does not know
                is_committed = self.claim(connection) is not None
            except Exception:
                raise _InDoubt(str(error)) from error
            if not is_committed:
                with self.before_the_commit():
                    raise

    def look_up(self, connection: sa.Connection) -> Any:
        if (stored := self.claim(connection)) is None:
            raise surefoot.NotApplied
        result = self.decode(stored)
        return self._effect.found_none if result is None else result
