"""A help desk's MCP server, which knows nothing of Surefoot. It is killed just after it writes its first ticket."""

import os
import signal
import sys
from pathlib import Path

from mcp.server import MCPServer

tickets = Path(sys.argv[1])
server = MCPServer("help desk")


@server.tool()
def create_ticket(title: str) -> str:
    with tickets.open("a") as file:
        print(title, file=file)
    number = len(tickets.read_text().splitlines())
    if number == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return f"T-{number}"


server.run()
