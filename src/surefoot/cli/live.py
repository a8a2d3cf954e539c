"""What `surefoot watch` prints: a line for each update and, on a terminal, a panel below them that keeps changing."""

import json
import math
import re
import time
from collections.abc import Iterator

from rich.console import Group
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from surefoot.api.describe import RunView
from surefoot.cli import advice, timeline, words
from surefoot.cli.common import console, plain
from surefoot.cli.target import Target
from surefoot.core import report
from surefoot.core.run import Call, Run
from surefoot.core.status import ENDED, STUCK, Status, named, pulse_of
from surefoot.core.updates import Update

Tick = tuple[list[Update], RunView]

_POLL_SECONDS = 0.1
_LOG_LAG_SECONDS = 0.5  # a live owner logs a stall within this time, and it should not be told twice
_OPEN_CALLS_SHOWN = 8
_EMITTED_KEPT = 200
_STYLES = dict.fromkeys(("stalled", "gave_up", "unknown", "owner_lost", "error", "set_aside"), "yellow") | {
    "failed": "red",
    "blocked": "red",
    "waiting": "cyan",
    "started": "dim",
    "progress": "dim",
}


def follow(target: Target, after: int, policy: str) -> Iterator[Tick]:
    """The new updates and the run as it stands, several times a second, until it ends."""
    client = target.client
    loader, follower = client.loader(target.id), client.follower(target.id, after, policy)
    news, tell_at = "", math.inf
    while True:
        updates, began = client.read(follower.poll), time.monotonic()
        seen, pause = client.read(loader.look), _POLL_SECONDS
        seen.verified()
        if not loader.is_reusable:
            loader, pause = client.loader(target.id), max(pause, 4 * (time.monotonic() - began))
        after = updates[-1].cursor if updates else after
        if news != (news := _unlogged(seen)):
            tell_at = began + _LOG_LAG_SECONDS
        if news and began >= tell_at and policy != "final":
            updates, tell_at = [*updates, _as_update(seen, after)], math.inf
        yield updates, seen
        if follower.has_ended:
            return
        time.sleep(pause)


def _unlogged(seen: RunView) -> str:
    """What no event will announce: a frozen or dead owner cannot write, and nor can a missing worker."""
    listed, summary = seen.head.summary, seen.summary
    if listed and (listed.status, listed.reason) == (summary.status, summary.reason):
        return ""
    return re.sub(r"waited \d+", "", f"{summary.status} {summary.reason}")


def _as_update(seen: RunView, cursor: int) -> Update:
    key, summary = seen.head.key, seen.summary
    return Update(
        cursor=cursor,
        kind="status",
        time=seen.now,
        run_id=key.name,
        tenant=key.tenant,
        workflow=summary.workflow,
        status=Status(summary.status),
        message=summary.reason,
    )


def as_json_lines(ticks: Iterator[Tick]) -> None:
    for updates, _ in ticks:
        for update in updates:
            print(json.dumps(report.describe_update(update)), flush=True)


def as_text(target: Target, ticks: Iterator[Tick]) -> None:
    screen = console()
    is_live = screen.is_terminal and not screen.is_dumb_terminal
    emitted: dict[tuple[int | None, int | None], str] = {}
    advised: list[Text] = []
    revision = 0
    with Live(console=screen, auto_refresh=False, transient=True) as panel:
        for updates, seen in ticks:
            run, lines = seen.verified(), []
            for update in updates:
                if update.kind == "emit" and is_live:
                    piece = (
                        update.data if isinstance(update.data, str) else f"{report.stored_form(update.data).decode()} "
                    )
                    speaker = (update.call, update.attempt)
                    emitted[speaker] = (emitted.get(speaker, "") + piece)[-_EMITTED_KEPT:]
                else:
                    lines.append(_line(update))
            if revision != (revision := run.revision):
                needs = advice.needs(target, run) if seen.summary.status in {*STUCK, Status.WAITING} else []
                lines += [*needs, Text()] if needs and needs != advised else []
                advised = needs
            if lines:
                screen.print(Text("\n").join(lines))
            if is_live and seen.summary.status not in ENDED:
                panel.update(_panel(seen, run, emitted), refresh=True)
    for line in advice.after_cancel(target.look()) if run.cancelled_at is not None and run.end is None else ():
        screen.print(line)


def _line(update: Update) -> Text:
    style = words.COLOURS.get(update.status, "") if update.kind in ("end", "status") else _STYLES.get(update.kind, "")
    return Text.assemble((f"{words.time_of_day(update.time)}  ", "dim"), (words.sentence(update), style))


def _panel(seen: RunView, run: Run, emitted: dict[tuple[int | None, int | None], str]) -> Panel:
    done = report.work_done(run)
    heartbeat = f"heartbeat {words.span(seen.store_now - seen.head.heartbeat)} ago" if run.owner else "no owner"
    lines = [
        words.headline(run.ref.id, seen.summary),
        Text(f"{words.counted(done, 'call')} done, {words.span(seen.now - run.created)} since it started", "dim"),
    ]
    calls = sorted((run.troubled | run.in_flight | run.waits).values(), key=lambda call: call.number)
    for call in calls[:_OPEN_CALLS_SHOWN]:
        lines += _open_call(seen, run, call, heartbeat)
        if said := emitted.get((call.number, len(call.attempts))):
            lines.append(plain(f"  {said}", "italic"))
    if calls[_OPEN_CALLS_SHOWN:]:
        lines.append(Text(f"and {len(calls) - _OPEN_CALLS_SHOWN:,} more", "dim"))
    if not run.in_flight:
        lines.append(Text(heartbeat, "dim"))
    return Panel(Group(*lines), border_style=words.COLOURS.get(seen.summary.status, "dim"))


def _open_call(seen: RunView, run: Run, call: Call, heartbeat: str) -> Iterator[Text]:
    attempt = f", attempt {len(call.attempts)}" if call.attempts else ""
    state = report.call_state(run, call, pulse_of(seen.head, call), seen.now).replace("_", " ")
    yield Text.assemble(plain(named(call), "bold"), f"{attempt}: ", words.status_text(state))
    if call.number in run.in_flight:
        yield plain(f"  {timeline.in_flight(seen, call)}; {heartbeat}")
    elif call.waiting and call.waiting.until is not None:
        yield Text(f"  {words.span(call.waiting.until - seen.now)} left")
