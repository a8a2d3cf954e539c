"""`asyncio.run` turns Ctrl-C into a cancel like any other. This tells the two apart, by seeing the signal itself."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_FRESH_SECONDS = 1.0


class _Listener:
    """A handler of SIGINT that notes the time, and calls the one that it replaced."""

    def __init__(self, replaced: Callable[[int, Any], Any]) -> None:
        self.replaced = replaced
        self.users = 0
        self.heard_at = -1.0

    def __call__(self, number: int, frame: Any) -> Any:
        self.heard_at = time.monotonic()
        return self.replaced(number, frame)


@contextlib.contextmanager
def listening() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether Ctrl-C has just been pressed, and not before this block began."""
    handler: Any = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    # The default handler raises `KeyboardInterrupt`, and cancels nothing.
    if not (is_main and callable(handler)) or handler is signal.default_int_handler:
        yield lambda: False
        return
    listener = handler if isinstance(handler, _Listener) else _Listener(handler)
    replaced, began = listener.replaced, time.monotonic()
    listener.users += 1
    try:
        if listener is not handler:
            signal.signal(signal.SIGINT, listener)
        yield lambda: listener.heard_at >= max(began, time.monotonic() - _FRESH_SECONDS)
    finally:
        listener.users -= 1
        if not listener.users and signal.getsignal(signal.SIGINT) is listener:
            with contextlib.suppress(ValueError):  # the collector may close the caller's task on another thread
                signal.signal(signal.SIGINT, replaced)
