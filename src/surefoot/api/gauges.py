"""What OpenTelemetry's gauges report of a whole store: its runs by status, and the oldest unknown and queued ones."""

import contextlib
import sys
from typing import Any

from surefoot.api import describe
from surefoot.api.client import Client
from surefoot.api.place import Place
from surefoot.api.selection import count_by_status
from surefoot.core.errors import NotFound
from surefoot.core.status import Status
from surefoot.engine.engine import Engine
from surefoot.store.contract import Query, Reader


async def read(place: Place) -> dict[str, dict[str, Any]]:
    engine = place.engine

    def look(reader: Reader) -> dict[str, dict[str, Any]]:
        now = engine.system.now()
        queued = min([now, *(since for _, _, since in reader.backlog(None))])
        ages = {"unknown": now - _unknown_since(reader, engine, now), "queued": now - queued}
        return {"runs": count_by_status(reader, Client(place), Query()), "oldest": ages}

    if await engine.has_store():
        return await engine.read(look)
    return {"runs": {status.value: 0 for status in Status}, "oldest": {"unknown": 0.0, "queued": 0.0}}


def _unknown_since(reader: Reader, engine: Engine, since: float) -> float:
    """A listing changes with every recheck, so histories are read: of the oldest runs, until none can be older."""
    listed = describe.page(reader, engine, Query(statuses=[Status.UNKNOWN], limit=sys.maxsize))
    for head, summary in sorted(listed, key=lambda each: each.summary.created):
        if summary.created >= since:
            break
        with contextlib.suppress(NotFound):
            run = describe.look_cached(reader, engine, head.key).run
            attempts = [each for call in run.unknown_calls() for each in call.attempts] if run else []
            since = min([since, *(each.began for each in attempts if each.state == "unknown")])
    return since
