"""The stored state of a series: the identical tool calls of one conversation, and the runs that answer them.

The runs of a series are numbered from 1, and have the ids `<series>/<number>`. Every change is a compare-and-swap.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import surefoot
from surefoot.api.for_integrations import unclaimed_runs
from surefoot.integrations import _where
from surefoot.integrations._answers import Answer

# Given an earlier call's id, and its outcome if it is settled: does the conversation show that the model has that
# outcome, or asked for both calls at once? Where it cannot tell (None), `Guard.delivered` decides.
Seen = Callable[[str, Answer | None], bool | None]

_REMEMBERED_FAILURES = 5


@dataclass(frozen=True)
class Series:
    """The fields are the keys of the state."""

    latest: int = 0  # the number of the latest run
    delivered: int = 0  # the number of the last run whose outcome the model was given
    calls: Sequence[Sequence[Any]] = ()  # pairs of a call id and the number of its run
    failed: Sequence[int] = ()  # earlier runs that failed, and that their own calls may try again
    reclaimed: Sequence[Sequence[Any]] = ()  # pairs of a rewind and the number of a run that a call has taken since
    # If `delivered` was set inside a step or an effect: that call's key, its attempt's token, and the earlier value.
    delivered_in: Sequence[Any] = ()

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Series":
        """As the calling code finds it. What a body's earlier attempt was told is lost with that attempt's agent."""
        series, attempt = cls(**state), _where.attempt()
        if attempt and series.delivered_in:
            key, token, before = series.delivered_in
            if key == attempt[0] and token != attempt[1]:
                return replace(series, delivered=before)
        return series

    def changes_for_delivery(self, number: int) -> dict[str, Any]:
        if (attempt := _where.attempt()) is None:
            return {"delivered": number} | ({"delivered_in": []} if self.delivered_in else {})
        before = self.delivered_in[2] if attempt[0] in self.delivered_in[:1] else self.delivered
        return {"delivered": number, "delivered_in": [*attempt, before]}

    def sightings(self, number: int, outcome: Answer | None, seen: Seen | None) -> list[bool | None]:
        """What `seen` says of each call that has claimed this run."""
        return [seen(id, outcome) for id, each in self.calls if each == number] if seen else []

    def number_of(self, call_id: str | None) -> int | None:
        return next((number for id, number in self.calls if id == call_id), None)

    def first_unclaimed(self, name: str) -> tuple[str, int] | None:
        """A rewind, and the number of the first run that it dropped and that no call has taken since."""
        rewinds = unclaimed_runs()
        for number in range(1, self.latest + 1) if rewinds else ():
            rewind = rewinds.get(f"{name}/{number}")
            if rewind and [rewind, number] not in self.reclaimed:
                return rewind, number
        return None

    def needs_new_run(self, outcome: Answer | None, seen: Seen | None, is_being_delivered: bool) -> bool:
        """Whether a new call may not join the latest run, which has this `outcome`.

        That is so if the model has the outcome, since it then repeats the call on purpose.
        """
        if outcome is not None and isinstance(outcome.error, surefoot.Cancelled):
            return True  # the latest can never be sent
        was_seen = self.sightings(self.latest, outcome, seen)
        if any(was_seen):
            return True
        if was_seen and was_seen[-1] is False:  # the conversation is better evidence than the mark
            return False
        return is_being_delivered or 0 < self.delivered == self.latest

    def changes_for_next_run(self, has_latest_failed: bool) -> dict[str, Any]:
        failed = [*self.failed, self.latest] if has_latest_failed else self.failed
        return {"latest": self.latest + 1, "failed": failed[-_REMEMBERED_FAILURES:]}


def state_name(series: str) -> str:
    return f"tool-calls/{series}"


async def swap(state: Any, changes: dict[str, Any], revision: int) -> bool:
    """Make the changes if the state is still at this revision, and say whether it was."""
    try:
        # The id lets an agent run inside a step or an effect, which may not write without one.
        await state.aio.set(changes, expect=revision, id=uuid.uuid4().hex)
    except surefoot.Conflict:
        return False
    return True
