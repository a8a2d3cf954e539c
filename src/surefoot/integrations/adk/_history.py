"""What a session's events say about its tool calls."""

import json
from dataclasses import dataclass
from typing import Any

from google.adk.events import Event, EventActions
from google.adk.sessions import Session
from google.genai import types
from pydantic_core import to_jsonable_python

ABORTED = "INVOCATION_ABORTED"  # ADK answers the open calls of a cancelled run with an error under this code
UNSETTLED = "surefoot_unsettled"  # in an event's custom metadata: the calls that it answers with "unknown"


@dataclass
class Asked:
    """A function call, and the event with the last response to it."""

    event: Event
    call: types.FunctionCall
    response: Event | None = None

    @property
    def id(self) -> str:
        """Some models use the same call id in every message."""
        return f"{self.event.id}:{self.call.id}"

    @property
    def is_told_unknown(self) -> bool:
        return self.response is not None and self.call.id in (self.response.custom_metadata or {}).get(UNSETTLED, ())

    @property
    def is_paused(self) -> bool:
        """Its last response only says that it needs confirmation or credentials."""
        actions = self.response.actions if self.response else EventActions()
        return self.call.id in actions.requested_tool_confirmations or self.call.id in actions.requested_auth_configs

    @property
    def lacks_outcome(self) -> bool:
        if self.response is None or self.is_told_unknown or self.is_paused:
            return True
        return self.response.error_code == ABORTED and UNSETTLED not in (self.response.custom_metadata or {})


class History:
    def __init__(self, session: Session) -> None:
        names = (session.app_name, session.user_id, session.id)
        self.conversation = json.dumps(names) if any("/" in name for name in names) else "/".join(names)
        self.calls: dict[str, Asked] = {}
        self.newest: dict[str | None, Asked] = {}  # by the framework's call id
        for event in session.events:
            for call in event.get_function_calls():
                asked = self.newest[call.id] = Asked(event, call)
                self.calls[asked.id] = asked
            for response in event.get_function_responses():
                if response.id in self.newest:
                    self.newest[response.id].response = event

    def seen(self, asking: Asked, earlier: str, outcome: object) -> bool | None:
        """A response may be another callback's doing, so it leaves the question open."""
        asked = self.calls.get(earlier)
        if asked is not None and asked.event is asking.event:
            return True
        return False if asked is not None and asked.lacks_outcome else None


def as_data(value: Any) -> Any:
    """As ADK stores values: what has no JSON form becomes text."""
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)
