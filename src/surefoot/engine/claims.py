"""Takes a run as far as a request can: creates it, claims it, waits for its owner, or finds that it has ended."""

import contextlib

from surefoot.core import alerts, commands, events, permits, run_timeout, scheduling
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Conflict, StoreError
from surefoot.core.events import Event, RunRef, Use
from surefoot.core.limits import storable_text
from surefoot.core.phases import Stop
from surefoot.core.run import Run
from surefoot.core.scheduling import Claimant, Next
from surefoot.core.status import ENDED, STUCK, Status, damaged, status_of
from surefoot.engine.engine import Engine, evict
from surefoot.engine.history import History
from surefoot.engine.request import Binding, Request
from surefoot.engine.runner import Claim, Runner
from surefoot.engine.transaction import Draft, Transaction
from surefoot.engine.writer import Forestalled
from surefoot.store.contract import Reader, Writer

_OWNER_CHECK_SECONDS = 0.25


def create(transaction: Transaction, key: Key, binding: Binding, store_id: str, parent: RunRef | None = None) -> Draft:
    """Queue a run under this id, unless the same call already has."""
    draft = transaction.lock(key)
    draft.history.refuse_if_pruned()
    if draft.history.exists:
        binding.check(draft.run)
        commands.refuse_if_undone(draft.run)
    else:
        draft.record(binding.started(store_id, key, parent))
        transaction.refuse_if_caller_was_undone(draft)
        if binding.uses:
            transaction.limiter.declare(binding.uses)
            transaction.limiter.admit_run(draft, binding.uses, may_start=False)
    return draft


def missing_child(key: Key) -> Blocked:
    return Blocked(
        f"its child run {key.name!r} is missing from the store, and starting it afresh could repeat its effects. "
        "Restore it from a backup or an export."
    )


async def advance(engine: Engine, request: Request) -> History | None:
    """Returns the run once it has ended or cannot go on, or None if the request was abandoned first."""
    await engine.open(create=True)
    claims = _Claims(engine, request)
    try:
        return await claims.advance()
    except Blocked as damage:
        if damage.revision is not None:
            with contextlib.suppress(StoreError):
                await engine.commit(lambda writer: _list_as_damaged(writer, request.key, damage))  # noqa: F821
        raise
    finally:
        claims.close()


class _Claims:
    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine = engine
        self._request = request
        self._is_first_look = True
        self._cached: Runner | None = None
        self._uses: tuple[Use, ...] | events.Blocked = request.binding.uses if request.binding else ()

    def _begin(self) -> None:
        self._cached = self._engine.take_cached(self._request)
        self._news: list[Event] = []
        if self._cached is None:
            self._history = History(self._request.key)
        else:
            self._history = self._cached.history.fork(lambda run, event, time: self._news.append(event))

    def close(self) -> None:
        if self._cached is not None:
            evict(self._cached)
        if self._request.pool is not None:
            self._request.pool.dismiss_suspect(self._request.key)

    async def advance(self) -> History | None:
        engine, request = self._engine, self._request
        self._begin()
        # In a burst of calls most runs are new, and one shared commit is cheaper than a read for each.
        may_create = request.binding is not None and not request.must_exist
        assumes_new = may_create and request.definition.kind == "workflow" and engine.db.is_reading
        while not request.abandoned.done:
            step = Next.CREATE if assumes_new else await engine.read(self._look)
            claim = None
            if step is Next.LEAVE:
                return self._history
            if step is Next.WAIT:
                if self._history.run.permits:
                    engine.sweeper.sweep_soon()
                revision = self._history.link.revision
                await engine.watcher.changed(request.key, revision, _OWNER_CHECK_SECONDS, request.abandoned)
            elif (claim := await self._take(step)) is Next.LEAVE:
                return self._history
            elif isinstance(claim, Claim):
                if history := await self._run(claim):
                    return history
                self._begin()
            if claim or not assumes_new:  # a wrong assumption is no look at the run
                self._is_first_look = False
            assumes_new = False
        return None

    def _look(self, reader: Reader) -> Next:
        key = self._request.key
        return self._decide(self._history.catch_up(reader, reader.heads([key]).get(key)), reader)

    def _decide(self, history: History, reader: Reader) -> Next:
        request = self._request
        history.refuse_if_pruned()
        if not history.exists and request.must_exist:
            raise missing_child(request.key)
        if not history.exists:
            return Next.CREATE if request.binding else Next.LEAVE
        if request.binding is not None:
            request.binding.check(history.run)
        if self._is_first_look and request.has_caller:
            commands.refuse_if_undone(history.run)
        is_owner_lost = self._engine.db.owner_lost(history, reader) is not None
        return scheduling.next_step(history.run, self._claimant(history.run), is_owner_lost, self._engine.system.now())

    def _claimant(self, run: Run) -> Claimant:
        request, has_arguments = self._request, self._request.binding is not None
        effects = [request.definition.registry.get(call.site.name) for call in run.unknown_calls()]
        may_have_lookup = not effects or any(effect is None or effect.lookup for effect in effects)
        return Claimant(
            has_arguments,
            request.is_resident,
            is_calling_again=self._is_first_look and request.has_caller and not request.is_replayed,
            # A caller that sees an undo through is resident, and has no arguments for it.
            has_lookup=self._is_first_look and (has_arguments or request.is_resident) and may_have_lookup,
            is_woken=self._is_first_look and request.is_woken,
        )

    async def _take(self, step: Next) -> Claim | Next | None:
        """None if the store has changed, and needs another look."""
        engine, request = self._engine, self._request
        if step is Next.CLAIM and (request.definition.limits or self._history.run.uses):
            await self._prepare_to_ask(self._history.run)
        at = engine.system.monotonic()
        if step is Next.CREATE and request.definition.kind == "effect":
            # The run is created by its intent's commit, so that a lone effect costs two like any other.
            opening, foreseen = self._opening(), History(request.key)
            for event in opening:
                foreseen.fold(event, engine.system.now())
            return Claim(self._history, foreseen.run, at, opening=opening)
        draft, outcome = await engine.transact(self._create if step is Next.CREATE else self._claim, request.key)
        if draft is not None:
            self._news += draft.news
            self._history = draft.history
        return Claim(self._history, self._history.run, at, self._news) if outcome is Next.CLAIM else outcome

    async def _prepare_to_ask(self, run: Run) -> None:
        engine, definition = self._engine, self._request.definition
        if (wait := permits.wait_of(run, permits.WHOLE_RUN)) and (wait.invited or 0) > engine.system.now():
            await engine.pause((wait.invited or 0) - engine.system.now())
        if definition.limits and not (run.uses or run.fence or run.start.once):  # it was queued by code without them
            try:
                self._uses = definition.limits.uses(self._request.arguments(run).named)
            except Exception as error:
                self._uses = events.Blocked(
                    reason=storable_text(f"the key of its limit cannot be found: {error}", 2000)
                )

    def _is_admitted(self, transaction: Transaction, draft: Draft) -> bool:
        """A run that began before its workflow had a limit goes on without one."""
        run, limits = draft.run, self._request.definition.limits
        uses = run.uses or (() if run.fence else self._uses)
        if isinstance(uses, events.Blocked):
            draft.record(uses)
            return False
        if not uses or run.cancelled_at is not None:
            return True
        transaction.limiter.declare(limits.numbers if limits else ())
        return transaction.limiter.admit_run(draft, uses)

    def _opening(self) -> list[Event]:
        assert self._request.binding is not None
        started = self._request.binding.started(self._engine.store.id, self._request.key)
        return [started, events.Claimed(owner=self._engine.db.owner, fence=1)]

    def _create(self, transaction: Transaction) -> tuple[Draft | None, Next | None]:
        if transaction.writer.lock(self._request.key) is not None:  # it is left unread
            return None, None
        draft = transaction.lock_own(self._history, is_new=True)
        started, claimed = self._opening()
        draft.record(started)
        transaction.refuse_if_caller_was_undone(draft)
        if not self._is_admitted(transaction, draft):
            return draft, None
        draft.record(claimed)
        draft.hold(self._engine.settings.lease)
        return draft, Next.CLAIM

    def _claim(self, transaction: Transaction) -> tuple[Draft | None, Next | None]:
        engine, request = self._engine, self._request
        draft = transaction.lock_own(self._history)
        if self._decide(draft.history, transaction.writer) is not Next.CLAIM:
            return None, None
        if lost := engine.db.owner_lost(draft.history, transaction.writer):
            draft.record(lost)
        if run_timeout.is_over(draft.run, engine.system.now()):
            transaction.cancel(draft, run_timeout.canceller(draft.run))
        claimant = self._claimant(draft.run)
        draft.record(*scheduling.before_claim(draft.run, claimant))
        if draft.run.owner is not None or not scheduling.can_advance(draft.run, claimant, engine.system.now()):
            return draft, Next.LEAVE
        pool = None if request.is_resident else request.pool
        if pool is not None and scheduling.is_suspect(draft.run) and not pool.admit_suspect(request.key):
            return draft, Next.LEAVE
        if not self._is_admitted(transaction, draft):
            return draft, None
        draft.record(scheduling.claim(draft.run, engine.db.owner, claimant.has_lookup))
        draft.hold(engine.settings.lease)
        return draft, Next.CLAIM

    async def _run(self, claim: Claim) -> History | None:
        """Returns the run if it has gone as far as this request can take it."""
        engine, request = self._engine, self._request
        runner, self._cached = self._cached, None
        # A retry, or a person's word, changes what the history means to a workflow that is in the middle of it.
        fits = runner is not None and _epoch(runner.history.run) == _epoch(claim.run)
        if runner is not None and fits and await runner.resume(request, claim):
            engine.add(runner)
        else:
            if runner is not None:
                evict(runner)
            runner = Runner(engine.db, engine.threads, request, claim)
            runner.start()
            engine.add(runner)
        try:
            await runner.answered
        except Forestalled:
            return None
        return self._verdict(runner, claim.run.fence)

    def _verdict(self, runner: Runner, fence: int) -> History | None:
        request, reason, run = self._request, runner.machine.stop_reason, runner.machine.run
        if reason is Stop.LOST and request.has_caller and not run.start.once:
            raise Conflict(
                f"This process lost ownership of run {run.ref.id!r}: it held fence {fence}, its lease lapsed "
                f"and the run is now at fence {run.fence}. It started nothing further. Call again to get the result.",
                expected=fence,
                found=run.fence,
            )
        if reason is Stop.INTERRUPTED or reason is Stop.DRAINED:
            request.drain()
        status = status_of(run)
        is_suspended = status is Status.WAITING and not request.is_resident
        has_gone_far = reason is not Stop.LOST and (status in ENDED or status in STUCK or is_suspended)
        return runner.history if has_gone_far and runner.history.exists else None


def _epoch(run: Run) -> object:
    return run.generation, run.rewinds, run.timers_from


def _list_as_damaged(writer: Writer, key: Key, damage: Blocked) -> None:
    """Nothing can be appended to a damaged history, but its listing can say so."""
    head = writer.lock(key)
    if head is not None:
        writer.summarize(key, damaged(head.summary, str(damage)))
        writer.alerts().add(alerts.for_damage(head, str(damage), writer.now()))
