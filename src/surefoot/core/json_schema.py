"""A type as a small JSON Schema, recorded with a wait or an intent so that a process without the code can offer a form.

It is a guide, and may allow more than the type does. The annotation itself still judges the value.
"""

import contextlib
from typing import Any

import msgspec
from msgspec import Raw

from surefoot.core import codec, shapes
from surefoot.core.limits import shorten

Schema = dict[str, Any]

_MOST_BYTES = 1500  # it is stored with every call
_DEEPEST = 4
_SAID_BY_KINDS = (Any, object, None, type(None), bool, int, float, str, list, dict)
_KEPT = ("type", "enum", "format", "default", "minimum", "maximum")
_TEXT_STORED_OTHERWISE = ("binary", "password")


def of_type(annotation: Any) -> Raw:
    """Absent where the kinds of JSON value say it all. Of a type with no schema, or a huge one, it has the name."""
    if any(annotation is each for each in _SAID_BY_KINDS):
        return codec.ABSENT
    title = {"title": shorten(shapes.type_name(annotation), 100)}
    with contextlib.suppress(Exception):  # building a schema runs the hooks of the user's classes
        whole = msgspec.json.schema(annotation, schema_hook=_of_class)
        for depth in range(_DEEPEST, -1, -1):
            if len(stored := msgspec.json.encode(title | _compact(whole, whole, depth))) <= _MOST_BYTES:
                return Raw(stored)
    return Raw(msgspec.json.encode(title))


def _of_class(kind: Any) -> Schema:
    whole = kind.model_json_schema(by_alias=False) if hasattr(kind, "model_json_schema") else {}
    return _compact(whole, whole, _DEEPEST) or {"title": ""}  # msgspec takes an empty schema for none


def _compact(part: Schema, whole: Schema, depth: int) -> Schema:
    """With references filled in, and without prose or anything nested deeper than `depth`."""
    if "$ref" in part:
        part = whole["$defs"][part["$ref"].rpartition("/")[2]] | part
    kept = {name: part[name] for name in _KEPT if name in part} | ({"enum": [part["const"]]} if "const" in part else {})
    if "contentEncoding" in part or part.get("format") in _TEXT_STORED_OTHERWISE:
        return {}
    if not depth:
        return kept
    if members := part.get("anyOf") or part.get("oneOf"):
        kept["anyOf"] = [_compact(each, whole, depth - 1) for each in members]
    if part.get("properties"):
        kept["properties"] = {name: _compact(each, whole, depth - 1) for name, each in part["properties"].items()}
        kept["required"] = part.get("required", [])
    if isinstance(part.get("items"), dict) and "prefixItems" not in part:
        kept["items"] = _compact(part["items"], whole, depth - 1)
    return kept


def recorded(stored: Raw, kinds: list[str]) -> Schema:
    """What a wait or an intent says of its value. Empty if any value will do, or nothing was recorded."""
    schema = msgspec.json.decode(stored) if len(stored) else {}
    schema = schema if isinstance(schema, dict) else {}
    kinds = [kind for kind in kinds if kind != "integer" or "number" not in kinds]
    if not kinds or schema.keys() & {"type", "enum", "anyOf"}:
        return schema
    return schema | ({"anyOf": [{"type": kind} for kind in kinds]} if kinds[1:] else {"type": kinds[0]})


def fits(value: Any, schema: Schema) -> bool:
    """Whether plain data has the kinds, choices and required fields of the schema."""
    if "anyOf" in schema:
        return any(fits(value, member) for member in schema["anyOf"])
    if "enum" in schema:
        return any(type(value) is type(choice) and value == choice for choice in schema["enum"])
    kinds = {type(None): ["null"], bool: ["boolean"], int: ["integer", "number"], float: ["number"], str: ["string"]}
    found = kinds.get(type(value), ["array" if isinstance(value, list) else "object"])
    is_a_decimal = schema.get("format") == "decimal" and "number" in found
    if schema.get("type", found[0]) not in found and not is_a_decimal:
        return False
    if isinstance(value, list):
        return all(fits(item, schema.get("items", {})) for item in value)
    required = schema.get("required", ())
    return not isinstance(value, dict) or all(
        fits(value[name], field) if name in value else name not in required
        for name, field in schema.get("properties", {}).items()
    )


def takes_none(schema: Schema) -> bool:
    return fits(None, schema) and schema.keys() != {"title"}


def takes_boolean(schema: Schema) -> bool:
    """Whether "yes" and "no" are both answers. Of a type that is known only by its name, they are taken not to be."""
    return fits(True, schema) and fits(False, schema) and schema.keys() != {"title"}


def in_words(schema: Schema) -> str:
    """Such as `a JSON string`, or `one of "red", "blue"`."""
    if "anyOf" in schema:
        return " or ".join(map(in_words, schema["anyOf"]))
    if "enum" in schema:
        return "one of " + shorten(", ".join(msgspec.json.encode(each).decode() for each in schema["enum"]), 300)
    if "type" not in schema:
        return f"JSON that fits {schema['title']}" if schema.get("title") else "JSON"
    fields = f" with {', '.join(schema['required'])}" if schema.get("required") else ""
    return f"a JSON {schema['type']}{fields}" + (f" ({schema['format']})" if "format" in schema else "")
