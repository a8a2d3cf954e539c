"""`surefoot mcp`."""

import asyncio
import enum
import os
import sys
from hashlib import sha256
from typing import Annotated

import typer

from surefoot.api.app import App
from surefoot.api.client import Client
from surefoot.cli.common import StoreOption, TenantOption
from surefoot.core.errors import Invalid
from surefoot.core.limits import check_id, optional_seconds
from surefoot.integrations.mcp.policy import Policy
from surefoot.integrations.mcp.proxy import Proxy, report_stall

_LONGEST_NAME = 200


class OnStall(enum.StrEnum):
    wait = "wait"
    cancel = "cancel"


def mcp(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The server and its arguments.")],
    store: StoreOption = None,
    tenant: TenantOption = "default",
    name: Annotated[
        str | None, typer.Option(help="Identical calls are held under this name. Default: made from the command.")
    ] = None,
    read_only: Annotated[
        list[str] | None, typer.Option(metavar="TOOL", help="A tool that is safe to call again. Repeat for more.")
    ] = None,
    trust_hints: Annotated[
        bool, typer.Option("--trust-hints", help="Believe the server's readOnlyHint and idempotentHint.")
    ] = False,
    hold_errors: Annotated[
        bool, typer.Option("--hold-errors", help="Treat a result with isError as an unknown outcome.")
    ] = False,
    hold_tool: Annotated[
        bool, typer.Option("--hold-tool", help="While a call is unknown, hold its tool whatever the arguments.")
    ] = False,
    deadline: Annotated[float, typer.Option(help="Seconds without progress before a call is stalled.")] = 60,
    on_stall: Annotated[OnStall, typer.Option(help="What to do about a stalled call.")] = OnStall.wait,
    timeout: Annotated[float | None, typer.Option(help="Seconds after which a call is given up on.")] = None,
    max_message_bytes: Annotated[int, typer.Option(min=1024, max=2**40, help="The longest message.")] = 64 * 2**20,
) -> None:
    """Guard the tool calls of an MCP server, as a stdio proxy."""
    name = _name_for(command) if name is None else check_id(name, "name")
    if len(name) > _LONGEST_NAME:
        raise Invalid(f"The name has {len(name)} characters. Use at most {_LONGEST_NAME}.")
    supervision = {
        "deadline": optional_seconds(deadline, "--deadline"),
        "timeout": optional_seconds(timeout, "--timeout"),
        "on_stall": on_stall.value,
    }
    policy = Policy(name, frozenset(read_only or ()), trust_hints, hold_errors, hold_tool, supervision)
    app = App(store, tenant=tenant, observers=[report_stall])
    Client(app._place()).open(create=True)

    async def serve() -> None:
        # Copies, because Python cannot exit while a thread is blocked on sys.stdin or sys.stdout themselves.
        source, sink = os.fdopen(os.dup(sys.stdin.fileno()), "rb"), os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        await Proxy(app, policy, command, max_message_bytes).serve(source, sink)

    asyncio.run(serve())


def _name_for(command: list[str]) -> str:
    """A digest, because a server's arguments often hold its secrets."""
    return "mcp-" + sha256(os.fsencode("\0".join(command))).hexdigest()[:8]
