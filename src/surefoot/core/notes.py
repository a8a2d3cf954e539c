"""What a value's plain form leaves out, such as a time zone's name. It is stored as notes beside that form.

A class's name in a note is only ever compared with classes that the program already holds.
"""

import collections
import sys
from datetime import datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

import msgspec

from surefoot.core import models, sdk, standard

WITH = "$with"  # the notes: beside an object's fields, or beside VALUE
VALUE = "$value"

_FACTORIES: dict[str, type] = {kind.__name__: kind for kind in (list, dict, set, int, float, str, Decimal)}


class Noted(msgspec.Struct):
    """Decoded data that has notes, or that holds data which has."""

    value: Any
    notes: dict[str, Any]

    def __hash__(self) -> int:
        return hash(repr(self.value))


def split(node: Any) -> tuple[Any, dict[str, Any]]:
    return (node.value, node.notes) if type(node) is Noted else (node, {})


def unmarked(node: Any) -> Any:
    """Without a `Noted` that has no notes, in it or beneath it."""
    if type(node) is not Noted or node.notes:
        return node
    value = node.value
    parts = (*value, *value.values()) if type(value) is dict else value if type(value) is list else ()
    return node if any(type(part) is Noted for part in parts) else value


def strip(node: Any, *, given_only: bool = False) -> Any:
    """The plain data. `given_only` leaves out the fields that a model had left at their defaults."""
    if type(node) is not Noted:
        return node
    if type(node.value) is list:
        return [strip(item, given_only=given_only) for item in node.value]
    if type(node.value) is dict:
        left_out = node.notes.get("defaults", ()) if given_only else ()
        pairs = ((hashable(strip(key)), item) for key, item in node.value.items())
        return {key: strip(item, given_only=given_only) for key, item in pairs if key not in left_out}
    return node.value


def hashable(key: Any) -> Any:
    return tuple(map(hashable, key)) if isinstance(key, list) else key


def class_name(kind: type) -> str:
    kind = models.origin(kind)
    is_ambiguous = standard.named(kind.__name__) not in (None, kind) or sdk.is_model(kind)
    return f"{kind.__module__}.{kind.__name__}" if is_ambiguous else kind.__name__


def of(value: object) -> dict[str, Any]:
    """The notes on a time or a container."""
    if isinstance(value, datetime | time):
        return zone_of(value) | ({"fold": 1} if value.fold else {})
    if isinstance(value, collections.deque) and value.maxlen is not None:
        return {"maxlen": value.maxlen}
    if isinstance(value, collections.defaultdict) and value.default_factory in _FACTORIES.values():
        return {"factory": getattr(value.default_factory, "__name__", "")}
    return {}


def zone_of(value: datetime | time) -> dict[str, Any]:
    zone, zoneinfo = value.tzinfo, sys.modules.get("zoneinfo")
    if zoneinfo and isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
        return {"zone": zone.key}
    if isinstance(zone, timezone) and zone.tzname(None) != timezone(zone.utcoffset(None)).tzname(None):
        return {"offset_name": zone.tzname(None)}
    return {}


def apply(value: Any, notes: dict[str, Any]) -> Any:
    """The inverse of `of`."""
    if isinstance(value, datetime | time):
        return _in_zone(value.replace(fold=notes.get("fold", 0)), notes)
    if isinstance(value, collections.deque) and "maxlen" in notes:
        return type(value)(value, notes["maxlen"])
    if isinstance(value, collections.defaultdict):
        value.default_factory = _FACTORIES.get(notes.get("factory", ""))
    return value


def _in_zone(value: datetime | time, notes: dict[str, Any]) -> datetime | time:
    offset = value.utcoffset()
    if "offset_name" in notes and offset is not None:
        return value.replace(tzinfo=timezone(offset, notes["offset_name"]))
    if "zone" not in notes:
        return value
    from zoneinfo import ZoneInfo

    zoned = value.replace(tzinfo=ZoneInfo(notes["zone"]))
    # If the zone's rules have changed since, the instant is what a replay must see. Stored offsets are whole minutes.
    has_moved = abs((zoned.utcoffset() or timedelta()) - (offset or timedelta())) >= timedelta(minutes=1)
    return value if has_moved else zoned
