"""This process's connections to one store: opened on demand, lent, and forgotten across a fork.

psycopg's own pool connects on background threads, so it reports a wrong password as a timeout and cannot be forked.
"""

import os
import weakref
from collections.abc import Callable
from typing import TypeVar

import psycopg

from surefoot.core.errors import StoreError
from surefoot.store import formats, postgres_faults, postgres_schema
from surefoot.store.permits import Permits
from surefoot.store.postgres_address import Address
from surefoot.store.postgres_wire import Wire

T = TypeVar("T")

READERS = 4  # at once; writes never queue behind them, or a slow reader could cost a lease
_TURN_SECONDS = 5.0


class Pool:
    def __init__(self, address: Address, *, create: bool) -> None:
        self.store_id = ""
        self.is_outdated = False  # it had an older format when it was last looked at
        self._address = address
        self._is_closed = False
        self._start_afresh()
        self._idle.append(self._connect(create))
        _pools.add(self)

    def _start_afresh(self) -> None:
        self._idle: list[Wire] = []  # no lock: pop and append are atomic, and on 3.14 Ctrl-C can leave a lock held
        self._reading = Permits(READERS)

    def for_reading(self, work: Callable[[Wire], T]) -> T:
        permit = self._reading.new()
        try:
            if not permit.acquire(_TURN_SECONDS):
                raise StoreError(f"The store {self._address.label} is slow to answer. Check its load.", transient=True)
            result = self._lend(work)
            permit.release()
            return result
        except BaseException:
            permit.release()
            raise

    def for_writing(self, work: Callable[[Wire], T]) -> T:
        if self.is_outdated:
            self._lend(lambda wire: postgres_schema.migrate(wire, self._address))
            self.is_outdated = False
        return self._lend(work)

    def _lend(self, work: Callable[[Wire], T]) -> T:
        """Run `work`, and roll back whatever it leaves uncommitted."""
        wire = self._take_idle() or self._connect(create=False)
        lent = [wire]
        try:
            try:
                return work(wire)
            except psycopg.Error as error:
                fault = postgres_faults.from_statement(self._address.label, error)
                if wire.is_closed or postgres_faults.is_standby(error):
                    wire.close()
                    self._drop_idle()  # the server has restarted or stepped down, so they are no better
            finally:
                self._give_back(lent)
        except BaseException:
            if lent:  # Ctrl-C cut the giving back short
                wire.close()
            raise
        raise fault  # out here, so that it keeps no hold on the driver's error, which knows the password

    def close(self) -> None:
        self._is_closed = True
        self._drop_idle()

    def _give_back(self, lent: list[Wire]) -> None:
        [wire] = lent
        wire.roll_back()
        if wire.is_idle and len(self._idle) <= READERS:
            del lent[0]
            self._idle.append(wire)
        else:
            wire.close()
        if self._is_closed:
            self._drop_idle()

    def _take_idle(self) -> Wire | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _drop_idle(self) -> None:
        while wire := self._take_idle():
            wire.close()

    def _connect(self, create: bool) -> Wire:
        label = self._address.label
        try:
            connection = psycopg.connect(autocommit=True, **self._address.options)
        except (psycopg.Error, UnicodeError) as error:
            fault = postgres_faults.from_connecting(label, error, is_first=not self.store_id)
        else:
            try:
                return self._admit(Wire(connection), create)
            except BaseException as error:
                connection.close()
                if not isinstance(error, psycopg.Error):
                    raise
                fault = postgres_faults.from_statement(label, error)
        raise fault

    def _admit(self, wire: Wire, create: bool) -> Wire:
        label = self._address.label
        found = postgres_schema.inspect(wire, self._address)
        if not found.version and not create:
            raise formats.no_store(label)
        if self.store_id not in ("", found.id):
            raise StoreError(f"The store {label} was replaced while in use. Restart the program.")
        is_outdated = bool(formats.pending(postgres_schema.MIGRATIONS, found.version, label))
        if is_outdated and create:
            found, is_outdated = postgres_schema.migrate(wire, self._address), False
        wire.prepare_if_direct()
        self.store_id, self.is_outdated = found.id, is_outdated
        return wire


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_inherited: list[Wire] = []  # kept for good: to close one would end the parent's session


def _after_fork() -> None:
    for pool in _pools:
        _inherited.extend(pool._idle)
        pool._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
