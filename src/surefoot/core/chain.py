"""The hash chain, and the one validator that every delivered history passes through.

An event is stored as a record: its revision, its body (a JSON envelope) and a hash over the previous hash, the
revision and the body. This finds damage, not a forger.
"""

from collections import deque
from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

import msgspec

from surefoot.core.errors import Blocked

Record = tuple[int, bytes, bytes]  # revision, body, hash; a bare tuple because replay reads millions
Space = Literal["run", "stream"]

HASH_BYTES = 16
_REMEMBERED = 4096
_EMPTY = blake2b(digest_size=HASH_BYTES)


class Key(NamedTuple):
    """Names a stream. Runs have a space of their own, so a run and a state may share a name."""

    tenant: str
    space: Space
    name: str

    def __str__(self) -> str:
        return f"{self.space} {self.name!r}"


class Link(NamedTuple):
    """A position in a chain."""

    revision: int
    hash: bytes


class Envelope(msgspec.Struct, omit_defaults=True, gc=False):
    type: str
    time: float
    stamp: int  # random, so a writer that lost a commit's reply can tell its own event from an identical one
    data: msgspec.Raw
    id: str | None = None
    version: int = 1
    attributes: dict[str, Any] | None = None  # those of an imported CloudEvent


encode_envelope = msgspec.json.Encoder().encode
decode_envelope = msgspec.json.Decoder(Envelope).decode


class Inconsistent(Exception):
    """Raised by a fold when an event does not follow from those before it."""


def checksum(data: bytes) -> bytes:
    hasher = _EMPTY.copy()  # quicker than making one
    hasher.update(data)
    return hasher.digest()


def origin(key: Key) -> Link:
    """Revision 0. The tenant is left out so that a stream can be imported under another."""
    return Link(0, checksum(f"{key.space}:{key.name}".encode()))


def link_hash(previous: bytes, revision: int, body: bytes) -> bytes:
    hasher = _EMPTY.copy()
    hasher.update(b"%b%d:%b" % (previous, revision, body))
    return hasher.digest()


def seal(after: Link, envelopes: Iterable[Envelope]) -> list[Record]:
    revision, digest = after
    records = []
    for envelope in envelopes:
        revision += 1
        body = encode_envelope(envelope)
        digest = link_hash(digest, revision, body)
        records.append((revision, body, digest))
    return records


def link_of(record: Record) -> Link:
    return Link(record[0], record[2])


class Validator:
    """Feeds a history to `apply` in order. It skips an identical duplicate and raises `Blocked` on any other fault.

    Afterwards `applied`, `skipped` and `position` say what it did and where it stopped. It remembers recent hashes
    only; `recall` may supply older ones.
    """

    def __init__(
        self,
        key: Key,
        apply: Callable[[int, Envelope], object],
        start: Link | None = None,
        recall: Callable[[int], bytes | None] = lambda revision: None,
    ) -> None:
        self.key = key
        self.position = start or origin(key)
        self.applied = 0
        self.skipped: list[int] = []
        self._apply = apply
        self._recall = recall
        self._recent = deque([self.position.hash], _REMEMBERED)

    def feed(self, records: Iterable[Record]) -> None:
        at, digest = self.position
        apply, remember = self._apply, self._recent.append
        try:
            for revision, body, claimed in records:
                if revision != at + 1:
                    self._skip_duplicate(at, (revision, body, claimed))
                    continue
                if link_hash(digest, revision, body) != claimed:
                    raise self._blocked(revision, f"revision {revision} was altered: its hash does not match")
                try:
                    envelope = decode_envelope(body)
                except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                    raise self._blocked(revision, f"revision {revision} is not an event: {error}") from None
                try:
                    apply(revision, envelope)
                except Inconsistent as error:
                    raise self._blocked(revision, f"revision {revision} is inconsistent: {error}") from None
                at, digest = revision, claimed
                remember(digest)
        finally:
            self.applied += at - self.position.revision
            self.position = Link(at, digest)

    def finish(self, head: Link) -> None:
        """Check that the history ended exactly at the known head."""
        at = self.position.revision
        if at < head.revision:
            raise self._blocked(at + 1, f"it ends at revision {at}, short of the known head, revision {head.revision}")
        if at > head.revision:
            raise self._blocked(at, f"it runs to revision {at}, past the known head, revision {head.revision}")
        if self.position.hash != head.hash:
            raise self._blocked(at, f"revision {at} does not match the hash of the known head")

    def _skip_duplicate(self, at: int, record: Record) -> None:
        revision, body, claimed = record
        known = self._hash_at(at, revision) if 1 <= revision <= at else None
        previous = self._hash_at(at, revision - 1) if known else None
        if previous is None:
            raise self._blocked(at + 1, f"expected revision {at + 1}, got {revision}")
        if not known == claimed == link_hash(previous, revision, body):
            raise self._blocked(revision, f"revision {revision} was delivered twice with different content")
        self.skipped.append(revision)

    def _hash_at(self, at: int, revision: int) -> bytes | None:
        if revision == 0:
            return origin(self.key).hash
        return self._recent[revision - at - 1] if at - revision < len(self._recent) else self._recall(revision)

    def _blocked(self, revision: int, fault: str) -> Blocked:
        return Blocked(
            f"The history of {self.key} is blocked: {fault}. Restore it from a backup or an export; "
            "`surefoot verify` lists all damage.",
            revision=revision,
            _fault=fault,
        )


def fault_of(damage: Blocked) -> str:
    """What is wrong, without the remedy, for a caller that has a better one."""
    return getattr(damage, "_fault", str(damage))
