"""The store in one PostgreSQL schema.

Every setting is local to its transaction, so a pooler in transaction mode changes nothing.
"""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import psycopg

from surefoot.core.errors import StoreError
from surefoot.store import postgres_address
from surefoot.store.contract import Append, Reader, Writer
from surefoot.store.postgres_pool import Pool
from surefoot.store.postgres_schema import SYNCED, Connection, turn
from surefoot.store.postgres_session import Session, send_appends

T = TypeVar("T")

# The server ends a write whose client falls silent for this long, so that a frozen process cannot keep its locks.
SILENCE_SECONDS = 2.0
_LONGEST_SILENCE = 120.0
# Jobs lock streams in any order, and each deadlock costs a second. Processes that have met one write in turns.
_TURN_TAKING_SECONDS = 60.0
_NOW = "extract(epoch FROM clock_timestamp())::float8"


class PostgresStore:
    patience = 60.0

    def __init__(self, url: str, *, create: bool = True, clock: Callable[[], float] | None = None) -> None:
        address = postgres_address.parse(url)
        self.label = address.label
        self._clock = clock
        self._silence = SILENCE_SECONDS
        self._takes_turns_until = 0.0
        self._take_turn = f"SELECT {turn(address, 'write')};"
        path = f'"{address.schema}", pg_temp'
        self._enter = f"SET LOCAL search_path = {path}; SET LOCAL jit = off"
        self._append = f"SELECT \"{address.schema}\".append_events('{path}', $1, $2, $3), {SYNCED}"
        self._pool = Pool(address, create=create)
        self.id = self._pool.store_id

    def read(self, work: Callable[[Reader], T]) -> T:
        return self._read(work)

    def write(self, work: Callable[[Writer], T]) -> T:
        started = time.monotonic()
        begin = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._enter}; SET LOCAL lock_timeout = '5s'; "
            f"SET LOCAL idle_in_transaction_session_timeout = {int(self._silence * 1000)}; "
            f"{self._take_turn if started < self._takes_turns_until else ''} SELECT {_NOW}, {SYNCED}"
        )

        def transact(connection: Connection) -> T:
            try:
                result = self._transact(connection, begin, work)
            except psycopg.errors.DeadlockDetected:
                self._takes_turns_until = time.monotonic() + _TURN_TAKING_SECONDS
                raise
            except psycopg.Error:
                if connection.closed and time.monotonic() - started > self._silence:
                    self._silence = min(2 * self._silence, _LONGEST_SILENCE)  # so that slow work gets through later
                raise
            self._silence = SILENCE_SECONDS
            return result

        return self._pool.lend(transact)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        return self._pool.lend(lambda connection: send_appends(connection.cursor(binary=True), self._append, appends))

    def check(self) -> list[str]:
        orphans = "SELECT count(*) FROM events WHERE NOT EXISTS (SELECT FROM streams WHERE serial = stream)"
        [(count,)] = self._read(lambda session: session.rows(orphans))
        return [f"{count} events belong to no stream: a head was deleted"] if count else []

    def compact(self) -> None:
        """Autovacuum does it."""

    def close(self) -> None:
        self._pool.close()

    def _read(self, work: Callable[[Session], T]) -> T:
        begin = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {self._enter}; SELECT {_NOW}"
        return self._pool.for_reading(lambda connection: self._transact(connection, begin, work))

    def _transact(self, connection: Connection, begin: str, work: Callable[[Session], T]) -> T:
        cursor = connection.execute(begin, prepare=False)
        while cursor.nextset():
            pass
        # The server's clock, read once and carried forward. It can only lag, which never ends a lease early.
        offset = cursor.fetchall()[0][0] - time.monotonic()
        clock = self._clock or (lambda: offset + time.monotonic())
        session = Session(connection.cursor(binary=True), self._append, clock)
        result = work(session)
        session.flush()
        if cursor.execute("COMMIT", prepare=False).statusmessage != "COMMIT":
            raise StoreError(f"The store {self.label} rolled back a transaction that had failed.", transient=True)
        return result
