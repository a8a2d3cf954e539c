"""What a person does to a run from the desk, and which effects that could send again."""

from typing import Any, Literal

import msgspec

from surefoot.core import codec, commands, fold
from surefoot.core.chain import Key
from surefoot.core.errors import Blocked, Conflict, Invalid
from surefoot.core.events import RunRef
from surefoot.core.run import Run
from surefoot.core.status import Status, status_of
from surefoot.desk.runs import RunRequest
from surefoot.desk.source import Count, Json, Source
from surefoot.runtime import sight
from surefoot.runtime.handle import AsyncHandle
from surefoot.runtime.ledger import run_key
from surefoot.store.contract import Reader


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
    return AsyncHandle(source.place(ask), ask.id)


def _value(given: msgspec.Raw) -> Any:
    """Values arrive in the form in which the desk shows them, so `{"$bytes": ...}` is bytes."""
    try:
        return codec.decode(given)
    except (ValueError, TypeError, RecursionError) as error:
        raise Invalid(f"That value cannot be read: {error}. Give plain JSON.") from None


async def resolve(source: Source, ask: Resolve, by: str) -> None:
    result = {"result": _value(ask.result)} if len(ask.result) else {}
    await _handle(source, ask).resolve(ask.outcome, call=ask.call, attempt=ask.attempt, note=ask.note, by=by, **result)


async def signal(source: Source, ask: Signal, by: str) -> None:
    await _handle(source, ask).signal(ask.name, _value(ask.value), by=by)


async def cancel(source: Source, ask: RunRequest, by: str) -> None:
    await _handle(source, ask).cancel(by=by)


async def retry(source: Source, ask: Retry, by: str) -> None:
    effects = (await source.read(lambda reader: resends(reader, source, ask)))["effects"]
    if unseen := [each for each in effects if each["key"] not in ask.resend]:
        named = ", ".join(f"{each['name']} in run {each['id']!r} (key {each['key']})" for each in unseen)
        raise Conflict(f"A retry could send again: {named}. To allow that, list each key in `resend`.")
    await _handle(source, ask).retry(by=by)


def resends(reader: Reader, source: Source, ask: RunRequest) -> Json:
    """The effects that a retry would reopen, here and in child runs. Found by folding a retry that is not stored."""
    effects: list[Json] = []
    visited: set[RunRef] = set()

    def load(key: Key) -> Run:
        seen = sight.look(reader, source.engine, key)
        if seen.run is None:
            raise Blocked(seen.summary.reason)
        return seen.run

    def visit(run: Run, is_retried: bool) -> None:
        visited.add(run.ref)
        children = {call.number: call.child for call in run.calls.values() if call.child}
        if is_retried and (run.blocked or not run.awaited_children(Status.BLOCKED)):
            for event in commands.retry(run, "a preview"):
                fold.apply(run, event, run.latest)
        for call in run.calls.values():
            if call.outcome is None and call.intent and not call.problem:
                about = {"id": run.ref.id, "tenant": run.ref.tenant, "call": call.number, "name": call.site.name}
                arguments = codec.preview(run.arguments_of(call), 2000)
                effects.append(about | {"key": call.intent.key, "arguments": arguments, "unknown": call.is_unknown})
            ref = children.get(call.number)
            if call.outcome is None and ref and ref not in visited and reader.heads([run_key(ref)]):
                child = load(run_key(ref))
                visit(child, status_of(child) in (Status.FAILED, Status.BLOCKED) and child.owner is None)

    visit(load(source.place(ask).key("run", ask.id)), True)
    return {"effects": effects}
