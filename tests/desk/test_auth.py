"""Who gets in. Every request goes to the test's own desk; other names and addresses appear only in headers."""

import asyncio
import re

import httpx
import pytest

import surefoot
from surefoot.desk import Desk

TOKEN = "a-token-of-some-length"
BEARER = {"authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def queued(app):
    return app.workflow(name="job")(lambda: None).start("job-1")


def cancel(desk, **headers):
    return desk.post("api/run/cancel", json={"id": "job-1"}, headers=headers)


def test_only_the_desks_own_host_and_origin_can_act(desk, queued):
    own = str(desk.base_url).rstrip("/")
    for headers in (
        {"host": "other.example"},
        {"host": "localhost.other.example"},
        {"host": "other.example@localhost"},
        {"host": "[::1"},
        {"origin": "http://other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": own + ".other.example"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site"},
        {"x-forwarded-for": "192.0.2.1"},
    ):
        assert cancel(desk, **headers).status_code == 403, headers
        assert desk.get("api/runs", headers=headers).status_code == 403, headers
    assert desk.get("", headers={"host": "other.example"}).status_code == 403
    assert (
        desk.post("api/run/cancel", content='{"id": "job-1"}', headers={"content-type": "text/plain"}).status_code
        == 415
    )
    assert desk.get("api/run/cancel", params={"id": "job-1"}).status_code == 405
    assert queued.status() == "queued"

    assert cancel(desk, origin=own).status_code == 200
    assert queued.status() == "cancelled"


def test_a_caller_on_another_machine_needs_the_token(app, queued):
    async def status(desk, headers):
        transport = httpx.ASGITransport(desk, client=("192.0.2.1", 1))  # in process: no socket is opened
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return (await client.get("api/runs", headers=headers)).status_code

    assert asyncio.run(status(Desk(app), {})) == 403
    assert asyncio.run(status(Desk(app, token=TOKEN), {})) == 401
    assert asyncio.run(status(Desk(app, token=TOKEN), BEARER)) == 200


def api_routes(app, method):
    routes = Desk(app)._router.routes
    found = [
        each.path.format(name="x")
        for each in routes
        if each.path.startswith(("/api", "/view")) and method in each.methods
    ]
    assert found
    return found


def test_the_token_guards_every_route_of_the_api(app, serve, queued):
    desk = serve(token=TOKEN, hosts=["ops.example"])
    for method in ("GET", "POST"):
        for path in api_routes(app, method):
            for headers in ({}, {"authorization": f"Bearer {TOKEN}x"}, {"authorization": "Bearer é".encode()}):
                assert desk.request(method, path, headers=headers).status_code == 401, path
    assert cancel(desk, host="other.example", **BEARER).status_code == 403
    assert cancel(desk, host="ops.example", origin="https://ops.example", **BEARER).status_code == 200


def test_read_only_refuses_every_action(app, serve, queued):
    desk = serve(read_only=True)
    for path in api_routes(app, "POST"):
        reply = desk.post(path, json={"id": "job-1"})
        assert (reply.status_code, reply.json()["message"]) == (403, "This desk is read-only.")
    assert desk.get("api/run", params={"id": "job-1"}).json()["revision"] == 1


def test_identify_admits_a_person_and_names_them_in_the_log(serve, queued):
    async def identify(request):
        return request.headers.get("x-user")

    desk = serve(identify=identify)
    assert cancel(desk).status_code == 403
    assert cancel(desk, **{"x-user": "night shift"}).status_code == 200
    assert queued.describe()["cancel"]["by"] == "night shift"


def test_a_desk_for_one_tenant_shows_and_touches_no_other(serve, queued):
    desk = serve(tenant="europe")
    listing = desk.get("api/runs").json()
    assert (listing["runs"], listing["tenants"], sum(listing["counts"].values())) == ([], ["europe"], 0)
    assert desk.get("api/runs", params={"tenant": "default"}).status_code == 404
    assert desk.post("api/run/cancel", json={"id": "job-1", "tenant": "default"}).status_code == 404
    assert cancel(desk).status_code == 404
    assert queued.status() == "queued"


def test_no_preview_on_a_desk_for_one_tenant_tells_of_another(app, serve):
    def refuse(card):
        raise surefoot.NotApplied

    charge, mail = app.effect(name="secret-charge")(refuse), app.effect(name="secret-mail")(lambda to: None)

    card = "secret-card"  # not on a line of the traceback, which is the parent's own

    @app.workflow(name="child")
    def child():
        try:
            charge(card)
        finally:
            mail("secret-address")

    @app.workflow(name="top")
    def top():
        try:
            with app.using(tenant="europe"):
                child.run("child")
        finally:
            surefoot.now()

    with pytest.raises(surefoot.NotApplied):
        top.run("top")
    whole, limited, run = serve(), serve(tenant="default"), {"id": "top"}
    for path, ask, status in (
        ("view/run/rewind/preview", run | {"call": 1}, 409),
        ("view/run/undo/preview", run, 409),
        ("api/run/resends", run, 200),
        ("view/runs/plan", {"verb": "retry", "workflow": "top"}, 200),
        ("view/run", run, 200),
    ):
        reply = limited.get(path, params=ask)
        assert (reply.status_code, re.findall("secret-(?:mail|card|address)", reply.text)) == (status, []), path
        assert "secret-mail" in whole.get(path, params=ask).text
    as_child = {"id": "child", "tenant": "europe"}
    assert whole.get("view/run/undo/preview", params=as_child).status_code == 200
    assert serve(tenant="europe").get("view/run/undo/preview", params=as_child).status_code == 409
    at = run | {"revision": app.get("top").describe()["revision"]}
    for path, ask in (("view/run/rewind", at | {"call": 1}), ("view/run/undo", at), ("api/run/retry", run)):
        reply = limited.post(path, json=ask)
        assert (reply.status_code, "another tenant" in reply.text, "secret" in reply.text) == (409, True, False)
    assert limited.post("view/run/rewind", json=at | {"call": 2}).status_code == 200  # this keeps the child


@pytest.mark.parametrize("options", [{"token": ""}, {"token": "short"}, {"hosts": ["ops.example"]}, {"hosts": ["a/b"]}])
def test_an_unsafe_setup_is_refused(app, options):
    with pytest.raises(surefoot.Invalid, match=r"token|bare name"):
        Desk(app, **options)


def test_every_reply_carries_the_strict_policy(desk):
    [script] = re.findall(r'<script type="module" src="(.*?)"', desk.get("").text)
    for path, status in (
        ("", 200),
        (script, 200),
        ("api/runs", 200),
        ("static/%2e%2e/web.py", 404),
        ("x", 404),
    ):
        reply = desk.get(path)
        policy = reply.headers["content-security-policy"]
        assert (reply.status_code, reply.headers["x-content-type-options"]) == (status, "nosniff")
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert not re.search(r"unsafe|\*|https?:", policy)
