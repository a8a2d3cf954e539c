"""The app: a store, a tenant, and the functions that are registered on them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack, overload

from surefoot.api.functions import decorate, definition_of
from surefoot.api.place import Place, default_store
from surefoot.core import alerts, reloads, schedules
from surefoot.core import labels as run_labels
from surefoot.core.arguments import Kind
from surefoot.core.errors import Invalid
from surefoot.core.events import Use
from surefoot.core.limits import MAX_VALUE_BYTES, Duration, check_id, check_tenant, seconds, whole_number
from surefoot.core.schemas import Schemas
from surefoot.core.status import urgency
from surefoot.core.streams import Event
from surefoot.core.updates import Update
from surefoot.core.values import Values
from surefoot.engine import system
from surefoot.engine.definition import Definition, ExceptionOption, RetryIf, policy_from
from surefoot.engine.flow import block, drive
from surefoot.engine.limit import Limit, LimitOption, numbers_of
from surefoot.engine.settings import Settings
from surefoot.store import is_url

# Many programs use few of these, so each is imported where it is first needed.
if TYPE_CHECKING:
    from surefoot.api import typed
    from surefoot.api.handle import Handle
    from surefoot.api.streams.projection import Projection
    from surefoot.api.streams.state import State
    from surefoot.api.streams.stream import Entry, Stream
    from surefoot.api.worker import Worker
    from surefoot.engine.engine import Engine

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[[Any], Any])
Address = str | os.PathLike[str]
Statuses = str | Iterable[str] | None
Labels = Mapping[str, str] | None

_TRIAL_FOLDER = os.environ.get("SUREFOOT_TRIAL_DIR")  # set by `surefoot crashtest`
if _TRIAL_FOLDER:
    from surefoot.engine.trial import TrialSystem

    system.install(TrialSystem(_TRIAL_FOLDER))


def resolve_address(store: Address | None) -> str:
    if store is None:
        store = default_store()
    if not isinstance(store, str | os.PathLike):
        raise Invalid(f"The store must be a file path or a postgresql:// URL, but it is a {type(store).__name__}.")
    address = os.fspath(store)
    is_path = address not in ("", ":memory:") and not is_url(address)
    address = os.path.abspath(os.path.expanduser(address)) if is_path else address
    if _TRIAL_FOLDER and address not in ("", ":memory:"):
        from surefoot.engine.trial import stand_in

        return stand_in(address, _TRIAL_FOLDER)
    return address


class App:
    """`store` is a file path or a `postgresql://` URL: by default `SUREFOOT_STORE`, or else `./surefoot.db`.

    It is opened on first use. `lease` is how long a silent owner keeps its runs. `replay_timeout` is how long an
    async workflow may go without matching its history. Each observer is called with every update that this process
    commits, after the commit, and must not block.
    """

    def __init__(
        self,
        store: Address | None = None,
        *,
        tenant: str = "default",
        lease: Duration = 10,
        replay_timeout: Duration = 30,
        observers: Iterable[Callable[[Update], object]] = (),
        max_value_bytes: int = MAX_VALUE_BYTES,
    ) -> None:
        resolve_address(store)
        self._store = store
        self._tenant = check_tenant(tenant)
        self._settings = Settings(
            seconds(lease, "lease"),
            seconds(replay_timeout, "replay_timeout"),
            whole_number(max_value_bytes, "max_value_bytes", least=1),
            tuple(observers),
        )
        if not all(map(callable, self._settings.observers)):
            raise Invalid("Each observer must be callable with one update.")
        self._registry: dict[str, Definition] = {}
        self._undo_workflows: dict[str, Definition] = {}
        self._values = Values()
        self._schemas = Schemas(self._values)
        self._projections: dict[tuple[str, int], reloads.Origin] = {}
        self._limits: dict[str, Use] = {}
        self._engines: dict[str, Engine] = {}
        self._default: Place | None = None
        self._using: ContextVar[Place | None] = ContextVar("surefoot.using", default=None)

    def _place(self) -> Place:
        place = self._using.get() or self._default
        if place is None:
            place = self._default = Place(self, resolve_address(self._store), self._tenant)
        return place

    def _engine(self, address: str) -> Engine:
        engine = self._engines.get(address)
        if engine is not None and engine.db.is_inherited:
            self._engines, engine = {}, None
        if engine is None:
            from surefoot.engine.engine import Engine

            engine = self._engines.setdefault(address, Engine(address, self._settings))
        return engine

    @contextlib.contextmanager
    def using(
        self,
        *,
        tenant: str | None = None,
        store: Address | None = None,
        labels: Labels = None,
        priority: int | None = None,
    ) -> Iterator[App]:
        """Aim the calls made in this context at another tenant or store. Handles keep the scope they were made in.

        Runs that are started in it get the labels and the priority, and pass them on to their children.
        """
        outer = self._place()
        address = outer.address if store is None else resolve_address(store)
        tenant = outer.tenant if tenant is None else check_tenant(tenant)
        priority = outer.priority if priority is None else run_labels.check_priority(priority)
        token = self._using.set(Place(self, address, tenant, run_labels.check(labels, outer.labels), priority))
        try:
            yield self
        finally:
            self._using.reset(token)

    def close(self) -> None:
        """Close the app's connections. It is optional, and a later call opens them again."""
        engines, self._engines = self._engines, {}
        for engine in engines.values():
            if not engine.db.is_inherited:
                engine.close()

    # Decorators

    def _decorator(self, kind: Kind, fn: Callable[..., Any] | None, **options: Any) -> Any:
        def register(fn: Callable[..., Any]) -> Any:
            return decorate(self, Definition(self._registry, self._values, kind, fn, **options))

        return register if fn is None else register(fn)

    @overload
    def workflow(self, fn: Callable[P, T], /) -> typed.Workflow[P, T]: ...
    @overload
    def workflow(
        self,
        /,
        *,
        name: str | None = None,
        ignore: Collection[str] = (),
        raises: ExceptionOption = (),
        timeout: Duration | None = None,
        limit: LimitOption = None,
        budget: Mapping[str, float | Decimal] | None = None,
        max_repeats: int | None = None,
        undo: bool = False,
    ) -> typed.WorkflowDecorator: ...
    def workflow(
        self,
        fn: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        ignore: Collection[str] = (),
        raises: ExceptionOption = (),
        timeout: Duration | None = None,
        limit: LimitOption = None,
        budget: Mapping[str, float | Decimal] | None = None,
        max_repeats: int | None = None,
        undo: bool = False,
    ) -> Any:
        """A function that is called again after a crash, with its finished calls answered from the log."""
        options = {"run_timeout": timeout, "limit": limit, "budget": budget, "max_repeats": max_repeats}
        return self._decorator("workflow", fn, name=name, ignore=ignore, raises=raises, undo=undo, **options)

    @overload
    def step(self, fn: Callable[P, T], /) -> typed.Step[P, T]: ...
    @overload
    def step(self, /, **options: Unpack[typed.StepOptions]) -> typed.StepDecorator: ...
    def step(
        self,
        fn: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        ignore: Collection[str] = (),
        raises: ExceptionOption = (),
        retries: int = 0,
        retry_if: RetryIf | None = None,
        backoff: Duration = 0.25,
        deadline: Duration | None = 60,
        timeout: Duration | None = None,
        grace: Duration = 2,
        on_stall: str = "wait",
        isolate: bool = False,
        match: str = "arguments",
        limit: LimitOption = None,
    ) -> Any:
        """Work that is safe to do again: a model call, a search, a read."""
        policy = policy_from(retries, backoff, deadline, timeout, grace, on_stall)
        return self._decorator(
            "step",
            fn,
            isolate=isolate,
            name=name,
            ignore=ignore,
            raises=raises,
            policy=policy,
            retry_if=retry_if,
            match=match,
            limit=limit,
        )

    @overload
    def effect(self, fn: Callable[P, T], /) -> typed.Effect[P, T]: ...
    @overload
    def effect(self, /, **options: Unpack[typed.EffectOptions]) -> typed.EffectDecorator: ...
    def effect(
        self,
        fn: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        ignore: Collection[str] = (),
        raises: ExceptionOption = (),
        retries: int = 0,
        retry_if: RetryIf | None = None,
        backoff: Duration = 0.25,
        deadline: Duration | None = 60,
        timeout: Duration | None = None,
        grace: Duration = 2,
        on_stall: str = "wait",
        isolate: bool = False,
        dedupe_window: Duration | None = None,
        heal: bool = False,
        not_applied: ExceptionOption = (),
        declined: ExceptionOption = (),
        id: Callable[..., str] | None = None,
        limit: LimitOption = None,
    ) -> Any:
        """Work that changes the world. It is never sent again unless the provider or a person allows it."""
        policy = policy_from(retries, backoff, deadline, timeout, grace, on_stall, dedupe_window, heal)
        options = {
            "policy": policy,
            "isolate": isolate,
            "retry_if": retry_if,
            "not_applied": not_applied,
            "declined": declined,
            "make_id": id,
            "limit": limit,
        }
        return self._decorator("effect", fn, name=name, ignore=ignore, raises=raises, **options)

    def limit(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: int | None = None,
        per: Duration = 1,
        max_unknown: int | None = None,
    ) -> Limit:
        """A bound that holds across every process on the store. Pass it as `limit=` to workflows, steps or effects.

        At most `concurrency` go on at once, and at most `rate` start in any `per` seconds. While `max_unknown` of its
        effects are unknown, no new one is sent.
        """
        numbers = numbers_of(name, concurrency, rate, per, max_unknown)
        if self._limits.setdefault(numbers.name, numbers) != numbers:
            raise Invalid(f"This app already has a limit named {name!r}, with other numbers. Give one another name.")
        return Limit(numbers)

    def schedule(
        self, cron: str, *, zone: str = "UTC", overlap: str = "skip", catch_up: Duration = 3600
    ) -> Callable[[F], F]:
        """Have workers start a workflow at each tick of a cron line, with the tick's time.

        `overlap` says what a tick does while the last run is unfinished: "skip", "queue" or "allow". A tick that no
        worker saw within `catch_up` seconds is missed.
        """
        schedule, place = schedules.checked(cron, zone, overlap, catch_up), self._using.get()

        def register(workflow: F) -> F:
            self._own_workflow(workflow, "schedule").add_schedule(schedule, place.tenant if place else self._tenant)
            return workflow

        return register

    def on(self, *kinds: str) -> Callable[[F], F]:
        """Have workers start a workflow with an `Update` whenever a run of any tenant meets one of these troubles.

        The kinds are "unknown", "stalled", "blocked", "failed", and "waiting" for a signal or an approval.
        """
        checked = alerts.checked(kinds)

        def register(workflow: F) -> F:
            self._own_workflow(workflow, "on").add_alerts(checked)
            return workflow

        return register

    def _own_workflow(self, function: object, decorator: str) -> Definition:
        definition = definition_of(function)
        if definition is None or definition.kind != "workflow" or definition.registry is not self._registry:
            raise Invalid(f"@app.{decorator} goes directly above @app.workflow of the same app, not on {function!r}.")
        return definition

    def codec(self, type: type[T], *, encode: Callable[[T], object], decode: Callable[[Any], T]) -> None:
        """Teach the app to store a class and its subclasses, wherever they are nested.

        `encode` turns an instance into data, and `decode` turns that data into an equal instance.
        """
        self._values.add_codec(type, encode, decode)

    # Runs

    def get(self, id: str, /) -> Handle[Any]:
        """The run with this id. Raises `NotFound` if the tenant has none."""
        from surefoot.api import handle

        return block(handle.get(self._place(), id))

    def runs(
        self, *, status: Statuses = None, prefix: str | None = None, labels: Labels = None, workflow: str | None = None
    ) -> list[Handle[Any]]:
        """The tenant's runs: first those that need a person, then the newest."""
        return block(_runs(self._place(), status, prefix, labels, workflow))

    def worker(self, *, concurrency: int = 16, drain: Duration = 30) -> Worker:
        """A worker to use in `with` or `async with`. On leaving, effects in flight get `drain` seconds to finish."""
        from surefoot.api.worker import Worker

        return Worker(
            self._place(), whole_number(concurrency, "concurrency", least=1), seconds(drain, "drain", zero=True)
        )

    # States and streams

    def state(self, name: str, *, checkpoint_every: int = 100) -> State:
        """The shared state of this name. Nothing is stored until it is written."""
        from surefoot.api.streams import named
        from surefoot.api.streams.state import State

        return State(named.Target(self, "state", name), whole_number(checkpoint_every, "checkpoint_every", least=1))

    def stream(self, name: str) -> Stream:
        """The stream of this name. Nothing is stored until it is appended to."""
        from surefoot.api.streams import named
        from surefoot.api.streams.stream import Stream

        return Stream(named.Target(self, "stream", name))

    def streams(self, *, prefix: str | None = None) -> list[str]:
        """The names of the tenant's streams and states, sorted."""
        from surefoot.api.streams import named

        return block(named.names(self._place(), prefix))

    def append(self, *entries: Entry) -> list[int]:
        """Store entries made by `stream.entry`, of one stream or several: all or none. Returns their revisions."""
        from surefoot.api.streams.stream import append_all

        return block(append_all(entries))

    def projection(
        self, *, initial: Any, version: int = 1, name: str | None = None, checkpoint_every: int = 100
    ) -> Callable[[Callable[[T, Event], T]], Projection[T]]:
        """A fold for `stream.project`. Raise `version` whenever it would give another answer."""
        from surefoot.api.streams.projection import Projection

        def register(fn: Callable[[T, Event], T]) -> Projection[T]:
            made = Projection(fn, initial, version, name, checkpoint_every, self._values)
            origin, earlier = reloads.origin(fn), self._projections.get((made.name, made.version))
            if earlier and not origin.replaces(earlier):
                raise Invalid(f"Two projections named {made.name} would share checkpoints. Give one another name=.")
            self._projections[made.name, made.version] = origin
            return made

        return register

    def event(self, type: str, *, version: int = 1) -> Callable[[type[T]], type[T]]:
        """Declare a class as the data of events of this type. The class's own name is never stored."""
        check_id(type, "type of the event")
        whole_number(version, "version", least=1)

        def register(kind: Any) -> Any:
            self._schemas.declare(type, version, kind)
            return kind

        return register

    def upcast(self, type: str, *, version: int) -> Callable[[F], F]:
        """Declare a function that turns this version's plain data into the next version's, as events are read."""
        check_id(type, "type of the event")
        whole_number(version, "version", least=1)

        def register(fn: F) -> F:
            self._schemas.add_upcaster(type, version, fn)
            return fn

        return register

    @property
    def aio(self) -> AsyncApp:
        return AsyncApp(self)


class AsyncApp:
    """The app's blocking methods in awaitable form."""

    def __init__(self, app: App) -> None:
        self._app = app

    async def get(self, id: str, /) -> Handle[Any]:
        from surefoot.api import handle

        return await drive(handle.get(self._app._place(), id))

    async def runs(
        self, *, status: Statuses = None, prefix: str | None = None, labels: Labels = None, workflow: str | None = None
    ) -> list[Handle[Any]]:
        return await drive(_runs(self._app._place(), status, prefix, labels, workflow))

    async def streams(self, *, prefix: str | None = None) -> list[str]:
        from surefoot.api.streams import named

        return await drive(named.names(self._app._place(), prefix))

    async def append(self, *entries: Entry) -> list[int]:
        from surefoot.api.streams.stream import append_all

        return await drive(append_all(entries))


async def _runs(
    place: Place, status: Statuses, prefix: str | None, labels: Labels, workflow: str | None
) -> list[Handle[Any]]:
    from surefoot.api import describe
    from surefoot.api.handle import Handle
    from surefoot.store.contract import Query

    query = Query(
        place.tenant,
        statuses=describe.parse_statuses(status),
        prefix=prefix and check_id(prefix, "prefix"),
        labels=run_labels.check(labels),
        workflow=None if workflow is None else check_id(workflow, "name of the workflow"),
    )
    found = await describe.every_run(place.engine, query) if await place.engine.has_store() else []
    found.sort(key=lambda each: urgency(each.summary))
    return [Handle(place, each.head.key.name, each.summary.workflow) for each in found]
