"""One trial's disposable world: its folder, its stores and its provider, and the runs of the program in it."""

import contextlib
import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from surefoot.core.errors import Invalid
from surefoot.engine.trial import Orders, harness_folder, stand_in
from surefoot.proof.crashtest import evidence, guard, syncs
from surefoot.proof.crashtest.crasher import Crasher, Entry
from surefoot.proof.crashtest.evidence import Evidence, Observed
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.points import Point
from surefoot.proof.crashtest.processes import Process, Processes
from surefoot.proof.crashtest.wording import ending
from surefoot.proof.provider import MockProvider, Moment, ProviderCall
from surefoot.store import is_url

_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


class Launch(NamedTuple):
    """One run of the program."""

    status: int | None
    output: str
    points: list[Point]
    crashed_at: Point | None
    shadowed_syncs: int


class Theatre:
    """What the trials of one sweep share."""

    def __init__(self, options: Options, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.processes = Processes(options.cwd)
        self.environment = {**os.environ, **options.env}
        self.guard = "" if options.allow_network else self._post_guard()
        bypass = self.environment.get("no_proxy") or self.environment.get("NO_PROXY")
        if bypass != "*":
            self.environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{bypass or 'localhost'},127.0.0.1")
        if "PYTHONPYCACHEPREFIX" not in self.environment and self.environment.pop("PYTHONDONTWRITEBYTECODE", ""):
            self.environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")  # or each run compiles its imports again
        self._numbers = itertools.count(1)

    def _post_guard(self) -> str:
        (site := self.folder / "site").mkdir()
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(site), self.environment.get("PYTHONPATH"))))
        for name in [name for name in self.environment if name.lower() in _PROXIES]:
            del self.environment[name]  # a proxy on loopback leads beyond it
        return str(shutil.copyfile(guard.__file__, site / "sitecustomize.py"))

    def default_store(self) -> str:
        """What `App()` would open outside a trial."""
        address = self.environment.get("SUREFOOT_STORE") or "surefoot.db"
        in_cwd = os.path.join(os.path.realpath(self.options.cwd or "."), os.path.expanduser(address))
        return address if is_url(address) else os.path.normpath(in_cwd)

    @contextlib.contextmanager
    def stage(self) -> Iterator["Stage"]:
        with contextlib.ExitStack() as cleanup:
            yield Stage(self, self.folder / f"trial-{next(self._numbers)}", cleanup)


class Stage:
    def __init__(self, theatre: Theatre, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self._theatre = theatre
        self._options = options = theatre.options
        self._folder = folder
        self._own = harness_folder(folder)
        self._files = itertools.count(1)
        self._crasher: Crasher | None = None
        self._entries: list[Entry] = []
        self._skip = 0.0
        self._began = time.time()
        for each in (folder, self._own):
            each.mkdir()
            cleanup.callback(shutil.rmtree, each, ignore_errors=True)
        self._provider = cleanup.enter_context(MockProvider(options.provider, window=math.inf))
        self._provider.intercept = self._hear
        self._environment = theatre.environment | {
            "SUREFOOT_TRIAL_DIR": str(folder),
            "SUREFOOT_STORE": stand_in(theatre.default_store(), folder),
            "SUREFOOT_PROVIDER_URL": self._provider.url,
        }
        if options.reset:
            reset = self._start(["/bin/sh", "-c", options.reset], self._file("reset"))
            cleanup.callback(theatre.processes.end, reset)  # a server that it starts lasts as long as the trial
            if (status := reset.wait(options.timeout)) != 0:
                raise Invalid(
                    f"--reset must succeed, but it {ending(status, options.timeout)}.\n{reset.tail()}".strip()
                )

    def launch(
        self, target: Point | None = None, *, list_syncs: bool = False, look: Callable[[], object] | None = None
    ) -> Launch:
        """Run the program until it ends, hangs or is killed at the target."""
        sync_target = target if target and target.kind == "sync" else None
        command, log = list(self._options.command), None
        if list_syncs or sync_target:
            path = self._file("syncs")
            command, log = [*syncs.traced(path, sync_target), *command], syncs.SyncLog(path)
        crasher = Crasher(target, log, look)
        orders = self._own / "orders"
        with contextlib.closing(crasher):
            orders.write_bytes(msgspec.json.encode(Orders(crasher.port, self._skip, self._theatre.guard)))
            self._crasher = crasher
            process = crasher.aim(lambda: self._start(command, self._file("output")))
            try:
                status = process.wait(
                    self._options.timeout, crasher.follow_syncs if sync_target else None, crasher.clock
                )
            finally:
                self._theatre.processes.end(process)
                self._crasher = None
            crasher.follow_syncs()
        orders.unlink()
        self._entries += crasher.entries
        return Launch(status, process.tail(), crasher.points, crasher.crashed_at, log.shadowed if log else 0)

    def outage(self) -> None:
        """With expiring keys, the program stays down until the provider has forgotten them, and its clock says so."""
        if self._options.provider == "expiring":
            self._provider.expire_keys()
            self._skip += evidence.read_stores(self._own).longest_open_window()

    def observe(self) -> Observed:
        if not self._options.observe:
            return Observed()
        printed = self._file("observed")
        process = self._start(["/bin/sh", "-c", self._options.observe], printed, self._file("complaints"))
        try:
            status = process.wait(self._options.timeout)
        finally:
            self._theatre.processes.end(process)
        problem = f"--observe {ending(status, self._options.timeout)}. {process.tail()}".strip() if status != 0 else ""
        return Observed(self._neutral(printed.read_text("utf-8-sig", "backslashreplace")), self._neutral(problem))

    def evidence(self, last: Launch) -> Evidence:
        world = self.observe()
        stores = evidence.read_stores(self._own)
        stores.outcomes, stores.data = (list(map(self._neutral, each)) for each in (stores.outcomes, stores.data))
        requests = [self._neutral(f"{call.path} {call.body}".strip()) for call in self._provider.effects]
        entries = [(name, self._neutral(text)) for name, text in evidence.counted_entries(self._entries, stores)]
        return Evidence(
            last.status, last.output, requests, world, entries, stores, self._began, time.time() + self._skip
        )

    def _neutral(self, text: str) -> str:
        return text.replace(str(self._folder), "$SUREFOOT_TRIAL_DIR").replace(
            self._provider.url, "$SUREFOOT_PROVIDER_URL"
        )

    def _hear(self, moment: Moment, call: ProviderCall) -> bool:
        crasher = self._crasher
        return crasher is not None and crasher.arrive(moment, f"POST {call.path}")

    def _file(self, purpose: str) -> Path:
        return self._own / f"{next(self._files)}-{purpose}.txt"

    def _start(self, command: list[str], out: Path, err: Path | None = None) -> Process:
        return self._theatre.processes.start(command, self._environment, out, err or out)
