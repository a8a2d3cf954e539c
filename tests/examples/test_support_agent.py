"""Runs the quickstart and the support agent as their users do, and counts their effects at a provider."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.desk.conftest import QUIET
from tests.support.programs import PATIENCE
from tests.support.tools import HOST, find_program, free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
BATCH, WEB = (EXAMPLES / "support_agent" / name for name in ("batch.py", "web.py"))


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def effects(provider):
    return [(each.path, json.loads(each.body)) for each in provider.effects]


def test_the_quickstart_refunds_once_with_or_without_a_provider(programs, provider):
    first, second = (programs.run(EXAMPLES / "quickstart.py", no_proxy=HOST).stdout for _ in range(2))
    assert (first, second) == ("Refunding 1200 cents on order-7\n" + second, "Done: receipt for order-7\n")
    assert programs.run(EXAMPLES / "quickstart.py", SUREFOOT_STORE="", SUREFOOT_PROVIDER_URL="").stdout == first
    assert [each.body for each in provider.effects] == ["order-7 1200"]


def test_killed_after_the_refund_it_adopts_the_receipt_and_a_rerun_adds_nothing(programs, provider, app):
    victim = programs.start(BATCH)
    provider.intercept = lambda moment, call: moment == "after apply" and (victim.kill(), victim.wait())
    assert victim.wait(PATIENCE) == -signal.SIGKILL
    provider.intercept = None
    assert [programs.run(BATCH).stdout for _ in range(2)] == ["We have refunded order-7.\n"] * 2
    assert [each.path for each in provider.effects] == ["/refunds", "/emails"]
    assert app.get("ticket-42").describe()["signals_kept"] == []


@pytest.fixture
def endpoint():
    """Speaks chat completions from a list of replies, and keeps the requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body))
            reply = server.replies.pop(0)
            self.send_response(200 if reply else 503)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": reply}]}).encode())

    with HTTPServer((HOST, 0), Handler) as server:
        server.requests, server.url = [], f"http://{HOST}:{server.server_port}/v1/"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_it_drives_an_openai_compatible_endpoint_and_hands_back_the_models_mistakes(programs, provider, endpoint):
    asked = [
        ("refund", '{"order": "order-8", "cents": 500}'),
        ("refund", '{"order": "order-8", "cents": 999999}'),
        ("refund", '{"order": '),
        ("launch", "{}"),
    ]
    calls = [
        {"id": f"c{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(asked)
    ]
    endpoint.replies = [None, {"role": "assistant", "content": None, "tool_calls": calls}, {"content": "All done."}]
    done = programs.run(BATCH, "--endpoint", endpoint.url, "--model", "m", OPENAI_API_KEY="made-up", no_proxy=HOST)
    assert done.stdout == "All done.\n", done.stderr
    assert effects(provider) == [("/refunds", {"shop": "default", "order": "order-8", "cents": 500})]
    path, authorization, last = endpoint.requests[-1]
    assert (path, authorization, last["model"]) == ("/v1/chat/completions", "Bearer made-up", "m")
    assert last["tools"][2]["function"]["parameters"]["required"] == ["order", "cents"]
    told = [(each["tool_call_id"], "error" in json.loads(each["content"])) for each in last["messages"][3:]]
    assert told == [("c0", False), ("c1", True), ("c2", True), ("c3", True)]


def serve(programs, port=0):
    server = programs.start(WEB, "--port", port)
    return server, server.stdout.readline().split()[-1]


def read_feed(client, ticket, until, after=0):
    updates = []
    with client.stream("GET", f"{ticket}/feed", headers={"Last-Event-ID": str(after)}) as response:
        for line in response.iter_lines():
            if line.startswith("id: "):
                after = int(line[4:])
            elif line:
                updates.append(json.loads(line.removeprefix("data: ")))
                if updates[-1]["kind"] == until:
                    return updates, after
    raise AssertionError(f"the feed ended without {until}: {updates}")


def test_the_api_keeps_shops_apart_and_refunds_only_what_was_approved(programs, provider):
    server, url = serve(programs)
    acme, other = "/shops/acme/tickets/1", "/shops/other/tickets/1"
    with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
        assert [client.put(acme, json={"message": "order-7 is lost"}).status_code for _ in range(2)] == [202, 202]
        assert client.put(acme, json={"message": "something else"}).status_code == 409
        assert client.get(other).status_code == client.get(f"{other}/feed").status_code == 404
        client.put(other, json={"message": "order-8 is lost"})

        updates, cursor = read_feed(client, acme, "waiting")
        assert [each["done"] for each in updates if each["kind"] == "progress"] == [1, 2, 3]
        assert "".join(each["data"] for each in updates if each["kind"] == "emit").startswith("I will check")
        read_feed(client, other, "waiting")
        assert provider.calls == []
        for ticket, approved in ((acme, True), (other, False)):
            [approval] = client.get(ticket).json()["approvals"]
            answer = {"approval": approval["id"], "approved": approved}
            assert client.post(f"{ticket}/approvals", json=answer | {"approved": "no"}).status_code == 422
            assert client.post(f"{ticket}/approvals", json=answer | {"approval": "refund"}).status_code == 409
            assert [client.post(f"{ticket}/approvals", json=answer).status_code for _ in range(2)] == [204, 409]

        assert read_feed(client, acme, "end", cursor)[0][0]["kind"] == "signal"
        read_feed(client, other, "end")
        answers = [client.get(ticket).json()["answer"] for ticket in (acme, other)]
    assert answers == ["We have refunded order-7.", "We could not refund order-8."]
    refunds = [body for path, body in effects(provider) if path == "/refunds"]
    assert refunds == [{"shop": "acme", "order": "order-7", "cents": 1200}]
    server.send_signal(signal.SIGINT)
    assert (server.wait(PATIENCE), server.stderr.read()) == (0, "")


def test_the_page_follows_a_ticket_through_a_kill_of_its_server(programs, provider):
    chromium, port, faults = find_program("chromium"), free_port(), []
    server, url = serve(programs, port)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        page = browser.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.goto(url)
        page.get_by_role("button", name="Open a ticket").click()
        page.get_by_text("Refund $12.00 on order-7?").wait_for()
        server.kill()
        server.wait()
        page.get_by_text("The server does not answer").wait_for()
        serve(programs, port)
        expect(page.get_by_role("alert")).to_be_empty(timeout=PATIENCE * 1000)
        page.get_by_role("button", name="Approve").click()
        expect(page.locator("#answer")).to_have_text("We have refunded order-7.", timeout=PATIENCE * 1000)
        assert page.get_by_text("3 of 3 · asked the depot").count() == 1
    assert faults == [] and [each.path for each in provider.effects] == ["/refunds", "/emails"]
