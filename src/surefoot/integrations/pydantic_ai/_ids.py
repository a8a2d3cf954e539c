"""The ids of an agent's run and conversation, where the program gives none."""

import itertools
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import surefoot
from surefoot.api.for_integrations import new_agent_run_id
from surefoot.integrations._where import in_a_body, in_workflow

_numbers: WeakKeyDictionary[object, Iterator[int]] = WeakKeyDictionary()  # of the agents' runs in an attempt


def new_run_id() -> str | None:
    if not in_a_body():
        return _first_id() if in_workflow() else None
    number = next(_numbers.setdefault(surefoot.current(), itertools.count(1)))
    return _first_id() + f".{number}" * (number > 1)


def conversation_id(run_id: str) -> str:
    """A body's agents share one, since its next attempt may start them in another order."""
    return _first_id() if in_a_body() and run_id.startswith(_first_id()) else run_id


def is_shared(conversation: str | None) -> bool:
    return in_a_body() and conversation == _first_id()


def _first_id() -> str:
    """In a body nothing is recorded, but this is the same for each attempt."""
    return f"{surefoot.current().run_id}:{new_agent_run_id()[-12:]}"
