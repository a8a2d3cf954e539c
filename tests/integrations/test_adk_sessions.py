"""Session behaviours, on ADK's own SQLite service and on ours alike, and then those that only ours has."""

import asyncio

import pytest
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.sessions import Session
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.database_session_service import DatabaseSessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

import surefoot
from surefoot.integrations.adk import SurefootSessionService

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def ours(app):
    return SurefootSessionService(app)


@pytest.fixture(params=["adk", "surefoot"])
def service(request, tmp_path, sqlite_store):
    if request.param == "adk":
        yield SqliteSessionService(str(tmp_path / "adk.db"))
    else:
        app = surefoot.App(sqlite_store)
        yield SurefootSessionService(app)
        app.close()


def create(service, id="s", user="u", app="shop", state=None):
    return service.create_session(app_name=app, user_id=user, session_id=id, state=state)


def get(service, id="s", user="u", app="shop", **config):
    return service.get_session(app_name=app, user_id=user, session_id=id, config=GetSessionConfig(**config))


def delete(service, id="s"):
    return service.delete_session(app_name="shop", user_id="u", session_id=id)


def event(changes=None, **fields):
    return Event(author="agent", invocation_id="turn", actions=EventActions(state_delta=changes or {}), **fields)


async def test_a_session_is_made_found_and_deleted(service):
    assert await get(service) is None
    made = await create(service, state={"n": 1})
    assert (made.id, (await get(service)).state) == ("s", {"n": 1})
    with pytest.raises(AlreadyExistsError):
        await create(service, state={"user:n": 2})
    assert (await get(service)).state == {"n": 1}
    assert (await create(service, None)).id != (await create(service, None)).id
    await service.append_event(made, event())
    for _ in range(2):
        await delete(service)
    assert await get(service) is None
    with pytest.raises(SessionNotFoundError):
        await service.append_event(made, event())
    again = await create(service)
    assert (again.state, (await get(service)).events) == ({}, [])


async def test_each_prefix_has_its_scope(service):
    first = await create(service, state={"app:a": 1, "user:u": 1, "own": 1, "temp:t": 1})
    assert "temp:t" not in (await get(service)).state
    await service.append_event(first, event({"app:a": 2, "user:u": 2, "own": None, "temp:t": 2}))
    assert first.state == {"app:a": 2, "user:u": 2, "own": None, "temp:t": 2}
    stored = await get(service)
    assert stored.state == stored.events[0].actions.state_delta == {"app:a": 2, "user:u": 2, "own": None}
    assert (await create(service, "same user")).state == {"app:a": 2, "user:u": 2}
    assert (await create(service, user="other")).state == {"app:a": 2}
    assert (await create(service, app="other")).state == {}
    await delete(service)
    assert await service.get_user_state(app_name="shop", user_id="u") == {"u": 2}


async def test_events_come_back_whole_and_partial_ones_not_at_all(service):
    session = await create(service)
    parts = [types.Part(text="naïve \0 ✓"), types.Part.from_bytes(data=b"\xff\0", mime_type="image/png")]
    whole = event(
        {"$float": {"$map": 1}}, content=types.Content(role="model", parts=parts), long_running_tool_ids={"c"}
    )
    await service.append_events(session, [event(partial=True), whole])
    stored = await get(service)
    assert stored.events == session.events == [whole]
    assert stored.last_update_time == session.last_update_time == whole.timestamp


@pytest.mark.parametrize(
    ("most", "since", "expected"),
    [
        (None, None, [0, 1, 2, 3]),
        (2, None, [2, 3]),
        (0, None, []),
        (9, None, [0, 1, 2, 3]),
        (None, 1, [1, 2, 3]),
        (2, 1, [2, 3]),
        (3, 2, [2, 3]),
    ],
)
async def test_recent_events_come_with_the_whole_state(service, most, since, expected):
    session = await create(service)
    start = session.last_update_time + 1
    for number in range(4):
        await service.append_event(session, event({f"k{number}": number}, id=str(number), timestamp=start + number))
    found = await get(service, num_recent_events=most, after_timestamp=since and start + since)
    assert ([int(each.id) for each in found.events], len(found.state)) == (expected, 4)
    await service.append_event(found, event(timestamp=start + 9))


async def test_sessions_are_listed_by_their_last_update_whatever_their_names(service):
    names = [("u", "a/b"), ("u/a", "b"), ("u", "a%2Fb"), ("uu", "é")]
    sessions = [await create(service, id, user, state={"id": id}) for user, id in names]
    await create(service, app="shop2")
    await service.append_event(sessions[0], event())
    listed = (await service.list_sessions(app_name="shop")).sessions
    assert [(each.user_id, each.id) for each in listed] == [*names[1:], names[0]]
    assert all(each.state == {"id": each.id} and not each.events for each in listed)
    assert len((await service.list_sessions(app_name="shop", user_id="u")).sessions) == 2


@pytest.mark.parametrize("is_rebuilt", [False, True])
async def test_a_stale_copy_is_refused_and_nothing_of_its_event_is_kept(service, is_rebuilt):
    first, second = await create(service), await get(service)
    if is_rebuilt:
        first, second = (Session.model_validate_json(each.model_dump_json()) for each in (first, second))
    await service.append_event(first, event({"n": 1}))
    with pytest.raises(StaleSessionError):
        await service.append_events(second, [event({"n": 2}), event({"user:n": 2})])
    assert (second.events, (await get(service)).state) == ([], {"n": 1})


async def test_staleness_does_not_depend_on_the_clock(ours):
    first, second = await create(ours), await get(ours)
    for _ in range(200):
        await ours.append_event(first, event(timestamp=first.last_update_time))
    with pytest.raises(StaleSessionError, match=r"revision 2, .* 202"):
        await ours.append_event(second, event())


async def test_a_copy_of_a_deleted_session_cannot_write_to_its_successor(ours):
    old = await create(ours)
    await delete(ours)
    await create(ours)
    with pytest.raises(StaleSessionError):
        await ours.append_event(old, event())


async def test_the_same_append_again_stores_nothing_more(ours):
    session, unaware, change = await create(ours), await get(ours), event({"user:n": 1})
    for copy in (session, session, unaware):
        await ours.append_event(copy, change)
    assert session.events == unaware.events == (await get(ours)).events == [change]
    await ours.append_event(unaware, event({"user:n": 2}))


async def test_adks_own_service_loses_one_of_two_changes_to_a_user_key(tmp_path):
    """The control for the next test."""
    service = SqliteSessionService(str(tmp_path / "adk.db"))
    sessions = [await create(service, id, state={"user:n": 0}) for id in "ab"]
    for session in sessions:
        await service.append_event(session, event({"user:n": session.state["user:n"] + 1}))
    assert await service.get_user_state(app_name="shop", user_id="u") == {"n": 1}


@pytest.mark.parametrize("key", ["user:n", "app:n"])
async def test_sessions_that_race_for_a_shared_key_get_a_conflict_and_lose_nothing(ours, store, key):
    async def add_one(service, session):
        conflicts = 0
        while True:
            try:
                await service.append_event(session, event({key: session.state.get(key, 0) + 1}))
                return conflicts
            except StaleSessionError as error:
                assert key in str(error)
                conflicts, session = conflicts + 1, await get(service, session.id)
                assert session.events == []

    other = surefoot.App(store)
    sessions = [await create(ours, str(number)) for number in range(6)]
    services = [ours, SurefootSessionService(other)] * 3
    conflicts = await asyncio.gather(*map(add_one, services, sessions))
    other.close()
    assert (conflicts.count(0), (await get(ours, "0")).state) == (1, {key: 6})


async def test_sessions_that_change_different_shared_keys_both_succeed(ours):
    sessions = [await create(ours, id) for id in "abc"]
    for value in (1, 2):
        await asyncio.gather(*(ours.append_event(each, event({f"user:{each.id}": value})) for each in sessions))
    assert await ours.get_user_state(app_name="shop", user_id="u") == dict.fromkeys("abc", 2)
    with pytest.raises(StaleSessionError):
        await ours.append_event(sessions[0], event({"user:b": 3}))


async def test_a_long_session_is_opened_from_its_checkpoint(sqlite_store, monkeypatch):
    from surefoot.integrations.adk import _sessions

    app = surefoot.App(sqlite_store)
    ours = SurefootSessionService(app)
    session = await create(ours, state={"first": 1})
    await ours.append_events(session, [event({"n": number}) for number in range(1000)])
    await get(ours, num_recent_events=0)
    await ours.append_events(session, [event() for _ in range(10)])
    folded, changes = [], _sessions._changes
    monkeypatch.setattr(_sessions, "_changes", lambda data: folded.append(data) or changes(data))
    found = await get(ours, num_recent_events=10)
    app.close()
    assert (found.state, found.events, len(folded)) == ({"first": 1, "n": 999}, session.events[-10:], 10)


async def test_adk_web_finds_the_service_by_its_uri(tmp_path, monkeypatch):
    from fastapi.testclient import TestClient
    from google.adk.cli.fast_api import get_fast_api_app

    monkeypatch.syspath_prepend(tmp_path)  # ADK adds it for good
    listing = "services:\n- {scheme: surefoot, type: session, class: surefoot.integrations.adk.SurefootSessionService}"
    (tmp_path / "services.yaml").write_text(listing)
    web = get_fast_api_app(agents_dir=str(tmp_path), session_service_uri=f"surefoot:///{tmp_path}/web.db", web=False)
    reply = TestClient(web, base_url="http://localhost").post(
        "/apps/shop/users/u/sessions", json={"session_id": "s", "state": {"n": 1}}
    )
    assert reply.status_code == 200
    assert (await get(SurefootSessionService(surefoot.App(tmp_path / "web.db")))).state == {"n": 1}


@pytest.mark.parametrize("uri", ["agent.db", "surefoot://host/agent.db", "surefoot+mysql://name:secret@host"])
def test_a_wrong_uri_is_told_the_right_forms(uri):
    with pytest.raises(surefoot.Invalid, match=r"surefoot:///relative\.db") as error:
        SurefootSessionService(uri=uri)
    assert "secret" not in str(error.value)


async def test_overlapping_appends_copies_from_json_and_bytes_are_as_in_adks_database_service(tmp_path, sqlite_store):
    def changing(**delta):
        return Event(author="agent", actions=EventActions(state_delta=delta))

    async def scene(service):
        session = await create(service, state={"user:plan": "free", "text": b"hello"})
        await asyncio.gather(*(service.append_event(session, changing(**{f"n{n}": n})) for n in range(4)))
        copy = Session.model_validate_json((await get(service)).model_dump_json())
        await service.append_event(copy, changing(**{"user:plan": "paid"}, raw=b"\xff", more=[b"hi"]))
        stored = await get(service)
        return len(session.events), len(stored.events), stored.state

    theirs, app = DatabaseSessionService(f"sqlite+aiosqlite:///{tmp_path}/adk.db"), surefoot.App(sqlite_store)
    state = {"user:plan": "paid", "text": "hello", "raw": "/w==", "more": ["hi"]} | {f"n{n}": n for n in range(4)}
    assert await scene(theirs) == await scene(SurefootSessionService(app)) == (4, 5, state)
    await theirs.close()
    app.close()


async def test_a_copy_from_json_cannot_overwrite_a_shared_key_that_it_has_not_seen(ours):
    copy = Session.model_validate_json((await create(ours, state={"user:credit": 5})).model_dump_json())
    await create(ours, "other", state={"user:credit": 9})
    with pytest.raises(StaleSessionError, match="user:credit"):
        await ours.append_event(copy, Event(author="agent", actions=EventActions(state_delta={"user:credit": 4})))
