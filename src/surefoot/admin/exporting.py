"""Export: one consistent view of the store, so that a run and the state that it wrote agree."""

import itertools
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from surefoot.admin import audit
from surefoot.admin.audit import Progress, Verdict
from surefoot.admin.formats import cloudevents
from surefoot.api.streams import recovery
from surefoot.core.chain import Key
from surefoot.core.listing import Head
from surefoot.core.run import Run
from surefoot.engine.history import run_key
from surefoot.store import paging
from surefoot.store.contract import Query, Reader


@dataclass
class Exported:
    streams: int = 0
    damaged: list[Verdict] = field(default_factory=list)  # left out
    newer: list[Key] = field(default_factory=list)  # copied as they are, since a backup without them would lose effects
    alerts: int = 0  # that no worker has started, which are no part of any stream


def export(
    reader: Reader,
    write: Callable[[bytes], object],
    tenant: str | None,
    names: Sequence[str],
    *,
    heads_only: bool,
    progress: Progress,
) -> Exported:
    chosen = [head for name in dict.fromkeys(names) for head in audit.heads_named(reader, tenant or "default", name)]
    done, export_id = Exported(), uuid.uuid4().hex
    write(cloudevents.opening(export_id, heads_only))
    taken = {head.key for head in chosen}
    children: list[Head] = []  # awaited runs from outside the selection, added as the loop finds them
    for head in itertools.chain(chosen or _oldest_first(reader, Query(tenant, deleted=True)), children):
        if heads_only:
            write(cloudevents.head_line(head))
        elif (verdict := _examine(reader, head)).damage:
            done.damaged.append(verdict)
            continue
        else:
            _write_stream(reader, verdict, write, progress)
            if verdict.is_newer:
                done.newer.append(head.key)
            needed = {key for key in _awaited(verdict.run) if names or tenant not in (None, key.tenant)} - taken
            children += reader.heads(list(needed)).values()
            taken |= needed
        done.streams += 1
    done.alerts = 0 if names or heads_only else sum(row.alerts for row in reader.alerts().handlers())
    write(cloudevents.closing(export_id, done.streams))
    return done


def _examine(reader: Reader, head: Head) -> Verdict:
    """A run is left out with any damaged run that it awaits, however indirectly."""
    verdict = audit.check_history(reader, head)
    seen, awaited = {head.key}, set(_awaited(verdict.run))
    while keys := awaited - seen:
        seen |= keys
        for child in reader.heads(list(keys)).values():
            found = audit.check_history(reader, child)
            if found.damage:
                return Verdict(head, damage=f"it awaits the damaged {child.key}")
            awaited.update(_awaited(found.run))
    return verdict


def _awaited(run: Run | None) -> Iterator[Key]:
    """The runs that it would start again, on resuming, a retry, a rewind or an undo, in a store that lacks them."""
    if run is None:
        return
    open = (call for call in run.calls.values() if call.outcome is None or call.outcome.failure or run.start.undoes)
    reversals = run.earlier_children if run.start.undoes else ()
    for ref in filter(None, (*(call.child for call in open), *reversals, *run.nested, run.undo)):
        yield run_key(ref)


def _oldest_first(reader: Reader, query: Query) -> Iterator[Head]:
    """So that an import lists them in the same order. Only the boundaries of the pages are held."""
    pages = [query]
    while len(page := reader.search(pages[-1])) == query.limit:
        pages.append(replace(query, before=page[-1].serial))
    for each in reversed(pages):
        yield from reversed(reader.search(each))


def _write_stream(reader: Reader, verdict: Verdict, write: Callable[[bytes], object], progress: Progress) -> None:
    head, key = verdict.head, verdict.head.key
    write(cloudevents.head_line(head))
    if head.floor:  # these stand in for the pruned events; other checkpoints are only a cache
        for oldest in {(each.projection, each.version): each for each in reversed(verdict.sound)}.values():
            [whole] = reader.checkpoints(key, oldest.projection, oldest.link.revision, 1)
            write(cloudevents.checkpoint_line(key, whole))
    source = cloudevents.source_of(key)
    for record in paging.records(reader, key, recovery.floor_of(head).revision, head.link.revision):
        write(cloudevents.event_line(key, source, record))
        progress(1)
