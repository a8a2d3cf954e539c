"""The order in which a worker takes the runs that are due: tenants in turn, and within each by priority and age."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

HEAD_START = 600.0  # a point of priority counts as this many seconds of waiting, so a low one cannot starve


class Candidate(NamedTuple):
    tenant: str
    workflow: str
    priority: int
    due: float
    name: str
    serial: int


def in_turns(candidates: Iterable[Candidate], last_tenant: str) -> list[Candidate]:
    """One run of each tenant, from the tenant after the one that was served last, and then round again."""

    def rank(each: Candidate) -> tuple[bool, str, float, int]:
        return each.tenant <= last_tenant, each.tenant, each.due - each.priority * HEAD_START, each.serial

    queues = [list(runs) for _, runs in itertools.groupby(sorted(candidates, key=rank), lambda each: each.tenant)]
    return [each for turn in itertools.zip_longest(*queues) for each in turn if each is not None]
