"""Frees what no event will: the seats of owners that are gone, and invitations that nobody took up."""

import contextlib

from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, NewerRelease, NotFound, StoreError
from surefoot.core.permits import HELD, WAITING, Row
from surefoot.engine.database import Database
from surefoot.engine.flow import launch
from surefoot.engine.transaction import Transaction
from surefoot.store.contract import Reader

SWEEP_SECONDS = 0.25


class Sweeper:
    """Workers and whoever waits for a limit call `sweep_soon`, so a program with no limits never sweeps."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._next = 0.0
        self._is_sweeping = False

    def sweep_soon(self) -> None:
        if not self._is_sweeping and self._db.system.monotonic() >= self._next:
            self._is_sweeping = True
            launch(self._sweep())

    async def _sweep(self) -> None:
        try:
            with contextlib.suppress(StoreError):  # whoever needs the store reports it
                if await self._db.read(self._overdue):
                    await self._db.transact(self._free)
        finally:
            self._is_sweeping, self._next = False, self._db.system.monotonic() + SWEEP_SECONDS

    def _overdue(self, reader: Reader) -> list[Row]:
        rows, now = reader.limits().expired(reader.now()), reader.now()
        heads = reader.heads(list({_key(row) for row in rows if row.state == HELD and row.run}))

        def is_orphan(row: Row) -> bool:
            head = heads.get(_key(row))
            owner = head and head.summary and head.summary.owner
            return head is not None and owner is not None and (head.lease_until < now or self._db.system.is_dead(owner))

        return [row for row in rows if row.state != HELD or not row.run or is_orphan(row)]

    def _free(self, transaction: Transaction) -> None:
        transaction.writer.lock_limits()
        for row in self._overdue(transaction.writer):
            if row.state == WAITING:
                transaction.limiter.revisit(row)
            elif row.state != HELD or not row.run:
                transaction.limiter.replace([row], [])
            elif transaction.writer.try_lock(_key(row)):
                with contextlib.suppress(Blocked, NewerRelease, NotFound):
                    transaction.fence_off(transaction.existing(_key(row)))


def _key(row: Row) -> Key:
    return Key(row.tenant, "run", row.run)
