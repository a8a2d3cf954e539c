"""What workers may do about a parked effect with no word from a person, and what they must. Judged from the commits."""

from collections.abc import Iterator

from surefoot.core import events
from surefoot.core.events import Event

LONG_WINDOW = 100.0  # it outlasts the first rechecks, which the usual one does not
# The options that the SQLAlchemy integration gives a `transaction`, and its lookup.
TRANSACTION, TRANSACTION_LOOKUP = {"dedupe_window": 1000 * 365 * 86400.0, "heal": True}, {"settle": 0}


def has_outage(seed: int) -> bool:
    """Whether the provider with keys is down until the faults stop, and nobody resolves what that leaves unknown."""
    return seed % 19 == 9


class Doubts:
    """Follows one run's events, for the effects that have an attempt of unknown outcome."""

    def __init__(self, final: str) -> None:
        self._final = final
        self._names: dict[int, str] = {}
        self._attempts: set[tuple[int, int]] = set()
        self._in_doubt_at_claim: set[int] = set()
        self._ruled_out: set[int] = set()
        self._is_cancelled = False
        self.rechecked_at: float | None = None  # if its latest claim was a worker's recheck

    def sends_unasked(self, event: Event, now: float) -> bool:
        """Whether a worker's recheck is sending an effect that has no `heal`. Only the `def` ones have it."""
        if isinstance(event, events.CallEvent) and event.site:
            self._names[event.call] = event.site.name
        if isinstance(event, events.Claimed):
            self.rechecked_at = now if event.rechecks else None
            self._in_doubt_at_claim = {call for call, _ in self._attempts} if event.rechecks else set()
        elif isinstance(event, events.CancelRequested):
            self._is_cancelled = True
        elif isinstance(event, events.Intent):
            self._attempts.add((event.call, event.attempt))
            name = self._names[event.call]
            return event.call in self._in_doubt_at_claim and not (name.startswith("def_") or is_transaction(name))
        elif isinstance(event, events.Raised):
            self._ruled_out.update([event.call] if self._final in event.failure.message else [])
            if event.verdict != "unknown":
                self._attempts.discard((event.call, event.attempt))
                self._in_doubt_at_claim &= {call for call, _ in self._attempts}
        elif isinstance(event, events.Returned | events.Settled):
            self._attempts = {each for each in self._attempts if each[0] != event.call}
            if isinstance(event, events.Returned) or event.by:  # a lookup's "not applied" is no leave to send
                self._in_doubt_at_claim.discard(event.call)
        return False

    def unhealed(self, has_next_check: bool, has_met_calm: bool, has_long_window: bool) -> Iterator[str]:
        """For a run that is left parked. `has_met_calm` says that its last recheck came after the faults."""
        for call in sorted({call for call, _ in self._attempts}):
            name = self._names[call]
            may_resend = not self._is_cancelled and call not in self._ruled_out
            heals = name == "def_keyed" and has_long_window and may_resend
            if (heals or name.endswith("looked_up")) and not has_next_check:
                yield f"{name} (call {call}) will never be checked again"
            elif (heals and has_met_calm) or is_transaction(name):
                yield f"{name} (call {call}) is still unknown"


def is_transaction(name: str) -> bool:
    return name.endswith("transacted")
