"""What the framework integrations share: the user's options for tools, and the stored form of a tool's result."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Collection, Coroutine, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, TypedDict, TypeVar

import surefoot
from surefoot.integrations._answers import Answer, do_not_retry
from surefoot.integrations._guard import Guard, Record, Send, ToolCall
from surefoot.integrations._lost_replies import raise_if_lost
from surefoot.integrations._series import Seen
from surefoot.integrations._tool_hold import ToolHold, refusal_error
from surefoot.integrations._unnamed import UnnamedRun

T = TypeVar("T")

APPLIED = "The call was applied. What it returned is not on record."

_TAG = "surefoot"
_SWITCHES = ("hold_tool", "hold_errors")
_NOT_FOR_TOOLS = {
    "heal": "a worker does the healing, and no worker has the tool. The next identical call settles what it can",
    "isolate": "a tool is called through its framework, which no subprocess has. Have the tool call `.once` of an "
    "@app.effect(isolate=True)",
}


class ToolOptions(TypedDict, total=False):
    """`key` and `lookup` are called with the tool's arguments. Those after are as for `@app.effect` and `.lookup`."""

    hold_tool: bool  # while a call is unknown, refuse the tool's other calls in that conversation
    hold_errors: bool  # an error that the tool reports is unknown too
    key: Callable[..., str]
    lookup: Callable[..., Any]
    settle: Any
    limit: Any
    dedupe_window: Any
    not_applied: Any
    declined: Any
    retries: int
    retry_if: Any
    backoff: Any
    deadline: Any
    timeout: Any
    grace: Any
    on_stall: Literal["wait", "retry", "cancel"]


class Tools:
    def __init__(
        self, app: surefoot.App | None, read_only: Collection[str], options: Mapping[str, ToolOptions] | None
    ) -> None:
        self.app = app_or_default(app)
        self.guard = Guard(self.app)
        self.read_only = _names(read_only)
        self._options = _checked(options or {})
        if limited := [name for name in sorted(self.read_only) if self._options.get(name, {}).get("limit")]:
            raise surefoot.Invalid(
                f"The tool {limited[0]!r} is read-only, so no limit= guards it. Have it call an @app.step(limit=...)."
            )

    def options(self, tool: str) -> dict[str, Any]:
        """Those under "*" hold for every tool."""
        return {**self._options.get("*", {}), **self._options.get(tool, {})}

    def is_effect(self, tool: str, *functions: object) -> bool:
        """False also for a function that is an effect already, and so has a guard and options of its own."""
        return tool not in self.read_only and not any(hasattr(each, "once") for each in functions)

    def business_key(self, call: ToolCall) -> str | None:
        key = self.options(call.tool).get("key")
        if key is None:
            return None
        try:
            run_id = _call_with(key, call.arguments)
        except Exception as error:
            raise surefoot.Invalid(f"{call.tool} was not called: its key function raised {error!r}.") from error
        if not isinstance(run_id, str) or not run_id:
            raise surefoot.Invalid(f"{call.tool} was not called: its key must be a non-empty string, not {run_id!r}.")
        return run_id

    def ambiguity(
        self, call: ToolCall, run: UnnamedRun | None, is_in_history: Callable[[ToolCall], bool]
    ) -> surefoot.Invalid | None:
        """The error that must stop the agent, if this call may or may not be another agent's. A key tells."""
        return run.refusal(call, is_in_history) if run and "key" not in self.options(call.tool) else None

    def raise_if_lost(self, tool: str, text: object, cause: BaseException | None = None) -> None:
        raise_if_lost(text, cause, hold_errors=self.options(tool).get("hold_errors", False))

    async def call(
        self, call: ToolCall, send: Send, seen: Seen, record: Record | None = None, told: set[str] | None = None
    ) -> Answer:
        """Afterwards, call `delivered`; or else keep in `told` the runs whose outcomes the model has got."""
        options = {name: value for name, value in self.options(call.tool).items() if name not in ("key", *_SWITCHES)}
        run_id = self.business_key(call)
        hold = self._hold(call, seen, told) if self.options(call.tool).get("hold_tool") else None
        if hold and (refusal := await self._refusal(hold, run_id, record)):
            return refusal
        find: Any = options.get("lookup")
        pauses: list[surefoot.NotApplied] = []
        may_have_queued = bool(options.get("limit"))

        async def attempt() -> Any:
            nonlocal may_have_queued
            if pauses:  # `retries` must not run the tool on past its question
                raise pauses[0]
            if hold and may_have_queued and (text := await hold.held_since()):
                raise surefoot.NotApplied(text, is_held=True)
            may_have_queued = False
            if hold:
                await hold.enter()
            try:
                return await send()
            except surefoot.NotApplied as error:
                pauses.extend([error] if is_pause(error) else [])
                raise

        async def lookup() -> Any:
            return await awaited(await in_thread(lambda: _call_with(find, call.arguments)))

        options["lookup"] = find and lookup
        if run_id:
            answer = await self.guard.send(run_id, await self.guard.as_stored(run_id, call), attempt, **options)
        else:
            answer = await self.guard.call(call, attempt, seen=seen, record=record, **options)
        return Answer("", error=refusal_error(str(answer.error))) if hasattr(answer.error, "is_held") else answer

    def _hold(self, call: ToolCall, seen: Seen, told: set[str] | None) -> ToolHold:
        async def is_told(run_id: str) -> bool:
            if "key" in self.options(call.tool):  # the key says whether this call is that one
                return True
            return await self.guard.is_told(run_id, seen) if told is None else run_id in told

        return ToolHold(self.guard, call, is_told, told)

    async def _refusal(self, hold: ToolHold, business_key: str | None, record: Record | None) -> Answer | None:
        async def check() -> str | None:
            return await hold.refusal(business_key or await self.guard.claimed(hold.call))

        if not surefoot.patched("surefoot.hold_tool"):  # the option may be newer than the run that is being replayed
            return None
        text = await (record(check) if record else check())
        return None if text is None else Answer("", error=refusal_error(text))

    async def delivered(self, answer: Answer, tool: str) -> None:
        if answer.run_id and "key" not in self.options(tool) and not is_pause(answer.error):
            await self.guard.delivered(answer.run_id)

    async def recall(self, call: ToolCall) -> Answer | None:
        """What came of a call that its conversation left open, sending nothing. None if the guard never sent it.

        While it is not settled, the answer's error says so.
        """
        try:
            run_id = self.business_key(call) or await self.guard.find(call)
            return await self.guard.runs.peek(run_id) if run_id else None
        except surefoot.Invalid:  # its key cannot be made
            return None
        except surefoot.OutcomeUnknown as unknown:
            return Answer("", error=unknown)
        except surefoot.Blocked as blocked:
            return Answer("", error=surefoot.OutcomeUnknown(do_not_retry(blocked)))


def pause(why: str, **facts: Any) -> surefoot.NotApplied:
    """Raise it if the tool has handed control back to its framework, which will call it again."""
    return surefoot.NotApplied(why, is_pause=True, **facts)


def is_pause(error: Exception | None) -> bool:
    return getattr(error, "is_pause", False)


def app_or_default(app: surefoot.App | None) -> surefoot.App:
    if app is not None and not isinstance(app, surefoot.App):
        found = f"{type(app).__module__}.{type(app).__qualname__}"
        raise surefoot.Invalid(f"The first argument must be a surefoot.App, not a {found}. Pass surefoot.App(store).")
    return app or surefoot.App()


def _names(read_only: Collection[str]) -> frozenset[str]:
    names = [read_only] if isinstance(read_only, str) else read_only
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise surefoot.Invalid(f"read_only= takes the names of tools, such as ['search'], but it is {read_only!r}.")
    return frozenset(names)


def _checked(options: Mapping[str, ToolOptions]) -> Mapping[str, ToolOptions]:
    """Refuse a wrong option now, not when a model first calls the tool."""
    if not isinstance(options, Mapping) or not all(
        isinstance(name, str) and isinstance(each, Mapping) for name, each in options.items()
    ):
        raise surefoot.Invalid(f"options= maps a tool's name to a dict of its options, but it is {options!r}.")
    for name, each in options.items():
        rest: dict[str, Any] = dict(each)
        for option in rest.keys() & _NOT_FOR_TOOLS:
            raise surefoot.Invalid(f"The tool {name!r} cannot have {option}=: {_NOT_FOR_TOOLS[option]}.")
        if unknown := rest.keys() - ToolOptions.__annotations__.keys():
            known = ", ".join(ToolOptions.__annotations__)
            raise surefoot.Invalid(f"The tool {name!r} has no option {unknown.pop()!r}. The options are: {known}.")
        for option in ("key", "lookup"):
            if not callable(function := rest.pop(option, str)):
                raise surefoot.Invalid(f"The {option} of {name!r} must be a function, but it is {function!r}.")
        for option in _SWITCHES:
            if not isinstance(switch := rest.pop(option, False), bool):
                raise surefoot.Invalid(f"The {option} of {name!r} must be True or False, but it is {switch!r}.")
        settle = rest.pop("settle", 0)
        surefoot.App().effect(name=name, **rest)(lambda **arguments: None).lookup(settle=settle)
    return options


def _call_with(function: Callable[..., T], arguments: Mapping[str, Any]) -> T:
    wanted = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
    return function(**{name: value for name, value in arguments.items() if takes_all or name in wanted})


def plain(value: Any) -> Any:
    """A result is stored as itself, so that a person can read it, and can supply one in the same form."""
    is_ambiguous = value is None or (isinstance(value, Mapping) and _TAG in value)
    return tagged("value", value) if is_ambiguous else value


def tagged(kind: str, content: Any) -> dict[str, Any]:
    """An outcome that is more than a result."""
    return {_TAG: kind, "content": content}


def unpack(answer: Answer) -> tuple[str, Any]:
    """The kind and content of an outcome: "value", "error" with a message for the model, or a tagged kind."""
    if answer.error is not None:
        return "error", f"{type(answer.error).__name__}: {answer.error}"
    if answer.lacks_result:
        return "value", APPLIED
    if isinstance(answer.value, dict) and answer.value.keys() == {_TAG, "content"}:
        return answer.value[_TAG], answer.value["content"]
    return "value", answer.value


def defaults(properties: Mapping[str, Any]) -> dict[str, Any]:
    """From the JSON schemas of a tool's parameters. To spell out a default does not make another call."""
    return {
        name: each["default"] for name, each in properties.items() if isinstance(each, Mapping) and "default" in each
    }


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def in_thread(function: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, a call that hangs holds up neither its loop's shutdown nor the process's exit."""
    return await asyncio.wrap_future(_start_thread(function))


def run_apart(work: Coroutine[Any, Any, T]) -> T:
    """Run it to its end on a thread of its own, as the caller's may be running an event loop."""
    return _start_thread(partial(asyncio.run, work)).result()


def _start_thread(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # an asyncio future refuses it, and would never be done
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future
