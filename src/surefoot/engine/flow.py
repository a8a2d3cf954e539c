"""Flows: logic that is written once and serves blocking callers, awaiting callers and background work alike.

A flow is an `async def` that awaits only a `Promise`, an `Either` or another flow. It needs no event loop:

- `block` runs it on the calling thread, which also does any disk work itself, saving a hand-over;
- `drive` runs it in an asyncio task, and sends disk work to other threads;
- `launch` runs it in the background, on whichever thread resolves its promises. Such a flow must never block.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Generic, ParamSpec, TypeVar

from surefoot.core.errors import StoreError
from surefoot.engine import system
from surefoot.engine.context import note_store_fault
from surefoot.engine.loop_queue import queue_for
from surefoot.engine.promise import Promise

T = TypeVar("T")
P = ParamSpec("P")
__all__ = ["Either", "Flow", "Promise", "awaitable", "block", "blocking", "drive", "first", "launch", "offload"]

Flow = Coroutine[Any, Any, T]


class Either(Generic[T]):
    """The rare step that blocking and awaiting callers must take differently. Not for launched flows."""

    __slots__ = ("awaited", "blocking")

    def __init__(self, blocking: Callable[[], T], awaited: Callable[[], Awaitable[T]]) -> None:
        self.blocking = blocking
        self.awaited = awaited

    def __await__(self) -> Generator[Any, Any, T]:
        return (yield self)  # type: ignore[no-any-return]


async def first(*promises: Promise[Any], timeout: float | None = None, clock: system.System | None = None) -> None:
    """Wait until one of the promises is settled, or the time is up."""
    woken: Promise[None] = Promise()
    wake = woken.settle
    timer = None if timeout is None else (clock or system.current).later(timeout, wake)
    for promise in promises:
        promise.then(wake)
    try:
        await woken
    finally:
        if timer is not None:
            timer.cancel()
        for promise in promises:
            promise.forget(wake)


def offload(work: Callable[[], T], clock: system.System) -> Promise[T]:
    """Blocking work: a blocking caller does it itself, and any other has it done on a thread."""
    promise: Promise[T] = Promise(lambda inline: run() if inline else clock.offload(run))

    def run() -> None:
        try:
            value = work()
        except Exception as error:
            promise.settle(None, error)
        else:
            promise.settle(value)

    return promise


def block(flow: Flow[T], clock: system.System | None = None) -> T:
    advance: Callable[[Any], Any] = flow.send
    value: Any = None
    while True:
        try:
            step = advance(value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        except StoreError as error:
            note_store_fault(error)
            raise
        advance, value = flow.send, None
        try:
            if type(step) is Either:
                value = step.blocking()
            elif not step.begin(True).done:
                (clock or system.current).wait(step)
        except BaseException as error:
            advance, value = flow.throw, error


async def drive(flow: Flow[T]) -> T:
    advance: Callable[[Any], Any] = flow.send
    value: Any = None
    while True:
        try:
            step = advance(value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        except StoreError as error:
            note_store_fault(error)
            raise
        advance, value = flow.send, None
        try:
            if type(step) is Either:
                value = await step.awaited()
            else:
                await _settled(step.begin())
        except BaseException as error:
            advance, value = flow.throw, error


def _settled(promise: Promise[Any]) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    post = queue_for(loop).post
    promise.then(lambda: post(lambda: None if future.done() else future.set_result(None)))
    return future


def launch(flow: Flow[T]) -> Promise[T]:
    launched = _Launched(flow)
    launched.resume()
    return launched


class _Launched(Promise[T]):
    __slots__ = ("flow",)

    def __init__(self, flow: Flow[T]) -> None:
        Promise.__init__(self)
        self.flow = flow

    def resume(self) -> None:
        try:
            while (step := self.flow.send(None)).begin().done:
                pass
        except StopIteration as stop:
            outcome: tuple[Any, BaseException | None] = (stop.value, None)
        except BaseException as error:
            outcome = (None, error)
        else:
            step.then(self.resume)
            return
        self.settle(*outcome)


def _with_public_name(make_flow: Callable[P, Flow[T]]) -> Callable[P, Flow[T]]:
    """Python's own error for wrong arguments names this function."""
    if make_flow.__qualname__ == make_flow.__name__:  # any other begins with the user's own name
        make_flow.__qualname__ = make_flow.__name__.lstrip("_")
    return make_flow


def blocking(make_flow: Callable[P, Flow[T]]) -> Callable[P, T]:
    """The blocking form of a flow, as a public function or method."""

    @functools.wraps(_with_public_name(make_flow))
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return block(make_flow(*args, **kwargs))

    return call


def awaitable(make_flow: Callable[P, Flow[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The form of a flow that asyncio can await."""

    @functools.wraps(_with_public_name(make_flow))
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await drive(make_flow(*args, **kwargs))

    return call
