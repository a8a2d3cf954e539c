"""A SQLite store that this process may not write, such as a backup. It is read in place, and nothing is created."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

import apsw

from surefoot.core.errors import StoreError
from surefoot.store import formats, sqlite_faults, sqlite_schema
from surefoot.store.sqlite_file import BUSY_SECONDS

T = TypeVar("T")


def is_read_only(path: str) -> bool:
    def may_write(name: str) -> bool:
        return os.access(name, os.W_OK, effective_ids=os.access in os.supports_effective_ids)

    may_log = may_write(os.path.dirname(path)) or may_write(path + "-shm")
    return os.path.isfile(path) and not (may_write(path) and may_log)


class ReadOnlyFile:
    """Each read has a connection of its own, so there is nothing to close or to carry across a fork."""

    is_outdated = True  # or may be: it is asked in each read

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with open(path, "rb") as file:
                sqlite_schema.check_header(path, file.read(100), create=False)
        except OSError as error:
            raise StoreError(f"The store {path} cannot be read. Check its permissions. ({error})") from None
        self.store_id = self.read(self._identify)

    def read(self, work: Callable[[apsw.Connection], T]) -> T:
        # A writer keeps an index beside the file, and readers lock through it. Without one, nothing can be locked.
        before = self._files()
        is_shared = {"-wal", "-shm"} <= before.keys()
        try:
            with contextlib.closing(self._connect(is_shared, has_log="-wal" in before)) as connection:
                connection.execute("BEGIN")
                return work(connection)
        except sqlite_faults.CAUGHT as error:
            raise sqlite_faults.fault(self.path, error) from None
        finally:
            if not is_shared and self._files().get("") != before.get(""):
                raise StoreError(f"The store {self.path} changed while it was read. Try again.", transient=True)

    def release(self) -> None:
        pass

    def _files(self) -> dict[str, tuple[int, int]]:
        found = {}
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(OSError):
                status = os.stat(self.path + suffix)
                found[suffix] = (status.st_mtime_ns, status.st_size)
        return found

    def _connect(self, is_shared: bool, *, has_log: bool) -> apsw.Connection:
        from pathlib import Path

        options = "" if is_shared else "?vfs=unix-none" if has_log else "?immutable=1"
        uri = Path(self.path).as_uri() + options
        connection = apsw.Connection(uri, flags=apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI)
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        connection.set_busy_timeout(int(BUSY_SECONDS * 1000))
        if not is_shared:
            connection.pragma("locking_mode", "exclusive")  # the log's index is then built in memory
        return connection

    def _identify(self, connection: apsw.Connection) -> str:
        formats.pending(sqlite_schema.MIGRATIONS, connection.pragma("user_version"), self.path)
        return sqlite_schema.store_id(connection)
