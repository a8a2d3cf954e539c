"""The overview, and the list of runs, in which what needs a person comes first."""

import time
from pathlib import PurePath
from typing import Annotated

import msgspec
from msgspec.structs import replace

from surefoot.api import describe, overview
from surefoot.api.selection import EFFECT_KEY, Selection, count_by_status
from surefoot.core import labels, report
from surefoot.core.errors import Invalid
from surefoot.core.status import BY_URGENCY, Status
from surefoot.desk.source import Ask, Json, PageSize, Source
from surefoot.store import is_url
from surefoot.store.contract import Query, Reader

_CHART_SECONDS = 10.0


class Filters(Ask):
    attention: bool = False
    status: Status | None = None
    search: str = ""
    workflow: str | None = None
    label: str | None = None  # KEY=VALUE
    cause: str | None = None

    def selection(self, reader: Reader, source: Source) -> Selection:
        text, tenant = self.search.strip() or None, source.tenant_filter(self)
        wanted = [self.label] if self.label else []
        if text and _is_label_in_use(reader, tenant, text):
            wanted, text = [*wanted, text], None
        key = text if text and EFFECT_KEY.fullmatch(text) else None
        return Selection(
            tenant=tenant,
            statuses=[self.status.value] if self.status else (),
            attention=self.attention,
            workflow=self.workflow,
            labels=labels.parse(wanted),
            text=None if key else text,
            key=key,
            cause=self.cause,
        )


def _is_label_in_use(reader: Reader, tenant: str | None, text: str) -> bool:
    """Otherwise the text is looked for in ids, which may hold a "=" too."""
    try:
        label = labels.parse([text])
    except Invalid:
        return False
    return bool(reader.search(Query(tenant, "run", labels=label, limit=1)))


class RunsAsk(Filters):
    page: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]\.[0-9]{1,18}\Z")] | None = None
    limit: PageSize = 50


def store_name(source: Source) -> str:
    label = source.home.label
    return label if is_url(label) else PurePath(label).name


def tenants(source: Source, stored: dict[tuple[str, str], int]) -> list[str]:
    return [source.only_tenant] if source.only_tenant else sorted({tenant for tenant, _ in stored})


class RunsReader:
    """Serves one request. A live one reads again and again, and looks for an effect's key only the first time."""

    def __init__(self) -> None:
        self._query: Query | None = None

    def __call__(self, reader: Reader, source: Source, ask: RunsAsk) -> Json:
        client, selection = source.home, ask.selection(reader, source)
        query = self._query = self._query or selection.query(reader)
        groups = [(ask.status,)] if ask.status else BY_URGENCY if ask.attention else [()]
        first, before = map(int, ask.page.split(".")) if ask.page else (0, None)
        found: list[tuple[str, describe.Listed]] = []
        for number, statuses in enumerate(groups):
            if number >= first and len(found) <= ask.limit:
                start, room = before if number == first else None, ask.limit + 1 - len(found)
                narrowed = replace(query, statuses=list(map(str, statuses)), before=start, limit=room)
                page = client.page(reader, narrowed, selection.keeps)
                found += [(f"{number}.{each.head.serial}", each) for each in page]
        stored = reader.counts()
        if ask.status or query.attention or ask.page or len(found) > ask.limit:
            counts = count_by_status(reader, client, query, stored)
        else:  # every match is on this page, and a second search would read every listing again
            counts = {status.value: sum(each.summary.status == status for _, each in found) for status in Status}
        return {
            "runs": [report.listed(*each) for _, each in found[: ask.limit]],
            "next": found[ask.limit - 1][0] if len(found) > ask.limit else None,
            "counts": counts,
            "tenants": tenants(source, stored),
            "workers": len(client.workers(reader)),
            "now": client.now(),
        }


class OverviewReader:
    """Serves one request. A live one draws its chart anew only now and then, since that reads every listing."""

    def __init__(self) -> None:
        self._chart: overview.Chart | None = None
        self._charted = 0.0

    def __call__(self, reader: Reader, source: Source, ask: Ask) -> Json:
        if time.monotonic() - self._charted > _CHART_SECONDS:
            self._chart, self._charted = None, time.monotonic()
        stored = reader.counts()
        seen = overview.read(reader, source.home, source.tenant_filter(ask), stored, self._chart)
        self._chart = seen.chart
        return msgspec.structs.asdict(seen) | {"tenants": tenants(source, stored)}
