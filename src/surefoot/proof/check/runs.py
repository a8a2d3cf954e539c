"""Replays stored runs against today's code, and says which of them a deploy would block.

Each history is copied to a scratch store and given to the production replay, under an owner that starts nothing.
"""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn

from surefoot.api.app import App
from surefoot.api.place import Place
from surefoot.core import chain, events
from surefoot.core.chain import Record
from surefoot.core.errors import Blocked, NotFound
from surefoot.core.listing import Head
from surefoot.core.moves import Move
from surefoot.core.replay import Ticket
from surefoot.core.status import ENDED, Status
from surefoot.engine import system
from surefoot.engine.courier import courier_for
from surefoot.engine.engine import Engine
from surefoot.engine.flow import Promise, drive, first, launch
from surefoot.engine.history import History
from surefoot.engine.owner.conductor import Conductor
from surefoot.engine.owner.execution import Execution
from surefoot.engine.owner.halts import Halt, Unwind
from surefoot.engine.owner.request import Request
from surefoot.store import open_store, paging
from surefoot.store.contract import Append, Query, Reader, Store, Writer

Verdict = Literal["fits", "blocked", "not checked"]

_AT_ONCE = 64  # a mismatch in an async workflow shows only as silence, so those waits are made to overlap
_LOOK_SECONDS = 0.01
_SPARE_SECONDS = 5.0
_refused: contextvars.ContextVar[list[str]] = contextvars.ContextVar("surefoot.refused")


class Replayed(NamedTuple):
    tenant: str
    id: str
    workflow: str
    status: str
    verdict: Verdict
    reason: str


def check_runs(
    app: App, address: str, *, tenant: str | None = None, finished: bool = False, timeout: float | None = None
) -> list[Replayed]:
    """Oldest first. With `finished`, runs that succeeded or failed are replayed too, as samples of real histories.

    Afterwards the app is good only for further checks.
    """
    wanted = set(Status) - (ENDED if not finished else {Status.CANCELLED})
    with contextlib.closing(open_store(address, create=False)) as source:
        query = Query(tenant, "run", statuses=[status.value for status in wanted])
        heads = source.read(lambda reader: list(paging.all_heads(reader.search, query)))[::-1]
        with tempfile.TemporaryDirectory(prefix="surefoot-") as folder, _disarmed(app, folder) as scratch:
            patience = timeout or app._settings.replay_timeout
            settings = dataclasses.replace(app._settings, observers=(), replay_timeout=patience)
            with contextlib.closing(Engine(scratch, settings)) as engine:
                return asyncio.run(_Rehearsal(app, source, engine).replay_all(heads))


class _Rehearsal:
    def __init__(self, app: App, source: Store, engine: Engine) -> None:
        self._app = app
        self._source = source
        self._engine = engine

    async def replay_all(self, heads: list[Head]) -> list[Replayed]:
        await drive(self._engine.open(create=True))
        found: dict[int, Replayed] = {}
        waiting = enumerate(heads)

        async def serve() -> None:
            for index, head in waiting:
                assert head.summary is not None
                with contextlib.suppress(NotFound):  # pruned since it was listed
                    names = (head.key.tenant, head.key.name, head.summary.workflow, head.summary.status)
                    found[index] = Replayed(*names, *await self._replay(head))

        await asyncio.gather(*(serve() for _ in range(_AT_ONCE)))
        return [found[index] for index in sorted(found)]

    async def _replay(self, head: Head) -> tuple[Verdict, str]:
        engine, history = self._engine, History(self._engine, head.key)
        try:
            records = self._source.read(lambda reader: _until_its_end(reader, History(engine, head.key)))
        except Blocked as damage:
            return "blocked", str(damage)
        await drive(engine.commit(lambda writer: _copy_and_claim(writer, history, records)))
        history.committed()
        start = history.run.start
        definition, kind = self._app._registry.get(start.workflow), "effect" if start.once else "workflow"
        if definition is None or definition.kind != kind:
            return "blocked", f"the app has no {kind} named {start.workflow!r}. After a rename, keep the old name="
        if not start.portable:
            return "not checked", "it takes an argument, such as self, that only its caller can supply"
        context, refused = contextvars.Context(), list[str]()
        context.run(self._app._using.set, Place(self._app, engine.address, head.key.tenant))
        context.run(_refused.set, refused)
        request = Request(engine, head.key, definition, None, context)
        request.loop = asyncio.get_running_loop() if definition.is_async else None
        verdict = await _play(_DryExecution(request, history, engine.system.monotonic()))
        if refused:
            return "not checked", f"it calls {refused[0]} from a thread of its own, where no history answers"
        return verdict


def _until_its_end(reader: Reader, history: History) -> list[Record]:
    """The verified history, less the events from the one that ended the run."""
    run = history.load(reader).run
    records = list(paging.records(reader, history.key, 0, history.link.revision))
    if run.end is None:
        return records
    ending = events.TYPE_NAMES[events.Claimed if run.start.once else events.Finished]
    return records[: max(at for at, body, _ in records if chain.decode_envelope(body).type == ending) - 1]


def _copy_and_claim(writer: Writer, history: History, records: list[Record]) -> None:
    engine = history.engine
    writer.append([Append(history.key, "run", chain.origin(history.key), records)])
    if history.lock(writer).run.owner is not None:
        history.record(events.OwnerLost(since=engine.system.now()))
    history.record(events.Claimed(owner=engine.owner, fence=history.run.fence + 1))
    history.save(writer, engine.settings.lease)


class _DryExecution(Execution):
    """Hands over recorded results, and wants no call that has none."""

    def wants(self, ticket: Ticket, move: Move | float = Move.START) -> bool:
        if ticket.waiter is None:  # a blocking call, which is where this history ends
            self.halt(Halt.DRAINED)
        return False

    def is_played(self) -> bool:
        """Whether every recorded call is matched, and every recorded result has been handed to an await."""
        calls = self.calls
        if calls is None or (calls.handover.courier or self.request.loop) is None:
            return False  # a plain `def` shows it by returning, or by making a call that has no result
        with self.mutex:
            turn = calls.replay.next_turn(self.history.run, calls.handover.timer.recorded_turns)
            return not (calls.replay.unmatched or turn)

    def turn_taken(self) -> Promise[None]:
        """Settled once the workflow's loop has run the await that got the last result, which reads it."""
        assert self.calls is not None
        taken: Promise[None] = Promise()
        courier = self.calls.handover.courier or courier_for(asyncio.get_running_loop())
        courier.post(lambda: courier.post(taken.settle))
        return taken


async def _play(execution: _DryExecution) -> tuple[Verdict, str]:
    clock, longest = execution.engine.system, 2 * execution.engine.settings.replay_timeout + _SPARE_SECONDS
    until, was_played = clock.monotonic() + longest, False
    launch(Conductor(execution).conduct())
    while not execution.stopping.done and clock.monotonic() < until:
        await drive(first(execution.stopping, timeout=_LOOK_SECONDS, clock=clock))
        if was_played := execution.is_played():
            await drive(first(execution.stopping, execution.turn_taken(), timeout=_SPARE_SECONDS, clock=clock))
            break
    has_stopped, error = execution.stopping.done, execution.error
    execution.halt(Halt.DRAINED)
    await drive(first(execution.done, timeout=_SPARE_SECONDS, clock=clock))
    if execution.blocked is not None:
        return "blocked", execution.blocked.reason
    if error is not None and not isinstance(error, Unwind):
        return "blocked", f"its replay ended with {type(error).__name__}: {error}"
    if not (has_stopped or was_played):
        return "not checked", f"its replay was still going after {longest:g} s. Raise --timeout"
    return "fits", ""


# Workflow code can also reach a body from a thread, where no replay stands in the way.


def _refuse(name: str) -> NoReturn:
    _refused.get([]).append(name)
    raise RuntimeError(f"{name} was not run, because this is a check.")


class _ScratchSystem(system.System):
    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address

    def open_store(self, address: str, *, create: bool) -> Store:
        return open_store(self._address)

    def point(self, name: str) -> None:
        if name.startswith("before effect "):
            _refuse(name.removeprefix("before effect "))


def _refusing(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(fn)(lambda *args, **kwargs: _refuse(name))


@contextlib.contextmanager
def _disarmed(app: App, folder: str) -> Iterator[str]:
    """Gives the scratch store's address, where every address leads meanwhile.

    The app is never armed again, because a thread that a workflow started may outlive the check.
    """
    scratch = os.path.join(folder, "scratch.db")
    app.close()
    app._store, app._default = scratch, None
    for each in app._registry.values():
        if each.kind != "workflow":
            each.fn, each.lookup = _refusing(each.name, each.fn), each.lookup and _refusing(each.name, each.lookup)
    with system.installed(_ScratchSystem(scratch)), contextlib.closing(app):
        yield scratch
