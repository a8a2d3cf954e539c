"""`surefoot verify` and `surefoot prune`."""

import contextlib
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from surefoot.admin import event_files, staging
from surefoot.admin.formats.cloudevents import HeadLine
from surefoot.admin.pruning import USUAL_DAYS, Decision, Pruner
from surefoot.admin.verifying import Finding, Verification
from surefoot.api.client import Client
from surefoot.cli.common import (
    JsonOption,
    LabelOption,
    StatusOption,
    StoreOption,
    TenantOption,
    WorkflowOption,
    client_for,
    console,
    open_client,
    plain,
    print_json,
    select,
    warn,
)
from surefoot.cli.meter import Meter
from surefoot.cli.transfer import AnyTenantOption, NamesArgument, opened
from surefoot.cli.words import counted
from surefoot.core.chain import Key, Link
from surefoot.core.errors import Blocked, Invalid, NotFound, StoreDamaged, StoreError
from surefoot.store.contract import Query, Store

_UNITS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_MOST_LISTED = 20


def verify(
    names: NamesArgument = None,
    head: Annotated[
        str | None,
        typer.Option(metavar="FILE|REVISION:HASH", help="Heads kept elsewhere, which the store must have reached."),
    ] = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Rebuild listings, indexes and checkpoints.")] = False,
    store: StoreOption = None,
    tenant: AnyTenantOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every event, head and checkpoint. With no NAME: the whole store. Exit 1 if anything is damaged."""
    client = client_for(store, "default" if tenant is None else tenant)
    with Meter("Verified") as meter:
        checked = Verification(client.place.engine, tenant, names or (), rebuild=rebuild, progress=meter)
        try:
            client.open(create=False)
            if head is not None:
                checked.compare(_kept_heads(client, head, tenant, names or []))
            checked.examine(must_exist=head is None)
        except StoreDamaged as error:
            checked.findings.append(Finding("damage", str(error)))
    if tenant is not None and not (checked.runs or checked.streams or checked.findings):
        raise NotFound(f"Tenant {tenant!r} has no runs or streams to verify. Check --tenant.")
    if as_json:
        counts = {"runs": checked.runs, "streams": checked.streams, "events": checked.events, "heads": checked.heads}
        print_json({"ok": checked.is_sound, **counts, "findings": [_finding(each) for each in checked.findings]})
    else:
        _print_verification(checked)
    if not checked.is_sound:
        raise typer.Exit(1)


def _kept_heads(client: Client, given: str, tenant: str | None, names: list[str]) -> Iterator[tuple[Key, Link]]:
    if spelled := re.fullmatch(r"([0-9]{1,10}):([0-9a-fA-F]{32})", given):
        if len(names) != 1:
            raise Invalid("--head REVISION:HASH is the head of one stream or run. Name it.")
        keys = [Key(tenant or "default", "stream", names[0]), Key(tenant or "default", "run", names[0])]
        found = client.read(lambda reader: reader.heads(keys))
        yield next((key for key in keys if key in found), keys[0]), Link(int(spelled[1]), bytes.fromhex(spelled[2]))
        return
    if re.fullmatch(r"[0-9]+:\w*", given):
        raise Invalid("--head REVISION:HASH takes all 32 hexadecimal digits of the hash. See `surefoot streams`.")
    unseen, count, only = set(names), 0, tenant or ("default" if names else None)
    for kept in _heads_in(given):
        if (not names or kept.key.name in names) and only in (None, kept.key.tenant):
            unseen.discard(kept.key.name)
            count += 1
            yield kept.key, kept.link
    if unseen or not count:
        subject = f" for {min(unseen)!r}" if unseen else " for this tenant" if tenant else ""
        raise Invalid(f"The file given to --head holds no head{subject}. Write heads with `surefoot export --heads`.")


def _heads_in(path: str) -> Iterator[HeadLine]:
    with opened(path) as (file, label):
        try:
            lines = (line for _, line in staging.framed(event_files.read_rows(file, label)))
            yield from (line for line in lines if isinstance(line, HeadLine))
        except Blocked as incomplete:  # exit 1 would say that the store is damaged
            raise Invalid(str(incomplete)) from None


def _finding(finding: Finding) -> dict[str, Any]:
    key = finding.key._asdict() if finding.key else dict.fromkeys(Key._fields)
    return {"kind": finding.kind, **key, "revision": finding.revision, "message": finding.message}


def _subject(key: Key) -> str:
    return str(key) + ("" if key.tenant == "default" else f" of tenant {key.tenant!r}")


_LABELS = {
    "damage": ("Damaged", "bold red"),
    "derived": ("Out of date", "yellow"),
    "rebuilt": ("Rebuilt", "green"),
    "note": ("Note", "cyan"),
}


def _print_verification(checked: Verification) -> None:
    out = console()
    for finding in checked.findings:
        label, style = _LABELS[finding.kind]
        subject = f"{_subject(finding.key)}: " if finding.key else ""
        out.print(plain(f"{label}: ", style) + plain(subject + finding.message))
    kinds = Counter(finding.kind for finding in checked.findings)
    kept = f", and {counted(checked.heads, 'kept head')}" if checked.heads else ""
    totals = (
        f"{counted(checked.events, 'event')} in {counted(checked.runs, 'run')} and {counted(checked.streams, 'stream')}"
    )
    out.print(f"Verified {totals}{kept}: {'no damage' if not kinds['damage'] else counted(kinds['damage'], 'fault')}.")
    if kinds["damage"]:
        out.print("Restore a backup, or import an export.")
    if kinds["derived"]:
        out.print("Derived data is out of date. Run this command again with --rebuild.")


def parse_age(text: str) -> float:
    """A bare `m` is refused: someone who meant months would lose all but the last minutes."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(min|[shdw])(?:(?:ay|our|eek|econd|ute)s?)?|0", text)
    if found is None:
        raise Invalid(f"--older-than takes a number and a unit (s, min, h, d or w), such as 30d, but it is {text!r}.")
    return float(found[1]) * _UNITS[found[2]] if found[1] else 0.0


def prune(
    names: NamesArgument = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help=f"Such as 12h or 90d. Default: {USUAL_DAYS}d; with a NAME, only for events with ids."
        ),
    ] = None,
    history: Annotated[
        bool,
        typer.Option(
            "--history", help="Prune only events behind a checkpoint (forgetting their ids), and earlier generations."
        ),
    ] = False,
    status: StatusOption = None,
    workflow: WorkflowOption = None,
    label: LabelOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    all_tenants: Annotated[bool, typer.Option("--all-tenants", help="Prune every tenant.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete the events of finished runs. Each id is kept, so that it is never run again."""
    age = None if older_than is None else parse_age(older_than)
    if names and all_tenants:
        raise Invalid("A NAME belongs to one tenant. Use --tenant instead of --all-tenants.")
    if (names or history) and (status or workflow is not None or label):
        raise Invalid("--label, --workflow and --status select runs, so they go with neither a NAME nor --history.")
    chosen = select(None if all_tenants else tenant, status, workflow, label)
    query = Query(chosen.tenant, workflow=chosen.workflow, labels=chosen.labels, statuses=chosen.statuses)
    engine = open_client(store, tenant).place.engine
    with Meter("Checked") as meter:
        pruner = Pruner(engine, age, by_name=bool(names), history=history, dry_run=dry_run, progress=meter)
        named = pruner.these(tenant, names) if names else []
        report = _tally(named or pruner.everything(query))
    # Handlers serve every tenant, so only a prune of the whole store forgets them.
    for row in pruner.handlers() if all_tenants and not (history or status or workflow is not None or label) else ():
        report.setdefault("handlers", []).append(row.handler._asdict() | {"alerts": row.alerts})
    if report["events"] and not dry_run:
        _erase_leftovers(engine.store)
    if as_json:
        print_json({"dry_run": dry_run, **report})
    else:
        _print_pruning(report, "stream" if history else "run", dry_run)
    if report["damaged"] or any(each.is_named and each.action == "keep" for each in named):
        raise typer.Exit(1)


def _erase_leftovers(store: Store) -> None:
    """The pruning stands either way."""
    with contextlib.suppress(StoreError):
        if store.compact():
            return
    command = shlex.join(["sqlite3", store.label, "VACUUM; PRAGMA wal_checkpoint(TRUNCATE)"])
    warn(
        "Copies of pruned data may still be in the store's files, because it is large, busy or short of space. "
        f"To erase them, run this while it is idle: {command}"
    )


def _tally(decisions: Iterable[Decision]) -> dict[str, Any]:
    """Counts, with the first few names, so that memory stays bounded."""
    report: dict[str, Any] = {"pruned": 0, "events": 0, "ids": 0, "kept": 0, "damaged": 0, "examples": []}
    for each in decisions:
        if each.action == "prune" and not each.events:
            continue
        outcome = {"prune": "pruned", "keep": "kept", "damaged": "damaged"}[each.action]
        report[outcome] += 1
        report["events"] += each.events
        report["ids"] += each.ids
        if report[outcome] <= _MOST_LISTED:
            behind = f"up to revision {each.floor.revision}" if each.floor else ""
            report["examples"].append({"outcome": outcome, **each.head.key._asdict(), "reason": each.reason or behind})
    return report


def _print_pruning(report: dict[str, Any], noun: str, dry_run: bool) -> None:
    out = console()
    verbs = {"pruned": "Would prune" if dry_run else "Pruned", "kept": "Kept", "damaged": "Kept damaged"}
    for outcome, verb in verbs.items():
        examples = [each for each in report["examples"] if each["outcome"] == outcome]
        for each in examples:
            subject = _subject(Key(each["tenant"], each["space"], each["name"]))
            out.print(plain(": ".join(filter(None, (f"{verb} {subject}", each["reason"])))))
        if report[outcome] > len(examples):
            out.print(f"{verb} {report[outcome] - len(examples):,} more.")
    for each in report.get("handlers", ()):
        handler = f"the handler {each['workflow']} for {each['kind']!r}, and its {counted(each['alerts'], 'alert')}"
        out.print(plain(f"{'Would forget' if dry_run else 'Forgot'} {handler}: no worker has it any more."))
    kept = report["kept"] + report["damaged"]
    out.print(
        f"{verbs['pruned']} {counted(report['events'], 'event')} of {counted(report['pruned'], noun)}; kept {kept:,}."
    )
    if report["ids"]:
        forgot = f"{'would forget' if dry_run else 'forgot'} {counted(report['ids'], 'id')}"
        out.print(f"That {forgot}: a write that repeats one is applied again.")
