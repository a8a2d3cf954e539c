"""What may be pruned."""

from collections.abc import Iterable

from surefoot.core import holds
from surefoot.core.chain import Link
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.run import Run
from surefoot.core.status import ENDED, status_of


def why_keep(run: Run) -> str:
    """Why the run itself may not be pruned, whatever its age. Empty if it may."""
    if unsettled := run.unknown_calls() or run.effects_in_flight():
        return f"the outcome of {unsettled[0].site.name} (call {unsettled[0].number}) is unknown"
    if (status := status_of(run)) not in ENDED:
        return f"it is {status}, not finished"
    if holds.requests(run):
        return f"its children wait {holds.reason(run)}"
    return "its owner is still stopping it" if run.owner is not None and run.cancelled_at is None else ""


def floor_behind(usable: Iterable[Checkpoint], stored: Iterable[Checkpoint]) -> Link | None:
    """The furthest point that leaves the latest version of every projection a usable checkpoint, given oldest first."""
    newest = {(each.projection, each.version): each.link for each in usable}
    latest_versions = dict(sorted((each.projection, each.version) for each in stored))
    needed = [newest.get(each) for each in latest_versions.items()]
    return min(filter(None, needed)) if needed and all(needed) else None
