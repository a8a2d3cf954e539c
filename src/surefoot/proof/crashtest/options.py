"""What a crash test is asked to do, checked before anything runs."""

import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from surefoot.core.errors import Invalid
from surefoot.core.limits import seconds, whole_number
from surefoot.proof.crashtest.points import FAULTS, KINDS, REPLY_FAULTS, Plan, name_of, plan_named
from surefoot.proof.crashtest.routes import Route, check_address, read_routes
from surefoot.proof.provider import Mode, check_mode

DEFAULT_TIMEOUT = 60.0
_PORT = re.compile(r"\$PORT\b|\$\{PORT\}")


def with_port(text: str, port: int) -> str:
    return _PORT.sub(str(port), text)


@dataclass(frozen=True)
class Options:
    command: Sequence[str]
    reset: str | None = None
    observe: str | None = None
    provider: Mode = "plain"
    double: bool = False
    sample: int | None = None
    seed: int = 0
    points: Collection[str] = KINDS
    at: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    jobs: int | None = None
    parked_exit: int | None = None
    allow_network: bool = False
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    routes: str | None = None
    init: bool = False
    faults: Collection[str] | None = None
    drive: str | None = None
    ready: str | None = None
    copy_cwd: bool = False

    def __post_init__(self) -> None:
        if os.name != "posix":
            raise Invalid("The crash test needs SIGKILL and process groups. Run it on Linux, macOS or WSL.")
        self._check_command()
        check_mode(self.provider)
        seconds(self.timeout, "--timeout")
        for flag, value in (("--sample", self.sample), ("--jobs", self.jobs), ("--parked-exit", self.parked_exit)):
            if value is not None:
                whole_number(value, flag, least=1)
        if isinstance(self.points, str) or not self.points or not set(self.points) <= set(KINDS):
            raise Invalid(f"--points takes some of {', '.join(KINDS)}, but it is {self.points!r}.")
        if self.faults is not None and (isinstance(self.faults, str) or not set(FAULTS) >= set(self.faults) > set()):
            raise Invalid(f"--faults takes some of {', '.join(FAULTS)}, but it is {self.faults!r}.")
        if self.double and "kill" not in self.chosen_faults():
            raise Invalid("--double kills the recovery from a kill, so --faults must include kill.")
        if self.ready is not None:
            self._check_ready(self.ready)
        self.chosen()

    def _check_ready(self, url: str) -> None:
        if not self.drive:
            raise Invalid("--ready is for a service. Give --drive too: the shell command that sends it requests.")
        if not _PORT.search(url):
            raise Invalid(
                "--ready must name the port as $PORT, in single quotes so that your shell leaves it: "
                "--ready 'http://127.0.0.1:$PORT/health'"
            )
        check_address(with_port(url, 1), "--ready", allow_network=False)

    @property
    def patience(self) -> float:
        """How long a slow reply is held, and how long a service has to finish its work."""
        return self.timeout / 4

    @property
    def quiet(self) -> float:
        """The shortest wait for work in the background, of a service or of a command's children."""
        return self.timeout / 20

    @property
    def routes_file(self) -> Path:
        return Path(self.cwd or "", self.routes or "routes.toml")

    def read_routes(self) -> list[Route]:
        return [] if self.routes is None else read_routes(self.routes_file, allow_network=self.allow_network)

    def runs_again_after(self, fault: str) -> bool:
        """With `twice`, a program must also bear a repeat after a spoiled reply, which it may have taken for a "no"."""
        return fault == "twice" or (fault in REPLY_FAULTS and "twice" in self.chosen_faults())

    def chosen_faults(self) -> list[str]:
        asked = self.faults or (FAULTS if self.routes is not None else ["kill"])
        return [fault for fault in FAULTS if fault in asked]

    def _check_command(self) -> None:
        if not self.command:
            raise Invalid("Give the command to test after `--`, as in: surefoot crashtest -- python agent.py")
        if self.cwd is not None and not os.path.isdir(self.cwd):
            raise Invalid(f"There is no folder {self.cwd!r} to run the command in.")
        program = self.command[0]
        if self.init and program.endswith(".toml"):
            raise Invalid(f"--init takes no value. Write: surefoot crashtest --init --routes {program} -- COMMAND")
        located = os.path.join(self.cwd or "", program) if os.sep in program else program
        if not shutil.which(located, path=self.env.get("PATH")):
            raise Invalid(
                f"{program!r} is not a program that can be run. Give the program and its arguments as separate "
                "words, as in: surefoot crashtest -- python agent.py"
            )

    def chosen(self) -> Plan:
        """The one trial that was asked for, if any."""
        return () if self.at is None else plan_named(self.at)

    def trials_at_once(self) -> int:
        """Trials that share a world must take turns."""
        shares_a_world = self.reset or (self.observe and "SUREFOOT_" not in self.observe and not self.copy_cwd)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.jobs or (1 if shares_a_world else cores or 1)

    def to_repeat(self, plan: Plan) -> str:
        """The shell command that runs just this trial."""
        flags = {
            "--routes": self.routes,
            "--faults": ",".join(self.chosen_faults()) if self.faults else None,
            "--drive": self.drive,
            "--ready": self.ready,
            "--reset": self.reset,
            "--observe": self.observe,
            "--provider": self.provider if self.provider != "plain" else None,
            "--timeout": f"{self.timeout:g}" if self.timeout != DEFAULT_TIMEOUT else None,
            "--parked-exit": self.parked_exit,
            "--at": name_of(plan) if plan else None,
        }
        words = ["env", *(f"{name}={value}" for name, value in self.env.items())] if self.env else []
        words += ["surefoot", "crashtest", *["--allow-network"] * self.allow_network, *["--copy-cwd"] * self.copy_cwd]
        words += [word for flag, value in flags.items() if value is not None for word in (flag, str(value))]
        line = shlex.join([*words, "--", *self.command])
        return f"cd {shlex.quote(self.cwd)} && {line}" if self.cwd else line
