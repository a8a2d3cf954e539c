"""Pruning: a finished run becomes a tombstone, a stream loses its oldest events, and a run its earlier generations."""

import array
import bisect
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from surefoot.admin import audit
from surefoot.admin.audit import Progress, Verdict
from surefoot.api.streams import recovery
from surefoot.core import generations, pruning, undo
from surefoot.core.chain import Key, Link, decode_envelope
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Blocked, Invalid, NewerRelease, NotFound
from surefoot.core.events import RunRef
from surefoot.core.listing import Head
from surefoot.core.run import Run
from surefoot.core.status import ENDED
from surefoot.engine.engine import Engine
from surefoot.engine.flow import block
from surefoot.engine.history import History, run_key
from surefoot.store.alert_tables import HandlerRow
from surefoot.store.contract import Query, Reader, Writer
from surefoot.store.paging import records

USUAL_DAYS = 30


class Decision(NamedTuple):
    head: Head
    action: Literal["prune", "keep", "damaged"]
    reason: str = ""
    events: int = 0
    ids: int = 0  # forgotten with those events
    floor: Link | None = None
    base: Checkpoint | None = None  # the checkpoint at the floor of a state or a run
    children: Sequence[Key] = ()  # the runs that a run called
    parent: Key | None = None  # the run that created it
    is_unreadable: bool = False  # so its parent is not known
    is_named: bool = True


class Pruner:
    """Without `older_than`, whatever is named is pruned at any age.

    An event with an id is still kept for `USUAL_DAYS`, since a repeat of it would otherwise be applied again.
    """

    def __init__(
        self,
        engine: Engine,
        older_than: float | None,
        *,
        by_name: bool,
        history: bool,
        dry_run: bool,
        progress: Progress,
    ) -> None:
        self._engine = engine
        age = USUAL_DAYS * 86400 if older_than is None else older_than
        self._id_cutoff = engine.system.now() - age if age else math.inf
        self._cutoff = math.inf if by_name and older_than is None else self._id_cutoff
        self._space: Literal["run", "stream"] = "stream" if history else "run"
        self._dry_run = dry_run
        self._progress = progress
        self._undos_needed: dict[RunRef, str] = {}  # by creator, which a thousand reversals may share

    def everything(self, query: Query) -> Iterator[Decision]:
        for batch in audit.in_batches(self._engine, replace(query, space=self._space), self._decide_from_listing):
            yield from self._carry_out(batch)
        if self._space == "stream":
            for batch in audit.in_batches(self._engine, Query(query.tenant, "run"), self._decide_if_continued):
                yield from self._carry_out(batch)

    def handlers(self) -> list[HandlerRow]:
        """Forget the handlers of alerts that no worker has had for this long, with the alerts kept for them."""

        def gone(reader: Reader) -> list[HandlerRow]:
            return [row for row in reader.alerts().handlers() if row.until < min(self._cutoff, reader.now())]

        def forget(writer: Writer) -> list[HandlerRow]:
            rows = gone(writer)
            writer.alerts().forget([row.handler for row in rows])
            return rows

        found = block(self._engine.read(gone))
        return block(self._engine.commit(forget)) if found and not self._dry_run else found

    def these(self, tenant: str, names: Sequence[str]) -> list[Decision]:
        """All or none: if one of them has to stay, so do the rest. A run takes its finished descendants along."""

        def decide(reader: Reader, name: str) -> Decision:
            for head in audit.heads_named(reader, tenant, name):
                if head.key.space == self._space:
                    return self._decide(reader, head)
            if self._space == "stream" and head.summary is not None and head.summary.base:
                return self._decide(reader, head)
            if self._space == "run":
                raise Invalid(f"{name!r} is not a run. Add --history to prune its events.")
            raise Invalid(f"{name!r} is a run. Leave out --history to prune it.")

        def decide_all(reader: Reader) -> list[Decision]:
            named = [decide(reader, name) for name in dict.fromkeys(names)]
            return [each for each in named if each.action != "prune"] or self._with_descendants(reader, named)

        return self._carry_out(block(self._engine.read(decide_all)))

    def _with_descendants(self, reader: Reader, named: list[Decision]) -> list[Decision]:
        """Only a run that the parent created is its child. One that it merely called belongs to someone else."""
        decisions = {each.head.key: each for each in named}
        parents = list(named)
        while parents:
            parent = parents.pop()
            for head in reader.heads([key for key in parent.children if key not in decisions]).values():
                child = self._decide(reader, head)
                if child.parent != parent.head.key and not child.is_unreadable:
                    continue
                if child.action == "prune" and head.summary is not None and head.summary.attention:
                    child = Decision(head, "keep", _HAS_FINDING)
                decisions[head.key] = child._replace(is_named=False)
                parents.append(child)
        return list(decisions.values())

    def _decide_from_listing(self, reader: Reader, head: Head) -> Decision:
        """The listing is enough to keep a run. To prune one, its events must be read and verified."""
        if head.kind == "stream":
            return Decision(head, "keep", "a stream is pruned only by name")
        if (listed := head.summary) is not None:
            if listed.status not in ENDED:
                return Decision(head, "keep", f"it is {listed.status}, not finished")
            if listed.changed > self._cutoff:
                return Decision(head, "keep", _TOO_RECENT)
            if listed.attention:
                return Decision(head, "keep", _HAS_FINDING)
        return self._decide(reader, head)

    def _decide_if_continued(self, reader: Reader, head: Head) -> Decision:
        has_earlier = head.summary is not None and head.summary.base > recovery.floor_of(head).revision
        return self._decide(reader, head) if has_earlier else Decision(head, "prune")

    def _decide(self, reader: Reader, head: Head) -> Decision:
        verdict = audit.check_history(reader, head, self._progress)
        if verdict.damage:
            return Decision(head, "damaged", verdict.damage, is_unreadable=True)
        if verdict.is_newer:
            return Decision(head, "keep", f"{audit.NEWER}. Prune it with that release", is_unreadable=True)
        if head.key.space == "stream":
            return self._decide_history(reader, verdict)
        if verdict.run is None:
            return Decision(head, "prune")  # a tombstone already
        if self._space == "stream":
            return self._decide_generations(reader, verdict)
        run = verdict.run
        parent = run_key(run.start.parent) if run.start.parent else None
        reason = pruning.why_keep(run) or _why_needed(reader, run)
        reason = reason or self._why_undo_is_needed(reader, run) or _why_budget_is_needed(reader, run)
        if reason or run.latest > self._cutoff:
            return Decision(head, "keep", reason or _TOO_RECENT, parent=parent)
        children = [run_key(child) for child in {*verdict.earlier_children, *generations.children_of(run)}]
        return Decision(head, "prune", events=verdict.events, children=children, parent=parent)

    def _why_undo_is_needed(self, reader: Reader, run: Run) -> str:
        """An undo and its reversals stay while the undone run must, in case its caller is undone too."""
        if not undo.is_ours(run.ref) or (creator := undo.creator(run)) is None:
            return ""
        if creator not in self._undos_needed:
            self._undos_needed[creator] = ""
            with contextlib.suppress(Blocked, NewerRelease, NotFound):
                above = History(run_key(creator)).load(reader).run
                why = self._why_undo_is_needed if undo.is_ours(creator) else _why_needed
                self._undos_needed[creator] = why(reader, above)
        return self._undos_needed[creator]

    def _decide_generations(self, reader: Reader, verdict: Verdict) -> Decision:
        head, done = verdict.head, recovery.floor_of(verdict.head).revision
        end = max((revision for revision, time in verdict.generations if time <= self._cutoff), default=None)
        if end is None or (floor := recovery.link_at(reader, head, end)) is None:
            return Decision(head, "keep", "its earlier generations ended too recently")
        ids = (id for revision, id in verdict.signal_ids if revision <= end)
        base = generations.pruned_ids(head.key, floor, next(iter(verdict.sound), None), ids)
        return Decision(head, "prune", events=end - done, floor=floor, base=base)

    def _decide_history(self, reader: Reader, verdict: Verdict) -> Decision:
        head, done = verdict.head, recovery.floor_of(verdict.head)
        stored = [*verdict.sound, *verdict.unsound]
        if pruning.floor_behind(verdict.sound, stored) is None:
            return Decision(head, "keep", "it has no verified checkpoint to prune behind")
        with_ids, recent = self._ids(reader, head)
        before_recent = (each for each in verdict.sound if recent is None or each.link.revision < recent)
        old_enough = (each for each in before_recent if each.link == done or self._is_old(reader, head, each.link))
        floor = pruning.floor_behind(old_enough, stored)
        if floor is None and recent is not None and self._id_cutoff < self._cutoff:
            reason = f"revision {recent} has an id that may still be repeated. Give --older-than to forget it"
            return Decision(head, "keep", reason)
        if floor is None:
            return Decision(head, "keep", "it has no verified checkpoint that is old enough")
        base = next(recovery.checkpoints(reader, head.key, "", floor.revision)) if head.kind == "state" else None
        ids = bisect.bisect(with_ids, floor.revision)
        return Decision(head, "prune", events=floor.revision - done.revision, ids=ids, floor=floor, base=base)

    def _ids(self, reader: Reader, head: Head) -> tuple[Sequence[int], int | None]:
        """The revisions whose ids may be forgotten, and the first whose id may not."""
        revisions = array.array("L")
        for revision, body, _ in records(reader, head.key, recovery.floor_of(head).revision):
            if (envelope := decode_envelope(body)).id is not None:
                if envelope.time > self._id_cutoff:
                    return revisions, revision
                revisions.append(revision)
        return revisions, None

    def _is_old(self, reader: Reader, head: Head, link: Link) -> bool:
        [(_, body, _)] = reader.events(head.key, link.revision - 1, 1)
        return decode_envelope(body).time <= self._cutoff

    def _carry_out(self, decisions: list[Decision]) -> list[Decision]:
        decisions = sorted(decisions, key=lambda each: each.head.key)
        if self._dry_run or not any(each.events for each in decisions):
            return decisions
        return block(self._engine.commit(lambda writer: [_apply(writer, each) for each in decisions]))


_HAS_FINDING = "it has a finding for a person, and is pruned only by name"
_TOO_RECENT = "it finished too recently"


def _why_needed(reader: Reader, run: Run) -> str:
    """A run is kept while another has yet to record its result."""
    others = [run_key(ref) for ref in (undo.creator(run), run.undo, *run.watchers) if ref is not None]
    for head in reader.heads(others).values() if others else ():
        if not head.deleted and (head.summary is None or head.summary.status not in ENDED):
            if head.summary is not None and head.summary.base and _has_moved_on(reader, head, run):
                continue
            return f"run {head.key.name!r} may still need its result"
    return ""


def _has_moved_on(reader: Reader, parent: Head, child: Run) -> bool:
    """Whether only an earlier generation called the child. Without this, an endless run's children would all stay."""
    try:
        run = History(parent.key).catch_up(reader, parent).run
    except (Blocked, NewerRelease):
        return False
    return child.ref not in (*run.awaiting, *run.nested, *generations.children_of(run))


def _why_budget_is_needed(reader: Reader, run: Run) -> str:
    """A run that was started under a budget may outlive the one that declared it, and those in between."""
    parents = [run] if run.start.budget or run.start.budgets else []
    while parents:
        parent = parents.pop()
        keys = [run_key(child) for child in generations.children_of(parent)]
        for head in reader.heads(keys).values():
            with contextlib.suppress(Blocked, NewerRelease, NotFound):
                child = History(head.key).catch_up(reader, head).required().run
                if child.start.parent == parent.ref and pruning.why_keep(child):
                    return f"run {child.ref.id!r} is not finished, and is under a budget that needs this one"
                parents += [child] if child.start.parent == parent.ref else []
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
