"""Writes to runs inside one transaction of the store: their events, their listings, and messages to their watchers."""

import contextlib
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import structs

from surefoot.core import alerts, chain, commands, events, generations, status, undo, updates
from surefoot.core.chain import Envelope, Key
from surefoot.core.errors import Blocked, Conflict, NewerRelease, NotFound
from surefoot.core.events import Event, RunRef, Use
from surefoot.core.run import Permit, Run
from surefoot.core.status import ENDED, Status, status_of, summarize
from surefoot.core.updates import Update
from surefoot.engine.history import History, run_key
from surefoot.engine.snapshots import Snapshots
from surefoot.engine.system import System
from surefoot.store.contract import Append, Reader, Writer

if TYPE_CHECKING:
    from surefoot.engine.limiter import Limiter

OwnerCheck = Callable[[History, Reader], events.OwnerLost | None]

_stamps = random.Random()  # not the module's own generator, which programs seed
reseed_stamps = _stamps.seed
new_stamp = functools.partial(_stamps.getrandbits, 48)


def fold_observed(history: History, event: Event, time: float) -> list[Update]:
    before = status_of(history.run) if history.exists else None
    history.fold(event, time)
    return updates.from_event(history.run, event, time, before, status_of(history.run))


class Draft:
    """A locked run. `record` folds events into it at once, and the transaction stores them when it ends."""

    def __init__(self, history: History, system: System, is_observed: bool, news: list[Event]) -> None:
        self.history = history
        self.news = news  # for its owner: the events found and added
        self.updates: list[Update] = []
        self.lease: float | None = None
        self.permits_before: Mapping[int, Permit] = history.run.permits.copy() if history.exists else {}
        self._system = system
        self._is_observed = is_observed
        self._staged: list[Envelope] = []
        self._status: str | None = None  # as this transaction last stored it
        self._findings = len(history.run.findings) if history.exists else 0

    @property
    def run(self) -> Run:
        return self.history.run

    @property
    def is_dirty(self) -> bool:
        return bool(self._staged)

    @property
    def is_limited(self) -> bool:
        run = self.history.run
        return bool(self.permits_before or run.permits or run.uses or run.start.holders)

    @property
    def new_findings(self) -> list[str]:
        return self.run.findings[self._findings :] if self.history.exists else []

    def record(self, *new: Event) -> None:
        for event in new:
            time = self._system.now()
            self._staged.append(events.wrap(event, time, new_stamp()))
            if type(event) is events.Signalled:  # the index of ids outlasts a generation
                self._staged[-1].id = event.id
            self.news.append(event)
            if self._is_observed:
                self.updates += fold_observed(self.history, event, time)
            else:
                self.history.fold(event, time)

    def hold(self, lease: float) -> None:
        """The run was claimed: start its lease."""
        self.lease = lease

    def save(self, writer: Writer) -> bool:
        """Returns whether a worker should take the run now."""
        history = self.history
        ids = [envelope.id for envelope in self._staged]
        records, self._staged = chain.seal(history.link, self._staged), []
        writer.append([Append(history.key, "run", history.link, records, ids if any(ids) else ())])
        history.stored(chain.link_of(records[-1]))
        summary = summarize(history.run)
        writer.summarize(history.key, summary, self.lease)
        before = self._status or (history.head.summary.status if history.head and history.head.summary else "")
        if raised := alerts.raised(history.run, self.news[-len(records) :], before, summary.status):
            writer.alerts().add(raised)
        self._status = summary.status
        return summary.due == 0


class Transaction:
    """Made anew for each try, so a rollback leaves nothing to undo."""

    def __init__(
        self,
        writer: Writer,
        system: System,
        snapshots: Snapshots,
        owner_lost: OwnerCheck,
        is_observed: bool,
        declared: Mapping[str, Use],
    ) -> None:
        self.writer = writer
        self.system = system
        self.drafts: dict[Key, Draft] = {}
        self.owned: Key | None = None  # the draft that its owner will go on changing
        self.revisions: dict[Key, int] = {}  # of the runs that were written
        self.due: set[Key] = set()  # those that a worker should take now
        self._spoken_for: set[Key] = set()
        self._snapshots = snapshots
        self._owner_lost = owner_lost
        self._is_observed = is_observed
        self._declared = declared
        self._limiter: Limiter | None = None

    @property
    def limiter(self) -> "Limiter":
        if self._limiter is None:
            from surefoot.engine.limiter import Limiter  # many programs have no limit

            self._limiter = Limiter(self.writer, self.system.now, self.existing, self._peek, self._declared)
        return self._limiter

    @property
    def declares(self) -> Mapping[str, Use]:
        return self._limiter.declares if self._limiter else {}

    def _peek(self, key: Key) -> Run:
        """A run as it is, without locking it."""
        if key in self.drafts:
            return self.drafts[key].history.required().run
        return self._snapshots.read(self.writer, key, self.writer.heads([key]).get(key)).required().run

    def lock(self, key: Key, known: History | None = None) -> Draft:
        """The run may not exist. `known` spares reading what it holds."""
        if key not in self.drafts:
            history = self._snapshots.read(self.writer, key, self.writer.lock(key), known)
            self.drafts[key] = Draft(history, self.system, self._is_observed, [])
        return self.drafts[key]

    def lock_own(self, known: History, is_new: bool = False) -> Draft:
        """For the run's owner, or one who would be. The store must go on from `known`, or have been seen to lack it."""
        news: list[Event] = []
        history = known.fork(lambda run, event, time: news.append(event))
        history.catch_up(self.writer, None if is_new else self.writer.lock(known.key))
        self.owned = known.key
        draft = self.drafts[known.key] = Draft(history, self.system, self._is_observed, news)
        return draft

    def existing(self, key: Key, known: History | None = None) -> Draft:
        draft = self.lock(key, known)
        draft.history.required()
        return draft

    def locked_run(self, ref: RunRef) -> Run:
        return self.existing(run_key(ref)).run

    def fence_off(self, draft: Draft) -> Draft:
        """Record it if the run's owner is gone, so that its attempts count as over."""
        if draft.history.key != self.owned and (lost := self._owner_lost(draft.history, self.writer)):
            draft.record(lost)
        return draft

    def cancel(self, root: Draft, by: str) -> None:
        root.record(*commands.cancel(root.run, by))
        self.cancel_tree(root, by)

    def cancel_tree(self, root: Draft, by: str, also: Sequence[RunRef] = ()) -> None:
        """Cancel a run, all that descend from it past those that have ended, and those that their budgets hold.

        One merely waited on is left alone.
        """
        if status_of(root.run) not in ENDED:
            root.record(*commands.cancel(root.run, by))
        parents, seen = [root], {root.run.ref}
        while parents:
            run = parents.pop().run
            held, also = dict.fromkeys((*run.usage.holding, *also)), ()
            for ref in [*(child for child in generations.children_of(run) if child not in seen), *held]:
                with contextlib.suppress(Blocked, NotFound, NewerRelease):
                    child = self.existing(run_key(ref))
                    if (child.run.start.parent == run.ref or ref in held) and ref not in seen:
                        seen.add(ref)
                        parents.append(child)
                        if status_of(self.fence_off(child).run) not in ENDED:
                            child.record(*commands.cancel(child.run, by))

    def undo(self, draft: Draft, by: str) -> None:
        """Queue the run that undoes this ended one, unless that has been done."""
        linked = self.lock(run_key(undo.run_ref(draft.run.ref)))
        if draft.run.undo == linked.history.ref:
            return
        if linked.history.exists and not undo.is_undo_run(linked.run):  # format 1 allowed any id
            raise Conflict(f"Run {draft.run.ref.id!r} cannot be undone: a run of the program's has its undo's id.")
        if draft.run.undo is None:
            draft.record(events.Undone(run=linked.history.ref, by=by))
            self._withdraw_result(draft.run)
        if linked.history.head is None and not linked.history.exists:
            linked.record(undo.started(draft.run))
            if draft.run.uses:
                self.limiter.admit_run(linked, draft.run.uses, may_start=False)

    def resume_undo(self, linked: Draft, retried: events.Retried) -> None:
        """Queue an undo that has ended, to plan afresh. It keeps its links to the reversals, and queues for seats."""
        linked.record(retried)
        run, uses = linked.run, linked.run.uses
        continued = generations.complete(run, generations.request(run.start, ()), generations.children_of(run))
        linked.record(structs.replace(continued, uses=(), seats=()))
        if uses:
            self.limiter.admit_run(linked, uses, may_start=False)

    def _withdraw_result(self, undone: Run) -> None:
        users = (undone.start.parent, *undone.users) if status_of(undone) is Status.SUCCEEDED else ()
        for ref in filter(None, users):
            with contextlib.suppress(Blocked, NotFound, NewerRelease):
                holder = self.fence_off(self.existing(run_key(ref)))
                holder.record(*commands.withdraw_result(holder.run, undone, holder.history.key == self.owned))

    def refuse_if_caller_was_undone(self, new: Draft) -> None:
        """Before a body's run is created: a process may have been paused since it asked its own run."""
        if (caller := new.run.start.caller) is None:
            return
        head = self.writer.heads([run_key(caller)]).get(run_key(caller))
        if head is not None and head.summary is not None and head.summary.status in ENDED and not head.deleted:
            commands.refuse_if_undone(self._peek(head.key), "added to")

    def save(self) -> None:
        """Store what was recorded, and tell the runs that wait on those that changed, and so on up."""
        for draft in [each for each in self.drafts.values() if each.is_dirty]:
            self._undo_if_asked(draft)
        limited = [draft for draft in self.drafts.values() if draft.is_dirty and draft.is_limited]
        if limited or self._limiter:
            self.limiter.settle(limited)
        while dirty := [draft for draft in self.drafts.values() if draft.is_dirty]:
            for draft in dirty:
                # A nudge ends a cancelled run that was only stuck on its child.
                if self._undo_if_asked(draft) and self._limiter:
                    self.limiter.settle([self.lock(run_key(undo.run_ref(draft.run.ref)))])
                told = _news_for(draft.run)
                if told:
                    draft.record(events.Told(watchers=[watcher.by for watcher in told]))
                key = draft.history.key
                if draft.save(self.writer) and key not in self._spoken_for:
                    self.due.add(key)
                self.revisions[key] = draft.history.link.revision
                for watcher in told:
                    self._nudge(watcher, draft.run.ref)

    def _undo_if_asked(self, draft: Draft) -> bool:
        run = draft.run
        if is_due := run.start.undo and run.undo is None and status_of(run) in (Status.FAILED, Status.CANCELLED):
            self.undo(draft, "its workflow")
        return is_due

    def _nudge(self, watcher: events.Watched, child: RunRef) -> None:
        key, nudge = run_key(watcher.by), events.Nudged(child=child)
        if key not in self.drafts and self._nudge_by_head(key, nudge, watcher.portable):
            return
        with contextlib.suppress(NotFound, Blocked, NewerRelease):
            if child in (parent := self.existing(key)).run.awaiting:
                parent.record(nudge)

    def _nudge_by_head(self, key: Key, nudge: events.Nudged, is_portable: bool) -> bool:
        """A parent with a thousand children has a long history, and each of them ends. So it is not read."""
        head, now = self.writer.lock(key), self.system.now()
        if head is None or head.summary is None or head.summary.status in ENDED:
            return True
        summary = status.nudged(head.summary, is_portable, now)
        if summary is None:
            return False
        records = chain.seal(head.link, [events.wrap(nudge, now, new_stamp())])
        self.writer.append([Append(key, "run", head.link, records)])
        self.writer.summarize(key, summary)
        self.revisions[key] = records[-1][0]
        if summary.owner is None:
            self.due.add(key)
        return True

    def leave_to_caller(self, key: Key) -> None:
        """Whoever made this run is about to claim it, so no worker need be woken for it."""
        self._spoken_for.add(key)


def _news_for(run: Run) -> Sequence[events.Watched]:
    if not run.watchers:
        return ()
    now = status_of(run)
    return [watcher for watcher in run.watchers.values() if commands.is_news(now, watcher.saw)]
