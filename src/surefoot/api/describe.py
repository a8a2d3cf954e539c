"""Runs as a reader sees them: the log, plus what the lease, the pulse and the workers' heartbeats add."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from surefoot.core import fold, report
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Invalid
from surefoot.core.listing import Head, Summary
from surefoot.core.run import Run
from surefoot.core.status import Status, WorkerReport, as_seen, damaged, summarize
from surefoot.engine.engine import Engine
from surefoot.engine.history import History, Listener
from surefoot.store import paging
from surefoot.store.contract import Query, Reader


class Listed(NamedTuple):
    head: Head
    summary: Summary


class RunView(NamedTuple):
    """`run` is None if the history is damaged. The summary then says where."""

    head: Head
    summary: Summary
    run: Run | None
    now: float
    store_now: float

    def verified(self) -> Run:
        if self.run is None:
            raise Blocked(self.summary.reason)
        return self.run

    def describe(self) -> dict[str, Any]:
        if self.run is None:
            return report.listed(self.head, self.summary) | {"damaged": True, "pending": [], "calls": []}
        return report.describe(self.run, self.head, self.summary, self.now, self.store_now) | {"damaged": False}


def live_workers(reader: Reader, engine: Engine) -> dict[str, WorkerReport]:
    found, now = {}, reader.now()
    for row in reader.workers():
        with contextlib.suppress(msgspec.DecodeError):
            worker = msgspec.json.decode(row.report, type=WorkerReport)
            if now - row.seen <= worker.lease and not engine.system.is_dead(row.id):
                found[row.id] = worker
    return found


def look(reader: Reader, engine: Engine, key: Key) -> RunView:
    """Read and verify a whole run."""
    return RunLoader(engine, key).look(reader)


class RunLoader:
    """Reads one run again and again, and folds only the events that are new. `listener` is told of each event."""

    def __init__(self, engine: Engine, key: Key, listener: Listener | None = None) -> None:
        self._engine = engine
        self._history = History(engine, key, listener)
        self.is_reusable = True  # false once the run is damaged, or holds an event that the store does not

    @property
    def verified(self) -> int:
        """The last revision that was found sound."""
        return self._history.link.revision

    def look(self, reader: Reader) -> RunView:
        """If the owner is gone, the run is shown as the next owner will find it."""
        engine, history, now = self._engine, self._history, self._engine.system.now()
        try:
            history.load(reader)
        except Blocked as damage:
            assert history.head is not None
            self.is_reusable = False
            return RunView(history.head, damaged(history.head.summary, str(damage)), None, now, reader.now())
        assert history.head is not None
        lost = history.owner_lost(reader)
        if lost is not None:
            self.is_reusable = False
            fold.apply(history.run, lost, lost.since)
        summary = summarize(history.run)
        if lost is not None:
            summary = summary._replace(reason="; ".join(filter(None, (summary.reason, "its owner is gone"))))
        workers = list(live_workers(reader, engine).values()) if summary.due is not None else []
        return RunView(history.head, as_seen(summary, history.head, workers, now), history.run, now, reader.now())


class Lister:
    """Turns stored listings into what is true now, given the leases and the workers."""

    def __init__(self, reader: Reader, engine: Engine) -> None:
        self._reader, self._engine = reader, engine
        self._workers = list(live_workers(reader, engine).values())
        self._now, self._store_now = engine.system.now(), reader.now()
        self._is_dead = functools.cache(engine.system.is_dead)

    def seen(self, head: Head) -> Listed:
        summary = head.summary or damaged(None, "Its listing is missing. Run `surefoot verify --rebuild`.")
        if summary.owner is not None and (head.lease_until < self._store_now or self._is_dead(summary.owner)):
            return Listed(head, look(self._reader, self._engine, head.key).summary)
        return Listed(head, as_seen(summary, head, self._workers, self._now))


def page(reader: Reader, engine: Engine, query: Query, keep: Callable[[Listed], bool] | None = None) -> list[Listed]:
    """The newest runs that match, and that `keep` accepts, as they are seen now. Only the last page is short."""
    query, seen = replace(query, space="run"), Lister(reader, engine).seen

    def matches(each: Listed) -> bool:
        has_status = not query.statuses or each.summary.status in query.statuses
        return has_status and (each.summary.attention or not query.attention) and (keep is None or keep(each))

    found: dict[int, Listed] = {}
    for each in filter(matches, map(seen, paging.all_heads(reader.search, query))):
        found[each.head.serial] = each
        if len(found) == query.limit:
            break
    if query.statuses or query.attention:  # an owned run may be stalled or orphaned, whatever its listing says
        owned = paging.all_heads(reader.search, replace(query, statuses=(), attention=False, owned=True, limit=1000))
        found |= {each.head.serial: each for each in map(seen, owned) if matches(each)}
    return [found[serial] for serial in sorted(found, reverse=True)[: query.limit]]


async def every_run(engine: Engine, query: Query) -> list[Listed]:
    found: list[Listed] = []
    while True:
        some = await engine.read(lambda reader: page(reader, engine, query))  # noqa: B023
        found += some
        if len(some) < query.limit:
            return found
        query = replace(query, before=some[-1].head.serial)


def parse_statuses(status: Any) -> list[str]:
    """None stands for every status, and gives no names. An empty list is refused, lest it select every run."""
    if status is None:
        return []
    names = list(status) if isinstance(status, Iterable) and not isinstance(status, str) else [status]
    if unknown := [name for name in names or [status] if name not in list(Status)]:
        raise Invalid(f"There is no status {unknown[0]!r}. Use one of: {', '.join(Status)}.")
    return [str(name) for name in names]
