"""What a person does to runs from the desk, and which effects that could send again."""

import asyncio
from typing import Any, Literal

import msgspec

from surefoot.api import advice, bulk
from surefoot.api.handle import AsyncHandle
from surefoot.core import codec, words
from surefoot.core.errors import Conflict, Invalid, StoreError
from surefoot.core.limits import check_id
from surefoot.core.run import Call, Run
from surefoot.desk.listing import Filters
from surefoot.desk.runs import RunRequest
from surefoot.desk.source import Ask, Count, Json, Source
from surefoot.store.contract import Reader

_MOST_AT_ONCE = 1000


class Resolve(RunRequest, kw_only=True):
    outcome: Literal["applied", "not_applied", "fail"]
    call: Count
    attempt: Count  # required, so that a page left open cannot settle an attempt that it never showed
    result: msgspec.Raw = msgspec.Raw()
    note: str = ""


class Signal(RunRequest, kw_only=True):
    name: str
    value: msgspec.Raw


class Retry(RunRequest, kw_only=True):
    resend: tuple[str, ...] = ()  # the keys of the effects that the person was warned of


def _handle(source: Source, ask: RunRequest) -> AsyncHandle[Any]:
    return source.client(ask).handle(ask.id).aio


def _value(given: msgspec.Raw) -> Any:
    """Values arrive in the form in which the desk shows them, so `{"$bytes": ...}` is bytes."""
    try:
        value = codec.decode(given)
    except Invalid:
        raise Invalid("That value cannot be stored. Give plain JSON, with no key that begins with $.") from None
    codec.refuse_if_rounded(given)
    return value


async def resolve(source: Source, ask: Resolve, by: str) -> None:
    result = {"result": _value(ask.result)} if len(ask.result) else {}
    await _handle(source, ask).resolve(ask.outcome, call=ask.call, attempt=ask.attempt, note=ask.note, by=by, **result)


async def signal(source: Source, ask: Signal, by: str) -> None:
    await _handle(source, ask).signal(ask.name, _value(ask.value), by=by)


async def cancel(source: Source, ask: RunRequest, by: str) -> None:
    await _handle(source, ask).cancel(by=by)


async def recheck(source: Source, ask: RunRequest, by: str) -> None:
    await _handle(source, ask).recheck(by=by)


async def retry(source: Source, ask: Retry, by: str) -> None:
    """Checked and stored in one transaction, so that it sends nothing that the person was not shown."""

    def check(reader: Reader) -> None:
        if unseen := [each for each in resends(reader, source, ask)["effects"] if each["key"] not in ask.resend]:
            named = ", ".join(f"{_in_words(each)} (key {each['key']})" for each in unseen)
            raise Conflict(f"A retry could send again: {named}. To allow that, list each key in `resend`.")

    await asyncio.to_thread(source.client(ask).act_checked, "retry", ask.id, check_id(by, "person's name"), check)


def _in_words(effect: Json) -> str:
    return f"{effect['name']} in run {effect['id']!r}" if effect["id"] else advice.ELSEWHERE


def resends(reader: Reader, source: Source, ask: RunRequest) -> Json:
    preview = source.client(ask).preview_retry(reader, ask.id)
    effects = [
        _about(source, run, call)
        | {"key": call.intent.key, "unknown": call.is_unknown}
        | {"arguments": words.value(run.arguments_of(call), 2000) if source.home.may_open(run.ref) else None}
        for run, call in preview.resent
        if call.intent
    ]
    return {"effects": effects, "left_applied": [_about(source, *each) for each in preview.left_applied]}


def _about(source: Source, run: Run, call: Call) -> Json:
    if not source.home.may_open(run.ref):
        return dict.fromkeys(("id", "tenant", "call", "name"))
    return {"id": run.ref.id, "tenant": run.ref.tenant, "call": call.number, "name": call.site.name}


class PlanAsk(Filters, kw_only=True):
    verb: bulk.Verb


class Many(Ask, kw_only=True):
    verb: bulk.Verb
    items: list[bulk.Item]  # as they were listed, each with its outcome for `resolve`
    note: str = ""


def plan(reader: Reader, source: Source, ask: PlanAsk) -> Json:
    return bulk.plan(reader, source.home, ask.verb, ask.selection(reader, source), _MOST_AT_ONCE)._asdict()


async def act_on_many(source: Source, ask: Many, by: str) -> Json:
    for item in ask.items:
        source.tenant_filter(Ask(tenant=item.tenant))
    # The page's form gives no result, and one that came this way would skip the checks on values.
    items = [msgspec.structs.replace(item, result=codec.ABSENT) for item in ask.items]
    outcomes: list[bulk.Skipped | None] = []
    fault = None
    try:
        await asyncio.to_thread(outcomes.extend, bulk.carry_out(source.home, ask.verb, items, by, ask.note))
    except StoreError as error:
        fault = f"It stopped after the first {len(outcomes):,}: {error}"
    return {"done": outcomes.count(None), "skipped": [each for each in outcomes if each], "fault": fault}
