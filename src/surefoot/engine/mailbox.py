"""A queue with no thread of its own: whoever posts to an idle mailbox drains it.

A thread that is already draining one mailbox only notes that another needs it, and gets to that next. So a message
that passes through a chain of runs makes a loop, not a recursion.
"""

import threading
from collections import deque
from collections.abc import Callable

from surefoot.engine.system import Task, run_guarded


class _Thread(threading.local):
    def __init__(self) -> None:
        self.work = _Work()


class _Work:
    __slots__ = ("afterwards", "is_running", "tasks")

    def __init__(self) -> None:
        self.is_running = False
        self.tasks: deque[Task] = deque()
        self.afterwards: deque[Task] = deque()

    def finish(self) -> None:
        """Run what the drains on this thread have left for it."""
        try:
            self.is_running = True
            while self.tasks:
                run_guarded(self.tasks.popleft())
        finally:
            self.is_running = False
            if self.tasks:  # Ctrl-C
                self.finish()
        while self.afterwards:
            self.afterwards.popleft()()


_thread = _Thread()


def next_on_this_thread(task: Task) -> None:
    """From inside a drain: run a task that never blocks, once the mailbox is free again."""
    _thread.work.tasks.append(task)


def last_on_this_thread(task: Task) -> None:
    """From inside a drain: run a task that may block or enter the program's code, once every drain is over."""
    _thread.work.afterwards.append(task)


class Mailbox:
    def __init__(
        self, handle: Callable[[object], None], emptied: Callable[[bool], None], failed: Callable[[BaseException], None]
    ) -> None:
        """One thread at a time is in `handle`, `emptied` or `failed`. That is called if one of the others raises."""
        self._handle = handle
        self._emptied = emptied
        self._failed = failed
        self._items: deque[object] = deque()
        self._holder: dict[None, object] = {}  # unlike a lock, it can say who took it if Ctrl-C comes just then

    def post(self, item: object, may_block: bool = False) -> None:
        """`may_block` is passed on to `emptied`, if this thread is the one that drains."""
        self._items.append(item)
        work = _thread.work
        if work.is_running:
            work.tasks.append(self._drain)
            return
        try:
            work.is_running = True
            self._drain(may_block)
        finally:
            work.is_running = False
            if work.tasks or work.afterwards:
                work.finish()

    @property
    def is_idle(self) -> bool:
        """Whether all that was posted has been handled."""
        return not (self._items or self._holder)

    @property
    def is_stranded(self) -> bool:
        """Whether an item may have been left behind by a thread that was interrupted."""
        return bool(self._items) and not self._holder

    def _drain(self, may_block: bool = False) -> None:
        items, holder, token = self._items, self._holder, object()
        while items:
            try:
                if holder.setdefault(None, token) is not token:
                    return
                while items:
                    self._handle(items.popleft())
                self._emptied(may_block)
            except BaseException as error:
                if holder.get(None) is token:
                    self._failed(error)
                if not isinstance(error, Exception):
                    raise
            finally:
                if holder.get(None) is token:
                    del holder[None]
