"""One PostgreSQL transaction as a `Writer`.

Round trips are the cost here. An append to a stream that we have locked cannot lose a race, so it is held back, as are
listings, and a batch's are sent together: before any other statement, and so before anything could miss them.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import psycopg

from surefoot.core.chain import Key, Link, Record
from surefoot.core.errors import StoreError
from surefoot.core.listing import Head
from surefoot.store.contract import Append, Query
from surefoot.store.sql import HEAD_COLUMNS, PAGE_BYTES, SERIAL, SqlSession, head_from

_MOST_BYTES = 900 * 1024 * 1024  # the protocol's messages end at 1 GiB
_PAGE = f"""
    SELECT revision, body, hash FROM (
        SELECT *, sum(length(body)) OVER (ORDER BY revision ROWS UNBOUNDED PRECEDING) - length(body) AS earlier
        FROM events WHERE stream = {SERIAL} AND revision > ? ORDER BY revision LIMIT ?
    ) AS page WHERE earlier <= {PAGE_BYTES} ORDER BY revision
"""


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


def send_appends(cursor: psycopg.Cursor[Any], sql: str, appends: Sequence[Append]) -> list[bool]:
    """`sql` calls `append_events`. Heads are locked in the order of their keys, so two batches cannot deadlock."""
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
    serials = cursor.execute(sql, (_json(heads), _json(slices), b"".join(bodies))).fetchall()[0][0]
    return [serial is not None for _, serial in sorted(zip(order, serials, strict=True))]


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


@functools.lru_cache(512)
def _dialect(sql: str) -> str:
    numbers = itertools.count(1)
    ascii_only = sql.replace("lower(?)", 'lower(? COLLATE "C")')
    return re.sub(r"\?", lambda _: f"${next(numbers)}", ascii_only)


class Session(SqlSession):
    skip_locked = " FOR UPDATE SKIP LOCKED"

    def __init__(self, cursor: psycopg.Cursor[Any], append: str, clock: Callable[[], float]) -> None:
        self._cursor = cursor
        self._append = append
        self._clock = clock
        self._heads: dict[Key, Head | None] = {}  # locked, and unchanged since
        self._ends: dict[Key, Link | None] = {}  # locked: where each chain ends now, if it has begun
        self._appends: list[Append] = []
        self._columns: dict[Key, dict[str, Any]] = {}
        self._held_bytes = 0

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self.flush()
        if not sql.lstrip().startswith("SELECT"):
            self._forget_heads()
        return self._send(sql, parameters)

    def run_many(self, sql: str, parameters: Iterable[Sequence[Any]]) -> None:
        self.flush()
        self._forget_heads()
        # Not `executemany`: in its pipeline the server never counts as idle, so a frozen client would keep its locks.
        binder, template = psycopg.ClientCursor(self._cursor.connection), sql.replace("%", "%%").replace("?", "%s")
        if script := ";".join(binder.mogrify(template, each) for each in parameters):
            binder.execute(script)

    def now(self) -> float:
        return self._clock()

    def search(self, query: Query) -> list[Head]:
        is_storable = "\0" not in f"{query.tenant}{query.name}{query.prefix}{query.contains}"
        return super().search(query) if is_storable else []

    def expect(self, keys: Sequence[Key]) -> None:
        wanted = sorted({key for key in keys if key not in self._heads})
        if any(key in self._ends or key in self._columns for key in wanted):
            self.flush()
        if wanted:
            rows = self._send(f"SELECT {HEAD_COLUMNS} FROM lock_streams(?)", (_json(wanted),))
            found = {head.key: head for head in map(head_from, rows)}
            for key in wanted:
                head = self._heads[key] = found.get(key)
                if head is None or not head.deleted:
                    self._ends[key] = head and head.link

    def lock(self, key: Key) -> Head | None:
        self.expect([key])
        return self._heads[key]

    def append(self, appends: Sequence[Append]) -> list[bool]:
        for index, append in enumerate(appends):
            if self._ends.get(append.key, False) != (append.after if append.after.revision else None):
                self.flush()
                self._forget_heads()
                return [True] * index + send_appends(self._cursor, self._append, appends[index:])
            self._heads.pop(append.key, None)
            self._ends[append.key] = Link(append.records[-1][0], append.records[-1][2])
            self._appends.append(append)
            self._held_bytes += sum(len(body) for _, body, _ in append.records)
            if self._held_bytes > PAGE_BYTES:
                self.flush()
        return [True] * len(appends)

    def set_columns(self, key: Key, columns: dict[str, Any]) -> None:
        if self._ends.get(key) or self.lock(key):  # a stream that does not exist has no listing
            self._heads.pop(key, None)
            self._columns[key] = self._columns.get(key, {}) | columns

    def publish(self, key: Key, fence: int, pulse: bytes, rows: Sequence[tuple[int, bytes]], keep: int) -> None:
        heads, ends = self._heads, self._ends
        super().publish(key, fence, pulse, rows, keep)
        heads.pop(key, None)
        self._heads, self._ends = heads, ends  # the rest of the batch need not be locked again

    def flush(self) -> None:
        """Send what was held back."""
        appends, columns = self._appends, self._columns
        self._appends, self._columns, self._held_bytes = [], {}, 0
        if appends and not all(send_appends(self._cursor, self._append, appends)):
            raise StoreError("A stream changed while it was locked. Nothing was stored.", transient=True)
        alike = defaultdict(list)
        for key, values in columns.items():
            alike[tuple(values)].append(values | key._asdict())
        for names, rows in alike.items():
            self._send(
                f"UPDATE streams SET {', '.join(f'{name} = given.{name}' for name in names)} "
                "FROM jsonb_populate_recordset(NULL::streams, ?) AS given "
                "WHERE streams.name = given.name AND streams.tenant = given.tenant AND streams.space = given.space",
                (_json([{name: _literal(value) for name, value in row.items()} for row in rows]),),
            )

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

    def _forget_heads(self) -> None:
        self._heads, self._ends = {}, {}

    def _send(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        cursor = self._cursor.execute(_dialect(sql), parameters)
        return cursor.fetchall() if cursor.rownumber is not None else []


def _literal(value: object) -> object:
    return "\\x" + value.hex() if isinstance(value, bytes) else value
