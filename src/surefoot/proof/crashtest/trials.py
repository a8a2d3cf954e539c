"""Runs trials and judges them, and makes sure of each failure before it is reported."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from surefoot.core.errors import Invalid
from surefoot.proof.crashtest import runs
from surefoot.proof.crashtest.baseline import Baseline, Clean
from surefoot.proof.crashtest.evidence import Evidence
from surefoot.proof.crashtest.harness import Harness
from surefoot.proof.crashtest.points import Plan, name_of
from surefoot.proof.crashtest.results import FAILING, Trial, Verdict
from surefoot.proof.crashtest.runs import Attempt
from surefoot.proof.crashtest.testbed import Setup
from surefoot.proof.crashtest.verdicts import judge, judge_clean_run
from surefoot.proof.crashtest.wording import listed

Progress = Callable[[int, int], object]  # trials done, trials planned so far

_MOST_CLEAN_RUNS = 12
_RUNS_ALONE = 3
WORTH_PRELOADING = 4  # trials: they start the program twice each, and preloading starts it four times


class Trials:
    """Everything that starts a process runs in the pool, where an interrupt cannot land in the middle of it."""

    def __init__(
        self, harness: Harness, pool: ThreadPoolExecutor, progress: Progress, cleans: list[Clean], *, is_traced: bool
    ) -> None:
        self.notes: list[str] = []
        self._harness = harness
        self._options = options = harness.options
        self._pool = pool
        self._progress = progress
        self._cleans = cleans
        self._done = 0
        self.baseline = Baseline(cleans, is_observed=bool(options.observe))
        self._can_learn = True
        shared = sorted(cleans[0].shared_files & cleans[1].shared_files)
        self._shares_no_file = is_traced and not shared
        self._is_parallel = options.trials_at_once() > 1 and bool(options.jobs or not shared)
        self._may_fork = True
        if shared and not options.reset and options.at is None:
            turns = "" if self._is_parallel else ", so trials took turns"
            self.notes.append(
                f"Each run writes {listed(shared)}{turns}. One trial may find what another left there. "
                "--copy-cwd gives each its own copy of the current folder."
            )

    def run(self, plans: Sequence[Plan], *, lists_syscalls: bool = False) -> list[Attempt]:
        usual = self.baseline.clean.ended - self.baseline.clean.began
        setup = Setup(lists_syscalls, None, True, min(2 + 3 * usual, self._options.timeout), self._is_complete)
        is_parallel = self._is_parallel and len(plans) > 1
        if may_fork := self._may_fork and len(plans) >= WORTH_PRELOADING:
            self._pool.submit(self._harness.preload).result()
        attempts = self._all(plans, setup, is_parallel, may_fork)
        for index, first in enumerate(attempts):
            if not self._has_failed(first):
                continue
            if failure := self._confirmed(first, setup, is_parallel or may_fork):
                attempts[index] = failure
                continue
            verdict = self.verdict(first)[0]
            self.notes.append(f"{name_of(first.plan)} was {verdict} once, and then passed {_RUNS_ALONE} times alone.")
            if is_parallel or may_fork:  # trials that can fail each other can also pass each other
                self._is_parallel = self._may_fork = False
                self.notes[-1] += " Every trial was then run again, one at a time."
                return self.run(plans, lists_syscalls=lists_syscalls)
            attempts[index] = self._alone(first.plan, setup)
        return attempts

    def verdict(self, attempt: Attempt) -> tuple[Verdict, str]:
        if not attempt.plan:
            return judge_clean_run(attempt.evidence.traffic)
        verdict, reason = judge(attempt.evidence, self.baseline, self._options)
        if missed := attempt.plan[len(attempt.hits) :]:
            if verdict not in FAILING:  # what went wrong on the way there is a finding all the same
                return "not reached", f"the program ended before {missed[0]}"
            reason += f" ({missed[0]} was not reached)"
        return verdict, reason

    def _all(self, plans: Sequence[Plan], setup: Setup, is_parallel: bool, may_fork: bool) -> list[Attempt]:
        run = functools.partial(runs.attempt, self._harness, setup=setup, may_fork=may_fork)
        futures = (self._pool.submit(run, plan) for plan in plans)
        attempts, planned = [], self._done + len(plans)
        self._progress(self._done, planned)
        for future in list(futures) if is_parallel else futures:
            attempts.append(future.result())
            self._done += 1
            self._progress(self._done, planned)
        return attempts

    def _alone(self, plan: Plan, setup: Setup) -> Attempt:
        return self._pool.submit(runs.attempt, self._harness, plan, setup, may_fork=False).result()

    def _confirmed(self, failure: Attempt, setup: Setup, had_company: bool) -> Attempt | None:
        """The run to report, or None if the failure is put down to the other trials or to a busy machine.

        An effect too many or too few was really counted. Unless other trials can be to blame, one such run is enough,
        for a race in the program need not show every time.
        """
        is_count = self.verdict(failure)[0] in ("duplicated", "lost")
        if is_count and not had_company:
            return failure
        for _ in range(_RUNS_ALONE):
            if self._has_failed(again := self._alone(failure.plan, setup)):
                return again
        return failure if is_count and self._shares_no_file else None

    def _has_failed(self, attempt: Attempt) -> bool:
        """Two clean runs may agree by chance, as a model's wording does. More are run before a difference counts."""
        while self.verdict(attempt)[0] in FAILING:
            if not (self._can_learn and self.baseline.may_vary(attempt.evidence)):
                return True
            try:
                self._cleans.append(self._pool.submit(runs.clean_run, self._harness, is_first=False).result())
                self.baseline = Baseline(self._cleans, is_observed=bool(self._options.observe))
                self._can_learn = len(self._cleans) < _MOST_CLEAN_RUNS
            except Invalid:  # an earlier trial left something behind, so this run was not clean
                self._can_learn = False
        return False

    def _is_complete(self, evidence: Evidence) -> bool:
        found = self.baseline.compare(evidence)
        is_missing = found.effects.missing or found.outcomes.missing or found.data.missing
        return bool(found.effects.repeated or evidence.stores.unknown or not is_missing)

    def as_reported(self, attempt: Attempt) -> Trial:
        verdict, reason = self.verdict(attempt)
        return Trial(
            point=name_of(attempt.plan),
            verdict=verdict,
            reason=reason,
            detail=", ".join(filter(None, (point.detail for point in attempt.hits))),
            effects=self.baseline.effects(attempt.evidence),
            repeat=self._harness.credentials.hidden_in(self._options.to_repeat(attempt.plan)),
            output=attempt.evidence.ending.output,
            seconds=attempt.seconds,
            requests=attempt.evidence.traffic.in_order,
        )
