"""Pruning: a finished run becomes a tombstone, and a stream loses its events behind a verified checkpoint."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from surefoot.core import pruning
from surefoot.core.chain import Link, decode_envelope
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Invalid
from surefoot.core.listing import Head
from surefoot.core.run import Run
from surefoot.core.status import ENDED
from surefoot.runtime import audit, recovery
from surefoot.runtime.audit import Progress, Verdict
from surefoot.runtime.engine import Engine
from surefoot.runtime.flow import block
from surefoot.runtime.ledger import run_key
from surefoot.store.contract import Query, Reader, Writer


class Decision(NamedTuple):
    head: Head
    action: Literal["prune", "keep", "damaged"]
    reason: str = ""
    events: int = 0
    floor: Link | None = None
    base: Checkpoint | None = None  # a state's checkpoint at the floor


class Pruner:
    def __init__(self, engine: Engine, older_than: float, *, history: bool, dry_run: bool, progress: Progress) -> None:
        self._engine = engine
        self._cutoff = engine.seam.now() - older_than if older_than else float("inf")
        self._space: Literal["run", "stream"] = "stream" if history else "run"
        self._dry_run = dry_run
        self._progress = progress

    def everything(self, tenant: str | None) -> Iterator[Decision]:
        for batch in audit.in_batches(self._engine, Query(tenant, self._space), self._decide_unasked):
            yield from self._carry_out(batch)

    def these(self, tenant: str, names: Sequence[str]) -> list[Decision]:
        """All or none: if one of them has to stay, so do the rest."""

        def decide(reader: Reader, name: str) -> Decision:
            for head in audit.named(reader, tenant, name):
                if head.key.space == self._space:
                    return self._decide(reader, head)
            if self._space == "run":
                raise Invalid(f"{name!r} is not a run. Add --history to prune its events.")
            raise Invalid(f"{name!r} is a run. Leave out --history to prune it.")

        decisions = block(self._engine.read(lambda reader: [decide(reader, name) for name in dict.fromkeys(names)]))
        return [each for each in decisions if each.action != "prune"] or self._carry_out(decisions)

    def _decide_unasked(self, reader: Reader, head: Head) -> Decision:
        """The listing may keep a run, but only its events can condemn it."""
        if head.kind == "stream":
            return Decision(head, "keep", "a stream is pruned only by name")
        if (listed := head.summary) is not None:
            if listed.status not in ENDED:
                return Decision(head, "keep", f"it is {listed.status}, not finished")
            if listed.changed > self._cutoff:
                return Decision(head, "keep", _TOO_RECENT)
            if listed.attention:
                return Decision(head, "keep", "it has a finding for a person, and is pruned only by name")
        return self._decide(reader, head)

    def _decide(self, reader: Reader, head: Head) -> Decision:
        verdict = audit.examine(reader, head, self._progress)
        if verdict.damage:
            return Decision(head, "damaged", verdict.damage)
        if head.key.space == "stream":
            return self._decide_history(reader, verdict)
        if verdict.run is None:
            return Decision(head, "prune")  # a tombstone already
        reason = pruning.why_keep(verdict.run) or _why_needed(reader, verdict.run)
        if reason or verdict.run.latest > self._cutoff:
            return Decision(head, "keep", reason or _TOO_RECENT)
        return Decision(head, "prune", events=verdict.events)

    def _decide_history(self, reader: Reader, verdict: Verdict) -> Decision:
        head, done = verdict.head, recovery.floor_of(verdict.head)
        projections = {name for name, _ in (*verdict.sound, *verdict.unsound)}
        old_enough = (each for each in verdict.sound if each[1] == done or self._is_old(reader, head, each[1]))
        floor = pruning.floor_behind(old_enough, projections)
        if floor is None:
            lacking = "that is old enough" if verdict.sound else "to prune behind"
            return Decision(head, "keep", f"it has no verified checkpoint {lacking}")
        base = next(recovery.checkpoints(reader, head.key, "", floor.revision)) if head.kind == "state" else None
        return Decision(head, "prune", events=floor.revision - done.revision, floor=floor, base=base)

    def _is_old(self, reader: Reader, head: Head, link: Link) -> bool:
        [(_, body, _)] = reader.events(head.key, link.revision - 1, 1)
        return decode_envelope(body).time <= self._cutoff

    def _carry_out(self, decisions: list[Decision]) -> list[Decision]:
        decisions = sorted(decisions, key=lambda each: each.head.key)
        if self._dry_run or not any(each.events for each in decisions):
            return decisions
        return block(self._engine.commit(lambda writer: [_apply(writer, each) for each in decisions]))


_TOO_RECENT = "it finished too recently"


def _why_needed(reader: Reader, run: Run) -> str:
    """A run that has yet to record this one's result would meet a tombstone."""
    others = [run_key(ref) for ref in (run.start.parent, *run.watchers) if ref is not None]
    for head in reader.heads(others).values() if others else ():
        if not head.deleted and (head.summary is None or head.summary.status not in ENDED):
            return f"run {head.key.name!r} may still need its result"
    return ""


def _apply(writer: Writer, decision: Decision) -> Decision:
    if not decision.events:
        return decision
    key, floor = decision.head.key, decision.floor
    head = writer.lock(key)
    if head is not None and floor is None and head.link == decision.head.link:
        writer.delete(key, tombstone=True)
    elif head is not None and floor is not None and recovery.link_at(writer, head, floor.revision) == floor:
        if decision.base is not None:  # a writer may have replaced it since it was verified
            writer.save_checkpoint(key, decision.base)
        older = {each.link.revision for each in recovery.checkpoints(writer, key, None, floor.revision - 1)}
        writer.drop_checkpoints(key, None, sorted(older))
        writer.truncate(key, head.kind, floor)
    else:
        return Decision(decision.head, "keep", "it changed while it was being pruned")
    return decision
