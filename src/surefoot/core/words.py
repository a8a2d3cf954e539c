"""Counts, durations and stored values in words, for the command and the desk alike."""

import re

from msgspec import Raw

from surefoot.core import codec

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))
_TAGGED_INTEGER = re.compile(r'\{"\$int":"(-?0x[0-9a-f]{1,3000})"\}')  # Python prints at most 4,300 digits


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def span(seconds: float) -> str:
    for unit, length in _UNITS:
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def process(owner: str) -> str:
    host, _, rest = owner.partition("/")
    return f"process {rest.partition('/')[0]} on {host}" if rest else owner


def value(stored: bytes | Raw, length: int | None = 200) -> str:
    """A stored value, or its start, with integers of any size as digits. It reads back as the same value."""
    text = bytes(stored).decode() if length is None else codec.preview(stored, length)
    return _TAGGED_INTEGER.sub(lambda found: str(int(found[1], 16)), text)
