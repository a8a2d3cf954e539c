"""The approvals that Surefoot itself asks for, `budget`, `repeats` and `rewound`, and the runs that they hold.

They are no calls of the workflow's, and another run's owner may be the one who asks. So they take no call number, and
a replay never sees them. To a person they look like any other approval.
"""

from msgspec import structs

from surefoot.core import budgets, events, repeats, rewind
from surefoot.core.events import OpenRequest, Site
from surefoot.core.run import Call, Run


def requests(run: Run) -> tuple[Call, ...]:
    """Those that await an answer. A run that has ended still answers for the children that it holds."""
    usage = run.usage
    if not usage.requests or run.cancelled_at is not None:
        return ()
    return tuple(_as_call(each) for each in usage.requests if not run.end or (usage.holding and _is_shared(each)))


def _as_call(request: OpenRequest) -> Call:
    waiting = events.Waiting(0, details=request.event.details, expects=["boolean"], approval=True)
    return Call(0, Site("wait", request.event.name, "", 0), request.revision, request.time, waiting=waiting)


def _is_shared(request: OpenRequest) -> bool:
    return request.event.name != repeats.APPROVAL


def request_for(run: Run, name: str) -> events.Held | None:
    return next((each.event for each in run.usage.requests if each.event.name == name), None)


def names(run: Run) -> set[str]:
    """Those that it may be asked for."""
    causes = {budgets.APPROVAL: run.start.budget, repeats.APPROVAL: run.start.max_repeats, rewind.APPROVAL: run.rewinds}
    return {name for name, cause in causes.items() if cause}


def is_held(run: Run) -> bool:
    return bool(run.usage.requests) or run.usage.held_by is not None


def needs_admission(run: Run) -> bool:
    """Whether the next call must be admitted in a transaction before it starts."""
    start = run.start
    if start.budget or start.budgets or start.rewound or run.unclaimed:
        return True
    return bool(start.max_repeats and (run.usage.requests or repeats.cycle(run)))


def reason(run: Run) -> str:
    """Completes "waiting"."""
    if asked := requests(run):
        return "for " + ", ".join(repr(each.site.name) for each in asked)
    what = "an approval in" if run.usage.held_by in run.start.rewound else "the budget of"
    return f"for {what} run {run.usage.held_by.id!r}" if run.usage.held_by and not run.end else ""


def explanation(run: Run, request: Call) -> str:
    if request.site.name == budgets.APPROVAL:
        more = budgets.in_words(run.start.budget or {})
        return f"Its budget is used up. Yes grants another {more}; no cancels the run and its children."
    if request.site.name == rewind.APPROVAL:
        return (
            "An effect of this name was applied before the run was rewound, and that stands. "
            "Yes sends this one as well; no makes the call raise NotApplied."
        )
    return f"It has done the same {run.start.max_repeats} times in a row. Yes lets it go on; no cancels it."


# The fold


def on_held(run: Run, event: events.Held, time: float) -> None:
    request = OpenRequest(run.revision, time, event)
    run.usage = structs.replace(run.usage, requests=(*run.usage.requests, request))


def on_holding(run: Run, event: events.Holding, time: float) -> None:
    run.usage = structs.replace(run.usage, holding=(*run.usage.holding, event.run))


def on_held_by(run: Run, event: events.HeldBy, time: float) -> None:
    run.usage = structs.replace(run.usage, held_by=event.run)
    run.woken |= event.run is None


def on_answered(run: Run, event: events.Answered, time: float) -> None:
    usage = run.usage
    still_open = tuple(each for each in usage.requests if each.event.name != event.name)
    run.usage, run.woken = structs.replace(usage, requests=still_open, answers=usage.answers + 1), True
    if event.name == repeats.APPROVAL:
        repeats.reset(run)
    else:
        is_granted = event.name == budgets.APPROVAL and event.is_yes
        run.usage = structs.replace(run.usage, holding=(), grants=usage.grants + is_granted)
    if event.id is not None:
        run.signal_ids.add(event.id)
