"""The permit of a step that no run records. With no history to stand on, it is leased, and its holder polls for it."""

import contextlib
from collections.abc import Callable, Sequence

from surefoot.core import deadlock, events, permits
from surefoot.core.admission import Asker
from surefoot.core.errors import Blocked, Cancelled, StoreError
from surefoot.core.events import RunRef, Seat, Use
from surefoot.core.permits import HELD, WAITING, Row
from surefoot.core.run import Permit
from surefoot.engine.engine import Engine
from surefoot.engine.flow import Promise, first, launch
from surefoot.engine.transaction import Transaction, new_stamp

_POLL_SECONDS = 0.05


class LonePermit:
    def __init__(self, engine: Engine, tenant: str, uses: Sequence[Use], lineage: Sequence[str]) -> None:
        self._engine = engine
        self._ref = RunRef(tenant, "")
        self._number = new_stamp() + 1
        self._uses = uses
        self._lineage = lineage
        self._permit: Permit | None = None
        self._released: Promise[None] = Promise()
        self.holder = permits.holder_id(tenant, "", self._number)

    async def acquire(self, is_abandoned: Callable[[], bool]) -> None:
        """Follow it with `release`, however it ends."""
        engine = self._engine
        await engine.open(create=True)
        while True:
            self._permit, cycle = await engine.transact(self._ask)
            if cycle:
                raise Blocked(f"The step was not started, because {deadlock.describe(cycle, self._ref.tenant)}.")
            if self._permit.wait is None:
                break
            if self._permit.wait.invited:  # it came a moment early
                await engine.pause(max(self._permit.wait.invited - engine.system.now(), 0.001))
            while not await self._is_invited():
                if is_abandoned():
                    raise Cancelled("The attempt that called this step was given up while it waited for a limit.")
                engine.sweeper.sweep_soon()
                await engine.pause(_POLL_SECONDS)
        if self._permit.seats:
            launch(self._keep())

    async def release(self) -> None:
        self._released.settle()
        if self._engine.is_open and (self._permit is None or self._permit.wait or self._permit.seats):
            with contextlib.suppress(StoreError):  # its lease will lapse
                await self._engine.transact(lambda transaction: self._store(transaction, []))

    def _ask(self, transaction: Transaction) -> tuple[Permit, deadlock.Cycle]:
        limiter = transaction.limiter
        limiter.declare(self._uses)
        decision = limiter.ask(Asker(self._ref, self._number, 1, self._permit, self._lineage, True, ""), self._uses)
        permit = permits.after(self._permit, decision, self._engine.system.now(), 0)
        self._store(transaction, permits.rows(self._ref, self._number, permit, self._lineage))
        return permit, limiter.cycle_from(self._ref, self._number) if permit.wait and self._lineage else []

    def _store(self, transaction: Transaction, rows: list[Row] | None) -> None:
        """None renews the rows that are there."""
        stored = transaction.limiter.tables.rows_of(self._ref, self._number)
        until = transaction.writer.now() + self._engine.settings.lease
        leased = [
            row._replace(expires=until) if row.state == HELD else row for row in (stored if rows is None else rows)
        ]
        transaction.limiter.replace(stored, leased)

    async def _is_invited(self) -> bool:
        permit = self._permit
        assert permit is not None
        rows, now = await self._engine.read(
            lambda reader: (reader.limits().rows_of(self._ref, self._number), reader.now())
        )
        if any(row.state == WAITING or (row.expires or 0) - permits.INVITATION_SECONDS > now for row in rows):
            return False
        bucket, kind, use = permits.awaited_need(permit, self._ref.tenant)
        token, depth = next(((row.token, row.depth) for row in rows if row.bucket == bucket), (self.holder, 0))
        seat = Seat(use.name, use.key, token, depth) if kind == "concurrency" else None
        self._permit = permits.after(permit, events.Invited(call=self._number, seat=seat), now, 0)
        return True

    async def _keep(self) -> None:
        engine = self._engine
        while True:
            await first(self._released, timeout=engine.settings.lease / 3, clock=engine.system)
            if self._released.done:
                return
            await first(launch(engine.transact(lambda transaction: self._store(transaction, None))))
