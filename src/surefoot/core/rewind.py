"""`rewind`: which calls of a run are dropped, and what is kept of them.

The run goes back to the moment before it made one call. Steps, waits and noted values from then on leave the run, and
so are made afresh under new numbers. What acted on the world stays in it, unawaited: an effect, a write or a child.
The same call takes that up again, as it does after a cancelled await.

Until then, each receipt is *unclaimed*. Any other call to an effect of that name may be the same payment in other
words, so it waits on an approval. That goes for the calls of the run's descendants too.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Raw, structs

from surefoot.core import budgets, codec, events, repeats, words
from surefoot.core.events import ABSENT, Receipt, RunRef
from surefoot.core.run import JOIN, Call, Run, Turn

APPROVAL = "rewound"
ANY_EFFECT = ""  # as a receipt's name: its run cannot be read
_WRITES = frozenset(
    f"surefoot.{name}"
    for name in (
        *("state.set", "state.add", "state.push", "state.update", "state.compensate", "state.delete"),
        *("stream.append", "stream.delete"),
        *("signal", "cancel", "retry", "recheck", "resolve", "rewind", "undo"),
    )
)
_SHOWN = 300
_MOST_SHOWN = 10


class Cut(NamedTuple):
    turns: int  # how many of the run's turns stay
    calls: list[Call]  # those that leave the history
    nested: list[RunRef]  # the runs that their bodies called


def cut(run: Run, target: Call) -> Cut:
    """What a rewind to before `target` drops.

    The history ends before the first turn of the target, of a call made after it, or of a timer that fired after it.
    An earlier call whose turn came later than that goes too: if A and B ran side by side and B finished first, a
    rewind to B also drops A, since a replay could not otherwise deliver the turns in their recorded order.
    """
    later = {call.number for call in run.calls.values() if _order(call) >= _order(target)}
    first = next(
        (index for index, turn in enumerate(run.turns) if turn.call in later or _fired_after(turn, target)),
        len(run.turns),
    )
    while (earlier := _first_to_go(run, first)) < first:
        first = earlier
    later.update(turn.call for turn in run.turns[first:])
    since = _since(run, first)
    calls = {n: call for n, call in run.calls.items() if n in later or call.revision > since or _is_left_over(call)}
    last_kept = max((turn.revision for turn in run.turns[:first]), default=0)
    nested = [
        ref
        for ref, (number, revision) in run.nested.items()
        if (number in calls or number not in run.calls if number else revision > last_kept)
    ]
    return Cut(first, list(calls.values()), nested)


def _since(run: Run, first: int) -> float:
    """A call that was recorded after this revision may rest on a turn from `first` on."""
    return min((turn.revision for turn in run.turns[first:]), default=math.inf)


def _first_to_go(run: Run, first: int) -> int:
    """The earliest turn that cannot stay without those from `first` on."""
    if run.turns[first:] and run.turns[first].is_cancel:  # the timer that cancelled it has to run out again
        while first and run.turns[first - 1].timer:
            first -= 1
    # A cancel can come before a result that was stored earlier, and must not outlast its own call.
    since, kept = _since(run, first), enumerate(run.turns[:first])
    return next((index for index, turn in kept if turn.is_cancel and run.calls[turn.call].revision > since), first)


def _fired_after(turn: Turn, call: Call) -> bool:
    """Whether it is a timer that fired after the call was made.

    The log's order decides, since the clock may have been set back. But a new step is first recorded once it has
    ended or is slow, so only the clock shows what fired while it ran.
    """
    is_recorded_late = call.site.kind == "step" and not call.made_after
    is_during = is_recorded_late and call.began < turn.time <= call.recorded
    return bool(turn.timer) and (turn.revision > call.revision or is_during)


def _order(call: Call) -> tuple[int, int]:
    """The order of making. A call that was made again keeps its old number, and so sorts by the one it followed."""
    return (call.made_after, call.revision) if call.made_after else (call.number, 0)


def _is_left_over(call: Call) -> bool:
    """A retry or an earlier rewind left it unawaited. Surefoot's own reads stay, since kept calls may rest on them."""
    return not (call.awaited or call.detaches) and (acts(call) or not call.site.name.startswith("surefoot."))


def acts(call: Call) -> bool:
    """Whether the call stays in the run, since it did or may do something that must not be done twice."""
    if call.intent is not None:
        return True
    return call.site.name != JOIN if call.child else is_write(call)


def children(calls: Iterable[Call]) -> list[RunRef]:
    """The runs that these calls started, and did not only wait for."""
    return [call.child for call in calls if call.child and acts(call)]


def is_write(call: Call) -> bool:
    return call.site.name in _WRITES and _has_result(call)


def receipt(run: Run, call: Call, via: int | RunRef, arguments: Raw) -> Receipt:
    """Of an applied effect or a write."""
    shown = codec.preview(arguments, _SHOWN) if call.intent else call.site.preview
    result = codec.preview(call.receipt or ABSENT, _SHOWN)
    return Receipt(call.site.name, run.ref, call.number, via, shown, result, is_write=call.intent is None)


# The fold


def on_rewound(run: Run, event: events.Rewound) -> list[Call]:
    """Returns the calls that it has changed or removed."""
    turns, dropped, nested = cut(run, run.calls[event.call])
    run.reopen()
    run.wakes_at, run.played = None, min(run.played, turns)
    run.rewinds, run.first_call = run.rewinds + 1, max(run.first_call, max(run.calls) + 1)
    awaits = {turn.call: turn.nth for turn in reversed(run.turns[turns:])}
    del run.turns[turns:]
    with_turns = {turn.call for turn in run.turns}
    run.awaiting.clear()
    run.stuck_on.clear()
    budget = tuple(each for each in run.usage.requests if each.event.name == budgets.APPROVAL)
    run.usage = structs.replace(run.usage, requests=budget, holding=())
    repeats.recount(run)
    done = (call for call in dropped if _has_result(call) or call.outcome_if_reopened)
    latest = {_alike(call): call.site.occurrence for call in sorted(done, key=_occurrence)}
    changed = [call for each in dropped if (call := run.edit(each.number))]
    run.dropped.update(children(changed), nested)
    for call in changed:
        call.awaited, call.is_allowed, call.is_rewound = False, False, True
        call.detaches = min(call.detaches, awaits.get(call.number, 0))
        if call.child is not None and call.site.name != JOIN:
            run.earlier_children.append(call.child)
        is_made_afresh = not acts(call) or call.child in event.undone
        if is_made_afresh and call.number not in with_turns:  # an earlier await of it may have been cancelled
            _remove(run, call)
        elif is_made_afresh or (not _has_result(call) and call.site.occurrence >= latest.get(_alike(call), 0)):
            # One that came before an equal call with a result keeps its failure, which leads to that call.
            call.outcome, call.child, call.round_start = call.outcome_if_reopened, None, len(call.attempts)
    for ref in nested:
        del run.nested[ref]
    for signal in [each for each in run.inbox.values() if each.event.to and each.event.to not in run.calls]:
        run.set_aside.append((run.inbox.pop(signal.revision), "its wait was rewound"))
    run.unclaimed |= by_claim(event.receipts)
    return changed


def _alike(call: Call) -> tuple[str, str]:
    return call.site.name, call.site.fingerprint


def _occurrence(call: Call) -> int:
    return call.site.occurrence


def _has_result(call: Call) -> bool:
    return call.outcome is not None and call.outcome.failure is None


def _remove(run: Run, call: Call) -> None:
    del run.calls[call.number]
    run.permits.pop(call.number, None)
    if call.site.kind == "wait" and call.site.name not in run.earlier_waits:
        run.earlier_waits.append(call.site.name)
    if call.answer is not None:  # it may have been a person's yes to something else
        run.set_aside.append((call.answer, "its wait was rewound"))


def by_claim(receipts: Iterable[Receipt]) -> dict[int | RunRef, tuple[Receipt, ...]]:
    found: dict[int | RunRef, list[Receipt]] = {}
    for each in receipts:
        found.setdefault(each.via, []).append(each)
    return {via: tuple(group) for via, group in found.items()}


def claim(run: Run, call: Call) -> None:
    """The workflow has made this call again. For a child without a result, the `Reached` event claims instead."""
    run.unclaimed.pop(call.number, None)
    if call.child is not None and _has_result(call):
        run.unclaimed.pop(call.child, None)


# Calls that come after


def has_dropped(run: Run, child: RunRef) -> bool:
    """Whether a rewind dropped the call of this run, and it has not been made again."""
    is_called = child in run.nested or any(call.child == child and not call.is_rewound for call in run.calls.values())
    return child in run.dropped and not is_called


def unclaimed(run: Run) -> Iterator[Receipt]:
    return (each for group in run.unclaimed.values() for each in group)


def has_unclaimed_effects(run: Run) -> bool:
    """Whether the runs that it starts have to look at its receipts."""
    return any(not each.is_write for each in unclaimed(run))


def rivals(run: Run, effect: str) -> list[Receipt]:
    """The unclaimed receipts that a new call to this effect may repeat."""
    return [each for each in unclaimed(run) if each.name in (effect, ANY_EFFECT) and not each.is_write]


def details(effect: str, arguments: bytes, asker: RunRef, found: list[Receipt]) -> dict[str, object]:
    """What the approval shows."""
    return {
        "effect": effect,
        "new": {"arguments": codec.decode(arguments), "run": asker.id},
        "applied": [{"arguments": e.arguments, "result": e.result, "run": e.run.id} for e in found[-_MOST_SHOWN:]],
    }


def in_words(each: Receipt, viewer: RunRef) -> str:
    if each.name == ANY_EFFECT:
        return f"whatever run {each.run.id!r} applied, which cannot be read"
    said = f"{each.name}({each.arguments})"
    return said if each.run == viewer else f"{said} in run {each.run.id!r}"


def finding(run: Run) -> str:
    """What to flag about a run that has ended with unclaimed receipts."""
    left = [in_words(each, run.ref) for each in unclaimed(run)]
    return f"applied before a rewind, and not used since: {words.listed(left, 3)}" if left else ""
