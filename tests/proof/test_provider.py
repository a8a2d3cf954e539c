import json
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, RemoteDisconnected
from urllib.parse import urlsplit

import pytest

import surefoot
from surefoot.testing import MockProvider


def send(provider, method, path, body=None, key=None):
    connection = HTTPConnection(urlsplit(provider.url).netloc)
    try:
        connection.request(method, path, body, {"Idempotency-Key": key} if key else {})
        reply = connection.getresponse()
        return reply.status, json.load(reply)
    finally:
        connection.close()


@pytest.mark.parametrize(("mode", "effects"), [("plain", 2), ("dedupe", 1), ("expiring", 1)])
def test_a_repeated_key(mode, effects):
    with MockProvider(mode) as provider:
        receipts = [send(provider, "POST", "/refund", "7", key)[1] for key in ("k", '"k"')]
    assert (len(provider.calls), len(provider.effects)) == (2, effects)
    assert receipts[1] == {"id": f"effect-{effects}", "path": "/refund", "body": "7"}


def test_every_method_that_writes_is_an_effect(provider):
    methods = ["POST", "PUT", "PATCH", "DELETE"]
    assert [send(provider, method, "/accounts/7")[0] for method in methods] == [200] * 4
    assert [call.method for call in provider.effects] == methods


def test_a_key_is_bound_to_its_request():
    with MockProvider("dedupe") as provider:
        assert [send(provider, "POST", "/refund", body, "k")[0] for body in ("7", "8")] == [200, 422]
    assert len(provider.effects) == 1


def test_keys_expire_by_time_or_on_demand():
    with MockProvider("expiring", window=0) as timed, MockProvider("expiring") as told:
        for _ in range(2):
            send(timed, "POST", "/refund", key="k")
            send(told, "POST", "/refund", key="k")
            told.expire_keys()
    assert (len(timed.effects), len(told.effects)) == (2, 2)


def test_one_key_sent_by_many_at_once_is_one_effect():
    with MockProvider("dedupe") as provider, ThreadPoolExecutor(8) as pool:
        receipts = {reply["id"] for _, reply in pool.map(lambda _: send(provider, "POST", "/pay", key="k"), range(32))}
    assert (receipts, len(provider.effects)) == ({"effect-1"}, 1)


def test_receipts_can_be_looked_up_even_without_dedupe(provider):
    receipts = [send(provider, "POST", path, key=path[1:])[1] for path in ("/a", "/b")]
    assert send(provider, "GET", "/b?key=b") == (200, receipts[1])
    assert send(provider, "GET", "/a?key=b")[0] == 404
    assert (send(provider, "GET", "/a")[1], send(provider, "GET", "/")[1]) == (receipts[:1], receipts)


@pytest.mark.parametrize(("moment", "effects"), [("before apply", 0), ("after apply", 1)])
def test_the_connection_can_be_dropped_on_either_side_of_the_effect(provider, moment, effects):
    provider.intercept = lambda now, call: now == moment
    with pytest.raises(RemoteDisconnected):
        send(provider, "POST", "/refund")
    assert len(provider.effects) == effects


def test_a_chunked_body_is_read_whole(provider):
    assert send(provider, "POST", "/email", iter([b"caf", "é".encode()]))[1]["body"] == "café"


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 9\r\n\r\nshort", b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n", b"Content-Le"]
)
def test_a_request_that_is_cut_short_is_no_effect(provider, rest):
    with socket.create_connection(("127.0.0.1", urlsplit(provider.url).port)) as line:
        line.sendall(b"POST /refund HTTP/1.1\r\n" + rest)
        line.shutdown(socket.SHUT_WR)
        assert line.recv(100) == b""
    assert provider.effects == []


def test_an_unknown_mode_is_refused():
    with pytest.raises(surefoot.Invalid, match="plain, dedupe, expiring"):
        MockProvider("stripe")
    with MockProvider() as provider, pytest.raises(surefoot.Invalid, match="plain, dedupe, expiring"):
        provider.mode = "dedup"


def test_a_lookup_finds_an_effect_that_was_sent_with_a_query(provider):
    receipt = send(provider, "POST", "/refund?order=7", key="k")[1]
    assert send(provider, "GET", "/refund?key=k") == (200, receipt)
