"""The `surefoot` command. Exit 0: fine. 1: a finding. 2: a wrong call or unreadable input."""

import contextlib
import functools
import gc
import importlib
import keyword
import os
import sys
from typing import NoReturn

import typer

from surefoot.cli.common import printable, root
from surefoot.core.errors import Blocked, Error
from surefoot.core.limits import shorten

# Each module has a function for each of its commands. Only the module that is needed is imported.
COMMANDS = {
    "demo": ("demo",),
    "status": ("status",),
    "runs": ("runs", "show", "watch"),
    "actions": ("resolve", "recheck", "cancel", "retry", "signal", "approve", "reject"),
    "going_back": ("rewind", "undo"),
    "worker": ("worker",),
    "state": ("streams", "state"),
    "transfer": ("export", "import"),
    "admin": ("verify", "prune"),
    "crashtest": ("crashtest",),
    "check": ("check",),
    "desk": ("desk",),
    "mcp": ("mcp",),
}


def build(wanted: str | None = None) -> typer.Typer:
    # Typer's boxed help shows a flag as `--applied <bool>`, as if it took a value.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(root)
    for module in [module for module, names in COMMANDS.items() if wanted in names] or COMMANDS:
        functions = importlib.import_module(f"surefoot.cli.{module}")
        for name in COMMANDS[module]:
            function = getattr(functions, name + "_" * keyword.iskeyword(name))
            app.command(name, short_help=(function.__doc__ or "").partition("\n")[0])(function)
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    _replace_closed_streams()
    try:
        try:
            command = build(next(iter(arguments), None))
            _freeze_imports()
            command(arguments, prog_name="surefoot")
        finally:
            sys.stdout.flush()  # here, a failure can still be explained
    except Error as error:
        _end(1 if isinstance(error, Blocked) else 2, str(error))
    except KeyboardInterrupt:
        _end(130)
    except BrokenPipeError:
        _end(141)
    except SystemExit as end:
        # A reader such as `head` has seen enough. Typer and Rich turn that into exit 1, which here means a finding.
        if isinstance(end.__context__, BrokenPipeError):
            _end(141)
        raise
    except UnicodeEncodeError as error:
        _end(2, f"{shorten(error.object)!r} cannot be written as {error.encoding}. Check the arguments and the locale.")
    except OSError as error:
        _end(2, f"The command stopped part way: {error}. Check the current folder, and the files and output it uses.")


@functools.cache
def _freeze_imports() -> None:
    """Or each full collection, and the exit, would scan them all. Only once: what is frozen is never collected."""
    gc.freeze()


def _replace_closed_streams() -> None:
    """A scheduler may start a command with one closed, and Python then leaves it as None."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _end(status: int, message: str = "") -> NoReturn:
    """Exit with this status even if nothing can be written any more."""
    if message:
        with contextlib.suppress(OSError):
            print(printable(message, lines=True), file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # or Python would try again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
