"""The rules that turn a trial's evidence into a verdict."""

import signal
from collections import Counter

from surefoot.core.errors import Invalid
from surefoot.core.limits import shorten
from surefoot.proof.crashtest.evidence import Evidence
from surefoot.proof.crashtest.likeness import Difference, Expected, among_effects, among_facts
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.results import Verdict

START_AFRESH = (
    "Each run must start afresh: keep the program's files in $SUREFOOT_TRIAL_DIR, or clear them with --reset."
)
_SOURCES = {
    "requests": "the mock provider",
    "world": "--observe",
    "entries": "entries into effect bodies",
}


def ending(status: int | None, timeout: float) -> str:
    if status is None:
        return f"was still going after {timeout:g} s (see --timeout)"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def listed(lines: list[str], most: int = 3) -> str:
    counts = list(Counter(lines).items())
    shown = [shorten(line, 160) + (f" (×{count})" if count > 1 else "") for line, count in counts[:most]]
    return "; ".join(shown + [f"and {len(counts) - most} more"] * (len(counts) > most))


class Judge:
    """Holds each trial against two clean runs. `at_start` and `on_the_way` are earlier states of the observed world."""

    def __init__(
        self, options: Options, clean: Evidence, again: Evidence, at_start: list[str], on_the_way: list[str]
    ) -> None:
        self._options = options
        self._clean = clean
        self._at_start = at_start
        self._on_the_way = on_the_way
        sources = ["requests"] * bool(clean.requests) + ["world"] * bool(options.observe)
        sources = sources or ["entries"] * bool(clean.entries)
        self.counted_by = [_SOURCES[source] for source in sources]
        self.counts_entries = sources == ["entries"]
        self._expected = {
            source: _agreed(_SOURCES[source], getattr(clean, source), getattr(again, source))
            for source in dict.fromkeys(["requests", *sources])
        }
        self._outcomes = _agreed("the store's finished runs", clean.stores.outcomes, again.stores.outcomes)

    def varying(self) -> list[str]:
        return [shown for expected in (*self._expected.values(), self._outcomes) for shown in expected.shapes]

    def effects(self, evidence: Evidence) -> list[str]:
        return [line for source in self._expected for line in getattr(evidence, source)]

    def judge(self, trial: Evidence) -> tuple[Verdict, str]:
        """The first rule that applies decides, so a repeat is never excused by anything else."""
        effects, stores = self._difference(trial), trial.stores
        outcomes = self._outcomes.compare(stores.outcomes)
        rerun = "the rerun " + ending(trial.status, self._options.timeout)
        unsettled = "".join(f"; {each}" for each in (*stores.blocked, *stores.unknown, *stores.unfinished)[:2])
        if effects.repeated:
            return "duplicated", f"repeated: {listed(effects.repeated)}"
        if trial.status is None:
            return "stuck", rerun + unsettled
        if effects.strange:
            return "diverged", _instead(effects)
        if len(stores.unknown) > len(self._clean.stores.unknown):
            return "parked", listed(stores.unknown)
        if trial.status == self._options.parked_exit:
            return "parked", f"{rerun}, which is its word that an outcome is unknown"
        if trial.status != 0 or len(stores.blocked) > len(self._clean.stores.blocked):
            last_words = trial.output.strip().rpartition("\n")[2] if trial.status else ""
            return "stuck", rerun + (unsettled or (last_words and f": {shorten(last_words)}"))
        if effects.missing:
            return "lost", f"missing: {listed(effects.missing)}" + (
                trial.observe_problem and f"; {trial.observe_problem}"
            )
        if outcomes.missing:
            return ("diverged", _instead(outcomes)) if outcomes.strange else ("lost", _instead(outcomes) + unsettled)
        return "once", ""

    def _difference(self, trial: Evidence) -> Difference:
        total = Difference()
        for source, expected in self._expected.items():
            found = expected.compare(getattr(trial, source))
            if source == "world":
                found = among_facts(found, self._at_start, self._on_the_way)
            else:
                found = among_effects(found, getattr(self._clean, source))
            total.repeated += found.repeated
            total.missing += found.missing
            total.strange += found.strange
        return total


def _instead(difference: Difference) -> str:
    found, expected = (listed(lines) or "nothing" for lines in (difference.strange, difference.missing))
    return f"found {found}, where the clean run had {expected}"


def _agreed(source: str, first: list[str], second: list[str]) -> Expected:
    if len(first) != len(second):
        raise Invalid(
            f"Two clean runs disagree, so there is nothing to hold a trial against. By {source}, the first has "
            f"{len(first)} ({listed(first) or 'none'}) and the second {len(second)} ({listed(second) or 'none'}). "
            + START_AFRESH
        )
    return Expected(first, second)
