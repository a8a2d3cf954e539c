"""Short ways to write a run's events, for tests of the rules."""

from msgspec import Raw

from surefoot.core import events, fold
from surefoot.core.events import RunRef, Site
from surefoot.core.failures import Failure

ME, CHILD = RunRef("default", "id"), RunRef("default", "child")
FAILURE = Failure(["builtins.ValueError"], "bad")
CLAIM, RECLAIM = events.Claimed(owner="a", fence=1), events.Claimed(owner="b", fence=2)
CANCEL, RETRY = events.CancelRequested(by="ann"), events.Retried(by="ann")
LOST, DIED = events.OwnerLost(since=0), events.OwnerLost(since=0, is_dead=True)
SUSPEND = events.Released(why="waiting")


def history(*story, **start):
    """Fold events into a run. A number among them is the time of those that follow."""
    started = events.Started(workflow="flow", fingerprint="f", arguments=Raw(b"{}"), seed="seed", **start)
    run, time = fold.begin(ME, started, 0.0), 0.0
    for each in story:
        if isinstance(each, int | float):
            time = float(each)
        else:
            fold.apply(run, each, time)
    return run


def owned(*story, **start):
    return history(CLAIM, *story, **start)


def site(kind, call=1, name=None):
    return Site(kind, name or kind, str(call), 1)


def began(attempt=1, call=1):
    return events.Began(call, site("step", call), attempt=attempt, at=0.0)


def intent(attempt=1, call=1, **fields):
    return events.Intent(call, site("effect", call), attempt=attempt, key="key", **fields)


def returned(attempt=1, call=1, value=b"1", **fields):
    return events.Returned(call, site("step", call), attempt=attempt, value=Raw(value), **fields)


def raised(verdict, attempt=1, call=1):
    return events.Raised(call, site("step", call), attempt=attempt, verdict=verdict, failure=FAILURE)


def unknown(attempt=1, call=1, **fields):
    return [intent(attempt, call, **fields), raised("unknown", attempt, call)]


def gave_up(why, attempt=1):
    return events.GaveUp(1, attempt=attempt, why=why)


def settled(outcome, by="ann", attempt=1, value=None):
    return events.Settled(1, attempt=attempt, outcome=outcome, by=by, value=Raw(value) if value else events.ABSENT)


def failed(call=1):
    return events.Failed(call, site("step", call), failure=FAILURE)


def waiting(name="go", call=1, **fields):
    return events.Waiting(call, site("wait" if name else "sleep", call, name), **fields)


def signalled(name="go", value=b"1", to=None):
    return events.Signalled(name=name, value=Raw(value), by="ann", to=to)


def awaiting(saw):
    return [events.Called(1, site("child"), child=CHILD), events.Awaiting(child=CHILD, saw=saw)]


def finished(*causes):
    return events.Finished(failure=FAILURE, causes=list(causes)) if causes else events.Finished(value=Raw(b"1"))


def cases(table):
    """Arguments for `parametrize`, from a table whose keys name its rows."""
    return {"argvalues": table.values(), "ids": table}
