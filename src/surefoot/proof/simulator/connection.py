"""A simulated process's way to the real store. It fails on demand, and shows the model every commit."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

from surefoot.core.chain import Key
from surefoot.core.errors import StoreError
from surefoot.core.listing import Summary
from surefoot.proof.simulator.model import Model
from surefoot.proof.simulator.world import Process
from surefoot.store.contract import Append, Reader, Store, Writer

T = TypeVar("T")


class Connection:
    id = label = "simulated"
    patience = 2.0

    def __init__(self, store: Store, process: Process, model: Model, fails: Callable[[Process, str], bool]) -> None:
        self._store = store
        self._process = process
        self._model = model
        self._fails = fails

    def read(self, work: Callable[[Reader], T]) -> T:
        self._pass("refused read")
        return self._store.read(lambda reader: work(cast(Reader, _Narrowed(reader, self._model.takeable.values()))))

    def write(self, work: Callable[[Writer], T]) -> T:
        stored: list[Append] = []
        listed: list[tuple[str, Summary]] = []

        def transact(writer: Writer) -> T:
            result = work(cast(Writer, _Watched(writer, stored, listed)))
            self._pass("rolled-back commit")
            return result

        self._pass("refused write")
        result = self._store.write(transact)
        is_awaited = self._model.alerts is not None and self._model.alerts.registered_at == math.inf
        has_handler = is_awaited and bool(self._store.read(lambda reader: reader.alerts().handlers()))
        self._model.committed(stored, listed, has_handler)
        self._pass("commit stored but reported as failed")
        return result

    def append(self, appends: Sequence[Append]) -> list[bool]:
        return self.write(lambda writer: writer.append(appends))

    def check(self) -> list[str]:
        return self._store.check()

    def compact(self) -> bool:
        return self._store.compact()

    def close(self) -> None:
        """The store outlives the process."""

    def forget(self) -> None:
        """A database's finalizer holds its connection, which would keep the whole simulation in memory for good."""
        vars(self).clear()

    def _pass(self, fault: str) -> None:
        if not self._process.is_alive or self._fails(self._process, fault):
            raise StoreError(f"Simulated: {fault}.", transient=True)


class _Narrowed:
    """A worker's poll costs a query for each workflow that it knows. Most have no run that could be due."""

    def __init__(self, session: Reader, workflows: Collection[str]) -> None:
        self._session = session
        self._workflows = workflows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def due(self, workflows: Sequence[str], *others: Any) -> list[Key]:
        some = [each for each in workflows if each in self._workflows]
        return self._session.due(some, *others) if some else []


class _Watched:
    def __init__(self, writer: Writer, stored: list[Append], listed: list[tuple[str, Summary]]) -> None:
        self._writer = writer
        self._stored = stored
        self._listed = listed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        outcomes = self._writer.append(appends)
        self._stored += [append for append, is_stored in zip(appends, outcomes, strict=True) if is_stored]
        return outcomes

    def summarize(self, key: Key, summary: Summary, lease: float | None = None) -> None:
        self._writer.summarize(key, summary, lease)
        self._listed.append((key.name, summary))
