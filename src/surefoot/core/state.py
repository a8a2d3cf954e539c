"""A state: a mapping folded from recorded changes. Replay copies those changes and never runs user code.

| event              | data                                                   |
|--------------------|--------------------------------------------------------|
| `state.set`        | `patch`                                                |
| `state.add`        | `key`, `delta`, and the `value` that it produced       |
| `state.push`       | `key`, `item`                                          |
| `state.compensate` | `patch`, and the revision that it `undoes`             |

A change that has an id also holds `request`, a fingerprint of the call, by which a repeat is known.
"""

import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Raw

from surefoot.core import chain, checkpoint, codec, patch
from surefoot.core.chain import Envelope, Inconsistent, Key, Link, Record, Validator
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Blocked, Conflict, Invalid
from surefoot.core.limits import shorten
from surefoot.core.patch import Draft, Value
from surefoot.core.streams import data_of

PROJECTION = ""
VERSION = 1


class Position(NamedTuple):
    """A state at a revision. Positions share parts of their values, which must never be changed."""

    link: Link
    value: Value


def empty(key: Key) -> Position:
    return Position(chain.origin(key), {})


# Making changes


class Change(NamedTuple):
    type: str
    data: dict[str, Any]

    def envelope(self, time: float, stamp: int, id: str | None = None, request: str = "") -> Envelope:
        data = self.data if id is None else self.data | {"request": request}
        return Envelope(self.type, time, stamp, Raw(codec.encode(data, "the change", sys.maxsize)), id)


def setting(value: Value, changes: Value, remove: Iterable[str] = ()) -> Change:
    return Change("state.set", {"patch": patch.merging(value, changes, remove)})


def adding(value: Value, key: str, delta: float) -> Change:
    before = value.get(key, 0)
    if not is_number(before):
        raise Conflict(f"Cannot add to {key!r}: it holds {_preview(before)}, not a number. Set it to one first.")
    total = _sum(before, delta)
    if not is_number(total):
        raise Invalid(f"Cannot add to {key!r}: the sum is too large for a float. Use whole numbers.")
    return Change("state.add", {"key": key, "delta": delta, "value": total})


def pushing(value: Value, key: str, item: Any) -> Change:
    if type(value.get(key, [])) is not list:
        raise Conflict(f"Cannot push to {key!r}: it holds {_preview(value[key])}, not a list. Set it to one first.")
    return Change("state.push", {"key": key, "item": item})


def compensating(key: Key, latest: Position, previous: Position | None, head: int, fault: str = "") -> Change:
    """The inverse of the last change. `previous` is None if that history is gone, and `fault` is why replay stopped."""
    at, refusal = latest.link.revision, f"Cannot compensate {key.name!r}"
    if fault:
        raise Blocked(f"{refusal}: its history is blocked. {fault}", revision=at + 1)
    if at < head:
        raise Conflict(
            f"{refusal}: the state is behind, at revision {at} of {head}. Replay its history first.",
            expected=head,
            found=at,
        )
    if not at:
        raise Conflict(f"{refusal}: it has no history, so there is no change to undo.")
    if previous is None:
        raise Conflict(f"{refusal}: the history before revision {at} is missing. Set the value that you want instead.")
    return Change("state.compensate", {"undoes": at, "patch": patch.between(latest.value, previous.value)})


def advance(key: Key, position: Position, envelope: Envelope) -> tuple[Record, Position]:
    """Seal a change, and apply it by the same path as replay."""
    [record] = chain.seal(position.link, [envelope])
    draft = Draft(position.value)
    apply(draft, record[0], envelope)
    return record, Position(chain.link_of(record), draft.value)


def is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _sum(before: float, delta: float) -> float:
    try:
        return before + delta
    except OverflowError:
        return math.inf


def _preview(value: Any) -> str:
    return codec.preview(codec.encode(value, "a value", sys.maxsize), 60)


# Folding them


def apply(draft: Draft, revision: int, envelope: Envelope) -> None:
    data, kind, value = data_of(envelope), envelope.type, draft.value
    if type(data) is not dict:
        raise Inconsistent("its data is not a change")
    key = data.get("key")
    if kind == "state.add" and type(key) is str:
        before, delta, total = value.get(key, 0), data.get("delta"), data.get("value")
        if not (is_number(before) and is_number(delta) and is_number(total) and _sum(before, delta) == total):  # type: ignore[arg-type]
            numbers = f"{_preview(total)} is not {_preview(before)} plus its delta, {_preview(delta)}"
            raise Inconsistent(f"the recorded value {numbers}")
        value[key] = total
    elif kind == "state.push" and type(key) is str and "item" in data:
        if type(value.setdefault(key, [])) is not list:
            raise Inconsistent(f"it pushes to {key!r}, which is not a list")
        draft.own(value, key).append(data["item"])
    elif kind == "state.set" or (kind == "state.compensate" and data.get("undoes") == revision - 1):
        draft.apply(data.get("patch"))  # type: ignore[arg-type]
    else:
        raise Inconsistent(f"{shorten(kind, 60)!r} with this data is not a change that this Surefoot knows")


class Fold:
    """Replays a delivered history from `start`. `validator` takes the records, and says what became of them."""

    def __init__(self, key: Key, start: Position | None = None) -> None:
        start = start or empty(key)
        self._draft = Draft(start.value)
        self.validator = Validator(key, self.apply, start.link)

    def apply(self, revision: int, envelope: Envelope) -> None:
        apply(self._draft, revision, envelope)

    @property
    def position(self) -> Position:
        """Where the fold stands, also after it was blocked. Later events leave the answer as it is."""
        value = self._draft.value
        self._draft = Draft(value)
        return Position(self.validator.position, value)


def checkpoint_of(key: Key, position: Position) -> Checkpoint | None:
    """None if the value has outgrown a checkpoint. The events still hold it."""
    try:
        value = codec.encode(position.value, "a checkpoint", checkpoint.MAX_BYTES)
    except Invalid:
        return None
    return checkpoint.make(key, PROJECTION, VERSION, position.link, value)


def decode_checkpoint(data: bytes) -> Value:
    value = codec.decode(data)
    if type(value) is not dict:
        raise ValueError("a state is a mapping")
    return value


def restore(key: Key, newest_first: Iterable[Checkpoint]) -> Position:
    """Where recovery starts: the best checkpoint, or else the empty state."""
    found = checkpoint.choose(key, VERSION, newest_first, decode_checkpoint)
    return Position(*found) if found else empty(key)
