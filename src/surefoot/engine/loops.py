"""What an event loop is about to do. No loop publishes that, so this is the one place that looks inside them.

Each function gives the contexts of the callbacks, or None for a kind of loop that it does not know.
"""

import asyncio
import gc
from collections import deque
from contextvars import Context
from typing import Any


def ready(loop: Any) -> list[Context] | None:
    """Callbacks that will run in the next turn."""
    if isinstance(loop, asyncio.BaseEventLoop):
        return [handle._context for handle in loop._ready.copy()]  # type: ignore[attr-defined]
    queues = _held_by_uvloop(loop, deque)
    return None if queues is None else _contexts([handle for queue in queues for handle in queue.copy()])


def timers(loop: Any) -> list[Context] | None:
    if isinstance(loop, asyncio.BaseEventLoop):
        return [timer._context for timer in loop._scheduled.copy() if not timer.cancelled()]  # type: ignore[attr-defined]
    sets = _held_by_uvloop(loop, set)
    if sets is None:
        return None
    return _contexts([each for members in sets for each in members.copy() if type(each).__name__ == "TimerHandle"])


def _held_by_uvloop(loop: object, kind: type) -> list[Any] | None:
    """Its fields are compiled, and only the garbage collector lists them."""
    if not any(each.__module__ == "uvloop.loop" for each in type(loop).__mro__):
        return None
    return [each for each in gc.get_referents(loop) if type(each) is kind]


def _contexts(handles: list[Any]) -> list[Context]:
    return [each for each in gc.get_referents(*handles) if type(each) is Context]
