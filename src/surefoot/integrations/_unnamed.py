"""Agents' runs that name no conversation, and so share that of the workflow or the step that they are in.

That lets a turn which is sent again get the first try's results. But another agent's identical call may be about
someone else, whom only its prompt or its context names. To join the two could lose a payment, and to part them could
repeat one, so the second is refused.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import surefoot
from surefoot.api.for_integrations import calling_code
from surefoot.integrations._guard import ToolCall
from surefoot.integrations._where import in_a_body

# By calling code, and then by series: the latest call that may yet be joined, and who made it.
_latest: WeakKeyDictionary[object, dict[str, tuple[ToolCall, "UnnamedRun"]]] = WeakKeyDictionary()
_refused: set[tuple[str, str]] = set()  # keys and series, so that a step's retry cannot hide the refusal


class UnnamedRun:
    def __init__(self, option: str, *request: object) -> None:
        """`option` is the framework's way to name a conversation."""
        self._option = option
        self._request = [*map(_as_it_is_now, request)]
        self._latest = _latest.setdefault(calling_code(), {})

    def refusal(self, call: ToolCall, is_in_history: Callable[[ToolCall], bool]) -> surefoot.Invalid | None:
        earlier, maker = self._latest.get(call.series, (call, self))
        body = surefoot.current().key if in_a_body() else ""
        if (body, call.series) not in _refused and (maker._request == self._request or is_in_history(earlier)):
            self._latest[call.series] = call, self
            return None
        if body:
            _refused.add((body, call.series))
        return surefoot.Invalid(
            f"{call.tool} was not called: in the same run, an agent with another prompt or context has made the same "
            f"call. Give each its own {self._option} to send both calls, or the same one to send one."
        )

    def delivered(self) -> None:
        """Its results are marked as delivered, so an identical call is now a new one."""
        for series in [series for series, (_, maker) in self._latest.items() if maker is self]:
            del self._latest[series]


def _as_it_is_now(value: object) -> object:
    """One context may be changed for each person, and an equal one may be made for each try."""
    contents = value if callable(value) or isinstance(value, dict | list) else getattr(value, "__dict__", value)
    return contents.copy() if isinstance(contents, dict | list) else contents
