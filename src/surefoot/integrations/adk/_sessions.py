"""ADK sessions as streams: one for each session, one for each user's `user:` keys, and one for the `app:` keys.

A session's stream opens with "created" and "state", and then has one "event" for each of ADK's. An event and its
changes to shared keys commit together.
"""

import asyncio
import json
import re
import time
import uuid
from hashlib import sha256
from typing import Any
from urllib.parse import quote, unquote
from weakref import WeakValueDictionary

import msgspec
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions._session_util import make_json_safe_state
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

import surefoot
from surefoot.integrations._guard import UNFIT
from surefoot.integrations._tools import app_or_default

_SCOPES = ("app:", "user:")
_OPENING_EVENTS = 2
_MOST_RACES = 100

_projections = surefoot.App()  # only ever holds the definitions, so it opens no store


@_projections.projection(initial={}, version=1, name="adk.session")
def _session(folded: dict[str, Any], event: surefoot.Event) -> dict[str, Any]:
    if event.type == "created":
        return {"life": event.data, "state": {}}
    changes = event.data["changes"] if event.type == "state" else _changes(event.data)
    own = {key: value for key, value in changes.items() if not key.startswith(_SCOPES)}
    return folded | {"state": folded["state"] | own, "time": event.data["timestamp"]}


@_projections.projection(initial={}, version=1, name="adk.shared")
def _shared(folded: dict[str, Any], event: surefoot.Event) -> dict[str, Any]:
    """For each key: its value, and the revision and id of its last change."""
    return folded | {key: [value, event.revision, event.id] for key, value in event.data.items()}


class _View(msgspec.Struct):
    """What a `Session` object has seen. A change is refused if it rests on anything older than what is stored."""

    life: str  # differs for a session that was deleted and made again
    revision: int
    scopes: dict[str, int] = {}  # the shared streams' revisions when it was read
    written: dict[str, int] = {}  # shared keys that it has changed since

    def has_seen(self, scope: str, key: str, revision: int) -> bool:
        return revision <= max(self.scopes.get(scope, 0), self.written.get(key, 0))

    def keep_in(self, session: Session) -> None:
        session._storage_update_marker = msgspec.json.encode(self).decode()  # where ADK's own services keep theirs


class SurefootSessionService(BaseSessionService):
    """`uri` is for `adk web`: `surefoot://`, `surefoot:///file.db` or `surefoot+postgresql://…`."""

    def __init__(self, app: surefoot.App | None = None, *, uri: str | None = None, **_from_adk: Any) -> None:
        if app is not None and uri is not None:
            raise surefoot.Invalid("SurefootSessionService takes an app or a uri, not both.")
        self._app = app_or_default(app) if uri is None else surefoot.App(_store_of(uri))
        self._appending: WeakValueDictionary[tuple[int, int], asyncio.Lock] = WeakValueDictionary()

    async def create_session(
        self, *, app_name: str, user_id: str, state: dict[str, Any] | None = None, session_id: str | None = None
    ) -> Session:
        session_id = (session_id or "").strip() or str(uuid.uuid4())
        stream, life = self._stream(app_name, user_id, session_id), uuid.uuid4().hex
        changes = _lasting(state or {})
        entries = [
            stream.entry("created", life, id="created", expect=0),
            stream.entry("state", {"changes": changes, "timestamp": time.time()}, id="state"),
        ]
        for scope in _SCOPES:
            if shared := _in_scope(changes, scope):
                entries.append(self._scope(scope, app_name, user_id).entry("changed", shared, id=life))
        try:
            await self._app.aio.append(*entries)
        except surefoot.Conflict:
            raise AlreadyExistsError(f"Session with id {session_id} already exists.") from None
        return await self._load(app_name, user_id, session_id) or _missing(session_id)

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        session = await self._load(app_name, user_id, session_id.strip())
        if session is None:
            return None
        most, since = (config.num_recent_events, config.after_timestamp) if config else (None, None)
        revision = (await self._view(session)).revision
        after = _OPENING_EVENTS if most is None or since is not None else max(revision - most, _OPENING_EVENTS)
        if after < revision:
            stored = await self._stream(app_name, user_id, session.id).aio.events(after=after, limit=revision - after)
            kept = [each.data for each in stored if since is None or each.data["timestamp"] >= since]
            recent = kept if most is None else kept[max(len(kept) - most, 0) :]
            session.events = [Event.model_validate_json(json.dumps(data)) for data in recent]
        return session

    async def list_sessions(self, *, app_name: str, user_id: str | None = None) -> ListSessionsResponse:
        prefix = _name(app_name, "session", *([] if user_id is None else [user_id]), "")
        found = [await self._load(app_name, *_parts(name)[-2:]) for name in await self._app.aio.streams(prefix=prefix)]
        ordered = sorted(filter(None, found), key=lambda each: (each.last_update_time, each.user_id, each.id))
        return ListSessionsResponse(sessions=ordered)

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        await self._stream(app_name, user_id, session_id.strip()).aio.delete(expect=surefoot.ANY)

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        keys, _ = await _project(self._scope("user:", app_name, user_id), _shared)
        return {key.removeprefix("user:"): value for key, (value, *_) in keys.items()}

    async def append_event(self, session: Session, event: Event) -> Event:
        return (await self.append_events(session, [event]))[0]

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        """All or none. An event that is stored already is not stored again, so a failed call can be made again."""
        whole = [event for event in events if not event.partial]
        if not whole:
            return list(events)
        # Parallel agents share one `Session` object, and each append must start from what the last one left in it.
        async with self._appending.setdefault((id(asyncio.get_running_loop()), id(session)), asyncio.Lock()):
            view = await self._view(session)
            before = view.revision
            revisions = await self._commit(session, view, [_stored(event) for event in whole])
            view.revision = max(before, *revisions)
            view.keep_in(session)
            for revision, event in dict(zip(revisions, whole, strict=True)).items():
                if revision > before:
                    await super().append_event(session, event)
                    session.last_update_time = event.timestamp
        return list(events)

    async def _commit(self, session: Session, view: _View, events: list[dict[str, Any]]) -> list[int]:
        stream = self._stream(session.app_name, session.user_id, session.id)
        ids = [sha256(json.dumps([view.life, data], sort_keys=True).encode()).hexdigest()[:32] for data in events]
        # The first entry stores nothing. It conflicts if this is another session of the same name.
        entries = [stream.entry("created", view.life, id="created")]
        for offset, (id, data) in enumerate(zip(ids, events, strict=True)):
            entries.append(stream.entry("event", data, id=id, expect=None if offset else view.revision))
        changes = {key: value for data in events for key, value in _changes(data).items()}
        for _ in range(_MOST_RACES):
            shared = {
                scope: await self._shared_entry(session, view, scope, changes, ids[-1])
                for scope in _SCOPES
                if _in_scope(changes, scope)
            }
            try:
                revisions = await self._app.aio.append(*entries, *shared.values())
            except surefoot.Conflict:
                await self._refuse_if_stale(session, view)
                continue  # another session changed a shared stream, perhaps under other keys
            for scope, revision in zip(shared, revisions[len(entries) :], strict=True):
                view.written |= dict.fromkeys(_in_scope(changes, scope), revision)
            return revisions[1 : len(entries)]
        raise StaleSessionError(f"Session {session.id!r} lost {_MOST_RACES} races for shared state. Try again.")

    async def _shared_entry(self, session: Session, view: _View, scope: str, changes: dict[str, Any], id: str) -> Any:
        stream, changes = self._scope(scope, session.app_name, session.user_id), _in_scope(changes, scope)
        keys, revision = await _project(stream, _shared)
        for key in changes.keys() & keys.keys():
            _, changed_at, change_id = keys[key]
            if change_id != id and not view.has_seen(scope, key, changed_at):
                raise StaleSessionError(
                    f"Another session changed {key!r} after session {session.id!r} read it, so nothing was stored. "
                    "Get the session again, and make the change from the new value."
                )
        return stream.entry("changed", changes, id=id, expect=revision)

    async def _refuse_if_stale(self, session: Session, view: _View) -> None:
        folded, revision = await _project(self._stream(session.app_name, session.user_id, session.id), _session)
        if not folded:
            _missing(session.id)
        if (folded["life"], revision) != (view.life, view.revision):
            raise StaleSessionError(
                f"Another writer has taken over session {session.id!r}: this copy is at revision {view.revision}, and "
                f"the stored session at {revision}. Nothing was stored. Get the session again."
            )

    async def _view(self, session: Session) -> _View:
        try:
            return msgspec.json.decode(session._storage_update_marker or "", type=_View)
        except msgspec.DecodeError:  # the object was built by hand or from JSON, so only its time tells its age
            folded, revision = await _project(self._stream(session.app_name, session.user_id, session.id), _session)
        if not folded:
            _missing(session.id)
        if folded["time"] != session.last_update_time:
            raise StaleSessionError(f"Session {session.id!r} has changed since this copy was made. Get it again.")
        view = _View(folded["life"], revision)
        values = _lasting(session.state)
        for scope in _SCOPES:  # and only its values tell which changes to shared keys it has seen
            keys, _ = await _project(self._scope(scope, session.app_name, session.user_id), _shared)
            view.written |= {key: at for key, (value, at, _) in keys.items() if key in values and values[key] == value}
        return view

    async def _load(self, app_name: str, user_id: str, session_id: str) -> Session | None:
        folded, revision = await _project(self._stream(app_name, user_id, session_id), _session)
        if not folded:
            return None
        view, state = _View(folded["life"], revision), dict(folded["state"])
        for scope in _SCOPES:
            keys, view.scopes[scope] = await _project(self._scope(scope, app_name, user_id), _shared)
            state |= {key: value for key, (value, *_) in keys.items()}
        session = Session(
            id=session_id, app_name=app_name, user_id=user_id, state=state, last_update_time=folded["time"]
        )
        view.keep_in(session)
        return session

    def _stream(self, app_name: str, user_id: str, session_id: str) -> Any:
        return self._app.stream(_name(app_name, "session", user_id, session_id))

    def _scope(self, scope: str, app_name: str, user_id: str) -> Any:
        return self._app.stream(_name(app_name, "app") if scope == "app:" else _name(app_name, "user", user_id))


async def _project(stream: Any, projection: Any) -> tuple[dict[str, Any], int]:
    try:
        snapshot = await stream.aio.project(projection)
    except surefoot.NotFound:
        return {}, 0
    return snapshot.value, snapshot.revision


def _name(*parts: str) -> str:
    escaped = (re.sub(f"[/%{UNFIT}]", lambda found: quote(found[0], "", errors="surrogatepass"), p) for p in parts)
    return "/".join(["adk", *escaped])


def _parts(name: str) -> list[str]:
    return [unquote(part, errors="surrogatepass") for part in name.split("/")]


def _missing(session_id: str) -> Any:
    raise SessionNotFoundError(f"Session {session_id} not found.")


def _changes(event: dict[str, Any]) -> dict[str, Any]:
    return event.get("actions", {}).get("state_delta", {})  # type: ignore[no-any-return]


def _in_scope(changes: dict[str, Any], scope: str) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if key.startswith(scope)}


def _lasting(state: dict[str, Any]) -> dict[str, Any]:
    """In the form that ADK's own services store."""
    return make_json_safe_state({key: value for key, value in state.items() if not key.startswith("temp:")})


def _stored(event: Event) -> dict[str, Any]:
    lasting = _lasting(event.actions.state_delta)
    event = event.model_copy(update={"actions": event.actions.model_copy(update={"state_delta": lasting})})
    return json.loads(event.model_dump_json(exclude_none=True))  # type: ignore[no-any-return]


def _store_of(uri: str) -> str | None:
    scheme, separator, rest = uri.partition("://")
    if separator and scheme.endswith("+postgresql"):
        return f"postgresql://{rest}"
    if separator and "+" not in scheme and rest[:1] in ("", "/"):
        return unquote(rest[1:]) or None
    raise surefoot.Invalid(
        "A session URI is surefoot:// for the default store, surefoot:///relative.db, surefoot:////absolute.db or "
        f"surefoot+postgresql://…, but this {scheme[:40]!r} URI is none of them."
    )
