"""Serves a desk until it is interrupted."""

import contextlib
import errno
import signal
import socket
from collections.abc import Iterator

import uvicorn

from surefoot.core.errors import Invalid
from surefoot.desk.web import Desk

USUAL_PORT = 7433


class Server(uvicorn.Server):
    def __init__(self, desk: Desk) -> None:
        # Proxy headers are left as they came, for the desk's own checks to see.
        config = uvicorn.Config(
            desk,
            log_config=None,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)
        self._desk = desk

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._desk._feeds.is_closing = True
        await super().shutdown(sockets)


def listen(host: str, port: int | None) -> socket.socket:
    """With no port, take the usual one, or any free one if that is in use."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        if port is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            return listen(host, 0)
        raise Invalid(f"The desk cannot listen on {host!r}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits for an ACK
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C or SIGTERM leaves the block quietly, so that what was opened inside it is closed."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)
