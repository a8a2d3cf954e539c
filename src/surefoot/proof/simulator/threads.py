"""Real threads in lockstep: one runs at a time, and only when the main thread gives it a turn."""

import contextlib
import contextvars
import sys
import threading
import traceback

from surefoot.engine.system import Task

_LONGEST_TURN = 60.0  # real seconds


class Ended(BaseException):
    """Unwinds a thread that is still blocked when its simulation ends."""


class Stuck(BaseException):
    """A thread blocked on something that the simulator does not control, such as a lock that another one holds."""


class Thread:
    """Runs one task after another. A turn lasts until the task ends or calls `pause`."""

    def __init__(self) -> None:
        self._task: Task | None = None
        self._error: BaseException | None = None
        self._is_unwinding = False
        self._turn_began, self._turn_ended = threading.Lock(), threading.Lock()
        self._turn_began.acquire()
        self._turn_ended.acquire()
        self._thread = threading.Thread(target=self._serve, name="surefoot simulated", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return self._task is None

    def assign(self, task: Task) -> None:
        self._task = task

    def take_turn(self) -> None:
        """Raises what the task raised."""
        self._turn_began.release()
        if not self._turn_ended.acquire(timeout=_LONGEST_TURN):
            raise Stuck("".join(traceback.format_stack(sys._current_frames()[self._thread.ident or 0])))
        if error := self._error:
            self._error = None
            raise error

    def pause(self) -> None:
        if not self._is_unwinding:
            self._turn_ended.release()
            self._turn_began.acquire()
        if self._is_unwinding:
            raise Ended

    def unwind(self) -> None:
        self._is_unwinding = True
        with contextlib.suppress(Ended, Exception):
            self.take_turn()

    def exit(self) -> None:
        self._turn_began.release()

    def _serve(self) -> None:
        while self._turn_began.acquire() and self._task is not None:
            try:
                contextvars.Context().run(self._task)
            except BaseException as error:
                self._error = error
            self._task = None
            self._turn_ended.release()


class Threads:
    """The threads of one simulated process."""

    def __init__(self) -> None:
        self.current: Thread | None = None  # None while the main thread runs
        self._all: list[Thread] = []

    def start(self, task: Task) -> None:
        thread = next((each for each in self._all if each.is_idle), None)
        if thread is None:
            self._all.append(thread := Thread())
        thread.assign(task)
        self.resume(thread)

    def resume(self, thread: Thread) -> None:
        self.current = thread
        try:
            thread.take_turn()
        finally:
            self.current = None

    def end(self) -> None:
        for thread in self._all:
            if not thread.is_idle:
                self.current = thread
                thread.unwind()
            thread.exit()
        self.current, self._all = None, []
