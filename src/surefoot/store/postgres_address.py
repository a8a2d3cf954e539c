"""Reads a `postgresql://` URL. No message here quotes it, because any part of a malformed one may be the password."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from surefoot.core.errors import Invalid

DEFAULT_SCHEMA = "surefoot"

# Without these, a server that vanishes from the network holds a call for a quarter of an hour or more.
_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "fallback_application_name": "surefoot",
}
_MALFORMED = (
    "The store's URL cannot be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with only libpq's "
    "options or `schema` after a `?`, and percent-encode any @ / & % or space inside a part (@ is %40)."
)


@dataclass(frozen=True, slots=True)
class Address:
    label: str
    schema: str
    options: dict[str, Any] = field(repr=False)  # for libpq


def parse(url: str) -> Address:
    credentials, at, place = url.partition("://")[2].rpartition("@")
    if re.search("[@/]", credentials) or "\0" in url:  # libpq would take part of the password for the host
        raise Invalid(_MALFORMED)
    place, _, query = place.partition("?")
    pairs = [pair for pair in query.split("&") if pair]
    schemas = [unquote(pair.removeprefix("schema=")) for pair in pairs if pair.startswith("schema=")]
    query = "&".join(pair for pair in pairs if not pair.startswith("schema="))
    try:
        given = conninfo_to_dict(f"postgresql://{credentials}{at}{place}?{query}")
    except (psycopg.Error, UnicodeError):
        given = None
    if given is None or not re.fullmatch(r"[0-9,]*", str(given.get("port", ""))):
        raise Invalid(_MALFORMED)
    schema = schemas[-1] if schemas else DEFAULT_SCHEMA
    if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", schema):
        raise Invalid("The store's `schema` must be 1 to 63 of a-z, 0-9 and _, and not begin with a digit or pg_.")
    return Address(_label(given, schema), schema, _DEFAULTS | given | {"client_encoding": "UTF8"})


def _label(given: dict[str, Any], schema: str) -> str:
    def part(template: str, name: str) -> str:
        return template.format(given[name]) if given.get(name) else ""

    host = part("[{}]" if ":" in given.get("host", "") else "{}", "host")
    server = part("{}@", "user") + host + part(":{}", "port") + part("/{}", "dbname")
    return f"postgresql://{server}" + ("" if schema == DEFAULT_SCHEMA else f"?schema={schema}")
