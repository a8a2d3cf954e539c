"""This process's connections to one store: opened on demand, lent, and forgotten across a fork.

psycopg's own pool connects on background threads, so it reports a wrong password as a timeout and cannot be forked.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from surefoot.core.errors import StoreError
from surefoot.store import postgres_faults, postgres_schema
from surefoot.store.postgres_address import Address
from surefoot.store.postgres_schema import Connection
from surefoot.store.postgres_wire import Wire, statement

T = TypeVar("T")

READERS = 4  # at once; writes never queue behind them, or a slow reader could cost a lease
_TURN_SECONDS = 5.0


class Pool:
    def __init__(self, address: Address, *, create: bool) -> None:
        self.store_id = ""
        self._address = address
        self._is_closed = False
        self._start_afresh()
        self._idle.append(self._connect(create))
        _pools.add(self)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Wire] = []
        self._turns = threading.Semaphore(READERS)

    def for_reading(self, work: Callable[[Wire], T]) -> T:
        turns = self._turns
        if not turns.acquire(timeout=_TURN_SECONDS):
            raise StoreError(f"The store {self._address.label} is slow to answer. Check its load.", transient=True)
        try:
            return self.lend(work)
        finally:
            turns.release()

    def lend(self, work: Callable[[Wire], T]) -> T:
        """Run `work`, and roll back whatever it leaves uncommitted."""
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        wire = idle or self._connect(create=False)
        try:
            return work(wire)
        except psycopg.Error as error:
            fault = postgres_faults.from_statement(self._address.label, error)
            if wire.is_closed or error.sqlstate == postgres_faults.READ_ONLY:
                wire.close()
                self._drop_idle()  # the server has restarted or stepped down, so they are no better
        finally:
            self._give_back(wire)
        raise fault  # out here, so that it keeps no hold on the driver's error, which knows the password

    def close(self) -> None:
        self._is_closed = True
        self._drop_idle()

    def _give_back(self, wire: Wire) -> None:
        try:
            if wire.status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                wire.send(statement("ROLLBACK"))
        except psycopg.Error:
            pass  # closing it rolls back too
        finally:
            with self._lock:
                if wire.status == TransactionStatus.IDLE and not self._is_closed and len(self._idle) <= READERS:
                    self._idle.append(wire)
                else:
                    wire.close()

    def _drop_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for wire in idle:
            wire.close()

    def _connect(self, create: bool) -> Wire:
        label = self._address.label
        try:
            connection = psycopg.connect(
                autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self._address.options
            )
        except (psycopg.Error, UnicodeError) as error:
            fault = postgres_faults.from_connecting(label, error, is_first=not self.store_id)
        else:
            try:
                return self._admit(connection, create)
            except BaseException as error:
                connection.close()
                if not isinstance(error, psycopg.Error):
                    raise
                fault = postgres_faults.from_statement(label, error)
        raise fault

    def _admit(self, connection: Connection, create: bool) -> Wire:
        store_id = postgres_schema.prepare(connection, self._address, create=create)
        if self.store_id not in ("", store_id):
            raise StoreError(f"The store {self._address.label} was replaced while in use. Restart the program.")
        # A pooler makes up the process id that it announces, and may run each transaction in another session.
        is_direct = connection.execute("SELECT pg_backend_pid()").fetchone() == (connection.info.backend_pid,)
        self.store_id = store_id
        return Wire(connection, may_prepare=is_direct)


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_inherited: list[Wire] = []  # kept for good: to close one would end the parent's session


def _after_fork() -> None:
    for pool in _pools:
        _inherited.extend(pool._idle)
        pool._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
