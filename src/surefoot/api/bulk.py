"""An action on many runs: first a plan for a person to read, then exactly what the plan listed.

Each item is checked again in the transaction that acts on it, and skipped if its run has moved on.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from surefoot.api import advice
from surefoot.api.client import Client
from surefoot.api.selection import Selection
from surefoot.core import codec, commands, json_schema, permits, words
from surefoot.core.errors import Blocked, Conflict, Invalid, NewerRelease, NotFound
from surefoot.core.events import ABSENT, RunRef
from surefoot.core.json_schema import Schema
from surefoot.core.limits import check_id, storable_text
from surefoot.core.run import Run
from surefoot.core.status import ENDED, STUCK, Status, named
from surefoot.store.contract import Reader

Verb = Literal["resolve", "recheck", "retry", "cancel"]
Outcome = Literal["applied", "not_applied", "fail"]

_REFUSALS = (Blocked, Conflict, Invalid, NewerRelease, NotFound)
_ARGUMENTS_SHOWN = 200


class Item(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A run as it was listed, or for `resolve` one attempt of one of its effects."""

    tenant: str
    id: str
    status: str
    revision: int
    about: str = ""
    warnings: list[str] = []
    resend: list[str] = []  # the keys of the effects that a retry could send again
    call: int | None = None
    attempt: int | None = None
    key: str | None = None
    sent: float | None = None
    schema: Schema = {}
    needs_result: bool = False
    has_receipt: bool = False  # it was applied, and lacks only its result
    outcome: Outcome | None = None
    result: Raw = ABSENT


class Skipped(msgspec.Struct):
    subject: str
    reason: str


class _DoneAlready(Exception):
    """A listed run was cancelled along with its parent."""


class Plan(NamedTuple):
    items: list[Item]
    skipped: list[Skipped]
    is_cut: bool = False

    def digest(self) -> str:
        """The same for two plans only if they would do the same."""
        acts = [(i.tenant, i.id, i.status, i.resend, i.call, i.attempt, i.outcome, bytes(i.result)) for i in self.items]
        return hashlib.sha256(repr(sorted(acts, key=repr)).encode()).hexdigest()[:12]


def plan(reader: Reader, client: Client, verb: Verb, selection: Selection, most: int = 2**31) -> Plan:
    """Oldest first. Runs in a status that the verb does not apply to are passed over."""
    statuses, make_items = _VERBS[verb]
    wanted = [status.value for status in statuses if status in (selection.statuses or statuses)]
    if not wanted:
        raise Invalid(f"To {verb} is for runs that are {', '.join(sorted(statuses))}. Select one of those statuses.")
    query = replace(selection.query(reader), statuses=wanted, limit=most + 1)
    found = client.page(reader, query, selection.keeps)
    result = Plan([], [], len(found) > most)
    queue = [RunRef(each.head.key.tenant, each.head.key.name) for each in reversed(found[:most])]
    seen = set(queue)
    held_back: list[Item] = []
    for ref in queue:
        try:
            view = client.in_tenant(ref.tenant).look(reader, ref.id)
            run, summary = view.verified(), view.summary
            listed = Item(tenant=ref.tenant, id=ref.id, status=summary.status, revision=view.head.link.revision)
            is_held_back = verb == "cancel" and permits.wait_of(run, permits.WHOLE_RUN)
            (held_back if is_held_back else result.items).extend(
                make_items(reader, client, run, replace(listed, about=summary.workflow))
            )
        except _REFUSALS as refusal:
            result.skipped.append(Skipped(ref.id, str(refusal)))
            continue
        if verb in ("resolve", "recheck"):  # the effect may be a child's
            stuck = [child for child in run.stuck_on if child not in seen and client.may_open(child)]
            seen.update(stuck)
            queue += stuck
    # A limit's queue is cancelled first, from its back. Otherwise each cancel would start the next run.
    result.items[:0] = reversed(held_back)
    return result


def with_outcome(listed: Plan, outcome: Outcome, result: Raw) -> Plan:
    """The same outcome for every effect. It skips one that lacks only its result, or that `result` does not fit."""
    made = Plan([], list(listed.skipped))
    for item in listed.items:
        if item.has_receipt:
            made.skipped.append(Skipped(item.id, f"{item.about} was applied, and needs a result of its own."))
        elif len(result) and not json_schema.fits(codec.decode(result), item.schema):
            made.skipped.append(Skipped(item.id, f"The result of {item.about} is {json_schema.in_words(item.schema)}."))
        else:
            made.items.append(replace(item, outcome=outcome, result=result))
    return made


def _to_resolve(reader: Reader, client: Client, run: Run, item: Item) -> Iterator[Item]:
    for call in commands.calls_to_resolve(run):
        need = advice.effect_need(run, call)
        yield replace(
            item,
            about=f"{named(call)} {words.value(need.details, _ARGUMENTS_SHOWN)}",
            call=need.call,
            attempt=need.attempt,
            key=need.key,
            sent=call.attempts[-1].began,
            schema=need.schema,
            needs_result=need.needs_result,
            has_receipt=bool(call.problem),
        )


def _to_recheck(reader: Reader, client: Client, run: Run, item: Item) -> Iterator[Item]:
    if calls := [call for call in run.unknown_calls() if call.intent]:
        commands.recheck(run, "a preview")
        yield replace(item, warnings=[advice.recheck_warning(run, call) for call in calls])


def _to_retry(reader: Reader, client: Client, run: Run, item: Item) -> Iterator[Item]:
    preview = client.in_tenant(item.tenant).preview_retry(reader, item.id)
    resent = [(holder, call, call.intent.key) for holder, call in preview.resent if call.intent]
    warnings = [
        f"It can send {named(call)} again: {words.value(holder.arguments_of(call), _ARGUMENTS_SHOWN)}"
        if client.may_open(holder.ref)
        else f"It can send {advice.ELSEWHERE} again."
        for holder, call, _ in resent
    ]
    warnings += advice.retry_warnings(client, preview, run.ref)
    yield replace(item, warnings=warnings, resend=[key for _, _, key in resent])


def _to_cancel(reader: Reader, client: Client, run: Run, item: Item) -> Iterator[Item]:
    if run.cancelled_at is None:
        yield item


_VERBS: dict[Verb, tuple[frozenset[Status], Callable[[Reader, Client, Run, Item], Iterator[Item]]]] = {
    "resolve": (STUCK, _to_resolve),
    "recheck": (frozenset((Status.UNKNOWN,)), _to_recheck),
    "retry": (frozenset((Status.FAILED, Status.BLOCKED)), _to_retry),
    "cancel": (frozenset(Status) - ENDED, _to_cancel),
}


def carry_out(client: Client, verb: Verb, items: Iterable[Item], by: str, note: str = "") -> Iterator[Skipped | None]:
    """For each item, None once it is stored, or why it was skipped. A fault of the store ends it part way."""
    by, note = check_id(by, "person's name"), storable_text(note, 4000)
    for item in items:
        try:
            with contextlib.suppress(_DoneAlready):
                _act(client.in_tenant(item.tenant), verb, item, by, note)
        except _REFUSALS as refusal:
            yield Skipped(item.id, str(refusal))
        else:
            yield None


def _act(client: Client, verb: Verb, item: Item, by: str, note: str) -> None:
    def check(reader: Reader) -> None:
        view = client.look(reader, item.id)
        run = view.verified()
        if verb == "resolve":
            open_attempts = [(call.number, len(call.attempts)) for call in commands.calls_to_resolve(run)]
            is_as_listed = (item.call, item.attempt) in open_attempts
        elif verb == "recheck":
            is_as_listed = view.head.link.revision == item.revision
        elif verb == "retry":
            resends = {key for each in _to_retry(reader, client, run, item) for key in each.resend}
            is_as_listed = view.head.link.revision == item.revision and resends <= set(item.resend)
        else:
            if run.cancelled_at is not None:
                raise _DoneAlready
            is_as_listed = view.summary.status == item.status
        if not is_as_listed:
            raise Conflict(f"It has changed since it was listed, and is now {view.summary.status}.")

    if verb == "resolve":
        client.resolve_checked(item.id, by, check, str(item.outcome), item.call, item.attempt, item.result, note)
    else:
        client.act_checked(verb, item.id, by, check)
