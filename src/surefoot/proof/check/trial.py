"""One process's work with a subject, on one side of a boundary: python -m surefoot.proof.check.trial JOB"""

import contextlib
import inspect
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from surefoot.core.errors import Invalid
from surefoot.proof.check import subjects
from surefoot.proof.check.fixture import Loaded
from surefoot.proof.check.observing import Client, Crash, Observation, Transcript, spread
from surefoot.proof.check.projection import Fold
from surefoot.proof.check.scenarios import Plan, Planner
from surefoot.proof.check.writes import Receipt, acknowledged
from surefoot.proof.power_loss import Disk

Task = Literal[
    "write and read", "write and close", "write and die", "write more and die", "write and lose power", "read"
]

_METHODS = ("append", "events", "state", "close")
_MOST_CRASHES = 20


class Report(msgspec.Struct):
    """What has happened so far. Each process is given the one before's."""

    receipts: list[Receipt] = []  # for the fixture's events
    scenarios: dict[str, list[Receipt]] = {}
    crashes: list[Crash] = []
    initial: Observation | None = None
    recovered: Observation | None = None
    declined: str = ""  # why the subject cannot face this boundary
    refusal: str = ""  # the call itself is wrong


class Job(msgspec.Struct):
    task: Task
    loaded: Loaded
    subject: str
    storage: str  # the folder of the fixture's store. The other stores get folders beside it.
    report: str
    earlier: Report


def crash_points(loaded: Loaded) -> list[int]:
    """The counts of the fixture's events after which a store is crashed."""
    return spread(range(1, len(loaded.deliveries) + 1), _MOST_CRASHES)


class Trial:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._loaded = job.loaded
        self._storage = Path(job.storage)
        self._factory = subjects.find(job.subject, job.loaded.folder)
        self._fold = Fold(job.loaded.fixture.projection, job.loaded.folder)
        self._report = job.earlier
        self._clients: dict[Path, Client] = {}

    def run(self) -> Report:
        task, report = self._job.task, self._report
        if task == "write and lose power":
            return self._write_and_lose_power()
        if task == "write more and die":
            self._write_to_next_crash()
        elif task != "read":
            self._write_scenarios(self._client)
            self._deliver(self._client(self._storage), report.receipts, len(self._loaded.deliveries))
        if task in ("write and die", "write more and die"):
            _send(self._job, report)
            os.kill(os.getpid(), signal.SIGKILL)
        if task == "write and read":
            report = replace(report, initial=self._observe())
        if task != "write and close":
            report = replace(report, recovered=self._examine())
        self._close_all()
        return report

    def _write_to_next_crash(self) -> None:
        """A crash is tried in two ways, since each hides a fault that the other shows.

        A new store takes all the events so far from this one process, which shows a store that flushes only some
        writes. The fixture's store takes only the next, which shows one that goes wrong as it writes after a crash.
        """
        report, points = self._report, crash_points(self._loaded)
        number = len(report.crashes) + 1
        count = points[number - 1]
        self._write_scenarios(self._client, share=number / len(points))
        crash = Crash(f"killed after write {count}", str(self._beside(f"crash-{number}")), [])
        self._deliver(self._client(Path(crash.folder)), crash.receipts, count)
        report.crashes.append(crash)
        self._deliver(self._client(self._storage), report.receipts, count)

    def _write_and_lose_power(self) -> Report:
        if "vfs" not in inspect.signature(self._factory).parameters:
            return Report(declined="power loss is simulated inside apsw's SQLite, and this subject takes no vfs=")
        disks: dict[Path, Disk] = {}
        with contextlib.ExitStack() as cleanup:

            def on_disk(folder: Path) -> Client:
                if folder not in disks:
                    disks[folder] = cleanup.enter_context(Disk())
                    self._clients[folder] = self._open(self._new_folder(), vfs=disks[folder].name)
                return self._clients[folder]

            self._write_scenarios(on_disk)
            for count in crash_points(self._loaded):
                self._cut_power_at(count, on_disk(self._storage), disks[self._storage])
            is_used = disks[self._storage].position > 0
            for folder, disk in disks.items():
                disk.cut(disk.position, folder)
            self._close_all()
        return self._report if is_used else Report(declined="the subject wrote nothing through the vfs= it was given")

    def _cut_power_at(self, count: int, client: Client, disk: Disk) -> None:
        """Keep the files as they would be just after that write, and at each sync within it."""
        receipts, crashes = self._report.receipts, self._report.crashes
        self._deliver(client, receipts, count - 1)
        start = disk.position
        self._deliver(client, receipts, count)
        end = disk.position
        syncs = [at for at in range(start + 1, end) if disk.operations[at - 1].kind == "sync"]
        for position in [*syncs, end]:
            folder, is_mid_write = self._beside(f"crash-{len(crashes) + 1}"), position < end
            disk.cut(position, folder)
            when = f"power cut {'during' if is_mid_write else 'after'} write {count}"
            crashes.append(Crash(when, str(folder), list(receipts), is_mid_write))

    def _deliver(self, client: Client, receipts: list[Receipt], count: int) -> None:
        for delivery in self._loaded.deliveries[len(receipts) : count]:
            receipts.append(client.deliver(delivery, receipts))

    def _write_scenarios(self, client_of: Callable[[Path], Client], share: float = 1) -> None:
        """Go on until this share of each scenario's writes before the boundary is done."""
        for key, plan in self._plans(client_of(self._storage)).items():
            if isinstance(plan, Plan):
                client, receipts = client_of(self._beside(key)), self._report.scenarios.setdefault(key, [])
                receipts += map(client.write, plan.before[len(receipts) : round(share * len(plan.before))])

    def _observe(self) -> Observation:
        return self._client(self._storage).observe(self._report.receipts, self._open(self._new_folder()))

    def _examine(self) -> Observation:
        seen, client = self._observe(), self._client(self._storage)
        stored = acknowledged(self._report.receipts)
        return replace(
            seen,
            probes=client.probe(stored[-1]) if stored else {},
            scenarios={key: self._finish(key, plan) for key, plan in self._plans(client).items()},
            crashes=list(map(self._read_crashed, self._report.crashes)),
        )

    def _finish(self, key: str, plan: Plan | str) -> Transcript | str:
        """It writes before it reads, since a read may load what a write would have missed."""
        if isinstance(plan, str):
            return plan
        folder = self._beside(key)
        receipts = self._report.scenarios[key] + list(map(self._client(folder).write, plan.after))
        readings = self._client(folder).read_back(receipts)
        if self._job.task == "read" and plan.after:  # those writes, too, must outlast a restart
            self._clients.pop(folder).close()
            readings += self._client(folder).read_back(receipts)
        self._clients.pop(folder).close()
        return Transcript(receipts, readings)

    def _read_crashed(self, crash: Crash) -> Crash:
        with contextlib.closing(self._open(Path(crash.folder))) as client:
            return replace(crash, readings=client.read_back(crash.receipts))

    def _plans(self, client: Client) -> dict[str, Plan | str]:
        return Planner(self._loaded, self._fold, client.unsupported).plans()

    def _client(self, folder: Path) -> Client:
        """It stays open, and so is open at a kill."""
        if folder not in self._clients:
            self._clients[folder] = self._open(folder)
        return self._clients[folder]

    def _close_all(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()

    def _open(self, folder: Path, **options: str) -> Client:
        folder.mkdir(exist_ok=True)
        subject = self._factory(folder, self._fold, **options)
        if lacking := [name for name in _METHODS if not callable(getattr(subject, name, None))]:
            raise Invalid(f"The subject {self._job.subject} has no method {lacking[0]}. It needs {_METHODS}.")
        return Client(subject, self._loaded)

    def _beside(self, name: str) -> Path:
        return self._storage.with_name(f"{self._storage.name}-{name}")

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=Path(self._job.report).parent))


def _send(job: Job, report: Report) -> None:
    Path(job.report).write_bytes(msgspec.json.encode(report))


def main(path: str) -> None:
    job = msgspec.json.decode(Path(path).read_bytes(), type=Job)
    try:
        _send(job, Trial(job).run())
    except Invalid as error:
        _send(job, Report(refusal=str(error)))


if __name__ == "__main__":
    main(sys.argv[1])
