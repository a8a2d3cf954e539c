"""The manual's SQS and SMTP recipes, with boto3 and smtplib."""

import json
import smtplib
import socket
import socketserver
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import surefoot
from tests.support.answers import QUIET_SDKS, Answers, sqs_client
from tests.test_docs import code_of

SENT = (200, {}, {"MessageId": "m-1"})


@pytest.fixture
def recipes(sqlite_store, provider, monkeypatch):
    """Runs the page's code, less the parts given, with no pause between attempts."""
    for name, value in (QUIET_SDKS | {"SUREFOOT_STORE": sqlite_store, "SUREFOOT_PROVIDER_URL": provider.url}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(socket, "getfqdn", lambda *_: "client.test")  # smtplib would look the name up
    page = {}

    def run(*left_out):
        code = code_of(Path(__file__).parents[2] / "docs" / "http.md").replace("retries=2", "retries=2, backoff=0")
        for part in left_out:
            assert part in code
            code = code.replace(part, "")
        exec(code, page)
        return SimpleNamespace(**page)

    yield run
    with closing(page["shop"]):
        page["app"].close()


@pytest.fixture
def queue():
    with Answers() as server:
        yield server


def enqueue(page, queue, *script):
    queue.script = list(script)
    return page.enqueue.once("one", sqs_client(queue.url, page.ONE_TRY), f"{queue.url}/1/queue", "group", "Hello")


def test_a_fifo_queue_gets_a_lost_message_again_under_its_key(recipes, queue):
    page = recipes()
    assert enqueue(page, queue, None, SENT) == "m-1"
    [call] = page.app.get("one").describe()["calls"]
    assert [json.loads(body)["MessageDeduplicationId"] for body in queue.bodies] == [call["key"]] * 2
    assert len(call["attempts"]) == 2


@pytest.mark.parametrize("answer", [None, (500, {}, {})], ids=["lost", "500"])
def test_a_standard_queue_gets_a_message_once(recipes, queue, answer):
    page = recipes("dedupe_window=5 * 60, ", ', "MessageDeduplicationId": surefoot.current().key')
    with pytest.raises(surefoot.OutcomeUnknown):
        enqueue(page, queue, answer, SENT)
    assert len(queue.bodies) == 1


def test_a_throttled_message_is_retried_and_a_refused_one_is_not(recipes, queue):
    throttled, refused = ((400, {}, {"__type": code}) for code in ("RequestThrottled", "QueueDoesNotExist"))
    with pytest.raises(surefoot.NotApplied, match="QueueDoesNotExist"):
        enqueue(recipes(), queue, throttled, refused, SENT)
    assert len(queue.bodies) == 2


class Mailbox(socketserver.StreamRequestHandler):
    """Enough of an SMTP server. It refuses nobody@, and hangs up after its `last_word` on a message."""

    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.lower().startswith(b"data"):
                self.wfile.write(b"354 go on\r\n")
                self.server.offered.append(b"".join(iter(self.rfile.readline, b".\r\n")))
                self.wfile.write(self.server.last_word)
                return
            self.wfile.write(b"550 no\r\n" if b"nobody@" in line else b"250 fine\r\n")


@pytest.fixture
def smtp(recipes):
    with socketserver.TCPServer(("127.0.0.1", 0), Mailbox) as server:
        page, host = recipes(), f"127.0.0.1:{server.server_address[1]}"
        server.offered, server.last_word = [], b"250 fine\r\n"
        server.send = lambda to: page.send_email.once("one", host, to, "Hello", "Hello")
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_refused_recipient_is_in_the_receipt(smtp):
    receipt = smtp.send("customer@example.com, nobody@example.com")
    [mail] = smtp.offered
    assert receipt["id"].encode() in mail and receipt["refused"] == ["nobody@example.com"]


def test_mail_that_nobody_takes_is_not_applied(smtp):
    with pytest.raises(smtplib.SMTPRecipientsRefused):
        smtp.send("nobody@example.com")
    assert smtp.offered == []


def test_deferred_mail_is_offered_again(smtp):
    smtp.last_word = b"451 later\r\n"
    with pytest.raises(surefoot.NotApplied, match="451"):
        smtp.send("customer@example.com")
    assert len(smtp.offered) == 3


@pytest.mark.parametrize("last_word", [b"", b"25", b"what?\r\n"])
def test_mail_whose_reply_is_lost_or_garbled_is_delivered_once(smtp, last_word):
    smtp.last_word = last_word
    for _ in range(2):
        with pytest.raises(surefoot.OutcomeUnknown):
            smtp.send("customer@example.com")
    assert len(smtp.offered) == 1
