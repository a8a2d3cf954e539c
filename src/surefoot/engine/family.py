"""What a run and its descendants have done to the world, read from their histories, in the order in which they did."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import Raw

from surefoot.core import events, rewind, undo
from surefoot.core.errors import NotFound
from surefoot.core.events import Event, RunRef
from surefoot.core.run import JOIN, Call, Run
from surefoot.engine.history import History, run_key
from surefoot.store.contract import Reader


class Link(NamedTuple):
    child: RunRef
    is_nested: bool  # a body or a thread called it, and may have died before it was created
    inside: Call | None = None  # the effect whose body that was


class Act(NamedTuple):
    """An effect that has an intent, or a write."""

    run: Run
    call: Call
    arguments: Raw


class Member(NamedTuple):
    ref: RunRef
    run: Run | None
    gap: str = ""  # why some or all of what it did cannot be read


def walk(
    reader: Reader, roots: Iterable[Link], enters: Callable[[Link], bool] = lambda link: True
) -> Iterator[Member | Act]:
    """Each run once, and then what it did. A child stands where it was first called. Undos are no part of it."""
    stack: list[Link | Act] = [*reversed([*roots])]
    seen: set[RunRef] = set()
    while stack:
        entry = stack.pop()
        if isinstance(entry, Act):
            yield entry
        elif entry.child not in seen and not undo.is_ours(entry.child) and enters(entry):
            seen.add(entry.child)
            log = _Log()
            history = History(run_key(entry.child), log.on_event, since=0)
            try:
                run = history.load(reader).run
            except NotFound as missing:
                if missing.pruned or not entry.is_nested:
                    yield Member(entry.child, None, "it was pruned" if missing.pruned else "it is not in this store")
                continue
            is_cut = history.head is not None and history.head.floor is not None
            yield Member(entry.child, run, "its earlier generations were pruned" * is_cut)
            stack += reversed(log.entries.values())


class _Log:
    """Listens to a fold, since a run keeps only the calls of its latest generation."""

    def __init__(self) -> None:
        self.entries: dict[int | RunRef, Link | Act] = {}

    def on_event(self, run: Run, event: Event, time: float) -> None:
        if isinstance(event, events.Intent):
            call = run.calls[event.call]
            self.entries.pop(call.number, None)  # it stands where it was last sent
            self.entries[call.number] = Act(run, call, run.arguments_of(call))
        elif isinstance(event, events.Returned) and rewind.is_write(run.calls[event.call]):
            self.entries[event.call] = Act(run, run.calls[event.call], events.ABSENT)
        elif isinstance(event, events.Called) and run.calls[event.call].site.name != JOIN:
            self.entries.setdefault(event.child, Link(event.child, False))
        elif isinstance(event, events.Reached):
            caller = run.calls.get(event.call)
            self.entries.setdefault(event.child, Link(event.child, True, caller if caller and caller.intent else None))
