"""Undo: the runs that reverse an ended run's effects, and what they have yet to reverse.

A run is undone by a linked run of a built-in workflow. That records a `Plan`, and then makes each reversal as a lone
effect whose id comes from the original's key. So a reversal happens once, whichever run's undo gets to it.

An undo that has ended can be retried. It then begins a new generation with a new plan, and finds the reversals that
were already made under their ids.
"""

import enum

import msgspec
from msgspec import Raw, structs

from surefoot.core import codec, events, words
from surefoot.core.chain import checksum
from surefoot.core.errors import Invalid
from surefoot.core.events import Event, RunRef, Started
from surefoot.core.limits import MAX_ID_LENGTH
from surefoot.core.run import Call, Run

PLAN = "surefoot.plan"  # the name of the call that records a `Plan`
MOST_USERS = 8  # a run records no more users than this, and with that many it counts as shared
HAS_NO_UNDO = "it has no undo"
_PREFIX = "surefoot.undo/"
_SUFFIX = ".undo"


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
    return of + _SUFFIX


def original_name(name: str) -> str:
    """The inverse of `workflow_name`. Empty for any other name."""
    return name.removesuffix(_SUFFIX) if name.endswith(_SUFFIX) else ""


def run_ref(of: RunRef) -> RunRef:
    id = _PREFIX + of.id
    return RunRef(of.tenant, id if len(id) <= MAX_ID_LENGTH else id[:200] + checksum(id.encode()).hex())


def reversal_ref(holder: RunRef, key: str) -> RunRef:
    return RunRef(holder.tenant, _PREFIX + key)


def is_ours(ref: RunRef) -> bool:
    return ref.id.startswith(_PREFIX)


def refuse_if_ours(ref: RunRef) -> None:
    """Refuse a program's new run an id that is reserved for undos, since it would be mistaken for one."""
    if is_ours(ref):
        raise Invalid(f"The id {ref.id!r} begins with {_PREFIX!r}, which is kept for undos. Choose another id.")


def has_own_undo(run: Run) -> bool:
    """It was undone, and not merely along with an ancestor."""
    return run.undo == run_ref(run.ref)


def is_undo_run(run: Run) -> bool:
    """It undoes a run. A reversal, which undoes one effect, does not count."""
    return bool(run.start.undoes) and not run.start.once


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


# Inquiries. An undo has to know whether an effect was applied, and with what receipt, but the effect's own run has
# ended and takes no more answers. So a run of its own holds a copy of the intent, in a state from which nothing can
# send it, and a lookup or a person answers there in the usual way.


class Question(enum.StrEnum):
    WAS_APPLIED = "check"
    RECEIPT = "receipt"


def lacks_receipt(call: Call) -> bool:
    """Applied, but its result could not be stored, or a person said so and gave none."""
    settled = call.settlements[-1] if call.settlements and call.outcome else None
    is_bare = settled is not None and settled.outcome == "applied" and bool(settled.by) and not len(settled.value)
    return is_bare or bool(call.problem)


def inquiry_ref(run: Run, call: Call, question: Question) -> RunRef:
    assert call.intent is not None
    return RunRef(run.ref.tenant, f"{_PREFIX}{call.intent.key}/{question}")


def inquiry(run: Run, call: Call, arguments: Raw, question: Question, asker: RunRef, now: float) -> list[Event]:
    """The events of that run. It is unknown and cancelled, or else blocked for lack of a result."""
    assert call.intent is not None
    site = structs.replace(call.site, occurrence=1, threaded=False)
    start = Started(
        workflow=site.name,
        fingerprint=site.fingerprint,
        arguments=arguments,
        seed=run.start.seed,
        once=True,
        rules=run.start.rules,
        labels=run.start.labels,
    )
    sent = [
        events.Claimed(owner="an undo", fence=1),
        structs.replace(call.intent, call=1, site=site, attempt=1, arguments=events.ABSENT),
    ]
    if question is Question.WAS_APPLIED:
        cancel = events.CancelRequested(by=f"the undo of run {run.ref.id!r}")
        return [structs.replace(start, parent=asker), *sent, events.OwnerLost(since=now, is_dead=True), cancel]
    problem = f"{call.problem or 'it was resolved without one'}, and its undo takes that as the receipt"
    returned = events.Returned(1, attempt=1, value=Raw(codec.NULL), problem=problem)
    # With a caller and no parent, it can still be answered after the undo has been cancelled.
    return [structs.replace(start, caller=asker), *sent, returned, events.Released(why="blocked")]


# Who used a run


def creator(run: Run) -> RunRef | None:
    return run.start.parent or run.start.caller


def is_new_user(run: Run, user: RunRef) -> bool:
    """Whether the run must record that `user` has its outcome, so that its creator's undo leaves it alone."""
    is_known = creator(run) in (None, user) or user in run.users or len(run.users) >= MOST_USERS
    return not (is_known or is_ours(user))


def results_held(run: Run) -> dict[RunRef, int]:
    """The runs whose results it has or waits for, each with the first call that does; 0 if a thread made it.

    A call that a rewind dropped counts last. Runs whose undo it has asked for are left out, since its code knows.
    """
    calls = {number: call for number, call in run.calls.items() if not call.has_failed}
    direct = [(call.child, call) for call in reversed(calls.values()) if call.child and call.site.kind == "child"]
    held = {ref: call.number for ref, call in direct if call.is_rewound}
    # A quick step is not on record until it has ended, so only a failure shows that its body no longer holds one.
    held |= {ref: number for ref, (number, _) in run.nested.items() if number in calls or number not in run.calls}
    held |= {ref: call.number for ref, call in direct if not call.is_rewound}
    asked_for = {call.child for call in calls.values() if call.awaited}
    return {ref: number for ref, number in held.items() if not is_ours(ref) and run_ref(ref) not in asked_for}


# What an undo says of itself


def in_words(item: Item, undone: str) -> str:
    said = f"{item.name}({item.preview})" if item.name else "the effects"
    return said if item.name and item.run.id == undone else f"{said} in run {item.run.id!r}"


def still_applied(run: Run) -> list[str]:
    """For an undo's own run: the items of its plan that it has not reversed."""
    calls = run.calls.values() if is_undo_run(run) else ()
    plans = [call.outcome for call in calls if call.site.name == PLAN and call.outcome]
    if not plans or plans[-1].failure:
        return []
    done = {call.child for call in run.calls.values() if call.outcome and not call.outcome.failure}
    items = msgspec.convert(codec.decode(plans[-1].value), Plan).items
    left = (each for each in items if each.why_left or reversal_ref(each.run, each.key) not in done)
    return [in_words(each, run.start.undoes) + _caveat(each) for each in left]


def _caveat(item: Item) -> str:
    """Or a person might reverse by hand what was never applied, or has been reversed."""
    return f" ({item.why_left})" if item.why_left not in ("", HAS_NO_UNDO) else ""


def remark(run: Run) -> str:
    """For the reason in its listing."""
    left = still_applied(run)
    return f"still applied: {words.listed(left, 3)}" if left else ""
