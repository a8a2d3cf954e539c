"""What is kept beside a stream's events so that it can be listed without reading them."""

from typing import NamedTuple

from surefoot.core.chain import Key, Link


class Summary(NamedTuple):
    """A run's listing. All of it can be rebuilt from the run's events."""

    workflow: str
    status: str
    reason: str
    attention: bool  # a person should look
    due: float | None  # when a worker should take the run
    owner: str | None
    fence: int
    created: float
    changed: float
    priority: int = 0
    labels: str = ""  # as JSON, if there are any
    base: int = 0  # the revision before its latest generation, after which a reader starts
    spent: str = ""  # its own amounts as JSON, if there are any
    generation: int = 1


class Head(NamedTuple):
    key: Key
    kind: str  # "run", "state" or "stream"
    serial: int
    link: Link
    floor: Link | None  # the events up to here were pruned
    deleted: bool  # a tombstone
    summary: Summary | None
    lease_until: float  # on the store's clock, as is `heartbeat`
    heartbeat: float
    progress: bytes  # the owner's latest report on its attempts
