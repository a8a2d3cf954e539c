"""The runs that one worker is serving, and which of them take up its slots."""

from collections.abc import Callable, Mapping

from surefoot.core import scheduling
from surefoot.core.chain import Key
from surefoot.engine.definition import Definition
from surefoot.engine.engine import Engine
from surefoot.engine.promise import Promise
from surefoot.engine.request import Request


class Slots:
    def __init__(self, engine: Engine, registry: Mapping[str, Definition], call_worker: Callable[[], None]) -> None:
        self.active: dict[Key, Request] = {}
        self.freed: Promise[None] = Promise()  # settled, and replaced, whenever a slot comes free
        self._engine = engine
        self._registry = registry
        self._call_worker = call_worker
        self._resting: set[Key] = set()
        self._again: dict[Key, Definition | None] = {}  # to serve at once; None for a cached run that has moved
        self._suspect: Key | None = None

    @property
    def busy(self) -> int:
        return len(self.active) - len(self._resting)

    def take(self, request: Request) -> None:
        self.active[request.key] = request

    def leave(self, key: Key) -> None:
        self._resting.discard(key)
        del self.active[key]
        self._free()
        if key in self._again:
            self._call_worker()

    def _free(self) -> None:
        freed, self.freed = self.freed, Promise()
        freed.settle()

    def serve_again(self, key: Key, definition: Definition) -> None:
        """It fell due just as it was being left."""
        self._again.setdefault(key, definition)

    def to_serve(self) -> list[tuple[Key, Definition | None]]:
        return [(key, self._again.pop(key)) for key in list(self._again) if key not in self.active]

    # What a run asks of its worker

    def knows(self, definition: Definition) -> bool:
        return self._registry.get(definition.name) is definition

    def rest(self, key: Key, is_resting: bool) -> None:
        if is_resting and key in self.active:
            self._resting.add(key)
            self._free()
        else:
            self._resting.discard(key)

    def wake(self, key: Key) -> None:
        self._again[key] = None
        self._call_worker()

    def admit_suspect(self, key: Key) -> bool:
        """Called in a claim's transaction, so by one thread at a time."""
        runs = [runner.machine.run for runner in self._engine.runners() if runner.key == self._suspect]
        if self._suspect in (None, key) or (runs and not scheduling.is_suspect(runs[0])):
            self._suspect = key
        return self._suspect == key

    def dismiss_suspect(self, key: Key) -> None:
        if self._suspect == key:
            self._suspect = None
