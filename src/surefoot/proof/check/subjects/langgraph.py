"""A LangGraph checkpointer, under a graph of one node that folds each event. A thread is a tenant's stream."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import msgspec
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import START, StateGraph

from surefoot.core.streams import Event
from surefoot.proof.check.projection import Fold
from surefoot.proof.check.writes import compared_fields


def default_maker() -> Callable[[Path], Any]:
    from langgraph.checkpoint.sqlite import SqliteSaver

    return lambda folder: SqliteSaver.from_conn_string(str(folder / "checkpoints.db"))


class _State(TypedDict, total=False):
    event: dict[str, Any]
    value: Any
    revision: int


class Adapter:
    unsupported: ClassVar = {
        "duplicate": "a checkpointer has no event ids, and leaves duplicates to the application",
        "stale": "a write from an older checkpoint forks the thread, by design",
        "gap": "a write to a checkpointer states no position",
    }

    def __init__(self, make: Callable[[Path], Any], folder: Path, fold: Fold) -> None:
        def apply(state: _State) -> _State:
            value = fold(state.get("value", fold.initial), Event(**state["event"]))
            return {"value": value, "revision": state.get("revision", 0) + 1}

        self._closing, saver = contextlib.ExitStack(), make(folder)
        if not isinstance(saver, BaseCheckpointSaver):  # as `from_conn_string` gives it
            saver = self._closing.enter_context(saver)
        elif connection := getattr(saver, "conn", None):
            self._closing.callback(connection.close)
        self._initial = fold.initial
        self._graph: Any = StateGraph(_State).add_node(apply).add_edge(START, "apply").compile(saver)

    def append(self, tenant: str, stream: str, event: Event) -> bool:
        self._graph.invoke({"event": compared_fields(event)}, _thread(tenant, stream), durability="sync")
        return True

    def events(self, tenant: str, stream: str) -> list[Event]:
        history = self._history(tenant, stream)
        return [msgspec.structs.replace(Event(**each["event"]), revision=each["revision"]) for each in history]

    def state(self, tenant: str, stream: str, at: int | None) -> Any:
        latest = self._graph.get_state(_thread(tenant, stream))
        if latest.created_at is None:
            raise LookupError("The thread has no checkpoint.")
        if at is None:
            return latest.values["value"]
        return [self._initial, *(each["value"] for each in self._history(tenant, stream))][at]

    def close(self) -> None:
        self._closing.close()

    def _history(self, tenant: str, stream: str) -> list[_State]:
        return [each.values for each in self._graph.get_state_history(_thread(tenant, stream)) if not each.next][::-1]


def _thread(tenant: str, stream: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": json.dumps([tenant, stream])}}
