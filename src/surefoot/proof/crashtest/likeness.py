"""Sets a trial's lines beside those of two clean runs. Whatever differs between the clean runs is not compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from surefoot.proof.crashtest import times

ANY = "<varies>"
_TOKEN = re.compile(r"(<\w+>|[\w.+-]+)")
_FIELD_EDGE = re.compile(r'((?<!\\)"|&(?=[\w.%\[\]-]+=))')  # in JSON and in forms
_NUMBER = re.compile(r"(?<![\w.-])(-?\d+(?:\.\d+)?)(?![\w-])")
_RECEIPT = re.compile(r"\beffect-\d+\b")
_ANY_WORD, _ANY_FIELD, _ANY_TEXT = r"(<\w+>|[\w.+-]+)", r'((?:[^"]|(?<=\\)")*?)', "(.*?)"

Slot = tuple[str, int]  # a line as it is shown, and which of its varying parts
Fits = dict[str, tuple[str, ...]]  # the expected lines that a line could be, with what it holds where each varies


def neutral(line: str) -> str:
    """Mask the present, and the mock's receipts, which follow the order of arrival."""
    return _RECEIPT.sub("<receipt>", times.masked(line))


class Shape(NamedTuple):
    """What two lines have in common."""

    shown: str
    pattern: re.Pattern[str]


def _common(one: str, other: str) -> Shape:
    """Field by field where there are fields, so that an amount between two tokens is still compared."""
    ours, theirs = _FIELD_EDGE.split(one), _FIELD_EDGE.split(other)
    if ours[1:] and ours[1::2] == theirs[1::2]:
        parts = [part for a, b in zip(ours, theirs, strict=True) for part in _parts(a, b, _ANY_FIELD)]
    else:
        parts = list(_parts(one, other, _ANY_TEXT))
    return Shape("".join(shown for shown, _ in parts), re.compile("".join(each for _, each in parts), re.DOTALL))


def _parts(one: str, other: str, any_text: str) -> Iterator[tuple[str, str]]:
    """Each as it is shown, and as a pattern."""
    ours, theirs = _TOKEN.split(one), _TOKEN.split(other)
    if len(ours) == len(theirs) and ours[::2] == theirs[::2]:  # the same punctuation, so only words differ
        yield from ((a, re.escape(a)) if a == b else (ANY, _ANY_WORD) for a, b in zip(ours, theirs, strict=True))
        return
    start = _same_length(ours, theirs)
    end = _same_length(ours[start:][::-1], theirs[start:][::-1])
    before, after = "".join(ours[:start]), "".join(ours[len(ours) - end :])
    yield from ((before, re.escape(before)), (ANY, any_text), (after, re.escape(after)))


def _same_length(ours: list[str], theirs: list[str]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


@dataclass
class Difference:
    repeated: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    strange: list[str] = field(default_factory=list)
    set_aside: dict[Slot, set[str]] = field(default_factory=dict, compare=False)

    def __add__(self, other: "Difference") -> "Difference":
        return Difference(self.repeated + other.repeated, self.missing + other.missing, self.strange + other.strange)


class Expected:
    """The lines of a clean run, in any order. The two runs must have as many lines as each other."""

    def __init__(self, first: list[str], second: list[str]) -> None:
        self._times = {time for line in (*first, *second) for time in times.times_in(line)}
        ours, theirs = Counter(map(neutral, first)), Counter(map(neutral, second))
        self._lines = ours & theirs
        shapes = {}
        unpaired = [(line, set(_TOKEN.findall(line))) for line in (theirs - ours).elements()]
        for line in (ours - theirs).elements():
            words = set(_TOKEN.findall(line))
            nearest = max(range(len(unpaired)), key=lambda index: len(words & unpaired[index][1]))
            shape = _common(line, unpaired.pop(nearest)[0])
            shapes[shape.pattern] = shape
            self._lines[shape.shown] += 1
        self._shapes = sorted(shapes.values(), key=lambda shape: -len(shape.shown))  # the strictest first

    def varying(self) -> list[str]:
        return list(dict.fromkeys(shape.shown for shape in self._shapes))

    def compare(self, found: Iterable[str], elapsed: float = 0.0) -> Difference:
        """`elapsed` is how far the clock has moved since the first clean run began."""
        seating, difference = _Seating(self._lines), Difference()
        for written in found:
            line = neutral(written)
            fits: Fits = {line: ()} if line in self._lines else {}
            fits |= {each.shown: fit.groups() for each in self._shapes if (fit := each.pattern.fullmatch(line))}
            if any("<time>" in shown for shown in fits) and times.has_moved(written, self._times, elapsed):
                difference.strange.append(written)
            elif not seating.seat(fits, set()):
                (difference.repeated if fits else difference.strange).append(line)
        for shown, count in self._lines.items():
            difference.missing += [shown] * (count - len(seating.seated[shown]))
            for fits in seating.seated[shown]:
                for index, value in enumerate(fits[shown]):
                    difference.set_aside.setdefault((shown, index), set()).add(value)
        return difference


class _Seating:
    """Gives each found line an expected one. A line may fit several, so one that came earlier may have to move."""

    def __init__(self, seats: Counter[str]) -> None:
        self._seats = seats
        self.seated = defaultdict[str, list[Fits]](list)

    def seat(self, fits: Fits, tried: set[str]) -> bool:
        for shown in fits:
            if len(self.seated[shown]) < self._seats[shown]:
                self.seated[shown].append(fits)
                return True
        for shown in fits:
            if shown not in tried:
                tried.add(shown)
                for index, other in enumerate(self.seated[shown]):
                    if self.seat(other, tried):
                        self.seated[shown][index] = fits
                        return True
        return False


def among_effects(difference: Difference, clean: Iterable[str]) -> Difference:
    """More effects on one path than the clean run made are repeats, whatever their bodies say."""
    paths = {neutral(line).partition(" ")[0] for line in clean}
    unfilled = Counter(line.partition(" ")[0] for line in difference.missing)
    sorted_out = Difference(difference.repeated.copy(), difference.missing)
    for line in difference.strange:
        unfilled[path := line.partition(" ")[0]] -= 1
        (sorted_out.repeated if path in paths and unfilled[path] < 0 else sorted_out.strange).append(line)
    return sorted_out


def among_facts(difference: Difference, at_start: list[str], earlier: Iterable[list[str]]) -> Difference:
    """A count or balance that went too far is a repeat. One that fell short, or an earlier state, is only missing."""
    starts = {_outline(line): _numbers(line) for line in map(neutral, at_start)}
    excused = Counter[str]()
    for world in earlier if difference.missing else ():  # with nothing missing, a line from earlier is one too many
        excused |= Counter(map(neutral, world))
    sorted_out = Difference(difference.repeated.copy(), difference.missing.copy())
    for line in difference.strange:
        aim = next((each for each in sorted_out.missing if _outline(each) == _outline(line)), None)
        start = starts.get(_outline(line), [0.0] * len(_numbers(line)))
        moved = zip(start, _numbers(aim or line), _numbers(line), strict=True)
        ways = [
            (found - origin) / (end - origin) if end != origin else -1 for origin, end, found in moved if found != end
        ]
        if ways and min(ways) > 1:
            sorted_out.missing.remove(aim or line)
            sorted_out.repeated.append(f"{line}, past the clean run's {aim}")
        elif excused[neutral(line)] > 0:
            excused[neutral(line)] -= 1
        elif not (ways and all(0 <= way < 1 for way in ways)):
            sorted_out.strange.append(line)
    return sorted_out


def _outline(line: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(line)[::2])


def _numbers(line: str) -> list[float]:
    return [float(number) for number in _NUMBER.findall(line)]
