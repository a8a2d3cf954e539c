"""The server's process. After it dies, the next request starts another."""

import asyncio
import functools
import subprocess
import threading
import uuid
from collections.abc import Awaitable, Callable, Sequence

import surefoot
from surefoot.integrations.mcp import wire
from surefoot.integrations.mcp.pipes import Inlet, Outlet, Oversized, post, settle

_LAST_WORDS_SECONDS = 1.0  # a child of the server may keep its output open
_HANDSHAKE_SECONDS = 60.0
_EXIT_SECONDS = 5.0
_TERMINATE_SECONDS = 1.0


class Process:
    """`on_line` gets all of its output, and then `on_end` how it ended."""

    def __init__(
        self,
        command: Sequence[str],
        limit: int,
        on_line: Callable[[bytes | Oversized], Awaitable[None]],
        on_end: Callable[[str], None],
    ) -> None:
        try:
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            raise surefoot.Invalid(
                f"The server {command[0]!r} cannot be started: {error.strerror}. Give its program and then each "
                "argument as a word of its own, after --."
            ) from None
        assert self._child.stdin and self._child.stdout
        loop = asyncio.get_running_loop()
        self.input = Outlet(self._child.stdin)
        self._output = Inlet(self._child.stdout, limit)
        self._exited: asyncio.Future[int] = loop.create_future()
        self._exited.add_done_callback(lambda _: loop.call_later(_LAST_WORDS_SECONDS, self._output.end))
        threading.Thread(target=lambda: post(loop, settle, self._exited, self._child.wait()), daemon=True).start()
        self._is_silent = False
        self.ended = loop.create_task(self._listen(on_line, on_end))

    @property
    def is_ending(self) -> bool:
        return self._is_silent or self._exited.done()

    async def _listen(
        self, on_line: Callable[[bytes | Oversized], Awaitable[None]], on_end: Callable[[str], None]
    ) -> None:
        async for line in self._output:
            await on_line(line)
        self._is_silent = True
        await self.stop(_LAST_WORDS_SECONDS)  # without its output it is of no use, even if it lives
        code = self._exited.result()
        on_end(f"was killed by signal {-code}" if code < 0 else f"exited with code {code}")

    async def stop(self, patience: float) -> None:
        """Close its input; if that does not end it, ask; then insist."""
        self.input.close()
        for wait, then in ((patience, self._child.terminate), (_TERMINATE_SECONDS, self._child.kill)):
            await asyncio.wait([self._exited], timeout=wait)
            then()
        await asyncio.wait([self._exited])


class Server:
    def __init__(
        self,
        command: Sequence[str],
        limit: int,
        on_line: Callable[[bytes | Oversized], Awaitable[None]],
        on_end: Callable[[str], None],
    ) -> None:
        self._start = functools.partial(Process, command, limit, self._hear, on_end)
        self._on_line = on_line
        self._process = self._start()
        self._starting = asyncio.Lock()
        self._is_stopping = False
        self._opening: wire.Message | None = None
        self._is_initialized = False
        self._greeting: tuple[str, asyncio.Future[None]] | None = None

    def write(self, line: bytes) -> None:
        """What is written to a dead server is dropped. Before a request, await `ready`."""
        if not self._process.ended.done():
            self._process.input.write(line)

    def note(self, message: wire.Message) -> None:
        """Older protocol versions open with a handshake, which the client will not repeat for a new process."""
        if message.method == "initialize":
            self._opening, self._is_initialized = message, False
        elif message.method == "notifications/initialized":
            self._is_initialized = True

    async def ready(self) -> None:
        """Raises `NotApplied` if there is no server to send to."""
        async with self._starting:
            if self._process.is_ending:
                await asyncio.wait([self._process.ended])
            if self._process.ended.done() and not self._is_stopping:
                try:
                    self._process = self._start()
                except surefoot.Invalid as error:
                    raise surefoot.NotApplied(str(error)) from None
                if self._opening and self._is_initialized:
                    await self._greet(self._opening)
            if self._process.ended.done() or self._is_stopping:
                raise surefoot.NotApplied("The MCP server is not running, so nothing was sent. See its log.")

    async def _greet(self, opening: wire.Message) -> None:
        id, answered = self._greeting = f"surefoot-{uuid.uuid4().hex}", asyncio.get_running_loop().create_future()
        self.write(wire.message(id=id, method="initialize", params=opening.params).line)
        either: list[asyncio.Future[None]] = [answered, self._process.ended]
        await asyncio.wait(either, timeout=_HANDSHAKE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if answered.done():
            self.write(wire.message(method="notifications/initialized").line)
        else:
            await self._end(0)

    async def _hear(self, line: bytes | Oversized) -> None:
        if self._greeting and isinstance(line, bytes) and self._greeting[0].encode() in line:
            settle(self._greeting[1], None)
            self._greeting = None
        else:
            await self._on_line(line)

    async def stop(self, *, at_once: bool = False) -> None:
        self._is_stopping = True
        await self._end(0 if at_once else _EXIT_SECONDS)

    async def _end(self, patience: float) -> None:
        await self._process.stop(patience)
        await asyncio.wait([self._process.ended], timeout=_EXIT_SECONDS)
