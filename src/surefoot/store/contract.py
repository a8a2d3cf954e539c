"""What a store must do. It holds chains of records and data derived from them, and knows none of the rules.

Every method raises `StoreError` when the database fails; `transient` says whether trying again can help.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from msgspec import Struct

from surefoot.core.chain import Key, Link, Record, Space
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.listing import Head, Summary
from surefoot.store.alert_tables import AlertTables
from surefoot.store.limit_tables import LimitTables

T = TypeVar("T")

PAGE_BYTES = 8 * 1024 * 1024  # a page of events ends once it is over this


class Append(NamedTuple):
    """Records for one stream, stored only if its head is still `after`. Revision 0 creates the stream."""

    key: Key
    kind: str
    after: Link
    records: Sequence[Record]
    ids: Sequence[str | None] = ()  # one for each record, or none at all


class WorkerRow(NamedTuple):
    id: str
    seen: float  # on the store's clock
    report: bytes


class ReasonCount(NamedTuple):
    status: str
    workflow: str
    reason: str
    runs: int
    oldest: float  # change
    due: float | None  # the earliest


class ChangeCount(NamedTuple):
    period: int  # in which the runs last changed, from 0
    status: str
    workflow: str
    spent: str  # by each of them
    runs: int


class Query(Struct, frozen=True):
    """Selects heads, newest first. `before` is the `serial` of the last head on the previous page."""

    tenant: str | None = None
    space: Space | None = None
    prefix: str | None = None
    contains: str | None = None  # in the name or the workflow, ignoring case
    workflow: str | None = None
    labels: Sequence[tuple[str, str]] = ()  # it has all of these
    serials: Sequence[int] | None = None
    event_bytes: bytes | None = None  # somewhere in an event. No index serves this: it reads every event
    statuses: Sequence[str] = ()
    attention: bool = False
    owned: bool = False
    deleted: bool = False  # include tombstones
    before: int | None = None
    limit: int = 1000


class Reader(Protocol):
    """One consistent view of the store."""

    def now(self) -> float: ...
    def heads(self, keys: Sequence[Key]) -> dict[Key, Head]: ...
    def revisions(self, keys: Sequence[Key]) -> dict[Key, int]: ...
    def search(self, query: Query) -> list[Head]: ...
    def counts(self, query: Query | None = None) -> dict[tuple[str, str], int]:
        """Streams by tenant and stored status. Those that are not runs have the status ""."""

    def reasons(self, tenant: str | None) -> list[ReasonCount]:
        """The runs that need attention and have no owner."""

    def changes(self, tenant: str | None, since: float, step: float) -> list[ChangeCount]:
        """The runs that have changed since then, counted in periods of `step` seconds. It reads every listing."""

    def events(self, key: Key, after: int, limit: int) -> list[Record]:
        """The next records. A page may be short of `limit` to bound memory: only an empty one means the end."""

    def event_by_id(self, key: Key, id: str) -> Record | None: ...
    def checkpoints(self, key: Key, projection: str | None, upto: int | None, limit: int) -> list[Checkpoint]:
        """Highest revision first."""

    def feed(self, key: Key, after: int) -> list[tuple[int, bytes]]: ...
    def owners(self) -> list[str]: ...
    def orphans(self, owners: Sequence[str]) -> list[Head]:
        """Runs whose lease has lapsed, or that one of these owners holds."""

    def due(self, workflows: Sequence[str], owners: Sequence[str], limit: int, last_tenant: str = "") -> list[Key]:
        """Runs of these workflows that are due, or held by one of these owners, in the order of `fairness`."""

    def backlog(self, tenant: str | None) -> list[tuple[str, int, float]]:
        """For each workflow with runs that are due: their number, and the time since which the oldest has waited."""

    def workers(self) -> list[WorkerRow]: ...
    def limits(self) -> LimitTables: ...
    def alerts(self) -> AlertTables: ...


class Writer(Reader, Protocol):
    """One transaction. Lock a stream before deciding from it."""

    def expect(self, keys: Sequence[Key]) -> None:
        """These streams are about to be locked. A store may lock them now, together and in a fixed order."""

    def lock(self, key: Key) -> Head | None: ...
    def try_lock(self, key: Key) -> bool:
        """False if another transaction has locked the stream."""

    def lock_limits(self) -> LimitTables:
        """One transaction at a time has them. `now` is then no earlier than it was for the one before."""

    def append(self, appends: Sequence[Append]) -> list[bool]: ...
    def summarize(self, key: Key, summary: Summary, lease: float | None = None) -> None:
        """Store a run's listing. With `lease`, its owner also holds it for that many seconds from now."""

    def renew(self, owner: str, fences: Sequence[tuple[Key, int]], lease: float) -> None: ...
    def reserve(
        self, workflows: Sequence[str], owners: Sequence[str], limit: int, hold: float, last_tenant: str = ""
    ) -> list[Key]:
        """As `due`, and hide those runs from other workers for `hold` seconds."""

    def publish(
        self, key: Key, fence: int, progress: bytes, rows: Sequence[tuple[int, bytes]], keep: int | None
    ) -> None:
        """While `fence` owns the run: set its report of progress, add feed rows, and keep the last `keep`, or all."""

    def save_checkpoint(self, key: Key, checkpoint: Checkpoint) -> None: ...
    def drop_checkpoints(self, key: Key, projection: str | None, revisions: Sequence[int] | None) -> None: ...
    def reindex(self, key: Key, ids: Sequence[tuple[int, str | None]]) -> None:
        """Set the id under which each of these revisions is found."""

    def truncate(self, key: Key, kind: str, floor: Link) -> None:
        """Drop the events up to `floor`. A stream that does not exist is created with its head there."""

    def delete(self, key: Key, *, tombstone: bool) -> None: ...
    def save_worker(self, id: str, report: bytes | None) -> None:
        """None removes the worker."""


class Store(Protocol):
    """Thread-safe and fork-safe. A commit that returns is synced, and on any synchronous standby.

    After an error it may or may not be stored.
    """

    id: str
    label: str  # the address, without a password
    patience: float  # seconds of transient faults after which a caller is told

    def read(self, work: Callable[[Reader], T]) -> T: ...
    def write(self, work: Callable[[Writer], T]) -> T: ...
    def append(self, appends: Sequence[Append]) -> list[bool]:
        """A transaction of appends alone: the hot path."""

    def check(self) -> list[str]:
        """Faults in the database's own structure, and events that belong to no stream."""

    def compact(self) -> bool:
        """After pruning, remove what is left of the deleted bytes. False if that would hold up writers for too long."""

    def close(self) -> None: ...
