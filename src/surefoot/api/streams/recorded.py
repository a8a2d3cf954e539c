"""Operations on states and streams, from wherever they are called.

In workflow code a read is recorded, and a write commits together with the run's record of its outcome.
"""

import contextvars
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec import Raw

from surefoot.api.streams.snapshot import Snapshot
from surefoot.core import codec, events, failures, patch
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Invalid, StoreError
from surefoot.core.messages import Append, Perform, Performed, Ticket
from surefoot.core.ownership import blocking
from surefoot.core.run import Call
from surefoot.engine.context import SCOPE, Recorder, RunContext, workflow_calls
from surefoot.engine.engine import Engine
from surefoot.engine.executors import Threads
from surefoot.engine.flow import Flow
from surefoot.engine.store_call import StoreCall
from surefoot.engine.transaction import Draft, Transaction
from surefoot.store.contract import Writer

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
    if workflow := workflow_calls():
        return await workflow.make(_Prepared(engine, workflow.run, name, arguments, prepare))  # type: ignore[no-any-return]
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
    if workflow := workflow_calls():
        return await workflow.make(_Read(engine, workflow.run, name, arguments, look, present))  # type: ignore[no-any-return]
    return present(await look())


class _Prepared(StoreCall):
    """Damage is no outcome to record: it blocks the run, and a retry makes the call again."""

    def __init__(self, engine: Engine, run: RunContext, name: str, arguments: object, prepare: Prepare[Any]) -> None:
        # Each value in the arguments has been held to the limit already.
        super().__init__(engine, run, f"surefoot.{name}", arguments, self._do, limit=sys.maxsize)
        self.number = 0
        self._prepare = prepare
        self._job: Job[object]
        self._damage: Blocked | None = None

    async def perform(self, task: Perform, run: RunContext, threads: Threads) -> Performed:
        ticket, self.number = task.ticket, task.ticket.number
        await self._engine.open(create=True)
        try:
            if self._damage is None:
                self._job = await self._prepare()
                return await super().perform(task, run, threads)
        except StoreError:
            raise
        except Blocked as damage:
            self._damage = damage
        except Exception as error:
            failed = events.Failed(ticket.number, ticket.site, failure=failures.capture(error))
            return Performed(ticket, Append([failed]))
        return Performed(ticket, stop=blocking(str(self._damage)))

    def _do(self, transaction: Transaction) -> object:
        self._damage = None
        try:
            return self._job(transaction.writer)
        except Blocked as damage:
            self._damage = damage
            raise Stale from None

    def commit(self, transaction: Transaction, own: Draft, ticket: Ticket) -> Sequence[events.Event]:
        try:
            return super().commit(transaction, own, ticket)
        except Stale:
            return []


class _Read(_Prepared):
    def __init__(
        self,
        engine: Engine,
        run: RunContext,
        name: str,
        arguments: object,
        look: Callable[[], Flow[Any]],
        present: Callable[[Any], Any],
    ) -> None:
        super().__init__(engine, run, name, arguments, self._record)
        self._look = look
        self._present = present

    async def _record(self) -> Job[object]:
        found = await self._look()
        return lambda writer: found

    def decode(self, value: Raw, call: Call) -> Any:
        try:
            return self._present(super().decode(value, call))
        except Blocked as misfit:
            raise Invalid(str(misfit)) from None  # a result that cannot be read blocks its run


class _Seen(NamedTuple):
    call: int
    boxed: patch.Value  # the value under one key, so that any value can be patched


class ValueRead(_Prepared):
    """A read that is recorded as its difference from the run's last one, so that a growing value costs linear space.

    The run's own log holds every part, so replay needs nothing of the stream, which may have been pruned since.
    """

    def __init__(
        self,
        workflow: Recorder,
        engine: Engine,
        name: str,
        subject: tuple[str, ...],
        at: int | None,
        look: Callable[[], Flow[Snapshot[Any]]],
        shape: Callable[[Any], Any] = lambda plain: plain,
    ) -> None:
        super().__init__(engine, workflow.run, name, [*subject, at], self._record)
        self._shape = shape
        self._run = workflow.run
        self._seen: dict[object, _Seen] = workflow.memo
        self._subject = subject
        self._look = look

    async def _record(self) -> Job[object]:
        found = await self._look()
        base = self._seen.get(self._subject, _Seen(0, {}))
        changes = patch.between(base.boxed, {"value": found.value})
        record = {"call": self.number, "revision": found.revision, "since": base.call, "patch": changes}
        return lambda writer: record

    def decode(self, value: Raw, call: Call) -> Snapshot[Any]:
        records = [codec.decode(value)]
        base = self._seen.get(self._subject, _Seen(0, {}))
        while (since := records[-1]["since"]) not in (0, base.call):
            outcome = self._run.run.calls[since].outcome
            assert outcome is not None
            records.append(codec.decode(outcome.value))
        draft = patch.Draft(base.boxed if since else {})
        for record in reversed(records):
            draft.apply(record["patch"])
        self._seen[self._subject] = _Seen(records[0]["call"], draft.value)
        return Snapshot(self._shape(patch.copy(draft.value["value"])), records[0]["revision"])
