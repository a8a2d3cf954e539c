"""Checks a whole stream, and what is derived from it. Events are never repaired; derived data can be."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from surefoot.api.streams import recovery
from surefoot.core import chain, checkpoint, events, generations, permits, state
from surefoot.core.chain import Envelope, Key, Link, Validator
from surefoot.core.checkpoint import Checkpoint
from surefoot.core.errors import Blocked, NewerRelease, not_found
from surefoot.core.events import RunRef
from surefoot.core.listing import Head, Summary
from surefoot.core.run import Run
from surefoot.core.run_fold import RunFold
from surefoot.core.status import damaged, summarize
from surefoot.core.streams import data_of
from surefoot.engine.engine import Engine
from surefoot.engine.flow import block
from surefoot.store import paging
from surefoot.store.contract import Query, Reader, Writer

T = TypeVar("T")
Progress = Callable[[int], object]  # told of each batch of events done

BATCH = 200
NEWER = "a newer release of Surefoot wrote it"
_CONTINUED = events.TYPE_NAMES[events.Continued]


@dataclass
class Verdict:
    """What checking one stream found."""

    head: Head
    events: int = 0
    damage: str = ""  # empty if the history is sound
    revision: int | None = None  # where the damage is
    is_newer: bool = False  # a newer release wrote it, so only its hashes could be checked
    notes: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)  # faults in derived data
    run: Run | None = None
    generations: list[tuple[int, float]] = field(default_factory=list)  # where and when each but the last ended
    signal_ids: list[tuple[int, str]] = field(default_factory=list)
    earlier_children: list[RunRef] = field(default_factory=list)
    position: state.Position | None = None
    sound: list[Checkpoint] = field(default_factory=list)  # oldest first, and without their values
    unsound: list[Checkpoint] = field(default_factory=list)
    misfiled: list[tuple[int, str | None]] = field(default_factory=list)  # revisions, and the ids they should have


def examine(reader: Reader, head: Head, progress: Progress = lambda events: None) -> Verdict:
    """As `check_history`, and also compare a run's listing, permits and index of ids with its events."""
    verdict = check_history(reader, head, progress)
    if (run := verdict.run) is not None:
        if not _is_listed_as(head.summary, summarize(run)):
            verdict.repairs.append("its listing does not match its events")
        if not permits.are_stored(permits.all_rows(run), reader.limits().rows_of(run.ref)):
            verdict.repairs.append("its places in limits do not match its events")
        _note_misfiled(verdict)
    return verdict


def check_history(reader: Reader, head: Head, progress: Progress = lambda events: None) -> Verdict:
    """Verify and replay every stored event, and the checkpoints among them."""
    verdict = Verdict(head)
    try:
        if head.key.space == "run":
            _examine_run(reader, verdict, progress)
        else:
            _examine_stream(reader, verdict, progress)
    except Blocked as damage:
        verdict.damage, verdict.revision = chain.fault_of(damage), damage.revision
    return verdict


def _feed(reader: Reader, verdict: Verdict, validator: Validator, progress: Progress, upto: int | None = None) -> None:
    """Without `upto`, it reads whatever is stored, even past the head."""
    while upto is None or validator.position.revision < upto:
        at = validator.position.revision
        page = reader.events(verdict.head.key, at, paging.PAGE if upto is None else min(paging.PAGE, upto - at))
        if not page:
            validator.finish(verdict.head.link)
            return
        validator.feed(page)
        verdict.events = validator.applied
        progress(len(page))


def _examine_run(reader: Reader, verdict: Verdict, progress: Progress) -> None:
    head = verdict.head
    if head.deleted:
        if found := reader.events(head.key, 0, 1):
            raise Blocked(f"it is marked as pruned, yet revision {found[0][0]} is there", revision=found[0][0])
        return
    replayed = RunFold(head.key)

    def apply(revision: int, envelope: Envelope) -> None:
        if envelope.id is not None:
            verdict.signal_ids.append((revision, envelope.id))
            _check_id(reader, verdict, revision, envelope.id)
        if envelope.type == _CONTINUED:
            verdict.generations.append((revision - 1, envelope.time))
            verdict.earlier_children += generations.children_of(replayed.run) if replayed.run else ()
        try:
            if not verdict.is_newer:
                replayed.apply(revision, envelope)
        except NewerRelease:
            verdict.is_newer = True

    _feed(reader, verdict, Validator(head.key, apply, head.floor), progress)
    if head.floor:
        verdict.sound = reader.checkpoints(head.key, generations.SIGNAL_IDS, None, 1)
        if not any(each.link == head.floor and checkpoint.is_whole(head.key, each) for each in verdict.sound):
            raise Blocked("the signal ids of its pruned generations are lost", revision=head.floor.revision)
    if verdict.is_newer:
        verdict.notes = [f"{NEWER}, so only its hashes were checked. Upgrade Surefoot here"]
        return
    if replayed.run is None:
        raise Blocked("it has no revision 1", revision=1)
    verdict.run, verdict.notes = replayed.run, replayed.run.findings


def _note_misfiled(verdict: Verdict) -> None:
    if verdict.misfiled:
        verdict.repairs.append(f"the index of its ids is wrong, first at revision {verdict.misfiled[-1][0]}")


def _is_listed_as(stored: Summary | None, true: Summary) -> bool:
    """Leases and reservations move the time at which a run is due, so only a lost one counts."""
    if stored is None or (stored.due is None and (true.due is not None or true.owner is not None)):
        return False
    return stored._replace(due=None) == true._replace(due=None)


def _examine_stream(reader: Reader, verdict: Verdict, progress: Progress) -> None:
    head, key, floor = verdict.head, verdict.head.key, recovery.floor_of(verdict.head)
    replayed = None
    if head.kind == "state":
        replayed = state.Fold(key, recovery.state_at(reader, head, floor.revision) if head.floor else None)

    def apply(revision: int, envelope: Envelope) -> None:
        if replayed is None:
            data_of(envelope)
        else:
            replayed.apply(revision, envelope)
        if envelope.id is not None:
            _check_id(reader, verdict, revision, envelope.id)

    validator = Validator(key, apply, floor)
    stored = [
        (each._replace(value=b""), checkpoint.is_whole(key, each)) for each in recovery.checkpoints(reader, key, None)
    ]
    for each, is_whole in reversed(stored):
        _feed(reader, verdict, validator, progress, min(each.link.revision, head.link.revision))
        is_sound = is_whole and each.link == validator.position
        if is_sound and replayed is not None:
            true = state.checkpoint_of(key, state.Position(each.link, replayed.position.value))
            is_sound = true is not None and true.checksum == each.checksum
        _note_checkpoint(verdict, each, is_sound)
    _feed(reader, verdict, validator, progress)
    verdict.position = state.Position(head.link, replayed.position.value) if replayed else None
    _note_misfiled(verdict)
    if head.floor and not verdict.sound:
        raise Blocked(
            f"it was pruned to revision {floor.revision}, and has no sound checkpoint", revision=floor.revision
        )


def _note_checkpoint(verdict: Verdict, found: Checkpoint, is_sound: bool) -> None:
    if is_sound:
        verdict.sound.append(found)
    else:
        verdict.unsound.append(found)
        owner = f" of {found.projection}" if found.projection else ""
        verdict.repairs.append(f"the checkpoint{owner} at revision {found.link.revision} is damaged or stale")


def _check_id(reader: Reader, verdict: Verdict, revision: int, id: str) -> None:
    filed = reader.event_by_id(verdict.head.key, id)
    if filed is None or filed[0] != revision:
        verdict.misfiled += [(filed[0], None), (revision, id)] if filed else [(revision, id)]


def store_listing(writer: Writer, key: Key, summary: Summary) -> None:
    """An owner gets a lease of no length: a live one renews it, and otherwise the run is due at once."""
    writer.summarize(key, summary, lease=0 if summary.owner else None)


def store_permits(writer: Writer, key: Key, rows: Sequence[permits.Row]) -> None:
    """The next sweep wakes whoever has room after this."""
    stored = writer.limits().rows_of(RunRef(key.tenant, key.name))
    if not permits.are_stored(rows, stored):
        tables = writer.lock_limits()
        tables.remove(stored)
        tables.add(rows)
        for bucket in {row.bucket for row in (*stored, *rows)}:
            tables.flag(bucket)


def needs_rebuilding(verdict: Verdict) -> bool:
    if verdict.damage:
        return verdict.head.key.space == "run" and not verdict.head.deleted
    return bool(verdict.repairs) or _lacks_checkpoint(verdict)


def _lacks_checkpoint(verdict: Verdict) -> bool:
    newest = verdict.sound[-1].link.revision if verdict.sound else 0
    is_behind = verdict.head.link.revision - newest >= (1 if verdict.unsound else checkpoint.USUAL_SPAN)
    return verdict.position is not None and is_behind


def rebuild(writer: Writer, verdicts: list[Verdict]) -> None:
    for verdict in sorted(verdicts, key=lambda each: each.head.key):
        _rebuild(writer, verdict)


def _rebuild(writer: Writer, verdict: Verdict) -> None:
    key = verdict.head.key
    head = writer.lock(key)
    if head is None or head.deleted:
        return
    if key.space == "run":
        verdict = verdict if head.link == verdict.head.link else examine(writer, head)
        reason = f"its history is damaged: {verdict.damage}"
        if verdict.run or verdict.damage:  # with neither, a newer release has written to it since
            store_listing(writer, key, summarize(verdict.run) if verdict.run else damaged(head.summary, reason))
            _reindex(writer, verdict)
        if verdict.run:
            store_permits(writer, key, permits.all_rows(verdict.run))
    elif (
        head.floor == verdict.head.floor
        and recovery.link_at(writer, head, verdict.head.link.revision) == verdict.head.link
    ):
        for each in verdict.unsound:
            writer.drop_checkpoints(key, each.projection, [each.link.revision])
        _reindex(writer, verdict)
        if verdict.position is not None and _lacks_checkpoint(verdict):
            recovery.save_checkpoint(writer, key, state.checkpoint_of(key, verdict.position), head.floor)


def _reindex(writer: Writer, verdict: Verdict) -> None:
    for ids in ([(at, None) for at, _ in verdict.misfiled], [each for each in verdict.misfiled if each[1]]):
        if ids:
            writer.reindex(verdict.head.key, ids)


def compare_head(reader: Reader, key: Key, kept: Link) -> tuple[str, bool]:
    """Compare with a head kept elsewhere. Gives what is wrong or could not be checked, and whether it is a fault."""
    head = recovery.find(reader, key)
    if head is None:
        return f"it is missing, but the kept head is at revision {kept.revision}", True
    if head.link.revision < kept.revision:
        return f"it ends at revision {head.link.revision}, short of the kept head, revision {kept.revision}", True
    if 0 < kept.revision < recovery.floor_of(head).revision:
        return f"revision {kept.revision} was pruned, so the hash of the kept head cannot be compared", False
    if (recovery.link_at(reader, head, kept.revision) if kept.revision else chain.origin(key)) != kept:
        return f"revision {kept.revision} is not the kept head: the history was replaced", True
    return "", False


def heads_named(reader: Reader, tenant: str, name: str) -> list[Head]:
    """The run and the stream of this name, whichever exist."""
    if found := reader.heads([Key(tenant, "run", name), Key(tenant, "stream", name)]):
        return list(found.values())
    raise not_found("run or stream", name, tenant, "runs", "streams")


def in_batches(engine: Engine, query: Query, look: Callable[[Reader, Head], T]) -> Iterator[list[T]]:
    """Look at every head that matches, a batch to a transaction, so that no read lasts long."""
    query = replace(query, limit=BATCH)

    def read(reader: Reader) -> tuple[list[Head], list[T]]:
        heads = reader.search(query)
        return heads, [look(reader, head) for head in heads]

    while True:
        heads, found = block(engine.read(read))
        yield found
        if len(heads) < BATCH:
            return
        query = replace(query, before=heads[-1].serial)
