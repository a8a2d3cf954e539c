"""Finds where a value that was stored and rebuilt differs from the original, in its data, type or behaviour."""

import collections
import contextlib
import enum
import itertools
import marshal
from collections.abc import Iterator, Mapping, Set
from datetime import datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

from surefoot.core import models, notes, records, sdk
from surefoot.core.codec import Codecs, codec_for
from surefoot.core.limits import shorten

_ENOUGH = 20


class Change(NamedTuple):
    place: str
    what: str
    in_sdk: bool  # within a client's model, where the client decides what is built


def between(given: Any, back: Any, codecs: Codecs, *, is_plain: bool = False) -> list[Change]:
    """The first few changes. If the original is known to be plain data, most often that takes no walk."""
    if is_plain:
        with contextlib.suppress(ValueError):  # it holds more than built-in types
            # This version of the format has no references, so equal bytes mean equal types, values and order.
            if marshal.dumps(given, 2) == marshal.dumps(back, 2) and given == back:
                return []
    return list(itertools.islice(_Comparison(codecs).changes(given, back, "", False), _ENOUGH))


class _Comparison:
    def __init__(self, codecs: Codecs) -> None:
        self._codecs = codecs
        self._entered: set[int] = set()  # a private attribute may lead back to its owner

    def changes(self, given: Any, back: Any, place: str, in_sdk: bool) -> Iterator[Change]:
        kind = type(given)
        if kind is type(back) and kind in _SIMPLE and given == back:
            return
        if sdk.is_model(kind) and sdk.is_model(type(back)) and not codec_for(kind, self._codecs):
            if in_sdk or models.origin(kind) is models.origin(type(back)):
                yield from self._mappings(sdk.received(given), sdk.received(back), place, True)
                return
            in_sdk = isinstance(given, type(back))
        if kind is not type(back) and not (models.is_model(given) and models.origin(kind) is models.origin(type(back))):
            if not (in_sdk and kind is int and given == back):
                yield Change(place, f"a {kind.__qualname__} comes back as a {type(back).__qualname__}", in_sdk)
            return
        if codec := codec_for(kind, self._codecs):
            yield from self.changes(codec.encode(given), codec.encode(back), place, in_sdk)
        elif records.is_record(given) and not isinstance(given, enum.Enum):
            yield from self._records(given, back, place, in_sdk)
        elif lost := _lost_behaviour(given, back):
            yield Change(place, f"a {kind.__qualname__} loses {lost}", in_sdk)
        elif isinstance(given, Mapping):
            yield from self._mappings(given, back, place, in_sdk)
        elif isinstance(given, Set) and given == back:
            twins = {item: item for item in back}
            for item in given:
                yield from self.changes(item, twins[item], place, in_sdk)
        elif isinstance(given, list | tuple | collections.deque) and len(given) == len(back):
            for index, (item, other) in enumerate(zip(given, back, strict=True)):
                yield from self.changes(item, other, f"{place}[{index}]", in_sdk)
        elif not _is_same(given, back):
            yield Change(place, f"a {kind.__qualname__} comes back with another value", in_sdk)

    def _mappings(
        self, given: Mapping[Any, Any], back: Mapping[Any, Any], place: str, in_sdk: bool
    ) -> Iterator[Change]:
        keys = {key: key for key in back}
        for key, item in given.items():
            inside = f"{place}[{shorten(repr(key), 40)}]"
            if key not in keys:
                yield Change(inside, f"a key, which is a {type(key).__qualname__}, is lost", in_sdk)
                continue
            if type(key) is not str:
                yield from self.changes(key, keys[key], inside, in_sdk)
            yield from self.changes(item, back[key], inside, in_sdk)
        if not in_sdk and given.keys() <= back.keys() and list(given) != list(back):
            yield Change(place, "a mapping comes back with other keys, or in another order", in_sdk)

    def _records(self, given: Any, back: Any, place: str, in_sdk: bool) -> Iterator[Change]:
        if id(given) in self._entered:
            return
        self._entered.add(id(given))
        name, held = type(given).__qualname__, records.fields(back) | records.private(back)
        for field, item in (records.fields(given) | records.private(given)).items():
            if field in held:
                yield from self.changes(item, held[field], f"{place}.{field}", in_sdk)
            else:
                yield Change(f"{place}.{field}", f"an attribute of {name} is lost", in_sdk)
        if models.is_model(given) and models.not_given(given) != models.not_given(back):
            yield Change(place, f"a {name} forgets which of its fields were set", in_sdk)
        self._entered.remove(id(given))


_SIMPLE = (str, int, bool, bytes, type(None))


def _lost_behaviour(given: Any, back: Any) -> str:
    if isinstance(given, datetime | time) and given.tzinfo is not None:
        is_fixed = given.tzinfo.utcoffset(None) is not None
        if notes.zone_of(given) != notes.zone_of(back) or not (is_fixed or notes.zone_of(given)):
            return "its time zone (use zoneinfo)"
    if isinstance(given, datetime | time) and given.fold != back.fold:
        return "its fold"
    if isinstance(given, collections.deque) and given.maxlen != back.maxlen:
        return "its maxlen"
    if isinstance(given, collections.defaultdict) and given.default_factory is not back.default_factory:
        return "its default_factory"
    return ""


def _has_equality(kind: type) -> bool:
    return any("__eq__" in vars(base) for base in kind.__mro__[:-1])


def _is_same(given: Any, back: Any) -> bool:
    if isinstance(given, float | Decimal):
        return repr(given) == repr(back)
    # What has no notion of equality, such as a lock in a private attribute, counts as the same if it was made anew.
    try:
        return bool(given == back) or not (isinstance(given, enum.Enum) or _has_equality(type(given)))
    except Exception:
        return False
