"""The commands that act on a run: `resolve`, `cancel`, `retry`, `signal`, `approve` and `reject`."""

import sys
import time
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from msgspec import Raw
from rich.text import Text

from surefoot.admin import receipts
from surefoot.admin.formats.notation import Notation
from surefoot.api import bulk
from surefoot.api.bulk import Outcome, Plan, Verb
from surefoot.api.client import Client
from surefoot.api.selection import Selection
from surefoot.cli import advice, words
from surefoot.cli.bulk import Consent, ExpectOption, SomeRunArgument, YesOption, perform
from surefoot.cli.common import (
    JsonOption,
    RunArgument,
    StatusOption,
    StoreOption,
    TenantOption,
    WorkflowOption,
    agrees,
    console,
    open_client,
    plain,
    print_json,
    select,
    warn,
)
from surefoot.cli.target import Target, open_target
from surefoot.cli.transfer import DecimalOption, EncodingOption, MapOption, opened
from surefoot.core import codec, commands, json_schema
from surefoot.core.errors import Conflict, Invalid
from surefoot.core.limits import seconds, shorten
from surefoot.core.run import Run, wait_id
from surefoot.core.status import Status, has_stopped

ByOption = Annotated[str | None, typer.Option("--by", metavar="NAME", help="Who to record. Default: user@host.")]
WaitArgument = Annotated[
    str | None, typer.Argument(metavar="WAIT", help="The wait's name or id. Not needed when only one is open.")
]
_POLL_SECONDS = 0.05


def resolve(
    run: SomeRunArgument = None,
    applied: Annotated[bool, typer.Option("--applied", help="It happened. Do not send it again.")] = False,
    not_applied: Annotated[bool, typer.Option("--not-applied", help="It did not happen. Send it again.")] = False,
    fail: Annotated[bool, typer.Option("--fail", help="Make the call raise, whether or not it happened.")] = False,
    result: Annotated[str | None, typer.Option(metavar="JSON", help="With --applied: what the effect returns.")] = None,
    call: Annotated[int | None, typer.Option(min=1, metavar="N", help="Which call, if several are unknown.")] = None,
    attempt: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Refuse if it has been sent again since this attempt.")
    ] = None,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Kept in the run's history.")] = "",
    file: Annotated[
        str | None, typer.Option("--from", metavar="FILE", help="A provider's keys and receipts: CSV or JSON Lines.")
    ] = None,
    mapped: MapOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    status: StatusOption = None,
    workflow: WorkflowOption = None,
    yes: YesOption = False,
    expect: ExpectOption = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Settle an effect whose outcome is unknown, or many."""
    _check_one_or_many(run, expect, status, workflow, file)
    if applied + not_applied + fail not in ((1,) if file is None else (0, 1)):
        raise Invalid("Say what happened with exactly one of --applied, --not-applied and --fail.")
    if result is not None and (file is not None or not applied):
        raise Invalid("--result goes only with --applied, and not with --from.")
    if (run is None and (call or attempt)) or (file is None and (mapped or decimal or encoding)):
        raise Invalid("--call and --attempt go only with a RUN; --map, --decimal and --encoding only with --from.")
    outcome: Outcome = "not_applied" if not_applied else "fail" if fail else "applied"
    given = {} if result is None else {"result": _parse(result, "--result")}
    if run is not None:
        _resolve_one(open_target(run, store, tenant), outcome, given, call, attempt, note, by, json)
        return
    client, plan = _plan("resolve", store, select(tenant, status, workflow))
    if file is None:
        value = Raw(codec.encode(given["result"], "the result", client.max_value_bytes)) if given else codec.ABSENT
        plan = bulk.with_outcome(plan, outcome, value)
    else:
        with opened(file) as (source, label):
            stated = outcome if applied or not_applied or fail else None
            plan = receipts.match(source.read(), label, mapped or [], Notation(decimal, None, encoding), plan, stated)
    perform(client, "resolve", plan, Consent(yes, expect, by, json), note)


def _resolve_one(
    target: Target,
    outcome: Outcome,
    given: dict[str, Any],
    call: int | None,
    attempt: int | None,
    note: str,
    by: str | None,
    json: bool,
) -> None:
    target.handle.resolve(outcome, call=call, attempt=attempt, note=note, by=by, **given)
    said = {
        "applied": "Resolved as applied. It will not be sent again." + ("" if given else " Its result is None."),
        "not_applied": "Resolved as not applied.",
        "fail": "Resolved as failed. It may still have been applied.",
    }
    _report(target, json, [Text(said[outcome])])


def _check_one_or_many(run: str | None, expect: str | None, *selectors: object) -> None:
    if (run is None) == all(each is None for each in selectors) or (run and expect):
        raise Invalid("Name one RUN, or else select many with --workflow or --status (or, to resolve, --from).")


def _plan(verb: Verb, store: str | None, selection: Selection) -> tuple[Client, Plan]:
    client = open_client(store, selection.tenant or "")
    return client, client.read(lambda reader: bulk.plan(reader, client, verb, selection))


def cancel(
    run: SomeRunArgument = None,
    wait: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait to see one run stop.")] = 2,
    status: StatusOption = None,
    workflow: WorkflowOption = None,
    yes: YesOption = False,
    expect: ExpectOption = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Cancel a run and its children for good, or many."""
    patience = seconds(wait, "--wait", zero=True)
    _check_one_or_many(run, expect, status, workflow)
    if run is None:
        client, plan = _plan("cancel", store, select(tenant, status, workflow))
        perform(client, "cancel", plan, Consent(yes, expect, by, json))
        return
    target = open_target(run, store, tenant)
    target.handle.cancel(by=by)
    if not json:
        console().print("Cancel requested. It will start nothing further.")
    until = time.monotonic() + patience
    while not has_stopped(cancelled := target.run()) and time.monotonic() < until:
        time.sleep(_POLL_SECONDS)
    _report(target, json, advice.after_cancel(cancelled))


def retry(
    run: SomeRunArgument = None,
    status: StatusOption = None,
    workflow: WorkflowOption = None,
    yes: YesOption = False,
    expect: ExpectOption = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Go on from a failed run's failed call, or replay a blocked run again. Or many."""
    _check_one_or_many(run, expect, status, workflow)
    if run is None:
        client, plan = _plan("retry", store, select(tenant, status, workflow))
        perform(client, "retry", plan, Consent(yes, expect, by, json))
        return
    target = open_target(run, store, tenant)
    if warnings := advice.retry_warnings(target):
        console(stderr=True).print(Text("\n").join(warnings))
        if not yes and sys.stdin.isatty() and not agrees("Retry?"):
            raise Invalid("Nothing was retried.")
    target.handle.retry(by=by)
    _report(target, json, [Text("Retried. Finished calls will not be made again.")])


def signal(
    run: RunArgument,
    name: Annotated[str, typer.Argument(metavar="WAIT", help="The wait's name or id.", show_default=False)],
    value: Annotated[str, typer.Argument(metavar="JSON", help="The value that the wait returns.")] = "null",
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Answer a wait. A signal that comes early is kept."""
    parsed = _parse(value, "The signal's value")
    _send(open_target(run, store, tenant), name, parsed, "Answered", by, json)


def approve(
    run: RunArgument,
    name: WaitArgument = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Answer a wait with true."""
    _send(open_target(run, store, tenant), name, True, "Approved", by, json)


def reject(
    run: RunArgument,
    name: WaitArgument = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Answer a wait with false."""
    _send(open_target(run, store, tenant), name, False, "Rejected", by, json)


def _send(target: Target, name: str | None, value: object, verb: str, by: str | None, json: bool) -> None:
    seen = target.run()
    before, name = seen.revision, _only_wait(target) if name is None else name
    _check_type(target, seen, name, value, is_refused=verb != "Answered")
    target.handle.signal(name, value, by=by)
    run = target.run()
    if any(each.revision > before and (each.event.name, each.event.to) == (name, None) for each in run.inbox.values()):
        warn(f"No wait named {name!r} is open. The signal is kept, and will answer the next wait of that name.")
        _report(target, json, [])
    else:
        _report(target, json, [plain(f"{verb} {name!r}.")])


def _check_type(target: Target, run: Run, name: str, value: object, *, is_refused: bool) -> None:
    """A schema may be stricter than its type's own validators, so a value that was typed out is sent all the same."""
    named = [call for call in commands.unanswered_waits(run) if name in (call.site.name, wait_id(call))]
    if not named or (waiting := named[0].waiting) is None or waiting.expects:  # the store checks `expects` itself
        return
    if not json_schema.fits(value, schema := json_schema.recorded(waiting.schema, waiting.expects)):
        takes = f"The wait {name!r} takes {json_schema.in_words(schema)}."
        if is_refused:
            raise Invalid(f"{takes} Answer it with: {target.command('signal', operands=[name, 'JSON'])}")
        warn(f"{takes} This answer will be set aside unless its type accepts it.")


def _only_wait(target: Target) -> str:
    """Its id rather than its name, so that the answer cannot be kept for a later wait if this one ends meanwhile."""
    seen = target.look()
    ids = [wait_id(call) for call in commands.unanswered_waits(seen.verified())]
    if len(ids) == 1:
        return ids[0]
    found = f"{len(ids)} open waits. Name one: {', '.join(map(repr, ids[:10]))}" if ids else "no open wait"
    raise Conflict(f"Run {target.id!r} is {seen.summary.status} and has {found}. See: {target.command('show')}")


def _parse(text: str, what: str) -> Any:
    """Values are typed as `show` prints them, so `{"$bytes": ...}` is bytes."""
    try:
        return codec.decode(text.encode())
    except ValueError:
        remedy = "Text needs quotes of its own, as in '\"yes\"'."
        raise Invalid(f"{what} is not JSON that can be stored: {shorten(text, 60)!r}. {remedy}") from None


def _report(target: Target, json: bool, lines: Iterable[Text]) -> None:
    seen = target.look()
    if json:
        print_json(seen.describe())
        return
    screen = console()
    for line in (*lines, words.headline(target.id, seen.summary)):
        screen.print(line)
    if seen.summary.status == Status.QUEUED and seen.summary.due is not None and seen.summary.reason:
        screen.print("To carry it on, run your program again or start `surefoot worker`.")
    if seen.run and seen.summary.status == Status.UNKNOWN:
        for line in advice.needs(target, seen.run):
            screen.print(line)
