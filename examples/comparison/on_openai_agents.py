"""Refund, ticket, email: each a tool call in the OpenAI Agents SDK, with a session that keeps the finished turns."""

import asyncio
import os
import sys

from agents import Runner, SQLiteSession, UserError, default_tool_error_function, function_tool
from scripted_agent import support_agent
from shop import HAS_KEYS, PARKED, post

SESSION = "ticket-42"
STOPPED = {"role": "developer", "content": "A call failed, and a person must find out what happened."}


# With keys the model hears of an error, and tries again. Without, the error ends the run.
@function_tool(failure_error_function=default_tool_error_function if HAS_KEYS else None)
def send(path: str, order: str) -> str:
    return post(path, order, key=f"{SESSION}:{path}")  # not the call's id, which is new when the model is asked again


async def main() -> int:
    session = SQLiteSession(SESSION, f"{os.environ['SUREFOOT_TRIAL_DIR']}/session.db")
    if STOPPED in await session.get_items():
        return PARKED  # the model would make the failed call again
    try:
        print((await Runner.run(support_agent(send), "Settle order-7.", session=session)).final_output)
    except UserError:
        await session.add_items([STOPPED])
        return PARKED
    return 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
