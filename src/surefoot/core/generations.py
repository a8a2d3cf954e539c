"""`continue_as_new`: what one generation of a run hands to the next.

The log goes on in the same chain with `run.continued`, which holds all that the next generation needs. So a reader
starts there, and what comes before can be pruned. Whoever has read the earlier events also builds the run from that
event alone, so the two views cannot differ: a field of `Run` that `begin` does not set starts afresh.

Call numbers go on counting, which keeps the ids of waits unique. Keys come from a new seed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import structs

from surefoot.core import checkpoint, codec, events, rewind
from surefoot.core.chain import Inconsistent, Key, Link, checksum
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.events import Continued, Event, KeptReceipt, KeptSignal, RunRef, Started
from surefoot.core.permits import WHOLE_RUN
from surefoot.core.run import Attempt, Call, Outcome, Permit, Run, Signal, is_approval

SIGNAL_IDS = "signal ids"  # the checkpoint that keeps those of pruned generations
_MOST_NAMES = 200


def request(start: Started, unseen: Iterable[Signal]) -> Continued:
    """What the owner knows. `unseen` signals were taken by waits whose results the workflow never got."""
    return Continued(start=start, signals=[KeptSignal(*signal) for signal in unseen])


def complete(run: Run, requested: Continued, children: Sequence[RunRef]) -> Continued:
    """Call it with the run locked, since a signal or a watcher may come until the last moment."""
    generation = run.generation + 1
    signals = sorted(
        [*requested.signals, *(KeptSignal(*each) for each in run.inbox.values())], key=lambda s: s.revision
    )
    waits = [call.site.name for call in run.calls.values() if call.site.kind == "wait"]
    names = list(dict.fromkeys(reversed([*run.earlier_waits, *waits])))[:_MOST_NAMES][::-1]
    return Continued(
        start=structs.replace(requested.start, seed=checksum(f"{run.start.seed}\0{generation}".encode()).hex()),
        generation=generation,
        base=run.revision,
        first_call=max([run.first_call, *(number + 1 for number in run.calls)]),
        fence=run.fence,
        created=run.created,
        times_out=run.times_out,
        first_arguments=first_arguments(run),
        signals=[_unaddressed(each) for each in signals if not _answers_an_approval(run, each)],
        receipts=list(_unclaimed(run)),
        watchers=list(run.watchers.values()),
        children=list(children),
        waits=names,
        approvals=[name for name in names if name in run.approvals],
        findings=run.findings,
        uses=run.uses,
        seats=run.permits[WHOLE_RUN].seats if WHOLE_RUN in run.permits else (),
        usage=run.usage,
        unclaimed=list(rewind.unclaimed(run)),
    )


def begin(ref: RunRef, event: Continued, time: float) -> Run:
    return Run(
        ref,
        event.start,
        created=event.created,
        changed=time,
        latest=time,
        revision=event.base + 1,
        generation=event.generation,
        base=event.base,
        first_call=event.first_call,
        first_arguments=event.first_arguments,
        fence=event.fence,
        times_out=event.times_out,
        inbox={each.revision: Signal(each.revision, each.time, each.event) for each in event.signals},
        calls={each.call: _call_of(each, event) for each in event.receipts},
        watchers={watcher.by: watcher for watcher in event.watchers},
        earlier_children=list(event.children),
        earlier_waits=list(event.waits),
        approvals=set(event.approvals),
        findings=list(event.findings),
        uses=event.uses,
        permits={WHOLE_RUN: Permit(event.uses, 0, event.seats, None, False)} if event.uses else {},
        usage=event.usage,
        unclaimed=rewind.by_claim(event.unclaimed),
    )


def apply(run: Run, event: Continued, time: float) -> None:
    if event.base + 1 != run.revision:
        raise Inconsistent(f"generation {event.generation} says that it follows revision {event.base}")
    fresh = begin(run.ref, event, time)
    for name in Run.__struct_fields__:
        setattr(run, name, getattr(fresh, name))


def first_arguments(run: Run) -> str:
    """A preview of those that the run's id is bound to."""
    return run.first_arguments or codec.preview(run.start.arguments)


def children_of(run: Run) -> list[RunRef]:
    """The runs that this generation called, also before a rewind, and those that were unfinished when it began."""
    return list(dict.fromkeys([*run.earlier_children, *(call.child for call in run.calls.values() if call.child)]))


def is_earlier_wait(run: Run, name: str, number: int) -> bool:
    return number < run.first_call and name in run.earlier_waits


def _answers_an_approval(run: Run, signal: KeptSignal) -> bool:
    return signal.event.to is not None and is_approval(run.calls[signal.event.to])


def _unaddressed(signal: KeptSignal) -> KeptSignal:
    return structs.replace(signal, event=structs.replace(signal.event, to=None))


# Receipts


def _unclaimed(run: Run) -> Iterator[KeptReceipt]:
    """Effects that were or may have been applied, and whose outcome no await has. The same call will get it."""
    occurrences: Counter[tuple[str, str]] = Counter()
    for call in run.calls.values():
        if call.intent is None or call.awaited or (outcome := call.outcome) is None:
            continue
        if outcome.failure is None or any(each.state in ("unknown", "returned") for each in call.attempts):
            occurrences[alike := (call.site.name, call.site.fingerprint)] += 1
            site, intent = structs.replace(call.site, occurrence=occurrences[alike]), call.intent
            yield KeptReceipt(call.number, site, intent, call.began, call.ended, outcome.value, outcome.failure)


def _call_of(kept: KeptReceipt, event: Continued) -> Call:
    attempt = Attempt(1, event.fence, kept.began, ended=kept.ended, stopped=True, value=kept.value)
    attempt.state = "unknown" if kept.failure else "returned"
    call = Call(kept.call, kept.site, event.base + 1, kept.began, (attempt,), Outcome(kept.value, kept.failure))
    return structs.replace(call, ended=kept.ended, awaited=False, intent=kept.intent)


def late_receipts(earlier: Run, run: Run, refused: Iterable[Event]) -> Iterator[events.Flagged]:
    """An owner that lost the run in an earlier generation may still hear from an effect. That must not be lost."""
    for event in refused if earlier.generation < run.generation else ():
        if type(event) is events.Returned and (call := earlier.calls.get(event.call)) and call.intent:
            yield events.Flagged(
                reason=f"possible duplicate: {call.site.name} (call {call.number}, attempt {event.attempt}) returned "
                f"{codec.preview(event.value, 80)} after its generation had ended"
            )


# The ids of signals. The store's index of events has them until they are pruned.


def pruned_ids(key: Key, floor: Link, earlier: Checkpoint | None, ids: Iterable[str]) -> Checkpoint:
    digests = [*(msgspec.json.decode(earlier.value) if earlier else ()), *map(_digest, ids)]
    return checkpoint.make(key, SIGNAL_IDS, 1, floor, msgspec.json.encode(digests))


def holds_id(pruned: Checkpoint, id: str) -> bool:
    return _digest(id).encode() in pruned.value


def _digest(id: str) -> str:
    return checksum(id.encode()).hex()
