"""How long this process may take a run to be its own, by a clock of its own that starts before the store's does."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from surefoot.core.chain import Key
from surefoot.core.events import Event
from surefoot.engine.flow import Promise, launch
from surefoot.store.contract import Writer

if TYPE_CHECKING:
    from surefoot.engine.engine import Engine
    from surefoot.engine.owner.journal import Journal


class Lease:
    __slots__ = ("_engine", "_journal", "claim", "until")

    def __init__(self, engine: "Engine", journal: "Journal", claim: tuple[Key, int], claimed_at: float) -> None:
        self._engine = engine
        self._journal = journal
        self.claim = claim  # the run and its fence
        self.until = claimed_at + engine.settings.lease

    def has_lapsed(self) -> bool:
        return self._engine.system.monotonic() >= self.until

    async def confirm(self) -> None:
        """After a lapse, go on only if nobody has taken over."""
        engine, started = self._engine, self._engine.system.monotonic()

        def renew(writer: Writer) -> list[Event]:
            writer.renew(engine.owner, [self.claim], engine.settings.lease)
            return []

        if await self._journal.write(joint=renew):
            self.until = started + engine.settings.lease

    def renewed(self, started: float) -> None:
        if self.has_lapsed():  # the renewal may have come too late to count
            launch(self.confirm())
        else:
            self.until = started + self._engine.settings.lease


def renew(engine: "Engine", leases: Sequence[Lease]) -> Promise[None]:
    claims = [lease.claim for lease in leases]
    return engine.submit(lambda writer: writer.renew(engine.owner, claims, engine.settings.lease))
