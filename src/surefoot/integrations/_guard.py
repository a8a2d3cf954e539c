"""Makes a tool call an effect, which a model cannot get round by asking again under a new call id.

Identical calls (one conversation, tool and arguments) form a *series*. Each call *claims* one of the series' `.once`
runs, and is answered by it:

- A call id that is known gets its own run again.
- After a rewind, a new call id takes the first run whose receipt is unclaimed.
- Any other new call id joins the latest run, unless the model has seen that run's outcome. So it waits while the run
  is in flight, is refused while it is unknown, gets the result if it was applied, and sends once if it was not.
  If the model has not heard of applied runs before that one either, it joins the first of those.
- Otherwise the repeat is deliberate, and gets the next run once the latest has ended.

For example, call A pays as run 1, and the process dies before the model hears of it. The model asks again as call B,
which joins run 1 and gets its receipt. That is *delivered* to the model. So if it asks once more, run 2 pays again.
"""

import asyncio
import itertools
import json
import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from typing import Any

import surefoot
from surefoot import Status
from surefoot.api.for_integrations import existing_streams
from surefoot.integrations._answers import ENDED, NOT_STARTED, Answer, ToolRuns
from surefoot.integrations._registry import registered
from surefoot.integrations._series import Seen, Series, state_name, swap
from surefoot.integrations._where import in_workflow

Send = Callable[[], Awaitable[Any]]
Record = Callable[[Send], Awaitable[Any]]  # runs a function, as a step if the caller is a workflow

# Characters that an id may not have. `str.isprintable` will not do: it changes with Python's version of Unicode.
UNFIT = "\x00-\x1f\x7f-\x9f\ud800-\udfff"

POLL_SECONDS = 0.05
_MOST_FORMS = 255  # every choice among eight parameters, or any two among twenty-two
_POLLS_FOR_A_START = 100  # a run is claimed a moment before it starts; past this its caller is taken to be gone

_sending: ContextVar[dict[str, str | None]] = ContextVar("surefoot.sending")


@dataclass(frozen=True)
class ToolCall:
    conversation: str
    tool: str
    arguments: Mapping[str, Any]  # JSON data
    id: str | None = None  # the same when this very call is resumed after a crash, and for no other call
    model_id: str | None = None  # the id that the model gave it
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the tool's parameters
    legacy_omissions: Sequence[Collection[str]] = ()  # sets of defaults that Surefoot 0.1 may not have filled in

    def earlier_forms(self) -> Iterator["ToolCall"]:
        """The call as it would have been before the tool gained parameters that it leaves at their defaults."""
        unset = [name for name, value in self.arguments.items() if (name, value) in self.defaults.items()]
        choices = (each for count in range(len(unset)) for each in itertools.combinations(unset, count + 1))
        for added in (*filter(None, self.legacy_omissions), *itertools.islice(choices, _MOST_FORMS)):
            yield replace(self, arguments={name: each for name, each in self.arguments.items() if name not in added})

    def as_in(self, run_id: str) -> "ToolCall":
        """This call, or the earlier form of it to whose series the run belongs."""
        forms = itertools.chain([self], self.earlier_forms())
        return next((each for each in forms if run_id.startswith(each.series)), self)

    @property
    def series(self) -> str:
        """The same for identical calls."""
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
class _Sender:
    """A tool has one effect for all its calls, so each passes its own functions, in an argument that is not stored."""

    send: Send
    lookup: Callable[[], Awaitable[Any]] | None


class Guard:
    def __init__(self, app: surefoot.App) -> None:
        self.app = app
        self.runs = ToolRuns(app)
        self._delivering: set[str] = set()  # runs that were delivered, though the state may not say so yet
        self._awaited: list[str] = []  # a run for each caller that is waiting for one

    # Choosing a call's run

    async def call(
        self, call: ToolCall, send: Send, *, seen: Seen | None = None, record: Record | None = None, **options: Any
    ) -> Answer:
        """Claim a run for the call and carry it out. Afterwards, call `delivered`."""
        claim, waited_for = partial(self._claim, call, seen), None
        while True:
            run_id, is_own = await (record(claim) if record else claim())
            answer = await self.send(run_id, call.as_in(run_id), send, **options)
            if is_own or run_id == waited_for:
                return answer
            waited_for = run_id  # it was in the way and is settled now, so claim again

    async def _claim(self, call: ToolCall, seen: Seen | None) -> tuple[str, bool]:
        """A run's id, and whether that run answers this call. If not, it is one that must be settled first."""
        name, polls = await self.series_of(call), 0
        state = self._state(name)
        while True:  # until no other caller changes the state between the read and the swap
            delivering = set(self._delivering)  # before the read, so that a delivery shows in one or the other
            read = await state.aio.read()
            series = Series.of(read.value)
            if number := series.number_of(call.id):
                return f"{name}/{number}", True
            latest_id = f"{name}/{series.latest}"
            number, changes = series.latest, dict[str, Any]()  # it joins the latest run, unless a case below applies
            if not series.latest:
                number, changes = 1, {"latest": 1}
            elif unclaimed := series.first_unclaimed(name):
                rewind, number = unclaimed
                changes = {"reclaimed": [*series.reclaimed, [rewind, number]]}
            elif series.needs_new_run(await self.runs.settled(latest_id), seen, latest_id in delivering):
                open_id, status = await self._first_open_run(name, series)
                if status in NOT_STARTED:
                    polls += 1
                if status in ENDED:
                    number, changes = series.latest + 1, series.changes_for_next_run(status is Status.FAILED)
                elif status in (Status.UNKNOWN, Status.BLOCKED):
                    return open_id, False
                elif polls < _POLLS_FOR_A_START:  # it is in flight, or about to be
                    await asyncio.sleep(POLL_SECONDS)
                    continue
                elif open_id != latest_id:  # its caller is gone. If it is the latest, this call joins it
                    return open_id, False
            elif seen:
                number = await self._first_unheard(name, series, seen, delivering)
            if call.id is not None:
                changes["calls"] = [*series.calls, [call.id, number]]
            if not changes or await swap(state, changes, read.revision):
                return f"{name}/{number}", True

    async def series_of(self, call: ToolCall) -> str:
        """The name of the call's series, or of an earlier form's if only that one is stored."""
        names = [each.series for each in (call, *call.earlier_forms())]
        found = await existing_streams(self.app, [*map(state_name, names)]) if names[1:] else ()
        return next((name for name in names if state_name(name) in found), names[0])

    async def as_stored(self, run_id: str, call: ToolCall) -> ToolCall:
        """The form of the call that a business key's run has stored. Not in a workflow, which would record the read."""
        if in_workflow() or not any(call.earlier_forms()) or await self.runs.status(run_id) is None:
            return call
        try:
            stored = (await (await self.app.aio.get(run_id)).aio.describe()).get("arguments")
        except (surefoot.NotFound, surefoot.Conflict, surefoot.Blocked):  # sending says why
            return call
        return next((each for each in call.earlier_forms() if _normal(each.arguments) == stored), call)

    async def _first_unheard(self, name: str, series: Series, seen: Seen, delivering: set[str]) -> int:
        """The latest run, unless a turn that made the call several times was lost whole, and is being sent again."""
        first = series.latest
        for number in range(series.latest - 1, series.delivered, -1):
            outcome = await self.runs.settled(f"{name}/{number}")
            if f"{name}/{number}" in delivering or any(series.sightings(number, outcome, seen)):
                break
            if outcome is not None and outcome.error is None:  # to join one that was not applied would send it
                first = number
        return first

    async def _first_open_run(self, name: str, series: Series) -> tuple[str, Status | None]:
        """An earlier run that had failed and is being tried again by its own call; or else the latest, open or not."""
        for number in (*series.failed, series.latest):
            status = await self.runs.status(f"{name}/{number}")
            if status not in ENDED:
                break
        return f"{name}/{number}", status

    async def claimed(self, call: ToolCall) -> str | None:
        """The run that this very call has claimed, if any."""
        name = await self.series_of(call)
        number = (await self._read(name)).number_of(call.id)
        return f"{name}/{number}" if number else None

    async def find(self, call: ToolCall) -> str | None:
        """As `claimed`, for a call in a conversation's history, whose arguments may not be those that were sent."""
        if run_id := await self.claimed(call):
            return run_id
        for name in await self.app.aio.streams(prefix=state_name(call.prefix)):
            calls = (await self.app.state(name).aio.read()).value.get("calls", ())
            if number := Series(calls=calls).number_of(call.id):
                return f"{name.removeprefix(state_name(''))}/{number}"
        return None

    def _state(self, series: str) -> surefoot.State:
        return self.app.state(state_name(series))

    async def _read(self, series: str) -> Series:
        return Series.of((await self._state(series).aio.read()).value)

    # What the model has been told

    def delivered(self, run_id: str) -> Awaitable[None]:
        """The model has been given this run's outcome, so that the next identical call is a deliberate repeat."""
        self._delivering.add(run_id)  # at once: the repeat may come before the write is done
        return self._store_delivery(run_id)

    async def _store_delivery(self, run_id: str) -> None:
        name, _, number = run_id.rpartition("/")
        state = self._state(name)
        try:
            while True:
                read = await state.aio.read()
                series = Series.of(read.value)
                if not series.delivered < int(number) <= series.latest:
                    return
                if await swap(state, series.changes_for_delivery(int(number)), read.revision):
                    return
        finally:
            self._delivering.discard(run_id)

    async def undelivered(self, run_id: str) -> None:
        """The model never got it after all."""
        name, _, number = run_id.rpartition("/")
        state = self._state(name)
        while (read := await state.aio.read()).value.get("delivered") == int(number):
            await swap(state, {"delivered": int(number) - 1}, read.revision)

    async def is_told(self, run_id: str, seen: Seen | None = None) -> bool:
        """Whether the model has this settled run's outcome."""
        name, _, number = run_id.rpartition("/")
        is_being_delivered = run_id in self._delivering
        series = await self._read(name)
        if str(series.latest) != number:  # the series has moved on from it
            return True
        return series.needs_new_run(await self.runs.settled(run_id), seen, is_being_delivered)

    # Sending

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
            result = effect.once(run_id, _Sender(send, lookup), **_normal(call.arguments))
            return await self.runs.answer(run_id, result)
        finally:
            _sending.reset(token)
            self._awaited.remove(run_id)

    def is_awaited(self, run_id: str) -> bool:
        return run_id in self._awaited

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
