"""Lines to and from a stream. Threads do the work, because stdio may be a pipe, a socket, a terminal or a file."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import IO, Any, NamedTuple

_EDGE_BYTES = 512
_CHUNK_BYTES = 1 << 20


class Oversized(NamedTuple):
    """The two ends of a line that was too long to hold."""

    head: bytes
    tail: bytes


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop is closed, and nobody is left to tell
        loop.call_soon_threadsafe(callback, *arguments)


class Inlet:
    """Iterate for the lines. It reads only a little ahead, so a slow consumer slows the sender."""

    def __init__(self, stream: IO[bytes], limit: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._lines: asyncio.Queue[bytes | Oversized | None] = asyncio.Queue()
        self._room = threading.Semaphore(4)
        threading.Thread(target=self._read, args=(stream, limit), daemon=True).start()

    def __aiter__(self) -> "Inlet":
        return self

    async def __anext__(self) -> bytes | Oversized:
        line = await self._lines.get()
        self._room.release()
        if line is None:
            raise StopAsyncIteration
        return line

    def end(self) -> None:
        """Stop after the lines that have been read."""
        self._lines.put_nowait(None)

    def _read(self, stream: IO[bytes], limit: int) -> None:
        with contextlib.suppress(OSError), stream:
            while self._room.acquire() and (line := stream.readline(limit + 1)):
                if len(line) > limit and not line.endswith(b"\n"):
                    post(self._loop, self._lines.put_nowait, _skip_rest(stream, line))
                else:
                    post(self._loop, self._lines.put_nowait, line if line.endswith(b"\n") else line + b"\n")
        post(self._loop, self.end)


def _skip_rest(stream: IO[bytes], start: bytes) -> Oversized:
    tail = start[-_EDGE_BYTES:]
    while not tail.endswith(b"\n") and (more := stream.readline(_CHUNK_BYTES)):
        tail = (tail + more)[-_EDGE_BYTES:]
    return Oversized(start[:_EDGE_BYTES], tail)


class Outlet:
    """Writes whole lines, in order."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._loop = asyncio.get_running_loop()
        self._lines: queue.SimpleQueue[tuple[bytes, asyncio.Future[bool]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, args=(stream,), daemon=True).start()

    def write(self, line: bytes) -> asyncio.Future[bool]:
        """The future says whether the line went out. It need not be awaited."""
        written = self._loop.create_future()
        self._lines.put((line, written))
        return written

    def close(self) -> None:
        """Close the stream after the lines that are queued."""
        self._lines.put(None)

    def _write(self, stream: IO[bytes]) -> None:
        while (item := self._lines.get()) is not None:
            try:
                stream.write(item[0])
                stream.flush()
            except OSError:
                post(self._loop, settle, item[1], False)
            else:
                post(self._loop, settle, item[1], True)
        with contextlib.suppress(OSError):
            stream.close()


def settle(future: asyncio.Future[Any], value: object) -> None:
    if not future.done():
        future.set_result(value)
