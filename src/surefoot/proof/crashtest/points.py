"""Faults, the points at which they are applied, and their names."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from surefoot.core.errors import Invalid

Kind = Literal["commit", "effect", "provider", "sync"]

KINDS: tuple[Kind, ...] = ("commit", "effect", "provider", "sync")
REPLY_FAULTS = ("lost-reply", "slow-reply", "error-after-apply")
FAULTS = ("kill", *REPLY_FAULTS, "twice", "two-copies")
GATEWAY_ERROR = "error-after-apply 502"  # tried besides the 500, since many clients retry only a gateway's errors
SYNC_CALLS = ("fsync", "fdatasync")
FILE_CALLS = ("write", "writev", "pwrite64", "pwritev", "rename", "renameat", "renameat2", "unlink", "unlinkat")
CREATE_CALLS = ("open", "openat", "mkdir", "mkdirat")
SEND_CALLS = ("sendto", "sendmsg")
_WRITE = rf"(before|after) ({'|'.join(FILE_CALLS + CREATE_CALLS + SEND_CALLS)})(?: (.+))?"
_PLACES: dict[Kind, str] = {
    "commit": "(before|after) commit",
    "effect": "(before|after) effect .+",
    "provider": "(before|after) apply|during request|after ack",
    "sync": "|".join((*SYNC_CALLS, _WRITE)),
}


def kind_of(place: str) -> Kind | None:
    return next((kind for kind, pattern in _PLACES.items() if re.fullmatch(pattern, place, re.DOTALL)), None)


@dataclass(frozen=True)
class Point:
    """The nth time that a run of the program comes to a place. `detail` says what was there: a path or a file.

    For a fault other than a kill, the place is the fault's name, and `nth` counts the requests that it can apply to.
    """

    place: str
    nth: int
    detail: str = field(default="", compare=False)
    # Which request to that path it is. Concurrent requests come in any order, and each must still get its own trial.
    nth_alike: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return self.place if self.place == "twice" else f"{self.place} #{self.nth}"

    @property
    def kind(self) -> Kind | None:
        return kind_of(self.place)

    @property
    def fault(self) -> str:
        return name if (name := self.place.partition(" ")[0]) in FAULTS else "kill"

    @property
    def is_read(self) -> bool:
        return self.place == "during request" or (self.place == "after ack" and self.detail.startswith("GET "))

    @property
    def write(self) -> tuple[str, str, str] | None:
        """The side, the system call and the file, if this point is at a write."""
        found = re.fullmatch(_WRITE, self.place, re.DOTALL)
        return (found[1], found[2], found[3] or "") if found else None

    @classmethod
    def parse(cls, text: str) -> Self:
        place, _, nth = (text + " #1" if text == "twice" else text).rpartition(" #")
        if not ((kind_of(place) or place in (*FAULTS[1:], GATEWAY_ERROR)) and re.fullmatch("[1-9][0-9]{0,8}", nth)):
            raise Invalid(
                f"{text!r} is not a crash point. Write one as a report does, in quotes: 'before commit #2', "
                "'after effect refund #1', 'after apply #1', 'fsync #3' or 'lost-reply #1'. Join two with ', then '."
            )
        return cls(place, int(nth))


Plan = tuple[Point, ...]  # of one trial: a fault, or with `double` a kill and another in the recovery


def name_of(plan: Plan) -> str:
    return ", then ".join(map(str, plan)) or "clean run"


def plan_named(name: str) -> Plan:
    plan = tuple(map(Point.parse, re.split(r"(?<=\d), then ", name)))
    if plan[1:] and any(point.fault != "kill" for point in plan):
        raise Invalid(f"Only kills can be joined with ', then ', but --at is {name!r}.")
    return plan


def places_of(fault: str) -> tuple[str, ...]:
    """Where a fault that acts on a request applies."""
    if fault == "two-copies":
        return "before apply", "during request"
    return ("after apply",) if fault in REPLY_FAULTS else ()


def fault_points(fault: str, points: list[Point]) -> list[Point]:
    """Where a fault other than a kill applies, in a run that came to these points."""
    if fault == "twice":
        return [Point(fault, 1)]
    worth_trying = set(without_repeats(points))
    requests = enumerate((point for point in points if point.place in places_of(fault)), 1)
    names = [fault, GATEWAY_ERROR] if GATEWAY_ERROR.startswith(fault) else [fault]
    return [replace(point, place=name, nth=nth) for nth, point in requests if point in worth_trying for name in names]


def without_repeats(points: list[Point]) -> list[Point]:
    """Of a row of polls of one address, or of writes to one file, the first and the last stand for all."""
    names = [(each.place, each.detail) if each.write or each.is_read else each for each in points]
    return [each for index, each in enumerate(points) if names[max(index - 1, 0) : index + 2] != [names[index]] * 3]


def while_recovering(points: list[Point]) -> list[Point]:
    """A rerun's points up to the start of its second effect. From there it is an ordinary run, and already swept."""
    has_bodies = any(point.kind == "effect" for point in points)
    start = "before effect " if has_bodies else "before apply"
    starts = [index for index, point in enumerate(points) if point.place.startswith(start)]
    return points[: starts[1]] if starts[1:] else points
