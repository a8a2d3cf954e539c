"""Phrases that verdicts, notes and errors share."""

import re
import signal
from collections import Counter

from surefoot.core.limits import shorten

_FIELD = re.compile(r""""([^"]+)": ?("(?:[^"\\]|\\.)*"|[^\s,\[\]{}]+)|(?<=[ &?])([\w.%\[\]-]+)=([^&\s]*)""")
_MASK = re.compile(r"<(varies|time|receipt)>")
_WIDTH = 160


def ending(status: int | None, timeout: float) -> str:
    if status is None:
        return f"was still going after {timeout:g} s (see --timeout)"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def listed(lines: list[str], most: int = 3) -> str:
    counts = list(Counter(lines).items())
    shown = [shorten(line, _WIDTH) + (f" (×{count})" if count > 1 else "") for line, count in counts[:most]]
    return "; ".join(shown + [f"and {len(counts) - most} more"] * (len(counts) > most))


def differing_fields(found: str, expected: list[str]) -> str:
    """Where a line differs from the nearest expected one. Empty if it is best shown whole."""
    if not expected:
        return ""
    ours = _fields(found)
    nearest = max(expected, key=lambda line: (len(_fields(line) & ours), _agreeing(found, line)))
    theirs, subject = _fields(nearest), found.partition(" ")[0]
    values, wanted = dict(sorted(ours - theirs)), dict(sorted(theirs - ours))
    names = [name for name in values | wanted if not _MASK.search(wanted.get(name, ""))]
    if names and ours and theirs and nearest.startswith(subject):
        pairs = [(name, *_from_the_difference(values.get(name, "absent"), wanted.get(name, "none"))) for name in names]
        return "; ".join(f"{subject} has `{name}` {a}, where the clean run had {b}" for name, a, b in pairs[:3])
    if len(found) > _WIDTH:
        return "{} has {}, where the clean run had {}".format(subject, *_from_the_difference(found, nearest))
    return ""


def _fields(line: str) -> set[tuple[str, str]]:
    return {(name or form_name, value or form_value) for name, value, form_name, form_value in _FIELD.findall(line)}


def _agreeing(one: str, other: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _from_the_difference(*texts: str) -> list[str]:
    start = max(_agreeing(*texts) - _WIDTH // 4, 0)
    return ["…" * bool(start) + shorten(text[start:], _WIDTH // 2) for text in texts]
