"""`surefoot crashtest`."""

import contextlib
import os
import shlex
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, cast

import msgspec
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from surefoot.cli.common import JsonOption, console, plain, print_json, warn
from surefoot.core.errors import Invalid
from surefoot.proof.crashtest import documents
from surefoot.proof.crashtest.options import DEFAULT_TIMEOUT, Options
from surefoot.proof.crashtest.points import KINDS
from surefoot.proof.crashtest.results import FAILING, Report, title
from surefoot.proof.crashtest.sweep import sweep
from surefoot.proof.provider import Mode

_COLOURS = {"once": "green", "parked": "yellow", "not reached": "dim"} | dict.fromkeys(FAILING, "bold red")
_MOST_ROWS = 100  # of a longer report, only the failures are listed


def _option(metavar: str, help: str) -> typer.models.OptionInfo:
    return cast(typer.models.OptionInfo, typer.Option(metavar=metavar, help=help))


def crashtest(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND", help="The program to test.")] = None,
    reset: Annotated[str | None, _option("CMD", "A shell command that makes a fresh start, before each trial.")] = None,
    observe: Annotated[str | None, _option("CMD", "A shell command that prints the state of the world.")] = None,
    provider: Annotated[str, _option("plain|dedupe|expiring", "How the mock provider treats keys.")] = "plain",
    double: Annotated[bool, typer.Option("--double", help="Crash the recovery as well.")] = False,
    sample: Annotated[int | None, _option("N", "Try only N points, and with --double N pairs.")] = None,
    seed: Annotated[int, _option("S", "Chooses the sample.")] = 0,
    points: Annotated[str, _option("KINDS", "The kinds of point to crash at.")] = ",".join(KINDS),
    at: Annotated[str | None, _option("POINT", "Run one trial, such as 'after apply #1'.")] = None,
    timeout: Annotated[float, _option("SECONDS", "How long one run may take before it is stuck.")] = DEFAULT_TIMEOUT,
    jobs: Annotated[
        int | None, _option("N", "Trials at once. Default: one a core, or 1 if they share a world.")
    ] = None,
    parked_exit: Annotated[int | None, _option("STATUS", "The exit status that reports an unknown outcome.")] = None,
    allow_network: Annotated[bool, typer.Option("--allow-network", help="Let Python connect beyond loopback.")] = False,
    html: Annotated[Path | None, _option("FILE", "Write a self-contained HTML report.")] = None,
    junit: Annotated[Path | None, _option("FILE", "Write JUnit XML.")] = None,
    json: JsonOption = False,
) -> None:
    """Kill a program at each of its boundaries, run it again, and count its effects."""
    options = Options(
        command or [],
        reset=reset,
        observe=observe,
        provider=cast(Mode, provider),
        double=double,
        sample=sample,
        seed=seed,
        points=[kind.strip() for kind in points.split(",")],
        at=at,
        timeout=timeout,
        jobs=jobs,
        parked_exit=parked_exit,
        allow_network=allow_network,
    )
    files = [(path, render) for path, render in ((html, documents.as_html), (junit, documents.as_junit)) if path]
    for path, _ in files:
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise Invalid(f"Cannot write a report to {path}. Name a file in a folder that exists and is writable.")
    network = "The network is open to it" if allow_network else "Python code is kept to loopback; other code is not"
    warn(f"This runs `{shlex.join(options.command)}` many times, and its effects will really happen. {network}.")
    report = _sweep_with_progress(options)
    if json:
        print_json({"passed": report.passed, "counts": report.counts} | msgspec.to_builtins(report))
    else:
        _show(report)
    for path, render in files:
        try:
            path.write_text(render(report), "utf-8")
        except OSError as error:
            raise Invalid(f"Cannot write a report to {path}: {error.strerror}.") from None
    raise typer.Exit(0 if report.passed else 1 if report.failures else 2)


def _sweep_with_progress(options: Options) -> Report:
    screen = console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with (
        _ending_on_signals(),
        Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar,
    ):
        task = bar.add_task("Clean runs", total=None)
        return sweep(options, lambda done, total: bar.update(task, description="Trials", completed=done, total=total))


@contextlib.contextmanager
def _ending_on_signals() -> Iterator[None]:
    """The first signal unwinds the sweep. Later ones are ignored, so that they cannot cut its clean-up short."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (not under_nohup)

    def end(number: int, _: object) -> None:
        for each in numbers:
            signal.signal(each, lambda *_: None)
        raise SystemExit(128 + number)

    previous = {number: signal.signal(number, end) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _show(report: Report) -> None:
    screen = console()
    rows = report.trials if len(report.trials) <= _MOST_ROWS else report.failures
    for trial in rows:
        has_failed = trial.verdict in FAILING
        reason = plain(trial.reason and f"  {trial.reason}", "" if has_failed else "dim")
        screen.print(Text.assemble((f"{trial.verdict:<12}", _COLOURS[trial.verdict]), plain(title(trial)), reason))
        if has_failed:
            screen.print(Text.assemble(" " * 12, plain(trial.repeat, "cyan")))
    if len(rows) == 1 and rows[0].output.strip():
        screen.print("\nThe last run's output ended:")
        for line in rows[0].output.splitlines():
            screen.print(plain(f"  {line}", "dim"))
    if rows:
        screen.print()
    if report.counted_by:
        screen.print(f"Counted by {' and '.join(report.counted_by)}.")
    for note in report.notes:
        screen.print(plain(note))
    screen.print(plain(report.summary, "bold green" if report.passed else "bold red"))
