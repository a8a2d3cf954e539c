"""Takes a subject across each boundary, and says what really happened there."""

import contextlib
import enum
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from surefoot.core.errors import Invalid
from surefoot.proof.check import trial
from surefoot.proof.check.fixture import Loaded
from surefoot.proof.check.trial import Job, Report, Task
from surefoot.proof.crashtest.processes import Processes


class Boundary(enum.StrEnum):
    SAME_PROCESS = "same-process"
    CLEAN_RESTART = "clean-restart"
    ABRUPT_TERMINATION = "abrupt-termination"
    SIMULATED_POWER_LOSS = "simulated-power-loss"
    KILL_AFTER_EACH_WRITE = "kill-after-each-write"


_WRITERS: dict[Boundary, tuple[Task, str]] = {
    Boundary.SAME_PROCESS: ("write and read", "One process wrote the events and read them back. Nothing restarted."),
    Boundary.CLEAN_RESTART: ("write and close", "The writer closed the store and exited with status 0."),
    Boundary.ABRUPT_TERMINATION: (
        "write and die",
        "The writer died of SIGKILL straight after its last acknowledged write, with nothing closed or flushed.",
    ),
    Boundary.SIMULATED_POWER_LOSS: (
        "write and lose power",
        "During and after {}, the files were rebuilt without whatever was not synced.",
    ),
    Boundary.KILL_AFTER_EACH_WRITE: (
        "write more and die",
        "The writer died of SIGKILL after {}, and a new one went on from there.",
    ),
}
WITH_CRASH_POINTS = (Boundary.SIMULATED_POWER_LOSS, Boundary.KILL_AFTER_EACH_WRITE)


class Crossing(NamedTuple):
    happened: str
    report: Report | None = None  # None if the boundary was not crossed, or the subject did not come back
    is_broken: bool = False  # the subject crashed or hung


class _SubjectFailed(Exception):
    pass


class Boundaries:
    def __init__(self, loaded: Loaded, subject: str, scratch: Path, timeout: float) -> None:
        self._loaded = loaded
        self._subject = subject
        self._scratch = scratch
        self._timeout = timeout

    def cross(self, boundary: Boundary, storage: Path) -> Crossing:
        task, description = _WRITERS[boundary]
        points, writes = len(trial.crash_points(self._loaded)), len(self._loaded.deliveries)
        happened, report = "", Report()
        try:
            for _ in range(points if task == "write more and die" else 1):
                report = self._run(task, storage, report)
            if report.declined:
                return Crossing(f"Not crossed: {report.declined}.")
            which = "each of the fixture's writes" if points == writes else f"{points} of the fixture's {writes} writes"
            happened = description.format(which)
            if report.recovered is None:
                report = self._run("read", storage, report)
                happened += " A new process read the store."
        except _SubjectFailed as fault:
            return Crossing(f"{happened} {fault}".strip(), is_broken=True)
        return Crossing(happened, report)

    def _run(self, task: Task, storage: Path, earlier: Report) -> Report:
        job, answer, output = (self._scratch / name for name in ("job", "report", "output"))
        for stale in (answer, output):
            stale.unlink(missing_ok=True)
        job.write_bytes(msgspec.json.encode(Job(task, self._loaded, self._subject, str(storage), str(answer), earlier)))
        with contextlib.ExitStack() as cleanup:
            processes = Processes(None)
            cleanup.callback(processes.stop)
            process = processes.start([sys.executable, "-m", trial.__name__, str(job)], os.environ, output, output)
            status = process.wait(self._timeout)
        report = msgspec.json.decode(answer.read_bytes(), type=Report) if answer.exists() else None
        if report is not None and report.refusal:
            raise Invalid(report.refusal)
        who = "The process that was to read the store" if task == "read" else "The writer"
        if status is None:
            raise _SubjectFailed(f"{who} was stuck, and was killed after {self._timeout:g} s.")
        if report is None or status != (-signal.SIGKILL if task.endswith("die") else 0):
            last_words = process.tail().strip().rpartition("\n")[2]
            raise _SubjectFailed(f"{who} ended unexpectedly, with status {status}. {last_words}")
        return report
