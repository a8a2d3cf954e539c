"""What a crash test found."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

Verdict = Literal["once", "parked", "duplicated", "lost", "diverged", "stuck", "not reached"]

VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILING: tuple[Verdict, ...] = ("duplicated", "lost", "diverged", "stuck")
MEANINGS: dict[Verdict, str] = {
    "once": "every effect happened as in the clean run",
    "parked": "safe: nothing was repeated, and an unknown outcome was reported",
    "duplicated": "an effect happened more often than in the clean run",
    "lost": "an effect is missing, and nothing says so",
    "diverged": "an effect or a run's result differs from the clean run's",
    "stuck": "the rerun hung or failed",
    "not reached": "the program did not come to this point, so it was not crashed there",
}


@dataclass(frozen=True)
class Trial:
    point: str  # with --double: "after apply #1, then before commit #2"
    verdict: Verdict
    reason: str
    detail: str  # the path or file at the point
    effects: list[str]
    repeat: str  # a shell command
    output: str  # the end of what the last run printed
    seconds: float

    @property
    def failed(self) -> bool:
        return self.verdict in FAILING

    @property
    def title(self) -> str:
        return f"{self.point} ({self.detail})" if self.detail else self.point


@dataclass(frozen=True, repr=False)
class Report:
    command: str
    provider: str
    counted_by: list[str]
    effects: list[str]  # of the clean run
    points: int  # found in the clean run
    notes: list[str]
    trials: list[Trial]
    seconds: float

    @property
    def counts(self) -> dict[Verdict, int]:
        counted = Counter(trial.verdict for trial in self.trials)
        return {verdict: counted[verdict] for verdict in VERDICTS if counted[verdict]}

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.failed]

    @property
    def exit_code(self) -> int:
        return 1 if self.failures else 0 if set(self.counts) - {"not reached"} else 2

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def summary(self) -> str:
        outcome = ("Passed", "Failed", "No crash point was reached")[self.exit_code]
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.counts.items())
        trials = f"{len(self.trials)} trial{'s' * (len(self.trials) != 1)} in {self.seconds:.1f} s"
        return f"{outcome}: {counts} ({trials})." if counts else f"{outcome}."

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "counts": self.counts} | asdict(self)

    def __repr__(self) -> str:
        return f"<crash test of {self.command}. {self.summary}>"

    def __str__(self) -> str:
        failures = [f"{each.verdict} at {each.title}: {each.reason}\n  {each.repeat}" for each in self.failures]
        return "\n".join([self.summary, *failures, *self.notes])
