"""`surefoot crashtest`."""

import contextlib
import shlex
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Self, cast

import msgspec
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from surefoot.cli.common import JsonOption, console, plain, print_json, warn
from surefoot.core.errors import Error, Invalid
from surefoot.proof.crashtest import documents
from surefoot.proof.crashtest.discovery import write_routes
from surefoot.proof.crashtest.options import DEFAULT_TIMEOUT, Options
from surefoot.proof.crashtest.points import FAULTS, KINDS
from surefoot.proof.crashtest.results import FAILING, Report, remarks, title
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
    routes: Annotated[str | None, _option("FILE", "Count the requests to your own fakes, by these routes.")] = None,
    init: Annotated[bool, typer.Option("--init", help="Write the routes file from one clean run.")] = False,
    faults: Annotated[
        str | None, _option("FAULTS", f"Some of {','.join(FAULTS)}. Default: kill, or all with --routes.")
    ] = None,
    drive: Annotated[str | None, _option("CMD", "COMMAND is a service on $PORT, and this sends it requests.")] = None,
    ready: Annotated[str | None, _option("URL", "Answers once the service is up.")] = None,
    copy_cwd: Annotated[bool, typer.Option("--copy-cwd", help="Run each trial in a copy of this folder.")] = False,
    html: Annotated[Path | None, _option("FILE", "Write a self-contained HTML report.")] = None,
    junit: Annotated[Path | None, _option("FILE", "Write JUnit XML.")] = None,
    json: JsonOption = False,
) -> None:
    """Kill a program at each of its boundaries, run it again, and count its effects."""
    with _ReportFiles(html, junit, shlex.join(command or [])) as files:
        options = Options(
            command or [],
            reset=reset,
            observe=observe,
            provider=cast(Mode, provider),
            double=double,
            sample=sample,
            seed=seed,
            points=_words(points),
            at=at,
            timeout=timeout,
            jobs=jobs,
            parked_exit=parked_exit,
            allow_network=allow_network,
            routes=routes,
            init=init,
            faults=None if faults is None else FAULTS if faults == "all" else _words(faults),
            drive=drive,
            ready=ready,
            copy_cwd=copy_cwd,
        )
        network = "The network is open to it" if allow_network else "Python code is kept to loopback; other code is not"
        times = "once" if init else "many times"
        warn(f"This runs `{shlex.join(options.command)}` {times}, and its effects will really happen. {network}.")
        report = _run_with_progress(options)
    files.write(report)
    if json:
        print_json({"passed": report.passed, "counts": report.counts} | msgspec.to_builtins(report))
    elif init:
        console().print(plain(report.notes[0]))
    else:
        _show(report)
    raise typer.Exit(0 if report.passed or init else 1 if report.failures else 2)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


class _ReportFiles:
    """They hold an error from the start, so that however the test ends, an earlier pass is not left in them."""

    def __init__(self, html: Path | None, junit: Path | None, command: str) -> None:
        self._paths = html, junit
        self._command = command

    def __enter__(self) -> Self:
        self._write_error("The crash test was interrupted.")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error):
            self._write_error(str(error))

    def write(self, report: Report) -> None:
        self._write(lambda: documents.as_html(report), lambda: documents.as_junit(report))

    def _write_error(self, error: str) -> None:
        command = self._command
        self._write(lambda: documents.error_as_html(command, error), lambda: documents.error_as_junit(command, error))

    def _write(self, *renderers: Callable[[], str]) -> None:
        for path, render in zip(self._paths, renderers, strict=True):
            try:
                if path:
                    path.write_text(render(), "utf-8")
            except OSError as error:
                raise Invalid(
                    f"Cannot write a report to {path}: {error.strerror}. Name a file in a folder that is writable."
                ) from None


def _run_with_progress(options: Options) -> Report:
    screen = console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with (
        _ending_on_signals(),
        Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar,
    ):
        task = bar.add_task("Clean runs", total=None)
        if options.init:
            return write_routes(options)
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
    if len(rows) == 1 and rows[0].requests:
        screen.print("\nThe requests, in order:")
        for line in rows[0].requests:
            screen.print(plain(f"  {line}", "dim"))
    if len(rows) == 1 and rows[0].output.strip():
        screen.print("\nThe last run's output ended:")
        for line in rows[0].output.splitlines():
            screen.print(plain(f"  {line}", "dim"))
    if rows:
        screen.print()
    if report.counted_by:
        screen.print(f"Counted by {' and '.join(report.counted_by)}.")
    for remark in remarks(report):
        screen.print(plain(remark))
    screen.print(plain(report.summary, "bold green" if report.passed else "bold red"))
