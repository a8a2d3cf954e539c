"""What `surefoot runs` reads and prints: the runs, most urgent first, and why any are not being taken."""

import json
import sys
from collections import Counter
from itertools import chain, repeat

from msgspec.structs import replace
from rich.cells import cell_len
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from surefoot.api import describe, overview
from surefoot.api.client import Client
from surefoot.cli import words
from surefoot.cli.common import plain, print_json, printable
from surefoot.core import labels, report
from surefoot.core.status import BY_URGENCY, urgency
from surefoot.store.contract import Query, Reader

Cell = tuple[str, str]  # its text and style

_TITLES = ("TENANT", "RUN", "WORKFLOW", "STATUS", "CHANGED")
_WIDEST_COLUMN = 50  # the id of an effect's reversal fits
_RUNS_A_BATCH = 50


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


def print_as_json(runs: list[describe.Listed]) -> None:
    """One array, written a batch at a time, since the whole of it takes several times the memory of the runs."""
    if sys.stdout.isatty():
        return print_json([report.listed(*each) for each in runs])
    print("[", end="")
    for start in range(0, len(runs), _RUNS_A_BATCH):
        batch = json.dumps([report.listed(*each) for each in runs[start : start + _RUNS_A_BATCH]])
        print(", " if start else "", batch[1:-1], sep="", end="")
    print("]", flush=True)


def table(runs: list[describe.Listed], now: float, *, tenants: bool) -> Segments:
    """As segments, which Rich prints several times faster than `Text`."""
    rows = [[(title, "dim") for title in _TITLES], *(_cells(each, now) for each in runs)]
    rows = [[(printable(text), style) for text, style in (row if tenants else row[1:])] for row in rows]
    widths = [min(max(cell_len(text) for text, _ in column), _WIDEST_COLUMN) for column in zip(*rows, strict=False)]
    segments = []
    for row in rows:
        for (text, style), width in zip(row, chain(widths, repeat(0)), strict=False):
            segments += [Segment(text, Style.parse(style)), Segment(" " * (max(width - cell_len(text), 0) + 2))]
        segments[-1] = Segment.line()
    return Segments(segments)


def _cells(run: describe.Listed, now: float) -> list[Cell]:
    """One for each title, and then any remarks."""
    key, summary = run.head.key, run.summary
    remarks = [
        (summary.reason, "" if summary.attention else "dim"),
        (f"generation {summary.generation:,}" if summary.generation > 1 else "", "dim"),
        (labels.as_words(labels.from_text(summary.labels)), "dim cyan"),
    ]
    return [
        (key.tenant, ""),
        (key.name, "bold" if summary.attention else ""),
        (summary.workflow, ""),
        (summary.status, words.COLOURS.get(summary.status, "")),
        (f"{words.span(now - summary.changed)} ago", "dim"),
        *(each for each in remarks if each[0]),
    ]


def totals(reader: Reader) -> Counter[str]:
    """The number of runs in each tenant."""
    found: Counter[str] = Counter()
    for (tenant, status), count in reader.counts().items():
        found[tenant] += count if status else 0
    return +found


def about_other_tenants(totals: Counter[str], tenant: str) -> list[Text]:
    if elsewhere := totals.total() - totals[tenant]:
        return [Text(f"Other tenants have {words.counted(elsewhere, 'run')}. See them with --all-tenants.")]
    return []


def about_workers(reader: Reader, client: Client, tenant: str | None) -> list[Text]:
    queues = overview.limits(reader, tenant, only_busy=True)
    return list(map(line, [*overview.workers(reader, client), *overview.backlog(reader, client, tenant), *queues]))


def line(said: overview.Line) -> Text:
    return plain(said.text, "yellow" if said.is_worrying else "dim")
