"""A semaphore that loses no permit to Ctrl-C.

Python raises a signal's exception on entering a function, at the end of a loop, and after a call returns. So with an
ordinary lock, `acquire()` can succeed and still raise, and its caller cannot tell whether to release. A `Permit`
always knows, and releasing it twice is harmless, so an interrupted clean-up can simply be run again.
"""

import queue

from msgspec import Struct


class Permits:
    def __init__(self, count: int) -> None:
        self._free: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(count):
            self._free.put(None)

    def new(self) -> "Permit":
        return Permit(self._free)


class Permit(Struct, gc=False):
    _free: queue.SimpleQueue[None]
    _held: list[None] = []

    @property
    def is_held(self) -> bool:
        return bool(self._held)

    def acquire(self, timeout: float) -> bool:
        try:
            self._held.extend(map(self._free.get, (True,), (timeout,)))  # taken and noted within one call into C
        except queue.Empty:
            return False
        return True

    def release(self) -> None:
        if self._held:
            del self._held[0]  # not `pop`, which is a call
            self._free.put(None)
