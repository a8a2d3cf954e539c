"""The fields of a request, whether it is JSON, a form or a query."""

import email
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from surefoot.proof.loopback import Request

Fields = dict[str, Any]


def fields_of(request: Request) -> Fields:
    """Nested names are joined with dots, so `metadata[order]` in a form and in JSON is `metadata.order`."""
    return _form(request.target.partition("?")[2]) | (body_fields(request) or {})


def body_fields(request: Request) -> Fields | None:
    """None if the body is plain text or bytes. Clients often mislabel JSON, so its type is not asked for."""
    try:
        document = json.loads(request.body)
    except (ValueError, RecursionError):
        if request.headers.get_content_type() == "multipart/form-data":
            return _parts(request)
        return _form(request.text) if all("=" in pair for pair in request.text.split("&")) else None
    return dict(_leaves(document, "")) if document and isinstance(document, dict | list) else None


def select(fields: Fields, name: str) -> Any:
    """The field of this name, or all that are nested under it. None if there is none."""
    name = _dotted(name)
    nested = {each[len(name) + 1 :]: value for each, value in sorted(fields.items()) if each.startswith(name + ".")}
    return fields.get(name, nested or None)


def _dotted(name: str) -> str:
    return name.replace("[]", "").replace("[", ".").replace("]", "")


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if value and isinstance(value, dict | list):
        for part, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, f"{name}.{part}" if name else str(part))
    else:
        yield name, value


def _grouped(pairs: list[tuple[str, str]]) -> Fields:
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        values.setdefault(_dotted(name), []).append(value)
    return {name: each if each[1:] else each[0] for name, each in values.items()}


def _form(text: str) -> Fields:
    return _grouped(parse_qsl(text, keep_blank_values=True, errors="backslashreplace"))


def _parts(request: Request) -> Fields:
    message = email.message_from_bytes(f"Content-Type: {request.headers['Content-Type']}\n\n".encode() + request.body)
    parts = [
        (each.get_param("name", header="content-disposition"), each.get_payload(decode=True)) for each in message.walk()
    ]
    return _grouped(
        [(str(name), data.decode("utf-8", "backslashreplace")) for name, data in parts if isinstance(data, bytes)]
    )
