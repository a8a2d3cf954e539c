"""A run among its relatives: the runs that led to it, and those that it called or that undo it, with theirs."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.api.client import Client
from surefoot.core import chain, events, generations, undo
from surefoot.core.errors import NewerRelease
from surefoot.core.events import RunRef
from surefoot.core.listing import Head, Summary
from surefoot.core.run import Run
from surefoot.core.status import urgency
from surefoot.store.contract import Reader

_MOST_ANCESTORS = 10
_MOST_RUNS = 30
_MOST_EVENTS = 3000  # only its history names a run's children, so finding grandchildren has a budget


class Node(NamedTuple):
    """A line of the tree. One without a run stands for those that were left out, and `remark` says which."""

    depth: int
    ref: RunRef | None
    summary: Summary | None = None  # None if it was pruned, or may not be opened
    remark: str = ""


class RunTree:
    def __init__(self, reader: Reader, client: Client, *, whole: bool = False) -> None:
        self._reader, self._client, self._may_open = reader, client, client.may_open
        self._runs_left, self._events_left = (2**62, 2**62) if whole else (_MOST_RUNS, _MOST_EVENTS)
        self._seen: set[RunRef] = set()
        self._remarks: dict[RunRef, str] = {}  # for those that are no ordinary child

    def around(self, run: Run, summary: Summary) -> list[Node]:
        """From the top down. Empty for a run with neither parent nor child."""
        self._seen.add(run.ref)
        above = [node._replace(depth=depth) for depth, node in enumerate(self._ancestors(run)[::-1])]
        below = list(self._descendants(run, len(above) + 1))
        return [*above, Node(len(above), run.ref, summary), *below] if above or below else []

    def _heads(self, refs: list[RunRef]) -> dict[RunRef, Head]:
        keys = [self._client.in_tenant(ref.tenant).key(ref.id) for ref in refs if self._may_open(ref)]
        heads = self._reader.heads(keys).values()
        return {RunRef(head.key.tenant, head.key.name): head for head in heads}

    def _node(self, depth: int, ref: RunRef, head: Head | None, remark: str = "") -> Node:
        if head is None or head.deleted:
            return Node(depth, ref, None, "pruned" if self._may_open(ref) else f"in tenant {ref.tenant!r}")
        remark = "; ".join(filter(None, (self._remarks.get(ref), remark)))
        return Node(depth, ref, self._client.listed(self._reader, head).summary, remark)

    def _ancestors(self, run: Run) -> list[Node]:
        found: list[Node] = []
        parent = undo.creator(run)
        while parent and parent not in self._seen:
            if len(found) == _MOST_ANCESTORS:
                return [*found, Node(0, None, remark="earlier runs")]
            self._seen.add(parent)
            head = self._heads([parent]).get(parent)
            found.append(self._node(0, parent, head))
            parent = self._parent_of(head) if head and not head.deleted else None
        return found

    def _parent_of(self, head: Head) -> RunRef | None:
        """From its first event alone, since a parent's history may be long."""
        for _, body, _ in self._reader.events(head.key, 0, 1):
            with contextlib.suppress(ValueError, chain.Inconsistent, NewerRelease):
                first = events.unwrap(chain.decode_envelope(body))
                start = first.start if isinstance(first, events.Continued) else first  # earlier generations were pruned
                return (start.parent or start.caller) if isinstance(start, events.Started) else None
        return None

    def _descendants(self, run: Run, depth: int) -> Iterator[Node]:
        """Depth first, with a stack: a chain of children may be deeper than Python's recursion allows."""
        stack = self._children(run, depth)
        while stack:
            level, ref, head = stack.pop()
            if isinstance(ref, int):
                yield Node(level, None, remark=f"{ref:,} more")
            elif head is None or head.deleted or head.link.revision > self._events_left:
                yield self._node(level, ref, head, "not searched for children")
            else:
                self._events_left -= head.link.revision
                view = self._client.in_tenant(ref.tenant).look(self._reader, ref.id)
                yield Node(level, ref, view.summary, self._remarks.get(ref, ""))
                stack += self._children(view.run, level + 1) if view.run else []

    def _children(self, run: Run, depth: int) -> list[tuple[int, RunRef | int, Head | None]]:
        """Last first. Where not all fit, those that need a person are kept, and the rest become a number."""
        called = dict.fromkeys(generations.children_of(run), "")
        others = {ref: "called from a body" for ref in run.nested if ref not in called}
        if undo.has_own_undo(run):
            others[undo.run_ref(run.ref)] = "its undo"
        refs = [ref for ref in called | others if ref not in self._seen]
        heads = self._heads(refs)
        # A body may have died between naming a run and creating it.
        refs = [ref for ref in refs if ref in called or ref in heads or not self._may_open(ref)]
        self._remarks |= {ref: others[ref] for ref in refs if ref in others}
        ranks = {ref: urgency(head.summary) for ref, head in heads.items() if head.summary and not head.deleted}
        kept = set(sorted(refs, key=lambda ref: ranks.get(ref, (True, 99)))[: self._runs_left])
        self._seen |= kept
        self._runs_left -= len(kept)
        shown: list[tuple[int, RunRef | int, Head | None]] = [
            (depth, ref, heads.get(ref)) for ref in refs if ref in kept
        ]
        return [(depth, len(refs) - len(kept), None)] * (len(refs) > len(kept)) + shown[::-1]
