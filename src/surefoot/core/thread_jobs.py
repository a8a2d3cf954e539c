"""What a run's machine knows of the workflow's thread jobs, so that cancelling one comes out the same on replay.

A job that has started runs on when its await is cancelled, and one that is still queued never starts. A replay may find
the pool emptier. So the history records each job that was called off, and the replay holds back that job's effects.
"""

from collections.abc import Iterable

from surefoot.core.messages import Ticket

CALLED_OFF = "/called off"  # after a job's id, in the turn that records it


class ThreadJobs:
    def __init__(self) -> None:
        self.running = 0
        self._cancelled: dict[object, str] = {}  # their ids, by handle
        self._called_off: dict[str, object] = {}  # by the history: each one's handle, once the replay has started it
        self._held: dict[object, list[Ticket]] = {}  # the calls of those, by handle
        self._unawaited: dict[int, list[Ticket]] = {}  # by call: the threads in it whose outcome nobody awaits

    def expect(self, timers: Iterable[str]) -> None:
        """Take in the ids of turns on record."""
        self._called_off |= {id.removesuffix(CALLED_OFF): None for id in timers if id.endswith(CALLED_OFF)}

    def started(self, handle: object, id: str) -> None:
        self.running += 1
        if id in self._called_off:
            self._called_off[id], self._held[handle] = handle, []

    def ended(self) -> None:
        self.running -= 1

    def cancelled(self, handle: object, id: str) -> None:
        self._cancelled[handle] = id

    def is_cancelled(self, handle: object) -> bool:
        return handle in self._cancelled

    def called_off_turn(self, handle: object) -> str:
        return self._cancelled[handle] + CALLED_OFF

    def was_called_off(self, handle: object) -> bool:
        return handle in self._held

    def hold(self, ticket: Ticket) -> None:
        self._held[ticket.thread_job].append(ticket)

    def take_held(self, handle: object) -> list[Ticket]:
        """Those so far. The job is still known as called off."""
        if handle not in self._held:
            return []
        tickets, self._held[handle] = self._held[handle], []
        return tickets

    def pass_turn(self, timer: str) -> list[Ticket]:
        """If the workflow still awaits a job at the turn that called it off, the job is wanted. Returns its calls."""
        handle = self._called_off.pop(timer.removesuffix(CALLED_OFF), None) if timer.endswith(CALLED_OFF) else None
        return [] if handle in self._cancelled else self._held.pop(handle, [])

    def detach(self, ticket: Ticket) -> None:
        self._unawaited.setdefault(ticket.number, []).append(ticket)

    def take_unawaited(self, number: int) -> Iterable[Ticket]:
        return self._unawaited.pop(number, ())

    def take_all(self) -> list[Ticket]:
        tickets = self.blocked()
        self._held, self._unawaited = {handle: [] for handle in self._held}, {}
        return tickets

    def blocked(self) -> list[Ticket]:
        """The calls in which threads are waiting here."""
        return [ticket for tickets in (*self._held.values(), *self._unawaited.values()) for ticket in tickets]
