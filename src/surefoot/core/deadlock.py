"""Finds a cycle of waits for seats.

A waiter is stuck if every seat that it could get is stuck. A seat is stuck if one of those who share it waits, itself
or through its children and nested calls, for a waiter that is stuck. The search is bounded, and errs towards waiting.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol

from surefoot.core.events import RunRef
from surefoot.core.permits import HELD, WAITING, WHOLE_RUN, Row, has_new_lender, holder_id, nearest_holder

DEADLOCKED = "limits are deadlocked"
_MOST_STEPS = 200

Cycle = list[tuple[Row, Row]]  # each waiter, with the holder that is in its way


class Graph(Protocol):
    def look(self, bucket: str, waiters: int) -> list[Row]: ...
    def rows_of(self, ref: RunRef, call: int | None) -> list[Row]: ...
    def nested_waiters(self) -> list[Row]: ...
    def children(self, ref: RunRef) -> Iterable[RunRef]:
        """The runs whose result it is waiting for."""

    def seats(self, limit: str) -> int | None: ...


class Search:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._steps = 0

    def cycle_from(self, ref: RunRef, call: int) -> Cycle:
        """A cycle that this run or call is waiting on. Empty if there is none."""
        return next(filter(None, (self._stuck(waiter, []) for waiter in self._waits(ref, call))), [])

    def _stuck(self, waiter: Row, path: Cycle) -> Cycle:
        for index, (earlier, _) in enumerate(path):
            if earlier == waiter:
                return path[index:]
        taken, most = self._graph.look(waiter.bucket, 0), self._graph.seats(waiter.name)
        tokens = list(dict.fromkeys(row.token for row in taken))
        if most is None or len(tokens) < most or has_new_lender(waiter, taken):
            return []
        if lender := nearest_holder(taken, waiter.lender.split()):
            taken = [row for row in taken if row.token != lender.token or row.depth > lender.depth]
        cycles = []
        for token in tokens:
            found = (
                self._stuck(each, [*path, (waiter, holder)])
                for holder in taken
                if holder.token == token
                for each in self._waits(RunRef(holder.tenant, holder.run), holder.call, holder.state == HELD)
            )
            if not (cycle := next(filter(None, found), [])):
                return []
            cycles.append(cycle)
        return cycles[0]

    def _waits(self, ref: RunRef, call: int, has_begun: bool = True) -> Iterator[Row]:
        """The waiters for seats that must get theirs before this run or call can end.

        An attempt that has yet to begin does not wait for the nested calls that an earlier one left behind.
        """
        refs, nested = [ref], self._graph.nested_waiters() if has_begun or call == WHOLE_RUN else []
        for each in refs:
            self._steps += 1
            if self._steps > _MOST_STEPS:
                return
            me = holder_id(each.tenant, each.id, call)
            own = self._graph.rows_of(each, None if call == WHOLE_RUN else call)
            for row in own + [row for row in nested if me in row.callers.split()]:
                if row.state == WAITING and row.kind == "concurrency" and self._steps <= _MOST_STEPS:
                    yield row
            if call == WHOLE_RUN:
                refs += [child for child in self._graph.children(each) if child not in refs[:_MOST_STEPS]]


def describe(cycle: Cycle, tenant: str) -> str:
    def who(row: Row) -> str:
        if not row.run or row.tenant != tenant:
            return "a run of another tenant" if row.run else "a step outside any run"
        return f"call {row.call} of run {row.run!r}" if row.call else f"run {row.run!r}"

    links = (f"{who(waiter)} waits for {waiter.name!r}, held by {who(holder)}" for waiter, holder in cycle)
    return (
        f"{DEADLOCKED}: {'; '.join(links)}. Each holder needs the next waiter to end. Cancel one of the "
        "holders, and give each workflow all the limits that its calls will need"
    )
