"""Phrases that verdicts, notes and errors share."""

import signal
from collections import Counter

from surefoot.core.limits import shorten


def ending(status: int | None, timeout: float) -> str:
    if status is None:
        return f"was still going after {timeout:g} s (see --timeout)"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def listed(lines: list[str], most: int = 3) -> str:
    counts = list(Counter(lines).items())
    shown = [shorten(line, 160) + (f" (×{count})" if count > 1 else "") for line, count in counts[:most]]
    return "; ".join(shown + [f"and {len(counts) - most} more"] * (len(counts) > most))
