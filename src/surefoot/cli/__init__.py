"""The `surefoot` command. Exit 0: fine. 1: a finding. 2: a wrong call or unreadable input."""

import importlib
import keyword
import os
import sys

import typer

from surefoot.cli.common import root, warn
from surefoot.core.errors import Blocked, Error

# Each module has a function for each of its commands. Only the module that is needed is imported.
COMMANDS = {
    "demo": ("demo",),
    "runs": ("runs", "show", "watch"),
    "actions": ("resolve", "cancel", "retry", "signal", "approve", "reject"),
    "worker": ("worker",),
    "state": ("streams", "state"),
    "transfer": ("export", "import"),
    "upkeep": ("verify", "prune"),
    "crashtest": ("crashtest",),
    "check": ("check",),
    "desk": ("desk",),
    "mcp": ("mcp",),
}


def build(wanted: str | None = None) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(root)
    for module in [module for module, names in COMMANDS.items() if wanted in names] or COMMANDS:
        functions = importlib.import_module(f"surefoot.cli.{module}")
        for name in COMMANDS[module]:
            app.command(name)(getattr(functions, name + "_" * keyword.iskeyword(name)))
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        build(next(iter(arguments), None))(arguments, prog_name="surefoot")
    except Error as error:
        warn(str(error))
        sys.exit(1 if isinstance(error, Blocked) else 2)
    except (BrokenPipeError, SystemExit) as end:
        # A reader such as `head` has seen enough. Typer and Rich turn that into exit 1, which here means a finding.
        if not isinstance(end, BrokenPipeError) and not isinstance(end.__context__, BrokenPipeError):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
