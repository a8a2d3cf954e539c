"""Results as text: everything for the terminal, and the figures and their method for the page."""

import datetime
import os
import platform
import statistics
import subprocess
import textwrap
from importlib import metadata
from pathlib import Path

from benchmarks.figures import Comparison, Figure, Row, Section, Target, number

PACKAGES = ["apsw", "psycopg", "absurd-sdk", "dbos", "eventsourcing", "langgraph", "restate-sdk", "temporalio"]
MOST_COSTLY = 4

ALONE = """
Each is on SQLite unless it says otherwise. Sizes and figures parted by slashes go in the same order. Most
have two to five samples; the largest jobs have one.
"""


def table(header, rows):
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {' | '.join(r)} |" for r in rows)])


def _target_row(target):
    aim = f"at least {target.at_least:g}" if target.at_least is not None else f"at most {target.at_most:g}"
    verdict = "met" if target.is_met else "**missed**"
    return target.name, f"{aim} {target.unit}", f"{number(target.value)} {target.unit}", verdict


def _figure_row(figure):
    spread = f"{number(min(figure.samples))} to {number(max(figure.samples))}" if len(figure.samples) > 1 else ""
    return figure.name, f"{number(figure.median)} {figure.unit}", spread, str(len(figure.samples))


def _comparison_row(row):
    cost = f"**{row.cost:.2f}, worse**" if row.is_worse else f"{row.cost:.2f}"
    today = f"{number(row.today.median)} {row.today.unit}"
    return row.today.name, number(row.release.median), today, cost, str(len(row.today.samples))


_TABLES = {
    Figure: (["figure", "median", "lowest to highest", "samples"], _figure_row),
    Comparison: (["median", "release", "today", "relative cost", "samples"], _comparison_row),
    Target: (["target", "aim", "measured", ""], _target_row),
}


def _of(kind, results):
    return [each for each in results if isinstance(each, kind)]


def in_full(results):
    found = ((header, list(map(row, _of(kind, results)))) for kind, (header, row) in _TABLES.items())
    return "\n".join(f"\n{table(header, rows)}" for header, rows in found if rows)


def page(results_by_topic, failed, *, is_resumed):
    results = [each for found in results_by_topic.values() for each in found]
    parts = [_heading(failed, is_resumed)]
    for each in _of(Section, results):
        parts += [f"## {each.title}", table(each.header, each.rows), each.method.strip()]
    parts += ["## Surefoot's other costs", ALONE.strip(), table(["work", "median"], _of(Row, results))]
    if comparisons := _of(Comparison, results):
        parts += ["## Against version 0.1.0", _against_the_release(comparisons)]
    return "\n\n".join(parts) + "\n"


def _heading(failed, is_resumed):
    info = Path("/proc/cpuinfo").read_text().splitlines() if os.path.exists("/proc/cpuinfo") else []
    cpu = next((line.partition(":")[2].strip() for line in info if line.startswith("model name")), platform.machine())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=Path(__file__).parent, text=True)
    return "# Benchmarks\n\n" + _paragraphs(
        f"One run of `make bench`{', resumed,' * is_resumed} wrote this page on {datetime.date.today()}, at commit "
        f"{commit.strip()}, on {os.cpu_count()} cores ({cpu}) with {memory:.0f} GiB, {platform.system()} and Python "
        f"{platform.python_version()}. Packages: {versions}."
        + f" These topics were not measured: {', '.join(failed)}."
        * bool(failed),
        "Figures are medians, and ± is half the range of the samples; a figure without it in a table of contenders is "
        "one sample. Compare ratios, since the figures follow the disk's sync time. The command also prints every "
        "sample count and range, and each module in `benchmarks/` gives its method in full.",
    )


def _against_the_release(comparisons):
    costs = [each.cost for each in comparisons]
    dearest = sorted(comparisons, key=lambda each: -each.cost)[:MOST_COSTLY]
    text = _paragraphs(
        f"{len(costs)} of Surefoot's figures were also taken for version 0.1.0, in this run. Today's "
        f"time or memory is {min(costs):.2f} to {max(costs):.2f} times that version's, with a median of "
        f"{statistics.median(costs):.2f}. Many have few samples, so the highest, below, include noise."
    )
    rows = [
        (each.today.name, number(each.release.median), f"{number(each.today.median)} {each.today.unit}")
        for each in dearest
    ]
    return f"{text}\n\n{table(['figure', '0.1.0', 'today'], rows)}"


def _paragraphs(*texts):
    return "\n\n".join(textwrap.fill(each, 120, break_on_hyphens=False) for each in texts)
