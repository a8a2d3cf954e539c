"""A tool call is an effect, and a model cannot get round it by asking again under a new call id.

Identical calls (one conversation, tool and arguments) form a series of `.once` runs, numbered from 1. A small state
says which run is the latest and which call ids each run answers. Every change to it is a compare-and-swap.

- A call id that is known gets its own run again.
- After a rewind, a new call id takes the first run whose receipt is unclaimed.
- Any other new call id joins the latest run, unless the model has seen that run's outcome. So it waits while the run
  is in flight, is refused while it is unknown, gets the result if it was applied, and sends once if it was not.
- Otherwise the repeat is deliberate, and gets the next run once the latest has ended.
"""

import asyncio
import contextlib
import json
import re
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import Any

import surefoot
from surefoot import Status
from surefoot.integrations._registry import registered
from surefoot.integrations._where import in_workflow, unclaimed

Send = Callable[[], Awaitable[Any]]
# Given an earlier call's id, and its outcome if it is settled: does the conversation show that the model has that
# outcome, or asked for both calls at once? Where it cannot tell (None), `Guard.delivered` decides.
Seen = Callable[[str, "Answer | None"], bool | None]
Record = Callable[[Send], Awaitable[Any]]  # runs a function, as a step if the caller is a workflow

# For ids. `str.isprintable` will not do: its answers change with Python's version of Unicode.
UNFIT = "\x00-\x1f\x7f-\x9f\ud800-\udfff"

HELD = (surefoot.OutcomeUnknown, surefoot.Blocked, surefoot.StoreError)  # the model must not hear of these as failures

_ENDED = (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)
_REMEMBERED_FAILURES = 5
POLL_SECONDS = 0.05
_POLLS_FOR_A_START = 100  # a run is claimed a moment before it starts; past this its caller is taken to be gone

_sending: ContextVar[dict[str, str | None]] = ContextVar("surefoot.sending")


@dataclass(frozen=True)
class ToolCall:
    conversation: str
    tool: str
    arguments: Mapping[str, Any]  # JSON data
    id: str | None = None  # the same when this very call is resumed after a crash, and for no other call
    model_id: str | None = None  # the id that the model gave it

    @property
    def series(self) -> str:
        return self._name(_normal(self.arguments))

    @property
    def tool_scope(self) -> str:
        """The same for every call of this tool in this conversation."""
        return self._name("any arguments")

    @property
    def prefix(self) -> str:
        return f"{_readable(self.conversation)}/{_readable(self.tool)}/"

    def _name(self, arguments: object) -> str:
        spelled = json.dumps([self.conversation, self.tool, arguments], sort_keys=True)
        return self.prefix + sha256(spelled.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Answer:
    """A settled outcome, which the model may be told."""

    run_id: str  # empty if the call was refused before it had a run
    value: Any = None
    error: Exception | None = None  # it was not applied, was resolved as failed, or its run was cancelled or pruned
    lacks_result: bool = False  # it was applied, but what it returned is not on record


@dataclass(frozen=True)
class _Sender:
    send: Send
    lookup: Callable[[], Awaitable[Any]] | None


@dataclass(frozen=True)
class _Series:
    """The state of a series."""

    latest: int = 0
    delivered: int = 0
    calls: Sequence[Sequence[Any]] = ()  # pairs of a call id and the number of its run
    failed: Sequence[int] = ()
    reclaimed: Sequence[Sequence[Any]] = ()  # pairs of a rewind and the number of a run that a call has taken since

    def number_of(self, call_id: str | None) -> int | None:
        return next((number for id, number in self.calls if id == call_id), None)

    def first_unclaimed(self, series: str) -> list[Any] | None:
        left = unclaimed()
        pairs = ([left.get(f"{series}/{number}"), number] for number in range(1, self.latest + 1) if left)
        return next((pair for pair in pairs if pair[0] and pair not in self.reclaimed), None)

    def is_spent(self, outcome: Answer | None, seen: Seen | None, is_being_delivered: bool) -> bool:
        """Whether a new call needs a run of its own: it is a deliberate repeat, or the latest can never be sent."""
        if outcome is not None and isinstance(outcome.error, surefoot.Cancelled):
            return True
        verdicts = [seen(id, outcome) for id, number in self.calls if number == self.latest] if seen else []
        if verdicts and (any(verdicts) or verdicts[-1] is False):
            return any(verdicts)
        return is_being_delivered or 0 < self.delivered == self.latest


@dataclass
class Guard:
    app: surefoot.App
    _delivering: set[str] = field(default_factory=set)
    _awaited: list[str] = field(default_factory=list)  # a run for each caller that is waiting for one

    async def call(
        self, call: ToolCall, send: Send, *, seen: Seen | None = None, record: Record | None = None, **options: Any
    ) -> Answer:
        """Claim a run for the call and carry it out. Afterwards, call `delivered`."""
        claim, waited_for = partial(self._claim, call, seen), None
        while True:
            run_id, is_own = await (record(claim) if record else claim())
            answer = await self.send(run_id, call, send, **options)
            if is_own or run_id == waited_for:
                return answer
            waited_for = run_id

    async def _claim(self, call: ToolCall, seen: Seen | None) -> tuple[str, bool]:
        """The id of the run that answers this call. With False, it is one that must be settled first."""
        series, polls = call.series, 0
        state = self.app.state(state_name(series))
        while True:
            delivering = set(self._delivering)  # before the read, so that a mark is in one or the other
            read = await state.aio.read()
            known = _Series(**read.value)
            if number := known.number_of(call.id):
                return f"{series}/{number}", True
            run_id = f"{series}/{known.latest}"
            changes: dict[str, Any] = {} if known.latest else {"latest": 1}
            if left := known.first_unclaimed(series):
                changes = {"reclaimed": [*known.reclaimed, left]}
            elif known.latest and known.is_spent(await self.settled(run_id), seen, run_id in delivering):
                blocker, status = await self._last_unsettled(series, known)
                polls += status in (None, Status.QUEUED)
                if status in _ENDED:
                    failed = [*known.failed, known.latest] if status is Status.FAILED else known.failed
                    changes = {"latest": known.latest + 1, "failed": failed[-_REMEMBERED_FAILURES:]}
                elif status in (Status.UNKNOWN, Status.BLOCKED):
                    return blocker, False
                elif polls < _POLLS_FOR_A_START:
                    await asyncio.sleep(POLL_SECONDS)
                    continue
                elif blocker != run_id:
                    return blocker, False
            number = left[1] if left else changes.get("latest", known.latest)
            if call.id is not None:
                changes["calls"] = [*known.calls, [call.id, number]]
            if not changes or await swap(state, changes, read.revision):
                return f"{series}/{number}", True

    async def settled(self, run_id: str) -> Answer | None:
        with contextlib.suppress(surefoot.OutcomeUnknown, surefoot.Blocked, TimeoutError):
            return await self.peek(run_id)
        return None

    async def _last_unsettled(self, series: str, known: _Series) -> tuple[str, Status | None]:
        """The latest run, unless an earlier one that had failed is being tried again by its own call."""
        for number in (*known.failed, known.latest):
            status = await self.status(f"{series}/{number}")
            if status not in _ENDED:
                break
        return f"{series}/{number}", status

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
        """Carry out the run, with `send` as its body. Raises `OutcomeUnknown` or `Blocked` to hold the call."""
        effect = self._effect(call.tool, options, settle if lookup else None)
        self._awaited.append(run_id)
        token = _sending.set({run_id: call.model_id})
        try:
            return await self._answer(run_id, effect.once(run_id, _Sender(send, lookup), **_normal(call.arguments)))
        finally:
            _sending.reset(token)
            self._awaited.remove(run_id)

    def is_awaited(self, run_id: str) -> bool:
        return run_id in self._awaited

    async def is_told(self, run_id: str, seen: Seen | None = None) -> bool:
        """Whether the model has this settled run's outcome."""
        series, _, number = run_id.rpartition("/")
        is_being_delivered = run_id in self._delivering
        known = await self._read(series)
        return str(known.latest) != number or known.is_spent(await self.settled(run_id), seen, is_being_delivered)

    async def _read(self, series: str) -> _Series:
        return _Series(**(await self.app.state(state_name(series)).aio.read()).value)

    async def _answer(self, run_id: str, outcome: Awaitable[Any]) -> Answer:
        try:
            value = await outcome
        except HELD:
            raise
        except Exception as error:
            return await self._after_error(run_id, error)
        if value is None:
            return Answer(run_id, lacks_result=bool((await self._effect_record(run_id)).get("settlements")))
        return Answer(run_id, value)

    def delivered(self, run_id: str) -> Awaitable[None]:
        """The model has been given this run's outcome, so that the next identical call is a deliberate repeat."""
        self._delivering.add(run_id)  # at once: the repeat may come before the write is done
        return self._mark(run_id)

    async def _mark(self, run_id: str) -> None:
        series, _, number = run_id.rpartition("/")
        state = self.app.state(state_name(series))
        try:
            while (read := await state.aio.read()).value.get("latest") == int(number) != read.value.get("delivered"):
                if await swap(state, {"delivered": int(number)}, read.revision):
                    return
        finally:
            self._delivering.discard(run_id)

    async def undelivered(self, run_id: str) -> None:
        """The model never got it after all."""
        series, _, number = run_id.rpartition("/")
        state = self.app.state(state_name(series))
        while (read := await state.aio.read()).value.get("delivered") == int(number):
            await swap(state, {"delivered": 0}, read.revision)

    async def claimed(self, call: ToolCall) -> str | None:
        """The run that this very call has claimed, if any."""
        number = (await self._read(call.series)).number_of(call.id)
        return f"{call.series}/{number}" if number else None

    async def find(self, call: ToolCall) -> str | None:
        """As `claimed`, for a call in a conversation's history, whose arguments may not be those that were sent."""
        if run_id := await self.claimed(call):
            return run_id
        for name in await self.app.aio.streams(prefix=state_name(call.prefix)):
            calls = (await self.app.state(name).aio.read()).value.get("calls", ())
            if number := _Series(calls=calls).number_of(call.id):
                return f"{name.removeprefix(state_name(''))}/{number}"
        return None

    async def peek(self, run_id: str) -> Answer | None:
        """The run's outcome, sending nothing. None if nothing was sent; `OutcomeUnknown` while it is not settled."""
        status = await self.status(run_id)
        if status in (None, Status.QUEUED):
            return None
        if status in (Status.RUNNING, Status.WAITING, Status.STALLED):
            raise surefoot.OutcomeUnknown(f"Do not retry. Run {run_id!r} is still in flight.", run_id=run_id)

        async def result() -> Any:
            return await (await self.app.aio.get(run_id)).aio.result(None if in_workflow() else 0)

        return await self._answer(run_id, result())

    async def status(self, run_id: str) -> Status | None:
        try:
            return await (await self.app.aio.get(run_id)).aio.status()
        except surefoot.NotFound as error:  # only a finished run can be pruned
            return Status.SUCCEEDED if error.pruned else None

    async def is_unknown(self, run_id: str) -> bool:
        return (await self._effect_record(run_id)).get("state") == "unknown"

    async def _effect_record(self, run_id: str) -> dict[str, Any]:
        described = await (await self.app.aio.get(run_id)).aio.describe()
        return next(iter(described["calls"]), {})

    async def _after_error(self, run_id: str, error: Exception) -> Answer:
        status = await self.status(run_id)
        if status is Status.SUCCEEDED and isinstance(error, surefoot.Conflict | surefoot.NotFound):
            # Its record was pruned, or a business key has other arguments. Neither means that nothing happened.
            error = surefoot.Conflict(f"This call was not sent, as an earlier one may have done the job. {error}")
        elif status not in _ENDED:
            await self.peek(run_id)  # whatever the error, such as a business key's conflict, an open call is held
            if status is None or not isinstance(error, surefoot.Conflict):
                raise error
        if isinstance(error, surefoot.Cancelled):
            return await self._after_cancel(run_id, error)
        return Answer(run_id, error=error)

    async def _after_cancel(self, run_id: str, error: Exception) -> Answer:
        """The call may have an outcome all the same. A model that was told of the cancel would take it for undone."""
        record = await self._effect_record(run_id)
        if record.get("state") == "failed" and record["settlements"]:
            return Answer(run_id, error=surefoot.StepFailed(record["error"]))
        if record.get("state") not in ("done", "needs_result"):
            return Answer(run_id, error=error)
        result = record["result"]  # in its stored form, and cut to a preview if it is long
        is_whole = result is not None and not re.search(r'"\$\w+": ', json.dumps(result))
        return Answer(run_id, result if is_whole else None, lacks_result=not is_whole)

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

        return registered(self.app, "tool", _readable(tool), options | {"settle": settle}, register)


def model_call_id(run_id: str) -> str | None:
    """The model's id for the tool call that the calling code is about to send as this run."""
    return _sending.get({}).get(run_id)


def do_not_retry(held: Exception) -> str:
    """What a model is told of a call that is held."""
    return str(held) if isinstance(held, surefoot.OutcomeUnknown) else f"Do not retry. {held}"


async def swap(state: Any, changes: dict[str, Any], revision: int) -> bool:
    try:
        # The id lets an agent run inside a step or an effect, which may not write without one.
        await state.aio.set(changes, expect=revision, id=uuid.uuid4().hex)
    except surefoot.Conflict:
        return False
    return True


def state_name(series: str) -> str:
    return f"tool-calls/{series}"


def _normal(value: Any) -> Any:
    """To a model, 12 and 12.0 are one argument."""
    if isinstance(value, Mapping):
        return {key: _normal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normal(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _readable(text: str) -> str:
    """Fit for an id. The digest beside it keeps apart whatever this makes alike."""
    return re.sub(f"[{UNFIT}]", "?", text[:200]) or "?"
