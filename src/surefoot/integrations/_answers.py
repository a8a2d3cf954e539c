"""Reads the run of a tool call: either it has an `Answer` for the model, or the call must be held."""

import contextlib
import json
import re
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

import surefoot
from surefoot import Status
from surefoot.integrations._where import in_workflow

HELD = (surefoot.OutcomeUnknown, surefoot.Blocked, surefoot.StoreError)  # the model must not hear of these as failures
ENDED = (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)
NOT_STARTED = (None, Status.QUEUED)  # None is the status of a run that does not exist


@dataclass(frozen=True)
class Answer:
    """A settled outcome, which the model may be told."""

    run_id: str  # empty if the call was refused before it had a run
    value: Any = None
    error: Exception | None = None  # it was not applied, was resolved as failed, or its run was cancelled or pruned
    lacks_result: bool = False  # it was applied, but what it returned is not on record


def do_not_retry(held: Exception) -> str:
    """What a model is told of a call that is held."""
    return str(held) if isinstance(held, surefoot.OutcomeUnknown) else f"Do not retry. {held}"


@dataclass(frozen=True)
class ToolRuns:
    """Each run is a `.once` of one effect. Nothing here starts one."""

    app: surefoot.App

    async def status(self, run_id: str) -> Status | None:
        try:
            return await (await self.app.aio.get(run_id)).aio.status()
        except surefoot.NotFound as error:  # only a finished run can be pruned
            return Status.SUCCEEDED if error.pruned else None

    async def is_unknown(self, run_id: str) -> bool:
        return (await self._effect_record(run_id)).get("state") == "unknown"

    async def peek(self, run_id: str) -> Answer | None:
        """The run's outcome. None if nothing was sent; `OutcomeUnknown` while it is not settled."""
        status = await self.status(run_id)
        if status in NOT_STARTED:
            return None
        if status in (Status.RUNNING, Status.WAITING, Status.STALLED):
            raise surefoot.OutcomeUnknown(f"Do not retry. Run {run_id!r} is still in flight.", run_id=run_id)

        async def result() -> Any:
            return await (await self.app.aio.get(run_id)).aio.result(None if in_workflow() else 0)

        return await self.answer(run_id, result())

    async def settled(self, run_id: str) -> Answer | None:
        """As `peek`, but None also while the run is not settled."""
        with contextlib.suppress(surefoot.OutcomeUnknown, surefoot.Blocked, TimeoutError):
            return await self.peek(run_id)
        return None

    async def answer(self, run_id: str, result: Awaitable[Any]) -> Answer:
        """Await the run's result. An error that does not settle the call is raised."""
        try:
            value = await result
        except HELD:
            raise
        except Exception as error:
            return await self._after_error(run_id, error)
        if value is None:  # as when it was resolved as applied, with no result given
            return Answer(run_id, lacks_result=bool((await self._effect_record(run_id)).get("settlements")))
        return Answer(run_id, value)

    async def _effect_record(self, run_id: str) -> dict[str, Any]:
        described = await (await self.app.aio.get(run_id)).aio.describe()
        return next(iter(described["calls"]), {})

    async def _after_error(self, run_id: str, error: Exception) -> Answer:
        status = await self.status(run_id)
        if status is Status.SUCCEEDED and isinstance(error, surefoot.Conflict | surefoot.NotFound):
            # The error's own remedy is a new id, which a model would take as advice to call again.
            error = surefoot.Conflict(
                f"This call was not sent, as an earlier one may have done the job: run {run_id!r}, which had the same "
                "key with other arguments, or whose record was pruned. Ask a person before you repeat it."
            )
        elif status not in ENDED:
            await self.peek(run_id)  # whatever the error, such as a business key's conflict, an open call is held
            if status is None or not isinstance(error, surefoot.Conflict):
                raise error
        if isinstance(error, surefoot.Cancelled):
            return await self._after_cancel(run_id, error)
        return Answer(run_id, error=error)

    async def _after_cancel(self, run_id: str, error: Exception) -> Answer:
        """The call may have an outcome all the same. A model that was told of the cancel would take it for undone."""
        record = await self._effect_record(run_id)
        if record.get("state") == "failed" and record["settlements"]:
            return Answer(run_id, error=surefoot.StepFailed(record["error"]))
        if record.get("state") not in ("done", "needs_result"):
            return Answer(run_id, error=error)
        result = record["result"]  # in its stored form, and cut to a preview if it is long
        is_whole = result is not None and not re.search(r'"\$\w+": ', json.dumps(result))
        return Answer(run_id, result if is_whole else None, lacks_result=not is_whole)
