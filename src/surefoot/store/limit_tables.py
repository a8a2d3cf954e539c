"""The tables that limits are judged by. `permits` is derived from the runs' events, as a listing is."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import msgspec

from surefoot.core.events import RunRef, Use
from surefoot.core.permits import HELD, INVITED, WAITING, Row

_COLUMNS = ", ".join(Row._fields)
_SELECT = f"SELECT {_COLUMNS} FROM permits WHERE"
_WAITS = f"bucket = ? AND state = {WAITING}"
_IS_CALL = "run = ? AND tenant = ? AND call = ?"
_MOST_SWEPT = 200
_MOST_AT_ONCE = 6


class LimitTables:
    """One transaction's view of them. Only what `Writer.lock_limits` returned may be written to."""

    def __init__(
        self,
        rows: Callable[[str, Sequence[Any]], list[Any]],
        run_many: Callable[[str, Iterable[Sequence[Any]]], None],
    ) -> None:
        self._rows = rows
        self._run_many = run_many

    def _select(self, sql: str, *parameters: object) -> list[Row]:
        return [Row(*row) for row in self._rows(sql, parameters)]

    # Numbers

    def numbers(self) -> dict[str, Use]:
        rows = self._rows("SELECT name, numbers FROM limits", ())
        return {name: msgspec.json.decode(numbers, type=Use) for name, numbers in sorted(rows)}

    def set_numbers(self, limit: Use) -> None:
        """Whoever waits for the limit is looked at again by the next sweep."""
        upsert = "INSERT INTO limits VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET numbers = excluded.numbers"
        self._run_many(upsert, [(limit.name, msgspec.json.encode(limit).decode())])
        self._run_many(f"UPDATE permits SET expires = 0 WHERE name = ? AND state = {WAITING}", [(limit.name,)])

    # Buckets

    def look(self, bucket: str, waiters: int) -> list[Row]:
        return self._look([bucket], waiters)

    def _look(self, buckets: Sequence[str], waiters: int) -> list[Row]:
        front = f"{_SELECT} {_WAITS} ORDER BY position LIMIT ?"
        one = f"{_SELECT} bucket = ? AND state > {WAITING} UNION ALL SELECT * FROM ({front}) AS front"
        parameters = (each for bucket in buckets for each in (bucket, bucket, waiters))
        return _in_order(self._select(" UNION ALL ".join([one] * len(buckets)), *parameters))

    def expect(self, buckets: Iterable[str]) -> None:
        """These are about to be looked at."""

    def last_position(self, bucket: str, tenant: str) -> int:
        sql = "SELECT position FROM permits WHERE bucket = ? AND tenant = ? ORDER BY position DESC LIMIT 1"
        return next((position for (position,) in self._rows(sql, (bucket, tenant))), 0)

    def first_borrowers(self, bucket: str, tokens: Collection[str]) -> list[Row]:
        found: list[Row] = []
        sql = f"{_SELECT} bucket = ? AND lender > ? AND lender <> '' ORDER BY lender, position LIMIT 1"
        after = min(tokens, default=None)
        while after is not None and (rows := self._select(sql, bucket, after)):
            if rows[0].lender.partition(" ")[0] in tokens:
                found, after = found + rows, rows[0].lender
            else:  # any number may wait for seats that have since been given back
                after = min((token for token in tokens if token > rows[0].lender), default=None)
        return found

    def nested_waiters(self) -> list[Row]:
        return self._select(f"{_SELECT} callers <> ''")

    def rows_of(self, ref: RunRef, call: int | None = None) -> list[Row]:
        if call is None:
            return self._select(f"{_SELECT} run = ? AND tenant = ?", ref.id, ref.tenant)
        return self._select(f"{_SELECT} {_IS_CALL}", ref.id, ref.tenant, call)

    def remove(self, rows: Sequence[Row]) -> None:
        sql = f"DELETE FROM permits WHERE {_IS_CALL} AND bucket || '' = ?"
        self._run_many(sql, [(row.run, row.tenant, row.call, row.bucket) for row in rows])

    def add(self, rows: Sequence[Row]) -> None:
        self._run_many(f"INSERT INTO permits ({_COLUMNS}) VALUES ({', '.join('?' * len(Row._fields))})", rows)

    # Rates

    def count_recent(self, bucket: str, now: float) -> int:
        [(count,)] = self._rows("SELECT count(*) FROM admissions WHERE bucket = ? AND leaves > ?", (bucket, now))
        return int(count)

    def leaving(self, bucket: str, now: float, skip: int, most: int) -> list[float]:
        sql = "SELECT leaves FROM admissions WHERE bucket = ? AND leaves > ? ORDER BY leaves LIMIT ? OFFSET ?"
        return [leaves for (leaves,) in self._rows(sql, (bucket, now, most, skip))]

    def count_admission(self, bucket: str, now: float, per: float) -> None:
        self._run_many("DELETE FROM admissions WHERE leaves <= ?", [(now,)])
        self._run_many("INSERT INTO admissions VALUES (?, ?)", [(bucket, now + per)])

    # Sweeping

    def expired(self, now: float) -> list[Row]:
        """Holders whose owner may be gone, lapsed invitations, and the waiters of buckets that are to be looked at."""
        sql = f"{_SELECT} state = ? AND expires <= ? ORDER BY expires LIMIT ?"
        some = ((HELD, 2**31), (INVITED, _MOST_SWEPT), (WAITING, _MOST_SWEPT))
        parts = " UNION ALL ".join(f"SELECT * FROM ({sql}) AS part{state}" for state, _ in some)
        return self._select(parts, *(value for state, most in some for value in (state, now, most)))

    def flag(self, bucket: str) -> None:
        """Have the next sweep look at it."""
        for row in self.look(bucket, 1):
            if row.state == WAITING:
                self.remove([row])
                self.add([row._replace(expires=0.0)])

    def unflag(self, bucket: str) -> None:
        self._run_many(f"UPDATE permits SET expires = NULL WHERE {_WAITS} AND expires = 0", [(bucket,)])

    def totals(self, tenant: str | None) -> dict[tuple[str, str, int], int]:
        """The number of rows by limit, kind and state."""
        only = () if tenant is None else (tenant,)
        sql = f"SELECT name, kind, state, count(*) FROM permits{' WHERE tenant = ?' * len(only)} GROUP BY 1, 2, 3"
        return {(name, kind, state): count for name, kind, state, count in self._rows(sql, only)}


class CachedLimitTables(LimitTables):
    """For the lock's holder on a server. Every other process waits out its round trips, so it keeps what it read."""

    def __init__(
        self,
        rows: Callable[[str, Sequence[Any]], list[Any]],
        run_many: Callable[[str, Iterable[Sequence[Any]]], None],
    ) -> None:
        super().__init__(rows, run_many)
        self._numbers: dict[str, Use] | None = None
        self._buckets: dict[str, list[Row]] = {}  # each with its first waiter

    def numbers(self) -> dict[str, Use]:
        if self._numbers is None:
            self._numbers = super().numbers()
        return dict(self._numbers)

    def expect(self, buckets: Iterable[str]) -> None:
        if unread := [each for each in dict.fromkeys(buckets) if each not in self._buckets][:_MOST_AT_ONCE]:
            rows = self._look(unread, 1)
            self._buckets |= {bucket: [row for row in rows if row.bucket == bucket] for bucket in unread}

    def look(self, bucket: str, waiters: int) -> list[Row]:
        if waiters != 1:
            return super().look(bucket, waiters)
        self.expect([bucket])
        return list(self._buckets[bucket])

    def set_numbers(self, limit: Use) -> None:
        self._numbers, self._buckets = None, {}
        super().set_numbers(limit)

    def remove(self, rows: Sequence[Row]) -> None:
        for row in rows:
            known = self._buckets.pop(row.bucket, None)
            if known is not None and row.state != WAITING and row in known:  # the next waiter is not known
                self._buckets[row.bucket] = [each for each in known if each[:3] != row[:3]]
        super().remove(rows)

    def add(self, rows: Sequence[Row]) -> None:
        for row in rows:
            known = self._buckets.pop(row.bucket, None)
            if known is not None and row.state != WAITING:
                self._buckets[row.bucket] = _in_order([*known, row])
        super().add(rows)

    def unflag(self, bucket: str) -> None:
        self._buckets.pop(bucket, None)
        super().unflag(bucket)


def _in_order(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.position, row[:3]))
