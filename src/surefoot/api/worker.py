"""Takes runs that are due: started, resolved, signalled, woken by their timers, or left by an owner that is gone."""

import asyncio
import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

import msgspec

from surefoot.api import describe, undoing
from surefoot.api.alerter import Alerter
from surefoot.api.place import Place
from surefoot.api.scheduler import Scheduler
from surefoot.core.chain import Key
from surefoot.core.errors import Conflict, Error, NewerRelease, StoreError, Unreachable
from surefoot.core.events import RunRef, Use
from surefoot.core.listing import Head
from surefoot.core.status import WorkerReport
from surefoot.engine import claims
from surefoot.engine.definition import Definition
from surefoot.engine.flow import Promise, block, drive, first, launch
from surefoot.engine.request import Request, Sentinel
from surefoot.engine.slots import Slots
from surefoot.engine.system import log
from surefoot.store.contract import Reader, Writer

POLL_SECONDS = 0.1
_RESERVE_SECONDS = 1.0
_STEP_DRAIN_SECONDS = 2.0  # a step is safe to do again, so it gets less time to finish than an effect
_CLOSING_SECONDS = 5.0
_UNWIND_SECONDS = 2.0
_OUTAGE_POLL_SECONDS = 1.0
_REMINDER_SECONDS = 60.0


class Worker:
    """Works for every tenant of the store while its `with` or `async with` block lasts, then drains.

    Entering waits for as long as the store is down. Under `async with`, async workflows run on the caller's event
    loop. Under `with`, on a loop of the worker's own.
    """

    def __init__(self, place: Place, concurrency: int, drain: float) -> None:
        self._place = place._replace(labels=(), priority=None)  # each run has its own
        self._engine = place.engine
        self._concurrency = concurrency
        self._drain = drain
        self._slots = Slots(self._engine, place.app._registry, self._wake)
        self._scheduler = Scheduler(self._engine, place.app._registry)
        self._alerter = Alerter(self._engine, place.app._registry)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._newer: set[Key] = set()
        self._sentinel_task: asyncio.Task[object] | None = None
        self._sentinel: Sentinel | None = None
        self._woken: Promise[None] = Promise()
        self._has_started = False
        self._last_tenant = ""
        self._taking: Promise[None] = Promise()
        self._stopping: Promise[None] = Promise()

    def __enter__(self) -> Self:
        block(self._register())
        self._start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        block(self._stop())
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def __aenter__(self) -> Self:
        await drive(self._register())
        self._loop = asyncio.get_running_loop()
        self._sentinel_task = self._loop.create_task(asyncio.Event().wait(), name="surefoot worker")
        self._sentinel = Sentinel(self._sentinel_task)
        self._start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await drive(first(launch(self._stop())))
        if self._sentinel_task is not None:
            self._sentinel_task.cancel()

    async def _register(self) -> None:
        if self._has_started:
            raise Conflict("A worker runs once. Make another with app.worker().")
        engine, remind_at = self._engine, -math.inf
        self._id = engine.system.new_owner()
        while True:
            try:
                await engine.open(create=True)
                self._looked_at = engine.system.monotonic()
                if limits := self._limits():
                    await engine.transact(lambda transaction: transaction.limiter.declare(limits))
                return await engine.commit(self._report)
            except StoreError as error:
                if not (error.transient or isinstance(error, Unreachable)):
                    raise
                if engine.system.monotonic() >= remind_at:
                    remind_at = engine.system.monotonic() + _REMINDER_SECONDS
                    log.warning("The worker is waiting for its store. %s", error)
            await engine.pause(_OUTAGE_POLL_SECONDS)

    def _start(self) -> None:
        self._has_started = True
        self._engine.watcher.add_worker(self._wake)
        self._taking = launch(self._take_runs())
        launch(self._send_heartbeats())

    async def _stop(self) -> None:
        self._stopping.settle()
        await first(self._taking, timeout=_CLOSING_SECONDS, clock=self._engine.system)
        for_steps = min(_STEP_DRAIN_SECONDS, self._drain)
        stages: dict[Callable[[Request], None], float] = {
            Request.drain: for_steps,
            Request.interrupt: self._drain - for_steps,
            functools.partial(Request.interrupt, gives_up=True): _CLOSING_SECONDS,
        }
        evicted = []
        for act, patience in stages.items():
            evicted += self._engine.evict_all(self._slots)
            for request in list(self._slots.active.values()):
                act(request)
            await self._until_idle(patience)
        self._engine.watcher.remove_worker(self._wake)
        until = self._engine.system.monotonic() + _UNWIND_SECONDS
        for runner in evicted + self._engine.evict_all(self._slots):  # their code needs the loop to unwind
            await first(
                runner.unwound, timeout=max(until - self._engine.system.monotonic(), 0), clock=self._engine.system
            )
        unregistered = launch(self._engine.commit(lambda writer: writer.save_worker(self._id, None)))
        await first(unregistered, timeout=_CLOSING_SECONDS, clock=self._engine.system)

    async def _until_idle(self, patience: float) -> None:
        system = self._engine.system
        until = system.monotonic() + patience
        while True:
            freed = self._slots.freed
            if not self._slots.active or system.monotonic() >= until:
                return
            await first(freed, timeout=max(until - system.monotonic(), 0.001), clock=system)

    def _known(self) -> list[str]:
        return undoing.runnable_names(self._place.app)

    def _limits(self) -> list[Use]:
        definitions = list(self._place.app._registry.values())
        return [numbers for each in definitions if each.limits for numbers in each.limits.numbers]

    # Heartbeats

    async def _send_heartbeats(self) -> None:
        while True:
            await first(self._stopping, timeout=self._engine.settings.lease / 3, clock=self._engine.system)
            if self._stopping.done:
                return
            await first(launch(self._engine.commit(self._report)))  # the claim loop reports a store's faults
            await first(launch(self._engine.evict_stale()))

    def _report(self, writer: Writer) -> None:
        engine = self._engine
        if self._limits():  # a later write of this commit may want that lock, and its holder these rows
            writer.lock_limits()
        idle_for = engine.system.monotonic() - self._looked_at
        load = (self._concurrency, self._slots.busy, idle_for, engine.threads.abandoned)
        live = describe.live_workers(writer, engine)
        for row in writer.workers():
            if row.id not in live:
                writer.save_worker(row.id, None)
        if not self._stopping.done:
            report = WorkerReport(sorted(self._known()), engine.settings.lease, *load)
            writer.save_worker(self._id, msgspec.json.encode(report))
            self._alerter.register(writer)

    # Taking runs

    def _wake(self) -> None:
        """Look for work now, and not at the next poll."""
        if not self._woken.done:
            self._engine.system.later(0, self._woken.settle)

    async def _take_runs(self) -> None:
        system = self._engine.system
        while not self._stopping.done:
            self._woken = Promise()
            freed, pause, has_more = self._slots.freed, POLL_SECONDS, False
            try:
                await self._scheduler.start_due()
                await self._alerter.start_due()
                has_more = await self._take_some()
            except Exception as error:
                log.warning("The worker cannot take runs: %s", error, exc_info=not isinstance(error, StoreError))
                pause = 1.0
            await first(self._stopping, self._woken, *([freed] if has_more else []), timeout=pause, clock=system)

    async def _take_some(self) -> bool:
        """Returns whether more may be due than there was room for."""
        engine, known = self._engine, self._known()
        for key, definition in self._slots.to_serve():  # without waiting for a slot, since one may be blocking the loop
            if found := definition or engine.cached_definition(key):
                self._begin(key, found, is_woken=definition is None)
        if self._limits():
            engine.sweeper.sweep_soon()
        if engine.threads.are_exhausted:
            return False
        self._looked_at = engine.system.monotonic()
        room = self._concurrency - self._slots.busy
        if room <= 0:
            return True

        def look(reader: Reader) -> tuple[list[str], bool]:
            dead = [owner for owner in reader.owners() if engine.system.is_dead(owner)]
            return dead, bool(reader.due(known, dead, 1))

        dead, is_any_due = await engine.read(look)
        if not is_any_due or self._stopping.done:
            return False

        def reserve(writer: Writer) -> dict[Key, Head]:
            keys = writer.reserve(known, dead, room, _RESERVE_SECONDS, self._last_tenant)
            found = writer.heads(keys)
            return {key: found[key] for key in keys}

        heads = await engine.commit(reserve)
        for key, head in heads.items():
            self._last_tenant = key.tenant
            name = head.summary.workflow if head.summary else ""
            definition = undoing.definition_for(self._place.app, RunRef(key.tenant, key.name), name)
            if definition is not None and key in self._slots.active:
                self._slots.serve_again(key, definition)
            elif definition is not None and not self._stopping.done:
                self._begin(key, definition)
        return len(heads) == room

    def _begin(self, key: Key, definition: Definition, *, is_woken: bool = False) -> None:
        context = contextvars.Context()
        context.run(self._place.app._using.set, self._place._replace(tenant=key.tenant))
        if definition.is_async and self._loop is None:
            self._loop = self._start_loop()
        request = Request(
            key,
            definition,
            None,
            context,
            self._loop,
            is_resident=False,
            is_woken=is_woken,
            sentinel=self._sentinel,
            pool=self._slots,
        )
        self._slots.take(request)
        launch(self._serve(request))

    def _start_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()

        def serve() -> None:
            with contextlib.closing(loop):
                while True:
                    # asyncio lets a task's sys.exit() through. Its run gets it too, and only that run need end.
                    with contextlib.suppress(SystemExit, KeyboardInterrupt):
                        return loop.run_forever()

        threading.Thread(target=serve, name="surefoot worker", daemon=True).start()
        return loop

    async def _serve(self, request: Request) -> None:
        key = request.key
        try:
            await claims.advance(self._engine, request)
        except GeneratorExit:
            raise
        except BaseException as error:
            if key not in self._newer:
                log.warning("Run %r was left: %s", key.name, error, exc_info=not isinstance(error, Error))
            if isinstance(error, NewerRelease):
                self._newer.add(key)
        finally:
            self._slots.leave(key)
