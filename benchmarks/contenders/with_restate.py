"""A Restate workflow of `ctx.run_typed` steps, served by `restate.serve` in the caller's process.

Runs are started through aiohttp, because the SDK's own client is slower and holds at most 100 calls at once.
"""

import asyncio
import contextlib
import logging

import aiohttp
import restate

from benchmarks import model
from benchmarks.workload import work
from tests.support.tools import HOST, free_port

agent, chat = restate.Workflow("agent"), restate.Workflow("chat")
_DEFAULTS = restate.RunOptions()
_START_TRIES = 300


async def call(run: str, number: int) -> dict:
    return work(run, number)


@agent.main(name="run")
async def take_steps(ctx: restate.WorkflowContext, steps: int) -> None:
    for number in range(steps):
        await ctx.run_typed("call", call, _DEFAULTS, ctx.key(), number)


@chat.main(name="run")
async def take_turns(ctx: restate.WorkflowContext, turns: int) -> None:
    messages = []
    for turn in range(turns):
        messages.append(model.tool_result(turn))
        messages.append(await ctx.run_typed("ask", model.complete, _DEFAULTS, ctx.key(), messages))


class Contender:
    def __init__(self, address):
        self.ingress, self.admin = (f"http://{HOST}:{port}" for port in address.split())

    async def open_async(self, stack: contextlib.AsyncExitStack):
        logging.disable(logging.INFO)  # or uvicorn logs each invocation
        port = free_port()
        serving = asyncio.create_task(restate.serve(restate.app([agent, chat]), host=HOST, port=port))
        stack.callback(serving.cancel)
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
        self.session = await stack.enter_async_context(session)
        await self._post_once_ready(f"{self.admin}/deployments", {"uri": f"http://{HOST}:{port}"})
        await self._post_once_ready(f"{self.ingress}/agent/first/run", 0)

    async def _post(self, url, content):
        async with self.session.post(url, json=content) as response:
            await response.read()

    async def _post_once_ready(self, url, content):
        for _ in range(_START_TRIES):
            with contextlib.suppress(aiohttp.ClientError):
                return await self._post(url, content)
            await asyncio.sleep(0.1)
        await self._post(url, content)

    async def run_async(self, id, steps):
        await self._post(f"{self.ingress}/agent/{id}/run", steps)

    async def converse(self, id, turns):
        await self._post(f"{self.ingress}/chat/{id}/run", turns)

    def close(self):
        pass
