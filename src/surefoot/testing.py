"""Helpers for testing programs that use Surefoot."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence

from surefoot.core.errors import Invalid
from surefoot.engine import system
from surefoot.proof.clock import VirtualClock
from surefoot.proof.crashtest.options import DEFAULT_TIMEOUT, Options
from surefoot.proof.crashtest.points import KINDS
from surefoot.proof.crashtest.results import Report as CrashReport
from surefoot.proof.provider import MockProvider, Mode

__all__ = ["CrashReport", "MockProvider", "VirtualClock", "crashtest", "virtual_clock"]


@contextlib.contextmanager
def virtual_clock() -> Iterator[VirtualClock]:
    """Stores that an app first uses inside this block run on a clock that moves only by `advance`."""
    clock = VirtualClock()
    with system.installed(clock):
        yield clock


def crashtest(
    command: Sequence[str | os.PathLike[str]],
    *,
    check: bool = True,
    reset: str | None = None,
    observe: str | None = None,
    provider: Mode = "plain",
    double: bool = False,
    sample: int | None = None,
    seed: int = 0,
    points: Collection[str] = KINDS,
    at: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    jobs: int | None = None,
    parked_exit: int | None = None,
    allow_network: bool = False,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    routes: str | os.PathLike[str] | None = None,
    faults: Collection[str] | None = None,
    drive: str | None = None,
    ready: str | None = None,
    copy_cwd: bool = False,
) -> CrashReport:
    """`surefoot crashtest` as a function. Unless `check` is false, a test that does not pass raises AssertionError."""
    from surefoot.proof.crashtest.sweep import sweep

    __tracebackhide__ = True
    if isinstance(command, str | os.PathLike):
        raise Invalid("Give the command as a list of words, such as [sys.executable, 'agent.py'].")
    options = Options(
        [os.fspath(word) for word in command],
        reset=reset,
        observe=observe,
        provider=provider,
        double=double,
        sample=sample,
        seed=seed,
        points=points,
        at=at,
        timeout=timeout,
        jobs=jobs,
        parked_exit=parked_exit,
        allow_network=allow_network,
        cwd=None if cwd is None else os.fspath(cwd),
        env=env or {},
        routes=None if routes is None else os.fspath(routes),
        faults=faults,
        drive=drive,
        ready=ready,
        copy_cwd=copy_cwd,
    )
    report = sweep(options)
    if check and not report.passed:
        raise AssertionError(str(report))
    return report
