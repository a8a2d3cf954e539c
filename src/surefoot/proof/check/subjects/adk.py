"""An ADK session service. A tenant is a user, a stream is a session, and each event carries the state that it made."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import msgspec
from google.adk import events as adk
from google.adk.sessions import BaseSessionService, Session

from surefoot.core.streams import Event
from surefoot.proof.check.projection import Fold
from surefoot.proof.check.writes import compared_fields

_APP = "surefoot_check"


def default_maker() -> Callable[[Path], BaseSessionService]:
    from google.adk.sessions.sqlite_session_service import SqliteSessionService

    return lambda folder: SqliteSessionService(str(folder / "sessions.db"))


def _is_same(stored: adk.Event, event: Event) -> bool:
    told = stored.custom_metadata or {}
    return stored.id == event.id and (told.get("type"), told.get("data")) == (event.type, event.data)


class Adapter:
    unsupported: ClassVar = {
        "stale": "ADK judges staleness by the session object that a writer holds, not by a stated position",
        "reused id": "ADK takes only an equal event for a duplicate",
        "gap": "a write to a session states no position",
    }

    def __init__(self, make: Callable[[Path], BaseSessionService], folder: Path, fold: Fold) -> None:
        self._runner = asyncio.Runner()
        self._runner.get_loop()  # a service may want one as it is made
        self._service = make(folder)
        self._fold = fold
        self._held: dict[tuple[str, str], Session] = {}  # as ADK's runner holds one through an invocation

    def append(self, tenant: str, stream: str, event: Event) -> bool:
        session = self._held[tenant, stream] = (
            self._held.get((tenant, stream))
            or self._get(tenant, stream)
            or self._runner.run(self._service.create_session(app_name=_APP, user_id=tenant, session_id=stream))
        )
        if earlier := next((each for each in session.events if _is_same(each, event)), None):
            return self._deliver_again(session, earlier)
        value = self._fold(session.state.get("value", self._fold.initial), event)
        stored = adk.Event(
            id=event.id or "",
            author="user",
            custom_metadata=compared_fields(event),
            actions=adk.EventActions(state_delta={"value": value}),
        )
        self._runner.run(self._service.append_event(session, stored))
        return True

    def _deliver_again(self, session: Session, earlier: adk.Event) -> bool:
        """As a caller that retries would."""
        count = len(session.events)
        del self._held[session.user_id, session.id]  # a refusal may leave it half changed
        self._runner.run(self._service.append_event(session, earlier.model_copy(deep=True)))
        return len(self.events(session.user_id, session.id)) > count

    def events(self, tenant: str, stream: str) -> list[Event]:
        session = self._get(tenant, stream)
        told = enumerate(session.events if session else (), 1)
        return [msgspec.structs.replace(Event(**each.custom_metadata or {}), revision=number) for number, each in told]

    def state(self, tenant: str, stream: str, at: int | None) -> Any:
        session = self._get(tenant, stream)
        if session is None:
            raise LookupError("There is no such session.")
        if at is None:
            return session.state["value"]
        return [self._fold.initial, *(each.actions.state_delta["value"] for each in session.events)][at]

    def close(self) -> None:
        with self._runner:
            self._runner.run(self._service.flush())
            if close := getattr(self._service, "close", None):
                self._runner.run(close())

    def _get(self, tenant: str, stream: str) -> Session | None:
        return self._runner.run(self._service.get_session(app_name=_APP, user_id=tenant, session_id=stream))
