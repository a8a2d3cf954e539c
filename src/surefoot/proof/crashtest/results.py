"""What a crash test found."""

from collections import Counter
from typing import Literal, get_args

import msgspec

Verdict = Literal["once", "parked", "duplicated", "lost", "diverged", "stuck", "not reached"]

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILING: tuple[Verdict, ...] = ("duplicated", "lost", "diverged", "stuck")
MEANINGS: dict[Verdict, str] = {
    "once": "every effect happened as in the clean run",
    "parked": "safe: nothing was repeated, and an unknown outcome was reported",
    "duplicated": "an effect happened more often than in the clean run, or than its route allows",
    "lost": "an effect is missing, and nothing says so",
    "diverged": "an effect, a state or a run's result differs from the clean run's",
    "stuck": "the rerun hung or failed",
    "not reached": "the program did not come to this point, so it was not crashed there",
}


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    point: str  # with --double: "after apply #1, then before commit #2"
    verdict: Verdict
    reason: str
    detail: str  # the path or file at the point
    effects: list[str]
    repeat: str  # a shell command
    output: str  # the end of what the last run printed
    seconds: float
    requests: list[str]  # in order, each with its key and what came of it


def title(trial: Trial) -> str:
    return f"{trial.point} ({trial.detail})" if trial.detail else trial.point


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """Made by the crash test alone."""

    command: str
    provider: str
    counted_by: list[str]
    effects: list[str]  # of the clean run
    points: int  # found in the clean run
    notes: list[str]
    trials: list[Trial]
    seconds: float
    not_tried: list[str]
    unproven: list[str]  # why there is no pass, even if no trial failed

    @property
    def counts(self) -> dict[Verdict, int]:
        counted = Counter(trial.verdict for trial in self.trials)
        return {verdict: counted[verdict] for verdict in VERDICTS if counted[verdict]}

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.verdict in FAILING]

    @property
    def passed(self) -> bool:
        return self._outcome() == "Passed"

    @property
    def summary(self) -> str:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.counts.items())
        trials = f"{len(self.trials)} trial{'s' * (len(self.trials) != 1)} in {self.seconds:.1f} s"
        return f"{self._outcome()}: {counts} ({trials})." if counts else f"{self._outcome()}."

    def _outcome(self) -> str:
        if self.failures:
            return "Failed"
        if not set(self.counts) - {"not reached"}:
            return "No crash point was reached"
        if not self.counted_by:
            return "Nothing was counted, so nothing is shown"
        return "Not proven" if self.unproven else "Passed"

    def __repr__(self) -> str:
        return f"<crash test of {self.command}. {self.summary}>"

    def __str__(self) -> str:
        failures = [f"{each.verdict} at {title(each)}: {each.reason}\n  {each.repeat}" for each in self.failures]
        return "\n".join([self.summary, *failures, *remarks(self)])


def remarks(report: Report) -> list[str]:
    """What every form of the report says besides its trials."""
    not_tried = [f"Not tried: {'; '.join(report.not_tried)}."] * bool(report.not_tried)
    return [*report.notes, *not_tried, *report.unproven]
