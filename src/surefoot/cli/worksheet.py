"""A check's worksheet, for the terminal and as Markdown."""

import re
from collections.abc import Iterator

from rich import box
from rich.table import Table

from surefoot.cli.common import console, plain, printable
from surefoot.proof.check.values import shown
from surefoot.proof.check.worksheet import Line, Section, Worksheet

_COLUMNS = ("Result", "Expectation", "Expected", "Initial", "Recovered")
_STYLES = {"passed": "green", "failed": "bold red", "not run": "yellow"}
_LIMITS = "A pass does not prove"
_MOST_IDS = 50


def _cells(line: Line, length: int) -> list[str]:
    def cell(value: object) -> str:
        return value if isinstance(value, str) else shown(value, length)

    initial = "" if line.initial is None else cell(line.initial)
    recovered = "" if line.result == "not run" else cell(line.recovered)
    return [line.result, line.expectation, cell(line.expected), initial, recovered]


def _title(section: Section) -> str:
    return section.boundary.replace("-", " ").capitalize()


def _remarks(section: Section) -> Iterator[str]:
    yield from (f"{line.expectation}: {line.result}: {line.note}" for line in section.expectations if line.note)
    if section.last_acknowledged:
        yield f"Last acknowledged write: {shown(section.last_acknowledged)}"
    for query in section.tenant_queries:
        yield f"Asked {shown(query['request'], 2000)} and got {shown(query['response'], 2000)}"


def _facts(sheet: Worksheet) -> Iterator[str]:
    for name, value in sheet.reproduce.items():
        yield f"{name.replace('_', ' ').capitalize()}: {_listed(value) if isinstance(value, list) else value}"


def _listed(ids: list[str]) -> str:
    more = f" and {len(ids) - _MOST_IDS:,} more, which --json lists" if len(ids) > _MOST_IDS else ""
    return ", ".join(ids[:_MOST_IDS]) + more


def _total(sheet: Worksheet) -> str:
    return ", ".join(f"{count} {result}" for result, count in sheet.counts.items()) + "."


def print_worksheet(sheet: Worksheet) -> None:
    out = console()
    for section in sheet.boundaries:
        out.print(plain(_title(section), "bold"))
        out.print(plain(section.happened))
        if not section.happened or section.storage:
            table = Table(box=box.SIMPLE_HEAD, show_edge=False)
            for column in _COLUMNS:
                table.add_column(column, overflow="fold", min_width=7)
            for line in section.expectations:
                result, *others = _cells(line, 60)
                table.add_row(plain(result, _STYLES[result]), *map(plain, others))
            out.print(table, soft_wrap=False)
        for remark in _remarks(section):
            out.print(plain(f"  {remark}"))
        out.print()
    for heading, lines in (("To reproduce", _facts(sheet)), (_LIMITS, sheet.not_proven)):
        out.print(plain(heading, "bold"), *(plain(f"  {line}") for line in lines), "", sep="\n")
    out.print(plain("Next test:", "bold"), plain(sheet.next_test), end="\n\n")
    out.print(plain(_total(sheet), _STYLES[sheet.result]))


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text))


def markdown(sheet: Worksheet) -> str:
    lines = ["# Replay check", "", _total(sheet), "", "## To reproduce", ""]
    lines += [f"- {_escaped(fact)}" for fact in _facts(sheet)]
    for section in sheet.boundaries:
        rows = [_COLUMNS, ["---"] * len(_COLUMNS), *(_cells(line, 2000) for line in section.expectations)]
        lines += ["", f"## {_title(section)}", "", _escaped(section.happened or "What happened:"), ""]
        lines += ["| " + " | ".join(map(_escaped, row)) + " |" for row in rows]
        lines += ["", *(f"- {_escaped(remark)}" for remark in _remarks(section))]
    lines += ["", f"## {_LIMITS}", "", *(f"- {limit}" for limit in sheet.not_proven)]
    return "\n".join([*lines, "", "## Next test", "", _escaped(sheet.next_test), ""])
