"""Where events are kept: one contract, and its SQLite and PostgreSQL stores."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from surefoot.core.errors import Invalid, StoreError

if TYPE_CHECKING:
    from surefoot.store.contract import Store

# A mistyped URL or a libpq keyword string. Taken for a path, it would put the password in a file's name.
_MEANT_FOR_POSTGRES = r"(?i)\bpostgres(ql)?(\+\w+)?:/|\b(dbname|password)\s*="
_LIBPQ_KEYWORD = r"(?i)(^|[\s/;])(service|host|hostaddr|port|user|passfile|options|ssl\w+)\s*="


def is_url(address: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", address) is not None


def open_store(address: str, *, create: bool = True, clock: Callable[[], float] | None = None) -> "Store":
    """Open a file path or a `postgresql://` URL. `clock` stands in for the store's own, which times leases."""
    if is_url(address):
        scheme = address.partition(":")[0]
        if scheme.lower() not in ("postgresql", "postgres"):
            raise Invalid(f"Surefoot has no {scheme}:// store. Give a file path or a postgresql:// URL.")
        return _open_postgres(address, create, clock)
    if re.search(_MEANT_FOR_POSTGRES, address) or _is_keyword_string(address):
        raise Invalid(
            "Write a PostgreSQL store's address as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "or as postgresql://?service=NAME."
        )
    if address in ("", ":memory:") or "\0" in address:
        raise Invalid(f"A store must outlive the process, and {address!r} would not. Give a file path.")
    from surefoot.store.sqlite import SqliteStore

    return SqliteStore(address, create=create, clock=clock)


def _is_keyword_string(address: str) -> bool:
    """Such as `service=shop`. A file or a folder that has such a name, as in `user=7/agent.db`, is still a path."""
    if "=" not in address:
        return False
    from pathlib import Path

    path = Path(address)
    missing = [each.name for each in (path, *path.parents) if not os.path.exists(each)]
    is_named_as_a_file = path.suffix in (".db", ".sqlite", ".sqlite3")
    return not is_named_as_a_file and re.search(_LIBPQ_KEYWORD, "/".join(missing)) is not None


def _open_postgres(url: str, create: bool, clock: Callable[[], float] | None) -> "Store":
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise StoreError("A postgresql:// store needs its driver. Run: pip install 'psycopg[binary]'") from None
    from surefoot.store.postgres import PostgresStore

    return PostgresStore(url, create=create, clock=clock)
