"""Experiments on failure. Each scripts the outside world, and leaves every decision to the production core."""

from surefoot.core.errors import NotFound
from surefoot.desk.lab.experiment import Experiment
from surefoot.desk.lab.retry_guard import RETRY_GUARD
from surefoot.desk.lab.stalled_tool import STALLED_TOOL
from surefoot.desk.lab.state_replay import STATE_REPLAY
from surefoot.desk.source import Json

_EXPERIMENTS = {each.name: each for each in (RETRY_GUARD, STALLED_TOOL, STATE_REPLAY)}


def catalogue() -> list[Json]:
    return [each.about() for each in _EXPERIMENTS.values()]


def find(name: str) -> Experiment:
    if name not in _EXPERIMENTS:
        raise NotFound(f"The lab has no experiment {name!r}. It has: {', '.join(_EXPERIMENTS)}.")
    return _EXPERIMENTS[name]
