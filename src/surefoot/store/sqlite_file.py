"""One SQLite file as this process holds it: opening, migrating, lending connections, and surviving a fork."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import apsw

from surefoot.core.errors import StoreError
from surefoot.store import formats, sqlite_appends
from surefoot.store.sqlite_guard import Guard
from surefoot.store.sqlite_schema import APPLICATION_ID, MIGRATIONS

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

BUSY_SECONDS = 2.0
_IDLE_READERS = 8

_FAULTS: list[tuple[tuple[type[BaseException], ...], bool, str]] = [
    ((apsw.BusyError, apsw.LockedError, TimeoutError), True, "is locked. Close or resume the program that holds it"),
    ((apsw.FullError,), True, "cannot grow: the disk is full. Free some space"),
    ((apsw.IOError, apsw.ProtocolError), True, "cannot be read or written. Check that the disk is not full or failing"),
    (
        (apsw.ReadOnlyError, PermissionError),
        False,
        "is read-only. Make the file and its folder writable",
    ),
    ((FileNotFoundError, NotADirectoryError), False, "is in a folder that does not exist. Create the folder"),
    ((IsADirectoryError,), False, "is a folder. Name a file"),
    ((apsw.CantOpenError, OSError), False, "cannot be opened. Check that its folder is writable and has space"),
    ((apsw.Error, UnicodeDecodeError), False, "is damaged. Run `surefoot verify`, and restore a backup or an export"),
]


def _fault(path: str, error: BaseException) -> StoreError:
    transient, advice = next((transient, advice) for kinds, transient, advice in _FAULTS if isinstance(error, kinds))
    return StoreError(f"The store {path} {advice}, then try again. ({error})", transient=transient)


class SqliteFile:
    """Shared by every store on the path, because closing one guard would drop the locks of the others."""

    def __init__(self, path: str, vfs: str | None) -> None:
        self.path = path
        self.store_id = ""
        self.users = 0
        self._vfs = vfs
        self._guard: Guard | None = None
        self._idle: list[apsw.Connection] = []
        self._writer: apsw.Connection | None = None  # always the same one, so that its page cache stays valid
        self._lent = 0
        self._lock = threading.RLock()
        self._returned = threading.Condition(self._lock)
        self._draining = False
        self._stale = False

    def open(self, *, create: bool) -> None:
        try:
            with self._lock:
                if self._guard is None:
                    self._open(create)
        except (apsw.Error, OSError, UnicodeDecodeError) as error:
            raise _fault(self.path, error) from None

    def transact(self, work: Callable[[apsw.Connection, *Ts], T], *args: *Ts, write: bool, is_whole: bool = False) -> T:
        """Work that `is_whole` begins and commits its own transaction."""
        try:
            guard, connection = self._borrow(write)
            try:
                if write:
                    guard.begin_write(BUSY_SECONDS)
                try:
                    if connection.in_transaction:  # a second interrupt cut a rollback short
                        connection.execute("ROLLBACK")
                    if is_whole:
                        result = work(connection, *args)
                    else:
                        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                        result = work(connection, *args)
                        connection.execute("COMMIT")
                except BaseException:
                    with contextlib.suppress(apsw.Error):
                        connection.execute("ROLLBACK")
                    raise
                finally:
                    if write:
                        guard.end_write()
                if not guard.intact() or guard.is_deleted():
                    self._stale = True
                    raise StoreError(f"The store {self.path} was deleted or replaced while in use.", transient=True)
                return result
            finally:
                self._give_back(connection, write)
        except (apsw.Error, TimeoutError, UnicodeDecodeError) as error:
            raise _fault(self.path, error) from None

    def _borrow(self, write: bool) -> tuple[Guard, apsw.Connection]:
        with self._lock:
            while self._draining:
                self._returned.wait()
            if self._stale:
                self.shut()
            if self._guard is None:
                self.open(create=False)
            assert self._guard is not None and self._writer is not None
            connection = self._writer if write else self._idle.pop() if self._idle else self.connect()
            self._lent += 1
            return self._guard, connection

    def _give_back(self, connection: apsw.Connection, write: bool) -> None:
        with self._lock:
            if not write and len(self._idle) < _IDLE_READERS:
                self._idle.append(connection)
            elif not write:
                connection.close(True)
            self._lent -= 1
            if self._draining:
                self._returned.notify_all()

    def shut(self) -> None:
        """Close every connection once those in use are back. The next use opens the file again."""
        with self._lock:
            while self._lent:
                self._draining = True
                self._returned.wait(0.1)
            self._draining = False
            self._returned.notify_all()
            guard, self._guard = self._guard, None
            if guard is not None:
                guard.unprotect()
                is_stale = guard.is_deleted() or not guard.intact()
                for connection in filter(None, (*self._idle, self._writer)):
                    # A connection to a deleted WAL must not fold it into a database that has moved on.
                    connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(is_stale))
                    connection.close(True)
                guard.close()
            self._idle, self._writer, self._stale = [], None, False

    def connect(self) -> apsw.Connection:
        connection = apsw.Connection(self.path, flags=apsw.SQLITE_OPEN_READWRITE, vfs=self._vfs)
        connection.set_busy_timeout(int(BUSY_SECONDS * 1000))
        try:
            connection.execute(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON; "
                "PRAGMA journal_size_limit = 16777216"
            ).fetchall()
        except BaseException:
            connection.close(True)
            raise
        return connection

    def _open(self, create: bool) -> None:
        try:
            guard = Guard(self.path, create=create)
        except (FileNotFoundError, NotADirectoryError):
            if create:
                raise
            raise formats.no_store(self.path) from None
        try:
            guard.begin_write(BUSY_SECONDS)
            try:
                self._refuse_foreign(guard.header(), create)
                self._writer = self.connect()
                self._prepare(self._writer)
                guard.protect(BUSY_SECONDS)
            finally:
                guard.end_write()
        except BaseException:
            if self._writer is not None:
                self._writer.close(True)
                self._writer = None
            guard.close()
            raise
        self._guard = guard

    def _refuse_foreign(self, header: bytes, create: bool) -> None:
        """Decided from the raw header, because merely opening someone's database can change its files."""
        if not header.strip(b"\0") and os.path.exists(self.path + "-journal"):
            header = b""  # the power failed while it was being created, and SQLite will roll that back
        if not header and not create:
            raise formats.no_store(self.path)
        if header and not (header.startswith(b"SQLite format 3\0") and header[68:72] == APPLICATION_ID.to_bytes(4)):
            raise StoreError(
                f"{self.path} is not a Surefoot store, or its header is damaged. It was left untouched. "
                "Give Surefoot a file of its own, or restore a backup."
            )

    def _prepare(self, connection: apsw.Connection) -> None:
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # until we know that we may write here
        for version, script in formats.pending(MIGRATIONS, connection.pragma("user_version"), self.path):
            connection.execute("BEGIN IMMEDIATE")
            if connection.pragma("user_version") < version:
                stamp = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {version};"
                connection.execute(script + stamp).fetchall()
            connection.execute("COMMIT")
        if connection.pragma("journal_mode", "wal") != "wal":
            raise StoreError(f"The store {self.path} cannot use a write-ahead log. Put it on a local disk.")
        store_id = connection.execute("SELECT value FROM meta WHERE name = 'store_id'").get
        if not store_id or self.store_id not in ("", store_id):
            raise StoreError(f"The store {self.path} was replaced or damaged while in use. Restart the program.")
        self.store_id = store_id
        connection.execute(sqlite_appends.SET_UP).fetchall()
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0)


_files: weakref.WeakValueDictionary[str, SqliteFile] = weakref.WeakValueDictionary()
_files_lock = threading.RLock()
_held_for_fork: list[SqliteFile] = []


def acquire(path: str, vfs: str | None, *, create: bool) -> SqliteFile:
    with _files_lock:
        file = _files.get(path)
        if file is None or (file._guard.is_deleted() if file._guard else not os.path.exists(path)):
            file = _files[path] = SqliteFile(path, vfs)
        file.open(create=create)
        file.users += 1
        return file


def release(file: SqliteFile) -> None:
    with _files_lock:
        file.users -= 1
        if not file.users:
            file.shut()
            file.store_id = ""


def _before_fork() -> None:
    """SQLite's record of which locks it holds would be wrong in the child, so no connection crosses a fork."""
    _files_lock.acquire()
    _held_for_fork.extend(_files.values())
    for file in _held_for_fork:
        file._lock.acquire()
        file.shut()


def _after_fork_in_parent() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._lock.release()
    _files_lock.release()


def _after_fork_in_child() -> None:
    global _files_lock
    _files_lock = threading.RLock()
    while _held_for_fork:
        file = _held_for_fork.pop()
        file._lock = threading.RLock()
        file._returned = threading.Condition(file._lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
