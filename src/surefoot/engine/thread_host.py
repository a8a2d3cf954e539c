"""A thread that is blocked in a call. While it waits, it does the call's own work, which spares a thread switch."""

from msgspec import Struct

from surefoot.core.messages import Deliver, Refuse
from surefoot.engine.promise import Promise
from surefoot.engine.system import System, Task


class ThreadHost(Struct):
    _inbox: list[Deliver | Refuse | Task] = []
    _woken: Promise[None] | None = None

    def put(self, item: Deliver | Refuse | Task) -> None:
        """From any thread: the call's answer, or work to do meanwhile."""
        self._inbox.append(item)
        if self._woken is not None:
            self._woken.settle()

    def wait(self, system: System) -> Deliver | Refuse:
        inbox = self._inbox
        while True:
            if not inbox:
                woken = self._woken = Promise()
                if not inbox:
                    system.wait(woken)
                continue
            item = inbox.pop(0)
            if not callable(item):
                return item
            item()
