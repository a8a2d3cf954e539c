"""`surefoot demo`."""

import dataclasses
import signal
import time
from collections.abc import Callable
from typing import Annotated

import typer
from rich import box
from rich.live import Live
from rich.table import Table
from rich.text import Text

from surefoot.cli.common import JsonOption, console, print_json
from surefoot.cli.words import counted
from surefoot.core.errors import Invalid
from surefoot.proof.demo import Lane, new_lanes, play

_WIDTH = 92
_TITLES = {
    "naive": ("A naive retry guard", "saves receipts"),
    "keys": ("Surefoot", "provider with keys"),
    "no-keys": ("Surefoot", "provider without"),
}
_OPENING = (
    "A support agent asks a model for a reply, refunds $12, and emails the customer. It is killed at the worst moment: "
    "the provider has committed the refund, and the agent has not yet heard. Then it is started again."
)


def demo(
    desk: Annotated[bool, typer.Option("--desk", help="Open sample runs in the web inspector instead.")] = False,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="With --desk: the port to listen on.")] = None,
    json: JsonOption = False,
) -> None:
    """Kill an agent just after its refund, restart it, and count the refunds."""
    if (port is not None and not desk) or (desk and json):
        raise Invalid("--port goes only with --desk, and --json only without it.")
    if desk:
        from surefoot.desk.demo import serve_demo

        serve_demo(port)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the folder and the children are cleared away
    lanes, began = new_lanes(), time.monotonic()
    if json:
        play(lanes)
        print_json([dataclasses.asdict(lane) for lane in lanes])
    else:
        _show(lanes, began)
    if any(lane.refunds != 1 for lane in lanes if lane.guard != "naive"):
        raise typer.Exit(1)


def _show(lanes: list[Lane], began: float) -> None:
    screen = console()
    screen.width, screen.soft_wrap = min(screen.width, _WIDTH), False
    screen.print(f"\n{_OPENING}\n")
    with Live(get_renderable=lambda: _table(lanes), console=screen, refresh_per_second=10):
        play(lanes)
    if not screen.is_terminal:
        screen.line()
    screen.print(
        "\nThe guard saw no receipt, so it paid again. Surefoot had recorded its intent first, so it knew that the "
        "refund might have happened.\n"
    )
    took = time.monotonic() - began
    screen.print(f"Real processes and real kills, in {took:.1f} s. Counted at the providers.", style="dim")
    screen.print(Text.assemble("Try it on your own program: ", ("surefoot crashtest -- python agent.py", "cyan"), "\n"))


def _table(lanes: list[Lane]) -> Table:
    table = Table(box=box.ROUNDED, show_lines=True, expand=True, border_style="dim")
    table.add_column(style="dim", width=9)
    for lane in lanes:
        title, subtitle = _TITLES[lane.guard]
        table.add_column(Text.assemble(title, "\n", (subtitle, "not bold dim")), ratio=1)
    rows: dict[str, Callable[[Lane], Text | str]] = {
        "Crash": _crash,
        "Restart": _restart,
        "A person": _person,
        "The rest": _rest,
        "Refunds": _refunds,
    }
    for title, cell in rows.items():
        table.add_row(Text(title, "not dim bold" if cell is _refunds else ""), *map(cell, lanes))
    return table


def _crash(lane: Lane) -> Text | str:
    if lane.killed_by is None or lane.refunds_at_kill is None:
        return ""
    kill = (signal.Signals(lane.killed_by).name, "bold red")
    return Text.assemble(f"{counted(lane.refunds_at_kill, 'refund')} committed;\n", kill, f" to {lane.pid}")


def _restart(lane: Lane) -> Text | str:
    if lane.parked is None:
        return ""
    if lane.parked:
        return Text("parked as unknown; sent nothing", "yellow")
    if lane.refunds_at_restart == lane.refunds_at_kill:
        return "asked again with the same key; got the first receipt"
    return Text("found no receipt; refunded again", "red")


def _person(lane: Lane) -> Text | str:
    if lane.resolved:
        return Text.assemble("found the refund:\n", ("surefoot resolve", "cyan"))
    return "" if lane.refunds is None else Text("not asked", "dim")


def _rest(lane: Lane) -> str:
    if lane.model_calls is None or lane.emails is None:
        return ""
    return f"{counted(lane.model_calls, 'model call')},\n{counted(lane.emails, 'email')}"


def _refunds(lane: Lane) -> Text | str:
    if lane.refunds is None:
        return ""
    colour = "green" if lane.refunds == 1 else "red"
    return Text.assemble((f" {lane.refunds} ", f"bold reverse {colour}"), (f" ${12 * lane.refunds} paid out", colour))
