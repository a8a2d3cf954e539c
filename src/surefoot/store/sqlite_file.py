"""One SQLite file as this process holds it: opening, migrating, lending connections, and surviving a fork."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import apsw
from msgspec import Struct

from surefoot.core.errors import StoreError
from surefoot.store import formats, sqlite_appends, sqlite_faults, sqlite_schema
from surefoot.store.permits import Permit, Permits
from surefoot.store.sqlite_guard import Guard

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

BUSY_SECONDS = 2.0
DRAIN_SECONDS = 10.0  # how long closing or forking waits for transactions in progress
_IDLE_READERS = 8


class _Loan(Struct, eq=False, gc=False):
    """What one transaction has taken so far."""

    permit: Permit | None  # to write
    connection: apsw.Connection | None = None


class SqliteFile:
    """Shared by every store on the path, because closing one guard would drop the locks of the others."""

    def __init__(self, path: str, vfs: str | None) -> None:
        self.path = path
        self.store_id = ""
        self.users = 0
        self.is_outdated = False  # it had an older format when it was opened, and we have not written since
        self._vfs = vfs
        self._guard: Guard | None = None
        self._idle: list[apsw.Connection] = []
        self._writer: apsw.Connection | None = None  # always the same one, so that its page cache stays valid
        self._writing = Permits(1)
        self._loans: set[_Loan] = set()
        self._lock = threading.RLock()
        self._returned = threading.Condition(self._lock)
        self._draining = False
        self._stale = False
        self._crossed_fork = False

    def open(self, *, create: bool) -> None:
        try:
            with self._lock:
                if self._guard is None:
                    self._open(create)
        except (apsw.Error, OSError, UnicodeDecodeError) as error:
            raise sqlite_faults.fault(self.path, error) from None

    def release(self) -> None:
        """The counterpart of `acquire`."""
        with _files_lock:
            self.users -= 1
            if not self.users and self.shut():
                self.store_id = ""

    def read(self, work: Callable[[apsw.Connection], T]) -> T:
        return self.transact(work, write=False)

    def transact(self, work: Callable[[apsw.Connection, *Ts], T], *args: *Ts, write: bool, is_whole: bool = False) -> T:
        """Work that `is_whole` begins and commits its own transaction."""
        loan = _Loan(self._writing.new() if write else None)
        try:
            try:
                guard, connection = self._borrow(loan)
                if loan.permit is not None:
                    self._begin_write(loan.permit, guard, connection)
                if is_whole:
                    result = work(connection, *args)
                else:
                    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    result = work(connection, *args)
                    connection.execute("COMMIT")
                if not guard.intact() or guard.is_deleted():
                    self._stale = True
                    raise StoreError(f"The store {self.path} was deleted or replaced while in use.", transient=True)
                return result
            finally:
                self._give_back(loan)
        except BaseException as error:
            self._give_back(loan)  # again, since this may be a Ctrl-C that cut it short
            if isinstance(error, sqlite_faults.CAUGHT):
                raise sqlite_faults.fault(self.path, error) from None
            raise

    def _borrow(self, loan: _Loan) -> tuple[Guard, apsw.Connection]:
        with self._lock:
            if self._crossed_fork:
                raise StoreError(
                    f"This process was forked during a long transaction on {self.path}, and cannot safely use that "
                    "store. Fork when the store is idle, or start a new process instead."
                )
            while self._draining:  # `shut` gives up in the end
                self._returned.wait(0.1)
            if self._stale and not self.shut():
                raise TimeoutError("a transaction on its earlier files has not ended")
            if self._guard is None:
                self.open(create=False)
            assert self._guard is not None and self._writer is not None
            self._loans.add(loan)
            loan.connection = self._writer if loan.permit else self._idle.pop() if self._idle else self.connect()
            return self._guard, loan.connection

    def _begin_write(self, permit: Permit, guard: Guard, connection: apsw.Connection) -> None:
        if not permit.acquire(BUSY_SECONDS):
            raise TimeoutError("database is locked")
        guard.begin_write(BUSY_SECONDS)
        if connection.in_transaction:  # a rollback failed
            connection.execute("ROLLBACK")
        if self.is_outdated:
            sqlite_schema.migrate(connection, self.path)
            self.is_outdated = False

    def _give_back(self, loan: _Loan) -> None:
        """Safe to repeat from any point. A connection that kept a snapshot would read old data, and is not reused."""
        connection, permit = loan.connection, loan.permit
        if permit is None:
            is_reusable = connection is not None and _end_transaction(connection)
        elif permit.is_held:
            assert connection is not None and self._guard is not None
            self._stale = not _end_transaction(connection) or self._stale
            self._guard.end_write()
            permit.release()
        with self._lock:
            loan.connection = None
            if permit is None and connection is not None:
                if is_reusable and len(self._idle) < _IDLE_READERS:
                    self._idle.append(connection)
                else:
                    connection.close(True)
            self._loans.discard(loan)
            if self._draining:
                self._returned.notify_all()

    def shut(self) -> bool:
        """Close every connection once those in use are back, or else return False. The next use reopens the file."""
        with self._lock:
            if self._crossed_fork or not self._drain():
                return False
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
            return True

    def _drain(self) -> bool:
        until = time.monotonic() + DRAIN_SECONDS
        try:
            while self._loans and time.monotonic() < until:
                self._draining = True
                self._returned.wait(0.1)
        finally:
            self._draining = False
        self._returned.notify_all()
        return not self._loans

    def before_fork(self) -> None:
        """SQLite's record of which locks it holds would be wrong in the child, so no connection crosses a fork."""
        self._lock.acquire()
        self.shut()

    def after_fork_in_parent(self) -> None:
        self._lock.release()

    def after_fork_in_child(self) -> None:
        self._lock = threading.RLock()
        self._returned = threading.Condition(self._lock)
        if self._guard is not None:
            self._crossed_fork = True
            _inherited.append(self)

    def is_gone(self) -> bool:
        return self._guard.is_deleted() if self._guard else not os.path.exists(self.path)

    def connect(self) -> apsw.Connection:
        connection = apsw.Connection(self.path, flags=apsw.SQLITE_OPEN_READWRITE, vfs=self._vfs)
        connection.set_busy_timeout(int(BUSY_SECONDS * 1000))
        # Plans must not depend on parameters, or SQLite compiles a statement with `LIMIT ?` again at every call.
        connection.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
        try:
            connection.execute(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON; "
                "PRAGMA journal_size_limit = 16777216; PRAGMA secure_delete = ON"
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
                sqlite_schema.check_header(self.path, guard.header(), create=create)
                self._writer = self.connect()
                self._prepare(self._writer, create)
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

    def _prepare(self, connection: apsw.Connection, create: bool) -> None:
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # until we know that we may write here
        version = connection.pragma("user_version")
        self.is_outdated = bool(formats.pending(sqlite_schema.MIGRATIONS, version, self.path))
        if self.is_outdated and (create or not version):
            sqlite_schema.migrate(connection, self.path)
            self.is_outdated = False
        if connection.pragma("journal_mode", "wal") != "wal":
            raise StoreError(f"The store {self.path} cannot use a write-ahead log. Put it on a local disk.")
        store_id = sqlite_schema.store_id(connection)
        if self.store_id not in ("", store_id):
            raise StoreError(f"The store {self.path} was replaced while in use. Restart the program.")
        self.store_id = store_id
        connection.execute(sqlite_appends.SET_UP).fetchall()
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0)


def _end_transaction(connection: apsw.Connection) -> bool:
    """Returns whether the connection is now free of any snapshot. An unfinished cursor keeps one through a rollback."""
    if connection.in_transaction:
        with contextlib.suppress(apsw.Error):
            connection.execute("ROLLBACK")
    return not connection.in_transaction and connection.txn_state() == apsw.SQLITE_TXN_NONE


_files: weakref.WeakValueDictionary[str, SqliteFile] = weakref.WeakValueDictionary()
_files_lock = threading.RLock()
_held_for_fork: list[SqliteFile] = []
_inherited: list[SqliteFile] = []  # kept for good: closing their connections could damage the parent's file


def acquire(path: str, vfs: str | None, *, create: bool) -> SqliteFile:
    with _files_lock:
        file = _files.get(path)
        if file is None or file.is_gone():
            file = _files[path] = SqliteFile(path, vfs)
        file.open(create=create)
        file.users += 1
        return file


def _before_fork() -> None:
    _files_lock.acquire()
    _held_for_fork.extend(_files.values())
    for file in _held_for_fork:
        file.before_fork()


def _after_fork_in_parent() -> None:
    while _held_for_fork:
        _held_for_fork.pop().after_fork_in_parent()
    _files_lock.release()


def _after_fork_in_child() -> None:
    global _files_lock
    _files_lock = threading.RLock()
    while _held_for_fork:
        _held_for_fork.pop().after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
