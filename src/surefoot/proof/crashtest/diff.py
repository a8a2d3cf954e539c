"""Sets a trial's lines beside those of the clean runs. Whatever differs between the clean runs is not compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
    """What the versions of a line have in common."""

    shown: str
    pattern: re.Pattern[str]


def _common(versions: Sequence[str]) -> Shape:
    """Field by field where there are fields, so that an amount between two tokens is still compared."""
    split = [_FIELD_EDGE.split(each) for each in versions]
    if split[0][1:] and all(each[1::2] == split[0][1::2] for each in split):
        parts = [part for texts in zip(*split, strict=True) for part in _parts(texts, _ANY_FIELD)]
    else:
        parts = list(_parts(versions, _ANY_TEXT))
    return Shape("".join(shown for shown, _ in parts), re.compile("".join(each for _, each in parts), re.DOTALL))


def _parts(versions: Sequence[str], any_text: str) -> Iterator[tuple[str, str]]:
    """Each as it is shown, and as a pattern."""
    split = [_TOKEN.split(each) for each in versions]
    first = split[0]
    if all(each[::2] == first[::2] for each in split):  # the same punctuation, so only words differ
        for word, *others in zip(*split, strict=True):
            yield (word, re.escape(word)) if set(others) == {word} else (ANY, _ANY_WORD)
        return
    start = _shared_length(split)
    end = _shared_length([each[start:][::-1] for each in split])
    before, after = "".join(first[:start]), "".join(first[len(first) - end :])
    yield from ((before, re.escape(before)), (ANY, any_text), (after, re.escape(after)))


def _shared_length(lists: list[list[str]]) -> int:
    columns = enumerate(zip(*lists, strict=False))
    return next((index for index, column in columns if len(set(column)) > 1), min(map(len, lists)))


def _counterparts(ours: list[str], theirs: list[str]) -> Iterator[tuple[int, str]]:
    """For each of our lines that another run lacks, the nearest line that it has instead."""
    lacking = Counter(ours) - Counter(theirs)
    unpaired = [(line, set(_TOKEN.findall(line))) for line in (Counter(theirs) - Counter(ours)).elements()]
    for index, line in enumerate(ours):
        if lacking[line] > 0:
            lacking[line] -= 1
            words = set(_TOKEN.findall(line))
            yield index, unpaired.pop(max(range(len(unpaired)), key=lambda at: len(words & unpaired[at][1])))[0]


@dataclass
class Difference:
    repeated: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    set_aside: dict[Slot, set[str]] = field(default_factory=dict, compare=False)

    def __add__(self, other: "Difference") -> "Difference":
        return Difference(
            self.repeated + other.repeated, self.missing + other.missing, self.unexpected + other.unexpected
        )


class Expected:
    """The lines of a clean run, in any order. The runs must have as many lines as each other."""

    def __init__(self, first: list[str], *others: list[str]) -> None:
        self._times = {time for run in (first, *others) for line in run for time in times.times_in(line)}
        ours = list(map(neutral, first))
        versions = [[line] for line in ours]
        for other in others:
            for index, line in _counterparts(ours, list(map(neutral, other))):
                versions[index].append(line)
        varied = [_common(each) for each in versions if each[1:]]
        self._lines = Counter([*(each[0] for each in versions if not each[1:]), *(shape.shown for shape in varied)])
        shapes = {shape.pattern: shape for shape in varied}
        self._shapes = sorted(shapes.values(), key=lambda shape: -len(shape.shown))  # the strictest first

    def varying(self) -> list[str]:
        return list(dict.fromkeys(shape.shown for shape in self._shapes))

    def masked(self, line: str) -> str:
        """The line without the parts that vary."""
        line = neutral(line)
        return next((shape.shown for shape in self._shapes if shape.pattern.fullmatch(line)), line)

    def compare(self, found: Iterable[str], elapsed: float = 0.0) -> Difference:
        """`elapsed` is how far the clock has moved since the first clean run began."""
        matching, difference = _Matching(self._lines), Difference()
        for written in found:
            line = neutral(written)
            fits: Fits = {line: ()} if line in self._lines else {}
            fits |= {each.shown: fit.groups() for each in self._shapes if (fit := each.pattern.fullmatch(line))}
            if any("<time>" in shown for shown in fits) and times.has_moved(written, self._times, elapsed):
                difference.unexpected.append(written)
            elif not matching.match(fits, set()):
                (difference.repeated if fits else difference.unexpected).append(line)
        for shown, count in self._lines.items():
            difference.missing += [shown] * (count - len(matching.matched[shown]))
            for fits in matching.matched[shown]:
                for index, value in enumerate(fits[shown]):
                    difference.set_aside.setdefault((shown, index), set()).add(value)
        return difference


class _Matching:
    """Gives each found line an expected one. A line may fit several, so one that came earlier may have to move."""

    def __init__(self, wanted: Counter[str]) -> None:
        self._wanted = wanted
        self.matched = defaultdict[str, list[Fits]](list)

    def match(self, fits: Fits, tried: set[str]) -> bool:
        for shown in fits:
            if len(self.matched[shown]) < self._wanted[shown]:
                self.matched[shown].append(fits)
                return True
        for shown in fits:
            if shown not in tried:
                tried.add(shown)
                for index, other in enumerate(self.matched[shown]):
                    if self.match(other, tried):
                        self.matched[shown][index] = fits
                        return True
        return False


def among_effects(difference: Difference, clean: Iterable[str]) -> Difference:
    """More effects on one path than the clean run made are repeats, whatever their bodies say."""
    paths = {neutral(line).partition(" ")[0] for line in clean}
    unfilled = Counter(line.partition(" ")[0] for line in difference.missing)
    sorted_out = Difference(difference.repeated.copy(), difference.missing)
    for line in difference.unexpected:
        unfilled[path := line.partition(" ")[0]] -= 1
        (sorted_out.repeated if path in paths and unfilled[path] < 0 else sorted_out.unexpected).append(line)
    return sorted_out


def among_facts(difference: Difference, at_start: list[str], earlier: Iterable[list[str]]) -> Difference:
    """A count or balance that went too far is a repeat. One that fell short, or an earlier state, is only missing."""
    starts = {_outline(line): _numbers(line) for line in map(neutral, at_start)}
    excused = Counter[str]()
    for world in earlier if difference.missing else ():  # with nothing missing, a line from earlier is one too many
        excused |= Counter(map(neutral, world))
    sorted_out = Difference(difference.repeated.copy(), difference.missing.copy())
    for line in difference.unexpected:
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
            sorted_out.unexpected.append(line)
    return sorted_out


def _outline(line: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(line)[::2])


def _numbers(line: str) -> list[float]:
    return [float(number) for number in _NUMBER.findall(line)]
