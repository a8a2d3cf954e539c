"""What workflow code and the bodies of steps and effects can call. Outside workflow code nothing is recorded."""

import numbers
import types
import uuid as uuids
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NoReturn, TypeVar, overload

from surefoot.core import budgets
from surefoot.core.codec import Form, encode_if_json
from surefoot.core.errors import Invalid, NoRun
from surefoot.core.feed import MAX_EMIT_BYTES
from surefoot.core.limits import Duration, check_id, optional_seconds, seconds, storable_text
from surefoot.core.messages import Progressed, Spend
from surefoot.core.replay import PATCHED
from surefoot.engine import system
from surefoot.engine.context import SCOPE, Scope, workflow_calls
from surefoot.engine.flow import awaitable, block, blocking, drive, first
from surefoot.engine.invocation import Sleep, Wait

T = TypeVar("T")


class Current:
    """The run, and the attempt of a step or an effect, that the calling code is in."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.tenant = scope.tenant
        self.attempt = scope.number
        self.in_effect = scope.attempt is not None and scope.site is not None and scope.site.kind == "effect"
        self.in_workflow = workflow_calls() is not None  # in a workflow's own code, where calls are recorded
        self.run_id = scope.run.key.name if scope.run else ""  # empty for a step outside any run

    @property
    def key(self) -> str:
        """The idempotency key: the same for every attempt of this call, and for no other call."""
        return self._scope.key

    @property
    def cancelled(self) -> bool:
        """Whether the run was cancelled, or has stopped waiting for this attempt. A long body should check it."""
        scope = self._scope
        is_abandoned = scope.attempt is not None and scope.is_abandoned
        return is_abandoned or (scope.run is not None and scope.run.run.cancelled_at is not None)


def current() -> Current:
    scope = SCOPE.get()
    if scope is None:
        raise NoRun("current() was called outside any run. Call the effect from a workflow, or with .once(id, ...).")
    return Current(scope) if scope.attempt is None else scope.current(Current)


def now() -> datetime:
    """The time in UTC. A replay gets the same answer."""
    workflow = workflow_calls()
    time = workflow.note("surefoot.now", "", workflow.system.now()) if workflow else system.current.now()
    return datetime.fromtimestamp(time, UTC)


def uuid() -> uuids.UUID:
    """A random UUID. A replay gets the same one."""
    workflow = workflow_calls()
    return uuids.UUID(workflow.note("surefoot.uuid", "", uuids.uuid4().hex)) if workflow else uuids.uuid4()


def patched(name: str) -> bool:
    """True, except while replaying history that passed this point before the change called `name` was made."""
    check_id(name, "name of the patch")
    workflow = workflow_calls()
    return bool(workflow.note(PATCHED, name, True, unnoted=False)) if workflow else True


def continue_as_new(*args: Any, **kwargs: Any) -> NoReturn:
    """End this history, and call the run's workflow again with these arguments, under the same id."""
    workflow = workflow_calls()
    if workflow is None:
        raise NoRun("continue_as_new() was called outside a workflow's own code. Move it to the workflow.")
    from surefoot.engine.continuing import Continue, next_start

    raise Continue(next_start(workflow.run, args, kwargs))


async def _sleep(duration: Duration, /) -> None:
    """Sleep durably: after a restart the run wakes at the original time."""
    length = seconds(duration, "The time to sleep", zero=True)
    if workflow := workflow_calls():
        await workflow.make(Sleep(length))
    else:
        await first(timeout=length)


async def _wait(name: str, type: Any, details: object, timeout: Duration | None, what: str = "wait") -> Any:
    limit = optional_seconds(timeout, "timeout", zero=True)
    workflow = workflow_calls()
    if workflow is None:
        raise NoRun(f"{what}({name!r}) was called outside a workflow's own code. Move it to the workflow.")
    check_id(name, f"name of the {what}")
    return await workflow.make(Wait(workflow.run, name, type, details, limit, approval=what == "approval"))


async def _approval(name: str, *, details: object = None, timeout: Duration | None = None) -> bool:
    """Ask a person for a yes or a no, and wait durably. Raises `TimeoutError` when `timeout` runs out.

    The answer must name this request by its id, so one answer can never approve two.
    """
    return bool(await _wait(name, bool, details, timeout, "approval"))


approval = blocking(_approval)
sleep = blocking(_sleep)


@overload
def wait(name: str, type: type[T], *, details: object = None, timeout: Duration | None = None) -> T: ...
@overload
def wait(name: str, type: Any = Any, *, details: object = None, timeout: Duration | None = None) -> Any: ...
def wait(name: str, type: Any = Any, *, details: object = None, timeout: Duration | None = None) -> Any:
    """Wait durably for a signal whose value fits `type`. Raises `TimeoutError` when `timeout` runs out."""
    return block(_wait(name, type, details, timeout))


class _Aio(types.SimpleNamespace):
    """The awaitable forms of `sleep`, `wait` and `approval`."""

    approval = staticmethod(awaitable(_approval))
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
    if scope is not None and scope.attempt is not None and scope.run is not None:
        scope.run.post(Progressed(scope.attempt, storable_text(str(message), 500), *counts))


def _count(number: float | None) -> float | None:
    if number is None:
        return None
    if not isinstance(number, numbers.Real) or not abs(number) < 2**63:
        raise Invalid(f"done and total must be finite numbers, but one is {number!r}.")
    return int(number) if number == int(number) else float(number)


def spend(**amounts: float | Decimal) -> None:
    """Record what this attempt has used, such as `tokens=1200`. It counts against the budgets that cover the run."""
    checked, scope = budgets.checked_spending(amounts), SCOPE.get()
    if workflow_calls() is not None:
        raise NoRun("spend() was called in a workflow's own code, which is replayed. Call it in a step or an effect.")
    if checked and scope is not None and scope.attempt is not None and scope.run is not None:
        scope.run.post(Spend(scope.attempt, checked))


def emit(data: object) -> None:
    """Send a value, such as a token, to whoever watches the run. Best effort, never replayed; counts as progress."""
    scope = SCOPE.get()
    if scope is None or scope.attempt is None or scope.run is None:
        return
    if (stored := encode_if_json(data, MAX_EMIT_BYTES)) is None:
        try:
            stored = scope.run.request.definition.values.write(data, "the emitted value", MAX_EMIT_BYTES, Form.PLAIN)
        except Invalid:  # raising it would make an effect's outcome unknown
            stored = b""
    scope.run.emit(scope.attempt, stored)
