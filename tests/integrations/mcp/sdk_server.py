"""A server on the official SDK. What its tools do is appended to files in the folder that it is given."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

folder = Path(sys.argv[1])
server = MCPServer("help desk")


def note(name, line):
    with (folder / name).open("a") as file:
        print(line, file=file)
    return len((folder / name).read_text().splitlines())


@server.tool()
def create_ticket(title: str) -> str:
    number = note("tickets", title)
    if title == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    if title == "faulty":
        raise TimeoutError
    return f"T-{number}"


@server.tool()
async def hang(label: str) -> str:
    note("started", label)
    try:
        await anyio.sleep_forever()
    finally:
        note("cancelled", label)


@server.tool()
async def count(ctx: Context) -> int:
    for done in (1, 2):
        await ctx.report_progress(done, 2, f"page {done}")
    return 2


@server.tool()
def fetch(page: str) -> str:
    raise ToolError(f"There is no page {page}.")


class Consent(BaseModel):
    name: str


def ask() -> Elicit[Consent]:
    return Elicit("Who signs?", Consent)


@server.tool()
def sign(consent: Annotated[Consent, Resolve(ask)]) -> str:
    note("signatures", consent.name)
    return f"signed by {consent.name}"


@server.resource("desk://hours")
def hours() -> str:
    return "nine to five"


gc.freeze()  # or the exit would go through all that the SDK imported
server.run()
