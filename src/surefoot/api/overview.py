"""A store on one screen, for `surefoot status` and the desk's first page. Each part is a field with its function."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import msgspec

from surefoot.api import scheduler
from surefoot.api.client import Client
from surefoot.api.selection import MOST_OWNED, cause_of, count_by_status, stated_reason
from surefoot.core import budgets, words
from surefoot.core.errors import Blocked, Conflict, Invalid
from surefoot.core.events import Amounts
from surefoot.core.permits import HELD, INVITED, WAITING
from surefoot.core.schedules import Entry
from surefoot.core.status import FROZEN_AFTER, RANKS, Status, why_not_taken
from surefoot.store.contract import Query, Reader, ReasonCount

CHARTED = (Status.SUCCEEDED, Status.CANCELLED, Status.FAILED, Status.BLOCKED, Status.UNKNOWN)

_HOURS_CHARTED = 24
_MOST_CAUSES = 20
_ENTRIES_COUNTED = 100
_OVERDUE_SECONDS = 5.0


class Cause(msgspec.Struct):
    """Runs of one workflow that need a person for the same reason."""

    status: str
    workflow: str
    cause: str
    runs: int
    since: float
    due: float | None  # when a worker next takes one of them: at a timeout, or for another try


class Line(msgspec.Struct):
    text: str
    is_worrying: bool


class Chart(msgspec.Struct):
    """Runs that are ended or parked now, by when they last changed, and what all that changed since `start` spent."""

    start: float
    step: float
    series: dict[str, list[int]]
    spent: dict[str, Amounts]  # by workflow


class Overview(msgspec.Struct):
    now: float
    counts: dict[str, int]
    causes: list[Cause]
    more_causes: int
    workers: list[Line]
    backlog: list[Line]
    limits: list[Line]
    schedules: list[Line]
    alerts: list[Line]
    chart: Chart


class _Group(NamedTuple):
    status: str
    workflow: str
    cause: str


def read(
    reader: Reader,
    client: Client,
    tenant: str | None,
    stored: dict[tuple[str, str], int] | None = None,
    chart: Chart | None = None,
) -> Overview:
    """Only listings are read. The chart reads them all, so a caller that polls may pass a recent one."""
    now, causes = client.now(), _causes(reader, client, tenant)
    return Overview(
        now,
        count_by_status(reader, client, Query(tenant), stored),
        causes[:_MOST_CAUSES],
        len(causes[_MOST_CAUSES:]),
        list(workers(reader, client)),
        list(backlog(reader, client, tenant)),
        list(limits(reader, tenant)),
        list(schedules(reader, tenant, now)),
        list(alerts(reader, now)),
        chart or _chart(reader, tenant, now),
    )


def _causes(reader: Reader, client: Client, tenant: str | None) -> list[Cause]:
    owned = [
        ReasonCount(each.summary.status, each.summary.workflow, stated_reason(each), 1, each.summary.changed, None)
        for each in client.page(reader, Query(tenant, owned=True, limit=MOST_OWNED))
        if each.summary.attention
    ]
    groups: dict[_Group, list[ReasonCount]] = {}
    for row in reader.reasons(tenant) + owned:
        groups.setdefault(_Group(row.status, row.workflow, cause_of(row.reason)), []).append(row)
    causes = [
        Cause(
            *group,
            sum(row.runs for row in rows),
            min(row.oldest for row in rows),
            min((row.due for row in rows if row.due is not None), default=None),
        )
        for group, rows in groups.items()
    ]
    return sorted(causes, key=lambda each: (RANKS.get(each.status, 0), -each.runs, each.since))


def workers(reader: Reader, client: Client) -> Iterator[Line]:
    for id, worker in client.workers(reader).items():
        is_frozen = worker.idle_for > FROZEN_AFTER
        state = f"is alive but has taken no work for {words.span(worker.idle_for)}" if is_frozen else "is taking work"
        text = f"The worker in {words.process(id)} {state}, with {worker.busy} of {worker.concurrency} places in use."
        if worker.abandoned_threads:
            text += f" It has {words.counted(worker.abandoned_threads, 'abandoned thread')} still running."
        yield Line(text, is_frozen or worker.abandoned_threads > 0)


def backlog(reader: Reader, client: Client, tenant: str | None) -> Iterator[Line]:
    live, now = list(client.workers(reader).values()), client.now()
    for workflow, count, since in reader.backlog(tenant):
        cause = why_not_taken(workflow, live)
        waiting = f"{words.counted(count, 'run')} of {workflow} {'is' if count == 1 else 'are'} ready to go on"
        yield Line(f"{waiting}{cause and ': ' + cause}. The oldest has waited {words.span(now - since)}.", bool(cause))


def limits(reader: Reader, tenant: str | None, *, only_busy: bool = False) -> Iterator[Line]:
    """The numbers are the store's. What holds and waits is counted in the tenant, over all keys."""
    totals = reader.limits().totals(tenant)
    for name, limit in reader.limits().numbers().items():
        waiting = {kind: totals.get((name, kind, WAITING), 0) for kind in ("concurrency", "rate", "max_unknown")}
        waiting["rate"] += totals.get((name, "rate", INVITED), 0)  # those at the front are told their time in advance
        held, unknown = (totals.get((name, kind, HELD), 0) for kind in ("concurrency", "max_unknown"))
        reserved = totals.get((name, "concurrency", INVITED), 0)
        bounds = [
            f"{limit.concurrency:,} at once" if limit.concurrency else "",
            f"{limit.rate:,} in {limit.per:,g} s" if limit.rate else "",
            f"{limit.max_unknown:,} unknown" if limit.max_unknown else "",
        ]
        uses = [
            f"{held:,} holding" if limit.concurrency else "",
            f"{reserved:,} reserved" if reserved else "",
            f"{unknown:,} unknown" if limit.max_unknown else "",
            f"{sum(waiting.values()):,} waiting",
        ]
        text = f"The limit {name!r} ({', '.join(filter(None, bounds))}): {', '.join(filter(None, uses))}."
        if reserved and waiting["concurrency"]:
            text += " A place stays reserved until its run goes on or is cancelled; `show` on a waiting run names it."
        if is_shut := waiting["max_unknown"] > 0:
            text += " Nothing new is sent until unknown effects are settled."
        if any(waiting.values()) or not only_busy:
            yield Line(text, is_shut)


def schedules(reader: Reader, tenant: str | None, now: float) -> Iterator[Line]:
    for head in sorted(scheduler.records(reader, tenant), key=lambda each: each.key):
        try:
            yield _schedule(scheduler.recent_entries(reader, head, _ENTRIES_COUNTED), now)
        except (Blocked, Conflict, Invalid) as error:
            yield Line(str(error), True)


def _schedule(entries: list[Entry], now: float) -> Line:
    last, tick = entries[-1], entries[-1].next_tick
    text = f"{last.workflow} runs at {last.schedule.cron!r} ({last.schedule.zone})."
    is_overdue = tick is not None and now - tick > _OVERDUE_SECONDS
    if tick is not None:
        at = f"{last.schedule.local(tick):%Y-%m-%d %H:%M}"
        text += f" No worker has seen to the tick of {at}." if is_overdue else f" Its next tick is at {at}."
    counts: Counter[str] = Counter()
    for entry in entries:
        counts[entry.outcome] += entry.ticks
    told = [f"{counts[each]:,} {each}" for each in ("started", "skipped", "missed") if counts[each]]
    text += f" Recent ticks: {', '.join(told)}." if told else ""
    text += f" Queued: {len(last.queue)}." if last.queue else ""
    text += f" The last was {last.outcome}: {last.reason.rstrip('.')}." if last.reason else ""
    warning = last.warning(now)
    return Line(f"{text} {warning}".rstrip(), is_overdue or bool(last.reason or warning))


def alerts(reader: Reader, now: float) -> Iterator[Line]:
    """Handlers serve every tenant, so these lines are the store's."""
    store_now = reader.now()
    for (workflow, is_gone), group in groupby(
        sorted(reader.alerts().handlers(), key=lambda row: (row.handler.workflow, row.until < store_now)),
        lambda row: (row.handler.workflow, row.until < store_now),
    ):
        rows = list(group)
        text = f"{workflow} is started on {', '.join(row.handler.kind for row in rows)}."
        text += " No running worker has this handler." if is_gone else ""
        waited = now - min((row.oldest for row in rows if row.oldest is not None), default=now)
        if waited > _OVERDUE_SECONDS or (is_gone and any(row.alerts for row in rows)):
            count = words.counted(sum(row.alerts for row in rows), "alert")
            text += f" Not started yet: {count}, the oldest for {words.span(waited)}."
        yield Line(text, is_gone or waited > _OVERDUE_SECONDS)


def _chart(reader: Reader, tenant: str | None, now: float) -> Chart:
    start = (math.floor(now / 3600) + 1 - _HOURS_CHARTED) * 3600.0
    series = {status.value: [0] * _HOURS_CHARTED for status in CHARTED}
    changes = reader.changes(tenant, start, 3600.0)
    for each in changes:
        if each.status in series:
            series[each.status][min(each.period, _HOURS_CHARTED - 1)] += each.runs  # another host's clock may be ahead
    spending = ((each.workflow, each.spent) for each in changes if each.spent for _ in range(each.runs))
    return Chart(start, 3600.0, series, budgets.by_workflow(spending))
