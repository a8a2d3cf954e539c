"""What a benchmark reports. Each topic is a module with `measure(folder)`, which yields these.

Figures, comparisons and targets go to the terminal. Sections and rows go to the page.
"""

import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

SCALE_VARIABLE = "SUREFOOT_BENCH_SCALE"


def scaled(size: int, least: int = 1) -> int:
    """A size or a count of rounds, which `--small` shrinks."""
    return max(round(size * float(os.environ.get(SCALE_VARIABLE, 1))), least)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Figure:
    name: str
    samples: list[float]
    unit: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __str__(self) -> str:
        if len(self.samples) == 1 or not self.median:
            return number(self.median)
        return f"{number(self.median)} ±{(max(self.samples) - min(self.samples)) / 2 / self.median:.0%}"


class Section(NamedTuple):
    """A table of contenders."""

    title: str
    header: list[str]
    rows: list[list[str]]
    method: str


class Row(NamedTuple):
    """In the page's table of other costs."""

    work: str
    medians: str

    @classmethod
    def of(cls, work: str, *figures: Figure) -> Self:
        if len({each.unit for each in figures}) == 1:
            return cls(work, f"{' / '.join(number(each.median) for each in figures)} {figures[0].unit}")
        return cls(work, " / ".join(f"{number(each.median)} {each.unit}" for each in figures))


@dataclass(frozen=True)
class Target:
    """A measured value against the bound that we aim for. Give one of `at_least` and `at_most`."""

    name: str
    value: float
    unit: str = "×"
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool:
        return self.value >= self.at_least if self.at_least is not None else self.value <= self.at_most


@dataclass(frozen=True)
class Comparison:
    """One row, for the release and for today's code. A rate should be high, and anything else low."""

    release: Figure
    today: Figure

    @property
    def cost(self) -> float:
        """Today's time, or size, as a multiple of the release's."""
        return (self.today.median / self.release.median) ** (-1 if self._is_rate else 1)

    @property
    def is_worse(self) -> bool:
        """Whether each of today's samples is worse than each of the release's. With few, noise alone can do that."""
        low, high = (self.today, self.release) if self._is_rate else (self.release, self.today)
        return max(low.samples) < min(high.samples) and round(self.cost, 2) > 1

    @property
    def _is_rate(self) -> bool:
        return self.today.unit.endswith("/s")


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turns(
    rounds: int, unit: str, contenders: dict[str, Callable[[int], float]], seconds: float = math.inf
) -> dict[str, Figure]:
    """Measure the contenders one after another in each round, so that a slow spell of the machine hits them all.

    One whose turns have taken `seconds` in all gets no more.
    """
    samples, spent = {name: [] for name in contenders}, dict.fromkeys(contenders, 0.0)
    for turn in range(rounds):
        for name, measure in contenders.items():
            if spent[name] < seconds:
                started = time.perf_counter()
                samples[name].append(measure(turn))
                spent[name] += time.perf_counter() - started
    return {name: Figure(name, values, unit) for name, values in samples.items()}
