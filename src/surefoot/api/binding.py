"""What a new run starts with: its arguments, and all that it inherits from where it is called."""

from typing import Any

from surefoot.api.place import Place
from surefoot.core import labels, permits, rewind
from surefoot.core.errors import Invalid
from surefoot.engine import isolation
from surefoot.engine.context import LONE_HOLDERS, SCOPE, RunContext, Scope, workflow_calls
from surefoot.engine.definition import Definition
from surefoot.engine.request import Above, Binding

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def bind(place: Place, definition: Definition, id: str, args: Args, kwargs: Kwargs, is_awaited: bool = True) -> Binding:
    """A run that is started inside another inherits its labels and priority, and `using` adds to those."""
    settings, scope = place.engine.settings, SCOPE.get()
    if scope is not None and scope.run is not None and scope.run.is_remote:
        raise Invalid(f"{definition.name} cannot be started in an isolated body. Call it from the workflow.")
    arguments = definition.arguments(args, kwargs, settings.max_value_bytes)
    if definition.is_isolated:
        isolation.check_arguments(definition, arguments)
    # Observers are called outside the caller's context, so one that traces runs is asked for that here.
    tracers = (each._trace_for for each in settings.observers if hasattr(type(each), "_trace_for"))  # type: ignore[attr-defined]
    trace = next((tracer(definition.name, id) for tracer in tracers), None) or None
    uses = definition.limits.uses(arguments.named) if definition.limits and definition.kind == "workflow" else ()
    holders = lenders(scope, is_awaited)
    if scope is None or scope.run is None:
        return Binding(definition, arguments, trace, place.labels, place.priority or 0, holders, uses)
    outer = scope.run.run.start
    inherited = labels.check(dict(place.labels), outer.labels) if outer.labels else place.labels
    priority = outer.priority if place.priority is None else place.priority
    return Binding(definition, arguments, trace, inherited, priority, holders, uses, _above(scope, scope.run))


def _above(scope: Scope, context: RunContext) -> Above:
    """What a run that is started here inherits: the budgets that cover it, and the rewinds that left receipts."""
    run = context.run
    budgets = (*run.start.budgets, run.ref) if run.start.budget else run.start.budgets
    rewound = (*run.start.rewound, run.ref) if rewind.has_unclaimed_effects(run) else run.start.rewound
    is_nested = workflow_calls() is None and not (context.is_over or scope.is_over)
    return Above(context.store_id, budgets, rewound, run.ref if is_nested else None)


def lenders(scope: Scope | None, is_awaited: bool = True) -> list[str]:
    """Who may lend a seat to what is started here."""
    holders = []
    if scope is not None and scope.run is not None and not scope.run.is_remote:
        holders = permits.lineage(scope.run.run, scope.attempt.call if scope.attempt else None, is_awaited)
    return holders + [each for each in LONE_HOLDERS.get() if is_awaited and each not in holders]
