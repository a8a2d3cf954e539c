"""The HTTP server and client under the mock provider and the crash test's proxy.

Callers are killed in mid-request on purpose, so only a request that arrived whole is handed on. Each connection
carries one request, and whoever answers may hang up instead.
"""

import contextlib
import http.client
import io
import json
import random
import select
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

MAX_BODY_BYTES = 32 * 1024 * 1024
WRITING_METHODS = ("POST", "PUT", "PATCH", "DELETE")
_HOP_BY_HOP = {"connection", "expect", "host", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}


class Request(NamedTuple):
    method: str
    target: str  # the path and the query
    headers: Message
    body: bytes
    line: socket.socket

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def text(self) -> str:
        return self.body.decode("utf-8", "backslashreplace")

    def has_hung_up(self, within: float = 0.0) -> bool:
        """The request was read whole, so all that can still come from the caller is the end of the connection."""
        readable = select.poll()
        readable.register(self.line, select.POLLIN)
        return bool(readable.poll(1000 * within))


class Reply(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    chunks: Iterable[bytes]


def text_reply(status: int, text: str, media_type: str) -> Reply:
    data = text.encode()
    return Reply(status, [("Content-Type", media_type), ("Content-Length", str(len(data)))], [data])


def json_reply(status: int, content: object) -> Reply:
    return text_reply(status, json.dumps(content, default=str), "application/json")


def forward(request: Request, url: str, timeout: float, replaced: Mapping[str, str] | None = None) -> Reply:
    """Send a request on to the host of `url`. The reply's body is read as it is used, so a stream stays one."""
    address, replaced = urlsplit(url), replaced or {}
    kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
    connection = kind(address.netloc, timeout=timeout)
    dropped = _HOP_BY_HOP | {"content-length", *map(str.lower, replaced)}
    try:
        connection.putrequest(request.method, request.target, skip_accept_encoding=True)
        for name, value in [*_without(request.headers.items(), dropped), *replaced.items()]:
            connection.putheader(name, value)
        if request.body or request.method in WRITING_METHODS:
            connection.putheader("Content-Length", str(len(request.body)))
        connection.endheaders(request.body)
        response = connection.getresponse()
    except (OSError, ValueError, http.client.HTTPException) as error:
        connection.close()
        raise ConnectionError(str(error) or type(error).__name__) from error
    return Reply(response.status, _without(response.getheaders(), _HOP_BY_HOP), _chunks(connection, response))


def _without(headers: Iterable[tuple[str, str]], names: set[str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in names]


def _chunks(connection: http.client.HTTPConnection, response: http.client.HTTPResponse) -> Iterator[bytes]:
    with contextlib.closing(connection), response:
        try:
            yield from iter(response.read1, b"")
            if response.length:
                raise http.client.IncompleteRead(b"")
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionError("The reply was cut short.") from error


class Server:
    """Calls `answer` on a thread for each request. If it returns None, the connection is dropped."""

    def __init__(self, answer: Callable[[Request], Reply | None]) -> None:
        self.oversized: list[str] = []  # requests that were dropped for their size
        self._answer = answer
        self._unanswered = 0
        self._changed = threading.Condition()
        self._is_closed = False
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port: int = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def drain(self, timeout: float) -> None:
        """Wait for the requests of a caller that has gone without waiting for its replies."""
        waiting = select.poll()
        waiting.register(self._listener, select.POLLIN)
        with self._changed:
            self._changed.wait_for(lambda: not self._unanswered and not waiting.poll(0), timeout)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            stop_listening(self._listener, self._thread)

    def _listen(self) -> None:
        waiting = select.poll()
        waiting.register(self._listener, select.POLLIN)
        while waiting.poll() and not self._is_closed:
            with self._changed, contextlib.suppress(OSError):
                line, _ = self._listener.accept()
                self._unanswered += 1
                threading.Thread(target=self._serve, args=(line,), daemon=True).start()

    def _serve(self, line: socket.socket) -> None:
        try:
            with line, contextlib.suppress(OSError, ValueError):
                _Handler(line, self._answer, self.oversized.append)
        finally:
            with self._changed:
                self._unanswered -= 1
                self._changed.notify_all()


class _WholeLines(io.BufferedReader):
    """`http.server` takes the end of the connection for the end of the headers."""

    def readline(self, size: int | None = -1, /) -> bytes:
        line = super().readline(size)
        if not line.endswith(b"\n"):
            raise ConnectionError("The request was cut short.")
        return line


class _Handler(BaseHTTPRequestHandler):
    rbufsize = 0
    disable_nagle_algorithm = True

    def __init__(
        self, line: socket.socket, answer: Callable[[Request], Reply | None], too_large: Callable[[str], object]
    ) -> None:
        self._answer, self._too_large = answer, too_large
        super().__init__(line, ("", 0), cast(socketserver.BaseServer, None))

    def handle(self) -> None:
        self.rfile = _WholeLines(cast(io.RawIOBase, self.rfile))
        self.raw_requestline = self.rfile.readline(65536)
        if not self.parse_request():
            return
        reply = self._answer(Request(self.command, self.path, self.headers, self._body(), self.connection))
        if reply is None:
            return
        self.send_response_only(reply.status)
        for name, value in [*reply.headers, ("Connection", "close")]:
            self.send_header(name, value)
        self.end_headers()
        for chunk in reply.chunks if self.command != "HEAD" else ():
            self.wfile.write(chunk)

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self._exactly(int(self.headers.get("Content-Length", 0)), 0)
        body = bytearray()
        while size := int(self.rfile.readline(100).split(b";")[0], 16):
            body += self._exactly(size + 2, len(body))[:-2]
        self.rfile.readline(100)
        return bytes(body)

    def _exactly(self, size: int, so_far: int) -> bytes:
        if so_far + size > MAX_BODY_BYTES:
            self._too_large(f"{self.command} {self.path}")
            raise ConnectionError("The request is too large.")
        data = self.rfile.read(max(size, 0))
        if len(data) != size:
            raise ConnectionError("The request was cut short.")
        return data

    def log_message(self, format: str, *args: Any) -> None:
        pass


def stop_listening(listener: socket.socket, thread: threading.Thread) -> None:
    """Closing a socket does not wake a thread that is waiting on it, so connect once. Tell the thread to end first."""
    with contextlib.suppress(OSError), socket.socket() as wakeup:
        wakeup.connect(listener.getsockname())
    thread.join()
    listener.close()


def free_port() -> int:
    """For another process to listen on. It is below those that systems hand out, so no connection takes it first."""
    for port in random.SystemRandom().sample(range(11_000, 32_768), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port from 11000 to 32767 is free on 127.0.0.1.")
