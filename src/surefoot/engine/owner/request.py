"""Someone's wish to have a run carried on: a caller's, a parent run's or a worker's."""

import asyncio
import contextvars
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from surefoot.core import commands, events, moves
from surefoot.core.arguments import Arguments
from surefoot.core.chain import Key
from surefoot.core.events import RunRef
from surefoot.core.run import Run
from surefoot.engine.engine import Engine
from surefoot.engine.flow import Promise
from surefoot.engine.owner import suspension
from surefoot.engine.owner.halts import Halt

if TYPE_CHECKING:
    from surefoot.engine.definition import Definition
    from surefoot.engine.owner.execution import Execution


class Binding:
    """A function with its arguments, checked and ready to store. This is what an id is bound to."""

    def __init__(self, definition: "Definition", args: tuple[Any, ...], kwargs: dict[str, Any], limit: int) -> None:
        self.definition = definition
        self.arguments = arguments = definition.arguments(args, kwargs, limit)
        self.fingerprint = arguments.fingerprint(events.RULES)
        self.preview, self.stored, self.unstored = arguments.preview, arguments.stored, arguments.unstored
        if definition.kind == "effect":
            definition.check_storable()

    def started(self, store_id: str, key: Key, parent: RunRef | None = None) -> events.Started:
        return events.Started(
            workflow=self.definition.name,
            fingerprint=self.fingerprint,
            arguments=Raw(self.stored),
            seed=moves.run_seed(store_id, key.tenant, key.name),
            once=self.definition.kind == "effect",
            portable=not self.unstored,
            parent=parent,
            rules=events.RULES,
        )

    def check(self, run: Run) -> None:
        commands.check_same_call(run, self.definition.name, self.arguments.fingerprint(run.start.rules), self.preview)


class Request:
    def __init__(
        self, engine: Engine, key: Key, definition: "Definition", binding: Binding | None, context: contextvars.Context
    ) -> None:
        self.engine = engine
        self.key = key
        self.definition = definition
        self.binding = binding
        self.context = context
        self.loop: asyncio.AbstractEventLoop | None = None  # for an `async def`
        self.is_resident = True  # stay in memory through waits, and wait for any other owner
        self.has_caller = False
        self.must_exist = False  # another run's history says that it was created
        self.callers: tuple[Key, ...] = ()  # the runs in this process that are waiting for this one
        self.sentinel: asyncio.Task[Any] | None = None
        self.execution: Execution | None = None
        self.abandoned: Promise[None] = Promise()
        self._cancels_before = 0

    def watch_task(self, task: asyncio.Task[Any] | None) -> None:
        self.sentinel, self._cancels_before = task, task.cancelling() if task else 0

    def inherit(self, parent: "Request") -> None:
        self.callers = (*parent.callers, parent.key)
        self.sentinel, self._cancels_before = parent.sentinel, parent._cancels_before

    def is_shutting_down(self) -> bool:
        """A loop that shuts down cancels every task at once. That must not be taken for the workflow's own doing."""
        return self.sentinel is not None and self.sentinel.cancelling() > self._cancels_before

    def arguments(self, run: Run) -> Arguments:
        return self.binding.arguments if self.binding else self.definition.revive_arguments(bytes(run.start.arguments))

    def drain(self) -> None:
        """Start nothing more, and let go once the calls in flight have finished."""
        self.abandoned.settle()
        if self.execution is not None:
            self.execution.halt(Halt.DRAINED)

    def abandon(self) -> None:
        """Nobody waits for the run any more. Effects in flight still finish and are recorded."""
        self.abandoned.settle()
        if self.execution is not None:
            self.execution.interrupt(None)

    def give_up(self) -> None:
        """Stop waiting even for effects, which become unknown."""
        self.abandon()
        if execution := self.execution:
            for attempt in execution.attempts():
                attempt.give_up("interrupt")
            for child in list(execution.children):
                child.give_up()

    def follow(self, why: Halt) -> None:
        """The parent has halted, and waits for this child to stop."""
        if why in (Halt.PARKED, Halt.BLOCKED):
            self.is_resident = False
            if self.execution is not None:
                suspension.consider(self.execution)
        elif why in (Halt.DRAINED, Halt.CANCELLED):
            self.drain()
        else:
            self.abandon()
