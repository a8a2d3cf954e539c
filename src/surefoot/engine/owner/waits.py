"""Durable `sleep` and `wait`."""

from typing import TYPE_CHECKING, Any

from msgspec import Raw

from surefoot.core import codec, events, json_schema, shapes
from surefoot.core.errors import Invalid
from surefoot.core.events import ABSENT, Event
from surefoot.core.replay import Ticket
from surefoot.core.run import Signal
from surefoot.engine.owner import suspension
from surefoot.engine.owner.invocation import Invocation

if TYPE_CHECKING:
    from surefoot.engine.owner.execution import Execution


class Wait(Invocation):
    """Waits for the signal `name`, or with no name just for the time. The duration is no part of its identity."""

    def __init__(
        self,
        name: str | None,
        seconds: float | None,
        execution: "Execution",
        returns: Any = Any,
        details: object = None,
    ):
        self.kind = "sleep" if name is None else "wait"
        self.name = name or "surefoot.sleep"
        self.returns = returns
        self._seconds = seconds
        self.values, self._rules = execution.request.definition.values, execution.history.run.start.rules
        self._details = ABSENT
        if details is not None:
            what, limit = f"the details of wait {name!r}", execution.max_value_bytes
            self.identify(
                codec.Encoded(self.values.encode(details, what, limit, canonical=True, rules=self._rules)), limit
            )
            self._details = Raw(self.values.encode(details, what, limit))

    def decode(self, value: Raw) -> Any:
        return None if bytes(value) == codec.NULL else self.values.decode(value, self.returns, rules=self._rules)

    async def perform(self, execution: "Execution", ticket: Ticket) -> None:
        system = execution.engine.system
        while await execution.clear_to_start(ticket):
            with execution.mutex:
                run, changed = execution.history.run, execution.changed()
                call = run.calls.get(ticket.number)
                waiting = call.waiting if call else None
                signal = run.signal_for(call) if call and waiting else None
            if waiting is None:
                until = None if self._seconds is None else system.now() + self._seconds
                expects, schema = shapes.json_kinds(self.returns), json_schema.of_type(self.returns)
                opened = events.Waiting(
                    ticket.number, ticket.site, until=until, details=self._details, expects=expects, schema=schema
                )
                await execution.journal.write(opened)
            elif signal is not None:
                await execution.journal.write(await execution.engine.offload(lambda: self._consume(ticket, signal)))  # noqa: B023
            elif waiting.until is not None and waiting.until <= system.now():
                await execution.journal.write(events.Woke(ticket.number))
            else:
                await suspension.rest(execution, changed, waiting.until)

    def _consume(self, ticket: Ticket, signal: Signal) -> Event:
        try:
            self.values.decode(signal.event.value, self.returns, rules=self._rules)
        except Invalid as error:
            return events.SetAside(signal=signal.revision, reason=str(error))
        return events.Woke(ticket.number, signal=signal.revision)
