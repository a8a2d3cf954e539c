"""A whole crash test: the clean runs, a trial for each point, and with `double` a trial for each pair."""

import random
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

from surefoot.core.errors import Invalid
from surefoot.proof.crashtest import syncs
from surefoot.proof.crashtest.baseline import DATA, ENTRIES, OUTCOMES, Baseline, Clean
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.points import Crashes, Point, name_of, while_recovering
from surefoot.proof.crashtest.results import Report, Trial
from surefoot.proof.crashtest.stage import Theatre
from surefoot.proof.crashtest.verdicts import judge
from surefoot.proof.crashtest.wording import ending, listed

T = TypeVar("T")
Progress = Callable[[int, int], object]  # trials done, trials planned so far


def sweep(options: Options, progress: Progress = lambda done, planned: None) -> Report:
    """However this ends, no process and no folder is left."""
    folder = tempfile.TemporaryDirectory(prefix="surefoot-crashtest-", ignore_cleanup_errors=True)
    with folder, ThreadPoolExecutor(options.trials_at_once()) as pool:
        theatre = Theatre(options, Path(folder.name).resolve())
        try:
            return Sweep(theatre, pool, progress).run()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            theatre.processes.stop()


class Sweep:
    """Everything that starts a process runs in the pool, where an interrupt cannot land in the middle of it."""

    def __init__(self, theatre: Theatre, pool: ThreadPoolExecutor, progress: Progress) -> None:
        self._theatre = theatre
        self._options = options = theatre.options
        self._pool = pool
        self._progress = progress
        self._random = random.Random(options.seed)
        self._notes: list[str] = []
        self._done = 0
        chosen = options.chosen()
        self._lists_syncs = "sync" in options.points and (not chosen or options.double)
        needs_strace = any(point.kind == "sync" for point in chosen)
        if (self._lists_syncs or needs_strace) and (obstacle := syncs.why_unavailable()):
            if needs_strace:
                raise Invalid(f"The program cannot be crashed at a sync: {obstacle}.")
            self._lists_syncs = False
            self._notes.append(f"Calls of fsync and fdatasync were not crash points: {obstacle}.")

    def run(self) -> Report:
        started, options = time.monotonic(), self._options
        clean = self._pool.submit(self._clean_run, is_first=True).result()
        again = self._pool.submit(self._clean_run, is_first=False).result()
        self._baseline = Baseline(clean, again, is_observed=bool(options.observe))
        points = self._wanted(clean.points)
        self._take_notes(points)
        if any(point.kind == "commit" for point in points):
            self._lists_syncs = False  # a recovery's commits stand for its syncs
        firsts = (
            [options.chosen()] if options.at is not None else self._sampled([(point,) for point in points], "points")
        )
        results = self._trials(firsts)
        pairs = [(*first, second) for first, (_, seconds) in zip(firsts, results, strict=True) for second in seconds]
        results += self._trials(self._sampled(pairs, "pairs of points"))
        return Report(
            command=shlex.join(options.command),
            provider=options.provider,
            counted_by=self._baseline.counted_by,
            effects=self._baseline.effects(clean.evidence),
            points=len(points),
            notes=self._notes,
            trials=[trial for trial, _ in results],
            seconds=round(time.monotonic() - started, 3),
        )

    def _clean_run(self, *, is_first: bool) -> Clean:
        """The first finds the points. The second shows what varies by itself, and the states on the way."""
        with self._theatre.stage() as stage:
            earlier = [stage.observe()]  # it may well fail, with nothing to look at yet
            look = None if is_first else lambda: earlier.append(stage.observe())
            launch = stage.launch(list_syncs=is_first and self._lists_syncs, look=look)
            if launch.status != 0:
                which = "The clean run" if is_first else "The first clean run passed, but the second"
                advice = "" if is_first else " Does it need --reset to start afresh?"
                how = ending(launch.status, self._options.timeout)
                raise Invalid(f"{which} {how}, so nothing was crashed.{advice}\n{launch.output}".strip())
            evidence = stage.evidence(launch)
        if evidence.world.problem:
            raise Invalid(f"After the clean run, {evidence.world.problem}")
        if shadowed := launch.shadowed_syncs:
            self._notes.append(
                f"Syncs that were not crash points: {shadowed}. strace counts by thread, and another got there first."
            )
        return Clean(launch.points, evidence, earlier)

    def _trials(self, plans: Sequence[Crashes]) -> list[tuple[Trial, list[Point]]]:
        planned = self._done + len(plans)
        self._progress(self._done, planned)
        futures = [self._pool.submit(self._trial, crashes) for crashes in plans]
        for future in as_completed(futures):
            future.result()
            self._done += 1
            self._progress(self._done, planned)
        return [future.result() for future in futures]

    def _trial(self, crashes: Crashes) -> tuple[Trial, list[Point]]:
        """Also returns the points at which its recovery should be crashed in turn."""
        started, details = time.monotonic(), []
        explores = self._options.double and len(crashes) == 1
        with self._theatre.stage() as stage:
            for point in crashes:
                launch = stage.launch(point)
                if launch.crashed_at is None:
                    break
                details.append(launch.crashed_at.detail)
                stage.outage()
            else:
                launch = stage.launch(list_syncs=explores and self._lists_syncs)
            evidence = stage.evidence(launch)
        verdict, reason = judge(evidence, self._baseline, self._options)
        if len(details) < len(crashes):
            explores = False
            if verdict in ("once", "parked"):  # what went wrong on the way there is a finding all the same
                verdict, reason = "not reached", f"the program ended before {crashes[len(details)]}"
            else:
                reason += f" ({crashes[len(details)]} was not reached)"
        trial = Trial(
            point=name_of(crashes),
            verdict=verdict,
            reason=reason,
            detail=", ".join(filter(None, details)),
            effects=self._baseline.effects(evidence),
            repeat=self._options.to_repeat(crashes),
            output=launch.output,
            seconds=round(time.monotonic() - started, 3),
        )
        return trial, self._wanted(while_recovering(launch.points)) if explores else []

    def _wanted(self, points: list[Point]) -> list[Point]:
        return [point for point in points if point.kind in self._options.points]

    def _sampled(self, plans: list[T], what: str) -> list[T]:
        size = self._options.sample
        if size is None or size >= len(plans):
            return plans
        self._notes.append(f"Only {size} of {len(plans)} {what} were tried, chosen by seed {self._options.seed}.")
        return [plans[index] for index in sorted(self._random.sample(range(len(plans)), size))]

    def _take_notes(self, points: list[Point]) -> None:
        """Say whatever makes a pass mean less than it seems to."""
        note, baseline = self._notes.append, self._baseline
        if not points and not self._options.at:
            note(
                "The clean run came to no crash point of the chosen kinds. A program has them if it uses Surefoot, "
                "posts to $SUREFOOT_PROVIDER_URL, or calls fsync."
            )
        elif ENTRIES in baseline.counted_by:
            note(
                "For effects that neither the mock provider nor --observe saw, entries into effect bodies were counted "
                "instead. A dedupe_window, a NotApplied and a lookup's answer were taken on trust."
            )
        elif set(baseline.counted_by) <= {OUTCOMES, DATA}:
            note(
                "No effect was counted, so none could be found duplicated or lost. "
                "Post effects to $SUREFOOT_PROVIDER_URL, or give --observe."
            )
        if baseline.is_world_unchanged:
            note("--observe printed the same before and after the clean run, so it could not show a lost effect.")
        if baseline.is_data_unsteady:
            note("States and streams were not compared, because their sizes differ between two clean runs.")
        if varying := baseline.varying():
            note(f"Parts that differ between two clean runs were not compared: {listed(varying)}")
        if self._options.parked_exit == 1:
            note("With --parked-exit 1, a rerun that dies of any error counts as parked. Prefer a status of its own.")
