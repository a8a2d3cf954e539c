"""Which runs a list or an action is about. `surefoot runs`, the desk's list and the actions on many runs share it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from surefoot.api.client import Client
from surefoot.api.describe import Listed
from surefoot.core import chain, events
from surefoot.core.errors import NewerRelease
from surefoot.core.limits import check_id, shorten
from surefoot.core.listing import Head
from surefoot.core.status import Status
from surefoot.store import paging
from surefoot.store.contract import Query, Reader

EFFECT_KEY = re.compile(r"sf_[0-9a-f]{32}\S*", re.IGNORECASE)
MOST_OWNED = 2000  # owned runs that are looked at for a stall or a dead owner

_MOST_HOLDERS = 100
_IN_BRACKETS = re.compile(r" ?\([^()]*\)")
_ANOTHER_RUN = re.compile(r"""run ('(\\.|[^'])*'|"(\\.|[^"])*")""")


def cause_of(reason: str) -> str:
    """A run's reason without what is particular to that run: the numbers and arguments of calls, and children's ids."""
    cause = _ANOTHER_RUN.sub("another run", reason).replace("its child another run", "a child run")
    for _ in range(4):
        cause = _IN_BRACKETS.sub("", cause)
    return shorten(cause, 300)


@dataclass(frozen=True)
class Selection:
    """Every filter that is set must match. A new filter is a field here, and a line in `query` or `keeps`."""

    tenant: str | None = None  # None for all
    statuses: Sequence[str] = ()
    attention: bool = False
    workflow: str | None = None
    labels: Sequence[tuple[str, str]] = ()
    prefix: str | None = None
    text: str | None = None  # in the id or the workflow's name
    key: str | None = None  # of an effect that the run sent
    cause: str | None = None  # why it needs a person, as `cause_of` gives it

    def __post_init__(self) -> None:
        given = {"workflow": self.workflow, "prefix": self.prefix, "search text": self.text, "key": self.key}
        for what, value in given.items():
            if value is not None:
                check_id(value, what)

    def query(self, reader: Reader) -> Query:
        """With a key this reads every event in the store, so keep the answer."""
        query = Query(self.tenant, "run", self.prefix, self.text, self.workflow, self.labels)
        if self.key is not None:
            key = self.key.strip().lower()
            holders = reader.search(replace(query, event_bytes=f'"key":"{key}"'.encode(), limit=_MOST_HOLDERS))
            query = replace(query, serials=[head.serial for head in holders if _has_sent(reader, head, key)])
        return replace(query, statuses=self.statuses, attention=self.attention or self.cause is not None)

    def keeps(self, each: Listed) -> bool:
        return self.cause is None or self.cause == cause_of(stated_reason(each))


def stated_reason(each: Listed) -> str:
    """Without the remarks on workers that a reader adds to a run that has no owner."""
    stored = each.head.summary
    return stored.reason if stored and stored.owner is None else each.summary.reason


def _has_sent(reader: Reader, head: Head, key: str) -> bool:
    """In any generation. The key may only be part of a value. An event that cannot be read counts as a match."""
    bodies = (body for _, body, _ in paging.records(reader, head.key) if key.encode() in body)
    try:
        found = (events.unwrap(chain.decode_envelope(body)) for body in bodies)
        return any(isinstance(event, events.Intent) and event.key == key for event in found)
    except (ValueError, chain.Inconsistent, NewerRelease):
        return True


def count_by_status(
    reader: Reader, client: Client, query: Query, stored: dict[tuple[str, str], int] | None = None
) -> dict[str, int]:
    """Of the runs that the query would find in any status. `stored` is `reader.counts()`, if it is at hand."""
    query = replace(query, space=None, statuses=(), attention=False)
    if stored is None or query != Query(query.tenant):
        stored = reader.counts(query)
    counts: Counter[str] = Counter()
    for (tenant, status), count in stored.items():
        counts[status] += count if query.tenant in (None, tenant) else 0
    # A dead or frozen owner cannot update its listing.
    for head, seen in client.page(reader, replace(query, owned=True, limit=MOST_OWNED)):
        counts[head.summary.status if head.summary else ""] -= 1
        counts[seen.status] += 1
    return {status.value: counts[status] for status in Status}
