"""The stated limits, and the checks on names and numbers that users pass in."""

import math
from datetime import timedelta

from surefoot.core.errors import Invalid

Duration = float | timedelta

MAX_VALUE_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 200
MAX_ID_LENGTH = 512
MAX_TENANT_LENGTH = 128  # a tenant and an id together must fit one key of a PostgreSQL index


def check_tenant(value: object) -> str:
    return check_id(value, "tenant", MAX_TENANT_LENGTH)


def check_id(value: object, what: str, limit: int = MAX_ID_LENGTH) -> str:
    """Refuse an id or name that either store could not hold unchanged."""
    if not isinstance(value, str) or not value:
        raise Invalid(f"The {what} must be a non-empty string, but it is {shorten(repr(value))}.")
    if len(value) > limit:
        raise Invalid(f"The {what} has {len(value):,} characters and the limit is {limit}. Shorten or hash it.")
    if "\0" in value or (not value.isascii() and any("\ud800" <= char <= "\udfff" for char in value)):
        raise Invalid(f"The {what} {value!r} holds a NUL or a lone surrogate. Remove it.")
    return str.__str__(value)


def seconds(value: Duration, what: str, *, zero: bool = False) -> float:
    amount = value.total_seconds() if isinstance(value, timedelta) else value
    is_number = isinstance(amount, int | float) and not isinstance(amount, bool) and math.isfinite(amount)
    if not is_number or amount < 0 or (amount == 0 and not zero):
        bound = "zero or more" if zero else "more than zero"
        raise Invalid(f"{what} must be {bound} seconds, as a number or a timedelta, but it is {value!r}.")
    return float(amount)


def optional_seconds(value: Duration | None, what: str, *, zero: bool = False) -> float | None:
    return None if value is None else seconds(value, what, zero=zero)


def whole_number(value: object, what: str, *, least: int = 0) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise Invalid(f"{what} must be a whole number, {least} or more, but it is {value!r}.")
    return value


def shorten(text: str, length: int = 200) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def storable_text(text: str, length: int) -> str:
    """Bound free text, such as an exception's message, and escape what a text column cannot hold."""
    return shorten(text, length).replace("\0", "\\0").encode("utf-8", "backslashreplace").decode()
