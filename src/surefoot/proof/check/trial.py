"""One life of a subject, in a process of its own: python -m surefoot.proof.check.trial ORDERS"""

import inspect
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Literal

import msgspec

from surefoot.core.errors import Invalid
from surefoot.core.streams import Event
from surefoot.proof.check import subjects
from surefoot.proof.check.fixture import Loaded
from surefoot.proof.check.observing import Examiner, Observation, Receipt
from surefoot.proof.check.projection import Fold
from surefoot.proof.power_loss import Disk

Life = Literal["write and read", "write and close", "write and die", "write and lose power", "read"]
_METHODS = ("append", "events", "state", "close")


class Orders(msgspec.Struct):
    life: Life
    loaded: Loaded
    subject: str
    storage: str
    report: str
    receipts: list[Receipt] = []


class Report(msgspec.Struct):
    receipts: list[Receipt] = []
    initial: Observation | None = None
    recovered: Observation | None = None
    remark: str = ""
    declined: str = ""  # why the subject cannot face this boundary
    refusal: str = ""  # the call itself is wrong


def last_stored(receipts: list[Receipt]) -> Event | None:
    return next((each.event for each in reversed(receipts) if each.outcome == "stored"), None)


class _Trial:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._storage = Path(orders.storage)
        self._factory = subjects.find(orders.subject, orders.loaded.folder)
        self._fold = Fold(orders.loaded.fixture.projection, orders.loaded.folder)

    def live(self) -> Report:
        life = self._orders.life
        if life == "write and lose power":
            return self._lose_power()
        subject = self._open(self._storage)
        examiner = Examiner(subject, self._orders.loaded)
        report = Report(self._orders.receipts if life == "read" else examiner.deliver())
        if life == "write and die":
            _send(self._orders, report)
            os.kill(os.getpid(), signal.SIGKILL)
        if life == "write and read":
            report.initial = examiner.observe(self._empty())
        if life != "write and close":
            report.recovered = examiner.observe(self._empty())
            if last := last_stored(report.receipts):
                report.recovered.probes = examiner.probe(last)
        subject.close()
        return report

    def _lose_power(self) -> Report:
        if "vfs" not in inspect.signature(self._factory).parameters:
            return Report(declined="power loss is simulated inside apsw's SQLite, and this subject takes no vfs=")
        with Disk() as disk:
            subject = self._open(self._new_folder(), vfs=disk.name)
            receipts = Examiner(subject, self._orders.loaded).deliver()
            if not (position := disk.position):
                return Report(declined="the subject wrote nothing through the vfs= that it was given")
            disk.cut(position, self._storage)
            subject.close()
        return Report(receipts, remark=f"{position} file operations")

    def _open(self, folder: Path, **options: str) -> subjects.Subject:
        folder.mkdir(exist_ok=True)
        subject = self._factory(folder, self._fold, **options)
        if lacking := [name for name in _METHODS if not callable(getattr(subject, name, None))]:
            raise Invalid(f"The subject {self._orders.subject} has no method {lacking[0]}. It needs {_METHODS}.")
        return subject

    def _empty(self) -> subjects.Subject:
        return self._open(self._new_folder())

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=Path(self._orders.report).parent))


def _send(orders: Orders, report: Report) -> None:
    Path(orders.report).write_bytes(msgspec.json.encode(report))


def main(path: str) -> None:
    orders = msgspec.json.decode(Path(path).read_bytes(), type=Orders)
    try:
        _send(orders, _Trial(orders).live())
    except Invalid as error:
        _send(orders, Report(refusal=str(error)))


if __name__ == "__main__":
    main(sys.argv[1])
