"""What `surefoot runs` reads and prints: the runs, most urgent first, and why any are not being taken."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace
from rich.cells import cell_len
from rich.text import Text

from surefoot.api import describe, overview
from surefoot.api.client import Client
from surefoot.cli import words
from surefoot.cli.common import plain
from surefoot.core import labels
from surefoot.core.status import BY_URGENCY, urgency
from surefoot.store.contract import Query, Reader

_WIDEST_COLUMN = 40


def most_urgent(client: Client, query: Query, limit: int | None) -> list[describe.Listed]:
    if limit is None:
        return sorted(client.every_run(query), key=lambda each: urgency(each.summary))

    def read(reader: Reader) -> list[describe.Listed]:
        found: dict[int, describe.Listed] = {}
        for attention in (True, False):
            for rank in BY_URGENCY:
                statuses = [status.value for status in rank if status in (query.statuses or rank)]
                if statuses and len(found) < limit:
                    narrowed = replace(query, statuses=statuses, attention=attention, limit=limit)
                    found |= {each.head.serial: each for each in client.page(reader, narrowed)}
        return list(found.values())[:limit]

    return client.read(read)


def table(runs: list[describe.Listed], now: float, *, tenants: bool) -> Iterator[Text]:
    rows = [[Text(title, "dim") for title in ("TENANT", "RUN", "WORKFLOW", "STATUS", "CHANGED", "")]]
    for head, summary in runs:
        cells = [plain(head.key.tenant), plain(head.key.name, "bold" * summary.attention), plain(summary.workflow)]
        cells += [words.status_text(summary.status), Text(f"{words.span(now - summary.changed)} ago", "dim")]
        tags = labels.as_words(labels.from_text(summary.labels))
        reason = plain(summary.reason, "" if summary.attention else "dim")
        generation = Text(f"generation {summary.generation:,}" * (summary.generation > 1), "dim")
        rows.append([*cells, Text("  ").join(each for each in (reason, generation, plain(tags, "dim cyan")) if each)])
    rows = [row if tenants else row[1:] for row in rows]
    widths = [min(max(cell_len(cell.plain) for cell in column), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    for row in rows:
        line = Text()
        for cell, width in zip(row, widths, strict=True):
            line.append_text(cell).append(" " * (max(width - cell_len(cell.plain), 0) + 2))
        line.rstrip()
        yield line


def totals(reader: Reader) -> Counter[str]:
    """The number of runs in each tenant."""
    found: Counter[str] = Counter()
    for (tenant, status), count in reader.counts().items():
        found[tenant] += count if status else 0
    return +found


def about_other_tenants(totals: Counter[str], tenant: str) -> list[Text]:
    elsewhere = totals.total() - totals[tenant]
    return [Text(f"Other tenants have {words.counted(elsewhere, 'run')}. See them with --all-tenants.")] * bool(
        elsewhere
    )


def about_workers(reader: Reader, client: Client, tenant: str | None) -> list[Text]:
    queues = overview.limits(reader, tenant, only_busy=True)
    return list(map(line, [*overview.workers(reader, client), *overview.backlog(reader, client, tenant), *queues]))


def line(said: overview.Line) -> Text:
    return plain(said.text, "yellow" if said.is_worrying else "dim")
