"""Server-sent events: a document again whenever it changes, or a run's updates."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal

import msgspec
from starlette.responses import StreamingResponse

from surefoot.core.errors import Error
from surefoot.core.report import describe_update
from surefoot.desk.runs import RunRequest
from surefoot.desk.source import Json, Source

# A feed ends by itself and its client reconnects, so a host app's shutdown never waits long for one.
_LIFETIME = 20.0
_POLL_SECONDS = 0.4
_LONGEST_REST = 5.0


class UpdatesAsk(RunRequest, kw_only=True):
    after: int = 0
    updates: Literal["milestones", "final", "all"] = "milestones"


def _event(name: str, data: object, id: int | None = None) -> bytes:
    return b"%bevent: %b\ndata: %b\n\n" % (b"id: %d\n" % id if id else b"", name.encode(), msgspec.json.encode(data))


class Feeds:
    def __init__(self) -> None:
        self.is_closing = False

    async def _stream(self, poll: Callable[[], Awaitable[tuple[bytes, bool]]]) -> StreamingResponse:
        """`poll` gives what to send and whether that is all. The first is made here, so its error sets the status."""
        first = await poll()

        async def chunks() -> AsyncIterator[bytes]:
            (chunk, is_last), until, rest = first, time.monotonic() + _LIFETIME, _POLL_SECONDS
            yield b"retry: 500\n\n" + chunk
            while not (is_last or self.is_closing) and time.monotonic() < until:
                await asyncio.sleep(rest)
                began = time.monotonic()
                try:
                    chunk, is_last = await poll()
                except Error as error:
                    chunk, is_last = _event("problem", {"error": type(error).__name__, "message": str(error)}), True
                rest = min(max(_POLL_SECONDS, 4 * (time.monotonic() - began)), _LONGEST_REST)  # spare a slow store
                if chunk:
                    yield chunk

        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        return StreamingResponse(chunks(), media_type="text/event-stream", headers=headers)

    async def of_document(self, read: Callable[[], Awaitable[Json]]) -> StreamingResponse:
        sent: Json | None = None

        async def poll() -> tuple[bytes, bool]:
            nonlocal sent
            document = await read()
            previous, sent = sent, document | {"now": None}
            return b"" if previous == sent else _event("snapshot", document), False

        return await self._stream(poll)

    async def of_updates(self, source: Source, ask: UpdatesAsk) -> StreamingResponse:
        follower = source.client(ask).follower(ask.id, ask.after, ask.updates)

        async def poll() -> tuple[bytes, bool]:
            found = await source.home.aread(follower.poll)
            chunk = b"".join(_event("update", describe_update(each), each.cursor) for each in found)
            return chunk + (_event("end", {}) if follower.has_ended else b""), follower.has_ended

        return await self._stream(poll)
