"""A listed exception keeps what handlers read, and says what it did not keep."""

import dataclasses
import enum
import errno
import pickle
import threading
import urllib.error
import urllib.request
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import httpx2
import msgspec
import pytest

import surefoot
from surefoot.core import failures

BODY = b'{"error": {"type": "card_error", "code": "card_declined", "decline_code": "lost_card", "message": "No."}}'


@pytest.fixture(scope="module")
def url():
    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            body = b"x" * 300_000 if "large" in self.path else BODY
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(402 if "transfers" in self.path else 429)
            for header in [("Retry-After", "3"), ("Set-Cookie", "s=hunter2"), ("Content-Length", len(body))]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def rebuilt(raising, listed):
    """As a workflow gets it from a step. It is stored twice, as it is when it also ends the run."""
    with pytest.raises(listed) as caught:
        raising()
    error = caught.value
    for _ in range(2):
        stored = msgspec.json.encode(failures.capture(error, [listed]))
        assert b"hunter2" not in stored
        error = failures.revive(msgspec.json.decode(stored, type=failures.Failure), [listed])
    assert type(error) is type(caught.value) and str(error) == str(caught.value)
    return error


def raising(error):
    def fail():
        raise error

    return fail


KEY = "hunter" + "2"  # a traceback quotes the source


@pytest.mark.parametrize("name", ["httpx", "httpx2", "requests", "openai", "anthropic"])
def test_an_http_error_keeps_its_response_and_no_credentials(url, name):
    client = __import__(name)
    if name in ("openai", "anthropic"):
        sdk = (client.OpenAI if name == "openai" else client.Anthropic)(base_url=url, api_key=KEY, max_retries=0)
        error = rebuilt(lambda: sdk.get("/a", cast_to=object, options={"params": {"key": KEY}}), client.APIError)
        assert error.status_code == 429 and "card_declined" in str(error.body)
    else:
        listed = client.HTTPError if name == "requests" else client.HTTPStatusError
        error = rebuilt(lambda: client.get(url + "/a", headers={"Authorization": KEY}).raise_for_status(), listed)
    response = error.response
    assert (response.status_code, response.headers["RETRY-after"], response.content) == (429, "3", BODY)
    assert response.json()["error"]["code"] == "card_declined"
    assert (error.request.method, str(error.request.url)) == ("GET", url + "/a")


def test_a_card_error_keeps_its_error_object(url, monkeypatch, caplog):
    import stripe

    monkeypatch.setattr(stripe, "enable_telemetry", False)
    bank = stripe.StripeClient("sk_test_" + KEY, base_addresses={"api": url}, max_network_retries=0)
    error = rebuilt(lambda: bank.v1.transfers.create({"currency": "usd", "destination": "a"}), stripe.StripeError)
    assert (error.error.decline_code, error.http_status, error.headers.get("retry-after")) == ("lost_card", 402, "3")
    assert error.user_message == "No." and not caplog.text


def test_a_boto_error_keeps_its_response():
    from botocore.exceptions import ClientError

    response = {"Error": {"Code": "Throttling"}, "ResponseMetadata": {"HTTPStatusCode": 400}}
    assert rebuilt(raising(ClientError(response, "SendMessage")), ClientError).response == response


def test_a_body_that_was_not_kept_says_so(url):
    error = rebuilt(lambda: httpx.get(url + "/large").raise_for_status(), httpx.HTTPStatusError)
    with pytest.raises(LookupError, match="did not keep this response's body"):
        error.response.json()
    error = rebuilt(lambda: urllib.request.urlopen(url), urllib.error.HTTPError)
    assert (error.code, error.headers["retry-after"]) == (429, "3")
    with pytest.raises(AttributeError, match="'body' was not stored"):
        error.read()


class Reason(enum.Enum):
    FUNDS = 1


@dataclasses.dataclass
class Detail:
    short_by: Decimal


class Declined(Exception):
    __slots__ = ("code",)
    session = None

    def __init__(self, **attributes):
        super().__init__("declined")
        for name, value in attributes.items():
            setattr(self, name, value)


def test_attributes_keep_their_types_and_a_lost_one_says_so():
    kept = {"code": 5, "reason": Reason.FUNDS, "detail": Detail(Decimal("1.5")), "tried": (1, 2)}
    first = Declined(client=threading.Lock(), session=threading.Lock(), page="x" * 100_000, **kept)
    first.add_note("for order 7")
    error = rebuilt(raising(first), Declined)
    assert {name: getattr(error, name) for name in kept} == kept and error.__notes__ == ["for order 7"]
    for read in (lambda: error.client, lambda: error.page, lambda: error.session.user):
        with pytest.raises(AttributeError, match=r"rebuilt from Surefoot's log.*was not stored"):
            read()
    assert getattr(error, "client", None) is None
    with pytest.raises(AttributeError, match="has no attribute 'client'"):
        Declined().client  # noqa: B018


def test_an_os_error_of_a_programs_own_keeps_its_number():
    class Full(OSError):
        def __init__(self, disk):
            super().__init__(errno.ENOSPC, "No space", disk)

    error = rebuilt(raising(Full("/data")), Full)
    assert (error.errno, error.filename) == (errno.ENOSPC, "/data")
    assert rebuilt(raising(OSError(errno.EXDEV, "No", "a", None, "b")), OSError).filename2 == "b"


class Batch(ExceptionGroup):
    def __new__(cls, errors, *, order):
        group = super().__new__(cls, "some failed", errors)
        group.order = order
        return group

    def __init__(self, errors, *, order):
        super().__init__("some failed", errors)


def test_a_listed_group_keeps_its_class_and_its_members_theirs(app):
    @app.step(raises=(Batch, httpx2.HTTPStatusError))
    def send() -> None:
        response = httpx2.Response(503, text="later", request=httpx2.Request("GET", "http://mock.invalid"))
        raise Batch([KeyError("a"), httpx2.HTTPStatusError("no", request=response.request, response=response)], order=7)

    with pytest.raises(Batch) as caught:
        app.workflow(lambda: send()).run("id")
    missing, refused = caught.value.exceptions
    assert (caught.value.order, type(missing), refused.response.text) == (7, KeyError, "later")


def test_our_own_errors_still_pickle():
    error = failures.revive(failures.capture(surefoot.Conflict("no", expected=1, found=threading.Lock())))
    assert pickle.loads(pickle.dumps(error)).expected == 1
