"""How one call reads and writes a state: on a guess at its head where it can, and otherwise under its lock."""

from collections.abc import Callable
from typing import Any

from surefoot.api.streams import named, recorded, recovery
from surefoot.api.streams.named import Target
from surefoot.api.streams.recorded import Job
from surefoot.core import checkpoint, codec, state, streams
from surefoot.core.arguments import fingerprint
from surefoot.core.chain import Record
from surefoot.core.errors import Conflict, Invalid
from surefoot.core.limits import shorten
from surefoot.core.listing import Head
from surefoot.core.patch import Value
from surefoot.core.state import Change, Position
from surefoot.engine.context import workflow_calls
from surefoot.engine.transaction import new_stamp
from surefoot.store.contract import Append, Reader, Writer

Written = tuple[int, Any]  # the revision, and the total if it was an `add`
Decide = Callable[[Value], Change]


class Access:
    """One call's use of a state."""

    def __init__(self, target: Target, every: int, verb: str, id: str | None = None) -> None:
        self.target, self.every = target, every
        self.place, self.key = self.target.locate()
        self.engine = self.place.engine
        self.verb = verb
        self.id = named.optional_id(id)
        self.request = ""

    def plain(self, value: object) -> Any:
        """The value as it will be read back."""
        what, limit = f"the value for {self.key.name!r}", self.engine.settings.max_value_bytes
        remedy = "A state holds nothing else: convert it before you write it"
        return codec.decode(self.place.app._values.encode_document(value, what, limit, remedy, place="a state"))

    def changes(self, changes: object, what: str) -> Value:
        plain = self.plain(changes)
        if type(plain) is not dict or not all(type(key) is str for key in plain):
            raise Invalid(
                f"{what} must be a mapping of string keys to new values, but it is {shorten(repr(changes), 60)}."
            )
        return plain

    def position(self, reader: Reader, head: Head | None, at: int | None = None) -> Position:
        streams.check_kind(head, "state")
        if head is None:
            streams.check_reached(self.key, at or 0, 0)
            return state.empty(self.key)
        found = recovery.state_at(reader, head, at, self.target.recall(self.place))
        if at is None:
            self.target.latest = (self.place, found)
        return found

    async def look(self, at: int | None = None) -> Position:
        if not await self.engine.has_store():
            streams.check_reached(self.key, at or 0, 0)
            return state.empty(self.key)
        return await self.engine.read(lambda reader: self.position(reader, recovery.find(reader, self.key), at))

    def begin_write(self, request: object) -> None:
        if self.id is None:
            recorded.refuse_in_body(f"{self.verb} on {self.key.name!r}")
        else:
            self.request = fingerprint(codec.encode([self.verb, request], "the change", 2**62, canonical=True))

    async def write(self, request: object, expected: int | None, decide: Decide) -> Written:
        self.begin_write(request)
        if self.id is None and not workflow_calls() and (outcome := await self._append_blindly(expected, decide)):
            return outcome

        async def prepare() -> Job[Written]:
            if self.target.recall(self.place) is None:
                await self.look()
            return lambda writer: self.commit(writer, expected, lambda head, position: decide(position.value))

        return await self.record([request, expected], prepare)

    async def record(self, arguments: object, prepare: recorded.Prepare[Written]) -> Written:
        described = [self.key.name, arguments, self.id]
        return await recorded.write(self.engine, f"state.{self.verb}", described, prepare, self.key)

    async def _append_blindly(self, expected: int | None, decide: Decide) -> Written | None:
        """The fast path: a bare append on the last position seen. Only a locked head may refuse a write."""
        known: Position | None = self.target.recall(self.place)
        if known is None or self.target.is_contended or not self.engine.is_open:
            return None
        if expected not in (None, known.link.revision):
            return None
        if checkpoint.is_due(known.link.revision, known.link.revision + 1, self.every):
            return None
        try:
            change = decide(known.value)
        except (Conflict, Invalid):
            return None
        append, after = self._sealed(known, change)
        if not await self.engine.submit(append):
            return None
        self.target.latest = (self.place, after)
        return after.link.revision, change.data.get("value")

    def _sealed(self, position: Position, change: Change) -> tuple[Append, Position]:
        envelope = change.envelope(self.engine.system.now(), new_stamp(), self.id, self.request)
        record, after = state.advance(self.key, position, envelope)
        return Append(self.key, "state", position.link, [record], [self.id]), after

    def repeated(self, reader: Reader) -> Written | None:
        record: Record | None = reader.event_by_id(self.key, self.id) if self.id else None
        if self.id is None or record is None:
            return None
        [event] = recovery.events(reader, recovery.require(reader, self.key, "state"), record[0] - 1, 1)
        if event.data.get("request") != self.request:
            raise streams.id_reused(self.key, self.id, event.revision)
        return event.revision, event.data.get("value")

    def commit(
        self, writer: Writer, expected: int | None, decide: Callable[[Head | None, Position], Change]
    ) -> Written:
        head = writer.lock(self.key)
        if outcome := self.repeated(writer):
            return outcome
        known, position = self.target.recall(self.place), self.position(writer, head)
        self.target.is_contended = known is not None and known.link != position.link
        streams.check_expected(self.key, expected, position.link.revision)
        change = decide(head, position)
        append, after = self._sealed(position, change)
        writer.append([append])
        if checkpoint.is_due(position.link.revision, after.link.revision, self.every):
            recovery.save_checkpoint(writer, self.key, state.checkpoint_of(self.key, after), head and head.floor)
        self.target.latest = (self.place, after)
        return after.link.revision, change.data.get("value")
