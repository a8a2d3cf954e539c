"""Holds a whole tool, so that a model cannot get round an unknown outcome by rewording its arguments.

A small state for each conversation and tool lists the runs that were sent lately. A run adds itself from inside its
attempt, before the tool is called, so no call that may have acted is missing. A new call first looks at those runs:

- It waits for one that is in flight, and is refused while one is unknown, blocked or stalled.
- It is refused once, with the result, if one was applied and the model never heard so. Otherwise settling a call as
  applied would let its rewording through.

Identical calls are left to the guard, which can do better than refuse them.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import surefoot
from surefoot import Status
from surefoot.api.for_integrations import unclaimed_runs
from surefoot.integrations._answers import Answer
from surefoot.integrations._guard import POLL_SECONDS, Guard, ToolCall
from surefoot.integrations._series import state_name, swap

IsTold = Callable[[str], Awaitable[bool]]  # given a run's id: has the model got its outcome?

_UNSETTLED = (Status.UNKNOWN, Status.BLOCKED, Status.STALLED)
_KEPT_FOR_A_RESTART = 20
_EXCERPT = 500


@dataclass(frozen=True)
class ToolHold:
    guard: Guard
    call: ToolCall
    is_told: IsTold
    # The caller's own note of the runs that the model has been told of, if it has no history to tell by. A restart
    # loses that, so applied runs then stay listed.
    told: set[str] | None = None

    @property
    def _state(self) -> surefoot.State:
        return self.guard.app.state(state_name(self.call.tool_scope))

    async def enter(self) -> None:
        """Call it in the effect's body. It always writes, so that `refusal` cannot drop a run that was sent anew."""
        run_id = surefoot.current().run_id
        while True:
            read = await self._state.aio.read()
            others = [each for each in read.value.get("sent", ()) if each != run_id]
            if await swap(self._state, {"sent": [*others, run_id]}, read.revision):
                return

    async def refusal(self, own_run: str | None) -> str | None:
        """What to tell the model in place of sending the call. None if it may be sent."""
        if own_run and await self.guard.runs.status(own_run) not in (None, Status.QUEUED, Status.FAILED):
            return None  # the call is being resumed, and its run has the answer
        read = await self._state.aio.read()
        sent: list[str] = read.value.get("sent", [])
        series = await self.guard.series_of(self.call)
        this_call = [series, self.call.id]
        if self.call.id is not None and read.value.get("refused", {}).get("call") == this_call:
            return str(read.value["refused"]["text"])
        identical = [each for each in sent if each.startswith(f"{series}/")]
        others = [each for each in sent if each not in identical]
        beside = set(filter(self.guard.is_awaited, others))  # this call is made beside those, not in their place
        for run_id in others:
            if (status := await self._after_flight(run_id)) in _UNSETTLED:
                return self._held(run_id, status)
        answers = [await self.guard.runs.settled(run_id) for run_id in others]
        applied = [each for each in answers if each and each.error is None]
        exempt = beside | unclaimed_runs().keys()  # after a rewind, a person is asked instead
        untold = [each for each in applied if each.run_id not in exempt and not await self.is_told(each.run_id)]
        text = self._applied([await self._summary(each) for each in untold]) if untold else None
        kept = identical
        if self.told is not None:
            self.told.update(each.run_id for each in untold)
            kept = [*(each.run_id for each in applied[-_KEPT_FOR_A_RESTART:]), *identical]
        if len(kept) < len(sent):  # if another call gets in first, the next one tidies up
            refused = {"call": this_call, "text": text} if text else {}
            await swap(self._state, {"sent": kept, "refused": refused}, read.revision)
        return text

    async def held_since(self) -> str | None:
        """Call it in the effect's body: another call may have become unknown while this one waited for a limit."""
        for run_id in (await self._state.aio.read()).value.get("sent", ()):
            if run_id == surefoot.current().run_id or (status := await self.guard.runs.status(run_id)) is None:
                continue
            if status in _UNSETTLED:
                return self._held(run_id, status)
            # It gave its place up when its attempt ended, which is before it parks.
            if status in (Status.RUNNING, Status.WAITING) and await self.guard.runs.is_unknown(run_id):
                return self._held(run_id, Status.UNKNOWN)
        return None

    async def _after_flight(self, run_id: str) -> Status | None:
        while (status := await self.guard.runs.status(run_id)) in (Status.RUNNING, Status.WAITING):
            await asyncio.sleep(POLL_SECONDS)
        return status

    async def _summary(self, answer: Answer) -> str:
        run = await (await self.guard.app.aio.get(answer.run_id)).aio.describe()
        result = "is not on record" if answer.lacks_result else f"was {_excerpt(answer.value)}"
        return f"With {_excerpt(run['arguments'])}, its result {result}."

    def _held(self, run_id: str, status: Status | None) -> str:
        return (
            f"Do not retry, in these or other words. This call was not sent: an earlier call of {self.call.tool} may "
            f"or may not have happened. The tool is held while run {run_id!r} is {status}."
        )

    def _applied(self, summaries: list[str]) -> str:
        return (
            f"This call was not sent: {self.call.tool} has already been applied in this conversation. "
            f"{' '.join(summaries)} Call it again only if you mean it to happen once more."
        )


def refusal_error(text: str) -> surefoot.Error:
    """A workflow records only a refusal's text, so that has to tell which kind it was."""
    return surefoot.OutcomeUnknown(text) if text.startswith("Do not retry") else surefoot.Conflict(text)


def _excerpt(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:_EXCERPT]
