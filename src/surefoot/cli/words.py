"""Times, values and updates in words. Whatever came from the store leaves here with its control characters escaped."""

from datetime import datetime

import msgspec
from msgspec import Raw
from rich.text import Text

from surefoot.cli.common import plain, printable
from surefoot.core import report
from surefoot.core.limits import shorten
from surefoot.core.listing import Summary
from surefoot.core.updates import Update
from surefoot.core.words import counted as counted
from surefoot.core.words import process as process
from surefoot.core.words import span as span
from surefoot.core.words import value as value

COLOURS = {
    "unknown": "bold yellow",
    "blocked": "bold red",
    "stalled": "yellow",
    "waiting": "cyan",
    "running": "blue",
    "succeeded": "green",
    "failed": "red",
    "cancelled": "magenta",
}
_VERBS = {"succeeded": ("has", "have"), "failed": ("has", "have"), "cancelled": ("was", "were")}
_LAST_DATE = 253_370_000_000  # a timeout may lie beyond the calendar


def status_text(status: str) -> Text:
    return plain(status, COLOURS.get(status, ""))


def after_status(reason: str) -> str:
    """As in "is waiting for 'pay'" and "is blocked: its history is damaged"."""
    return reason and (" " if reason.startswith(("for ", "to ")) else ": ") + reason


def verb(status: str, runs: int = 1) -> str:
    """The one that goes before a status: "has failed", "are waiting"."""
    one, many = _VERBS.get(status, ("is", "are"))
    return one if runs == 1 else many


def headline(id: str, summary: Summary) -> Text:
    return Text.assemble(
        plain(id, "bold"), f" {verb(summary.status)} ", status_text(summary.status), plain(after_status(summary.reason))
    )


def moment(time: float, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return datetime.fromtimestamp(min(time, _LAST_DATE)).astimezone().strftime(form)


def recent(time: float, now: float) -> str:
    """With its date only if that is not today."""
    return moment(time, "%H:%M" if moment(time, "%Y-%m-%d") == moment(now, "%Y-%m-%d") else "%Y-%m-%d %H:%M")


def time_of_day(time: float) -> str:
    return moment(time, "%H:%M:%S")


def invocation(name: str, arguments: str) -> str:
    """`refund(order="7")`, from arguments as they are stored. A preview that was cut short is left as JSON."""
    try:
        fields = msgspec.json.decode(arguments or "{}", type=dict[str, Raw])
    except (msgspec.DecodeError, UnicodeError):
        return f"{name}({arguments})"
    return f"{name}({', '.join(f'{key}={value(stored, None)}' for key, stored in fields.items())})"


def milestone(message: str, done: float | None, total: float | None) -> str:
    count = "" if done is None else f"{done:,.15g} done" if total is None else f"{done:,.15g} of {total:,.15g}"
    return ", ".join(filter(None, (count, message)))


_SENTENCES = {
    "accepted": "accepted as a run of {workflow}",
    "claimed": "taken up",
    "released": "let go",
    "owner_lost": "its owner died or lost its lease",
    "continued": "continued as new",
    "retried": "retried",
    "rewound": "rewound to before {name}",
    "rechecked": "recheck requested",
    "undone": "undo requested",
    "flagged": "flagged",
    "cancel_requested": "cancel requested",
    "signal": "signal {name!r} sent",
    "set_aside": "a signal was set aside",
    "started": "{call} started",
    "result": "{call} finished",
    "error": "{call} raised",
    "stale": "{call} ended too late to count",
    "stalled": "{call} is making no progress",
    "resumed": "{call} is moving again",
    "gave_up": "gave up on {call}",
    "resolved": "{call} was resolved",
    "failed": "{call} failed",
    "waiting": "waiting for {name!r}",
    "woke": "the wait for {name!r} is over",
    "progress": "{call}",
    "emit": "{call}",
    "dropped": "{call}",
    "heartbeat": "{call} is alive",
    "unknown": "parked",
    "blocked": "blocked",
    "end": "{status}",
    "status": "{status}",
}
_SLEEP = _SENTENCES | {"waiting": "asleep", "woke": "awake"}


def sentence(update: Update) -> str:
    attempt = f", attempt {update.attempt}" if (update.attempt or 1) > 1 else ""
    call = f"{update.name} (call {update.call}{attempt})"
    sentences = _SLEEP if update.call_kind == "sleep" else _SENTENCES
    facts = {"call": call, "name": update.name, "status": update.status, "workflow": update.workflow}
    said = sentences.get(update.kind, update.kind).format(**facts)
    remark = milestone(update.message, update.done, update.total)
    if update.data is not None:
        remark = value(report.stored_form(update.data), 300)
    joint = " " if remark.startswith("by ") else ": "
    return printable(shorten(said + (remark and joint + remark), 600))
