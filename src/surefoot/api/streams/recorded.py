"""Operations on states and streams, from wherever they are called.

In workflow code a read is recorded, and a write commits together with the run's record of its outcome.
"""

import contextvars
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec import Raw

from surefoot.core import codec, events, failures, patch
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Invalid, StoreError
from surefoot.core.replay import Ticket
from surefoot.core.streams import Snapshot
from surefoot.engine.context import SCOPE, workflow_calls
from surefoot.engine.engine import Engine
from surefoot.engine.flow import Flow
from surefoot.engine.owner.calls import Calls
from surefoot.engine.owner.invocation import Transaction
from surefoot.store.contract import Writer

if TYPE_CHECKING:
    from surefoot.engine.owner.execution import Execution

T = TypeVar("T")
Job = Callable[[Writer], T]
Prepare = Callable[[], Flow[Job[T]]]


class Stale(Exception):
    """Raised by a job, before it has written, to be prepared again."""


def refuse_in_body(action: str, remedy: str = "Give it an id=, or move it to the workflow") -> None:
    if SCOPE.get() is not None and workflow_calls() is None:
        raise Invalid(f"{action} was called in a step or an effect, where a retry would repeat it. {remedy}.")


def detached(fn: Callable[..., T]) -> Callable[..., T]:
    """User code that replay does not call again. It must record nothing, so it runs outside the workflow."""
    context = contextvars.copy_context()
    if workflow_calls():
        context.run(SCOPE.set, None)
    return lambda *arguments: context.copy().run(fn, *arguments)


async def write(engine: Engine, name: str, arguments: object, prepare: Prepare[T], key: Key | None = None) -> T:
    """`prepare` does the slow part outside the write lock, and gives the job to commit, which locks `key` first."""
    if calls := workflow_calls():
        return await calls.make(_Prepared(engine, name, arguments, prepare))  # type: ignore[no-any-return]
    await engine.open(create=True)
    while True:
        job = await prepare()
        outcome = await engine.commit(lambda writer: _unless_stale(job, writer), key)  # noqa: B023
        if outcome:
            return outcome[0]


def _unless_stale(job: Job[T], writer: Writer) -> list[T]:
    try:
        return [job(writer)]
    except Stale:
        return []


async def read(
    engine: Engine, name: str, arguments: object, look: Callable[[], Flow[Any]], present: Callable[[Any], T]
) -> T:
    """`look` gives plain data, which is what a run records. `present` shapes it for the caller, also on replay."""
    if calls := workflow_calls():
        return await calls.make(_Read(engine, name, arguments, look, present))  # type: ignore[no-any-return]
    return present(await look())


class _Prepared(Transaction):
    """Damage is no outcome to record: it blocks the run, and a retry makes the call again."""

    def __init__(self, engine: Engine, name: str, arguments: object, prepare: Prepare[Any]) -> None:
        super().__init__(engine, f"surefoot.{name}", arguments, self._do)
        self.number = 0
        self._prepare = prepare
        self._job: Job[object]
        self._damage: Blocked | None = None

    def identify(self, arguments: object, limit: int) -> None:
        super().identify(arguments, sys.maxsize)  # each value in them has been held to the limit already

    async def perform(self, execution: "Execution", ticket: Ticket) -> None:
        self.number = ticket.number
        await self._engine.open(create=True)
        while await execution.clear_to_start(ticket):
            try:
                self._job = await self._prepare()
            except StoreError:
                raise
            except Blocked as damage:
                self._damage = damage
            except Exception as error:
                await execution.journal.write(
                    events.Failed(ticket.number, ticket.site, failure=failures.capture(error))
                )
            else:
                await execution.journal.write(joint=lambda writer: self._try(writer, execution, ticket))
            if self._damage is not None:
                execution.block(str(self._damage))

    def _do(self, writer: Writer) -> object:
        self._damage = None
        try:
            return self._job(writer)
        except Blocked as damage:
            self._damage = damage
            raise Stale from None

    def _try(self, writer: Writer, execution: "Execution", ticket: Ticket) -> list[events.Event]:
        try:
            return self._commit(writer, execution, ticket)
        except Stale:
            return []


class _Read(_Prepared):
    def __init__(
        self, engine: Engine, name: str, arguments: object, look: Callable[[], Flow[Any]], present: Callable[[Any], Any]
    ) -> None:
        super().__init__(engine, name, arguments, self._record)
        self._look = look
        self._present = present

    async def _record(self) -> Job[object]:
        found = await self._look()
        return lambda writer: found

    def decode(self, value: Raw) -> Any:
        try:
            return self._present(super().decode(value))
        except Blocked as misfit:
            raise Invalid(str(misfit)) from None  # a result that cannot be read blocks its run


class _Seen(NamedTuple):
    call: int
    boxed: patch.Value  # the value under one key, so that any value can be patched


_last_seen: "weakref.WeakKeyDictionary[Calls, dict[object, _Seen]]" = weakref.WeakKeyDictionary()


class ValueRead(_Prepared):
    """A read that is recorded as its difference from the run's last one, so that a growing value costs linear space.

    The run's own log holds every part, so replay needs nothing of the stream, which may have been pruned since.
    """

    def __init__(
        self,
        calls: Calls,
        engine: Engine,
        name: str,
        subject: tuple[str, ...],
        at: int | None,
        look: Callable[[], Flow[Snapshot[Any]]],
        shape: Callable[[Any], Any] = lambda plain: plain,
    ) -> None:
        super().__init__(engine, name, [*subject, at], self._record)
        self._shape = shape
        self._history = calls.execution.history
        self._seen = _last_seen.setdefault(calls, {})
        self._subject = subject
        self._look = look

    async def _record(self) -> Job[object]:
        found = await self._look()
        base = self._seen.get(self._subject, _Seen(0, {}))
        changes = patch.between(base.boxed, {"value": found.value})
        record = {"call": self.number, "revision": found.revision, "since": base.call, "patch": changes}
        return lambda writer: record

    def decode(self, value: Raw) -> Snapshot[Any]:
        records = [codec.decode(value)]
        base = self._seen.get(self._subject, _Seen(0, {}))
        while (since := records[-1]["since"]) not in (0, base.call):
            outcome = self._history.run.calls[since].outcome
            assert outcome is not None
            records.append(codec.decode(outcome.value))
        draft = patch.Draft(base.boxed if since else {})
        for record in reversed(records):
            draft.apply(record["patch"])
        self._seen[self._subject] = _Seen(records[0]["call"], draft.value)
        return Snapshot(self._shape(patch.copy(draft.value["value"])), records[0]["revision"])
