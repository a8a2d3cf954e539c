"""Checkpoints: a folded value cached at a revision. One that is not sound is set aside, and the events are used."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from surefoot.core.chain import Key, Link, checksum

T = TypeVar("T")

MAX_BYTES = 256 * 1024 * 1024
USUAL_SPAN = 100  # events between checkpoints, where the program's own checkpoint_every is not known
_BYTES_AN_EVENT = 64


class Checkpoint(NamedTuple):
    projection: str  # empty for a state
    version: int
    link: Link
    value: bytes
    checksum: bytes


def make(key: Key, projection: str, version: int, link: Link, value: bytes) -> Checkpoint:
    label = f"{key.name}\0{projection}\0{version}\0{link.revision}\0".encode()
    return Checkpoint(projection, version, link, value, checksum(label + link.hash + checksum(value)))


def is_whole(key: Key, checkpoint: Checkpoint) -> bool:
    return make(key, *checkpoint[:4]).checksum == checkpoint.checksum


def is_due(before: int, after: int, every: int) -> bool:
    return before // every < after // every


def choose(
    key: Key,
    version: int,
    newest_first: Iterable[Checkpoint],
    decode: Callable[[bytes], T],
    is_in_history: Callable[[Link], bool] = lambda link: True,
) -> tuple[Link, T] | None:
    """The first checkpoint that is whole, of this version and this history, and whose value can be decoded."""
    for checkpoint in newest_first:
        if checkpoint.version == version and is_whole(key, checkpoint) and is_in_history(checkpoint.link):
            try:
                return checkpoint.link, decode(checkpoint.value)
            except ValueError:
                continue
    return None


def superseded(earlier: Sequence[Checkpoint], floor: Link | None) -> list[int]:
    """Given the two checkpoints before a new one, newest first, the revisions to drop.

    An old checkpoint stays only if it is small beside the events that it saves reading, so storage grows linearly
    however the value grows. The oldest one of a pruned stream stands in for the lost events, and always stays.
    """
    if not earlier or (floor is not None and len(earlier) == 1):
        return []
    last = earlier[0]
    span = last.link.revision - (earlier[1].link.revision if earlier[1:] else 0)
    return [last.link.revision] if len(last.value) > span * _BYTES_AN_EVENT else []
