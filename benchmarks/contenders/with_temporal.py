"""A Temporal workflow of ordinary activities, with its worker in the caller's process. The address is the server's."""

import contextlib
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from benchmarks.workload import work

QUEUE = "bench"


@activity.defn
async def call(run: str, number: int) -> dict:
    return work(run, number)


@workflow.defn
class Agent:
    @workflow.run
    async def run(self, run: str, steps: int) -> None:
        for number in range(steps):
            await workflow.execute_activity(call, args=[run, number], start_to_close_timeout=timedelta(seconds=60))


class Contender:
    def __init__(self, address):
        self.address = address

    async def open_async(self, stack: contextlib.AsyncExitStack):
        self.client = await Client.connect(self.address)
        await stack.enter_async_context(Worker(self.client, task_queue=QUEUE, workflows=[Agent], activities=[call]))

    async def run_async(self, id, steps):
        await self.client.execute_workflow(Agent.run, args=[id, steps], id=id, task_queue=QUEUE)

    def close(self):
        pass
