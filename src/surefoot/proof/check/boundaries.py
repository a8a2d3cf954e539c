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
from surefoot.proof.check.trial import Life, Orders, Report
from surefoot.proof.crashtest.processes import Processes


class Boundary(enum.StrEnum):
    SAME_PROCESS = "same-process"
    CLEAN_RESTART = "clean-restart"
    ABRUPT_TERMINATION = "abrupt-termination"
    SIMULATED_POWER_LOSS = "simulated-power-loss"


_FIRST_LIVES: dict[Boundary, tuple[Life, str]] = {
    Boundary.SAME_PROCESS: ("write and read", "One process wrote the events and read them back. Nothing restarted."),
    Boundary.CLEAN_RESTART: ("write and close", "The writer closed the store and exited with status 0."),
    Boundary.ABRUPT_TERMINATION: (
        "write and die",
        "The writer died of SIGKILL straight after its last acknowledged write, with nothing closed or flushed.",
    ),
    Boundary.SIMULATED_POWER_LOSS: (
        "write and lose power",
        "After the last acknowledged write and {}, the files were rebuilt without any write that was not synced.",
    ),
}


class Crossing(NamedTuple):
    happened: str
    report: Report | None = None  # None if the boundary was not crossed, or the subject did not come back
    is_broken: bool = False  # the subject crashed or hung


class _BrokeDown(Exception):
    pass


class Crosser:
    def __init__(self, loaded: Loaded, subject: str, scratch: Path, timeout: float) -> None:
        self._loaded = loaded
        self._subject = subject
        self._scratch = scratch
        self._timeout = timeout

    def cross(self, boundary: Boundary, storage: Path) -> Crossing:
        life, story = _FIRST_LIVES[boundary]
        happened = ""
        try:
            report = self._run(life, storage, Report())
            if report.declined:
                return Crossing(f"Not crossed: {report.declined}.")
            happened = story.format(report.remark)
            if report.recovered is None:
                report = self._run("read", storage, report)
                happened += " A new process read the store."
        except _BrokeDown as fault:
            return Crossing(f"{happened} {fault}".strip(), is_broken=True)
        return Crossing(happened, report)

    def _run(self, life: Life, storage: Path, earlier: Report) -> Report:
        orders, answer, output = (self._scratch / name for name in ("orders", "report", "output"))
        for stale in (answer, output):
            stale.unlink(missing_ok=True)
        given = Orders(life, self._loaded, self._subject, str(storage), str(answer), earlier.receipts)
        orders.write_bytes(msgspec.json.encode(given))
        with contextlib.ExitStack() as cleanup:
            processes = Processes(None)
            cleanup.callback(processes.stop)
            process = processes.start([sys.executable, "-m", trial.__name__, str(orders)], os.environ, output, output)
            status = process.wait(self._timeout)
        report = msgspec.json.decode(answer.read_bytes(), type=Report) if answer.exists() else None
        if report is not None and report.refusal:
            raise Invalid(report.refusal)
        who = "The process that was to read the store" if life == "read" else "The writer"
        if status is None:
            raise _BrokeDown(f"{who} was stuck, and was killed after {self._timeout:g} s.")
        if report is None or status != (-signal.SIGKILL if life == "write and die" else 0):
            last_words = process.tail().strip().rpartition("\n")[2]
            raise _BrokeDown(f"{who} ended unexpectedly, with status {status}. {last_words}")
        return report
