"""What a run has spent, and whether a budget lets another call start.

A budget is kept in the history of the run that declared it. Each run under it names that run in its start, and charges
it in the same commit as its own record. So the total is right in every process, and after any crash.
"""

import contextlib
import numbers
from collections.abc import Iterable, Mapping
from decimal import Decimal

import msgspec
from msgspec import structs

from surefoot.core import events
from surefoot.core.errors import Invalid
from surefoot.core.events import Amounts
from surefoot.core.limits import check_id, shorten
from surefoot.core.run import Call, Run

APPROVAL = "budget"
CALLS = "calls"  # attempts of steps and effects, counted as they are admitted
_LONGEST_UNIT = 64
_MOST_UNITS = 32


def checked_spending(given: Mapping[str, object]) -> Amounts:
    if CALLS in given:
        raise Invalid(f"Surefoot counts {CALLS!r} itself. Spend in a unit of another name.")
    return _checked(given, "spend()", may_be_zero=True)


def checked_budget(given: object) -> Amounts | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or not given:
        raise Invalid(f'budget= takes an amount for each unit, such as {{"tokens": 200_000}}, but it is {given!r}.')
    return _checked(given, "budget=", may_be_zero=False)


def _checked(given: Mapping[str, object], where: str, *, may_be_zero: bool) -> Amounts:
    if len(given) > _MOST_UNITS:
        raise Invalid(f"{where} takes up to {_MOST_UNITS} units, but got {len(given):,}.")
    amounts: Amounts = {}
    for unit, amount in given.items():
        number = -1.0
        with contextlib.suppress(OverflowError, ValueError):
            if isinstance(amount, numbers.Real | Decimal) and not isinstance(amount, bool):
                number = float(amount)
        if not 0 <= number < 2**53 or not (number or may_be_zero):
            bound = "zero or more" if may_be_zero else "more than zero"
            raise Invalid(
                f"In {where}, {unit!r} must be a number, {bound} and under 2**53, but it is {shorten(repr(amount))}."
            )
        amounts[check_id(unit, f"unit in {where}", _LONGEST_UNIT)] = _plain(number)
    return amounts


def _plain(amount: float) -> float:
    """Rounded, so that ten spends of 0.1 use up a budget of 1."""
    amount = round(float(amount), 12 if amount < 1000 else 6)
    return int(amount) if amount.is_integer() and amount < 2**53 else amount


def added(total: Amounts | None, more: Amounts) -> Amounts:
    total = total or {}
    return total | {unit: _plain(total.get(unit, 0) + amount) for unit, amount in more.items()}


def share(declarer: Run, amounts: Amounts) -> Amounts:
    """Those of the amounts that the run's budget limits."""
    return {unit: amount for unit, amount in amounts.items() if amount and unit in (declarer.start.budget or ())}


def used(run: Run) -> Amounts:
    return {unit: (run.usage.charged or {}).get(unit, 0) for unit in run.start.budget or ()}


def allowed(run: Run) -> Amounts:
    """The budget, and as much again for each yes."""
    return {unit: _plain(amount * (1 + run.usage.grants)) for unit, amount in (run.start.budget or {}).items()}


def is_used_up(run: Run) -> bool:
    limits = allowed(run)
    return any(amount >= limits[unit] for unit, amount in used(run).items())


def details(run: Run) -> dict[str, Amounts | None]:
    """What the approval shows."""
    return {"used": used(run), "allowed": allowed(run), "yes_adds": run.start.budget}


def as_text(run: Run) -> str:
    """What it has spent, for its listing."""
    return msgspec.json.encode(run.usage.spent).decode() if run.usage.spent else ""


def by_workflow(listed: Iterable[tuple[str, str]]) -> dict[str, Amounts]:
    totals: dict[str, Amounts] = {}
    for workflow, text in listed:
        with contextlib.suppress(msgspec.DecodeError):  # `verify` reports a listing that is damaged
            totals[workflow] = added(totals.get(workflow), msgspec.json.decode(text, type=Amounts))
    return dict(sorted(totals.items()))


def in_words(amounts: Amounts) -> str:
    return ", ".join(f"{amount:,} {unit}" for unit, amount in amounts.items())


def sentences(run: Run) -> list[str]:
    """For `surefoot show` and the desk."""
    limits, said = allowed(run), []
    if run.usage.spent:
        said.append(f"Spent {in_words(run.usage.spent)}.")
    if limits:
        parts = (f"{amount:,} of {limits[unit]:,} {unit}" for unit, amount in used(run).items())
        said.append(f"Budget, with its children: {', '.join(parts)} used.")
    return said + [f"It counts against the budget of run {ref.id!r}." for ref in run.start.budgets]


# The fold


def on_spent(run: Run, call: Call, event: events.Spent, time: float) -> None:
    if 0 < event.attempt <= len(call.attempts):
        attempt = call.attempts[event.attempt - 1]
        attempt.spent = added(attempt.spent, event.amounts)
    run.usage = structs.replace(run.usage, spent=added(run.usage.spent, event.amounts))
    if own := share(run, event.amounts):
        on_charged(run, events.Charged(amounts=own), time)


def on_charged(run: Run, event: events.Charged, time: float) -> None:
    run.usage = structs.replace(run.usage, charged=added(run.usage.charged, event.amounts))
