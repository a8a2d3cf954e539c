"""What the clean runs agree on, and how a trial's evidence differs from it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from surefoot.core.errors import Invalid
from surefoot.proof.crashtest.diff import Difference, Expected, Slot, among_effects, among_facts, neutral
from surefoot.proof.crashtest.evidence import Evidence, Observed, is_json, world_lines
from surefoot.proof.crashtest.points import Point
from surefoot.proof.crashtest.proxy import Exchange
from surefoot.proof.crashtest.wording import listed

REQUESTS, WORLD, ENTRIES = "the mock provider", "--observe", "entries into effect bodies"
PROXY = "the proxy"  # what counts requests, where there are routes
OUTCOMES, DATA = "the store's finished runs", "the store's states and streams"
START_AFRESH = (
    "Each run must start afresh: keep the program's files in $SUREFOOT_TRIAL_DIR, pass --copy-cwd, "
    "or clear them, and whatever a fake remembers, with --reset."
)
_SHORTEST_ID = 8  # shorter words may agree by chance
_ID = re.compile(rf"[\w-]{{{_SHORTEST_ID},}}")
_AMOUNT = re.compile(r"-?\d+(\.\d+)?")


class Clean(NamedTuple):
    points: list[Point]
    evidence: Evidence
    looks: list[tuple[Point | None, Observed]]  # the world before the run, and then at each point
    exchanges: list[Exchange]
    shared_files: set[str]
    shadowed_syncs: int
    other_ports: set[int] | None  # connected to without the proxy; None if the run was not traced


class Comparison(NamedTuple):
    effects: Difference
    outcomes: Difference
    data: Difference
    untied: list[str]  # values that differ, where the clean runs used one value in several places
    invented: list[str]  # values in no reply, where the clean runs passed on an id from one
    observe_problem: str
    is_new_problem: bool  # --observe may fail as it did before there was anything to look at


class Baseline:
    def __init__(self, runs: Sequence[Clean], *, is_observed: bool) -> None:
        first, second, *_ = runs
        self.clean = clean = first.evidence
        self._is_json = is_json(clean.world.printed)
        self._at_start = self._world(first.looks[0][1])
        earlier = [observed for run in runs for _, observed in run.looks]
        self._earlier = list(map(self._world, earlier))
        self._known_problems = {"", *(each.problem for each in earlier)}
        self._is_observed = is_observed
        self._posting = _posting(first.points)
        at_end = self._world(clean.world)
        self.is_world_unchanged = is_observed and _same(self._at_start, at_end)
        if not _same(self._at_start, at_end) and _same(self._world(second.looks[0][1]), at_end):
            raise Invalid(
                f"--observe still shows what the first clean run did ({listed(at_end)}) as the second begins. "
                + START_AFRESH
            )
        ours, *theirs = (self._lines(run.evidence) for run in runs)
        self.is_data_unsteady = any(len(ours[DATA]) != len(each[DATA]) for each in theirs)
        if self.is_data_unsteady:
            del ours[DATA]
        self._expected = {source: _agreed(source, ours[source], [each[source] for each in theirs]) for source in ours}
        counting = [source for source, lines in ours.items() if lines or (source == WORLD and is_observed)]
        self.counted_by = [source for source in counting if source not in (OUTCOMES, DATA)] or counting
        self.saw_an_effect = bool(ours[REQUESTS] or ours[ENTRIES] or clean.stores.data) or (
            is_observed and not self.is_world_unchanged
        )
        found = [self._differences(run.evidence) for run in runs]
        self._ties = _ties([_values(each) for each in found])
        self._passed_on = set.intersection(
            *(_from_replies(each[REQUESTS], run.evidence) for each, run in zip(found, runs, strict=True))
        )

    def varying(self) -> list[str]:
        return [shown for expected in self._expected.values() for shown in expected.varying()]

    def effects(self, evidence: Evidence) -> list[str]:
        lines = self._lines(evidence)
        return [*lines[REQUESTS], *lines[WORLD], *lines[ENTRIES]]

    def state(self, world: Observed) -> list[str]:
        """Equal for two looks at the world that differ only in what varies by itself."""
        return sorted(map(self._expected[WORLD].masked, self._world(world)))

    def may_vary(self, trial: Evidence) -> bool:
        """Whether the trial has one thing in place of another, as further clean runs might."""
        found = self._differences(trial)
        is_new = any(_untied(self._ties, _values(found))) or bool(self._invented(found[REQUESTS], trial))
        return is_new or any(each.missing and each.unexpected for each in found.values())

    def _invented(self, requests: Difference, trial: Evidence) -> list[str]:
        slots = (self._passed_on & requests.set_aside.keys()) - _from_replies(requests, trial)
        return sorted(value for slot in slots for value in requests.set_aside[slot] if not _is_from_reply(value, trial))

    def compare(self, trial: Evidence) -> Comparison:
        found, clean = self._differences(trial), self._lines(self.clean)
        requests = among_effects(found[REQUESTS], clean[REQUESTS])
        repeated = Counter(requests.repeated) - Counter(map(neutral, trial.traffic.allowed))
        effects = (
            Difference([*repeated.elements()] or trial.traffic.excess, requests.missing, requests.unexpected)
            + among_facts(found[WORLD], self._at_start, self._earlier)
            + among_effects(found[ENTRIES], clean[ENTRIES])
        )
        untied, problem = list(_untied(self._ties, _values(found))), trial.world.problem
        data = found.get(DATA, Difference())
        invented, is_new_problem = self._invented(found[REQUESTS], trial), problem not in self._known_problems
        return Comparison(effects, found[OUTCOMES], data, untied, invented, problem, is_new_problem)

    def _differences(self, evidence: Evidence) -> dict[str, Difference]:
        lines, elapsed = self._lines(evidence), evidence.ended - self.clean.began
        return {source: expected.compare(lines[source], elapsed) for source, expected in self._expected.items()}

    def _lines(self, evidence: Evidence) -> dict[str, list[str]]:
        entries = [] if self._is_observed else evidence.entries
        return {
            REQUESTS: evidence.traffic.applied,
            WORLD: self._world(evidence.world),
            ENTRIES: [f"{name} {arguments}".strip() for name, arguments in entries if name not in self._posting],
            OUTCOMES: evidence.stores.outcomes,
            DATA: evidence.stores.data,
        }

    def _world(self, observed: Observed) -> list[str]:
        return world_lines(observed.printed, as_json=self._is_json)


def _posting(points: Iterable[Point]) -> set[str]:
    """The effects whose bodies were running while a request came. The provider counts those."""
    running, posting = Counter[str](), set[str]()
    for point in points:
        side, _, name = point.place.partition(" effect ")
        if point.kind == "effect":
            running[name] += 1 if side == "before" else -1
        elif point.place == "before apply":
            posting.update(+running)
    return posting


def _same(world: list[str], other: list[str]) -> bool:
    return sorted(map(neutral, world)) == sorted(map(neutral, other))


def _agreed(source: str, first: list[str], others: list[list[str]]) -> Expected:
    if (second := next((each for each in others if len(each) != len(first)), None)) is not None:
        raise Invalid(
            f"Two clean runs disagree, so there is nothing to hold a trial against. By {source}, the first has "
            f"{len(first)} ({listed(first) or 'none'}) and the second {len(second)} ({listed(second) or 'none'}). "
            + START_AFRESH
        )
    return Expected(first, *others)


# A fresh id is set aside. But where one id ties two effects together, a recovery must not make a second.

Values = dict[Slot, frozenset[str]]


def _values(found: dict[str, Difference]) -> Values:
    return {slot: frozenset(values) for each in found.values() for slot, values in each.set_aside.items()}


def _is_from_reply(value: str, run: Evidence) -> bool:
    return bool(_ID.fullmatch(value)) and value in run.traffic.replies


def _from_replies(requests: Difference, run: Evidence) -> set[Slot]:
    return {slot for slot, values in requests.set_aside.items() if all(_is_from_reply(each, run) for each in values)}


def _ties(runs: list[Values]) -> list[list[Slot]]:
    """Groups of places that held the same ids or amounts as each other, in every clean run."""
    groups = defaultdict(list)
    for slot, values in runs[0].items():
        is_telling = all(len(each) >= _SHORTEST_ID or _AMOUNT.fullmatch(each) for each in values)
        if is_telling and all(slot in run for run in runs):
            groups[tuple(run[slot] for run in runs)].append(slot)
    return [slots for slots in groups.values() if len(slots) > 1]


def _untied(ties: list[list[Slot]], found: Values) -> Iterator[str]:
    for slots in ties:
        held = [found.get(slot, frozenset()) for slot in slots]
        fullest = max(held, key=len)  # a run that parked has filled only some of the places
        if others := frozenset[str]().union(*held) - fullest:
            yield from (min(fullest), min(others))
