"""A whole crash test: the clean runs, a trial for each fault at each point, and with `double` one for each pair."""

import contextlib
import random
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from surefoot.core.errors import Invalid
from surefoot.proof.crashtest import coverage, runs, syscalls
from surefoot.proof.crashtest.baseline import DATA, ENTRIES, OUTCOMES, PROXY, REQUESTS, Baseline, Clean
from surefoot.proof.crashtest.coverage import Window
from surefoot.proof.crashtest.harness import Harness
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.points import Plan, Point, fault_points, while_recovering, without_repeats
from surefoot.proof.crashtest.results import FAILING, Report, Trial
from surefoot.proof.crashtest.routes import Route
from surefoot.proof.crashtest.runs import Attempt
from surefoot.proof.crashtest.trials import WORTH_PRELOADING, Progress, Trials
from surefoot.proof.crashtest.wording import listed

# A database uses pwrite instead, and its syncs stand for those.
_JOURNAL_WRITES = ("after write", "after rename", "after unlink")


@contextlib.contextmanager
def harness_for(options: Options, routes: Sequence[Route]) -> Iterator[tuple[Harness, ThreadPoolExecutor]]:
    """However this ends, no process and no folder is left."""
    folder = tempfile.TemporaryDirectory(prefix="surefoot-crashtest-", ignore_cleanup_errors=True)
    with folder, ThreadPoolExecutor(options.trials_at_once()) as pool:
        harness = Harness(options, routes, Path(folder.name).resolve())
        try:
            yield harness, pool
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            harness.processes.stop()


def sweep(options: Options, progress: Progress = lambda done, planned: None) -> Report:
    with harness_for(options, options.read_routes()) as (harness, pool):
        return Sweep(harness, pool, progress).run()


class Sweep:
    def __init__(self, harness: Harness, pool: ThreadPoolExecutor, progress: Progress) -> None:
        self._started = time.monotonic()
        self._harness = harness
        self._options = options = harness.options
        self._pool = pool
        self._random = random.Random(options.seed)
        self._faults = options.chosen_faults()
        self._notes: list[str] = []
        self._tries_syscalls = self._check_strace()
        # Tracing also shows the files that trials would share.
        is_traced = options.at is None and (self._tries_syscalls or not syscalls.why_unavailable())
        self._first = pool.submit(runs.clean_run, harness, is_first=True, lists_syscalls=is_traced).result()
        kills = len(self._kill_points(self._first.points)) * ("kill" in self._faults and options.at is None)
        if min(kills, options.sample or kills) >= WORTH_PRELOADING:  # the second clean run leaves cores idle
            pool.submit(harness.preload).result()
        self._second = pool.submit(
            runs.clean_run, harness, is_first=False, lists_syscalls=is_traced, looks_on=True
        ).result()
        self._trials = Trials(harness, pool, progress, [self._first, self._second], is_traced=is_traced)
        # Writes are taken from the second run, since the first may fill caches. Those to temporary names are left out.
        places = {point.place for point in self._first.points}
        self._repeatable = {point for point in self._second.points if point.place in places}

    def _check_strace(self) -> bool:
        options, chosen = self._options, self._options.chosen()
        is_wanted = "sync" in options.points and "kill" in self._faults and (not chosen or options.double)
        is_needed = any(point.kind == "sync" for point in chosen)
        if (is_wanted or is_needed) and (obstacle := syscalls.why_unavailable()):
            if is_needed:
                raise Invalid(f"The program cannot be crashed at a sync: {obstacle}.")
            self._notes.append(f"Calls of fsync and fdatasync were not crash points: {obstacle}.")
            return False
        return is_wanted

    def run(self) -> Report:
        options, points = self._options, self._points()
        for clean in (self._first.evidence, self._second.evidence):
            if self._has_failure(
                [undisturbed := Attempt((), [], [], clean, False, round(clean.ended - clean.began, 3))]
            ):
                trials = [self._trials.as_reported(undisturbed)]
                return self._report(points, trials, ["any fault, since the clean run is wrong already"], [])
        needed = coverage.windows(self._first.points, self._faults)
        plans = [options.chosen()] if options.at is not None else self._sampled(points, needed)
        # A Surefoot program's commits stand for the syncs of its recovery.
        lists_syscalls = options.double and self._tries_syscalls and all(each.kind != "commit" for each in points)
        attempts = self._trials.run(plans, lists_syscalls=lists_syscalls)
        if options.at is None and not (options.sample and needed) and not self._has_failure(attempts):
            observed, near = self._observed_windows()
            further = [*dict.fromkeys([*(point for window in observed for point in window.points), *near])]
            further = [point for point in further if (point,) not in plans][: options.sample]
            attempts += self._trials.run([(point,) for point in further], lists_syscalls=lists_syscalls)
            needed += observed
        attempts += self._trials.run(self._pairs(attempts))
        tried = {point for each in attempts for point in each.hits[:1]}
        unproven = [
            *coverage.uncounted(self._first, self._harness.routes, self._trials.baseline),
            *coverage.untried_windows(needed, tried, options),
        ] * (not self._has_failure(attempts))
        trials = list(map(self._trials.as_reported, attempts))
        return self._report(points, trials, list(self._not_tried(attempts)), unproven)

    def _points(self) -> list[Point]:
        """Where the clean run is to meet a fault."""
        steady = {each.detail for each in self._second.points}  # a path with a fresh id can be found only by its turn
        clean = [each if each.detail in steady else replace(each, nth_alike=0) for each in self._first.points]
        kills = self._kill_points(clean)
        if self._options.routes is not None and self._tries_syscalls:
            steps = [each for each in self._second.points if not each.write or self._is_journal_write(each)]
            kills += [each for each in without_repeats(steps) if each.write]
        return [each for fault in self._faults for each in (kills if fault == "kill" else fault_points(fault, clean))]

    def _kill_points(self, points: list[Point]) -> list[Point]:
        return without_repeats([each for each in points if each.kind in self._options.points and not each.write])

    def _is_journal_write(self, point: Point) -> bool:
        is_emptied = point.detail == syscalls.EMPTIES and point.place.startswith("after ")
        return (is_emptied or point.place.startswith(_JOURNAL_WRITES)) and point in self._repeatable

    def _pairs(self, attempts: list[Attempt]) -> list[Plan]:
        recovered = [
            each for each in attempts if len(each.plan) == len(each.hits) == 1 and each.plan[0].fault == "kill"
        ]
        pairs = [
            (*each.plan, replace(second, nth_alike=0))
            for each in (recovered if self._options.double else ())
            for second in self._kill_points(while_recovering(each.last_points))
        ]
        return [pairs[index] for index in self._sample(len(pairs), "pairs of points")]

    def _sampled(self, points: list[Point], needed: list[Window]) -> list[Plan]:
        """A sample that fell in no effect's window could not pass, so one of its points is then exchanged."""
        chosen = self._sample(len(points), "points")
        in_a_window = {point for window in needed for point in window.points}
        inside = [index for index, point in enumerate(points) if point in in_a_window]
        if inside and not set(inside) & set(chosen):
            chosen = sorted([*chosen[1:], self._random.choice(inside)])
        return [(points[index],) for index in chosen]

    def _sample(self, count: int, what: str) -> list[int]:
        size = self._options.sample
        if size is None or size >= count:
            return list(range(count))
        self._notes.append(f"Only {size} of {count} {what} were tried, chosen by seed {self._options.seed}.")
        return sorted(self._random.sample(range(count), size))

    def _observed_windows(self) -> tuple[list[Window], list[Point]]:
        baseline = self._trials.baseline

        def probe(point: Point) -> list[str] | None:
            world = self._pool.submit(runs.world_at, self._harness, point).result()
            return None if world is None else baseline.state(world)

        gaps = coverage.gaps(self._second, baseline, self._repeatable if self._tries_syscalls else set())
        found = [coverage.windows_in(gap, probe) for gap in gaps if "kill" in self._faults]
        return [window for each, _ in found for window in each], [point for _, near in found for point in near]

    def _has_failure(self, attempts: list[Attempt]) -> bool:
        return any(self._trials.verdict(each)[0] in FAILING for each in attempts)

    def _not_tried(self, attempts: list[Attempt]) -> Iterator[str]:
        if any(each.was_outwaited for each in attempts):
            yield f"a reply slower than {self._options.patience:g} s, for which the program waited (see --timeout)"
        applied = {point.fault for each in attempts for point in each.hits}
        yield from coverage.not_tried(self._options, applied, self._harness.routes, self._first)

    def _report(self, points: list[Point], trials: list[Trial], not_tried: list[str], unproven: list[str]) -> Report:
        options, baseline = self._options, self._trials.baseline
        has_routes = options.routes is not None
        return Report(
            command=self._harness.credentials.hidden_in(shlex.join(options.command)),
            provider=options.provider,
            counted_by=[PROXY if each == REQUESTS and has_routes else each for each in baseline.counted_by],
            effects=baseline.effects(self._first.evidence),
            points=len(points),
            notes=[*_caveats(options, baseline, self._first, points), *self._notes, *self._trials.notes],
            trials=trials,
            seconds=round(time.monotonic() - self._started, 3),
            not_tried=list(map(self._harness.credentials.hidden_in, not_tried)),
            unproven=unproven,
        )


def _caveats(options: Options, baseline: Baseline, clean: Clean, points: list[Point]) -> Iterator[str]:
    """Whatever makes a pass mean less than it seems to."""
    if clean.shadowed_syncs and "sync" in options.points:
        yield (
            f"Syncs that were not crash points: {clean.shadowed_syncs}. "
            "strace counts by thread, and another got there first."
        )
    if not points and not options.at:
        yield (
            "The clean run came to no crash point of the chosen kinds. A program has them if it uses Surefoot, "
            "sends requests through --routes or to $SUREFOOT_PROVIDER_URL, or calls fsync."
        )
    elif ENTRIES in baseline.counted_by:
        yield (
            "For effects that neither the mock provider nor --observe saw, entries into effect bodies were counted "
            "instead. A dedupe_window, a NotApplied and a lookup's answer were taken on trust."
        )
    elif set(baseline.counted_by) <= {OUTCOMES, DATA}:
        yield (
            "No effect was counted, so none could be found duplicated or lost. "
            "Send effects through --routes or to $SUREFOOT_PROVIDER_URL, or give --observe."
        )
    if baseline.is_world_unchanged:
        yield "--observe printed the same before and after the clean run, so it could not show a lost effect."
    if baseline.is_data_unsteady:
        yield "States and streams were not compared, because their sizes differ between two clean runs."
    if varying := baseline.varying():
        yield f"Parts that differ between two clean runs were not compared: {listed(varying)}"
    if options.parked_exit == 1:
        yield "With --parked-exit 1, a rerun that dies of any error counts as parked. Prefer a status of its own."
