"""What the commands share: their options, opening a store, and printing users' text as text."""

import json
import sys
from importlib import metadata
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from surefoot.api.app import App
from surefoot.api.client import Client
from surefoot.api.describe import parse_statuses
from surefoot.api.selection import Selection
from surefoot.core import labels

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="ADDRESS", help="A file or a postgresql:// URL. Default: SUREFOOT_STORE, or ./surefoot.db."
    ),
]
TenantOption = Annotated[str, typer.Option("--tenant", metavar="NAME", help="The tenant to look in.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.", show_default=False)]
AllTenantsOption = Annotated[bool, typer.Option("--all-tenants", help="Look in every tenant.")]
StatusOption = Annotated[
    list[str] | None, typer.Option("--status", metavar="STATUS", help="Only runs in these, separated by commas.")
]
WorkflowOption = Annotated[str | None, typer.Option("--workflow", metavar="NAME", help="Only runs of this workflow.")]
LabelOption = Annotated[
    list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="Only runs with this label. Repeatable.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"surefoot {metadata.version('surefoot')}")
        raise typer.Exit


def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Durable runs and guarded side effects for AI agents."""


def client_for(store: str | None, tenant: str) -> Client:
    return Client(App(store, tenant=tenant)._place())


def open_client(store: str | None, tenant: str, *, create: bool = False) -> Client:
    return client_for(store, tenant).open(create=create)


def select(tenant: str | None, status: list[str] | None, workflow: str | None, label: list[str] | None) -> Selection:
    """The runs that the options shared by `runs` and the actions name."""
    names = [name.strip().lower() for each in status or () for name in each.split(",")]
    return Selection(tenant, parse_statuses(names or None), workflow=workflow, labels=labels.parse(label or []))


def agrees(question: str) -> bool:
    try:
        return typer.confirm(question, err=True)
    except typer.Abort:  # which would exit 1, as if it were a finding
        return False


def has_consent(question: str, yes: bool, json: bool) -> bool:
    """A program has to pass --yes. A person on a terminal is asked."""
    return yes or (not json and sys.stdin.isatty() and agrees(question))


def printable(value: object, *, lines: bool = False) -> str:
    """Escape control characters, so that stored text cannot move the cursor or pass for another line of output."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or (lines and char == "\n") else ascii(char)[1:-1] for char in text)


def plain(value: object, style: str = "") -> Text:
    return Text(printable(value), style)


def console(*, stderr: bool = False) -> Console:
    """Strings are never read as markup, and lines are not wrapped, so that a printed command can be pasted."""
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    width = None if stream.isatty() else 10_000
    return Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True, width=width)


def warn(message: str) -> None:
    console(stderr=True).print(printable(message, lines=True))


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2 if sys.stdout.isatty() else None), flush=True)
