"""What the trials of one sweep share: the environment, the network guard, and the processes that start the program."""

import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from surefoot.engine.trial import NOT_YET_KNOWN
from surefoot.proof.crashtest import guard, preload
from surefoot.proof.crashtest.credentials import Credentials
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.processes import ForkServer, Processes
from surefoot.proof.crashtest.routes import Route

_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_INTERPRETERS = 4


class Harness:
    def __init__(self, options: Options, routes: Sequence[Route], folder: Path) -> None:
        self.options = options
        self.routes = routes
        self.folder = folder
        self.credentials = Credentials()
        self.cwd = Path(options.cwd or ".").resolve()
        self.environment = {**os.environ, **options.env}
        self.guard = "" if options.allow_network else self._install_guard()
        bypass = self.environment.get("no_proxy") or self.environment.get("NO_PROXY")
        if bypass != "*":
            self.environment |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{bypass or 'localhost'},127.0.0.1")
        if "PYTHONPYCACHEPREFIX" not in self.environment and self.environment.pop("PYTHONDONTWRITEBYTECODE", ""):
            self.environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")  # or each run compiles its imports again
        self.processes = Processes(options.cwd)
        self._numbers = itertools.count(1)
        self._interpreters: list[ForkServer] | None = None
        # An attached strace stops the program at every system call, which costs more than a fork saves if it imports.
        self.may_attach = preload.has_only_opening_imports(options.command, options.cwd)

    def _install_guard(self) -> str:
        (site := self.folder / "site").mkdir()
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(site), self.environment.get("PYTHONPATH"))))
        for name in [name for name in self.environment if name.lower() in _PROXIES]:
            del self.environment[name]  # a proxy on loopback leads beyond it
        return str(shutil.copyfile(guard.__file__, site / "sitecustomize.py"))

    def next_number(self) -> int:
        return next(self._numbers)

    def preload(self) -> None:
        """Returns at once. Not with --copy-cwd, where a relative PYTHONPATH must lead into each trial's own copy."""
        if self._interpreters is None and not self.options.copy_cwd:
            modules = preload.opening_imports(self.options.command, self.options.cwd)
            python, environment = self.options.command[0], self.environment | {"SUREFOOT_TRIAL_DIR": NOT_YET_KNOWN}
            count = _INTERPRETERS if modules else 0
            self._interpreters = [self.processes.preload(python, modules, environment) for _ in range(count)]

    def interpreters(self, trial_number: int) -> list[ForkServer]:
        """One for each run in a trial. Forks of one interpreter share its hash seed, and a rerun must get a new one."""
        orders = list(itertools.permutations(each for each in self._interpreters or () if each.is_ready))
        return list(orders[trial_number * 7 % len(orders)])
