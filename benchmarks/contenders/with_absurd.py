"""An Absurd task of `ctx.step` checkpoints.

A client has one connection, so several share the runs and PostgreSQL can group their commits. Whoever spawns a task
then works on one, as `work_batch` does, so that no time goes on polling for tasks or results. A claim can come back
empty while other clients are claiming, and is then made again.
"""

import contextlib
import functools
import itertools

import absurdctl
import psycopg
from absurd_sdk import Absurd, AsyncAbsurd

from benchmarks import model
from benchmarks.workload import work

CLAIM_SECONDS = 120  # its default
CLIENTS = 8  # on two cores, faster than 2 or 20


def agent(params, ctx):
    for number in range(params["steps"]):
        ctx.step("call", functools.partial(work, params["run"], number))


async def call(run, number):
    return work(run, number)


async def agent_async(params, ctx):
    for number in range(params["steps"]):
        await ctx.step("call", functools.partial(call, params["run"], number))


async def chat(params, ctx):
    messages = []
    for turn in range(params["turns"]):
        messages.append(model.tool_result(turn))
        messages.append(await ctx.step("ask", functools.partial(model.complete, params["run"], messages)))


class Contender:
    def __init__(self, address):
        self.address = address
        with psycopg.connect(address) as connection:
            connection.execute(absurdctl.BUNDLED_SCHEMA_SQL)  # what `absurdctl init` applies
        self.clients = [Absurd(address) for _ in range(CLIENTS)]
        self.clients[0].create_queue()
        for client in self.clients:
            client.register_task("agent")(agent)
        self.next_client = itertools.cycle(self.clients).__next__

    async def open_async(self, stack: contextlib.AsyncExitStack):
        clients = [AsyncAbsurd(self.address) for _ in range(CLIENTS)]
        for client in clients:
            stack.push_async_callback(client.close)
            client.register_task("agent")(agent_async)
            client.register_task("chat")(chat)
            await client.list_queues()  # connects
        self.next_async_client = itertools.cycle(clients).__next__

    def run(self, id, steps):
        client = self.next_client()
        client.spawn("agent", {"run": id, "steps": steps})
        while not (claimed := client.claim_tasks()):
            pass
        client._execute_task(*claimed, CLAIM_SECONDS)

    async def run_async(self, id, steps):
        await self._spawn_and_work("agent", run=id, steps=steps)

    async def converse(self, id, turns):
        await self._spawn_and_work("chat", run=id, turns=turns)

    async def _spawn_and_work(self, task, **params):
        client = self.next_async_client()
        await client.spawn(task, params)
        while not (claimed := await client.claim_tasks()):
            pass
        await client._execute_task(*claimed, CLAIM_SECONDS)

    def close(self):
        for client in self.clients:
            client.close()
