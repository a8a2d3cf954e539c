"""Copies a value's data, in its own types. Unlike `deepcopy`, it shares what is not data, such as a client."""

import collections
import copy
import enum
import operator
import types
from collections.abc import KeysView, Mapping, Set
from typing import Any

from surefoot.core import models, records
from surefoot.core.codec import Codecs, codec_for

_ATOMS = frozenset((str, int, float, bool, bytes, type(None)))


def of(value: Any, codecs: Codecs) -> Any:
    """`value` must be one that can be stored, and so is finite."""
    kind = type(value)
    if kind is dict:
        twin = value.copy()
        for key, item in value.items():
            if type(item) not in _ATOMS:
                twin[key] = of(item, codecs)
        return twin
    if kind is list:
        return [item if type(item) in _ATOMS else of(item, codecs) for item in value]
    if kind in _ATOMS:
        return value
    if codec := codec_for(kind, codecs):
        return codec.decode(of(codec.encode(value), codecs))
    if isinstance(value, enum.Enum):
        return value
    if records.is_record(value):
        return _record(value, codecs)
    if isinstance(value, tuple):
        items = [of(item, codecs) for item in value]
        return value if all(map(operator.is_, items, value)) else tuple.__new__(kind, items)
    if isinstance(value, dict | list | collections.deque):
        return _container(value, codecs)
    if kind is types.MappingProxyType:
        return types.MappingProxyType(of(dict(value), codecs))
    if kind is memoryview:
        return memoryview(bytes(value))
    if isinstance(value, KeysView):
        return dict.fromkeys(value).keys()
    if isinstance(value, type({}.items())):
        return of(dict(value), codecs).items()
    if isinstance(value, set | bytearray):
        return copy.copy(value)
    if isinstance(value, Mapping | Set):
        return _other_container(value, codecs)
    return value


def _record(value: Any, codecs: Codecs) -> Any:
    twin = copy.copy(value)
    # A model's field counts as left at its default only while it holds that very object.
    shared = models.fields_of(value)[1] if models.is_model(value) else ()
    for name, item in records.fields(value).items():
        if type(item) not in _ATOMS and name not in shared and twin is not value:
            records.assign(twin, name, of(item, codecs))
    return twin


def _container(value: Any, codecs: Codecs) -> Any:
    try:
        twin = copy.copy(value)
    except Exception:  # a read-only subclass, which refuses to be filled
        return value
    base: Any = next(each for each in (dict, list, collections.deque) if isinstance(value, each))
    for key, item in () if twin is value else dict.items(value) if base is dict else enumerate(value):
        base.__setitem__(twin, key, of(item, codecs))
    return twin


def _other_container(value: Any, codecs: Codecs) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # it holds a lock or a connection. Its data matters more than its class
        return of(dict(value), codecs) if isinstance(value, Mapping) else set(value)
