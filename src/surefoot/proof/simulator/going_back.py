"""In some seeds runs are rewound and undone. This is what must then hold.

The model does not work out where a rewind cuts a history. A plan's top-level instructions come one after another, so
the calls of those before the target's are kept, and the calls of those after it are dropped. The calls that share the
target's instruction run side by side with it, and may be either. So may those that overtook a thread which ran on after
its await was cancelled.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefoot.core import events
from surefoot.core.events import Event

APPROVAL = "rewound"
REVERSAL = "undo of "  # before an operation's name, it names the operation that reverses it
_LINKED = "surefoot.undo/"
_NAME = re.compile(r"r\d+\.[\w.~+]+")


def is_on(seed: int) -> bool:
    return seed % 7 >= 3


def is_inquiry(run: str) -> bool:
    """It copies the intent of an effect that was resolved as failed, so that a lookup or a person settles it."""
    return run.startswith(_LINKED) and run.endswith("/check")


def operation_of(arguments: Mapping[str, Any]) -> str:
    return str(REVERSAL * ("receipt" in arguments) + arguments["name"])


class Place(NamedTuple):
    run: str
    stage: int  # which top-level instruction of the plan


@dataclass
class Effect:
    """An operation, as the commits show it."""

    function: str
    run: str
    order: int = 0  # of its latest intent
    has_receipt: bool = False
    is_due_reversal: bool = False  # it had its receipt when its run was undone

    @property
    def has_undo(self) -> bool:
        return not self.function.endswith("transacted")


class Past:
    """Where each call was made, and what became of it. Rewinds and undos are judged against this."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self.effects: dict[str, Effect] = {}
        self.starts: dict[str, events.Started] = {}
        self.undone: set[str] = set()
        self._calls: defaultdict[str, dict[int, str]] = defaultdict(dict)  # the names, by run and number
        self._functions: dict[tuple[str, int], str] = {}
        self._intents = 0
        self._overtakers: dict[tuple[str, int], int] = {}  # for a thread's call: the last that was made before it

    def follow(self, run: str, event: Event) -> None:
        if isinstance(event, events.Started):
            self.starts[run] = event
        elif isinstance(event, events.Undone):
            self.undone.add(run)
            for effect in self.effects.values():
                effect.is_due_reversal |= effect.run == run and effect.has_receipt
        elif isinstance(event, events.CallEvent) and not is_inquiry(run):
            self._follow_call(run, event)

    def _follow_call(self, run: str, event: events.CallEvent) -> None:
        names = self._calls[run]
        if event.site:
            self._functions[run, event.call] = event.site.name
            if event.site.name != "ping" and (found := _NAME.search(event.site.preview)):
                names[event.call] = found[0]
        if event.site and event.site.threaded:
            self._overtakers.setdefault((run, event.call), event.call)
        elif isinstance(event, events.Attached) and (run, event.call) in self._overtakers:
            self._overtakers[run, event.call] = max(names)
        if isinstance(event, events.Waiting) and len(event.details):
            names[event.call] = json.loads(bytes(event.details))
        elif isinstance(event, events.Intent):
            if arguments := bytes(self.starts[run].arguments if self.starts[run].once else event.arguments):
                names[event.call] = operation_of(json.loads(arguments))
            self._intents += 1
            effect = self.effects.setdefault(names[event.call], Effect(self._functions[run, event.call], run))
            effect.order = self._intents
        elif (sent := self.effects.get(names.get(event.call, ""))) and sent.run == run:
            is_settled = isinstance(event, events.Settled) and event.outcome == "applied"
            sent.has_receipt |= is_settled or isinstance(event, events.Returned)

    def name_of(self, run: str, call: int) -> str:
        """Empty for a call that has none, such as a sleep."""
        return self._calls[run].get(call, "")

    def is_join(self, run: str, call: int) -> bool:
        return self._functions.get((run, call)) == "surefoot.result"

    def overtakers(self, run: str, call: int) -> set[str]:
        """The calls that were made before this one, if a thread made it."""
        last = self._overtakers.get((run, call), 0)
        return {name for number, name in self._calls[run].items() if number <= last and number != call}

    def lineage(self, name: str) -> Iterator[tuple[str, Place]]:
        """The call, then the call of its run, and so on up. A child's id is the name of its call."""
        while place := self.places.get(name):
            yield name, place
            name = place.run

    def is_within(self, name: str, run: str) -> bool:
        return self.effects[name].run == run or any(place.run == run for _, place in self.lineage(name))


class Rewinds:
    def __init__(self, past: Past) -> None:
        self.allowed: set[str] = set()  # the operations to which a person said yes
        self.rewound: set[str] = set()
        self._past = past
        self._made: set[str] = set()  # calls that no rewind has dropped since
        self._barred: set[str] = set()  # calls of runs that had been undone before
        self._unclaimed: defaultdict[str, set[str]] = defaultdict(set)  # by the run that was rewound
        self._kept: defaultdict[str, set[str]] = defaultdict(set)  # calls that may have stayed, and may go on
        self._sent: set[str] = set()
        self._asked: dict[tuple[str, str], object] = {}  # the details, by run and id
        self._spent_ids: set[tuple[str, str]] = set()

    def on_rewind(self, run: str, call: int) -> tuple[set[str], set[str]]:
        """Returns the run's calls that it has dropped, and those that it may have."""
        past, target = self._past, self._past.name_of(run, call)
        stages = {name: place.stage for name, place in past.places.items() if place.run == run}
        dropped = {name for name in stages if target in stages and (stages[name] > stages[target] or name == target)}
        dropped -= past.overtakers(run, call) - {target}
        if past.is_join(run, call):  # it has its child's name, but the call that started the child came before
            dropped.discard(target)
        unsure = {name for name in stages if target not in stages or stages[name] >= stages[target]} - dropped
        self.rewound.add(run)
        self._made -= dropped
        self._kept[run] = set(stages) - dropped
        own = {name for name in dropped if name in past.effects and past.effects[name].run == run}
        self._sent -= own
        self.allowed -= own
        self._spent_ids |= {key for key, name in self._asked.items() if isinstance(name, str) and name in dropped}
        for name, effect in past.effects.items():
            is_dropped = any(each in dropped for each, _ in past.lineage(name))
            if is_dropped and effect.has_receipt and REVERSAL + name not in past.effects:
                self._unclaimed[run].add(name)
        return dropped, unsure

    def on_call(self, name: str) -> None:
        """It claims its own receipt, or those of the child that it calls."""
        if name not in self._made and name in self._past.undone:
            self._barred.add(name)
        self._made.add(name)
        for run, receipts in self._unclaimed.items():
            if self._past.places[name].run == run:
                receipts -= {each for each in receipts if any(name == above for above, _ in self._past.lineage(each))}

    def is_barred(self, name: str) -> bool:
        return name in self._barred

    def rivals_passed(self, name: str) -> list[str]:
        """For an operation's intent: the unclaimed receipts that should have held it back."""
        effects, is_new = self._past.effects, name not in self._sent and name not in self.allowed
        self._sent.add(name)
        return [
            each
            for call, place in (self._past.lineage(name) if is_new else ())
            if call not in self._kept[place.run]
            for each in sorted(self._unclaimed[place.run])
            if effects[each].function == effects[name].function and REVERSAL + each not in effects
        ]

    def is_id_reused(self, run: str, id: str, details: object) -> bool:
        return self._asked.setdefault((run, id), details) != details or (run, id) in self._spent_ids


class Undos:
    def __init__(self, past: Past) -> None:
        self._past = past
        self._reversals: dict[str, str] = {}  # their runs, by the operation that they reverse
        self._over: set[str] = set()
        self._reports: dict[str, Any] = {}  # by the run that was undone

    def faults_in(self, run: str, event: Event) -> Iterator[str]:
        past = self._past
        if isinstance(event, events.Started) and event.once and event.undoes:
            yield from self._faults_of_reversal(run, json.loads(bytes(event.arguments))["name"])
        elif isinstance(event, events.Intent) and run in past.undone:
            yield f"{run} sent an effect after it was undone"
        elif isinstance(event, events.Retried | events.Rewound) and run in past.undone:
            yield f"{run} went on after it was undone"
        elif isinstance(event, events.Finished) and past.starts[run].undoes and not event.failure:
            self._reports[past.starts[run].undoes] = json.loads(bytes(event.value))
        is_settled = isinstance(event, events.Settled) and event.outcome != "not_applied"
        if is_settled or isinstance(event, events.Returned | events.Failed | events.CancelRequested):
            self._over.add(run)

    def _faults_of_reversal(self, run: str, name: str) -> Iterator[str]:
        effects = self._past.effects
        if self._reversals.setdefault(name, run) != run:
            yield f"{name} has a second reversal"
        if effects[name].run not in self._past.undone:
            yield f"{name} is reversed, though its run is not undone"
        for other, effect in effects.items():
            is_later = effect.run == effects[name].run and effect.order > effects[name].order
            if is_later and effect.has_undo and effect.is_due_reversal and self._reversals.get(other) not in self._over:
                yield f"{name} is reversed before {other}, which came later"

    def faults_at_rest(self, statuses: Mapping[str, str], applied: set[str], misjudged: set[str]) -> Iterator[str]:
        """`misjudged` holds the operations that a lookup or a person took for not applied, while on their way."""
        past = self._past
        for run, start in past.starts.items():
            if start.undo and statuses[run] in ("failed", "cancelled") and run not in past.undone:
                yield f"{run} is {statuses[run]}, and was not undone"
            if start.undoes and not start.once and statuses[run] == "failed":
                yield f"{run} has failed"
        for run, report in self._reports.items():
            undone, left = (
                {json.loads(each["arguments"])["name"] for each in report[part]} for part in ("undone", "left")
            )
            for name in sorted(undone):
                if REVERSAL + name not in applied:
                    yield f"the undo of {run} says that {name} was reversed, and it was not"
            for name, effect in past.effects.items():
                is_known = name in applied and (name not in misjudged or effect.is_due_reversal)
                if is_known and past.is_within(name, run) and name not in undone:
                    if name not in left:
                        yield f"the undo of {run} says nothing of {name}, which is still applied"
                    elif effect.has_undo and effect.is_due_reversal and name not in self._reversals:
                        yield f"the undo of {run} did not try to reverse {name}"
