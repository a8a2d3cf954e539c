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
from surefoot.store.postgres_faults import DEADLOCK
from surefoot.store.postgres_pool import Pool
from surefoot.store.postgres_schema import LOCK_TIMEOUT, SYNCED, turn
from surefoot.store.postgres_session import Batch, Session
from surefoot.store.postgres_wire import (
    BEGIN_READING,
    BEGIN_WRITING,
    Statement,
    Unanswered,
    Wire,
    fits_one_trip,
    statement,
)

T = TypeVar("T")

# The server ends a write whose client falls silent for this long, so that a frozen process cannot keep its locks.
SILENCE_SECONDS = 2.0
_LONGEST_SILENCE = 120.0
# Jobs lock streams in any order, and each deadlock costs a second. Processes that have met one write in turns.
_TURN_TAKING_SECONDS = 60.0

# A prepared statement keeps its plan while the tables grow, so none may be planned as a scan of a small table.
_PLANS = "set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)"
_READ_SETTINGS = f"SELECT set_config('search_path', $1, true), {_PLANS}"
_WRITE_SETTINGS = (
    f"{_READ_SETTINGS}, {LOCK_TIMEOUT}, set_config('idle_in_transaction_session_timeout', $2, true), {SYNCED}"
)

# A lone run's step, at half the server's time for `append_events`. One round trip's statements share a transaction.
_LONE_SETTINGS = statement(f"SELECT {_PLANS}, {LOCK_TIMEOUT}")
_LONE_APPEND = (
    'WITH moved AS (UPDATE "{0}".streams SET revision = $6, hash = $8 WHERE tenant = $1 AND space = $2 AND name = $3 '
    "AND revision = $4 AND hash = $5 AND deleted = 0 RETURNING serial) "
    'INSERT INTO "{0}".events (stream, revision, body, hash) SELECT serial, $6, $7, $8 FROM moved RETURNING ' + SYNCED
)


class PostgresStore:
    patience = 60.0

    def __init__(self, url: str, *, create: bool = True, clock: Callable[[], float] | None = None) -> None:
        address = postgres_address.parse(url)
        self.label = address.label
        self._clock = clock
        self._silence = SILENCE_SECONDS
        self._takes_turns_until = 0.0
        self._take_turn = statement(f"SELECT {turn(address, 'write')}")
        self._path = f'"{address.schema}", pg_temp'
        self._append = f"SELECT \"{address.schema}\".append_events('{self._path}', false, {Batch.MARKS}), {SYNCED}"
        self._lone_append = _LONE_APPEND.format(address.schema)
        self._exclude_migration = statement(f'LOCK "{address.schema}".streams IN ACCESS SHARE MODE')
        self._pool = Pool(address, create=create)
        self.id = self._pool.store_id

    def read(self, work: Callable[[Reader], T]) -> T:
        return self._read(work)

    def write(self, work: Callable[[Writer], T]) -> T:
        started = time.monotonic()
        opening = [BEGIN_WRITING, statement(_WRITE_SETTINGS, (self._path, int(self._silence * 1000)))]
        if started < self._takes_turns_until:
            opening.append(self._take_turn)

        def transact(wire: Wire) -> T:
            try:
                result = self._transact(wire, opening, work)
            except psycopg.Error as error:
                if error.sqlstate == DEADLOCK:
                    self._takes_turns_until = time.monotonic() + _TURN_TAKING_SECONDS
                elif (
                    wire.is_closed and not isinstance(error, Unanswered) and time.monotonic() - started > self._silence
                ):
                    self._silence = min(2 * self._silence, _LONGEST_SILENCE)  # so that slow work gets through later
                raise
            self._silence = SILENCE_SECONDS
            return result

        return self._pool.for_writing(transact)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        if len(appends) == 1:
            key, _, after, records, ids = appends[0]
            if after.revision and len(records) == 1 and not ids:
                lone = statement(self._lone_append, (*key, *after, *records[0]))
                if fits_one_trip(_LONE_SETTINGS, lone):
                    return [self._pool.for_writing(lambda wire: wire.commit(_LONE_SETTINGS, lone)[1].ntuples == 1)]
        batch = Batch(appends)
        call = statement(self._append, batch.parameters)
        return batch.outcomes(self._pool.for_writing(lambda wire: wire.rows(*wire.commit(call))))

    def check(self) -> list[str]:
        def orphans(session: Session) -> list[tuple[int]]:
            session.allow_scans()
            return session.rows(
                "SELECT count(*) FROM events WHERE NOT EXISTS (SELECT FROM streams WHERE serial = stream)"
            )

        [(count,)] = self._read(orphans)
        return [f"{count} events belong to no stream: a head was deleted"] if count else []

    def compact(self) -> bool:
        """The server's files are its operator's to vacuum and to expire."""
        return True

    def close(self) -> None:
        self._pool.close()

    def _read(self, work: Callable[[Session], T]) -> T:
        opening = [BEGIN_READING, statement(_READ_SETTINGS, (self._path,))]
        if not self._pool.is_outdated:
            return self._pool.for_reading(lambda wire: self._transact(wire, opening, work))

        def adapted(session: Session) -> T:
            session.adapt_to_format()
            return work(session)

        opening.insert(1, self._exclude_migration)  # before the snapshot is taken, so that the version fits the tables
        return self._pool.for_reading(lambda wire: self._transact(wire, opening, adapted))

    def _transact(self, wire: Wire, opening: list[Statement], work: Callable[[Session], T]) -> T:
        session = Session(wire, opening, self._clock)
        result = work(session)
        if not session.commit():
            raise StoreError(f"The store {self.label} rolled back a transaction that had failed.", transient=True)
        return result
