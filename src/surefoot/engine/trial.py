"""A program's side of `surefoot crashtest`. Imported only where SUREFOOT_TRIAL_DIR is set.

It is part of the runtime, and not injected from outside, so that `python -I` cannot lead a trial to the real store.
"""

import functools
import hashlib
import os
import socket
import sys
import time
from pathlib import Path

import msgspec

from surefoot.engine.context import SCOPE
from surefoot.engine.system import System

NOT_YET_KNOWN = "-"  # the trial's folder, in an interpreter that imports Surefoot once and then forks for each trial


class Orders(msgspec.Struct):
    """From the harness, for one run of the program."""

    port: int = 0  # on loopback: where to announce each point
    skip: float = 0.0  # seconds that the outage is taken to have lasted
    guard: str = ""  # the file that holds the network guard


class Announcement(msgspec.Struct):
    point: str
    key: str = ""  # with `attempt`, when an effect's body is about to be entered
    attempt: int = 0


def harness_folder(trial_folder: str | Path) -> Path:
    """Beside the trial's folder, which is left wholly to the program and to whatever observes it."""
    return Path(os.path.abspath(_folder_after_fork() if trial_folder == NOT_YET_KNOWN else trial_folder) + ".harness")


@functools.cache
def _folder_after_fork() -> str:
    return os.environ["SUREFOOT_TRIAL_DIR"]


def stand_in(address: str, trial_folder: str | Path) -> str:
    """The disposable store for an address. Stores that differ outside a trial differ inside it."""
    folder = harness_folder(trial_folder)
    if Path(address).parent == folder:
        return address
    return str(folder / f"{hashlib.sha256(os.fsencode(address)).hexdigest()[:16]}.db")


class TrialSystem(System):
    def __init__(self, trial_folder: str) -> None:
        super().__init__()
        self._folder = trial_folder
        is_guarded = trial_folder == NOT_YET_KNOWN or hasattr(sys.modules.get("sitecustomize"), "refuse_outside")
        if not is_guarded and self._orders.guard:
            exec(Path(self._orders.guard).read_bytes(), {"__name__": "surefoot_guard"})

    @functools.cached_property
    def _orders(self) -> Orders:
        """None are given to `--reset`, `--observe` and `--drive`, which are never crashed."""
        try:
            written = (harness_folder(self._folder) / "orders").read_bytes()
        except FileNotFoundError:
            return Orders()
        return Orders() if "SUREFOOT_TRIAL_HELPER" in os.environ else msgspec.json.decode(written, type=Orders)

    def now(self) -> float:
        return time.time() + self._orders.skip

    def point(self, name: str) -> None:
        """Wait for the harness, which either kills this process or hangs up."""
        if not self._orders.port:
            return
        scope = SCOPE.get() if name.startswith("before effect ") else None
        announcement = Announcement(name, scope.key, scope.number) if scope else Announcement(name)
        with socket.socket() as line:
            line.settimeout(None)
            line.connect(("127.0.0.1", self._orders.port))
            line.sendall(msgspec.json.encode(announcement) + b"\n")
            line.recv(1)
