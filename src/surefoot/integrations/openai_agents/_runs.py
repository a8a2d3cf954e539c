"""The run of an agent that the calling code is in. The SDK's hooks act only where there is one."""

import contextlib
import uuid
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from agents import Agent, OpenAIConversationsSession, RunState

import surefoot
from surefoot.integrations import _tools
from surefoot.integrations._answers import HELD, Answer
from surefoot.integrations._guard import Send, ToolCall
from surefoot.integrations._steps import Steps
from surefoot.integrations._tools import Tools
from surefoot.integrations._unnamed import UnnamedRun
from surefoot.integrations._where import in_a_body, in_workflow

_current: ContextVar["AgentRun | None"] = ContextVar("surefoot.openai_agents", default=None)


def current_run() -> "AgentRun | None":
    return _current.get()


@dataclass
class _Turn:
    """The model's latest request."""

    stamp: str  # tells its calls from those of other turns, since some models use the same call ids in each
    number: int = 0
    input: Any = ()
    resumed: Collection[str] | None = None  # its calls' ids, if it is from a state: another state may have its stamp


@dataclass(frozen=True)
class AgentRun:
    """One `Runner.run`. Those that it starts, for an agent tool or a guardrail, share its conversation."""

    tools: Tools
    hosted: Tools  # guards the model requests in which hosted tools can act
    steps: Steps
    conversation: str
    unnamed: UnnamedRun | None = None
    id: str = ""
    turn: _Turn = field(default_factory=lambda: _Turn(""))
    answered: dict[str, tuple[Answer, str]] = field(default_factory=dict)  # by call id, with the tool's name
    held: list[Exception] = field(default_factory=list)
    calling: str | None = None  # the id of the agent tool's call that this code is in
    sending: str | None = None  # the name of the tool whose effect this code is in

    def inner(self, input: object) -> "AgentRun":
        id = f"{self.id}/{self.calling}" if self.calling else surefoot.uuid().hex[-12:]
        turn = _resumed_turn(input) if isinstance(input, RunState) else _Turn(id)
        answered = {} if in_a_body() else self.answered
        return replace(self, id=id, turn=turn, answered=answered, calling=None, sending=None)

    @contextlib.contextmanager
    def entered(self, **changes: Any) -> Iterator[None]:
        token = _current.set(replace(self, **changes))
        try:
            yield
        finally:
            _current.reset(token)

    @contextlib.asynccontextmanager
    async def finishing(self) -> AsyncIterator[None]:
        """The conversation keeps a tool's outcome for certain only if the run returns."""
        try:
            yield
        except Exception:
            self.stop_if_held()  # rather than the error that the SDK made of it
            raise
        self.stop_if_held()

        async def mark() -> None:
            for answer, tool in self.answered.values():
                await self.tools.delivered(answer, tool)

        if self.answered:
            await self.steps.run("surefoot.delivered", self.conversation, mark)
            if self.unnamed:
                self.unnamed.delivered()

    def stop_if_held(self) -> None:
        """The SDK turns some tools' exceptions into text, which the model must not get for an unknown outcome."""
        if self.held:
            raise self.held[0] from None

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        try:
            yield
        except HELD as error:
            self.held.append(error)
            raise

    def begin_turn(self, input: Any) -> None:
        self.stop_if_held()
        turn = self.turn
        turn.number, turn.input, turn.resumed = turn.number + 1, input, None
        turn.stamp = f"{self.id}:{turn.number}"

    def place(self, *within: object) -> list[Any]:
        return [self.id, self.turn.number, *within]

    async def effect(
        self,
        tool: str,
        arguments: Mapping[str, Any],
        call_id: str,
        send: Send,
        defaults: Mapping[str, Any] | None = None,
    ) -> Answer:
        async def sending() -> Any:
            with self.entered(sending=tool):
                return await send()

        call = ToolCall(
            self.conversation, tool, arguments, f"{call_id}@{self.turn.stamp}", call_id or None, defaults or {}
        )
        if refusal := self.tools.ambiguity(call, self.unnamed, lambda earlier: bool(self._items(earlier.model_id))):
            self.held.append(refusal)
            raise refusal
        with self.holding():
            answer = await self.tools.call(call, sending, self._seen, partial(self.steps.claim, self.place(call_id)))
        self.answered[call.id or ""] = answer, tool
        return answer

    def _seen(self, call_id: str, outcome: Answer | None) -> bool | None:
        """An output that is not the tool's own may have been patched in for a dangling call."""
        sdk_id, _, stamp = call_id.rpartition("@")
        is_of_this_turn = stamp == self.turn.stamp and (self.turn.resumed is None or sdk_id in self.turn.resumed)
        if call_id in self.answered or is_of_this_turn:
            return True
        if outcome is None:
            return False
        content = _tools.unpack(outcome)[1]
        forms = [
            str(content),
            [{"type": "input_text", "text": content.get("text")}] if isinstance(content, dict) else 0,
        ]
        return any(each.get("output") in forms for each in self._items(sdk_id)) or None

    def _items(self, sdk_id: str | None) -> list[Mapping[str, Any]]:
        """Those of the model's latest request that are about this call."""
        return [each for each in self.turn.input if isinstance(each, Mapping) and each.get("call_id", "") == sdk_id]


def conversation_of(agent: Agent[Any], input: object, kwargs: Mapping[str, Any]) -> tuple[str, UnnamedRun | None]:
    config = kwargs.get("run_config")
    group = config.get("group_id") if isinstance(config, Mapping) else getattr(config, "group_id", None)
    if named := group or kwargs.get("conversation_id"):
        return str(named), None
    session = kwargs.get("session")
    # A session that OpenAI keeps gets its id at first use, which a replay does not make.
    if session is not None and not isinstance(session, OpenAIConversationsSession):
        return str(session.session_id), None
    if in_workflow() or in_a_body():
        context = kwargs.get("context")
        if isinstance(input, RunState):
            context = context or (input._context and input._context.context)
            input = input._original_input
        unnamed = UnnamedRun("run_config.group_id", agent.name, agent.instructions, input, context)
        return surefoot.current().run_id, unnamed
    return uuid.uuid4().hex, None


def _resumed_turn(state: RunState[Any]) -> _Turn:
    """The calls that a state has left open must have the same ids, however often it is resumed."""
    last = state._model_responses[-1:]
    stamp = f"resumed:{state._current_turn}:{''.join(each.response_id or '' for each in last)}"
    items = [item for each in last for item in each.to_input_items()]
    return _Turn(stamp, resumed=[str(item.get("call_id")) for item in items])
