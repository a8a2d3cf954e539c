"""Keeps a second copy of SQLite in this process, such as the standard `sqlite3` module, from costing us a write.

SQLite locks with POSIX locks, which belong to the process: two copies do not see each other's, and closing any
descriptor of the file drops them all. The other copy then believes it is the last user and deletes the WAL under us.

Locks on an open file description have neither flaw, and do conflict with POSIX locks. Where Linux offers them, the
guard holds one on the bytes that say "in use", and takes another around each write. Everywhere, `intact` notices
a file that was deleted or replaced, and is asked before each commit is acknowledged.
"""

import contextlib
import os
import struct
import sys
import time

_SHARED_BYTES = (0x40000002, 510)  # in the database file: whoever closes last needs these exclusively
_WRITER_BYTE = (0x40000400, 1)  # unused by SQLite
_IN_USE_BYTE = (128, 1)  # in the -shm file: whoever gets this exclusively resets the WAL index

if sys.platform == "linux":
    import fcntl

    def _request(kind: int, span: tuple[int, int]) -> bytes:
        return struct.pack("hhqqi4x", kind, os.SEEK_SET, *span, 0)

    def _try(descriptor: int, request: bytes) -> bool:
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        except (BlockingIOError, PermissionError):
            return False
        return True

    _SHARE, _EXCLUDE, _UNLOCK = fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK
else:

    def _request(kind: int, span: tuple[int, int]) -> bytes:
        return b""

    def _try(descriptor: int, request: bytes) -> bool:
        return True

    _SHARE = _EXCLUDE = _UNLOCK = 0

_TAKE_WRITER, _DROP_WRITER = _request(_EXCLUDE, _WRITER_BYTE), _request(_UNLOCK, _WRITER_BYTE)


def _take(descriptor: int, request: bytes, timeout: float) -> None:
    started = time.monotonic()
    while not _try(descriptor, request):
        waited = time.monotonic() - started
        if waited > timeout:
            raise TimeoutError("database is locked")
        time.sleep(min(0.0002 + waited / 20, 0.002))


class Guard:
    """Our descriptors on one database. Closing them drops the process's POSIX locks, so connections go first."""

    def __init__(self, path: str, *, create: bool) -> None:
        self._path = path
        self._wal = os.fsencode(path + "-wal")
        self._database = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0) | getattr(os, "O_BINARY", 0), 0o644)
        self._index: int | None = None

    def header(self) -> bytes:
        os.lseek(self._database, 0, os.SEEK_SET)
        return os.read(self._database, 100)

    def protect(self, timeout: float) -> None:
        """Call once a connection has the WAL open."""
        _take(self._database, _request(_SHARE, _SHARED_BYTES), timeout)
        if os.name == "posix" and self._index is None:
            self._index = os.open(self._path + "-shm", os.O_RDONLY)
            _take(self._index, _request(_SHARE, _IN_USE_BYTE), timeout)

    def begin_write(self, timeout: float) -> None:
        """Keeps out other copies of SQLite. Threads share our file description, so the caller must keep them apart."""
        if not _try(self._database, _TAKE_WRITER):
            _take(self._database, _TAKE_WRITER, timeout)

    def end_write(self) -> None:
        _try(self._database, _DROP_WRITER)

    def intact(self) -> bool:
        """The WAL's index goes whenever SQLite deletes the WAL. A `stat` of the WAL itself would slow its next sync."""
        return self._index is None or (os.fstat(self._index).st_nlink > 0 and os.access(self._wal, os.F_OK))

    def is_deleted(self) -> bool:
        return os.fstat(self._database).st_nlink == 0

    def unprotect(self) -> None:
        """Let our own last connection fold the WAL into the database as it closes."""
        _try(self._database, _request(_UNLOCK, _SHARED_BYTES))
        if self._index is not None:
            _try(self._index, _request(_UNLOCK, _IN_USE_BYTE))

    def close(self) -> None:
        for descriptor in (self._index, self._database):
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
