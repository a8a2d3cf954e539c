"""`match="name"`: which recorded step answers a call whose arguments have changed.

It is the earliest one of that name which the workflow has not made again. That is certain only among calls that came
one after another. Of several that were open together any could be the one, and a wrong guess would swap their results.
"""

from collections import deque
from collections.abc import Collection, Iterable
from itertools import groupby

from surefoot.core.messages import Caller, Ticket
from surefoot.core.run import Call


class RecordedSteps:
    def __init__(self, calls: Iterable[Call]) -> None:
        steps = sorted((call for call in calls if call.site.kind == "step"), key=lambda c: (c.site.name, c.number))
        self._named = {name: deque(group) for name, group in groupby(steps, lambda call: call.site.name)}

    def candidates(self, name: str, unmade: Collection[int], unmatched: Collection[int]) -> list[Call]:
        """The earliest unmatched step of this name, and any unmade ones that were open together with it.

        A step that never got a result is unmade, but need not be matched.
        """
        calls = self._named.get(name, deque())
        while calls and calls[0].number not in unmade:
            calls.popleft()
        earlier: list[Call] = []
        rest = (call for call in calls if call.number in unmade)
        for call in rest:
            if call.number in unmatched:
                neighbours = filter(None, [*earlier, next(rest, None)])
                return [call, *(other for other in neighbours if _overlap(call, other))]
            earlier.append(call)
        return []


def is_replaced(unfinished: Call, candidates: list[Call], ticket: Ticket) -> bool:
    """Whether a later owner made the candidate in place of this step, whose arguments the ticket has.

    Say a deploy interrupts think(old), the new code finishes think(new), and the deploy is rolled back. Then think(old)
    must get that result. But under `gather` the two could be siblings. A result is written with the start of any
    sibling that is running, so that is ruled out, unless the step may have been waiting for its next attempt.
    """
    if len(candidates) != 1 or not candidates[0].attempts:
        return False
    last = unfinished.attempts[-1] if unfinished.attempts else None
    if last is not None and last.fence >= candidates[0].attempts[-1].fence:
        return False
    starts_at_once = last is not None and last.state == "dropped" and not (ticket.spec.uses or ticket.spec.is_isolated)
    return ticket.caller is Caller.OWN_THREAD or starts_at_once


def _overlap(one: Call, other: Call) -> bool:
    """A quick step is logged only when it ends, so this goes by times, and only by those from one owner's clock."""
    return any(
        a.fence == b.fence and a.began < (b.ended or b.began) and b.began < (a.ended or a.began)
        for a in one.attempts
        for b in other.attempts
    )


def ambiguity(name: str) -> str:
    return (
        f"several calls of the step {name} were open together and their arguments have changed, so "
        'match="name" could swap their results. Give the steps a name each, or guard the change'
    )
