"""Tells a definition that is being run again, by a reload or a notebook's cell, from a second one of the same name."""

import sys
import types
from typing import NamedTuple


class Origin(NamedTuple):
    name: tuple[object, object]  # the definition's module and qualified name
    module: object  # the module whose top-level code was running
    code: types.CodeType | None  # that code, which is compiled or loaded anew for each run of it

    def replaces(self, earlier: "Origin") -> bool:
        is_same_place = (self.name, self.module) == (earlier.name, earlier.module)
        return is_same_place and self.code is not None and earlier.code is not None and self.code is not earlier.code


def origin(defined: object) -> Origin:
    """Call this while the function or class is being declared."""
    name = (getattr(defined, "__module__", None), getattr(defined, "__qualname__", None))
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return Origin(name, frame and frame.f_globals.get("__name__"), frame.f_code if frame else None)
