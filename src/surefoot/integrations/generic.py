"""Guards a plain tool function, for a framework that has no integration of its own. See docs/tool-calls.md.

Such a framework gives no call id, and may start its agent afresh after a crash. So a call is known by its arguments
and by how many identical calls this guard has answered: a restarted agent meets the runs of its first try, in order.
"""

import functools
import inspect
import itertools
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, Unpack, overload
from weakref import WeakKeyDictionary

import msgspec

import surefoot
from surefoot.integrations import _tools
from surefoot.integrations._answers import HELD, Answer, do_not_retry
from surefoot.integrations._guard import Send, ToolCall
from surefoot.integrations._tools import ToolOptions, Tools
from surefoot.integrations._where import in_a_body, in_workflow

__all__ = ["guard"]

F = TypeVar("F", bound=Callable[..., Any])
Conversation = str | Callable[[], str]

log = logging.getLogger("surefoot.tools")

_REMEMBERED_CONVERSATIONS = 10_000  # one that is forgotten is as after a restart, which repeats nothing


@overload
def guard(
    fn: F,
    /,
    *,
    conversation: Conversation,
    app: surefoot.App | None = None,
    name: str | None = None,
    ignore: Collection[str] = (),
    on_hold: Literal["tell", "raise"] = "tell",
    **options: Unpack[ToolOptions],
) -> F: ...
@overload
def guard(
    *,
    conversation: Conversation,
    app: surefoot.App | None = None,
    name: str | None = None,
    ignore: Collection[str] = (),
    on_hold: Literal["tell", "raise"] = "tell",
    **options: Unpack[ToolOptions],
) -> Callable[[F], F]: ...
def guard(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    conversation: Conversation,
    app: surefoot.App | None = None,
    name: str | None = None,
    ignore: Collection[str] = (),
    on_hold: Literal["tell", "raise"] = "tell",
    **options: Unpack[ToolOptions],
) -> Any:
    """Make each call of a tool function an effect. The signature and the docstring are kept.

    While a call is unknown in a conversation, the tool is held there whatever its arguments, and returns a text that
    tells the model not to retry. `conversation` is a name, or a function that gives the current one. `ignore` names
    the parameters that the framework fills in.
    """

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        tool = _Tool(fn, conversation, app, name, ignore, on_hold, options)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await tool.answer(tool.call_of(args, kwargs), lambda: fn(*args, **kwargs))

        def blocking(*args: Any, **kwargs: Any) -> Any:
            send = functools.partial(_tools.in_thread, lambda: fn(*args, **kwargs))
            return _tools.run_apart(tool.answer(tool.call_of(args, kwargs), send))

        return functools.wraps(fn)(awaited if inspect.iscoroutinefunction(fn) else blocking)

    return decorate if fn is None else decorate(fn)


@dataclass
class _Memory:
    """What this guard has done in one conversation."""

    taken: dict[str, set[int]] = field(default_factory=dict)  # by series: the repeats answered, or being answered
    told: set[str] = field(default_factory=set)  # runs whose outcomes it has passed on


class _Tool:
    def __init__(
        self,
        fn: Callable[..., Any],
        conversation: Conversation,
        app: surefoot.App | None,
        name: str | None,
        ignore: Collection[str],
        on_hold: str,
        options: ToolOptions,
    ) -> None:
        if not inspect.isroutine(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise surefoot.Invalid(
                f"guard() takes a function that returns its result, but got {fn!r}. Put the framework's @tool above it."
            )
        if hasattr(fn, "once"):
            raise surefoot.Invalid(f"{fn.__name__} is an effect already. Guard the plain function, with key= for id=.")
        if on_hold not in ("tell", "raise"):
            raise surefoot.Invalid(f"on_hold must be 'tell' or 'raise', but it is {on_hold!r}.")
        self._name = fn.__name__ if name is None else name
        self._signature = inspect.signature(fn)
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        if unknown := self._ignored - self._signature.parameters.keys():
            raise surefoot.Invalid(f"{self._name} has no parameter {min(unknown)!r} to ignore.")
        self._conversation = conversation if callable(conversation) else _checked(conversation)
        self._raises = on_hold == "raise"
        self._tools = Tools(app, (), {self._name: {"hold_tool": True, **options}})
        self._memories: OrderedDict[str, _Memory] = OrderedDict()
        self._in_steps: WeakKeyDictionary[object, OrderedDict[str, _Memory]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolCall:
        if in_workflow():
            raise surefoot.Invalid(
                f"{self._name} was not called: its agent runs in a workflow's own code, where its model's requests "
                "would be made again on every replay. Run the agent in a step."
            )
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if name not in (*self._ignored, "self"):
                named |= (
                    value if self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
                )
        conversation = _checked(self._conversation()) if callable(self._conversation) else self._conversation
        data = {name: self._as_data(name, value) for name, value in named.items()}
        unset = [each.name for each in self._signature.parameters.values() if _is_at_its_default(each, named)]
        return ToolCall(conversation, self._name, data, defaults={name: data[name] for name in unset})

    def _as_data(self, name: str, value: object) -> Any:
        try:
            return msgspec.to_builtins(value, enc_hook=_dumped, str_keys=True, order="deterministic")
        except TypeError as error:
            raise surefoot.Invalid(
                f"{self._name} was not called: its argument {name!r} cannot be stored ({error}). If the framework "
                f"fills it in, pass ignore=[{name!r}]."
            ) from None

    async def answer(self, call: ToolCall, invoke: Send) -> Any:
        returned: list[Any] = []

        async def send() -> Any:
            returned.append(await invoke())
            return _tools.plain(returned[-1])

        memory, repeat = self._begin(call)
        answer: Answer | None = None
        try:
            answer = await self._tools.call(
                replace(call, id=f"repeat {repeat}"), send, lambda *_: True, told=memory.told
            )
        except HELD as held:
            return self._tell(held)
        finally:
            if answer is None or isinstance(answer.error, surefoot.OutcomeUnknown):
                memory.taken[call.series].discard(repeat)  # the next identical call is this one again
        if isinstance(answer.error, surefoot.Error) and not answer.run_id:
            return self._tell(answer.error)
        if answer.error is not None:
            raise answer.error
        memory.told.add(answer.run_id)
        return returned[-1] if returned else _tools.unpack(answer)[1]

    def _begin(self, call: ToolCall) -> tuple[_Memory, int]:
        with self._lock:
            # A step that is tried again, or rewound, starts its agent afresh, as a restart does.
            memories = self._in_steps.setdefault(surefoot.current(), OrderedDict()) if in_a_body() else self._memories
            memory = memories.setdefault(call.conversation, _Memory())
            memories.move_to_end(call.conversation)
            if len(memories) > _REMEMBERED_CONVERSATIONS:
                memories.popitem(last=False)
            taken = memory.taken.setdefault(call.series, set())
            taken.add(repeat := next(number for number in itertools.count(1) if number not in taken))
        return memory, repeat

    def _tell(self, error: surefoot.Error) -> str:
        """Frameworks hide an exception's message from the model, or add an invitation to try again."""
        if self._raises:
            raise error
        text = str(error) if isinstance(error, surefoot.Conflict) else do_not_retry(error)
        log.warning("%s", text if text.isprintable() else ascii(text))
        return text


def _is_at_its_default(parameter: inspect.Parameter, named: dict[str, Any]) -> bool:
    return parameter.name in named and named[parameter.name] == parameter.default


def _checked(conversation: object) -> str:
    if not isinstance(conversation, str) or not conversation:
        raise surefoot.Invalid(
            f"A conversation is named by a non-empty string, such as a ticket's id, not {conversation!r}."
        )
    return conversation


def _dumped(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it is a {type(value).__name__}")
    return value.model_dump(mode="json")
