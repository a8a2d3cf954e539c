"""Takes a command that exits through a trial. Whenever it fails, it is run again, as a supervisor would."""

import threading

from surefoot.proof.crashtest.evidence import Ending
from surefoot.proof.crashtest.injector import Injector
from surefoot.proof.crashtest.points import Plan, Point
from surefoot.proof.crashtest.processes import Process
from surefoot.proof.crashtest.testbed import Finished, Setup, Testbed


class Program:
    def __init__(self, bed: Testbed, setup: Setup) -> None:
        self._bed = bed
        self._setup = setup
        self._second_copy: Process | None = None
        self._overlapping = threading.Lock()

    def carry_out(self, plan: Plan) -> Finished:
        options, hits = self._bed.options, list[Point]()
        for target in plan:
            ending, injector = self._run(target, "the program")
            hit = target if target.fault == "twice" and ending.status == 0 else injector.hit
            hits += [hit] if hit else []
            is_over = ending.status is None or (ending.status == 0 and not options.runs_again_after(target.fault))
            if not hit or not self._setup.recovers or (is_over and hit.fault != "kill"):
                return Finished(ending, hits, injector)
            if hit.fault == "kill":
                self._bed.outage()
        ending, injector = self._run(None, "the rerun")
        if plan and options.parked_exit and ending.status == options.parked_exit and "twice" in options.chosen_faults():
            self._run(None, "")  # what is parked must stay so until a person has looked
        return Finished(ending, hits, injector)

    def _run(self, target: Point | None, who: str) -> tuple[Ending, Injector]:
        timeout = self._bed.options.timeout
        process, injector = launch = self._bed.launch(target, self._setup, self._overlap)
        status = process.wait(timeout, injector.follow_log if target and injector.log else None, injector.clock)
        if status is not None:
            process.wait_for_the_rest(self._bed.options.quiet)  # a child in the background may yet make an effect
        with self._overlapping:
            if self._second_copy and self._second_copy.wait(timeout) is None:
                who, status, process = "the second copy", None, self._second_copy
        self._bed.finish(launch)
        return Ending(who, status, process.tail()), injector

    def _overlap(self) -> None:
        """The second copy may well refuse to run, or wait for the first. Only its effects are judged."""
        with self._overlapping:
            self._second_copy = self._bed.start_program()
            self._second_copy.wait(self._setup.overlap_seconds)
