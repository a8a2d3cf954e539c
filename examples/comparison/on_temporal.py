"""Refund, ticket, email: each a Temporal activity, under a fixed workflow id. This is the worker and the client.

The server is at $TEMPORAL_ADDRESS, and is never killed. Without keys, an activity gets one attempt.
"""

import asyncio
import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RetryPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from shop import HAS_KEYS, PARKED, PATHS, PATIENCE, post


@activity.defn
def send(path: str, order: str) -> str:
    info = activity.info()
    return post(path, order, key=f"{info.workflow_run_id}-{info.activity_id}")


@workflow.defn
class Support:
    @workflow.run
    async def run(self, order: str) -> list[str]:
        timeout, retries = timedelta(seconds=PATIENCE + 2), RetryPolicy(maximum_attempts=0 if HAS_KEYS else 1)
        return [
            await workflow.execute_activity(
                send, args=[path, order], start_to_close_timeout=timeout, retry_policy=retries
            )
            for path in PATHS
        ]


async def main() -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    id = f"ticket-42 in {os.environ['SUREFOOT_TRIAL_DIR']}"  # the trials share the server
    with ThreadPoolExecutor(100) as threads:
        async with Worker(
            client,
            task_queue=id,
            workflows=[Support],
            activities=[send],
            activity_executor=threads,
            max_cached_workflows=0,  # or the server would first wait for the killed worker, which had this one cached
        ):
            with contextlib.suppress(WorkflowAlreadyStartedError):
                once = WorkflowIDReusePolicy.REJECT_DUPLICATE
                await client.start_workflow(Support.run, "order-7", id=id, task_queue=id, id_reuse_policy=once)
            print(await client.get_workflow_handle(id).result())


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except WorkflowFailureError:
        sys.exit(PARKED)
