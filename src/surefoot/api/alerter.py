"""A worker's part in alerts: it registers its program's handlers, starts their runs, and finds effects left unknown.

A process that dies inside an effect records nothing. A worker that knows the workflow takes the run over, and parks it
if it must. If none does, it falls to this one to record that the owner is gone, which raises the alert.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping

from msgspec import DecodeError, structs

from surefoot.api import describe
from surefoot.core import alerts, labels
from surefoot.core.alerts import Alert
from surefoot.core.chain import Key, Link
from surefoot.core.errors import Blocked, Invalid, NewerRelease, NotFound
from surefoot.core.listing import Head
from surefoot.core.run import Run
from surefoot.engine import claims
from surefoot.engine.definition import Definition
from surefoot.engine.engine import Engine
from surefoot.engine.request import Binding
from surefoot.engine.system import log
from surefoot.engine.transaction import Transaction
from surefoot.store.alert_tables import Handler
from surefoot.store.contract import Reader, Writer

POLL_SECONDS = 0.5
_MOST_STARTED = 50  # for each handler, in one commit
_MOST_ORPHANS = 100  # whose histories are read in one look
_IDS_A_LOOK = 50
_UNREADABLE = (Blocked, NewerRelease, NotFound)


class Alerter:
    def __init__(self, engine: Engine, registry: Mapping[str, Definition]) -> None:
        self._engine = engine
        self._registry = registry
        self._registered: list[Handler] = []
        self._harmless: dict[Key, Link] = {}  # runs whose owner is gone, and was in no effect
        self._warned: set[str] = set()
        self._next = 0.0

    def _handlers(self) -> list[Handler]:
        return [Handler(each.name, kind) for each in list(self._registry.values()) for kind in each.alerts]

    def register(self, writer: Writer) -> None:
        """Call it with each heartbeat."""
        if handlers := self._handlers():
            writer.alerts().register(handlers, self._engine.system.now(), writer.now() + self._engine.settings.lease)

    async def start_due(self) -> None:
        engine = self._engine
        if engine.system.monotonic() < self._next:
            return
        self._next = engine.system.monotonic() + POLL_SECONDS
        if not (handlers := self._handlers()):
            return
        if handlers != self._registered:  # some may have been declared since the last heartbeat
            await engine.commit(self.register)
            self._registered = handlers

        def look(reader: Reader) -> tuple[list[tuple[str, Alert]], list[Key]]:
            wants_orphans = any(each.kind == "unknown" for each in handlers)
            return reader.alerts().oldest(handlers, _MOST_STARTED), self._orphans(reader) if wants_orphans else []

        due, orphans = await engine.read(look)
        bindings = {each: binding for each in due if (binding := self._binding_or_warning(*each))}
        if bindings:
            await engine.transact(functools.partial(self._start, bindings))
        if orphans:
            await engine.transact(functools.partial(_fence_off, orphans))
        if orphans or len(bindings) >= _MOST_STARTED:
            self._next = 0.0

    def _binding_or_warning(self, handler: str, alert: Alert) -> Binding | None:
        """An alert that cannot be started is kept for mended code, and holds up none of the worker's other work."""
        try:
            return self._binding(handler, alert)
        except (Invalid, DecodeError) as error:
            if handler not in self._warned:
                self._warned.add(handler)
                log.warning("The handler %s cannot be started for run %r: %s", handler, alert.run, error)
            return None

    def _binding(self, handler: str, alert: Alert) -> Binding:
        definition, update = self._registry[handler], alert.update()
        try:
            arguments = definition.arguments((update,), {}, sys.maxsize)
        except Invalid:  # a wait's details may be nested too deeply to go inside anything
            arguments = definition.arguments((structs.replace(update, data=None),), {}, sys.maxsize)
        binding = Binding(definition, arguments, update.trace, ((alerts.LABEL, alert.kind),), labels.HIGHEST_PRIORITY)
        with contextlib.suppress(Exception):  # the claim asks for the limit's key again, and blocks the run saying why
            return binding._replace(uses=definition.limits.uses(arguments.named) if definition.limits else ())
        return binding

    def _start(self, bindings: dict[tuple[str, Alert], Binding], transaction: Transaction) -> None:
        """Workers take turns by locking the first of an alert's ids."""
        transaction.writer.expect([next(_keys(*each)) for each in bindings])
        for each in transaction.writer.alerts().remove(list(bindings)):
            if key := _first_free(transaction, _keys(*each)):
                claims.create(transaction, key, bindings[each], self._engine.store.id)

    def _orphans(self, reader: Reader) -> list[Key]:
        """The runs whose owner is gone from inside an effect, and that no worker is about to take."""
        engine = self._engine
        heads = reader.orphans([owner for owner in reader.owners() if engine.system.is_dead(owner)])
        self._harmless = {head.key: head.link for head in heads if self._harmless.get(head.key) == head.link}
        if not (heads := [head for head in heads if head.key not in self._harmless]):
            return []
        known = {name for worker in describe.live_workers(reader, engine).values() for name in worker.workflows}
        overdue = reader.now() - engine.settings.lease
        left = [each for each in heads if each.lease_until < overdue or _workflow_of(each) not in known]
        found = []
        for head in left[:_MOST_ORPHANS]:
            with contextlib.suppress(*_UNREADABLE):
                if _is_in_doubt(engine.db.load(reader, head.key).run):
                    found.append(head.key)
                    continue
            self._harmless[head.key] = head.link
        return found


def _keys(handler: str, alert: Alert) -> Iterator[Key]:
    return (Key(alert.tenant, "run", id) for id in alerts.run_ids(handler, alert.update()))


def _first_free(transaction: Transaction, keys: Iterator[Key]) -> Key | None:
    """A run that was pruned still has its head."""
    while some := list(itertools.islice(keys, _IDS_A_LOOK)):
        taken = transaction.writer.heads(some)
        if free := [key for key in some if key not in taken and key not in transaction.drafts]:
            return free[0]
    return None


def _workflow_of(head: Head) -> str:
    return head.summary.workflow if head.summary else ""


def _is_in_doubt(run: Run) -> bool:
    """Any other run is left to its owner, which may only be paused."""
    return bool(run.effects_in_flight() or run.unknown_calls()) and alerts.LABEL not in run.start.labels


def _fence_off(keys: list[Key], transaction: Transaction) -> None:
    for key in filter(transaction.writer.try_lock, keys):
        with contextlib.suppress(*_UNREADABLE):
            transaction.fence_off(transaction.existing(key))
