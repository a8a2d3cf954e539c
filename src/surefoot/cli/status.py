"""`surefoot status`."""

import math
from collections.abc import Iterator

import msgspec
from rich.text import Text

from surefoot.api import overview
from surefoot.api.overview import Cause, Chart, Line, Overview
from surefoot.cli import listing, words
from surefoot.cli.common import (
    AllTenantsOption,
    JsonOption,
    StoreOption,
    TenantOption,
    console,
    open_client,
    plain,
    print_json,
)
from surefoot.core import budgets
from surefoot.core.status import BY_URGENCY

_BARS = "·▁▂▃▄▅▆▇█"


def status(
    all_tenants: AllTenantsOption = False,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Show the counts, what needs a person and why, the workers, the limits, and the last day."""
    client = open_client(store, tenant)
    seen = client.read(lambda reader: overview.read(reader, client, None if all_tenants else tenant))
    if json:
        print_json(msgspec.to_builtins(seen))
        return
    elsewhere = [] if all_tenants else listing.about_other_tenants(client.read(listing.totals), tenant)
    console().print(Text("\n").join([*_lines(seen), *elsewhere]))


def _lines(seen: Overview) -> Iterator[Text]:
    statuses = [status for rank in BY_URGENCY for status in rank if seen.counts[status]]
    counts = Text(", ").join(Text.assemble(f"{seen.counts[each]:,} ", words.status_text(each)) for each in statuses)
    yield Text.assemble((words.counted(sum(seen.counts.values()), "run"), "bold"), ": " * bool(statuses), counts)
    yield Text("\nNeeds a person" if seen.causes else "\nNothing needs a person.", "bold")
    yield from (_cause(each, seen.now) for each in seen.causes)
    if seen.more_causes:
        yield Text(f"  And {words.counted(seen.more_causes, 'more cause')}; `surefoot runs` lists the runs.", "dim")
    yield Text("\nWorkers" if seen.workers else "\nNo worker is running.", "bold")
    yield from map(_indented, seen.workers + seen.backlog)
    for title, lines in {"Limits": seen.limits, "Schedules": seen.schedules, "Alerts": seen.alerts}.items():
        if lines:
            yield Text(f"\n{title}", "bold")
            yield from map(_indented, lines)
    yield from _chart(seen.chart)
    if seen.chart.spent:
        yield Text("\nSpent, by the runs that were active in the last day", "bold")
    yield from (plain(f"  {workflow}: {budgets.in_words(spent)}") for workflow, spent in seen.chart.spent.items())


def _indented(line: Line) -> Text:
    return Text("  ") + listing.line(line)


def _cause(cause: Cause, now: float) -> Text:
    runs = plain(f"  {words.counted(cause.runs, 'run')} of {cause.workflow} {words.verb(cause.status, cause.runs)} ")
    since = f" since {words.recent(cause.since, now)}"
    due = f" The first wakes at {words.recent(cause.due, now)}." if cause.due and cause.due > now else ""
    why = words.after_status(cause.cause).rstrip(".")
    return Text.assemble(runs, words.status_text(cause.status), plain(why), (f",{since}.{due}", "dim"))


def _chart(chart: Chart) -> Iterator[Text]:
    rows = {status: counts for status, counts in chart.series.items() if any(counts)}
    if rows:
        yield Text(f"\nEnded or parked, by the hour since {words.moment(chart.start, '%Y-%m-%d %H:%M')}", "bold")
    for status, counts in rows.items():
        bars = "".join(_BARS[math.ceil(count / max(counts) * (len(_BARS) - 1))] for count in counts)
        yield Text.assemble(f"  {status:<10}", (bars, words.COLOURS[status]), f"  {sum(counts):,}")
