"""What two clean runs agree on, and how a trial's evidence differs from it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from surefoot.core.errors import Invalid
from surefoot.proof.crashtest.evidence import Evidence, Observed, is_json, world_lines
from surefoot.proof.crashtest.likeness import Difference, Expected, Slot, among_effects, among_facts, neutral
from surefoot.proof.crashtest.points import Point
from surefoot.proof.crashtest.wording import listed

REQUESTS, WORLD, ENTRIES = "the mock provider", "--observe", "entries into effect bodies"
OUTCOMES, DATA = "the store's finished runs", "the store's states and streams"
START_AFRESH = (
    "Each run must start afresh: keep the program's files in $SUREFOOT_TRIAL_DIR, or clear them with --reset."
)
_SHORTEST_ID = 8  # shorter values may agree by chance


class Clean(NamedTuple):
    points: list[Point]
    evidence: Evidence
    earlier: list[Observed]  # the world before the run, and then on each side of each effect


class Comparison(NamedTuple):
    effects: Difference
    outcomes: Difference
    data: Difference
    untied: list[str]  # values that differ, where the clean runs used one value in several places
    observe_problem: str
    is_new_problem: bool  # --observe may fail as it did before there was anything to look at


class Baseline:
    def __init__(self, first: Clean, second: Clean, *, is_observed: bool) -> None:
        self.clean = clean = first.evidence
        self._is_json = is_json(clean.world.printed)
        self._at_start = self._world(first.earlier[0])
        self._earlier = [self._world(each) for each in (*first.earlier, *second.earlier)]
        self._known_problems = {"", *(each.problem for each in (*first.earlier, *second.earlier))}
        self._is_observed = is_observed
        self._posting = _posting(first.points)
        at_end = self._world(clean.world)
        self.is_world_unchanged = is_observed and _same(self._at_start, at_end)
        if not _same(self._at_start, at_end) and _same(self._world(second.earlier[0]), at_end):
            raise Invalid(
                f"--observe still shows what the first clean run did ({listed(at_end)}) as the second begins. "
                + START_AFRESH
            )
        ours, theirs = self._lines(clean), self._lines(second.evidence)
        self.is_data_unsteady = len(ours[DATA]) != len(theirs[DATA])
        if self.is_data_unsteady:
            del ours[DATA]
        self._expected = {source: _agreed(source, lines, theirs[source]) for source, lines in ours.items()}
        counting = [source for source, lines in ours.items() if lines or (source == WORLD and is_observed)]
        self.counted_by = [source for source in counting if source not in (OUTCOMES, DATA)] or counting
        self._ties = _ties(_values(self._differences(clean)), _values(self._differences(second.evidence)))

    def varying(self) -> list[str]:
        return [shown for expected in self._expected.values() for shown in expected.varying()]

    def effects(self, evidence: Evidence) -> list[str]:
        lines = self._lines(evidence)
        return [*lines[REQUESTS], *lines[WORLD], *lines[ENTRIES]]

    def compare(self, trial: Evidence) -> Comparison:
        found, clean = self._differences(trial), self._lines(self.clean)
        effects = (
            among_effects(found[REQUESTS], clean[REQUESTS])
            + among_facts(found[WORLD], self._at_start, self._earlier)
            + among_effects(found[ENTRIES], clean[ENTRIES])
        )
        untied, problem = list(_untied(self._ties, _values(found))), trial.world.problem
        data = found.get(DATA, Difference())
        return Comparison(effects, found[OUTCOMES], data, untied, problem, problem not in self._known_problems)

    def _differences(self, evidence: Evidence) -> dict[str, Difference]:
        lines, elapsed = self._lines(evidence), evidence.ended - self.clean.began
        return {source: expected.compare(lines[source], elapsed) for source, expected in self._expected.items()}

    def _lines(self, evidence: Evidence) -> dict[str, list[str]]:
        entries = [] if self._is_observed else evidence.entries
        return {
            REQUESTS: evidence.requests,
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
        elif point.kind == "provider":
            posting.update(+running)
    return posting


def _same(world: list[str], other: list[str]) -> bool:
    return sorted(map(neutral, world)) == sorted(map(neutral, other))


def _agreed(source: str, first: list[str], second: list[str]) -> Expected:
    if len(first) != len(second):
        raise Invalid(
            f"Two clean runs disagree, so there is nothing to hold a trial against. By {source}, the first has "
            f"{len(first)} ({listed(first) or 'none'}) and the second {len(second)} ({listed(second) or 'none'}). "
            + START_AFRESH
        )
    return Expected(first, second)


# A fresh id is set aside. But where one id ties two effects together, a recovery must not make a second.

Values = dict[Slot, frozenset[str]]


def _values(found: dict[str, Difference]) -> Values:
    return {slot: frozenset(values) for each in found.values() for slot, values in each.set_aside.items()}


def _ties(first: Values, second: Values) -> list[list[Slot]]:
    """Groups of places that held the same values as each other, in both clean runs."""
    groups = defaultdict(list)
    for slot, values in first.items():
        if slot in second and min(map(len, values)) >= _SHORTEST_ID:
            groups[values, second[slot]].append(slot)
    return [slots for slots in groups.values() if len(slots) > 1]


def _untied(ties: list[list[Slot]], found: Values) -> Iterator[str]:
    for slots in ties:
        held = [found.get(slot, frozenset()) for slot in slots]
        fullest = max(held, key=len)  # a run that parked has filled only some of the places
        if others := frozenset[str]().union(*held) - fullest:
            yield from (min(fullest), min(others))
