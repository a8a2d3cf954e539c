"""Asks for one ticket, and asks again when no answer comes. Run: pip install mcp && python examples/mcp/client.py"""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

from mcp import Client, MCPError, StdioServerParameters

SERVER = [sys.executable, str(Path(__file__).with_name("server.py"))]
SUREFOOT = [sys.executable, "-m", "surefoot"]


async def ask(command: list[str]) -> str | None:
    """Connect, call the tool and print the answer. Returns the run's id if Surefoot is holding the call."""
    async with Client(StdioServerParameters(command=command[0], args=command[1:])) as client:
        try:
            result = await client.call_tool("create_ticket", {"title": "Printer on fire"})
        except MCPError as error:
            print(f"  error: {error}")
            return None
    print(f"  answer: {result.content[0].text}")
    return result.meta["surefoot/run"] if result.is_error else None


async def main(folder: Path) -> None:
    print("Without Surefoot")
    tickets = folder / "plain.txt"
    await ask([*SERVER, str(tickets)])
    await ask([*SERVER, str(tickets)])
    print("  tickets:", len(tickets.read_text().splitlines()))

    print("With Surefoot")
    tickets, store = folder / "guarded.txt", ["--store", str(folder / "mcp.db")]
    guarded = [*SUREFOOT, "mcp", *store, "--", *SERVER, str(tickets)]
    await ask(guarded)
    run = await ask(guarded)
    print("  A person finds the ticket, and says so.")
    subprocess.run([*SUREFOOT, "resolve", run, *store, "--applied", "--result", '"T-1"'], check=True)
    await ask(guarded)
    print("  tickets:", len(tickets.read_text().splitlines()))


with tempfile.TemporaryDirectory() as temporary:
    asyncio.run(main(Path(temporary)))
