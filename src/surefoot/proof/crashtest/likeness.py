"""Sets a trial's lines beside those of two clean runs. Whatever differs between the clean runs is not compared."""

import re
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

ANY = "<varies>"
_TOKEN = re.compile(r"(<\w+>|[\w.+-]+)")
_NUMBER = re.compile(r"(?<![\w.-])(-?\d+(?:\.\d+)?)(?![\w-])")
_TIME_OF_DAY = r"(?<![\d:])\d\d(?::|%3A)\d\d(?::|%3A)\d\d(?:[.,]\d+)?"
_STAMP = re.compile(rf"(\d{{4}}-\d\d-\d\d)[T +]\d\d(?::|%3A)\d\d(?:(?::|%3A)\d\d(?:[.,]\d+)?)?|{_TIME_OF_DAY}")
_EPOCH = re.compile(r"(?<![\d.])(\d{10})(?:\d{3}){0,3}(?:\.\d+)?(?!\d)")
_RECEIPT = re.compile(r"\beffect-\d+\b")
_NEAR_DAYS = 2


def without_the_present(line: str) -> str:
    """Mask times close to now, which two quick clean runs may share, and the mock's receipts, which follow arrival."""

    def stamp(found: re.Match[str]) -> str:
        try:
            is_near = not found[1] or abs((date.fromisoformat(found[1]) - date.today()).days) <= _NEAR_DAYS
        except ValueError:
            is_near = False
        return "<time>" if is_near else found[0]

    def epoch(found: re.Match[str]) -> str:
        return "<time>" if abs(int(found[1]) - time.time()) <= _NEAR_DAYS * 86400 else found[0]

    return _RECEIPT.sub("<receipt>", _EPOCH.sub(epoch, _STAMP.sub(stamp, line)))


class Shape(NamedTuple):
    """What two lines have in common."""

    shown: str
    pattern: re.Pattern[str]


def _common(one: str, other: str) -> Shape:
    ours, theirs = _TOKEN.split(one), _TOKEN.split(other)
    if len(ours) == len(theirs) and ours[::2] == theirs[::2]:  # the same punctuation, so only words differ
        parts, wild = [a if a == b else None for a, b in zip(ours, theirs, strict=True)], r"(?:<\w+>|[\w.+-]+)"
    else:
        start = _same_length(ours, theirs)
        end = _same_length(ours[start:][::-1], theirs[start:][::-1])
        parts, wild = [*ours[:start], None, *ours[len(ours) - end :]], ".*"
    pattern = "".join(wild if part is None else re.escape(part) for part in parts)
    return Shape("".join(ANY if part is None else part for part in parts), re.compile(pattern, re.DOTALL))


def _same_length(ours: list[str], theirs: list[str]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


@dataclass
class Difference:
    repeated: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    strange: list[str] = field(default_factory=list)


class Expected:
    """The lines of a clean run, in any order. The two runs must have as many lines as each other."""

    def __init__(self, first: Iterable[str], second: Iterable[str]) -> None:
        ours, theirs = Counter(map(without_the_present, first)), Counter(map(without_the_present, second))
        self.lines = ours & theirs
        self.shapes: dict[str, Shape] = {}
        unpaired = [(line, set(_TOKEN.findall(line))) for line in (theirs - ours).elements()]
        for line in (ours - theirs).elements():
            words = set(_TOKEN.findall(line))
            nearest = max(range(len(unpaired)), key=lambda index: len(words & unpaired[index][1]))
            shape = _common(line, unpaired.pop(nearest)[0])
            self.shapes[shape.shown] = shape
            self.lines[shape.shown] += 1

    def compare(self, found: Iterable[str]) -> Difference:
        left, difference = self.lines.copy(), Difference()
        strictest_first = sorted(self.shapes.values(), key=lambda shape: -len(shape.shown))
        for line in map(without_the_present, found):
            fits = [line] if line in self.lines else []
            fits += [shape.shown for shape in strictest_first if shape.pattern.fullmatch(line)]
            if free := [each for each in fits if left[each] > 0]:
                left[free[0]] -= 1
            else:
                (difference.repeated if fits else difference.strange).append(line)
        difference.missing = list(left.elements())
        return difference


def among_effects(difference: Difference, clean: Iterable[str]) -> Difference:
    """More effects on one path than the clean run made are repeats, whatever their bodies say."""
    paths = {without_the_present(line).partition(" ")[0] for line in clean}
    unfilled = Counter(line.partition(" ")[0] for line in difference.missing)
    sorted_out = Difference(difference.repeated.copy(), difference.missing)
    for line in difference.strange:
        unfilled[path := line.partition(" ")[0]] -= 1
        (sorted_out.repeated if path in paths and unfilled[path] < 0 else sorted_out.strange).append(line)
    return sorted_out


def among_facts(difference: Difference, at_start: list[str], on_the_way: Iterable[str]) -> Difference:
    """A count or balance that went too far is a repeat. One that fell short, or an earlier state, is only missing."""
    starts = {_outline(line): _numbers(line) for line in map(without_the_present, at_start)}
    earlier = set(map(without_the_present, [*at_start, *on_the_way]))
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
        elif not (line in earlier or (ways and all(0 <= way < 1 for way in ways))):
            sorted_out.strange.append(line)
    return sorted_out


def _outline(line: str) -> tuple[str, ...]:
    return tuple(_NUMBER.split(line)[::2])


def _numbers(line: str) -> list[float]:
    return [float(number) for number in _NUMBER.findall(line)]
