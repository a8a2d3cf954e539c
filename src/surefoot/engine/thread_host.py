"""A thread that is blocked in a call. While it waits, it does the call's own work, which spares a thread switch."""

from collections import deque

from surefoot.core.messages import Deliver, Refuse
from surefoot.engine.promise import Promise
from surefoot.engine.system import System, Task


class ThreadHost:
    __slots__ = ("_inbox", "_woken")

    def __init__(self) -> None:
        self._inbox: deque[Deliver | Refuse | Task] = deque()
        self._woken: Promise[None] | None = None

    def put(self, item: Deliver | Refuse | Task) -> None:
        """From any thread: the call's answer, or work to do meanwhile."""
        self._inbox.append(item)
        if (woken := self._woken) is not None:
            woken.settle()

    def wait(self, system: System) -> Deliver | Refuse:
        inbox = self._inbox
        while True:
            if not inbox:
                woken = self._woken = Promise()
                if not inbox:
                    system.wait(woken)
                continue
            item = inbox.popleft()
            if not callable(item):
                return item
            item()
