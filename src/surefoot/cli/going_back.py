"""The commands `rewind` and `undo`. Each says first what it will and will not send, and needs a yes."""

from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from rich.text import Text

from surefoot.api import previews
from surefoot.api.previews import Section
from surefoot.cli.actions import ByOption, report
from surefoot.cli.common import JsonOption, RunArgument, StoreOption, TenantOption, console, has_consent, plain
from surefoot.cli.target import Target, open_target
from surefoot.core.errors import Invalid
from surefoot.core.run import Run
from surefoot.store.contract import Reader

YesOption = Annotated[bool, typer.Option("--yes", help="Act without asking. Needed when not on a terminal.")]
_MOST_LINES = 50


def rewind(
    run: RunArgument,
    call: Annotated[int, typer.Argument(min=1, metavar="CALL", help="Its number in `show`.", show_default=False)],
    yes: YesOption = False,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Take a failed, blocked or waiting run back to before a call, keeping its receipts."""
    target = open_target(run, store, tenant)
    shown = _confirm(target, lambda reader, seen: previews.of_rewind(reader, seen, call), "Rewind?", yes, json)
    target.client.rewind_at(run, shown, call, by)
    report(target, json, [Text("Rewound.")])


def undo(
    run: RunArgument,
    yes: YesOption = False,
    by: ByOption = None,
    store: StoreOption = None,
    tenant: TenantOption = "default",
    json: JsonOption = False,
) -> None:
    """Have an ended run's effects reversed, latest first."""
    target = open_target(run, store, tenant)
    shown = _confirm(target, previews.of_undo, "Undo?", yes, json)
    linked = target.other(target.client.undo_at(run, shown, by))
    report(
        linked, json, [Text.assemble("Its undo is a run of its own. Follow it with: ", plain(linked.command("show")))]
    )


def _confirm(
    target: Target, preview: Callable[[Reader, Run], list[Section]], question: str, yes: bool, json: bool
) -> int:
    """Returns the revision that was shown."""

    def look(reader: Reader) -> tuple[int, list[Section]]:
        view = target.client.look(reader, target.id)
        return view.head.link.revision, preview(reader, view.verified())

    revision, sections = target.client.read(look)
    console(stderr=True).print(Text("\n").join(_lines(sections)))
    if not has_consent(question, yes, json):
        raise Invalid("Nothing was done. To act, add: --yes")
    return revision


def _lines(sections: list[Section]) -> Iterator[Text]:
    for title, lines, sends in sections:
        yield Text(f"{title}:", "bold yellow" if sends else "bold")
        yield from (plain(f"  {line}") for line in lines[:_MOST_LINES])
        if len(lines) > _MOST_LINES:
            yield Text(f"  and {len(lines) - _MOST_LINES:,} more", "dim")
