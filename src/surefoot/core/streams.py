"""What states and streams share: the event as users see it, and the rules for expected revisions and ids."""

import enum
import sys
from datetime import UTC, datetime
from typing import Any

import msgspec

from surefoot.core import codec
from surefoot.core.chain import Envelope, Inconsistent, Key
from surefoot.core.errors import Conflict, Invalid, NotFound
from surefoot.core.limits import shorten, whole_number
from surefoot.core.listing import Head


class Anything(enum.Enum):
    ANY = "any"

    def __repr__(self) -> str:
        return "surefoot.ANY"


ANY = Anything.ANY
Expect = int | Anything


class Event(msgspec.Struct, frozen=True):
    """One event of a stream. `data` is an instance of the class declared for `type`, if there is one."""

    type: str
    data: Any
    revision: int
    id: str | None = None
    version: int = 1
    _time: float = 0.0  # in seconds: a datetime for every event would slow each replay
    _attributes: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET  # unset, it is no part of a fingerprint

    @property
    def time(self) -> datetime:
        """When it was appended, in UTC. Only revisions decide order."""
        return datetime.fromtimestamp(self._time, UTC)

    @property
    def attributes(self) -> dict[str, Any]:
        """The context attributes of an imported CloudEvent, such as `source`. Other events have none."""
        return {} if self._attributes is msgspec.UNSET else self._attributes


def data_of(envelope: Envelope) -> Any:
    try:
        return codec.decode(envelope.data)
    except (ValueError, TypeError, RecursionError) as error:
        raise Inconsistent(f"its data cannot be decoded: {shorten(str(error))}") from None


def noted_data(envelope: Envelope) -> bytes | None:
    """An event's data as stored, if it has notes that its declared class needs."""
    data = bytes(envelope.data)
    return data if codec.has_notes(data) else None


def event_of(revision: int, envelope: Envelope) -> Event:
    """The event as it was stored."""
    attributes = envelope.attributes or msgspec.UNSET
    return Event(envelope.type, data_of(envelope), revision, envelope.id, envelope.version, envelope.time, attributes)


def check_version(version: object) -> int:
    """Of an event or a projection. PostgreSQL and CloudEvents hold 32 bits."""
    if (number := whole_number(version, "version", least=1)) >= 2**31:
        raise Invalid(f"version must be under 2**31, but it is {number}.")
    return number


def parse_expect(expect: object) -> int | None:
    if expect is ANY:
        return None
    if type(expect) is not int or expect < 0:
        raise Invalid(
            f"expect must be the revision that you read, or surefoot.ANY for last write wins, but it is {expect!r}."
        )
    return expect


def check_expected(key: Key, expected: int | None, found: int) -> None:
    """Compare-and-swap. None expects nothing."""
    if expected is not None and expected != found:
        raise Conflict(
            f"{key.name!r} is at revision {found}, and this write expected revision {expected}. Nothing was written. "
            "Read it again and decide afresh.",
            expected=expected,
            found=found,
        )


def is_repeat(one: Event, other: Event) -> bool:
    """Whether two events have the same content. The order of a mapping's keys makes no difference."""
    first, second = (codec.encode(each.data, "an event", sys.maxsize, canonical=True) for each in (one, other))
    return (one.type, one.version, first) == (other.type, other.version, second)


def id_reused(key: Key, id: str, revision: int) -> Conflict:
    return Conflict(
        f"The id {id!r} belongs to revision {revision} of {key.name!r}, which has other content. Nothing was written. "
        "Use a new id for a new event.",
        found=revision,
    )


def check_kind(head: Head | None, kind: str) -> None:
    if head is not None and head.kind != kind:
        name = head.key.name
        raise Conflict(
            f"{name!r} is a {head.kind}, not a {kind}. Open it with app.{head.kind}({name!r}), or use another name.",
            expected=kind,
            found=head.kind,
        )


def check_reached(key: Key, revision: int, head: int) -> None:
    if revision > head:
        raise NotFound(f"{key.name!r} has no revision {revision}: its latest is revision {head}.")


def pruned(key: Key, revision: int, floor: int) -> NotFound:
    return NotFound(
        f"Revision {revision} of {key.name!r} cannot be read: its events up to revision {floor} were pruned. "
        "Read a later revision, or import an earlier export into another store."
    )
