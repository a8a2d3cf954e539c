"""CloudEvents in JSON, and the export format, which has one on each line. docs/export-and-prune.md describes it."""

import base64
import re
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

import msgspec
from msgspec import Raw

from surefoot.core import chain
from surefoot.core.chain import Envelope, Key, Link, Record
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Invalid
from surefoot.core.limits import check_id, check_tenant, shorten
from surefoot.core.listing import Head

FORMAT = 2
_ROOT = "/surefoot"
_encode = msgspec.json.Encoder().encode


class Opening(msgspec.Struct):
    format: int
    heads_only: bool = False


class Closing(msgspec.Struct):
    streams: int


class _Link(msgspec.Struct):
    revision: int
    hash: str

    def link(self) -> Link:
        if not 0 < self.revision < 2**32 or len(self.hash) != 2 * chain.HASH_BYTES:
            raise ValueError("a revision or a hash is out of range")
        return Link(self.revision, bytes.fromhex(self.hash))


class _Head(_Link):
    kind: Literal["run", "state", "stream"]
    floor: _Link | None = None
    tombstone: bool = False


class _Checkpoint(_Link):
    projection: str
    version: int
    checksum: str
    value: Any


class _Event(msgspec.Struct):
    type: str
    sequence: str
    surefoothash: str
    surefoottime: str
    surefootstamp: str
    surefootid: str | None = None
    surefootversion: int = 1
    surefootattributes: str | None = None


class HeadLine(NamedTuple):
    key: Key
    kind: str
    link: Link
    floor: Link | None
    tombstone: bool


class CheckpointLine(NamedTuple):
    key: Key
    checkpoint: Checkpoint


class EventLine(NamedTuple):
    key: Key
    record: Record


Line = Opening | Closing | HeadLine | CheckpointLine | EventLine


# Writing


def source_of(key: Key) -> str:
    return "/".join((_ROOT, *(quote(part, safe="") for part in key)))


def _line(source: str, id: str, type: str, data: object, **more: object) -> bytes:
    attributes = {"specversion": "1.0", "id": id, "source": source, "type": type, **more}
    return _encode(attributes | {"datacontenttype": "application/json", "data": data}) + b"\n"


def _own_line(source: str, role: str, id: str, data: object) -> bytes:
    return _line(source, f"{role}-{id}", f"surefoot.{role}", data, surefootrole=role)


def _link_fields(link: Link) -> dict[str, Any]:
    return {"revision": link.revision, "hash": link.hash.hex()}


def opening(export_id: str, heads_only: bool) -> bytes:
    return _own_line(_ROOT, "export", export_id, Opening(FORMAT, heads_only))


def closing(export_id: str, streams: int) -> bytes:
    return _own_line(_ROOT, "end", export_id, Closing(streams))


def head_line(head: Head) -> bytes:
    data = {"kind": head.kind, **_link_fields(head.link), "floor": head.floor and _link_fields(head.floor)}
    id = f"{head.link.hash.hex()}-{head.floor.revision if head.floor else 0}"
    return _own_line(source_of(head.key), "head", id, data | {"tombstone": head.deleted})


def checkpoint_line(key: Key, kept: Checkpoint) -> bytes:
    data = {"projection": kept.projection, "version": kept.version, **_link_fields(kept.link)}
    data |= {"checksum": kept.checksum.hex(), "value": Raw(kept.value)}
    return _own_line(source_of(key), "checkpoint", kept.checksum.hex(), data)


def event_line(key: Key, source: str, record: Record) -> bytes:
    revision, body, digest = record
    envelope = chain.decode_envelope(body)
    more: dict[str, object] = {
        "subject": key.name,
        "time": datetime.fromtimestamp(envelope.time, UTC),
        "sequence": f"{revision:010}",
        "surefoothash": digest.hex(),
        "surefoottime": _encode(envelope.time).decode(),  # CloudEvents has no floats, and no integers past 32 bits
        "surefootstamp": str(envelope.stamp),
    }
    if envelope.id is not None:
        more["surefootid"] = envelope.id
    if envelope.version != 1:
        more["surefootversion"] = envelope.version
    if envelope.attributes is not None:
        more["surefootattributes"] = _encode(envelope.attributes).decode()
    return _line(source, digest.hex(), envelope.type, envelope.data, **more)


# Reading


def attributes_of(fields: dict[str, Any]) -> dict[str, Any]:
    """The context attributes of any producer's event. A null one counts as unset."""
    return {name: value for name, value in fields.items() if name not in ("data", "data_base64") and value is not None}


def data_of(fields: dict[str, Any], absent: object = None) -> Any:
    """Binary data is read as JSON if its content type says so, and is otherwise bytes."""
    if fields.get("data_base64") is None:
        return fields.get("data", absent)
    if fields.get("data") is not None:
        raise Invalid("A CloudEvent has either data or data_base64, and this has both. Remove one.")
    try:
        content = base64.b64decode("".join(str(fields["data_base64"]).split()), validate=True)
        is_json = re.match(r"[^/;]+/([^;]*\+)?json\s*(;|$)", str(fields.get("datacontenttype")), re.IGNORECASE)
        return msgspec.json.decode(content) if is_json else content
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Invalid(f"Its data_base64 is not Base64 of what its datacontenttype says: {error}.") from None


def is_ours(fields: dict[str, Any]) -> bool:
    return "surefootrole" in fields or "surefoothash" in fields


def parse(fields: dict[str, Any]) -> Line:
    try:
        return _parse(fields)
    except Invalid:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        raise Invalid(f"It is not a line of a Surefoot export: {error}. Export it again.") from None


def _parse(fields: dict[str, Any]) -> Line:
    role, data = fields.get("surefootrole"), data_of(fields)
    if role == "export":
        found = msgspec.convert(data, Opening)
        if found.format > FORMAT:
            raise Invalid(f"The export has format {found.format}, and this Surefoot reads up to {FORMAT}. Upgrade it.")
        return found
    if role == "end":
        return msgspec.convert(data, Closing)
    if role not in (None, "head", "checkpoint"):
        raise ValueError(f"its surefootrole is {shorten(repr(role), 60)}")
    key = _key_of(fields.get("source"))
    if role == "head":
        return _kept_head(key, msgspec.convert(data, _Head))
    if role == "checkpoint":
        kept = msgspec.convert(data, _Checkpoint)
        value, digest = _encode(kept.value), bytes.fromhex(kept.checksum)
        return CheckpointLine(key, Checkpoint(kept.projection, kept.version, kept.link(), value, digest))
    event = msgspec.convert(fields, _Event)
    time = msgspec.json.decode(event.surefoottime, type=int | float)
    id = None if event.surefootid is None else check_id(event.surefootid, "id of the event")
    attributes = msgspec.json.decode(event.surefootattributes or "null", type=dict[str, Any] | None)
    # Encoding the data afresh gives the stored bytes back, however the file was spaced or escaped on its way.
    stamp, stored = int(event.surefootstamp), Raw(_encode(data))
    envelope = Envelope(event.type, time, stamp, stored, id, event.surefootversion, attributes)
    return EventLine(key, (int(event.sequence), chain.encode_envelope(envelope), bytes.fromhex(event.surefoothash)))


def _kept_head(key: Key, head: _Head) -> HeadLine:
    is_run = key.space == "run"
    if (head.kind == "run") != is_run or (head.tombstone and not (is_run and head.floor is not None)):
        raise ValueError("its kind, floor and source do not agree")
    return HeadLine(key, head.kind, head.link(), head.floor.link() if head.floor else None, head.tombstone)


def _key_of(source: object) -> Key:
    root, tenant, space, name = [*str(source).rsplit("/", 3), "", "", ""][:4]
    if root != _ROOT or space not in ("run", "stream"):
        raise ValueError(f"its source is not {_ROOT}/TENANT/run/ID or {_ROOT}/TENANT/stream/NAME")
    return Key(check_tenant(unquote(tenant)), "run" if space == "run" else "stream", check_id(unquote(name), "name"))
