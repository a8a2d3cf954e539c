"""What a crash test is asked to do, checked before anything runs."""

import os
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from surefoot.core.errors import Invalid
from surefoot.core.limits import seconds, whole_number
from surefoot.proof.crashtest.points import KINDS, Crashes, crashes_named, name_of
from surefoot.proof.provider import Mode, check_mode

DEFAULT_TIMEOUT = 60.0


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
        self.chosen()

    def _check_command(self) -> None:
        if not self.command:
            raise Invalid("Give the command to test after `--`, as in: surefoot crashtest -- python agent.py")
        if self.cwd is not None and not os.path.isdir(self.cwd):
            raise Invalid(f"There is no folder {self.cwd!r} to run the command in.")
        program = self.command[0]
        located = os.path.join(self.cwd or "", program) if os.sep in program else program
        if not shutil.which(located, path=self.env.get("PATH")):
            raise Invalid(
                f"{program!r} is not a program that can be run. Give the program and its arguments as separate "
                "words, as in: surefoot crashtest -- python agent.py"
            )

    def chosen(self) -> Crashes:
        """The crashes of the one trial that was asked for, if any."""
        return () if self.at is None else crashes_named(self.at)

    def trials_at_once(self) -> int:
        """Trials that share a world must take turns."""
        shares_a_world = self.reset or (self.observe and "SUREFOOT_" not in self.observe)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.jobs or (1 if shares_a_world else cores or 1)

    def to_repeat(self, crashes: Crashes) -> str:
        """The shell command that runs just this trial."""
        flags = {
            "--reset": self.reset,
            "--observe": self.observe,
            "--provider": self.provider if self.provider != "plain" else None,
            "--timeout": f"{self.timeout:g}" if self.timeout != DEFAULT_TIMEOUT else None,
            "--parked-exit": self.parked_exit,
            "--at": name_of(crashes),
        }
        words = ["env", *(f"{name}={value}" for name, value in self.env.items())] if self.env else []
        words += ["surefoot", "crashtest", *["--allow-network"] * self.allow_network]
        words += [word for flag, value in flags.items() if value is not None for word in (flag, str(value))]
        line = shlex.join([*words, "--", *self.command])
        return f"cd {shlex.quote(self.cwd)} && {line}" if self.cwd else line
