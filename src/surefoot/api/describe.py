"""Runs as a reader sees them: their events, plus the lease, the reported progress and the workers' heartbeats."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from surefoot.core import fold, generations, report
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Invalid, NewerRelease, NotFound
from surefoot.core.events import RunRef
from surefoot.core.listing import Head, Summary
from surefoot.core.run import Run
from surefoot.core.status import Status, WorkerReport, as_seen, damaged, has_stopped, summarize
from surefoot.engine.engine import Engine
from surefoot.engine.history import History, Listener, run_key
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
    is_newer: bool = False  # `run` is None because a newer release wrote it
    has_busy_child: bool = False

    def verified(self) -> Run:
        if self.run is None:
            raise (NewerRelease if self.is_newer else Blocked)(self.summary.reason)
        return self.run

    @property
    def has_stopped(self) -> bool:
        """Whether all its work, and that of the children that a cancel reached, was seen to end."""
        return has_stopped(self.verified()) and not self.has_busy_child

    def describe(self) -> dict[str, Any]:
        if self.run is None:
            return report.listed(self.head, self.summary) | {"damaged": not self.is_newer, "pending": [], "calls": []}
        described: dict[str, Any] = report.describe(self.run, self.head, self.summary, self.now, self.store_now) | {
            "damaged": False
        }
        return described | {"cancel": described["cancel"] | {"stopped": False}} if self.has_busy_child else described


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


def look_cached(reader: Reader, engine: Engine, key: Key) -> RunView:
    """As `look`, but of a long run only the events that this process has not yet verified are read."""
    try:
        history = engine.db.load(reader, key)
    except (Blocked, NewerRelease):
        return look(reader, engine, key)
    return _view(reader, engine, history)


def _view(reader: Reader, engine: Engine, history: History) -> RunView:
    """If the owner is gone, the run is shown as the next owner will find it."""
    assert history.head is not None
    run, now, lost = history.run, engine.system.now(), engine.db.owner_lost(history, reader)
    if lost is not None:
        run = run.fork()
        fold.apply(run, lost, lost.since)
    summary = summarize(run)
    if lost is not None:
        summary = summary._replace(reason="; ".join(filter(None, (summary.reason, "its owner is gone"))))
    workers = list(live_workers(reader, engine).values()) if summary.due is not None else []
    return RunView(history.head, as_seen(summary, history.head, workers, now), run, now, reader.now())


def _busy_descendant(reader: Reader, engine: Engine, run: Run) -> RunRef | None:
    """One of the runs that a cancel reached whose work has not been seen to stop."""
    parents = [run]
    for parent in parents:
        for ref in generations.children_of(parent):
            with contextlib.suppress(NotFound):
                child = look_cached(reader, engine, run_key(ref)).run
                if child is not None and child.start.parent == parent.ref:
                    if child.cancelled_at is not None and not has_stopped(child):
                        return ref
                    parents.append(child)
    return None


class RunLoader:
    """Reads one run again and again, and folds only the events that are new. `listener` is told of each event."""

    def __init__(self, engine: Engine, key: Key, listener: Listener | None = None) -> None:
        self._engine = engine
        self._history = History(key, listener)
        self.is_reusable = True  # false once the run is damaged, or holds an event that the store does not

    @property
    def verified(self) -> int:
        """The last revision that was found sound."""
        return self._history.link.revision

    def look(self, reader: Reader) -> RunView:
        engine, history = self._engine, self._history
        try:
            history.load(reader)
        except (Blocked, NewerRelease) as fault:
            assert history.head is not None
            self.is_reusable, listing = False, history.head.summary
            is_newer = isinstance(fault, NewerRelease)
            summary = listing._replace(reason=str(fault)) if listing and is_newer else damaged(listing, str(fault))
            return RunView(history.head, summary, None, engine.system.now(), reader.now(), is_newer=is_newer)
        view = _view(reader, engine, history)
        self.is_reusable &= view.run is history.run
        if view.summary.status == Status.CANCELLED and (busy := _busy_descendant(reader, engine, view.verified())):
            reason = view.summary.reason or f"cancel requested; the work of run {busy.id!r} has not been seen to stop"
            return view._replace(summary=view.summary._replace(reason=reason), has_busy_child=True)
        return view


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
