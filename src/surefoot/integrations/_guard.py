"""A tool call is an effect, and a model cannot get round it by asking again under a new call id.

Identical calls (one conversation, tool and arguments) form a series of `.once` runs, numbered from 1. A small state
says which run is the latest and which call ids each run answers. Every change to it is a compare-and-swap.

- A call id that is known gets its own run again.
- A new call id joins the latest run, unless the model has seen that run's outcome. So it waits while the run is in
  flight, is refused while it is unknown, gets the result if it was applied, and sends once if it was not.
- Otherwise the repeat is deliberate, and gets the next run once the latest has ended.
"""

import asyncio
import json
import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import surefoot
from surefoot import Status
from surefoot.integrations._registry import registered

Send = Callable[[], Awaitable[Any]]
Seen = Callable[[str], bool | None]

_ENDED = (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)
_REMEMBERED_CALLS = 50
_POLL_SECONDS = 0.05
_POLLS_FOR_A_START = 100  # a run is claimed a moment before it starts; past this its caller is taken to be gone


@dataclass(frozen=True)
class ToolCall:
    conversation: str
    tool: str
    arguments: Mapping[str, Any]  # JSON data
    id: str | None = None  # the same when this very call is resumed after a crash, and for no other call

    @property
    def series(self) -> str:
        spelled = json.dumps([self.conversation, self.tool, _normal(self.arguments)], sort_keys=True)
        digest = sha256(spelled.encode()).hexdigest()[:16]
        return f"{_readable(self.conversation, 200)}/{_readable(self.tool, 200)}/{digest}"


@dataclass(frozen=True)
class Answer:
    """A settled outcome, which the model may be told."""

    run_id: str
    value: Any = None
    error: Exception | None = None  # it was not applied, was resolved as failed, or its run was cancelled or pruned
    lacks_result: bool = False  # it was applied, but what it returned is not on record


@dataclass(frozen=True)
class _Sender:
    send: Send
    lookup: Callable[[], Awaitable[Any]] | None


@dataclass
class Guard:
    app: surefoot.App
    _delivering: set[str] = field(default_factory=set)

    async def call(
        self,
        call: ToolCall,
        send: Send,
        *,
        seen: Seen | None = None,
        lookup: Callable[[], Awaitable[Any]] | None = None,
        **options: Any,
    ) -> Answer:
        """Claim a run for the call and carry it out. Afterwards, call `delivered`."""
        return await self.send(await self.claim(call, seen), call, send, lookup=lookup, **options)

    async def claim(self, call: ToolCall, seen: Seen | None = None) -> str:
        """The id of the run that answers this call.

        `seen(id)` says whether the conversation shows that the model has the outcome of an earlier call, or asked for
        both at once. Where it cannot tell (None), `delivered` decides.
        """
        series, polls = call.series, 0
        state = self.app.state(_state_name(series))
        while True:
            delivering = set(self._delivering)  # before the read, so that a mark is in one or the other
            read = await state.aio.read()
            latest, calls = read.value.get("latest", 0), read.value.get("calls", [])
            if known := next((number for id, number in calls if id == call.id), None):
                return f"{series}/{known}"
            run_id, number = f"{series}/{latest}", latest or 1
            evidence = {seen(id) for id, each in calls if each == latest} - {None} if seen else set()
            if any(evidence) if evidence else read.value.get("delivered") == latest or run_id in delivering:
                status = await self._status(run_id)
                polls += status in (None, Status.QUEUED)
                if status in _ENDED:
                    number = latest + 1
                elif status in (Status.UNKNOWN, Status.BLOCKED):
                    pass  # joining it raises the error
                elif polls < _POLLS_FOR_A_START:
                    await asyncio.sleep(_POLL_SECONDS)
                    continue
            if call.id is None and number == latest:
                return run_id
            calls = calls if call.id is None else [*calls, [call.id, number]][-_REMEMBERED_CALLS:]
            if await _swap(state, {"latest": number, "calls": calls}, read.revision):
                return f"{series}/{number}"

    async def send(
        self,
        run_id: str,
        call: ToolCall,
        send: Send,
        *,
        lookup: Callable[[], Awaitable[Any]] | None = None,
        settle: Any = 60,
        **options: Any,
    ) -> Answer:
        """Carry out the run, with `send` as the effect's body. Raises `OutcomeUnknown` or `Blocked` to hold the call."""
        was_sent = False

        async def sending() -> Any:
            nonlocal was_sent
            was_sent = True
            return await send()

        effect = self._effect(call.tool, options, settle if lookup else None)
        try:
            value = await effect.once(run_id, _Sender(sending, lookup), **_normal(call.arguments))
        except (surefoot.OutcomeUnknown, surefoot.Blocked, surefoot.StoreError):
            raise
        except Exception as error:
            return await self._after_error(run_id, error)
        if value is None and not was_sent:
            return Answer(run_id, lacks_result=bool((await self._effect_record(run_id)).get("settlements")))
        return Answer(run_id, value)

    def delivered(self, run_id: str) -> Awaitable[None]:
        """The model has been given this run's outcome, so that the next identical call is a deliberate repeat."""
        self._delivering.add(run_id)  # at once: the repeat may come before the write is done
        return self._mark(run_id)

    async def _mark(self, run_id: str) -> None:
        series, _, number = run_id.rpartition("/")
        state = self.app.state(_state_name(series))
        try:
            while (read := await state.aio.read()).value.get("latest") == int(number) != read.value.get("delivered"):
                if await _swap(state, {"delivered": int(number)}, read.revision):
                    return
        finally:
            self._delivering.discard(run_id)

    async def latest(self, call: ToolCall) -> str | None:
        """The run that answers this call, or else the last of its series. It changes nothing."""
        value = (await self.app.state(_state_name(call.series)).aio.read()).value
        number = next((number for id, number in value.get("calls", []) if id == call.id), value.get("latest"))
        return f"{call.series}/{number}" if number else None

    async def _status(self, run_id: str) -> Status | None:
        try:
            return await (await self.app.aio.get(run_id)).aio.status()
        except surefoot.NotFound:
            return None
        except surefoot.Conflict:  # pruned, as only a finished run can be
            return Status.SUCCEEDED

    async def _effect_record(self, run_id: str) -> dict[str, Any]:
        described = await (await self.app.aio.get(run_id)).aio.describe()
        return next(iter(described["calls"]), {})

    async def _after_error(self, run_id: str, error: Exception) -> Answer:
        if await self._status(run_id) not in _ENDED:
            raise error
        if (
            isinstance(error, surefoot.Cancelled)
            and (record := await self._effect_record(run_id)).get("state") == "done"
        ):
            # The cancel came too late. A model that was told of it would take the call for undone.
            result = record["result"]
            is_whole = result is not None and '"$' not in json.dumps(result)
            return Answer(run_id, result if is_whole else None, lacks_result=not is_whole)
        return Answer(run_id, error=error)

    def _effect(self, tool: str, options: dict[str, Any], settle: Any) -> Any:
        async def body(surefoot_sender: _Sender, /, **arguments: Any) -> Any:
            return await surefoot_sender.send()

        async def look_up(surefoot_sender: _Sender, /, **arguments: Any) -> Any:
            return await surefoot_sender.lookup() if surefoot_sender.lookup else None

        def register(name: str) -> Any:
            effect = self.app.effect(name=name, ignore=("surefoot_sender",), **options)(body)
            if settle is not None:
                effect.lookup(settle=settle)(look_up)
            return effect

        return registered(self.app, "tool", _readable(tool, 200), options | {"settle": settle}, register)


async def _swap(state: Any, changes: dict[str, Any], revision: int) -> bool:
    try:
        # The id lets an agent run inside a step or an effect, which may not write without one.
        await state.aio.set(changes, expect=revision, id=uuid.uuid4().hex)
    except surefoot.Conflict:
        return False
    return True


def _state_name(series: str) -> str:
    return f"tool-calls/{series}"


def _normal(value: Any) -> Any:
    """To a model, 12 and 12.0 are one argument."""
    if isinstance(value, Mapping):
        return {key: _normal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normal(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _readable(text: str, length: int) -> str:
    """Fit for an id. The digest beside it keeps apart whatever this makes alike."""
    return "".join(char if char.isprintable() else "?" for char in text[:length]) or "?"
