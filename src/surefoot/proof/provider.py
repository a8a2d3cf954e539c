"""A mock provider on loopback. It counts effects outside the process that is killed."""

import io
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self, cast
from urllib.parse import parse_qs, urlsplit

from surefoot.core.errors import Invalid

Mode = Literal["plain", "dedupe", "expiring"]
Moment = Literal["before apply", "after apply"]

MODES = ("plain", "dedupe", "expiring")
_MAX_BODY_BYTES = 32 * 1024 * 1024


def check_mode(mode: str) -> None:
    if mode not in MODES:
        raise Invalid(f"The provider's mode must be one of {', '.join(MODES)}, but it is {mode!r}.")


@dataclass(frozen=True)
class ProviderCall:
    path: str
    body: str
    key: str | None


class MockProvider:
    """A POST to any path is an effect, answered with `{"id": "effect-N", "path": ..., "body": ...}`.

    - "plain" ignores keys. "dedupe" answers a repeated `Idempotency-Key` with the first receipt, or with 422 if the
      request differs. "expiring" does so for `window` seconds, or until `expire_keys`.
    - `GET PATH?key=KEY` returns the receipt of the effect sent with that key, or 404. `GET PATH` lists the receipts.
    - `intercept(moment, call)`, if set, runs before an effect is applied and again before the reply.
      If it returns True the connection is dropped there. This is the place to kill the caller.
    """

    def __init__(self, mode: Mode = "plain", *, window: float = 60.0) -> None:
        self.mode = mode
        self.intercept: Callable[[Moment, ProviderCall], object] | None = None
        self.calls: list[ProviderCall] = []
        self.effects: list[ProviderCall] = []
        self._window = window
        self._keys: dict[str, tuple[int, float]] = {}
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def mode(self) -> Mode:
        return self._mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        check_mode(mode)
        self._mode = mode

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def expire_keys(self) -> None:
        """Forget every key, as if its window had passed."""
        with self._lock:
            self._keys.clear()

    def _post(self, call: ProviderCall) -> tuple[int, Any] | None:
        self.calls.append(call)
        if self.intercept and self.intercept("before apply", call):
            return None
        with self._lock:
            index, since = self._keys.get(call.key or "", (None, 0.0))
            if index is None or (self.mode == "expiring" and time.monotonic() - since > self._window):
                index = len(self.effects)
                self.effects.append(call)
                if call.key and self.mode != "plain":
                    self._keys[call.key] = (index, time.monotonic())
        if self.intercept and self.intercept("after apply", call):
            return None
        if self.effects[index] != call:
            return 422, {"error": "This key was used for another request."}
        return 200, self._receipt(index)

    def _get(self, path: str, key: str | None) -> tuple[int, Any]:
        matches = [
            index
            for index, each in enumerate(self.effects)
            if path in ("/", each.path.partition("?")[0]) and key in (None, each.key)
        ]
        if key is None:
            return 200, [self._receipt(index) for index in matches]
        return (200, self._receipt(matches[0])) if matches else (404, {"error": "No effect has this key."})

    def _receipt(self, index: int) -> dict[str, str]:
        return {"id": f"effect-{index + 1}", "path": self.effects[index].path, "body": self.effects[index].body}


class _Server(ThreadingHTTPServer):
    provider: MockProvider
    request_queue_size = 256

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # the base class also looks up the host's name, which can be slow
        self.server_address = self.socket.getsockname()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Callers are killed mid-request on purpose."""


class _WholeLines(io.BufferedReader):
    """`http.server` takes the end of the connection for the end of the headers."""

    def readline(self, size: int | None = -1, /) -> bytes:
        line = super().readline(size)
        if not line.endswith(b"\n"):
            raise ConnectionError("The request was cut short, so it is no effect.")
        return line


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    rbufsize = 0

    def setup(self) -> None:
        super().setup()
        self.rfile = _WholeLines(cast(io.RawIOBase, self.rfile))

    def do_POST(self) -> None:
        key = self.headers.get("Idempotency-Key")
        body = self._body().decode("utf-8", "backslashreplace")
        if reply := self.server.provider._post(ProviderCall(self.path, body, key and key.strip('"'))):
            self._reply(*reply)

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        self._reply(*self.server.provider._get(url.path, next(iter(parse_qs(url.query).get("key", [])), None)))

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self._exactly(int(self.headers.get("Content-Length", 0)))
        body = b""
        while (size := int(self.rfile.readline(100).split(b";")[0], 16)) and len(body) <= _MAX_BODY_BYTES:
            body += self._exactly(size + 2)[:-2]
        self.rfile.readline(100)
        return body

    def _exactly(self, size: int) -> bytes:
        data = self.rfile.read(min(max(size, 0), _MAX_BODY_BYTES))
        if len(data) != size:
            raise ConnectionError("The request was cut short or is too large, so it is no effect.")
        return data

    def _reply(self, status: int, content: Any) -> None:
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        pass
