"""Finds the runs that are due, at a cost that does not grow with the backlog.

Queued runs have an index of their own, in lanes of one tenant, workflow and priority. Only the front of each lane is
read, and only for as many tenants as could be served. Runs that wait for a time are indexed by that time.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from surefoot.core.fairness import Candidate

COLUMNS = ", ".join(Candidate._fields)
# The concatenation keeps a planner from using the index of statuses, which would mean sorting the whole backlog.
IS_QUEUED = "due IS NOT NULL AND status || '' = 'queued'"
IS_TIMED = "due IS NOT NULL AND status || '' <> 'queued'"

SPARE = 32  # other workers may be reserving the same runs
_LAST = sys.float_info.max
_ORDER = "tenant, workflow, priority, due"
_PAGE = f"SELECT {COLUMNS} FROM streams WHERE {IS_QUEUED} AND ({_ORDER}) > (?, ?, ?, ?) ORDER BY {_ORDER} LIMIT ?"

Rows = Callable[[str, Sequence[Any]], list[Any]]


def queued(rows: Rows, workflows: Collection[str], now: float, limit: int, last_tenant: str) -> list[Candidate]:
    found: list[Candidate] = []
    tenants: set[str] = set()
    for each in _fronts_in_turn(rows, limit + SPARE, last_tenant):
        if each.tenant not in tenants and len(tenants) == limit + SPARE:
            break
        if each.due <= now and each.workflow in workflows:
            tenants.add(each.tenant)
            found.append(each)
    return found


def _fronts_in_turn(rows: Rows, depth: int, last_tenant: str) -> Iterator[Candidate]:
    if last_tenant:
        yield from _fronts(rows, depth, last_tenant + "\x01")  # the first text after it, since none holds a NUL
    for each in _fronts(rows, depth, ""):
        if last_tenant and each.tenant > last_tenant:
            return
        yield each


def _fronts(rows: Rows, depth: int, tenant: str) -> Iterator[Candidate]:
    """The first `depth` runs of each lane, from this tenant on."""
    after: tuple[str, str, int, float] = (tenant, "", 0, 0.0)
    while len(page := [Candidate(*row) for row in rows(_PAGE, (*after, depth))]) == depth:
        lane = page[-1][:3]
        if page[0][:3] == lane:
            after = (*lane, _LAST)
        else:  # the last lane was cut short, and the next page begins with it
            page, after = [each for each in page if each[:3] != lane], (*lane, -_LAST)
        yield from page
    yield from page
