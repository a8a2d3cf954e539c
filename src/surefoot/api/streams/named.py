"""What the handles of states and streams share: where they point, reading events, deleting and listing."""

from typing import Any

import msgspec

from surefoot.api.place import Home, Place
from surefoot.api.streams import recorded, recovery
from surefoot.api.streams.recorded import Job
from surefoot.core import streams
from surefoot.core.chain import Envelope, Key
from surefoot.core.limits import check_id, whole_number
from surefoot.core.streams import ANY, Event, Expect
from surefoot.engine.context import workflow_calls
from surefoot.store import paging
from surefoot.store.contract import Query, Reader, Writer


class Target:
    """Made inside `app.using`, it keeps that scope. Made outside, as in a module, it follows the caller's."""

    __slots__ = ("app", "is_contended", "kind", "latest", "name", "pinned")

    def __init__(self, app: Home, kind: str, name: str) -> None:
        self.app = app
        self.kind = kind
        self.name = check_id(name, f"name of the {kind}")
        self.pinned = app._using.get()
        self.latest: tuple[Place, Any] | None = None
        self.is_contended = False  # its last write found another's first, so a guess at the head would be wasted

    def locate(self) -> tuple[Place, Key]:
        place = self.pinned or self.app._place()
        return place, Key(place.tenant, "stream", self.name)

    def recall(self, place: Place) -> Any:
        """The head that this handle last saw there. It may be stale: an append on it is checked against its hash."""
        latest = self.latest
        return latest[1] if latest is not None and latest[0] == place else None


class Named:
    def __init__(self, target: Target) -> None:
        self.name = target.name
        self._target = target

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def optional_count(value: int | None, what: str) -> int | None:
    return None if value is None else whole_number(value, what)


def optional_id(value: str | None) -> str | None:
    return None if value is None else check_id(value, "id of the event")


def _row(revision: int, envelope: Envelope) -> Any:
    """An event as plain data, which a run can record: its fields in order, less `attributes` if it has none."""
    row = msgspec.structs.astuple(streams.event_of(revision, envelope))
    row = row[:-1] if row[-1] is msgspec.UNSET else row
    noted = streams.noted_data(envelope)
    return {"row": row, "noted": noted} if noted else row


async def events(self: Named, after: int = 0, *, limit: int | None = None, last: int | None = None) -> list[Event]:
    """The verified events past revision `after`, oldest first: the first `limit` of them, or the `last` so many."""
    target = self._target
    place, key = target.locate()
    span = (whole_number(after, "after"), optional_count(limit, "limit"), optional_count(last, "last"))

    def read(reader: Reader) -> list[Any]:
        head = recovery.find(reader, key, target.kind)
        return recovery.events(reader, head, *span, _row) if head else []

    async def look() -> list[Any]:
        return await place.engine.read(read) if await place.engine.has_store() else []

    def present(rows: list[Any]) -> list[Event]:
        schemas = place.app._schemas
        found = [(Event(*row["row"]), row["noted"]) if type(row) is dict else (Event(*row), None) for row in rows]
        is_declared = schemas.versions and target.kind == "stream"
        return [schemas.present(key, event, noted) if is_declared else event for event, noted in found]

    return await recorded.read(place.engine, f"{target.kind}.events", [key.name, *span], look, present)


async def delete(self: Named, *, expect: Expect = ANY) -> bool:
    """Erase every event and checkpoint, for good, and free the name. Returns whether there was anything to erase."""
    target, expected = self._target, streams.parse_expect(expect)
    place, key = target.locate()
    if expected is None:
        recorded.refuse_in_body(f"delete on {key.name!r}", "Give it expect=, or move it to the workflow")
    if not workflow_calls() and not await place.engine.has_store():
        return False

    def job(writer: Writer) -> bool:
        head = writer.lock(key)
        streams.check_kind(head, target.kind)
        if head is not None:
            streams.check_expected(key, expected, head.link.revision)
            writer.delete(key, tombstone=False)
        return head is not None

    async def prepare() -> Job[bool]:
        return job

    return await recorded.write(place.engine, f"{target.kind}.delete", [key.name, expected], prepare, key)


async def names(place: Place, prefix: str | None) -> list[str]:
    query = Query(place.tenant, "stream", prefix=prefix and check_id(prefix, "prefix"))

    def read(reader: Reader) -> list[str]:
        return sorted(head.key.name for head in paging.all_heads(reader.search, query))

    async def look() -> list[str]:
        return await place.engine.read(read) if await place.engine.has_store() else []

    return await recorded.read(place.engine, "streams", prefix, look, list)
