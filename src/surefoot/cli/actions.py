"""The commands that act on a run: `resolve`, `recheck`, `cancel`, `retry`, `signal`, `approve` and `reject`."""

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
from surefoot.api.operator import actor
from surefoot.api.selection import Selection
from surefoot.cli import advice, words
from surefoot.cli.bulk import Consent, ExpectOption, SomeRunArgument, YesOption, perform
from surefoot.cli.common import (
    JsonOption,
    LabelOption,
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
from surefoot.core.run import Call, Run, is_approval, wait_id
from surefoot.core.status import Status, is_or_has

ByOption = Annotated[str | None, typer.Option("--by", metavar="NAME", help="Who to record. Default: user@host.")]
WaitArgument = Annotated[
    str | None,
    typer.Argument(metavar="WAIT", help="Its id or name. Needed among several, or after an earlier approval."),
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
    label: LabelOption = None,
    yes: YesOption = False,
    expect: ExpectOption = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Settle an effect whose outcome is unknown, or many."""
    _check_one_or_many(run, expect, status, workflow, label, file)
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
    client, plan = _plan("resolve", store, select(tenant, status, workflow, label))
    if file is None:
        value = Raw(codec.encode(given["result"], "the result", client.max_value_bytes)) if given else codec.ABSENT
        plan = bulk.with_outcome(plan, outcome, value)
    else:
        with opened(file) as (source, name):
            stated = outcome if applied or not_applied or fail else None
            plan = receipts.match(source.read(), name, mapped or [], Notation(decimal, None, encoding), plan, stated)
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
    report(target, json, [Text(said[outcome])])


def _check_one_or_many(run: str | None, expect: str | None, *selectors: object) -> None:
    if (run is None) == all(each is None for each in selectors) or (run and expect):
        raise Invalid(
            "Name one RUN, or else select many with --label, --workflow or --status (or, to resolve, --from)."
        )


def _plan(verb: Verb, store: str | None, selection: Selection) -> tuple[Client, Plan]:
    client = open_client(store, selection.tenant or "")
    return client, client.read(lambda reader: bulk.plan(reader, client, verb, selection))


def cancel(
    run: SomeRunArgument = None,
    wait: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait to see one run stop.")] = 2,
    status: StatusOption = None,
    workflow: WorkflowOption = None,
    label: LabelOption = None,
    yes: YesOption = False,
    expect: ExpectOption = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Cancel a run and its children for good, or many."""
    patience = seconds(wait, "--wait", zero=True)
    _check_one_or_many(run, expect, status, workflow, label)
    if run is None:
        client, plan = _plan("cancel", store, select(tenant, status, workflow, label))
        perform(client, "cancel", plan, Consent(yes, expect, by, json))
        return
    target = open_target(run, store, tenant)
    target.handle.cancel(by=by)
    if not json:
        console().print("Cancel requested. It will start nothing further.")
    until = time.monotonic() + patience
    while not (cancelled := target.look()).has_stopped and time.monotonic() < until:
        time.sleep(_POLL_SECONDS)
    report(target, json, advice.after_cancel(cancelled))


def recheck(
    run: SomeRunArgument = None,
    status: StatusOption = None,
    workflow: WorkflowOption = None,
    label: LabelOption = None,
    yes: YesOption = False,
    expect: ExpectOption = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Have an unknown effect tried once more now, by its key or its lookup. Or many."""
    _check_one_or_many(run, expect, status, workflow, label)
    if run is None:
        client, plan = _plan("recheck", store, select(tenant, status, workflow, label))
        perform(client, "recheck", plan, Consent(yes, expect, by, json))
        return
    target = open_target(run, store, tenant)
    warnings = advice.recheck_warnings(target)
    target.handle.recheck(by=by)
    report(target, json, [Text("A recheck is queued for a worker, or for the run's next caller."), *warnings])


def retry(
    run: SomeRunArgument = None,
    status: StatusOption = None,
    workflow: WorkflowOption = None,
    label: LabelOption = None,
    yes: YesOption = False,
    expect: ExpectOption = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Go on from a failed run's failed call, or replay a blocked run again. Or many."""
    _check_one_or_many(run, expect, status, workflow, label)
    if run is None:
        client, plan = _plan("retry", store, select(tenant, status, workflow, label))
        perform(client, "retry", plan, Consent(yes, expect, by, json))
        return
    target = open_target(run, store, tenant)
    if warnings := advice.retry_warnings(target):
        console(stderr=True).print(Text("\n").join(warnings))
        if not yes and sys.stdin.isatty() and not agrees("Retry?"):
            raise Invalid("Nothing was retried.")
    target.client.act_checked("retry", run, actor(by), lambda reader: None)
    report(target, json, [Text("Retried. Finished calls will not be made again.")])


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
    target = open_target(run, store, tenant)
    seen = target.run()
    if takes := _misfit(seen, name, parsed):  # a type's own validators may accept more than its schema
        warn(f"{takes} This answer will be set aside unless its type accepts it.")
    _send(target, seen, name, parsed, "Answered", by, json)


def approve(
    run: RunArgument,
    name: WaitArgument = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Answer an approval, or a wait, with true."""
    _decide(open_target(run, store, tenant), name, True, by, json)


def reject(
    run: RunArgument,
    name: WaitArgument = None,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Answer an approval, or a wait, with false."""
    _decide(open_target(run, store, tenant), name, False, by, json)


def _decide(target: Target, name: str | None, value: bool, by: str | None, json: bool) -> None:
    seen = target.look()
    run = seen.verified()
    address = _address(target, run, seen.summary.status, name)
    if takes := _misfit(run, address, value):
        raise Invalid(f"{takes} Answer it with: {target.command('signal', operands=[address, 'JSON'])}")
    _send(target, run, address, value, "Approved" if value else "Rejected", by, json)


def _address(target: Target, run: Run, status: str, name: str | None) -> str:
    """An id where the call leaves no doubt, so that the answer cannot be kept for a later wait.

    Once a run has had another approval, the same command typed again could mean either, so the person must give the id.
    """
    waits = [call for call in commands.unanswered_waits(run) if name in (None, call.site.name)]
    if name is not None and not (waits and all(map(is_approval, waits))):
        return name
    ids = ", ".join(repr(wait_id(call)) for call in waits[:10])
    if len(waits) != 1:
        found = f"has {len(waits)} open waits. Name one: {ids}" if waits else "has no open wait"
    elif _may_have_asked_before(run, waits[0]):
        found = f"may have had another approval, so give the id of the request that you mean: {ids}"
    else:
        return wait_id(waits[0])
    raise Conflict(f"Run {target.id!r} {is_or_has(status)} and {found}. See: {target.command('show')}")


def _may_have_asked_before(run: Run, wait: Call) -> bool:
    """A new generation or a rewind takes earlier approvals out of `calls`."""
    if run.generation > 1 or run.rewinds or run.usage.answers:
        return True
    return any(is_approval(call) and call is not wait for call in run.calls.values())


def _misfit(run: Run, name: str, value: object) -> str | None:
    """What the wait takes, if its schema rules the value out. The kinds in `expects` are checked by the store."""
    named = [call.waiting for call in commands.unanswered_waits(run) if name in (call.site.name, wait_id(call))]
    if not named or (waiting := named[0]) is None or waiting.expects:
        return None
    schema = json_schema.recorded(waiting.schema, waiting.expects)
    return None if json_schema.fits(value, schema) else f"The wait {name!r} takes {json_schema.in_words(schema)}."


def _send(target: Target, before: Run, name: str, value: object, verb: str, by: str | None, json: bool) -> None:
    target.handle.signal(name, value, by=by)
    new = [each.event for each in target.run().inbox.values() if each.revision > before.revision]
    if any((each.name, each.to) == (name, None) for each in new):
        warn(f"No wait named {name!r} is open. The signal is kept for the next wait of that name, but not an approval.")
        report(target, json, [])
    else:
        report(target, json, [plain(f"{verb} {name!r}.")])


def _parse(text: str, what: str) -> Any:
    """Values are typed as `show` prints them, so `{"$bytes": ...}` is bytes."""
    try:
        value = codec.decode(text.encode())
    except ValueError:
        remedy = "Text needs quotes of its own, as in '\"yes\"'."
        raise Invalid(f"{what} is not JSON that can be stored: {shorten(text, 60)!r}. {remedy}") from None
    codec.refuse_if_rounded(text.encode())
    return value


def report(target: Target, json: bool, lines: Iterable[Text]) -> None:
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
