"""Matches a workflow's calls with its history, and says whose turn it is to receive a result.

A call is known by its kind, name, argument fingerprint and occurrence. Results are handed over one at a time in the
order of the log, live and on replay, so that races come out the same. A cancelled await has a turn as well.
"""

from collections import deque
from typing import Any

from surefoot.core.events import CallKind, Site
from surefoot.core.run import Call, Run, Turn, outlives_await

PATCHED = "surefoot.patched"


class Ticket:
    """One await of a call. A call has several if an await was cancelled and an identical call took it up."""

    __slots__ = ("cancelled", "nth", "number", "site", "waiter")

    def __init__(self, number: int, site: Site, nth: int) -> None:
        self.number = number
        self.site = site
        self.nth = nth
        self.cancelled = False
        self.waiter: Any = None


class Replay:
    def __init__(self, run: Run) -> None:
        self._numbers = {_identity(call.site): call.number for call in run.calls.values()}
        self._next_number = max(run.calls, default=0) + 1
        self._occurrences: dict[str, int] = {}
        self._detached: dict[str, list[Ticket]] = {}
        self._cancels: dict[int, int] = {}
        self._taken: dict[int, int] = {}  # for each call, the await that has its result
        self._turn = 0
        self._placed = self._unsynced = 0  # cancels that go in at `_turn`, which must not move meanwhile
        self.unmatched = {call.number: call.site for call in run.calls.values() if _must_match(call)}
        self._in_order = deque(sorted((run.calls[number].revision, number) for number in self.unmatched))
        self.waiting: dict[int, Ticket] = {}

    def match(self, kind: CallKind, name: str, fingerprint: str, preview: str) -> Ticket:
        alike = _alike(kind, name, fingerprint)
        if self._detached and self._detached.get(alike):
            earlier = self._detached[alike].pop(0)
            return Ticket(earlier.number, earlier.site, earlier.nth + 1)
        occurrence = self._occurrences[alike] = self._occurrences.get(alike, 0) + 1
        number = self._numbers.pop((alike, occurrence), 0) if self._numbers else 0
        if number:
            self.unmatched.pop(number, None)
        else:
            number, self._next_number = self._next_number, self._next_number + 1
        return Ticket(number, Site(kind, name, fingerprint, occurrence, preview), 0)

    def place_cancel(self, run: Run, synced: int) -> int | None:
        """The turn of a cancel that is new to the log. Nothing is delivered until `cancel_synced` says it is there."""
        if self.unmatched:  # it cannot be written yet, and the replay must go on
            return None
        self.next_turn(run, synced)
        self._placed += 1
        self._unsynced += 1
        return self._turn + self._placed - 1

    def cancel_synced(self) -> None:
        self._unsynced -= 1
        if not self._unsynced:
            self._placed = 0

    def cancel(self, ticket: Ticket) -> None:
        ticket.cancelled = True
        self.waiting.pop(ticket.number, None)
        self._cancels[ticket.number] = ticket.nth + 1
        if outlives_await(ticket.site.kind):
            self._detached.setdefault(_identity(ticket.site)[0], []).append(ticket)

    def next_turn(self, run: Run, synced: int) -> Turn | None:
        """The first of the `synced` turns that is still to be played."""
        while self._turn < synced:
            turn = run.turns[self._turn]
            if self._placed:
                return turn
            cancels = self._cancels.get(turn.call, 0)
            if turn.is_cancel:
                if cancels <= turn.nth:
                    return turn
            elif self._taken.get(turn.call) == turn.nth:
                del self._taken[turn.call]
            elif turn.nth >= max(cancels, run.calls[turn.call].detaches):
                return turn
            self._turn += 1
        return None

    def due(self, run: Run, synced: int) -> Ticket | None:
        """The waiting await whose turn it is."""
        turn = self.next_turn(run, synced)
        ticket = self.waiting.get(turn.call) if turn and not (turn.is_cancel or self._placed) else None
        return ticket if ticket and turn and ticket.nth == turn.nth and not self._overdue(turn) else None

    def _overdue(self, turn: Turn) -> Site | None:
        """A call that was on record before this turn, and so was made before it. A timer may be what sets it off."""
        while self._in_order and self._in_order[0][1] not in self.unmatched:
            self._in_order.popleft()
        return self.unmatched[self._in_order[0][1]] if self._in_order and self._in_order[0][0] < turn.revision else None

    def take(self, ticket: Ticket) -> None:
        """The await has its result. A blocking call takes it out of turn, since nothing can run in between."""
        self.waiting.pop(ticket.number, None)
        self._taken[ticket.number] = ticket.nth

    def expected(self, run: Run, synced: int) -> Site | None:
        """The recorded call that the workflow should have made by now."""
        turn = self.next_turn(run, synced)
        return self._overdue(turn) or run.calls[turn.call].site if turn else next(iter(self.unmatched.values()), None)


def _alike(kind: str, name: str, fingerprint: str) -> str:
    return f"{kind}\0{name}\0{fingerprint}"


def _identity(site: Site) -> tuple[str, int]:
    return _alike(site.kind, site.name, site.fingerprint), site.occurrence


def _must_match(call: Call) -> bool:
    if call.is_unknown or call.problem or call.detaches:
        return True
    if not call.awaited or call.site.name == PATCHED:  # a patch's marker outlives the branch that it chose
        return False
    return call.outcome is not None or call.site.kind != "step"


def mismatch(recorded: Site | None, found: Site | str) -> str:
    return f"the code no longer fits its history: recorded {describe(recorded)}, found {describe(found)}"


def describe(site: Site | str | None) -> str:
    if not isinstance(site, Site):
        return site or "nothing more"
    repeat = f", occurrence {site.occurrence}" if site.occurrence > 1 else ""
    return f"{site.kind} {site.name}({site.preview}){repeat}"
