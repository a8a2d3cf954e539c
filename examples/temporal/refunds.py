"""The Temporal workflow that plain.py and guarded.py share, and a worker that runs it for one order."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.worker import Worker


@workflow.defn
class Refund:
    @workflow.run
    async def run(self, order: str, final_errors: list[str]) -> str:
        return await workflow.execute_activity(
            "refund_order",
            order,
            start_to_close_timeout=timedelta(seconds=5),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=2), non_retryable_error_types=final_errors),
        )


async def main(activity, order: str) -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233"))
    # Each trial of `surefoot crashtest` needs a workflow of its own, and has nobody to resolve an unknown outcome.
    trial = os.environ.get("SUREFOOT_TRIAL_DIR", "")
    id, arguments = order + trial, [order, ["OutcomeUnknown"] if trial else []]
    with ThreadPoolExecutor(100) as threads:
        async with Worker(
            client,
            task_queue=id,
            workflows=[Refund],
            activities=[activity],
            activity_executor=threads,
            max_cached_workflows=0,  # or Temporal would first wait for the killed worker, which had this one cached
        ):
            joining = WorkflowIDConflictPolicy.USE_EXISTING
            print(
                await client.execute_workflow(
                    Refund.run, args=arguments, id=id, task_queue=id, id_conflict_policy=joining
                )
            )
