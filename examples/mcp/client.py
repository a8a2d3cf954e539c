"""Asks for one ticket, and asks again when no answer comes. It needs `pip install mcp`.

python examples/mcp/client.py --plain    # two tickets
python examples/mcp/client.py            # one
surefoot crashtest --observe 'cat $SUREFOOT_TRIAL_DIR/tickets.txt' -- python examples/mcp/client.py
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from mcp import Client, MCPError, StdioServerParameters


async def ask(command: list[str]) -> None:
    # The SDK passes on little of the environment, and the proxy must know when it is under the crash test.
    server = StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ))
    async with Client(server) as client:
        try:
            result = await client.call_tool("create_ticket", {"title": "Printer on fire"})
        except MCPError as error:
            print(f"error: {error}")
        else:
            print(f"answer: {result.content[0].text}")


async def main(folder: Path) -> None:
    tickets = folder / "tickets.txt"
    tickets.touch()
    command = [sys.executable, str(Path(__file__).with_name("server.py")), str(tickets)]
    if "--plain" not in sys.argv:
        command = [sys.executable, "-m", "surefoot", "mcp", "--store", str(folder / "mcp.db"), "--", *command]
    await ask(command)
    await ask(command)
    print("tickets:", len(tickets.read_text().splitlines()))


with tempfile.TemporaryDirectory() as temporary:
    asyncio.run(main(Path(os.environ.get("SUREFOOT_TRIAL_DIR", temporary))))
