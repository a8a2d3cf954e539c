"""The commands that look at runs: `runs`, `show` and `watch`."""

from dataclasses import replace
from typing import Annotated

import typer
from rich.text import Text

from surefoot.api.watch import POLICIES
from surefoot.cli import listing, live
from surefoot.cli.common import (
    AllTenantsOption,
    JsonOption,
    LabelOption,
    RunArgument,
    StatusOption,
    StoreOption,
    TenantOption,
    WorkflowOption,
    console,
    open_client,
    plain,
    print_json,
    select,
    warn,
)
from surefoot.cli.target import Target, open_target
from surefoot.cli.timeline import Printer
from surefoot.core.errors import Invalid

_ROWS = 50


def runs(
    status: StatusOption = None,
    workflow: WorkflowOption = None,
    label: LabelOption = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="Only the run that sent the effect with this key.")
    ] = None,
    prefix: Annotated[str | None, typer.Option(metavar="TEXT", help="Only ids that begin with this.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0, max=10**9, metavar="N", help=f"The most to list; 0 for all. Default: {_ROWS}, or all JSON."
        ),
    ] = None,
    all_tenants: AllTenantsOption = False,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """List runs, with those that need a person first."""
    selection = replace(
        select(None if all_tenants else tenant, status, workflow, label), prefix=prefix or None, key=key
    )
    most = (None if json else _ROWS) if limit is None else limit or None
    client = open_client(store, tenant)
    query = client.read(selection.query)
    found = listing.most_urgent(client, query, most and most + 1)
    shown, is_cut = found[:most], most is not None and len(found) > most
    if json:
        listing.print_as_json(shown)
        if is_cut:
            warn(f"These are only the first {most:,} runs. Leave out --limit for them all.")
        return

    totals = client.read(listing.totals)
    is_filtered = bool(status or prefix or workflow or key or label)
    notes = []
    if is_cut:
        total = "that match" if is_filtered else f"of {totals.total() if all_tenants else totals[tenant]:,} runs"
        notes.append(Text(f"Showing the first {most:,} {total}. See more with --limit, --status or --prefix."))
    notes += [] if all_tenants else listing.about_other_tenants(totals, tenant)
    notes += client.read(lambda reader: listing.about_workers(reader, client, query.tenant))
    if shown and shown[0].summary.attention:
        top = shown[0].head.key
        first = Target(client.in_tenant(top.tenant), top.name, store is not None)
        notes.append(Text.assemble("See what the first needs with: ", plain(first.command("show"), "cyan")))
    out, where = console(), "" if all_tenants else f" in tenant {tenant!r}"
    none = plain(f"No runs{' match' * is_filtered}{where}.")
    out.print(listing.table(shown, client.now(), tenants=all_tenants) if shown else none)
    if notes:
        out.print(Text("\n").join([Text(), *notes]))


def show(
    run: RunArgument,
    all: Annotated[bool, typer.Option("--all", help="Leave out no call, and shorten no value.")] = False,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Show a run's timeline, and what it needs next."""
    target = open_target(run, store, tenant)
    printer = Printer(target, whole=all)
    seen = target.client.read(target.client.loader(run, None if json else printer.timeline.on_event).look)
    if json:
        print_json(seen.describe())
    verified = seen.verified()
    if not json:
        console().print(Text("\n").join(printer.lines(seen, verified)))


def watch(
    run: RunArgument,
    after: Annotated[int, typer.Option(min=0, metavar="CURSOR", help="Go on from an update that --json gave.")] = 0,
    updates: Annotated[str, typer.Option(metavar="|".join(POLICIES), help="Which updates to print.")] = "milestones",
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: Annotated[bool, typer.Option("--json", help="Print each update as a line of JSON.")] = False,
) -> None:
    """Follow a run until it ends. Leaving with Ctrl-C does nothing to the run."""
    if updates not in POLICIES:
        raise Invalid(f"--updates must be one of {', '.join(POLICIES)}, but it is {updates!r}.")
    target = open_target(run, store, tenant)
    ticks = live.follow(target, after, updates)
    if json:
        live.as_json_lines(ticks)
    else:
        live.as_text(target, ticks)
