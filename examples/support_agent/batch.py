"""One ticket, with its refund approved by this script. Running it again resumes the ticket, or prints its answer.

surefoot crashtest -- python examples/support_agent/batch.py
"""

import argparse
import asyncio
import sys

from agent import configure, support

import surefoot


async def answer_waits(ticket: surefoot.Handle, approved: bool) -> None:
    """Only open waits are answered, each by its id, so a rerun cannot leave a spare approval for a later refund."""
    async for update in ticket.aio.watch():
        if update.kind == "waiting":
            for pending in await ticket.aio.pending():
                if pending.kind == "wait":
                    await ticket.aio.signal(pending.id, approved, by="batch.py")


async def main(options: argparse.Namespace) -> str:
    ticket = await support.start(options.id, options.message)
    answering = asyncio.create_task(answer_waits(ticket, not options.reject))
    try:
        return await support.run(options.id, options.message)
    finally:
        answering.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Handle one support ticket.")
    parser.add_argument("message", nargs="?", default="My order-7 never arrived.")
    parser.add_argument("--id", default="ticket-42", help="the run's id")
    parser.add_argument("--reject", action="store_true", help="refuse any refund")
    try:
        print(asyncio.run(main(configure(parser, pace=0))))
    except surefoot.Error as error:
        sys.exit(str(error))
