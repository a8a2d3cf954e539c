"""The store on one SQLite file, in WAL mode with every commit synced."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import apsw

from surefoot.core.chain import Key, Record
from surefoot.core.listing import Head
from surefoot.store import sqlite_appends, sqlite_file
from surefoot.store.contract import Append, Query, Reader, Writer
from surefoot.store.sql import HEAD_COLUMNS, IS_KEY, PAGE_BYTES, SERIAL, SqlSession, head_from

T = TypeVar("T")

_MOST_BYTES_TO_COPY = 256 * 1024 * 1024  # compacting copies what is left, and holds up every writer meanwhile
_LAST = 2**32 - 1
# The casts let a value that was edited into text fail the hash check, like any other damage.
_RECORD = "revision, CAST(body AS BLOB), CAST(hash AS BLOB)"
_HEAD = f"SELECT {HEAD_COLUMNS} FROM streams WHERE {IS_KEY}"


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
        if self._file.transact(sqlite_appends.at_once, appends, write=True, is_whole=True):
            return [True] * len(appends)
        return self._file.transact(sqlite_appends.in_turn, appends, write=True)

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
                with contextlib.closing(self._file.connect()) as other:  # the writer would make its copy in memory
                    other.execute("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

        self._file.transact(vacuum, write=True, is_whole=True)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            sqlite_file.release(self._file)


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
        if query.attention:
            return "streams INDEXED BY streams_by_attention"
        return "streams INDEXED BY streams_by_owner" if query.owned else "streams"

    def lock(self, key: Key) -> Head | None:
        rows = self.rows(_HEAD, key)  # a write transaction already excludes every other
        return head_from(rows[0]) if rows else None

    def append(self, appends: Sequence[Append]) -> list[bool]:
        return sqlite_appends.in_turn(self._connection, appends)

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
