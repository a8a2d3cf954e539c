"""Stand-ins on loopback for the model, Stripe and a mail server. The agent reaches them with the real clients."""

import email
import email.policy
import json
import os
import socketserver
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

from mock_model import anthropic_stream, openai_stream

HOST = "127.0.0.1"
SERVICES = ("model", "stripe", "mail")
STREAMS = {"/v1/messages": anthropic_stream, "/v1/chat/completions": openai_stream}


def stand_in(live: str) -> None:
    """Points the clients at mocks, but for the services that `live` lists. Their real settings are overridden."""
    names = set(live.replace(",", " ").split())
    if names - set(SERVICES):
        sys.exit(f"PAYABLES_LIVE may list {', '.join(SERVICES)}, but it is {live!r}.")
    url = os.environ.get("SUREFOOT_PROVIDER_URL")
    if names != set(SERVICES):
        mocks = Mocks(CountedLedger(url) if url else FileLedger(Path("payables-ledger.jsonl")))
        os.environ["no_proxy"] = ",".join(filter(None, [HOST, os.environ.get("no_proxy", os.environ.get("NO_PROXY"))]))
        for name in set(SERVICES) - names:
            os.environ.update(mocks.settings[name])


# A ledger holds the transfers and the mail. It outlives the process, as the outside world does.


class FileLedger:
    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, kind: str, entry: dict) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps([kind, entry]) + "\n")

    def entries(self, kind: str) -> list[dict]:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        return [entry for each, entry in map(json.loads, lines) if each == kind]


class CountedLedger:
    """Kept by the provider of `surefoot crashtest`, which counts each entry as an effect."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def add(self, kind: str, entry: dict) -> None:
        self._open(f"{self._url}/{kind}", json.dumps(entry).encode()).close()

    def entries(self, kind: str) -> list[dict]:
        with self._open(f"{self._url}/{kind}") as reply:
            return [json.loads(receipt["body"]) for receipt in json.load(reply)]


class Request(NamedTuple):
    method: str
    path: str
    body: str
    key: str | None
    time: float


class Reply(NamedTuple):
    status: int
    body: dict | list[str]  # JSON, or the events of a stream
    headers: tuple[tuple[str, str], ...] = ()


class Mocks:
    """A test may set `intercept(request, answer)`, which returns the reply: `answer(request)`, or one of its own."""

    def __init__(self, ledger: FileLedger | CountedLedger) -> None:
        self.ledger = ledger
        self.funds = 10_000_000
        self.requests: list[Request] = []
        self.intercept: Callable[[Request, Callable[[Request], Reply]], Reply] | None = None
        self._declines: dict[str | None, Reply] = {}
        self._lock = threading.Lock()
        self._servers = _Server(self, _Http), _Server(self, _Smtp)
        url, mail = f"http://{self._servers[0].address}", self._servers[1].address
        self.settings = {
            "model": {"ANTHROPIC_BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1"}
            | dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), "made-up"),
            "stripe": {"STRIPE_API_BASE": url, "STRIPE_API_KEY": "sk_test_made_up"},
            "mail": {"SMTP_HOST": mail, "SMTP_FROM": "payables@shop.example", "SMTP_USER": ""},
        }

    def close(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def answer(self, request: Request) -> Reply:
        path, _, query = request.path.partition("?")
        if path in STREAMS:
            return Reply(200, list(STREAMS[path](json.loads(request.body))))
        if path != "/v1/transfers":
            return _refusal(404, "invalid_request_error", f"The mock has no {path}.")
        with self._lock:
            return self._transfer(request) if request.method == "POST" else self._list(dict(parse_qsl(query)))

    def _transfer(self, request: Request) -> Reply:
        """As Stripe does, it repeats its first answer to a key, even a decline."""
        form, earlier = dict(parse_qsl(request.body)), self.ledger.entries("transfers")
        for number, entry in enumerate(earlier, 1):
            if request.key and entry["key"] == request.key:
                if entry["form"] != form:
                    return _refusal(400, "idempotency_error", "This key was used with other parameters.")
                return Reply(200, _transfer_object(number, form), (("Idempotent-Replayed", "true"),))
        if int(form["amount"]) > self.funds - sum(int(entry["form"]["amount"]) for entry in earlier):
            self._declines[request.key] = _refusal(400, "invalid_request_error", "The balance is too low.")
        if request.key in self._declines:
            return self._declines[request.key]
        self.ledger.add("transfers", {"key": request.key, "form": form})
        return Reply(200, _transfer_object(len(earlier) + 1, form))

    def _list(self, query: dict) -> Reply:
        made = (_transfer_object(n, entry["form"]) for n, entry in enumerate(self.ledger.entries("transfers"), 1))
        found = [each for each in made if query.get("transfer_group") in (None, each["transfer_group"])]
        return Reply(200, {"object": "list", "url": "/v1/transfers", "has_more": False, "data": found[::-1]})


def _transfer_object(number: int, form: dict) -> dict:
    metadata = {name[9:-1]: value for name, value in form.items() if name.startswith("metadata[")}
    fields = {name: form.get(name) for name in ("currency", "destination", "transfer_group")}
    return {"id": f"tr_{number}", "object": "transfer", "amount": int(form["amount"]), "metadata": metadata} | fields


def _refusal(status: int, kind: str, message: str) -> Reply:
    return Reply(status, {"error": {"type": kind, "message": message}})


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, mocks: Mocks, handler: type) -> None:
        super().__init__((HOST, 0), handler)
        self.mocks, self.address = mocks, f"{HOST}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), OSError):  # callers are killed on purpose
            super().handle_error(request, client_address)


class _Http(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        mocks, size = self.server.mocks, int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return
        request = Request(self.command, self.path, body.decode(), self.headers["Idempotency-Key"], time.time())
        mocks.requests.append(request)
        reply = mocks.intercept(request, mocks.answer) if mocks.intercept else mocks.answer(request)
        is_stream = isinstance(reply.body, list)
        self.send_response(reply.status)
        for name, value in (("Content-Type", "text/event-stream" if is_stream else "application/json"), *reply.headers):
            self.send_header(name, value)
        self.end_headers()
        for part in reply.body if is_stream else [json.dumps(reply.body)]:
            self.wfile.write(part.encode())

    do_GET = do_POST

    def log_message(self, *_: object) -> None:
        pass


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        self.wfile.write(b"220 ready\r\n")
        for command in self.rfile:
            if command.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                lines = []
                while (line := self.rfile.readline()) != b".\r\n":
                    if not line:
                        return
                    lines.append(line.removeprefix(b"."))
                mail = email.message_from_bytes(b"".join(lines), policy=email.policy.default)
                self.server.mocks.ledger.add("emails", {"to": mail["To"], "body": mail.get_content().strip()})
            self.wfile.write(b"250 fine\r\n")
