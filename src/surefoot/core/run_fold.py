"""Rebuilds a run from stored events, for those who only read it. The engine's `History` also folds what it writes."""

from collections.abc import Callable

from surefoot.core import events, fold
from surefoot.core.chain import Envelope, Key
from surefoot.core.events import Event, RunRef
from surefoot.core.run import Run


class RunFold:
    """Give `apply` to a `Validator`, as with `state.Fold`. `listener` is told of each event once it is folded."""

    def __init__(self, key: Key, listener: Callable[[Run, Event, float], object] | None = None) -> None:
        self.run: Run | None = None
        self._ref = RunRef(key.tenant, key.name)
        self._listener = listener

    def apply(self, revision: int, envelope: Envelope) -> None:
        event = events.unwrap(envelope)
        if self.run is None:
            self.run = fold.begin(self._ref, event, envelope.time)
        else:
            fold.apply(self.run, event, envelope.time)
        if self._listener is not None:
            self._listener(self.run, event, envelope.time)
