"""A projection: the user's fold over a stream, with checkpoints that belong to its name and version."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from surefoot.api.place import Place
from surefoot.api.streams import recovery
from surefoot.api.streams.snapshot import Snapshot
from surefoot.core import chain, checkpoint, codec, notes, streams
from surefoot.core.chain import Envelope, Key, Link, Validator
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Invalid, StoreError
from surefoot.core.limits import check_id, whole_number
from surefoot.core.streams import Event
from surefoot.core.values import Values
from surefoot.engine.system import log
from surefoot.store.contract import Reader, Writer

T = TypeVar("T")


class Projection(Generic[T]):
    """Still callable as the plain function."""

    def __init__(
        self,
        fn: Callable[[T, Event], T],
        initial: T,
        version: int,
        name: str | None,
        checkpoint_every: int,
        values: Values,
    ) -> None:
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise Invalid("A projection is a plain function of the value so far and one event. It cannot be async.")
        functools.update_wrapper(self, fn)
        self.fn = fn
        self._values = values
        self.name = check_id(getattr(fn, "__qualname__", None) if name is None else name, "name of the projection")
        self.version = streams.check_version(version)
        self._initial = copy.deepcopy(initial)
        self._every = whole_number(checkpoint_every, "checkpoint_every", least=1)
        self._has_warned = False

    def __call__(self, value: T, event: Event) -> T:
        return self.fn(value, event)

    @functools.cached_property
    def _returns(self) -> Any:
        try:
            return typing.get_type_hints(self.fn).get("return", Any)
        except (NameError, TypeError):
            return Any

    def _decode(self, data: bytes) -> Any:
        return self._values.decode(data, self._returns)

    def _encode(self, value: T) -> bytes:
        """Raises `Invalid` unless the value comes back exactly: otherwise a checkpoint would change later answers."""
        data = self._values.encode(value, f"the value of the projection {self.name}", checkpoint.MAX_BYTES)
        if not _is_alike(self._decode(data), value):
            raise Invalid(
                f"The value of the projection {self.name} would not be read back as it is. Annotate the function with "
                "exactly the type that it returns (0 is not a float, 0.0 is), or use plain dicts and lists."
            )
        return data

    def _to_plain(self, value: T) -> Any:
        """For a run to record. Plain data has no room for notes, so a value that has some is kept as its bytes."""
        data = self._encode(value)
        return {notes.WITH: data} if codec.has_notes(data) else codec.decode(data)

    def _from_plain(self, plain: Any) -> Any:
        is_kept_whole = type(plain) is dict and type(plain.get(notes.WITH)) is bytes
        return self._decode(plain[notes.WITH]) if is_kept_whole else self._values.shape(plain, self._returns)

    def _checkpoint(self, key: Key, link: Link, value: T) -> Checkpoint | None:
        try:
            return checkpoint.make(key, self.name, self.version, link, self._encode(value))
        except Invalid as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("%s Until then it has no checkpoints, and is folded from the first event.", error)
            return None


def _is_alike(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return list(one) == list(other) and all(map(_is_alike, one.values(), other.values()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_alike, one, other))
    if dataclasses.is_dataclass(one):
        return all(_is_alike(getattr(one, each.name), getattr(other, each.name)) for each in dataclasses.fields(one))
    return bool(one == other or (one != one and other != other))


def fold(
    reader: Reader, place: Place, key: Key, projection: Projection[T], at: int | None
) -> tuple[Snapshot[T], Checkpoint | None]:
    """The value, and a checkpoint of it if one is due."""
    head = recovery.require(reader, key, "stream")
    at = head.link.revision if at is None else at
    found = recovery.start_from(reader, head, projection.name, projection.version, projection._decode, at)
    start, value = found or (chain.origin(key), copy.deepcopy(projection._initial))
    fn, schemas, event_of = projection.fn, place.app._schemas, streams.event_of

    def apply(revision: int, envelope: Envelope) -> None:
        nonlocal value
        event = event_of(revision, envelope)
        if envelope.type in schemas.versions:
            event = schemas.present(key, event, streams.noted_data(envelope))
        value = fn(value, event)

    validator = Validator(key, apply, start)
    recovery.replay(reader, head, validator, at)
    is_due = at - start.revision >= projection._every
    return Snapshot(value, at), projection._checkpoint(key, validator.position, value) if is_due else None


async def keep(place: Place, key: Key, new: Checkpoint) -> None:
    def job(writer: Writer) -> None:
        head = writer.lock(key)
        if head and recovery.link_at(writer, head, new.link.revision) == new.link:  # not pruned or replaced since
            recovery.save_checkpoint(writer, key, new, head.floor)

    with contextlib.suppress(StoreError):  # a cache, so a store that cannot be written can still be read
        await place.engine.commit(job)
