"""The store on one SQLite file, in WAL mode with every commit synced."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import apsw

from surefoot.core.chain import Key, Record
from surefoot.core.listing import Head
from surefoot.store import formats, sqlite_appends, sqlite_faults, sqlite_file
from surefoot.store.contract import PAGE_BYTES, Append, Query, Reader, Writer
from surefoot.store.sql import HEAD_COLUMNS, IS_KEY, SERIAL, TRIM_FEED, SqlSession, head_from
from surefoot.store.sqlite_read_only import ReadOnlyFile, is_read_only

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
        path = os.path.realpath(path)
        self._file = (
            ReadOnlyFile(path) if not create and is_read_only(path) else sqlite_file.acquire(path, vfs, create=create)
        )
        self._is_open = True
        self.id = self._file.store_id

    def read(self, work: Callable[[Reader], T]) -> T:
        def read(connection: apsw.Connection) -> T:
            prefix = formats.query_prefix(connection.pragma("user_version"), "main.") if self._file.is_outdated else ""
            return work(_Session(connection, self._clock, prefix))

        return self._file.read(read)

    def write(self, work: Callable[[Writer], T]) -> T:
        return self._writable().transact(lambda connection: work(_Session(connection, self._clock)), write=True)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        file = self._writable()
        if file.transact(sqlite_appends.at_once, appends, write=True, is_whole=True):
            return [True] * len(appends)
        return file.transact(sqlite_appends.in_turn, appends, write=True)

    def check(self) -> list[str]:
        def faults(connection: apsw.Connection) -> list[str]:
            found = [
                str(line) for (line,) in connection.execute("PRAGMA integrity_check(20)").fetchall() if line != "ok"
            ]
            orphans = "SELECT count(*) FROM events WHERE stream NOT IN (SELECT serial FROM streams)"
            if count := connection.execute(orphans).get:
                found.append(f"{count} events belong to no stream: a head was deleted")
            return found

        return self._file.read(faults)

    def compact(self) -> bool:
        """Deleting zeroes a row, but older copies of it stay in the log, and in pages that it was once moved from."""
        file = self._writable()

        def rewrite(connection: apsw.Connection) -> bool:
            pages, free, size = map(connection.pragma, ("page_count", "freelist_count", "page_size"))
            is_small = (pages - free) * size < _MOST_BYTES_TO_COPY
            if is_small:
                with contextlib.closing(file.connect()) as other:  # the writer would make its copy in memory
                    other.execute("VACUUM")
            [(is_held_up, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            return is_small and not is_held_up

        return file.transact(rewrite, write=True, is_whole=True)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._file.release()

    def _writable(self) -> sqlite_file.SqliteFile:
        """Someone may have made the file writable since it was opened, as our error asks them to."""
        if isinstance(self._file, ReadOnlyFile):
            if is_read_only(self._file.path):
                raise sqlite_faults.read_only(self._file.path)
            self._file = sqlite_file.acquire(self._file.path, None, create=False)
        return self._file


class _Session(SqlSession):
    def __init__(self, connection: apsw.Connection, clock: Callable[[], float], prefix: str = "") -> None:
        self._connection = connection
        self._prefix = prefix
        self._clock = clock

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._connection.execute(self._prefix + sql, parameters).fetchall()

    def run_many(self, sql: str, parameters: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(sql, parameters)

    def now(self) -> float:
        return self._clock()

    def source(self, query: Query) -> str:
        if self._prefix:  # `streams` is then no table, and takes no hint
            return "streams"
        if query.attention:
            return "streams INDEXED BY streams_by_attention"
        return "streams INDEXED BY streams_by_owner" if query.owned else "streams"

    def lock(self, key: Key) -> Head | None:
        rows = self.rows(_HEAD, key)  # a write transaction already excludes every other
        return head_from(rows[0]) if rows else None

    def append(self, appends: Sequence[Append]) -> list[bool]:
        return sqlite_appends.in_turn(self._connection, appends)

    def publish(
        self, key: Key, fence: int, progress: bytes, rows: Sequence[tuple[int, bytes]], keep: int | None
    ) -> None:
        sql = f"UPDATE streams SET progress = ? WHERE {IS_KEY} AND fence = ? AND owner IS NOT NULL RETURNING serial"
        for (serial,) in self.rows(sql, (progress, *key, fence)):
            if rows:
                insert = "INSERT INTO feed (stream, position, body) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
                self.run_many(insert, [(serial, *row) for row in rows])
            if rows and keep is not None:
                self.rows(TRIM_FEED, (serial, serial, keep))

    def events(self, key: Key, after: int, limit: int) -> list[Record]:
        span = f"position > ({SERIAL} << 32) + ? AND position <= ({SERIAL} << 32) + {_LAST}"
        sql = f"SELECT {_RECORD} FROM events WHERE {span} ORDER BY position LIMIT ?"
        records: list[Any] = []
        room = PAGE_BYTES
        cursor = self._connection.execute(self._prefix + sql, (*key, min(after, _LAST), *key, limit))
        try:
            for record in cursor:
                records.append(record)
                room -= len(record[1])
                if room < 0:
                    break
        finally:
            cursor.close(True)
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
