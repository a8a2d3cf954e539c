"""The statements that SQLite and PostgreSQL share. Each store supplies execution, locking and appending."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from typing import Any

from surefoot.core.chain import Key, Link
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.fairness import Candidate, in_turns
from surefoot.core.listing import Head, Summary
from surefoot.store import due_runs
from surefoot.store.alert_tables import AlertTables
from surefoot.store.contract import ChangeCount, Query, ReasonCount, WorkerRow
from surefoot.store.limit_tables import LimitTables

HEAD_COLUMNS = (
    "tenant, space, name, kind, serial, revision, hash, floor, floor_hash, deleted, lease_until, heartbeat, progress, "
    + ", ".join(Summary._fields)
)
IS_KEY = "tenant = ? AND space = ? AND name = ?"
SERIAL = f"(SELECT serial FROM streams WHERE {IS_KEY})"
TRIM_FEED = (
    "DELETE FROM feed WHERE stream = ? AND position <= "
    "(SELECT position FROM feed WHERE stream = ? ORDER BY position DESC LIMIT 1 OFFSET ?)"
)
_KEYS_A_STATEMENT = 500
_MOST_LETTERS = 60  # any further ones must match in case too


def head_from(row: Sequence[Any]) -> Head:
    floor = Link(row[7], row[8] or b"") if row[7] else None
    summary = Summary(row[13], row[14], row[15], bool(row[16]), *row[17:]) if row[14] else None
    return Head(Key(*row[:3]), row[3], row[4], Link(row[5], row[6]), floor, bool(row[9]), summary, *row[10:13])


def marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values)) or "NULL"


def _ignoring_case(text: str) -> tuple[str, list[str]]:
    """An expression on the column `{}`, and its parameters followed by a `LIKE` pattern that finds the text in it.

    `LIKE` ignores the case of ASCII letters only, so each other letter of the text gets a `replace` of its own.
    """
    forms = ((form, char.lower()) for char in text if not char.isascii() for form in (char, char.upper()))
    swaps = list(
        {form: small for form, small in forms if len(form) == 1 and small != form and not form.isascii()}.items()
    )
    column = "{}"
    for form, small in swaps[:_MOST_LETTERS]:
        column, text = f"replace({column}, ?, ?)", text.replace(form, small)
    pattern = "%" + re.sub("[!%_]", r"!\g<0>", text) + "%"
    return column, [*chain.from_iterable(swaps[:_MOST_LETTERS]), pattern]


class SqlSession(ABC):
    """Most of `Writer`, in SQL with `?` placeholders."""

    skip_locked = ""  # the clause that lets workers reserve different runs at once
    like_any_case = "LIKE"
    body_holds = "instr(body, ?) > 0"
    rounded_down = "CAST({} AS integer)"  # of a number that is not negative

    @abstractmethod
    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def run_many(self, sql: str, parameters: Iterable[Sequence[Any]]) -> None: ...

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def drop_events(self, serial: int, upto: int | None) -> None: ...

    def all_rows(self, sql: str, parameters: Iterable[Sequence[Any]]) -> list[Any]:
        """The rows of one query, asked with each set of parameters."""
        return [row for each in parameters for row in self.rows(sql, each)]

    def expect(self, keys: Sequence[Key]) -> None:  # noqa: B027
        """Only a store with row locks has anything to gain."""

    def try_lock(self, key: Key) -> bool:
        return True

    def limits(self) -> LimitTables:
        return LimitTables(self.rows, self.run_many)

    def lock_limits(self) -> LimitTables:
        return self.limits()

    def alerts(self) -> AlertTables:
        return AlertTables(self.all_rows, self.run_many, self.skip_locked)

    def heads(self, keys: Sequence[Key]) -> dict[Key, Head]:
        return {head.key: head for head in map(head_from, self._streams(HEAD_COLUMNS, keys))}

    def revisions(self, keys: Sequence[Key]) -> dict[Key, int]:
        found = {row[:3]: row[3] for row in self._streams("tenant, space, name, revision", keys)}
        return {key: found[key] for key in keys if key in found}

    def _streams(self, columns: str, keys: Sequence[Key]) -> list[Any]:
        found = []
        for scope, group in groupby(sorted(keys), lambda key: key[:2]):
            names = [key.name for key in group]
            for start in range(0, len(names), _KEYS_A_STATEMENT):
                some = names[start : start + _KEYS_A_STATEMENT]
                sql = f"SELECT {columns} FROM streams WHERE tenant = ? AND space = ? AND name IN ({marks(some)})"
                found += self.rows(sql, (*scope, *some))
        return found

    def search(self, query: Query) -> list[Head]:
        if len(query.statuses) > 1:  # one index walk for each status, rather than a sort of them all
            pages = [self._search(query, status) for status in set(query.statuses)]
            return sorted((head for page in pages for head in page), key=lambda head: -head.serial)[: query.limit]
        return self._search(query, query.statuses[0] if query.statuses else None)

    def _search(self, query: Query, status: str | None) -> list[Head]:
        where, values = self._where(query, [] if status is None else [status])
        sql = f"SELECT {HEAD_COLUMNS} FROM {self.source(query)} WHERE {where} ORDER BY serial DESC LIMIT ?"
        return [head_from(row) for row in self.rows(sql, (*values, query.limit))]

    def _where(self, query: Query, statuses: Sequence[str]) -> tuple[str, list[Any]]:
        column, text = _ignoring_case(query.contains) if query.contains else ("", [])
        like = f"{column} {self.like_any_case} ? ESCAPE '!'"
        in_an_event = f"serial IN (SELECT stream FROM events WHERE {self.body_holds})"
        filters: list[tuple[object, str, Sequence[Any]]] = [
            (query.tenant is not None, "tenant = ?", (query.tenant,)),
            (query.space, "space = ?", (query.space,)),
            (query.prefix, "substr(name, 1, ?) = ?", (len(query.prefix or ""), query.prefix)),
            (query.contains, f"({like.format('name')} OR {like.format('workflow')})", text * 2),
            (query.workflow, "workflow || '' = ?", (query.workflow,)),  # not by the index of due runs
            *((True, *self.has_label(*label)) for label in query.labels),
            (query.serials is not None, f"serial IN ({marks(query.serials or ())})", query.serials or ()),
            (query.event_bytes, in_an_event, (query.event_bytes,)),
            (statuses, f"status IN ({marks(statuses)})", statuses),
            (query.attention, "attention = 1", ()),
            (query.owned, "owner IS NOT NULL", ()),
            (not query.deleted, "deleted = 0", ()),
            (query.before is not None, "serial < ?", (query.before,)),
        ]
        where = " AND ".join(clause for wanted, clause, _ in filters if wanted) or "1 = 1"
        return where, [value for wanted, _, values in filters if wanted for value in values]

    def has_label(self, key: str, value: str) -> tuple[str, Sequence[Any]]:
        """A test that an index serves, and its parameters."""
        return "serial IN (SELECT stream FROM labelled WHERE label = ?)", (f"{key}={value}",)

    def source(self, query: Query) -> str:
        """The table to search, with any hint that the database's planner needs."""
        return "streams"

    def counts(self, query: Query | None = None) -> dict[tuple[str, str], int]:
        where, values = self._where(query or Query(), query.statuses if query else ())
        sql = f"SELECT tenant, status, count(*) FROM streams WHERE {where} GROUP BY status, tenant"
        return {(tenant, status): count for tenant, status, count in self.rows(sql, values)}

    def reasons(self, tenant: str | None) -> list[ReasonCount]:
        where, values = self._where(query := Query(tenant, attention=True), ())
        sql = (
            f"SELECT status, workflow, reason, count(*), min(changed), min(due) FROM {self.source(query)} "
            f"WHERE {where} AND owner IS NULL GROUP BY status, workflow, reason"
        )
        return [ReasonCount(*row) for row in self.rows(sql, values)]

    def changes(self, tenant: str | None, since: float, step: float) -> list[ChangeCount]:
        where, values = self._where(Query(tenant, "run"), ())
        columns = f"{self.rounded_down.format('(changed - ?) / ?')}, status, workflow, spent, count(*)"
        sql = f"SELECT {columns} FROM streams WHERE changed >= ? AND {where} GROUP BY 1, 2, 3, 4"
        return [ChangeCount(*row) for row in self.rows(sql, (since, step, since, *values))]

    def checkpoints(self, key: Key, projection: str | None, upto: int | None, limit: int) -> list[Checkpoint]:
        only = () if projection is None else (projection,)
        sql = (
            f"SELECT projection, version, revision, hash, value, checksum FROM checkpoints WHERE stream = {SERIAL} "
            f"{'AND projection = ?' if only else ''} AND revision <= ? ORDER BY revision DESC LIMIT ?"
        )
        rows = self.rows(sql, (*key, *only, 2**62 if upto is None else upto, limit))
        return [Checkpoint(row[0], row[1], Link(row[2], row[3]), row[4], row[5]) for row in rows]

    def save_checkpoint(self, key: Key, checkpoint: Checkpoint) -> None:
        self.rows(
            "INSERT INTO checkpoints (stream, projection, version, revision, hash, value, checksum) "
            f"SELECT serial, ?, ?, ?, ?, ?, ? FROM streams WHERE {IS_KEY} "
            "ON CONFLICT (stream, projection, revision) DO UPDATE SET version = excluded.version, "
            "hash = excluded.hash, value = excluded.value, checksum = excluded.checksum",
            (checkpoint.projection, checkpoint.version, *checkpoint.link, checkpoint.value, checkpoint.checksum, *key),
        )

    def drop_checkpoints(self, key: Key, projection: str | None, revisions: Sequence[int] | None) -> None:
        only = () if projection is None else (projection,)
        sql = f"DELETE FROM checkpoints WHERE stream = {SERIAL}{' AND projection = ?' if only else ''}"
        if revisions is None:
            self.rows(sql, (*key, *only))
        else:
            self.run_many(sql + " AND revision = ?", [(*key, *only, revision) for revision in revisions])

    def summarize(self, key: Key, summary: Summary, lease: float | None = None) -> None:
        columns: dict[str, Any] = summary._asdict() | {"attention": int(summary.attention)}
        if summary.owner is None:
            columns |= {"lease_until": 0.0, "progress": b""}
            if summary.due == 0:  # at once, but behind whatever fell due earlier
                columns["due"] = self.now()
        elif lease is None:
            del columns["due"]  # while a run is owned, it is due when its lease lapses
        else:
            now = self.now()
            columns |= {"heartbeat": now, "lease_until": now + lease, "due": now + lease, "progress": b""}
        self.set_columns(key, columns)

    def set_columns(self, key: Key, columns: dict[str, Any]) -> None:
        self.rows(f"UPDATE streams SET {' = ?, '.join(columns)} = ? WHERE {IS_KEY}", (*columns.values(), *key))

    def renew(self, owner: str, fences: Sequence[tuple[Key, int]], lease: float) -> None:
        now = self.now()
        is_held = (
            f"{IS_KEY} AND coalesce(owner, '') = ? AND fence = ?"  # not by the owner index, which has all its runs
        )
        self.run_many(
            f"UPDATE streams SET heartbeat = ?, lease_until = ?, due = ? WHERE {is_held}",
            [(now, now + lease, now + lease, *key, owner, fence) for key, fence in sorted(fences)],
        )

    def owners(self) -> list[str]:
        return [owner for (owner,) in self.rows("SELECT DISTINCT owner FROM streams WHERE owner IS NOT NULL")]

    def orphans(self, owners: Sequence[str]) -> list[Head]:
        is_lost = f"owner IS NOT NULL AND (lease_until < ? OR owner || '' IN ({marks(owners)}))"
        sql = f"SELECT {HEAD_COLUMNS} FROM {self.source(Query(owned=True))} WHERE {is_lost}"
        return [head_from(row) for row in self.rows(sql, (self.now(), *owners))]

    def due(self, workflows: Sequence[str], owners: Sequence[str], limit: int, last_tenant: str = "") -> list[Key]:
        return [Key(each.tenant, "run", each.name) for each in self._due(workflows, owners, limit, last_tenant)[:limit]]

    def reserve(
        self, workflows: Sequence[str], owners: Sequence[str], limit: int, hold: float, last_tenant: str = ""
    ) -> list[Key]:
        candidates, now = self._due(workflows, owners, limit, last_tenant), self.now()
        keys: list[Key] = []
        while some := candidates[: min(limit - len(keys), _KEYS_A_STATEMENT)]:
            del candidates[: len(some)]
            is_free = f"serial IN ({marks(some)}) AND (due + 0 <= ? OR owner || '' IN ({marks(owners)}))"
            free = f"SELECT serial FROM streams WHERE {is_free}{self.skip_locked}"
            sql = f"UPDATE streams SET due = ? WHERE serial IN ({free}) RETURNING serial"
            taken = {
                serial for (serial,) in self.rows(sql, (now + hold, *(each.serial for each in some), now, *owners))
            }
            keys += [Key(each.tenant, "run", each.name) for each in some if each.serial in taken]
        return keys

    def _due(self, workflows: Sequence[str], owners: Sequence[str], limit: int, last_tenant: str) -> list[Candidate]:
        select, now = f"SELECT {due_runs.COLUMNS} FROM streams WHERE {{}} ORDER BY due LIMIT ?", self.now()
        timed = select.format(f"workflow = ? AND due <= ? AND {due_runs.IS_TIMED}")
        rows = self.all_rows(timed, [(each, now, limit + due_runs.SPARE) for each in workflows])
        if owners:
            orphaned = f"owner IN ({marks(owners)}) AND workflow || '' IN ({marks(workflows)})"  # by the owner index
            rows += self.rows(select.format(orphaned), (*owners, *workflows, limit))
        queued = due_runs.queued(self.rows, set(workflows), now, limit, last_tenant)
        return in_turns({each.serial: each for each in (*map(Candidate._make, rows), *queued)}.values(), last_tenant)

    def backlog(self, tenant: str | None) -> list[tuple[str, int, float]]:
        only = () if tenant is None else (tenant,)
        select = f"SELECT workflow, due, changed FROM streams WHERE due <= ?{' AND tenant = ?' if only else ''} AND "
        sql = (
            "SELECT workflow, count(*), min(CASE WHEN due > changed THEN due ELSE changed END) FROM "
            f"({select}{due_runs.IS_QUEUED} UNION ALL {select}{due_runs.IS_TIMED}) AS runs "
            "GROUP BY workflow ORDER BY workflow"
        )
        return self.rows(sql, (self.now(), *only) * 2)

    def feed(self, key: Key, after: int) -> list[tuple[int, bytes]]:
        sql = f"SELECT position, body FROM feed WHERE stream = {SERIAL} AND position > ? ORDER BY position"
        return self.rows(sql, (*key, after))

    def truncate(self, key: Key, kind: str, floor: Link) -> None:
        [(serial,)] = self.rows(
            "INSERT INTO streams (tenant, space, name, kind, revision, hash, floor, floor_hash) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (name, tenant, space) "
            "DO UPDATE SET floor = excluded.floor, floor_hash = excluded.floor_hash RETURNING serial",
            (*key, kind, *floor, *floor),
        )
        self.drop_events(serial, floor.revision)

    def delete(self, key: Key, *, tombstone: bool) -> None:
        for (serial,) in self.rows(f"SELECT serial FROM streams WHERE {IS_KEY}", key):
            self.drop_events(serial, None)
            self.rows("DELETE FROM checkpoints WHERE stream = ?", (serial,))
            self.rows("DELETE FROM feed WHERE stream = ?", (serial,))
            self.rows(
                "UPDATE streams SET deleted = 1, floor = revision, floor_hash = hash, status = '', reason = '', "
                "attention = 0, due = NULL, owner = NULL, labels = '' WHERE serial = ?",
                (serial,),
            )
            if not tombstone:
                self.rows("DELETE FROM streams WHERE serial = ?", (serial,))

    def workers(self) -> list[WorkerRow]:
        return [WorkerRow(*row) for row in self.rows("SELECT id, seen, report FROM workers ORDER BY id")]

    def save_worker(self, id: str, report: bytes | None) -> None:
        if report is None:
            self.rows("DELETE FROM workers WHERE id = ?", (id,))
        else:
            self.rows(
                "INSERT INTO workers (id, seen, report) VALUES (?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET seen = excluded.seen, report = excluded.report",
                (id, self.now(), report),
            )
