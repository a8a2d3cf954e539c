"""Where the calling code is: in a workflow, in the body of a step or an effect, or outside any run."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from msgspec import Struct

from surefoot.core import moves
from surefoot.core.events import Site
from surefoot.core.messages import AttemptRef, StopRun
from surefoot.core.ownership import failing
from surefoot.core.phases import Stop
from surefoot.core.run import Run
from surefoot.engine.system import System

if TYPE_CHECKING:
    from surefoot.core.machine import RunMachine
    from surefoot.engine.request import Request

T = TypeVar("T")


class Post(Protocol):
    def __call__(self, input: object, may_block: bool = False, /) -> None:
        """Send an input to a run's machine. If this thread `may_block`, it does any commit that follows itself."""


class RunContext:
    """What code inside a run may know of it, and its way to the run's machine."""

    is_remote = False  # an isolated body has a stand-in

    def __init__(
        self,
        request: "Request",
        machine: "RunMachine",
        post: Post,
        emit: Callable[[AttemptRef, bytes], None],
        store_id: str,
        max_value_bytes: int,
    ) -> None:
        self.request = request
        self.key = request.key
        self.start = machine.run.start
        self.rules = self.start.rules
        self.post = post
        self.emit = emit
        self.store_id = store_id
        self.max_value_bytes = max_value_bytes
        self.is_over = False
        self._machine = machine

    @property
    def run(self) -> Run:
        """As last synced."""
        return self._machine.run

    @property
    def fence(self) -> int:
        return self._machine.fence

    @property
    def stop(self) -> Stop | None:
        return self._machine.stop_reason

    @property
    def has_calls_to_replay(self) -> bool:
        return self._machine.has_calls_to_replay

    def resume(self, request: "Request") -> None:
        self.request = request

    def end(self) -> None:
        self.is_over = True

    def interruption(self, error: BaseException) -> StopRun | None:
        """The stop, if an exception from the program's code means "stop" rather than "this failed"."""
        if isinstance(error, asyncio.CancelledError):
            return StopRun(Stop.INTERRUPTED, error) if self.request.is_shutting_down() else None
        if isinstance(error, Exception):
            return None
        is_ctrl_c = isinstance(error, KeyboardInterrupt) and self.request.has_caller
        return StopRun(Stop.INTERRUPTED if is_ctrl_c else Stop.CRASHED, error)


class Recorder(Protocol):
    """A running workflow, as its own code sees it."""

    run: RunContext
    system: System
    thread: int
    memo: dict[object, Any]
    host: Any  # its place on an event loop, if it has one

    def make(self, invocation: Any) -> Any: ...
    def blocking(self, invocation: Any) -> Any: ...
    async def awaited(self, invocation: Any) -> Any: ...
    def note(self, name: str, label: str, fresh: object, unnoted: object = None) -> Any: ...


class Scope(Struct, eq=False):
    tenant: str
    run: RunContext | None = None
    workflow: Recorder | None = None  # in workflow code only
    site: Site | None = None
    attempt: AttemptRef | None = None  # in a body only, and not in a lookup
    _key: str = ""
    number: int = 1  # of the attempt
    is_over: bool = False  # the run no longer waits for this body
    is_abandoned: bool = False
    is_void: bool = False  # it met an unknown effect or a store's fault: whatever a step returns must not be kept
    inner_errors: tuple[BaseException, ...] = ()  # from runs that it called: they speak only for those
    _current: Any = None

    @property
    def key(self) -> str:
        if not self._key:
            site = self.site or (Site("child", "", "", 0) if self.run else Site("step", "", os.urandom(16).hex(), 1))
            self._key = moves.call_key(self.run.start.seed if self.run else "", site)
        return self._key

    def current(self, make: Callable[["Scope"], T]) -> T:
        """One object for an attempt, so that it can key a weak mapping."""
        self._current = self._current or make(self)
        return cast(T, self._current)

    def end(self) -> None:
        self.is_over = True

    def abandon(self) -> None:
        self.is_over = self.is_abandoned = True

    def void(self) -> None:
        self.is_void = True

    def passed_on(self, error: BaseException) -> None:
        self.inner_errors += (error,)


SCOPE: ContextVar[Scope | None] = ContextVar("surefoot.scope", default=None)
# The enclosing steps that hold a permit although no run records them.
LONE_HOLDERS: ContextVar[tuple[str, ...]] = ContextVar("surefoot.holders", default=())


def workflow_calls() -> Recorder | None:
    """The calling workflow. A thread that it started has none, even if it carries the context."""
    scope = SCOPE.get()
    if scope is not None and (workflow := scope.workflow) is not None and workflow.thread == threading.get_ident():
        return workflow
    return None


def note_store_fault(error: BaseException) -> None:
    """The program's code is about to get a store's fault. Whatever it makes of that must not become an outcome."""
    scope = SCOPE.get()
    if scope is not None and scope.run is not None and not scope.is_over:
        scope.void()
        scope.run.post(failing(error))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: SCOPE.set(None))
