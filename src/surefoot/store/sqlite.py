"""The store on one SQLite file, in WAL mode with every commit synced."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import apsw

from surefoot.core.chain import Key, Record
from surefoot.core.listing import Head
from surefoot.store import sqlite_file
from surefoot.store.contract import Append, Query, Reader, Writer
from surefoot.store.sql import IS_KEY, PAGE_BYTES, SERIAL, SqlSession

T = TypeVar("T")

_MOST_BYTES_TO_COPY = 256 * 1024 * 1024  # compacting copies what is left, and holds up every writer meanwhile
_LAST = 2**32 - 1
# The casts let a value that was edited into text fail the hash check, like any other damage.
_RECORD = "revision, CAST(body AS BLOB), CAST(hash AS BLOB)"
_ADVANCE = f"UPDATE streams SET revision = ?, hash = ? WHERE {IS_KEY} AND revision = ? AND hash = ? AND deleted = 0"
_CREATE = "INSERT OR IGNORE INTO streams (revision, hash, tenant, space, name, kind) VALUES (?, ?, ?, ?, ?, ?)"
_INSERT = f"INSERT INTO events (position, id, hash, body) SELECT ({SERIAL} << 32) + ?, ?, ?, ?"
_APPEND_ONE = f"BEGIN IMMEDIATE; {_ADVANCE}; {_INSERT} WHERE changes(); COMMIT"  # a lone step's commit, in one call

_WORTH_BATCHING, _MOST_ROWS = 4, 4000
_ROW = "(?, ?, ?, ?, ?, ?, ?)"
_IS_GIVEN = "tenant = column1 AND space = column2 AND name = column3"
_ADVANCE_ALL = (
    "SAVEPOINT together; WITH given AS MATERIALIZED (SELECT serial AS found, column6, column7 FROM (VALUES {}) "
    f"CROSS JOIN streams INDEXED BY streams_by_name ON {_IS_GIVEN} WHERE revision = column4 AND hash = column5 "
    "AND deleted = 0) UPDATE streams SET revision = column6, hash = column7 FROM given WHERE serial = +found"
)
_INSERT_ALL = (
    "INSERT INTO events (position, id, hash, body) SELECT (serial << 32) + column4, column5, column6, column7 "
    f"FROM (VALUES {{}}) CROSS JOIN streams INDEXED BY streams_by_name ON {_IS_GIVEN}; RELEASE together"
)


class SqliteStore:
    patience = 10.0

    def __init__(
        self, path: str, *, create: bool = True, clock: Callable[[], float] | None = None, vfs: str | None = None
    ) -> None:
        self.label = path
        self._clock = clock or time.time
        self._file = sqlite_file.acquire(os.path.realpath(path), vfs, create=create)
        self._is_open = True
        self.id = self._file.store_id

    def read(self, work: Callable[[Reader], T]) -> T:
        return self._file.transact(lambda connection: work(_Session(connection, self._clock)), write=False)

    def write(self, work: Callable[[Writer], T]) -> T:
        return self._file.transact(lambda connection: work(_Session(connection, self._clock)), write=True)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        if len(appends) != 1 or len(appends[0].records) != 1 or not appends[0].after.revision:
            return self._file.transact(lambda connection: _append(connection, appends), write=True)
        key, _, after, [(revision, body, digest)], ids = appends[0]
        values = (revision, digest, *key, *after, *key, revision, ids[0] if ids else None, digest, body)

        def append_one(connection: apsw.Connection) -> list[bool]:
            connection.execute(_APPEND_ONE, values)
            return [connection.changes() == 1]

        return self._file.transact(append_one, write=True, is_whole=True)

    def check(self) -> list[str]:
        def faults(connection: apsw.Connection) -> list[str]:
            found = [line for (line,) in connection.execute("PRAGMA integrity_check(20)") if line != "ok"]
            orphans = "SELECT count(*) FROM events WHERE stream NOT IN (SELECT serial FROM streams)"
            if count := connection.execute(orphans).get:
                found.append(f"{count} events belong to no stream: a head was deleted")
            return found

        return self._file.transact(faults, write=False)

    def compact(self) -> None:
        def vacuum(connection: apsw.Connection) -> None:
            pages, free, size = map(connection.pragma, ("page_count", "freelist_count", "page_size"))
            if free > pages / 5 and (pages - free) * size < _MOST_BYTES_TO_COPY:
                connection.execute("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

        self._file.transact(vacuum, write=True, is_whole=True)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            sqlite_file.release(self._file)


def _append(connection: apsw.Connection, appends: Sequence[Append]) -> list[bool]:
    cursor = connection.cursor()
    if len(appends) >= _WORTH_BATCHING and _append_together(connection, appends):
        return [True] * len(appends)
    outcomes, rows = [], []
    for key, kind, after, records, ids in appends:
        revision, _, digest = records[-1]
        if after.revision:
            cursor.execute(_ADVANCE, (revision, digest, *key, *after))
        else:
            cursor.execute(_CREATE, (revision, digest, *key, kind))
        is_stored = connection.changes() == 1
        outcomes.append(is_stored)
        if is_stored:
            for index, (revision, body, digest) in enumerate(records):
                rows.append((*key, revision, ids[index] if ids else None, digest, body))
    cursor.executemany(_INSERT, rows)
    return outcomes


def _append_together(connection: apsw.Connection, appends: Sequence[Append]) -> bool:
    """All in two statements, or none if any head has moved.

    Each statement gives up the interpreter's lock, and a busy event loop is slow to hand it back.
    """
    if sum(len(append.records) for append in appends) > _MOST_ROWS or not all(each.after.revision for each in appends):
        return False
    heads: list[Any] = []
    rows: list[Any] = []
    for key, _, after, records, ids in appends:
        heads += (*key, *after, records[-1][0], records[-1][2])
        for index, (revision, body, digest) in enumerate(records):
            rows += (*key, revision, ids[index] if ids else None, digest, body)
    connection.execute(_ADVANCE_ALL.format(", ".join([_ROW] * len(appends))), heads)
    if connection.changes() != len(appends):
        connection.execute("ROLLBACK TO together; RELEASE together")
        return False
    connection.execute(_INSERT_ALL.format(", ".join([_ROW] * (len(rows) // 7))), rows)
    return True


class _Session(SqlSession):
    def __init__(self, connection: apsw.Connection, clock: Callable[[], float]) -> None:
        self._connection = connection
        self._clock = clock

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._connection.execute(sql, parameters).fetchall()

    def run_many(self, sql: str, parameters: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(sql, parameters)

    def now(self) -> float:
        return self._clock()

    def source(self, query: Query) -> str:
        if query.name is None and query.attention:
            return "streams INDEXED BY streams_by_attention"
        return "streams INDEXED BY streams_by_owner" if query.name is None and query.owned else "streams"

    def lock(self, key: Key) -> Head | None:
        return self.heads([key]).get(key)  # a write transaction already excludes every other

    def append(self, appends: Sequence[Append]) -> list[bool]:
        return _append(self._connection, appends)

    def events(self, key: Key, after: int, limit: int) -> list[Record]:
        span = f"position > ({SERIAL} << 32) + ? AND position <= ({SERIAL} << 32) + {_LAST}"
        sql = f"SELECT {_RECORD} FROM events WHERE {span} ORDER BY position LIMIT ?"
        cursor = self._connection.execute(sql, (*key, min(after, _LAST), *key, limit))
        records: list[Any] = []
        room = PAGE_BYTES
        for record in cursor:
            records.append(record)
            room -= len(record[1])
            if room < 0:
                cursor.close(True)
                break
        return records

    def event_by_id(self, key: Key, id: str) -> Record | None:
        rows = self.rows(f"SELECT {_RECORD} FROM events WHERE stream = {SERIAL} AND id = ?", (*key, id))
        return rows[0] if rows else None

    def reindex(self, key: Key, ids: Sequence[tuple[int, str | None]]) -> None:
        sql = f"UPDATE events SET id = ? WHERE position = ({SERIAL} << 32) + ? AND id IS NOT ?"
        self.run_many(sql, [(id, *key, revision, id) for revision, id in ids])

    def drop_events(self, serial: int, upto: int | None) -> None:
        first = serial << 32
        self.rows(
            "DELETE FROM events WHERE position BETWEEN ? AND ?", (first, first + (_LAST if upto is None else upto))
        )
