"""Asks for one ticket, and asks again when no answer comes. It needs `pip install mcp`.

python examples/mcp/client.py --plain    # two tickets
python examples/mcp/client.py            # one
surefoot crashtest --observe 'cat $SUREFOOT_TRIAL_DIR/tickets.txt' -- python examples/mcp/client.py
"""

import asyncio
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from mcp import Client, MCPError, StdioServerParameters

import surefoot


async def ask(command: list[str]) -> None:
    """Like a model, it asks again after an error."""
    # The SDK passes on little of the environment, and the proxy must know when it is under the crash test.
    server = StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ))
    async with Client(server) as client:
        for _ in range(2):
            try:
                result = await client.call_tool("create_ticket", {"title": "Printer on fire"})
            except MCPError as error:
                print(f"error: {error}")
                return
            print(f"answer: {result.content[0].text}")
            if not result.is_error:
                return


def main(folder: Path) -> None:
    tickets, store = folder / "tickets.txt", str(folder / "mcp.db")
    tickets.touch()
    server = [sys.executable, str(Path(__file__).with_name("server.py")), str(tickets)]
    if "--plain" in sys.argv:
        asyncio.run(ask(server))
        asyncio.run(ask(server))  # the first connection died with its server
    else:
        with closing(surefoot.App(store)) as app:
            while not app.runs(status="succeeded"):
                asyncio.run(ask([sys.executable, "-m", "surefoot", "mcp", "--store", store, "--", *server]))
                settle(app, tickets)
    print("tickets:", len(tickets.read_text().splitlines()))


def settle(app: surefoot.App, tickets: Path) -> None:
    """What a person does with `surefoot resolve`, after a look at the help desk."""
    for run in app.runs(status="unknown"):
        if tickets.read_text():
            run.resolve("applied", result="T-1")
        else:
            run.resolve("not_applied")


with tempfile.TemporaryDirectory() as temporary:
    main(Path(os.environ.get("SUREFOOT_TRIAL_DIR", temporary)))
