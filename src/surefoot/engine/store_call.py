"""A call from workflow code that is one transaction on the store, and so happens exactly once."""

from collections.abc import Callable, Sequence

from msgspec import Raw

from surefoot.core import codec, events, moves
from surefoot.core.errors import Error, Invalid, StoreError
from surefoot.core.events import Event, RunRef
from surefoot.core.messages import Append, Perform, Performed, Ticket
from surefoot.engine.context import RunContext
from surefoot.engine.engine import Engine
from surefoot.engine.executors import Threads
from surefoot.engine.invocation import Invocation, failed
from surefoot.engine.transaction import Draft, Transaction

Work = Callable[[Transaction], object]


class StoreCall(Invocation):
    """`work` commits together with the run's record of its result, or of the Surefoot error that it raised.

    It follows the rules for a job of the committer, and returns data. `starts` names a run that it creates.
    """

    kind = "step"

    def __init__(
        self,
        engine: Engine,
        run: RunContext,
        name: str,
        arguments: object,
        work: Work,
        returns: object = Invocation.returns,
        starts: RunRef | None = None,
        limit: int | None = None,
    ) -> None:
        self.name = name
        self.returns = returns
        self.values = run.request.definition.values
        self._engine = engine
        self._store_id = run.store_id
        self._work = work
        self._starts = starts
        self.identify(arguments, run, limit)

    async def perform(self, task: Perform, run: RunContext, threads: Threads) -> Performed:
        await self._engine.open(create=True)
        return Performed(task.ticket, Append(job=lambda transaction, own: self.commit(transaction, own, task.ticket)))

    def commit(self, transaction: Transaction, own: Draft, ticket: Ticket) -> Sequence[Event]:
        if not moves.may_start(own.run):
            return []
        try:
            if self._engine.store.id != self._store_id:
                raise Invalid(
                    f"{self.name} is on another store than its run, so they cannot share a commit. Use a step."
                )
            value = codec.encode(self._work(transaction), f"the result of {self.name}", 2**62)
        except StoreError:
            raise
        except Error as error:
            return [failed(ticket, error)]
        called = [events.Called(ticket.number, ticket.site, child=self._starts)] if self._starts else []
        return [*called, events.Returned(ticket.number, None if called else ticket.site, value=Raw(value))]
