"""Events from elsewhere: what the fields of a row mean, under the names that other programs give them."""

import re
from collections.abc import Iterable
from datetime import MAXYEAR, MINYEAR, UTC, datetime
from typing import Any, NamedTuple

from surefoot.core.errors import Invalid
from surefoot.core.limits import check_id, check_tenant, shorten

_SPELLINGS = {
    "stream": ("stream", "streamid", "streamname", "aggregateid"),
    "type": ("type", "eventtype", "event"),
    "data": ("data", "payload"),
    "id": ("id", "eventid"),
    "revision": ("revision", "sequence", "seq"),
    "version": ("version", "schemaversion"),
    "time": ("time", "timestamp"),
    "tenant": ("tenant", "tenantid"),
}
_FIELDS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    label: str = ""

    def fault(self, what: object) -> Invalid:
        return fault_at(self.label, self.line, str(what))


class PlainEvent(NamedTuple):
    stream: str | None
    type: str
    data: Any
    id: str | None
    revision: int | None
    version: int | None
    time: float | None
    tenant: str | None


def fault_at(label: str, line: int, what: str) -> Invalid:
    return Invalid(f"{label}, line {line}: {what}", line=line)


def field_named(name: str) -> str | None:
    return _FIELDS.get(re.sub(r"[\s_-]", "", name).lower())


def plain_event(row: Row) -> PlainEvent:
    """An event from elsewhere. Fields that are not an event's own become its data."""
    try:
        own, extra = _split(row.fields.items())
        return PlainEvent(
            _text(own, "stream"),
            _text(own, "type") or _no_type(),
            _data(own, extra),
            _text(own, "id"),
            _count(own, "revision"),
            _count(own, "version"),
            _instant(own.get("time")),
            check_tenant(_text(own, "tenant")) if "tenant" in own else None,
        )
    except Invalid as error:
        raise row.fault(error) from None


def _split(fields: Iterable[tuple[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    own: dict[str, Any] = {}
    extra: dict[str, Any] = {}
    for name, value in fields:
        meant = field_named(name)
        if meant in own:
            raise Invalid(f"Both {name!r} and another field could be the event's {meant}. Rename one.")
        if meant is None:
            extra[name] = value
        elif value is not None or meant == "data":
            own[meant] = value
    if "specversion" in extra:  # a CloudEvent: the rest are attributes, not data
        if "data_base64" in extra:
            raise Invalid("Its data is binary. Give it as JSON, under data.")
        stream = extra.get("subject") or extra.get("source")
        return ({"stream": stream} if stream else {}) | own, {}
    return own, extra


def _no_type() -> str:
    raise Invalid("The event has no type. Give each event a field named type.")


def _data(own: dict[str, Any], extra: dict[str, Any]) -> Any:
    data = own.get("data", {})
    if not extra:
        return data
    if not isinstance(data, dict) or data.keys() & extra.keys():
        raise Invalid(f"The field {min(extra)!r} cannot be merged into the event's data. Move it there, or remove it.")
    return data | extra


def _text(own: dict[str, Any], name: str) -> str | None:
    value = own.get(name)
    return None if value is None else check_id(str(value) if type(value) is int else value, f"event's {name}")


def _count(own: dict[str, Any], name: str) -> int | None:
    if name not in own:
        return None
    digits = re.fullmatch(r"0*([1-9][0-9]{0,8})(\.0+)?", str(own[name]))
    if digits is None:
        raise Invalid(f"The {name} must be a whole number from 1 up, but it is {shorten(repr(own[name]), 60)}.")
    return int(digits[1])


def _instant(value: object) -> float | None:
    if value is None:
        return None
    text = str(value)
    try:
        if re.fullmatch(r"[0-9]{9,10}(\.[0-9]+)?|[0-9]{13}", text):
            return float(text) / (1000 if float(text) > 1e11 else 1)
        moment = datetime.fromisoformat(re.sub(r"\s*(UTC|GMT|z)$", "Z", text))
    except (ValueError, OverflowError):
        raise Invalid(
            f"The time {shorten(repr(value), 60)} is unclear. Write it like 2030-01-31T09:00:00Z, or as Unix seconds."
        ) from None
    if moment.year in (MINYEAR, MAXYEAR):  # these also leave the calendar in some time zones
        raise Invalid(f"The time {value!r} is how some programs write no time at all. Leave it empty.")
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
