"""Runs the accounts-payable agent with the real SDKs, against its mocks in this process."""

import importlib
import json
import signal
import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import surefoot
from tests.support.answers import Answers
from tests.support.browser import chromium
from tests.support.programs import PATIENCE, eventually
from tests.support.tools import HOST, free_port

FOLDER = Path(__file__).parents[2] / "examples" / "payables"
AGENT, WEB = FOLDER / "agent.py", FOLDER / "web.py"
ASK, PAID = "Please handle INV-1001.", "INV-1001 is paid, by transfer tr_1."
MODEL_PATHS = {"anthropic": "/v1/messages", "openai": "/v1/chat/completions"}
TRANSFERS = "/v1/transfers"


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def sdk():
    return "anthropic"


@pytest.fixture(autouse=True)
def mocks(store, sdk, tmp_path, monkeypatch):
    """The agent takes these for the real services, so they count its requests and outlive its kills."""
    monkeypatch.syspath_prepend(FOLDER)
    module = importlib.import_module("mocks")
    with closing(module.Mocks(module.FileLedger(tmp_path / "ledger.jsonl"))) as mocks:
        own = {"PAYABLES_LIVE": "model,stripe,mail", "PAYABLES_SDK": sdk, "SUREFOOT_STORE": store, "no_proxy": HOST}
        for settings in (own, *mocks.settings.values()):
            for name, value in settings.items():
                monkeypatch.setenv(name, value)
        mocks.Reply = module.Reply
        yield mocks
    for path in FOLDER.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def programs(mocks, programs):
    for script in (AGENT, WEB):
        programs.import_ahead(script, "anthropic", "stripe", "surefoot")
    return programs


@pytest.fixture
def handle():
    """Handles a request in this process, which has the SDKs loaded already."""
    agent = importlib.import_module("agent")

    def handle(id="request-1", request=ASK, *, approve=True):
        with agent.app.worker():
            run = agent.payables.start(id, request)
            agent.attend(run, approve)
        return run.result()

    with closing(agent.app):
        yield handle


def posts(mocks, path):
    return [each for each in mocks.requests if (each.method, each.path) == ("POST", path)]


def refuse(mocks, path, status, *headers):
    refusal = mocks.Reply(status, {"error": {"type": "invalid_request_error", "message": "No."}}, headers)
    mocks.intercept = lambda request, answer: refusal if request.path == path else answer(request)


def amounts(mocks):
    return [int(entry["form"]["amount"]) for entry in mocks.ledger.entries("transfers")]


@pytest.mark.parametrize("sdk", MODEL_PATHS)
def test_killed_after_the_payment_it_pays_once_and_repeats_no_model_request(mocks, programs, sdk):
    def kill_before_replying(request, answer):
        reply = answer(request)
        if request.path == TRANSFERS:
            victim.kill()
            victim.wait()
        return reply

    mocks.intercept = kill_before_replying
    victim = programs.start(AGENT, "--yes")
    assert (victim.wait(PATIENCE), amounts(mocks)) == (-signal.SIGKILL, [125_000])
    mocks.intercept = None
    again = programs.run(AGENT, "--yes")
    assert again.stdout == PAID + "\n", again.stderr
    first, second = posts(mocks, TRANSFERS)
    assert (first.key, first.body, amounts(mocks)) == (second.key, second.body, [125_000])
    asked = [request.body for request in posts(mocks, MODEL_PATHS[sdk])]
    assert len(asked) == len(set(asked)) == 5
    assert mocks.ledger.entries("emails") == [{"to": "billing@lindgren.example", "body": PAID}]


@pytest.mark.parametrize(("path", "run"), [("/v1/messages", "request-1"), (TRANSFERS, "pay:INV-1001")])
def test_a_429_is_not_sent_again_before_its_retry_after_even_across_a_kill(mocks, programs, app, handle, path, run):
    refuse(mocks, path, 429, ("Retry-After", "4"))
    victim = programs.start(AGENT, "--yes")
    eventually(lambda: posts(mocks, path))
    eventually(lambda: "RateLimitError" in str(app.get(run).describe()["calls"]))
    victim.kill()
    assert victim.wait() == -signal.SIGKILL
    mocks.intercept = None
    assert handle() == PAID
    refused, again, *_ = posts(mocks, path)
    assert again.time - refused.time >= 4
    assert (again.body, again.key, amounts(mocks)) == (refused.body, refused.key, [125_000])


@pytest.mark.parametrize("sdk", MODEL_PATHS)
def test_a_request_that_the_model_refuses_is_sent_once(mocks, handle, sdk):
    refuse(mocks, MODEL_PATHS[sdk], 400)
    with pytest.raises(surefoot.StepFailed, match="400"):
        handle()
    assert len(mocks.requests) == 1


@pytest.mark.parametrize("sdk", MODEL_PATHS)
def test_a_reply_that_is_cut_short_is_asked_for_again(mocks, handle, sdk):
    mocks.intercept = lambda request, answer: (
        mocks.Reply(200, answer(request).body[:4]) if len(mocks.requests) == 1 else answer(request)
    )
    assert handle(request="Please handle INV-1002.") == "INV-1002 is on hold. It does not match PO-502."
    assert mocks.requests[0].body == mocks.requests[1].body and posts(mocks, TRANSFERS) == []


def test_a_declined_payment_is_sent_once_and_a_later_request_pays_under_a_new_key_and_only_once(mocks, handle):
    mocks.funds = 100
    assert handle() == "INV-1001 is not paid. Stripe declined the payment: The balance is too low."
    assert len(posts(mocks, TRANSFERS)) == 1
    mocks.funds = 1_000_000
    assert handle("request-2") == handle("request-3") == PAID
    declined, paid = posts(mocks, TRANSFERS)
    assert declined.key != paid.key and amounts(mocks) == [125_000]


def test_a_500_after_the_payment_is_settled_by_the_lookup(mocks, handle):
    def fail_after_paying(request, answer):
        reply = answer(request)
        failure = mocks.Reply(500, {"error": {"type": "api_error"}}, (("Stripe-Should-Retry", "false"),))
        return failure if request.path == TRANSFERS else reply

    mocks.intercept = fail_after_paying
    assert handle() == PAID
    assert (len(posts(mocks, TRANSFERS)), amounts(mocks)) == (1, [125_000])


def test_a_models_mistakes_go_back_to_it_and_pay_nothing(mocks, handle, monkeypatch):
    def decide(request, results):
        calls = {"pay_invoice": {"invoice": "INV-1002"}, "read_order": {"order": 7}, "launch": {}}
        return (json.dumps(results), {}) if results else ("Now.", calls)

    monkeypatch.setattr("mock_model.decide", decide)
    assert [list(result) for result in json.loads(handle()).values()] == [["error"]] * 3
    assert posts(mocks, TRANSFERS) == []


def serve(programs, port=0, **environment):
    server = programs.start(WEB, "--port", port, **environment)
    return server, server.stdout.readline().split()[-1]


def read_feed(client, run, until, after=0):
    updates = []
    with client.stream("GET", f"{run}/feed", headers={"Last-Event-ID": str(after)}) as response:
        for line in response.iter_lines():
            if line.startswith("id: "):
                after = int(line[4:])
            elif line:
                updates.append(json.loads(line.removeprefix("data: ")))
                if updates[-1]["kind"] == until:
                    return updates, after
    raise AssertionError(f"the feed ended without {until}: {updates}")


def test_the_api_keeps_companies_apart_and_pays_only_what_was_approved(mocks, programs):
    server, url = serve(programs)
    acme, other = "/companies/acme/requests/1", "/companies/other/requests/1"
    with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
        assert [client.put(acme, json={"message": ASK}).status_code for _ in range(2)] == [202, 202]
        assert client.put(acme, json={"message": "something else"}).status_code == 409
        assert client.get(other).status_code == client.get(f"{other}/feed").status_code == 404
        client.put(other, json={"message": ASK})

        updates, cursor = read_feed(client, acme, "waiting")
        assert "".join(each["data"] for each in updates if each["kind"] == "emit").startswith("I will read the")
        read_feed(client, other, "waiting")
        assert posts(mocks, TRANSFERS) == []
        for run, approved in ((acme, True), (other, False)):
            [approval] = client.get(run).json()["approvals"]
            answer = {"approval": approval["id"], "approved": approved}
            assert client.post(f"{run}/approvals", json=answer | {"approved": "no"}).status_code == 422
            assert client.post(f"{run}/approvals", json=answer | {"approval": "pay"}).status_code == 409
            assert client.post(f"{run}/approvals", json=answer).status_code == 204

        assert read_feed(client, acme, "end", cursor)[0][0]["kind"] == "signal"
        read_feed(client, other, "end")
        answers = [client.get(run).json()["answer"] for run in (acme, other)]
    assert (answers, amounts(mocks)) == ([PAID, "INV-1001 is not paid. The payment was not approved."], [125_000])
    server.send_signal(signal.SIGINT)
    assert (server.wait(PATIENCE), server.stderr.read()) == (0, "")


def test_the_page_follows_a_request_through_a_kill_of_its_server_on_its_own_mocks(mocks, programs):
    port, faults = free_port(), []
    offline = {"PAYABLES_LIVE": "", "SUREFOOT_PROVIDER_URL": ""}
    server, url = serve(programs, port, **offline)
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.goto(url)
        page.get_by_role("button", name="Send").click()
        page.get_by_text("Pay Lindgren Paper $1250.00 for INV-1001?").wait_for()
        server.kill()
        server.wait()
        page.get_by_text("The server does not answer").wait_for()
        serve(programs, port, **offline)
        expect(page.get_by_role("alert")).to_be_empty(timeout=PATIENCE * 1000)
        page.get_by_role("button", name="Approve").click()
        expect(page.locator("#answer")).to_have_text(PAID, timeout=PATIENCE * 1000)
        assert page.get_by_text("They match, so I will pay.").count() == 1
    ledger = (programs.folder / "payables-ledger.jsonl").read_text().splitlines()
    assert [json.loads(line)[0] for line in ledger] == ["transfers", "emails"]
    assert faults == mocks.requests == []


def test_the_nightly_batch_starts_one_run_for_an_invoice_however_many_nights_it_is_due(mocks):
    batch = importlib.import_module("nightly")
    with closing(batch.app):
        for night in (1, 2):
            batch.nightly.run(f"night {night}", datetime(2027, 1, night, 2, tzinfo=UTC))
        assert [run.id for run in batch.app.runs(labels={"vendor": "Lindgren Paper"})] == [
            "due/INV-1002",
            "due/INV-1001",
        ]
        with batch.app.worker():
            run = batch.app.get("due/INV-1001")
            run.signal(eventually(run.pending)[0].id, True)
            assert (run.result(PATIENCE), amounts(mocks)) == (PAID, [125_000])
        [registered, *_] = batch.app.stream("surefoot.schedule/nightly").events()
    assert registered.data["schedule"]["cron"] == "0 2 * * *"


def test_an_approval_is_posted_to_the_chat_as_text_with_a_link_to_the_desk(monkeypatch):
    program, id = importlib.import_module("alerts"), "<!channel> a&b|#1"
    with closing(program.app), Answers() as chat:
        chat.script = [(503, {}, {}), (200, {}, {})]
        monkeypatch.setenv("CHAT_WEBHOOK", f"{chat.url}/hooks/s3cret")
        with program.app.worker():
            run = sys.modules["agent"].payables.start(id, ASK)
            [page] = eventually(lambda: program.app.runs(workflow="page", status="succeeded"))
        asked, stored = run.pending()[0].id, repr(page.describe())
    first, second = map(json.loads, chat.bodies)
    text, link = (block["text"] for block in second["blocks"])
    assert (first, "s3cret" in stored, "503" in stored) == (second, False, True)
    assert (text["type"], text["text"]) == (
        "plain_text",
        f"Run {id} of payables is waiting: it waits for the approval {asked!r}",
    )
    assert second["text"].startswith("Run &lt;!channel&gt; a&amp;b|#1 of")
    address = "http://127.0.0.1:7433/#/run?id=%3C%21channel%3E+a%26b%7C%231&amp;tenant=default"
    assert link["text"] == f"<{address}|Open it in the desk>"
