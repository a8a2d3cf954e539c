"""One PostgreSQL transaction as a `Writer`.

Round trips are the cost here, so whatever needs no answer is held back and goes with the next statement that does, or
with the commit: the BEGIN, listings, feeds, and appends to streams that we have locked, which cannot lose a race.
"""

import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from psycopg.pq.abc import PGresult

from surefoot.core.chain import Key, Link, Record
from surefoot.core.errors import StoreError
from surefoot.core.listing import Head
from surefoot.store import formats
from surefoot.store.alert_tables import AlertTables
from surefoot.store.contract import PAGE_BYTES, Append, Query
from surefoot.store.limit_tables import CachedLimitTables, LimitTables
from surefoot.store.postgres_wire import BIGINT, BYTEA, COMMIT, SCAN_SECONDS, TEXT, Statement, Wire, array, statement
from surefoot.store.sql import HEAD_COLUMNS, IS_KEY, SERIAL, TRIM_FEED, SqlSession, head_from

_MOST_BYTES = 900 * 1024 * 1024  # the protocol's messages end at 1 GiB
_PAGE = f"""
    SELECT revision, body, hash FROM (
        SELECT *, sum(length(body)) OVER (ORDER BY revision ROWS UNBOUNDED PRECEDING) - length(body) AS earlier
        FROM events WHERE stream = {SERIAL} AND revision > ? ORDER BY revision LIMIT ?
    ) AS page WHERE earlier <= {PAGE_BYTES} ORDER BY revision
"""
_LOCK = f"SELECT {HEAD_COLUMNS} FROM lock_heads(?, ?, ?)"
_SET_PROGRESS = (
    "UPDATE streams SET progress = ($2::bytea[])[array_position($1::bigint[], serial)] WHERE serial = ANY($1)"
)
_ADD_TO_FEED = (
    "INSERT INTO feed (stream, position, body) SELECT * FROM unnest($1::bigint[], $2::bigint[], $3::bytea[]) "
    "ON CONFLICT DO NOTHING"
)
_LOCK_LIMITS = statement("SELECT pg_advisory_xact_lock(hashtextextended('surefoot limits ' || current_schema(), 0))")
_CLOCK = statement("SELECT date_part('epoch', clock_timestamp())")

Columns = dict[str, Any]


class Batch:
    """Appends as the arrays that `append_events` takes. They go in the order of their keys, to avoid deadlocks."""

    _TYPES = (TEXT, TEXT, TEXT, TEXT, BYTEA, TEXT, BIGINT, BIGINT, TEXT, BYTEA, BYTEA)
    MARKS = ", ".join(f"${number}" for number in range(1, len(_TYPES) + 1))

    def __init__(self, appends: Sequence[Append], listings: dict[Key, Columns] | None = None) -> None:
        """A stream's listing is taken out of `listings`, and stored with its first append."""
        self._order = sorted(range(len(appends)), key=lambda index: appends[index].key)
        heads, rows, size = [], [], 0
        for index in self._order:
            key, kind, after, records, ids = appends[index]
            listing = _json(listings.pop(key)) if listings and key in listings else None
            heads.append((*key, kind, after.hash, listing, len(records)))
            for number, (revision, body, digest) in enumerate(records):
                rows.append((revision, ids[number] if ids else None, digest, body))
                size += len(body)
        if size > _MOST_BYTES:
            raise StoreError(f"One write of {size:,} bytes is more than PostgreSQL takes. Store smaller values.")
        columns = (*zip(*heads, strict=True), *zip(*rows, strict=True)) or itertools.repeat(())
        self.parameters = list(map(array, self._TYPES, columns))

    def outcomes(self, answer: list[Any]) -> list[bool]:
        """Whether each append was stored."""
        outcomes = [True] * len(self._order)
        for position in answer[0][0]:
            outcomes[self._order[position - 1]] = False
        return outcomes


class _Feeds:
    """What many runs have published, to be stored by two statements."""

    def __init__(self) -> None:
        self._reports: dict[int, bytes] = {}
        self._rows: list[tuple[int, int, bytes]] = []
        self._keep: dict[int, int] = {}

    def add(self, serial: int, progress: bytes, rows: Sequence[tuple[int, bytes]], keep: int | None) -> None:
        self._reports[serial] = progress
        self._rows += [(serial, *row) for row in rows]
        if rows and keep is not None:
            self._keep[serial] = keep

    def take(self) -> list[Statement]:
        if not self._reports:
            return []
        reports, rows, keep = self._reports, self._rows, self._keep
        self._reports, self._rows, self._keep = {}, [], {}
        taken = [statement(_SET_PROGRESS, (array(BIGINT, list(reports)), array(BYTEA, list(reports.values()))))]
        if rows:
            taken.append(statement(_ADD_TO_FEED, list(map(array, (BIGINT, BIGINT, BYTEA), zip(*rows, strict=True)))))
        return taken + [statement(_dialect(TRIM_FEED), (serial, serial, count)) for serial, count in keep.items()]


def _json(columns: Columns) -> str:
    literals = {name: "\\x" + value.hex() if isinstance(value, bytes) else value for name, value in columns.items()}
    return msgspec.json.encode(literals).decode()


@functools.lru_cache(512)
def _dialect(sql: str) -> str:
    numbers = itertools.count(1)
    ascii_only = sql.replace("lower(?)", 'lower(? COLLATE "C")')
    return re.sub(r"\?", lambda _: f"${next(numbers)}", ascii_only)


class Session(SqlSession):
    skip_locked = " FOR UPDATE SKIP LOCKED"
    like_any_case = "ILIKE"
    body_holds = "position(? IN body) > 0"
    rounded_down = "CAST(floor({}) AS bigint)"

    def __init__(self, wire: Wire, opening: Sequence[Statement], clock: Callable[[], float] | None) -> None:
        self._wire = wire
        self._clock = self._given_clock = clock
        self._locked_limits: LimitTables | None = None
        self._unsent = list(opening)
        self._heads: dict[Key, Head | None] = {}  # locked, and unchanged since
        self._ends: dict[Key, Link | None] = {}  # locked: where each chain ends now, if it has begun
        self._appends: list[Append] = []
        self._listings: dict[Key, Columns] = {}
        self._feeds = _Feeds()
        self._held_bytes = 0
        self._prefix = ""
        self._patience: float | None = None

    def adapt_to_format(self) -> None:
        """For reading a store that may not have been migrated yet."""
        [(version,)] = self.rows("SELECT version FROM surefoot_store")
        self._prefix = formats.query_prefix(version)

    def allow_scans(self) -> None:
        """From here on, a statement may take as long as a large store needs."""
        self._patience = SCAN_SECONDS

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self._queue_held()
        if not sql.lstrip().startswith("SELECT"):
            self._forget_heads()
        return self._ask(sql, parameters)

    def run_many(self, sql: str, parameters: Iterable[Sequence[Any]]) -> None:
        self._queue_held()
        self._forget_heads()
        self._queue(sql, parameters)

    def _queue(self, sql: str, parameters: Iterable[Sequence[Any]]) -> None:
        self._unsent += [statement(_dialect(sql), each) for each in parameters]

    def all_rows(self, sql: str, parameters: Iterable[Sequence[Any]]) -> list[Any]:
        self._queue_held()
        queries = [statement(_dialect(self._prefix + sql), each) for each in parameters]
        if not queries:
            return []
        start = len(self._unsent)
        self._unsent += queries
        return [row for result in self._send()[start:] for row in self._wire.rows(result)]

    def commit(self) -> bool:
        """False if the server rolled back instead."""
        self._queue_held()
        return self._wire.commit(*self._unsent, COMMIT)[-1].command_status == b"COMMIT"

    def now(self) -> float:
        if self._clock is None:
            self._send()
        assert self._clock is not None
        return self._clock()

    def search(self, query: Query) -> list[Head]:
        is_storable = "\0" not in f"{query.tenant}{query.prefix}{query.contains}"
        return super().search(query) if is_storable else []

    def has_label(self, key: str, value: str) -> tuple[str, Sequence[Any]]:
        return "labels <> '' AND nullif(labels, '')::jsonb @> ?::text::jsonb", (_json({key: value}),)

    def expect(self, keys: Sequence[Key]) -> None:
        wanted = sorted({key for key in keys if key not in self._heads})
        if any(key in self._ends or key in self._listings for key in wanted):
            self._queue_held()
        if wanted:
            rows = self._ask(_LOCK, [array(TEXT, parts) for parts in zip(*wanted, strict=True)])
            found = {head.key: head for head in map(head_from, rows)}
            for key in wanted:
                head = self._heads[key] = found.get(key)
                if head is None or not head.deleted:
                    self._ends[key] = head and head.link

    def lock(self, key: Key) -> Head | None:
        if key not in self._heads:
            self.expect([key])
        return self._heads[key]

    def try_lock(self, key: Key) -> bool:
        exists = f"SELECT FROM streams WHERE {IS_KEY}"
        sql = f"SELECT 1 WHERE EXISTS ({exists}{self.skip_locked}) OR NOT EXISTS ({exists})"
        return key in self._ends or bool(self._ask(sql, (*key, *key)))

    def limits(self) -> LimitTables:
        return LimitTables(self._ask, self._queue)  # no stream is touched, so what is held back can stay so

    def alerts(self) -> AlertTables:
        return AlertTables(self.all_rows, self._queue, self.skip_locked)

    def lock_limits(self) -> LimitTables:
        if self._locked_limits is None:
            self._locked_limits = CachedLimitTables(self._ask, self._queue)
            self._clock = self._given_clock  # the server's is read again, after the lock
            self._unsent.append(_LOCK_LIMITS)
        return self._locked_limits

    def append(self, appends: Sequence[Append]) -> list[bool]:
        for index, append in enumerate(appends):
            if self._ends.get(append.key, False) != (append.after if append.after.revision else None):
                self._queue_held()
                self._forget_heads()
                batch = Batch(appends[index:])
                return [True] * index + batch.outcomes(self._ask(_append(is_locked=False), batch.parameters))
            self._heads.pop(append.key, None)
            self._ends[append.key] = Link(append.records[-1][0], append.records[-1][2])
            self._appends.append(append)
            self._held_bytes += sum(len(body) for _, body, _ in append.records)
            if self._held_bytes > PAGE_BYTES:
                self._queue_held()
                self._send()
        return [True] * len(appends)

    def set_columns(self, key: Key, columns: Columns) -> None:
        if self._ends.get(key) or self.lock(key):  # a stream that does not exist has no listing
            self._heads.pop(key, None)
            self._listings[key] = self._listings.get(key, {}) | columns

    def renew(self, owner: str, fences: Sequence[tuple[Key, int]], lease: float) -> None:
        locked = [key for key, _ in fences if key in self._heads]
        heads, ends = self._heads, self._ends
        super().renew(owner, fences, lease)
        self._heads, self._ends = heads, ends  # or each later job of the batch would take a round trip for its head
        for key in locked:
            heads.pop(key, None)
        if len(locked) > 1:
            self.expect(locked)

    def publish(
        self, key: Key, fence: int, progress: bytes, rows: Sequence[tuple[int, bytes]], keep: int | None
    ) -> None:
        head = self.lock(key)
        if head is not None and head.summary and head.summary.owner is not None and head.summary.fence == fence:
            self._heads[key] = head._replace(progress=progress)
            self._feeds.add(head.serial, progress, rows, keep)

    def events(self, key: Key, after: int, limit: int) -> list[Record]:
        return self.rows(_PAGE, (*key, min(after, 2**62), limit))

    def event_by_id(self, key: Key, id: str) -> Record | None:
        rows = self.rows(f"SELECT revision, body, hash FROM events WHERE stream = {SERIAL} AND id = ?", (*key, id))
        return rows[0] if rows else None

    def reindex(self, key: Key, ids: Sequence[tuple[int, str | None]]) -> None:
        wanted = "unnest(?::bigint[], ?::text[]) AS wanted (revision, id)"
        changed = f"stream = {SERIAL} AND events.revision = wanted.revision AND events.id IS DISTINCT FROM wanted.id"
        parameters = (array(BIGINT, [revision for revision, _ in ids]), array(TEXT, [id for _, id in ids]), *key)
        self.rows(f"UPDATE events SET id = wanted.id FROM {wanted} WHERE {changed}", parameters)

    def drop_events(self, serial: int, upto: int | None) -> None:
        self.allow_scans()
        self.rows("DELETE FROM events WHERE stream = ? AND revision <= ?", (serial, 2**62 if upto is None else upto))

    def _forget_heads(self) -> None:
        self._heads, self._ends = {}, {}

    def _queue_held(self) -> None:
        appends, listings = self._appends, self._listings
        self._appends, self._listings, self._held_bytes = [], {}, 0
        self._unsent += self._feeds.take()  # first, since a listing may clear the report of progress
        if appends:
            self._unsent.append(statement(_append(is_locked=True), Batch(appends, listings).parameters))
        for key, columns in listings.items():
            sql = f"UPDATE streams SET {', '.join(f'{name} = ?' for name in columns)} WHERE {IS_KEY}"
            self._unsent.append(statement(_dialect(sql), (*columns.values(), *key)))

    def _ask(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        position = len(self._unsent)
        self._unsent.append(statement(_dialect(self._prefix + sql), parameters))
        return self._wire.rows(self._send()[position])

    def _send(self) -> list[PGresult]:
        unsent, self._unsent = self._unsent, []
        if self._clock is not None:
            return self._wire.send(*unsent, patience=self._patience)
        *results, reading = self._wire.send(*unsent, _CLOCK, patience=self._patience)
        # The server's clock, read once and carried forward. It can only lag, which never ends a lease early.
        offset = self._wire.rows(reading)[0][0] - time.monotonic()
        self._clock = lambda: offset + time.monotonic()
        return results


def _append(*, is_locked: bool) -> str:
    return f"SELECT append_events(current_setting('search_path'), {is_locked}, {Batch.MARKS})"
