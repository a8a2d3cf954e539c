"""Times near the present. Two quick clean runs may share one, and a later trial still differs there by right."""

import re
import time
from collections.abc import Collection
from datetime import date
from typing import NamedTuple

_COLON = "(?::|%3A)"
_SECONDS = rf"{_COLON}\d\d(?:[.,]\d+)?"
_TIME = re.compile(
    rf"(?P<date>\d{{4}}-\d\d-\d\d)[T +](?P<dated>\d\d{_COLON}\d\d)(?:{_SECONDS})?"
    rf"|(?<![\d:])(?P<undated>\d\d{_COLON}\d\d){_SECONDS}"
    r"|(?<![\d.])(?P<epoch>\d{10})(?:\d{3}){0,3}(?:\.\d+)?(?!\d)"
)
_DAY = 86400
_NEAR_DAYS = 2
_SLACK_SECONDS = 120  # times are read to the minute


class Time(NamedTuple):
    seconds: int  # in its own zone, which is the same in every run
    has_date: bool

    def follows(self, earlier: "Time", elapsed: float) -> bool:
        """Whether a clock that read `earlier` could read this at most `elapsed` seconds later."""
        gap = self.seconds - earlier.seconds + _SLACK_SECONDS
        return 0 <= (gap if self.has_date and earlier.has_date else gap % _DAY) <= elapsed + 2 * _SLACK_SECONDS


def _if_near(found: re.Match[str]) -> Time | None:
    if found["epoch"]:
        return Time(int(found["epoch"]), True) if abs(int(found["epoch"]) - time.time()) <= _NEAR_DAYS * _DAY else None
    clock = found["dated"] or found["undated"]
    seconds = int(clock[:2]) * 3600 + int(clock[-2:]) * 60
    if not found["date"]:
        return Time(seconds, False)
    try:
        day = date.fromisoformat(found["date"])
    except ValueError:
        return None
    is_near = abs((day - date.today()).days) <= _NEAR_DAYS
    return Time((day - date(1970, 1, 1)).days * _DAY + seconds, True) if is_near else None


def masked(line: str) -> str:
    return _TIME.sub(lambda found: "<time>" if _if_near(found) else found[0], line)


def times_in(line: str) -> list[Time]:
    return [each for each in map(_if_near, _TIME.finditer(line)) if each]


def has_moved(line: str, clean: Collection[Time], elapsed: float) -> bool:
    """Whether the line holds a time that the passing of time does not explain."""
    return any(not any(each.follows(earlier, elapsed) for earlier in clean) for each in times_in(line))
