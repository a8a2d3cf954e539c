"""Prints what a run needs from a person, with commands that can be pasted."""

from collections.abc import Iterator

from msgspec import Raw
from rich.text import Text

from surefoot.api import advice
from surefoot.api.advice import Need, Option
from surefoot.api.describe import RunView
from surefoot.cli import words
from surefoot.cli.common import plain
from surefoot.cli.target import Target
from surefoot.core import codec
from surefoot.core.run import Run
from surefoot.core.timeline import Timeline
from surefoot.store.contract import Reader

_ARGUMENTS_SHOWN = 4000


def needs(target: Target, run: Run, timeline: Timeline | None = None, *, whole: bool = False) -> list[Text]:
    """Paragraphs, each after a blank line. They cover the runs that this one is held up by, too."""

    def lines(reader: Reader) -> Iterator[Text]:
        for need in advice.needs(reader, target.client, run, timeline):
            yield from _paragraph(target, need, whole)
        others, unread = advice.awaited(reader, target.client, run, None if whole else advice.MOST_OTHER_RUNS)
        for other in others:
            yield Text()
            yield Text.assemble("It waits on another run. ", words.headline(other.ref.id, other.summary))
            for need in other.needs:
                yield from _paragraph(target.other(other.ref), need, whole)
        if unread:
            yield Text()
            yield Text(f"It waits on {words.counted(unread, 'more run')}; `show --all` tells of them.", "dim")

    return target.client.read(lambda reader: list(lines(reader)))


def _paragraph(target: Target, need: Need, whole: bool) -> Iterator[Text]:
    yield Text()
    if need.title:
        yield plain(need.title, "bold cyan" if need.kind == "wait" else "bold yellow")
        facts = {
            "details" if need.kind == "wait" else "arguments": _stored(need.details, whole),
            "key": need.key,
            "sent": ", ".join(words.moment(at) + f" (attempt {nth})" * (need.attempt != 1) for nth, at in need.sent),
            "lookup": need.lookup,
            "next try": need.next_try and words.moment(need.next_try),
            "times out": need.until and words.moment(need.until),
        }
        yield from (Text.assemble((f"  {name:<11}", "dim"), plain(fact)) for name, fact in facts.items() if fact)
    yield from (plain(warning, "yellow") for warning in need.warnings)
    yield from map(plain, need.notes)
    for option in need.options:
        yield plain(option.label)
        yield plain(f"  {_command(target, need, option)}", "cyan")  # on a line of its own, to be copied whole


def _command(target: Target, need: Need, option: Option) -> str:
    if option.outcome:
        words = ["--call", str(need.call), "--attempt", str(need.attempt), "--" + option.outcome.replace("_", "-")]
        return target.command(option.verb, *words, *["--result", "JSON"] * option.takes_value)
    if option.verb == "rewind":
        return target.command("rewind", operands=["CALL"])
    return target.command(option.verb, operands=[need.wait, *["JSON"] * option.takes_value] if need.wait else [])


def _stored(value: Raw, whole: bool) -> str:
    if whole or len(value) <= _ARGUMENTS_SHOWN:
        return words.value(codec.without_notes(value), None)
    return f"{words.value(value, _ARGUMENTS_SHOWN)} ({len(value):,} bytes; `show --all` prints them all)"


def retry_warnings(target: Target) -> list[Text]:
    preview = target.client.read(lambda reader: target.client.preview_retry(reader, target.id))
    return [plain(warning, "yellow") for warning in advice.retry_warnings(target.client, preview, target.ref)]


def recheck_warnings(target: Target) -> list[Text]:
    """For the run's own unknown effects, and those of the runs that it is stuck on."""
    run = target.run()
    others, _ = target.client.read(lambda reader: advice.awaited(reader, target.client, run, advice.MOST_OTHER_RUNS))
    runs = filter(None, [run, *(other.run for other in others)])
    return [plain(advice.recheck_warning(each, call), "yellow") for each in runs for call in each.unknown_calls()]


def after_cancel(seen: RunView) -> Iterator[Text]:
    need = advice.after_cancel(seen)
    yield plain(need.title, "green" if seen.has_stopped else "yellow")
    yield from map(plain, need.warnings)
    yield from (plain(note, "dim") for note in need.notes)
