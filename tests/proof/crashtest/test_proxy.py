"""The proxy by itself, with real clients and fakes and no fault."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from surefoot.proof.crashtest.credentials import Credentials
from surefoot.proof.crashtest.options import Options
from surefoot.proof.crashtest.proxy import Proxy
from surefoot.proof.crashtest.routes import Route
from tests.support.programs import PATIENCE


@pytest.fixture(scope="module")
def client():
    with httpx.Client(trust_env=False, timeout=PATIENCE, verify=False) as client:
        yield client


@pytest.fixture
def proxy_of():
    with contextlib.ExitStack() as cleanup:
        yield lambda *routes, **options: cleanup.enter_context(
            contextlib.closing(Proxy(routes, Options(["true"], **options), Credentials(), lambda: None, lambda: None))
        )


def outcomes(proxy):
    return [each.outcome.partition(":")[0] for each in proxy.exchanges]


def test_it_plays_the_keys_and_the_fake_never_sees_one_twice(proxy_of, fake, client):
    seen = []
    url = fake(lambda request, body: seen.append(request.headers["Idempotency-Key"]) or (200, len(seen)))
    for trial in (1, 2):
        proxy = proxy_of(Route("POST /pay", "BANK", url, keys="honoured"))

        def pay(body, proxy=proxy):
            return client.post(proxy.addresses["BANK"] + "/pay", json=body, headers={"Idempotency-Key": "k"})

        with ThreadPoolExecutor(4) as pool:
            assert {reply.json() for reply in pool.map(pay, [{"a": 1, "b": 2}, {"b": 2, "a": 1}] * 2)} == {trial}
        assert pay({"a": 1, "b": 3}).status_code == 422
        assert sorted(outcomes(proxy)) == ["answered from its key"] * 3 + ["applied", "refused"]
    assert len(set(seen)) == 2


def test_a_fake_that_is_reset_gets_the_real_key(proxy_of, fake, client):
    url = fake(lambda request, body: (200, request.headers["Idempotency-Key"]))
    proxy = proxy_of(Route("POST /*", "BANK", url), reset="true")
    assert client.post(proxy.addresses["BANK"] + "/pay", headers={"Idempotency-Key": "k"}).json() == "k"


@pytest.mark.parametrize("sent", [{"headers": {"Request-Id": "k"}}, {"json": {"Request-Id": "k"}}])
def test_only_the_key_that_the_route_names_counts(proxy_of, client, sent):
    proxy = proxy_of(Route("POST /pay", "BANK", reply={}, keys="honoured", key="Request-Id"))
    for request in [sent] * 2 + [{"headers": {"Idempotency-Key": "k"}}] * 2:
        client.post(proxy.addresses["BANK"] + "/pay", **request)
    assert outcomes(proxy) == ["applied", "answered from its key", "applied", "applied"]


def test_a_refusal_is_no_effect_and_a_server_error_is_one(proxy_of, fake, client):
    statuses = [429, 500]
    proxy = proxy_of(Route("POST /pay", "BANK", fake(lambda request, body: (statuses.pop(0), {})), keys="honoured"))
    replies = [client.post(proxy.addresses["BANK"] + "/pay", headers={"Idempotency-Key": "k"}) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [429, 500, 500]
    assert outcomes(proxy) == ["refused by the upstream with 429", "applied", "answered from its key"]


@pytest.mark.parametrize("effect", [False, True])
def test_a_stream_passes_through_as_it_comes(proxy_of, fake, client, effect):
    was_read = threading.Event()

    def stream(request, body):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\none\n\r\n")
        if was_read.wait(PATIENCE):
            request.wfile.write(b"4\r\ntwo\n\r\n0\r\n\r\n")

    proxy = proxy_of(Route("POST /v1/chat", "MODEL", fake(stream) + "/v1/", effect=effect))
    with client.stream("POST", proxy.addresses["MODEL"] + "chat") as reply:
        lines = reply.iter_lines()
        assert next(lines) == "one"
        was_read.set()
        assert list(lines) == ["two"]


def test_a_redirect_leads_back_to_the_proxy(proxy_of, fake, client):
    def moved(request, body):
        request.wfile.write(f"HTTP/1.0 307 Moved\r\nLocation: {url}/new\r\n\r\n".encode())

    proxy = proxy_of(Route("POST /old", "BANK", url := fake(moved)))
    assert client.post(proxy.addresses["BANK"] + "/old", follow_redirects=True).status_code == 501
    assert proxy.unmatched() == ["POST /new at $BANK"]


def test_two_providers_with_one_path_keep_their_own_rules(proxy_of, client):
    proxy = proxy_of(
        Route("POST /send", "MODEL", reply="data: hi\n\n", effect=False), Route("* /s*", "MAIL", reply=[1])
    )
    model, mail = (client.post(proxy.addresses[name] + "/send?to=ada") for name in ("MODEL", "MAIL"))
    assert (model.headers["Content-Type"], mail.json()) == ("text/event-stream", [1])
    assert outcomes(proxy) == ["no effect", "applied"]


@pytest.mark.parametrize(
    "request_of",
    [
        lambda order, note: {"json": {"note": note, "metadata": {"order": order}}},
        lambda order, note: {"data": {"note": note, "metadata[order]": order}},
        lambda order, note: {"params": {"metadata[order]": order}, "content": note},
        lambda order, note: {"data": {"metadata.order": order}, "files": {"note": note.encode()}},
    ],
)
@pytest.mark.parametrize("identity", ["metadata.order", ["metadata[order]"], ["metadata"]])
def test_identity_decides_which_requests_are_the_same(proxy_of, client, request_of, identity):
    proxy = proxy_of(Route("POST /pay", "BANK", reply={}, identity=identity, at_most=2))
    for order, note in [("7", "a"), ("8", "a"), ("7", "b"), ("7", "c")]:
        client.post(proxy.addresses["BANK"] + "/pay", **request_of(order, note))
    assert proxy.repeats() == ([proxy.exchanges[3]], [proxy.exchanges[2]])
