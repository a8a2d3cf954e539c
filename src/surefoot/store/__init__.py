"""Where events are kept: one contract, and its SQLite and PostgreSQL stores."""

import re
from collections.abc import Callable

from surefoot.core.errors import Invalid
from surefoot.store.contract import Store


def is_url(address: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", address) is not None


def open_store(address: str, *, create: bool = True, clock: Callable[[], float] | None = None) -> Store:
    """Open a file path or a `postgresql://` URL. `clock` stands in for the store's own, which times leases."""
    if is_url(address):
        scheme = address.partition(":")[0]
        raise Invalid(f"Surefoot has no {scheme}:// store. Give a file path or a postgresql:// URL.")
    if address in ("", ":memory:") or "\0" in address:
        raise Invalid(f"A store must outlive the process, and {address!r} would not. Give a file path.")
    from surefoot.store.sqlite import SqliteStore

    return SqliteStore(address, create=create, clock=clock)
