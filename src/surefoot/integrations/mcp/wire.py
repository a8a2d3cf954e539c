"""JSON-RPC messages as MCP's stdio transport carries them: one to a line."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from surefoot.integrations._lost_replies import is_json_rpc_refusal
from surefoot.integrations.mcp.pipes import Oversized

Id = str | int | float

PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32602, -32603

_ID = rb'"id"\s*:\s*(-?\d{1,18}|"[ !#-\[\]-~]*")\s*'
_VERSION = rb'\s*"jsonrpc"\s*:\s*"2\.0"\s*'
_ID_FIRST = re.compile(rb"^\s*\{(?:%b,)?\s*%b," % (_VERSION, _ID))
_ID_LAST = re.compile(rb",\s*%b(?:,%b)?\}\s*$" % (_ID, _VERSION))


@dataclass(frozen=True)
class Message:
    line: bytes  # as it came, which is how it is passed on
    fields: dict[str, Any]

    @property
    def id(self) -> Id | None:
        return as_id(self.fields.get("id"))

    @property
    def method(self) -> object:
        return self.fields.get("method")

    @property
    def params(self) -> dict[str, Any]:
        return as_object(self.fields.get("params"))

    @property
    def result(self) -> dict[str, Any]:
        return as_object(self.fields.get("result"))

    @property
    def error(self) -> dict[str, Any]:
        return as_object(self.fields.get("error"))

    @property
    def is_final_result(self) -> bool:
        return isinstance(self.fields.get("result"), dict) and not self.is_refusal

    @property
    def is_refusal(self) -> bool:
        """The server did not carry the call out: it turned it away, or wants it again with more input."""
        is_turned_away = is_json_rpc_refusal(self.error.get("code"), self.error.get("message"))
        return is_turned_away or self.result.get("resultType") == "input_required"


def as_id(value: object) -> Id | None:
    return value if isinstance(value, Id) and not isinstance(value, bool) and value == value else None


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def parse(line: bytes) -> list[Message]:
    """The message, or those of a batch. Empty if the line is neither."""
    try:
        parsed = json.loads(line.decode("utf-8-sig"))  # as lenient as any peer: NaN and lone surrogates pass
        if isinstance(parsed, dict):
            return [Message(line, parsed)]
        is_batch = isinstance(parsed, list) and all(isinstance(each, dict) for each in parsed)
        return [Message(_line(each), each) for each in parsed] if is_batch else []
    except (ValueError, RecursionError):
        return []


def id_at_edge(line: bytes | Oversized) -> Id | None:
    """The id of a message that cannot be parsed, if it comes first or last, as the SDKs write it."""
    head, tail = line if isinstance(line, Oversized) else (line[:512], line[-512:])
    found = _ID_FIRST.search(head) or _ID_LAST.search(tail)
    return as_id(json.loads(found[1])) if found else None


def with_progress_token(request: Message, token: str) -> bytes:
    """Everything else keeps its exact spelling, since a number may not survive being parsed and printed."""
    members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    try:
        whole: dict[str, Any] = members(request.line)
        params: dict[str, Any] = members(whole["params"])
        meta: dict[str, Any] = members(params.get("_meta", b"{}"))
    except (ValueError, RecursionError):
        return request.line
    return msgspec.json.encode(whole | {"params": params | {"_meta": meta | {"progressToken": token}}}) + b"\n"


def message(**fields: Any) -> Message:
    return Message(_line({"jsonrpc": "2.0", **fields}), fields)


def error(id: Id | None, code: int, text: str) -> Message:
    return message(id=id, error={"code": code, "message": text})


def text_result(text: str, **fields: Any) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": text}], **fields}


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"
