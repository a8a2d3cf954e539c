"""A run kept in memory. Its events pass the same permission check, hash chain, validator and fold as stored ones."""

from msgspec import Raw

from surefoot.core import chain, codec, events, moves
from surefoot.core.arguments import fingerprint
from surefoot.core.chain import Key, Record, Validator
from surefoot.core.events import Event
from surefoot.core.run import Run
from surefoot.core.run_fold import RunFold
from surefoot.desk.scene import SceneBuilder


def stored(value: object) -> Raw:
    return Raw(codec.encode(value, "a modelled value", canonical=True))


class ModelRun:
    def __init__(self, id: str, workflow: str, arguments: Raw, now: float, *, once: bool = False) -> None:
        self.builder = SceneBuilder()
        self.records: list[Record] = []
        key = Key("default", "run", id)
        self._folded = RunFold(key, self.builder.on_event)
        self._validator = Validator(key, self._folded.apply)
        binding = {"workflow": workflow, "fingerprint": fingerprint(bytes(arguments))}
        seed = moves.run_seed("lab", "default", id)
        self.record(events.Started(arguments=arguments, seed=seed, once=once, **binding), now)  # type: ignore[arg-type]

    @property
    def run(self) -> Run:
        assert self._folded.run is not None
        return self._folded.run

    def record(self, event: Event, now: float) -> None:
        sealed = chain.seal(self._validator.position, [events.wrap(event, now, len(self.records))])
        self._validator.feed(sealed)
        self.records += sealed

    def claim(self, now: float) -> None:
        self.record(events.Claimed(owner="a modelled worker", fence=self.run.fence + 1), now)

    def write(self, event: Event, now: float) -> bool:
        """Append as the latest owner, if the rules permit it."""
        is_permitted = moves.permits(self.run, self.run.fence, event)
        if is_permitted:
            self.record(event, now)
        return is_permitted
