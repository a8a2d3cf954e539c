import asyncio
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import httpx2
import pytest

import surefoot
from surefoot.integrations.http import guard


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture(params=[httpx2, httpx], ids=["httpx2", "httpx"])
def library(request):
    return request.param


@pytest.fixture
def dead():
    """A URL that refuses connections: its port is ours, and nothing listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


class Scripted(BaseHTTPRequestHandler):
    """Answers with the status in the path. `/303?URL` redirects there, `/drop` hangs up and `/hang` says nothing."""

    def do_POST(self):
        self.server.seen.append((self.command, self.headers))
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        what, _, location = self.path[1:].partition("?")
        if what == "hang":
            self.rfile.read()
        elif what != "drop":
            self.send_response(int(what.rstrip("/")))
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(b"the reason")

    do_GET = do_PUT = do_DELETE = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def local(kind, **options):
    return kind(trust_env=False, verify=False, **options)  # no proxy, and no time spent on loading certificates


@pytest.fixture
def client(library):
    with guard(local(library.Client)) as client:
        yield client


@pytest.fixture(params=["def", "async def"])
def post(request, app, library):
    """Sends one request in an effect, through each kind of client in turn."""

    def post(url, *, effect=None, guarded=None, **options):
        @app.effect(backoff=0, **effect or {})
        def send() -> int:
            with guard(local(library.Client), **guarded or {}) as client:
                return client.post(url, **options).status_code

        @app.effect(backoff=0, **effect or {})
        async def send_async() -> int:
            async with guard(local(library.AsyncClient), **guarded or {}) as client:
                return (await client.post(url, **options)).status_code

        return send.once("one") if request.param == "def" else asyncio.run(send_async.once("one"))

    return post


def once(app, body):
    return app.effect(name="write")(lambda: body()).once("one")


@pytest.mark.parametrize("quoted", [False, True])
def test_a_write_carries_the_key_of_its_effect(app, post, server, quoted):
    assert post(server.url + "/201", guarded={"quoted": quoted}) == 201
    key = app.get("one").describe()["calls"][0]["key"]
    assert [headers["Idempotency-Key"] for _, headers in server.seen] == [f'"{key}"' if quoted else key]


def test_a_dropped_reply_is_sent_again_under_the_same_key_if_the_provider_honours_it(post, provider):
    provider.mode = "dedupe"
    provider.intercept = lambda moment, call: moment == "after apply" and len(provider.calls) == 1
    assert post(provider.url + "/orders", effect={"dedupe_window": 3600}) == 200
    assert len(provider.effects) == 1
    assert provider.calls == provider.effects * 2


def test_a_dropped_reply_is_unknown_if_the_provider_has_no_keys(post, provider):
    provider.intercept = lambda moment, call: moment == "after apply"
    with pytest.raises(surefoot.OutcomeUnknown, match="RemoteProtocolError"):
        post(provider.url + "/orders", effect={"retries": 3})
    assert len(provider.calls) == len(provider.effects) == 1


def test_the_key_is_the_same_after_a_kill(programs, provider):
    agent = programs.write("""
        import httpx2
        from surefoot.integrations.http import guard

        client = guard(httpx2.Client(base_url=os.environ["SUREFOOT_PROVIDER_URL"], trust_env=False))

        @surefoot.App().effect(dedupe_window=3600, backoff=0)
        def order() -> str:
            return client.post("/orders", json={"item": 7}).json()["id"]

        print(order.once("order-7"))
    """)
    provider.mode = "dedupe"
    provider.intercept = lambda moment, call: moment == "after apply" and (first.kill() or True)
    first = programs.start(agent)
    assert first.wait() == -9
    provider.intercept = None
    assert programs.run(agent).stdout == "effect-1\n"
    assert provider.calls == provider.effects * 2


def test_a_refused_connection_is_not_applied_and_so_is_retried(app, post, dead):
    with pytest.raises(surefoot.NotApplied, match="was not sent: ConnectError"):
        post(dead, effect={"retries": 2})
    assert len(app.get("one").describe()["calls"][0]["attempts"]) == 3


def test_an_unsupported_scheme_is_not_applied(post):
    with pytest.raises(surefoot.NotApplied, match="UnsupportedProtocol"):
        post("/no/host")


@pytest.mark.parametrize("status", [400, 429])
def test_a_refusal_is_not_applied_and_gives_the_reason(post, server, status):
    with pytest.raises(surefoot.NotApplied, match=f"answered with {status}: the reason"):
        post(f"{server.url}/{status}")


@pytest.mark.parametrize("path", ["406", "409", "500", "drop", "hang"])
def test_any_other_failure_is_unknown(post, server, path):
    with pytest.raises(surefoot.OutcomeUnknown):
        post(f"{server.url}/{path}", effect={"retries": 2}, timeout=(30, 0.1, 30, 30) if path == "hang" else 30)
    assert len(server.seen) <= 1


def test_the_statuses_that_mean_not_applied_can_be_chosen(post, server):
    with pytest.raises(surefoot.NotApplied):
        post(server.url + "/503", guarded={"not_applied": [503]})


@pytest.mark.parametrize("status", [300, 301, 302, 304, 307, 308, 999])
def test_an_answer_that_is_neither_success_nor_error_is_no_receipt(post, server, status):
    with pytest.raises(surefoot.OutcomeUnknown, match=f"answered with {status}"):
        post(f"{server.url}/{status}?/201", effect={"retries": 2})
    assert len(server.seen) == 1


@pytest.mark.parametrize("path", ["301?/200", "302?/200", "307?/302?/200", "302?/303?/200"])
def test_a_write_that_a_redirect_turned_into_a_read_is_no_receipt(post, server, path):
    """This is how a login page answers, and the page itself is a 200."""
    with pytest.raises(surefoot.OutcomeUnknown, match=r"answered with 30[12], a redirect, which does not say"):
        post(f"{server.url}/{path}", follow_redirects=True)
    assert server.seen[-1][0] == "GET"


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("path", ["303?/200", "303?/301?/200"])
def test_a_redirect_to_the_result_is_applied(app, client, server, path, follows):
    status = once(app, lambda: client.post(f"{server.url}/{path}", follow_redirects=follows).status_code)
    assert status == (200 if follows else 303)


def test_a_redirect_that_authentication_drops_from_the_history_is_no_receipt(post, server, library):
    class Again(library.Auth):
        def auth_flow(self, request):
            yield (yield request).request

    with pytest.raises(surefoot.OutcomeUnknown, match="led only to a GET"):
        post(f"{server.url}/302?/200", follow_redirects=True, auth=Again())
    assert [method for method, _ in server.seen] == ["POST", "GET", "GET"]


@pytest.mark.parametrize(("method", "status"), [("POST", 307), ("POST", 308), ("PUT", 301)])
def test_a_redirect_that_repeats_the_write_is_applied(app, client, server, method, status):
    url = f"{server.url}/{status}?/201"
    assert once(app, lambda: client.request(method, url, follow_redirects=True).status_code) == 201
    assert [each for each, _ in server.seen] == [method] * 2


@pytest.mark.parametrize("follows", [False, True])
def test_the_body_can_take_a_redirect_that_it_knows_for_a_receipt(app, client, server, library, follows):
    @app.effect
    def order(path: str) -> str:
        try:
            return client.post(server.url + path, follow_redirects=follows).text
        except library.HTTPStatusError as error:
            if error.response.headers.get("location") != "/201":
                raise
            return "ordered"

    assert order.once("known", "/302?/201") == "ordered"
    with pytest.raises(surefoot.OutcomeUnknown):
        order.once("login", "/302?/200")


@pytest.mark.parametrize("target", ["dead", "refusing"])
def test_a_failure_after_a_redirect_is_unknown(post, server, dead, target):
    with pytest.raises(surefoot.OutcomeUnknown):
        post(f"{server.url}/303?{dead if target == 'dead' else '/404'}", follow_redirects=True)
    assert server.seen[0][0] == "POST"


def test_a_failure_after_a_redirect_is_unknown_on_a_transport_that_does_not_trace(app, library):
    def answer(request):
        if request.method == "POST":
            return library.Response(303, headers={"Location": "/receipt"})
        raise library.ConnectError("refused")

    client = guard(library.Client(transport=library.MockTransport(answer), follow_redirects=True))
    with pytest.raises(surefoot.OutcomeUnknown):
        once(app, lambda: client.post("http://127.0.0.1/orders"))


def test_a_transport_that_retries_cannot_hide_its_first_send(app, library, server, dead):
    class Retrying(library.HTTPTransport):
        def handle_request(self, request):
            try:
                return super().handle_request(request)
            except library.TransportError:
                request.url = library.URL(dead)
                return super().handle_request(request)

    with guard(library.Client(transport=Retrying(verify=False))) as client:
        with pytest.raises(surefoot.OutcomeUnknown, match="ConnectError"):
            once(app, lambda: client.post(server.url + "/drop"))
        assert len(server.seen) == 1


def test_a_retry_in_the_body_does_not_clear_its_first_send(app, library, server):
    def body():
        with pytest.raises(library.RemoteProtocolError), guard(local(library.Client)) as client:
            client.post(server.url + "/drop")
        refusing = library.MockTransport(lambda request: library.Response(429))
        guard(library.Client(transport=refusing)).post(server.url + "/drop")

    with pytest.raises(surefoot.OutcomeUnknown, match="429"):
        once(app, body)


def test_a_second_write_is_refused_because_it_would_share_the_key(app, client, provider):
    with pytest.raises(surefoot.OutcomeUnknown, match="Give each write an effect of its own"):
        once(app, lambda: [client.post(provider.url, json=cents).status_code for cents in (1, 2)])
    assert [call.body for call in provider.calls] == ["1"]


def test_an_equal_write_is_the_bodys_own_retry_and_has_the_same_key(app, client, provider):
    once(app, lambda: [client.post(provider.url, json=1).status_code for _ in range(2)])
    first, second = provider.calls
    assert first.key and first.key == second.key


def test_a_streamed_body_is_sent_whole(app, client, provider):
    assert once(app, lambda: client.post(provider.url, content=iter([b"a", b"b"])).json()["body"]) == "ab"
    assert provider.calls[0].key


def test_a_key_that_may_not_survive_a_crash_is_refused(post, server):
    with pytest.raises(surefoot.NotApplied, match=r"pass surefoot.current\(\).key"):
        post(server.url + "/200", headers={"idempotency-key": "made up for this call"})
    assert server.seen == []


def test_without_a_header_the_callers_own_key_is_kept(post, server):
    post(server.url + "/200", guarded={"header": None}, headers={"Idempotency-Key": "order-7"})
    assert server.seen[0][1]["Idempotency-Key"] == "order-7"


def test_guarding_again_replaces_the_options(app, client, server):
    guard(client, header="Request-Id")
    key = once(app, lambda: client.delete(server.url + "/200") and surefoot.current().key)
    assert (server.seen[0][1]["Request-Id"], server.seen[0][1]["Idempotency-Key"]) == (key, None)


def test_reads_steps_and_plain_code_are_left_alone(app, client, server):
    url = server.url + "/500"
    step = app.step(name="search")(lambda: client.post(url).status_code)
    assert client.post(url).status_code == 500
    assert app.workflow(name="flow")(lambda: step()).run("flow") == 500
    assert once(app, lambda: client.get(url).status_code) == 500
    assert [headers["Idempotency-Key"] for _, headers in server.seen] == [None] * 3


def test_a_lookup_that_cannot_connect_does_not_allow_another_send(app, client, server, dead):
    @app.effect
    def order() -> int:
        return client.post(server.url + "/drop").status_code

    @order.lookup(settle=0)
    def find() -> int:
        return client.post(dead).status_code

    with pytest.raises(surefoot.OutcomeUnknown):
        order.once("one")
    assert len(server.seen) == 1


def test_the_body_can_read_a_refusal_and_the_callers_trace_still_works(app, client, server):
    events = []

    def body():
        try:
            client.put(server.url + "/403", extensions={"trace": lambda event, info: events.append(event)})
        except surefoot.NotApplied as refusal:
            return refusal.__cause__.response.text

    assert once(app, body) == "the reason"
    assert "http11.send_request_headers.started" in events


def test_secrets_in_the_url_are_not_stored(app, client, server):
    url = server.url.replace("//", "//user:secret1@") + "/500?token=secret2"
    with pytest.raises(surefoot.OutcomeUnknown):
        once(app, lambda: client.post(url))
    stored = str(app.get("one").describe())
    assert "500" in stored and "secret1" not in stored and "secret2" not in stored


@pytest.mark.parametrize(
    "options", [{"header": "Two words"}, {"header": "Key\r\nX"}, {"not_applied": 400}, {"not_applied": [200]}]
)
def test_wrong_options_are_refused(client, options):
    with pytest.raises(surefoot.Invalid, match=next(iter(options))):
        guard(client, **options)


def test_a_class_is_not_a_client():
    with pytest.raises(surefoot.Invalid, match="takes a Client or an AsyncClient"):
        guard(httpx2.Client)


def test_importing_it_loads_no_client_library(programs):
    script = programs.write("""
        from surefoot.integrations.http import transient
        print(transient(TimeoutError()), {"httpx", "httpx2", "requests", "botocore", "stripe"} & set(sys.modules))
    """)
    assert programs.run(script).stdout == "True set()\n"


def test_the_example_makes_one_refund_for_each_provider(programs):
    ran = programs.run(Path(__file__).parents[2] / "examples" / "http" / "refund.py")
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.splitlines() == [
        "With keys: receipt effect-1. Requests: 2. Refunds: 1.",
        "Without keys: unknown, and parked for a person. Requests: 1. Refunds: 1.",
    ]
