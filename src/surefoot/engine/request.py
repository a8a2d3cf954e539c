"""A request to take a run as far as it can go, from a caller, a parent run or a worker."""

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from msgspec import Raw

from surefoot.core import commands, events, moves, undo
from surefoot.core.arguments import Arguments
from surefoot.core.chain import Key
from surefoot.core.events import RunRef
from surefoot.core.labels import Labels
from surefoot.core.messages import StopRun, Unattended
from surefoot.core.phases import STOPS, Stop
from surefoot.core.run import Run
from surefoot.engine.definition import Definition
from surefoot.engine.promise import Promise


class Above(NamedTuple):
    """The runs that a new one is started under. They count only in their own store."""

    store_id: str = ""
    budgets: tuple[RunRef, ...] = ()
    rewound: tuple[RunRef, ...] = ()
    caller: RunRef | None = None


class Binding(NamedTuple):
    """A function with its arguments. This is what an id is bound to."""

    definition: Definition
    arguments: Arguments
    trace: dict[str, str] | None = None  # stored if the run is new, and no part of its identity
    labels: Labels = ()  # likewise
    priority: int = 0
    holders: Sequence[str] = ()
    uses: tuple[events.Use, ...] = ()  # a workflow's limits
    above: Above = Above()
    undoes: str = ""  # the key of the effect that it reverses, which is then all of its identity

    def fingerprint(self, rules: int) -> str:
        return self.undoes or self.arguments.fingerprint(rules)

    def started(self, store_id: str, key: Key, parent: RunRef | None = None) -> events.Started:
        if not self.undoes:
            undo.refuse_if_ours(RunRef(key.tenant, key.name))
        above = self.above if self.above.store_id == store_id else Above()
        return events.Started(
            workflow=self.definition.name,
            fingerprint=self.fingerprint(events.RULES),
            arguments=Raw(self.arguments.stored),
            seed=self.undoes or moves.run_seed(store_id, key.tenant, key.name),
            budget=self.definition.budget,
            budgets=above.budgets,
            max_repeats=self.definition.max_repeats,
            once=self.definition.kind == "effect",
            portable=not self.arguments.unstored,
            parent=parent,
            rules=events.RULES,
            labels=dict(self.labels),
            priority=self.priority,
            timeout=self.definition.run_timeout,
            holders=list(self.holders),
            caller=above.caller,
            rewound=above.rewound,
            undo=self.definition.is_undone_on_failure,
            undoes=self.undoes,
            trace=self.trace,
        )

    def check(self, run: Run) -> None:
        commands.check_same_call(run, self.definition.name, self.fingerprint(run.start.rules), self.arguments.preview)


class Pool(Protocol):
    """A worker, as the runs that it serves see it."""

    def knows(self, definition: Definition) -> bool: ...
    def admit_suspect(self, key: Key) -> bool: ...
    def dismiss_suspect(self, key: Key) -> None: ...
    def rest(self, key: Key, is_resting: bool) -> None: ...
    def wake(self, key: Key) -> None: ...


class Sentinel:
    """A loop that shuts down cancels every task at once. This task shows it, so that no workflow is blamed for it."""

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task = task
        self._cancels = task.cancelling()

    def is_cancelled(self) -> bool:
        return self._task.cancelling() > self._cancels


class Request:
    def __init__(
        self,
        key: Key,
        definition: Definition,
        binding: Binding | None,
        context: contextvars.Context,
        loop: asyncio.AbstractEventLoop | None,
        *,
        is_resident: bool = True,
        has_caller: bool = False,
        is_woken: bool = False,
        is_replayed: bool = False,
        must_exist: bool = False,
        callers: tuple[Key, ...] = (),
        sentinel: Sentinel | None = None,
        pool: Pool | None = None,
    ) -> None:
        self.key = key
        self.definition = definition
        self.binding = binding
        self.context = context
        self.loop = loop if definition.is_async else None
        self.is_resident = is_resident  # stay in memory through waits, and wait for any other owner
        self.has_caller = has_caller
        self.is_woken = is_woken  # its cached workflow has moved
        self.is_replayed = is_replayed  # its caller has already acted on the outcome, so a refusal must stand
        self.must_exist = must_exist  # another run's history says that it was created
        self.callers = callers  # the runs in this process that are waiting for this one
        self.sentinel = sentinel
        self.pool = pool
        self.abandoned: Promise[None] = Promise()
        self._post: Callable[[object], None] | None = None
        self._sent: list[object] = []
        self._lender: object = None

    def is_shutting_down(self) -> bool:
        return self.sentinel is not None and self.sentinel.is_cancelled()

    def arguments(self, run: Run) -> Arguments:
        return self.binding.arguments if self.binding else self.definition.revive_arguments(bytes(run.start.arguments))

    def lend_slot(self, child: object) -> bool:
        """One `def` child at a time runs in its parent's worker slot. The others need slots of their own."""
        self._lender = self._lender or child
        return self._lender is child

    def return_slot(self, child: object) -> None:
        if self._lender is child:
            self._lender = None

    # Stopping it, from any thread

    def attach(self, post: Callable[[object], None] | None) -> None:
        """A runner has the run now, or no longer."""
        self._post = post
        for input in list(self._sent) if post else ():
            post(input)  # type: ignore[misc]

    def _send(self, input: object) -> None:
        self._sent.append(input)
        if post := self._post:
            post(input)

    def drain(self) -> None:
        """Start nothing more, and let go once the calls in flight have finished."""
        self._send(StopRun(Stop.DRAINED))
        self.abandoned.settle()

    def interrupt(self, *, gives_up: bool = False) -> None:
        """Abandon steps. Effects in flight still finish and are recorded, unless it `gives_up` on those too."""
        self._send(StopRun(Stop.INTERRUPTED, gives_up=gives_up))
        self.abandoned.settle()

    def follow(self, reason: Stop, gives_up: bool) -> None:
        """The parent is stopping, and waits for this child."""
        if STOPS[reason].children == "run until they wait":
            self.is_resident = False
            self._send(Unattended())
        elif STOPS[reason].children == "drain":
            self.drain()
        else:
            self.interrupt(gives_up=gives_up)
