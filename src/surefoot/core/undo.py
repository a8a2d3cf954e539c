"""Undo: the runs that reverse an ended run's effects, and what they have yet to reverse.

A run is undone by a linked run of a built-in workflow. That records a `Plan`, and then makes each reversal as a lone
effect whose id comes from the original's key. So a reversal happens once, whichever run's undo gets to it.
"""

import msgspec
from msgspec import Raw, structs

from surefoot.core import codec, events, words
from surefoot.core.chain import checksum
from surefoot.core.events import Event, RunRef, Started
from surefoot.core.limits import MAX_ID_LENGTH
from surefoot.core.run import Call, Run

PLAN = "surefoot.plan"  # the call that records it
MOST_USERS = 8  # of a run, to keep on record; with so many it counts as shared
_PREFIX = "surefoot.undo/"


class Item(msgspec.Struct, frozen=True):
    """An effect that was, or may have been, applied."""

    name: str
    run: RunRef
    key: str
    preview: str
    why_left: str = ""  # if it is not to be reversed
    arguments: str = ""  # as stored
    receipt: str = ""


class Plan(msgspec.Struct, frozen=True):
    items: list[Item] = []  # latest first
    unsettled: list[tuple[RunRef, str]] = []  # runs that must end before there can be a plan, with their workflows


def workflow_name(of: str) -> str:
    return f"{of}.undo"


def run_ref(of: RunRef) -> RunRef:
    id = _PREFIX + of.id
    return RunRef(of.tenant, id if len(id) <= MAX_ID_LENGTH else id[:200] + checksum(id.encode()).hex())


def reversal_ref(holder: RunRef, key: str) -> RunRef:
    return RunRef(holder.tenant, _PREFIX + key)


def is_ours(ref: RunRef) -> bool:
    return ref.id.startswith(_PREFIX)


def started(run: Run) -> Started:
    """The start of the run that undoes this one. No code is needed, since a cancel can come from anywhere."""
    start = run.start
    return Started(
        workflow=workflow_name(start.workflow),
        fingerprint="",
        arguments=Raw(msgspec.json.encode({"run": run.ref.id})),
        seed=checksum(f"{start.seed}\0undo".encode()).hex(),
        parent=run.ref,
        rules=events.RULES,
        labels=start.labels,
        priority=start.priority,
        holders=start.holders,
        trace=start.trace,
        undoes=run.ref.id,
    )


def inquiry_ref(run: Run, call: Call) -> RunRef:
    assert call.intent is not None
    return RunRef(run.ref.tenant, f"{_PREFIX}{call.intent.key}/check")


def inquiry(run: Run, call: Call, arguments: Raw, parent: RunRef, now: float) -> list[Event]:
    """The events of a run that asks whether an effect, which was resolved as failed, was applied after all.

    Its own run has ended and gone on from that failure. This one holds the same intent, unknown, and is cancelled.
    So its lookup or a person settles it in the usual way, and nothing can send it.
    """
    assert call.intent is not None
    site = structs.replace(call.site, occurrence=1, threaded=False)
    start = Started(
        workflow=site.name,
        fingerprint=site.fingerprint,
        arguments=arguments,
        seed=run.start.seed,
        once=True,
        parent=parent,
        rules=run.start.rules,
        labels=run.start.labels,
    )
    return [
        start,
        events.Claimed(owner="an undo", fence=1),
        structs.replace(call.intent, call=1, site=site, attempt=1, arguments=events.ABSENT),
        events.OwnerLost(since=now, is_dead=True),
        events.CancelRequested(by=f"the undo of run {run.ref.id!r}"),
    ]


# Who used a run


def creator(run: Run) -> RunRef | None:
    return run.start.parent or run.start.caller


def is_new_user(run: Run, user: RunRef) -> bool:
    """Whether the run must record that `user` has its outcome, so that its creator's undo leaves it alone."""
    is_known = creator(run) in (None, user) or user in run.users or len(run.users) >= MOST_USERS
    return not (is_known or is_ours(user))


# What an undo says of itself


def in_words(item: Item, undone: str) -> str:
    said = f"{item.name}({item.preview})" if item.name else "the effects"
    return said + f" in run {item.run.id!r}" * (item.run.id != undone or not item.name)


def still_applied(run: Run) -> list[str]:
    """For an undo's own run: the items of its plan that it has not reversed."""
    calls = run.calls.values() if run.start.undoes else ()
    plans = [call.outcome for call in calls if call.site.name == PLAN and call.outcome]
    if not plans or plans[-1].failure:
        return []
    done = {call.child for call in run.calls.values() if call.outcome and not call.outcome.failure}
    items = msgspec.convert(codec.decode(plans[-1].value), Plan).items
    return [in_words(each, run.start.undoes) for each in items if reversal_ref(each.run, each.key) not in done]


def remark(run: Run) -> str:
    left = still_applied(run)
    return f"still applied: {words.listed(left, 3)}" if left else ""
