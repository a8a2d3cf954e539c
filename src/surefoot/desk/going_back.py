"""Rewind and undo: where they are offered, what they would send, and doing exactly what was shown."""

import asyncio

from surefoot.api import previews
from surefoot.core import commands
from surefoot.core.errors import Conflict
from surefoot.core.limits import shorten
from surefoot.core.run import Run
from surefoot.core.status import named
from surefoot.desk.runs import RunRequest
from surefoot.desk.source import Count, Json, Source
from surefoot.store.contract import Reader

_CALLS_OFFERED = 500


class RewindAsk(RunRequest, kw_only=True):
    call: Count


class Rewind(RewindAsk, kw_only=True):
    revision: Count  # of the preview that the person read


class Undo(RunRequest, kw_only=True):
    revision: Count


def calls(reader: Reader, source: Source, ask: RunRequest) -> Json:
    """Those to go back to, latest first."""
    run = source.client(ask).look(reader, ask.id).verified()
    kept = [call for _, call in sorted(run.calls.items(), reverse=True) if not call.is_rewound]
    return {
        "calls": [
            (each.number, shorten(f"{each.site.kind} {named(each)} {each.site.preview}".strip(), 100))
            for each in kept[:_CALLS_OFFERED]
        ],
        "earlier": len(kept[_CALLS_OFFERED:]),
    }


def preview_rewind(reader: Reader, source: Source, ask: RewindAsk) -> Json:
    run = _within_tenant(reader, source, ask, ask.call)
    return _preview(run, previews.of_rewind(reader, run, ask.call))


def preview_undo(reader: Reader, source: Source, ask: RunRequest) -> Json:
    run = _within_tenant(reader, source, ask, None)
    return _preview(run, previews.of_undo(reader, run))


def _preview(run: Run, sections: list[previews.Section]) -> Json:
    shown = [each._asdict() for each in sections]
    return {"revision": run.revision, "sections": shown, "is_idle": sections == [previews.NOTHING_TO_UNDO]}


async def rewind(source: Source, ask: Rewind, by: str) -> None:
    await source.home.aread(lambda reader: _within_tenant(reader, source, ask, ask.call))
    await asyncio.to_thread(source.client(ask).rewind_at, ask.id, ask.revision, ask.call, by)


async def undo_run(source: Source, ask: Undo, by: str) -> Json:
    await source.home.aread(lambda reader: _within_tenant(reader, source, ask, None))
    linked = await asyncio.to_thread(source.client(ask).undo_at, ask.id, ask.revision, by)
    return {"id": linked.id, "tenant": linked.tenant}


def _within_tenant(reader: Reader, source: Source, ask: RunRequest, call: int | None) -> Run:
    """Hiding lines of the preview would not do: both actions copy the receipts that they reach into this tenant."""
    run = source.client(ask).look(reader, ask.id).verified()
    if source.only_tenant and previews.leaves_tenant(reader, run, call):
        verb, operands = ("undo", []) if call is None else ("rewind", [str(call)])
        raise Conflict(
            "This would reach a run in another tenant, so this desk cannot say what would be sent. "
            f"Use a desk for all tenants, or: {commands.command(verb, run.ref, operands=operands)}"
        )
    return run
