"""A store as the command and the desk use it, so that neither has to know the engine.

A method that takes a `Reader` is one part of a read: call it inside `read` or `aread`, which give one consistent view.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from msgspec import Raw

from surefoot.api import describe, operator
from surefoot.api.handle import Handle
from surefoot.api.place import Place
from surefoot.api.retry_preview import RetryPreview, preview_retry
from surefoot.api.watch import Follower, feed_items
from surefoot.core import undo
from surefoot.core.chain import Key
from surefoot.core.errors import Conflict
from surefoot.core.events import RunRef
from surefoot.core.listing import Head
from surefoot.core.status import WorkerReport
from surefoot.core.updates import FeedItem
from surefoot.engine.flow import block, drive
from surefoot.engine.history import Listener
from surefoot.engine.transaction import Draft, Transaction
from surefoot.store.contract import Query, Reader, Writer

T = TypeVar("T")
Check = Callable[[Reader], object]


class Client:
    """One store, and the tenant in which a run's id is looked up. `only_tenant` limits what a person is shown."""

    def __init__(self, place: Place, only_tenant: str | None = None) -> None:
        self.place = place
        self.tenant = place.tenant
        self.only_tenant = only_tenant

    def in_tenant(self, tenant: str) -> "Client":
        return Client(self.place._replace(tenant=tenant), self.only_tenant)

    def may_open(self, ref: RunRef) -> bool:
        return self.only_tenant in (None, ref.tenant)

    # The store

    def open(self, *, create: bool = False) -> "Client":
        block(self.place.engine.open(create=create))
        return self

    @property
    def label(self) -> str:
        """The address of the open store, without a password."""
        return self.place.engine.store.label

    @property
    def store_id(self) -> str:
        return self.place.engine.store.id

    @property
    def max_value_bytes(self) -> int:
        return self.place.engine.settings.max_value_bytes

    def now(self) -> float:
        return self.place.engine.system.now()

    def read(self, work: Callable[[Reader], T]) -> T:
        return block(self.place.engine.read(work))

    async def aread(self, work: Callable[[Reader], T]) -> T:
        """Read on another thread, so that the event loop never waits for the store."""
        return await drive(self.place.engine.read(work))

    def write(self, job: Callable[[Writer], T]) -> T:
        return block(self.place.engine.commit(job))

    # Many runs

    def page(
        self, reader: Reader, query: Query, keep: Callable[[describe.Listed], bool] | None = None
    ) -> list[describe.Listed]:
        return describe.page(reader, self.place.engine, query, keep)

    def listed(self, reader: Reader, head: Head) -> describe.Listed:
        return describe.Lister(reader, self.place.engine).seen(head)

    def every_run(self, query: Query) -> list[describe.Listed]:
        return block(describe.every_run(self.place.engine, query))

    def workers(self, reader: Reader) -> dict[str, WorkerReport]:
        return describe.live_workers(reader, self.place.engine)

    # One run

    def key(self, id: str) -> Key:
        return self.place.key("run", id)

    def handle(self, id: str) -> Handle[Any]:
        return Handle(self.place, id)

    def head(self, reader: Reader, id: str) -> Head:
        """Raises `NotFound`, saying why, if there is no such run."""
        head = reader.heads([self.key(id)]).get(self.key(id))
        return self.look(reader, id).head if head is None or head.deleted else head

    def look(self, reader: Reader, id: str) -> describe.RunView:
        return describe.look(reader, self.place.engine, self.key(id))

    def loader(self, id: str, listener: Listener | None = None) -> describe.RunLoader:
        return describe.RunLoader(self.place.engine, self.key(id), listener)

    def follower(self, id: str, after: int, policy: str) -> Follower:
        return Follower(self.place.engine, self.key(id), after, policy)

    def feed(self, reader: Reader, id: str, before: int, most: int) -> list[tuple[int, FeedItem]]:
        """The latest progress, heartbeats and emitted values before a cursor: whole rows, until there are `most`."""
        items: list[tuple[int, FeedItem]] = []
        for row in reversed(reader.feed(self.key(id), 0)):
            if len(items) < most and row[0] < before:
                items[:0] = feed_items([row])
        return items

    def preview_retry(self, reader: Reader, id: str) -> RetryPreview:
        return preview_retry(reader, self.place.engine, self.key(id))

    # Actions that are refused if `check` raises. It sees the store in the action's own transaction.

    def act_checked(self, verb: Literal["retry", "recheck", "cancel"], id: str, by: str, check: Check) -> None:
        act = {"retry": operator.retry, "recheck": operator.recheck, "cancel": operator.cancel}[verb]
        self._act_if(id, check, functools.partial(act, by=by))

    def resolve_checked(
        self, id: str, by: str, check: Check, outcome: str, call: int | None, attempt: int | None, value: Raw, note: str
    ) -> None:
        def resolve(transaction: Transaction, draft: Draft) -> None:
            operator.resolve(transaction, draft, outcome, by, call=call, attempt=attempt, value=value, note=note)

        self._act_if(id, check, resolve)

    def rewind_at(self, id: str, revision: int, call: int, by: str | None) -> None:
        self._act_if(
            id, self._is_at(id, revision), functools.partial(operator.rewind, call=call, by=operator.actor(by))
        )

    def undo_at(self, id: str, revision: int, by: str | None) -> RunRef:
        """Returns the run that does it."""
        self._act_if(id, self._is_at(id, revision), functools.partial(operator.undo, by=operator.actor(by)))
        return undo.run_ref(RunRef(self.tenant, id))

    def _is_at(self, id: str, revision: int) -> Check:
        def check(reader: Reader) -> None:
            if (found := self.head(reader, id).link.revision) != revision:
                message = f"Run {id!r} has changed since you looked, so nothing was done. Look again."
                raise Conflict(message, expected=revision, found=found)

        return check

    def _act_if(self, id: str, check: Check, act: Callable[[Transaction, Draft], object]) -> None:
        engine, key = self.place.engine, self.key(id)
        known = self.read(lambda reader: engine.db.load(reader, key))

        def job(transaction: Transaction) -> None:
            draft = transaction.existing(key, known)
            check(transaction.writer)
            act(transaction, draft)

        block(engine.transact(job, key))
