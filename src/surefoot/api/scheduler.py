"""A worker's part in schedules: it registers those of its program, and starts their runs by the rules in `core`."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw, structs

from surefoot.api.streams import recovery
from surefoot.core import chain, checkpoint, schedules, streams
from surefoot.core.chain import Envelope, Key
from surefoot.core.errors import Blocked, Conflict, Invalid, NewerRelease, NotFound
from surefoot.core.listing import Head
from surefoot.core.schedules import Declared, Entry
from surefoot.core.status import ENDED
from surefoot.engine import claims
from surefoot.engine.definition import Definition
from surefoot.engine.engine import Engine
from surefoot.engine.request import Binding
from surefoot.engine.system import log
from surefoot.engine.transaction import Transaction, new_stamp
from surefoot.store import paging
from surefoot.store.contract import Append, Query, Reader

_LONGEST_PAUSE = 60.0  # another worker may register another rule
_QUEUE_POLL_SECONDS = 0.5
_MOST_ENTRIES = 100  # in one commit
_FAULTS = (Blocked, Conflict, Invalid, NewerRelease, NotFound)  # of one schedule or run, and not of the store


class _Outlook(NamedTuple):
    pause: float  # before the next look
    until_tick: float
    warning: str = ""


_DUE = _Outlook(0.0, 0.0)


class Scheduler:
    """Workers that disagree about a schedule all follow the one that registered it last."""

    def __init__(self, engine: Engine, registry: Mapping[str, Definition]) -> None:
        self._engine = engine
        self._registry = registry
        self._registered: set[Declared] = set()
        self._looks_at: dict[Declared, float] = {}
        self._warnings: dict[Declared, str] = {}

    async def start_due(self) -> None:
        now = self._engine.system.now
        for definition in list(self._registry.values()):
            for declared in definition.schedules:
                if not 0 < self._looks_at.get(declared, 0.0) - now() <= _LONGEST_PAUSE:  # the clock may be set back
                    try:
                        pause = await self._advance(definition, declared)
                    except _FAULTS as error:
                        log.warning("The schedule of %s cannot go on: %s", definition.name, error)
                        pause = _LONGEST_PAUSE
                    self._looks_at[declared] = now() + min(pause, _LONGEST_PAUSE)

    async def _advance(self, definition: Definition, declared: Declared) -> float:
        """Returns how long nothing more will be due."""
        key = Key(declared.tenant, "stream", declared.stream)
        outlook = await self._engine.read(lambda reader: _look(reader, key)) if declared in self._registered else _DUE
        self._engine.system.expect(outlook.until_tick)
        if outlook.warning and outlook.warning != self._warnings.get(declared):
            log.warning("The schedule of %s is ahead of the clock. %s", definition.name, outlook.warning)
        self._warnings[declared] = outlook.warning
        if outlook.pause <= 0:
            write = functools.partial(self._write, definition, declared, key)
            if await self._engine.transact(write, key):
                self._registered.add(declared)
        return outlook.pause

    def _write(self, definition: Definition, declared: Declared, key: Key, transaction: Transaction) -> bool:
        """Returns whether it is registered. A new rule waits until the ticks of the old one are on record."""
        writer = transaction.writer
        head, now = writer.lock(key), writer.now()
        last, new = last_entry(writer, head), list[Entry]()
        is_busy = last is not None and _is_busy(writer, key, last)
        while last is not None and len(new) < _MOST_ENTRIES and (due := schedules.decide(last, now, is_busy)):
            entry, tick = due
            if entry.outcome == "started":
                try:
                    self._start(transaction, definition, key.tenant, entry, tick)
                    is_busy = True
                except _FAULTS as error:
                    entry = structs.replace(entry, outcome="skipped", run=last.run, reason=str(error))
            new.append(last := entry)
            if entry.outcome == "missed":
                break
        is_registered = last is not None and (declared in self._registered or last.schedule == declared.schedule)
        if not (is_registered or new):
            new, is_registered = [schedules.registration(last, definition.name, declared.schedule, now)], True
        if new:
            _append(transaction, key, head, new)
        return is_registered

    def _start(self, transaction: Transaction, definition: Definition, tenant: str, entry: Entry, tick: float) -> None:
        arguments = definition.arguments((entry.schedule.local(tick),), {}, self._engine.settings.max_value_bytes)
        binding = Binding(
            definition, arguments, uses=definition.limits.uses(arguments.named) if definition.limits else ()
        )
        claims.create(transaction, Key(tenant, "run", entry.run), binding, self._engine.store.id)


def _look(reader: Reader, key: Key) -> _Outlook:
    last, now = last_entry(reader, recovery.find(reader, key)), reader.now()
    if last is None or (last.queue and not _is_busy(reader, key, last)):
        return _DUE
    until_tick = (last.next_tick or math.inf) - now
    return _Outlook(min(until_tick, _QUEUE_POLL_SECONDS if last.queue else math.inf), until_tick, last.warning(now))


def _is_busy(reader: Reader, key: Key, last: Entry) -> bool:
    heads = reader.heads([Key(key.tenant, "run", last.run)]).values() if last.run else ()
    return any(head.summary is not None and head.summary.status not in ENDED for head in heads)


def _append(transaction: Transaction, key: Key, head: Head | None, entries: list[Entry]) -> None:
    writer, link, time = transaction.writer, head.link if head else chain.origin(key), transaction.system.now()
    envelopes = [
        Envelope(f"schedule.{each.outcome}", time, new_stamp(), Raw(msgspec.json.encode(each))) for each in entries
    ]
    writer.append([Append(key, "stream", link, chain.seal(link, envelopes))])
    if head and checkpoint.is_due(link.revision, link.revision + len(entries), checkpoint.USUAL_SPAN):
        # Nothing before the new entries is needed again, and a checkpoint is what lets `prune` delete it.
        writer.save_checkpoint(key, checkpoint.make(key, "schedule", 1, link, b"null"))


def last_entry(reader: Reader, head: Head | None) -> Entry | None:
    return next(iter(recent_entries(reader, head, 1)), None) if head else None


def recent_entries(reader: Reader, head: Head, most: int) -> list[Entry]:
    """Oldest first."""
    streams.check_kind(head, "stream")
    found = recovery.events(reader, head, recovery.floor_of(head).revision, last=most)
    try:
        return [msgspec.convert(event.data, Entry) for event in found]
    except msgspec.ValidationError as error:
        raise Invalid(f"The {head.key} holds an event that is not a schedule's ({error}). Delete the stream.") from None


def records(reader: Reader, tenant: str | None) -> Iterator[Head]:
    """The streams of the schedules that were ever registered."""
    return paging.all_heads(reader.search, Query(tenant, "stream", prefix=schedules.STREAM_PREFIX, statuses=[""]))
