"""Whether the trials are enough for a pass, and what they left out.

A program repeats an effect when it dies after the effect and before it has recorded it. Call that the effect's window.
Trials anywhere else pass for a wrong program too, so each effect needs a trial inside its window.

- A request's window opens at `after apply`, since the program has no reply yet.
- The window of a Surefoot effect lasts from the end of its body to the next commit.
- What only `--observe` sees is a change between two points, and the record may lie between them as well. So the
  system call that makes the change is found by bisection: kill at a write, look, and halve the range.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from typing import NamedTuple

from surefoot.core.limits import shorten
from surefoot.proof.crashtest import bodies, times
from surefoot.proof.crashtest.baseline import Baseline, Clean
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.points import FAULTS, KINDS, Point
from surefoot.proof.crashtest.proxy import APPLIED, Exchange
from surefoot.proof.crashtest.routes import Route
from surefoot.proof.crashtest.wording import listed

_HIDES_THE_REPLY = ("lost-reply", "error-after-apply")
State = list[str]


class Window(NamedTuple):
    effect: str
    points: list[Point]  # a trial at any of them falls inside it


class Gap(NamedTuple):
    """The observed world changed between two points, and no request or effect body accounts for it."""

    writes: list[Point]
    before: State
    after: State

    def describe(self) -> str:
        changed = [line for line in self.after if line not in self.before] or self.after or self.before
        return f"what --observe shows as {listed(changed, 1)}"


def windows(points: list[Point], faults: Sequence[str]) -> list[Window]:
    if not {"kill", *_HIDES_THE_REPLY} & set(faults):
        return []
    found, running, in_body = [], 0, list[Point]()
    for index, point in enumerate(points):
        if point.place.startswith("before effect "):
            running, in_body = running + 1, in_body if running else []
        elif point.place == "after apply":
            own = [point, *(Point(fault, point.nth) for fault in _HIDES_THE_REPLY)]
            in_body += own
            found.append(Window(point.detail, own + (_until_commit(points[index:]) if running else [])))
        elif point.place.startswith("after effect "):
            running -= 1
            if "kill" in faults:
                found.append(Window(point.place.removeprefix("after "), _until_commit(points[index:]) + in_body))
    return found


def _until_commit(points: list[Point]) -> list[Point]:
    ends = next((index for index, point in enumerate(points) if point.place.startswith("after effect ")), len(points))
    commits = (point for point in points[ends:] if point.place == "before commit")
    return [*points[ends : ends + 1], *filter(None, [next(commits, None)])]


def gaps(run: Clean, baseline: Baseline, repeatable: set[Point]) -> Iterator[Gap]:
    """`repeatable` leaves out the writes that another run would not make, such as those to a temporary name."""
    looks, running = [*run.looks, (None, run.evidence.world)], 0
    for (earlier, before), (later, after) in itertools.pairwise(looks):
        first, second = (point.place if point else "" for point in (earlier, later))
        running += first.startswith("before effect ") - first.startswith("after effect ")
        is_explained = running or first == "before apply" or second in ("after apply", "after commit")
        if not is_explained and baseline.state(before) != baseline.state(after):
            between = run.points[
                run.points.index(earlier) if earlier else 0 : run.points.index(later) if later else None
            ]
            writes = [point for point in between if point.write and point in repeatable]
            yield Gap(writes, baseline.state(before), baseline.state(after))


def windows_in(gap: Gap, probe: Callable[[Point], State | None]) -> tuple[list[Window], list[Point]]:
    """`probe` kills at a point and looks. Also returns the points next to the windows, where a kill is worth trying.

    Just before its write, an effect is lost if it was recorded first. And if its own call was not found, the next
    one may still come before the record.
    """
    found, near = list[Window](), list[Point]()

    def search(low: int, before: State, high: int, after: State) -> None:
        if before == after:
            return
        if high - low > 1:
            middle = (low + high) // 2
            state = probe(gap.writes[middle])
            search(low, before, middle, before if state is None else state)
            search(middle, before if state is None else state, high, after)
            return
        point = gap.writes[high : high + 1]
        is_the_cause = bool(point) and point[0].place.startswith("after ")
        found.append(Window(Gap([], before, after).describe(), point * is_the_cause))
        near.extend([gap.writes[low]] if is_the_cause and low >= 0 else point)

    search(-1, gap.before, len(gap.writes), gap.after)
    return found, near


def uncounted(clean: Clean, routes: Sequence[Route], baseline: Baseline) -> Iterator[str]:
    """An effect that nobody saw has no window to try."""
    effects = [each for each in clean.exchanges if each.is_effect]
    applied = {each.name for each in effects if each.outcome == APPLIED}
    if refused := [f"{each.name} was {each.outcome}" for each in effects if each.name not in applied]:
        yield f"In the clean run {listed(refused)}, so a repeat would not be counted. Let the fake accept it."
    used = {each.env for each in clean.exchanges}
    for route in routes:
        is_reached_directly = route.port in (clean.other_ports or ())
        may_go_elsewhere = route.env not in used and clean.other_ports != set()
        if (is_reached_directly or may_go_elsewhere) and route.is_effect(route.method):
            seen = f"connected to {route.upstream} directly" if is_reached_directly else f"sent nothing to ${route.env}"
            yield f"The program {seen}, so effects may be uncounted. It must take that address from ${route.env}."
            return
    if not baseline.saw_an_effect:
        yield "No effect was seen, so no trial could have shown a repeat."


def untried_windows(needed: list[Window], tried: set[Point], options: Options) -> list[str]:
    """A sample needs one window, and `--at` asks about its own trial alone."""
    missed = [window for window in needed if not tried.intersection(window.points)]
    if options.at is not None or not missed or (options.sample and len(missed) < len(needed)):
        return []
    if any(window.points for window in missed):
        advice = "Leave out --points, and see that each run starts afresh (--copy-cwd or --reset)."
    else:
        advice = "Send it through --routes, or let strace find its write (Linux, with `sync` among --points)."
    effects = listed([window.effect for window in missed])
    return [f"No trial fell between an effect and its record, so a repeat would not have shown: {effects}. {advice}"]


def not_tried(options: Options, faults: set[str], routes: Sequence[Route], clean: Clean) -> Iterator[str]:
    """`faults` are those that some trial applied."""
    if options.at is not None:
        yield "any trial but this one"
        return
    asked = options.chosen_faults()
    if left_out := [fault for fault in FAULTS if fault not in asked]:
        yield f"the faults {', '.join(left_out)} (see --faults)"
    if idle := [fault for fault in asked if fault not in faults]:
        why = (
            "which the sample left out or found no point for" if options.sample else "for which no trial found a point"
        )
        yield f"the faults {', '.join(idle)}, {why}"
    if "kill" in asked and (kinds := [kind for kind in KINDS if kind not in options.points]):
        yield f"kills at points of the kinds {', '.join(kinds)} (see --points)"
    if not options.double:
        yield "a second kill, in the recovery (see --double)"
    if options.drive:
        yield f"work that the service begins after {options.patience:g} s without an effect (see --timeout)"
    if ignored := list(dict.fromkeys(each.name for each in clean.exchanges if not each.is_effect)):
        yield f"a repeat of {listed(ignored)}, counted as no effect (see `effect` in the routes)"
    if clean.other_ports is None and any(route.upstream and route.is_effect(route.method) for route in routes):
        yield "whether the program goes round the proxy to a fake, which takes strace to see"
    for route in routes:
        requests = [each for each in clean.exchanges if each.route is route]
        if not requests:
            yield f"the route {route.match}, which the clean run did not use"
        elif route.fields is not None and (others := _outside_identity(route, requests)):
            yield f"a change in {shorten(', '.join(others), 80)}, outside the identity of {route.match}"
    if clean.other_ports and not options.observe:
        yield f"whatever the program sent to port {listed(sorted(map(str, clean.other_ports)))}, which has no route"
    today = re.compile(f"{date.today():%Y.?%m.?%d}")
    if dated := [key for each in clean.exchanges if (key := each.key) and (today.search(key) or times.times_in(key))]:
        yield f"a rerun much later, though the key {dated[0]} holds the time"
    yield "power loss" if options.provider == "expiring" else "a long outage, or power loss"


def _outside_identity(route: Route, requests: list[Exchange]) -> list[str]:
    names = dict.fromkeys(name for each in requests for name in each.fields)
    chosen = [*(route.fields or ()), route.key]
    return [name for name in names if all(bodies.select({name: 0}, each) is None for each in chosen)]
