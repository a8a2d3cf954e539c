"""`transient`, on the errors that real clients raise."""

import os
import socket
import ssl
import time
import urllib.request
from email.utils import formatdate
from unittest import mock

import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
import stripe
from botocore.config import Config

import surefoot
from surefoot.integrations.http import transient
from tests.support.answers import QUIET_SDKS, Answers, sqs_client

CLIENTS = ["httpx", "httpx2", "requests", "urllib", "anthropic", "openai", "stripe", "boto3"]
ASK = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def server():
    with mock.patch.dict(os.environ, QUIET_SDKS), mock.patch("stripe.enable_telemetry", False), Answers() as server:
        yield server


def sender(name, url, **options):
    if name in ("anthropic", "openai"):
        settings = {"base_url": url, "api_key": "made-up", "max_retries": 0, "http_client": httpx2.Client(verify=False)}
        if name == "anthropic":
            return lambda: list(anthropic.Anthropic(**settings).messages.create(max_tokens=1, **ASK, **options))
        return lambda: list(openai.OpenAI(**settings).chat.completions.create(**ASK, **options))
    if name == "stripe":
        client = stripe.StripeClient("sk_test_made_up", base_addresses={"api": url}, max_network_retries=0)
        return lambda: client.v1.transfers.create({"currency": "usd", "destination": "acct_1"})
    if name == "boto3":
        sqs = sqs_client(url, Config(retries={"total_max_attempts": 1}))
        return lambda: sqs.send_message(QueueUrl=f"{url}/1/queue", MessageBody="Hello")
    if name == "urllib":
        return lambda: urllib.request.urlopen(url, b"")
    return lambda: (
        {"httpx": httpx, "httpx2": httpx2, "requests": requests}[name].post(url, verify=False).raise_for_status()
    )


def error_of(send):
    try:
        send()
    except Exception as error:
        return error
    raise AssertionError("It did not fail.")


def verdict(server, send, status, headers=None, body=None):
    server.script = [(status, headers or {}, body or {"error": {"message": "No."}})]
    return transient(error_of(send))


@pytest.mark.parametrize("name", CLIENTS)
def test_each_client_stops_at_a_400_and_obeys_retry_after(server, name):
    send = sender(name, server.url)
    assert [verdict(server, send, status) for status in (400, 401, 404, 422, 501)] == [False] * 5
    assert all(verdict(server, send, status) is True for status in (408, 409, 429, 500, 503, 529))
    assert [verdict(server, send, status, {"Retry-After": "7"}) for status in (429, 503, 403, 400)] == [7, 7, 7, False]


@pytest.mark.parametrize("name", CLIENTS)
def test_each_client_retries_a_broken_connection_but_not_a_wrong_address(server, name):
    for answer in [None, (200, {"Content-Length": 100}, "{")][: 1 if name == "urllib" else 2]:
        server.script = [answer]
        assert transient(error_of(sender(name, server.url))) is True
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        assert transient(error_of(sender(name, f"http://127.0.0.1:{held.getsockname()[1]}"))) is True
    if name != "boto3":  # which refuses it when the client is made
        assert transient(error_of(sender(name, server.url.replace("http", "htp")))) is False


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "2, 3"}, 3.0),
        ({"Retry-After-Ms": "250"}, 0.25),
        ({"Retry-After": "2", "Retry-After-Ms": "1200"}, 2.0),
        ({"Retry-After": "Sun, 06 Nov 1994 08:50:07 GMT", "Date": "Sunday, 06-Nov-94 08:49:37 GMT"}, 30.0),
        *(({"Retry-After": odd}, True) for odd in ("0", "-5", "nan", "soon", "", "Sun, 06 Nov 1994 08:50:07 GMT")),
        ({"Retry-After": "9" * 400}, False),
        ({"Retry-After": "5", "X-Should-Retry": "false"}, False),
    ],
    ids=str,
)
def test_the_pause_is_read_in_each_form(server, headers, expected):
    assert repr(verdict(server, sender("requests", server.url), 429, headers)) == repr(expected)


def test_a_date_is_measured_from_now_if_the_server_gives_no_clock(server):
    later = {"Retry-After": formatdate(time.time() + 3600, usegmt=True)}
    assert 3000 < verdict(server, sender("requests", server.url), 503, later) <= 3600


def test_a_providers_own_word_overrides_the_status(server):
    pay, enqueue, ask = (sender(name, server.url) for name in ("stripe", "boto3", "openai"))
    assert verdict(server, pay, 500, {"Stripe-Should-Retry": "false"}) is False
    assert verdict(server, pay, 400, {"Stripe-Should-Retry": "true"}) is True
    assert verdict(server, enqueue, 400, body={"__type": "com.amazonaws.sqs#RequestThrottled"}) is True
    assert verdict(server, enqueue, 400, body={"__type": "com.amazonaws.sqs#QueueDoesNotExist"}) is False
    assert verdict(server, ask, 429, body={"error": {"code": "insufficient_quota"}}) is False


@pytest.mark.parametrize(("name", "passing"), [("anthropic", "overloaded_error"), ("openai", "server_error")])
def test_an_error_in_a_models_stream_is_judged_by_its_type(server, name, passing):
    send, headers = sender(name, server.url, stream=True), {"Content-Type": "text/event-stream"}
    event = 'event: error\ndata: {"type": "error", "error": {"type": "%s", "message": "No."}}\n\n'
    kinds = (passing, "invalid_request_error")
    assert [verdict(server, send, 200, headers, event % kind) for kind in kinds] == [True, False]


def test_causes_and_groups_are_read_and_other_errors_stop(server):
    def after(earlier, error, *, is_cause=False):
        error.__context__, error.__cause__ = earlier, earlier if is_cause else None
        return transient(error)

    server.script = [(429, {"Retry-After": "7"}, "")]
    limited = error_of(sender("httpx2", server.url))
    assert after(limited, RuntimeError(), is_cause=True) == after(limited, surefoot.NotApplied()) == 7
    assert after(limited, KeyError()) is after(ssl.SSLCertVerificationError(), httpx.ConnectError("")) is False
    assert transient(ExceptionGroup("", [limited, TimeoutError()])) == 7
    assert transient(ExceptionGroup("", [limited, ValueError()])) is transient(surefoot.NotApplied()) is False
