"""A write that the check offers to a subject, and the subject's answer to it."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from surefoot.core.streams import Event

Reply = Literal["stored", "duplicate", "rejected"]
ANY_REPLY: tuple[Reply, ...] = ("stored", "duplicate", "rejected")


class Address(NamedTuple):
    tenant: str
    stream: str


class Write(msgspec.Struct, frozen=True):
    address: Address
    event: Event
    allowed: tuple[Reply, ...] = ANY_REPLY  # the replies that a sound store may give


class Receipt(msgspec.Struct):
    write: Write
    reply: Reply
    error: str = ""


def acknowledged(receipts: Iterable[Receipt], address: Address | None = None) -> list[Event]:
    """The events that the subject said it had stored, at one address or at any."""
    return [each.write.event for each in receipts if each.reply == "stored" and address in (None, each.write.address)]


def compared_fields(event: Event) -> dict[str, Any]:
    """All but the time, which a store may set for itself."""
    return {name: getattr(event, name) for name in ("revision", "id", "type", "data", "version")}
