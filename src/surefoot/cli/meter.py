"""Progress of a long job, on standard error. It counts what is done, and guesses no percentage."""

import sys
import time

_QUIET_SECONDS = 1.0
_SECONDS_A_LINE = 5.0  # where it cannot be redrawn in place
_SECONDS_A_REDRAW = 0.2


class Meter:
    def __init__(self, verb: str, noun: str = "events") -> None:
        self._form = f"{verb} {{:,}} {noun}…"
        self._done = 0
        self._is_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + (_QUIET_SECONDS if self._is_terminal else _SECONDS_A_LINE)

    def __call__(self, more: int) -> None:
        self._done += more
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + (_SECONDS_A_REDRAW if self._is_terminal else _SECONDS_A_LINE)
            print(self._form.format(self._done), end="\r" if self._is_terminal else "\n", file=sys.stderr, flush=True)

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
