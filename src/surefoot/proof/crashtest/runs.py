"""Single runs of the command on a fresh testbed: a clean run, a trial, or a look at what a kill leaves."""

import time
from typing import NamedTuple
from urllib.parse import urlsplit

from surefoot.core.errors import Invalid
from surefoot.proof.crashtest import bodies
from surefoot.proof.crashtest.baseline import START_AFRESH, Clean
from surefoot.proof.crashtest.evidence import Evidence, Observed
from surefoot.proof.crashtest.harness import Harness
from surefoot.proof.crashtest.points import Plan, Point
from surefoot.proof.crashtest.program import Program
from surefoot.proof.crashtest.proxy import Exchange
from surefoot.proof.crashtest.service import Service
from surefoot.proof.crashtest.testbed import Finished, Setup, Testbed
from surefoot.proof.crashtest.wording import ending, listed

_NO_PROVIDERS_PORT = (0, 53)  # looking up a name connects to these


class Attempt(NamedTuple):
    """One run of a trial, not yet judged."""

    plan: Plan
    hits: list[Point]
    last_points: list[Point]
    evidence: Evidence
    was_outwaited: bool
    seconds: float


def _carry_out(bed: Testbed, plan: Plan, setup: Setup) -> Finished:
    return (Service if bed.options.drive else Program)(bed, setup).carry_out(plan)


def attempt(harness: Harness, plan: Plan, setup: Setup, *, may_fork: bool) -> Attempt:
    started = time.monotonic()
    with Testbed(harness, may_fork=may_fork) as bed:
        finished = _carry_out(bed, plan, setup)
        evidence = bed.evidence(finished.ending)
    seconds = round(time.monotonic() - started, 3)
    return Attempt(plan, finished.hits, finished.last.points, evidence, bed.proxy.was_outwaited, seconds)


def world_at(harness: Harness, point: Point) -> Observed | None:
    """What a kill at the point leaves, or None if the program did not come to it."""
    with Testbed(harness) as bed:
        return bed.observe() if _carry_out(bed, (point,), Setup(recovers=False)).hits else None


def clean_run(harness: Harness, *, is_first: bool, lists_syscalls: bool = False, looks_on: bool = False) -> Clean:
    options = harness.options
    with Testbed(harness) as bed:
        looks: list[tuple[Point | None, Observed]] = [(None, bed.observe())]  # it may fail, with nothing to see yet
        look = (lambda point: looks.append((point, bed.observe()))) if looks_on and options.observe else None
        finished = _carry_out(bed, (), Setup(lists_syscalls, look))
        evidence = bed.evidence(finished.ending)
    if evidence.traffic.unmatched:
        raise Invalid(
            f"No route matches {listed(evidence.traffic.unmatched)}, so it might be an effect that nobody counts. "
            f"Add a route to {options.routes_file}, with `effect = false` if the request changes nothing."
        )
    if not (last := evidence.ending).is_success:
        which = "The clean run" if is_first else "The first clean run passed, but the second"
        who = f" failed: {last.who}" if options.drive else ""
        advice = "" if is_first else f" {START_AFRESH}"
        how = ending(last.status, options.timeout)
        raise Invalid(f"{which}{who} {how}, so nothing was crashed.{advice}\n{last.output}".strip())
    if evidence.world.problem:
        raise Invalid(f"After the clean run, {evidence.world.problem}")
    _check_identities(bed.proxy.exchanges)
    log = finished.last.log
    shared, shadowed = (log.outside, log.shadowed) if log else (set(), 0)
    ours = {finished.last.port, *(urlsplit(address).port for address in bed.proxy.addresses.values())}
    ports = {port for port in log.ports if port not in (*ours, *_NO_PROVIDERS_PORT)} if log else None
    return Clean(finished.last.points, evidence, looks, bed.proxy.exchanges, shared, shadowed, ports)


def _check_identities(exchanges: list[Exchange]) -> None:
    """A misspelt field would make every request on its route look the same."""
    effects = [each for each in exchanges if each.is_effect]
    for route in {id(each.route): each.route for each in effects if each.route}.values():
        seen = {name: 0 for each in effects if each.route is route for name in each.fields}
        for name in route.fields or ():
            if bodies.select(seen, name) is None:
                raise Invalid(
                    f"`identity` of the route {route.match} names {name!r}, which none of its requests has. "
                    f"Their fields are: {', '.join(list(seen)[:20]) or 'none, since they are neither JSON nor forms'}."
                )
