"""The same agent on DBOS, one of the engines to which the SDK's docs send those who need to survive a restart."""

import asyncio
import sys

from agents import UserError, function_tool
from dbos import DBOS, SetWorkflowID
from dbos_executor import launch
from dbos_openai_agents import DBOSRunner
from scripted_agent import support_agent
from shop import HAS_KEYS, PARKED, post


@function_tool(failure_error_function=None)
@DBOS.step(retries_allowed=HAS_KEYS)
async def send(path: str, order: str) -> str:
    return await asyncio.to_thread(post, path, order, key=f"{DBOS.workflow_id}:{DBOS.step_id}")


@DBOS.workflow()
async def support(request: str) -> str | None:
    try:
        return (await DBOSRunner.run(support_agent(send), request)).final_output
    except UserError:  # caught here, since a finished workflow would give it back as a plain Exception
        return None


async def main() -> int:
    launch()
    with SetWorkflowID("ticket-42"):
        print(answer := await support("Settle order-7."))
    DBOS.destroy()
    return 0 if answer else PARKED


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
