"""Events from elsewhere: what the fields of a row mean, under the names that other programs give them."""

import re
from typing import Any, NamedTuple

from surefoot.admin.formats import cloudevents, dates
from surefoot.admin.formats.rows import Columns, Row, Schema, listed
from surefoot.core.errors import Invalid
from surefoot.core.limits import check_id, check_tenant, shorten

EVENTS = Schema(
    {
        "stream": ("stream", "streamid", "streamname", "aggregateid"),
        "type": ("type", "eventtype", "event"),
        "data": ("data", "payload"),
        "id": ("id", "eventid"),
        "revision": ("revision", "sequence", "seq"),
        "version": ("version", "schemaversion"),
        "time": ("time", "timestamp"),
        "tenant": ("tenant", "tenantid"),
    },
    required="type",
    values=("data", "revision", "version"),
    dates=("time",),
)
USUAL_COLUMNS = Columns(EVENTS)
_COUNT = re.compile(r"0*([1-9][0-9]{0,8})(\.0+)?")


class PlainEvent(NamedTuple):
    stream: str | None
    type: str
    data: Any
    id: str | None
    revision: int | None
    version: int | None
    time: float | None
    tenant: str | None
    attributes: dict[str, Any] | None  # a CloudEvent's


def plain_event(row: Row, columns: Columns = USUAL_COLUMNS) -> PlainEvent:
    """Fields that are not an event's own become its data, or the attributes of a CloudEvent."""
    try:
        attributes = cloudevents.attributes_of(row.fields) if "specversion" in row.fields else None
        own, extra = _split(row.fields, columns) if attributes is None else (_cloudevent(row.fields, columns), {})
        if "type" not in own:
            raise Invalid(
                f"The event has no type. Its fields are {listed(row.fields)}. Give it one, or pass --map type=COLUMN. "
                "Remove a row that is no event, such as one of totals or units."
            )
        return PlainEvent(
            _text(own, "stream"),
            _text(own, "type") or "",
            _data(own, extra),
            _text(own, "id"),
            _count(own, "revision"),
            _count(own, "version"),
            dates.instant(own["time"]) if "time" in own else None,
            check_tenant(_text(own, "tenant")) if "tenant" in own else None,
            attributes,
        )
    except Invalid as error:
        raise row.fault(error) from None


def _split(fields: dict[str, Any], columns: Columns) -> tuple[dict[str, Any], dict[str, Any]]:
    own: dict[str, Any] = {}
    extra: dict[str, Any] = {}
    for name, value in fields.items():
        meant = columns.field_of(name)
        if meant in own:
            raise Invalid(f"Both {name!r} and another field could be the event's {meant}. Pass --map {meant}=COLUMN.")
        if meant is None:
            extra[name] = value
        elif value is not None or meant == "data":
            own[meant] = value
    return own, extra


def _cloudevent(fields: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Its own fields. Unless `--map` says so, an extension such as `sequence` is not taken for one of ours."""

    def is_own(name: str, value: Any) -> bool:
        meant = columns.field_of(name)
        if meant == "version" and meant not in columns.mapped:
            return bool(_COUNT.fullmatch(str(value)))
        return meant in ("stream", "tenant", *columns.mapped) or (name == meant and name in ("type", "id", "time"))

    own, _ = _split({name: value for name, value in fields.items() if is_own(name, value)}, columns)
    return {"stream": fields.get("subject") or fields.get("source"), "data": cloudevents.data_of(fields, {})} | own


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
    digits = _COUNT.fullmatch(str(own[name]))
    if digits is None:
        raise Invalid(
            f"The {name} must be a whole number from 1 up, but it is {shorten(repr(own[name]), 60)}. "
            f"If that field is data, pass --map {name}= with nothing after it."
        )
    return int(digits[1])
