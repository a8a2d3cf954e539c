"""Reads one stored run: as it is now, or as it was at a revision."""

import time
from typing import Literal, NamedTuple

import msgspec

from surefoot.api import advice, describe
from surefoot.api.client import Client
from surefoot.api.run_tree import RunTree
from surefoot.core import chain, report, rewind, undo
from surefoot.core.chain import Validator
from surefoot.core.errors import Blocked, NotFound
from surefoot.core.events import RunRef
from surefoot.core.listing import Head, Summary
from surefoot.core.run_fold import RunFold
from surefoot.core.timeline import Timeline, entry
from surefoot.core.updates import FIRST_FEED_PLACE, PLACE_BITS
from surefoot.desk.scene import SceneBuilder
from surefoot.desk.source import Ask, Count, Json, Source
from surefoot.store import paging
from surefoot.store.contract import Reader

_FEED_ITEMS = 3000
_TRUSTED_SECONDS = 30.0


class RunRequest(Ask, kw_only=True):
    id: str


class RunAsk(RunRequest, kw_only=True):
    updates: Literal["milestones", "final"] = "milestones"
    at: Count | None = None
    last_call: Count | None = None


class _Kept(NamedTuple):
    loader: describe.RunLoader
    builder: SceneBuilder
    since: float


def described(reader: Reader, source: Source, ask: RunRequest) -> Json:
    return source.client(ask).look(reader, ask.id).describe()


class RunReader:
    """Serves one request. A live one reads again and again, and then folds only the new events."""

    def __init__(self) -> None:
        self._kept: _Kept | None = None

    def __call__(self, reader: Reader, source: Source, ask: RunAsk) -> Json:
        client = source.client(ask)
        head = client.head(reader, ask.id)
        if ask.at is not None:
            return _past(reader, client, head, ask.at, ask)
        kept, self._kept = self._kept, None
        # Starting afresh now and then finds damage to events that were already verified.
        if kept is None or time.monotonic() - kept.since > _TRUSTED_SECONDS:
            builder = SceneBuilder(head.link.revision)
            kept = _Kept(client.loader(ask.id, builder.on_event), builder, time.monotonic())
        seen = kept.loader.look(reader)
        if kept.loader.is_reusable:
            self._kept = kept
        elif seen.run is not None:  # the loss of its owner was folded, though nobody has recorded it yet
            kept.builder.crashes.append(seen.run.changed)
        scene = kept.builder.scene(seen, client.feed(reader, ask.id, 2**62, _FEED_ITEMS), ask.updates, ask.last_call)
        return scene | {"verified": kept.loader.verified} | _advice(reader, source, seen, kept.builder.timeline)


def _advice(reader: Reader, source: Source, seen: describe.RunView, timeline: Timeline) -> Json:
    """What the run needs, what the runs that hold it up need, and its relatives."""
    run, client = seen.run, source.home
    if run is None:
        return {"needs": [], "awaited": [], "more_awaited": 0, "tree": []}
    own = advice.needs(reader, client, run, timeline)
    own += [advice.after_cancel(seen)] if run.cancelled_at is not None and run.end is None else []
    others, unread = advice.awaited(reader, client, run, advice.MOST_OTHER_RUNS)
    tree = RunTree(reader, client).around(run, seen.summary)
    undone = run.start.parent
    return {
        "needs": list(map(_need, own)),
        "offers_rewind": advice.offers_rewind(run),
        "offers_undo": advice.offers_undo(run),
        "undo": _listed(reader, client, run.undo) if run.undo else None,
        "undoes": _brief(undone, None) if undone and run.ref == undo.run_ref(undone) else None,
        "unclaimed_lines": [rewind.in_words(each, run.ref) for each in rewind.unclaimed(run)],
        "awaited": [
            _brief(each.ref, each.summary)
            | {"needs": list(map(_need, each.needs)), "cancel": bool(each.run and each.run.cancelled_at is not None)}
            for each in others
        ],
        "more_awaited": unread,
        "tree": [_brief(node.ref, node.summary) | {"depth": node.depth, "remark": node.remark} for node in tree],
    }


def _need(need: advice.Need) -> Json:
    options = [option._asdict() for option in need.options]
    return msgspec.structs.asdict(need) | {"details": report.shown(need.details, 2**62), "options": options}


def _listed(reader: Reader, client: Client, ref: RunRef) -> Json:
    key = client.in_tenant(ref.tenant).key(ref.id)
    head = reader.heads([key]).get(key) if client.may_open(ref) else None
    return _brief(ref, client.listed(reader, head).summary if head and not head.deleted else None)


def _brief(ref: RunRef | None, summary: Summary | None) -> Json:
    about = {"workflow": summary.workflow, "status": summary.status, "reason": summary.reason} if summary else {}
    return ({"id": ref.id, "tenant": ref.tenant} if ref else {}) | about


def _replay(reader: Reader, head: Head, upto: int | None, folded: RunFold) -> Validator:
    validator = Validator(head.key, folded.apply, head.floor)
    validator.feed(paging.records(reader, head.key, validator.position.revision, upto))
    return validator


def _past(reader: Reader, client: Client, head: Head, at: int, ask: RunAsk) -> Json:
    if not 1 <= at <= head.link.revision:
        raise NotFound(f"Run {ask.id!r} has revisions 1 to {head.link.revision}, and no revision {at}.")
    at = max(at, head.floor.revision + 1) if head.floor else at  # playback starts at the oldest generation that is left
    builder = SceneBuilder(at)
    folded = RunFold(head.key, builder.on_event)
    validator = _replay(reader, head, at, folded)
    if validator.position.revision < at:
        validator.finish(head.link)
    run = folded.run
    assert run is not None  # `finish` refuses a history that is cut short
    items = client.feed(reader, ask.id, (at << PLACE_BITS) + FIRST_FEED_PLACE, _FEED_ITEMS)
    scene = builder.scene(builder.view_at(run, items, run.latest), items, ask.updates, ask.last_call)
    if not run.in_flight:  # heartbeats are kept only while an attempt runs
        scene["heartbeat_age"] = scene["inspector"]["heartbeat_age"] = None
    return scene


def plain_record(record: chain.Record) -> Json:
    revision, body, digest = record
    try:
        envelope = chain.decode_envelope(body)
        content = {"type": envelope.type, "time": envelope.time, "id": envelope.id}
        content["data"] = msgspec.json.decode(envelope.data)
    except (ValueError, RecursionError):
        content = {"unreadable": body.decode("utf-8", "replace")}
    return {"revision": revision, "hash": digest.hex()} | content


def whole_history(reader: Reader, source: Source, ask: RunRequest) -> Json:
    """Every step and event, for an export."""
    head, error = source.client(ask).head(reader, ask.id), None
    key = head.key
    steps: list[Json] = []
    try:
        _replay(reader, head, None, RunFold(key, lambda *told: steps.append(entry(*told)._asdict()))).finish(head.link)
    except Blocked as damage:
        error = str(damage)
    delivered = list(map(plain_record, paging.records(reader, key)))
    return {"steps": steps, "events": delivered, "final": described(reader, source, ask), "error": error}
