"""Carries a run as far as it can go: creates it, claims it, waits for its owner, or finds it finished."""

import contextlib
import enum

from surefoot.core import commands, events, fold
from surefoot.core.errors import Blocked, Conflict, StoreError
from surefoot.core.events import Event
from surefoot.core.run import Run
from surefoot.core.status import ENDED, STUCK, Status, damaged, status_of, summarize
from surefoot.engine.flow import launch
from surefoot.engine.history import History
from surefoot.engine.owner.conductor import Conductor
from surefoot.engine.owner.execution import Execution
from surefoot.engine.owner.halts import Halt
from surefoot.engine.owner.request import Request
from surefoot.store.contract import Reader, Writer

_OWNER_CHECK_SECONDS = 0.25


class _Next(enum.Enum):
    CREATE = enum.auto()
    CLAIM = enum.auto()
    WAIT = enum.auto()
    RETURN = enum.auto()


async def obtain(request: Request) -> Run | None:
    """Returns the run once it has ended or cannot go on, or None if the request was abandoned first."""
    await request.engine.open(create=True)
    try:
        return await _Pursuit(request).pursue()
    except Blocked as damage:
        if damage.revision is not None:
            with contextlib.suppress(StoreError):
                await request.engine.commit(lambda writer: _list_as_damaged(writer, request, damage))  # noqa: F821
        raise


class _Pursuit:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._engine = request.engine
        self._history = History(request.engine, request.key)
        self._is_first_look = True

    async def pursue(self) -> Run | None:
        request = self._request
        # In a burst of calls most runs are new, and one shared commit is cheaper than a read for each.
        may_create = request.binding is not None and not request.must_exist
        is_blind = may_create and request.definition.kind == "workflow" and self._engine.is_reading
        while not request.abandoned.done:
            step = _Next.CREATE if is_blind else await self._engine.read(self._look)
            execution = None
            if step is _Next.RETURN:
                return self._history.run
            if step is _Next.WAIT:
                revision = self._history.link.revision
                await self._engine.watcher.changed(request.key, revision, _OWNER_CHECK_SECONDS, request.abandoned)
            elif execution := await self._take(step):
                if await self._execute(execution):
                    return execution.history.run
                self._history = History(self._engine, request.key)  # late results may still go through the old one
            self._is_first_look, is_blind = self._is_first_look and is_blind and not execution, False
        return None

    def _look(self, reader: Reader) -> _Next:
        self._history.refresh(reader)
        return self._decide(reader)

    def _decide(self, reader: Reader) -> _Next:
        history, request = self._history, self._request
        history.refuse_if_pruned()
        if not history.exists and request.must_exist:
            raise Blocked(
                f"its child run {request.key.name!r} is missing from the store, and starting it afresh could repeat "
                "its effects. Restore it from a backup or an export."
            )
        if not history.exists:
            return _Next.CREATE
        run = history.run
        if request.binding is not None:
            request.binding.check(run)
        status = status_of(run)
        if run.owner is not None:
            if history.owner_lost(reader):
                return _Next.CLAIM
            return _Next.WAIT if request.is_resident and status not in ENDED | STUCK else _Next.RETURN
        if self._is_fresh_try(run):
            return _Next.CLAIM
        return _Next.CLAIM if self._can_advance(run, status) else _Next.RETURN

    def _is_fresh_try(self, run: Run) -> bool:
        return self._is_first_look and self._request.has_caller and commands.is_retried_by_calling_again(run)

    def _can_advance(self, run: Run, status: Status) -> bool:
        if self._request.binding is None and not run.start.portable:
            return False
        if status is Status.UNKNOWN and not run.blocked:
            if run.unknown_calls() and not run.parked:
                return True
            return self._is_first_look and self._request.binding is not None and self._may_settle(run)
        if status is Status.WAITING:
            due = summarize(run).due
            return self._request.is_resident or (due is not None and due <= self._engine.system.now())
        return status is Status.QUEUED

    def _may_settle(self, run: Run) -> bool:
        """Whether calling again could settle a parked run: the lookup may answer this time."""
        registry = self._request.definition.registry
        effects = [registry.get(call.site.name) for call in run.unknown_calls()]
        return not effects or any(effect is None or effect.lookup for effect in effects)

    async def _take(self, step: _Next) -> Execution | None:
        request, history, engine = self._request, self._history, self._engine
        claimed_at = engine.system.monotonic()
        if step is _Next.CREATE and request.definition.kind == "effect":
            # The run is created by its intent's commit, so that a lone effect costs two like any other.
            opening = self._opening()
            history.run = fold.begin(history.ref, opening[0], engine.system.now())
            fold.apply(history.run, opening[1], engine.system.now())
            return Execution(request, history, claimed_at, opening)
        is_claimed = await engine.commit(self._create if step is _Next.CREATE else self._claim, request.key)
        history.committed()
        return Execution(request, history, claimed_at) if is_claimed else None

    def _opening(self) -> list[Event]:
        assert self._request.binding is not None
        started = self._request.binding.started(self._engine.store.id, self._request.key)
        return [started, events.Claimed(owner=self._engine.owner, fence=1)]

    def _create(self, writer: Writer) -> bool:
        if is_new := self._history.lock_if_new(writer):
            self._history.record(*self._opening())
            self._history.save(writer, self._engine.settings.lease)
        return is_new

    def _claim(self, writer: Writer) -> bool:
        history = self._history.lock(writer)
        if self._decide(writer) is not _Next.CLAIM:
            return False
        if lost := history.owner_lost(writer):
            history.record(lost)
        history.record(*commands.crash_limit(history.run))
        if self._is_fresh_try(history.run):
            history.record(events.Retried(by="a fresh call"))
        if is_claimed := self._can_advance(history.run, status_of(history.run)):
            history.record(events.Claimed(owner=self._engine.owner, fence=history.run.fence + 1))
        history.save(writer, self._engine.settings.lease)
        return is_claimed

    async def _execute(self, execution: Execution) -> bool:
        """Returns whether the run has gone as far as this request can take it."""
        request = self._request
        request.execution = execution
        launch(Conductor(execution).conduct())
        try:
            await execution.done
        except Conflict:
            if execution.journal.was_forestalled:
                return False
            raise
        finally:
            request.execution = None
        run = execution.history.run
        if execution.halted is Halt.LOST and request.has_caller and not run.start.once:
            raise Conflict(
                f"This process lost ownership of run {run.ref.id!r}: it held fence {execution.fence}, its lease lapsed "
                f"and the run is now at fence {run.fence}. It started nothing further. Call again to get the result.",
                expected=execution.fence,
                found=run.fence,
            )
        if execution.halted in (Halt.INTERRUPTED, Halt.DRAINED):
            request.abandoned.settle()
        status = status_of(run)
        is_suspended = status is Status.WAITING and not request.is_resident
        return execution.halted is not Halt.LOST and (status in ENDED or status in STUCK or is_suspended)


def _list_as_damaged(writer: Writer, request: Request, damage: Blocked) -> None:
    """Nothing can be appended to a damaged history, but its listing can say so."""
    head = writer.lock(request.key)
    if head is not None:
        writer.summarize(request.key, damaged(head.summary, str(damage)))
