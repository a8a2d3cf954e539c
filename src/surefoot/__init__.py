"""Durable runs and guarded side effects for AI agents. Names that the reference does not list are private."""

import importlib
from typing import TYPE_CHECKING

from surefoot.api.app import App
from surefoot.api.inside import (
    aio,
    approval,
    continue_as_new,
    current,
    emit,
    now,
    patched,
    progress,
    sleep,
    spend,
    uuid,
    wait,
)
from surefoot.core.errors import (
    Blocked,
    Cancelled,
    Conflict,
    Error,
    Invalid,
    NoRun,
    NotApplied,
    NotFound,
    OutcomeUnknown,
    StepFailed,
    StoreError,
)
from surefoot.core.status import Status
from surefoot.core.streams import ANY, Event
from surefoot.core.updates import Update

if TYPE_CHECKING:
    from surefoot.api.handle import Handle
    from surefoot.api.streams.snapshot import Snapshot
    from surefoot.api.streams.state import State
    from surefoot.api.streams.stream import Stream
    from surefoot.core.report import Pending
else:
    _IMPORTED_ON_USE = {
        "Handle": "api.handle",
        "Pending": "core.report",
        "Snapshot": "api.streams.snapshot",
        "State": "api.streams.state",
        "Stream": "api.streams.stream",
    }

    def __getattr__(name: str) -> object:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        return getattr(importlib.import_module(f"surefoot.{_IMPORTED_ON_USE[name]}"), name)


__all__ = [
    "ANY",
    "App",
    "Blocked",
    "Cancelled",
    "Conflict",
    "Error",
    "Event",
    "Handle",
    "Invalid",
    "NoRun",
    "NotApplied",
    "NotFound",
    "OutcomeUnknown",
    "Pending",
    "Snapshot",
    "State",
    "Status",
    "StepFailed",
    "StoreError",
    "Stream",
    "Update",
    "aio",
    "approval",
    "continue_as_new",
    "current",
    "emit",
    "now",
    "patched",
    "progress",
    "sleep",
    "spend",
    "uuid",
    "wait",
]
