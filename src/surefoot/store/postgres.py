"""The store in one PostgreSQL schema.

Every setting is local to its transaction, so a pooler in transaction mode changes nothing.
"""

import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec
import psycopg

from surefoot.core.chain import Key, Record
from surefoot.core.errors import StoreError
from surefoot.core.listing import Head
from surefoot.store import postgres_address
from surefoot.store.contract import Append, Query, Reader, Writer
from surefoot.store.postgres_pool import Pool
from surefoot.store.postgres_schema import SYNCED, Connection, turn
from surefoot.store.sql import HEAD_COLUMNS, PAGE_BYTES, SERIAL, SqlSession, head_from

T = TypeVar("T")

# The server ends a write whose client falls silent for this long, so that a frozen process cannot keep its locks.
SILENCE_SECONDS = 2.0
_LONGEST_SILENCE = 120.0
# Jobs lock streams in any order, and each deadlock costs a second. Processes that have met one write in turns.
_TURN_TAKING_SECONDS = 60.0
_MOST_BYTES = 900 * 1024 * 1024  # the protocol's messages end at 1 GiB
_NOW = "extract(epoch FROM clock_timestamp())::float8"
_PAGE = f"""
    SELECT revision, body, hash FROM (
        SELECT *, sum(length(body)) OVER (ORDER BY revision ROWS UNBOUNDED PRECEDING) - length(body) AS earlier
        FROM events WHERE stream = {SERIAL} AND revision > ? ORDER BY revision LIMIT ?
    ) AS page WHERE earlier <= {PAGE_BYTES} ORDER BY revision
"""


class PostgresStore:
    patience = 60.0

    def __init__(self, url: str, *, create: bool = True, clock: Callable[[], float] | None = None) -> None:
        address = postgres_address.parse(url)
        self.label = address.label
        self._clock = clock
        self._silence = SILENCE_SECONDS
        self._takes_turns_until = 0.0
        self._take_turn = f"SELECT {turn(address, 'write')};"
        self._enter = f'SET LOCAL search_path = "{address.schema}", pg_temp; SET LOCAL jit = off'
        self._append = f'SELECT "{address.schema}".append_events($1, $2, $3), {SYNCED}'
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
        return self._pool.lend(lambda connection: _append(connection.cursor(binary=True), self._append, appends))

    def check(self) -> list[str]:
        orphans = "SELECT count(*) FROM events WHERE NOT EXISTS (SELECT FROM streams WHERE serial = stream)"
        [(count,)] = self._read(lambda session: session.rows(orphans))
        return [f"{count} events belong to no stream: a head was deleted"] if count else []

    def close(self) -> None:
        self._pool.close()

    def _read(self, work: Callable[["_Session"], T]) -> T:
        begin = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {self._enter}; SELECT {_NOW}"
        return self._pool.for_reading(lambda connection: self._transact(connection, begin, work))

    def _transact(self, connection: Connection, begin: str, work: Callable[["_Session"], T]) -> T:
        cursor = connection.execute(begin, prepare=False)
        while cursor.nextset():
            pass
        # The server's clock, read once and carried forward. It can only lag, which never ends a lease early.
        offset = cursor.fetchall()[0][0] - time.monotonic()
        clock = self._clock or (lambda: offset + time.monotonic())
        result = work(_Session(connection.cursor(binary=True), self._append, clock))
        if cursor.execute("COMMIT", prepare=False).statusmessage != "COMMIT":
            raise StoreError(f"The store {self.label} rolled back a transaction that had failed.", transient=True)
        return result


class _NewHead(msgspec.Struct, gc=False):
    tenant: str
    space: str
    name: str
    kind: str
    after: int
    after_hash: bytes
    revision: int
    hash: bytes


class _NewRecord(msgspec.Struct, gc=False):
    owner: int  # which head, counting from 1, as `start` does
    revision: int
    id: str | None
    hash: bytes
    start: int
    size: int


def _append(cursor: psycopg.Cursor[Any], sql: str, appends: Sequence[Append]) -> list[bool]:
    """Heads are locked in the order of their keys, so two batches cannot deadlock."""
    order = sorted(range(len(appends)), key=lambda index: appends[index].key)
    heads, slices, bodies, start = [], [], [], 1
    for owner, index in enumerate(order, 1):
        key, kind, after, records, ids = appends[index]
        heads.append(_NewHead(*key, kind, *after, records[-1][0], records[-1][2]))
        for number, (revision, body, digest) in enumerate(records):
            slices.append(_NewRecord(owner, revision, ids[number] if ids else None, digest, start, len(body)))
            bodies.append(body)
            start += len(body)
    if start > _MOST_BYTES:
        raise StoreError(f"One write of {start:,} bytes is more than PostgreSQL takes. Store smaller values.")
    parameters = (msgspec.json.encode(heads).decode(), msgspec.json.encode(slices).decode(), b"".join(bodies))
    serials = cursor.execute(sql, parameters).fetchall()[0][0]
    return [serial is not None for _, serial in sorted(zip(order, serials, strict=True))]


@functools.lru_cache(512)
def _dialect(sql: str) -> str:
    numbers = itertools.count(1)
    ascii_only = sql.replace("lower(?)", 'lower(? COLLATE "C")')
    return re.sub(r"\?", lambda _: f"${next(numbers)}", ascii_only)


class _Session(SqlSession):
    skip_locked = " FOR UPDATE SKIP LOCKED"

    def __init__(self, cursor: psycopg.Cursor[Any], append: str, clock: Callable[[], float]) -> None:
        self._cursor = cursor
        self._append = append
        self._clock = clock

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        cursor = self._cursor.execute(_dialect(sql), parameters)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def run_many(self, sql: str, parameters: Iterable[Sequence[Any]]) -> None:
        # Not `executemany`: in its pipeline the server never counts as idle, so a frozen client would keep its locks.
        binder, template = psycopg.ClientCursor(self._cursor.connection), sql.replace("%", "%%").replace("?", "%s")
        if script := ";".join(binder.mogrify(template, each) for each in parameters):
            binder.execute(script)

    def now(self) -> float:
        return self._clock()

    def search(self, query: Query) -> list[Head]:
        is_storable = "\0" not in f"{query.tenant}{query.name}{query.prefix}{query.contains}"
        return super().search(query) if is_storable else []

    def lock(self, key: Key) -> Head | None:
        rows = self.rows(f"SELECT {HEAD_COLUMNS} FROM lock_stream(?, ?, ?)", key)
        return head_from(rows[0]) if rows else None

    def append(self, appends: Sequence[Append]) -> list[bool]:
        return _append(self._cursor, self._append, appends)

    def events(self, key: Key, after: int, limit: int) -> list[Record]:
        return self.rows(_PAGE, (*key, min(after, 2**62), limit))

    def event_by_id(self, key: Key, id: str) -> Record | None:
        rows = self.rows(f"SELECT revision, body, hash FROM events WHERE stream = {SERIAL} AND id = ?", (*key, id))
        return rows[0] if rows else None

    def reindex(self, key: Key, ids: Sequence[tuple[int, str | None]]) -> None:
        wanted = "unnest(?::bigint[], ?::text[]) AS wanted (revision, id)"
        changed = f"stream = {SERIAL} AND events.revision = wanted.revision AND events.id IS DISTINCT FROM wanted.id"
        parameters = ([revision for revision, _ in ids], [id for _, id in ids], *key)
        self.rows(f"UPDATE events SET id = wanted.id FROM {wanted} WHERE {changed}", parameters)

    def drop_events(self, serial: int, upto: int | None) -> None:
        self.rows("DELETE FROM events WHERE stream = ? AND revision <= ?", (serial, 2**62 if upto is None else upto))
