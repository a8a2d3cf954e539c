"""One trial's disposable world: its folder, its stores and its proxy, and the runs of the program in it."""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from surefoot.core.errors import Invalid
from surefoot.engine.trial import Orders, harness_folder, stand_in
from surefoot.proof.crashtest import evidence, syscalls
from surefoot.proof.crashtest.evidence import Ending, Evidence, Observed, Traffic
from surefoot.proof.crashtest.folders import copy_folder
from surefoot.proof.crashtest.harness import Harness
from surefoot.proof.crashtest.injector import Entry, Injector
from surefoot.proof.crashtest.options import with_port
from surefoot.proof.crashtest.points import Point
from surefoot.proof.crashtest.processes import UNTRACED, Process, Tracer
from surefoot.proof.crashtest.proxy import APPLIED, CONFLICT, Exchange, Proxy
from surefoot.proof.crashtest.routes import MOCK
from surefoot.proof.crashtest.wording import ending
from surefoot.store import is_url

_GRACE_SECONDS = 0.3


class Setup(NamedTuple):
    """How a trial is to be run, apart from its faults."""

    lists_syscalls: bool = False  # of the run after the last kill
    look: Callable[[Point], object] | None = None
    recovers: bool = True  # false: stop at the kill
    overlap_seconds: float = 0.0  # how long a second copy gets, while the first is held
    is_complete: Callable[[Evidence], bool] | None = None  # whether a service has nothing left to do


class Launch(NamedTuple):
    """One run of the program."""

    process: Process
    injector: Injector


class Finished(NamedTuple):
    ending: Ending
    hits: list[Point]  # the faults that were applied
    last: Injector


class Testbed(contextlib.ExitStack):
    def __init__(self, harness: Harness, *, may_fork: bool = False) -> None:
        super().__init__()
        self.options = harness.options
        self.credentials = harness.credentials
        self._harness = harness
        number = harness.next_number()
        self._folder = harness.folder / f"trial-{number}"
        self._own = harness_folder(self._folder)
        self._cwd = self._own / "cwd" / harness.cwd.name if self.options.copy_cwd else harness.cwd
        self._interpreters = harness.interpreters(number) if may_fork else []
        self._files = itertools.count(1)
        self._injector: Injector | None = None
        self._overlap: Callable[[], object] = lambda: None
        self._entries: list[Entry] = []
        self._ports: set[int] = set()  # that the program connected to
        self._fakes = [each for each in harness.routes if each.upstream and each.is_effect(each.method)]
        self._skip = 0.0
        self._began = time.time()

    def __enter__(self) -> Self:
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise
        return self

    def _set_up(self) -> None:
        for each in (self._folder, self._own):
            each.mkdir()
            self.callback(shutil.rmtree, each, ignore_errors=True)
        self.proxy = Proxy(
            self._harness.routes, self.options, self.credentials, lambda: self._injector, lambda: self._overlap()
        )
        self.callback(self.proxy.close)
        self._variables = {"SUREFOOT_TRIAL_DIR": str(self._folder), "SUREFOOT_STORE": self._default_store()}
        if self.options.copy_cwd:
            self._cwd.parent.mkdir()
            copy_folder(self._harness.cwd, self._cwd, leave_out=self._harness.folder)
            self._variables["PWD"] = str(self._cwd)
        if self.options.reset:
            reset = self._start(["/bin/sh", "-c", self.options.reset], self.proxy.addresses)
            if (status := reset.wait(self.options.timeout)) != 0:  # a server that it starts lasts for the trial
                how = ending(status, self.options.timeout)
                raise Invalid(f"--reset must succeed, but it {how}.\n{reset.tail()}".strip())

    def _default_store(self) -> str:
        """The stand-in for what `App()` would open outside a trial."""
        address = self._harness.environment.get("SUREFOOT_STORE") or "surefoot.db"
        path = os.path.normpath(self._cwd / os.path.expanduser(address))
        return stand_in(address if is_url(address) else path, self._folder)

    def launch(self, target: Point | None, setup: Setup, overlap: Callable[[], object], port: int = 0) -> Launch:
        """Start the program. Until `finish`, its points are heard and the target's fault is applied."""
        held = target if target and target.kind == "sync" else None
        tracer, log = list[str](), None
        path, folders = self._file("syscalls"), syscalls.Folders(self._harness.folder, self._folder, self._cwd)
        if held or (setup.lists_syscalls and not target):
            tracer, log = syscalls.traced(path, held, folders[1:]), syscalls.SyscallLog(path, held, folders)
        elif self._fakes and not syscalls.why_unavailable():
            tracer, log = syscalls.traced_connections(path), syscalls.SyscallLog(path, None, folders)
        injector = Injector(target, log, setup.look, _GRACE_SECONDS if port else 0.0)
        self.callback(injector.close)
        (self._own / "orders").write_bytes(msgspec.json.encode(Orders(injector.port, self._skip, self._harness.guard)))
        self._injector, self._overlap = injector, overlap
        attaching = syscalls.attaching(path, held) if held and not held.write and self._harness.may_attach else []
        return Launch(injector.attach(lambda: self.start_program(port, Tracer(attaching, tracer))), injector)

    def start_program(self, port: int = 0, tracer: Tracer = UNTRACED) -> Process:
        command, variables = list(self.options.command), self.proxy.addresses
        if self.options.copy_cwd:  # a script that keeps its files beside itself must run from the copy
            command = [word.replace(f"{self._harness.cwd}/", f"{self._cwd}/") for word in command]
        if port:
            command, variables = [with_port(word, port) for word in command], variables | {"PORT": str(port)}
        if not self._interpreters or (tracer.starting and not tracer.attaching):
            return self._start([*tracer.starting, *command], variables)
        output, changes = self._file("output"), self._variables | variables
        return self._owned(
            self._harness.processes.start(command, changes, output, output, None, self._interpreters.pop(), tracer)
        )

    def finish(self, launch: Launch) -> None:
        self._harness.processes.end(launch.process)
        self.proxy.drain()
        launch.injector.follow_log()
        self._injector = None
        (self._own / "orders").unlink()
        self._entries += launch.injector.entries
        self._ports |= launch.injector.log.ports if launch.injector.log else set()

    def start_shell(self, command: str, variables: dict[str, str], out: Path | None = None) -> Process:
        """A command that is no part of the program. It reaches the fakes directly, and is never crashed."""
        outside = {MOCK: self.proxy.lookup_address(), "SUREFOOT_TRIAL_HELPER": "1"}
        return self._start(["/bin/sh", "-c", command], outside | variables, out)

    def outage(self) -> None:
        """With expiring keys, the program stays down until the provider has forgotten them, and its clock says so."""
        if self.options.provider == "expiring":
            self.proxy.expire_keys()
            self._skip += evidence.read_stores(self._own).longest_open_window()

    def observe(self) -> Observed:
        if not self.options.observe:
            return Observed()
        printed = self._file("observed")
        process = self.start_shell(self.options.observe, {}, printed)
        status = process.wait(self.options.timeout)
        self._harness.processes.end(process)
        problem = f"--observe {ending(status, self.options.timeout)}. {process.tail()}".strip() if status != 0 else ""
        return Observed(self._neutral(printed.read_text("utf-8-sig", "backslashreplace")), self._neutral(problem))

    def evidence(self, last: Ending) -> Evidence:
        if self.proxy.upstream_problem:
            raise Invalid(f"{self.proxy.upstream_problem} Start the fake first, or correct `upstream`.")
        world, stores = self.observe(), evidence.read_stores(self._own)
        stores.outcomes, stores.data = (list(map(self._neutral, each)) for each in (stores.outcomes, stores.data))
        entered = [*self._entries, *(self._injector.entries if self._injector else ())]
        entries = [(name, self._neutral(text)) for name, text in evidence.counted_entries(entered, stores)]
        last = last._replace(output=self.credentials.hidden_in(last.output))
        return Evidence(last, self._traffic(), world, entries, stores, self._began, time.time() + self._skip)

    def _traffic(self) -> Traffic:
        def lines(exchanges: Iterable[Exchange]) -> list[str]:
            return [self._neutral(each.effect) for each in exchanges]

        exchanges, (excess, allowed) = self.proxy.exchanges.copy(), self.proxy.repeats()
        return Traffic(
            applied=lines(each for each in exchanges if each.outcome == APPLIED),
            excess=lines(excess),
            allowed=lines(allowed),
            conflicts=lines(each for each in exchanges if each.outcome == CONFLICT),
            unmatched=list(map(self._neutral, self.proxy.unmatched())),
            in_order=[self._neutral(str(each)) for each in exchanges],
            bypassed=sorted({str(each.upstream) for each in self._fakes if each.port in self._ports}),
            replies=self.proxy.replies(),
        )

    def _neutral(self, text: str) -> str:
        """Without what is particular to this trial, and without credentials."""
        text = text.replace(str(self._cwd), str(self._harness.cwd)).replace(str(self._folder), "$SUREFOOT_TRIAL_DIR")
        for name, address in self.proxy.addresses.items():
            text = text.replace(address, f"${name}")
        return self.credentials.hidden_in(text)

    def _file(self, purpose: str) -> Path:
        return self._own / f"{next(self._files)}-{purpose}.txt"

    def _start(self, command: list[str], variables: dict[str, str], out: Path | None = None) -> Process:
        environment, err = self._harness.environment | self._variables | variables, self._file("output")
        return self._owned(self._harness.processes.start(command, environment, out or err, err, str(self._cwd)))

    def _owned(self, process: Process) -> Process:
        self.callback(self._harness.processes.end, process)
        return process
