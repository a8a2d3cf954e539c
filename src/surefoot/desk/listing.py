"""The list of runs: what needs a person comes first."""

from collections import Counter
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated

import msgspec

from surefoot.api import describe
from surefoot.api.client import Client
from surefoot.core import report
from surefoot.core.limits import check_id
from surefoot.core.status import BY_URGENCY, Status
from surefoot.desk.source import Ask, Json, PageSize, Source
from surefoot.store import is_url
from surefoot.store.contract import Query, Reader

_OWNED_RECOUNTED = 2000


class RunsAsk(Ask):
    attention: bool = False
    status: Status | None = None
    search: str = ""
    page: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]\.[0-9]{1,18}\Z")] | None = None
    limit: PageSize = 50


def store_name(source: Source) -> str:
    label = source.home.label
    return label if is_url(label) else PurePath(label).name


def runs(reader: Reader, source: Source, ask: RunsAsk) -> Json:
    tenant, client = source.tenant_filter(ask), source.home
    search = check_id(ask.search, "search text") if ask.search else None
    query = Query(tenant, contains=search, attention=ask.attention)
    groups = [(ask.status,)] if ask.status else BY_URGENCY if ask.attention else [()]
    first, before = map(int, ask.page.split(".")) if ask.page else (0, None)
    found: list[tuple[str, describe.Listed]] = []
    for number, statuses in enumerate(groups):
        if number >= first and len(found) <= ask.limit:
            start = before if number == first else None
            narrowed = replace(query, statuses=list(map(str, statuses)), before=start, limit=ask.limit + 1 - len(found))
            found += [(f"{number}.{each.head.serial}", each) for each in client.page(reader, narrowed)]
    stored = reader.counts()
    return {
        "runs": [report.listed(*each) for _, each in found[: ask.limit]],
        "next": found[ask.limit - 1][0] if len(found) > ask.limit else None,
        "counts": _counts(reader, client, stored, tenant),
        "tenants": tenants(source, stored),
        "workers": len(client.workers(reader)),
        "now": client.now(),
    }


def tenants(source: Source, stored: dict[tuple[str, str], int]) -> list[str]:
    return [source.only_tenant] if source.only_tenant else sorted({tenant for tenant, _ in stored})


def _counts(reader: Reader, client: Client, stored: dict[tuple[str, str], int], tenant: str | None) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for (holder, status), count in stored.items():
        counts[status] += count if tenant in (None, holder) else 0
    # A dead or frozen owner cannot update its listing.
    for head, seen in client.page(reader, Query(tenant, owned=True, limit=_OWNED_RECOUNTED)):
        counts[head.summary.status if head.summary else ""] -= 1
        counts[seen.status] += 1
    return {status.value: counts[status] for status in Status}
