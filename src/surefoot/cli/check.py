"""surefoot check"""

import contextlib
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from surefoot.api.app import resolve_address
from surefoot.api.loading import load_app
from surefoot.cli import check_junit
from surefoot.cli.common import JsonOption, console, plain, print_json
from surefoot.cli.worksheet import markdown as as_markdown
from surefoot.cli.worksheet import print_worksheet
from surefoot.core.errors import Invalid
from surefoot.core.limits import check_tenant, optional_seconds
from surefoot.proof.check import fixture as fixtures
from surefoot.proof.check import worksheet
from surefoot.proof.check.boundaries import Boundary
from surefoot.proof.check.runs import Replayed, check_runs

_STARTER = Path("inventory.toml")
_SUBJECT_SECONDS = 120.0
_SUBJECTS = "surefoot (the default), langgraph, adk, langgraph:module:factory, adk:module:factory or module:factory."
_TIMEOUT = "Seconds before a subject is stuck (120), or with --runs before a silent replay is (replay_timeout)."


def check(
    fixture: Annotated[Path | None, typer.Argument(help="A TOML file of events and expected states.")] = None,
    init: Annotated[bool, typer.Option("--init", help="Write a fixture to start from.")] = False,
    blank: Annotated[bool, typer.Option("--blank", help="Print an empty worksheet, and run nothing.")] = False,
    subject: Annotated[str | None, typer.Option(help=_SUBJECTS)] = None,
    boundary: Annotated[list[Boundary] | None, typer.Option(help="Cross only this one. May be repeated.")] = None,
    keep: Annotated[Path | None, typer.Option(help="Keep the subject's files in this empty folder.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the worksheet as Markdown.")] = False,
    runs: Annotated[str | None, typer.Option(metavar="MODULE:APP", help="Replay stored runs against this app.")] = None,
    store: Annotated[str | None, typer.Option(help="With --runs: the store. Default: the app's own.")] = None,
    tenant: Annotated[str | None, typer.Option(help="With --runs: only this tenant. Default: all.")] = None,
    finished: Annotated[bool, typer.Option("--finished", help="With --runs: also those that have ended.")] = False,
    timeout: Annotated[float | None, typer.Option(help=_TIMEOUT)] = None,
    json: JsonOption = False,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the result as JUnit XML.")] = None,
) -> None:
    """Check that a store replays a fixture across restarts and crashes, or that stored runs fit today's code."""
    if init:
        _refuse({"--runs": runs, "--junit": junit}, "does not go with --init")
    with check_junit.report(junit) as cases:
        timeout = optional_seconds(timeout, "--timeout")
        if runs is not None:
            others = {"FIXTURE": fixture, "--blank": blank, "--subject": subject, "--boundary": boundary}
            _refuse(others | {"--keep": keep, "--markdown": markdown}, "does not go with --runs")
            cases += check_junit.of_runs(_check_runs(runs, store, tenant, finished, timeout, json))
        else:
            _refuse({"--store": store, "--tenant": tenant, "--finished": finished}, "goes only with --runs")
            _refuse({"--markdown": markdown and json}, "does not go with --json")
            if init:
                return _write_starter(fixture or _STARTER)
            sheet = _check_fixture(fixture, blank, subject, boundary or [], keep, timeout or _SUBJECT_SECONDS)
            _print(sheet, json, markdown)
            cases += check_junit.of_worksheet(sheet)
    raise typer.Exit(any(each.result == "failure" for each in cases))


def _check_fixture(
    fixture: Path | None, blank: bool, subject: str | None, chosen: list[Boundary], keep: Path | None, timeout: float
) -> worksheet.Worksheet:
    if fixture is None and not blank:
        raise Invalid("Name a fixture, or give --runs module:app. `surefoot check --init` writes a fixture.")
    loaded = fixtures.load(fixture) if fixture else fixtures.parse(fixtures.inventory().encode(), _STARTER)
    options = [*(["--subject", subject] if subject else []), *(f"--boundary={each}" for each in chosen)]
    about = (loaded, subject or "surefoot", shlex.join(["surefoot", "check", str(fixture or _STARTER), *options]))
    return worksheet.blank(*about) if blank else worksheet.fill(*about, chosen, keep, timeout)


def _print(sheet: worksheet.Worksheet, json: bool, markdown: bool) -> None:
    if json:
        print_json(msgspec.to_builtins(sheet))
    elif markdown:
        console().out(as_markdown(sheet), end="")
    else:
        print_worksheet(sheet)


def _refuse(options: dict[str, object], why: str) -> None:
    for name, value in options.items():
        if value:
            raise Invalid(f"{name} {why}. Leave it out.")


def _write_starter(path: Path) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(fixtures.inventory())
    except OSError as error:
        raise Invalid(f"Cannot write {path}: {error.strerror}. Name another file after --init.") from None
    console().print(plain(f"Wrote {path}. Run: {shlex.join(['surefoot', 'check', str(path)])}"))


def _check_runs(
    target: str, store: str | None, tenant: str | None, finished: bool, timeout: float | None, json: bool
) -> list[Replayed]:
    with contextlib.redirect_stdout(sys.stderr):  # what the workflows print is no part of the report
        app = load_app(target)
        address = app._place().address if store is None else resolve_address(store)
        found = check_runs(app, address, tenant=tenant and check_tenant(tenant), finished=finished, timeout=timeout)
    counts = Counter(each.verdict for each in found)
    if json:
        totals = {verdict: counts[verdict] for verdict in ("fits", "blocked", "not checked")}
        print_json({"counts": totals, "runs": [each._asdict() for each in found]})
        return found
    out = console()
    for each in found:
        if each.verdict != "fits":
            verdict = plain(each.verdict, "bold red" if each.verdict == "blocked" else "yellow")
            out.print(verdict, plain(f"{each.id!r} ({each.workflow}, {each.status}, tenant {each.tenant!r})"))
            out.print(plain(f"  {each.reason}"))
    out.print(f"{counts['fits']} fit, {counts['blocked']} would be blocked, {counts['not checked']} not checked.")
    if counts["blocked"]:
        out.print("Guard the change with surefoot.patched(NAME), or let those runs finish before you deploy.")
    elif not found and not finished:
        out.print("No run is unfinished. --finished replays those that have ended.")
    return found
