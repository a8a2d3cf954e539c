"""What a benchmark reports. Each topic is a module with `TITLE`, `METHOD` and `measure(folder)`, which yields these."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    samples: list[float]
    unit: str

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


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
        low, high = (self.today, self.release) if self._is_rate else (self.release, self.today)
        return max(low.samples) < min(high.samples) and round(self.cost, 2) > 1

    @property
    def _is_rate(self) -> bool:
        return self.today.unit.endswith("/s")


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turns(rounds: int, unit: str, contenders: dict[str, Callable[[int], float]]) -> dict[str, Figure]:
    """Measure the contenders one after another in each round, so that a slow spell of the machine hits them all."""
    samples = {name: [] for name in contenders}
    for number in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure(number))
    return {name: Figure(name, values, unit) for name, values in samples.items()}
