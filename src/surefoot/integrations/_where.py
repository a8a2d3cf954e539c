"""Where the calling code is: in a workflow's own code, in the body of a step or an effect, or outside any run."""

import uuid
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import surefoot

transactions: WeakSet[object] = WeakSet()  # the attempts that are bodies of `transaction`, as `current` gives them
_tokens: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def current() -> Any:
    """As `surefoot.current()`, but None outside any run."""
    try:
        return surefoot.current()
    except surefoot.NoRun:
        return None


def in_workflow() -> bool:
    return (here := current()) is not None and here.in_workflow


def in_a_body() -> bool:
    """A step or an effect may be tried again, with its agent's conversation from the start."""
    return (here := current()) is not None and bool(here.run_id) and not here.in_workflow


def attempt() -> tuple[str, str] | None:
    """In a body: its key, and a token for this attempt. Numbers will not do, since a kill can leave one unrecorded."""
    return (current().key, _tokens.setdefault(current(), uuid.uuid4().hex[:12])) if in_a_body() else None
