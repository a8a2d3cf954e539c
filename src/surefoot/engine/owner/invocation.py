"""A recorded call from workflow code, and the simplest kind: one that is a transaction on the store."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from surefoot.core import codec, events, failures, moves
from surefoot.core.arguments import fingerprint
from surefoot.core.errors import Error, Invalid, StoreError
from surefoot.core.events import CallKind, Event, RunRef
from surefoot.core.failures import ExceptionTypes
from surefoot.core.replay import Ticket
from surefoot.core.values import Values
from surefoot.store.contract import Writer

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine
    from surefoot.engine.owner.execution import Execution

PREVIEW_LENGTH = 120


class Invocation(ABC):
    kind: CallKind
    name: str
    fingerprint = ""
    preview = ""
    returns: Any = Any
    listed: ExceptionTypes = ()
    values = Values()

    def identify(self, arguments: object, limit: int) -> None:
        canonical = codec.encode(arguments, f"the arguments of {self.name}", limit, canonical=True)
        self.fingerprint, self.preview = fingerprint(canonical), codec.preview(canonical, PREVIEW_LENGTH)

    def place(self, loop: asyncio.AbstractEventLoop | None, may_inline: bool) -> None:  # noqa: B027
        """Learn where the caller is: on `loop`, or blocking, and then perhaps on a thread that we may abandon."""

    @abstractmethod
    async def perform(self, execution: "Execution", ticket: Ticket) -> None:
        """A flow that returns once the call has an outcome in the log, or the execution no longer wants one."""

    def fingerprint_under(self, rules: int) -> str:
        return self.fingerprint

    def revive(self, failure: failures.Failure) -> Exception:
        return failures.revive(failure, self.listed, self.values)

    def decode(self, value: Raw) -> Any:
        return self.values.decode_result(value, self.returns)


class Transaction(Invocation):
    """`work` commits together with the run's record of its result, or of the Surefoot error it raised: exactly once.

    It follows the rules for a job of the committer, and returns data.
    """

    kind: CallKind = "step"

    def __init__(
        self,
        engine: "Engine",
        name: str,
        arguments: object,
        work: Callable[[Writer], object],
        returns: Any = Any,
        child: RunRef | None = None,
    ) -> None:
        self.name = name
        self.returns = returns
        self._engine = engine
        self._work = work
        self._child = child
        self.identify(arguments, engine.settings.max_value_bytes)

    async def perform(self, execution: "Execution", ticket: Ticket) -> None:
        await self._engine.open(create=True)
        while await execution.clear_to_start(ticket):
            await execution.journal.write(joint=lambda writer: self._commit(writer, execution, ticket))

    def _commit(self, writer: Writer, execution: "Execution", ticket: Ticket) -> list[Event]:
        if not moves.may_start(execution.history.run):
            return []
        try:
            if self._engine.store.id != execution.engine.store.id:
                raise Invalid(
                    f"{self.name} is on another store than its run, so they cannot commit as one. Use a step."
                )
            value = codec.encode(self._work(writer), f"the result of {self.name}", 2**62)
        except StoreError:
            raise
        except Error as error:
            return [events.Failed(ticket.number, ticket.site, failure=failures.capture(error.with_traceback(None)))]
        called = [events.Called(ticket.number, ticket.site, child=self._child)] if self._child else []
        return [*called, events.Returned(ticket.number, None if called else ticket.site, value=Raw(value))]
