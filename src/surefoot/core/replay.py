"""Matches a workflow's calls with its history, and says whose turn it is to receive a result.

A call is known by its kind, name, argument fingerprint and occurrence. Results are handed over one at a time in the
order of the log, live and on replay, so that races come out the same. Cancelled awaits and timers have turns too.
"""

from collections import deque
from collections.abc import Iterable

from surefoot.core.by_name import RecordedSteps, is_replaced
from surefoot.core.events import Site
from surefoot.core.messages import Caller, Ticket
from surefoot.core.run import Call, Run, Turn, outlives_await

PATCHED = "surefoot.patched"


class Replay:
    def __init__(self, run: Run) -> None:
        self._numbers: dict[tuple[str, int], int] = {}  # of the recorded calls that have not been made yet
        self._next_number = run.first_call
        self._occurrences: dict[str, int] = {}
        self._detached: dict[str, list[Ticket]] = {}
        self._cancels: dict[int, int] = {}
        self._taken: dict[int, int] = {}  # for each call, the await that has its result
        self._cursor = 0  # in the run's turns
        self._unsynced = 0  # turns that were played, and are still on their way to the log
        self._in_order: deque[tuple[int, int]] = deque()
        self._steps: RecordedSteps | None = None  # made when a step first has to be matched by name
        self._unmade: set[int] = set()
        self._by_name: dict[str, Ticket] = {}  # the latest await of each step that was matched so
        self.unmatched: dict[int, Site] = {}
        self.waiting: dict[int, Ticket] = {}
        self.expect(run.calls.values())

    def expect(self, calls: Iterable[Call]) -> None:
        """Take in calls that another owner recorded."""
        required, self._steps = [], None
        for call in calls:
            self._numbers[_identity(call.site)] = call.number
            self._next_number = max(self._next_number, call.number + 1)
            if _must_match(call):
                self.unmatched[call.number] = call.site
                required.append((call.revision, call.number))
        self._in_order.extend(sorted(required))

    def match(self, ticket: Ticket) -> None:
        """Give the await its call: one that it takes up again, one on record, or a new one."""
        spec = ticket.spec
        alike = _alike(spec.kind, spec.name, spec.fingerprint)
        if self._detached and self._detached.get(alike):
            earlier = self._detached[alike].pop(0)
            ticket.assign(earlier.number, earlier.site, earlier.nth + 1)
            return
        occurrence = self._occurrences[alike] = self._occurrences.get(alike, 0) + 1
        number = self._numbers.pop((alike, occurrence), 0) if self._numbers else 0
        if number:
            self.unmatched.pop(number, None)
            self._unmade.discard(number)
        else:
            number, self._next_number = self._next_number, self._next_number + 1
        is_threaded = ticket.caller is Caller.OTHER_THREAD
        site = Site(spec.kind, spec.name, spec.fingerprint, occurrence, spec.preview, is_threaded, spec.repeats_as)
        ticket.assign(number, site, 0)

    def needs_name(self, run: Run, ticket: Ticket) -> bool:
        """Whether the await may be matched by name, and has no equal on record but one that was replaced."""
        spec = ticket.spec
        if not (spec.by_name and (self.unmatched or self._is_by_name_open(spec.name))):
            return False
        equal = self._numbers.get(self._next_identity(ticket))
        if equal is None or equal in self.unmatched:
            return equal is None
        return is_replaced(run.calls[equal], self._candidates(run, spec.name), ticket)

    def match_by_name(self, run: Run, ticket: Ticket, is_alone: bool) -> bool:
        """Have `match` give the await the recorded step of its name, if there is one. False if that is a guess."""
        name = ticket.spec.name
        found = self._candidates(run, name)
        if self._is_by_name_open(name) or found[1:] or (found and not is_alone):
            return False
        for call in found:
            if self._numbers.get(_identity(call.site)) == call.number:
                del self._numbers[_identity(call.site)]
            self._numbers[self._next_identity(ticket)], self._by_name[name] = call.number, ticket
        return True

    def _candidates(self, run: Run, name: str) -> list[Call]:
        if self._steps is None:
            self._steps, self._unmade = RecordedSteps(run.calls.values()), {*self._numbers.values(), *self.unmatched}
        return self._steps.candidates(name, self._unmade, self.unmatched)

    def _is_by_name_open(self, name: str) -> bool:
        ticket = self._by_name.get(name)
        return ticket is not None and ticket.number in self.waiting

    def _next_identity(self, ticket: Ticket) -> tuple[str, int]:
        alike = _alike(ticket.spec.kind, ticket.spec.name, ticket.spec.fingerprint)
        return alike, self._occurrences.get(alike, 0) + 1

    def wait(self, ticket: Ticket) -> None:
        self.waiting[ticket.number] = ticket

    def take(self, ticket: Ticket) -> None:
        """A blocking call takes its result out of turn, since nothing can run in between."""
        self.waiting.pop(ticket.number, None)
        self._taken[ticket.number] = ticket.nth

    def cancel(self, ticket: Ticket) -> None:
        ticket.cancel()
        self.waiting.pop(ticket.number, None)
        self._cancels[ticket.number] = ticket.nth + 1
        if outlives_await(ticket.site.kind):
            self._detached.setdefault(_identity(ticket.site)[0], []).append(ticket)

    # Turns

    def played(self, run: Run) -> int:
        self.next_turn(run)
        return self._cursor + self._unsynced

    def place(self, run: Run) -> int:
        """Play a cancel or a firing that is new to the log. Returns the place at which the fold must insert it.

        Say the log has results A and B, only A was delivered, and a timer fires. It is written after B, with place 1,
        so that a replay delivers A, the firing and B, as happened.
        """
        place = self.played(run)
        self._unsynced += 1
        return place

    def synced(self, placed: int) -> None:
        """That many placed turns are now in the run's list, all of them behind the cursor."""
        self._unsynced -= placed
        self._cursor += placed

    def play(self, ticket: Ticket | None) -> None:
        """Pass the next turn: an await's, which then has its result, or a timer's."""
        self._cursor += 1
        if ticket is not None:
            del self.waiting[ticket.number]

    def next_turn(self, run: Run) -> Turn | None:
        while self._cursor < len(run.turns):
            turn = run.turns[self._cursor]
            if not self._is_played(run, turn):
                return turn
            if not turn.is_cancel and self._taken.get(turn.call) == turn.nth:
                del self._taken[turn.call]
            self._cursor += 1
        return None

    def _is_played(self, run: Run, turn: Turn) -> bool:
        if turn.timer:
            return False
        if turn.nth < self._cancels.get(turn.call, 0):
            return True
        return not turn.is_cancel and (
            self._taken.get(turn.call) == turn.nth or turn.nth < run.calls[turn.call].detaches
        )

    def is_next(self, run: Run, ticket: Ticket) -> bool:
        """Whether this call's result comes next, apart from those of other threads."""
        first = self.next_turn(run)
        if first is not None and first.call == ticket.number and not run.calls[first.call].site.threaded:
            return True
        for index in range(self._cursor, len(run.turns)):
            turn = run.turns[index]
            if not (turn.timer or self._is_played(run, turn) or run.calls[turn.call].site.threaded):
                return turn.call == ticket.number
        return False

    def overdue(self, turn: Turn) -> Site | None:
        """A call that was on record before this turn, and so has to be made before it."""
        while self._in_order and self._in_order[0][1] not in self.unmatched:
            self._in_order.popleft()
        return self.unmatched[self._in_order[0][1]] if self._in_order and self._in_order[0][0] < turn.revision else None

    def expected(self, run: Run) -> Site | None:
        """The recorded call that the workflow should have made by now."""
        turn = self.next_turn(run)
        if turn is not None and (site := self.overdue(turn) or (not turn.timer and run.calls[turn.call].site)):
            return site
        return next(iter(self.unmatched.values()), None)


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
    is_alike = isinstance(found, Site) and recorded is not None and found.name == recorded.name
    what = "its arguments come" if is_alike else "the choice of calls comes"
    return (
        f"the code no longer fits its history: recorded {describe(recorded)}, found {describe(found)}. Either the code "
        f"was changed, or {what} from the clock, randomness, the order of a set or I/O outside a step"
        + (
            '. If the change is meant, as with an edited prompt, give the step match="name"'
            * _name_helps(recorded, found)
        )
    )


def _name_helps(recorded: Site | None, found: Site | str) -> bool:
    if recorded is None or not isinstance(found, Site) or recorded.fingerprint == found.fingerprint:
        return False
    is_built_in = found.name.startswith("surefoot.") or found.name.endswith(".start")
    return recorded.kind == found.kind == "step" and recorded.name == found.name and not is_built_in


def describe(site: Site | str | None) -> str:
    if not isinstance(site, Site):
        return site or "nothing more"
    repeat = f", occurrence {site.occurrence}" if site.occurrence > 1 else ""
    return f"{site.kind} {site.name}({site.preview}){repeat}"
