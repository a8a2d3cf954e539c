"""Helpers for testing programs that use Surefoot."""

import contextlib
from collections.abc import Iterator

from surefoot.proof.clock import VirtualClock
from surefoot.proof.provider import MockProvider
from surefoot.runtime import seam

__all__ = ["MockProvider", "VirtualClock", "virtual_clock"]


@contextlib.contextmanager
def virtual_clock() -> Iterator[VirtualClock]:
    """Stores that an app first uses inside this block run on a clock that moves only by `advance`."""
    clock = VirtualClock()
    with seam.installed(clock):
        yield clock
