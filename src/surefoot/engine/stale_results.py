"""Keeps a run from going on with a result that an undo has reversed.

A run has the results of the runs that it called, and through them those of the runs that they called. If `order` called
`checkout`, which called `pay`, then both hold the result of `pay`. So `pay` cannot be undone while either is
unfinished, and once it has been, neither can be retried or rewound into a history that still has that result.
"""

import contextlib
from collections.abc import Callable, Iterator

from surefoot.core import fold, undo
from surefoot.core.errors import Blocked, Conflict, NewerRelease, NotFound
from surefoot.core.events import Event, RunRef
from surefoot.core.run import Run
from surefoot.core.status import ENDED, Status, status_of
from surefoot.engine.history import History, run_key
from surefoot.store.contract import Reader

Load = Callable[[RunRef], Run]


def loader(reader: Reader) -> Load:
    return lambda ref: History(run_key(ref)).load(reader).run


def _if_readable(load: Load, ref: RunRef) -> Run | None:
    with contextlib.suppress(Blocked, NewerRelease, NotFound):
        return load(ref)
    return None


def name(ref: RunRef, viewer: Run) -> str:
    """Tenants must not learn of each other's ids."""
    return f"run {ref.id!r}" if ref.tenant == viewer.ref.tenant else "a run in another tenant"


def _rewind_to(call: int) -> str:
    return f"rewind it to call {call} or earlier" if call else "rewind it to before its thread took that"


# Before an undo


def holders(load: Load, run: Run) -> Iterator[tuple[Run, RunRef, int]]:
    """The runs that hold its result and have not succeeded, each with the run that it called, and that call."""
    succeeded = [run] if status_of(run) is Status.SUCCEEDED else []
    seen = {run.ref}
    for below in succeeded:
        for ref in filter(None, (undo.creator(below), *below.users)):
            above = None if ref in seen else _if_readable(load, ref)
            if above is None or above.undo or (call := undo.results_held(above).get(below.ref)) is None:
                continue
            if status_of(above) is Status.SUCCEEDED:
                seen.add(ref)
                succeeded.append(above)
            elif above.cancelled_at is None:
                yield above, below.ref, call


def check_undo(load: Load, run: Run, asker: RunRef | None = None) -> None:
    """A run may undo what it holds, by its own code or by that of a run that it started."""
    if run.undo is not None:
        return
    for holder, called, call in holders(load, run):
        is_withdrawn = called == run.ref and call in holder.calls and holder.calls[call].is_rewound  # by the undo
        if status_of(holder) in ENDED or is_withdrawn or any(each.ref == holder.ref for each in lineage(load, asker)):
            continue
        other_way = _rewind_to(call) if called == run.ref else f"{_rewind_to(call)} and undo {name(called, run)}"
        raise Conflict(
            f"Run {run.ref.id!r} cannot be undone while {name(holder.ref, run)} has its result and is "
            f"{status_of(holder)}: that would go on as if nothing was reversed. Let it end, cancel it, or {other_way}."
        )


def lineage(load: Load, ref: RunRef | None) -> Iterator[Run]:
    """A run, its creator and so on up, as far as they can be read."""
    while ref is not None and (run := _if_readable(load, ref)):
        yield run
        ref = undo.creator(run)


# Before a retry or a rewind


def check_going_on(reader: Reader, run: Run, event: Event) -> None:
    """Raises if the run would still hold an undone run's result after this event."""
    after = run.fork()
    fold.apply(after, event, run.latest)
    held = undo.results_held(after)
    if found := _first_undone(reader, {ref: ref for ref in held}):
        undone, called = found
        through, remedy = "", _rewind_to(held[called])
        if called != undone:
            through, remedy = f" (through {name(called, run)})", f"undo {name(called, run)} and {remedy}"
        raise Conflict(
            f"Run {run.ref.id!r} has the result of {name(undone, run)}{through}, which was undone, so it cannot go on "
            f"from there. Undo it too, or {remedy}. An undone run's id cannot be used again."
        )


def _first_undone(reader: Reader, level: dict[RunRef, RunRef]) -> tuple[RunRef, RunRef] | None:
    """Goes down a level at a time. `level` maps each run to the one at the top that leads to it."""
    seen: set[RunRef] = set()
    while level:
        seen.update(level)
        heads = reader.heads([run_key(each) for ref in level for each in (ref, undo.run_ref(ref))])
        below: dict[RunRef, RunRef] = {}
        for ref, top in level.items():
            head = heads.get(run_key(ref))
            if head is None or not (head.deleted or (head.summary and head.summary.status == Status.SUCCEEDED)):
                continue
            if run_key(undo.run_ref(ref)) in heads:
                return ref, top
            if run := _if_readable(loader(reader), ref):
                below |= {each: top for each in undo.results_held(run) if each not in seen}
        level = below
    return None
