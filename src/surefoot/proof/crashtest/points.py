"""Crash points and their names."""

import re
from dataclasses import dataclass, field
from typing import Literal, Self

from surefoot.core.errors import Invalid

Kind = Literal["commit", "effect", "provider", "sync"]

KINDS: tuple[Kind, ...] = ("commit", "effect", "provider", "sync")
SYNC_CALLS = ("fsync", "fdatasync")
_PLACES: dict[Kind, str] = {
    "commit": "(before|after) commit",
    "effect": "(before|after) effect .+",
    "provider": "(before|after) apply",
    "sync": "|".join(SYNC_CALLS),
}


def kind_of(place: str) -> Kind | None:
    return next((kind for kind, pattern in _PLACES.items() if re.fullmatch(pattern, place, re.DOTALL)), None)


@dataclass(frozen=True)
class Point:
    """The nth time that a run of the program comes to a place. `detail` says what was there: a path or a file."""

    place: str
    nth: int
    detail: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.place} #{self.nth}"

    @property
    def kind(self) -> Kind | None:
        return kind_of(self.place)

    @classmethod
    def parse(cls, text: str) -> Self:
        place, _, nth = text.rpartition(" #")
        if not (kind_of(place) and re.fullmatch("[1-9][0-9]{0,8}", nth)):
            raise Invalid(
                f"{text!r} is not a crash point. Write one as a report does, in quotes: 'before commit #2', "
                "'after effect refund #1', 'after apply #1' or 'fsync #3'. Join two with ', then '."
            )
        return cls(place, int(nth))


Crashes = tuple[Point, ...]  # of one trial: the first, and with `double` one in the recovery


def name_of(crashes: Crashes) -> str:
    return ", then ".join(map(str, crashes))


def crashes_named(name: str) -> Crashes:
    return tuple(map(Point.parse, re.split(r"(?<=\d), then ", name)))


def while_recovering(points: list[Point]) -> list[Point]:
    """A rerun's points up to the start of its second effect. From there it is an ordinary run, and already swept."""
    has_bodies = any(point.kind == "effect" for point in points)
    start = "before effect " if has_bodies else "before apply"
    starts = [index for index, point in enumerate(points) if point.place.startswith(start)]
    return points[: starts[1]] if starts[1:] else points
