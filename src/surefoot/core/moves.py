"""What the owner of a run does next about a step or an effect, and which of its writes are allowed.

No effect is sent again unless the provider's contract (`dedupe_window`), the provider's answer (a lookup) or a person
allowed it. `next_move` is the only place that decides so.
"""

import enum

from msgspec import Raw, Struct

from surefoot.core import events
from surefoot.core.chain import checksum
from surefoot.core.events import Event, Site
from surefoot.core.run import Call, Run

MAX_RESENDS = 3
LONGEST_BACKOFF = 30.0
FIRST_RECHECK, LONGEST_RECHECK = 10.0, 900.0


class Policy(Struct, frozen=True):
    retries: int = 0
    backoff: float = 0.25
    deadline: float | None = 60.0
    timeout: float | None = None
    grace: float = 2.0
    on_stall: str = "wait"
    dedupe_window: float | None = None
    settle: float | None = None  # set when there is a lookup
    jitters: bool = False
    heal: bool = False
    by_name: bool = False

    @property
    def gives_up(self) -> bool:
        """Whether anything short of a cancel makes the run stop waiting for an attempt."""
        return self.on_stall != "wait" or self.timeout is not None


class Move(enum.Enum):
    DONE = enum.auto()
    START = enum.auto()  # a new attempt, once nothing in the run is unknown
    RESEND = enum.auto()  # a new attempt of an unknown effect, under the same key
    ASK = enum.auto()  # call the lookup
    CLEAR = enum.auto()  # accept the lookup's "not applied"
    FAIL = enum.auto()
    PARK = enum.auto()
    BLOCK = enum.auto()


def run_seed(store_id: str, tenant: str, run_id: str) -> str:
    return checksum(f"{store_id}\0{tenant}\0{run_id}".encode()).hex()


def call_key(seed: str, site: Site) -> str:
    """The same for every attempt of a call, and for no other call."""
    text = f"{seed}\0{site.kind}\0{site.name}\0{site.fingerprint}\0{site.occurrence}"
    return "sf_" + checksum(text.encode()).hex()


def id_of_place(run: Run, site: Site) -> Raw:
    """A value to note in place of a random UUID, which comes out the same after a rewind."""
    return Raw(b'"%b"' % call_key(run.start.seed, site).removeprefix("sf_").encode())


def next_key(run: Run, call: Call | None, site: Site) -> str:
    """The key of an effect's next attempt.

    A provider that has declined would give the same answer to the same key for ever. So the key changes then, but only
    if every attempt under it was refused by the provider itself, or never sent.
    """
    if call is None or call.intent is None:
        return call_key(run.start.seed, site)
    under_key = call.attempts[call.key_start :]
    is_refused = all(each.state in ("not_applied", "dropped") for each in under_key)
    if is_refused and any(each.is_declined for each in under_key):
        return call_key(f"{run.start.seed}\0{len(call.attempts)}", site)
    return call.intent.key


def next_move(run: Run, call: Call | None, policy: Policy, now: float) -> Move | float:
    """A move, or the time until which to pause before asking again."""
    if call is None:
        return Move.START
    if call.outcome is not None:
        return Move.DONE
    if call.problem:
        return Move.BLOCK
    if call.is_unknown:
        return _settle(run, call, policy, now)
    attempts = call.attempts[call.round_start :]
    if _is_ruled_out(call):
        return Move.FAIL
    failed = sum(each.state in ("failed", "not_applied") for each in attempts)
    if attempts and attempts[-1].state in ("failed", "not_applied"):
        return Move.FAIL if failed > policy.retries else _after_pause(Move.START, run, call, failed, policy, now)
    return _after_pause(Move.START, run, call, 0, policy, now) if attempts else Move.START


def _after_pause(move: Move, run: Run, call: Call, failures: int, policy: Policy, now: float) -> Move | float:
    last = call.attempts[-1]
    ended = last.ended or now
    if last.pause is not None:
        return ended + last.pause if now < ended + last.pause else move
    if last.gave_up or not failures:
        return move
    backoff = min(policy.backoff * 2.0 ** min(failures - 1, 32), max(LONGEST_BACKOFF, policy.backoff))
    if policy.jitters:  # by a hash, so that every owner of the run finds the same time
        backoff *= 0.75 + checksum(f"{run.start.seed}{call.number}.{last.number}".encode())[0] / 512
    return ended + backoff if ended <= now < ended + backoff else move


def _settle(run: Run, call: Call, policy: Policy, now: float) -> Move | float:
    """Once it has been parked, a check sends at most once, and only with `heal` or on a person's word."""
    attempts = call.attempts[call.round_start :]
    may_send = not call.recheck or (len(call.attempts) == call.parked_after and _may_heal(run, call, policy))
    is_within_bound = bool(call.recheck) or (len(attempts) <= MAX_RESENDS and not _is_ruled_out(call))
    if may_send and is_within_bound and _provider_dedupes(run, call, policy, now):
        move = _after_pause(Move.RESEND, run, call, 0 if call.recheck else len(attempts) or 1, policy, now)
        if isinstance(move, Move) or _provider_dedupes(run, call, policy, move):
            return move
    if policy.settle is None:
        return Move.PARK
    if call.asked is None:
        return Move.ASK
    if not (call.asked.not_applied and (may_send or run.cancelled_at is not None)):  # after a cancel, nothing follows
        return Move.PARK
    unknown = [each for each in call.attempts if each.state == "unknown"]
    quiet_from = max(each.ended or now for each in unknown) + policy.settle
    if call.asked.at < quiet_from:
        return quiet_from if now < quiet_from else Move.ASK
    is_still_sending = any(each.fence == run.fence and not each.stopped for each in unknown)
    cleared = sum(each.state == "cleared" for each in attempts)
    return Move.PARK if is_still_sending or cleared >= MAX_RESENDS else Move.CLEAR


def _is_ruled_out(call: Call) -> bool:
    return any(each.is_final for each in call.attempts[call.round_start :])


def _may_heal(run: Run, call: Call, policy: Policy) -> bool:
    return run.cancelled_at is None and (call.recheck == "person" or (policy.heal and not _is_ruled_out(call)))


def next_check(run: Run, call: Call, policy: Policy, now: float) -> float | None:
    """When a worker should look again at an effect that is being parked, if anything could come of it."""
    delay = min(FIRST_RECHECK * 2.0 ** min(call.parks, 32), LONGEST_RECHECK)
    if policy.heal and not _is_ruled_out(call):
        paused_until = (call.attempts[-1].ended or now) + (call.attempts[-1].pause or 0)
        for sooner in (delay, delay / 8, FIRST_RECHECK):  # rather than miss the end of the key's window
            if _provider_dedupes(run, call, policy, due := max(now + max(sooner, FIRST_RECHECK), paused_until)):
                return due
    return None if policy.settle is None else now + delay


def may_send(run: Run, call: Call, policy: Policy, now: float) -> bool:
    """Asked again just before the body starts: the intent's commit may have been held up by an outage."""
    if call.outcome is not None or call.problem:
        return False
    return not call.is_unknown or _provider_dedupes(run, call, policy, now)


def _provider_dedupes(run: Run, call: Call, policy: Policy, now: float) -> bool:
    # The first attempt's window counts too: code that had none may not have sent the key.
    if not (policy.dedupe_window and call.intent and call.intent.window):
        return False
    if run.cancelled_at is not None or now < run.latest:
        return False
    earliest = min(each.began for each in call.attempts[call.key_start :])  # the first, unless the clock was set back
    return is_inside_window(now - earliest, min(policy.dedupe_window, call.intent.window))


def is_inside_window(elapsed: float, window: float) -> bool:
    return elapsed >= 0 and elapsed + min(window / 5, 60.0) < window


def may_start(run: Run) -> bool:
    """While an effect is unknown, or after a cancel, no new call starts."""
    if run.cancelled_at is not None:
        return False
    return not (run.troubled and run.unknown_calls()) and not (run.stuck_on and run.awaited_children("unknown"))


def holds(run: Run, fence: int) -> bool:
    return run.owner is not None and run.fence == fence


def permits(run: Run, fence: int, event: Event) -> bool:
    """Whether the owner that holds `fence` may append this event now. It is checked against the head it appends to."""
    is_held = holds(run, fence)
    if is_held and type(event) is events.Returned:
        return True
    call = run.calls.get(event.call) if isinstance(event, events.CallEvent) else None
    if not is_held:
        is_result = isinstance(event, events.Returned | events.Raised | events.Spent) and call is not None
        is_late = is_result and 0 < event.attempt <= len(call.attempts)  # type: ignore[attr-defined, union-attr]
        return is_late and (call.site.kind == "effect" or run.fence == fence)  # type: ignore[union-attr]
    if isinstance(event, events.Intent):
        if call is not None and (call.outcome is not None or call.problem):
            return False
        return run.cancelled_at is None if call is not None and call.is_unknown else may_start(run)
    if isinstance(event, events.Finished | events.Continued):
        return may_start(run) and not run.effects_in_flight()
    if isinstance(event, events.Settled):
        return call is not None and call.is_unknown and event.attempt == len(call.attempts)
    if isinstance(event, events.Woke):
        signal = run.signal_for(call) if call else None
        return event.call in run.waits and event.signal == (signal and signal.revision)
    if isinstance(event, events.SetAside):
        return event.signal in run.inbox
    return not isinstance(event, events.Called | events.Waiting) or may_start(run)
