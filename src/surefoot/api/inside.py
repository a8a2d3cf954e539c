"""What workflow code and the bodies of steps and effects can call. Outside workflow code nothing is recorded."""

import numbers
import types
import uuid as uuids
from datetime import UTC, datetime
from typing import Any, TypeVar, overload

from surefoot.core import moves
from surefoot.core.errors import Invalid, NoRun
from surefoot.core.events import Site
from surefoot.core.limits import Duration, check_id, optional_seconds, seconds, storable_text
from surefoot.core.replay import PATCHED
from surefoot.engine import system
from surefoot.engine.context import SCOPE, Scope, workflow_calls
from surefoot.engine.flow import awaitable, block, blocking, drive, first
from surefoot.engine.owner.waits import Wait

T = TypeVar("T")


class Current:
    """The run, and the attempt of a step or an effect, that the calling code is in."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.tenant = scope.tenant
        self.attempt = scope.number
        self.in_effect = scope.attempt is not None and scope.attempt.is_effect  # false in its lookup
        self.in_workflow = workflow_calls() is not None  # in a workflow's own code, where calls are recorded
        self.run_id = scope.execution.key.name if scope.execution else ""  # empty for a step outside any run

    @property
    def key(self) -> str:
        """The idempotency key: the same for every attempt of this call, and for no other call."""
        scope = self._scope
        if scope.execution is None:
            scope.site = scope.site or Site("step", "", uuids.uuid4().hex, 1)
            return moves.call_key("", scope.site)
        return moves.call_key(scope.execution.history.run.start.seed, scope.site or Site("child", "", "", 0))

    @property
    def cancelled(self) -> bool:
        """Whether the run was cancelled, or has stopped waiting for this attempt. A long body should check it."""
        scope = self._scope
        if scope.attempt is not None and scope.attempt.is_cancelled:
            return True
        return scope.execution is not None and scope.execution.history.run.cancelled_at is not None


def current() -> Current:
    scope = SCOPE.get()
    if scope is None:
        raise NoRun("current() was called outside any run. Call the effect from a workflow, or with .once(id, ...).")
    if scope.attempt is None:
        return Current(scope)
    scope.current = scope.current or Current(scope)  # one object for an attempt, so that it can key a weak mapping
    return scope.current


def now() -> datetime:
    """The time in UTC. A replay gets the same answer."""
    calls = workflow_calls()
    time = calls.note("surefoot.now", "", calls.execution.engine.system.now) if calls else system.current.now()
    return datetime.fromtimestamp(time, UTC)


def uuid() -> uuids.UUID:
    """A random UUID. A replay gets the same one."""
    calls = workflow_calls()
    return uuids.UUID(calls.note("surefoot.uuid", "", lambda: uuids.uuid4().hex)) if calls else uuids.uuid4()


def patched(name: str) -> bool:
    """True, except while replaying history that passed this point before the change called `name` was made."""
    check_id(name, "name of the patch")
    calls = workflow_calls()
    return bool(calls.note(PATCHED, name, lambda: True, replayed=False)) if calls else True


async def _sleep(duration: Duration, /) -> None:
    """Sleep durably: after a restart the run wakes at the original time."""
    length = seconds(duration, "The time to sleep", zero=True)
    if calls := workflow_calls():
        await calls.make(Wait(None, length, calls.execution))
    else:
        await first(timeout=length)


async def _wait(name: str, type: Any, details: object, timeout: Duration | None) -> Any:
    limit = optional_seconds(timeout, "timeout", zero=True)
    calls = workflow_calls()
    if calls is None:
        raise NoRun(f"wait({name!r}) was called outside a workflow's own code. Move it from the step to the workflow.")
    return await calls.make(Wait(check_id(name, "name of the wait"), limit, calls.execution, type, details))


sleep = blocking(_sleep)


@overload
def wait(name: str, type: type[T], *, details: object = None, timeout: Duration | None = None) -> T: ...
@overload
def wait(name: str, type: Any = Any, *, details: object = None, timeout: Duration | None = None) -> Any: ...
def wait(name: str, type: Any = Any, *, details: object = None, timeout: Duration | None = None) -> Any:
    """Wait durably for a signal whose value fits `type`. Raises `TimeoutError` when `timeout` runs out."""
    return block(_wait(name, type, details, timeout))


class _Aio(types.SimpleNamespace):
    """The awaitable forms of `sleep` and `wait`."""

    sleep = staticmethod(awaitable(_sleep))

    @overload
    async def wait(self, name: str, type: type[T], *, details: object = None, timeout: Duration | None = None) -> T: ...
    @overload
    async def wait(
        self, name: str, type: Any = Any, *, details: object = None, timeout: Duration | None = None
    ) -> Any: ...
    async def wait(self, name: str, type: Any = Any, *, details: object = None, timeout: Duration | None = None) -> Any:
        return await drive(_wait(name, type, details, timeout))


aio = _Aio()


def progress(message: str = "", done: float | None = None, total: float | None = None) -> None:
    """Report a milestone. It resets the deadline only if it is new: a higher `done`, or else another message."""
    counts = _count(done), _count(total)
    scope = SCOPE.get()
    if scope is not None and scope.attempt is not None:
        scope.attempt.execution.feed.progress(scope.attempt, storable_text(str(message), 500), *counts)


def _count(number: float | None) -> float | None:
    if number is None:
        return None
    if not isinstance(number, numbers.Real) or not abs(number) < 2**63:
        raise Invalid(f"done and total must be finite numbers, but one is {number!r}.")
    return int(number) if number == int(number) else float(number)


def emit(data: object) -> None:
    """Send a value, such as a token, to whoever watches the run. Best effort, never replayed; counts as progress."""
    scope = SCOPE.get()
    if scope is not None and scope.attempt is not None:
        scope.attempt.execution.feed.emit(scope.attempt, data)
