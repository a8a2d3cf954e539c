"""`resolve`, `recheck`, `retry` and `cancel` on many runs: list them, get a yes, and act on those that were listed."""

from typing import Annotated, NamedTuple

import msgspec
import typer
from rich.text import Text

from surefoot.api import bulk
from surefoot.api.bulk import Item, Plan, Skipped, Verb
from surefoot.api.client import Client
from surefoot.api.operator import actor
from surefoot.cli import words
from surefoot.cli.common import console, has_consent, plain, print_json
from surefoot.core.errors import Conflict, Invalid, StoreError

SomeRunArgument = Annotated[
    str | None,
    typer.Argument(metavar="[RUN]", help="The run's id. Or select many with --label, --workflow and --status."),
]
YesOption = Annotated[bool, typer.Option("--yes", help="Act on many runs, or after a warning, without asking.")]
ExpectOption = Annotated[
    str | None, typer.Option(metavar="DIGEST", help="With --yes: refuse unless the list is the one printed earlier.")
]

_SKIPPED_SHOWN = 50
_DONE = {"resolve": "Resolved", "recheck": "Asked to recheck", "retry": "Retried", "cancel": "Cancelled"}
_OUTCOMES = {"applied": "applied", "not_applied": "not applied, and may be sent again", "fail": "failed"}


class Consent(NamedTuple):
    yes: bool
    expect: str | None
    by: str | None
    json: bool


def perform(client: Client, verb: Verb, plan: Plan, consent: Consent, note: str = "") -> None:
    """Exits 1 if anything was skipped."""
    things = words.counted(len(plan.items), "effect" if verb == "resolve" else "run")
    if not consent.json:
        _print([line for item in plan.items for line in _lines(item, client.tenant)] + _skipped(plan.skipped))
    refusal = _refusal(f"{verb.capitalize()} {things}", plan, consent) if plan.items else None
    outcomes: list[Skipped | None] = []
    try:
        if refusal is None:
            outcomes.extend(bulk.carry_out(client, verb, plan.items, actor(consent.by), note))
    except (StoreError, KeyboardInterrupt):
        console(stderr=True).print(f"Stopped after the first {len(outcomes):,} of {things}. List them again to go on.")
        raise
    changed, done = [each for each in outcomes if each], outcomes.count(None)
    if consent.json:
        report = {"listed": plan.items, "digest": plan.digest(), "done": done, "skipped": plan.skipped + changed}
        print_json(msgspec.json.decode(msgspec.json.encode(report)))
    elif refusal is None:
        total = f"{_DONE[verb]} {done:,} of {things}." if plan.items else f"There is nothing to {verb}."
        _print([*_skipped(changed), Text(total)])
    if refusal is not None:
        raise refusal
    if plan.skipped or changed:
        raise typer.Exit(1)


def _refusal(action: str, plan: Plan, consent: Consent) -> Exception | None:
    remedy = f"To act on exactly this list, add: --yes --expect {plan.digest()}"
    if consent.expect not in (None, plan.digest()):
        return Conflict(f"The list has changed since {consent.expect!r} was printed, so nothing was done. {remedy}")
    if has_consent(f"{action}?", consent.yes, consent.json):
        return None
    return Invalid(f"Nothing was done. {remedy}")


def _lines(item: Item, tenant: str) -> list[Text]:
    name = plain(item.id + ("" if item.tenant == tenant else f" (tenant {item.tenant!r})"), "bold")
    lines = [Text.assemble(name, "  ", words.status_text(item.status), plain(f"  {item.about}"))]
    if item.outcome and item.sent is not None:
        result = f" with {words.value(item.result)}" if len(item.result) else ""
        lines.append(plain(f"  {item.key}, attempt {item.attempt} sent {words.moment(item.sent)}", "dim"))
        lines.append(plain(f"  -> {_OUTCOMES[item.outcome]}{result}"))
        if item.outcome == "applied" and item.needs_result and not result:
            lines.append(
                Text("  Warning: its workflow expects a result, and gets None. Consider --from FILE.", "yellow")
            )
    return lines + [plain(f"  {warning}", "yellow") for warning in item.warnings]


def _skipped(skipped: list[Skipped]) -> list[Text]:
    lines = [plain(f"Skipped {each.subject}: {each.reason}", "yellow") for each in skipped[:_SKIPPED_SHOWN]]
    more = len(skipped) - _SKIPPED_SHOWN
    return lines + [Text(f"Skipped {more:,} more; --json lists them all.", "yellow")] * (more > 0)


def _print(lines: list[Text]) -> None:
    if lines:
        console().print(Text("\n").join(lines))
