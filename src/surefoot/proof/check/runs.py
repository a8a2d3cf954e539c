"""Replays stored runs against today's code, and says which of them a deploy would block.

Each history is given to the production machine, whose commands to write or to start anything are not carried out.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn

from surefoot.api import undoing
from surefoot.api.app import App
from surefoot.api.place import Place
from surefoot.core import chain, events, scheduling
from surefoot.core import messages as m
from surefoot.core.errors import Blocked, NewerRelease, NotFound
from surefoot.core.listing import Head
from surefoot.core.machine import RunMachine
from surefoot.core.ownership import Options, failing
from surefoot.core.phases import Stop
from surefoot.core.run import Run
from surefoot.core.status import ENDED, Status
from surefoot.engine import system
from surefoot.engine.context import RunContext
from surefoot.engine.executors import Threads
from surefoot.engine.flow import Promise, drive, first
from surefoot.engine.history import History
from surefoot.engine.mailbox import Mailbox, next_on_this_thread
from surefoot.engine.request import Request
from surefoot.engine.workflow import Unwind, Workflow
from surefoot.store import open_store, paging
from surefoot.store.contract import Query, Reader, Store

Verdict = Literal["fits", "blocked", "not checked"]

_AT_ONCE = 64  # a mismatch in an async workflow shows only as silence, so those waits are made to overlap
_LOOK_SECONDS = 0.02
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
            options = Options(math.inf, timeout or app._settings.replay_timeout, True, False, False)
            return asyncio.run(_Rehearsal(app, source, scratch, options).replay_all(heads))


class _Rehearsal:
    def __init__(self, app: App, source: Store, scratch: str, options: Options) -> None:
        self._app = app
        self._source = source
        self._scratch = scratch
        self._options = options

    async def replay_all(self, heads: list[Head]) -> list[Replayed]:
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
        try:
            run = self._source.read(lambda reader: _before_its_end(reader, head))
        except Blocked as damage:
            return "blocked", str(damage)
        except NewerRelease as newer:
            return "not checked", str(newer)
        start = run.start
        definition = undoing.definition_for(self._app, run.ref, start.workflow)
        kind = "effect" if start.once else "workflow"
        if definition is None and _may_be_an_integrations(start):
            return "not checked", f"the app has no {kind} named {start.workflow!r}, as for a framework's tool or agent"
        if definition is None or definition.kind != kind:
            return "blocked", f"the app has no {kind} named {start.workflow!r}. After a rename, keep the old name="
        if not start.portable:
            return "not checked", "it takes an argument, such as self, that only its caller can supply"
        context, refused = contextvars.Context(), list[str]()
        context.run(self._app._using.set, Place(self._app, self._scratch, head.key.tenant))
        context.run(_refused.set, refused)
        request = Request(head.key, definition, None, context, asyncio.get_running_loop())
        options = self._options._replace(is_async=definition.is_async)
        verdict = await _DryRunner(request, run, options, self._app._settings.max_value_bytes).play()
        if refused:
            return "not checked", f"it calls {refused[0]} from a thread of its own, where no history answers"
        return verdict


def _may_be_an_integrations(start: events.Started) -> bool:
    """Integrations declare a function only as they call it: a tool call, a `durable_run`, or a read through MCP."""
    is_agent = ".run" in start.workflow and bytes(start.arguments).startswith(b'{"prompt":')
    return not start.portable and (start.once or is_agent or start.workflow.endswith(" (repeatable)"))


def _before_its_end(reader: Reader, head: Head) -> Run:
    """The verified run, less the events from the one that ended it, as a new owner would have it."""
    history, now = History(head.key).load(reader), system.current.now()
    if history.run.end is not None:
        envelopes = [chain.decode_envelope(body) for _, body, _ in paging.records(reader, head.key, history.run.base)]
        ending = events.TYPE_NAMES[events.Claimed if history.run.start.once else events.Finished]
        history = History(head.key)
        for envelope in envelopes[: max(at for at, each in enumerate(envelopes) if each.type == ending)]:
            history.fold(events.unwrap(envelope), envelope.time)
    if history.run.owner is not None:
        history.fold(events.OwnerLost(since=now), now)
    history.fold(scheduling.claim(history.run, "a check"), now)
    return history.run


class _DryRunner:
    """Carries out only the commands that are addressed to the workflow."""

    def __init__(self, request: Request, run: Run, options: Options, max_value_bytes: int) -> None:
        self._system = system.current
        self._longest = 3 * options.replay_timeout + _SPARE_SECONDS
        self._machine = RunMachine(run, options, self._system.monotonic())
        self._mailbox = Mailbox(self._handle, lambda _: None, lambda error: self._mailbox.post(failing(error)))
        self._context = RunContext(request, self._machine, self._mailbox.post, lambda *_: None, "", max_value_bytes)
        self._workflow = Workflow(self._context, Threads(self._system))
        self._verdict: Promise[m.StopRun | None] = Promise()
        self._unwound: Promise[None] = Promise()

    async def play(self) -> tuple[Verdict, str]:
        clock, until = self._system, self._system.monotonic() + self._longest
        self._mailbox.post(m.Begin())
        self._workflow.start()
        while not self._verdict.done and clock.monotonic() < until:
            await drive(first(self._verdict, timeout=_LOOK_SECONDS, clock=clock))
            self._mailbox.post(m.Tick())
        is_judged = self._verdict.done
        self._mailbox.post(m.Abort(m.StopRun(Stop.DRAINED)))
        await drive(first(self._unwound, timeout=_SPARE_SECONDS, clock=clock))
        if not is_judged:
            return "not checked", f"its replay was still going after {self._longest:g} s. Raise --timeout"
        stop = self._verdict.result()
        if stop and stop.blocked:
            return "blocked", stop.blocked.reason
        if stop and stop.error is not None and not isinstance(stop.error, Unwind):
            return "blocked", f"its replay ended with {type(stop.error).__name__}: {stop.error}"
        return "fits", ""

    def _handle(self, input: object) -> None:
        machine, workflow = self._machine, self._workflow
        was_replayed = type(input) is m.Idle and not machine.is_replaying
        commands = machine.handle(input, self._system.now(), self._system.monotonic())
        # The last result counts as played only once the code has read it: it is idle, blocked in a new call, or done.
        is_blocked = type(input) is m.Ticket and input.caller is m.Caller.OWN_THREAD and not machine.is_replaying
        is_answered = any(type(command) is m.Deliver for command in commands)
        if machine.stop or was_replayed or (is_blocked and not is_answered) or type(input) is m.WorkflowEnded:
            self._verdict.settle(machine.stop)
        if type(input) is m.WorkflowEnded:
            self._unwound.settle()
        for command in commands:
            if type(command) is m.Append and command.reply is not None:  # a thread of the workflow's waits for it
                next_on_this_thread(functools.partial(command.reply.settle, False))
            workflow.carry_out(command)
        if type(input) is m.Tick and workflow.host is not None:
            workflow.host.idle_soon()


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
