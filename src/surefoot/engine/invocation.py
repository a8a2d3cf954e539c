"""A call that workflow code makes: what the machine must know of it, and the work that the machine asks of it."""

import asyncio
import sys
from typing import Any

from msgspec import Raw

from surefoot.core import codec, events, failures, json_schema, shapes
from surefoot.core.arguments import PREVIEW_LENGTH, fingerprint
from surefoot.core.errors import Invalid
from surefoot.core.events import ABSENT
from surefoot.core.failures import Failure
from surefoot.core.messages import Append, CallSpec, Perform, Performed, StartBody, Ticket
from surefoot.core.phases import Stop
from surefoot.core.run import Call
from surefoot.core.values import Values
from surefoot.engine.context import RunContext
from surefoot.engine.executors import Body, Threads
from surefoot.engine.flow import offload


class Invocation(CallSpec):
    returns: Any = Any
    values: Values
    loop: asyncio.AbstractEventLoop | None = None  # where it was awaited
    may_inline = False  # its caller is blocked, on a thread that may be abandoned

    def identify(self, arguments: object, run: RunContext, limit: int | None = None) -> None:
        what = f"the arguments of {self.name}"
        canonical = self.values.encode(arguments, what, limit or run.max_value_bytes, canonical=True, rules=run.rules)
        self.fingerprint, self.preview = fingerprint(canonical), codec.preview(canonical, PREVIEW_LENGTH)

    def place(self, loop: asyncio.AbstractEventLoop | None, may_inline: bool) -> None:
        self.loop, self.may_inline = loop, may_inline

    def body(self, start: StartBody, run: RunContext, threads: Threads) -> tuple[Body, bool]:
        """An attempt's body, and whether to run it on the caller's thread."""
        raise NotImplementedError

    @property
    def performs_inline(self) -> bool:
        return self.may_inline

    async def perform(self, task: Perform, run: RunContext, threads: Threads) -> Performed:
        """A flow. The machine asks again until the call has an outcome, or is no longer wanted."""
        raise NotImplementedError

    def follow(self, reason: Stop, gives_up: bool) -> None:
        """The run is stopping while `perform` is in progress."""

    def decode(self, value: Raw, call: Call) -> Any:
        return self.values.decode_result(value, self.returns)

    def revive(self, failure: Failure, call: Call) -> Exception:
        return failures.revive(failure, (), self.values)


def failed(ticket: Ticket, error: Exception) -> events.Failed:
    return events.Failed(ticket.number, ticket.site, failure=failures.capture(error.with_traceback(None)))


class Note(Invocation):
    """A value that takes no waiting, such as the time. None stands for an id made from the call's place."""

    kind = "note"

    def __init__(self, name: str, label: str, fresh: object, unnoted: object) -> None:
        self.name = name
        self.fingerprint = self.preview = label
        self.note = ABSENT if fresh is None else Raw(codec.encode(fresh, name, sys.maxsize))
        self.unnoted = ABSENT if unnoted is None else Raw(codec.encode(unnoted, name))


class Sleep(Invocation):
    """Its length is no part of its identity."""

    kind = "sleep"
    name = "surefoot.sleep"
    waiting = events.Waiting(0)

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def decode(self, value: Raw, call: Call) -> None:
        return None


class Wait(Invocation):
    kind = "wait"

    def __init__(
        self, run: RunContext, name: str, returns: Any, details: object, seconds: float | None, approval: bool
    ) -> None:
        self.name, self.returns, self.seconds = name, returns, seconds
        self.values = run.request.definition.values
        self._rules = run.rules
        stored = ABSENT
        if details is not None:
            self.identify(details, run)
            stored = Raw(self.values.encode(details, f"the details of {name!r}", run.max_value_bytes))
        expects, schema = shapes.json_kinds(returns), json_schema.of_type(returns)
        self.waiting = events.Waiting(0, details=stored, expects=expects, schema=schema, approval=approval)

    async def perform(self, task: Perform, run: RunContext, threads: Threads) -> Performed:
        """Take the signal if its value fits the type. That may run the program's validators."""
        signal = task.signal
        assert signal is not None
        event: events.Event = events.Woke(task.ticket.number, signal=signal.revision)
        try:
            if self.returns is not Any:
                await offload(
                    lambda: self.values.decode(signal.event.value, self.returns, rules=run.rules), threads.system
                )
        except Invalid as error:
            event = events.SetAside(signal=signal.revision, reason=str(error))
        return Performed(task.ticket, Append((event,)))

    def decode(self, value: Raw, call: Call) -> Any:
        return None if bytes(value) == codec.NULL else self.values.decode(value, self.returns, rules=self._rules)
